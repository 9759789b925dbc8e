"""The strided-copy engine, which serves every data movement.

A copy is cut into equal boxes that are long in memory on both sides. A box is a stack of planes, and a
plane is covered by register tiles. The last box along an axis, like the last tile, steps back to overlap
its neighbour, so there are no remainders. A large copy builds each box in the cache and streams it out
from there, while it prefetches the next.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from . import runs, tiles
from .native.frontend import inlined
from .native.simd import address_of, fence, load, local, prefetch, stream
from .native.tasks import Buffer, Step, Task, task
from .runs import LINE, VECTOR, as_bytes, copy_run, line_aligned, stream_run
from .tiles import LANE_BYTES, Tile

CACHED_BOX_BYTES = 16 << 10
STREAMED_BOX_BYTES = 64 << 10
STAGE_BYTES = 4 * STREAMED_BOX_BYTES
MOST_PLANES = 1024
SHORTEST_STREAM = 4 * LINE
MOST_INTERLEAVED = 8
BIAS = 1
ORDER = 0


class Axis(NamedTuple):
    size: int
    source: int  # strides, in bytes
    target: int


class Grid(NamedTuple):
    """Where the boxes are. A row of `axes`, fastest first, is: boxes, extent, last start, two strides."""

    rank: int
    axes: Any


class Box(NamedTuple):
    across: Axis
    down: Axis
    planes: int
    plane_sources: Any
    plane_targets: Any


class Runs(NamedTuple):
    """The contiguous pieces of one side of a box."""

    number: int
    length: int
    starts: Any


def copy_steps(
    source: Buffer,
    target: Buffer,
    shape: Sequence[int],
    source_strides: Sequence[int],
    target_strides: Sequence[int],
) -> list[Step]:
    """Steps that copy one strided view to another. Strides count elements; the source's may be any."""
    width = np.dtype(target.dtype).itemsize
    return _plan(as_bytes(source), as_bytes(target), width, shape, source_strides, target_strides)


def fill_steps(target: Buffer, shape: Sequence[int], target_strides: Sequence[int], value: Any) -> list[Step]:
    """Steps that set every element of a strided view to `value`."""
    element = np.array([value]).astype(target.dtype).view(np.uint8)
    return _plan(element, as_bytes(target), element.size, shape, [0] * len(shape), target_strides)


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


# Planning


