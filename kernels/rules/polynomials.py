"""Transcendental functions of float32 without calls or branches, each within 3 ulp, with or without FMA.

The coefficients, lowest power first, are minimax fits weighted by the relative error of the result.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from .values import IrValue, where

# (exp(r) - 1 - r) / r² for |r| <= log(2) / 2
_EXP = (0.49999997, 0.16666546, 0.041667435, 0.008366259, 0.0013870646)
# (log(1 + f) - f) / f² for 1 + f between sqrt(1/2) and sqrt(2)
_LOG = (-0.4999999, 0.33333948, -0.25001782, 0.19962151, -0.16570109, 0.14916925, -0.1430936, 0.087394305)
# log(m) / s as a function of s², for s = (m - 1) / (m + 1) and m in that same range, in float64
_PRECISE_LOG = (2.0, 0.6666666564506494, 0.4000033528753321, 0.28537301948737304, 0.2358228431232514)
# log(erfc(x)) / x + 1 for x from 0 to 4, where erf(x) rounds to 1
_LOG_ERFC = (
    -0.12837917, -0.63661945, -0.10277809, 0.019156775, 0.0001488213, -0.0016508807, 0.00062151713,
    -0.000113766066, 8.742963e-06,
)  # fmt: skip
# (arctan(t) - t) / t³ as a function of t², for t from 0 to 1
_ARCTAN = (-0.33333153, 0.19993773, -0.14211056, 0.10666004, -0.075522125, 0.043211836, -0.016367912, 0.002920688)
# sin(r) / r as a function of r², for |r| <= pi / 2. It is Taylor's series, in float64.
_SIN = tuple((-1) ** k / math.factorial(2 * k + 1) for k in range(7))

LARGE_ANGLE = 2.0**24  # from here on, `sin` and `cos` lose digits
_PI_HIGH = round(math.pi * 2**26) / 2**26  # so few bits that its product with a count of half turns is exact
_PI_LOW = math.pi - _PI_HIGH + math.sin(math.pi)  # the sine is what float64 leaves out of pi
_LN2_HIGH = 355 / 512  # so few bits that its product with an exponent is exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits
_BIAS, _MANTISSA_BITS = 127, 23
_EXP_IS_ZERO, _EXP_IS_INFINITE = -104.0, 89.0
_SQRT_HALF_BITS = int(np.float32(math.sqrt(0.5)).view(np.int32))


def _horner(x: IrValue, coefficients: Sequence[float]) -> IrValue:
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result.fma(x, coefficient)
    return result


def _split_exp(x: IrValue, bias: int, correction: IrValue | None = None) -> tuple[IrValue, IrValue]:
    """Write exp(x + correction) as 2**n * (1 + q). Return an integer whose low bits are n + bias, and q."""
    rounded = x.fma(1 / math.log(2), _ROUNDER + bias)
    n = rounded - (_ROUNDER + bias)
    r = n.fma(-_LN2_LOW, n.fma(-_LN2_HIGH, x))
    if correction is not None:
        r += correction
    return rounded.bits(), _horner(r, _EXP).fma(r * r, r)


def _power_of_two(biased: IrValue) -> IrValue:
    return (biased << _MANTISSA_BITS).view(np.float32)


def _bounded_exp(x: IrValue, correction: IrValue | None = None) -> IrValue:
    # 2**n comes as two factors, since the result may be denormal, or finite where 2**n is not.
    biased, q = _split_exp(x, 2 * _BIAS, correction)
    first, second = _power_of_two(biased >> 1), _power_of_two(biased - (biased >> 1))
    return q.fma(first, first) * second


def _small_expm1(x: IrValue) -> IrValue:
    biased, q = _split_exp(x, _BIAS)
    scale = _power_of_two(biased)
    return q.fma(scale, scale - 1)


def exp(x: IrValue) -> IrValue:
    return _bounded_exp(x.at_least(_EXP_IS_ZERO).at_most(_EXP_IS_INFINITE))


def expm1(x: IrValue) -> IrValue:
    biased, q = _split_exp(x.at_least(-20).at_most(_EXP_IS_INFINITE), _BIAS - 1)
    half_scale = _power_of_two(biased)
    return where(abs(x) < 2.0**-25, x, q.fma(half_scale, half_scale - 0.5) * 2)


def tanh(x: IrValue) -> IrValue:
    grown = _small_expm1(abs(x).at_most(10) * 2)
    return (grown / (grown + 2)).with_sign_of(x)


def erf(x: IrValue) -> IrValue:
    magnitude = abs(x).at_most(4)
    return _small_expm1(_horner(magnitude, _LOG_ERFC).fma(magnitude, -magnitude)).with_sign_of(x)


def _split_log(x: IrValue) -> tuple[IrValue, IrValue]:
    """Write x as 2**n * (1 + f), and return n and f. Both are finite, whatever x is."""
    denormal = x < 2.0 ** (1 - _BIAS)
    bits = where(denormal, x * 2.0**_MANTISSA_BITS, x).view(np.int32) - _SQRT_HALF_BITS
    f = ((bits & ((1 << _MANTISSA_BITS) - 1)) + _SQRT_HALF_BITS).view(np.float32) - 1
    n = (bits >> _MANTISSA_BITS).convert(np.float32) - where(denormal, x.like(_MANTISSA_BITS), 0)
    return n, f


def _unless_special(x: IrValue, logarithm: IrValue) -> IrValue:
    """Return `logarithm` where log(x) is finite, and log(x) elsewhere."""
    return where(x <= 0, where(x < 0, math.nan, x.like(-math.inf)), where(x < math.inf, logarithm, x))


def _log_plus(x: IrValue, correction: IrValue) -> IrValue:
    n, f = _split_log(x)
    small = _horner(f, _LOG).fma(f * f, n.fma(_LN2_LOW, correction))
    return _unless_special(x, n.fma(_LN2_HIGH, f + small))


def log(x: IrValue) -> IrValue:
    return _log_plus(x, x.like(-0.0))


def log1p(x: IrValue) -> IrValue:
    rounded = x + 1
    lost = (x - (rounded - 1)) / rounded
    return where(rounded.equals(1), x, _log_plus(rounded, lost))


def _log_to_base(x: IrValue, base: float) -> IrValue:
    """The exponent's share comes in two parts, the first exact, so that a power of the base gives a whole number."""
    n, f = _split_log(x)
    per_octave, scale = math.log(2, base), 1 / math.log(base)
    high = round(per_octave * 2**12) / 2**12
    small = n.fma(per_octave - high, _horner(f, _LOG) * (f * f) * scale)
    return _unless_special(x, n.fma(high, f.fma(scale, small)))


