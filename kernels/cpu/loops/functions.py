"""The CPU's mathematical functions, and formulas on the vectors of tasks."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import from_dtype
from numba.np.numpy_support import as_dtype

from opframe.loops.nodes import Node
from opframe.loops.primitives import INT64
from opframe.loops.tracing import trace
from opframe.schema.tensor import FLOAT16, DType

from ...rules import casts, lowering, polynomials
from ...rules.values import I32, IrValue, register_type, where
from ..native import host
from ..native.simd import Emit, Emitter, VectorType, primitive
from .code import Variable, without_unrolling

POLYNOMIALS: lowering.Functions = {
    "Exp": polynomials.exp, "Expm1": polynomials.expm1, "Log": polynomials.log, "Log1p": polynomials.log1p,
    "Tanh": polynomials.tanh, "Erf": polynomials.erf, "Pow": polynomials.power, "Log2": polynomials.log2,
    "Log10": polynomials.log10, "Sin": polynomials.sin, "Cos": polynomials.cos, "Atan2": polynomials.arctan2,
    "Hypot": polynomials.hypot,
}  # fmt: skip
_INSTRUCTIONS = {"Sqrt": "sqrt", "Floor": "floor", "Round": "rint"}


def _function(op: str, x: IrValue, *others: IrValue) -> IrValue:
    if op in _INSTRUCTIONS:
        return x.intrinsic(_INSTRUCTIONS[op])
    if op in POLYNOMIALS and x.dtype == np.float32:
        value = POLYNOMIALS[op](x, *others)
        return _with_large_angles(f"{op.lower()}f", x, value) if op in ("Sin", "Cos") else value
    name = op.lower() + ("f" if x.dtype == np.float32 else "")  # in the C library
    if x.lanes == 1:
        return x.call(name, *others)
    result = x.ir
    for lane in range(x.lanes):
        scalar = x.pick([lane]).call(name, *(other.pick([lane]) for other in others))
        result = x.builder.insert_element(result, scalar.ir, I32(lane))
    return IrValue(x.builder, result, x.dtype)


def _with_large_angles(name: str, x: IrValue, usual: IrValue) -> IrValue:
    """`usual`, but in the rare lanes where x is large, what the C library's function `name` gives."""
    builder, is_large = x.builder, abs(x) >= polynomials.LARGE_ANGLE
    before, loop, done = builder.block, builder.append_basic_block(), builder.append_basic_block()
    builder.cbranch(is_large.any().ir, loop, done).set_weights([1, 1000])
    builder.position_at_end(loop)
    lane, so_far = builder.phi(I32), builder.phi(x.ir.type)
    if x.lanes == 1:
        exact = x.call(name).ir
    else:
        one = IrValue(builder, builder.extract_element(x.ir, lane), x.dtype).call(name)
        exact = builder.insert_element(so_far, one.ir, lane)
    mended, following = where(is_large, IrValue(builder, exact, x.dtype), usual), IrValue(builder, lane, np.int32) + 1
    without_unrolling(builder.cbranch((following < x.lanes).ir, loop, done))
    builder.position_at_end(done)
    result = builder.phi(x.ir.type)
    for phi, start, later in ((lane, I32(0), following.ir), (so_far, x.ir, exact), (result, usual.ir, mended.ir)):
        phi.add_incoming(start, before)
        phi.add_incoming(later, loop)
    return IrValue(builder, result, x.dtype)


_FUNCTIONS = {op: functools.partial(_function, op) for op in (*POLYNOMIALS, *_INSTRUCTIONS, "Fmod")}


def cast(value: IrValue, dtype: DType) -> IrValue:
    if {value.dtype, dtype} == {FLOAT16, np.dtype(np.float32)} and host.has("f16c"):
        return _by_f16c(value, dtype)
    # Between floats and int64, AVX2 converts lane by lane. Nearly all such numbers fit int32, where it need not.
    is_wide = (
        INT64 in (value.dtype, dtype) and "f" in (value.dtype.kind, dtype.kind) and FLOAT16 not in (value.dtype, dtype)
    )
    if not is_wide or value.lanes == 1 or host.has("avx512dq"):
        return casts.cast(value, dtype)
    fits = (value < 2**31) & (value > -(2**31))
    result = Variable(IrValue.constant(value.builder, 0, dtype, value.lanes))
    with value.builder.if_else((~fits).any().ir, likely=False) as (large, small):
        with large:
            _cast_lane_by_lane(value, result)
        with small:
            result.set(value.convert(np.int32).convert(dtype))
    return result.get()


def _by_f16c(value: IrValue, dtype: DType) -> IrValue:
    """One instruction between float16 and float32."""
    builder, wanted = value.builder, register_type(dtype, value.lanes)
    half = ir.HalfType() if value.lanes == 1 else ir.VectorType(ir.HalfType(), value.lanes)
    if dtype == FLOAT16:
        return IrValue(builder, builder.bitcast(builder.fptrunc(value.ir, half), wanted), dtype)
    return IrValue(builder, builder.fpext(builder.bitcast(value.ir, half), wanted), dtype)


def _cast_lane_by_lane(value: IrValue, result: Variable) -> None:
    """This is written as a loop, so that the rare case takes little code."""
    builder, lane = value.builder, Variable(IrValue.constant(value.builder, 0, np.int32))
    body, done = builder.append_basic_block(), builder.append_basic_block()
    builder.branch(body)
    builder.position_at_end(body)
    number, so_far = lane.get(), result.get()
    one = casts.cast(IrValue(builder, builder.extract_element(value.ir, number.ir), value.dtype), so_far.dtype)
    result.set(IrValue(builder, builder.insert_element(so_far.ir, one.ir, number.ir), so_far.dtype))
    lane.set(number + 1)
    without_unrolling(builder.cbranch((number < value.lanes - 1).ir, body, done))
    builder.position_at_end(done)


def emit(step: Node, *operands: IrValue) -> IrValue:
    return cast(operands[0], step.dtype) if step.op == "Cast" else lowering.emit_primitive(step, operands, _FUNCTIONS)


def vectorised(rule: Callable[..., object]) -> Callable[..., Any]:
    """A pointwise rule, such as `np.exp`, for tasks to call on scalars, or on vectors of one length."""

    @primitive
    def apply(*kinds: Any) -> tuple[Any, Emitter]:
        lanes = getattr(kinds[0], "lanes", 1)
        dtypes = [as_dtype(getattr(kind, "dtype", kind)) for kind in kinds]
        formula = trace(rule, dtypes)

        def emitter(e: Emit, *values: ir.Value) -> ir.Value:
            operands = [IrValue(e.builder, value, dtype) for value, dtype in zip(values, dtypes)]
            return lowering.emit_formula(e.builder, formula, operands, _FUNCTIONS, lanes).ir

        result = from_dtype(formula.dtype)
        return (VectorType(result, lanes) if lanes > 1 else result), emitter

    return apply
