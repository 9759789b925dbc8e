"""Winograd's minimal filtering for float32 3x3 convolutions of stride 1, and for their gradients.

The images and the filters are transformed into planes (`winograd_transforms.py`). Each plane of the images is
multiplied by its plane of the filters, and the results are transformed back. With tiles whose `side` is 2 or 4 outputs,
that takes 2.25 or 4 times fewer multiplications. The method is chosen where a cost model says that it wins.

Its rounding error is a few times that of the direct sum, relative to the largest values of a tile. A NaN or
an infinity in the input spreads over a whole tile, and not only over its own windows.
"""

import itertools
import math
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from opframe.runtime.call import Call, Epilogue
from opframe.runtime.registry import planner, takes_placement
from opframe.schema.size import ceil_div

from ..loops.epilogues import rule_table
from ..native import host
from ..native.simd import pointer_to
from ..native.tasks import Buffer, Step, task
from ..native.threads import Program
from ..native.values import Pointer
from ..product import microkernel
from ..product.description import Axis, Product
from ..product.epilogue import NO_BOUNDS, ProductEpilogue, bounds_table, product_epilogue
from ..product.macrokernel import prefetch_stride
from ..product.microkernel import Prefetching, Strip, invoke
from ..product.panels import COLUMNS, FIRST_COLUMN, MR, NR, PANEL_WORDS, ROUTINE
from ..product.planning import first_of, multiply_step, pack_step
from ..product.sharing import share, share_of_rows, thread_scratch
from . import direct, gradients
from . import winograd_transforms as transforms
from .winograd_transforms import FromPlanes, Planes, Tiling, ToPlanes

ConvPlanner = Callable[[Call], Program]

FLOAT = np.dtype(np.float32)
LINE = host.CACHE_LINE // FLOAT.itemsize
LEAST_CHANNELS = LINE
SIDES = (2, 4)

# Each cost is the number of multiply-adds that the microkernel would do in the same time.
TRANSFORM_COST = 14  # to transform an element of a plane
FETCH_COST = 14  # to fetch a weight from memory, which overlaps with the work on it
REFETCH_COST = 2  # to read a weight again, for each further block of tiles
PACK_COST, FILTER_TRANSFORM_COST = 8, 36  # to pack a weight that is not constant, and to make a transformed one

PLANES_BYTES = host.L2_BYTES // 2  # an item takes at most the tiles whose input planes fit in this
LEAST_TILES, MOST_TILES = 32, 48  # that limit is kept between these
CHUNK_BYTES = 4 << 20  # a weight gradient takes at once the tiles whose planes fit in this
LEAST_CHUNK = 128  # it may always take so many


class Layer(NamedTuple):
    """A 3 x 3 convolution from images of `size` x `channels` to images of `output` x `filters`."""

    batch: int
    size: tuple[int, ...]
    output: tuple[int, ...]
    pad: tuple[int, ...]
    channels: int
    filters: int

    def tiles(self, side: int) -> int:
        return self.batch * math.prod(ceil_div(size, side) for size in self.output)

    def tilings(self, side: int) -> tuple[Tiling, Tiling]:
        """Returns the tilings of the input and of the output."""
        down, across = (ceil_div(size, side) for size in self.output)
        (height, width), (top, left), (rows, columns) = self.size, self.pad, self.output
        source = Tiling(height, width, self.channels, down, across, top, left)
        return source, Tiling(rows, columns, self.filters, down, across)

    def cost(self, side: int, constant: bool) -> float:
        """Estimates the cost for each pair of a channel and a filter. A `side` of 0 stands for the direct method."""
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
    begin: int,
    end: int,
    routine: int,
    images: Pointer,
    t: Tiling,
    p: Planes,
    bias: Pointer,
    bounds: Pointer,
    rule: Pointer,
) -> None:
    planes = Planes(p.data + begin * p.tile_stride, p.tile_stride, p.plane_stride, p.channels)
    invoke(routine, begin, end, FromPlanes(images, t, planes, bias, pointer_to(0, images), bounds, rule))


