"""Define a tensor operator once, in YAML and Python; get shapes, gradients, kernels and tests."""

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
    "compile",
    "composition",
    "elementwise",
    "get_num_threads",
    "grad",
    "gradcheck",
    "gradient",
    "kernel",
    "load_ops",
    "ops",
    "optim",
    "planner",
    "reference",
    "set_num_threads",
    "shape_rule",
]
