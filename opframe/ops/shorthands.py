"""Small steps that compositions, rules, gradients and importers share."""

from typing import Any

from opframe.errors import ShapeError
from opframe.graph.nodes import Blob
from opframe.loops.values import Scalar, Value, primitive
from opframe.ops import built_in as ops
from opframe.schema.tensor import TensorType, shapes_differ


def reshaped(x: Any, shape: Any) -> Any:
    """Every size is itself, even 0."""
    return x if tuple(shape) == x.shape else ops.Reshape(x, shape=tuple(shape), allowzero=True)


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
