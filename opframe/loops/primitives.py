"""The scalar operations that every rule is made of, defined here in NumPy. Each device has its own code for them.

The operands of one primitive share a dtype, but for the condition of Where. Max and Min keep a NaN. On integers,
arithmetic wraps, a divisor of 0 gives 0, Div truncates where FloorDiv rounds down, and Pow gives 1 / x**-n,
truncated, for a negative n. Round goes to even. Cast from float to integer saturates, and makes NaN 0. A shift
by a negative count, or by the width or more, moves every bit out.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from opframe.schema.tensor import Array, DType, is_float

BOOL, INT64 = np.dtype(bool), np.dtype(np.int64)

FLOAT_ONLY = {
    "Exp", "Expm1", "Log", "Log1p", "Log2", "Log10", "Sqrt", "Hypot", "Tanh", "Erf", "Sin", "Cos", "Atan2", "Floor",
    "Round", "Fmod",
}  # fmt: skip
COMPARISONS = {"Less", "LessOrEqual", "Equal", "Inside"}


def _divide(a: Array, b: Array) -> Array:
    quotient: Array = a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b
    return quotient


def _power(base: Array, exponent: Array) -> Array:
    if base.dtype.kind != "i":
        return np.asarray(base**exponent)
    inverse = np.where(np.abs(base) == 1, base ** (exponent % 2), 0)
    return np.where(exponent < 0, inverse, base ** np.maximum(exponent, 0))


def _cast(x: Array, dtype: DType) -> Array:
    if not is_float(x.dtype) or dtype.kind not in "iu":
        return x
    limits, wide = np.iinfo(dtype), np.nan_to_num(x.astype(np.float64))
    inside = np.where((wide > limits.min) & (wide < limits.max), wide, 0).astype(dtype)
    return np.where(wide >= limits.max, limits.max, np.where(wide <= limits.min, limits.min, inside))


_DEFINITIONS: dict[str, Callable[..., Array]] = {
    "Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": _divide, "Neg": np.negative, "Abs": np.absolute,
    "Max": np.maximum, "Min": np.minimum, "Pow": _power, "FloorDiv": np.floor_divide, "Mod": np.remainder,
    "Fmod": np.fmod, "Less": np.less, "LessOrEqual": np.less_equal, "Equal": np.equal, "And": np.bitwise_and,
    "Or": np.bitwise_or, "Xor": np.bitwise_xor, "Not": np.invert, "Where": np.where, "Exp": np.exp, "Expm1": np.expm1,
    "Log": np.log, "Log1p": np.log1p, "Sqrt": np.sqrt, "Tanh": np.tanh, "Sin": np.sin, "Cos": np.cos,
    "Floor": np.floor, "Round": np.rint, "Erf": np.vectorize(math.erf, otypes=[float]),
    "Log2": np.log2, "Log10": np.log10, "Hypot": np.hypot, "Atan2": np.arctan2, "CopySign": np.copysign,
    "ShiftLeft": np.left_shift, "ShiftRight": np.right_shift,
    # Only the compiler writes these two. MulAdd may round once or twice.
    "Inside": lambda place, size: (place >= 0) & (place < size), "MulAdd": lambda a, b, c: a * b + c,
}  # fmt: skip
PRIMITIVES = {*_DEFINITIONS, "Cast"}


def compute(op: str, operands: Sequence[Array], dtype: DType) -> Array:
    """Evaluate one primitive on arrays that broadcast, or on NumPy's scalars."""
    with np.errstate(all="ignore"):
        result = _cast(operands[0], dtype) if op == "Cast" else _DEFINITIONS[op](*operands)
        return np.asarray(result).astype(dtype, copy=False)


def identity_of(combine: str, dtype: DType) -> float:
    """What a reduction by Add, Mul, Max or Min gives over no values."""
    if combine in ("Add", "Mul"):
        return int(combine == "Mul")
    if dtype.kind == "f":
        return -math.inf if combine == "Max" else math.inf
    lowest, highest = (0, 1) if dtype == BOOL else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return lowest if combine == "Max" else highest
