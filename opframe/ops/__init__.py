"""Every op as a function. On arrays an op runs at once, and on blobs it appends itself to their net.

The functions are made from the catalog when they are first named, so those of plugins appear here too. The submodules
define the built-in ops, one family each.
"""

# An op may have any name that has no leading underscore, so the names that this module uses all have one.
from importlib import import_module as _import_module
from typing import Any as _Any

from opframe import errors as _errors
from opframe.ops.functions import op_function as _op_function
from opframe.schema import catalog as _catalog

_FAMILIES = (
    *("movement", "slicing", "windows", "sampling", "resizing", "matrices", "reductions", "normalisation", "noise"),
    *("pointwise", "collectives", "quantized", "control", "selecting", "scattering", "einsum", "attention"),
    "narrow_weights",
)
_CONTROL_FLOW = ("If", "Loop", "Scan")  # these take functions, and so have no schema in ops.yaml


class UnknownOp(_errors.SchemaError, AttributeError):
    """No op has this name. It is also an `AttributeError`, so that `hasattr` works."""


_UnknownOp = UnknownOp


def __getattr__(name: str) -> _Any:
    if name == "__all__":
        return __dir__()
    if name.startswith("_") or (schema := _catalog.find(name)) is None:
        if name in _CONTROL_FLOW:
            return getattr(_import_module(f"{__name__}.control"), name)
        raise _UnknownOp(_catalog.no_such_op(name))
    function = _op_function(schema)
    if _catalog.is_settled():
        globals()[name] = function
    return function


def __dir__() -> list[str]:
    return list(dict.fromkeys([*_catalog.names(), *_CONTROL_FLOW]))


def _forget_functions() -> None:
    """Drop the remembered functions, and any submodule whose name an op has taken, except `built_in`."""
    for name in _catalog.schemas.keys() - {"built_in"}:
        globals().pop(name, None)


def _define_rules() -> None:
    for family in _FAMILIES:
        _import_module(f"{__name__}.{family}")


_catalog.load_built_ins(_define_rules)
_catalog.change_listeners.append(_forget_functions)
