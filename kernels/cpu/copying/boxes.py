"""The tasks of the strided-copy engine.

A copy is divided into equal *boxes*, which are blocks that fit in the cache. A box is a stack of two-dimensional
planes, and a plane is covered by register tiles. The last box along an axis, like the last tile, is moved back to
overlap its neighbour, so there are no remainders.

`box_copier` writes straight to the target. `box_streamer` is for a target that is too large for the caches: it builds
each box in a buffer on the stack, the *stage*, and then writes that out with non-temporal stores.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..native.frontend import inlined
from ..native.simd import address_of, fence, load, local, pointer_to, prefetch, stream
from ..native.tasks import Task, task
from ..native.values import Pointer
from .runs import LINE, copy_run, line_aligned
from .tiles import CopyTile, mover

STAGE_BYTES = 256 << 10


class CopyAxis(NamedTuple):
    size: int
    source: int  # strides, in bytes
    target: int


class BoxGrid(NamedTuple):
    """Says where each box starts.

    `axes` has five words for each axis that has more than one box, from the fastest on: the number of boxes, their
    extent, the start of the last one, the source's stride and the target's stride.
    """

    rank: int
    axes: Pointer


class Box(NamedTuple):
    across: CopyAxis
    down: CopyAxis
    planes: int
    plane_sources: Pointer  # the offset of each plane from the start of the box
    plane_targets: Pointer


class BoxRuns(NamedTuple):
    """The contiguous pieces of a box, in the source or in the target."""

    number: int
    length: int
    starts: Pointer


_Ahead = tuple[Pointer, Pointer, BoxRuns]  # the arguments of `_prefetch_line`, for the next box


@inlined
def _origin(grid: BoxGrid, index: int) -> tuple[int, int]:
    """The offsets of a box in the source and in the target."""
    source = target = 0
    for axis in range(grid.rank):
        row = grid.axes + 5 * axis
        start = min(index % row[0] * row[1], row[2])
        index //= row[0]
        source += start * row[3]
        target += start * row[4]
    return source, target


@inlined
def _prefetch_line(cursor: Pointer, source: Pointer, reads: BoxRuns) -> None:
    """Prefetch one more line of a box. `cursor` holds the next run's number, an address in this run, and its end."""
    if cursor[1] >= cursor[2]:
        if cursor[0] >= reads.number:
            return
        cursor[1] = address_of(source + reads.starts[cursor[0]])
        cursor[2] = cursor[1] + reads.length
        cursor[1] &= -LINE
        cursor[0] += 1
    prefetch(pointer_to(cursor[1], source))
    cursor[1] += LINE


@inlined
def _prefetch_lines(ahead: _Ahead, lines: int) -> None:
    cursor, source, reads = ahead
    for _ in range(lines):
        _prefetch_line(cursor, source, reads)


@inlined
def _prefetch_nothing(ahead: _Ahead, lines: int) -> None:
    pass


def _plane_copier(tile: CopyTile | None, look_ahead: Callable[..., None]) -> Callable[..., None]:
    """Make a function that copies one plane, by tiles or else row by row.

    It has `look_ahead` prefetch one cache line for every two that it moves. `_flush` prefetches the other half.
    """

    @inlined
    def copy_rows(source: Pointer, target: Pointer, across: CopyAxis, down: CopyAxis, ahead: _Ahead) -> None:
        for row in range(down.size):
            copy_run(source + row * down.source, target + row * down.target, across.size)
            look_ahead(ahead, across.size // (2 * LINE))

    if tile is None:
        return copy_rows
    move, downward = mover(tile), tile.downward
    inner_tile, outer_tile = (tile.down, tile.across) if downward else (tile.across, tile.down)
    lines = (tile.across * tile.down * tile.width + LINE) // (2 * LINE)

    @inlined
    def copy_tiles(source: Pointer, target: Pointer, across: CopyAxis, down: CopyAxis, ahead: _Ahead) -> None:
        inner, outer = (down, across) if downward else (across, down)
        j = 0
        while j < outer.size:
            j = min(j, outer.size - outer_tile)
            read, written = source + j * outer.source, target + j * outer.target
            i = 0
            while i < inner.size:
                i = min(i, inner.size - inner_tile)
                move(read + i * inner.source, written + i * inner.target, down.source, across.target)
                look_ahead(ahead, lines)
                i += inner_tile
            j += outer_tile

    return copy_tiles


@functools.cache
def box_copier(tile: CopyTile | None) -> Task:
    copy_plane = _plane_copier(tile, _prefetch_nothing)

    @task
    def copy_boxes(begin: int, end: int, source: Pointer, target: Pointer, grid: BoxGrid, box: Box) -> None:
        for index in range(begin, end):
            read, written = _origin(grid, index)
            for plane in range(box.planes):
                start, place = read + box.plane_sources[plane], written + box.plane_targets[plane]
                copy_plane(source + start, target + place, box.across, box.down, 0)

    return copy_boxes


@inlined
def _flush(stage: Pointer, row_stride: int, target: Pointer, writes: BoxRuns, ahead: _Ahead) -> None:
    """Stream a box from the stage, where its runs are `row_stride` apart, to the target."""
    for run in range(writes.number):
        staged, written = stage + run * row_stride, target + writes.starts[run]
        at = -address_of(written) & (LINE - 1)
        copy_run(staged, written, at)
        while at + LINE <= writes.length:
            _prefetch_lines(ahead, 1)
            stream(written + at, load(staged + at, LINE))
            at += LINE
        copy_run(staged + at, written + at, writes.length - at)


@functools.cache
def box_streamer(tile: CopyTile | None) -> Task:
    """Make a task that builds each box in the stage and streams it out, while it prefetches the next box."""
    copy_plane = _plane_copier(tile, _prefetch_lines)
    room = STAGE_BYTES + LINE

    @task
    def stream_boxes(
        begin: int,
        end: int,
        source: Pointer,
        target: Pointer,
        grid: BoxGrid,
        box: Box,
        reads: BoxRuns,
        writes: BoxRuns,
        row_stride: int,
    ) -> None:
        stage, cursor = line_aligned(local(np.uint8, room)), local(np.int64, 3)
        read, written = _origin(grid, begin)
        for index in range(begin, end):
            next_read, next_written = _origin(grid, index + 1)
            cursor[0] = cursor[1] = cursor[2] = 0
            ahead = cursor, source + next_read, reads
            for plane in range(box.planes):
                start = read + box.plane_sources[plane]
                copy_plane(source + start, stage + box.plane_targets[plane], box.across, box.down, ahead)
            _flush(stage, row_stride, target + written, writes, ahead)
            read, written = next_read, next_written
        fence()

    return stream_boxes
