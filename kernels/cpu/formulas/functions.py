"""The CPU's mathematical functions, and formulas on the vectors of tasks."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import from_dtype
from numba.np.numpy_support import as_dtype

from opframe.schema.formula import Formula, trace

from ...rules import lowering, polynomials
from ...rules.values import I32, Value
from ..native.simd import Emit, Emitter, Vector, primitive

POLYNOMIALS: lowering.Functions = {
    "Exp": polynomials.exp, "Expm1": polynomials.expm1, "Log": polynomials.log, "Log1p": polynomials.log1p,
    "Tanh": polynomials.tanh, "Erf": polynomials.erf, "Pow": polynomials.power,
}  # fmt: skip
_INSTRUCTIONS = {"Sqrt": "sqrt", "Floor": "floor", "Round": "rint"}


def _function(op: str, x: Value, *others: Value) -> Value:
    if op in _INSTRUCTIONS:
        return x.intrinsic(_INSTRUCTIONS[op])
    if op in POLYNOMIALS and x.dtype == np.float32:
        return POLYNOMIALS[op](x, *others)
    name = op.lower() + ("f" if x.dtype == np.float32 else "")  # in the C library
    if x.lanes == 1:
        return x.call(name, *others)
    result = x.ir
    for lane in range(x.lanes):
        scalar = x.pick([lane]).call(name, *(other.pick([lane]) for other in others))
        result = x.builder.insert_element(result, scalar.ir, I32(lane))
    return Value(x.builder, result, x.dtype)


_FUNCTIONS = {op: functools.partial(_function, op) for op in (*POLYNOMIALS, *_INSTRUCTIONS, "Sin", "Cos")}


def emit(builder: ir.IRBuilder, formula: Formula, operands: list[Value], lanes: int) -> Value:
    return lowering.emit_formula(builder, formula, operands, _FUNCTIONS, lanes)


def vectorised(rule: Callable[..., Any]) -> Callable[..., Any]:
    """A pointwise rule, such as `np.exp`, for tasks to call on scalars, or on vectors of one length."""

    @primitive
    def apply(*kinds: Any) -> tuple[Any, Emitter]:
        lanes = getattr(kinds[0], "lanes", 1)
        dtypes = [as_dtype(getattr(kind, "dtype", kind)) for kind in kinds]
        formula = trace(rule, dtypes)

        def emitter(e: Emit, *values: Any) -> Any:
            return emit(e.builder, formula, [Value(e.builder, v, d) for v, d in zip(values, dtypes)], lanes).ir

        result = from_dtype(formula.dtype)
        return (Vector(result, lanes) if lanes > 1 else result), emitter

    return apply
