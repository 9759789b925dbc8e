"""Plans a strided copy: merges its axes, picks a register tile, and divides the copy into boxes.

Here a *unit* is the most bytes that are contiguous in both source and target. A tile moves units as its elements. A
unit that no tile can move is copied as a run of bytes, and the tile is then None.
"""

import math
from collections.abc import Sequence

import numpy as np

from opframe.runtime.call import Round, planning_round
from opframe.schema.size import ceil_div
from opframe.schema.tensor import Array

from ...rules.axes import merge_contiguous
from ..native import host
from ..native.tasks import Buffer, Step, Task
from . import runs, tiles
from .boxes import STAGE_BYTES, Box, BoxGrid, BoxRuns, CopyAxis, box_copier, box_streamer
from .runs import LINE, VECTOR, as_bytes
from .tiles import SHUFFLE_BYTES, CopyTile

CACHED_BOX_BYTES = 16 << 10
STREAMED_BOX_BYTES = min(max(host.L2_BYTES * 5 // 64, 40 << 10), 80 << 10)
MOST_PLANES = 1024
MOST_INTERLEAVED = 8
# A box's runs are made this many times longer in the target than in the source, as a partly written line must be read.
CACHED_WRITE_BIAS, STREAMED_WRITE_BIAS = 2, 8
ALIASING_BYTES = 1 << 10  # rows whose stride is a multiple of this compete for a few sets of the cache


def copy_steps(
    source: Buffer, target: Buffer, shape: Sequence[int], source_strides: Sequence[int], target_strides: Sequence[int]
) -> list[Step]:
    """The steps that copy one strided view to another. Strides count elements, and the source's may be 0."""
    width = np.dtype(target.dtype).itemsize
    return _plan(as_bytes(source), as_bytes(target), width, shape, source_strides, target_strides)


def fill_steps(target: Buffer, shape: Sequence[int], target_strides: Sequence[int], value: complex) -> list[Step]:
    """The steps that set every element of a strided view to `value`."""
    with np.errstate(over="ignore"):  # a float that is too large becomes infinite, as in Cast
        element = np.array([value]).astype(target.dtype).view(np.uint8)
    return _plan(element, as_bytes(target), element.size, shape, [0] * len(shape), target_strides)


def _plan(
    source: Buffer | Array,
    target: Buffer,
    itemsize: int,
    shape: Sequence[int],
    source_strides: Sequence[int],
    target_strides: Sequence[int],
) -> list[Step]:
    if 0 in shape:
        return []
    given = zip(shape, source_strides, target_strides)
    unit, merged = _merged(itemsize, [CopyAxis(int(n), int(a) * itemsize, int(b) * itemsize) for n, a, b in given])
    tile, axes = _choose_tile(unit, merged)
    this_round = planning_round.get()

    def may_use(task: Task) -> bool:
        return this_round is not Round.LATER or task.is_loaded

    if this_round is Round.FIRST:  # making a step asks for its code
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
        if writes.length >= runs.LONG_RUN and may_use(box_streamer(tile)):
            reads = _runs(width, [(axis.size, axis.source) for axis in box])
            row_stride, staged = _staged(box, writes.length)
            count, grid = _grid(axes, box)
            layout = grid, _stacked(staged), reads, writes, row_stride
            return [Step(box_streamer(tile), count, source, target, *layout, bytes=cost)]

    if tile and tile.emit is tiles.transpose:
        # The rows that the inner loop crosses must stay cached until the next strip of tiles finishes their lines. So
        # the loop goes down the source's rows if the target's rows would compete more for the cache's sets.
        written, read = (math.gcd(stride, 4 * ALIASING_BYTES) for stride in (axes[0].target, axes[1].source))
        turned = tile._replace(downward=written >= max(read, ALIASING_BYTES))
        tile = turned if may_use(box_copier(turned)) else tile
    box = _box(axes, tile, width, CACHED_BOX_BYTES, CACHED_WRITE_BIAS)
    count, grid = _grid(axes, box)
    return [Step(box_copier(tile), count, source, target, grid, _stacked(box), bytes=cost)]


def _grid(axes: Sequence[CopyAxis], box: Sequence[CopyAxis]) -> tuple[int, BoxGrid]:
    """The number of boxes, and their grid. It follows the source's order, as reads gain more from order than writes."""
    rows = [
        (ceil_div(size, extent), extent, size - extent, source, target)
        for (size, source, target), (extent, _, _) in zip(axes, box)
        if extent < size
    ]
    rows.sort(key=lambda row: abs(row[3]) * row[1])
    return math.prod(row[0] for row in rows), BoxGrid(len(rows), np.array(rows, np.int64))


def _stacked(box: Sequence[CopyAxis]) -> Box:
    """A box as the tasks take it: its first two axes make a plane, and the others become a list of planes."""
    sources = _offsets([(axis.size, axis.source) for axis in box[2:]])
    return Box(box[0], box[1], sources.size, sources, _offsets([(axis.size, axis.target) for axis in box[2:]]))


def _merged(itemsize: int, given: Sequence[CopyAxis]) -> tuple[int, list[CopyAxis]]:
    """Merge the axes that are adjacent on both sides. Return the unit and the other axes, the target's fastest first.

    Swapping the first two axes of a float32 array of shape (2, 3, 4, 5) has a unit of 4 * 5 * 4 = 80 bytes, and the
    axes (2, 240, 80) and (3, 80, 160).
    """
    ordered = sorted(given, key=lambda axis: abs(axis.target))
    axes = [CopyAxis(*axis) for axis in reversed(merge_contiguous([*reversed(ordered), (itemsize, 1, 1)]))]
    return (axes[0].size, axes[1:]) if axes and axes[0][1:] == (1, 1) else (1, axes)


def _lanes(size: int, most: int) -> int:
    """The largest power of two up to `size`, but at most `most`."""
    return min(1 << size.bit_length() - 1, most)


def _choose_tile(unit: int, axes: list[CopyAxis]) -> tuple[CopyTile | None, list[CopyAxis]]:
    """The best tile, and the axes reordered so that the first two are those across and down its plane."""
    filler = CopyAxis(1, 0, 0)
    repeated = bool(axes) and axes[0].source == 0 and axes[0].target == unit
    if not axes or unit not in (1, 2, 4, 8, 16) or (unit == 16 and not repeated):
        return None, [CopyAxis(unit, 1, 1), *(axes or [filler])]
    first, *others = axes
    lanes = VECTOR // unit
    if first.target == unit:
        partner = next((axis for axis in others if axis.source == unit), None)
        if partner and not repeated:
            others.remove(partner)
            return _transposing_tile(unit, partner, first), [partner, first, *others]
        if first.source in (-unit, 0, 2 * unit) and first.size >= lanes:
            return CopyTile(tiles.gather, unit, lanes, 1, first.source // unit), [first, *(others or [filler])]
    if others and first.size < min(others[0].size, 4):  # the longer loop goes inside
        first, others[0] = others[0], first
    return CopyTile(tiles.gather, unit, 1, 1), [first, *(others or [filler])]


def _spare_tiles(unit: int) -> list[CopyTile]:
    """The tiles to compile ahead for other sizes: the largest transposing one, and one of a single element."""
    return [_transposing_tile(unit, *[CopyAxis(VECTOR, 0, 0)] * 2), CopyTile(tiles.gather, unit, 1, 1)]


def _loaded_tile(unit: int, tile: CopyTile | None, axes: list[CopyAxis]) -> tuple[CopyTile | None, list[CopyAxis]]:
    """Replace the best tile by one that needs no compiling."""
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
    """The tile for a plane that is contiguous along `across` in the source, and along `down` in the target."""
    lanes, side = VECTOR // width, SHUFFLE_BYTES // width
    few = min(max(side, 4), MOST_INTERLEAVED)
    if down.size <= few and across.size >= max(side, down.size) and across.target == down.size * width:
        return CopyTile(tiles.interleave, width, _lanes(across.size, lanes), down.size)
    if across.size <= few and down.size >= max(side, across.size) and down.source == across.size * width:
        return CopyTile(tiles.deinterleave, width, across.size, _lanes(down.size, lanes), downward=True)
    square = _lanes(min(across.size, down.size), max(side, min(lanes, 8)))
    return CopyTile(tiles.transpose, width, square, square if square < side else _lanes(down.size, lanes))


def _box(axes: Sequence[CopyAxis], tile: CopyTile | None, width: int, budget: int, write_bias: int) -> list[CopyAxis]:
    """The axes of one box, of about `budget` bytes.

    The box starts as one tile, and is doubled along the side of the copy, source or target, whose runs are shorter.
    """
    sizes = [axis.size for axis in axes]
    if width * math.prod(sizes) <= budget and math.prod(sizes[2:]) <= MOST_PLANES:
        return list(axes)
    least = [tile.across, tile.down] if tile else [1, 1]
    least += [1] * (len(axes) - 2)
    extents = least.copy()
    by_target = sorted(range(len(axes)), key=lambda i: abs(axes[i].target))
    by_source = sorted((i for i in by_target if axes[i].source), key=lambda i: abs(axes[i].source))

    def run(order: Sequence[int], weight: float) -> tuple[float, int]:
        """The weighted length of a run on one side, and the axis along which it can grow."""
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
        # Spread the axis evenly over its boxes, so that the last one overlaps little.
        grain = least[i] if tile or i else min(LINE, extents[i])
        extents[i] = min(ceil_div(size, ceil_div(size, extents[i]) * grain) * grain, size)
    return [CopyAxis(extent, axis.source, axis.target) for extent, axis in zip(extents, axes)]


def _offsets(axes: Sequence[tuple[int, int]]) -> Array:
    """All offsets of these (size, stride) axes, the first running fastest: [(2, 1), (2, 10)] has 0, 1, 10 and 11."""
    offsets = np.zeros(1, np.int64)
    for size, stride in axes:
        if size > 1:
            offsets = np.add.outer(np.arange(size) * stride, offsets).ravel()
    return offsets


def _runs(width: int, axes: Sequence[tuple[int, int]]) -> BoxRuns:
    """The runs of a box with these (size, stride) axes. Those shorter than a line are not worth listing."""
    length = width
    outer: list[tuple[int, int]] = []
    for size, stride in sorted(axes, key=lambda axis: abs(axis[1])):
        if stride == length and not outer:
            length *= size
        elif stride and size > 1:
            outer.append((size, stride))
    starts = _offsets(outer if length >= LINE else [(0, 0)])
    return BoxRuns(starts.size if length >= LINE else 0, length, starts)


def _staged(box: Sequence[CopyAxis], run: int) -> tuple[int, list[CopyAxis]]:
    """The stride between runs in the stage, and the box with the stage as its target.

    The stride is an odd number of cache lines, so that the runs use every set of the cache.
    """
    row_stride = (ceil_div(run, LINE) | 1) * LINE
    staged, stride = list(box), row_stride
    for i in sorted(range(len(box)), key=lambda i: abs(box[i].target)):
        size, source, target = box[i]
        if not 0 <= target < run:
            staged[i] = CopyAxis(size, source, stride)
            stride *= size
    assert stride <= STAGE_BYTES
    return row_stride, staged
