"""Reductions, Softmax and the loss."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from opframe.errors import ShapeError
from opframe.grad.makers import gradient
from opframe.graph.nodes import Blob, Op
from opframe.loops.tensors import Tensor, indices
from opframe.loops.values import Value
from opframe.ops import built_in as ops
from opframe.ops.definitions import cases, composition, indexed, reference, shape_rule
from opframe.ops.random_shapes import Call, narrowed, random_shape
from opframe.ops.shorthands import non_channel_axes, reshaped, where
from opframe.schema.size import differ
from opframe.schema.tensor import Array, TensorType


@shape_rule("ReduceSum")
@shape_rule("ReduceMean")
@shape_rule("ReduceMax")
def reduced_type(X: TensorType, *, axes: tuple[int, ...], keepdims: bool) -> TensorType:
    kept = [1 if axis in axes else size for axis, size in enumerate(X.shape) if keepdims or axis not in axes]
    return TensorType(kept, X.dtype)


def _reduced(X: Tensor, axes: tuple[int, ...], keepdims: bool, reduction: Callable[..., Value]) -> Tensor:
    at = indices(*X.shape)
    kept = [() if axis in axes else index for axis, index in enumerate(at) if keepdims or axis not in axes]
    return reduction(X[at], [at[axis] for axis in sorted(axes)]).tensor(*kept)


@indexed("ReduceSum")
def reduce_sum_rule(X: Tensor, *, axes: tuple[int, ...], keepdims: bool) -> Tensor:
    return _reduced(X, axes, keepdims, Value.sum)


@indexed("ReduceMean")
def reduce_mean_rule(X: Tensor, *, axes: tuple[int, ...], keepdims: bool) -> Tensor:
    return _reduced(X, axes, keepdims, Value.mean)


@indexed("ReduceMax")
def reduce_max_rule(X: Tensor, *, axes: tuple[int, ...], keepdims: bool) -> Tensor:
    return _reduced(X, axes, keepdims, Value.max)


def _wide(X: Array) -> Any:
    return np.float64 if X.dtype.kind == "f" else X.dtype


@reference("ReduceSum")
def reduce_sum(X: Array, *, axes: tuple[int, ...], keepdims: bool) -> Any:
    return X.sum(axes, _wide(X), keepdims=keepdims).astype(X.dtype)


@reference("ReduceMean")
def reduce_mean(X: Array, *, axes: tuple[int, ...], keepdims: bool) -> Any:
    return (X.sum(axes, np.float64, keepdims=keepdims) / math.prod(X.shape[axis] for axis in axes)).astype(X.dtype)


@reference("ReduceMax")
def reduce_max(X: Array, *, axes: tuple[int, ...], keepdims: bool) -> Any:
    lowest = -np.inf if X.dtype.kind == "f" else False if X.dtype.kind == "b" else np.iinfo(X.dtype).min
    return X.max(axes, keepdims=keepdims, initial=lowest)


def _with_kept_axes(op: Op, reduced: Blob) -> Any:
    return reshaped(reduced, reduced_type(op.inputs[0].type, axes=op.attrs["axes"], keepdims=True).shape)


@gradient("ReduceSum")
def reduce_sum_gradient(op: Op, dY: Blob, wanted: Any) -> dict[str, Blob]:
    return {"X": ops.Expand(_with_kept_axes(op, dY), shape=op.inputs[0].shape)}


@gradient("ReduceMean")
def reduce_mean_gradient(op: Op, dY: Blob, wanted: Any) -> dict[str, Blob]:
    return reduce_sum_gradient(op, dY / math.prod(op.inputs[0].shape[axis] for axis in op.attrs["axes"]), wanted)


@gradient("ReduceMax")
def reduce_max_gradient(op: Op, dY: Blob, wanted: Any) -> dict[str, Blob]:
    (X,) = op.inputs
    largest = _with_kept_axes(op, op.outputs[0])
    winners = ops.Cast(ops.Equal(X, largest), to=X.dtype)
    share = _with_kept_axes(op, dY) / ops.ReduceSum(winners, axes=op.attrs["axes"])
    # The losers get 0 even of an infinite dY. Where the largest is NaN, none wins or loses, and all get NaN.
    return {"X": ops.Where(ops.Less(X, largest), 0, winners * share)}


def _summed_axes(shape: Any, like: Any) -> tuple[int, ...]:
    extra = len(shape) - len(like)
    return tuple(axis for axis, size in enumerate(shape) if axis < extra or like[axis - extra] == 1 != size)


@shape_rule("SumTo")
def sum_to_type(X: TensorType, like: TensorType) -> TensorType:
    if like.ndim > X.ndim or any(differ(a, b) and differ(b, 1) for a, b in zip(X.shape[::-1], like.shape[::-1])):
        raise ShapeError(f"needs the shape of like to broadcast to that of X, but they are {like.shape} and {X.shape}")
    return like


@reference("SumTo")
def sum_to(X: Array, like: Array) -> Any:
    return X.sum(_summed_axes(X.shape, like.shape), _wide(X)).astype(X.dtype).reshape(like.shape)


@composition("SumTo")
def sum_to_ops(X: Blob, like: Blob) -> Any:
    axes = _summed_axes(X.shape, like.shape)
    return reshaped(ops.ReduceSum(X, axes=axes) if axes else X, like.shape)


@cases("SumTo")
def sum_to_case(rng: np.random.Generator) -> Call:
    shape = random_shape(rng)
    return [shape, narrowed(rng, shape)], {}


@reference("ChannelSum")
def channel_sum(X: Array) -> Any:
    return X.sum((0, *range(2, X.ndim)), np.float64).astype(X.dtype)


@composition("ChannelSum")
def channel_sum_ops(X: Blob, *, order: str) -> Any:
    return ops.ReduceSum(X, axes=non_channel_axes(X, order), keepdims=False)


def _log_softmax(X: Array, axis: int) -> Any:
    shifted = X.astype(np.float64) - X.max(axis, keepdims=True, initial=-np.inf)
    # The largest term is 1, and adding the others to it would round them away.
    others = np.where(shifted == 0, 0, np.exp(shifted)).sum(axis, keepdims=True)
    return shifted - np.log1p(others + ((shifted == 0).sum(axis, keepdims=True) - 1))


@reference("Softmax")
def softmax(X: Array, *, axis: int) -> Any:
    return np.exp(_log_softmax(X, axis)).astype(X.dtype)


@reference("LogSoftmax")
def log_softmax(X: Array, *, axis: int) -> Any:
    return _log_softmax(X, axis).astype(X.dtype)


@indexed("Softmax")
def softmax_rule(X: Tensor, *, axis: int) -> Any:
    at = indices(*X.shape)
    weight = np.exp(X[at] - X[at].max(at[axis]))
    return (weight / weight.sum(at[axis])).tensor(*at)


@indexed("LogSoftmax")
def log_softmax_rule(X: Tensor, *, axis: int) -> Any:
    at = indices(*X.shape)
    shifted = X[at] - X[at].max(at[axis])
    ties, others = (shifted == 0).astype(X.dtype), np.where(shifted == 0, 0, np.exp(shifted))
    # The largest term is 1, and adding the others to it would round them away.
    return (shifted - np.log1p(others.sum(at[axis]) + (ties.sum(at[axis]) - 1))).tensor(*at)


@reference("SoftmaxWithLoss")
def softmax_with_loss(logits: Array, labels: Array) -> Any:
    logs = _log_softmax(logits, 1)
    loss = -logs[np.arange(len(labels)), labels.astype(np.int64)].sum() / len(labels)
    return np.exp(logs).astype(logits.dtype), loss.astype(logits.dtype)


@indexed("SoftmaxWithLoss")
def softmax_with_loss_rule(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    (n,) = indices(*labels.shape)
    # The schema's bounds refuse a label that is outside, so this rule need not.
    loss = -log_softmax_rule(logits, axis=1).padded()[n, labels[n]].mean(n)
    return softmax_rule(logits, axis=1), loss.tensor()


@gradient("SoftmaxWithLoss")
def softmax_with_loss_gradient(op: Op, dP: Blob | None, dloss: Blob | None, wanted: Any) -> dict[str, Blob]:
    P, parts = op.outputs[0], []
    if dloss is not None:
        parts.append((P - ops.OneHotLike(P, op.inputs[1])) * (dloss / P.shape[0]))
    if dP is not None:
        parts.append(P * (dP - ops.ReduceSum(dP * P, axes=1)))
    return {"logits": sum(parts[1:], parts[0])}


@reference("OneHotLike")
def one_hot_like(like: Array, labels: Array) -> Any:
    return (labels[:, None] == np.arange(like.shape[1])).astype(like.dtype)


@indexed("OneHotLike")
def one_hot_like_rule(like: Tensor, labels: Tensor) -> Tensor:
    n, c = indices(*like.shape)
    return where(labels[n].astype(np.int64) == c, 1.0, 0.0).tensor(n, c)
