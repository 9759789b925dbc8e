"""The elementary functions that are not primitives. Each takes floats of one dtype.

Their gradients are those of these formulas. So a formula must be smooth wherever its function is: `abs` and
`maximum` would put a kink at 0 or at a tie, and `where` is used in their place.
"""

import math

import numpy as np

from opframe.loops.values import Scalar, Value, primitive

_LN2 = math.log(2)
_NEAR_OVERFLOW = 80  # float32's exp overflows at 89, and exp(40) - 1 rounds to exp(40) in float64
_HUGE = 2.0**50  # its square fits float32, and adding 1 to it hardly changes its logarithm in float64
_SINC_TERMS = 10  # with so many terms, the series is as exact as float64 below 1


def where(condition: Value, chosen: Scalar, otherwise: Scalar) -> Value:
    return primitive("Where", condition, chosen, otherwise)


def signbit(x: Value) -> Value:
    return primitive("Less", primitive("CopySign", 1, x), 0)


def _mirrored(value: Value, x: Value) -> Value:
    """Negate `value` where x is negative. `_mirrored(x, x)` is `abs(x)`, but with a slope of 1 at 0."""
    return where(signbit(x), -value, value)


def tan(x: Value) -> Value:
    return primitive("Div", np.sin(x), np.cos(x))


def _other_leg(x: Value) -> Value:
    """Compute sqrt(1 - x²) in a form that keeps its digits near 1."""
    return primitive("Mul", np.sqrt(1 - x), np.sqrt(1 + x))


def arcsin(x: Value) -> Value:
    return primitive("Atan2", x, _other_leg(x))


def arccos(x: Value) -> Value:
    return primitive("Atan2", _other_leg(x), x)


def arctan(x: Value) -> Value:
    return primitive("Atan2", x, 1)


def _growth(x: Value) -> tuple[Value, Value]:
    """Whether x is large, and expm1(|x|). For a large x it gives exp(|x| / 2), since sinh overflows later than exp."""
    magnitude = _mirrored(x, x)
    is_large = magnitude > _NEAR_OVERFLOW
    return is_large, primitive("Expm1", where(is_large, magnitude * 0.5, magnitude))


def sinh(x: Value) -> Value:
    is_large, t = _growth(x)
    return _mirrored(where(is_large, 0.5 * t * t, 0.5 * (t + t / (t + 1))), x)


def cosh(x: Value) -> Value:
    is_large, t = _growth(x)
    return where(is_large, 0.5 * t * t, 1 + 0.5 * t * (t / (t + 1)))


def _area(x: Value, excess: Value) -> Value:
    """Compute log(1 + excess). For a huge x it gives log(2x), to which both arcsinh and arccosh tend."""
    is_huge = x > _HUGE
    logarithm = primitive("Log1p", where(is_huge, x, excess))
    return where(is_huge, logarithm + _LN2, logarithm)


def arcsinh(x: Value) -> Value:
    m = _mirrored(x, x)
    return _mirrored(_area(m, m + m * (m / (1 + np.sqrt(1 + m * m)))), x)


def arccosh(x: Value) -> Value:
    return _area(x, x - 1 + np.sqrt(x - 1) * np.sqrt(x + 1))


def arctanh(x: Value) -> Value:
    return primitive("Mul", np.log1p(x) - np.log1p(-x), 0.5)


def exp2(x: Value) -> Value:
    return primitive("Pow", 2, x)


def _larger_and_gap(a: Value, b: Value) -> tuple[Value, Value]:
    """The larger operand, and the smaller minus the larger. That gap is 0, not NaN, between equal infinities."""
    larger, smaller = where(a < b, b, a), where(a < b, a, b)
    return larger, where((a == b) & np.isinf(a), 0, smaller - larger)


def logaddexp(a: Value, b: Value) -> Value:
    larger, gap = _larger_and_gap(a, b)
    return primitive("Add", larger, np.log1p(np.exp(gap)))


def logaddexp2(a: Value, b: Value) -> Value:
    larger, gap = _larger_and_gap(a, b)
    return primitive("Add", larger, np.log1p(exp2(gap)) / _LN2)


def cbrt(x: Value) -> Value:
    """A float does not hold 1/3, so one step of Newton's method corrects the power."""
    m = _mirrored(x, x)
    rough = primitive("Pow", m, 1 / 3)
    return _mirrored(where((m > 0) & (m < math.inf), rough + (m / (rough * rough) - rough) / 3, rough), x)


def sinc(x: Value) -> Value:
    """Near 0 it is a series, since the derivatives of sin(y) / y cancel there."""
    y, series = x * math.pi, 0.0
    for k in reversed(range(_SINC_TERMS)):
        series = series * (y * y) + (-1) ** k / math.factorial(2 * k + 1)
    return where(abs(y) < 1, series, np.sin(y) / y)
