"""Writes the loop IR's primitives and reductions in ONNX's ops, with the meanings of `loops/primitives.py`."""

import functools
import math
import operator
from collections.abc import Callable, Sequence

import numpy as np

from opframe.interop.onnx.exporting.builder import OnnxValue
from opframe.loops.primitives import BOOL, INT64
from opframe.schema.tensor import HALVES, DType, is_float

_ON_BOOL = {"Add": "Or", "Max": "Or", "Mul": "And", "Min": "And"}
REDUCTIONS = {"Add": "ReduceSum", "Mul": "ReduceProd", "Max": "ReduceMax", "Min": "ReduceMin"}
_ERF_IS_ONE = 6.0  # from here on, erf rounds to 1 in float64
_ERF_POINTS = 32  # with so many, the quadrature is as exact as float64 below _ERF_IS_ONE


def primitive(op: str, operands: Sequence[OnnxValue], dtype: DType) -> OnnxValue:
    first, builder = operands[0], operands[0].builder
    if op == "Cast":
        return cast(first, dtype)
    if op == "Where":
        return builder.where(*operands)
    if first.dtype == BOOL:
        return builder.op(_ON_BOOL.get(op, op), *operands)
    written = (_ON_FLOATS if is_float(first.dtype) else _ON_INTEGERS).get(op)
    return written(*operands) if written else builder.op(op, *operands)


def cast(x: OnnxValue, dtype: DType) -> OnnxValue:
    """Writes a Cast that saturates and turns NaN into 0. ONNX's is undefined where a float does not fit."""
    if not is_float(x.dtype) or dtype.kind not in "iu":
        return x.cast(dtype)
    x, limits, where = x.cast(np.float32) if x.dtype in HALVES else x, np.iinfo(dtype), x.builder.where
    low, high = float(limits.min), float(limits.max)
    if dtype.itemsize < x.dtype.itemsize:  # the float holds both limits, and this is several times as fast as Where
        return x.builder.op("Clip", x, low, high).cast(dtype) * x.equals(x).cast(dtype)
    inside = where((x > low) & (x < high), x, 0).cast(dtype)
    return where(x >= high, limits.max, where(x <= low, limits.min, inside))


def reduce(combine: str, x: OnnxValue, axes: Sequence[int], keepdims: bool = False) -> OnnxValue:
    builder = x.builder

    def over(op: str, value: OnnxValue) -> OnnxValue:
        return builder.op(op, value, builder.ints(axes), keepdims=int(keepdims))

    if not axes:
        return x
    if x.dtype == BOOL:
        is_any = _ON_BOOL[combine] == "Or"
        found = over("ReduceSum", (x if is_any else ~x).cast(INT64)) > 0
        return found if is_any else ~found
    if combine in ("Add", "Mul"):
        return over(REDUCTIONS[combine], x)
    if x.dtype.kind == "f":  # a runtime may pass over a NaN, and only a NaN makes a sum of magnitudes one
        return over(REDUCTIONS[combine], x) + only_nan(over("ReduceSum", abs(x)))
    if x.dtype.itemsize < 4 or x.dtype == np.uint32:  # over nothing, it gives a limit of the wider dtype
        wide, limits = over(REDUCTIONS[combine], x.cast(INT64)), np.iinfo(x.dtype)
        return builder.where(wide < limits.min, limits.min, builder.where(wide > limits.max, limits.max, wide)).cast(
            x.dtype
        )
    if x.dtype == np.uint64:
        return _top_bit_flipped(over(REDUCTIONS[combine], sort_key(x))).cast(x.dtype)
    return over(REDUCTIONS[combine], x)


def only_nan(x: OnnxValue) -> OnnxValue:
    """Gives NaN where x is NaN, and 0 elsewhere."""
    return x.builder.where(x.builder.op("IsNaN", x), x, 0)


def _top_bit_flipped(x: OnnxValue) -> OnnxValue:
    return x.builder.op("BitwiseXor", x, np.iinfo(np.int64).min)


def sort_key(x: OnnxValue) -> OnnxValue:
    """Gives keys that sort as `x` does: floats without NaN, or int64.

    NaN counts as the largest value, and inf as the largest finite float.
    """
    builder = x.builder
    if x.dtype.kind == "f":
        return builder.where(builder.op("IsNaN", x), math.inf, builder.op("Min", x, float(np.finfo(x.dtype).max)))
    return _top_bit_flipped(x.cast(INT64)) if x.dtype == np.uint64 else x.cast(INT64)


