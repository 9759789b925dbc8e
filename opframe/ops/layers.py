"""Normalising each sample by its own statistics."""

from typing import Any

import numpy as np

from opframe import ops
from opframe.errors import ShapeError
from opframe.graph.nodes import Blob
from opframe.ops.definitions import cases, composition, reference, shape_rule
from opframe.ops.reductions import non_channel_axes, per_channel
from opframe.schema.tensor import Array, TensorType, broadcast_shapes, shapes_differ


def _standardised(X: Array, axes: tuple[int, ...], epsilon: float) -> Any:
    if X.size == 0:
        return X
    wide = X.astype(np.float64)
    return (wide - wide.mean(axes, keepdims=True)) / np.sqrt(wide.var(axes, keepdims=True) + epsilon)


def _standardised_ops(X: Blob, axes: Any, epsilon: float) -> Any:
    centred = X - ops.ReduceMean(X, axes=axes)
    return centred * (1 / ops.Sqrt(ops.ReduceMean(centred * centred, axes=axes) + epsilon))


@shape_rule("LayerNormalization")
def layer_normalization_type(X: TensorType, scale: TensorType, bias: TensorType | None) -> TensorType:
    for name, tensor in (("scale", scale), ("bias", bias)):
        if tensor and shapes_differ(broadcast_shapes(X.shape, tensor.shape), X.shape):
            raise ShapeError(f"needs {name} to broadcast to the shape of X, but they are {tensor.shape} and {X.shape}")
    return X


@reference("LayerNormalization")
def layer_normalization(X: Array, scale: Array, bias: Array | None, *, axis: int, epsilon: float) -> Any:
    scaled = _standardised(X, tuple(range(axis, X.ndim)), epsilon) * scale
    return (scaled if bias is None else scaled + bias).astype(X.dtype)


@composition("LayerNormalization")
def layer_normalization_ops(X: Blob, scale: Blob, bias: Blob | None, *, axis: int, epsilon: float) -> Any:
    scaled = _standardised_ops(X, range(axis, X.ndim), epsilon) * scale
    return scaled if bias is None else scaled + bias


@cases("LayerNormalization")
def layer_normalization_cases(rng: Any) -> Any:
    shape = (*rng.integers(1, 4, rng.integers(0, 3)).tolist(), int(rng.integers(3, 20)))
    axis = int(rng.integers(-len(shape), len(shape)))
    return [shape, shape[axis:], shape[axis:] if rng.integers(2) else None], {"axis": axis}


@reference("InstanceNormalization")
def instance_normalization(X: Array, scale: Array, bias: Array, *, epsilon: float) -> Any:
    pixels = np.moveaxis(_standardised(X, tuple(range(2, X.ndim)), epsilon), 1, -1)
    return np.moveaxis(pixels * scale + bias, -1, 1).astype(X.dtype)


@composition("InstanceNormalization")
def instance_normalization_ops(X: Blob, scale: Blob, bias: Blob, *, epsilon: float, order: str) -> Any:
    standardised = _standardised_ops(X, non_channel_axes(X, order)[1:], epsilon)
    return standardised * per_channel(scale, X, order) + per_channel(bias, X, order)
