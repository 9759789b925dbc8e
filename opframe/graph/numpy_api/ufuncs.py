"""NumPy's ufuncs, and the other functions that work element by element."""

import functools
import math
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from opframe.graph.nodes import Blob
from opframe.graph.numpy_api.promotion import (
    BlobLike,
    as_blob,
    as_blobs,
    cast,
    floating,
    net_of,
    op,
    operand,
    promoted,
    resolved,
    widened,
)
from opframe.graph.protocols import OptionalDType, implements
from opframe.schema.tensor import HALVES, as_dtype, is_float

# A recipe takes blobs that are promoted already. Many give `Any`, since NumPy's stubs say that a ufunc gives an array.
_Recipe = Callable[..., Any]


def _op(name: str, **attrs: object) -> _Recipe:
    return functools.partial(op, name, **attrs)


def _same(x: Blob) -> Any:
    return x


def _signbit(x: Blob) -> Blob:
    """The reciprocal tells -0 from 0. A NaN counts as positive."""
    return (x < 0) | (1 / x < 0)


def _floor_divide(a: Blob, b: Blob) -> Any:
    """The floor of the rounded quotient would be one too large for 1 // 0.1."""
    rest = np.fmod(a, b)
    is_above = cast((rest != 0) & ((rest < 0) ^ (b < 0)), a.dtype)
    if not is_float(a.dtype):
        return op("Div", a, b) - is_above
    whole, rough = np.rint((a - rest) / b) - is_above, np.floor(a / b)
    return np.where(b == 0, rough, np.where(whole == 0, np.copysign(0, rough), whole))


def _hypot(a: Blob, b: Blob) -> Any:
    larger = np.maximum(abs(a), abs(b))
    scale = np.where((larger > 0) & (larger < math.inf), larger, 1)  # so that no square overflows
    return np.where(np.isinf(a) | np.isinf(b), math.inf, scale * np.sqrt(np.square(a / scale) + np.square(b / scale)))


def _arctan2(y: Blob, x: Blob) -> Any:
    """The smaller is divided by the larger, so that the gradient is finite on both axes."""
    is_steep = abs(y) > abs(x)
    small, large = np.where(is_steep, x, y), np.where(is_steep, y, x)
    is_infinite = np.isinf(small)
    divisor = np.where(large == 0, np.copysign(1, large), np.where(is_infinite, np.sign(large), large))
    angle = np.arctan(np.where(is_infinite, np.sign(small), small) / divisor)
    half_turn = np.copysign(math.pi, y)
    return np.where(is_steep, half_turn / 2 - angle, np.where(_signbit(x), angle + half_turn, angle))


def _logaddexp(a: Blob, b: Blob) -> Any:
    larger, smaller = np.where(a < b, b, a), np.where(a < b, a, b)
    return larger + np.log1p(np.exp(np.where((a == b) & np.isinf(a), 0, smaller - larger)))


def _logarithm(base: float) -> _Recipe:
    """The logarithm is taken in float64, so that a power of the base gives a whole number in float32."""
    return lambda x: np.log(cast(x, np.float64)) / math.log(base)


