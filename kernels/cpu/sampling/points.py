"""Turns a block of GridSample's points into tables of taps, a vector of points at a time.

A *slope* is a derivative with respect to a coordinate of the grid.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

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
from ..native.values import Pointer, Vector

SIDES = {"nearest": 1, "linear": 2, "cubic": 4}  # the taps along one axis
CUBIC = -0.75  # the coefficient of Keys' kernel that PyTorch and ONNX use
PADDINGS = ("zeros", "border", "reflection")
ZEROS, BORDER, REFLECTION = range(3)
FAR = 2.0**60  # finite, so that an infinite coordinate makes no NaN


class SamplingVariant(NamedTuple):
    """What a sampling task is compiled for."""

    rank: int
    mode: str
    lanes: int
    paired: bool  # whether the two taps along x are adjacent in memory, and read at once

    @property
    def side(self) -> int:
        """The number of taps along one axis."""
        return SIDES[self.mode]

    @property
    def shift(self) -> int:
        """How many bits of a tap's number belong to each axis. The lowest are those of x."""
        return self.side.bit_length() - 1

    @property
    def taps(self) -> int:
        return int(self.side**self.rank)

    @property
    def block(self) -> int:
        """The number of points in a block, chosen so that its tables take a fraction of L1."""
        return min(512 // self.taps, 128)


class SamplingGeometry(NamedTuple):
    """What a sampling task is told at run time."""

    sizes: Pointer  # of the spatial axes, x first, in an integer type that can hold any offset into an image
    strides: Pointer  # of those axes, in elements
    padding: int  # a position in PADDINGS
    align_corners: bool
    channels: int
    pixels: int  # of one image
    points: int  # of one image
    prefetched: int  # how many elements of an image to prefetch with each block
    # Strides of channels and of pixels, in X and dX, and then of channels and of points, in Y and dY.
    image_plane: int
    image_stride: int
    output_plane: int
    output_stride: int


class Taps(NamedTuple):
    """Tables indexed by [tap][point of the block]. The lanes past the last point hold offsets that are safe to read."""

    offsets: Pointer  # of the tap in an image, or -1 if it lies outside
    readable: Pointer  # always inside the image: the tap's own offset, that of its pair, or 0
    weights: Pointer
    slopes: Pointer  # a table for each axis, with the derivative of each weight


@functools.cache
def spaced(lanes: int) -> tuple[Callable[..., Vector], Callable[..., None]]:
    """Make a load and a store for a vector of up to `count` elements that lie `stride` apart."""

    @inlined
    def load_spaced(source: Pointer, stride: int, count: int) -> Vector:
        values = local(source[0], lanes)
        if count < lanes:
            for i in range(lanes):
                values[i] = source[min(i, count - 1) * stride]
        elif stride == 1:
            return load(source, lanes)
        else:
            for i in range(lanes):
                values[i] = source[i * stride]
        return load(values, lanes)

    @inlined
    def store_spaced(target: Pointer, stride: int, count: int, vector: Vector) -> None:
        if count >= lanes and stride == 1:
            store(target, vector)
            return
        values = local(target[0], lanes)
        store(values, vector)
        if count >= lanes:
            for i in range(lanes):
                target[i * stride] = values[i]
        else:
            for i in range(lanes):
                if i < count:
                    target[i * stride] = values[i]

    return load_spaced, store_spaced


@inlined
def _padded(x: Vector, slope: Vector, size: int, g: SamplingGeometry) -> tuple[Vector, Vector]:
    """Move a finite coordinate into the image as the padding mode says. Return it with its slope."""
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


# Each mode turns a coordinate along one axis into the positions, weights and slopes of its taps along that axis.


@inlined
def _nearest(
    x: Vector, slope: Vector, size: int, g: SamplingGeometry, positions: Pointer, weights: Pointer, slopes: Pointer
) -> None:
    positions[0] = round_even(_padded(x, slope, size, g)[0])
    weights[0], slopes[0] = slope * 0 + 1, slope * 0


@inlined
def _linear(
    x: Vector, slope: Vector, size: int, g: SamplingGeometry, positions: Pointer, weights: Pointer, slopes: Pointer
) -> None:
    x, slope = _padded(x, slope, size, g)
    left = floor(x)
    positions[0], weights[0], slopes[0] = left, 1 - (x - left), -slope
    positions[1], weights[1], slopes[1] = left + 1, x - left, slope


@inlined
def _cubic(
    x: Vector, slope: Vector, size: int, g: SamplingGeometry, positions: Pointer, weights: Pointer, slopes: Pointer
) -> None:
    """In this mode the padding moves each tap, and not the point."""
    left, a = floor(x), CUBIC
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
def _keep_pair_inside(left: Vector, size: int, offsets: Pointer, weights: Pointer, slopes: Pointer) -> None:
    """Move a pair of taps that straddles an edge in by a pixel. The tap that was inside then changes sides."""
    start = at_most(at_least(left, 0), size - 2)
    stays = start == left
    offsets[0] = select(stays | (left == -1), start, -1)  # type: ignore[comparison-overlap]
    offsets[1] = select(stays | (left == size - 1), start + 1, -1)  # type: ignore[comparison-overlap]
    weights[0], weights[1] = select(stays, weights[0], weights[1]), select(stays, weights[1], weights[0])
    slopes[0], slopes[1] = select(stays, slopes[0], slopes[1]), select(stays, slopes[1], slopes[0])


@functools.cache
def locator(variant: SamplingVariant, with_slopes: bool) -> Callable[..., None]:
    """Make `locate(grid, count, geometry, tables)`, which fills the tables for `count` points."""
    rank, lanes, side, taps, block = variant.rank, variant.lanes, variant.side, variant.taps, variant.block
    paired, span = variant.paired, rank * lanes
    interpolate = {"nearest": _nearest, "linear": _linear, "cubic": _cubic}[variant.mode]
    load_spaced, shift, entries = spaced(lanes)[0], variant.shift, rank * side

    @inlined
    def along(
        axis: int, coordinate: Vector, g: SamplingGeometry, offsets: Pointer, weights: Pointer, slopes: Pointer
    ) -> None:
        size, stride, positions = g.sizes[axis], g.strides[axis], local(coordinate, side)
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
            offsets[axis * side + k] = select((index >= 0) & (index < size), index * stride, -1)

    @inlined
    def locate(grid: Pointer, count: int, g: SamplingGeometry, tables: Taps) -> None:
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
