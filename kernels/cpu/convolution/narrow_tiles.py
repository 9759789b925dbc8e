"""The tasks of convolutions whose groups are too narrow for the product's microkernel.

A vector holds neighbouring channels, of as many groups as fit, and is taken in quads of four lanes. A quad of inputs
meets a quad of outputs in a 4 x 4 matrix of weights, which is multiplied by its four diagonals:

    sums[d][i] += x[i] * weight(output i ^ d, input i)        y[i] = sum over d of sums[d][i ^ d]

So no lane is idle, no inserted zero is multiplied, and lanes are exchanged only once, after all the taps. Pixels are
read through a list of addresses, in which padding is a pixel of zeros.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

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
    call_native,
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
from ..product.macrokernel import share

QUAD = 4
ROWS = 3  # 3 x 4 sums, 3 inputs and a weight fill 16 registers
MOST_PIXELS, MOST_TAPS = 48, 123  # the addresses of an item lie on the stack
LISTED = 4  # addresses made at once
ROOM = MOST_PIXELS + 2 * LISTED
ADDRESSES, SUMS = ROOM * MOST_TAPS, ROWS * QUAD
AHEAD = 32  # channels; the hardware does not follow a pass that strides over the pixels

# A phase is a grid of target pixels that meet the same taps. A table has a row of these words for each.
DOWN, ACROSS, CORNER, FIRST_TAP, TAPS, PHASE_WORDS = range(6)


class Lattice(NamedTuple):
    """Which source pixels each target pixel meets. Strides count elements."""

    batch: int
    height: int
    width: int
    channels: int
    steps: tuple[int, ...]  # in source pixels, down and across, between the targets of a phase
    target_strides: tuple[int, ...]  # of an image, and of a phase's rows and columns
    phases: Any
    phase_count: int
    taps: Any  # the row and the column of the source that each tap meets at a phase's first target
    padding: Any  # a pixel of zeros


class Division(NamedTuple):
    """An item is a block of pixels by a span of the target's channels."""

    channels: int
    blocks: int
    spans: int


class Ends(NamedTuple):
    bias: Any
    has_bias: bool
    addend: Any
    has_addend: bool
    low: Any
    high: Any
    rule: Any  # a rule table


@inlined
def _list_block(x: Any, grid: Lattice, phase: Any, blocks: int, block: int, sources: Any, targets: Any) -> int:
    """Lists a block's pixels, and gives their number. The sources past the last can be read, for a whole tile."""
    pixels = grid.batch * phase[DOWN] * phase[ACROSS]
    tiles, (down, across) = ceil_div(pixels, ROWS), grid.steps
    first = share(tiles, blocks, block) * ROWS
    count, done = min(share(tiles, blocks, block + 1) * ROWS, pixels) - first, 0
    ramp = convert(iota(LISTED), np.int64)
    pixel_bytes = address_of(x + grid.channels) - address_of(x)
    column_ramp, byte_ramp = ramp * across, ramp * (across * pixel_bytes)
    image_stride, row_stride, pixel_stride = grid.target_strides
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
            corner = grid.taps + 2 * (phase[FIRST_TAP] + tap)
            top, left = row * down + corner[0], column * across + corner[1]
            width, columns = grid.width if 0 <= top < grid.height else 0, column_ramp + left
            addresses = byte_ramp + (address_of(x) + ((image * grid.height + top) * grid.width + left) * pixel_bytes)
            at = done
            while at < done + length + ROWS - 1:
                inside = (columns >= 0) & (columns < width)
                store(sources + (tap * ROOM + at), select(inside, addresses, address_of(grid.padding)))
                columns, addresses = columns + LISTED * across, addresses + LISTED * across * pixel_bytes
                at = opaque(at + LISTED)
        done += length
    return count


@inlined
def _span(division: Division, index: int, lanes: int) -> tuple[int, int]:
    """The last span takes the channels that fill no vector, since its last vector is moved back over the one before."""
    vectors, spans = division.channels // lanes, division.spans
    stop = share(vectors, spans, index + 1) * lanes if index + 1 < spans else division.channels
    return share(vectors, spans, index) * lanes, stop


