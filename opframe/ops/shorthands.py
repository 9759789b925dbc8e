"""Small helpers that the built-in ops and the importers share. Those on blobs append no op that would do nothing."""

from collections.abc import Iterable, Sequence

import numpy as np
import numpy.typing as npt

from opframe.errors import ShapeError
from opframe.graph.net import Net
from opframe.graph.nodes import Blob
from opframe.loops.values import Scalar, Value, primitive
from opframe.ops import built_in as ops
from opframe.schema.size import Dim
from opframe.schema.tensor import DType, TensorType, shapes_differ


def reshaped(x: Blob, shape: Sequence[Dim]) -> Blob:
    """Reshape `x`. A size of 0 means 0 here, and does not copy a size of `x` as it does by default in Reshape."""
    return x if tuple(shape) == x.shape else ops.Reshape(x, shape=tuple(shape), allowzero=True)


def with_axes(x: Blob, before: int = 0, after: int = 0) -> Blob:
    """Add axes of size 1 before and after those of `x`, for broadcasting."""
    return reshaped(x, (*[1] * before, *x.shape, *[1] * after))


def transposed(x: Blob, axes: Iterable[int]) -> Blob:
    order = tuple(axes)
    return x if order == tuple(range(x.ndim)) else ops.Transpose(x, axes=order)


def moved(x: Blob, source: int, target: int) -> Blob:
    """Move one axis, as `np.moveaxis` does."""
    axes = list(range(x.ndim))
    axes.insert(target % x.ndim, axes.pop(source))
    return transposed(x, axes)


def sliced(x: Blob, axis: int, start: Dim, end: Dim) -> Blob:
    return x if (start, end) == (0, x.shape[axis]) else ops.Slice(x, starts=[start], ends=[end], axes=[axis])


def arange(net: Net, length: Dim, dtype: npt.DTypeLike = np.int64) -> Blob:
    return net._add("Range", [np.zeros((), dtype), np.ones((), dtype)], length=length)


def cast(x: Blob, dtype: npt.DTypeLike) -> Blob:
    return x if x.dtype == dtype else ops.Cast(x, to=dtype)


def non_channel_axes(X: Blob, order: str) -> tuple[int, ...]:
    return (0, *range(2, X.ndim)) if order == "NCHW" else tuple(range(X.ndim - 1))


def per_channel(vector: Blob, X: Blob, order: str) -> Blob:
    """Reshape a vector with one value for each channel, so that it broadcasts against `X`."""
    return with_axes(vector, after=X.ndim - 2) if order == "NCHW" else vector


def check_upstream(dY: TensorType, forward: TensorType, op: str) -> None:
    """Check, in the shape rule of a gradient op, that `dY` has the shape of the forward op's output."""
    if shapes_differ(dY.shape, forward.shape):
        raise ShapeError(f"needs dY to be {forward}, which {op} gives, but it is {dY}")


def where(condition: Scalar, chosen: Scalar, otherwise: Scalar) -> Value:
    """Do `np.where` in an indexed rule. NumPy's own annotations would say that it gives an array."""
    return primitive("Where", condition, chosen, otherwise)


def from_start(index: Value, size: int | Value) -> Value:
    """Count an index from the start of its axis, in an indexed rule: -1 becomes `size - 1`."""
    index = index.astype(np.int64)
    return where(index < 0, index + size, index)


def broadcast_place(at: Sequence[Value], shape: Sequence[int | Value]) -> list[Value]:
    """Give the place to read in a tensor of this shape, for the element `at` of a tensor that it is broadcast to."""
    # The factor is 0 on an axis of size 1, and 1 on a longer one.
    return [index * np.clip(size - 1, 0, 1) for index, size in zip(at[len(at) - len(shape) :], shape)]


def wide_dtype(dtype: DType) -> DType:
    """Give the dtype in which to accumulate: float64 for a float, and the dtype itself for an integer."""
    return np.dtype(np.float64) if dtype.kind == "f" else dtype
