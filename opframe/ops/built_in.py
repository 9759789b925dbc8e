"""The functions of the built-in ops, for opframe's own code.

A plugin may take a built-in op's name, and `opframe.ops` then gives the plugin. This module never does.
"""

from typing import Any

from opframe.ops import functions
from opframe.schema import catalog


def __getattr__(name: str) -> Any:
    if name not in catalog.built_in:
        raise AttributeError(name)
    globals()[name] = function = functions.op_function(catalog.built_in[name])
    return function