def _expm1(x: OnnxValue) -> OnnxValue:
    """Near 0, dividing by the logarithm cancels the rounding error of the power."""
    where, power = x.builder.where, x.builder.op("Exp", x)
    near = where(power.equals(1), x, (power - 1) * x / x.builder.op("Log", power))
    return where(abs(x) < 0.5, near, power - 1)


def _log1p(x: OnnxValue) -> OnnxValue:
    total = x + 1
    return x.builder.where(total.equals(1) | x.equals(math.inf), x, x.builder.op("Log", total) * (x / (total - 1)))


def _erf(x: OnnxValue) -> OnnxValue:
    """ONNX Runtime has none for float64, so that is its integral by Gauss-Legendre quadrature."""
    builder = x.builder
    if x.dtype != np.float64:
        return builder.op("Erf", x)
    points, weights = np.polynomial.legendre.leggauss(_ERF_POINTS)
    squares = builder.unsqueeze(x * x, [-1]) * builder.constant(-(((points + 1) / 2) ** 2))
    terms = builder.op("Exp", squares) * builder.constant(weights / math.sqrt(math.pi))
    last = builder.ints([-1])
    integral = x * builder.op("Squeeze", builder.op("ReduceSum", terms, last), last)
    return builder.where(abs(x) > _ERF_IS_ONE, builder.op("Sign", x), integral)


def _sign_bit(x: OnnxValue) -> OnnxValue:
    return (x < 0) | (1 / x < 0)


def _copy_sign(a: OnnxValue, b: OnnxValue) -> OnnxValue:
    return abs(a) * (1 - 2 * _sign_bit(b).cast(a.dtype))


def _legs(a: OnnxValue, b: OnnxValue) -> tuple[OnnxValue, OnnxValue]:
    """Gives the larger of the two magnitudes, and the ratio of the smaller to it."""
    builder = a.builder
    longer, shorter = (builder.op(op, abs(a), abs(b)) for op in ("Max", "Min"))
    return longer, builder.where(longer.equals(shorter), (longer > 0).cast(a.dtype), shorter / longer)


def _hypot(a: OnnxValue, b: OnnxValue) -> OnnxValue:
    builder, (longer, ratio) = a.builder, _legs(a, b)
    is_infinite = builder.op("IsInf", a) | builder.op("IsInf", b)
    return builder.where(is_infinite, math.inf, longer * builder.op("Sqrt", 1 + ratio * ratio))


def _atan2(y: OnnxValue, x: OnnxValue) -> OnnxValue:
    builder, (_, ratio) = y.builder, _legs(y, x)
    angle = builder.op("Atan", ratio.cast(np.float32)).cast(y.dtype)
    if y.dtype == np.float64:  # what is left of the angle is so small that it equals its tangent
        sine, cosine = builder.op("Sin", angle), builder.op("Cos", angle)
        angle += (ratio * cosine - sine) / (cosine + ratio * sine)
    angle = builder.where(abs(y) > abs(x), math.pi / 2 - angle, angle)
    return _copy_sign(builder.where(_sign_bit(x), math.pi - angle, angle), y)


def _float_div(a: OnnxValue, b: OnnxValue) -> OnnxValue:
    """Writes `1 / b` as Reciprocal, since ONNX Runtime can break a graph when it fuses that Div with a product."""
    is_one = a.array is not None and not a.array.ndim and a.array == 1
    return a.builder.op("Reciprocal", b) if is_one else a / b


def _fmod(a: OnnxValue, b: OnnxValue) -> OnnxValue:
    return a.builder.op("Mod", a, b, fmod=1)


def _crosses_zero(rest: OnnxValue, b: OnnxValue) -> OnnxValue:
    """Tells whether a truncated quotient with this remainder lies above the floor."""
    return ~rest.equals(0) & ((rest < 0) ^ (b < 0))


def _float_mod(a: OnnxValue, b: OnnxValue) -> OnnxValue:
    rest = _fmod(a, b)
    return a.builder.where(_crosses_zero(rest, b), rest + b, rest)


