"""The catalog of declared ops.

A *plugin* is an op that a user declared. It may take a built-in op's name, and then hides that op from `get` and
`find`, which look up a name that a user gave. opframe's own code looks ops up with `by_key`, which no plugin affects.
"""

import importlib
import os
import textwrap
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from opframe.errors import SchemaError, suggestion
from opframe.schema import installed
from opframe.schema.declaration import PLUGIN_PREFIX, OpSchema
from opframe.schema.document import LARGEST_FILE
from opframe.schema.loader import read_schemas

S = TypeVar("S", bound=OpSchema)
_TEXT = "<declare>"  # takes the place of a file's name in messages about an op that `of.declare` made

# Reading either of these two declares the built-in ops, if that has not happened yet: see `__getattr__`.
schemas: dict[str, OpSchema]  # what each name means to a user
built_in: dict[str, OpSchema]
change_listeners: list[Callable[[], None]] = []  # each clears a cache that a new rule or kernel outdates
_derived: "weakref.WeakValueDictionary[str, OpSchema]" = weakref.WeakValueDictionary()
_complete = False  # whether the built-in ops and their rules are all defined
_settled = False  # whether the installed plugins are all imported too


def load_ops(path: str | os.PathLike[str]) -> list[str]:
    """Declare the ops of a YAML file, and give their names. Loading the same file again updates them."""
    _need_built_ins()
    try:
        file = Path(path).resolve()
    except (TypeError, ValueError) as error:
        raise SchemaError(f"load_ops needs the path of a YAML file, but is given {path!r:.80}: {error}") from None
    loaded = read_schemas(file)
    for schema in loaded:
        earlier = schemas.get(schema.name)
        if earlier and not earlier.is_built_in and earlier.source.rpartition(":")[0] not in (str(file), _TEXT):
            raise SchemaError(f"{schema.source}: {schema.name} is already declared, at {earlier.source}")
    return _declare(loaded)


def load_text(text: str) -> list[str]:
    """Declare the ops of a YAML string. Unlike `load_ops`, this replaces any plugin's op of the same name."""
    _need_built_ins()
    if not isinstance(text, str) or (text.endswith((".yaml", ".yml")) and "\n" not in text):
        raise SchemaError(f"declare needs YAML as a string, but is given {text!r:.80}; load_ops reads a file")
    if len(text) > LARGEST_FILE:
        raise SchemaError(f"declare is given {len(text):,} characters, past the limit of {LARGEST_FILE >> 20} MB")
    return _declare(read_schemas(_TEXT, textwrap.dedent(text.replace("\r\n", "\n")).encode(errors="replace")))


def _declare(loaded: list[OpSchema], is_built_in: bool = False) -> list[str]:
    known = {*schemas, *(schema.name for schema in loaded)}
    for schema in loaded:
        schema.is_built_in = is_built_in
        for line in (*(schema.gradient or {}).values(), schema.inference):
            # An op may come in a later file, so only a near miss is taken for a typing error here.
            for callee in set(line.callees if line else ()) - known:
                if close := [name for name in known if name.lower() == callee.lower()]:
                    raise SchemaError(
                        f"{schema.source}: {schema.name}: there is no op {callee}; did you mean {close[0]!r}?"
                    )
    for schema in loaded:
        if (earlier := schemas.get(schema.name)) and not earlier.is_built_in:
            schema.rules = earlier.rules
        schemas[schema.name] = schema
    changed()
    return [schema.name for schema in loaded]


def load_built_ins(define_rules: Callable[[], None]) -> None:
    """Declare the ops of ops.yaml and then define their rules. Only `opframe.ops` calls this, as it is imported."""
    global schemas, built_in, _complete
    schemas = {}
    file = Path(__file__).parents[2] / "ops.yaml"
    if not (file.exists() and file.with_name("setup.cfg").exists()):  # the package is installed
        file = Path(__file__).parents[1] / "data" / "ops.yaml"
    _declare(read_schemas(file), is_built_in=True)
    built_in = dict(schemas)
    define_rules()
    _complete = True


def _need_built_ins() -> None:
    if not _complete:  # another thread may be in that import, which this one then waits for
        importlib.import_module("opframe.ops")


def __getattr__(name: str) -> object:
    if name not in ("schemas", "built_in"):
        raise AttributeError(name)
    _need_built_ins()
    return globals()[name]


def load_installed_plugins(thorough: bool = True) -> None:
    """Import the plugins that packages advertise. Each lookup of an op begins with the quick search for them."""
    global _settled
    _need_built_ins()
    if _complete:  # else this thread is defining the built-in rules, which no plugin may see half done
        _settled = installed.load(thorough)


def is_settled() -> bool:
    """Whether the installed plugins are all imported, so that what a name means may be remembered."""
    return _settled


def names() -> list[str]:
    """Give the name of every op, built-in or not."""
    load_installed_plugins(thorough=False)
    return list(schemas)


def find(name: str) -> OpSchema | None:
    """Give the op that a user means by this name, or `None`."""
    if not _settled:
        load_installed_plugins(thorough=False)
    if name not in schemas:
        load_installed_plugins()
    return schemas.get(name)


def get(name: str) -> OpSchema:
    _need_built_ins()
    if not isinstance(name, str) or (schema := find(name)) is None:
        raise SchemaError(no_such_op(name))
    return schema


def no_such_op(name: object) -> str:
    return "\n  ".join([f"there is no op {name!r}{suggestion(name, names())}", *installed.failures])


def find_plugin(name: str) -> OpSchema | None:
    """Give the plugin's op of this name, and never the built-in one."""
    if (schema := find(name)) and schema.is_built_in:
        load_installed_plugins()
        schema = schemas[name]
    return None if schema is None or schema.is_built_in else schema


def by_key(key: str) -> OpSchema:
    """Give the op whose `OpSchema.key` this is."""
    if not _settled:  # an installed plugin may have a kernel for it
        load_installed_plugins(thorough=False)
    schema = built_in.get(key) or _derived.get(key) or find_plugin(key.removeprefix(PLUGIN_PREFIX))
    if schema is None:
        raise SchemaError(f"the plugin op {key.removeprefix(PLUGIN_PREFIX)} is not declared")
    return schema


def add_derived(schema: S) -> S:
    """Let `by_key` find an op that opframe made, such as the gradient of a rule. No name finds it."""
    _derived[schema.key] = schema
    return schema


def forget(name: str) -> None:
    """Remove a plugin's op, which uncovers the built-in one of that name, if there is one."""
    changed()  # first, while the listeners can still see the name
    if name in built_in:
        schemas[name] = built_in[name]
    else:
        del schemas[name]


def changed() -> None:
    """Tell the listeners that a schema, a rule or a kernel has changed."""
    for listener in change_listeners:
        listener()
