"""Small steps that compositions, rules, gradients and importers share."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import numpy.typing as npt

from opframe.errors import ShapeError
from opframe.graph.net import Net
from opframe.graph.nodes import Blob
from opframe.loops.values import Scalar, Value, primitive
from opframe.ops import built_in as ops
from opframe.schema.size import Dim
from opframe.schema.tensor import TensorType, shapes_differ


def reshaped(x: Any, shape: Any) -> Any:
    """Every size is itself, even 0."""
    return x if tuple(shape) == x.shape else ops.Reshape(x, shape=tuple(shape), allowzero=True)


def with_axes(x: Blob, before: int = 0, after: int = 0) -> Any:
    """With so many axes of size 1 around its own, for broadcasting."""
    return reshaped(x, (*[1] * before, *x.shape, *[1] * after))


def transposed(x: Blob, axes: Iterable[int]) -> Any:
    order = tuple(axes)
    return x if order == tuple(range(x.ndim)) else ops.Transpose(x, axes=order)


def moved(x: Blob, source: int, target: int) -> Any:
    """As `np.moveaxis` does it."""
    axes = list(range(x.ndim))
    axes.insert(target % x.ndim, axes.pop(source))
    return transposed(x, axes)


def sliced(x: Blob, axis: int, start: Dim, end: Dim) -> Any:
    return x if (start, end) == (0, x.shape[axis]) else ops.Slice(x, starts=[start], ends=[end], axes=[axis])


def arange(net: Net, length: Dim, dtype: npt.DTypeLike = np.int64) -> Any:
    return net._add("Range", [np.zeros((), dtype), np.ones((), dtype)], length=length)


def cast(x: Blob, dtype: npt.DTypeLike) -> Any:
    return x if x.dtype == dtype else ops.Cast(x, to=dtype)


def non_channel_axes(X: Blob, order: str) -> tuple[int, ...]:
    return (0, *range(2, X.ndim)) if order == "NCHW" else tuple(range(X.ndim - 1))


def per_channel(vector: Blob, X: Blob, order: str) -> Any:
    """`vector` shaped to broadcast along the channels of `X`."""
    return reshaped(vector, (*vector.shape, *[1] * (X.ndim - 2))) if order == "NCHW" else vector


def check_upstream(dY: TensorType, forward: TensorType, op: str) -> None:
    """For the shape rule of an op's gradient."""
    if shapes_differ(dY.shape, forward.shape):
        raise ShapeError(f"needs dY to be {forward}, which {op} gives, but it is {dY}")


def where(condition: Scalar, chosen: Scalar, otherwise: Scalar) -> Value:
    """np.where in an indexed rule. NumPy's own annotations would say that it gives an array."""
    return primitive("Where", condition, chosen, otherwise)
