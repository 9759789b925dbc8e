"""3 x 3 integer convolution by Winograd's F(2 x 2, 3 x 3): 16 multiplications in place of 36, and still exact.

The filter's transform has halves, so it is doubled on both axes, and the result is four times the sum. Transformed
values fit int16. What wraps in int32 on the way cancels, as long as the fourfold sum itself fits.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from opframe.runtime.call import Call
from opframe.schema.size import ceil_div

from ...rules.quantizing import slots_of
from ..convolution.padding import padded_images
from ..native.frontend import inlined, outlined
from ..native.simd import convert, load, local, pointer_to, store, zeros
from ..native.tasks import Buffer, Step, Task, task
from ..native.threads import Program
from ..product.grids import OFFSET_LANES, grid, list_offsets
from ..product.microkernel import invoke
from ..product.staging import Blocking, locate, plan_blocking, plan_staging, prefetch_stride
from . import microkernel
from .microkernel import Method, Strip, strip_step
from .terms import Bytes, Output, bytes_of, finisher, limits_of, plan_output, zero_of

POINTS = 16  # of a transformed tile, each with a product of its own
LANES = 16  # of int16, in the input's transform
MOST_CHANNELS = (2**31 - 1) // (4 * 9 * 255 * 255)
MOST_TILES = 32  # of an item, whose sums lie on the stack
OFFSET_ROOM = MOST_TILES + OFFSET_LANES
LEAST_SIDE = 5  # under it, half-empty tiles and the larger weights cost what is saved


class Source(NamedTuple):
    x: Bytes
    tiles: Any  # a grid
    line: int
    channels: int
    words: int  # of one point
    staged: Any
    row_stride: int


class Target(NamedTuple):
    height: int
    width: int
    filters: int
    row_stride: int


@inlined
def _transform_filter(values: Any, step: int) -> None:
    """Three values become four."""
    a, b, c = values[0], values[step], values[2 * step]
    values[0], values[step], values[2 * step], values[3 * step] = 2 * a, a + b + c, a - b + c, 2 * c


@inlined
def _transform_input(values: Any, step: int) -> None:
    a, b, c, d = values[0], values[step], values[2 * step], values[3 * step]
    values[0], values[step], values[2 * step], values[3 * step] = a - c, b + c, c - b, b - d


@inlined
def _transform_sums(values: Any, step: int) -> None:
    """Four values become two."""
    a, b, c, d = values[0], values[step], values[2 * step], values[3 * step]
    values[0], values[step] = a + b + c, b - c - d


@task
def _pack_filters(begin: int, end: int, w: Bytes, packed: Any, filters: int, channels: int, width: int) -> None:
    """An item is a panel, which lies as [point][word][filter]."""
    values, depth = local(np.int64, POINTS), channels + channels % 2
    for panel in range(begin, end):
        for column in range(width):
            index = panel * width + column
            target = packed + (panel * POINTS * depth * width + 2 * column)
            for channel in range(depth):
                for tap in range(9):
                    value = 0
                    if index < filters and channel < channels:
                        value = (np.int64(w.data[(index * 9 + tap) * channels + channel]) ^ w.flip) - zero_of(w, index)
                    values[tap // 3 * 4 + tap % 3] = value
                for row in range(3):
                    _transform_filter(values + 4 * row, 1)
                for i in range(4):
                    _transform_filter(values + i, 4)
                for point in range(POINTS):
                    target[(point * depth + (channel & -2)) * width + (channel & 1)] = values[point]


@outlined
def _stage(source: Source, top: int, tiles: int) -> None:
    offsets, values = local(np.int64, OFFSET_ROOM), local(zeros(np.int16, LANES), POINTS)
    list_offsets(source.tiles, top, tiles, offsets)
    channels, zero = source.channels, zero_of(source.x, 0)
    for tile in range(tiles):
        for start in range(0, channels, LANES):
            channel = min(start, channels - LANES)
            corner = source.x.data + (offsets[tile] + channel)
            for row in range(4):
                for i in range(4):
                    pixel = load(corner + (row * source.line + i * channels), LANES)
                    values[4 * row + i] = convert(pixel ^ source.x.flip, np.int16)
                _transform_input(values + 4 * row, 1)
            for i in range(4):
                _transform_input(values + i, 4)
            values[5] -= 4 * zero  # every other point is a difference, in which the zero point cancels
            target = pointer_to(source.staged + tile * source.row_stride, np.int16) + channel
            for point in range(POINTS):
                store(target + 2 * point * source.words, values[point])


@functools.cache
def _convolve_task(method: Method, vectors: int) -> Task:
    lanes, mr = method.lanes, method.mr(vectors)
    width, sum_room = lanes * vectors, POINTS * MOST_TILES * vectors
    bias_at, multipliers_at, put = finisher(width)

    @outlined
    def finish(sums: Any, top: int, tiles: int, column: int, target: Target, output: Output) -> None:
        bias, multipliers, limits = bias_at(output, column), multipliers_at(output, column), limits_of(output)
        values, count = local(bias, POINTS), min(target.filters - column, width)
        rest, across = divmod(top, (target.width + 1) // 2)
        image, down = divmod(rest, (target.height + 1) // 2)
        y, x = 2 * down, 2 * across
        for tile in range(tiles):
            for i in range(4):
                for row in range(4):
                    values[4 * row + i] = load(sums + ((4 * row + i) * tiles + tile) * width, width)
                _transform_sums(values + i, 4)
            for row in range(2):
                _transform_sums(values + 4 * row, 1)
                for i in range(2):
                    if y + row < target.height and x + i < target.width:
                        at = ((image * target.height + y + row) * target.width + x + i) * target.row_stride + column
                        put((values[4 * row + i] >> 2) + bias, output, multipliers, limits, at, count)
            x += 2
            if x >= target.width:
                x, y = 0, y + 2
                if y >= target.height:
                    y, image = 0, image + 1

    @task
    def winograd_integers(
        begin: int,
        end: int,
        source: Source,
        packed: Any,
        routine: int,
        target: Target,
        output: Output,
        blocking: Blocking,
    ) -> None:
        sums = pointer_to(local(zeros(np.int32, lanes), sum_room), np.int32)  # aligned as its vectors
        nothing, words, staged = local(np.int32, width), source.words, -1
        store(nothing, zeros(np.int32, width))
        for item in range(begin, end):
            _, top, tiles, first, stop = locate(item, blocking)
            if staged != top:
                staged = top
                _stage(source, top, tiles)
            ahead_stride = prefetch_stride(tiles, mr, width)
            for panel in range(first, stop):
                for point in range(POINTS):
                    block, left = packed + (panel * POINTS + point) * words * width, source.staged + point * words
                    ahead, own = pointer_to(block + words * width, np.uint8), sums + point * tiles * width
                    invoke(
                        routine,
                        0,
                        tiles,
                        Strip(left, source.row_stride, words, block, nothing, 0, own, ahead, ahead_stride),
                    )
                finish(sums, top, tiles, panel * width, target, output)

    return winograd_integers


def suits_winograd(call: Call, weights: Any) -> bool:
    """VNNI multiplies bytes at least twice as fast as int16s, which leaves nothing to gain."""
    w = call.window
    is_plain = w.kernel == (3, 3) and w.stride == w.dilation == (1, 1) and call.attrs["group"] == 1
    fits = LANES <= weights.shape[-1] <= MOST_CHANNELS and min(w.output) >= LEAST_SIDE and call.outputs[0].size
    return bool(is_plain and fits and microkernel.METHOD.per_word == 2)


def winograd_steps(call: Call, padding: Buffer | None) -> list[Step]:
    method, slots, window = microkernel.METHOD, slots_of(call), call.window
    shape, (batch, height, width, filters) = call.inputs[slots.x].shape, call.outputs[0].shape
    channels, words, vectors = shape[-1], ceil_div(shape[-1], 2), method.vectors_for(filters)
    ends = [end + size % 2 for end, size in zip(window.pad_end, window.output)]
    images = padded_images(call, Buffer(slots.x, np.uint8), shape, window.pad_begin, ends, padding)
    down, across, line = ceil_div(height, 2), ceil_div(width, 2), images.strides[0]
    tile = method.mr(vectors), vectors * method.lanes
    blocking = plan_blocking(call, (1, batch * down * across, filters), tile, POINTS * words, MOST_TILES)

    size = blocking.panels * POINTS * words * tile[1]
    arguments = bytes_of(call, slots.w, slots.w_zero_point, at=(0, 1)), Buffer(2, np.int16), filters, channels, tile[1]
    pack = Program([Step(_pack_filters, blocking.panels, *arguments, bytes=64 * size)], call.threads)
    packed = Buffer(call.packed((slots.w, slots.w_zero_point), size, np.int32, pack, ("winograd", tile)), np.int32)

    x = bytes_of(call, slots.x, slots.x_zero_point, at=(images.buffer.slot, slots.x_zero_point))
    tiles = grid([(batch, images.image_stride), (down, 2 * line), (across, 2 * channels)])
    source = Source(x, tiles, line, channels, words, *plan_staging(call, blocking, POINTS * words))
    target, output = Target(height, width, filters, call._output_rows.row_stride), plan_output(call, filters)
    operands = source, packed, strip_step(method, vectors).entry, target, output, blocking
    return [
        *images.steps,
        Step(_convolve_task(method, vectors), blocking.items, *operands, flops=2 * blocking.rows * size),
    ]
