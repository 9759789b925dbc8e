"""The built-in ops' functions, for opframe's own rules: `opframe.ops` gives a plugin that has taken the name."""

from typing import Any

from opframe.ops import functions
from opframe.schema import catalog


def __getattr__(name: str) -> Any:
    if name not in catalog.built_in:
        raise AttributeError(name)
    globals()[name] = function = functions.op_function(catalog.built_in[name])
    return function
