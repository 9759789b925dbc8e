"""GridSample's geometry: a block of grid points becomes tables of taps, a vector of points at a time."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from ...rules.sampling import CUBIC_SHAPE, SIDES
from ..native.frontend import inlined
from ..native.simd import (
    absolute,
    at_least,
    at_most,
    convert,
    floor,
    load,
    load_first,
    local,
    round_even,
    select,
    store,
    zeros,
)

PADDINGS = ("zeros", "border", "reflection")
ZEROS, BORDER, REFLECTION = range(3)
FAR = 2.0**60  # finite, so that an infinite coordinate makes no NaN


class Variant(NamedTuple):
    """What sampling is compiled for."""

    rank: int
    mode: str
    lanes: int
    paired: bool  # whether the two taps along x are adjacent in memory, and read at once

    @property
    def side(self) -> int:
        return SIDES[self.mode]

    @property
    def shift(self) -> int:
        """The bits that each axis has in a tap's number, x's being the lowest."""
        return self.side.bit_length() - 1

    @property
    def taps(self) -> int:
        return int(self.side**self.rank)

    @property
    def block(self) -> int:
        """Points in a block: its tables take a fraction of the first cache."""
        return min(512 // self.taps, 128)


class Geometry(NamedTuple):
    sizes: Any  # x first. Its integer type is wide enough for any offset into an image.
    steps: Any  # of those axes, in elements
    padding: int
    align_corners: bool
    channels: int
    pixels: int
    points: int  # of one image
    fetched: int  # how many elements of an image to prefetch with each block
    # Strides of channels and of pixels, in X and dX, and then of channels and of points, in Y and dY.
    image_plane: int
    image_stride: int
    output_plane: int
    output_stride: int


class Taps(NamedTuple):
    """Tables of [tap][point of the block]. Points past its end are safe to read."""

    offsets: Any  # into an image, or -1 outside it
    readable: Any  # where to read it all the same, or the pair that it begins
    weights: Any
    slopes: Any  # a table an axis: the derivative of each weight


@functools.cache
def spaced(lanes: int) -> tuple[Callable[..., Any], Callable[..., None]]:
    """A load and a store of up to `count` elements that lie `step` apart."""

    @inlined
    def load_spaced(source: Any, step: int, count: int) -> Any:
        values = local(source[0], lanes)
        if count < lanes:
            for i in range(lanes):
                values[i] = source[min(i, count - 1) * step]
        elif step == 1:
            return load(source, lanes)
        else:
            for i in range(lanes):
                values[i] = source[i * step]
        return load(values, lanes)

    @inlined
    def store_spaced(target: Any, step: int, count: int, vector: Any) -> None:
        if count >= lanes and step == 1:
            store(target, vector)
            return
        values = local(target[0], lanes)
        store(values, vector)
        if count >= lanes:
            for i in range(lanes):
                target[i * step] = values[i]
        else:
            for i in range(lanes):
                if i < count:
                    target[i * step] = values[i]

    return load_spaced, store_spaced


@inlined
def _padded(x: Any, slope: Any, size: int, g: Any) -> tuple[Any, Any]:
    """A finite coordinate, moved into the image as the padding mode says, and its derivative."""
    if g.padding == REFLECTION:
        # With one pixel, any period does: the clip below leaves only that pixel.
        low, period = (0.0, max(2 * size - 2, 1)) if g.align_corners else (-0.5, 2 * size)
        distance = absolute(x - low)
        rest = distance - floor(distance / period) * period
        slope = select((x < low) ^ (rest > period - rest), -slope, slope)
        x = at_most(rest, period - rest) + low
    if g.padding != ZEROS:
        slope = select((x > 0) & (x < size - 1), slope, 0)
        x = at_most(at_least(x, 0), size - 1)
    return x, slope


@inlined
def _nearest(x: Any, slope: Any, size: int, g: Any, positions: Any, weights: Any, slopes: Any) -> None:
    positions[0] = round_even(_padded(x, slope, size, g)[0])
    weights[0], slopes[0] = slope * 0 + 1, slope * 0


@inlined
def _linear(x: Any, slope: Any, size: int, g: Any, positions: Any, weights: Any, slopes: Any) -> None:
    x, slope = _padded(x, slope, size, g)
    left = floor(x)
    positions[0], weights[0], slopes[0] = left, 1 - (x - left), -slope
    positions[1], weights[1], slopes[1] = left + 1, x - left, slope


@inlined
def _cubic(x: Any, slope: Any, size: int, g: Any, positions: Any, weights: Any, slopes: Any) -> None:
    """Here padding moves each tap, and not the point."""
    left, a = floor(x), CUBIC_SHAPE
    for k in range(4):
        positions[k] = _padded(left + (k - 1), slope, size, g)[0]
        d = absolute(x - left - (k - 1))
        outward = slope if k < 2 else -slope
        if k == 1 or k == 2:
            weights[k] = ((a + 2) * d - (a + 3)) * d * d + 1
            slopes[k] = (3 * (a + 2) * d - 2 * (a + 3)) * d * outward
        else:
            weights[k] = ((a * d - 5 * a) * d + 8 * a) * d - 4 * a
            slopes[k] = ((3 * a * d - 10 * a) * d + 8 * a) * outward


@inlined
def _keep_pair_inside(left: Any, size: int, offsets: Any, weights: Any, slopes: Any) -> None:
    """A pair that straddles an edge moves in by a pixel, so its inner tap changes sides."""
    start = at_most(at_least(left, 0), size - 2)
    stays = start == left
    offsets[0] = select(stays | (left == -1), start, -1)
    offsets[1] = select(stays | (left == size - 1), start + 1, -1)
    weights[0], weights[1] = select(stays, weights[0], weights[1]), select(stays, weights[1], weights[0])
    slopes[0], slopes[1] = select(stays, slopes[0], slopes[1]), select(stays, slopes[1], slopes[0])


@functools.cache
def locator(variant: Variant, with_slopes: bool) -> Callable[..., Any]:
    """`locate(grid, count, geometry, taps)`, which leaves out the slopes unless they are asked for."""
    rank, lanes, side, taps, block = variant.rank, variant.lanes, variant.side, variant.taps, variant.block
    paired, span = variant.paired, rank * lanes
    interpolate = {"nearest": _nearest, "linear": _linear, "cubic": _cubic}[variant.mode]
    load_spaced, shift, entries = spaced(lanes)[0], variant.shift, rank * side

    @inlined
    def along(axis: int, coordinate: Any, g: Any, offsets: Any, weights: Any, slopes: Any) -> None:
        size, step, positions = g.sizes[axis], g.steps[axis], local(coordinate, side)
        half, origin = ((size - 1) / 2, 0.0) if g.align_corners else (size / 2, 0.5)
        # Three pixels out, every tap has left the image. A NaN goes to the lower limit.
        low, high = (-FAR, FAR) if g.padding == REFLECTION else (-3.0, size + 2.0)
        x = at_most(at_least(zeros(coordinate, lanes) + low, (coordinate + 1) * half - origin), high)
        interpolate(x, zeros(x, lanes) + half, size, g, positions, weights + axis * side, slopes + axis * side)
        if paired and axis == 0:
            _keep_pair_inside(convert(positions[0], g.sizes), size, offsets, weights, slopes)
            return
        for k in range(side):
            index = convert(positions[k], g.sizes)
            offsets[axis * side + k] = select((index >= 0) & (index < size), index * step, -1)

    @inlined
    def locate(grid: Any, count: int, g: Any, tables: Any) -> None:
        offsets = local(zeros(g.sizes, lanes), entries)
        weights, slopes = local(zeros(grid, lanes), entries), local(zeros(grid, lanes), entries)
        points = local(grid[0], span)
        for point in range(0, count, lanes):
            source, left = grid + point * rank, (count - point) * rank
            store(points, load(source, span) if left >= span else load_first(source, left, span))
            for axis in range(rank):
                along(axis, load_spaced(points + axis, rank, lanes), g, offsets, weights, slopes)
            for tap in range(taps):
                offset = signs = offsets[tap & (side - 1)]
                weight = weights[tap & (side - 1)]
                for axis in range(1, rank):
                    k = axis * side + (tap >> axis * shift & (side - 1))
                    offset, signs, weight = offset + offsets[k], signs | offsets[k], weight * weights[k]
                at = tap * block + point
                offset = select(signs < 0, -1, offset)
                store(tables.offsets + at, offset)
                store(tables.readable + at, at_least(offset, 0))
                if paired and tap & 1:
                    store(
                        tables.readable + (at - block),
                        at_least(load(tables.readable + (at - block), lanes), offset - 1),
                    )
                store(tables.weights + at, weight)
                for moving in range(rank if with_slopes else 0):
                    slope = zeros(grid, lanes) + 1
                    for axis in range(rank):
                        k = axis * side + (tap >> axis * shift & (side - 1))
                        slope *= slopes[k] if axis == moving else weights[k]
                    store(tables.slopes + (moving * taps * block + at), slope)

    return locate
