"""Plans the float32 2-D convolutions that have too few channels to fill the product's microkernel.

These are layers with narrow groups, as in ResNeXt and RegNet, with their gradients, and the gradients of a *thin*
layer, which has at most 4 input channels, as a first layer does. `narrow_tiles.py` has the tasks.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from opframe.runtime.call import Call
from opframe.runtime.registry import planner, takes_placement
from opframe.schema.size import ceil_div
from opframe.schema.tensor import ArrayType, c_strides

from ..native.tasks import Buffer, Step, Task
from ..native.threads import Program
from ..product import microkernel
from ..product.epilogue import channel_epilogue
from ..product.sharing import ITEMS_A_THREAD
from . import narrow_tiles as tiles
from .gradients import phases_of
from .narrow_tiles import QUAD, Lattice, NarrowBlocking
from .padding import is_scattered, window_images

Integers = npt.NDArray[np.int64]

FLOAT = np.dtype(np.float32)
WIDTHS = (4, 8, 16)  # the numbers of channels in a group that are served
UNSTRIDED_WIDTHS = (*WIDTHS, 32)  # for a weight gradient, where the product would copy X once for each tap
PART_BLOCKS, MOST_PARTS = 4, 32  # adding up a part's sums costs about as much as a few pixels do


class LatticeWalk(NamedTuple):
    lattice: Lattice
    taps: Integers  # the position in the kernel of each tap of the lattice
    blocks: int  # the pixels of each phase are divided into so many


def _lanes(channels: int) -> int:
    return min(microkernel.REGISTERS.lanes(FLOAT), 1 << channels.bit_length() - 1)


def _vector_starts(channels: int) -> Integers:
    """Returns the first channel of each vector. The last vector is moved back."""
    return np.minimum(np.arange(0, channels, _lanes(channels)), channels - _lanes(channels))


def _is_listable(call: Call) -> bool:
    """Whether a `Lattice` can describe the windows, and their addresses fit on the stack."""
    window, has_pixels = call.window, all(tensor.size for tensor in (*call.inputs[:2], *call.outputs))
    is_small = math.prod(window.kernel) <= tiles.MOST_TAPS and not is_scattered(window)
    return len(window.size) == 2 and has_pixels and is_small


def _is_narrow(call: Call, weights: ArrayType, widths: tuple[int, ...] = WIDTHS) -> bool:
    groups, width = call.attrs["group"], weights.shape[-1]
    return groups > 1 and width in widths and weights.shape[0] == groups * width and _is_listable(call)


def _blocks(pixels: int) -> int:
    return ceil_div(pixels, tiles.MOST_PIXELS)


def _lattice(
    source: ArrayType,
    strides: Sequence[int],
    target_strides: Sequence[int],
    phases: Sequence[Sequence[int]],
    taps: npt.ArrayLike,
) -> Lattice:
    batch, height, width, channels = source.shape
    return Lattice(
        batch,
        height,
        width,
        channels,
        source_strides=tuple(strides),
        target_strides=tuple(target_strides),
        phases=np.array(phases),
        phase_count=len(phases),
        taps=np.ascontiguousarray(taps, np.int64),
        padding=np.zeros(channels, FLOAT),
    )


def _forward_walk(call: Call, source: ArrayType, pixel_stride: int) -> LatticeWalk:
    window, batch = call.window, source.shape[0]
    corners = np.indices(window.kernel).reshape(2, -1).T * window.dilation - window.pad_begin
    phase, strides = (*window.output, 0, 0, len(corners)), c_strides((batch, *window.output, pixel_stride))
    lattice = _lattice(source, window.stride, strides[:3], [phase], corners)
    return LatticeWalk(lattice, np.arange(len(corners)), _blocks(batch * math.prod(window.output)))


def _backward_walk(call: Call) -> LatticeWalk:
    window, source = call.window, call.inputs[0]
    image_stride, row_stride, pixel_stride, _ = c_strides(call.outputs[0].shape)
    phases, corners, taps = [], list[tuple[int, int]](), list[int]()
    for down, across in itertools.product(*phases_of(window)):
        corner = down.first * row_stride + across.first * pixel_stride
        phases.append((down.positions, across.positions, corner, len(taps), len(down.taps) * len(across.taps)))
        corners += itertools.product(down.outputs, across.outputs)
        taps += (row * window.kernel[1] + column for row in down.taps for column in across.taps)
    strides = image_stride, row_stride * window.stride[0], pixel_stride * window.stride[1]
    lattice = _lattice(source, (1, 1), strides, phases, corners)
    return LatticeWalk(lattice, np.array(taps, np.int64), _blocks(lattice.batch * phases[0][0] * phases[0][1]))


def _blocking(call: Call, channels: int, blocks: int, items: int) -> NarrowBlocking:
    """The channels are divided only where the pixels give too few `items`."""
    spans = min(ceil_div(ITEMS_A_THREAD * call.threads, items), channels // _lanes(channels))
    return NarrowBlocking(channels, blocks, spans if call.threads > 1 else 1)


def _grouped_order(weights: ArrayType, taps: Integers, transposed: bool) -> tuple[Integers, Integers]:
    """Returns `starts` and `order`, by which `packed[v, i] = weights.flat[starts[v] + order[i]]`."""
    (channels, *_, width), filter_size = weights.shape, math.prod(weights.shape[1:])
    lanes = _lanes(channels)
    output_stride, input_stride = (1, filter_size) if transposed else (filter_size, 1)

    def place(output: Integers) -> Integers:
        return output // width * width * filter_size + output % width * output_stride

    tap, quad, diagonal, lane = np.ix_(taps, np.arange(0, width, QUAD), np.arange(QUAD), np.arange(lanes))
    order = place(lane ^ diagonal) + tap * width + (quad + lane % QUAD) * input_stride
    return place(_vector_starts(channels)), order.ravel()


def _packed(call: Call, starts: Integers, order: Integers) -> Buffer:
    size, arrays = len(starts) * len(order), (Buffer(0, FLOAT), Buffer(1, FLOAT))
    pack = Step(tiles.gather_weights, len(starts), *arrays, starts, order, len(order), bytes=12 * size)
    layout = ("narrow", starts.tobytes(), order.tobytes())
    return Buffer(call.packed([1], size, FLOAT, Program([pack], call.threads), layout), FLOAT)


def _flops(call: Call, weights: ArrayType) -> int:
    return int(2 * call.inputs[0].shape[0] * math.prod(call.window.output) * weights.size)


def _plan_groups(call: Call, walk: LatticeWalk, transposed: bool) -> Program:
    weights = call.inputs[1]
    channels, width = weights.shape[0], weights.shape[-1]
    y = Buffer(len(call.inputs), FLOAT, call._output_rows.offset)
    packed = _packed(call, *_grouped_order(weights, walk.taps, transposed))
    blocking = _blocking(call, channels, walk.blocks, walk.blocks)
    arguments = Buffer(0, FLOAT), packed, y, walk.lattice, blocking, len(walk.taps), channel_epilogue(call, bias_slot=2)
    convolve = tiles.grouped_task(_lanes(channels), width)
    return Program(
        [Step(convolve, walk.blocks * blocking.spans, *arguments, flops=_flops(call, weights))], call.threads
    )


def _plan_thin(call: Call, walk: LatticeWalk) -> Program:
    weights = call.inputs[1]
    (filters, *_, channels), filter_size = weights.shape, math.prod(weights.shape[1:])
    lanes = _lanes(filters & -filters)
    # The lanes past the last channel repeat it, and are not stored.
    vector, diagonal, lane = np.ix_(np.arange(0, filters, lanes), np.arange(QUAD), np.arange(lanes))
    order = (vector + lane) * filter_size + np.minimum(lane % QUAD ^ diagonal, channels - 1)
    arrays = Buffer(0, FLOAT), _packed(call, walk.taps * channels, order.ravel()), Buffer(2, FLOAT)
    arguments = *arrays, walk.lattice, NarrowBlocking(channels, walk.blocks, 1)
    return Program([Step(tiles.thin_task(lanes), walk.blocks, *arguments, flops=_flops(call, weights))], call.threads)


@planner("Conv", device="cpu", order="NHWC", dtypes=("float32",), epilogue=True, priority=1)
@takes_placement
def plan_conv(call: Call) -> Program | None:
    if not _is_narrow(call, call.inputs[1]):
        return None
    return _plan_groups(call, _forward_walk(call, call.inputs[0], call._output_rows.row_stride), transposed=False)


@planner("ConvInputGradient", device="cpu", order="NHWC", dtypes=("float32",), priority=1)
def plan_input_gradient(call: Call) -> Program | None:
    filters, *_, channels = call.inputs[1].shape
    if _is_narrow(call, call.inputs[1]):
        return _plan_groups(call, _backward_walk(call), transposed=True)
    if call.attrs["group"] == 1 and channels <= QUAD and filters % QUAD == 0 and _is_listable(call):
        return _plan_thin(call, _backward_walk(call))
    return None


def _correlation(
    call: Call, x: Buffer, walk: LatticeWalk, starts: Integers, order: Integers, correlate: Task
) -> list[Step]:
    (gradient,), part_size = call.outputs, starts.size * order.size
    parts = 1 << min(ceil_div(walk.blocks, PART_BLOCKS), MOST_PARTS).bit_length() - 1
    dy, dw, partial = (Buffer(slot, FLOAT) for slot in (0, 2, call.workspace(parts * part_size, FLOAT)))
    blocking, sizes = _blocking(call, gradient.shape[0], walk.blocks, parts), (len(order), parts, part_size)
    arguments = x, dy, partial, walk.lattice, blocking, parts
    return [
        Step(correlate, parts * blocking.spans, *arguments, flops=_flops(call, gradient)),
        Step(tiles.scatter_sums, len(starts), partial, dw, starts, order, sizes, bytes=4 * (parts + 3) * part_size),
    ]


def _plan_thin_weight_gradient(call: Call) -> Program | None:
    """Each row of a window is adjacent in the padded image, so it is read in quads. The last quad is moved back."""
    features, window = call.inputs[1], call.window
    filters, height, width, channels = call.outputs[0].shape
    run, lanes = width * channels, _lanes(filters)
    if run < QUAD or filters < QUAD or window.dilation[1] > 1:
        return None
    images = window_images(call, Buffer(1, FLOAT), features.shape)
    rows, quads = np.indices((height, ceil_div(run, QUAD))).reshape(2, -1)
    quads = np.minimum(quads * QUAD, run - QUAD)
    # To the lattice, each element of the image is a pixel.
    walk = _forward_walk(call, features, filters)
    lattice = walk.lattice._replace(
        height=images.strides[0] // images.strides[1],
        width=images.strides[1],
        channels=1,
        source_strides=(window.stride[0], window.stride[1] * channels),
        phases=np.array([*window.output, 0, 0, len(quads)]),
        taps=np.stack([rows * window.dilation[0], quads], axis=1),
        padding=np.zeros(QUAD, FLOAT),
    )
    tap, diagonal, lane = np.ix_(rows * run + quads, np.arange(QUAD), np.arange(lanes))
    order = ((lane ^ diagonal) * height * run + tap + lane % QUAD).ravel()
    starts, correlate = _vector_starts(filters) * height * run, tiles.correlating_task(lanes, QUAD, is_grouped=False)
    steps = _correlation(call, images.buffer, walk._replace(lattice=lattice), starts, order, correlate)
    return Program([*images.steps, *steps], call.threads)


@planner("ConvWeightGradient", device="cpu", order="NHWC", dtypes=("float32",), priority=1)
def plan_weight_gradient(call: Call) -> Program | None:
    (gradient,) = call.outputs
    filters, *_, width = gradient.shape
    if _is_narrow(call, gradient, UNSTRIDED_WIDTHS if max(call.window.stride, default=1) == 1 else WIDTHS):
        walk, correlate = _forward_walk(call, call.inputs[1], filters), tiles.correlating_task(_lanes(filters), width)
        starts, order = _grouped_order(gradient, walk.taps, transposed=False)
        return Program(_correlation(call, Buffer(1, FLOAT), walk, starts, order, correlate), call.threads)
    is_thin = call.attrs["group"] == 1 and width <= QUAD and _is_listable(call)
    return _plan_thin_weight_gradient(call) if is_thin else None
