"""The ops that are strided copies."""

from collections.abc import Sequence

import numpy as np

from opframe.runtime.call import Call
from opframe.runtime.registry import planner
from opframe.schema.indexing import sliced_view
from opframe.schema.tensor import c_strides, channel_axis

from .copying import bits, clear_step, copy_step, strided
from .indexing import Access, Limit, divisor
from .launch import Program, Step


def _copy_into_output(call: Call, shape: Sequence[int], source: Access, filler: bytes = b"") -> Program:
    target = strided(len(call.inputs), call.outputs[0].dtype, c_strides(shape))
    return Program(lambda alignment: [copy_step(dict(enumerate(shape)), source, target, alignment, filler)])


def _copy_view(call: Call, strides: Sequence[int], offset: int = 0) -> Program:
    """The output is the view of the first input with these strides."""
    (y,) = call.outputs
    return _copy_into_output(call, y.shape, strided(0, y.dtype, strides, offset))


@planner("Identity", device="cuda", strides=True)
def plan_identity(call: Call) -> Program:
    return _copy_view(call, call.strides[0])


@planner("Transpose", device="cuda", strides=True)
def plan_transpose(call: Call) -> Program:
    return _copy_view(call, [call.strides[0][axis] for axis in call.attrs["axes"]])


@planner("Expand", device="cuda", strides=True)
def plan_expand(call: Call) -> Program:
    x, (y,) = call.inputs[0], call.outputs
    return _copy_view(call, [0] * (y.ndim - x.ndim) + [step * (n > 1) for n, step in zip(x.shape, call.strides[0])])


@planner("ChannelShuffle", device="cuda", strides=True)
@planner("ChannelShuffleGradient", device="cuda", strides=True)
def plan_channel_shuffle(call: Call) -> Program:
    (x,), (strides,) = call.inputs, call.strides
    axis = channel_axis(call.attrs["order"], x.ndim)
    split = call.attrs["group"], x.shape[axis] // call.attrs["group"]
    rows, columns = split if call.op == "ChannelShuffle" else split[::-1]
    reads = (*strides[:axis], strides[axis], columns * strides[axis], *strides[axis + 1 :])
    return _copy_into_output(call, (*x.shape[:axis], columns, rows, *x.shape[axis + 1 :]), strided(0, x.dtype, reads))


@planner("Concat", device="cuda", strides=True)
def plan_concat(call: Call) -> Program:
    axis, (y,) = call.attrs["axis"], call.outputs
    layout = c_strides(y.shape)

    def steps(alignment: int) -> list[Step]:
        copies, start = [], 0
        for slot, (x, strides) in enumerate(zip(call.inputs, call.strides)):
            target = strided(len(call.inputs), y.dtype, layout, start * layout[axis])
            copies.append(copy_step(dict(enumerate(x.shape)), strided(slot, x.dtype, strides), target, alignment))
            start += x.shape[axis]
        return copies

    return Program(steps)


@planner("Slice", device="cuda", strides=True)
def plan_slice(call: Call) -> Program:
    return _copy_view(call, *sliced_view(call.attrs, call.inputs[0].shape, call.strides[0]))


@planner("SliceGradient", device="cuda", strides=True)
def plan_slice_gradient(call: Call) -> Program:
    dy, (dx,) = call.inputs[0], call.outputs
    source = strided(0, dy.dtype, call.strides[0])
    target = strided(2, dx.dtype, *sliced_view(call.attrs, dx.shape, c_strides(dx.shape)))
    return Program(
        lambda alignment: [
            clear_step(2, dx.dtype, dx.size * (dy.size < dx.size), alignment),
            copy_step(dict(enumerate(dy.shape)), source, target, alignment),
        ]
    )


@planner("Pad", device="cuda", strides=True)
def plan_pad(call: Call) -> Program:
    (x,), (y,), pads, mode = call.inputs, call.outputs, call.attrs["pads"], call.attrs["mode"]
    steps, limits, offset = {}, [], 0
    for axis, (size, stride, begin, end) in enumerate(zip(x.shape, call.strides[0], pads, pads[x.ndim :])):
        kept, origin = size + min(begin, 0) + min(end, 0), -max(begin, 0)
        offset -= min(begin, 0) * stride
        if kept == y.shape[axis]:
            steps[axis] = stride
            continue
        period = max({"wrap": kept, "reflect": 2 * kept - 2}.get(mode, 1), 1)
        origin = origin % period if mode in ("wrap", "reflect") else origin
        limits.append(({axis: 1}, Limit(origin, kept, stride, divisor(period), mode)))
    with np.errstate(over="ignore"):
        filler = x.dtype.type(call.attrs["value"]).tobytes()
    return _copy_into_output(call, y.shape, Access(bits(0, x.dtype, offset), steps, limits), filler)
