"""3 x 3 integer convolution by Winograd's F(2 x 2, 3 x 3): 16 multiplications in place of 36, and still exact.

The usual transform of a filter has factors of 1/2, so here it is doubled on both axes, and the result is four times the
sum. Transformed values fit in int16. What wraps round in int32 on the way cancels, as long as the fourfold sum fits.
"""

import functools
from typing import NamedTuple

import numpy as np

from opframe.runtime.call import Call
from opframe.schema.size import ceil_div
from opframe.schema.tensor import ArrayType

from ...rules.quantizing import slots_of
from ..convolution.padding import padded_images
from ..native.frontend import inlined, outlined
from ..native.simd import convert, load, local, pointer_to, store, zeros
from ..native.tasks import Buffer, Step, Task, task
from ..native.threads import Program
from ..native.values import Pointer
from ..product.grids import OFFSET_LANES, grid, list_offsets
from ..product.microkernel import invoke
from . import microkernel
from .blocking import IntegerBlocking, extent_of, plan_blocking, plan_staging, prefetch_stride
from .microkernel import IntegerMethod, IntegerStrip, strip_step
from .terms import Bytes, IntegerOutput, bytes_of, finisher, limits_of, plan_output, zero_of

POINTS = 16  # a transformed tile has so many, and each has a matrix product of its own
LANES = 16  # the input is transformed in vectors of so many int16s
MOST_CHANNELS = (2**31 - 1) // (4 * 9 * 255 * 255)
MOST_TILES = 32  # limits the tiles of an item, whose sums lie on the stack
OFFSET_ROOM = MOST_TILES + OFFSET_LANES
LEAST_SIDE = 5  # in a smaller image, half-empty tiles and the larger weights cost what is saved


class TiledInput(NamedTuple):
    x: Bytes
    tiles: Pointer  # a grid of their corners
    line: int  # the stride between rows of pixels
    channels: int
    words: int  # that the channels of one point take
    staged: Pointer
    row_stride: int  # between staged tiles, in words


class TiledOutput(NamedTuple):
    height: int
    width: int
    filters: int
    row_stride: int  # between pixels


@inlined
def _transform_filter(values: Pointer, stride: int) -> None:
    """Three values become four."""
    a, b, c = values[0], values[stride], values[2 * stride]
    values[0], values[stride], values[2 * stride], values[3 * stride] = 2 * a, a + b + c, a - b + c, 2 * c


@inlined
def _transform_input(values: Pointer, stride: int) -> None:
    a, b, c, d = values[0], values[stride], values[2 * stride], values[3 * stride]
    values[0], values[stride], values[2 * stride], values[3 * stride] = a - c, b + c, c - b, b - d


@inlined
def _transform_sums(values: Pointer, stride: int) -> None:
    """Four values become two."""
    a, b, c, d = values[0], values[stride], values[2 * stride], values[3 * stride]
    values[0], values[stride] = a + b + c, b - c - d


@task
def _pack_filters(begin: int, end: int, w: Bytes, packed: Pointer, filters: int, channels: int, nr: int) -> None:
    """An item is a panel, which lies as [point][word][filter]."""
    values, k_size = local(np.int64, POINTS), channels + channels % 2
    for panel in range(begin, end):
        for column in range(nr):
            index = panel * nr + column
            target = packed + (panel * POINTS * k_size * nr + 2 * column)
            for channel in range(k_size):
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
                    target[(point * k_size + (channel & -2)) * nr + (channel & 1)] = values[point]


@outlined
def _stage(source: TiledInput, top: int, tiles: int) -> None:
    """Transforms some tiles of the input into the scratch, which lies as [tile][point][channel]."""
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
def _convolve_task(method: IntegerMethod, vectors: int) -> Task:
    lanes, mr = method.lanes, method.mr(vectors)
    nr, sum_room = lanes * vectors, POINTS * MOST_TILES * vectors
    bias_at, multipliers_at, put = finisher(nr)

    @outlined
    def finish(sums: Pointer, top: int, tiles: int, column: int, target: TiledOutput, output: IntegerOutput) -> None:
        """Transforms a panel's sums, which lie as [point][tile][filter], back into pixels, and stores those."""
        bias, multipliers, limits = bias_at(output, column), multipliers_at(output, column), limits_of(output)
        values, count = local(bias, POINTS), min(target.filters - column, nr)
        rest, across = divmod(top, (target.width + 1) // 2)
        image, down = divmod(rest, (target.height + 1) // 2)
        y, x = 2 * down, 2 * across
        for tile in range(tiles):
            for i in range(4):
                for row in range(4):
                    values[4 * row + i] = load(sums + ((4 * row + i) * tiles + tile) * nr, nr)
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
        source: TiledInput,
        packed: Pointer,
        routine: int,
        target: TiledOutput,
        output: IntegerOutput,
        blocking: IntegerBlocking,
    ) -> None:
        sums = pointer_to(local(zeros(np.int32, lanes), sum_room), np.int32)  # it is aligned as its vectors are
        nothing, words, staged = local(np.int32, nr), source.words, -1
        store(nothing, zeros(np.int32, nr))
        for item in range(begin, end):
            _, top, tiles, first, stop = extent_of(item, blocking)
            if staged != top:
                staged = top
                _stage(source, top, tiles)
            ahead_stride = prefetch_stride(tiles, mr, nr)
            for panel in range(first, stop):
                for point in range(POINTS):
                    block = packed + (panel * POINTS + point) * words * nr
                    strip = IntegerStrip(
                        left=source.staged + point * words,
                        left_stride=source.row_stride,
                        words=words,
                        panel=block,
                        start=nothing,
                        start_stride=0,
                        sums=sums + point * tiles * nr,
                        ahead=pointer_to(block + words * nr, np.uint8),
                        ahead_stride=ahead_stride,
                        places=block,
                    )
                    invoke(routine, 0, tiles, strip)
                finish(sums, top, tiles, panel * nr, target, output)

    return winograd_integers


def suits_winograd(call: Call, weights: ArrayType) -> bool:
    """It never suits a CPU with VNNI or `sdot`, which multiplies bytes at least twice as fast as int16s."""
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
    down, across, line = ceil_div(height, 2), ceil_div(width, 2), images.strides[1]
    mr, nr, rows = method.mr(vectors), vectors * method.lanes, batch * down * across
    blocking = plan_blocking(call, (1, rows, filters), mr=mr, nr=nr, words=POINTS * words, most_rows=MOST_TILES)

    size = blocking.panels * POINTS * words * nr
    arguments = bytes_of(call, slots.w, slots.w_zero_point, at=(0, 1)), Buffer(2, np.int16), filters, channels, nr
    pack = Program([Step(_pack_filters, blocking.panels, *arguments, bytes=64 * size)], call.threads)
    packed = Buffer(call.packed((slots.w, slots.w_zero_point), size, np.int32, pack, ("winograd", nr)), np.int32)

    x = bytes_of(call, slots.x, slots.x_zero_point, at=(images.buffer.slot, slots.x_zero_point))
    tiles = grid([(batch, images.strides[0]), (down, 2 * line), (across, 2 * channels)])
    source = TiledInput(x, tiles, line, channels, words, *plan_staging(call, blocking, POINTS * words))
    target, output = TiledOutput(height, width, filters, call._output_rows.row_stride), plan_output(call, filters)
    operands = source, packed, strip_step(method, vectors).entry, target, output, blocking
    return [
        *images.steps,
        Step(_convolve_task(method, vectors), blocking.items, *operands, flops=2 * blocking.rows * size),
    ]
