"""The derivative of each primitive. One that is not listed has a derivative of 0."""

import math
from collections.abc import Callable, Sequence

from opframe.loops.nodes import Node, apply
from opframe.loops.values import Value, primitive


def _where(condition: Value, chosen: Value | float, otherwise: Value | float) -> Value:
    return primitive("Where", condition, chosen, otherwise)


def _never_zero(length: Value) -> Value:
    """A length to divide by. At the origin, which has no direction, the quotient is then 0."""
    return _where(length == 0, math.inf, length)


def _of_angle(g: Value, _: Value, a: Value, b: Value) -> tuple[Value, Value]:
    length = _never_zero(primitive("Hypot", a, b))  # whose square could overflow
    return g * (b / length) / length, -g * (a / length) / length


# From the result's adjoint g, the result y and the operands: each operand's share.
# At kinks these agree with the gradient lines of the built-in ops of the same names.
DERIVATIVES: dict[str, Callable[..., Sequence[Value]]] = {
    "Add": lambda g, y, a, b: (g, g),
    "Sub": lambda g, y, a, b: (g, -g),
    "Mul": lambda g, y, a, b: (g * b, g * a),
    "Div": lambda g, y, a, b: (g / b, -g * y / b),
    "Neg": lambda g, y, a: (-g,),
    "Abs": lambda g, y, a: (_where(a < 0, -g, _where(a == 0, 0, g)),),
    "Pow": lambda g, y, a, b: (g * b * a ** _where(b == 0, 1, b - 1), g * y * primitive("Log", _where(a == 0, 1, a))),
    "Fmod": lambda g, y, a, b: (g, -g * primitive("Round", (a - y) / b)),
    "Exp": lambda g, y, a: (g * y,),
    "Expm1": lambda g, y, a: (g * primitive("Exp", a),),
    "Log": lambda g, y, a: (g / a,),
    "Log1p": lambda g, y, a: (g / (1 + a),),
    "Log2": lambda g, y, a: (g / math.log(2) / a,),
    "Log10": lambda g, y, a: (g / math.log(10) / a,),
    "Hypot": lambda g, y, a, b: (g * (a / _never_zero(y)), g * (b / _never_zero(y))),
    "Atan2": _of_angle,
    "CopySign": lambda g, y, a, b: (_where(a == 0, 0, _where(a == y, g, -g)),),
    "Sqrt": lambda g, y, a: (g / (2 * y),),
    "Tanh": lambda g, y, a: (g * (1 - y * y),),
    "Erf": lambda g, y, a: (g * (2 / math.sqrt(math.pi)) * primitive("Exp", -a * a),),
    "Sin": lambda g, y, a: (g * primitive("Cos", a),),
    "Cos": lambda g, y, a: (-g * primitive("Sin", a),),
    "Cast": lambda g, y, a: (g.astype(a.dtype),),
}
# Of the primitives that pick one of their last two operands: the condition under which that is the second.
CHOICES: dict[str, Callable[..., Node]] = {
    "Max": lambda a, b: apply("Less", a, b),
    "Min": lambda a, b: apply("Less", b, a),
    "Where": lambda condition, a, b: apply("Not", condition),
}