class WinogradBlocking(NamedTuple):
    """An item is a block of tiles by a block of panels of filters. Its planes lie in the scratch of its thread."""

    tiles: int
    tile_blocks: int
    column_blocks: int
    points: int  # in a tile
    source: Tiling
    target: Tiling
    input_routine: int
    output_routine: int
    panels: Pointer
    panel_count: int
    input_rows: Pointer  # each tile's offset in a plane of inputs
    input_stride: int  # between those planes
    sum_rows: Pointer  # these two say the same of the planes of sums
    sum_stride: int
    zeros: Pointer


@task
def _convolve(
    begin: int,
    end: int,
    arrays: tuple[Pointer, ...],
    inputs: Pointer,
    sums: Pointer,
    p: WinogradBlocking,
    epilogue: ProductEpilogue,
) -> None:
    """An item transforms its tiles once. Then for each panel it multiplies and transforms back, all in the caches."""
    x, weights, y, bias, addend = arrays
    channels, nothing = p.source.pixel_stride, pointer_to(0, y)
    for item in range(begin, end):
        column_block, tile_block = divmod(item, p.tile_blocks)
        first, tiles = share_of_rows(p.tiles, p.panels[MR], p.tile_blocks, tile_block)
        first_panel, stop_panel = share(p.panel_count, p.column_blocks, column_block)
        planes = Planes(inputs, tile_stride=channels, plane_stride=p.input_stride, channels=channels)
        invoke(p.input_routine, first, first + tiles, ToPlanes(x, p.source, planes, p.zeros))
        for index in range(first_panel, stop_panel):
            panel = p.panels + index * PANEL_WORDS
            column, size = panel[FIRST_COLUMN], panel[NR] * channels
            packed, ahead_stride = weights + column * p.points * channels, prefetch_stride(panel, tiles, 4)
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
                    bounds=epilogue.bounds + NO_BOUNDS,
                    prefetching=Prefetching(
                        ahead=pointer_to(packed + size, np.uint8), ahead_stride=ahead_stride, later=0, later_stride=0
                    ),
                )
                invoke(panel[ROUTINE], 0, tiles, strip)
                packed += size
            outputs = FromPlanes(
                images=y + column,
                tiling=p.target,
                planes=Planes(sums, tile_stride=p.sum_rows[1], plane_stride=p.sum_stride, channels=panel[COLUMNS]),
                bias=bias + column if epilogue.has_bias else p.zeros,
                addend=addend + column if epilogue.has_addend else nothing,
                bounds=epilogue.bounds,
                rule=epilogue.rule,
            )
            invoke(p.output_routine, first, first + tiles, outputs)


