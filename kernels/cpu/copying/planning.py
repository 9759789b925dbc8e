"""Plans a strided copy as boxes of register tiles."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from opframe.runtime.call import Round, planning_round
from opframe.schema.size import ceil_div

from ..native import host
from ..native.tasks import Buffer, Step
from . import runs, tiles
from .boxes import STAGE_BYTES, Box, CopyAxis, Grid, Runs, box_copier, box_streamer
from .runs import LINE, VECTOR, as_bytes
from .tiles import LANE_BYTES, CopyTile

CACHED_BOX_BYTES = 16 << 10
STREAMED_BOX_BYTES = min(max(host.L2_BYTES * 5 // 64, 40 << 10), 80 << 10)
MOST_PLANES = 1024
MOST_INTERLEAVED = 8
# Written runs are made this much longer than read ones, as their ends cost a read each.
CACHED_WRITE_BIAS, STREAMED_WRITE_BIAS = 2, 8
ALIASING_BYTES = 1 << 10  # rows a multiple of this apart share a few cache sets


def copy_steps(
    source: Buffer, target: Buffer, shape: Sequence[int], source_strides: Sequence[int], target_strides: Sequence[int]
) -> list[Step]:
    """Steps that copy one strided view to another. Strides count elements; the source's may be any."""
    width = np.dtype(target.dtype).itemsize
    return _plan(as_bytes(source), as_bytes(target), width, shape, source_strides, target_strides)


def fill_steps(target: Buffer, shape: Sequence[int], target_strides: Sequence[int], value: Any) -> list[Step]:
    """Steps that set every element of a strided view to `value`."""
    element = np.array([value]).astype(target.dtype).view(np.uint8)
    return _plan(element, as_bytes(target), element.size, shape, [0] * len(shape), target_strides)


