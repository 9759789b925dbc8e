"""A merge sort and a prefix sum, from which `selecting` builds NonZero, Unique, TopK and NonMaxSuppression."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from opframe.runtime.call import Call, Launch
from opframe.schema.size import ceil_div
from opframe.schema.tensor import ArrayType

from .compat import CudaArray
from .device import DEVICE
from .language import THREADS, Pointer, Scalar, blocks_for, convert, equal, index, items, loop, registers, where
from .launch import ArraySlot, DynamicIndex, GridProgram, GridStep, IndexBound

INT64 = np.dtype(np.int64)
_CHUNK = max(THREADS // 16, 2)  # elements that a thread sums in turn


class AxisView(NamedTuple):
    """An array seen as (outer, length, inner), for work along its middle axis.

    The threads cover it as if `length` and `inner` were rounded up to powers of 2, so they shift and never divide.
    """

    length: Scalar
    inner: Scalar
    length_bits: Scalar
    inner_bits: Scalar
    total: Scalar
    bound: IndexBound

    def points(self) -> Iterator[tuple[Scalar, Scalar, Scalar, Scalar]]:
        """Yield the three coordinates of each of this thread's points, and whether the point is inside the array."""
        for item in items(self.total):
            rest = item >> self.inner_bits
            outer = rest >> self.length_bits
            place, lane = rest - (outer << self.length_bits), item - (rest << self.inner_bits)
            yield outer, place, lane, (place < self.length) & (lane < self.inner)

    def at(self, outer: Scalar, place: Scalar, lane: Scalar) -> Scalar:
        return (outer * self.length + place) * self.inner + lane


def axis_view(outer: int, length: int, inner: int, width: int = 1) -> AxisView:
    """Make a view. `width` is the most elements that any of the kernel's arrays has for one point."""
    bits = (length - 1).bit_length(), (inner - 1).bit_length()
    total = outer << sum(bits)
    return AxisView._make([*map(DynamicIndex, (length, inner, *bits, total)), IndexBound(2 * total * max(width, 1))])


def integers(call: Call, count: int) -> ArraySlot:
    """Ask for a workspace of `count` int64 values."""
    return ArraySlot(call.workspace((count,), INT64), INT64)


def compare(x: Pointer, first: Scalar, second: Scalar, width: Scalar, ok: Scalar) -> Scalar:
    """Compare two rows of `width` elements of x, and return -1, 0 or 1. NaN is the largest, and equals itself."""
    sign = registers([index(0)])
    for column in loop(0, width):
        is_open = ok & equal(sign[0], 0)
        a, b = x.load(first * width + column, is_open), x.load(second * width + column, is_open)
        less, more = (((u >= v) ^ True) & equal(u, u) for u, v in ((a, b), (b, a)))
        sign[0] = where(less, index(-1), where(more, index(1), sign[0]))
    return sign[0]


def _identity_order(order: Pointer, view: AxisView) -> None:
    for outer, place, lane, ok in view.points():
        order.store(view.at(outer, place, lane), convert(place, INT64), ok)


def _merge(
    x: Pointer, source: Pointer, target: Pointer, view: AxisView, width: Scalar, bits: Scalar, direction: Scalar
) -> None:
    """Merge each pair of sorted runs of `2 ** bits` indices. `direction` is 1, or -1 to sort in descending order.

    A thread takes one index, and counts by binary search how many of the other run's come before it.
    """
    for outer, place, lane, ok in view.points():
        own, run = index(source.load(view.at(outer, place, lane), ok)), place >> bits
        start, size, before = (run ^ 1) << bits, index(1) << bits, registers([index(0)])
        for halvings in loop(0, bits + 1):
            tried = before[0] + (size >> halvings)
            exists = ok & (tried <= size) & (start + tried <= view.length)
            other = index(source.load(view.at(outer, start + tried - 1, lane), exists))
            sign = direction * compare(x, view.at(outer, other, lane), view.at(outer, own, lane), width, exists)
            before[0] = where(exists & ((sign < 0) | (equal(sign, 0) & (other < own))), tried, before[0])
        merged = place - ((run & 1) << bits) + before[0]
        target.store(view.at(outer, merged, lane), convert(own, INT64), ok)


def sorting(
    call: Call, x: ArraySlot, size: int, view: AxisView, width: int, descending: bool
) -> tuple[list[GridStep], ArraySlot]:
    """Return the steps of a stable argsort of `size` points along the view's length, and the array that they fill."""
    order, spare, blocks = integers(call, size), integers(call, size), blocks_for(view.total)
    steps, direction = [GridStep(_identity_order, blocks, order, view)], DynamicIndex(-1 if descending else 1)
    for bits in range(view.length_bits):
        steps.append(
            GridStep(_merge, blocks, x, order, spare, view, DynamicIndex(width), DynamicIndex(bits), direction)
        )
        order, spare = spare, order
    return steps, order


def _sum_chunks(terms: Pointer, sums: Pointer, count: Scalar, chunks: Scalar, bound: None) -> None:
    for chunk in items(chunks):
        first, *others = (terms.load(at, at < count) for at in (chunk * _CHUNK + k for k in range(_CHUNK)))
        sums.store(chunk, sum(others, first))


def _spread_sums(terms: Pointer, sums: Pointer, count: Scalar, chunks: Scalar, bound: None) -> None:
    for chunk in items(chunks):
        total = sums.load(chunk, chunk > 0)
        for at in (chunk * _CHUNK + k for k in range(_CHUNK)):
            term = terms.load(at, at < count)
            terms.store(at, total, at < count)
            total = total + term


def summing(call: Call, terms: ArraySlot, count: int) -> list[GridStep]:
    """Return the steps that replace each of `count` terms by the sum of those before it."""
    chunks = ceil_div(count, _CHUNK)
    sums = integers(call, chunks)
    arguments = blocks_for(chunks), terms, sums, DynamicIndex(count), DynamicIndex(chunks), IndexBound(count)
    upwards = [GridStep(_sum_chunks, *arguments), *summing(call, sums, chunks)] if chunks > 1 else []
    return [*upwards, GridStep(_spread_sums, *arguments)]


def counting(steps: list[GridStep], sums: ArraySlot, position: int) -> Launch:
    """Return a launch that runs the steps, waits for them, and returns `sums[position]` as the size that is decided."""
    program = GridProgram(steps)

    def launch(*arrays: CudaArray) -> int:
        program(*arrays)
        return int(DEVICE.to_host(DEVICE.view(arrays[sums.slot], ArrayType((), INT64), position * INT64.itemsize)))

    return launch
