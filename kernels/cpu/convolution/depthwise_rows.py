"""Depthwise convolution and its gradients for the usual square kernels, where a vector of channels slides along a row.

Each input vector is loaded once for all the windows of the row that hold it. The windows that have been begun and not
completed are *open*. An iteration takes in the last `stride` columns of the oldest open window, which completes it, and
adds them to the other open windows too. So a 3 x 3 kernel at stride 1 loads 3 vectors for each output, and not 9.

Each function here returns `visit(begin, end, rows, data)`, which computes a range of the rows of the whole batch.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from opframe.schema.window import Window

from ..native import host
from ..native.frontend import inlined
from ..native.simd import fma, load, local, opaque, prefetch, store, zeros
from ..native.values import Pointer, Vector
from ..product.epilogue import ChannelEpilogue

KERNELS, STRIDES = (3, 5, 7), (1, 2)
NARROWEST_ROW = 4


class RowGeometry(NamedTuple):
    """The sizes of a layer's images, and how its windows move down them. `top` and `left` are the pads."""

    channels: int
    height: int
    width: int
    output_height: int
    output_width: int
    row_stride: int
    row_dilation: int
    top: int
    left: int
    padding: Pointer  # a row of zeros


class DepthwiseOperands(NamedTuple):
    """What a convolution, or the gradient of its input, reads and writes."""

    x: Pointer
    weights: Pointer
    taps: int
    y: Pointer
    item_size: int  # the outputs in an item, which is a row or a pixel
    scratch: Pointer  # holds the sums before a shuffle
    epilogue: ChannelEpilogue


class CorrelationOperands(NamedTuple):
    """What the gradient of the weights reads and writes. `sums` lies as the packed weights do."""

    dy: Pointer
    x: Pointer
    sums: Pointer
    taps: int


def slides(window: Window) -> bool:
    """Whether the functions of this module serve the window."""
    return (
        window.kernel in [(side, side) for side in KERNELS]
        and window.stride[1] in STRIDES
        and window.dilation[1] == 1
        and window.output[1] >= NARROWEST_ROW
    )


def plan_rows(window: Window, channels: int, dtype: npt.DTypeLike) -> RowGeometry:
    (height, width), (output_height, output_width), (top, left) = window.size, window.output, window.pad_begin
    row_stride, row_dilation, padding = window.stride[0], window.dilation[0], np.zeros(width * channels, dtype)
    return RowGeometry(
        channels, height, width, output_height, output_width, row_stride, row_dilation, top, left, padding
    )


@inlined
def _shift(values: Pointer, count: int, last: Vector) -> None:
    """Drops the first value and appends `last`.

    It swaps, because LLVM turns a loop of copies into memmove, which takes `values` out of the registers.
    """
    for i in range(count - 1, -1, -1):
        values[i], last = last, values[i]


@inlined
def _find_lines(lines: Pointer, side: int, x: Pointer, rows: RowGeometry, row: int) -> Pointer:
    """Points `lines` at the input rows under an output row. It returns the first input row after them."""
    image, position = divmod(row, rows.output_height)
    first, row_stride = position * rows.row_stride - rows.top, rows.width * rows.channels
    x += image * rows.height * row_stride
    for r in range(side):
        line = first + r * rows.row_dilation
        lines[r] = x + line * row_stride if 0 <= line < rows.height else rows.padding
    return x + (first + (side - 1) * rows.row_dilation + 1) * row_stride


def _for_each(visit_row: Callable[..., None]) -> Callable[..., None]:
    @inlined
    def visit(begin: int, end: int, rows: RowGeometry, data: object) -> None:
        for row in range(begin, end):
            visit_row(row, rows, data)

    return visit


@functools.cache
def row_convolver(
    side: int, stride: int, lanes: int, bias_at: Callable[..., Vector], put: Callable[..., None]
) -> Callable[..., None]:
    """Convolves. Each output starts from `bias_at(data, channel)` and is stored by `put(total, data, offset)`."""
    taps, open_windows = side * side, (side - 1) // stride + 1
    in_registers = taps + open_windows < host.VECTOR_REGISTERS

    @inlined
    def convolve(row: int, rows: RowGeometry, data: DepthwiseOperands) -> None:
        lines, channels, row_stride = local(data.x, side), rows.channels, rows.width * rows.channels
        upcoming = _find_lines(lines, side, data.x, rows, row)
        held, totals = local(zeros(data.x, lanes), taps), local(zeros(data.x, lanes), open_windows)
        for slot in range(0, channels, lanes):
            channel, weights = min(slot, channels - lanes), data.weights + slot * taps
            bias = bias_at(data, channel)
            for tap in range(taps if in_registers else 0):
                held[tap] = load(weights + tap * lanes, lanes)
            for w in range(open_windows):
                totals[w] = bias
            source = (side - open_windows * stride - rows.left) * channels + channel
            target = (row * rows.output_width + 1 - open_windows) * channels + channel
            column = 1 - open_windows
            while column != rows.output_width:
                for tap in range(side - stride, side):
                    if np.uint64(source) < np.uint64(row_stride):
                        for r in range(side):
                            value = load(lines[r] + source, lanes)
                            for w in range(open_windows):
                                if tap >= w * stride:
                                    at = r * side + tap - w * stride
                                    weight = held[at] if in_registers else load(weights + at * lanes, lanes)
                                    totals[w] = fma(value, weight, totals[w])
                    source += channels
                if column >= 0:
                    put(totals[0], data, target)
                source, target, column = opaque(source), target + channels, opaque(column + 1)
                _shift(totals, open_windows, bias)
                # A pass skips all the other channels, and the hardware's prefetcher does not follow such a stride.
                for part in range(0, stride * stride * lanes, 2 * lanes):
                    prefetch(upcoming + part)
                upcoming += stride * stride * lanes

    return _for_each(convolve)


