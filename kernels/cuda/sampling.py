"""GridSample and its gradient. A thread finds the pixels around its point once, and then goes along the channels."""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from opframe.runtime.call import Call
from opframe.runtime.registry import planner

from ..rules.sampling import CUBIC_SHAPE, SIDES
from .copying import clear_step
from .indexing import Access, Walk, packed, plus, walk
from .language import apply, below, blocks_for, constant, convert, index, items, loop, registers, where
from .launch import Buffer, Extent, Program, Step

_FAR = 2.0**40  # outside any image; NaN goes there too


class Tap(NamedTuple):
    offset: Any
    exists: Any
    weight: Any
    slope: Any  # of the weight, by the grid's coordinate


def _clamped(value: Any, low: Any, high: Any) -> Any:
    """NaN gives `low`."""
    return where(value > low, where(value < high, value, high), low)


class Line(NamedTuple):
    """One spatial axis of the image."""

    size: Any
    pitch: Any
    mode: str
    padding_mode: str
    align_corners: bool

    def _padded(self, at: Any, length: Any) -> tuple[Any, Any]:
        """A pixel coordinate brought onto the image, and its slope."""
        slope = constant(1, at.dtype)
        if self.padding_mode == "reflection":
            low, span = (0, where(length > 1, length - 1, 1)) if self.align_corners else (-0.5, length)
            distance = apply("Abs", at - low)
            rest = distance - apply("Floor", distance / (2 * span)) * (2 * span)
            slope = where((at < low) ^ (rest >= span), -slope, slope)
            at = where(rest >= span, 2 * span - rest, rest) + low
        if self.padding_mode != "zeros":
            slope, at = where((at > 0) & (at < length - 1), slope, 0), _clamped(at, 0, length - 1)
        return at, slope

    def taps(self, coordinate: Any) -> list[Tap]:
        def tap(pixel: Any, weight: Any, slope: Any) -> Tap:
            number = index(_clamped(pixel, -1, length))
            return Tap(number * self.pitch, below(number, self.size), weight, slope)

        length = convert(self.size, coordinate.dtype)
        scale = (length - int(self.align_corners)) / 2
        at = _clamped(coordinate * scale + (length - 1) / 2, -_FAR, _FAR)
        if self.mode == "cubic":  # each tap is padded by itself, where the other modes pad the point
            low, taps = apply("Floor", at), []
            for offset in (-1, 0, 1, 2):
                weight, slope = _cubic(apply("Abs", at - low - offset), near=offset in (0, 1))
                pixel, _ = self._padded(low + offset, length)
                taps.append(tap(pixel, weight, slope * (scale if offset <= 0 else -scale)))
            return taps
        at, slope = self._padded(at, length)
        if self.mode == "nearest":
            return [tap(apply("Round", at), constant(1, at.dtype), constant(0, at.dtype))]
        low = apply("Floor", at)
        return [tap(low, 1 - (at - low), -slope * scale), tap(low + 1, at - low, slope * scale)]


def _cubic(d: Any, near: bool) -> tuple[Any, Any]:
    if near:
        return ((CUBIC_SHAPE + 2) * d - (CUBIC_SHAPE + 3)) * d * d + 1, (
            3 * (CUBIC_SHAPE + 2) * d - 2 * (CUBIC_SHAPE + 3)
        ) * d
    return CUBIC_SHAPE * (((d - 5) * d + 8) * d - 4), CUBIC_SHAPE * ((3 * d - 10) * d + 8)


def _corners(lines: Sequence[Line], grid: Any, point: Any) -> list[Tap]:
    """Their slopes are lists, in the grid's order, which is x first."""
    corners = []
    for taps in itertools.product(*(line.taps(grid.load(point + k)) for k, line in enumerate(reversed(lines)))):
        offsets, exist, weights, slopes = zip(*taps)
        pulls = [math.prod(weights[:k] + weights[k + 1 :], start=slope) for k, slope in enumerate(slopes)]
        exists = functools.reduce(operator.and_, exist)
        corners.append(Tap(sum(offsets), exists, math.prod(weights[1:], start=weights[0]), pulls))
    return corners


