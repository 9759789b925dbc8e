"""The matrix-multiply engine, with tiles in shared memory and in registers.

Rows, columns and depth may each be any number of axes, and an operand may have limits, so a convolution
is a product whose column matrix is never made.
"""

import functools
import itertools
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from opframe.loops import nodes
from opframe.loops.loop import BoundLoop, Loop
from opframe.runtime.call import Call
from opframe.schema.size import ceil_div, symbol
from opframe.schema.tensor import DType

from .indexing import Access, Divisor, IndexSpace, Place, Source, Steps, divisor, plus, walk
from .language import (
    BUSY_BLOCKS,
    THREADS,
    barrier,
    block,
    blocks,
    constant,
    convert,
    divided,
    equal,
    loop,
    multiply_add,
    registers,
    shared,
    thread,
    where,
)
from .launch import WIDEST, Buffer, Extent, GridStep
from .loops.planning import loop_steps

SIDE = math.isqrt(THREADS)  # a block's threads form a square
_PADDING = 4  # keeps a tile's rows aligned, and its columns in different banks
_SHORTEST_PART = 8  # in steps


class ProductTile(NamedTuple):
    """One operand's share of a block's work."""

    name: str
    each: int  # lines in one thread's registers
    depth: int
    along_depth: bool  # whether neighbouring threads load along the depth

    @property
    def lines(self) -> int:
        return SIDE * self.each

    def loads(self) -> list[tuple[Any, Any]]:
        """The line and the depth of each element that this thread brings in."""
        width, height = (self.depth, self.lines) if self.along_depth else (self.lines, self.depth)
        row, column = divided(thread(), width)
        rows, columns = range(0, height, max(THREADS // width, 1)), range(0, width, THREADS)
        pairs = [(row + down, column + right) for down in rows for right in columns]
        return pairs if self.along_depth else [pair[::-1] for pair in pairs]

    def memory(self, dtype: DType) -> Any:
        return shared(self.name, self.depth * (self.lines + _PADDING), dtype)

    def slot(self, line: Any, depth: Any) -> Any:
        return depth * (self.lines + _PADDING) + line

    def runs(self, seat: Any, dtype: DType) -> list[tuple[Any, int]]:
        """This thread's lines, as runs that one access reads. Neighbouring threads take neighbouring runs."""
        run = min(self.each, WIDEST // dtype.itemsize, _PADDING)
        return [(seat * run + first * SIDE, run) for first in range(0, self.each, run)]


class Output(NamedTuple):
    """Where the sums go. Its places follow the operands'. The bias goes with the first part of the depth."""

    data: Any
    bias: Any = None

    def write(self, places: Sequence[Place], value: Any, ok: Any, part: Any) -> None:
        if self.bias is not None:
            value = value + self.bias.load(places[1][0], ok & equal(part, 0))
        self.data.store(places[0][0], value, ok)


class Jobs(NamedTuple):
    """A job is one tile of one batch item's result, over one part of the depth."""

    total: Any
    counts: tuple[Divisor, ...]  # column tiles, row tiles, parts
    length: Any  # of a part
    part_stride: Any
    extent: Any


def _multiply(
    operands: tuple[Source, Source],
    output: Any,
    batch: IndexSpace,
    sides: tuple[IndexSpace, IndexSpace],
    depth: IndexSpace,
    jobs: Jobs,
    *,
    tiles: tuple[ProductTile, ProductTile],
    dtype: DType,
) -> None:
    def fetch(at: Any) -> list[Any]:
        values = []
        for side, place, ok, level, _ in loads:
            (moved,) = plus([place], [depth.at(at + level)[side]])
            values.append(convert(operands[side].read(moved, ok & (at + level < end)), dtype))
        return values

    memories, step = [tile.memory(dtype) for tile in tiles], tiles[0].depth
    runs = [tile.runs(seat, dtype) for tile, seat in zip(tiles, divided(thread(), SIDE))]
    for job in loop(block(), jobs.total, blocks()):
        rest, column_tile = jobs.counts[0].divide(job)
        rest, row_tile = jobs.counts[1].divide(rest)
        item, part = jobs.counts[2].divide(rest)
        corner, start = (row_tile * tiles[0].lines, column_tile * tiles[1].lines), batch.at(item)
        begin = part * jobs.length
        end = where(depth.total - begin < jobs.length, depth.total, begin + jobs.length)
        loads = [
            (side, plus(start, lines.at(first + line))[side], first + line < lines.total, level, tile.slot(line, level))
            for side, (tile, lines, first) in enumerate(zip(tiles, sides, corner))
            for line, level in tile.loads()
        ]
        sums, staged = registers([constant(0, dtype)] * (tiles[0].each * tiles[1].each)), registers(fetch(begin))
        for at in loop(begin, end, step):
            for k, (side, *_, slot) in enumerate(loads):
                memories[side].store(slot, staged[k])
            barrier()
            for k, value in enumerate(fetch(at + step)):  # in flight while this step multiplies
                staged[k] = value
            for level in range(step):
                left, right = (
                    [value for line, run in own for value in memory.load_many(tile.slot(line, level), run)]
                    for tile, memory, own in zip(tiles, memories, runs)
                )
                for k, (a, b) in enumerate(itertools.product(left, right)):
                    sums[k] = multiply_add(a, b, sums[k])
            barrier()
        rows, columns = (
            [(lines.at(first + line + k)[2:], first + line + k < lines.total) for line, run in own for k in range(run)]
            for lines, first, own in zip(sides, corner, runs)
        )
        origin = [[start[2][0] + part * jobs.part_stride], *start[3:]]
        for k, ((row, row_ok), (column, column_ok)) in enumerate(itertools.product(rows, columns)):
            output.write(plus(plus(origin, row), column), sums[k], row_ok & column_ok, part)


def _register_tile(items: int, rows: int, columns: int, dtype: DType) -> list[int]:
    """The largest that the matrix fills and that still leaves work for every multiprocessor."""
    sizes, most = (rows, columns), 8 if dtype.itemsize <= 4 else 4
    each = [min(max(1 << (ceil_div(size, SIDE) - 1).bit_length(), 2), most) for size in sizes]
    while max(each) > 4 and items * math.prod(ceil_div(n, SIDE * e) for n, e in zip(sizes, each)) < BUSY_BLOCKS // 4:
        each[each.index(max(each))] = 4
    return each


class Product(NamedTuple):
    """`result[batch, rows, columns] = sum(left[batch, rows, depth] * right[batch, depth, columns])`."""

    sizes: Steps
    batch: Sequence[Hashable]
    rows: Sequence[Hashable]
    columns: Sequence[Hashable]
    depth: Sequence[Hashable]
    left: Access
    right: Access

    def length(self, axes: Sequence[Hashable]) -> int:
        return math.prod(self.sizes[axis] for axis in axes)

    def _pace(self, access: Access, axes: Sequence[Hashable]) -> float:
        return next((access.stride_along(axis) for axis in reversed(axes) if self.sizes[axis] > 1), math.inf)

    def step(self, output: Any, accesses: Sequence[Access], dtype: DType, parts: int = 1) -> GridStep:
        """Sums in `dtype`. `accesses` give the places that `output` gets; the first is the result's own."""
        if self._pace(accesses[0], self.rows) < self._pace(accesses[0], self.columns):  # threads store along columns
            swapped = self._replace(rows=self.columns, columns=self.rows, left=self.right, right=self.left)
            return swapped.step(output, accesses, dtype, parts)
        groups = self.batch, self.rows, self.columns, self.depth
        batch, rows, columns, depth = (walk(self.sizes, axes, self.left, self.right, *accesses) for axes in groups)
        each = _register_tile(batch.total * parts, rows.total, columns.total, dtype)
        step = max(SIDE // 2 if max(each) == 8 else SIDE, 4)
        tiles = tuple(
            ProductTile(name, lines, step, self._pace(access, self.depth) < self._pace(access, axes))
            for name, lines, access, axes in zip(("left", "right"), each, (self.left, self.right), groups[1:])
        )
        counts = ceil_div(columns.total, tiles[1].lines), ceil_div(rows.total, tiles[0].lines), parts
        size, total = batch.total * rows.total * columns.total, batch.total * math.prod(counts)
        length = ceil_div(depth.total, parts * step) * step
        jobs = Jobs(total, tuple(map(divisor, counts)), length, size * (parts > 1), Extent(size * (parts - 1)))
        operands = self.left.source, self.right.source
        return GridStep(
            _multiply, total, operands, output, batch, (rows, columns), depth, jobs, tiles=tiles, dtype=dtype
        )

    def steps(self, call: Call, result: Access, bias: Access | None = None) -> list[GridStep]:
        """Into a contiguous result. A deep product of few tiles is cut into parts, which a reduction joins."""
        dtype, (items, rows, columns, depth) = result.buffer.dtype, map(self.length, self[1:5])
        tiles = items * ceil_div(rows, 4 * SIDE) * ceil_div(columns, 4 * SIDE)
        parts = min(max(BUSY_BLOCKS // 2, 2) // max(tiles, 1), depth // (_SHORTEST_PART * SIDE))
        accesses, added = [result, *filter(None, [bias])], bias and bias.buffer
        if parts < 2 or not tiles:
            return [self.step(Output(result.buffer, added), accesses, dtype)]
        partial = Buffer(call.workspace(parts * items * rows * columns, dtype), dtype)
        summing = BoundLoop(_sum_of_parts(dtype), {"parts": parts, "elements": items * rows * columns})
        join = loop_steps(call, summing, [partial.slot], {0: result.buffer.slot})(dtype.itemsize)
        return [self.step(Output(partial, added), accesses, dtype, parts), *join]


@functools.cache
def _sum_of_parts(dtype: DType) -> Loop:
    part, element = nodes.index(symbol("parts")), nodes.index(symbol("elements"))
    partial = nodes.array(0, [part.extent, element.extent], dtype)
    total = nodes.reduce("Add", nodes.read(partial, [part, element]), [part])
    return Loop((nodes.build(total, [(element,)]),), (partial,))
