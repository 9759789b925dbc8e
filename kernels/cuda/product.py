"""Matrix multiplication, with tiles in shared memory and in registers.

The rows, the columns and K (the summed dimension) may each be any number of axes, and an operand may have limits. So a
convolution is a product whose Im2Col matrix is never stored, also known as an implicit GEMM.

The two operands are treated alike. A *line* is a row of the left one or a column of the right one.
"""

import functools
import itertools
import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from opframe.loops.loop import BoundLoop, Loop
from opframe.runtime.call import Call
from opframe.schema.size import ceil_div
from opframe.schema.tensor import DType

from .indexing import Addressing, ByAxis, Divisor, GuardedArray, IndexSpace, divisor, index_space, merge_axes, plus
from .language import (
    BUSY_BLOCKS,
    THREADS,
    Pointer,
    Scalar,
    barrier,
    block,
    blocks,
    constant,
    divided,
    equal,
    loop,
    multiply_add,
    registers,
    shared,
    thread,
    where,
)
from .launch import WIDEST, ArraySlot, GridStep, IndexBound
from .loops.named_axes import NamedLoop
from .loops.planning import loop_steps

SIDE = math.isqrt(THREADS)  # a block's threads form a square
_PADDING = 4  # keeps a tile's rows aligned, and its columns in different banks
_SHORTEST_PART = 8 * SIDE  # of K, when that is split among blocks


