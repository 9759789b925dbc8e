"""Depthwise convolution and its input gradient, channels last.

Packed weights lie as [vector of channels][tap][lane]. A vector that would pass the last channel is
moved back, and repeats some of the one before.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from opframe.runtime.call import Call
from opframe.runtime.registry import planner
from opframe.schema.window import Window

from ..loops.epilogues import rule_table
from ..native import host
from ..native.frontend import inlined
from ..native.simd import at_least, at_most, call_native, fma, load, store, zeros
from ..native.tasks import Buffer, Step, Task, task
from ..native.threads import Program
from ..window_walk import Reach, Reduction, WindowTile, backward, forward, plan_walk, tile_for, walker
from .depthwise_rows import plan_rows, row_convolver, row_spreader, slides


class Operands(NamedTuple):
    x: Any
    weights: Any
    taps: int
    y: Any
    bias: Any
    has_bias: bool
    addend: Any
    has_addend: bool
    low: Any
    high: Any
    rule: Any  # a rule table


@functools.cache
def _pack_task(lanes: int) -> Task:
    @task
    def pack_depthwise(begin: int, end: int, w: Any, packed: Any, channels: int, taps: int, flip: bool) -> None:
        for vector in range(begin, end):
            source = w + min(vector * lanes, channels - lanes) * taps
            for tap in range(taps):
                target = packed + (vector * taps + (taps - 1 - tap if flip else tap)) * lanes
                for i in range(lanes):
                    target[i] = source[i * taps + tap]

    return pack_depthwise


@functools.cache
def _ends(lanes: int) -> tuple[Callable[..., Any], Callable[..., None]]:
    """How an output's total starts, and how it is stored."""

    @inlined
    def bias_at(data: Any, channel: int) -> Any:
        return load(data.bias + channel, lanes) if data.has_bias else zeros(data.x, lanes)

    @inlined
    def put(total: Any, data: Any, offset: int) -> None:
        if data.has_addend:
            total += load(data.addend + offset, lanes)
        store(data.y + offset, at_most(at_least(total, data.low), data.high))

    return bias_at, put


@functools.cache
def _rows_task(convolve: Callable[..., None]) -> Task:
    @task
    def depthwise_rows(begin: int, end: int, rows: Any, data: Any) -> None:
        length = rows.output_width * rows.channels
        for row in range(begin, end):
            convolve(row, rows, data)
            if data.rule[0]:
                call_native(data.rule[0], data.y + row * length, 1, length, length, data.rule + 1)

    return depthwise_rows


@functools.cache
def _walking_task(tile: WindowTile) -> Task:
    lanes = tile.lanes
    bias_at, put = _ends(lanes)

    @inlined
    def start(data: Any, place: Any) -> Any:
        return bias_at(data, place.channel)

    @inlined
    def fold(total: Any, data: Any, place: Any, source: int, tap: int) -> Any:
        weight = load(data.weights + place.slot * data.taps + tap * lanes, lanes)
        return fma(load(data.x + place.channel + source, lanes), weight, total)

    @inlined
    def finish(total: Any, data: Any, place: Any) -> None:
        put(total, data, place.target + place.channel)

    visit = walker(Reduction(start, fold, finish), tile)

    @task
    def depthwise_pixels(begin: int, end: int, walk: Any, data: Any, at_once: int) -> None:
        for first in range(begin, end, at_once):
            last = min(first + at_once, end)
            visit(first, last, walk, data)
            if data.rule[0]:
                length = (last - first) * walk.channels
                call_native(data.rule[0], data.y + first * walk.channels, 1, length, length, data.rule + 1)

    return depthwise_pixels


def is_depthwise(call: Call, weights: Any) -> bool:
    return bool(weights.shape[0] == call.attrs["group"] and weights.shape[-1] == 1)


