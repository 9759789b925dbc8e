"""The elementwise engine: any formula, over operands that broadcast."""

import math
from collections.abc import Sequence

import llvmlite.binding as llvm
import numpy as np
import numpy.typing as npt

from opframe.runtime.call import Call, Launch
from opframe.runtime.registry import POINTWISE, planner
from opframe.schema.formula import Formula, trace

from ..rules.numbers import lift_numbers
from ..rules.values import Value
from .formulas import functions
from .formulas.code import Code
from .formulas.routines import (
    ROUTINE,
    WORDS,
    Block,
    Pattern,
    Variation,
    bounded,
    compiled,
    lane_choices,
    lanes_for,
    load_numbers,
    number_words,
)
from .formulas.tiling import Array, Axis, block_step, merged_axes, pattern_of, tiled
from .native import host
from .native.simd import I8, I64
from .native.tasks import Step
from .native.threads import Program

BLOCK_ELEMENTS = 4096
# A result that no cache will keep is streamed past them, which saves reading it first.
STREAM_BYTES, STREAM_ROW_BYTES, STREAM_BLOCK_ELEMENTS = max(host.L3_BYTES, 32 << 20), 8192, 65536
COLUMN_MULTIPLE = 64  # at least the longest vector, and whole cache lines
INTERLEAVED = 4  # vectors at once, so that a polynomial's chain of dependent instructions keeps the units busy


def _emit_rows(block: Block, rows: Value, columns: Value, lanes: int, streaming: bool = False) -> None:
    code, columns = block.code, bounded(columns, block.formula, lanes)
    has_polynomial = any(s.op in functions.POLYNOMIALS and s.dtype == np.float32 for s in block.formula.instructions)
    with code.loop(0, rows) as index:
        row = block.row(index)
        constants, result = row.constants(), row.starts[-1]
        # The last vector overlaps the one before. It is computed first, as the result may be an operand.
        last = columns - lanes
        tail = row.evaluate(constants, last, lanes)
        done, store = code.integer(0), code.stream if streaming else code.store
        if streaming:  # likewise a first vector, which covers the columns before an aligned one
            head = row.evaluate(constants, done, lanes)
            address = Value(code.builder, code.builder.ptrtoint(result, I64), np.int64)
            done = (-address & (host.VECTOR_BYTES - 1)) / head.dtype.itemsize
        if has_polynomial and lanes == lane_choices(block.formula)[0]:
            start, done = done, done + ((columns - done) & -(INTERLEAVED * lanes))
            with code.loop(start, done, INTERLEAVED * lanes) as column:
                store(result, column, row.evaluate(constants, column, INTERLEAVED * lanes))
        with code.loop(done, last, lanes) as column:
            store(result, column, row.evaluate(constants, column, lanes))
        code.store(result, last, tail)
        if streaming:
            code.store(result, 0, head)


def _pointwise(formula: Formula, pattern: Pattern, lanes: int, streaming: bool) -> llvm.ModuleRef:
    code = Code(ROUTINE)
    rows, columns = code.arguments[-2:]
    _emit_rows(Block.of_routine(code, formula, pattern), rows, columns, lanes, streaming)
    if streaming:
        code.builder.fence("seq_cst")
    return code.finish()


def _in_place(rule: Formula) -> llvm.ModuleRef:
    code = Code((I8.as_pointer(), I64, I64, I64, WORDS))
    start, rows, columns, pitch, words = code.arguments
    stride = pitch * rule.dtype.itemsize
    numbers = load_numbers(code, words, rule.operand_dtypes[1:])
    block = Block(
        code, rule, (Variation(True, True),), [start, code.disguised(start)], [stride] * 2, [stride] * 2, numbers
    )
    for lanes in lane_choices(rule):
        with code.builder.if_then((columns >= lanes).ir):
            _emit_rows(block, rows, columns, lanes)
            code.builder.ret_void()
    return code.finish()


def block_routine(rule: Formula, dtype: npt.DTypeLike) -> int:
    """The address of `void(pointer, rows, columns, row_pitch, numbers)`, which applies `rule` in place.

    The pitch is in elements, and `numbers` points to the words of those that are lifted out of the rule.
    """
    assert rule.operand_dtypes == (rule.dtype,) == (np.dtype(dtype),)
    return compiled(_in_place, lift_numbers(rule)[0])


def rule_table(rule: Formula | None, dtype: npt.DTypeLike) -> np.ndarray:
    """An epilogue's rule as tasks take it: the address of its block routine, or 0 for none, and then its numbers."""
    words = [0] if rule is None else [block_routine(rule, dtype), *number_words(lift_numbers(rule)[1])]
    return np.array(words, np.int64)


def pointwise_step(formula: Formula, operands: Sequence[Array], result: Array) -> Step:
    """Fill `result`, which must not be empty, and may be the very memory of an operand of its shape."""
    arrays = [*operands, result]
    axes = merged_axes(result.shape, [array.shape for array in arrays]) or [Axis(1, (1,) * len(arrays))]
    *outer, layers, rows, columns = [Axis(1, (0,) * len(arrays))] * (3 - len(axes)) + axes
    lanes, width = lanes_for(formula, columns.size), formula.dtype.itemsize
    streaming = (
        math.prod(result.shape) * width >= STREAM_BYTES
        and columns.size * width >= STREAM_ROW_BYTES
        and lanes * width == host.VECTOR_BYTES
    )
    elements = STREAM_BLOCK_ELEMENTS if streaming else BLOCK_ELEMENTS
    columns = tiled(columns, elements, COLUMN_MULTIPLE)
    rows = tiled(rows, elements // columns.tile)
    lifted, numbers = lift_numbers(formula)
    routine = compiled(_pointwise, lifted, pattern_of(rows, columns), lanes, streaming)
    return block_step(routine, [*outer, layers, rows, columns], arrays, formula, numbers)


def fill_step(value: float, result: Array) -> Step:
    return pointwise_step(trace(lambda _: value, [result.dtype], result.dtype)._replace(operand_dtypes=()), [], result)


def arrays_of(call: Call) -> tuple[list[Array], list[Array]]:
    """The inputs that are present, and the outputs."""
    kinds = enumerate((*call.inputs, *call.outputs))
    arrays = [Array(slot, tuple(kind.shape), kind.dtype) for slot, kind in kinds if kind is not None]
    return [a for a in arrays if a.slot < len(call.inputs)], [a for a in arrays if a.slot >= len(call.inputs)]


@planner(POINTWISE, device="cpu", in_place=True)
def plan_pointwise(call: Call) -> Launch:
    operands, (result,) = arrays_of(call)
    return Program([pointwise_step(call._formula, operands, result)] if all(result.shape) else [], call.threads)