def _filter_steps(product: Product, side: int, source: Buffer, panels: Buffer, transformed: Buffer) -> list[Step]:
    """Packs the filters, and transforms each panel as one 3 x 3 image with very many channels."""
    steps = [pack_step(product, source, panels)]
    channels, points = product.k[-1].size, (side + 2) ** 2
    for width, alike in itertools.groupby(product.panels.tolist(), key=lambda panel: panel[NR]):
        starts = [panel[FIRST_COLUMN] * channels for panel in alike]
        size = width * channels
        planes = Planes(transformed + starts[0] * points, tile_stride=points * size, plane_stride=size, channels=size)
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
    """Returns the numbers of blocks of tiles and of panels that should take the least time.

    Each block of tiles reads all the filters again, and each block of panels transforms all the tiles again.
    """
    mr, tiles = int(panels[0, MR]), layer.tiles(side)
    fitting = PLANES_BYTES // ((side + 2) ** 2 * layer.channels * FLOAT.itemsize)
    units = ceil_div(tiles, mr)
    fewest = ceil_div(units, min(max(fitting, LEAST_TILES), MOST_TILES) // mr)

    def duration(blocks: tuple[int, int]) -> float:
        rows, columns = tiles / blocks[0], layer.filters * ceil_div(len(panels), blocks[1]) / len(panels)
        item = (max(rows, FETCH_COST) + REFETCH_COST) * columns + rows * TRANSFORM_COST
        return item * (ceil_div(math.prod(blocks), threads) + 0.1)  # small items also even out uneven threads

    tile_blocks = range(fewest, min(fewest + threads, units) + 1)
    return min(itertools.product(tile_blocks, range(1, min(threads, len(panels)) + 1)), key=duration)


def _plan_correlation(call: Call, layer: Layer, side: int, product: Product, offset: int) -> Program:
    """`product` describes only the filters, as a right operand that starts `offset` elements into input 1."""
    lanes = microkernel.REGISTERS.lanes(FLOAT)
    bias = Buffer(2, FLOAT) if len(call.inputs) > 2 and call.inputs[2] is not None else None
    steps, weights = _transformed_filters(call, product, side, offset)
    panels, points, tiles = product.panels, (side + 2) ** 2, layer.tiles(side)
    tile_blocks, column_blocks = _blocks(layer, side, panels, call.threads)
    mr, widest = int(panels[0, MR]), int(panels[:, NR].max())
    rows = np.arange(ceil_div(tiles, mr * tile_blocks) * mr)
    input_stride, sum_stride = _plane_stride(len(rows) * layer.channels), _plane_stride(len(rows) * widest)
    source, target = layer.tilings(side)
    blocking = WinogradBlocking(
        tiles=tiles,
        tile_blocks=tile_blocks,
        column_blocks=column_blocks,
        points=points,
        source=source,
        target=target._replace(pixel_stride=call._output_rows.row_stride),
        input_routine=transforms.input_routine(side, lanes),
        output_routine=transforms.output_routine(side, lanes),
        panels=panels,
        panel_count=len(panels),
        input_rows=rows * layer.channels,
        input_stride=input_stride,
        sum_rows=rows * widest,
        sum_stride=sum_stride,
        zeros=np.zeros(max(layer.channels, widest), FLOAT),
    )
    operands = (Buffer(0, FLOAT), weights, Buffer(len(call.inputs), FLOAT, call._output_rows.offset))
    arrays, epilogue = product_epilogue(product, operands, bias, call.epilogue)
    scratch = [thread_scratch(call, points * stride, FLOAT) for stride in (input_stride, sum_stride)]
    flops = 2 * tiles * points * layer.channels * layer.filters
    steps.append(Step(_convolve, tile_blocks * column_blocks, arrays, *scratch, blocking, epilogue, flops=flops))
    return Program(steps, call.threads)


def _cheapest(call: Call, layer: Layer, constant: bool, methods: Mapping[int, ConvPlanner]) -> Program:
    """Plans with the cheapest of `methods`, which are keyed by the side of their tile."""
    return first_of(call, [methods[side] for side in sorted(methods, key=lambda s: layer.cost(s, constant))])


def _correlations(layer: Layer, filters: Product, offset: int) -> dict[int, ConvPlanner]:
    return {side: partial(_plan_correlation, layer=layer, side=side, product=filters, offset=offset) for side in SIDES}


@planner("Conv", device="cpu", order="NHWC", dtypes=("float32",), epilogue=True, priority=1)
@takes_placement
def plan_conv(call: Call) -> Program | None:
    features, weights, _ = call.inputs
    if (layer := _forward_layer(call, features.shape[0], weights.shape)) is None:
        return None
    taps = (Axis(9, right=layer.channels), Axis(layer.channels, right=1))
    filters = Product(FLOAT, batch=(), rows=(), k=taps, columns=Axis(layer.filters, right=9 * layer.channels))
    return _cheapest(call, layer, call.constant[1], {0: direct.direct_conv, **_correlations(layer, filters, offset=0)})


@planner("ConvInputGradient", device="cpu", order="NHWC", dtypes=("float32",), priority=1)
def plan_input_gradient(call: Call) -> Program | None:
    """The gradient is a convolution of dY, with the taps reversed and with channels and filters exchanged."""
    upstream, weights = call.inputs
    if (forward := _forward_layer(call, upstream.shape[0], weights.shape)) is None:
        return None
    batch, size, output, pad, channels, filters = forward
    layer = Layer(batch, output, size, tuple(2 - begin for begin in pad), filters, channels)
    taps = (Axis(9, right=-channels), Axis(filters, right=9 * channels))
    flipped = Product(FLOAT, batch=(), rows=(), k=taps, columns=Axis(channels, right=1))
    methods = _correlations(layer, flipped, offset=8 * channels)
    return _cheapest(call, layer, call.constant[1], {0: gradients.direct_input_gradient, **methods})


def _plan_adjoint(call: Call, layer: Layer) -> Program:
    """Plans the weight gradient, as the adjoint of F(4x4).

    The planes of dY and of X are multiplied, which sums over the tiles. That is done for a chunk of tiles at a time.
    """
    side, points, lanes = 4, 36, microkernel.REGISTERS.lanes(FLOAT)
    routines = transforms.upstream_routine(lanes), transforms.input_routine(side, lanes)
    final_routine = transforms.filter_gradient_routine(lanes)
    tiles, channels, filters = layer.tiles(side), layer.channels, layer.filters
    most = max(CHUNK_BYTES // (points * (channels + filters) * FLOAT.itemsize), LEAST_CHUNK)
    chunk = ceil_div(tiles, ceil_div(tiles, most))
    tilings, zeros = layer.tilings(side)[::-1], np.zeros(max(channels, filters), FLOAT)

    def planes_for(count: int, width: int) -> tuple[Buffer, Planes]:
        stride = _plane_stride(count * width)
        data = Buffer(call.workspace(points * stride, FLOAT), FLOAT)
        return data, Planes(data, tile_stride=width, plane_stride=stride, channels=width)

    (dy, left), (x, right) = planes_for(chunk, filters), planes_for(chunk, channels)
    dw, sums = planes_for(filters, channels)
    steps = []
    for first in range(0, tiles, chunk):
        count = min(chunk, tiles - first)
        for slot, (routine, tiling, planes) in enumerate(zip(routines, tilings, (left, right))):
            job, moved = (ToPlanes(Buffer(slot, FLOAT), tiling, planes, zeros), 8 * count * points * planes.channels)
            steps.append(Step(_transform_to_planes, count, routine, job, first, bytes=moved))
        product = Product(
            FLOAT,
            batch=(Axis(points, left=left.plane_stride, right=right.plane_stride, result=sums.plane_stride),),
            rows=(Axis(filters, left=1, result=channels),),
            k=(Axis(count, left=filters, right=channels),),
            columns=Axis(channels, right=1),
        )
        so_far = Epilogue(addend=dw.slot) if first else None
        steps.append(multiply_step(call, product, (dy, x, dw), epilogue=so_far, packed=False))
    no_epilogue = zeros, bounds_table(Epilogue(), FLOAT), rule_table(None, FLOAT)
    arguments = final_routine, Buffer(2, FLOAT), Tiling(3, 3, channels), sums, *no_epilogue
    steps.append(Step(_transform_from_planes, filters, *arguments, bytes=8 * points * filters * channels))
    return Program(steps, call.threads)


@planner("ConvWeightGradient", device="cpu", order="NHWC", dtypes=("float32",), priority=1)
def plan_weight_gradient(call: Call) -> Program | None:
    if (layer := _forward_layer(call, call.inputs[0].shape[0], call.outputs[0].shape)) is None:
        return None
    return _cheapest(call, layer, False, {0: gradients.direct_weight_gradient, 4: partial(_plan_adjoint, layer=layer)})