_ONE_OP: dict[np.ufunc, _Recipe] = {
    **{ufunc: _op(name) for ufunc, name in {
        np.add: "Add", np.subtract: "Sub", np.multiply: "Mul", np.divide: "Div", np.power: "Pow", np.float_power: "Pow",
        np.remainder: "Mod", np.maximum: "Max", np.minimum: "Min", np.negative: "Neg", np.absolute: "Abs",
        np.fabs: "Abs", np.sign: "Sign", np.exp: "Exp", np.expm1: "Expm1", np.log: "Log", np.log1p: "Log1p",
        np.sqrt: "Sqrt", np.sin: "Sin", np.cos: "Cos", np.tan: "Tan", np.arcsin: "Asin", np.arccos: "Acos",
        np.arctan: "Atan", np.sinh: "Sinh", np.cosh: "Cosh", np.tanh: "Tanh", np.arcsinh: "Asinh", np.arccosh: "Acosh",
        np.arctanh: "Atanh", np.floor: "Floor", np.ceil: "Ceil", np.rint: "Round", np.isnan: "IsNaN", np.isinf: "IsInf",
        np.less: "Less", np.less_equal: "LessOrEqual", np.equal: "Equal", np.bitwise_and: "BitwiseAnd",
        np.bitwise_or: "BitwiseOr", np.bitwise_xor: "BitwiseXor", np.invert: "BitwiseNot",
    }.items()},
    np.fmod: _op("Mod", fmod=True),
    np.left_shift: _op("BitShift", direction="LEFT"),
    np.right_shift: _op("BitShift", direction="RIGHT"),
    np.greater: lambda a, b: op("Less", b, a),
    np.greater_equal: lambda a, b: op("LessOrEqual", b, a),
    np.not_equal: lambda a, b: op("Not", op("Equal", a, b)),
    np.positive: _same,
    np.conjugate: lambda x: op("Mul", x, 1),
    np.square: lambda x: op("Mul", x, x),
    np.reciprocal: lambda x: op("Div", 1, x),
    np.exp2: lambda x: op("Pow", 2, x),
}  # fmt: skip
_DERIVED: dict[np.ufunc, _Recipe] = {
    np.floor_divide: _floor_divide,
    np.trunc: lambda x: np.where(x < 0, np.ceil(x), np.floor(x)),
    np.isfinite: lambda x: abs(x) < math.inf,
    np.signbit: _signbit,
    np.copysign: lambda a, b: np.where(_signbit(a) ^ _signbit(b), -a, a),
    np.fmax: lambda a, b: np.where((a < b) | (a != a), b, a),
    np.fmin: lambda a, b: np.where((b < a) | (a != a), b, a),
    np.heaviside: lambda x, at_zero: np.where(x == 0, at_zero, np.maximum(np.sign(x), 0)),
    np.hypot: _hypot,
    np.arctan2: _arctan2,
    np.logaddexp: _logaddexp,
    np.log2: _logarithm(2),
    np.log10: _logarithm(10),
    np.cbrt: lambda x: np.copysign(abs(cast(x, np.float64)) ** (1 / 3), x),
    **dict.fromkeys((np.deg2rad, np.radians), lambda x: x * (math.pi / 180)),
    **dict.fromkeys((np.rad2deg, np.degrees), lambda x: x * (180 / math.pi)),
}
_ON_INTEGERS: dict[np.ufunc, _Recipe] = {
    **dict.fromkeys((np.floor, np.ceil, np.trunc), _same),
    **dict.fromkeys((np.isnan, np.isinf), lambda x: np.zeros_like(x, bool)),
    np.isfinite: lambda x: np.ones_like(x, bool),
}
_ON_BOOLS: dict[np.ufunc, _Recipe] = {
    **_ON_INTEGERS,
    **dict.fromkeys((np.logical_or, np.bitwise_or, np.add, np.maximum), _op("Or")),
    **dict.fromkeys((np.logical_and, np.bitwise_and, np.multiply, np.minimum), _op("And")),
    **dict.fromkeys((np.logical_xor, np.bitwise_xor), _op("Xor")),
    **dict.fromkeys((np.logical_not, np.invert), _op("Not")),
    np.absolute: _same,
}
_LOGICAL = (np.logical_and, np.logical_or, np.logical_xor, np.logical_not)
_COMPARISONS = (np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal)


def _beyond(number: object, x: object) -> bool:
    """Whether `number` is a Python integer outside the range of the integer dtype of `x`."""
    if type(number) is not int or not isinstance(x, Blob) or x.dtype.kind not in "iu":
        return False
    return not np.iinfo(x.dtype).min <= number <= np.iinfo(x.dtype).max


