"""The pointwise ops and the activations.

Each rule has two uses. Called with arrays, it is the op's reference. Called with traced values, which act like
arrays, it gives the op's kernel on every device.
"""

import functools
import math
import operator
from collections.abc import Callable

import numpy as np

from opframe.grad.makers import gradient
from opframe.graph.nodes import Blob, Op
from opframe.loops.functions import erf, truncated_quotient
from opframe.ops import built_in as ops
from opframe.ops.definitions import composition, elementwise, reference
from opframe.schema.tensor import Array, is_float


def _unary(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    return lambda X: function(X)


def _binary(function: Callable[[Array, Array], Array]) -> Callable[[Array, Array], Array]:
    return lambda A, B: function(A, B)


_UNARY: dict[str, Callable[[Array], Array]] = {
    "Neg": np.negative, "Abs": np.absolute, "Sign": np.sign, "Floor": np.floor, "Ceil": np.ceil, "Round": np.rint,
    "Exp": np.exp, "Expm1": np.expm1, "Log": np.log, "Log1p": np.log1p, "Sqrt": np.sqrt, "Erf": erf,
    "Sin": np.sin, "Cos": np.cos, "Tan": np.tan, "Asin": np.arcsin, "Acos": np.arccos, "Atan": np.arctan,
    "Sinh": np.sinh, "Cosh": np.cosh, "Tanh": np.tanh, "Asinh": np.arcsinh, "Acosh": np.arccosh, "Atanh": np.arctanh,
    "Not": np.logical_not, "BitwiseNot": np.invert, "IsNaN": np.isnan,
}  # fmt: skip
_BINARY: dict[str, Callable[[Array, Array], Array]] = {
    "Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": truncated_quotient, "Pow": np.power,
    "Max": np.maximum, "Min": np.minimum, "Less": np.less, "LessOrEqual": np.less_equal, "Equal": np.equal,
    "And": np.logical_and, "Or": np.logical_or, "Xor": np.logical_xor,
    "BitwiseAnd": np.bitwise_and, "BitwiseOr": np.bitwise_or, "BitwiseXor": np.bitwise_xor,
}  # fmt: skip

for _name in _UNARY:
    elementwise(_name)(_unary(_UNARY[_name]))
for _name in _BINARY:
    elementwise(_name)(_binary(_BINARY[_name]))


@elementwise("Mod")
def remainder(A: Array, B: Array, *, fmod: bool) -> Array:
    return np.fmod(A, B) if fmod else np.remainder(A, B)


@elementwise("BitShift")
def bit_shift(A: Array, B: Array, *, direction: str) -> Array:
    return A << B if direction == "LEFT" else A >> B


@elementwise("IsInf")
def is_infinite(X: Array, *, detect_negative: bool, detect_positive: bool) -> Array:
    return (np.isneginf(X) & detect_negative) | (np.isposinf(X) & detect_positive)


@elementwise("Where")
def where(condition: Array, A: Array, B: Array) -> Array:
    return np.where(condition, A, B)


@elementwise("Cast")
def cast(X: Array, *, to: str) -> Array:
    return X.astype(to)


# The next three ops need separate references, because NumPy's result for some integers is different or undefined.


@reference("Div")
def divide(A: Array, B: Array) -> Array:
    return A / B if A.dtype.kind == "f" else np.where(B == 0, 0, (A - np.fmod(A, B)) // B).astype(A.dtype)


@reference("Pow")
def power(A: Array, B: Array) -> Array:
    if A.dtype.kind != "i":
        return A**B
    return np.where(B < 0, np.where((A == 1) | (A == -1), A ** (B % 2), 0), A ** np.maximum(B, 0)).astype(A.dtype)


@reference("Cast")
def cast_reference(X: Array, *, to: str) -> Array:
    if not is_float(X.dtype) or np.dtype(to).kind not in "iu":
        return X.astype(to)
    limits, wide = np.iinfo(to), np.nan_to_num(X.astype(np.float64))
    inside = np.where((wide > limits.min) & (wide < limits.max), wide, 0).astype(to)
    return np.where(wide >= limits.max, limits.max, np.where(wide <= limits.min, limits.min, inside))


@reference("Sum")
def total(*Xs: Array) -> Array:
    return functools.reduce(operator.add, Xs)


@composition("Sum")
def total_ops(*Xs: Blob) -> Blob:
    return functools.reduce(operator.add, Xs)


@elementwise("Relu")
def relu(X: Array) -> Array:
    return np.maximum(X, 0)


@elementwise("ReluGradient")
def relu_gradient(dY: Array, Y: Array) -> Array:
    return np.where(Y <= 0, 0, dY)


@elementwise("LeakyRelu")
def leaky_relu(X: Array, *, alpha: float) -> Array:
    return np.where(X > 0, X, alpha * X)


@elementwise("PRelu")
def prelu(X: Array, slope: Array) -> Array:
    return np.where(X > 0, X, slope * X)


@elementwise("Clip")
def clip(X: Array, min: Array | None, max: Array | None) -> Array:
    raised = X if min is None else np.maximum(X, min)
    return raised if max is None else np.minimum(raised, max)


@elementwise("Sigmoid")
def sigmoid(X: Array) -> Array:
    return 1 / (1 + np.exp(-X))


@elementwise("Softplus")
def softplus(X: Array) -> Array:
    return np.maximum(X, 0) + np.log1p(np.exp(-np.abs(X)))


@elementwise("Swish")
def swish(X: Array, *, alpha: float) -> Array:
    return X / (1 + np.exp(-alpha * X))


@elementwise("Elu")
def elu(X: Array, *, alpha: float) -> Array:
    return np.where(X > 0, X, alpha * np.expm1(X))


@elementwise("HardSigmoid")
def hard_sigmoid(X: Array, *, alpha: float, beta: float) -> Array:
    return np.clip(alpha * X + beta, 0, 1)


@gradient("HardSigmoid")
def hard_sigmoid_gradient(op: Op, dY: Blob, wanted: frozenset[str]) -> dict[str, Blob | None]:
    (X,), alpha, beta = op.inputs, op.attrs["alpha"], op.attrs["beta"]
    if alpha == 0:
        return {"X": None}
    # X is compared with the ends of the slope, because `alpha * X + beta` may round to either side of 0 or 1 there.
    with np.errstate(over="ignore"):
        low, high = np.sort(np.array([-beta / alpha, (1 - beta) / alpha], X.dtype))
    return {"X": ops.Where(ops.And(ops.Less(low, X), ops.Less(X, high)), alpha * dY, 0)}


@elementwise("HardSwish")
def hard_swish(X: Array) -> Array:
    return X * hard_sigmoid(X, alpha=1 / 6, beta=0.5)


@elementwise("Gelu")
def gelu(X: Array, *, approximate: str) -> Array:
    if approximate == "tanh":
        return 0.5 * X * (1 + np.tanh(math.sqrt(2 / math.pi) * (X + 0.044715 * X**3)))
    return 0.5 * X * (1 + erf(X * math.sqrt(0.5)))
