"""Winograd's minimal filtering for float32 3x3 convolutions of stride 1, and for their gradients.

It needs 2.25 or 4 times fewer multiplications, and is chosen where a cost model says that it wins. Its
rounding error is a few times that of the direct sum, relative to the largest values of a tile. A NaN or
infinity in the input spreads over the whole tile of 2 x 2 or 4 x 4 outputs, not only over its windows.
"""

import itertools
import math
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from opframe.runtime.call import Call, Epilogue
from opframe.runtime.registry import planner, takes_placement
from opframe.schema.size import ceil_div

from ..loops.epilogues import rule_table
from ..native import host
from ..native.simd import pointer_to
from ..native.tasks import Buffer, Step, task
from ..native.threads import Program
from ..product import microkernel
from ..product.description import Axis, Product
from ..product.macrokernel import NO_BOUNDS, Finish, prefetch_stride, share
from ..product.microkernel import Prefetching, Strip, invoke
from ..product.panels import COLUMNS, FIRST_COLUMN, MR, NR, PANEL_WORDS, ROUTINE
from ..product.planning import finishing, first_of, multiply_step, pack_step
from . import direct, gradients
from . import winograd_transforms as transforms
from .winograd_transforms import FromPlanes, Planes, Tiling, ToPlanes

Method = Callable[[Call], Program]

FLOAT = np.dtype(np.float32)
LINE = host.CACHE_LINE // FLOAT.itemsize
LEAST_CHANNELS = LINE
SIDES = (2, 4)

# Costs, in multiply-adds of the microkernel.
TRANSFORM_COST = 14  # of an element of a plane
FETCH_COST = 14  # of a weight that comes from memory, which overlaps with the work on it
REFETCH_COST = 2  # of a weight, for each further block of tiles
PACK_COST, FILTER_TRANSFORM_COST = 8, 36  # of a weight, and of a transformed one, when they are not constant

PLANES_BYTES = host.L2_BYTES // 2
LEAST_TILES, MOST_TILES = 32, 48  # bounds on the limit of tiles in one item
CHUNK_BYTES = 4 << 20  # the planes of a weight gradient, unless that is under LEAST_CHUNK tiles
LEAST_CHUNK = 128


class Layer(NamedTuple):
    """A correlation from images of `size` x `channels` to images of `output` x `filters`."""

    batch: int
    size: tuple[int, ...]
    output: tuple[int, ...]
    pad: tuple[int, ...]
    channels: int
    filters: int

    def tiles(self, side: int) -> int:
        return self.batch * math.prod(ceil_div(size, side) for size in self.output)

    def tilings(self, side: int) -> tuple[Tiling, Tiling]:
        """Of the input and of the output."""
        down, across = (ceil_div(size, side) for size in self.output)
        (height, width), (top, left), (rows, columns) = self.size, self.pad, self.output
        return Tiling(height, width, self.channels, down, across, top, left), Tiling(
            rows, columns, self.filters, down, across
        )

    def cost(self, side: int, constant: bool) -> float:
        """For each pair of channel and filter. Side 0 is the direct method."""
        if side == 0:
            return 9 * (max(self.batch * math.prod(self.output), FETCH_COST) + (not constant) * PACK_COST)
        tiles = self.tiles(side)
        transformed = tiles * TRANSFORM_COST * (1 / self.channels + 1 / self.filters)
        points = (side + 2) ** 2
        uncached = points * self.channels * self.filters * FLOAT.itemsize > host.L3_BYTES * 3 // 4
        filtered = 0 if constant else FILTER_TRANSFORM_COST + 2 * FETCH_COST * uncached
        return points * (max(tiles, FETCH_COST) + transformed + filtered)


def _forward_layer(call: Call, batch: int, weights_shape: tuple[int, ...]) -> Layer | None:
    window, filters, channels = call.window, weights_shape[0], weights_shape[-1]
    geometry = tuple(map(tuple, (window.kernel, window.stride, window.dilation)))
    if geometry != ((3, 3), (1, 1), (1, 1)) or call.attrs["group"] != 1 or min(filters, channels) < LEAST_CHANNELS:
        return None
    layer = Layer(batch, window.size, window.output, window.pad_begin, channels, filters)
    return layer if layer.tiles(2) else None


def _plane_stride(elements: int) -> int:
    """An odd number of cache lines, so that the planes fall in different sets of the caches."""
    return (ceil_div(elements, LINE) | 1) * LINE