def _float_floor_div(a: OnnxValue, b: OnnxValue) -> OnnxValue:
    rest = _fmod(a, b)
    floor = a.builder.op("Round", (a - rest) / b) - _crosses_zero(rest, b).cast(a.dtype)
    return a.builder.where(b.equals(0), a / b, floor)


def _is_positive(x: OnnxValue) -> bool:
    return x.array is not None and bool((x.array > 0).all())


def _divided(a: OnnxValue, b: OnnxValue) -> tuple[OnnxValue, OnnxValue]:
    """Gives the truncated quotient and its remainder. It avoids dividing by 0 or -1, on which a processor can trap."""
    if _is_positive(b):
        return a / b, a - a / b * b
    is_trivial = b.equals(0) | b.equals(-1) if b.dtype.kind == "i" else b.equals(0)
    divisor = a.builder.where(is_trivial, 1, b)
    return a.builder.where(is_trivial, a * b, a / divisor), a - a / divisor * divisor


def _floor_div(a: OnnxValue, b: OnnxValue) -> OnnxValue:
    quotient, rest = _divided(a, b)
    return quotient if a.dtype.kind == "u" else quotient - _crosses_zero(rest, b).cast(a.dtype)


def _mod(a: OnnxValue, b: OnnxValue) -> OnnxValue:
    if _is_positive(b):
        return a.builder.op("Mod", a, b)
    rest = _divided(a, b)[1]
    return rest if a.dtype.kind == "u" else rest + _crosses_zero(rest, b).cast(a.dtype) * b


def _power(base: OnnxValue, exponent: OnnxValue) -> OnnxValue:
    """Raises integers to a power by squaring, since ONNX Runtime would take them through a float."""
    builder, bits = base.builder, np.iinfo(base.dtype).max.bit_length()
    if exponent.array is not None and exponent.array.size and _is_positive(exponent):
        bits = int(exponent.array.max()).bit_length()
    factors, square = [], base
    for bit in range(bits):
        factors.append(builder.where(builder.op("BitwiseAnd", exponent, 1 << bit).equals(0), 1, square))
        square *= square
    power: OnnxValue = functools.reduce(operator.mul, factors)
    return builder.where((exponent < 0) & ~abs(base).equals(1), 0, power)


def _shift(x: OnnxValue, count: OnnxValue, direction: str) -> OnnxValue:
    """ONNX shifts only unsigned integers. A negative one moves right as its complement does."""
    builder, fits = x.builder, (count >= 0) & (count < 8 * x.dtype.itemsize)
    sign = 0 - (x < 0).cast(x.dtype) if direction == "RIGHT" else 0
    bits, steps = builder.op("BitwiseXor", x, sign).cast(np.uint64), builder.where(fits, count, 0).cast(np.uint64)
    moved = builder.op("BitShift", bits, steps, direction=direction).cast(x.dtype)
    return builder.op("BitwiseXor", builder.where(fits, moved, 0), sign)


def _bitwise(op: str) -> Callable[..., OnnxValue]:
    return lambda *operands: operands[0].builder.op(f"Bitwise{op}", *operands)


_ON_FLOATS: dict[str, Callable[..., OnnxValue]] = {
    "Expm1": _expm1, "Log1p": _log1p, "Erf": _erf, "CopySign": _copy_sign, "Hypot": _hypot, "Atan2": _atan2,
    "Fmod": _fmod, "Mod": _float_mod, "FloorDiv": _float_floor_div, "MulAdd": lambda a, b, c: a * b + c,
    "Div": _float_div,
    "Log2": lambda x: x.builder.op("Log", x) / math.log(2), "Log10": lambda x: x.builder.op("Log", x) / math.log(10),
}  # fmt: skip
_ON_INTEGERS: dict[str, Callable[..., OnnxValue]] = {
    "Neg": lambda x: 0 - x, "Div": lambda a, b: _divided(a, b)[0], "FloorDiv": _floor_div, "Mod": _mod, "Pow": _power,
    "ShiftLeft": functools.partial(_shift, direction="LEFT"),
    "ShiftRight": functools.partial(_shift, direction="RIGHT"),
    "Inside": lambda place, size: (place >= 0) & (place < size), "MulAdd": lambda a, b, c: a * b + c,
    **{op: _bitwise(op) for op in ("And", "Or", "Xor", "Not")},
}  # fmt: skip
