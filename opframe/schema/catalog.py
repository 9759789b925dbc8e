"""Every declared op, by name."""

import os
from collections.abc import Callable
from importlib import resources
from pathlib import Path

from opframe.errors import SchemaError, suggestion
from opframe.schema.declaration import OpSchema
from opframe.schema.loader import read_schemas

ENTRY_POINTS = "opframe.plugins"

schemas: dict[str, OpSchema] = {}
built_in: set[str] = set()
change_listeners: list[Callable[[], None]] = []  # caches of plans, which a new rule or kernel outdates
_plugins_loaded = False


def load_ops(path: str | os.PathLike[str]) -> list[str]:
    """Declare the ops of a YAML file, and give their names. Loading the same file again updates them."""
    file = Path(path).resolve()
    loaded = read_schemas(file)
    known = {*schemas, *(schema.name for schema in loaded)}
    for schema in loaded:
        earlier = schemas.get(schema.name)
        if earlier and earlier.source.rpartition(":")[0] != str(file):
            raise SchemaError(f"{schema.source}: {schema.name} is already declared, at {earlier.source}")
        for line in (*(schema.gradient or {}).values(), schema.inference):
            # An op may come in a later file, so only a near miss is taken for a typing error here.
            for callee in set(line.callees if line else ()) - known:
                if close := [name for name in known if name.lower() == callee.lower()]:
                    raise SchemaError(
                        f"{schema.source}: {schema.name}: there is no op {callee}; did you mean {close[0]!r}?"
                    )
    for schema in loaded:
        if schema.name in schemas:
            schema.rules = schemas[schema.name].rules
        schemas[schema.name] = schema
    changed()
    return [schema.name for schema in loaded]


def load_built_ins() -> None:
    in_checkout = Path(__file__).parents[2] / "ops.yaml"
    built_in.update(
        load_ops(in_checkout if in_checkout.exists() else str(resources.files("opframe.data") / "ops.yaml"))
    )


def load_installed_plugins() -> None:
    """Import the plugins that packages advertise. Searching is slow, so it waits for an unknown name."""
    global _plugins_loaded
    if _plugins_loaded:
        return
    _plugins_loaded = True
    from importlib.metadata import entry_points

    for entry in entry_points(group=ENTRY_POINTS):
        try:
            entry.load()
        except Exception as error:
            raise SchemaError(f"the installed plugin {entry.name} ({entry.value}) failed to load: {error!r}") from error


def find(name: str) -> OpSchema | None:
    if name not in schemas:
        load_installed_plugins()
    return schemas.get(name)


def get(name: str) -> OpSchema:
    if not isinstance(name, str) or (schema := find(name)) is None:
        raise SchemaError(f"there is no op {name!r}{suggestion(name, schemas)}")
    return schema


def changed() -> None:
    for listener in change_listeners:
        listener()