def _operands(call: Call, tile: WindowTile, flip: bool) -> Operands:
    """Of Conv, or with `flip` of its input gradient."""
    weights, epilogue = call.inputs[1], call.epilogue
    channels, taps, dtype = weights.shape[0], math.prod(call.window.kernel), weights.dtype
    lanes, vectors = tile.lanes, tile.covering(channels)
    arrays, size = (Buffer(0, dtype), Buffer(1, dtype)), vectors * taps * lanes
    pack = Step(_pack_task(lanes), vectors, *arrays, channels, taps, flip, bytes=12 * size)
    packed = call.packed([1], size, dtype, Program([pack], call.threads), ("depthwise", flip))
    y, has_bias = Buffer(len(call.inputs), dtype), not flip and call.inputs[2] is not None
    addend = y if epilogue.addend is None else Buffer(epilogue.addend, dtype)
    return Operands(
        x=Buffer(0, dtype),
        weights=Buffer(packed, dtype),
        taps=taps,
        y=y,
        bias=Buffer(2, dtype),
        has_bias=has_bias,
        addend=addend,
        has_addend=epilogue.addend is not None,
        low=dtype.type(epilogue.low),
        high=dtype.type(epilogue.high),
        rule=rule_table(epilogue.rule, dtype),
    )


def work(call: Call) -> dict[str, float]:
    """What a step over the whole convolution, or one of its gradients, moves and computes."""
    planes, w = call.inputs[0].shape[0] * call.attrs["group"], call.window
    moved = planes * (math.prod(w.size) + math.prod(w.output)) * call.outputs[0].dtype.itemsize
    return {"bytes": moved, "flops": 2 * planes * math.prod(w.output) * math.prod(w.kernel)}


def _by_rows(call: Call, data: Operands, window: Window, convolve: Callable[..., None]) -> Program:
    (output,) = call.outputs
    rows = plan_rows(window, output.shape[-1], output.dtype)
    step = Step(_rows_task(convolve), output.shape[0] * rows.output_height, rows, data, **work(call))
    return Program([step], call.threads)


def _by_pixels(call: Call, data: Operands, reaches: list[Reach], tile: WindowTile) -> Program:
    (output,) = call.outputs
    channels, pixels = output.shape[-1], math.prod(output.shape[:-1])
    walk = plan_walk(call, reaches, channels, call.window.kernel)
    # A rule meets its block while that is still in the cache.
    at_once = max(host.L1_BYTES // 2 // (channels * output.dtype.itemsize), 1) if data.rule[0] else pixels
    return Program([Step(_walking_task(tile), pixels, walk, data, at_once, **work(call))], call.threads)


@planner("Conv", device="cpu", order="NHWC", dtypes="float", priority=1, epilogue=True)
def plan_depthwise(call: Call) -> Program | None:
    weights, w = call.inputs[1], call.window
    if not is_depthwise(call, weights):
        return None
    tile = tile_for(weights.shape[0], weights.dtype)
    data = _operands(call, tile, flip=False)
    if slides(w):
        return _by_rows(call, data, w, row_convolver(w.kernel[1], w.stride[1], tile.lanes, *_ends(tile.lanes)))
    return _by_pixels(call, data, forward(w), tile)


@planner("ConvInputGradient", device="cpu", order="NHWC", dtypes="float", priority=1)
def plan_depthwise_input_gradient(call: Call) -> Program | None:
    weights, w = call.inputs[1], call.window
    if not is_depthwise(call, weights):
        return None
    tile = tile_for(weights.shape[0], weights.dtype)
    data = _operands(call, tile, flip=True)
    pads = tuple((k - 1) * d - pad for k, d, pad in zip(w.kernel, w.dilation, w.pad_begin))
    mirrored = replace(w, size=w.output, output=w.size, pad_begin=pads)
    if slides(mirrored) and w.stride == (1, 1):
        return _by_rows(call, data, mirrored, row_convolver(w.kernel[1], 1, tile.lanes, *_ends(tile.lanes)))
    if slides(mirrored) and w.stride == (2, 2) and w.dilation == (1, 1):
        return _by_rows(call, data, mirrored, row_spreader(w.kernel[1], tile.lanes))
    return _by_pixels(call, data, backward(w), tile)
