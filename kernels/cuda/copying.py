"""Strided copies. They move bits, so their kernels depend on the width of an element and not on its dtype.

Where the source and the target have the same innermost axis, each thread copies vectors of up to 16 bytes. Otherwise a
block passes a *box* (a tile of any number of axes) through shared memory, so that both reads and writes coalesce.
"""

import functools
import itertools
import math
from collections.abc import Hashable, Iterable, Iterator, Sequence

import numpy as np

from opframe.schema.size import ceil_div
from opframe.schema.tensor import DType

from .indexing import (
    Addressing,
    ByAxis,
    GuardedArray,
    IndexSpace,
    Limit,
    MergedAxis,
    index_space,
    merge_axes,
    plus,
    vectorize,
)
from .language import (
    BUSY_BLOCKS,
    IN_FLIGHT,
    THREADS,
    Pointer,
    Scalar,
    barrier,
    batches,
    block,
    blocks,
    blocks_for,
    loop,
    shared,
    thread,
    where,
)
from .launch import ArraySlot, GridProgram, GridStep

COALESCED_BYTES = THREADS // 2  # a run this long uses whole cache lines by itself
_SECTOR_BYTES = THREADS // 8 or 1  # the smallest piece of global memory that a card moves


def bits(slot: int, dtype: DType, offset: int = 0) -> ArraySlot:
    """Return the array at `slot` with elements that are opaque bytes, as wide as those of `dtype`."""
    return ArraySlot(slot, np.dtype(f"V{dtype.itemsize}"), offset)


def strided(slot: int, dtype: DType, strides: Sequence[int], offset: int = 0) -> Addressing:
    """Describe an array of opaque elements whose axes are named by their numbers."""
    return Addressing(bits(slot, dtype, offset), dict(enumerate(strides)))


def _copy(
    source: GuardedArray, target: Pointer, points: IndexSpace, repeats: IndexSpace, *, lanes: int, filler: bytes
) -> None:
    for batch in batches(points.total, IN_FLIGHT):
        starts = [(points.at(point), ok) for point, ok in batch]
        for repeat in loop(0, repeats.total):
            shift, moves = repeats.at(repeat), []
            for start, ok in starts:
                read, (written,) = plus(start, shift)
                offset, hits = source.locate(read, ok)
                moves.append((written, source.data.load_bits(offset, lanes, hits, filler), ok))
            for written, value, ok in moves:
                target.store_bits(written, lanes, value, ok)


