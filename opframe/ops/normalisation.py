"""Batch and response normalisation, and Dropout. All are compositions, which fusion makes fast."""

import math
from typing import Any

import numpy as np

from opframe import ops
from opframe.grad.makers import gradient
from opframe.graph.nodes import Blob, Op
from opframe.ops.definitions import composition, reference
from opframe.ops.movement import reshaped
from opframe.ops.reductions import non_channel_axes, per_channel
from opframe.schema.tensor import Array

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


@reference("SpatialBN")
def spatial_bn(X: Array, scale: Array, bias: Array, mean: Array, var: Array, *, epsilon: float) -> Any:
    pixels = np.moveaxis(X, 1, -1).astype(np.float64)
    return np.moveaxis((pixels - mean) / np.sqrt(var.astype(np.float64) + epsilon) * scale + bias, -1, 1).astype(
        X.dtype
    )


@composition("SpatialBN")
def spatial_bn_ops(X: Blob, scale: Blob, bias: Blob, mean: Blob, var: Blob, *, epsilon: float, order: str) -> Any:
    gain = scale / ops.Sqrt(var + epsilon)
    return (X - per_channel(mean, X, order)) * per_channel(gain, X, order) + per_channel(bias, X, order)


@reference("SpatialBNTrain")
def spatial_bn_train(
    X: Array, scale: Array, bias: Array, mean: Array, var: Array, *, epsilon: float, momentum: float
) -> Any:
    axes = (0, *range(2, X.ndim))
    batch = X.mean(axes, np.float64), X.var(axes, np.float64)
    moved = [(momentum * old + (1 - momentum) * new).astype(X.dtype) for old, new in zip((mean, var), batch)]
    return spatial_bn(X, scale, bias, *batch, epsilon=epsilon), *moved


def _moments(X: Blob, order: str) -> tuple[Any, Any, Any]:
    """The mean, the centred input and the variance. Centring first is what survives a large mean."""
    axes = non_channel_axes(X, order)
    mean = ops.ReduceMean(X, axes=axes, keepdims=False)
    centred = X - per_channel(mean, X, order)
    return mean, centred, ops.ReduceMean(centred * centred, axes=axes, keepdims=False)


@composition("SpatialBNTrain")
def spatial_bn_train_ops(
    X: Blob, scale: Blob, bias: Blob, mean: Blob, var: Blob, *, epsilon: float, momentum: float, order: str
) -> Any:
    batch_mean, centred, batch_var = _moments(X, order)
    Y = centred * per_channel(scale / ops.Sqrt(batch_var + epsilon), X, order) + per_channel(bias, X, order)
    return Y, momentum * mean + (1 - momentum) * batch_mean, momentum * var + (1 - momentum) * batch_var


@gradient("SpatialBNTrain")
def spatial_bn_train_gradient(op: Op, dY: Any, dmean: Any, dvar: Any, wanted: Any) -> dict[str, Any]:
    """Three passes over the data, where differentiating the composition would take six.

    The moments are spelled out as in the composition, so that a plan computes them once.
    """
    X, scale = op.inputs[:2]
    order, momentum = op.attrs["order"], op.attrs["momentum"]
    count = math.prod(X.shape[axis] for axis in non_channel_axes(X, order))
    _, centred, variance = _moments(X, order)
    made: dict[str, Any] = dict.fromkeys(wanted)
    parts = []
    if dY is not None:
        spread = ops.Sqrt(variance + op.attrs["epsilon"])
        made["bias"] = ops.ChannelSum(dY, order=order)
        made["scale"] = ops.ChannelSum(dY * centred, order=order) / spread
        shift, tilt = (
            per_channel(made["bias"] / count, X, order),
            per_channel(made["scale"] / spread / count, X, order),
        )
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
def lrn_ops(X: Blob, *, size: int, alpha: float, beta: float, bias: float, order: str) -> Any:
    # The channels become the one spatial axis of a pooling, and whatever lies after them its channels.
    axis = 1 if order == "NCHW" else X.ndim - 1
    before, channels, after = math.prod(X.shape[:axis]), X.shape[axis], math.prod(X.shape[axis + 1 :])
    if channels == 0:
        return X
    window: dict[str, Any] = {"kernel": size, "pad": ((size - 1) // 2, size // 2), "count_include_pad": True}
    if order == "NCHW":
        mean = ops.AveragePool(reshaped(X * X, (before, channels, after)), order="NHWC", **window)
    else:
        mean = ops.AveragePool(reshaped(X * X, (1, before, channels)), order="NCHW", **window)
    return X * (bias + alpha * reshaped(mean, X.shape)) ** -beta


def _mix(z: Any) -> Any:
    """The finaliser of SplitMix64."""
    z = (z ^ z >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ z >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return z ^ z >> np.uint64(31)


@reference("RandomUniform")
def random_uniform(key: Array | None, *, shape: tuple[int, ...], seed: int) -> Any:
    seed_bits, key_bits = np.array([seed, 0 if key is None else key], np.int64).view(np.uint64)
    stream = _mix(_mix(seed_bits + _GOLDEN) + key_bits * _GOLDEN)
    bits = _mix(stream + np.arange(1, math.prod(shape) + 1, dtype=np.uint64) * _GOLDEN) >> np.uint64(40)
    return (bits * 2.0**-24).astype(np.float32).reshape(shape)


@reference("Dropout")
def dropout(X: Array, key: Array | None, *, ratio: float, seed: int) -> Any:
    return np.where(random_uniform(key, shape=X.shape, seed=seed) < ratio, 0, X / (1 - ratio))


@composition("Dropout")
def dropout_ops(X: Blob, key: Blob, *, ratio: float, seed: int) -> Any:
    return ops.Where(ops.RandomUniform(key, shape=X.shape, seed=seed) < ratio, 0, X * (1 / (1 - ratio)))
