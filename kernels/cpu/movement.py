"""Planners for the ops that only move data: views such as Transpose, and Concat, SliceGradient and Pad."""

import math
from collections.abc import Sequence

import numpy as np

from opframe.runtime.call import Call, Launch, Round, planning_round
from opframe.runtime.registry import planner, takes_placement
from opframe.schema.indexing import sliced_view
from opframe.schema.size import Size
from opframe.schema.tensor import c_strides, with_size

from ..rules.views import VIEWS
from .copying.planning import copy_steps, fill_steps
from .copying.runs import STREAM_BYTES, as_bytes, copy_run
from .native.tasks import Buffer, Step, task
from .native.threads import Program
from .native.values import Pointer

_LONG_ROW_BYTES = 128
_LONGEST_ROW_BYTES = 256 << 10  # a longer row is worth sharing among threads


def _output(call: Call) -> Buffer:
    return Buffer(len(call.inputs), call.outputs[0].dtype)


def _copies_long_rows(call: Call, strides: Sequence[int]) -> bool:
    y = call._symbolic.outputs[0]
    is_long = y.ndim > 0 and (isinstance(y.shape[-1], Size) or y.shape[-1] * y.dtype.itemsize >= _LONG_ROW_BYTES)
    return is_long and strides[-1] == 1 and y.dtype.name in ("float32", "float64", "int32", "int64")


def plan_view(call: Call) -> Program | None:
    shape, strides, offset = VIEWS[call.op](call)
    if call._symbolic and call.op in ("Transpose", "Slice") and _copies_long_rows(call, strides):
        return None  # the op's rule copies long rows as fast, and need not be planned for each size
    steps = copy_steps(Buffer(0, call.inputs[0].dtype, offset), _output(call), shape, strides, c_strides(shape))
    return Program(steps, call.threads)


for _op in VIEWS:
    planner(_op, device="cpu", strides=True)(plan_view)


@task
def _copy_rows(
    begin: int, end: int, source: Pointer, target: Pointer, offset: int, length: int, row_stride: int
) -> None:
    for row in range(begin, end):
        copy_run(source + row * length, target + (offset + row * row_stride), length)


def _concat_by_rows(call: Call) -> Launch | None:
    """Plan a Concat as copies of whole rows, if those are of a middling length, as in a key-value cache.

    Unlike a plan of boxes, this one serves a whole class of sizes.
    """
    axis, (y,), (whole,) = call.attrs["axis"], call.outputs, call._symbolic.outputs
    rows, width = math.prod(y.shape[:axis]), y.dtype.itemsize
    is_dense = all(strides == c_strides(x.shape) for x, strides in zip(call.inputs, call.strides))
    if not is_dense or not _LONG_ROW_BYTES <= y.nbytes // rows <= _LONGEST_ROW_BYTES or y.nbytes >= STREAM_BYTES:
        return None
    steps, offset, count = [], 0, math.prod(whole.shape[:axis])
    for slot, (x, concrete) in enumerate(zip(call._symbolic.inputs, call.inputs)):
        arrays, length = (Buffer(slot, np.uint8), as_bytes(_output(call))), math.prod(x.shape[axis:]) * width
        if not (call._already_placed and call._already_placed[slot]):
            sizes = offset, length, math.prod(whole.shape[axis:]) * width
            steps.append(Step(_copy_rows, count, *arrays, *sizes, bytes=2 * concrete.nbytes, typical_count=rows))
        offset += length
    return call._serving_class(Program(steps, call.threads).at)


@planner("Concat", device="cpu", strides=True)
@takes_placement
def plan_concat(call: Call) -> Launch:
    if not call._symbolic:
        return _concat_by_boxes(call)
    if planning_round.get() is Round.FIRST:  # ask for the code of both ways, since another size may need either
        _concat_by_boxes(call)
        Step(_copy_rows, 0, Buffer(0, np.uint8), Buffer(0, np.uint8), 0, 0, 0)
    return _concat_by_rows(call) or _concat_by_boxes(call)


