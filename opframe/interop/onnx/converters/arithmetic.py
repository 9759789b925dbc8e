"""Converters for pointwise ops, and for all ops that opframe has under the same name and attributes."""

import functools
import operator

import numpy as np
from ml_dtypes import finfo

from opframe.graph.nodes import Blob
from opframe.graph.state import Stored
from opframe.interop.onnx.conversion import Converted, NodeContext, converts
from opframe.interop.onnx.converters.halves import rounded_once
from opframe.interop.onnx.tensors import dtype_of
from opframe.ops.shorthands import cast
from opframe.schema.tensor import DType, is_float


@converts("Add", "Sub", "Mul", "Div", "Neg", "Abs", "Sum", "Exp", "Log", "Sqrt", "Erf", "Sin", "Cos", "Floor", "Round")
@converts("Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh", "Expm1", "Log1p", "Ceil", "Sign")
@converts("Less", "LessOrEqual", "Equal", "And", "Or", "Xor", "Not", "Where", "IsNaN", "IsInf")
@converts("BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitwiseNot", "BitShift", "ArgMax", "ArgMin", "Einsum")
@converts("GatherElements", "GatherND", "ScatterElements", "ScatterND", "NonZero", "Compress", "Unique")
@converts("Relu", "LeakyRelu", "PRelu", "Elu", "Gelu", "Sigmoid", "Tanh", "Softplus", "HardSigmoid", "HardSwish")
@converts("Swish", "Concat", "Gather", "LRN", "GlobalAveragePool", "GlobalMaxPool")
@converts("InstanceNormalization", "DepthToSpace", "SpaceToDepth")
def same_op(node: NodeContext, *inputs: Blob) -> Converted:
    return node.add_all(node.type, *inputs, **node.attrs)


@converts("Greater", "GreaterOrEqual")
def greater(node: NodeContext, A: Blob, B: Blob) -> Blob:
    return node.add(node.type.replace("Greater", "Less"), B, A)


@converts("Max", "Min")
def extreme(node: NodeContext, *inputs: Blob) -> Blob:
    return functools.reduce(functools.partial(node.add, node.type), inputs)


@converts("Mean")
@rounded_once
def mean(node: NodeContext, *inputs: Blob) -> Blob:
    return node.add("Sum", *inputs) / len(inputs)


@converts("Reciprocal")
def reciprocal(node: NodeContext, X: Blob) -> Blob:
    return 1 / X


@converts("Cast")
def cast_to(node: NodeContext, X: Blob) -> Blob:
    return cast(X, dtype_of(node.attrs["to"]))


@converts("BitCast")
def bit_cast(node: NodeContext, X: Blob) -> Blob:
    if (dtype := dtype_of(node.attrs["to"])).kind != "b":
        return node.add("BitCast", X, to=dtype)
    return cast(node.add("BitCast", X, to=np.uint8), bool)


@converts("CastLike")
def cast_like(node: NodeContext, X: Blob, like: Blob) -> Blob:
    return cast(X, like.dtype)


@converts("Pow")
def power(node: NodeContext, X: Blob, exponent: Blob) -> Blob:
    """The exponent may have a type of its own, and is never narrowed to that of X."""
    exponent = node.setting(exponent)
    if _fits(node, exponent, X.dtype):
        return node.add("Pow", X, cast(exponent, X.dtype))
    wide = np.float64 if is_float(X.dtype) or is_float(exponent.dtype) else np.int64
    base, parts = cast(X, wide), [exponent]
    if wide is np.float64 and not is_float(exponent.dtype) and exponent.dtype.itemsize == 8:
        even = exponent / 2 * 2  # past 2**53 a float64 is always even, and a negative base would lose its sign
        parts = [even, exponent - even]
    powers = [node.add("Pow", base, cast(part, wide)) for part in parts]
    return cast(functools.reduce(operator.mul, powers), X.dtype)


def _fits(node: NodeContext, blob: Blob, dtype: DType) -> bool:
    """Tells whether a cast to `dtype` changes none of the values. A float exponent never fits an integer type."""
    if is_float(blob.dtype) and not is_float(dtype):
        return False
    value = node.values.known.get(blob) if isinstance(blob._held, Stored) else None
    if value is None:
        return bool(np.can_cast(blob.dtype, dtype)) and (blob.dtype == dtype or blob.dtype.itemsize < 8)
    with np.errstate(over="ignore"):
        return blob.dtype == dtype or bool(value.astype(dtype).tolist() == value.tolist())


@converts("Mod")
def modulo(node: NodeContext, A: Blob, B: Blob) -> Blob:
    if not node.attrs.get("fmod") and not is_float(A.dtype) and A in node.values.known and B in node.values.known:
        dividend, divisor = node.values.known[A], node.values.known[B]
        if dividend.dtype == object and divisor.dtype != object and (divisor > 0).all():
            return node.constant(dividend % divisor.astype(object), A.dtype)
    return node.add("Mod", A, B, **node.attrs)


@converts("Clip")
def clip(node: NodeContext, X: Blob, low: Blob | None = None, high: Blob | None = None) -> Blob:
    if node.opset >= 11:
        return node.add("Clip", X, node.setting(low), node.setting(high))
    largest = min(float(finfo(np.float32).max), float(finfo(X.dtype).max))  # the default of a float32 attribute
    return node.add("Clip", X, node.attrs.get("min", -largest), node.attrs.get("max", largest))
