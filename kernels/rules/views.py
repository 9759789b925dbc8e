"""The ops whose result is a strided view of their input, which a device only has to copy."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from opframe.runtime.call import Call
from opframe.schema.indexing import sliced_view
from opframe.schema.tensor import channel_axis, with_size


class StridedView(NamedTuple):
    """A view of the input whose elements, in C order, are the output's. Strides and the offset count elements."""

    shape: Sequence[int]
    strides: Sequence[int]
    offset: int = 0


def _identity(call: Call) -> StridedView:
    return StridedView(call.outputs[0].shape, call.strides[0])


def _transpose(call: Call) -> StridedView:
    return StridedView(call.outputs[0].shape, [call.strides[0][axis] for axis in call.attrs["axes"]])


def _expand(call: Call) -> StridedView:
    (x,), (y,) = call.inputs, call.outputs
    strides = [stride if size > 1 else 0 for size, stride in zip(x.shape, call.strides[0])]
    return StridedView(y.shape, [0] * (y.ndim - x.ndim) + strides)


def _slice(call: Call) -> StridedView:
    return StridedView(call.outputs[0].shape, *sliced_view(call.attrs, call.inputs[0].shape, call.strides[0]))


def _shuffle(call: Call) -> StridedView:
    """Transpose the channels, seen as a matrix with a row for each group."""
    (x,), (strides,) = call.inputs, call.strides
    axis = channel_axis(call.attrs["order"], x.ndim)
    split = call.attrs["group"], x.shape[axis] // call.attrs["group"]
    rows, columns = split if call.op == "ChannelShuffle" else split[::-1]
    reads = with_size(strides, axis, strides[axis], columns * strides[axis])
    return StridedView(with_size(x.shape, axis, columns, rows), reads)


VIEWS: dict[str, Callable[[Call], StridedView]] = {
    "Identity": _identity,
    "BitCast": _identity,
    "Transpose": _transpose,
    "Expand": _expand,
    "Slice": _slice,
    "ChannelShuffle": _shuffle,
    "ChannelShuffleGradient": _shuffle,
}