def _quad_loader(lanes: int, width: int) -> Callable[..., Any]:
    """`load_quads(pointer)`, which fills the lanes of each group of `width` channels with its quad from `pointer`."""

    @primitive
    def load_quads(pointer: Any) -> tuple[Any, Emitter]:
        run = lanes if width == QUAD else QUAD

        def emit(e: Emit, p: Any) -> Any:
            starts = (e.builder.gep(p, [I64(at // width * width)]) for at in range(0, lanes, run))
            parts = [e.builder.load(e.address(start, VectorType(pointer.dtype, run)), align=4) for start in starts]
            while len(parts) > 1:
                order = indices(range(2 * parts[0].type.count))
                parts = [e.builder.shuffle_vector(a, b, order) for a, b in zip(parts[::2], parts[1::2])]
            return parts[0]

        return VectorType(pointer.dtype, lanes), emit

    return load_quads


@functools.cache
def _tile(lanes: int, width: int) -> tuple[Callable[..., None], Callable[..., Any], Callable[..., None]]:
    load_quads = _quad_loader(lanes, width)
    swap_1, swap_2 = (shuffler([i ^ d for i in range(lanes)]) for d in (1, 2))

    @inlined
    def multiply(sums: Any, sources: Any, stride: int, at: int, diagonals: Any) -> None:
        """Adds the quads from the element `at` of ROWS pixels, whose addresses are `stride` apart."""
        inputs = local(zeros(diagonals, lanes), ROWS)
        for r in range(ROWS):
            inputs[r] = load_quads(pointer_to(sources[r * stride], diagonals) + at)
        for d in range(QUAD):
            diagonal = load(diagonals + d * lanes, lanes)
            for r in range(ROWS):
                sums[r * QUAD + d] = fma(inputs[r], diagonal, sums[r * QUAD + d])

    @inlined
    def join(sums: Any) -> Any:
        low, high = sums[0] + swap_1(sums[1], sums[1]), sums[2] + swap_1(sums[3], sums[3])
        return low + swap_2(high, high)

    @inlined
    def spread(vector: Any, diagonals: Any) -> None:
        """The adjoint of `join`."""
        high = swap_2(vector, vector)
        store(diagonals, vector)
        store(diagonals + lanes, swap_1(vector, vector))
        store(diagonals + 2 * lanes, high)
        store(diagonals + 3 * lanes, swap_1(high, high))

    return multiply, join, spread


@functools.cache
def grouped_task(lanes: int, width: int) -> Task:
    """For groups of `width` inputs and as many outputs. Weights lie as [vector][tap][quad][diagonal][lane]."""
    multiply, join, _ = _tile(lanes, width)

    @inlined
    def convolve(sources: Any, taps: int, channel: int, weights: Any, sums: Any) -> None:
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
        begin: int, end: int, x: Any, w: Any, y: Any, grid: Lattice, division: Division, taps: int, ends: Ends
    ) -> None:
        sources, targets, sums = local(np.int64, ADDRESSES), local(np.int64, ROOM), local(zeros(x, lanes), SUMS)
        for item in range(begin, end):
            block, index = divmod(item, division.spans)
            start, stop = _span(division, index, lanes)
            for number in range(grid.phase_count):
                phase = grid.phases + number * PHASE_WORDS
                count = _list_block(x, grid, phase, division.blocks, block, sources, targets)
                for slot in range(start, stop, lanes):
                    channel, weights = min(slot, stop - lanes), w + (slot * taps + phase[FIRST_TAP] * lanes) * width
                    bias = load(ends.bias + channel, lanes) if ends.has_bias else zeros(x, lanes)
                    for pixel in range(0, count, ROWS):
                        convolve(sources + pixel, phase[TAPS], channel, weights, sums)
                        for r in range(ROWS):
                            if pixel + r < count:
                                total, at = join(sums + r * QUAD) + bias, targets[pixel + r] + channel
                                if ends.has_addend:
                                    total += load(ends.addend + at, lanes)
                                prefetch(y + at + AHEAD)
                                store(y + at, at_most(at_least(total, ends.low), ends.high))
                if ends.rule[0] and count > 0:
                    corner = y + (targets[0] + start)
                    call_native(ends.rule[0], corner, count, stop - start, grid.target_strides[2], ends.rule + 1)

    return narrow_groups


@functools.cache
def thin_task(lanes: int) -> Task:
    """For one group with at most a quad of outputs. The quads of a vector hold parts of the same sums."""
    multiply, join, _ = _tile(lanes, QUAD)

    @inlined
    def put(total: Any, target: Any, channels: int) -> None:
        quads = pointer_to(local(total, 1), target)
        store(quads, total)
        quad = load(quads, QUAD)
        for at in range(QUAD, lanes, QUAD):
            quad += load(quads + at, QUAD)
        for i in range(QUAD):
            if i < channels:
                target[i] = lane(quad, i)

    @task
    def few_channels(begin: int, end: int, x: Any, w: Any, y: Any, grid: Lattice, division: Division) -> None:
        sources, targets, sums = local(np.int64, ADDRESSES), local(np.int64, ROOM), local(zeros(x, lanes), SUMS)
        rows = local(np.int64, ROWS)
        for block in range(begin, end):
            for number in range(grid.phase_count):
                phase = grid.phases + number * PHASE_WORDS
                count = _list_block(x, grid, phase, division.blocks, block, sources, targets)
                for pixel in range(0, count, ROWS):
                    for i in range(SUMS):
                        sums[i] = zeros(x, lanes)
                    weights = w + phase[FIRST_TAP] * grid.channels * QUAD
                    for tap in range(phase[TAPS]):
                        for r in range(ROWS):
                            rows[r] = sources[tap * ROOM + pixel + r]
                        at = 0
                        while at != grid.channels:
                            multiply(sums, rows, 1, at, weights)
                            at, weights = opaque(at + lanes), weights + QUAD * lanes
                    for r in range(ROWS):
                        if pixel + r < count:
                            put(join(sums + r * QUAD), y + targets[pixel + r], division.channels)

    return few_channels


@functools.cache
def correlating_task(lanes: int, width: int, is_grouped: bool = True) -> Task:
    """The weight gradient, on the same tile: its rows are taps, and dY takes the place of the weights.

    An item is a part of the blocks by a span. Each part has sums of its own, which lie as the packed weights do.
    Without groups, a tap is one quad, which all the filters meet.
    """
    multiply, _, spread = _tile(lanes, width if is_grouped else max(lanes, 2 * QUAD))
    diagonals_room = MOST_PIXELS * QUAD

    @inlined
    def correlate(sources: Any, count: int, at: int, diagonals: Any, taps: int, totals: Any, is_first: bool) -> None:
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
        begin: int, end: int, x: Any, dy: Any, partial: Any, grid: Lattice, division: Division, parts: int
    ) -> None:
        sources, targets, taps = local(np.int64, ADDRESSES), local(np.int64, ROOM), grid.phases[TAPS]
        diagonals = pointer_to(local(zeros(x, lanes), diagonals_room), x)
        for i in range(taps * ROOM, ceil_div(taps, ROWS) * ROWS * ROOM):
            sources[i] = address_of(grid.padding)
        for item in range(begin, end):
            part, index = divmod(item, division.spans)
            (start, stop), first = _span(division, index, lanes), share(division.blocks, parts, part)
            for block in range(first, share(division.blocks, parts, part + 1)):
                count = _list_block(x, grid, grid.phases, division.blocks, block, sources, targets)
                for slot in range(start, stop, lanes):
                    channel = min(slot, stop - lanes)
                    for pixel in range(count):
                        prefetch(dy + (targets[pixel] + channel + AHEAD))
                        spread(load(dy + (targets[pixel] + channel), lanes), diagonals + pixel * QUAD * lanes)
                    group = channel // width * width if is_grouped else 0
                    totals = partial + (part * ceil_div(division.channels, lanes) * lanes + slot) * taps * width
                    for tap in range(0, taps, ROWS):
                        for at in range(0, width, QUAD):
                            own, quad = totals + (tap * width + at) * lanes, group + at
                            correlate(sources + tap * ROOM, count, quad, diagonals, taps - tap, own, block == first)

    return narrow_parts


@task
def gather_weights(begin: int, end: int, w: Any, packed: Any, starts: Any, order: Any, size: int) -> None:
    """An item is the `size` weights of one vector, which lie at `order` from its start."""
    for vector in range(begin, end):
        source, target = w + starts[vector], packed + vector * size
        for i in range(size):
            target[i] = source[order[i]]


@task
def scatter_sums(begin: int, end: int, partial: Any, dw: Any, starts: Any, order: Any, sizes: tuple[int, ...]) -> None:
    """The adjoint of `gather_weights`, after adding the parts in order. Vectors that overlap write equal values."""
    size, parts, part_size = sizes
    for vector in range(begin, end):
        source, target = partial + vector * size, dw + starts[vector]
        for part in range(1, parts):
            other = source + part * part_size
            for i in range(size):
                source[i] += other[i]
        for i in range(size):
            target[order[i]] = source[i]
