"""The elementwise engine: any formula, over operands that broadcast."""

from collections.abc import Sequence

import llvmlite.binding as llvm
import numpy as np
import numpy.typing as npt

from opframe.runtime.call import Call, Launch
from opframe.runtime.registry import POINTWISE, planner
from opframe.schema.formula import Formula, trace

from ..rules.values import Value
from . import functions
from .native.simd import I8, I64
from .native.tasks import Step
from .native.threads import Program
from .routines import (
    ROUTINE,
    Array,
    Axis,
    Block,
    Code,
    compiled,
    lane_choices,
    lanes_for,
    merged_axes,
    tiled,
    walk,
)

BLOCK_ELEMENTS = 4096
COLUMN_MULTIPLE = 64  # at least the longest vector, and whole cache lines
INTERLEAVED = (
    4  # vectors at once, so that a polynomial's chain of dependent instructions keeps the units busy
)


def _emit_rows(block: Block, rows: Value, columns: Value, lanes: int) -> None:
    code = block.code
    has_polynomial = any(
        s.op in functions.POLYNOMIALS and s.dtype == np.float32 for s in block.formula.instructions
    )
    with code.loop(0, rows) as index:
        row = block.row(index)
        constants, result = row.constants(), row.starts[-1]
        # The last vector overlaps the one before. It is computed first, as the result may be an operand.
        last = columns - lanes
        tail = row.evaluate(constants, last, lanes)
        done = code.integer(0)
        if has_polynomial and lanes == lane_choices(block.formula)[0]:
            done = columns & -(INTERLEAVED * lanes)
            with code.loop(0, done, INTERLEAVED * lanes) as column:
                code.store(result, column, row.evaluate(constants, column, INTERLEAVED * lanes))
        with code.loop(done, last, lanes) as column:
            code.store(result, column, row.evaluate(constants, column, lanes))
        code.store(result, last, tail)


def _pointwise(formula: Formula, varying: tuple[bool, ...], lanes: int) -> llvm.ModuleRef:
    code = Code(ROUTINE)
    rows, columns = code.arguments[-2:]
    _emit_rows(Block.of_routine(code, formula, varying), rows, columns, lanes)
    return code.finish()


def _in_place(rule: Formula) -> llvm.ModuleRef:
    code = Code((I8.as_pointer(), I64, I64, I64))
    start, rows, columns, pitch = code.arguments
    stride = pitch * rule.dtype.itemsize
    block = Block(code, rule, (True,), [start] * 2, [stride] * 2, [stride] * 2)
    for lanes in lane_choices(rule):
        with code.builder.if_then((columns >= lanes).ir):
            _emit_rows(block, rows, columns, lanes)
            code.builder.ret_void()
    return code.finish()


def block_routine(rule: Formula, dtype: npt.DTypeLike) -> int:
    """The address of `void(pointer, rows, columns, row_pitch)`, which applies `rule` in place.

    The pitch is in elements.
    """
    assert rule.operand_dtypes == (rule.dtype,) == (np.dtype(dtype),)
    return compiled(_in_place, rule)


def pointwise_step(formula: Formula, operands: Sequence[Array], result: Array) -> Step:
    """Fill `result`, which must not be empty, and may be the very memory of an operand of its shape."""
    arrays = [*operands, result]
    axes = merged_axes(result.shape, [array.shape for array in arrays]) or [Axis(1, (1,) * len(arrays))]
    *outer, layers, rows, columns = [Axis(1, (0,) * len(arrays))] * (3 - len(axes)) + axes
    columns = tiled(columns, BLOCK_ELEMENTS, COLUMN_MULTIPLE)
    rows = tiled(rows, BLOCK_ELEMENTS // columns.tile)
    routine = compiled(
        _pointwise, formula, tuple(map(bool, columns.strides[:-1])), lanes_for(formula, columns.size)
    )
    return walk(routine, [*outer, layers, rows, columns], arrays, formula)


def fill_step(value: float, result: Array) -> Step:
    return pointwise_step(
        trace(lambda _: value, [result.dtype], result.dtype)._replace(operand_dtypes=()), [], result
    )


def arrays_of(call: Call) -> tuple[list[Array], list[Array]]:
    """The inputs that are present, and the outputs."""
    kinds = enumerate((*call.inputs, *call.outputs))
    arrays = [Array(slot, tuple(kind.shape), kind.dtype) for slot, kind in kinds if kind is not None]
    return [a for a in arrays if a.slot < len(call.inputs)], [a for a in arrays if a.slot >= len(call.inputs)]


@planner(POINTWISE, device="cpu", in_place=True)
def plan_pointwise(call: Call) -> Launch:
    operands, (result,) = arrays_of(call)
    return Program(
        [pointwise_step(call.formula, operands, result)] if all(result.shape) else [], call.threads
    )
