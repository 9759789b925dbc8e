"""Plans a depthwise convolution and the gradient of its input.

The usual square kernels slide along rows (`depthwise_rows.py`). Any other window is computed pixel by pixel, on the
walk that pooling uses too. Both read packed weights that lie as [vector of channels][tap][lane].
"""

import functools
import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from opframe.runtime.call import Access, Call
from opframe.runtime.registry import planner, takes_accesses
from opframe.schema.inference import Typed
from opframe.schema.tensor import ArrayType

from ..native import host
from ..native.frontend import inlined
from ..native.simd import at_least, at_most, fma, load, store, zeros
from ..native.tasks import Buffer, Step, Task, task
from ..native.threads import Program
from ..native.values import Pointer, Vector
from ..product.epilogue import apply_rule, channel_epilogue
from ..product.sharing import thread_scratch
from ..window_walk import Place, WindowReduction, WindowTile, WindowWalk, backward, forward, plan_walk, tile_for, walker
from .depthwise_rows import DepthwiseOperands, RowGeometry, plan_rows, row_convolver, row_spreader, slides
from .interleaving import MOST_GROUPS, interleaver

BiasAndStore = tuple[Callable[..., Vector], Callable[..., None]]  # how an output's sum starts, and how it is stored
Visit = Callable[..., None]  # `visit(begin, end, geometry, data)` computes some rows, or some pixels, of the output


@functools.cache
def _pack_task(lanes: int) -> Task:
    @task
    def pack_depthwise(
        begin: int, end: int, w: Pointer, packed: Pointer, filters: Pointer, channels: int, taps: int, flip: bool
    ) -> None:
        for vector in range(begin, end):
            own = filters + min(vector * lanes, channels - lanes)
            for tap in range(taps):
                target = packed + (vector * taps + (taps - 1 - tap if flip else tap)) * lanes
                for i in range(lanes):
                    target[i] = w[own[i] * taps + tap]

    return pack_depthwise


@functools.cache
def _with_epilogue(lanes: int, adds: bool = False, clips: bool = False) -> BiasAndStore:
    @inlined
    def bias_at(data: DepthwiseOperands, channel: int) -> Vector:
        return load(data.epilogue.bias + channel, lanes) if data.epilogue.has_bias else zeros(data.x, lanes)

    @inlined
    def put(total: Vector, data: DepthwiseOperands, offset: int) -> None:
        if adds:
            total += load(data.epilogue.addend + offset, lanes)
        store(data.y + offset, at_most(at_least(total, data.epilogue.low), data.epilogue.high) if clips else total)

    return bias_at, put


@functools.cache
def _without_epilogue(lanes: int) -> BiasAndStore:
    """This serves the sums that a shuffle has yet to reorder."""

    @inlined
    def nothing_at(data: DepthwiseOperands, channel: int) -> Vector:
        return zeros(data.x, lanes)

    @inlined
    def put(total: Vector, data: DepthwiseOperands, offset: int) -> None:
        store(data.y + offset, total)

    return nothing_at, put


@functools.cache
def _pixel_visitor(tile: WindowTile, ends: BiasAndStore) -> Visit:
    lanes, (bias_at, put) = tile.lanes, ends

    @inlined
    def start(data: DepthwiseOperands, place: Place) -> Vector:
        return bias_at(data, place.channel)

    @inlined
    def fold(total: Vector, data: DepthwiseOperands, place: Place, source: int, tap: int) -> Vector:
        weight = load(data.weights + place.slot * data.taps + tap * lanes, lanes)
        return fma(load(data.x + place.channel + source, lanes), weight, total)

    @inlined
    def finish(total: Vector, data: DepthwiseOperands, place: Place) -> None:
        put(total, data, place.target + place.channel)

    return walker(WindowReduction(start, fold, finish), tile)


@functools.cache
def _shuffling(visit: Visit, interleave: Callable[..., None]) -> Visit:
    """Returns a visit that sums into the thread's scratch, and then stores the channels in their shuffled order."""

    @inlined
    def visit_shuffled(begin: int, end: int, geometry: RowGeometry | WindowWalk, data: DepthwiseOperands) -> None:
        start, stop, sums = begin * data.item_size, end * data.item_size, data.scratch
        to_scratch = DepthwiseOperands(
            data.x, data.weights, data.taps, sums + -start, data.item_size, sums, data.epilogue
        )
        visit(begin, end, geometry, to_scratch)
        interleave(sums, geometry.channels, start, stop, data)

    return visit_shuffled


@functools.cache
def _depthwise_task(visit: Visit) -> Task:
    @task
    def depthwise(
        begin: int, end: int, geometry: RowGeometry | WindowWalk, data: DepthwiseOperands, at_once: int
    ) -> None:
        for first in range(begin, end, at_once):
            last = min(first + at_once, end)
            visit(first, last, geometry, data)
            length = (last - first) * data.item_size
            apply_rule(data.epilogue.rule, data.y + first * data.item_size, 1, length, length)

    return depthwise


def is_depthwise(call: Call, weights: ArrayType) -> bool:
    return bool(weights.shape[0] == call.attrs["group"] and weights.shape[-1] == 1)


