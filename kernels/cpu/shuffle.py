"""ChannelShuffle and its gradient: a transpose of the channels, seen as a matrix with a row a group."""

from opframe.runtime.call import Call
from opframe.runtime.registry import planner
from opframe.schema.tensor import c_strides, channel_axis

from .copying import copy_steps
from .native.tasks import Buffer
from .native.threads import Program


def _swap_channels(call: Call, inverse: bool) -> Program:
    (x,) = call.inputs
    axis = channel_axis(call.attrs["order"], x.ndim)
    rows = call.attrs["group"]
    columns = x.shape[axis] // rows
    if inverse:
        rows, columns = columns, rows
    strides = call.strides[0]
    shape = (*x.shape[:axis], columns, rows, *x.shape[axis + 1 :])
    reads = (*strides[:axis], strides[axis], columns * strides[axis], *strides[axis + 1 :])
    steps = copy_steps(Buffer(0, x.dtype), Buffer(1, x.dtype), shape, reads, c_strides(shape))
    return Program(steps, call.threads)


@planner("ChannelShuffle", device="cpu", strides=True)
def plan_channel_shuffle(call: Call) -> Program:
    return _swap_channels(call, inverse=False)


@planner("ChannelShuffleGradient", device="cpu", strides=True)
def plan_channel_shuffle_gradient(call: Call) -> Program:
    return _swap_channels(call, inverse=True)
