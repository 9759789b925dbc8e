"""Depthwise integer convolution, as a reduction of the window walk. A tap in the padding adds 0, and is skipped."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from opframe.runtime.call import Call

from ...rules.quantizing import slots_of
from ..convolution.depthwise import work
from ..native.frontend import inlined
from ..native.simd import convert, load, pointer_to
from ..native.tasks import Buffer, Step, Task, task
from ..native.threads import Program
from ..window_walk import Reduction, WindowTile, forward, plan_walk, tile_for, walker
from .microkernel import dot_of, pair_instruction
from .terms import Bytes, Output, bytes_of, finisher, limits_of, plan_output, zero_of


class Operands(NamedTuple):
    x: Any
    zero: int
    weights: Any
    channels: int
    output: Output
    limits: tuple[Any, Any, Any]


@task
def _pack_taps(begin: int, end: int, w: Bytes, packed: Any, channels: int, taps: int) -> None:
    """As [tap][channel]. A word is a weight and a 0, which cancels the upper half of an activation's word."""
    for channel in range(begin, end):
        for tap in range(taps):
            value = (np.int64(w.data[channel * taps + tap]) ^ w.flip) - zero_of(w, channel)
            packed[tap * channels + channel] = value & 0xFFFF


@functools.cache
def _walking_task(tile: WindowTile, signed: bool) -> Task:
    lanes, element = tile.lanes, np.int8 if signed else np.uint8
    dot, (bias_at, multipliers_at, put) = dot_of(2, pair_instruction(lanes)), finisher(lanes)

    @inlined
    def start(data: Any, place: Any) -> Any:
        return bias_at(data.output, place.channel)

    @inlined
    def fold(total: Any, data: Any, place: Any, source: int, tap: int) -> Any:
        centred = convert(load(data.x + place.channel + source, lanes), np.int32) - data.zero
        return dot(total, centred, load(data.weights + place.channel + tap * data.channels, lanes))

    @inlined
    def finish(total: Any, data: Any, place: Any) -> None:
        multipliers = multipliers_at(data.output, place.channel)
        put(total, data.output, multipliers, data.limits, place.target + place.channel, lanes)

    visit = walker(Reduction(start, fold, finish), tile)

    @task
    def depthwise_integers(begin: int, end: int, walk: Any, x: Bytes, weights: Any, output: Output) -> None:
        zero = zero_of(x, 0) - x.flip
        visit(
            begin,
            end,
            walk,
            Operands(pointer_to(x.data, element), zero, weights, walk.channels, output, limits_of(output)),
        )

    return depthwise_integers


def depthwise_steps(call: Call) -> list[Step]:
    slots, (*pixels, channels), taps = slots_of(call), call.outputs[0].shape, math.prod(call.window.kernel)
    weights = bytes_of(call, slots.w, slots.w_zero_point, at=(0, 1))
    pack = Program([Step(_pack_taps, channels, weights, Buffer(2, np.int32), channels, taps)], 1)
    packed = call.packed((slots.w, slots.w_zero_point), taps * channels, np.int32, pack, "depthwise")
    x, walk = (
        bytes_of(call, slots.x, slots.x_zero_point),
        plan_walk(call, forward(call.window), channels, call.window.kernel),
    )
    walking = _walking_task(tile_for(channels, np.int32), bool(x.flip))
    arguments = walk, x, Buffer(packed, np.int32), plan_output(call, channels)
    return [Step(walking, math.prod(pixels), *arguments, **work(call))]
