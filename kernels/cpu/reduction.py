"""The reduction engine: the sum, mean or maximum of a formula's result over any axes.

A step reduces each block on its own. Where an output spans several blocks, they write partial results,
which a further step reduces. Blocks depend on the shape alone, so the bits are the same on any threads.
Float32 is added a few vectors at a time, and those sums in float64.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import llvmlite.binding as llvm
import numpy as np

from opframe.runtime.call import Call, Launch
from opframe.runtime.registry import planner, takes_prologue
from opframe.schema.formula import Formula, trace

from ..rules.lowering import add, maximum
from ..rules.numbers import lift_numbers
from ..rules.values import Value, register_type, where
from .formulas.code import Code, Variable
from .formulas.routines import ROUTINE, Block, Pattern, bounded, compiled, lanes_for
from .formulas.tiling import Array, Axis, block_step, merged_axes, pattern_of, tiled
from .native.simd import indices
from .native.tasks import Step
from .native.threads import Program
from .pointwise import COLUMN_MULTIPLE, arrays_of, fill_step, pointwise_step

FEWEST_BLOCK_ELEMENTS, MOST_BLOCKS = 8192, 128
MOST_ROWS, MOST_COLUMNS = 256, 1024  # of results in a block, whose totals are on the stack
FEWEST_LAYERS, FEWEST_ROWS = 8, 64  # reduced in a block, which keeps partial results small beside the input
GROUP = 4  # vectors that are combined before they meet the total


class Reducer(NamedTuple):
    """How a routine combines values, and what it writes."""

    largest: bool
    result: np.dtype[Any]

    def total_dtype(self, dtype: np.dtype[Any]) -> np.dtype[Any]:
        return np.dtype("float64") if dtype.kind == "f" and not self.largest else dtype

    def identity(self, dtype: np.dtype[Any]) -> float:
        if not self.largest or dtype.kind == "b":
            return 0
        return -math.inf if dtype.kind == "f" else np.iinfo(dtype).min

    def combine(self, a: Value, b: Value) -> Value:
        return maximum(a, b) if self.largest else add(a, b)

    def fold(self, value: Value, lanes: int) -> Value:
        while (half := value.lanes // 2) >= lanes:
            value = self.combine(value.pick(range(half)), value.pick(range(half, 2 * half)))
        return value


class _Totals:
    """A vector on the stack for each result, or for each vector of results."""

    def __init__(self, code: Code, reducer: Reducer, dtype: np.dtype[Any], lanes: int, most: int) -> None:
        self.code, self.reducer, self.dtype = code, reducer, reducer.total_dtype(dtype)
        self.start = Value.constant(code.builder, reducer.identity(dtype), self.dtype, lanes)
        self.memory = code.stack(register_type(self.dtype, lanes), most)
        self.target = code.disguised(self.memory)

    def __getitem__(self, index: Value) -> Value:
        return Value(self.code.builder, self.code.builder.load(self.code.at(self.memory, index)), self.dtype)

    def __setitem__(self, index: Value, total: Value) -> None:
        self.code.builder.store(total.ir, self.code.at(self.target, index))

    def clear(self, count: Value) -> None:
        with self.code.loop(0, count) as index:
            self[index] = self.start

    def joined(self, total: Value, value: Value) -> Value:
        return self.reducer.combine(total, self.reducer.fold(value.convert(self.dtype), total.lanes))

    def finished(self, total: Value, divisor: Value) -> Value:
        if self.dtype.kind == "f" and not self.reducer.largest:
            total /= divisor.convert(self.dtype).splat(total.lanes)
        return total.convert(self.reducer.result)


def _reduce_columns(formula: Formula, pattern: Pattern, lanes: int, reducer: Reducer) -> llvm.ModuleRef:
    """A result for each row, over its columns in all layers."""
    code = Code(ROUTINE)
    layers, rows, columns = code.arguments[2:]
    columns = bounded(columns, formula, lanes)
    block = Block.of_routine(code, formula, pattern)
    widening = reducer.total_dtype(formula.dtype).itemsize // formula.dtype.itemsize
    totals = _Totals(code, reducer, formula.dtype, max(lanes // widening, 1), MOST_ROWS)
    identity = reducer.identity(formula.dtype)
    # The last vector overlaps the one before, so some of its lanes do not count.
    last, grouped = columns - lanes, columns & -(GROUP * lanes)
    repeated = where(grouped < columns, -columns & (lanes - 1), lanes).convert(np.int32)
    lane_numbers = Value(code.builder, indices(range(2 * lanes)), np.int32).pick(range(lanes))
    counts = lane_numbers >= repeated.splat(lanes)
    totals.clear(rows)
    with code.loop(0, layers) as layer, code.loop(0, rows) as index:
        row = block.row(index, layer)
        constants, total = row.constants(), Variable(totals[index])
        with code.loop(0, grouped, GROUP * lanes) as column:
            group = reducer.fold(row.evaluate(constants, column, GROUP * lanes), lanes)
            total.set(totals.joined(total.get(), group))
        rest = Variable(where(counts, row.evaluate(constants, last, lanes), identity))
        with code.loop(grouped, last, lanes) as column:
            rest.set(reducer.combine(rest.get(), row.evaluate(constants, column, lanes)))
        totals[index] = totals.joined(total.get(), rest.get())
    divisor = block.setting()
    with code.loop(0, rows) as index:
        code.store(block.row(index).starts[-1], 0, totals.finished(reducer.fold(totals[index], 1), divisor))
    return code.finish()


def _reduce_rows(formula: Formula, pattern: Pattern, lanes: int, reducer: Reducer) -> llvm.ModuleRef:
    """A result for each column. The last vector overlaps the one before, and finds the same results."""
    code = Code(ROUTINE)
    rows, columns = code.arguments[3:]
    block = Block.of_routine(code, formula, pattern)
    totals = _Totals(code, reducer, formula.dtype, lanes, 2 * MOST_COLUMNS // lanes)
    vectors, last = (columns + (lanes - 1)) / lanes, columns - lanes
    totals.clear(vectors)
    grouped = rows & -GROUP
    for begin, end, count in ((0, grouped, GROUP), (grouped, rows, 1)):
        with code.loop(begin, end, count) as first:
            group = [(row := block.row(first + i), row.constants()) for i in range(count)]
            with code.loop(0, vectors) as index:
                values = [row.evaluate(constants, (index * lanes).at_most(last), lanes) for row, constants in group]
                totals[index] = totals.joined(totals[index], functools.reduce(reducer.combine, values))
    divisor = block.setting()
    with code.loop(0, vectors) as index:
        code.store(block.starts[-1], (index * lanes).at_most(last), totals.finished(totals[index], divisor))
    return code.finish()


def _blocks(axes: list[Axis]) -> list[Axis]:
    """The axes tiled, with those of a block last. The result's stride is 0 along the reduced ones."""
    elements = max(FEWEST_BLOCK_ELEMENTS, math.prod(axis.size for axis in axes) // MOST_BLOCKS)
    *outer, columns = axes

    def take(reduced: bool) -> Axis:
        found = [i for i, axis in enumerate(outer) if (axis.strides[-1] == 0) == reduced]
        return outer.pop(found[-1]) if found else unit

    unit = Axis(1, (0,) * len(columns.strides))
    if columns.strides[-1]:
        columns = tiled(columns, MOST_COLUMNS, COLUMN_MULTIPLE)
        layers, rows = unit, tiled(take(reduced=True), max(FEWEST_ROWS, elements // columns.tile), GROUP)
    else:
        columns = tiled(columns, elements, COLUMN_MULTIPLE)
        layers, rows = take(reduced=True), take(reduced=False)
        share = elements // columns.tile
        rows = tiled(rows, min(MOST_ROWS, share // min(layers.size, FEWEST_LAYERS)))
        layers = tiled(layers, share // rows.tile)
    return [*outer, layers, rows, columns]


@functools.cache
def identity_formula(dtype: np.dtype[Any]) -> Formula:
    return trace(lambda x: x, [dtype])


def reduction_steps(
    call: Call, op: str, formula: Formula, operands: Sequence[Array], axes: Sequence[int], slot: int
) -> list[Step]:
    """The steps of ReduceSum, ReduceMean or ReduceMax into the array at `slot`, which must not be empty."""
    shape = np.broadcast_shapes(*(operand.shape for operand in operands))
    result = Array(slot, tuple(1 if i in axes else size for i, size in enumerate(shape)), formula.dtype)
    reducer, count = Reducer(op == "ReduceMax", formula.dtype), math.prod(shape[i] for i in axes)
    if count == 0:
        return [fill_step(math.nan if op == "ReduceMean" else reducer.identity(formula.dtype), result)]
    if count == 1:
        return [pointwise_step(formula, operands, result)]
    merged = merged_axes(shape, [array.shape for array in (*operands, result)])
    return _stages(call, reducer, formula, operands, merged, result, count if op == "ReduceMean" else 1)


def _stages(
    call: Call,
    reducer: Reducer,
    formula: Formula,
    operands: Sequence[Array],
    axes: list[Axis],
    result: Array,
    divisor: int,
) -> list[Step]:
    axes, later = _blocks(axes), []
    columns, outputs = axes[-1], math.prod(result.shape)
    if (parts := math.prod(axis.tiles for axis in axes if axis.strides[-1] == 0)) > 1:
        dtype = reducer.total_dtype(formula.dtype)
        partial = Array(call.workspace((parts, outputs), dtype), (parts, outputs), dtype)
        remaining = merged_axes(partial.shape, [partial.shape, (outputs,)])
        later = _stages(call, reducer, identity_formula(dtype), [partial], remaining, result, divisor)
        reducer, result, divisor = reducer._replace(result=dtype), partial, 1
        for i, axis in reversed(list(enumerate(axes))):
            if axis.strides[-1] == 0:
                axes[i] = axis._replace(spread=outputs)
                outputs *= axis.tiles
    build = _reduce_rows if columns.strides[-1] else _reduce_columns
    lifted, numbers = lift_numbers(formula)
    routine = compiled(build, lifted, pattern_of(*axes[-2:]), lanes_for(formula, columns.size), reducer)
    return [block_step(routine, axes, [*operands, result], formula, numbers, divisor), *later]


@planner("ReduceSum")
@planner("ReduceMean")
@planner("ReduceMax")
@takes_prologue
def plan_reduction(call: Call) -> Launch:
    operands, (result,) = arrays_of(call)
    if not all(result.shape):
        return Program([], 1)
    steps = reduction_steps(call, call.op, call._formula, operands, call.attrs["axes"], result.slot)
    return Program(steps, call.threads)
