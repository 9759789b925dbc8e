"""A merge sort and a prefix sum, as steps for the ops that select."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from opframe.runtime.call import Call, Launch
from opframe.schema.size import ceil_div
from opframe.schema.tensor import ArrayType

from .device import DEVICE
from .language import THREADS, Pointer, Scalar, blocks_for, convert, equal, index, items, loop, registers, where
from .launch import Buffer, Extent, GridStep, Program, Variable

INT64 = np.dtype(np.int64)
_CHUNK = max(THREADS // 16, 2)  # elements that a thread sums in turn


class Grid(NamedTuple):
    """An array seen as (outer, length, inner). Threads see the last two rounded up to powers of 2, and never divide."""

    length: Scalar
    inner: Scalar
    length_bits: Scalar
    inner_bits: Scalar
    total: Scalar
    extent: Any

    def points(self) -> Iterator[tuple[Scalar, Scalar, Scalar, Scalar]]:
        """This thread's coordinates, each time with whether they are inside."""
        for item in items(self.total):
            rest = item >> self.inner_bits
            outer = rest >> self.length_bits
            place, lane = rest - (outer << self.length_bits), item - (rest << self.inner_bits)
            yield outer, place, lane, (place < self.length) & (lane < self.inner)

    def at(self, outer: Scalar, place: Scalar, lane: Scalar) -> Scalar:
        return (outer * self.length + place) * self.inner + lane


def grid_of(outer: int, length: int, inner: int, width: int = 1) -> Grid:
    """`width` is the most elements that any array has for a point."""
    bits = (length - 1).bit_length(), (inner - 1).bit_length()
    total = outer << sum(bits)
    return Grid._make([*map(Variable, (length, inner, *bits, total)), Extent(2 * total * max(width, 1))])


def integers(call: Call, count: int) -> Buffer:
    return Buffer(call.workspace((count,), INT64), INT64)


def compare(x: Pointer, first: Scalar, second: Scalar, width: Scalar, ok: Scalar) -> Scalar:
    """-1, 0 or 1, for the rows of `width` elements with these numbers. NaN is the largest, and equals itself."""
    sign = registers([index(0)])
    for column in loop(0, width):
        is_open = ok & equal(sign[0], 0)
        a, b = x.load(first * width + column, is_open), x.load(second * width + column, is_open)
        less, more = (((u >= v) ^ True) & equal(u, u) for u, v in ((a, b), (b, a)))
        sign[0] = where(less, index(-1), where(more, index(1), sign[0]))
    return sign[0]


def _number(order: Pointer, grid: Grid) -> None:
    for outer, place, lane, ok in grid.points():
        order.store(grid.at(outer, place, lane), convert(place, INT64), ok)


def _merge(x: Pointer, source: Pointer, target: Pointer, grid: Grid, width: Scalar, bits: Scalar, way: Scalar) -> None:
    """Pairs of sorted runs of `2 ** bits` become one: each index bisects the other run for those that precede it."""
    for outer, place, lane, ok in grid.points():
        own, run = index(source.load(grid.at(outer, place, lane), ok)), place >> bits
        start, size, before = (run ^ 1) << bits, index(1) << bits, registers([index(0)])
        for halvings in loop(0, bits + 1):
            tried = before[0] + (size >> halvings)
            exists = ok & (tried <= size) & (start + tried <= grid.length)
            other = index(source.load(grid.at(outer, start + tried - 1, lane), exists))
            sign = way * compare(x, grid.at(outer, other, lane), grid.at(outer, own, lane), width, exists)
            before[0] = where(exists & ((sign < 0) | (equal(sign, 0) & (other < own))), tried, before[0])
        merged = place - ((run & 1) << bits) + before[0]
        target.store(grid.at(outer, merged, lane), convert(own, INT64), ok)


def sorting(
    call: Call, x: Buffer, size: int, grid: Grid, width: int, descending: bool
) -> tuple[list[GridStep], Buffer]:
    """Steps that leave, in the buffer, the indices that sort the `size` points along the grid's length, stably."""
    order, spare, blocks = integers(call, size), integers(call, size), blocks_for(grid.total)
    steps, way = [GridStep(_number, blocks, order, grid)], Variable(-1 if descending else 1)
    for bits in range(grid.length_bits):
        steps.append(GridStep(_merge, blocks, x, order, spare, grid, Variable(width), Variable(bits), way))
        order, spare = spare, order
    return steps, order


def _sum_chunks(terms: Pointer, sums: Pointer, count: Scalar, chunks: Scalar, extent: None) -> None:
    for chunk in items(chunks):
        first, *others = (terms.load(at, at < count) for at in (chunk * _CHUNK + k for k in range(_CHUNK)))
        sums.store(chunk, sum(others, first))


def _spread_sums(terms: Pointer, sums: Pointer, count: Scalar, chunks: Scalar, extent: None) -> None:
    for chunk in items(chunks):
        total = sums.load(chunk, chunk > 0)
        for at in (chunk * _CHUNK + k for k in range(_CHUNK)):
            term = terms.load(at, at < count)
            terms.store(at, total, at < count)
            total = total + term


def summing(call: Call, terms: Buffer, count: int) -> list[GridStep]:
    """Steps that replace each of `count` terms by the sum of those before it."""
    chunks = ceil_div(count, _CHUNK)
    sums = integers(call, chunks)
    arguments = blocks_for(chunks), terms, sums, Variable(count), Variable(chunks), Extent(count)
    upwards = [GridStep(_sum_chunks, *arguments), *summing(call, sums, chunks)] if chunks > 1 else []
    return [*upwards, GridStep(_spread_sums, *arguments)]


def counting(steps: list[GridStep], sums: Buffer, position: int) -> Launch:
    """A launch that runs the steps, waits for them, and returns one of the sums."""
    program = Program(steps)

    def launch(*arrays: Any) -> int:
        program(*arrays)
        return int(DEVICE.to_host(DEVICE.view(arrays[sums.slot], ArrayType((), INT64), position * INT64.itemsize)))

    return launch
