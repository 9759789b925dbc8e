"""Plans the gradient of the weights of a depthwise convolution.

The pixels are divided into parts by the shapes alone. Each part has sums of its own, laid out like the packed
weights, and these are added in order, so the result does not depend on the threads.
"""

import functools
import math
from collections.abc import Callable

from opframe.runtime.call import Call
from opframe.runtime.registry import planner

from ..copying.planning import fill_steps
from ..native.frontend import inlined
from ..native.simd import fma, lane, load, store, zeros
from ..native.tasks import Buffer, Step, Task, task
from ..native.threads import Program
from ..native.values import Pointer, Vector
from ..product.sharing import share
from ..window_walk import Place, WindowReduction, WindowTile, WindowWalk, forward, plan_walk, tile_for, walker
from .depthwise import is_depthwise, work
from .depthwise_rows import CorrelationOperands, RowGeometry, plan_rows, row_correlator, slides

# Clearing and adding a part's sums costs about as much as a few pixels do.
FEWEST_PIXELS, USUAL_PIXELS, MOST_PARTS = 24, 256, 256


@functools.cache
def _by_pixels(tile: WindowTile) -> Callable[..., None]:
    lanes = tile.lanes

    @inlined
    def start(data: CorrelationOperands, place: Place) -> Vector:
        return load(data.dy + place.target + place.channel, lanes)

    @inlined
    def fold(upstream: Vector, data: CorrelationOperands, place: Place, source: int, tap: int) -> Vector:
        sums = data.sums + place.slot * data.taps + tap * lanes
        store(sums, fma(load(data.x + place.channel + source, lanes), upstream, load(sums, lanes)))
        return upstream

    @inlined
    def finish(upstream: Vector, data: CorrelationOperands, place: Place) -> None:
        pass

    return walker(WindowReduction(start, fold, finish), tile)


@functools.cache
def _parts_task(visit: Callable[..., None], lanes: int) -> Task:
    @task
    def depthwise_parts(
        begin: int, end: int, geometry: RowGeometry | WindowWalk, data: CorrelationOperands, sizes: tuple[int, ...]
    ) -> None:
        """An item is a part."""
        items, parts, part_size = sizes
        for part in range(begin, end):
            sums = data.sums + part * part_size
            for at in range(0, part_size, lanes):
                store(sums + at, zeros(sums, lanes))
            own = CorrelationOperands(data.dy, data.x, sums, data.taps)
            first, stop = share(items, parts, part)
            visit(first, stop, geometry, own)

    return depthwise_parts


@functools.cache
def _total_task(lanes: int) -> Task:
    @task
    def depthwise_total(begin: int, end: int, sums: Pointer, dw: Pointer, sizes: tuple[int, ...]) -> None:
        """An item is a vector of channels. It adds up their parts, and unpacks the sums into `dw`."""
        channels, taps, parts, part_size = sizes
        for vector in range(begin, end):
            channel = min(vector * lanes, channels - lanes)
            for tap in range(taps):
                total = zeros(sums, lanes)
                for part in range(parts):
                    total += load(sums + (part * part_size + (vector * taps + tap) * lanes), lanes)
                for i in range(lanes):
                    if channel + i >= vector * lanes:
                        dw[(channel + i) * taps + tap] = lane(total, i)

    return depthwise_total


@planner("ConvWeightGradient", device="cpu", order="NHWC", dtypes="float", priority=1)
def plan_depthwise_weight_gradient(call: Call) -> Program | None:
    (upstream, _), (gradient,), window = call.inputs, call.outputs, call.window
    if not is_depthwise(call, gradient):
        return None
    channels, taps, dtype = gradient.shape[0], math.prod(window.kernel), gradient.dtype
    pixels, tile = math.prod(upstream.shape[:-1]), tile_for(channels, dtype)
    lanes, vectors = tile.lanes, tile.covering(channels)
    dy, x, dw = (Buffer(slot, dtype) for slot in range(3))
    if pixels == 0:
        return Program(fill_steps(dw, [channels * taps], [1], 0), call.threads)
    geometry: RowGeometry | WindowWalk
    if slides(window):
        visit, items = row_correlator(window.kernel[1], window.stride[1], lanes), pixels // window.output[1]
        geometry = plan_rows(window, channels, dtype)
    else:
        visit, items = _by_pixels(tile), pixels
        geometry = plan_walk(call, forward(window), channels, window.kernel)
    wanted = max(min(pixels // FEWEST_PIXELS, 4), min(pixels // USUAL_PIXELS, MOST_PARTS), 1)
    parts = 1 << (min(wanted, items).bit_length() - 1)
    part_size = vectors * taps * lanes
    sums = Buffer(call.workspace(parts * part_size, dtype), dtype)
    data, sizes = CorrelationOperands(dy, x, sums, taps), (channels, taps, parts, part_size)
    steps = [
        Step(_parts_task(visit, lanes), parts, geometry, data, (items, parts, part_size), **work(call)),
        Step(_total_task(lanes), vectors, sums, dw, sizes, bytes=(parts + 3) * part_size * dtype.itemsize),
    ]
    return Program(steps, call.threads)
