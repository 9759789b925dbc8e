"""Depthwise integer convolution, channels last.

A *block* is as many channels as a vector has bytes. Its taps are multiplied two at a time, by the instruction that adds
the products of a pair of int16s. Pairing the bytes of two pixels makes four vectors, the *quarters*, which share out
the channels. The sums stay in the quarters' order of channels until they are stored.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from opframe.runtime.call import Call
from opframe.schema.size import ceil_div
from opframe.schema.tensor import c_strides

from ...rules.quantizing import slots_of
from ..native import host
from ..native.frontend import inlined
from ..native.simd import (
    address_of,
    at_least,
    at_most,
    convert,
    load,
    local,
    opaque,
    pointer_to,
    reinterpret,
    shuffler,
    store,
)
from ..native.tasks import Buffer, Step, Task, task
from ..native.threads import Program
from ..native.values import Pointer
from ..product.sharing import thread_scratch
from .microkernel import dot_of, pair_instruction
from .terms import ROUNDER, Bytes, IntegerOutput, Limits, bytes_of, finisher, limits_of, plan_output, zero_of

FEWEST_CHANNELS = 4
USUAL_TAPS = 9  # a kernel of so many taps gets a task of its own, with that loop unrolled
_ROUNDER_BITS = int(np.float32(ROUNDER).view(np.int32))


class WindowTables(NamedTuple):
    """Where the taps of each window are in the input.

    A row of the result is divided into *spans*, within each of which the same taps lie in the padding. With 3 taps and
    a pad of 1, the spans are the first column, the middle and the last column.
    """

    channels: int
    image_size: int
    height: int  # the rows of an image of the result, along all its axes but the last
    width: int
    stride: int  # between the windows of a row
    taps: int
    lines: Pointer  # by row and tap: where the line under the tap starts in the image, or -1 in the padding
    edges: Pointer  # the first column of each span, and then the width
    columns: Pointer  # by span and tap: where the tap of its first window is in the line, or -1
    spans: int
    padding: Pointer  # copies of the input's zero point, as many as a span reads
    offsets: Pointer  # scratch, by span and tap: the offset in the input, for the current row


def _quarters(block: int) -> np.ndarray:
    """Returns the channel in each lane of each quarter, in the order in which x86's unpacking instructions leave them.

    For 16 channels that is [0, 2, 4, 6], [1, 3, 5, 7], [8, 10, 12, 14] and [9, 11, 13, 15].
    """
    return np.arange(block).reshape(-1, 2, min(block, 16) // 4, 2).transpose(1, 3, 0, 2).reshape(4, -1)


@task
def _pack_taps(
    begin: int, end: int, w: Bytes, packed: Pointer, order: Pointer, block: int, channels: int, taps: int
) -> None:
    """An item is a block. It gets a row with the sums of its weights, and then a row for each pair of taps."""
    rows = 1 + ceil_div(taps, 2)
    for item in range(begin, end):
        for i in range(block):
            channel, target = min(item * block, channels - block) + order[i], packed + (item * rows * block + i)
            target[0] = target[(rows - 1) * block] = 0
            for tap in range(taps):
                value = (np.int64(w.data[channel * taps + tap]) ^ w.flip) - zero_of(w, channel)
                pointer_to(target + (1 + tap // 2) * block, np.int16)[tap % 2] = value
                target[0] += value


@task
def _fill_padding(begin: int, end: int, padding: Bytes) -> None:
    value = zero_of(padding, 0) ^ padding.flip
    for i in range(begin, end):
        padding.data[i] = value


@inlined
def _list_offsets(windows: WindowTables, row: int, to_padding: int) -> None:
    image, lines = row // windows.height * windows.image_size, windows.lines + row % windows.height * windows.taps
    for span in range(windows.spans):
        for tap in range(windows.taps):
            line, column = lines[tap], windows.columns[span * windows.taps + tap]
            windows.offsets[span * windows.taps + tap] = to_padding if min(line, column) < 0 else image + line + column


@functools.cache
def _convolve_task(block: int, flip: int, fixed_taps: int) -> Task:
    lanes, quarters, back = block // 4, _quarters(block), np.argsort(_quarters(block).ravel())
    dot, (bias_at, multipliers_at, _) = dot_of(2, pair_instruction(lanes)), finisher(block)
    low_half, high_half = (shuffler(np.add.outer(quarters[q] // 2, [0, block // 2]).ravel().tolist()) for q in (0, 2))
    reordered, in_order = shuffler(quarters.ravel().tolist()), shuffler(back.tolist())
    joined, low_bytes = shuffler(range(2 * lanes)), shuffler((4 * back).tolist())

    @inlined
    def add_pair(sums: Pointer, first: Pointer, second: Pointer, weights: Pointer) -> None:
        a, b = reinterpret(load(first, block) ^ flip, np.uint16), reinterpret(load(second, block) ^ flip, np.uint16)
        for q in range(4):
            both = low_half(a, b) if q < 2 else high_half(a, b)
            pairs = reinterpret(both >> 8 if q % 2 else both & 255, np.int32)
            sums[q] = dot(sums[q], pairs, load(weights + q * lanes, lanes))

    @inlined
    def put(sums: Pointer, output: IntegerOutput, multipliers: Pointer, limits: Limits, at: int) -> None:
        if output.requantizes:
            # Positive floats are ordered as their bits are, and integers are clamped in fewer instructions.
            low, high, zero = _ROUNDER_BITS + np.int32(limits[0]), _ROUNDER_BITS + np.int32(limits[1]), limits[2]
            for q in range(4):
                real = convert(sums[q], np.float32) * load(multipliers + q * lanes, lanes)
                sums[q] = at_most(at_least(reinterpret(real + ROUNDER, np.int32), low), high)
            first, second = joined(sums[0], sums[1]), joined(sums[2], sums[3])
            store(output.y.data + at, low_bytes(reinterpret(first, np.uint8), reinterpret(second, np.uint8)) + zero)
        else:
            first, second = joined(sums[0], sums[1]), joined(sums[2], sums[3])
            store(pointer_to(output.y.data, np.int32) + at, in_order(first, second))

    @task
    def depthwise_integers(
        begin: int, end: int, x: Bytes, packed: Pointer, windows: WindowTables, output: IntegerOutput
    ) -> None:
        """An item is a pixel of the result."""
        channels, width, taps = windows.channels, windows.width, fixed_taps if fixed_taps else windows.taps
        sums, start, multipliers = local(load(packed, lanes), 4), local(np.int32, block), local(np.float32, block)
        limits, zero, pairs = limits_of(output), zero_of(x, 0), ceil_div(taps, 2)
        for row in range(begin // width, ceil_div(end, width)):
            _list_offsets(windows, row, address_of(windows.padding) - address_of(x.data))
            for slot in range(0, channels, block):
                channel, weights = min(slot, channels - block), packed + slot * (1 + pairs)
                bias, factors = bias_at(output, channel), multipliers_at(output, channel)
                store(start, reordered(bias, bias) - load(weights, block) * zero)
                store(multipliers, reordered(factors, factors))
                for span in range(windows.spans):
                    edge, offsets = row * width + windows.edges[span], windows.offsets + span * taps
                    first, stop = max(edge, begin), min(row * width + windows.edges[span + 1], end)
                    source = opaque(x.data + ((first - edge) * windows.stride + channel))
                    at = first * channels + channel
                    while at < stop * channels:
                        for q in range(4):
                            sums[q] = load(start + q * lanes, lanes)
                        for p in range(pairs):
                            one, other = source + offsets[2 * p], source + offsets[min(2 * p + 1, taps - 1)]
                            add_pair(sums, one, other, weights + (1 + p) * block)
                        put(sums, output, multipliers, limits, at)
                        source, at = opaque(source + windows.stride), opaque(at + channels)

    return depthwise_integers


def _windows(call: Call, x: Bytes, channels: int) -> tuple[Step, WindowTables]:
    """Returns a step that fills the padding, and the tables of the windows."""
    w = call.window
    image_size, *strides, _ = c_strides((1, *w.size, channels))
    taps, by_axis = np.indices(w.kernel).reshape(len(strides), -1), []
    for axis, stride in enumerate(strides):
        places = np.add.outer(np.arange(w.output[axis]) * w.stride[axis], taps[axis] * w.dilation[axis])
        places -= w.pad_begin[axis]
        by_axis.append(np.where((places >= 0) & (places < w.size[axis]), places * stride, -1))
    *outer, columns = by_axis
    lines = np.zeros_like(columns[:1])
    for places in outer:
        lines = np.where(np.minimum(lines[:, None], places) < 0, -1, lines[:, None] + places).reshape(-1, taps.shape[1])
    edges = np.r_[0, 1 + np.flatnonzero(np.diff(columns < 0, axis=0).any(1)), len(columns)]
    stride, spans = w.stride[-1] * channels, len(edges) - 1
    length = (int(np.diff(edges).max()) - 1) * stride + channels
    padding = Buffer(call.workspace(length, np.uint8), np.uint8)
    fill = Step(_fill_padding, length, x._replace(data=padding))
    return fill, WindowTables(
        channels=channels,
        image_size=image_size,
        height=len(lines),
        width=len(columns),
        stride=stride,
        taps=taps.shape[1],
        lines=lines,
        edges=edges,
        columns=columns[edges[:-1]],
        spans=spans,
        padding=padding,
        offsets=thread_scratch(call, spans * taps.shape[1], np.int64),
    )


def depthwise_steps(call: Call) -> list[Step]:
    slots, (*pixels, channels), taps = slots_of(call), call.outputs[0].shape, math.prod(call.window.kernel)
    block = min(host.VECTOR_BYTES, 1 << channels.bit_length() - 1)
    blocks, weights = ceil_div(channels, block), bytes_of(call, slots.w, slots.w_zero_point, at=(0, 1))
    pack = Step(_pack_taps, blocks, weights, Buffer(2, np.int32), _quarters(block).ravel(), block, channels, taps)
    size = blocks * (1 + ceil_div(taps, 2)) * block
    packed = call.packed((slots.w, slots.w_zero_point), size, np.int32, Program([pack], 1), "depthwise")
    x, count = bytes_of(call, slots.x, slots.x_zero_point), math.prod(pixels)
    convolve = _convolve_task(block, x.flip, taps if taps == USUAL_TAPS else 0)
    fill, windows = _windows(call, x, channels)
    arguments = x, Buffer(packed, np.int32), windows, plan_output(call, channels)
    return [fill, Step(convolve, count, *arguments, flops=count * channels * taps)]
