"""The normalisation ops. None has a kernel of its own: each is a composition, which the fusion passes make fast."""

import math
from collections.abc import Sequence

import numpy as np

from opframe.errors import ShapeError
from opframe.grad.makers import gradient
from opframe.graph.nodes import Blob, Op
from opframe.ops import built_in as ops
from opframe.ops.definitions import cases, composition, reference, shape_rule
from opframe.ops.random_shapes import RandomCall
from opframe.ops.shorthands import non_channel_axes, per_channel, reshaped
from opframe.schema.size import Size
from opframe.schema.tensor import Array, TensorType, broadcast_shapes, channel_axis, shapes_differ


@reference("SpatialBN")
def spatial_bn(X: Array, scale: Array, bias: Array, mean: Array, var: Array, *, epsilon: float) -> Array:
    pixels = np.moveaxis(X, 1, -1).astype(np.float64)
    Y = (pixels - mean) / np.sqrt(var.astype(np.float64) + epsilon) * scale + bias
    return np.moveaxis(Y, -1, 1).astype(X.dtype)


@composition("SpatialBN")
def spatial_bn_ops(X: Blob, scale: Blob, bias: Blob, mean: Blob, var: Blob, *, epsilon: float, order: str) -> Blob:
    gain = scale / ops.Sqrt(var + epsilon)
    return (X - per_channel(mean, X, order)) * per_channel(gain, X, order) + per_channel(bias, X, order)


@reference("SpatialBNTrain")
def spatial_bn_train(
    X: Array, scale: Array, bias: Array, mean: Array, var: Array, *, epsilon: float, momentum: float
) -> tuple[Array, ...]:
    axes = (0, *range(2, X.ndim))
    batch = X.mean(axes, np.float64), X.var(axes, np.float64)
    moved = [(momentum * old + (1 - momentum) * new).astype(X.dtype) for old, new in zip((mean, var), batch)]
    return spatial_bn(X, scale, bias, *batch, epsilon=epsilon), *moved


def _moments(X: Blob, order: str) -> tuple[Blob, Blob, Blob]:
    """Give the mean, the centred input and the variance. Centring first keeps the variance precise at a large mean."""
    axes = non_channel_axes(X, order)
    mean = ops.ReduceMean(X, axes=axes, keepdims=False)
    centred = X - per_channel(mean, X, order)
    return mean, centred, ops.ReduceMean(centred * centred, axes=axes, keepdims=False)


@composition("SpatialBNTrain")
def spatial_bn_train_ops(
    X: Blob, scale: Blob, bias: Blob, mean: Blob, var: Blob, *, epsilon: float, momentum: float, order: str
) -> tuple[Blob, Blob, Blob]:
    batch_mean, centred, batch_var = _moments(X, order)
    Y = centred * per_channel(scale / ops.Sqrt(batch_var + epsilon), X, order) + per_channel(bias, X, order)
    return Y, momentum * mean + (1 - momentum) * batch_mean, momentum * var + (1 - momentum) * batch_var


@gradient("SpatialBNTrain")
def spatial_bn_train_gradient(
    op: Op, dY: Blob | None, dmean: Blob | None, dvar: Blob | None, wanted: frozenset[str]
) -> dict[str, Blob | None]:
    """This takes three passes over the data, where differentiating the composition would take six.

    The moments are written as in the composition, so that a plan computes them once.
    """
    X, scale = op.inputs[:2]
    order, momentum = op.attrs["order"], op.attrs["momentum"]
    count = math.prod(X.shape[axis] for axis in non_channel_axes(X, order))
    _, centred, variance = _moments(X, order)
    made: dict[str, Blob | None] = dict.fromkeys(wanted)
    parts = []
    if dY is not None:
        spread = ops.Sqrt(variance + op.attrs["epsilon"])
        made["bias"] = dbias = ops.ChannelSum(dY, order=order)
        made["scale"] = dscale = ops.ChannelSum(dY * centred, order=order) / spread
        shift, tilt = per_channel(dbias / count, X, order), per_channel(dscale / spread / count, X, order)
        parts.append((dY - shift - centred * tilt) * per_channel(scale / spread, X, order))
    if dmean is not None:
        made["mean"] = momentum * dmean
        parts.append(ops.Expand(per_channel((1 - momentum) * dmean / count, X, order), shape=X.shape))
    if dvar is not None:
        made["var"] = momentum * dvar
        parts.append(centred * per_channel(2 * (1 - momentum) * dvar / count, X, order))
    return made | {"X": sum(parts[1:], parts[0])}


