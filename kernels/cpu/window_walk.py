"""The loop over windows that channels-last pooling and depthwise convolution share.

Each *target* pixel is a reduction of some *source* pixels, a vector of channels at a time. In the forward direction
those are the pixels of its window. In the backward direction they are the windows that contain it, so a gradient is
gathered and needs no atomics. A *tap* is a position in the kernel. There is a table for each axis, which lists only the
taps that fall inside the source, so padding costs neither memory nor time.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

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
from .native.values import Pointer

Integers = npt.NDArray[np.int64]


class Reach(NamedTuple):
    """Along one axis, target `i` meets `counts[i]` sources from `first[i]` on, with taps from `tap[i]` on.

    Forward, a kernel of 3 with a pad of 1 over 4 pixels has `first` [0, 0, 1, 2], `counts` [2, 3, 3, 2] and `tap`
    [1, 0, 0, 0].
    """

    sources: int  # the size of the source
    first: Integers
    counts: Integers
    tap: Integers
    stride: int = 1  # between the sources of one target
    tap_stride: int = 1  # between their taps


def forward(window: Window) -> list[Reach]:
    """For each axis, the input positions that each window reads."""
    reaches = []
    for size, kernel, stride, dilation, pad, output in _axes(window):
        start = np.arange(output) * stride - pad
        tap = np.maximum(-(start // dilation), 0)
        count = np.maximum(np.minimum((size - 1 - start) // dilation + 1, kernel) - tap, 0)
        reaches.append(Reach(size, start + tap * dilation, count, tap, dilation))
    return reaches


def backward(window: Window) -> list[Reach]:
    """For each axis, the windows that read each input position.

    Taps are numbered from the kernel's end, so that they ascend with the windows.
    """
    reaches = []
    for size, kernel, stride, dilation, pad, output in _axes(window):
        # Window o holds position p where o * stride + tap * dilation = p, which fixes o modulo `period`.
        position, common = np.arange(size) + pad, math.gcd(stride, dilation)
        period, tap_stride = dilation // common, stride // common
        residue = position // common % period * pow(tap_stride, -1, period)
        lowest = np.maximum(-(((kernel - 1) * dilation - position) // stride), 0)
        first = lowest + (residue - lowest) % period
        count = np.maximum((np.minimum(position // stride, output - 1) - first) // period + 1, 0)
        tap = kernel - 1 - (position - first * stride) // dilation
        reaches.append(Reach(output, first, count * (position % common == 0), tap, period, tap_stride))
    return reaches


def _axes(w: Window) -> list[tuple[int, ...]]:
    return list(zip(w.size, w.kernel, w.stride, w.dilation, w.pad_begin, w.output))


class WindowTile(NamedTuple):
    """The vectors of channels that are reduced together. One that would pass the last channel is moved back."""

    lanes: int
    vectors: int

    def covering(self, channels: int) -> int:
        """The number of vectors in the tiles that cover a pixel."""
        return ceil_div(channels, self.lanes * self.vectors) * self.vectors


def tile_for(channels: int, dtype: npt.DTypeLike) -> WindowTile:
    lanes = min(host.lanes(dtype), 1 << (channels.bit_length() - 1))
    return WindowTile(lanes, 2 if channels <= 2 * lanes else 4)


class WindowWalk(NamedTuple):
    """The reaches of all axes as a task sees them, with sources as offsets in elements.

    A *line* is a row of source pixels along the last spatial axis.
    """

    channels: int
    image_size: int  # the elements in one image of the source
    rank: int
    axes: Pointer  # for each axis: its number of targets, their start in the next two tables, stride and tap stride
    reaches: Pointer  # for each target along each axis: first, count and tap
    scales: Pointer  # for each target along each axis
    lines: Pointer  # scratch: the offset and the tap of each source line that a target row meets


def plan_walk(
    call: Call,
    reaches: Sequence[Reach],
    channels: int,
    kernel: Sequence[int] = (),
    scales: Sequence[npt.NDArray[np.float64]] = (),
) -> WindowWalk:
    """Make the tables of a walk.

    Without a `kernel`, every tap is numbered 0. `scales` has a factor for each target along each axis, and the scale of
    a pixel is the product of its factors.
    """
    shape = [*(reach.sources for reach in reaches), channels]
    tap_strides = c_strides(kernel) or [0] * len(reaches)
    axes, rows, targets = [], [], 0
    for reach, stride, tap_stride in zip(reaches, c_strides(shape), tap_strides):
        axes.append((len(reach.counts), targets, reach.stride * stride, reach.tap_stride * tap_stride))
        rows.append(np.stack([reach.first * stride, reach.counts, reach.tap * tap_stride], axis=1))
        targets += len(reach.counts)
    # The spare words keep two threads off one cache line.
    words = 2 * math.prod(int(reach.counts.max(initial=1)) for reach in reaches[:-1]) + 2 * host.CACHE_LINE // 8
    lines = Buffer(call.workspace(call.threads * words, np.int64), np.int64, per_thread=words)
    table = np.concatenate(scales) if scales else np.ones(targets)
    return WindowWalk(channels, math.prod(shape), len(axes), np.array(axes), np.concatenate(rows), table, lines)


def mean_taps(reaches: Sequence[Reach]) -> float:
    """How many sources a target pixel has on average."""
    return math.prod(int(reach.counts.sum()) / max(len(reach.counts), 1) for reach in reaches)


class Place(NamedTuple):
    """One vector of one target pixel."""

    target: int  # the pixel's offset
    first: int  # the offset of its first source, if it has one
    channel: int  # the vector's first channel
    slot: int  # what `channel` would be if the vector had not been moved back
    scale: float


class WindowReduction(NamedTuple):
    """The inlined functions that a walk calls. `data` is an argument of the task, which it passes on unread."""

    start: Callable[..., object]  # (data, place) returns the first total
    fold: Callable[..., object]  # (total, data, place, source offset, tap) returns the next total
    finish: Callable[..., None]  # (total, data, place) stores the result
    # If given, it runs in a second pass over the sources, for a whole tile: (totals, data, places, source offset).
    revisit: Callable[..., None] | None = None


@inlined
def _list_lines(walk: WindowWalk, row: int) -> tuple[int, float]:
    """List the lines that a target row meets in `walk.lines`, in C order. Return their number and the row's scale."""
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
def _nothing(totals: Pointer, data: object, places: Pointer, source: int) -> None:
    pass


