"""Conversions between any two dtypes. 16-bit floats are handled as bits, so no device needs instructions for them."""

import numpy as np
import numpy.typing as npt

from opframe.schema.tensor import BFLOAT16, FLOAT16

from .values import BOOL, IrValue, where

_HALF_INFINITY, _HALF_NAN, _HALF_SMALLEST_NORMAL, _HALF_SIGN = 0x7C00, 0x7E00, 0x0400, 0x8000


def cast(value: IrValue, dtype: npt.DTypeLike) -> IrValue:
    """Convert a value. A float that becomes an integer saturates, and NaN gives 0. An integer wraps."""
    dtype = np.dtype(dtype)
    if value.dtype == dtype:
        return value
    if value.dtype == FLOAT16:
        return cast(_from_half(value), dtype)
    if value.dtype == BFLOAT16:
        return cast((value.bits().convert(np.uint32) << 16).view(np.float32), dtype)
    if dtype == BFLOAT16:
        return _to_bfloat16(cast(value, np.float32))
    if dtype == FLOAT16:
        return _to_half(value if value.dtype.kind == "f" else value.convert(np.float32))
    if dtype == BOOL:
        return ~value.equals(0)
    if value.dtype.kind == "f" and dtype.kind != "f":
        return _saturate(value, dtype)
    return value.convert(dtype)


def _saturate(value: IrValue, dtype: npt.DTypeLike) -> IrValue:
    limits = np.iinfo(np.dtype(dtype).name)
    beyond = float(limits.max + 1)  # a power of two, so exact, which the largest integer may not be
    fitting = where(value < beyond, value.at_least(limits.min), 0)
    return where(value >= beyond, limits.max, fitting.convert(dtype))


def _from_half(half: IrValue) -> IrValue:
    bits = half.bits().convert(np.int32)
    magnitude = bits & (_HALF_SIGN - 1)
    normal = (magnitude << 13) + where(magnitude < _HALF_INFINITY, bits.like((127 - 15) << 23), (255 - 31) << 23)
    denormal = magnitude.convert(np.float32) * 2.0**-24
    unsigned = where(magnitude < _HALF_SMALLEST_NORMAL, denormal, normal.view(np.float32))
    return unsigned.with_sign_of(bits << 16)


def _to_half(value: IrValue) -> IrValue:
    """Round a float32 or a float64 to float16 in one step, with ties to even."""
    info = np.finfo(value.dtype.name)
    dropped = info.nmant - 10
    magnitude = abs(value)
    bits = magnitude.bits()
    rebiased = bits - ((info.maxexp - 16) << info.nmant)
    normal = (rebiased + ((1 << (dropped - 1)) - 1) + ((bits >> dropped) & 1)) >> dropped
    anchor = value.like(2.0 ** (info.nmant - 24))  # its last bit is worth the smallest float16
    denormal = (magnitude + anchor).bits() - anchor.bits()
    beyond = where(value.is_nan(), _HALF_NAN, bits.like(_HALF_INFINITY))
    unsigned = where(magnitude < 2.0**-14, denormal, where(magnitude < 2.0**16, normal, beyond))
    return (unsigned | ((value.bits() >> (info.bits - 16)) & _HALF_SIGN)).convert(np.uint16).view(FLOAT16)


def _to_bfloat16(value: IrValue) -> IrValue:
    """Round a float32 to its upper 16 bits, with ties to even. A NaN is made quiet, or it could round to infinity."""
    bits = value.bits()
    rounded = where(value.is_nan(), bits | 0x400000, bits + (0x7FFF + ((bits >> 16) & 1)))
    return (rounded >> 16).convert(np.uint16).view(BFLOAT16)