class OperandTile(NamedTuple):
    """The part of one operand that a block holds in shared memory: `lines` lines of `kc` elements."""

    name: str
    each: int  # lines in one thread's registers
    kc: int
    along_k: bool  # whether neighbouring threads load neighbours along K, and not neighbouring lines

    @property
    def lines(self) -> int:
        return SIDE * self.each

    def loads(self) -> list[tuple[Scalar, Scalar]]:
        """Return the line and the k of each element that this thread brings in from global memory."""
        width, height = (self.kc, self.lines) if self.along_k else (self.lines, self.kc)
        row, column = divided(thread(), width)
        rows, columns = range(0, height, max(THREADS // width, 1)), range(0, width, THREADS)
        pairs = [(row + down, column + right) for down in rows for right in columns]
        return pairs if self.along_k else [pair[::-1] for pair in pairs]

    def memory(self, dtype: DType) -> Pointer:
        return shared(self.name, self.kc * (self.lines + _PADDING), dtype)

    def offset(self, line: Scalar, k: Scalar) -> Scalar:
        return k * (self.lines + _PADDING) + line

    def vectors(self, position: Scalar, dtype: DType) -> list[tuple[Scalar, int]]:
        """Return the first line and the lanes of each vector that the thread at this position of the square reads.

        Neighbouring threads take neighbouring vectors.
        """
        lanes = min(self.each, WIDEST // dtype.itemsize, _PADDING)
        return [(position * lanes + first * SIDE, lanes) for first in range(0, self.each, lanes)]


class ProductJobs(NamedTuple):
    """The jobs that the blocks take in turn. Each is one tile of one batch item's result, over one part of K."""

    total: Scalar
    counts: tuple[Divisor, ...]  # column tiles, row tiles, parts
    length: Scalar  # of a part
    part_stride: Scalar
    bound: IndexBound


def _multiply(
    operands: tuple[GuardedArray, GuardedArray],
    result: Pointer,
    bias: Pointer | None,
    batch: IndexSpace,
    sides: tuple[IndexSpace, IndexSpace],
    ks: IndexSpace,
    jobs: ProductJobs,
    *,
    tiles: tuple[OperandTile, OperandTile],
) -> None:
    """Each index space gives places in the left operand, the right one, the result and the bias, in that order."""

    def fetch(at: Scalar) -> list[Scalar]:
        values = []
        for side, place, ok, k, _ in loads:
            (moved,) = plus([place], [ks.at(at + k)[side]])
            values.append(operands[side].read(moved, ok & (at + k < end)))
        return values

    dtype, kc = result.dtype, tiles[0].kc
    memories = [tile.memory(dtype) for tile in tiles]
    vectors = [tile.vectors(position, dtype) for tile, position in zip(tiles, divided(thread(), SIDE))]
    for job in loop(block(), jobs.total, blocks()):
        rest, column_tile = jobs.counts[0].divide(job)
        rest, row_tile = jobs.counts[1].divide(rest)
        item, part = jobs.counts[2].divide(rest)
        corner, start = (row_tile * tiles[0].lines, column_tile * tiles[1].lines), batch.at(item)
        begin = part * jobs.length
        end = where(ks.total - begin < jobs.length, ks.total, begin + jobs.length)
        loads = [
            (side, plus(start, lines.at(first + line))[side], first + line < lines.total, k, tile.offset(line, k))
            for side, (tile, lines, first) in enumerate(zip(tiles, sides, corner))
            for line, k in tile.loads()
        ]
        sums, staged = registers([constant(0, dtype)] * (tiles[0].each * tiles[1].each)), registers(fetch(begin))
        for at in loop(begin, end, kc):
            for i, (side, *_, offset) in enumerate(loads):
                memories[side].store(offset, staged[i])
            barrier()
            for i, value in enumerate(fetch(at + kc)):  # the next tiles are in flight while these are multiplied
                staged[i] = value
            for k in range(kc):
                left, right = (
                    [value for line, lanes in own for value in memory.load_many(tile.offset(line, k), lanes)]
                    for tile, memory, own in zip(tiles, memories, vectors)
                )
                for i, (a, b) in enumerate(itertools.product(left, right)):
                    sums[i] = multiply_add(a, b, sums[i])
            barrier()
        rows, columns = (
            [(lines.at(first + line + i)[2:], first + line + i < lines.total) for line, n in own for i in range(n)]
            for lines, first, own in zip(sides, corner, vectors)
        )
        origin = [[start[2][0] + part * jobs.part_stride], *start[3:]]
        for i, ((row, row_ok), (column, column_ok)) in enumerate(itertools.product(rows, columns)):
            places, total, ok = plus(plus(origin, row), column), sums[i], row_ok & column_ok
            if bias is not None:  # only the first part of K adds it
                total = total + bias.load(places[1][0], ok & equal(part, 0))
            result.store(places[0][0], total, ok)


def _register_tile(items: int, rows: int, columns: int, dtype: DType) -> list[int]:
    """Return the rows and columns of one thread: the most that the matrix fills and that leave the whole card work."""
    sizes, most = (rows, columns), 8 if dtype.itemsize <= 4 else 4
    each = [min(max(1 << (ceil_div(size, SIDE) - 1).bit_length(), 2), most) for size in sizes]
    while max(each) > 4 and items * math.prod(ceil_div(n, SIDE * e) for n, e in zip(sizes, each)) < BUSY_BLOCKS // 4:
        each[each.index(max(each))] = 4
    return each


class TiledProduct(NamedTuple):
    """`result[batch, rows, columns] = sum(left[batch, rows, k] * right[batch, k, columns])`, for lists of axes."""

    sizes: ByAxis
    batch: Sequence[Hashable]
    rows: Sequence[Hashable]
    columns: Sequence[Hashable]
    k: Sequence[Hashable]
    left: Addressing
    right: Addressing

    def steps(self, call: Call, result: Addressing, bias: Addressing | None = None) -> list[GridStep]:
        """Return the steps that fill a contiguous result.

        With a long K and few tiles, blocks take parts of K (split-K), and further steps add up their results.
        """
        dtype, groups = result.buffer.dtype, (self.batch, self.rows, self.columns, self.k)
        items, rows, columns, k = (math.prod(self.sizes[axis] for axis in axes) for axes in groups)
        tiles = items * ceil_div(rows, 4 * SIDE) * ceil_div(columns, 4 * SIDE)
        parts = min(max(BUSY_BLOCKS // 2, 2) // max(tiles, 1), k // _SHORTEST_PART)
        if parts < 2 or not tiles:
            return [self._step(result, bias, 1)]
        partial = ArraySlot(call.workspace(parts * items * rows * columns, dtype), dtype)
        summing = BoundLoop(_sum_of_parts(dtype), {"parts": parts, "elements": items * rows * columns})
        join = loop_steps(call, summing, [partial.slot], {0: result.buffer.slot})(dtype.itemsize)
        return [self._step(result._replace(buffer=partial), bias, parts), *join]

    def _inner_stride(self, array: Addressing, axes: Sequence[Hashable]) -> float:
        return next((array.stride_along(axis) for axis in reversed(axes) if self.sizes[axis] > 1), math.inf)

    def _step(self, result: Addressing, bias: Addressing | None, parts: int) -> GridStep:
        # Neighbouring threads store neighbouring columns, so the columns should be what lies closer in memory.
        if self._inner_stride(result, self.rows) < self._inner_stride(result, self.columns):
            swapped = self._replace(rows=self.columns, columns=self.rows, left=self.right, right=self.left)
            return swapped._step(result, bias, parts)
        arrays = [self.left, self.right, result, *filter(None, [bias])]
        groups = self.batch, self.rows, self.columns, self.k
        batch, rows, columns, ks = (index_space(merge_axes(self.sizes, axes, arrays), arrays) for axes in groups)
        each = _register_tile(batch.total * parts, rows.total, columns.total, result.buffer.dtype)
        kc = max(SIDE // 2 if max(each) == 8 else SIDE, 4)
        tiles = tuple(
            OperandTile(name, lines, kc, self._inner_stride(array, self.k) < self._inner_stride(array, axes))
            for name, lines, array, axes in zip(("left", "right"), each, arrays, groups[1:])
        )
        counts = ceil_div(columns.total, tiles[1].lines), ceil_div(rows.total, tiles[0].lines), parts
        size, total = batch.total * rows.total * columns.total, batch.total * math.prod(counts)
        length = ceil_div(ks.total, parts * kc) * kc
        jobs = ProductJobs(
            total, tuple(map(divisor, counts)), length, size * (parts > 1), IndexBound(size * (parts - 1))
        )
        pointers = (self.left.guarded, self.right.guarded), result.buffer, bias and bias.buffer
        return GridStep(_multiply, total, *pointers, batch, (rows, columns), ks, jobs, tiles=tiles)


@functools.cache
def _sum_of_parts(dtype: DType) -> Loop:
    builder = NamedLoop({"parts": 0, "elements": 0})  # each call binds the sizes
    return builder.giving(builder.sum(builder.read(0, dtype, ["parts", "elements"]), ["parts"]), ["elements"]).loop
