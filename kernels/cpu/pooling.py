"""Channels-last MaxPool, AveragePool and their gradients. Each is a reduction that `window_walk` runs."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from opframe.runtime.call import Call
from opframe.runtime.registry import planner
from opframe.schema.size import ceil_div
from opframe.schema.tensor import ArrayType

from .native import host
from .native.frontend import inlined
from .native.simd import absolute, at_least, convert, iota, load, local, select, splat, store, zeros
from .native.tasks import Buffer, Step, Task, task
from .native.threads import Program
from .native.values import Pointer, Scalar, Vector
from .window_walk import (
    Place,
    Reach,
    WindowReduction,
    WindowTile,
    WindowWalk,
    backward,
    forward,
    mean_taps,
    plan_walk,
    tile_for,
    walk_task,
    walker,
)


class PoolArrays(NamedTuple):
    source: Pointer
    target: Pointer
    lowest: Scalar  # the value from which a maximum starts


class Band(NamedTuple):
    """The arrays of MaxPoolGradient. One item owns the *band* of dX from the offset `low` up to `high`."""

    x: Pointer
    dy: Pointer
    dx: Pointer
    low: int
    high: int
    lowest: Scalar
    offset_like: Scalar  # an integer whose type is wide enough to tell all offsets into one image apart


_Winners = tuple[Vector, Vector, Vector]  # for each channel: the largest value, the offset of its pixel, and dY


@functools.cache
def _integer_maximum(lanes: int) -> WindowReduction:
    @inlined
    def start(data: PoolArrays, place: Place) -> Vector:
        return splat(data.lowest, lanes)

    @inlined
    def fold(best: Vector, data: PoolArrays, place: Place, source: int, tap: int) -> Vector:
        return at_least(best, load(data.source + place.channel + source, lanes))

    @inlined
    def finish(best: Vector, data: PoolArrays, place: Place) -> None:
        store(data.target + place.target + place.channel, best)

    return WindowReduction(start, fold, finish)


@functools.cache
def _float_maximum(lanes: int) -> WindowReduction:
    """A maximum that propagates NaN, which the CPU's own instruction does not.

    Beside it runs a sum of magnitudes, which is NaN exactly where a term is, and uses other ports of the core.
    """

    @inlined
    def start(data: PoolArrays, place: Place) -> tuple[Vector, Vector]:
        return splat(data.lowest, lanes), zeros(data.source, lanes)

    @inlined
    def fold(
        total: tuple[Vector, Vector], data: PoolArrays, place: Place, source: int, tap: int
    ) -> tuple[Vector, Vector]:
        value = load(data.source + place.channel + source, lanes)
        return at_least(total[0], value), total[1] + absolute(value)

    @inlined
    def finish(total: tuple[Vector, Vector], data: PoolArrays, place: Place) -> None:
        best, magnitude = total
        store(data.target + place.target + place.channel, select(magnitude == magnitude, best, magnitude))

    return WindowReduction(start, fold, finish)


@functools.cache
def _add_to_winners(tile: WindowTile) -> WindowReduction:
    """Find the pixel that wins each window, and in a second pass add dY to that pixel of dX."""
    lanes, vectors = tile

    @inlined
    def start(band: Band, place: Place) -> _Winners:
        # A vector that was moved back may repeat channels of the tile before, which must not be added twice.
        fresh = iota(lanes) >= place.slot - place.slot % (lanes * vectors) - place.channel
        upstream = select(fresh, load(band.dy + place.target + place.channel, lanes), 0)
        return splat(band.lowest, lanes), convert(splat(place.first, lanes), band.offset_like), upstream

    @inlined
    def fold(total: _Winners, band: Band, place: Place, source: int, tap: int) -> _Winners:
        best, winner, upstream = total
        value = load(band.x + place.channel + source, lanes)
        wins = (value <= best) ^ (best == best)  # larger or NaN, unless a NaN has won already
        return select(wins, value, best), select(wins, source, winner), upstream

    @inlined
    def finish(total: _Winners, band: Band, place: Place) -> None:
        pass

    @inlined
    def revisit(totals: Pointer, band: Band, places: Pointer, source: int) -> None:
        if band.low <= source < band.high:
            sums, dx = local(totals[0][0], vectors), band.dx + source
            for v in range(vectors):  # all are read before any is written, since they may overlap
                _, winner, upstream = totals[v]
                sums[v] = load(dx + places[v].channel, lanes) + select(winner == source, upstream, 0)
            for v in range(vectors):
                store(dx + places[v].channel, sums[v])

    return WindowReduction(start, fold, finish, revisit)


@functools.cache
def _max_gradient_task(tile: WindowTile) -> Task:
    """An item clears one band and visits its windows in order, so the number of bands does not change any sum."""
    visit, lanes = walker(_add_to_winners(tile), tile), tile.lanes

    @task
    def max_pool_gradient(
        begin: int, end: int, walk: WindowWalk, data: Band, bands: Pointer, count: int, outputs: int
    ) -> None:
        for item in range(begin, end):
            image, band = item // count, bands + item % count * 4
            low, high = image * walk.image_size + band[0], image * walk.image_size + band[1]
            for at in range(low, high, lanes):
                store(data.dx + min(at, high - lanes), zeros(data.dx, lanes))
            own = Band(data.x, data.dy, data.dx, low, high, data.lowest, data.offset_like)
            visit(image * outputs + band[2], image * outputs + band[3], walk, own)

    return max_pool_gradient


@functools.cache
def _scaled_sum(lanes: int) -> WindowReduction:
    @inlined
    def start(data: PoolArrays, place: Place) -> Vector:
        return zeros(data.source, lanes)

    @inlined
    def fold(total: Vector, data: PoolArrays, place: Place, source: int, tap: int) -> Vector:
        return total + load(data.source + place.channel + source, lanes)

    @inlined
    def finish(total: Vector, data: PoolArrays, place: Place) -> None:
        store(data.target + place.target + place.channel, total * place.scale)

    return WindowReduction(start, fold, finish)


def _steps(
    call: Call,
    reduction: Callable[[int], WindowReduction],
    reaches: Sequence[Reach],
    source: int,
    target: int,
    scales: Sequence[npt.NDArray[np.float64]] = (),
) -> list[Step]:
    """The step that reduces the array in the slot `source` into that in `target`, or none if that is empty."""
    (batch, *_, channels), dtype = call.outputs[0].shape, call.outputs[0].dtype
    pixels = batch * math.prod(len(reach.counts) for reach in reaches)
    if pixels * channels == 0:
        return []
    tile = tile_for(channels, dtype)
    lowest = dtype.type(-np.inf if dtype.kind == "f" else np.iinfo(dtype).min)
    arrays = PoolArrays(Buffer(source, dtype), Buffer(target, dtype), lowest)
    walk = plan_walk(call, reaches, channels, scales=scales)
    moved = pixels * channels * dtype.itemsize * (1 + mean_taps(reaches) / 2)
    return [Step(walk_task(reduction(tile.lanes), tile), pixels, walk, arrays, bytes=moved)]


def _reciprocal_counts(call: Call) -> list[npt.NDArray[np.float64]]:
    """For each axis, one over the number of taps that each window counts."""
    window = call.window
    if call.attrs["count_include_pad"]:
        padded = tuple(map(sum, zip(window.size, window.pad_begin, window.pad_end)))
        window = replace(window, size=padded, pad_begin=(0,) * len(padded))
    return [1 / np.maximum(reach.counts, 1) for reach in forward(window)]


@planner("MaxPool", device="cpu", order="NHWC")
def plan_max_pool(call: Call) -> Program:
    reduction = _float_maximum if call.outputs[0].dtype.kind == "f" else _integer_maximum
    return Program(_steps(call, reduction, forward(call.window), 0, 1), call.threads)


def _bands(call: Call, features: ArrayType) -> npt.NDArray[np.int64]:
    """Split the first spatial axis into bands.

    The result has a row for each: the start and the end of its elements, and those of the windows that overlap it.
    """
    w, batch = call.window, features.shape[0]
    span, row = (w.kernel[0] - 1) * w.dilation[0] + 1, math.prod(features.shape[2:])
    cached = w.size[0] * row * features.dtype.itemsize // (host.L2_BYTES // 4)
    # A window that overlaps two bands is searched twice, so bands stay several windows high.
    count = max(min(max(ceil_div(2 * call.threads, batch), cached), w.size[0] // (4 * span)), 1)
    edges = np.arange(count + 1) * w.size[0] // count
    first = -((span - 1 - w.pad_begin[0] - edges[:-1]) // w.stride[0])
    stop = (edges[1:] - 1 + w.pad_begin[0]) // w.stride[0] + 1
    windows = [np.clip(bound, 0, w.output[0]) * math.prod(w.output[1:]) for bound in (first, stop)]
    return np.stack([edges[:-1] * row, edges[1:] * row, *windows], axis=1)


@planner("MaxPoolGradient", device="cpu", order="NHWC", dtypes="float")
def plan_max_pool_gradient(call: Call) -> Program:
    upstream, features = call.inputs
    (batch, *_, channels), dtype = features.shape, features.dtype
    if 0 in features.shape:
        return Program([], call.threads)
    narrow = dtype.itemsize == 4 and math.prod(features.shape[1:]) < 2**31
    dy, x, dx = (Buffer(slot, dtype) for slot in range(3))
    data = Band(x, dy, dx, 0, 0, dtype.type(-np.inf), np.int32(0) if narrow else np.int64(0))
    reaches, bands = forward(call.window), _bands(call, features)
    moved = (math.prod(features.shape) + math.prod(upstream.shape) * (4 + mean_taps(reaches))) * dtype.itemsize
    arguments = plan_walk(call, reaches, channels), data, bands, len(bands), math.prod(call.window.output)
    step = Step(_max_gradient_task(tile_for(channels, dtype)), batch * len(bands), *arguments, bytes=moved)
    return Program([step], call.threads)


@planner("AveragePool", device="cpu", order="NHWC", dtypes="float")
def plan_average_pool(call: Call) -> Program:
    return Program(_steps(call, _scaled_sum, forward(call.window), 0, 1, scales=_reciprocal_counts(call)), call.threads)


@planner("AveragePoolGradient", device="cpu", order="NHWC", dtypes="float")
def plan_average_pool_gradient(call: Call) -> Program:
    (upstream,), factors, reaches = call.inputs, _reciprocal_counts(call), backward(call.window)
    if all(np.unique(axis).size == 1 for axis in factors):  # a divisor that all windows share is applied after the sum
        scales = [np.full(size, axis[0]) for size, axis in zip(call.window.size, factors)]
        return Program(_steps(call, _scaled_sum, reaches, 0, 1, scales=scales), call.threads)
    scaled = call.workspace(upstream.shape, upstream.dtype)
    in_place = [Reach(n, np.arange(n), np.ones(n, np.int64), np.zeros(n, np.int64)) for n in call.window.output]
    scale = _steps(call, _scaled_sum, in_place, 0, scaled, scales=factors)
    return Program(scale + _steps(call, _scaled_sum, reaches, scaled, 1), call.threads)
