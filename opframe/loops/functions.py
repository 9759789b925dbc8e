"""NumPy's functions on traced values, each written with the primitives."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from opframe.errors import SchemaError
from opframe.loops import nodes
from opframe.loops.primitives import BOOL, compute
from opframe.loops.values import FUNCTIONS, Scalar, Value, as_node, common_dtype, float_dtype, primitive


def erf(x: Any) -> Any:
    """The one function that NumPy lacks."""
    return primitive("Erf", x) if isinstance(x, Value) else compute("Erf", [x], np.dtype(np.float64))


def truncated_quotient(a: Any, b: Any) -> Any:
    """The op Div, which keeps integers as integers where NumPy's `/` does not."""
    return primitive("Div", a, b) if isinstance(a, Value) or isinstance(b, Value) else a / b


def _in_one_dtype(*scalars: Scalar) -> list[Value]:
    return [Value(as_node(scalar, common_dtype(scalars))) for scalar in scalars]


def _power(base: Scalar, exponent: Scalar) -> Value:
    x, y = _in_one_dtype(base, exponent)
    return primitive("Sqrt", x) if y.node.number == 0.5 else primitive("Pow", x, y)  # as NumPy does


def _remainder(dividend: Scalar, divisor: Scalar) -> Any:
    """It has the sign of the divisor."""
    a, b = _in_one_dtype(dividend, divisor)
    if a.dtype.kind != "f":
        return primitive("Mod", a, b)
    rest = primitive("Fmod", a, b)
    return np.where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)


def _floor_divide(dividend: Scalar, divisor: Scalar) -> Any:
    a, b = _in_one_dtype(dividend, divisor)
    if a.dtype.kind != "f":
        return primitive("FloorDiv", a, b)
    # The floor of the rounded quotient would be one too large for 1 // 0.1.
    rest = primitive("Fmod", a, b)
    whole = np.rint((a - rest) / b) - ((rest != 0) & ((rest < 0) != (b < 0))).astype(a.dtype)
    return np.where(b == 0, np.floor(a / b), whole)


def _rounding(op: str, x: Value) -> Value:
    return primitive(op, x) if x.dtype.kind == "f" else x


def _bitwise(op: str, *scalars: Scalar) -> Value:
    if (dtype := common_dtype(scalars)).kind == "f":
        raise SchemaError(f"& | ^ and ~ take conditions or integers, but are given {dtype}; write (a < b) & (c < d)")
    return primitive(op, *scalars)


def _clip(
    a: Scalar, a_min: "Scalar | None" = None, a_max: "Scalar | None" = None, *, min: Any = None, max: Any = None
) -> Any:
    for op, bound in (("Max", a_min), ("Max", min), ("Min", a_max), ("Min", max)):
        a = a if bound is None else primitive(op, a, bound)
    return a


_PRIMITIVES = {
    np.add: "Add", np.subtract: "Sub", np.multiply: "Mul", np.negative: "Neg", np.absolute: "Abs", np.maximum: "Max",
    np.minimum: "Min", np.exp: "Exp", np.expm1: "Expm1", np.log: "Log", np.log1p: "Log1p", np.sqrt: "Sqrt",
    np.tanh: "Tanh", np.sin: "Sin", np.cos: "Cos", np.less: "Less", np.less_equal: "LessOrEqual", np.equal: "Equal",
    np.where: "Where",
}  # fmt: skip
_LOGICAL = {np.logical_and: "And", np.logical_or: "Or", np.logical_xor: "Xor", np.logical_not: "Not"}
_BITWISE = {np.bitwise_and: "And", np.bitwise_or: "Or", np.bitwise_xor: "Xor", np.invert: "Not"}
_DERIVED: dict[Callable[..., Any], Callable[..., Any]] = {
    np.divide: lambda a, b: primitive("Div", a, b, dtype=float_dtype([a, b])),
    np.floor_divide: _floor_divide,
    np.remainder: _remainder,
    np.divmod: lambda a, b: (_floor_divide(a, b), _remainder(a, b)),
    np.power: _power,
    np.greater: lambda a, b: primitive("Less", b, a),
    np.greater_equal: lambda a, b: primitive("LessOrEqual", b, a),
    np.not_equal: lambda a, b: ~primitive("Equal", a, b),
    np.isnan: lambda a: a != a,
    np.positive: lambda a: a,
    np.square: lambda a: a * a,
    np.reciprocal: lambda a: 1 / a,
    np.floor: functools.partial(_rounding, "Floor"),
    np.rint: functools.partial(_rounding, "Round"),
    np.ceil: lambda a: -np.floor(-a) if a.dtype.kind == "f" else a,
    np.sign: lambda a: np.where(a > 0, 1, np.where(a < 0, -1, a)),
    np.clip: _clip,
    np.zeros_like: lambda a: Value(nodes.constant(0, a.dtype)),
    np.ones_like: lambda a: Value(nodes.constant(1, a.dtype)),
}

FUNCTIONS.update({function: functools.partial(primitive, op) for function, op in _PRIMITIVES.items()})
FUNCTIONS.update({function: functools.partial(primitive, op, dtype=BOOL) for function, op in _LOGICAL.items()})
FUNCTIONS.update({function: functools.partial(_bitwise, op) for function, op in _BITWISE.items()})
FUNCTIONS.update(_DERIVED)
