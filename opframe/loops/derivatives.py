"""The derivative of each primitive. One that is not listed has a derivative of 0."""

import math
from collections.abc import Callable, Sequence

from opframe.loops.elementary import where
from opframe.loops.nodes import Node, apply
from opframe.loops.values import Value, primitive


def _never_zero(length: Value) -> Value:
    """A length that is safe to divide by. It is infinite at the origin, so the gradient there is 0."""
    return where(length == 0, math.inf, length)


def _of_angle(g: Value, _: Value, a: Value, b: Value) -> tuple[Value, Value]:
    length = _never_zero(primitive("Hypot", a, b))  # dividing by it twice avoids a square that could overflow
    return g * (b / length) / length, -g * (a / length) / length


# Each takes the result's adjoint g, the result y and the operands, and gives each operand's share of g.
# At a kink it agrees with the gradient that ops.yaml declares for the built-in op of the same name.
DERIVATIVES: dict[str, Callable[..., Sequence[Value]]] = {
    "Add": lambda g, y, a, b: (g, g),
    "Sub": lambda g, y, a, b: (g, -g),
    "Mul": lambda g, y, a, b: (g * b, g * a),
    "Div": lambda g, y, a, b: (g / b, -g * y / b),
    "Neg": lambda g, y, a: (-g,),
    "Abs": lambda g, y, a: (where(a < 0, -g, where(a == 0, 0, g)),),
    "Pow": lambda g, y, a, b: (g * b * a ** where(b == 0, 1, b - 1), g * y * primitive("Log", where(a == 0, 1, a))),
    "Fmod": lambda g, y, a, b: (g, -g * primitive("Round", (a - y) / b)),
    "Exp": lambda g, y, a: (g * y,),
    "Expm1": lambda g, y, a: (g * primitive("Exp", a),),
    "Log": lambda g, y, a: (g / a,),
    "Log1p": lambda g, y, a: (g / (1 + a),),
    "Log2": lambda g, y, a: (g / math.log(2) / a,),
    "Log10": lambda g, y, a: (g / math.log(10) / a,),
    "Hypot": lambda g, y, a, b: (g * (a / _never_zero(y)), g * (b / _never_zero(y))),
    "Atan2": _of_angle,
    "CopySign": lambda g, y, a, b: (where(a == 0, 0, where(a == y, g, -g)),),
    "Sqrt": lambda g, y, a: (g / (2 * y),),
    "Tanh": lambda g, y, a: (g * (1 - y * y),),
    "Erf": lambda g, y, a: (g * (2 / math.sqrt(math.pi)) * primitive("Exp", -a * a),),
    "Sin": lambda g, y, a: (g * primitive("Cos", a),),
    "Cos": lambda g, y, a: (-g * primitive("Sin", a),),
    "Cast": lambda g, y, a: (g.astype(a.dtype),),
}
# These primitives pick one of their last two operands. Each function gives the condition under which it is the last.
CHOICES: dict[str, Callable[..., Node]] = {
    "Max": lambda a, b: apply("Less", a, b),
    "Min": lambda a, b: apply("Less", b, a),
    "Where": lambda condition, a, b: apply("Not", condition),
}