def _plan(
    source: Any, target: Buffer, width: int, shape: Sequence[int], froms: Sequence[int], tos: Sequence[int]
) -> list[Step]:
    if 0 in shape:
        return []
    given = [Axis(int(size), int(a) * width, int(b) * width) for size, a, b in zip(shape, froms, tos)]
    unit, axes = _simplified(width, given)
    tile, axes = _choose_tile(unit, axes)
    width = unit if tile else 1
    total = width * math.prod(axis.size for axis in axes)
    span = width + sum((axis.size - 1) * abs(axis.target) for axis in axes)
    streamed = span >= runs.STREAM_BYTES
    if streamed:
        extents = _box_extents(axes, tile, width, STREAMED_BOX_BYTES)
        box = [Axis(extent, axis.source, axis.target) for extent, axis in zip(extents, axes)]
        writes = _runs(width, [(axis.size, axis.target) for axis in box])
        streamed = writes.length >= SHORTEST_STREAM
    if streamed:
        reads = _runs(width, [(axis.size, axis.source) for axis in box])
        pitch, box = _staged(box, width, writes.length)
    else:
        extents = _box_extents(axes, tile, width, CACHED_BOX_BYTES)
        box = [Axis(extent, axis.source, axis.target) for extent, axis in zip(extents, axes)]
    rows = [
        (-(-axis.size // extent), extent, axis.size - extent, axis.source, axis.target)
        for extent, axis in zip(extents, axes)
        if extent < axis.size
    ]
    rows.sort(key=lambda row: abs(row[4 - ORDER]) * row[1])
    grid = Grid(len(rows), np.array(rows, np.int64))
    sources = _offsets([(axis.size, axis.source) for axis in box[2:]])
    targets = _offsets([(axis.size, axis.target) for axis in box[2:]])
    arguments = source, target, grid, Box(box[0], box[1], sources.size, sources, targets)
    count = math.prod(row[0] for row in rows)
    cost = 2 * total * (1 if tile is None or tile.across * tile.down > 1 else max(8 // width, 1))
    if streamed:
        return [Step(_stream_boxes(tile), count, *arguments, reads, writes, pitch, bytes=cost)]
    return [Step(_copy_boxes(tile), count, *arguments, bytes=cost)]


def _simplified(width: int, given: Sequence[Axis]) -> tuple[int, list[Axis]]:
    """The bytes that are contiguous on both sides, and the fewest axes around them, target's fastest first."""
    axes = [Axis(width, 1, 1)]
    for axis in sorted((axis for axis in given if axis.size > 1), key=lambda axis: abs(axis.target)):
        size, source, target = axes[-1]
        if axis.source == size * source and axis.target == size * target:
            axes[-1] = Axis(size * axis.size, source, target)
        else:
            axes.append(axis)
    return axes[0].size, axes[1:]


def _lanes(size: int, most: int) -> int:
    return min(1 << size.bit_length() - 1, most)


def _choose_tile(unit: int, axes: list[Axis]) -> tuple[Tile | None, list[Axis]]:
    """The tile, or none for plain runs of bytes, and the axes with the plane's two in front."""
    spare = Axis(1, 0, 0)
    repeated = bool(axes) and axes[0].source == 0 and axes[0].target == unit
    if not axes or unit not in (1, 2, 4, 8, 16) or (unit == 16 and not repeated):
        return None, [Axis(unit, 1, 1), *(axes or [spare])]
    first, *others = axes
    lanes = VECTOR // unit
    if first.target == unit:
        partner = next((axis for axis in others if axis.source == unit), None)
        if partner and not repeated:
            others.remove(partner)
            return _transposing_tile(unit, partner, first), [partner, first, *others]
        if first.source in (-unit, 0, 2 * unit) and first.size >= lanes:
            return Tile(tiles.gather, unit, lanes, 1, first.source // unit), [first, *(others or [spare])]
    if others and first.size < min(others[0].size, 4):  # the longer loop goes inside
        first, others[0] = others[0], first
    return Tile(tiles.gather, unit, 1, 1), [first, *(others or [spare])]


def _transposing_tile(width: int, across: Axis, down: Axis) -> Tile:
    lanes, side = VECTOR // width, LANE_BYTES // width
    few = min(max(side, 4), MOST_INTERLEAVED)
    if down.size <= min(few, across.size) and across.target == down.size * width:
        return Tile(tiles.interleave, width, _lanes(across.size, lanes), down.size)
    if across.size <= min(few, down.size) and down.source == across.size * width:
        return Tile(tiles.deinterleave, width, across.size, _lanes(down.size, lanes))
    square = _lanes(min(across.size, down.size), max(side, min(lanes, 8)))
    return Tile(tiles.transpose, width, square, square if square < side else _lanes(down.size, lanes))


def _box_extents(axes: Sequence[Axis], tile: Tile | None, width: int, budget: int) -> list[int]:
    """Doubles the box along whichever side of the copy has the shorter runs, until it fills the budget."""
    sizes = [axis.size for axis in axes]
    if width * math.prod(sizes) <= budget and math.prod(sizes[2:]) <= MOST_PLANES:
        return sizes
    least = [tile.across, tile.down] if tile else [1, 1]
    least += [1] * (len(axes) - 2)
    extents = least.copy()
    by_target = sorted(range(len(axes)), key=lambda i: abs(axes[i].target))
    by_source = sorted((i for i in by_target if axes[i].source), key=lambda i: abs(axes[i].source))

    def run(order: Sequence[int], weight: float) -> tuple[float, int]:
        for i in order:
            weight *= extents[i]
            if extents[i] < sizes[i]:
                return weight, i
        return math.inf, -1

    while 3 * width * math.prod(extents) <= 2 * budget:
        _, i = min(run(by_target, 1), run(by_source, BIAS))
        if i < 0 or (i > 1 and 2 * math.prod(extents[2:]) > MOST_PLANES):
            break
        extents[i] = min(2 * extents[i], sizes[i])
    for i, size in enumerate(sizes):
        # Boxes of even size overlap least.
        grain = least[i] if tile or i else min(LINE, extents[i])
        extents[i] = min(-(-size // (-(-size // extents[i]) * grain)) * grain, size)
    return extents


def _offsets(axes: Sequence[tuple[int, int]]) -> Any:
    """The offset of every index of (size, stride) axes, the first of which runs fastest."""
    offsets = np.zeros(1, np.int64)
    for size, stride in axes:
        if size > 1:
            offsets = np.add.outer(np.arange(size) * stride, offsets).ravel()
    return offsets


def _runs(width: int, axes: Sequence[tuple[int, int]]) -> Runs:
    """Gaps of under a cache line count as part of a run only where the stride is a source's."""
    length, outer = width, []
    for size, stride in sorted(axes, key=lambda axis: abs(axis[1])):
        if stride == length and not outer:
            length *= size
        elif stride and size > 1:
            outer.append((size, stride))
    starts = _offsets(outer if length >= LINE else [(0, 0)])
    return Runs(starts.size if length >= LINE else 0, length, starts)


def _staged(box: Sequence[Axis], width: int, run: int) -> tuple[int, list[Axis]]:
    """The box with the stage as its target, where runs lie an odd number of lines apart to spread over the cache."""
    pitch = (-(-run // LINE) | 1) * LINE
    staged, stride = list(box), pitch
    for i in sorted(range(len(box)), key=lambda i: abs(box[i].target)):
        size, source, target = box[i]
        if not 0 <= target < run:
            staged[i] = Axis(size, source, stride)
            stride *= size
    assert stride <= STAGE_BYTES
    return pitch, staged


# Running


@inlined
def _origin(grid: Grid, index: int) -> tuple[int, int]:
    source = target = 0
    for axis in range(grid.rank):
        row = grid.axes + 5 * axis
        start = min(index % row[0] * row[1], row[2])
        index //= row[0]
        source += start * row[3]
        target += start * row[4]
    return source, target


@inlined
def _copy_rows(source: Any, target: Any, across: Axis, down: Axis) -> None:
    for row in range(down.size):
        copy_run(source + row * down.source, target + row * down.target, across.size)


@functools.cache
def _plane_copier(tile: Tile | None) -> Callable[..., None]:
    if tile is None:
        return _copy_rows
    move, columns, rows = tiles.mover(tile), tile.across, tile.down

    @inlined
    def copy_plane(source: Any, target: Any, across: Axis, down: Axis) -> None:
        last = across.size - columns
        for row in range(0, down.size, rows):
            row = min(row, down.size - rows)
            read, written = source + row * down.source, target + row * down.target
            column = 0
            while column < last:
                move(read + column * across.source, written + column * across.target, down.source, across.target)
                column += columns
            move(read + last * across.source, written + last * across.target, down.source, across.target)

    return copy_plane


@functools.cache
def _copy_boxes(tile: Tile | None) -> Task:
    copy_plane = _plane_copier(tile)

    @task
    def copy_boxes(begin: int, end: int, source: Any, target: Any, grid: Grid, box: Box) -> None:
        for index in range(begin, end):
            read, written = _origin(grid, index)
            for plane in range(box.planes):
                start, place = read + box.plane_sources[plane], written + box.plane_targets[plane]
                copy_plane(source + start, target + place, box.across, box.down)

    return copy_boxes


@inlined
def _flush(stage: Any, pitch: int, target: Any, writes: Runs, following: Any, reads: Runs) -> None:
    """Stream the stage out, and for each line written prefetch one of the following box."""
    read = ahead = stop = 0
    for run in range(writes.number):
        staged, written = stage + run * pitch, target + writes.starts[run]
        at = -address_of(written) & (LINE - 1)
        copy_run(staged, written, at)
        while at + LINE <= writes.length:
            if ahead >= stop and read < reads.number:
                ahead = reads.starts[read]
                stop = ahead + reads.length + (address_of(following + ahead) & (LINE - 1))
                read += 1
            prefetch(following + ahead)
            ahead += LINE
            stream(written + at, load(staged + at, LINE))
            at += LINE
        copy_run(staged + at, written + at, writes.length - at)


@functools.cache
def _stream_boxes(tile: Tile | None) -> Task:
    copy_plane = _plane_copier(tile)
    room = STAGE_BYTES + LINE

    @task
    def stream_boxes(
        begin: int, end: int, source: Any, target: Any, grid: Grid, box: Box, reads: Runs, writes: Runs, pitch: int
    ) -> None:
        stage = line_aligned(local(np.uint8, room))
        read, written = _origin(grid, begin)
        for index in range(begin, end):
            for plane in range(box.planes):
                start = read + box.plane_sources[plane]
                copy_plane(source + start, stage + box.plane_targets[plane], box.across, box.down)
            read, following = _origin(grid, index + 1)
            _flush(stage, pitch, target + written, writes, source + read, reads)
            written = following
        fence()

    return stream_boxes
