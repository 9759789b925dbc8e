"""The tasks of convolutions whose groups are too narrow for the product's microkernel.

A vector holds neighbouring channels, of as many groups as fit, and is taken in *quads* of four lanes. A quad of inputs
meets a quad of outputs in a 4 x 4 matrix of weights, which is multiplied by its four diagonals:

    sums[d][i] += x[i] * weight(output i ^ d, input i)        y[i] = sum over d of sums[d][i ^ d]

So no lane is idle, no inserted zero is multiplied, and lanes are exchanged only once, after all the taps. Pixels are
read through a list of addresses, in which padding is a pixel of zeros. XNNPACK calls that an indirection buffer.

The *source* is the image that is read and the *target* the one that is written, so a gradient exchanges X and Y.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from llvmlite import ir
from numba import types

from opframe.schema.size import ceil_div

from ..native.frontend import inlined
from ..native.simd import (
    I64,
    Emit,
    Emitter,
    VectorType,
    address_of,
    at_least,
    at_most,
    convert,
    fma,
    indices,
    iota,
    lane,
    load,
    local,
    opaque,
    pointer_to,
    prefetch,
    primitive,
    select,
    shuffler,
    store,
    zeros,
)
from ..native.tasks import Task, task
from ..native.values import Pointer, Vector
from ..product.epilogue import ChannelEpilogue, apply_rule
from ..product.sharing import share, share_of_rows

QUAD = 4
ROWS = 3  # a tile has so many pixels: 3 x 4 sums, 3 inputs and a weight fill 16 registers
MOST_PIXELS, MOST_TAPS = 48, 123  # the addresses of an item lie on the stack
LISTED = 4  # so many addresses are computed in one vector
ROOM = MOST_PIXELS + 2 * LISTED
ADDRESSES, SUMS = ROOM * MOST_TAPS, ROWS * QUAD
AHEAD = 32  # so many channels are prefetched ahead, as the hardware does not follow a pass from pixel to pixel

# A phase is DOWN x ACROSS target pixels that meet the same TAPS taps, from FIRST_TAP on. Its first pixel is at the
# offset CORNER. A convolution has one phase, and an input gradient one for each position within the stride.
DOWN, ACROSS, CORNER, FIRST_TAP, TAPS, PHASE_WORDS = range(6)


class Lattice(NamedTuple):
    """A lattice says which source pixels each target pixel meets. The sizes are those of the source."""

    batch: int
    height: int
    width: int
    channels: int
    source_strides: tuple[int, ...]  # in pixels, down and across, between neighbouring targets of a phase
    target_strides: tuple[int, ...]  # in elements, between images, and between a phase's rows and its columns
    phases: Pointer  # a row of PHASE_WORDS for each
    phase_count: int
    taps: Pointer  # the row and the column of the source that each tap meets at a phase's first target
    padding: Pointer  # a pixel of zeros


class NarrowBlocking(NamedTuple):
    """An item is a block of pixels by a span of the target's channels."""

    channels: int
    blocks: int
    spans: int


@inlined
def _list_block(
    x: Pointer, lattice: Lattice, phase: Pointer, blocks: int, block: int, sources: Pointer, targets: Pointer
) -> int:
    """Lists a block's pixels, and returns their number.

    `targets[p]` gets the offset of pixel p, and `sources[tap * ROOM + p]` the address of the pixel under that tap.
    Valid addresses follow the last, so that a whole tile can be read.
    """
    pixels = lattice.batch * phase[DOWN] * phase[ACROSS]
    first, count = share_of_rows(pixels, ROWS, blocks, block)
    (down, across), done = lattice.source_strides, 0
    ramp = convert(iota(LISTED), np.int64)
    pixel_bytes = address_of(x + lattice.channels) - address_of(x)
    column_ramp, byte_ramp = ramp * across, ramp * (across * pixel_bytes)
    image_stride, row_stride, pixel_stride = lattice.target_strides
    while done < count:
        line, column = divmod(first + done, phase[ACROSS])
        image, row = divmod(line, phase[DOWN])
        length = min(phase[ACROSS] - column, count - done)
        offsets = ramp * pixel_stride + (
            phase[CORNER] + image * image_stride + row * row_stride + column * pixel_stride
        )
        for at in range(done, done + length, LISTED):
            store(targets + at, offsets)
            offsets += LISTED * pixel_stride
        for tap in range(phase[TAPS]):
            corner = lattice.taps + 2 * (phase[FIRST_TAP] + tap)
            top, left = row * down + corner[0], column * across + corner[1]
            width, columns = lattice.width if 0 <= top < lattice.height else 0, column_ramp + left
            addresses = byte_ramp + (
                address_of(x) + ((image * lattice.height + top) * lattice.width + left) * pixel_bytes
            )
            at = done
            while at < done + length + ROWS - 1:
                inside = (columns >= 0) & (columns < width)
                store(sources + (tap * ROOM + at), select(inside, addresses, address_of(lattice.padding)))
                columns, addresses = columns + LISTED * across, addresses + LISTED * across * pixel_bytes
                at = opaque(at + LISTED)
        done += length
    return count