def _reads_shuffled(typed: Typed, slot: int, access: Access) -> bool:
    channels, *_, width = typed.inputs[1].shape  # type: ignore[union-attr]
    return slot == 0 and 1 < access.shuffled <= MOST_GROUPS and (channels, width) == (typed.attrs["group"], 1)


def _packed_weights(call: Call, tile: WindowTile, flip: bool) -> Buffer:
    """`flip` reverses the taps, for the gradient. Before a shuffle, the filters take the order of the input."""
    weights, groups = call.inputs[1], call._access(0).shuffled
    channels, taps, dtype = weights.shape[0], math.prod(call.window.kernel), weights.dtype
    vectors = tile.covering(channels)
    arrays, size = (Buffer(0, dtype), Buffer(1, dtype)), vectors * taps * tile.lanes
    filters = np.arange(channels).reshape(-1, groups).T.ravel()
    pack = Step(_pack_task(tile.lanes), vectors, *arrays, filters, channels, taps, flip, bytes=12 * size)
    return Buffer(call.packed([1], size, dtype, Program([pack], call.threads), ("depthwise", flip, groups)), dtype)


def work(call: Call) -> dict[str, float]:
    """Returns the bytes and the FLOPs of the whole convolution, or of one of its gradients, as `Step` takes them."""
    planes, w = call.inputs[0].shape[0] * call.attrs["group"], call.window
    moved = planes * (math.prod(w.size) + math.prod(w.output)) * call.outputs[0].dtype.itemsize
    return {"bytes": moved, "flops": 2 * planes * math.prod(w.output) * math.prod(w.kernel)}


def _program(call: Call, weights: Buffer, visit: Visit, geometry: RowGeometry | WindowWalk) -> Program:
    (output,) = call.outputs
    item_size = geometry.channels * (geometry.output_width if isinstance(geometry, RowGeometry) else 1)
    # A rule, or a shuffle, meets its block while that is still in the cache.
    at_once = max(host.L1_BYTES // 4 // (item_size * output.dtype.itemsize), 1)
    y = Buffer(len(call.inputs), output.dtype)
    data = DepthwiseOperands(
        x=Buffer(0, output.dtype),
        weights=weights,
        taps=math.prod(call.window.kernel),
        y=y,
        item_size=item_size,
        scratch=thread_scratch(call, item_size * at_once, output.dtype) if call._access(0).shuffled > 1 else y,
        epilogue=channel_epilogue(call, bias_slot=2),
    )
    step = Step(_depthwise_task(visit), output.size // item_size, geometry, data, at_once, **work(call))
    return Program([step], call.threads)


@planner("Conv", device="cpu", order="NHWC", dtypes="float", priority=1, epilogue=True)
@takes_accesses(_reads_shuffled)
def plan_depthwise(call: Call) -> Program | None:
    weights, w, groups = call.inputs[1], call.window, call._access(0).shuffled
    if not is_depthwise(call, weights):
        return None
    channels, dtype = weights.shape[0], weights.dtype
    tile = tile_for(channels, dtype)
    adds, clips = call.epilogue.addend is not None, call.epilogue.low > -math.inf or call.epilogue.high < math.inf
    ends = _without_epilogue(tile.lanes) if groups > 1 else _with_epilogue(tile.lanes, adds, clips)
    geometry: RowGeometry | WindowWalk
    if slides(w):
        visit, geometry = row_convolver(w.kernel[1], w.stride[1], tile.lanes, *ends), plan_rows(w, channels, dtype)
    else:
        visit, geometry = _pixel_visitor(tile, ends), plan_walk(call, forward(w), channels, w.kernel)
    if groups > 1:
        lanes = tile_for(channels // groups, dtype).lanes
        visit = _shuffling(visit, interleaver(groups, lanes, *_with_epilogue(lanes, adds, clips)))
    return _program(call, _packed_weights(call, tile, flip=False), visit, geometry)


@planner("ConvInputGradient", device="cpu", order="NHWC", dtypes="float", priority=1)
def plan_depthwise_input_gradient(call: Call) -> Program | None:
    """The gradient is a convolution of dY with the flipped weights, under a window that is mirrored likewise."""
    weights, w = call.inputs[1], call.window
    if not is_depthwise(call, weights):
        return None
    channels, dtype = weights.shape[0], weights.dtype
    tile = tile_for(channels, dtype)
    ends, flipped = _with_epilogue(tile.lanes), _packed_weights(call, tile, flip=True)
    pads = tuple((k - 1) * d - pad for k, d, pad in zip(w.kernel, w.dilation, w.pad_begin))
    mirrored = replace(w, size=w.output, output=w.size, pad_begin=pads)
    if slides(mirrored) and w.stride == (1, 1):
        visit = row_convolver(w.kernel[1], 1, tile.lanes, *ends)
    elif slides(mirrored) and w.stride == (2, 2) and w.dilation == (1, 1):
        visit = row_spreader(w.kernel[1], tile.lanes)
    else:
        return _program(call, flipped, _pixel_visitor(tile, ends), plan_walk(call, backward(w), channels, w.kernel))
    return _program(call, flipped, visit, plan_rows(mirrored, channels, dtype))
