"""Primitives as LLVM IR, on scalars or vectors, with the semantics that `opframe.loops.primitives` lays down."""

import operator
from collections.abc import Callable, Mapping, Sequence

from llvmlite import ir

from opframe.loops.loop import Formula
from opframe.loops.nodes import Node

from .casts import cast
from .values import BOOL, IrValue, where

# What a device supplies, for float32 and float64: every op of `FLOAT_ONLY`, and Pow.
Functions = Mapping[str, Callable[..., IrValue]]


def emit_primitive(step: Node, operands: Sequence[IrValue], functions: Functions) -> IrValue:
    """Emit the primitive of a node. The builder may end up in a new basic block."""
    if step.op == "Cast":
        return cast(operands[0], step.dtype)
    return (functions if step.dtype.kind == "f" and step.op in functions else OPERATIONS)[step.op](*operands)


def emit_formula(
    builder: ir.IRBuilder, formula: Formula, operands: Sequence[IrValue], functions: Functions, lanes: int = 1
) -> IrValue:
    """Emit the first result of `formula` on operands of `lanes` lanes."""

    def apply(step: Node, *values: IrValue) -> IrValue:
        if step.op == "Constant":
            return IrValue.constant(builder, step.number, step.dtype, lanes)
        return emit_primitive(step, values, functions)

    return formula.evaluate(operands, apply)[0]


def add(a: IrValue, b: IrValue) -> IrValue:
    return a | b if a.dtype == BOOL else a + b


def _multiply(a: IrValue, b: IrValue) -> IrValue:
    return a & b if a.dtype == BOOL else a * b


def maximum(a: IrValue, b: IrValue) -> IrValue:
    return where(b.is_nan(), b, a.at_least(b))


def _minimum(a: IrValue, b: IrValue) -> IrValue:
    return where(b.is_nan(), b, a.at_most(b))


def _divide(a: IrValue, b: IrValue) -> IrValue:
    if a.dtype.kind == "f":
        return a / b
    # The hardware traps on 0, and on -1 under the lowest integer. For both divisors, `a * b` is the answer.
    traps = b.equals(0) | b.equals(-1) if b.dtype.kind == "i" else b.equals(0)
    return where(traps, a * b, a / where(traps, 1, b))


def _floor_divide(a: IrValue, b: IrValue) -> IrValue:
    if b.number is not None and b.number > 0 and int(b.number).bit_count() == 1:
        return a >> (int(b.number).bit_length() - 1)
    quotient = _divide(a, b)
    rest = a - quotient * b
    return where(~rest.equals(0) & ~b.equals(0) & ((rest < 0) ^ (b < 0)), quotient - 1, quotient)


def _remainder(a: IrValue, b: IrValue) -> IrValue:
    return where(b.equals(0), 0, a - _floor_divide(a, b) * b)


def _integer_power(base: IrValue, exponent: IrValue) -> IrValue:
    if base.dtype == BOOL:
        return base | ~exponent
    builder, before = base.builder, base.builder.block
    starts = base.like(1), base, abs(exponent).bits()
    loop, done = builder.append_basic_block(), builder.append_basic_block()
    builder.branch(loop)
    builder.position_at_end(loop)
    product, square, bits = carried = [IrValue(builder, builder.phi(v.ir.type), v.dtype) for v in starts]
    product, square, bits = nexts = (where((bits & 1) > 0, product * square, product), square * square, bits >> 1)
    for phi, start, following in zip(carried, starts, nexts):
        phi.ir.add_incoming(start.ir, before)
        phi.ir.add_incoming(following.ir, loop)
    builder.cbranch((bits > 0).any().ir, loop, done)
    builder.position_at_end(done)
    return where((exponent < 0) & ~abs(base).equals(1), 0, product)


def _shift_left(a: IrValue, count: IrValue) -> IrValue:
    """LLVM leaves a shift by the width or more undefined."""
    width = 8 * a.dtype.itemsize
    return where(count.bits() < width, a << (count & (width - 1)), 0)


def _shift_right(a: IrValue, count: IrValue) -> IrValue:
    width = 8 * a.dtype.itemsize
    return where(count.bits() < width, a >> (count & (width - 1)), a >> (width - 1) >> 1)


OPERATIONS: Functions = {
    "Add": add, "Sub": operator.sub, "Mul": _multiply, "Div": _divide, "Neg": operator.neg, "Abs": abs,
    "Max": maximum, "Min": _minimum, "Pow": _integer_power, "Less": operator.lt, "LessOrEqual": operator.le,
    "Equal": IrValue.equals, "And": operator.and_, "Or": operator.or_, "Not": operator.invert, "Where": where,
    "Xor": operator.xor, "FloorDiv": _floor_divide, "Mod": _remainder, "MulAdd": IrValue.fma,
    "Inside": lambda place, size: place.bits() < size.bits(), "CopySign": IrValue.with_sign_of,
    "ShiftLeft": _shift_left, "ShiftRight": _shift_right,
}  # fmt: skip
