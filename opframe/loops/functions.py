"""NumPy's functions on traced values, each written with the primitives."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from opframe.errors import SchemaError
from opframe.loops import elementary, nodes
from opframe.loops.elementary import where
from opframe.loops.primitives import BOOL, INT64, compute
from opframe.loops.values import FUNCTIONS, Scalar, Value, as_node, common_dtype, float_dtype, primitive

_Bound: TypeAlias = "Scalar | None"


def erf(x: Any) -> Any:
    """The error function, which NumPy lacks, on a traced value or on an array."""
    return primitive("Erf", x) if isinstance(x, Value) else compute("Erf", [x], np.dtype(np.float64))


def truncated_quotient(a: Any, b: Any) -> Any:
    """Division as the op Div does it: integers stay integers, where NumPy's `/` would give floats."""
    return primitive("Div", a, b) if isinstance(a, Value) or isinstance(b, Value) else a / b


def _in_one_dtype(*scalars: Scalar) -> list[Value]:
    return [Value(as_node(scalar, common_dtype(scalars))) for scalar in scalars]


def _on_floats(function: Callable[..., Value], *scalars: Scalar) -> Value:
    return function(*(Value(as_node(scalar, float_dtype(scalars))) for scalar in scalars))


def _power(base: Scalar, exponent: Scalar) -> Value:
    x, y = _in_one_dtype(base, exponent)
    return primitive("Sqrt", x) if y.node.number == 0.5 else primitive("Pow", x, y)  # NumPy makes the same switch


def _remainder(dividend: Scalar, divisor: Scalar) -> Value:
    """Python's `%`, whose result has the sign of the divisor."""
    a, b = _in_one_dtype(dividend, divisor)
    if a.dtype.kind != "f":
        return primitive("Mod", a, b)
    rest = primitive("Fmod", a, b)
    # Adding 0 and subtracting from 0 give a zero the divisor's sign, and keep its slope.
    return where(b < 0, where(rest > 0, rest + b, -(0 - rest)), where(rest < 0, rest + b, rest + 0))


def _fmod(dividend: Scalar, divisor: Scalar) -> Value:
    """C's `fmod`, whose result has the sign of the dividend."""
    a, b = _in_one_dtype(dividend, divisor)
    return primitive("Fmod", a, b) if a.dtype.kind == "f" else where(b == 0, 0, a - primitive("Div", a, b) * b)


def _floor_divide(dividend: Scalar, divisor: Scalar) -> Value:
    a, b = _in_one_dtype(dividend, divisor)
    if a.dtype.kind != "f":
        return primitive("FloorDiv", a, b)
    # The floor of the rounded quotient would be one too large for 1 // 0.1.
    rest = primitive("Fmod", a, b)
    whole = np.rint((a - rest) / b) - ((rest != 0) & ((rest < 0) != (b < 0))).astype(a.dtype)
    return where(b == 0, np.floor(a / b), where(whole == 0, np.copysign(0, np.floor(a / b)), whole))


def _rounding(op: str, x: Value) -> Value:
    return primitive(op, x) if x.dtype.kind == "f" else x


def _round(a: Value, decimals: int = 0) -> Value:
    """Round to some decimals by scaling, as NumPy does."""
    if decimals == 0 or (decimals > 0 and a.dtype.kind != "f"):
        return _rounding("Round", a)
    x, scale = a if a.dtype.kind == "f" else a.astype(np.float64), 10.0 ** abs(decimals)
    rounded: Value = np.rint(x * scale) / scale if decimals > 0 else np.rint(x / scale) * scale
    return rounded.astype(a.dtype)


def _trunc(a: Value) -> Value:
    return where(a < 0, np.ceil(a), np.floor(a))


def _shift(op: str, number: Scalar, count: Scalar) -> Value:
    a, b = _in_one_dtype(number, count)
    if a.dtype.kind not in "iu":
        raise SchemaError(f"<< and >> take integers, but are given {a.dtype}; use .astype('int64')")
    if a.dtype == INT64 and b.node.number in range(63):  # as a product, it can be a size or an affine place
        return primitive("Mul" if op == "ShiftLeft" else "FloorDiv", a, 2 ** int(b.node.number))
    return primitive(op, a, b)