@task
def _transform_to_planes(begin: int, end: int, routine: int, job: ToPlanes, first: int) -> None:
    p = job.planes
    planes = Planes(p.data + begin * p.tile_stride, p.tile_stride, p.plane_stride, p.channels)
    invoke(routine, first + begin, first + end, ToPlanes(job.images, job.tiling, planes, job.zeros))


@task
def _transform_from_planes(
    begin: int, end: int, routine: int, images: Any, t: Tiling, p: Planes, bias: Any, bounds: Any, rule: Any
) -> None:
    planes = Planes(p.data + begin * p.tile_stride, p.tile_stride, p.plane_stride, p.channels)
    invoke(routine, begin, end, FromPlanes(images, t, planes, bias, pointer_to(0, images), bounds, rule))


class Plan(NamedTuple):
    tiles: int
    tile_blocks: int
    column_blocks: int
    points: int  # of a tile
    source: Tiling
    target: Tiling
    input_routine: int
    output_routine: int
    panels: Any
    panel_count: int
    input_rows: Any  # each tile's offset in a plane
    input_stride: int
    sum_rows: Any
    sum_stride: int
    zeros: Any


@task
def _convolve(begin: int, end: int, arrays: tuple[Any, ...], inputs: Any, sums: Any, p: Plan, finish: Finish) -> None:
    """An item takes some tiles through all three stages, a panel of filters at a time, within the caches."""
    x, weights, y, bias, addend = arrays
    channels, nothing = p.source.pixel_stride, pointer_to(0, y)
    for item in range(begin, end):
        column_block, tile_block = divmod(item, p.tile_blocks)
        mr = p.panels[MR]
        units = ceil_div(p.tiles, mr)
        first = share(units, p.tile_blocks, tile_block) * mr
        last = min(share(units, p.tile_blocks, tile_block + 1) * mr, p.tiles)
        invoke(
            p.input_routine,
            first,
            last,
            ToPlanes(x, p.source, Planes(inputs, channels, p.input_stride, channels), p.zeros),
        )
        for index in range(
            share(p.panel_count, p.column_blocks, column_block), share(p.panel_count, p.column_blocks, column_block + 1)
        ):
            panel = p.panels + index * PANEL_WORDS
            column, size = panel[FIRST_COLUMN], panel[NR] * channels
            packed, ahead_stride = weights + column * p.points * channels, prefetch_stride(panel, last - first, 4)
            for point in range(p.points):
                strip = Strip(
                    left=inputs + point * p.input_stride,
                    left_rows=p.input_rows,
                    runs=p.input_rows,  # its first entry is 0, the start of the one run
                    run_count=1,
                    run_length=channels,
                    staged=0,
                    panel=packed,
                    columns=panel[COLUMNS],
                    result=sums + point * p.sum_stride,
                    result_rows=p.sum_rows,
                    bias=nothing,
                    addend=nothing,
                    bounds=finish.bounds + NO_BOUNDS,
                    prefetching=Prefetching(0, 0, pointer_to(packed + size, np.uint8), ahead_stride),
                )
                invoke(panel[ROUTINE], 0, last - first, strip)
                packed += size
            outputs = FromPlanes(
                y + column,
                p.target,
                Planes(sums, p.sum_rows[1], p.sum_stride, panel[COLUMNS]),
                bias + column if finish.has_bias else p.zeros,
                addend + column if finish.has_addend else nothing,
                finish.bounds,
                finish.rule,
            )
            invoke(p.output_routine, first, last, outputs)


def _filter_steps(product: Product, side: int, source: Buffer, panels: Buffer, transformed: Buffer) -> list[Step]:
    """Packs the filters, and transforms each panel as one 3 x 3 image with very many channels."""
    steps = [pack_step(product, source, panels)]
    channels, points = product.k[-1].size, (side + 2) ** 2
    for width, alike in itertools.groupby(product.panels.tolist(), key=lambda panel: panel[NR]):
        starts = [panel[FIRST_COLUMN] * channels for panel in alike]
        size = width * channels
        planes = Planes(transformed + starts[0] * points, points * size, size, size)
        job = ToPlanes(panels + starts[0] * 9, Tiling(3, 3, size), planes, np.zeros(1, FLOAT))
        routine, moved = transforms.filter_routine(side, LINE), 8 * len(starts) * points * size
        steps.append(Step(_transform_to_planes, len(starts), routine, job, 0, bytes=moved))
    return steps


