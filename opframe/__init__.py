"""Define a tensor operator once, in YAML and Python; get shapes, gradients, kernels and tests."""

import importlib
import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any

from opframe.errors import (
    DeviceError,
    Error,
    FormatError,
    GradientError,
    GraphError,
    NonFiniteError,
    SchemaError,
    ShapeError,
)

if TYPE_CHECKING:
    from opframe import ops, optim
    from opframe.battery.checking import check
    from opframe.compiler.compiled import compile
    from opframe.grad.backward import grad
    from opframe.grad.checker import gradcheck
    from opframe.grad.makers import gradient
    from opframe.graph.net import Net
    from opframe.graph.nodes import Blob
    from opframe.interop.loading import load
    from opframe.loops.tensors import indices, scan, scatter
    from opframe.ops.control import as_size
    from opframe.ops.definitions import cases, composition, declare, elementwise, indexed, reference, shape_rule
    from opframe.runtime.registry import kernel, planner
    from opframe.runtime.threads import get_num_threads, set_num_threads
    from opframe.schema.catalog import load_ops
    from opframe.schema.size import Size
    from opframe.schema.tensor import TensorType
    from opframe.schema.window import ConvGeometry

__version__ = "0.2.0"

__all__ = [
    "Blob",
    "ConvGeometry",
    "DeviceError",
    "Error",
    "FormatError",
    "GradientError",
    "GraphError",
    "Net",
    "NonFiniteError",
    "SchemaError",
    "ShapeError",
    "Size",
    "TensorType",
    "as_size",
    "cases",
    "check",
    "compile",
    "composition",
    "declare",
    "elementwise",
    "get_num_threads",
    "grad",
    "gradcheck",
    "gradient",
    "indexed",
    "indices",
    "kernel",
    "load",
    "load_ops",
    "ops",
    "optim",
    "planner",
    "reference",
    "scan",
    "scatter",
    "set_num_threads",
    "shape_rule",
]

# Each name is imported on first use: every pytest run imports this package, for its plugin.
_NAMES_BY_MODULE = {
    "battery.checking": ["check"],
    "compiler.compiled": ["compile"],
    "grad.backward": ["grad"],
    "grad.checker": ["gradcheck"],
    "grad.makers": ["gradient"],
    "graph.net": ["Net"],
    "graph.nodes": ["Blob"],
    "interop.loading": ["load"],
    "loops.tensors": ["indices", "scan", "scatter"],
    "ops.control": ["as_size"],
    "ops.definitions": ["cases", "composition", "declare", "elementwise", "indexed", "reference", "shape_rule"],
    "runtime.registry": ["kernel", "planner"],
    "runtime.threads": ["get_num_threads", "set_num_threads"],
    "schema.catalog": ["load_ops"],
    "schema.size": ["Size"],
    "schema.tensor": ["TensorType"],
    "schema.window": ["ConvGeometry"],
}


class _Package(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name in ("ops", "optim"):
            return importlib.import_module(f"{__name__}.{name}")
        for module, names in _NAMES_BY_MODULE.items():
            if name in names:
                globals()[name] = getattr(importlib.import_module(f"{__name__}.{module}"), name)
                return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        # Importing the package `grad` would otherwise bind it over the function.
        if not (name == "grad" and isinstance(value, ModuleType)):
            super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        return [*__all__, "__version__"]


sys.modules[__name__].__class__ = _Package
