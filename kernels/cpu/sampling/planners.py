"""The planners of GridSample and its gradient, in both storage orders, and their tasks."""

import functools
import math
from collections.abc import Callable

import numpy as np

from opframe.runtime.call import Call
from opframe.runtime.registry import planner
from opframe.schema.size import ceil_div
from opframe.schema.tensor import ArrayType, c_strides

from ..copying.planning import copy_steps, fill_steps
from ..native import host
from ..native.frontend import inlined
from ..native.simd import address_of, fma, load, local, pointer_to, prefetch, store, zeros
from ..native.tasks import Buffer, Step, Task, task
from ..native.threads import Program
from ..native.values import Pointer
from .blocks import BlockRoutines, across_channels, across_few_channels, across_points
from .points import PADDINGS, SamplingGeometry, SamplingVariant, Taps, locator, spaced

PREFETCHED_PER_POINT = 4  # pixels of the image
LOCATE_BYTES = 64  # locating a point takes as long as moving this many bytes


@functools.cache
def _sample_task(variant: SamplingVariant, sample: Callable[..., None]) -> Task:
    rank, block, size, lanes = variant.rank, variant.block, variant.taps * variant.block, variant.lanes
    locate, room = locator(variant, False), 2 * size // lanes

    @task
    def grid_sample(begin: int, end: int, x: Pointer, grid: Pointer, y: Pointer, g: SamplingGeometry) -> None:
        tables = _taps_in(local(zeros(g.sizes, lanes), room), local(zeros(grid, lanes), room), size, grid, g)
        for item in range(begin, end):
            image, first, count = _block_of(item, block, g)
            _prefetch_image(x, image, first // block, g)
            locate(grid + (image * g.points + first) * rank, count, g, tables)
            sample(x + image * g.channels * g.pixels, _at_point(y, image, first, g), count, g, tables)

    return grid_sample


@functools.cache
def _grid_gradient_task(variant: SamplingVariant, correlate: Callable[..., None]) -> Task:
    rank, block, size, lanes = variant.rank, variant.block, variant.taps * variant.block, variant.lanes
    locate, store_spaced, room = locator(variant, True), spaced(lanes)[1], (1 + rank) * size // lanes
    taps, side, shift = variant.taps, variant.side, variant.shift

    @task
    def grid_gradient(
        begin: int, end: int, dy: Pointer, x: Pointer, grid: Pointer, dgrid: Pointer, g: SamplingGeometry
    ) -> None:
        tables = _taps_in(local(zeros(g.sizes, lanes), room), local(zeros(grid, lanes), room), size, grid, g)
        dots, slopes = tables.weights, tables.slopes
        for item in range(begin, end):
            image, first, count = _block_of(item, block, g)
            start = (image * g.points + first) * rank
            _prefetch_image(x, image, first // block, g)
            locate(grid + start, count, g, tables)
            correlate(x + image * g.channels * g.pixels, _at_point(dy, image, first, g), count, g, tables, dots)
            for point in range(0, count, lanes):
                for axis in range(rank):
                    # The slopes along an axis sum to 0, so taking differences keeps a flat image's gradient exactly 0.
                    total = zeros(grid, lanes)
                    for tap in range(taps):
                        at, back = tap * block + point, (tap & ((side - 1) << axis * shift)) * block
                        if back > 0:
                            rise = load(dots + at, lanes) - load(dots + (at - back), lanes)
                            total = fma(load(slopes + (axis * size + at), lanes), rise, total)
                    store_spaced(dgrid + (start + point * rank + axis), rank, count - point, total)

    return grid_gradient


@functools.cache
def _image_gradient_task(variant: SamplingVariant, scatter: Callable[..., None]) -> Task:
    """An item owns a band of one image's pixels and goes through all the points in order.

    So each sum has one order, however many bands there are.
    """
    rank, block, size, lanes = variant.rank, variant.block, variant.taps * variant.block, variant.lanes
    locate, room = locator(variant, False), 2 * size // lanes

    @inlined
    def clear(target: Pointer, count: int) -> None:
        for at in range(0, count - lanes + 1, lanes):
            store(target + at, zeros(target, lanes))
        for at in range(count - count % lanes, count):
            target[at] = 0

    @task
    def image_gradient(
        begin: int, end: int, dy: Pointer, grid: Pointer, dx: Pointer, g: SamplingGeometry, bands: int
    ) -> None:
        tables = _taps_in(local(zeros(g.sizes, lanes), room), local(zeros(grid, lanes), room), size, grid, g)
        for item in range(begin, end):
            image, band = divmod(item, bands)
            target = dx + image * g.channels * g.pixels
            low = g.pixels * band // bands * g.image_stride
            extent = g.pixels * (band + 1) // bands * g.image_stride - low
            for plane in range(g.channels // g.image_stride):
                clear(target + (plane * g.image_plane + low), extent)
            for first in range(0, g.points, block):
                count = min(block, g.points - first)
                locate(grid + (image * g.points + first) * rank, count, g, tables)
                scatter(target, _at_point(dy, image, first, g), count, g, tables, low, extent)

    return image_gradient


@inlined
def _taps_in(integers: Pointer, floats: Pointer, size: int, grid: Pointer, g: SamplingGeometry) -> Taps:
    """Lay the tables out in two arrays on the stack. Those are allocated as vectors, which aligns the tables."""
    offsets, weights = pointer_to(integers, g.sizes), pointer_to(floats, grid)
    return Taps(offsets, offsets + size, weights, weights + size)


@inlined
def _prefetch_image(x: Pointer, image: int, block: int, g: SamplingGeometry) -> None:
    """The first blocks prefetch the image in order, since the hardware cannot foresee a slanted path through it."""
    size = g.channels * g.pixels
    at = x + (image * size + min(block * g.prefetched, size))
    stop = x + (image * size + min((block + 1) * g.prefetched, size))
    for line in range(address_of(at), address_of(stop), host.CACHE_LINE):
        prefetch(pointer_to(line, x))


@inlined
def _block_of(item: int, block: int, g: SamplingGeometry) -> tuple[int, int, int]:
    """An item's image, its first point, and its number of points."""
    image, index = divmod(item, (g.points + block - 1) // block)
    return image, index * block, min(block, g.points - index * block)


@inlined
def _at_point(output: Pointer, image: int, point: int, g: SamplingGeometry) -> Pointer:
    return output + (image * g.channels * g.points + point * g.output_stride)


def _configure(
    call: Call, features: ArrayType, grid: ArrayType
) -> tuple[SamplingVariant, BlockRoutines, SamplingGeometry]:
    last, mode, lanes = call.attrs["order"] == "NHWC", call.attrs["mode"], host.lanes(features.dtype)
    channels, size = (features.shape[-1], features.shape[1:-1]) if last else (features.shape[1], features.shape[2:])
    pixels, points = math.prod(size), math.prod(grid.shape[1:-1])
    # Transposing there and back is cheaper than gathering lane by lane, unless most pixels go unread.
    transposed = channels >= lanes and pixels <= 2 * points
    strides = (1, channels, 1, channels) if last or transposed else (pixels, 1, points, 1)
    index_type = np.int32 if channels * pixels < 2**30 else np.int64
    sizes = np.array(size[::-1], index_type)
    axis_strides = np.array(c_strides(size)[::-1], index_type) * strides[1]
    padding, aligned = PADDINGS.index(call.attrs["padding_mode"]), call.attrs["align_corners"]
    variant = SamplingVariant(len(size), mode, lanes, mode == "linear" and strides[1] == 1 and size[-1] > 1)
    worth_prefetching = channels < lanes and pixels <= min(
        PREFETCHED_PER_POINT * points, host.L3_BYTES // host.CACHE_LINE
    )
    prefetched = PREFETCHED_PER_POINT * channels * variant.block if worth_prefetching else 0
    if strides[1] <= 1:
        routines = across_points(variant)
    elif channels >= lanes:
        routines = across_channels(variant)
    else:
        routines = across_few_channels(variant, 4 if channels <= 4 else lanes)
    geometry = SamplingGeometry(sizes, axis_strides, padding, aligned, channels, pixels, points, prefetched, *strides)
    return variant, routines, geometry


def _work(variant: SamplingVariant, g: SamplingGeometry, batch: int, itemsize: int) -> tuple[int, int]:
    """The number of blocks in a batch, and an estimate of the bytes that a routine moves for them."""
    each = LOCATE_BYTES + variant.taps * g.channels * itemsize
    return batch * ceil_div(g.points, variant.block), batch * g.points * each


class _BatchParts:
    """Splits the batch into parts, if its NCHW images are transposed to channels last on the way.

    A part is so small that its transposed images are still in the caches when they are read.
    """

    def __init__(self, call: Call, g: SamplingGeometry) -> None:
        self._call, self._tensors, self._channels = call, [*call.inputs, *call.outputs], g.channels
        self._transposed = call.attrs["order"] == "NCHW" and g.image_stride > 1
        batch, itemsize = call.inputs[0].shape[0], call.inputs[0].dtype.itemsize
        fitting = call.threads * host.L2_BYTES // max(g.channels * (g.pixels + g.points) * itemsize, 1)
        self._most = max(min(fitting, batch) if self._transposed else batch, 1)
        self.ranges = [range(first, min(first + self._most, batch)) for first in range(0, batch, self._most)]
        self._workspaces: dict[int, Buffer] = {}

    def in_place(self, slot: int, part: range) -> Buffer:
        tensor = self._tensors[slot]
        return Buffer(slot, tensor.dtype, part.start * math.prod(tensor.shape[1:]))

    def images(self, slot: int, part: range) -> tuple[Buffer, list[Step]]:
        """Where the task finds the images of `slot`, and the steps that bring an input there or an output back."""
        given, tensor = self.in_place(slot, part), self._tensors[slot]
        if not self._transposed:
            return given, []
        shape = len(part), self._channels, math.prod(tensor.shape[2:])
        first, last = c_strides(shape), (math.prod(shape[1:]), 1, self._channels)
        if slot not in self._workspaces:
            self._workspaces[slot] = Buffer(self._call.workspace((self._most, *shape[1:]), tensor.dtype), tensor.dtype)
        moved = self._workspaces[slot]
        if slot < len(self._call.inputs):
            return moved, copy_steps(given, moved, shape, first, last)
        return moved, copy_steps(moved, given, shape, last, first)


@planner("GridSample", device="cpu", dtypes="float")
def plan_grid_sample(call: Call) -> Program:
    features, grid = call.inputs
    variant, routines, geometry = _configure(call, features, grid)
    parts, sample, steps = _BatchParts(call, geometry), _sample_task(variant, routines.sample), []
    for part in parts.ranges:
        (x, before), points, (y, after) = parts.images(0, part), parts.in_place(1, part), parts.images(2, part)
        blocks, moved = _work(variant, geometry, len(part), features.dtype.itemsize)
        steps += [*before, Step(sample, blocks, x, points, y, geometry, bytes=moved), *after]
    return Program(steps, call.threads)


@planner("GridSampleGradient", device="cpu", dtypes="float")
def plan_grid_sample_gradient(call: Call) -> Program:
    (_, features, grid), (for_image, for_grid) = call.inputs, call.outputs
    variant, routines, geometry = _configure(call, features, grid)
    parts, itemsize, steps = _BatchParts(call, geometry), features.dtype.itemsize, []
    is_flat = variant.mode == "nearest" or geometry.channels == 0
    if for_grid is not None and is_flat:
        steps += fill_steps(Buffer(4, grid.dtype), [grid.size], [1], 0)
    for part in parts.ranges:
        (dy, before), points = parts.images(0, part), parts.in_place(2, part)
        blocks, moved = _work(variant, geometry, len(part), itemsize)
        steps += before
        if for_grid is not None and not is_flat:
            gradient, (x, before) = _grid_gradient_task(variant, routines.correlate), parts.images(1, part)
            steps += [*before, Step(gradient, blocks, dy, x, points, parts.in_place(4, part), geometry, bytes=moved)]
        if for_image is not None and geometry.channels:
            # Every band locates all the points again, so there are only as many as keep the threads busy.
            bands = 1 if len(part) >= 2 * call.threads else ceil_div(call.threads, len(part))
            gradient, (dx, after) = _image_gradient_task(variant, routines.scatter), parts.images(3, part)
            moved += len(part) * geometry.channels * geometry.pixels * itemsize
            steps += [Step(gradient, len(part) * bands, dy, points, dx, geometry, bands, bytes=moved), *after]
    return Program(steps, call.threads)