@inlined
def _span(blocking: NarrowBlocking, index: int, lanes: int) -> tuple[int, int]:
    """Returns the first channel of a span and its stop.

    The last span also takes the channels that fill no vector, since their vector is moved back over the one before.
    """
    first, stop = share(blocking.channels // lanes, blocking.spans, index)
    return first * lanes, stop * lanes if index + 1 < blocking.spans else blocking.channels


def _quad_loader(lanes: int, width: int) -> Callable[[Pointer], Vector]:
    """Returns `load_quads(pointer)`, which repeats one quad of each group of `width` channels over that group's lanes.

    With 16 lanes and groups of 8, it loads the elements 0 1 2 3 0 1 2 3 8 9 10 11 8 9 10 11.
    """

    @primitive
    def load_quads(pointer: types.CPointer) -> tuple[VectorType, Emitter]:
        run = lanes if width == QUAD else QUAD

        def emit(e: Emit, p: ir.Value) -> ir.Value:
            starts = (e.builder.gep(p, [I64(at // width * width)]) for at in range(0, lanes, run))
            parts = [e.builder.load(e.address(start, VectorType(pointer.dtype, run)), align=4) for start in starts]
            while len(parts) > 1:
                order = indices(range(2 * parts[0].type.count))
                parts = [e.builder.shuffle_vector(a, b, order) for a, b in zip(parts[::2], parts[1::2])]
            return parts[0]

        return VectorType(pointer.dtype, lanes), emit

    return load_quads


@functools.cache
def _tile(lanes: int, width: int) -> tuple[Callable[..., None], Callable[..., Vector], Callable[..., None]]:
    load_quads = _quad_loader(lanes, width)
    swap_1, swap_2 = (shuffler([i ^ d for i in range(lanes)]) for d in (1, 2))

    @inlined
    def multiply(sums: Pointer, sources: Pointer, stride: int, at: int, diagonals: Pointer) -> None:
        """Adds the quads from the element `at` of ROWS pixels, whose addresses are `stride` apart."""
        inputs = local(zeros(diagonals, lanes), ROWS)
        for r in range(ROWS):
            inputs[r] = load_quads(pointer_to(sources[r * stride], diagonals) + at)
        for d in range(QUAD):
            diagonal = load(diagonals + d * lanes, lanes)
            for r in range(ROWS):
                sums[r * QUAD + d] = fma(inputs[r], diagonal, sums[r * QUAD + d])

    @inlined
    def join(sums: Pointer) -> Vector:
        """Returns the outputs of a pixel from the sums of its four diagonals."""
        low, high = sums[0] + swap_1(sums[1], sums[1]), sums[2] + swap_1(sums[3], sums[3])
        return low + swap_2(high, high)

    @inlined
    def spread(vector: Vector, diagonals: Pointer) -> None:
        """This is the adjoint of `join`."""
        high = swap_2(vector, vector)
        store(diagonals, vector)
        store(diagonals + lanes, swap_1(vector, vector))
        store(diagonals + 2 * lanes, high)
        store(diagonals + 3 * lanes, swap_1(high, high))

    return multiply, join, spread


@functools.cache
def grouped_task(lanes: int, width: int) -> Task:
    """Convolves groups of `width` inputs and as many outputs. Weights lie as [vector][tap][quad][diagonal][lane]."""
    multiply, join, _ = _tile(lanes, width)

    @inlined
    def convolve(sources: Pointer, taps: int, channel: int, weights: Pointer, sums: Pointer) -> None:
        group = channel // width * width
        for i in range(SUMS):
            sums[i] = zeros(weights, lanes)
        end = weights + taps * width * lanes
        while address_of(weights) != address_of(end):
            for r in range(ROWS):
                prefetch(pointer_to(sources[r], weights) + group + AHEAD)
            for at in range(0, width, QUAD):
                multiply(sums, sources, 1, group + at, weights + at * lanes)
            sources, weights = sources + ROOM, opaque(weights + width * lanes)

    @task
    def narrow_groups(
        begin: int,
        end: int,
        x: Pointer,
        w: Pointer,
        y: Pointer,
        lattice: Lattice,
        blocking: NarrowBlocking,
        taps: int,
        epilogue: ChannelEpilogue,
    ) -> None:
        sources, targets, sums = local(np.int64, ADDRESSES), local(np.int64, ROOM), local(zeros(x, lanes), SUMS)
        for item in range(begin, end):
            block, index = divmod(item, blocking.spans)
            start, stop = _span(blocking, index, lanes)
            for number in range(lattice.phase_count):
                phase = lattice.phases + number * PHASE_WORDS
                count = _list_block(x, lattice, phase, blocking.blocks, block, sources, targets)
                for slot in range(start, stop, lanes):
                    channel, weights = min(slot, stop - lanes), w + (slot * taps + phase[FIRST_TAP] * lanes) * width
                    bias = load(epilogue.bias + channel, lanes) if epilogue.has_bias else zeros(x, lanes)
                    for pixel in range(0, count, ROWS):
                        convolve(sources + pixel, phase[TAPS], channel, weights, sums)
                        for r in range(ROWS):
                            if pixel + r < count:
                                total, at = join(sums + r * QUAD) + bias, targets[pixel + r] + channel
                                if epilogue.has_addend:
                                    total += load(epilogue.addend + at, lanes)
                                prefetch(y + at + AHEAD)
                                store(y + at, at_most(at_least(total, epilogue.low), epilogue.high))
                if count > 0:
                    apply_rule(epilogue.rule, y + (targets[0] + start), count, stop - start, lattice.target_strides[2])

    return narrow_groups


@functools.cache
def thin_task(lanes: int) -> Task:
    """Convolves one group with at most 4 outputs, as in the input gradient of a first layer.

    The quads of a vector take different inputs, and so hold parts of the same four sums.
    """
    multiply, join, _ = _tile(lanes, QUAD)

    @inlined
    def put(total: Vector, target: Pointer, channels: int) -> None:
        quads = pointer_to(local(total, 1), target)
        store(quads, total)
        quad = load(quads, QUAD)
        for at in range(QUAD, lanes, QUAD):
            quad += load(quads + at, QUAD)
        for i in range(QUAD):
            if i < channels:
                target[i] = lane(quad, i)

    @task
    def few_channels(
        begin: int, end: int, x: Pointer, w: Pointer, y: Pointer, lattice: Lattice, blocking: NarrowBlocking
    ) -> None:
        sources, targets, sums = local(np.int64, ADDRESSES), local(np.int64, ROOM), local(zeros(x, lanes), SUMS)
        rows = local(np.int64, ROWS)
        for block in range(begin, end):
            for number in range(lattice.phase_count):
                phase = lattice.phases + number * PHASE_WORDS
                count = _list_block(x, lattice, phase, blocking.blocks, block, sources, targets)
                for pixel in range(0, count, ROWS):
                    for i in range(SUMS):
                        sums[i] = zeros(x, lanes)
                    weights = w + phase[FIRST_TAP] * lattice.channels * QUAD
                    for tap in range(phase[TAPS]):
                        for r in range(ROWS):
                            rows[r] = sources[tap * ROOM + pixel + r]
                        at = 0
                        while at != lattice.channels:
                            multiply(sums, rows, 1, at, weights)
                            at, weights = opaque(at + lanes), weights + QUAD * lanes
                    for r in range(ROWS):
                        if pixel + r < count:
                            put(join(sums + r * QUAD), y + targets[pixel + r], blocking.channels)

    return few_channels


@functools.cache
def correlating_task(lanes: int, width: int, is_grouped: bool = True) -> Task:
    """Computes the weight gradient on the same tile, whose rows are now taps. dY takes the place of the weights.

    An item is a part of the blocks by a span. Each part has sums of its own, which lie as the packed weights do.
    Without groups, as in a first layer, each tap is one quad of inputs, which all the filters meet.
    """
    multiply, _, spread = _tile(lanes, width if is_grouped else max(lanes, 2 * QUAD))
    diagonals_room = MOST_PIXELS * QUAD

    @inlined
    def correlate(
        sources: Pointer, count: int, at: int, diagonals: Pointer, taps: int, totals: Pointer, is_first: bool
    ) -> None:
        sums, end = local(zeros(totals, lanes), SUMS), address_of(sources + count)
        for i in range(SUMS):
            sums[i] = zeros(totals, lanes)
        while address_of(sources) != end:
            prefetch(pointer_to(sources[ROOM], totals) + at + AHEAD)
            multiply(sums, sources, ROOM, at, diagonals)
            sources, diagonals = opaque(sources + 1), diagonals + QUAD * lanes
        for r in range(ROWS):
            if r < taps:
                for d in range(QUAD):
                    total, own = totals + (r * width + d) * lanes, sums[r * QUAD + d]
                    store(total, own if is_first else own + load(total, lanes))

    @task
    def narrow_parts(
        begin: int,
        end: int,
        x: Pointer,
        dy: Pointer,
        partial: Pointer,
        lattice: Lattice,
        blocking: NarrowBlocking,
        parts: int,
    ) -> None:
        sources, targets, taps = local(np.int64, ADDRESSES), local(np.int64, ROOM), lattice.phases[TAPS]
        diagonals = pointer_to(local(zeros(x, lanes), diagonals_room), x)
        for i in range(taps * ROOM, ceil_div(taps, ROWS) * ROWS * ROOM):
            sources[i] = address_of(lattice.padding)
        for item in range(begin, end):
            part, index = divmod(item, blocking.spans)
            (start, stop), (first, stop_block) = _span(blocking, index, lanes), share(blocking.blocks, parts, part)
            for block in range(first, stop_block):
                count = _list_block(x, lattice, lattice.phases, blocking.blocks, block, sources, targets)
                for slot in range(start, stop, lanes):
                    channel = min(slot, stop - lanes)
                    for pixel in range(count):
                        prefetch(dy + (targets[pixel] + channel + AHEAD))
                        spread(load(dy + (targets[pixel] + channel), lanes), diagonals + pixel * QUAD * lanes)
                    group = channel // width * width if is_grouped else 0
                    totals = partial + (part * ceil_div(blocking.channels, lanes) * lanes + slot) * taps * width
                    for tap in range(0, taps, ROWS):
                        for at in range(0, width, QUAD):
                            own, quad = totals + (tap * width + at) * lanes, group + at
                            correlate(sources + tap * ROOM, count, quad, diagonals, taps - tap, own, block == first)

    return narrow_parts


@task
def gather_weights(
    begin: int, end: int, w: Pointer, packed: Pointer, starts: Pointer, order: Pointer, size: int
) -> None:
    """An item is the `size` weights of one vector, which lie at `order` from its start."""
    for vector in range(begin, end):
        source, target = w + starts[vector], packed + vector * size
        for i in range(size):
            target[i] = source[order[i]]


@task
def scatter_sums(
    begin: int, end: int, partial: Pointer, dw: Pointer, starts: Pointer, order: Pointer, sizes: tuple[int, ...]
) -> None:
    """Adds the parts in order, and then undoes `gather_weights`. Vectors that overlap write equal values."""
    size, parts, part_size = sizes
    for vector in range(begin, end):
        source, target = partial + vector * size, dw + starts[vector]
        for part in range(1, parts):
            other = source + part * part_size
            for i in range(size):
                source[i] += other[i]
        for i in range(size):
            target[order[i]] = source[i]