def _is_infinite(a: Value, *signs: int) -> Value:
    if a.dtype.kind != "f":
        return Value(nodes.constant(False, BOOL))
    return Value(nodes.folded("Or", [primitive("Equal", a, sign * math.inf).node for sign in signs]))


def _ignoring_nan(op: str, first: Scalar, second: Scalar) -> Value:
    a, b = _in_one_dtype(first, second)
    return where(a != a, b, where(b != b, a, primitive(op, a, b)))


def _heaviside(x: Value, at_zero: Value) -> Value:
    return where(x == 0, at_zero, where(x < 0, 0, where(x > 0, 1, x)))


def _nan_to_num(x: Value, copy: bool = True, nan: Scalar = 0.0, posinf: _Bound = None, neginf: _Bound = None) -> Value:
    if x.dtype.kind != "f":
        return x
    largest = float(np.finfo(x.dtype).max)
    finite = where(x == -math.inf, -largest if neginf is None else neginf, where(x != x, nan, x))
    return where(x == math.inf, largest if posinf is None else posinf, finite).astype(x.dtype)


def _isclose(a: Scalar, b: Scalar, rtol: Scalar = 1e-5, atol: Scalar = 1e-8, equal_nan: bool = False) -> Value:
    def on_floats(x: Value, y: Value) -> Value:
        close: Value = ((abs(x - y) <= atol + rtol * abs(y)) & np.isfinite(y)) | (x == y)
        return close | (np.isnan(x) & np.isnan(y)) if equal_nan else close

    return _on_floats(on_floats, a, b)


def _where(condition: Scalar, *branches: Scalar) -> Value:
    if len(branches) != 2:
        raise SchemaError("np.where takes a condition and two values in a rule, as in np.where(v > 0, v, 0)")
    return primitive("Where", condition, *branches)


def _select(condlist: Sequence[Value], choicelist: Sequence[Scalar], default: Scalar = 0) -> Value:
    if len(condlist) != len(choicelist):
        raise SchemaError(f"np.select is given {len(condlist)} conditions for {len(choicelist)} values")
    *choices, result = _in_one_dtype(*choicelist, default)
    for condition, choice in reversed(list(zip(condlist, choices))):
        result = where(condition, choice, result)
    return result


def _bitwise(op: str, *scalars: Scalar) -> Value:
    if (dtype := common_dtype(scalars)).kind == "f":
        raise SchemaError(f"& | ^ and ~ take conditions or integers, but are given {dtype}; write (a < b) & (c < d)")
    return primitive(op, *scalars)


def _clip(a: Scalar, a_min: _Bound = None, a_max: _Bound = None, *, min: _Bound = None, max: _Bound = None) -> Scalar:
    for op, bound in (("Max", a_min), ("Max", min), ("Min", a_max), ("Min", max)):
        a = a if bound is None else primitive(op, a, bound)
    return a