def _plan(
    source: Any, target: Buffer, width: int, shape: Sequence[int], froms: Sequence[int], tos: Sequence[int]
) -> list[Step]:
    if 0 in shape:
        return []
    given = [CopyAxis(int(size), int(a) * width, int(b) * width) for size, a, b in zip(shape, froms, tos)]
    unit, simple = _simplified(width, given)
    tile, axes = _choose_tile(unit, simple)
    if (this_round := planning_round.get()) is Round.FIRST:
        for spare in (None, *(_spare_tiles(unit) if tile and unit <= 8 else ())):
            Step(box_copier(spare), 0, source, target, _grid((), ())[1], _stacked(axes))
    elif this_round is Round.LATER and not box_copier(tile).is_loaded:
        tile, axes = _loaded_tile(unit, tile, axes)
    width = unit if tile else 1
    moved = 2 * width * math.prod(axis.size for axis in axes)
    cost = moved * (max(8 // width, 1) if tile and tile.across * tile.down == 1 else 1)
    if width + sum((axis.size - 1) * abs(axis.target) for axis in axes) >= runs.STREAM_BYTES:
        box = _box(axes, tile, width, STREAMED_BOX_BYTES, STREAMED_WRITE_BIAS)
        writes = _runs(width, [(axis.size, axis.target) for axis in box])
        if writes.length >= runs.LONG_RUN and (this_round is not Round.LATER or box_streamer(tile).is_loaded):
            reads = _runs(width, [(axis.size, axis.source) for axis in box])
            row_stride, staged = _staged(box, writes.length)
            count, grid = _grid(axes, box)
            layout = grid, _stacked(staged), reads, writes, row_stride
            return [Step(box_streamer(tile), count, source, target, *layout, bytes=cost)]
    if tile and tile.emit is tiles.transpose:
        # The rows that the inner loop steps over must stay cached until the next strip finishes their lines.
        written, read = (math.gcd(stride, 4 * ALIASING_BYTES) for stride in (axes[0].target, axes[1].source))
        turned = tile._replace(downward=written >= max(read, ALIASING_BYTES))
        tile = turned if this_round is not Round.LATER or box_copier(turned).is_loaded else tile
    box = _box(axes, tile, width, CACHED_BOX_BYTES, CACHED_WRITE_BIAS)
    count, grid = _grid(axes, box)
    return [Step(box_copier(tile), count, source, target, grid, _stacked(box), bytes=cost)]


def _grid(axes: Sequence[CopyAxis], box: Sequence[CopyAxis]) -> tuple[int, Grid]:
    """The number of boxes and their places, in the source's order: reads gain more from it than writes."""
    rows = [
        (ceil_div(size, extent), extent, size - extent, source, target)
        for (size, source, target), (extent, _, _) in zip(axes, box)
        if extent < size
    ]
    rows.sort(key=lambda row: abs(row[3]) * row[1])
    return math.prod(row[0] for row in rows), Grid(len(rows), np.array(rows, np.int64))


def _stacked(box: Sequence[CopyAxis]) -> Box:
    sources = _offsets([(axis.size, axis.source) for axis in box[2:]])
    return Box(box[0], box[1], sources.size, sources, _offsets([(axis.size, axis.target) for axis in box[2:]]))


def _simplified(width: int, given: Sequence[CopyAxis]) -> tuple[int, list[CopyAxis]]:
    """The bytes contiguous on both sides, and the fewest axes around them, the target's fastest first."""
    axes = [CopyAxis(width, 1, 1)]
    for axis in sorted((axis for axis in given if axis.size > 1), key=lambda axis: abs(axis.target)):
        size, source, target = axes[-1]
        if axis.source == size * source and axis.target == size * target:
            axes[-1] = CopyAxis(size * axis.size, source, target)
        else:
            axes.append(axis)
    return axes[0].size, axes[1:]


def _lanes(size: int, most: int) -> int:
    return min(1 << size.bit_length() - 1, most)


def _choose_tile(unit: int, axes: list[CopyAxis]) -> tuple[CopyTile | None, list[CopyAxis]]:
    """The tile, or none for plain runs of bytes, and the axes with the plane's two in front."""
    spare = CopyAxis(1, 0, 0)
    repeated = bool(axes) and axes[0].source == 0 and axes[0].target == unit
    if not axes or unit not in (1, 2, 4, 8, 16) or (unit == 16 and not repeated):
        return None, [CopyAxis(unit, 1, 1), *(axes or [spare])]
    first, *others = axes
    lanes = VECTOR // unit
    if first.target == unit:
        partner = next((axis for axis in others if axis.source == unit), None)
        if partner and not repeated:
            others.remove(partner)
            return _transposing_tile(unit, partner, first), [partner, first, *others]
        if first.source in (-unit, 0, 2 * unit) and first.size >= lanes:
            return CopyTile(tiles.gather, unit, lanes, 1, first.source // unit), [first, *(others or [spare])]
    if others and first.size < min(others[0].size, 4):  # the longer loop goes inside
        first, others[0] = others[0], first
    return CopyTile(tiles.gather, unit, 1, 1), [first, *(others or [spare])]


def _spare_tiles(unit: int) -> list[CopyTile]:
    """What serves at any sizes: the largest transposing tile, and single elements."""
    return [_transposing_tile(unit, *[CopyAxis(VECTOR, 0, 0)] * 2), CopyTile(tiles.gather, unit, 1, 1)]


def _loaded_tile(unit: int, tile: CopyTile | None, axes: list[CopyAxis]) -> tuple[CopyTile | None, list[CopyAxis]]:
    """One that needs no compiling, in place of the best one."""
    if tile is None:
        return tile, axes
    square, single = _spare_tiles(unit)
    fits = (
        (axes[0].source, axes[1].target) == (unit, unit)
        and axes[0].size >= square.across
        and axes[1].size >= square.down
    )
    for spare in [square] * fits + [single]:
        if box_copier(spare).is_loaded:
            return spare, axes
    return None, [CopyAxis(unit, 1, 1), *axes]


def _transposing_tile(width: int, across: CopyAxis, down: CopyAxis) -> CopyTile:
    lanes, side = VECTOR // width, LANE_BYTES // width
    few = min(max(side, 4), MOST_INTERLEAVED)
    if down.size <= few and across.size >= max(side, down.size) and across.target == down.size * width:
        return CopyTile(tiles.interleave, width, _lanes(across.size, lanes), down.size)
    if across.size <= few and down.size >= max(side, across.size) and down.source == across.size * width:
        return CopyTile(tiles.deinterleave, width, across.size, _lanes(down.size, lanes), downward=True)
    square = _lanes(min(across.size, down.size), max(side, min(lanes, 8)))
    return CopyTile(tiles.transpose, width, square, square if square < side else _lanes(down.size, lanes))


def _box(axes: Sequence[CopyAxis], tile: CopyTile | None, width: int, budget: int, write_bias: int) -> list[CopyAxis]:
    """Doubles the box along whichever side of the copy has the shorter runs, until it fills the budget."""
    sizes = [axis.size for axis in axes]
    if width * math.prod(sizes) <= budget and math.prod(sizes[2:]) <= MOST_PLANES:
        return list(axes)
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
        _, i = min(run(by_target, 1), run(by_source, write_bias))
        if i < 0 or (i > 1 and 2 * math.prod(extents[2:]) > MOST_PLANES):
            break
        extents[i] = min(2 * extents[i], sizes[i])
    for i, size in enumerate(sizes):
        # Boxes of even size overlap least.
        grain = least[i] if tile or i else min(LINE, extents[i])
        extents[i] = min(ceil_div(size, ceil_div(size, extents[i]) * grain) * grain, size)
    return [CopyAxis(extent, axis.source, axis.target) for extent, axis in zip(extents, axes)]


def _offsets(axes: Sequence[tuple[int, int]]) -> Any:
    """The offset of every index of (size, stride) axes, the first of which runs fastest."""
    offsets = np.zeros(1, np.int64)
    for size, stride in axes:
        if size > 1:
            offsets = np.add.outer(np.arange(size) * stride, offsets).ravel()
    return offsets


def _runs(width: int, axes: Sequence[tuple[int, int]]) -> Runs:
    """The runs of a box with these (size, stride) axes. Those shorter than a line are not worth listing."""
    length = width
    outer: list[tuple[int, int]] = []
    for size, stride in sorted(axes, key=lambda axis: abs(axis[1])):
        if stride == length and not outer:
            length *= size
        elif stride and size > 1:
            outer.append((size, stride))
    starts = _offsets(outer if length >= LINE else [(0, 0)])
    return Runs(starts.size if length >= LINE else 0, length, starts)


def _staged(box: Sequence[CopyAxis], run: int) -> tuple[int, list[CopyAxis]]:
    """The box with the stage as its target. Runs lie an odd number of lines apart, to use every cache set."""
    row_stride = (ceil_div(run, LINE) | 1) * LINE
    staged, stride = list(box), row_stride
    for i in sorted(range(len(box)), key=lambda i: abs(box[i].target)):
        size, source, target = box[i]
        if not 0 <= target < run:
            staged[i] = CopyAxis(size, source, stride)
            stride *= size
    assert stride <= STAGE_BYTES
    return row_stride, staged