def log2(x: IrValue) -> IrValue:
    return _log_to_base(x, 2)


def log10(x: IrValue) -> IrValue:
    return _log_to_base(x, 10)


def _sine(x: IrValue, offset: float) -> IrValue:
    """Return sin(x + offset * pi). It uses float64, since taking multiples of pi from x cancels most of its digits."""
    wide, rounder = x.convert(np.float64), 1.5 * 2**52
    rounded = wide.fma(1 / math.pi, offset) + rounder
    half_turns = rounded - rounder - offset
    r = wide - half_turns * _PI_HIGH - half_turns * _PI_LOW
    # The last bit of `rounded` says whether their count is odd, which flips the sign.
    return ((r * _horner(r * r, _SIN)).bits() ^ (rounded.bits() << 63)).view(np.float64).convert(np.float32)


def sin(x: IrValue) -> IrValue:
    return _sine(x, 0.0)


def cos(x: IrValue) -> IrValue:
    return _sine(x, 0.5)


def arctan2(y: IrValue, x: IrValue) -> IrValue:
    """Compute the angle in the first octant, and mirror it into the right one."""
    rise, run = abs(y), abs(x)
    is_steep = rise > run
    t = where(is_steep, run, rise) / where(is_steep, rise, run)
    t = where(rise.equals(run), where(rise > 0, t.like(1), 0), t)  # never 0 / 0 or inf / inf
    angle = (_horner(t * t, _ARCTAN) * (t * t)).fma(t, t)
    angle = where(is_steep, math.pi / 2 - angle, angle)
    return where(x.view(np.int32) < 0, math.pi - angle, angle).with_sign_of(y)


def hypot(a: IrValue, b: IrValue) -> IrValue:
    """In float64 the squares neither overflow nor underflow. An infinity wins over NaN, as in C."""
    x, y = a.convert(np.float64), b.convert(np.float64)
    length = _sqrt(x.fma(x, y * y)).convert(np.float32)
    return where(abs(a).equals(math.inf) | abs(b).equals(math.inf), math.inf, length)


def _sqrt(x: IrValue) -> IrValue:
    return x.intrinsic("sqrt")


# Powers that normalisations use, from the square root, which is several times quicker.
_ROOTS: dict[float | None, Callable[[IrValue], IrValue]] = {
    -0.5: lambda x: x.like(1) / _sqrt(x),
    0.75: lambda x: _sqrt(x) * _sqrt(_sqrt(x)),
    -0.75: lambda x: _sqrt(_sqrt(x)).at_least(2.0**-40).at_most(2.0**40) / x,  # never 0 / 0 or inf / inf
}
QUICK_EXPONENTS = (*_ROOTS, -1)


def power(x: IrValue, y: IrValue) -> IrValue:
    """Compute C's `powf`. The product y * log(x) is in float64, since exp magnifies its error a hundred times."""
    if y.number in _ROOTS:
        # The powers of -0 and -inf are those of 0 and inf.
        return _ROOTS[y.number](where(x > -math.inf, x + 0, -x))
    if y.number == -1:
        return x.like(1) / x
    n, f = _split_log(abs(x))
    n, f = _unless_special(abs(x), n).convert(np.float64), f.convert(np.float64)
    s = f / (f + 2)
    product = n.fma(math.log(2), s * _horner(s * s, _PRECISE_LOG)) * y.convert(np.float64)
    product = product.at_least(_EXP_IS_ZERO).at_most(_EXP_IS_INFINITE)
    leading = product.convert(np.float32)
    magnitude = _bounded_exp(leading, (product - leading.convert(np.float64)).convert(np.float32))
    magnitude = where(y.equals(0) | (abs(x).equals(1) & ~y.is_nan()) | x.equals(1), 1, magnitude)
    whole = y.intrinsic("floor").equals(y)
    odd = whole & ((y * 0.5).intrinsic("floor") < y * 0.5)
    undefined = (x < 0) & (x > -math.inf) & ~whole
    return where(undefined, math.nan, where(odd, magnitude.with_sign_of(x), magnitude))