@reference("LRN")
def lrn(X: Array, *, size: int, alpha: float, beta: float, bias: float) -> Array:
    squares, Y = X.astype(np.float64) ** 2, np.empty_like(X)
    for c in range(X.shape[1]):
        nearby = squares[:, max(c - (size - 1) // 2, 0) : c + size // 2 + 1].sum(1)
        Y[:, c] = X[:, c] / (bias + alpha / size * nearby) ** beta
    return Y


@composition("LRN")
def lrn_ops(X: Blob, *, size: int, alpha: float, beta: float, bias: float, order: str) -> Blob:
    # The mean of nearby channels is an AveragePool of a reshaped X, in which the channels are the spatial axis.
    axis = channel_axis(order, X.ndim)
    before, channels, after = math.prod(X.shape[:axis]), X.shape[axis], math.prod(X.shape[axis + 1 :])
    if channels == 0:
        return X
    spare = isinstance(channels, Size)  # a symbolic count may be 0, so one more pad keeps room for a window
    window = {"kernel": size, "pad": ((size - 1) // 2, size // 2 + spare), "count_include_pad": True}
    if order == "NCHW":
        mean = ops.AveragePool(reshaped(X * X, (before, channels, after)), order="NHWC", **window)
    else:
        mean = ops.AveragePool(reshaped(X * X, (1, before, channels)), order="NCHW", **window)
    if spare:
        mean = ops.Slice(mean, starts=0, ends=-1, axes=1 if order == "NCHW" else 2)
    return X * (bias + alpha * reshaped(mean, X.shape)) ** -beta


def _standardised(X: Array, axes: tuple[int, ...], epsilon: float) -> Array:
    if X.size == 0:
        return X
    wide = X.astype(np.float64)
    return (wide - wide.mean(axes, keepdims=True)) / np.sqrt(wide.var(axes, keepdims=True) + epsilon)


def _standardised_ops(X: Blob, axes: Sequence[int], epsilon: float) -> Blob:
    centred = X - ops.ReduceMean(X, axes=axes)
    return centred * (1 / ops.Sqrt(ops.ReduceMean(centred * centred, axes=axes) + epsilon))


@shape_rule("LayerNormalization")
@shape_rule("RMSNormalization")
def layer_normalization_type(X: TensorType, scale: TensorType, bias: TensorType | None = None) -> TensorType:
    for name, tensor in (("scale", scale), ("bias", bias)):
        if tensor and shapes_differ(broadcast_shapes(X.shape, tensor.shape), X.shape):
            raise ShapeError(f"needs {name} to broadcast to the shape of X, but they are {tensor.shape} and {X.shape}")
    return X


@reference("LayerNormalization")
def layer_normalization(X: Array, scale: Array, bias: Array | None, *, axis: int, epsilon: float) -> Array:
    scaled = _standardised(X, tuple(range(axis, X.ndim)), epsilon) * scale
    return (scaled if bias is None else scaled + bias).astype(X.dtype)


@composition("LayerNormalization")
def layer_normalization_ops(X: Blob, scale: Blob, bias: Blob | None, *, axis: int, epsilon: float) -> Blob:
    scaled = _standardised_ops(X, range(axis, X.ndim), epsilon) * scale
    return scaled if bias is None else scaled + bias


@cases("LayerNormalization")
def layer_normalization_case(rng: np.random.Generator) -> RandomCall:
    shape = (*rng.integers(1, 4, rng.integers(0, 3)).tolist(), int(rng.integers(3, 20)))
    axis = int(rng.integers(-len(shape), len(shape)))
    return [shape, shape[axis:], shape[axis:] if rng.integers(2) else None], {"axis": axis}


@reference("RMSNormalization")
def rms_normalization(X: Array, scale: Array, *, axis: int, epsilon: float) -> Array:
    wide, count = X.astype(np.float64), math.prod(X.shape[axis:])
    mean_square = (wide * wide).sum(tuple(range(axis, X.ndim)), keepdims=True) / count
    return (wide / np.sqrt(mean_square + epsilon) * scale).astype(X.dtype)


@composition("RMSNormalization")
def rms_normalization_ops(X: Blob, scale: Blob, *, axis: int, epsilon: float) -> Blob:
    return X * (1 / ops.Sqrt(ops.ReduceMean(X * X, axes=range(axis, X.ndim)) + epsilon)) * scale


@cases("RMSNormalization")
def rms_normalization_case(rng: np.random.Generator) -> RandomCall:
    inputs, attrs = layer_normalization_case(rng)
    return inputs[:2], attrs


@reference("InstanceNormalization")
def instance_normalization(X: Array, scale: Array, bias: Array, *, epsilon: float) -> Array:
    pixels = np.moveaxis(_standardised(X, tuple(range(2, X.ndim)), epsilon), 1, -1)
    return np.moveaxis(pixels * scale + bias, -1, 1).astype(X.dtype)


@composition("InstanceNormalization")
def instance_normalization_ops(X: Blob, scale: Blob, bias: Blob, *, epsilon: float, order: str) -> Blob:
    standardised = _standardised_ops(X, non_channel_axes(X, order)[1:], epsilon)
    return standardised * per_channel(scale, X, order) + per_channel(bias, X, order)