def _concat_by_boxes(call: Call) -> Program:
    axis, target, layout = call.attrs["axis"], _output(call), c_strides(call.outputs[0].shape)
    steps: list[Step] = []
    for slot, (x, strides) in enumerate(zip(call.inputs, call.strides)):
        if not (call._already_placed and call._already_placed[slot]):
            steps += copy_steps(Buffer(slot, x.dtype), target, x.shape, strides, layout)
        target += x.shape[axis] * layout[axis]
    return Program(steps, call.threads)


@planner("SliceGradient", device="cpu", strides=True)
def plan_slice_gradient(call: Call) -> Program:
    dy, (dx,) = call.inputs[0], call.outputs
    strides, offset = sliced_view(call.attrs, dx.shape, c_strides(dx.shape))
    steps = fill_steps(_output(call), [dx.size], [1], 0) if dy.size < dx.size else []
    steps += copy_steps(Buffer(0, dy.dtype), _output(call) + offset, dy.shape, call.strides[0], strides)
    return Program(steps, call.threads)


def _border(
    edge: Buffer, shape: Sequence[int], layout: Sequence[int], axis: int, outward: int, pad: int, mode: str
) -> list[Step]:
    """The steps that pad one side of a block of the output that is already filled, by copying from that block.

    The block has this `shape`, and `edge` points to its outermost slice along `axis`. `outward` is -1 for the side
    before the block and 1 for that after it. `layout` is the output's strides.
    """
    size, stride = shape[axis], outward * layout[axis]
    strides = with_size(layout, axis, stride)
    steps: list[Step] = []
    period = size if mode == "wrap" else 1
    if mode == "reflect" and size > 1:
        # After one reflection the pattern repeats.
        mirrored, period = min(pad, size - 1), 2 * size - 2
        inward = with_size(layout, axis, -stride)
        steps += copy_steps(edge + -stride, edge + stride, with_size(shape, axis, mirrored), inward, strides)
        edge, pad = edge + mirrored * stride, pad - mirrored
    pattern = edge + (1 - period) * stride
    repeats, rest = divmod(pad, period)
    block = (repeats, *with_size(shape, axis, period))
    steps += copy_steps(pattern, edge + stride, block, (0, *strides), (period * stride, *strides))
    return steps + copy_steps(pattern, edge + (1 + pad - rest) * stride, with_size(shape, axis, rest), strides, strides)


@planner("Pad", device="cpu", strides=True)
def plan_pad(call: Call) -> Program:
    """Copy what the negative pads leave of the input, and then grow that block axis by axis to the output's size."""
    x, (y,) = call.inputs[0], call.outputs
    mode, value, begins = call.attrs["mode"], call.attrs["value"], call.attrs["pads"][: x.ndim]
    layout = c_strides(y.shape)
    shape = tuple(min(size + begin, full) - max(begin, 0) for size, begin, full in zip(x.shape, begins, y.shape))
    if any(size <= 0 for size in shape):
        return Program(fill_steps(_output(call), [y.size], [1], value), call.threads)
    source = Buffer(0, x.dtype, sum(max(-begin, 0) * stride for begin, stride in zip(begins, call.strides[0])))
    corner = _output(call) + sum(max(begin, 0) * stride for begin, stride in zip(begins, layout))
    steps = copy_steps(source, corner, shape, call.strides[0], layout)
    for axis in reversed(range(x.ndim)):
        before, size, stride = max(begins[axis], 0), shape[axis], layout[axis]
        after = y.shape[axis] - before - size
        if mode == "constant":
            steps += fill_steps(corner + -before * stride, with_size(shape, axis, before), layout, value)
            steps += fill_steps(corner + size * stride, with_size(shape, axis, after), layout, value)
        else:
            steps += _border(corner, shape, layout, axis, -1, before, mode)
            steps += _border(corner + (size - 1) * stride, shape, layout, axis, 1, after, mode)
        corner, shape = corner + -before * stride, with_size(shape, axis, y.shape[axis])
    return Program(steps, call.threads)