@functools.cache
def walker(reduction: WindowReduction, tile: WindowTile) -> Callable[..., None]:
    """Make `visit(begin, end, walk, data)`, which computes a range of target pixels, counted over the whole batch."""
    (start, fold, finish, revisit), (lanes, vectors) = reduction, tile
    revisits, revisit = revisit is not None, revisit or _nothing

    @inlined
    def reduce(data: object, places: Pointer, lines: Pointer, listed: int, run: tuple[int, ...]) -> None:
        first, length, first_tap, stride, tap_stride = run
        totals = local(start(data, places[0]), vectors)
        for v in range(vectors):
            totals[v] = start(data, places[v])
        for line in range(listed):
            source, tap = lines[2 * line] + first, lines[2 * line + 1] + first_tap
            stop = source + length
            while source != stop:  # a counted loop would be unrolled, at a loss for so few taps
                for v in range(vectors):
                    totals[v] = fold(totals[v], data, places[v], source, tap)
                source += stride
                tap += tap_stride
        for v in range(vectors):
            finish(totals[v], data, places[v])
        for line in range(listed if revisits else 0):
            source = lines[2 * line] + first
            stop = source + length
            while source != stop:
                revisit(totals, data, places, source)
                source += stride

    @inlined
    def visit(begin: int, end: int, walk: WindowWalk, data: object) -> None:
        axis, channels = walk.axes + 4 * (walk.rank - 1), walk.channels
        width, stride, tap_stride = axis[0], axis[2], axis[3]
        reaches, scales = walk.reaches + 3 * axis[1], walk.scales + axis[1]
        places = local(Place(begin, begin, begin, begin, scales[0]), vectors)
        for row in range(begin // width, (end + width - 1) // width):
            listed, row_scale = _list_lines(walk, row)
            for column in range(max(begin - row * width, 0), min(end - row * width, width)):
                reach = reaches + 3 * column
                run = (reach[0], reach[1] * stride, reach[2], stride, tap_stride)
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
def walk_task(reduction: WindowReduction, tile: WindowTile) -> Task:
    """Make a task that takes `(walk, data)`, and whose items are the target pixels."""
    visit = walker(reduction, tile)

    @task
    def walk_windows(begin: int, end: int, walk: WindowWalk, data: object) -> None:
        visit(begin, end, walk, data)

    return walk_windows
