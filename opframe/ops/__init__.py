"""The op functions. On arrays an op runs at once; on blobs it appends itself to their net."""

import importlib
from typing import Any

from opframe.errors import SchemaError, suggestion
from opframe.ops import functions
from opframe.schema import catalog

_FAMILIES = (
    *("movement", "slicing", "windows", "sampling", "resizing", "matrices", "reductions", "normalisation", "noise"),
    *("pointwise", "collectives", "quantized"),
)


class UnknownOp(SchemaError, AttributeError):
    """Also an `AttributeError`, so that `hasattr` works."""


def __getattr__(name: str) -> Any:
    if name == "__all__":
        return list(catalog.schemas)
    if name.startswith("_") or name in (*_FAMILIES, "built_in") or (schema := catalog.find(name)) is None:
        raise UnknownOp(f"there is no op {name!r}{suggestion(name, catalog.schemas)}")
    globals()[name] = function = functions.op_function(schema)
    return function


def __dir__() -> list[str]:
    return list(catalog.schemas)


def _forget_functions() -> None:
    for name in catalog.schemas.keys() & globals().keys():
        del globals()[name]


def _define_rules() -> None:
    for family in _FAMILIES:
        importlib.import_module(f"{__name__}.{family}")


catalog.load_built_ins(_define_rules)
catalog.change_listeners.append(_forget_functions)