def _sample(x: Any, y: Any, grid: Any, lines: Sequence[Line], points: Walk, channels: Walk, extent: None) -> None:
    for item in items(points.total):
        start = points.at(item)
        corners = _corners(lines, grid, start[2][0])
        for channel in loop(0, channels.total):
            (image,), (written,), _ = plus(start, channels.at(channel))
            y.store(written, sum(x.load(image + offset, exists) * weight for offset, exists, weight, _ in corners))


def _sample_gradient(
    x: Any, dy: Any, grid: Any, lines: Sequence[Line], points: Walk, channels: Walk, extent: None, dx: Any, dgrid: Any
) -> None:
    side = SIDES[lines[0].mode]
    numbers = np.arange(side ** len(lines)).reshape([side] * len(lines))  # of the corners
    for item in items(points.total):
        start = points.at(item)
        corners = _corners(lines, grid, start[2][0])
        pulls = registers([constant(0, dy.dtype)] * len(corners))
        for channel in loop(0, channels.total):
            (image,), (read,), _ = plus(start, channels.at(channel))
            upstream = dy.load(read)
            for k, (offset, exists, _, _) in enumerate(corners if dgrid else ()):
                pulls[k] = pulls[k] + where(exists, upstream * x.load(image + offset, exists), 0)
            for offset, exists, weight, _ in corners if dx else ():
                dx.combine("Add", image + offset, upstream * weight, exists)
        for axis in range(len(lines) if dgrid else 0):
            # The slopes along an axis sum to 0, so taking differences keeps a flat image's gradient exactly 0.
            total = constant(0, dy.dtype)
            for first, *others in np.moveaxis(numbers, axis, -1).reshape(-1, side).tolist():
                total = sum(((pulls[k] - pulls[first]) * corners[k].slope[axis] for k in others), total)
            dgrid.store(start[2][0] + axis, total)


def _step(call: Call, kernel: Any, slots: tuple[int, int, int], *results: Buffer | None) -> Step:
    """`slots` are those of the image, the samples and the grid."""
    (shape, dtype), grid, first = call.inputs[slots[0]], call.inputs[slots[2]], call.attrs["order"] == "NCHW"
    space = list(range(len(shape) - 2))
    image_axes: list[Any] = ["n", "c", *space] if first else ["n", *space, "c"]
    sizes: dict[Any, int] = dict(zip(image_axes, shape)) | {"point": math.prod(grid.shape[1:-1]), "xy": len(space)}
    layouts = image_axes, ["n", "c", "point"] if first else ["n", "point", "c"], ["n", "point", "xy"]
    arrays = [Access(Buffer(slot, dtype), packed(sizes, axes)) for slot, axes in zip(slots, layouts)]
    modes = [call.attrs[name] for name in ("mode", "padding_mode", "align_corners")]
    lines = [Line(sizes[axis], arrays[0].steps[axis], *modes) for axis in space]
    # Channels that lie side by side go to neighbouring threads, unless the grid's gradient must sum over them.
    spread = not first and not (results and results[1])
    points = walk(sizes, ["n", "point", "c"] if spread else ["n", "point"], *arrays)
    channels, extent = walk(sizes, [] if spread else ["c"], *arrays), Extent(math.prod(shape[1:]))
    buffers = [array.buffer for array in arrays]
    return Step(kernel, blocks_for(points.total), *buffers, lines, points, channels, extent, *results)


@planner("GridSample", device="cuda")
def plan_grid_sample(call: Call) -> Program:
    return Program([_step(call, _sample, (0, 2, 1))])


@planner("GridSampleGradient", device="cuda")
def plan_grid_sample_gradient(call: Call) -> Program:
    x, (dx, dgrid) = call.inputs[1], call.outputs
    step = _step(call, _sample_gradient, (1, 0, 2), dx and Buffer(3, x.dtype), dgrid and Buffer(4, x.dtype))
    return Program(lambda alignment: [clear_step(3, x.dtype, x.size if dx else 0, alignment), step])
