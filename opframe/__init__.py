"""Define a tensor operator once, in YAML and Python; get shapes, gradients, kernels and tests."""

import importlib
from typing import TYPE_CHECKING, Any

from opframe import ops, optim
from opframe.compiler import compile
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
from opframe.grad.backward import grad
from opframe.grad.checker import gradcheck
from opframe.grad.makers import gradient
from opframe.graph.net import Net
from opframe.graph.nodes import Blob
from opframe.ops.definitions import cases, composition, elementwise, reference, shape_rule
from opframe.runtime.registry import kernel, planner
from opframe.runtime.threads import get_num_threads, set_num_threads
from opframe.schema.catalog import load_ops
from opframe.schema.size import Size
from opframe.schema.tensor import TensorType
from opframe.schema.window import ConvGeometry

if TYPE_CHECKING:
    from opframe.battery.checking import check
    from opframe.interop.loading import load

__version__ = "0.1.0"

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
    "cases",
    "check",
    "compile",
    "composition",
    "elementwise",
    "get_num_threads",
    "grad",
    "gradcheck",
    "gradient",
    "kernel",
    "load",
    "load_ops",
    "ops",
    "optim",
    "planner",
    "reference",
    "set_num_threads",
    "shape_rule",
]

_ON_FIRST_USE = {"check": "opframe.battery.checking", "load": "opframe.interop.loading"}


def __getattr__(name: str) -> Any:
    if name not in _ON_FIRST_USE:
        raise AttributeError(f"module 'opframe' has no attribute {name!r}")
    return getattr(importlib.import_module(_ON_FIRST_USE[name]), name)
