"""The strided-copy engine. It moves bits, so its kernels depend on the width of an element and not its dtype."""

import functools
import itertools
import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from opframe.schema.size import ceil_div
from opframe.schema.tensor import DType

from .indexing import Access, IndexSpace, MergedAxis, Source, Steps, merged, plus, walk_of, widened
from .language import (
    BUSY_BLOCKS,
    IN_FLIGHT,
    THREADS,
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
from .launch import Buffer, Extent, GridStep, Program

COALESCED_BYTES = THREADS // 2  # a run this long uses whole cache lines by itself
_SECTOR_BYTES = THREADS // 8 or 1


def bits(slot: int, dtype: DType, offset: int = 0) -> Buffer:
    return Buffer(slot, np.dtype(f"V{dtype.itemsize}"), offset)


def strided(slot: int, dtype: DType, strides: Sequence[int], offset: int = 0) -> Access:
    """With axes named by their number."""
    return Access(bits(slot, dtype, offset), dict(enumerate(strides)))


def _copy(source: Source, target: Any, points: IndexSpace, repeats: IndexSpace, *, run: int, filler: bytes) -> None:
    for batch in batches(points.total, IN_FLIGHT):
        starts = [(points.at(point), ok) for point, ok in batch]
        for repeat in loop(0, repeats.total):
            shift, moves = repeats.at(repeat), []
            for start, ok in starts:
                read, (written,) = plus(start, shift)
                offset, hits = source.locate(read, ok)
                moves.append((written, source.data.load_run(offset, run, hits, filler), ok))
            for written, value, ok in moves:
                target.store_run(written, run, value, ok)


def _transpose(
    source: Any,
    target: Any,
    tiles: IndexSpace,
    edges: Any,
    reads: IndexSpace,
    writes: IndexSpace,
    *,
    run: int,
    each: int,
) -> None:
    """A block reads a box in the source's order, and writes it in the target's."""
    tile = shared("tile", THREADS * each * 3 // 2, np.dtype(f"V{run * source.dtype.itemsize}"))
    numbers = [thread() + k * THREADS for k in range(each)]
    loads = [(reads.at(number), number < reads.total) for number in numbers]
    stores = [(writes.at(number), number < reads.total) for number in numbers]
    for number in loop(block(), tiles.total, blocks()):
        # The last box of an axis steps back to fit, so none is ragged.
        corner = [where(d * edge < last, d * edge, last) for d, (edge, last) in zip(tiles.digits(number), edges)]
        read, written = (sum(at * steps[side][0] for at, steps in zip(corner, tiles.steps)) for side in (0, 1))
        values = [source.load_run(read + offset, run, ok) for ((offset,), _), ok in loads]
        for value, ((_, (slot,)), ok) in zip(values, loads):
            tile.store_run(slot, 1, value, ok)
        barrier()
        for ((offset,), (slot,)), ok in stores:
            target.store_run(written + offset, run, tile.load_run(slot, 1, ok), ok)
        barrier()


def _runs(sizes: Sequence[int], order: Sequence[int], volume: int, sector: int) -> Iterator[tuple[int, ...]]:
    """The edges of boxes that are one run in this order: whole axes, and then an even share of the next."""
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
    """Edges that give long runs in both orders, keep many loads in flight, and overlap little."""
    sector = max(_SECTOR_BYTES // width, 1)

    def cost(edges: tuple[int, ...]) -> float:
        waste = 1 + volume / math.prod(edges) / 8
        for order in orders:
            cut = next((place for place, axis in enumerate(order) if edges[axis] < sizes[axis]), len(order))
            length = math.prod(edges[axis] for axis in order[: cut + 1])
            waste += sector / length * (2 if length % sector else 1.3 if length % (4 * sector) else 1)  # 4 in a line
        return waste * math.prod(ceil_div(size, edge) * edge / size for size, edge in zip(sizes, edges))

    pairs = itertools.product(*(_runs(sizes, order, volume, sector) for order in orders))
    boxes = {tuple(map(max, *pair)) for pair in pairs}
    return min(sorted(box for box in boxes if math.prod(box) <= volume), key=cost)


def _transposition(
    source: Buffer, target: Buffer, axes: Sequence[MergedAxis], reading: list[int], run: int
) -> GridStep:
    width, writing = run * source.dtype.itemsize, list(reversed(range(len(axes))))
    most = 2 * IN_FLIGHT + 1 if width < 8 else IN_FLIGHT  # nine a thread make a box of 48 by 48
    edges = _box([axis.size for axis in axes], (reading, writing), THREADS * most, width)
    each = ceil_div(math.prod(edges), THREADS)
    # The tile is in the source's order. An odd stride where the target runs spreads its reads over the banks.
    across = next(axis for axis in writing if axis != reading[0])
    strides, row_stride = {}, 1
    for axis in reading:
        strides[axis] = row_stride = row_stride | 1 if axis == across else row_stride
        row_stride *= edges[axis]

    def within(order: list[int], side: int) -> IndexSpace:
        return walk_of(
            [MergedAxis(edges[a], (axes[a].steps[side], (strides[a],))) for a in order[::-1] if edges[a] > 1]
        )

    counts = [MergedAxis(ceil_div(axis.size, edge), axis.steps) for axis, edge in zip(axes, edges)]
    tiles = walk_of(counts)._replace(extent=walk_of(axes).extent)
    corners = [(edges[axis], axes[axis].size - edges[axis]) for axis in writing]
    # Few blocks, so that each spreads the cost of its offsets over many boxes.
    grid = min(tiles.total, 4 * BUSY_BLOCKS)
    return GridStep(
        _transpose, grid, source, target, tiles, corners, within(reading, 0), within(writing, 1), run=run, each=each
    )


def copy_step(
    sizes: Steps, source: Access, target: Access, alignment: int, filler: bytes = b"", repeated: Iterable[Hashable] = ()
) -> GridStep:
    """Where the source's limits miss, the target gets `filler`, or 0. One thread goes along all `repeated` axes."""
    inside, width = list(repeated), source.buffer.dtype.itemsize
    names = sorted((name for name in sizes if name not in inside), key=lambda name: -target.stride_along(name))
    accesses = source, target
    repeats = merged(sizes, inside, accesses)
    axes, run = widened(merged(sizes, names, accesses), accesses, alignment // width, repeats)
    axes = [axis for axis in axes if axis.size != 1] or axes[:1]
    reading = sorted(reversed(range(len(axes))), key=lambda axis: abs(axes[axis].steps[0][0]))
    in_order = reading == sorted(reading, reverse=True) or any(axis.steps[0] == (0,) for axis in axes)
    long_runs = reading[0] == len(axes) - 1 and axes[-1].size * run * width >= COALESCED_BYTES
    total = math.prod(sizes.values())
    if total and not (in_order or long_runs or source.limits or inside):
        return _transposition(source.buffer, target.buffer, axes, reading, run)
    points = walk_of(axes, accesses)
    grid = total and blocks_for(points.total, IN_FLIGHT)
    return GridStep(_copy, grid, source.source, target.buffer, points, walk_of(repeats), run=run, filler=filler)


def _clear(target: Any, count: Any, extent: None, *, run: int) -> None:
    for batch in batches(count, IN_FLIGHT):
        zero = target.load_run(0, run, ok=False)
        for item, ok in batch:
            target.store_run(item * run, run, zero, ok)


def clear_step(slot: int, dtype: DType, size: int, alignment: int) -> GridStep:
    run = math.gcd(size, max(alignment // dtype.itemsize, 1))
    return GridStep(_clear, blocks_for(size // run, IN_FLIGHT), bits(slot, dtype), size // run, Extent(size), run=run)


@functools.lru_cache(maxsize=128)
def assignment(shape: tuple[int, ...], dtype: DType, before: tuple[int, ...], after: tuple[int, ...]) -> Program:
    """Copies between arrays with these strides."""
    source, target = strided(0, dtype, before), strided(1, dtype, after)
    return Program(lambda alignment: [copy_step(dict(enumerate(shape)), source, target, alignment)])