def _transpose(
    source: Pointer,
    target: Pointer,
    tiles: IndexSpace,
    edges: Sequence[tuple[Scalar, Scalar]],
    reads: IndexSpace,
    writes: IndexSpace,
    *,
    lanes: int,
    each: int,
) -> None:
    """A block reads a box in the source's order, and writes it in the target's. Each thread moves `each` vectors.

    `edges` has, for each axis, the length of a box and the start of the last one.
    """
    tile = shared("tile", THREADS * each * 3 // 2, np.dtype(f"V{lanes * source.dtype.itemsize}"))
    numbers = [thread() + k * THREADS for k in range(each)]
    loads = [(reads.at(number), number < reads.total) for number in numbers]
    stores = [(writes.at(number), number < reads.total) for number in numbers]
    for number in loop(block(), tiles.total, blocks()):
        # The last box of an axis steps back to fit, so none is ragged.
        corner = [where(d * edge < last, d * edge, last) for d, (edge, last) in zip(tiles.digits(number), edges)]
        read, written = (sum(at * strides[side][0] for at, strides in zip(corner, tiles.strides)) for side in (0, 1))
        values = [source.load_bits(read + offset, lanes, ok) for ((offset,), _), ok in loads]
        for value, ((_, (slot,)), ok) in zip(values, loads):
            tile.store_bits(slot, 1, value, ok)
        barrier()
        for ((offset,), (slot,)), ok in stores:
            target.store_bits(written + offset, lanes, tile.load_bits(slot, 1, ok), ok)
        barrier()


def _contiguous_boxes(
    sizes: Sequence[int], order: Sequence[int], volume: int, sector: int
) -> Iterator[tuple[int, ...]]:
    """Yield the edges of boxes of at most `volume` points that are contiguous when the axes lie in this order.

    Such a box has some whole axes, innermost first, and then an even share of the next one.
    """
    edges = [1] * len(sizes)
    for axis in order:
        size, room, grain = sizes[axis], volume // math.prod(edges), sector if axis == order[0] else 1
        goals = [goal for bit in range(volume.bit_length()) for goal in (2 << bit, 3 << bit)]
        shares = {ceil_div(size, ceil_div(size, goal)) for goal in goals}
        for edge in sorted({min(share + -share % grain, size) for share in shares}):
            if edge <= room:
                yield (*edges[:axis], edge, *edges[axis + 1 :])
        if size > room:
            return
        edges[axis] = size


def _box(sizes: Sequence[int], orders: Sequence[Sequence[int]], volume: int, width: int) -> tuple[int, ...]:
    """Choose a box that has long contiguous runs in both orders, keeps many loads in flight, and overlaps little."""
    sector = max(_SECTOR_BYTES // width, 1)

    def cost(edges: tuple[int, ...]) -> float:
        waste = 1 + volume / math.prod(edges) / 8
        for order in orders:
            cut = next((place for place, axis in enumerate(order) if edges[axis] < sizes[axis]), len(order))
            length = math.prod(edges[axis] for axis in order[: cut + 1])
            # A run wastes most if it ends within a sector, and some if it ends within a cache line of 4 sectors.
            waste += sector / length * (2 if length % sector else 1.3 if length % (4 * sector) else 1)
        return waste * math.prod(ceil_div(size, edge) * edge / size for size, edge in zip(sizes, edges))

    pairs = itertools.product(*(_contiguous_boxes(sizes, order, volume, sector) for order in orders))
    boxes = {tuple(map(max, *pair)) for pair in pairs}
    return min(sorted(box for box in boxes if math.prod(box) <= volume), key=cost)


def _transposition(
    source: ArraySlot, target: ArraySlot, axes: Sequence[MergedAxis], reading: list[int], lanes: int
) -> GridStep:
    """Plan a copy through shared memory. `reading` lists the axes from the source's innermost outwards."""
    width, writing = lanes * source.dtype.itemsize, list(reversed(range(len(axes))))
    most = 2 * IN_FLIGHT + 1 if width < 8 else IN_FLIGHT  # nine a thread make a box of 48 by 48
    edges = _box([axis.size for axis in axes], (reading, writing), THREADS * most, width)
    each = ceil_div(math.prod(edges), THREADS)
    # The tile is in the source's order. An odd stride along the target's innermost axis avoids bank conflicts.
    across = next(axis for axis in writing if axis != reading[0])
    strides, row_stride = {}, 1
    for axis in reading:
        strides[axis] = row_stride = row_stride | 1 if axis == across else row_stride
        row_stride *= edges[axis]

    def within(order: list[int], side: int) -> IndexSpace:
        return index_space(
            [MergedAxis(edges[a], (axes[a].strides[side], (strides[a],))) for a in order[::-1] if edges[a] > 1]
        )

    counts = [MergedAxis(ceil_div(axis.size, edge), axis.strides) for axis, edge in zip(axes, edges)]
    tiles = index_space(counts)._replace(bound=index_space(axes).bound)
    corners = [(edges[axis], axes[axis].size - edges[axis]) for axis in writing]
    # Few blocks, so that each spreads the cost of its offsets over many boxes.
    grid = min(tiles.total, 4 * BUSY_BLOCKS)
    return GridStep(
        _transpose, grid, source, target, tiles, corners, within(reading, 0), within(writing, 1), lanes=lanes, each=each
    )


def copy_step(
    sizes: ByAxis,
    source: Addressing,
    target: Addressing,
    alignment: int,
    filler: bytes = b"",
    repeated: Iterable[Hashable] = (),
) -> GridStep:
    """Plan a copy. Outside the source's limits, the target gets the bytes of `filler`, or else 0.

    The `repeated` axes are not shared among the threads: each thread loops over them.
    """
    inside, width = list(repeated), source.buffer.dtype.itemsize
    names = sorted((name for name in sizes if name not in inside), key=lambda name: -target.stride_along(name))
    arrays = source, target
    repeats = merge_axes(sizes, inside, arrays)
    axes, lanes = vectorize(merge_axes(sizes, names, arrays), arrays, alignment // width, repeats)
    axes = [axis for axis in axes if axis.size != 1] or axes[:1]
    reading = sorted(reversed(range(len(axes))), key=lambda axis: abs(axes[axis].strides[0][0]))
    in_order = reading == sorted(reading, reverse=True) or any(axis.strides[0] == (0,) for axis in axes)
    long_runs = reading[0] == len(axes) - 1 and axes[-1].size * lanes * width >= COALESCED_BYTES
    total = math.prod(sizes.values())
    if total and not (in_order or long_runs or source.limits or inside):
        return _transposition(source.buffer, target.buffer, axes, reading, lanes)
    points = index_space(axes, arrays)
    grid = total and blocks_for(points.total, IN_FLIGHT)
    return GridStep(
        _copy, grid, source.guarded, target.buffer, points, index_space(repeats), lanes=lanes, filler=filler
    )


def clear_step(slot: int, dtype: DType, size: int, alignment: int) -> GridStep:
    """Plan to fill a contiguous array with zeros, as a copy from a source in which every place is outside."""
    target = strided(slot, dtype, [1])
    return copy_step({0: size}, target._replace(limits=[({}, Limit(0, 0, 0))]), target, alignment)


@functools.lru_cache(maxsize=128)
def assignment(shape: tuple[int, ...], dtype: DType, before: tuple[int, ...], after: tuple[int, ...]) -> GridProgram:
    """Return a program that copies an array with the strides `before` into one with the strides `after`."""
    source, target = strided(0, dtype, before), strided(1, dtype, after)
    return GridProgram(lambda alignment: [copy_step(dict(enumerate(shape)), source, target, alignment)])
