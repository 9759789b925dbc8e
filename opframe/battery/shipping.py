"""What plugins have defined, as bytes, for a worker that is not a fork and so starts without it.

The program's main module is never imported again, so a script needs no guard and a notebook needs no file.
"""

import dataclasses
import importlib
import inspect
import io
import pickle
import sys
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle

from opframe.ops.functions import op_function
from opframe.runtime import registry
from opframe.runtime.devices import KERNEL_PACKAGE, get_device
from opframe.runtime.threads import get_num_threads, set_num_threads
from opframe.schema import catalog, installed
from opframe.schema.attributes import REQUIRED
from opframe.schema.declaration import OpSchema, Rules


def _required() -> object:
    return REQUIRED


def _op_function(key: str) -> object:
    return op_function(catalog.by_key(key))


def _is_importable(name: str) -> bool:
    """Whether another process with this path would find the same module. It would not find a `--plugin` file."""
    top = name.partition(".")[0]
    if top in sys.stdlib_module_names or top not in sys.modules:
        return True
    spec = next(filter(None, (finder.find_spec(top, None) for finder in sys.meta_path)), None)
    return spec is not None and spec.origin == getattr(sys.modules[top], "__file__", None)


class _Pickler(cloudpickle.Pickler):
    """Sends by value the code that the worker cannot import, or that is calling the battery as it is imported."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self._importing = installed._being_imported()
        self._seen = {"__main__", *cloudpickle.list_registry_pickle_by_value()}
        self.by_value: list[ModuleType] = []

    def reducer_override(self, value: Any) -> Any:
        if value is REQUIRED:
            return _required, ()
        if isinstance(value, OpSchema) and catalog.by_key(value.key) is value:
            return catalog.by_key, (value.key,)
        if isinstance(value, FunctionType) and value.__globals__ is op_function.__globals__ and value.__closure__:
            return _op_function, (inspect.getclosurevars(value).nonlocals["key"],)
        if isinstance(value, ModuleType) and type(value) is not ModuleType:  # as `opframe` is
            return importlib.import_module, (value.__name__,)
        if isinstance(value, FunctionType | type | ModuleType):
            name = value.__name__ if isinstance(value, ModuleType) else value.__module__
            if name not in self._seen and hasattr(module := sys.modules.get(name), "__file__"):
                self._seen.add(name)
                if module and module.__name__ == name and (name in self._importing or not _is_importable(name)):
                    cloudpickle.register_pickle_by_value(module)
                    self.by_value.append(module)
        return super().reducer_override(value)


def _pickled(value: object) -> bytes:
    pickler = _Pickler(file := io.BytesIO())
    try:
        pickler.dump(value)
    finally:
        for module in pickler.by_value:
            cloudpickle.unregister_pickle_by_value(module)
    return file.getvalue()


def _has_a_users_rule(schema: OpSchema) -> bool:
    rules = (getattr(rule, "func", rule) for rule in vars(schema.rules).values() if rule is not None)
    return any(str(getattr(rule, "__module__", "")).split(".")[0] not in ("opframe", KERNEL_PACKAGE) for rule in rules)


def pack() -> tuple[bytes, bytes]:
    """The schemas go apart from the code, which may name them."""
    plugins = [schema for schema in catalog.schemas.values() if not schema.is_built_in]
    rules = {schema.key: schema.rules for schema in (*plugins, *filter(_has_a_users_rule, catalog.built_in.values()))}
    kernels = {place: [k for k in found if not k.is_built_in] for place, found in registry._kernels.items()}
    bare = [dataclasses.replace(schema, rules=Rules()) for schema in plugins]
    return _pickled(bare), _pickled((rules, kernels, get_num_threads()))


def unpack(declarations: bytes, code: bytes) -> None:
    get_device("cpu")
    catalog.load_installed_plugins()
    schemas = {schema.name: schema for schema in pickle.loads(declarations)}
    catalog.schemas.update(schemas)
    catalog.changed()
    rules, kernels, threads = pickle.loads(code)
    # That may have imported modules which define ops. What was sent overrules them.
    catalog.schemas.update(schemas)
    for key, sent in rules.items():
        catalog.by_key(key).rules = sent
    for place in {*kernels, *registry._kernels}:
        registry._kernels[place] = kernels.get(place, []) + [k for k in registry.registered(*place) if k.is_built_in]
    set_num_threads(threads)
    catalog.changed()
