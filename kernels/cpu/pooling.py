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

from .native.frontend import inlined
from .native.simd import absolute, at_least, convert, load, select, splat, store, zeros
from .native.tasks import Buffer, Step
from .native.threads import Program
from .walk import Reach, Reduction, backward, channel_lanes, forward, mean_taps, plan_walk, walk_task

FLOATS = ("float32", "float64")


class Arrays(NamedTuple):
    source: Any
    target: Any
    winners: Any  # for each output, the offset of the pixel that won; only the gradient of a maximum has any
    lowest: Any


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
def _find_winners(lanes: int) -> Reduction:
    @inlined
    def start(data: Any, place: Any) -> Any:
        return splat(data.lowest, lanes), convert(splat(place.first, lanes), data.winners)

    @inlined
    def fold(total: Any, data: Any, place: Any, source: int, tap: int) -> Any:
        best, winner = total
        value = load(data.source + place.channel + source, lanes)
        wins = (value <= best) ^ (best == best)  # larger or NaN, unless a NaN has won already
        return select(wins, value, best), select(wins, source, winner)

    @inlined
    def finish(total: Any, data: Any, place: Any) -> None:
        store(data.winners + place.target + place.channel, total[1])

    return Reduction(start, fold, finish)


@functools.cache
def _sum_where_won(lanes: int) -> Reduction:
    @inlined
    def fold(total: Any, data: Any, place: Any, source: int, tap: int) -> Any:
        won = load(data.winners + place.channel + source, lanes) == place.target
        return total + select(won, load(data.source + place.channel + source, lanes), 0)

    return _scaled_sum(lanes)._replace(fold=fold)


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
    winners: Buffer | None = None,
    scales: Sequence[npt.NDArray[np.float64]] = (),
) -> list[Step]:
    """`source` and `target` are slots."""
    (batch, *_, channels), dtype = call.outputs[0].shape, call.outputs[0].dtype
    pixels = batch * math.prod(len(reach.count) for reach in reaches)
    if pixels * channels == 0:
        return []
    lanes = channel_lanes(channels, dtype)
    lowest = dtype.type(-np.inf if dtype.kind == "f" else np.iinfo(dtype).min)
    arrays = Arrays(Buffer(source, dtype), Buffer(target, dtype), winners or 0, lowest)
    walk = plan_walk(call, reaches, channels, scales=scales)
    moved = pixels * channels * dtype.itemsize * (1 + mean_taps(reaches) / 2)
    return [Step(walk_task(reduction(lanes), lanes), pixels, walk, arrays, bytes=moved)]


def _shares(call: Call) -> list[npt.NDArray[np.float64]]:
    """Per axis, one over the number of taps that each window counts."""
    window = call.window
    if call.attrs["count_include_pad"]:
        padded = tuple(map(sum, zip(window.size, window.pad_begin, window.pad_end)))
        window = replace(window, size=padded, pad_begin=(0,) * len(padded))
    return [1 / np.maximum(reach.count, 1) for reach in forward(window)]


@planner("MaxPool", device="cpu", order="NHWC")
def plan_max_pool(call: Call) -> Program:
    reduction = _float_maximum if call.outputs[0].dtype.kind == "f" else _integer_maximum
    return Program(_steps(call, reduction, forward(call.window), 0, 1), call.threads)


@planner("MaxPoolGradient", device="cpu", order="NHWC", dtypes=FLOATS)
def plan_max_pool_gradient(call: Call) -> Program:
    upstream, features = call.inputs
    # Offsets may wrap around, as long as no two of one image become equal.
    narrow = features.dtype.itemsize == 4 and math.prod(features.shape[1:]) <= 2**32
    offset_type = np.int32 if narrow else np.int64
    winners = Buffer(call.workspace(upstream.shape, offset_type), offset_type)
    find = _steps(call, _find_winners, forward(call.window), 1, 2, winners)
    return Program(find + _steps(call, _sum_where_won, backward(call.window), 0, 2, winners), call.threads)


@planner("AveragePool", device="cpu", order="NHWC", dtypes=FLOATS)
def plan_average_pool(call: Call) -> Program:
    return Program(_steps(call, _scaled_sum, forward(call.window), 0, 1, scales=_shares(call)), call.threads)


@planner("AveragePoolGradient", device="cpu", order="NHWC", dtypes=FLOATS)
def plan_average_pool_gradient(call: Call) -> Program:
    (upstream,), shares, reaches = call.inputs, _shares(call), backward(call.window)
    if all(np.unique(axis).size == 1 for axis in shares):  # one divisor for all can wait until after the sum
        scales = [np.full(size, axis[0]) for size, axis in zip(call.window.size, shares)]
        return Program(_steps(call, _scaled_sum, reaches, 0, 1, scales=scales), call.threads)
    scaled = call.workspace(upstream.shape, upstream.dtype)
    in_place = [
        Reach(n, np.arange(n), np.ones(n, np.int64), np.zeros(n, np.int64)) for n in call.window.output
    ]
    scale = _steps(call, _scaled_sum, in_place, 0, scaled, scales=shares)
    return Program(scale + _steps(call, _scaled_sum, reaches, scaled, 1), call.threads)
