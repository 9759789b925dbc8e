"""Formulas as LLVM IR, on scalars or vectors, with the semantics that `opframe.schema.formula` lays down."""

import operator
from collections.abc import Callable, Mapping, Sequence

from llvmlite import ir

from opframe.schema.formula import Formula, Instruction

from .casts import cast
from .values import BOOL, Value, where

# What a device supplies, for float32 and float64: every op of `FLOAT_ONLY`, and Pow.
Functions = Mapping[str, Callable[..., Value]]


def emit_formula(
    builder: ir.IRBuilder, formula: Formula, operands: Sequence[Value], functions: Functions, lanes: int = 1
) -> Value:
    """The result of `formula` on operands of `lanes` lanes. The builder may end up in a new block."""

    def apply(step: Instruction, *values: Value) -> Value:
        if step.op == "Constant":
            return Value.constant(builder, step.constant, step.dtype, lanes)
        if step.op == "Cast":
            return cast(values[0], step.dtype)
        if step.dtype.kind == "f" and step.op in functions:
            return functions[step.op](*values)
        return _OPERATIONS[step.op](*values)

    result: Value = formula.evaluate(operands, apply)
    return result


def add(a: Value, b: Value) -> Value:
    return a | b if a.dtype == BOOL else a + b


def maximum(a: Value, b: Value) -> Value:
    return where(b.is_nan(), b, a.at_least(b))


def _minimum(a: Value, b: Value) -> Value:
    return where(b.is_nan(), b, a.at_most(b))


def _divide(a: Value, b: Value) -> Value:
    if a.dtype.kind == "f":
        return a / b
    # The hardware traps on 0, and on -1 under the lowest integer. For both, the product is the answer.
    traps = b.equals(0) | b.equals(-1) if b.dtype.kind == "i" else b.equals(0)
    return where(traps, a * b, a / where(traps, 1, b))


def _integer_power(base: Value, exponent: Value) -> Value:
    if base.dtype == BOOL:
        return base | ~exponent
    builder, before = base.builder, base.builder.block
    starts = base.like(1), base, abs(exponent).bits()
    loop, done = builder.append_basic_block(), builder.append_basic_block()
    builder.branch(loop)
    builder.position_at_end(loop)
    product, square, bits = carried = [Value(builder, builder.phi(v.ir.type), v.dtype) for v in starts]
    product, square, bits = nexts = (where((bits & 1) > 0, product * square, product), square * square, bits >> 1)
    for phi, start, following in zip(carried, starts, nexts):
        phi.ir.add_incoming(start.ir, before)
        phi.ir.add_incoming(following.ir, loop)
    builder.cbranch((bits > 0).any().ir, loop, done)
    builder.position_at_end(done)
    return where((exponent < 0) & ~abs(base).equals(1), 0, product)


_OPERATIONS: Functions = {
    "Add": add, "Sub": operator.sub, "Mul": operator.mul, "Div": _divide, "Neg": operator.neg, "Abs": abs,
    "Max": maximum, "Min": _minimum, "Pow": _integer_power, "Less": operator.lt, "LessOrEqual": operator.le,
    "Equal": Value.equals, "And": operator.and_, "Or": operator.or_, "Not": operator.invert, "Where": where,
}  # fmt: skip
