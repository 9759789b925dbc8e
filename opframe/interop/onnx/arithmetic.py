"""Converters for pointwise ops."""

import functools
import operator
from typing import Any

import numpy as np
from ml_dtypes import finfo

from opframe.errors import FormatError
from opframe.graph.nodes import Blob
from opframe.graph.state import Stored
from opframe.interop.onnx.conversion import Node, converts
from opframe.interop.onnx.halves import rounded_once
from opframe.interop.onnx.tensors import dtype_of
from opframe.schema.tensor import DType, is_float


@converts("Add", "Sub", "Mul", "Div", "Neg", "Abs", "Sum", "Exp", "Log", "Sqrt", "Erf", "Sin", "Cos", "Floor", "Round")
@converts("Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh", "Expm1", "Log1p", "Ceil", "Sign")
@converts("Less", "LessOrEqual", "Equal", "And", "Or", "Xor", "Not", "Where", "IsNaN", "IsInf")
@converts("BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitwiseNot", "BitShift", "ArgMax", "ArgMin", "Einsum")
@converts("GatherElements", "GatherND", "ScatterElements", "ScatterND")
@converts("Relu", "LeakyRelu", "PRelu", "Elu", "Gelu", "Sigmoid", "Tanh", "Softplus", "HardSigmoid", "HardSwish")
@converts("Swish", "Concat", "Gather", "LRN", "GlobalAveragePool", "GlobalMaxPool")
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


@converts("Mean")
@rounded_once
def mean(node: Node, *inputs: Blob) -> Any:
    return node.add("Sum", *inputs) / len(inputs)


@converts("Reciprocal")
def reciprocal(node: Node, X: Blob) -> Any:
    return 1 / X


@converts("Cast")
def cast(node: Node, X: Blob) -> Any:
    return node.cast(X, dtype_of(node.attrs["to"]))


@converts("BitCast")
def bit_cast(node: Node, X: Blob) -> Any:
    if (dtype := dtype_of(node.attrs["to"])).kind != "b":
        return node.add("BitCast", X, to=dtype)
    return node.cast(node.add("BitCast", X, to=np.uint8), bool)


@converts("CastLike")
def cast_like(node: Node, X: Blob, like: Blob) -> Any:
    return node.cast(X, like.dtype)


@converts("Pow")
def power(node: Node, X: Blob, exponent: Any) -> Any:
    """The exponent may have a type of its own, and is never narrowed to that of X."""
    exponent = node.setting(exponent)
    if _fits(node, exponent, X.dtype):
        return node.add("Pow", X, node.cast(exponent, X.dtype))
    wide = np.float64 if is_float(X.dtype) or is_float(exponent.dtype) else np.int64
    base, parts = node.cast(X, wide), [exponent]
    if wide is np.float64 and not is_float(exponent.dtype) and exponent.dtype.itemsize == 8:
        even = exponent / 2 * 2  # past 2**53 a float64 is always even, and a negative base would lose its sign
        parts = [even, exponent - even]
    powers = [node.add("Pow", base, node.cast(part, wide)) for part in parts]
    return node.cast(functools.reduce(operator.mul, powers), X.dtype)


def _fits(node: Node, blob: Blob, dtype: DType) -> bool:
    """Whether casting to `dtype` changes none of its values. A float exponent keeps its meaning only as a float."""
    if is_float(blob.dtype) and not is_float(dtype):
        return False
    value = node.values.known.get(blob) if isinstance(blob._held, Stored) else None
    if value is None:
        return bool(np.can_cast(blob.dtype, dtype)) and (blob.dtype == dtype or blob.dtype.itemsize < 8)
    with np.errstate(over="ignore"):
        return blob.dtype == dtype or bool(value.astype(dtype).tolist() == value.tolist())


@converts("Mod")
def modulo(node: Node, A: Blob, B: Blob) -> Any:
    if not node.attrs.get("fmod") and not is_float(A.dtype) and A in node.values.known and B in node.values.known:
        dividend, divisor = node.values.known[A], node.values.known[B]
        if dividend.dtype == object and divisor.dtype != object and (divisor > 0).all():
            return node.constant(dividend % divisor.astype(object), A.dtype)
    return node.add("Mod", A, B, **node.attrs)


@converts("Clip")
def clip(node: Node, X: Blob, low: Blob | None = None, high: Blob | None = None) -> Any:
    if node.opset >= 11:
        return node.add("Clip", X, node.setting(low), node.setting(high))
    largest = min(float(finfo(np.float32).max), float(finfo(X.dtype).max))  # the default of a float32 attribute
    return node.add("Clip", X, node.attrs.get("min", -largest), node.attrs.get("max", largest))