@functools.cache
def row_spreader(side: int, lanes: int) -> Callable[..., None]:
    """Computes the input gradient at stride 2, from dY in `data.x` into `data.y`.

    `rows` describes the mirrored window, which slides over dY as if there were a zero between each two pixels.
    An iteration takes in one column of dY, and completes two columns of the result.
    """
    taps, most_lines, open_columns = side * side, (side + 1) // 2, side + 1
    line_taps = most_lines * side

    @inlined
    def spread(row: int, rows: RowGeometry, data: DepthwiseOperands) -> None:
        channels, row_stride, length = rows.channels, rows.width * rows.channels, rows.output_width * rows.channels
        image, position = divmod(row, rows.output_height)
        first_tap = (rows.top - position) & 1
        first_line, zero = (position + first_tap - rows.top) >> 1, zeros(data.x, lanes)
        dy, dx = data.x + (image * rows.height + first_line) * row_stride, data.y + row * length
        lowest, stop = max(-first_line, 0), min((side + 1 - first_tap) >> 1, rows.height - first_line)
        held, totals, upcoming = local(zero, line_taps), local(zero, open_columns), dx + length
        # dY's column 0 is under the last tap of this column of the result.
        leftmost = rows.left - (side - 1)
        for slot in range(0, channels, lanes):
            channel, weights = min(slot, channels - lanes), data.weights + slot * taps
            for r in range(most_lines):
                for tap in range(side):
                    at = min(first_tap + 2 * r, side - 1) * side + side - 1 - tap
                    held[r * side + tap] = load(weights + at * lanes, lanes)
            for w in range(open_columns):
                totals[w] = zero
            source, target = channel, leftmost * channels + channel
            while target < length:
                for r in range(most_lines):
                    if lowest <= r < stop and source < row_stride:
                        value = load(dy + r * row_stride + source, lanes)
                        for tap in range(side):
                            totals[tap] = fma(value, held[r * side + tap], totals[tap])
                source += channels
                for _ in range(2):
                    if np.uint64(target) < np.uint64(length):
                        store(dx + target, totals[0])
                    target += channels
                    _shift(totals, open_columns, zero)
                prefetch(upcoming)
                upcoming += 2 * lanes

    return _for_each(spread)


@functools.cache
def row_correlator(side: int, stride: int, lanes: int) -> Callable[..., None]:
    """Adds the rows' share of the weight gradient to `data.sums`."""
    taps, open_windows = side * side, (side - 1) // stride + 1
    at_once = side if taps + open_windows < host.VECTOR_REGISTERS else 1

    @inlined
    def correlate(row: int, rows: RowGeometry, data: CorrelationOperands) -> None:
        lines, channels, row_stride = local(data.x, side), rows.channels, rows.width * rows.channels
        upcoming, zero = _find_lines(lines, side, data.x, rows, row), zeros(data.x, lanes)
        totals, upstream = local(zero, taps), local(zero, open_windows)
        dy = data.dy + row * rows.output_width * channels
        upcoming_dy = dy + rows.output_width * channels
        for slot in range(0, channels, lanes):
            channel = min(slot, channels - lanes)
            for top in range(0, side, at_once):
                for tap in range(at_once * side):
                    totals[tap] = zero
                for w in range(open_windows):
                    upstream[w] = zero
                source = (side - open_windows * stride - rows.left) * channels + channel
                for newest in range(rows.output_width + open_windows - 1):
                    inside = newest < rows.output_width
                    _shift(upstream, open_windows, load(dy + newest * channels + channel, lanes) if inside else zero)
                    for tap in range(side - stride, side):
                        if np.uint64(source) < np.uint64(row_stride):
                            for r in range(at_once):
                                value = load(lines[top + r] + source, lanes)
                                for w in range(open_windows):
                                    if tap >= w * stride:
                                        at = r * side + tap - w * stride
                                        totals[at] = fma(value, upstream[w], totals[at])
                        source += channels
                    if top == 0 and inside:
                        for part in range(0, stride * stride * lanes, 2 * lanes):
                            prefetch(upcoming + part)
                        prefetch(upcoming_dy)
                        upcoming += stride * stride * lanes
                        upcoming_dy += lanes
                sums = data.sums + (slot * taps + top * side * lanes)
                for tap in range(at_once * side):
                    store(sums + tap * lanes, load(sums + tap * lanes, lanes) + totals[tap])

    return _for_each(correlate)
