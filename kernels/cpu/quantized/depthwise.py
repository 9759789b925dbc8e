"""Depthwise integer convolution, channels last.

A block is as many channels as a vector has bytes, and its taps are multiplied two at a time. Interleaving their bytes
gives four vectors of int16 pairs, the quarters. The sums stay in the quarters' order of channels until they are stored.
"""

import functools
import math
from typing import Any, NamedTuple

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
from .microkernel import dot_of, pair_instruction
from .terms import ROUNDER, Bytes, Output, bytes_of, finisher, limits_of, plan_output, zero_of

FEWEST_CHANNELS = 4
USUAL_TAPS = 9  # the loop over so many is unrolled
_ROUNDER_BITS = int(np.float32(ROUNDER).view(np.int32))


class Windows(NamedTuple):
    """A row of the result is divided into spans, within each of which the same taps lie in the padding."""

    channels: int
    image_size: int
    height: int  # the rows of an image of the result, along all its axes but the last
    width: int
    stride: int  # between the windows of a row
    taps: int
    lines: Any  # by row and tap: where the line under the tap starts in the image, or -1 in the padding
    edges: Any  # the first column of each span, and then the width
    columns: Any  # by span and tap: where the tap of its first window is in the line, or -1
    spans: int
    padding: Any  # zero points, for the length of a span
    offsets: Any  # scratch, by span and tap: from the input's start


def _quarters(block: int) -> np.ndarray:
    """The channel of each lane, as x86 interleaves. Of 16, the quarters start with 0, 1, 8 and 9, and step by 2."""
    return np.arange(block).reshape(-1, 2, min(block, 16) // 4, 2).transpose(1, 3, 0, 2).reshape(4, -1)


@task
def _pack_taps(begin: int, end: int, w: Bytes, packed: Any, order: Any, block: int, channels: int, taps: int) -> None:
    """An item is a block: a row of the sums of its weights, and a row for each pair. The last block is moved back."""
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
def _list_offsets(windows: Windows, row: int, to_padding: int) -> None:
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
    def add_pair(sums: Any, first: Any, second: Any, weights: Any) -> None:
        a, b = reinterpret(load(first, block) ^ flip, np.uint16), reinterpret(load(second, block) ^ flip, np.uint16)
        for q in range(4):
            both = low_half(a, b) if q < 2 else high_half(a, b)
            pairs = reinterpret(both >> 8 if q % 2 else both & 255, np.int32)
            sums[q] = dot(sums[q], pairs, load(weights + q * lanes, lanes))

    @inlined
    def put(sums: Any, output: Output, multipliers: Any, limits: Any, at: int) -> None:
        if output.requantizes:
            # Positive floats are ordered as their bits are, and integers are clamped in fewer instructions.
            low, high, zero = _ROUNDER_BITS + np.int32(limits[0]), _ROUNDER_BITS + np.int32(limits[1]), limits[2]
            for q in range(4):
                real = convert(sums[q], np.float32) * load(multipliers + q * lanes, lanes)
                sums[q] = at_most(at_least(reinterpret(real + ROUNDER, np.int32), low), high)
            first, second = joined(sums[0], sums[1]), joined(sums[2], sums[3])
            store(output.y.data + at, low_bytes(reinterpret(first, np.uint8), reinterpret(second, np.uint8)) + zero)
        else:
            store(
                pointer_to(output.y.data, np.int32) + at, in_order(joined(sums[0], sums[1]), joined(sums[2], sums[3]))
            )

    @task
    def depthwise_integers(begin: int, end: int, x: Bytes, packed: Any, windows: Windows, output: Output) -> None:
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
                    source, at = (
                        opaque(x.data + ((first - edge) * windows.stride + channel)),
                        first * channels + channel,
                    )
                    while at < stop * channels:
                        for q in range(4):
                            sums[q] = load(start + q * lanes, lanes)
                        for p in range(pairs):
                            one, other = source + offsets[2 * p], source + offsets[min(2 * p + 1, taps - 1)]
                            add_pair(sums, one, other, weights + (1 + p) * block)
                        put(sums, output, multipliers, limits, at)
                        source, at = opaque(source + windows.stride), opaque(at + channels)

    return depthwise_integers


def _windows(call: Call, x: Bytes, channels: int) -> tuple[Step, Windows]:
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
    room = spans * taps.shape[1] + host.CACHE_LINE  # which keeps two threads off one line
    offsets = Buffer(call.workspace(call.threads * room, np.int64), np.int64, per_thread=room)
    sizes = channels, image_size, len(lines), len(columns), stride, taps.shape[1]
    return fill, Windows(*sizes, lines, edges, columns[edges[:-1]], spans, padding, offsets)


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
