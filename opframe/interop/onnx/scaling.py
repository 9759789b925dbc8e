"""Gives `floor(size * factor)` as a symbolic size, rounded exactly as a file's float arithmetic rounds it.

The product is rounded to a float first. In float32, 10 * 1.3 gives 13, and 90 * 1.3 gives just under 117.
"""

import functools
import math
from fractions import Fraction

import numpy as np

from opframe.ops.resizing import as_ratio
from opframe.schema.size import Dim, Size, at_least, maximum, minimum
from opframe.schema.tensor import Array, DType

_LARGEST_SIZE = 2**20  # up to which a short expression is tried against the floats
_PRODUCT_BITS = 24


def _floored(sizes: Array, factor: float, divides: bool) -> Array:
    with np.errstate(all="ignore"):
        floats: Array = np.floor(sizes / factor if divides else sizes * factor)
    return floats


@functools.lru_cache(maxsize=256)
def _short_ratio(factor: float, dtype: DType, divides: bool, is_signed: bool) -> tuple[int, int] | None:
    """Finds `(a, b)` such that `size * a // b` is what the floats give, as `(7, 10)` is for 0.7 in float32."""
    a, b = as_ratio(factor)[:: -1 if divides else 1]
    if b == 1 and Fraction(factor) ** (-1 if divides else 1) == a:
        return a, b
    sizes = np.arange(-_LARGEST_SIZE if is_signed else 0, _LARGEST_SIZE + 1)
    agree = max(a, b) < 2**32 and np.array_equal(_floored(sizes.astype(dtype), factor, divides), sizes * a // b)
    return (a, b) if agree else None


def scaled_size(size: Dim, factor: float, dtype: DType, divides: bool = False) -> Dim:
    """Gives `floor(size * factor)` or `floor(size / factor)` as `dtype` computes it. 0 < factor < inf must hold."""
    if not isinstance(size, Size):
        return int(_floored(np.array(size, dtype), factor, divides))
    if short := _short_ratio(factor, dtype, divides, not at_least(size, 0)):
        return size * short[0] // short[1]
    # A product rounds up to an integer if it is within half a unit in the last place of it. That half unit is
    # 2**-precision times the largest power of two that the product reaches. The sum counts that power in halves.
    ratio, precision = Fraction(factor) ** (-1 if divides else 1), np.finfo(dtype).nmant + 1
    magnitude = maximum(size, -size)
    halves: Dim = 1
    for bit in range(_PRODUCT_BITS):
        halves += 2**bit * minimum(magnitude // math.ceil(2**bit / ratio), 1)
    unit: int = 2 ** (precision + 1)
    return (size * ratio.numerator * unit + halves * ratio.denominator) // (ratio.denominator * unit)
