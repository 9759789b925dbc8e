"""MaxPool, AveragePool and their gradients. A thread owns a window, or for a gradient a pixel."""

import math
from typing import Any

import numpy as np

from opframe.loops.primitives import identity_of
from opframe.runtime.call import Call
from opframe.runtime.registry import planner

from .folding import fold_step
from .indexing import Access, Limit, Source, Walk, plus, walk
from .language import apply, below, blocks_for, constant, convert, equal, index, items, loop, registers, where
from .launch import Buffer, Program, Step
from .windows import Geometry


def _max_pool(x: Source, y: Any, windows: Walk, taps: Walk) -> None:
    for item in items(windows.total):
        start, best = windows.at(item), registers([constant(identity_of("Max", y.dtype), y.dtype)])
        for tap in loop(0, taps.total):
            offset, hits = x.locate(plus(start, taps.at(tap))[0])
            best[0] = where(hits, apply("Max", best[0], x.data.load(offset, hits)), best[0])
        y.store(item, best[0])


def _winners(x: Source, winners: Any, windows: Walk, taps: Walk) -> None:
    """Each window's first tap on a NaN, or else on its largest value; -1 if it is all padding."""
    for item in items(windows.total):
        start, best = windows.at(item), registers([constant(identity_of("Max", x.data.dtype), x.data.dtype), index(-1)])
        for tap in loop(0, taps.total):
            offset, hits = x.locate(plus(start, taps.at(tap))[0])
            value = x.data.load(offset, hits)
            wins = ((best[1] < 0) | (equal(best[0], best[0]) & ((value <= best[0]) ^ True))) & hits
            best[0], best[1] = where(wins, value, best[0]), where(wins, tap, best[1])
        winners.store(item, convert(best[1], winners.dtype))


def _route(dy: Source, winners: Any, dx: Any, pixels: Walk, taps: Walk) -> None:
    for item in items(pixels.total):
        start, total = pixels.at(item), registers([constant(0, dx.dtype)])
        for tap in loop(0, taps.total):
            offset, hits = dy.locate(plus(start, taps.at(tap))[0])
            total[0] = total[0] + dy.data.load(offset, equal(index(winners.load(offset, hits)), tap) & hits)
        dx.store(item, total[0])


def _average(x: Source, counted: tuple[Limit, ...], y: Any, windows: Walk, taps: Walk, *, backward: bool) -> None:
    """Backward, `x` is the gradient of the windows, and each is divided by its count alone."""
    for item in items(windows.total):
        start, totals = windows.at(item), registers([constant(0, y.dtype), index(0)])
        for tap in loop(0, taps.total):
            (place,) = plus(start, taps.at(tap))
            counts = index(1)
            for limit, coordinate in zip(counted, place[1:]):
                counts = where(below(coordinate + limit.origin, limit.size), counts, 0)
            totals[0], totals[1] = x.data.load(item) if backward else totals[0] + x.read(place), totals[1] + counts
        y.store(item, totals[0] / convert(where(totals[1] < 1, 1, totals[1]), y.dtype))


class _Pooling(Geometry):
    def __init__(self, call: Call) -> None:
        shape, self.dtype = call.outputs[0]
        super().__init__(call, shape[0], c=shape[1 if call.attrs["order"] == "NCHW" else -1])
        self.pooled, self.whole = self.image(["c"], self.windows), self.image(["c"], self.pixels)

    def input(self, slot: int) -> Access:
        return self.under_taps(Buffer(slot, self.dtype), self.whole)

    def step(self, kernel: Any, axes: Any, access: Access, *arguments: Any, **options: Any) -> Step:
        points, taps = walk(self.sizes, axes, access), walk(self.sizes, self.taps, access)
        return Step(kernel, blocks_for(points.total), access.source, *arguments, points, taps, **options)

    def average(self, call: Call, target: Buffer, backward: bool) -> Step:
        x, window = self.input(0), self.window
        padded = [Limit(0, sum(parts), 0) for parts in zip(window.size, window.pad_begin, window.pad_end)]
        counted = padded if call.attrs["count_include_pad"] else x.source.limits
        return self.step(_average, self.pooled, x, counted, target, backward=backward)


@planner("MaxPool", device="cuda")
def plan_max_pool(call: Call) -> Program:
    at = _Pooling(call)
    return Program([at.step(_max_pool, at.pooled, at.input(0), Buffer(1, at.dtype))])


@planner("MaxPoolGradient", device="cuda")
def plan_max_pool_gradient(call: Call) -> Program:
    at = _Pooling(call)
    tap_type = np.min_scalar_type(-math.prod(call.window.kernel))
    winners = Buffer(call.workspace(call.inputs[0].size, tap_type), tap_type)
    dy = at.over_pixels(Buffer(0, at.dtype), at.pooled)
    find = at.step(_winners, at.pooled, at.input(1), winners)
    return Program([find, at.step(_route, at.whole, dy, winners, Buffer(2, at.dtype))])


@planner("AveragePool", device="cuda")
def plan_average_pool(call: Call) -> Program:
    at = _Pooling(call)
    return Program([at.average(call, Buffer(1, at.dtype), backward=False)])


@planner("AveragePoolGradient", device="cuda")
def plan_average_pool_gradient(call: Call) -> Program:
    at = _Pooling(call)
    shares = Buffer(call.workspace(call.inputs[0].size, at.dtype), at.dtype)
    divide = at.average(call, shares, backward=True)
    source, target = at.over_pixels(shares, at.pooled), at.plain(Buffer(1, at.dtype), at.whole)
    return Program(lambda alignment: [divide, fold_step(at.sizes, at.whole, at.taps, source, target, alignment)])
