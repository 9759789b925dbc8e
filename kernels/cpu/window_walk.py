"""The walk over windows that pooling and depthwise convolution share, channels last.

Each target pixel reduces some source pixels, a vector of channels at a time. Forward, those are its
window. Backward, they are the windows that hold it, so a gradient can be gathered without atomics.
Tables are per axis and list only taps inside the source: padding costs neither memory nor time.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from opframe.runtime.call import Call
from opframe.schema.size import ceil_div
from opframe.schema.tensor import c_strides
from opframe.schema.window import Window

from .native import host
from .native.frontend import inlined
from .native.simd import local
from .native.tasks import Buffer, Task, task

Integers = npt.NDArray[np.int64]


class Reach(NamedTuple):
    """Along one axis, target `i` meets `counts[i]` sources from `first[i]` on, with taps from `tap[i]` on."""

    sources: int
    first: Integers
    counts: Integers
    tap: Integers
    step: int = 1
    tap_step: int = 1


def forward(window: Window) -> list[Reach]:
    reaches = []
    for size, kernel, stride, dilation, pad, output in _axes(window):
        start = np.arange(output) * stride - pad
        tap = np.maximum(-(start // dilation), 0)
        count = np.maximum(np.minimum((size - 1 - start) // dilation + 1, kernel) - tap, 0)
        reaches.append(Reach(size, start + tap * dilation, count, tap, dilation))
    return reaches


def backward(window: Window) -> list[Reach]:
    """Taps are numbered from the kernel's end, so that they ascend with the windows."""
    reaches = []
    for size, kernel, stride, dilation, pad, output in _axes(window):
        # Window o holds position p where o * stride + tap * dilation = p, which fixes o modulo `step`.
        position, common = np.arange(size) + pad, math.gcd(stride, dilation)
        step, tap_step = dilation // common, stride // common
        residue = position // common % step * pow(tap_step, -1, step)
        lowest = np.maximum(-(((kernel - 1) * dilation - position) // stride), 0)
        first = lowest + (residue - lowest) % step
        count = np.maximum((np.minimum(position // stride, output - 1) - first) // step + 1, 0)
        tap = kernel - 1 - (position - first * stride) // dilation
        reaches.append(Reach(output, first, count * (position % common == 0), tap, step, tap_step))
    return reaches


def _axes(w: Window) -> list[tuple[int, ...]]:
    return list(zip(w.size, w.kernel, w.stride, w.dilation, w.pad_begin, w.output))


class WindowTile(NamedTuple):
    """The channels that are reduced together. A vector that would pass the last one is moved back."""

    lanes: int
    vectors: int

    def covering(self, channels: int) -> int:
        """How many vectors the tiles of a pixel have."""
        return ceil_div(channels, self.lanes * self.vectors) * self.vectors


def tile_for(channels: int, dtype: npt.DTypeLike) -> WindowTile:
    lanes = min(host.lanes(dtype), 1 << (channels.bit_length() - 1))
    return WindowTile(lanes, 2 if channels <= 2 * lanes else 4)


class WindowWalk(NamedTuple):
    """Reaches as a task sees them, with sources as offsets in elements."""

    channels: int
    image_size: int
    rank: int
    axes: Any  # a row an axis: its targets, where they start in the next two, its step and its tap step
    reaches: Any  # a row a target: first, count, tap
    scales: Any
    lines: Any  # scratch: the offset and the tap of each source line that a target row meets


def plan_walk(
    call: Call,
    reaches: Sequence[Reach],
    channels: int,
    kernel: Sequence[int] = (),
    scales: Sequence[npt.NDArray[np.float64]] = (),
) -> WindowWalk:
    """Taps are counted only with a `kernel`. A pixel's scale is the product of those on its axes."""
    shape = [*(reach.sources for reach in reaches), channels]
    tap_strides = c_strides(kernel) or [0] * len(reaches)
    axes, rows, targets = [], [], 0
    for reach, stride, tap_stride in zip(reaches, c_strides(shape), tap_strides):
        axes.append((len(reach.counts), targets, reach.step * stride, reach.tap_step * tap_stride))
        rows.append(np.stack([reach.first * stride, reach.counts, reach.tap * tap_stride], axis=1))
        targets += len(reach.counts)
    # The spare words keep two threads off one cache line.
    words = 2 * math.prod(int(reach.counts.max(initial=1)) for reach in reaches[:-1]) + 2 * host.CACHE_LINE // 8
    lines = Buffer(call.workspace(call.threads * words, np.int64), np.int64, per_thread=words)
    table = np.concatenate(scales) if scales else np.ones(targets)
    return WindowWalk(channels, math.prod(shape), len(axes), np.array(axes), np.concatenate(rows), table, lines)


def mean_taps(reaches: Sequence[Reach]) -> float:
    return math.prod(int(reach.counts.sum()) / max(len(reach.counts), 1) for reach in reaches)


class Place(NamedTuple):
    """One vector of one target pixel."""

    target: int  # the pixel's offset
    first: int  # the offset of its first source, if it has one
    channel: int
    slot: int  # the channel, had the vector not been moved back
    scale: float


class Reduction(NamedTuple):
    """Inlined functions. `data` is whatever the task is given for them."""

    start: Callable[..., Any]  # (data, place) gives a total
    fold: Callable[..., Any]  # (total, data, place, source offset, tap) gives the next total
    finish: Callable[..., None]  # (total, data, place)
    # If given, a second round over the sources: (totals, data, places, source offset), for a whole tile.
    revisit: Callable[..., None] | None = None


@inlined
def _list_lines(walk: Any, row: int) -> tuple[int, float]:
    """Fills `walk.lines` in C order, and gives their number and the row's scale."""
    lines, listed, scale = walk.lines, 1, 1.0
    lines[0] = lines[1] = 0
    for index in range(walk.rank - 2, -1, -1):
        axis = walk.axes + 4 * index
        row, position = divmod(row, axis[0])
        reach = walk.reaches + 3 * (axis[1] + position)
        scale *= walk.scales[axis[1] + position]
        for k in range(reach[1] - 1, -1, -1):
            for line in range(listed):
                lines[2 * (k * listed + line)] = lines[2 * line] + reach[0] + k * axis[2]
                lines[2 * (k * listed + line) + 1] = lines[2 * line + 1] + reach[2] + k * axis[3]
        listed *= reach[1]
    for line in range(listed):
        lines[2 * line] += row * walk.image_size
    return listed, scale


@inlined
def _nothing(totals: Any, data: Any, places: Any, source: int) -> None:
    pass


@functools.cache
def walker(reduction: Reduction, tile: WindowTile) -> Callable[..., None]:
    """`visit(begin, end, walk, data)`, which reduces into those target pixels of the whole batch."""
    (start, fold, finish, revisit), (lanes, vectors) = reduction, tile
    revisits, revisit = revisit is not None, revisit or _nothing

    @inlined
    def reduce(data: Any, places: Any, lines: Any, listed: int, run: tuple[int, ...]) -> None:
        first, length, first_tap, step, tap_step = run
        totals = local(start(data, places[0]), vectors)
        for v in range(vectors):
            totals[v] = start(data, places[v])
        for line in range(listed):
            source, tap = lines[2 * line] + first, lines[2 * line + 1] + first_tap
            stop = source + length
            while source != stop:  # a counted loop would be unrolled, at a loss for so few taps
                for v in range(vectors):
                    totals[v] = fold(totals[v], data, places[v], source, tap)
                source += step
                tap += tap_step
        for v in range(vectors):
            finish(totals[v], data, places[v])
        for line in range(listed if revisits else 0):
            source = lines[2 * line] + first
            stop = source + length
            while source != stop:
                revisit(totals, data, places, source)
                source += step

    @inlined
    def visit(begin: int, end: int, walk: Any, data: Any) -> None:
        axis, channels = walk.axes + 4 * (walk.rank - 1), walk.channels
        width, step, tap_step = axis[0], axis[2], axis[3]
        reaches, scales = walk.reaches + 3 * axis[1], walk.scales + axis[1]
        places = local(Place(begin, begin, begin, begin, scales[0]), vectors)
        for row in range(begin // width, (end + width - 1) // width):
            listed, row_scale = _list_lines(walk, row)
            for column in range(max(begin - row * width, 0), min(end - row * width, width)):
                reach = reaches + 3 * column
                run = (reach[0], reach[1] * step, reach[2], step, tap_step)
                target = (row * width + column) * channels
                first = walk.lines[0] + reach[0]
                scale, slot = row_scale * scales[column], 0
                while slot < channels:
                    for v in range(vectors):
                        places[v] = Place(target, first, min(slot, channels - lanes), slot, scale)
                        slot += lanes
                    reduce(data, places, walk.lines, listed, run)

    return visit


@functools.cache
def walk_task(reduction: Reduction, tile: WindowTile) -> Task:
    """A task of `(walk, data)` whose items are the target pixels."""
    visit = walker(reduction, tile)

    @task
    def walk_windows(begin: int, end: int, walk: Any, data: Any) -> None:
        visit(begin, end, walk, data)

    return walk_windows
