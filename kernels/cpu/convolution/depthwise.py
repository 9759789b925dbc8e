"""Depthwise convolution and its input gradient, channels last.

Packed weights lie as [vector of channels][tap][lane]. A vector that would pass the last channel is
moved back, and repeats some of the one before.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from opframe.runtime.call import Access, Call
from opframe.runtime.registry import planner, takes_accesses
from opframe.schema.inference import Typed
from opframe.schema.size import ceil_div

from ..loops.epilogues import rule_table
from ..native import host
from ..native.frontend import inlined
from ..native.simd import at_least, at_most, call_native, fma, load, store, zeros
from ..native.tasks import Buffer, Step, Task, task
from ..native.threads import Program
from ..window_walk import Reduction, WindowTile, WindowWalk, backward, forward, plan_walk, tile_for, walker
from .depthwise_rows import Rows, plan_rows, row_convolver, row_spreader, slides
from .interleaving import MOST_GROUPS, interleaver

Ends = tuple[Callable[..., Any], Callable[..., None]]  # how an output's total starts, and how it is stored
Visit = Callable[..., None]  # (begin, end, geometry, data), over rows or pixels of the output


class Operands(NamedTuple):
    x: Any
    weights: Any
    taps: int
    y: Any
    item_size: int  # of a row of the output, or of a pixel
    scratch: Any  # for the sums before a shuffle
    bias: Any
    has_bias: bool
    addend: Any
    low: Any
    high: Any
    rule: Any  # a rule table


class Sums(NamedTuple):
    x: Any
    weights: Any
    taps: int
    y: Any


@functools.cache
def _pack_task(lanes: int) -> Task:
    @task
    def pack_depthwise(
        begin: int, end: int, w: Any, packed: Any, filters: Any, channels: int, taps: int, flip: bool
    ) -> None:
        for vector in range(begin, end):
            own = filters + min(vector * lanes, channels - lanes)
            for tap in range(taps):
                target = packed + (vector * taps + (taps - 1 - tap if flip else tap)) * lanes
                for i in range(lanes):
                    target[i] = w[own[i] * taps + tap]

    return pack_depthwise


@functools.cache
def _ends(lanes: int, adds: bool = False, clips: bool = False) -> Ends:
    @inlined
    def bias_at(data: Any, channel: int) -> Any:
        return load(data.bias + channel, lanes) if data.has_bias else zeros(data.x, lanes)

    @inlined
    def put(total: Any, data: Any, offset: int) -> None:
        if adds:
            total += load(data.addend + offset, lanes)
        store(data.y + offset, at_most(at_least(total, data.low), data.high) if clips else total)

    return bias_at, put


@functools.cache
def _plain_ends(lanes: int) -> Ends:
    """For `Sums`."""

    @inlined
    def nothing_at(data: Any, channel: int) -> Any:
        return zeros(data.x, lanes)

    @inlined
    def put(total: Any, data: Any, offset: int) -> None:
        store(data.y + offset, total)

    return nothing_at, put


@functools.cache
def _pixel_visitor(tile: WindowTile, ends: Ends) -> Visit:
    lanes, (bias_at, put) = tile.lanes, ends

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

    return walker(Reduction(start, fold, finish), tile)


@functools.cache
def _shuffling(visit: Visit, interleave: Callable[..., None]) -> Visit:
    @inlined
    def visit_shuffled(begin: int, end: int, geometry: Any, data: Any) -> None:
        start, stop = begin * data.item_size, end * data.item_size
        visit(begin, end, geometry, Sums(data.x, data.weights, data.taps, data.scratch + -start))
        interleave(data.scratch, geometry.channels, start, stop, data)

    return visit_shuffled


@functools.cache
def _depthwise_task(visit: Visit) -> Task:
    @task
    def depthwise(begin: int, end: int, geometry: Any, data: Any, at_once: int) -> None:
        for first in range(begin, end, at_once):
            last = min(first + at_once, end)
            visit(first, last, geometry, data)
            if data.rule[0]:
                length = (last - first) * data.item_size
                call_native(data.rule[0], data.y + first * data.item_size, 1, length, length, data.rule + 1)

    return depthwise


def is_depthwise(call: Call, weights: Any) -> bool:
    return bool(weights.shape[0] == call.attrs["group"] and weights.shape[-1] == 1)


def _reads_shuffled(typed: Typed, slot: int, access: Access) -> bool:
    channels, *_, width = typed.inputs[1].shape  # type: ignore[union-attr]
    return slot == 0 and 1 < access.shuffled <= MOST_GROUPS and (channels, width) == (typed.attrs["group"], 1)


def _operands(call: Call, tile: WindowTile, flip: bool, item_size: int, at_once: int) -> Operands:
    """Of Conv, or with `flip` of its input gradient."""
    weights, epilogue, groups = call.inputs[1], call.epilogue, call._access(0).shuffled
    channels, taps, dtype = weights.shape[0], math.prod(call.window.kernel), weights.dtype
    lanes, vectors = tile.lanes, tile.covering(channels)
    arrays, size = (Buffer(0, dtype), Buffer(1, dtype)), vectors * taps * lanes
    filters = np.arange(channels).reshape(-1, groups).T.ravel()
    pack = Step(_pack_task(lanes), vectors, *arrays, filters, channels, taps, flip, bytes=12 * size)
    packed = call.packed([1], size, dtype, Program([pack], call.threads), ("depthwise", flip, groups))
    y, has_bias = Buffer(len(call.inputs), dtype), not flip and call.inputs[2] is not None
    addend = y if epilogue.addend is None else Buffer(epilogue.addend, dtype)
    room = ceil_div(item_size * at_once, host.CACHE_LINE) * host.CACHE_LINE
    return Operands(
        x=Buffer(0, dtype),
        weights=Buffer(packed, dtype),
        taps=taps,
        y=y,
        item_size=item_size,
        scratch=Buffer(call.workspace(call.threads * room, dtype), dtype, per_thread=room) if groups > 1 else y,
        bias=Buffer(2, dtype),
        has_bias=has_bias,
        addend=addend,
        low=dtype.type(epilogue.low),
        high=dtype.type(epilogue.high),
        rule=rule_table(epilogue.rule, dtype),
    )


def work(call: Call) -> dict[str, float]:
    """What a step over the whole convolution, or one of its gradients, moves and computes."""
    planes, w = call.inputs[0].shape[0] * call.attrs["group"], call.window
    moved = planes * (math.prod(w.size) + math.prod(w.output)) * call.outputs[0].dtype.itemsize
    return {"bytes": moved, "flops": 2 * planes * math.prod(w.output) * math.prod(w.kernel)}


def _program(call: Call, tile: WindowTile, flip: bool, visit: Visit, geometry: Rows | WindowWalk) -> Program:
    (output,) = call.outputs
    item_size = geometry.channels * (geometry.output_width if isinstance(geometry, Rows) else 1)
    # A rule, or a shuffle, meets its block while that is still in the cache.
    at_once = max(host.L1_BYTES // 4 // (item_size * output.dtype.itemsize), 1)
    arguments = geometry, _operands(call, tile, flip, item_size, at_once), at_once
    return Program([Step(_depthwise_task(visit), output.size // item_size, *arguments, **work(call))], call.threads)


@planner("Conv", device="cpu", order="NHWC", dtypes="float", priority=1, epilogue=True)
@takes_accesses(_reads_shuffled)
def plan_depthwise(call: Call) -> Program | None:
    weights, w, groups = call.inputs[1], call.window, call._access(0).shuffled
    if not is_depthwise(call, weights):
        return None
    channels, dtype = weights.shape[0], weights.dtype
    tile = tile_for(channels, dtype)
    finish = call.epilogue.addend is not None, call.epilogue.low > -math.inf or call.epilogue.high < math.inf
    ends = _plain_ends(tile.lanes) if groups > 1 else _ends(tile.lanes, *finish)
    geometry: Rows | WindowWalk
    if slides(w):
        visit, geometry = row_convolver(w.kernel[1], w.stride[1], tile.lanes, *ends), plan_rows(w, channels, dtype)
    else:
        visit, geometry = _pixel_visitor(tile, ends), plan_walk(call, forward(w), channels, w.kernel)
    if groups > 1:
        lanes = tile_for(channels // groups, dtype).lanes
        visit = _shuffling(visit, interleaver(groups, lanes, *_ends(lanes, *finish)))
    return _program(call, tile, False, visit, geometry)


@planner("ConvInputGradient", device="cpu", order="NHWC", dtypes="float", priority=1)
def plan_depthwise_input_gradient(call: Call) -> Program | None:
    weights, w = call.inputs[1], call.window
    if not is_depthwise(call, weights):
        return None
    channels, dtype = weights.shape[0], weights.dtype
    tile = tile_for(channels, dtype)
    ends = _ends(tile.lanes)
    pads = tuple((k - 1) * d - pad for k, d, pad in zip(w.kernel, w.dilation, w.pad_begin))
    mirrored = replace(w, size=w.output, output=w.size, pad_begin=pads)
    if slides(mirrored) and w.stride == (1, 1):
        visit = row_convolver(w.kernel[1], 1, tile.lanes, *ends)
    elif slides(mirrored) and w.stride == (2, 2) and w.dilation == (1, 1):
        visit = row_spreader(w.kernel[1], tile.lanes)
    else:
        return _program(call, tile, True, _pixel_visitor(tile, ends), plan_walk(call, backward(w), channels, w.kernel))
    return _program(call, tile, True, visit, plan_rows(mirrored, channels, dtype))