@lru_cache(maxsize=256)
def _filter_program(product: Product, side: int, offset: int, threads: int) -> Program:
    return Program(_filter_steps(product, side, Buffer(0, FLOAT, offset), Buffer(1, FLOAT), Buffer(2, FLOAT)), threads)


def _transformed_filters(call: Call, product: Product, side: int, offset: int) -> tuple[list[Step], Buffer]:
    size = product.packed_size // 9 * (side + 2) ** 2
    if not call._is_worth_packing(1):
        panels, transformed = (Buffer(call.workspace(n, FLOAT), FLOAT) for n in (product.packed_size, size))
        return _filter_steps(product, side, Buffer(1, FLOAT, offset), panels, transformed), transformed
    program = _filter_program(product, side, offset, call.threads)

    def pack(weights: np.ndarray, transformed: np.ndarray) -> None:
        program(weights, np.empty(product.packed_size, FLOAT), transformed)

    layout = ("winograd", side, product.k, product.columns)
    return [], Buffer(call._packed_in_place_of(1, size, FLOAT, pack, layout), FLOAT)


def _blocks(layer: Layer, side: int, panels: np.ndarray, threads: int) -> tuple[int, int]:
    """Blocks of tiles, each of which reads all filters, and of panels, each of which transforms all tiles."""
    height, tiles = int(panels[0, MR]), layer.tiles(side)
    fitting = PLANES_BYTES // ((side + 2) ** 2 * layer.channels * FLOAT.itemsize)
    units = ceil_div(tiles, height)
    fewest = ceil_div(units, min(max(fitting, LEAST_TILES), MOST_TILES) // height)

    def duration(blocks: tuple[int, int]) -> float:
        rows, columns = tiles / blocks[0], layer.filters * ceil_div(len(panels), blocks[1]) / len(panels)
        item = (max(rows, FETCH_COST) + REFETCH_COST) * columns + rows * TRANSFORM_COST
        return item * (ceil_div(math.prod(blocks), threads) + 0.1)  # small items also even out uneven threads

    tile_blocks = range(fewest, min(fewest + threads, units) + 1)
    return min(itertools.product(tile_blocks, range(1, min(threads, len(panels)) + 1)), key=duration)


def _plan_correlation(call: Call, layer: Layer, side: int, product: Product, offset: int) -> Program:
    """The filters are the right operand of `product`, from `offset` on in input 1."""
    lanes = microkernel.REGISTERS.lanes(FLOAT)
    bias = Buffer(2, FLOAT) if len(call.inputs) > 2 and call.inputs[2] is not None else None
    steps, weights = _transformed_filters(call, product, side, offset)
    panels, points, tiles = product.panels, (side + 2) ** 2, layer.tiles(side)
    tile_blocks, column_blocks = _blocks(layer, side, panels, call.threads)
    height, widest = int(panels[0, MR]), int(panels[:, NR].max())
    rows = np.arange(ceil_div(tiles, height * tile_blocks) * height)
    input_stride, sum_stride = _plane_stride(len(rows) * layer.channels), _plane_stride(len(rows) * widest)
    source, target = layer.tilings(side)
    plan = Plan(
        tiles,
        tile_blocks,
        column_blocks,
        points,
        source,
        target._replace(pixel_stride=call._output_rows.row_stride),
        transforms.input_routine(side, lanes),
        transforms.output_routine(side, lanes),
        panels,
        len(panels),
        rows * layer.channels,
        input_stride,
        rows * widest,
        sum_stride,
        np.zeros(max(layer.channels, widest), FLOAT),
    )
    operands = (Buffer(0, FLOAT), weights, Buffer(len(call.inputs), FLOAT, call._output_rows.offset))
    arrays, finish = finishing(product, operands, bias, call.epilogue)
    scratch = [
        Buffer(call.workspace(call.threads * points * row_stride, FLOAT), FLOAT, per_thread=points * row_stride)
        for row_stride in (input_stride, sum_stride)
    ]
    flops = 2 * tiles * points * layer.channels * layer.filters
    steps.append(Step(_convolve, tile_blocks * column_blocks, arrays, *scratch, plan, finish, flops=flops))
    return Program(steps, call.threads)


def _cheapest(call: Call, layer: Layer, constant: bool, methods: Mapping[int, Method]) -> Program:
    """`methods` are by the side of their tile."""
    return first_of(call, [methods[side] for side in sorted(methods, key=lambda s: layer.cost(s, constant))])


def _correlations(layer: Layer, filters: Product, offset: int) -> dict[int, Method]:
    return {side: partial(_plan_correlation, layer=layer, side=side, product=filters, offset=offset) for side in SIDES}


@planner("Conv", device="cpu", order="NHWC", dtypes=("float32",), epilogue=True, priority=1)
@takes_placement
def plan_conv(call: Call) -> Program | None:
    features, weights, _ = call.inputs
    if (layer := _forward_layer(call, features.shape[0], weights.shape)) is None:
        return None
    taps = (Axis(9, right=layer.channels), Axis(layer.channels, right=1))
    filters = Product(FLOAT, (), (), taps, Axis(layer.filters, right=9 * layer.channels))
    return _cheapest(call, layer, call.constant[1], {0: direct.direct_conv, **_correlations(layer, filters, 0)})


@planner("ConvInputGradient", device="cpu", order="NHWC", dtypes=("float32",), priority=1)
def plan_input_gradient(call: Call) -> Program | None:
    """A correlation of dY with the filters turned by half a circle, channels and filters exchanged."""
    upstream, weights = call.inputs
    if (forward := _forward_layer(call, upstream.shape[0], weights.shape)) is None:
        return None
    batch, size, output, pad, channels, filters = forward
    layer = Layer(batch, output, size, tuple(2 - begin for begin in pad), filters, channels)
    taps = (Axis(9, right=-channels), Axis(filters, right=9 * channels))
    methods = _correlations(layer, Product(FLOAT, (), (), taps, Axis(channels, right=1)), 8 * channels)
    return _cheapest(call, layer, call.constant[1], {0: gradients.direct_input_gradient, **methods})


def _plan_adjoint(call: Call, layer: Layer) -> Program:
    """The adjoint of F(4x4): products of the planes of dY and X, summed over the tiles chunk by chunk."""
    side, points, lanes = 4, 36, microkernel.REGISTERS.lanes(FLOAT)
    routines = transforms.upstream_routine(lanes), transforms.input_routine(side, lanes)
    final_routine = transforms.filter_gradient_routine(lanes)
    tiles, channels, filters = layer.tiles(side), layer.channels, layer.filters
    most = max(CHUNK_BYTES // (points * (channels + filters) * FLOAT.itemsize), LEAST_CHUNK)
    chunk = ceil_div(tiles, ceil_div(tiles, most))
    tilings, zeros = layer.tilings(side)[::-1], np.zeros(max(channels, filters), FLOAT)

    def planes_for(count: int, width: int) -> Planes:
        row_stride = _plane_stride(count * width)
        return Planes(Buffer(call.workspace(points * row_stride, FLOAT), FLOAT), width, row_stride, width)

    left, right, sums = planes_for(chunk, filters), planes_for(chunk, channels), planes_for(filters, channels)
    steps = []
    for first in range(0, tiles, chunk):
        count = min(chunk, tiles - first)
        for slot, (routine, tiling, planes) in enumerate(zip(routines, tilings, (left, right))):
            job, moved = (ToPlanes(Buffer(slot, FLOAT), tiling, planes, zeros), 8 * count * points * planes.channels)
            steps.append(Step(_transform_to_planes, count, routine, job, first, bytes=moved))
        product = Product(
            FLOAT,
            batch=(Axis(points, left.plane_stride, right.plane_stride, sums.plane_stride),),
            rows=(Axis(filters, left=1, result=channels),),
            k=(Axis(count, left=filters, right=channels),),
            columns=Axis(channels, right=1),
        )
        so_far = Epilogue(addend=sums.data.slot) if first else None
        steps.append(multiply_step(call, product, (left.data, right.data, sums.data), None, so_far, packed=False))
    arguments = (Buffer(2, FLOAT), Tiling(3, 3, channels), sums, zeros, np.array([-np.inf, np.inf], FLOAT))
    steps.append(
        Step(
            _transform_from_planes,
            filters,
            final_routine,
            *arguments,
            rule_table(None, FLOAT),
            bytes=8 * points * filters * channels,
        )
    )
    return Program(steps, call.threads)


@planner("ConvWeightGradient", device="cpu", order="NHWC", dtypes=("float32",), priority=1)
def plan_weight_gradient(call: Call) -> Program | None:
    if (layer := _forward_layer(call, call.inputs[0].shape[0], call.outputs[0].shape)) is None:
        return None
    return _cheapest(call, layer, False, {0: gradients.direct_weight_gradient, 4: partial(_plan_adjoint, layer=layer)})
