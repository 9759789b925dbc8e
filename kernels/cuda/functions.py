"""The mathematical functions on a card. Most are those of NVIDIA's libdevice."""

import functools

import numpy as np

from opframe.loops.primitives import FLOAT_ONLY

from ..rules import polynomials
from ..rules.lowering import Functions
from ..rules.values import IrValue, where

_TURNS_PER_RADIAN = 0x28BE60DB9391054A7F09D5F47D4D377036D8A5664F10E4107F  # times 2**200
_LARGEST_EXPONENT, _LONGEST_SHIFT = 254, 140
# These give a whole number at a power of their base, which libdevice does not promise.
_WHOLE_AT_POWERS = {"Log2": polynomials.log2, "Log10": polynomials.log10}


def _turns(x: IrValue) -> IrValue:
    """Return the fractional part of `|x| / (2 * pi)`, times 2**64, for a finite float32 of 2**-13 or more.

    This is Payne and Hanek's reduction: the exponent picks the bits of `1 / (2 * pi)` that the mantissa multiplies.
    """
    bits = abs(x).bits().convert(np.uint64)
    mantissa, shift = (bits & 2**23 - 1) + 2**23, (_LARGEST_EXPONENT - (bits >> 23)).at_most(_LONGEST_SHIFT)

    def limb(place: int) -> IrValue:
        """Return 32 of the 96 bits of the constant that are neither whole turns nor negligible at this exponent."""
        pair = bits.like(0)
        for word in range(_LONGEST_SHIFT // 32 + 1):
            pair = where((shift >> 5).equals(word), (_TURNS_PER_RADIAN >> 32 * (word + place)) % 2**64, pair)
        return (pair >> (shift & 31)) & 2**32 - 1

    return (mantissa * limb(0) >> 32) + mantissa * limb(1) + (mantissa * limb(2) << 32)


def _sine(x: IrValue, cosine: bool) -> IrValue:
    """Return the sine or cosine. libdevice reduces a large angle in float64 and local memory; this uses integers."""
    turns = _turns(x) + cosine * 2**62
    quadrant = (turns + 2**61) >> 62
    half_turns = (turns - (quadrant << 62)).view(np.int64).convert(np.float32) * 2.0**-63
    value = where((quadrant & 1) > 0, half_turns.call("__nv_cospif"), half_turns.call("__nv_sinpif"))
    value = where((quadrant > 1) if cosine else (quadrant > 1) ^ (x < 0), -value, value)
    return where(abs(x) < 2.0**-13, 1 if cosine else x, where(abs(x) < np.inf, value, np.nan))


def _function(op: str, x: IrValue, *others: IrValue) -> IrValue:
    if x.dtype == np.float32 and op in ("Sin", "Cos"):
        return _sine(x, op == "Cos")
    if x.dtype == np.float32 and op in _WHOLE_AT_POWERS:
        return _WHOLE_AT_POWERS[op](x)
    return x.call(f"__nv_{'rint' if op == 'Round' else op.lower()}{'f' * (x.dtype == np.float32)}", *others)


FUNCTIONS: Functions = {op: functools.partial(_function, op) for op in (*FLOAT_ONLY, "Pow")}