def _apply(ufunc: np.ufunc, /, *values: BlobLike, dtype: OptionalDType = None) -> Any:
    """Promote the operands as NumPy does for this ufunc, and append its recipe for their dtype."""
    net = net_of(values)
    operands = [operand(net, value) for value in values]
    if ufunc in _LOGICAL:
        return _ON_BOOLS[ufunc](*(as_blob(net, x, bool) for x in operands))
    if ufunc in _COMPARISONS:
        operands = [
            (math.inf if x > 0 else -math.inf) if _beyond(x, y) else x for x, y in zip(operands, operands[::-1])
        ]
    fixed = {} if dtype is None else {"signature": (*[None] * ufunc.nin, as_dtype(dtype))}
    *dtypes, result = resolved(lambda kinds: ufunc.resolve_dtypes((*kinds, None), **fixed), operands)  # type: ignore[arg-type]
    blobs = [as_blob(net, x, own) for x, own in zip(operands, dtypes)]
    if dtypes[0] != dtypes[-1]:  # a comparison of int64 with uint64, which no dtype holds both of
        rough, exact = (ufunc(*promoted(*blobs, dtype=common)) for common in (np.float64, np.uint64))
        return np.where((blobs[0] < 0) | (blobs[1] < 0), rough, exact)
    special = {"b": _ON_BOOLS, "i": _ON_INTEGERS, "u": _ON_INTEGERS}.get(dtypes[0].kind, {})
    if recipe := special.get(ufunc) or _ONE_OP.get(ufunc):
        return recipe(*blobs)
    return cast(_DERIVED[ufunc](*map(widened, blobs)), result)


def _outer(ufunc: np.ufunc, /, A: BlobLike, B: BlobLike, *, dtype: OptionalDType = None) -> object:
    a, b = as_blobs(A, B)
    return _apply(ufunc, a.reshape(*a.shape, *[1] * b.ndim) if b.ndim else a, b, dtype=dtype)


for _ufunc in (*_ONE_OP, *_DERIVED, *_LOGICAL):
    implements(_ufunc)(functools.partial(_apply, _ufunc))
    implements(_ufunc.outer)(functools.partial(_outer, _ufunc))

implements(np.divmod)(lambda a, b: (np.floor_divide(a, b), np.remainder(a, b)))


@implements(np.where)
def where(condition: BlobLike, *choices: BlobLike) -> object:
    if len(choices) != 2:
        if choices:
            raise ValueError("it takes both choices or neither")
        return np.nonzero(condition)
    net = net_of([condition, *choices])
    return op("Where", as_blob(net, condition, bool), *promoted(*choices, net=net))


@implements(np.clip)
def clip(
    a: BlobLike,
    a_min: BlobLike = None,
    a_max: BlobLike = None,
    out: None = None,
    *,
    min: BlobLike = None,
    max: BlobLike = None,
) -> Blob:
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    # A bound that no element can reach is no bound, and need not fit the dtype.
    low, high = None if _beyond(low, a) and low < 0 else low, None if _beyond(high, a) and high > 0 else high
    bounds = {ufunc: bound for ufunc, bound in ((np.maximum, low), (np.minimum, high)) if bound is not None}
    result, *limits = promoted(a, *bounds.values())
    for ufunc, limit in zip(bounds, limits):
        result = _apply(ufunc, result, limit)
    return result


@implements(np.round, np.around)
def round(a: Blob, decimals: int = 0, out: None = None) -> object:
    """Scale by a power of ten, round and scale back, as NumPy does."""
    if a.dtype.kind in "iu" and decimals >= 0:
        return a
    if decimals == 0:
        return np.rint(a)
    x, scale = floating(a), 10.0 ** abs(decimals)
    rounded: Any = np.rint(x * scale) / scale if decimals > 0 else np.rint(x / scale) * scale
    return cast(rounded, a.dtype)


@implements(np.nan_to_num)
def nan_to_num(x: Blob, *, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None) -> Blob:
    if not is_float(x.dtype):
        return x
    largest = float((ml_dtypes.finfo if x.dtype in HALVES else np.finfo)(x.dtype).max)
    high, low = largest if posinf is None else posinf, -largest if neginf is None else neginf
    return op("Where", x == math.inf, high, op("Where", x == -math.inf, low, op("Where", np.isnan(x), nan, x)))


@implements(np.isclose)
def isclose(a: BlobLike, b: BlobLike, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> object:
    x, y = map(floating, promoted(a, b))
    close = ((abs(x - y) <= atol + rtol * abs(y)) & np.isfinite(y)) | (x == y)
    return close | (np.isnan(x) & np.isnan(y)) if equal_nan else close
