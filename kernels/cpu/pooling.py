"""MaxPool, AveragePool and their gradients, channels last, as reductions of the window walk."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from opframe.runtime.call import Call
from opframe.runtime.registry import planner

from .native import host
from .native.frontend import inlined
from .native.simd import absolute, at_least, convert, iota, load, local, select, splat, store, zeros
from .native.tasks import Buffer, Step, Task, task
from .native.threads import Program
from .window_walk import (
    Reach,
    Reduction,
    WindowTile,
    backward,
    forward,
    mean_taps,
    plan_walk,
    tile_for,
    walk_task,
    walker,
)


class Arrays(NamedTuple):
    source: Any
    target: Any
    lowest: Any


class Band(NamedTuple):
    """The part of dX from the offset `low` up to `high`, which one thread owns."""

    x: Any
    dy: Any
    dx: Any
    low: int
    high: int
    lowest: Any
    offset_like: Any  # of a type in which no two offsets into one image are equal


@functools.cache
def _integer_maximum(lanes: int) -> Reduction:
    @inlined
    def start(data: Any, place: Any) -> Any:
        return splat(data.lowest, lanes)

    @inlined
    def fold(best: Any, data: Any, place: Any, source: int, tap: int) -> Any:
        return at_least(best, load(data.source + place.channel + source, lanes))

    @inlined
    def finish(best: Any, data: Any, place: Any) -> None:
        store(data.target + place.target + place.channel, best)

    return Reduction(start, fold, finish)


@functools.cache
def _float_maximum(lanes: int) -> Reduction:
    """A sum of magnitudes is NaN just where a term is, and runs on other ports than the maximum."""

    @inlined
    def start(data: Any, place: Any) -> Any:
        return splat(data.lowest, lanes), zeros(data.source, lanes)

    @inlined
    def fold(total: Any, data: Any, place: Any, source: int, tap: int) -> Any:
        value = load(data.source + place.channel + source, lanes)
        return at_least(total[0], value), total[1] + absolute(value)

    @inlined
    def finish(total: Any, data: Any, place: Any) -> None:
        best, magnitude = total
        store(data.target + place.target + place.channel, select(magnitude == magnitude, best, magnitude))

    return Reduction(start, fold, finish)


@functools.cache
def _add_to_winners(tile: WindowTile) -> Reduction:
    """A total is the best value, the offset of its pixel, and dY."""
    lanes, vectors = tile

    @inlined
    def start(band: Any, place: Any) -> Any:
        # Lanes before the tile's first slot were added by the tile before.
        fresh = iota(lanes) >= place.slot - place.slot % (lanes * vectors) - place.channel
        upstream = select(fresh, load(band.dy + place.target + place.channel, lanes), 0)
        return splat(band.lowest, lanes), convert(splat(place.first, lanes), band.offset_like), upstream

    @inlined
    def fold(total: Any, band: Any, place: Any, source: int, tap: int) -> Any:
        best, winner, upstream = total
        value = load(band.x + place.channel + source, lanes)
        wins = (value <= best) ^ (best == best)  # larger or NaN, unless a NaN has won already
        return select(wins, value, best), select(wins, source, winner), upstream

    @inlined
    def finish(total: Any, band: Any, place: Any) -> None:
        pass

    @inlined
    def revisit(totals: Any, band: Any, places: Any, source: int) -> None:
        if band.low <= source < band.high:
            sums, dx = local(totals[0][0], vectors), band.dx + source
            for v in range(vectors):  # all are read before any is written, since they may overlap
                _, winner, upstream = totals[v]
                sums[v] = load(dx + places[v].channel, lanes) + select(winner == source, upstream, 0)
            for v in range(vectors):
                store(dx + places[v].channel, sums[v])

    return Reduction(start, fold, finish, revisit)


@functools.cache
def _max_gradient_task(tile: WindowTile) -> Task:
    """An item clears a band of one image and visits its windows in order, so bands do not change a sum."""
    visit, lanes = walker(_add_to_winners(tile), tile), tile.lanes

    @task
    def max_pool_gradient(begin: int, end: int, walk: Any, data: Any, bands: Any, count: int, outputs: int) -> None:
        for item in range(begin, end):
            image, band = item // count, bands + item % count * 4
            low, high = image * walk.image_size + band[0], image * walk.image_size + band[1]
            for at in range(low, high, lanes):
                store(data.dx + min(at, high - lanes), zeros(data.dx, lanes))
            own = Band(data.x, data.dy, data.dx, low, high, data.lowest, data.offset_like)
            visit(image * outputs + band[2], image * outputs + band[3], walk, own)

    return max_pool_gradient


@functools.cache
def _scaled_sum(lanes: int) -> Reduction:
    @inlined
    def start(data: Any, place: Any) -> Any:
        return zeros(data.source, lanes)

    @inlined
    def fold(total: Any, data: Any, place: Any, source: int, tap: int) -> Any:
        return total + load(data.source + place.channel + source, lanes)

    @inlined
    def finish(total: Any, data: Any, place: Any) -> None:
        store(data.target + place.target + place.channel, total * place.scale)

    return Reduction(start, fold, finish)


def _steps(
    call: Call,
    reduction: Callable[[int], Reduction],
    reaches: Sequence[Reach],
    source: int,
    target: int,
    scales: Sequence[npt.NDArray[np.float64]] = (),
) -> list[Step]:
    """`source` and `target` are slots."""
    (batch, *_, channels), dtype = call.outputs[0].shape, call.outputs[0].dtype
    pixels = batch * math.prod(len(reach.counts) for reach in reaches)
    if pixels * channels == 0:
        return []
    tile = tile_for(channels, dtype)
    lowest = dtype.type(-np.inf if dtype.kind == "f" else np.iinfo(dtype).min)
    arrays = Arrays(Buffer(source, dtype), Buffer(target, dtype), lowest)
    walk = plan_walk(call, reaches, channels, scales=scales)
    moved = pixels * channels * dtype.itemsize * (1 + mean_taps(reaches) / 2)
    return [Step(walk_task(reduction(tile.lanes), tile), pixels, walk, arrays, bytes=moved)]


def _shares(call: Call) -> list[npt.NDArray[np.float64]]:
    """Per axis, one over the number of taps that each window counts."""
    window = call.window
    if call.attrs["count_include_pad"]:
        padded = tuple(map(sum, zip(window.size, window.pad_begin, window.pad_end)))
        window = replace(window, size=padded, pad_begin=(0,) * len(padded))
    return [1 / np.maximum(reach.counts, 1) for reach in forward(window)]


@planner("MaxPool", device="cpu", order="NHWC")
def plan_max_pool(call: Call) -> Program:
    reduction = _float_maximum if call.outputs[0].dtype.kind == "f" else _integer_maximum
    return Program(_steps(call, reduction, forward(call.window), 0, 1), call.threads)


def _bands(call: Call, features: Any) -> npt.NDArray[np.int64]:
    """Cuts the first spatial axis. A row a band: its range of elements, and of the windows that meet it."""
    w, batch = call.window, features.shape[0]
    span, row = (w.kernel[0] - 1) * w.dilation[0] + 1, math.prod(features.shape[2:])
    cached = w.size[0] * row * features.dtype.itemsize // (host.L2_BYTES // 4)
    # Windows across a cut are searched twice, so bands stay several windows high.
    count = max(min(max(-(-2 * call.threads // batch), cached), w.size[0] // (4 * span)), 1)
    cuts = np.arange(count + 1) * w.size[0] // count
    first = -((span - 1 - w.pad_begin[0] - cuts[:-1]) // w.stride[0])
    stop = (cuts[1:] - 1 + w.pad_begin[0]) // w.stride[0] + 1
    windows = [np.clip(bound, 0, w.output[0]) * math.prod(w.output[1:]) for bound in (first, stop)]
    return np.stack([cuts[:-1] * row, cuts[1:] * row, *windows], axis=1)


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
    return Program(_steps(call, _scaled_sum, forward(call.window), 0, 1, scales=_shares(call)), call.threads)


@planner("AveragePoolGradient", device="cpu", order="NHWC", dtypes="float")
def plan_average_pool_gradient(call: Call) -> Program:
    (upstream,), shares, reaches = call.inputs, _shares(call), backward(call.window)
    if all(np.unique(axis).size == 1 for axis in shares):  # one divisor for all can wait until after the sum
        scales = [np.full(size, axis[0]) for size, axis in zip(call.window.size, shares)]
        return Program(_steps(call, _scaled_sum, reaches, 0, 1, scales=scales), call.threads)
    scaled = call.workspace(upstream.shape, upstream.dtype)
    in_place = [Reach(n, np.arange(n), np.ones(n, np.int64), np.zeros(n, np.int64)) for n in call.window.output]
    scale = _steps(call, _scaled_sum, in_place, 0, scaled, scales=shares)
    return Program(scale + _steps(call, _scaled_sum, reaches, scaled, 1), call.threads)