_PRIMITIVES: dict[Callable[..., object], str] = {
    np.add: "Add", np.subtract: "Sub", np.multiply: "Mul", np.negative: "Neg", np.absolute: "Abs", np.maximum: "Max",
    np.minimum: "Min", np.exp: "Exp", np.expm1: "Expm1", np.log: "Log", np.log1p: "Log1p", np.sqrt: "Sqrt",
    np.tanh: "Tanh", np.sin: "Sin", np.cos: "Cos", np.less: "Less", np.less_equal: "LessOrEqual", np.equal: "Equal",
    np.log2: "Log2", np.log10: "Log10", np.hypot: "Hypot", np.arctan2: "Atan2",
}  # fmt: skip
_LOGICAL = {np.logical_and: "And", np.logical_or: "Or", np.logical_xor: "Xor", np.logical_not: "Not"}
_BITWISE = {np.bitwise_and: "And", np.bitwise_or: "Or", np.bitwise_xor: "Xor", np.invert: "Not"}
# These convert integer operands to floats first.
_OF_FLOATS: dict[Callable[..., object], Callable[..., Value]] = {
    np.tan: elementary.tan, np.arcsin: elementary.arcsin, np.arccos: elementary.arccos, np.arctan: elementary.arctan,
    np.sinh: elementary.sinh, np.cosh: elementary.cosh, np.arcsinh: elementary.arcsinh, np.arccosh: elementary.arccosh,
    np.arctanh: elementary.arctanh, np.exp2: elementary.exp2, np.logaddexp: elementary.logaddexp,
    np.logaddexp2: elementary.logaddexp2, np.cbrt: elementary.cbrt, np.sinc: elementary.sinc,
    np.signbit: elementary.signbit, np.copysign: functools.partial(primitive, "CopySign"), np.fabs: abs,
    np.heaviside: _heaviside,
    **dict.fromkeys((np.deg2rad, np.radians), lambda x: x * (math.pi / 180)),
    **dict.fromkeys((np.rad2deg, np.degrees), lambda x: x * (180 / math.pi)),
}  # fmt: skip
_DERIVED: dict[Callable[..., object], Callable[..., object]] = {
    np.divide: lambda a, b: primitive("Div", a, b, dtype=float_dtype([a, b])),
    np.floor_divide: _floor_divide,
    np.remainder: _remainder,
    np.divmod: lambda a, b: (_floor_divide(a, b), _remainder(a, b)),
    np.fmod: _fmod,
    np.power: _power,
    np.float_power: lambda a, b: primitive("Pow", a, b, dtype=np.dtype(np.float64)),
    np.left_shift: functools.partial(_shift, "ShiftLeft"),
    np.right_shift: functools.partial(_shift, "ShiftRight"),
    np.fmax: functools.partial(_ignoring_nan, "Max"),
    np.fmin: functools.partial(_ignoring_nan, "Min"),
    np.greater: lambda a, b: primitive("Less", b, a),
    np.greater_equal: lambda a, b: primitive("LessOrEqual", b, a),
    np.not_equal: lambda a, b: ~primitive("Equal", a, b),
    np.isnan: lambda a: a != a,
    np.isinf: lambda a: _is_infinite(a, 1, -1),
    np.isposinf: lambda a: _is_infinite(a, 1),
    np.isneginf: lambda a: _is_infinite(a, -1),
    np.isfinite: lambda a: abs(a) < math.inf if a.dtype.kind == "f" else Value(nodes.TRUE),
    np.isclose: _isclose,
    np.nan_to_num: _nan_to_num,
    np.where: _where,
    np.select: _select,
    np.positive: lambda a: a,
    np.square: lambda a: a * a,
    np.reciprocal: lambda a: 1 / a,
    np.floor: functools.partial(_rounding, "Floor"),
    np.rint: functools.partial(_rounding, "Round"),
    np.ceil: lambda a: -np.floor(-a) if a.dtype.kind == "f" else a,
    np.trunc: _trunc,
    np.fix: _trunc,
    np.round: _round,
    np.around: _round,
    np.sign: lambda a: np.where(a > 0, 1, np.where(a < 0, -1, a)),
    np.clip: _clip,
    np.zeros_like: lambda a: Value(nodes.constant(0, a.dtype)),
    np.ones_like: lambda a: Value(nodes.constant(1, a.dtype)),
    np.full_like: lambda a, fill_value: Value(as_node(fill_value, a.dtype)),
}

FUNCTIONS.update({function: functools.partial(primitive, op) for function, op in _PRIMITIVES.items()})
FUNCTIONS.update({function: functools.partial(primitive, op, dtype=BOOL) for function, op in _LOGICAL.items()})
FUNCTIONS.update({function: functools.partial(_bitwise, op) for function, op in _BITWISE.items()})
FUNCTIONS.update({function: functools.partial(_on_floats, formula) for function, formula in _OF_FLOATS.items()})
FUNCTIONS.update(_DERIVED)
