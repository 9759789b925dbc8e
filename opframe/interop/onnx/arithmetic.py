"""Converters for pointwise ops and reductions."""

import functools
import math
from typing import Any

import numpy as np

from opframe.errors import FormatError
from opframe.graph.nodes import Blob
from opframe.interop.onnx.conversion import Node, converts
from opframe.interop.onnx.tensors import dtype_of


@converts("Add", "Sub", "Mul", "Div", "Neg", "Abs", "Sum", "Exp", "Log", "Sqrt", "Erf", "Sin", "Cos", "Floor", "Round")
@converts("Less", "LessOrEqual", "Equal", "And", "Or", "Not", "Where")
@converts("Relu", "LeakyRelu", "PRelu", "Elu", "Gelu", "Sigmoid", "Tanh", "Softplus", "HardSigmoid", "HardSwish")
@converts("Swish", "Identity", "Concat", "Gather", "MatMul", "LRN", "GlobalAveragePool", "GlobalMaxPool")
@converts("InstanceNormalization", "DepthToSpace", "SpaceToDepth")
def same_op(node: Node, *inputs: Blob) -> Any:
    return node.add(node.type, *inputs, **node.attrs)


@converts("Greater", "GreaterOrEqual")
def greater(node: Node, A: Blob, B: Blob) -> Any:
    return node.add(node.type.replace("Greater", "Less"), B, A)


@converts("Max", "Min")
def extreme(node: Node, *inputs: Blob) -> Any:
    if None in inputs:
        raise FormatError(f"an input of {node.type} has no name")
    return functools.reduce(functools.partial(node.add, node.type), inputs)


@converts("Reciprocal")
def reciprocal(node: Node, X: Blob) -> Any:
    return 1 / X


@converts("Cast")
def cast(node: Node, X: Blob) -> Any:
    return node.cast(X, dtype_of(node.attrs["to"]))


@converts("CastLike")
def cast_like(node: Node, X: Blob, like: Blob) -> Any:
    return node.cast(X, like.dtype)


@converts("Pow")
def power(node: Node, X: Blob, exponent: Any) -> Any:
    exponent = node.setting(exponent)
    common = np.float64 if X.dtype.kind != "f" and exponent.dtype.kind == "f" else X.dtype
    return node.cast(node.add("Pow", node.cast(X, common), node.cast(exponent, common)), X.dtype)


@converts("Mod")
def modulo(node: Node, A: Blob, B: Blob) -> Any:
    """Exporters use it on axes and sizes."""
    if A.dtype.kind == "f":
        raise FormatError(f"Mod is supported on integers only, but is given {A.type}")
    rest = A - A / B * B
    if node.attrs.get("fmod"):
        return rest
    crossed = node.add("Where", B < 0, rest > 0, rest < 0)
    return node.add("Where", crossed, rest + B, rest)


@converts("Clip")
def clip(node: Node, X: Blob, low: Blob | None = None, high: Blob | None = None) -> Any:
    return node.add("Clip", X, node.attrs.get("min", node.setting(low)), node.attrs.get("max", node.setting(high)))


@converts("ReduceSum", "ReduceMean", "ReduceMax")
def reduce(node: Node, X: Blob, axes: Blob | None = None) -> Any:
    chosen = node.numbers(axes, "axes")
    if not chosen and node.attrs.get("noop_with_empty_axes"):
        return X
    if node.type != "ReduceMean" or X.dtype.kind == "f":
        return node.add(node.type, X, axes=chosen, **node.pick("keepdims"))
    total = node.add("ReduceSum", node.cast(X, np.int64), axes=chosen, **node.pick("keepdims"))
    return node.cast(total / math.prod(X.shape[axis] for axis in total._op.attrs["axes"]), X.dtype)
