"""The reductions, the running sum and product, Softmax and the cross-entropy loss."""

import math
from collections.abc import Callable

import numpy as np

from opframe.errors import ShapeError
from opframe.grad.makers import gradient
from opframe.graph.nodes import Blob, Op
from opframe.loops.primitives import identity_of
from opframe.loops.tensors import Tensor, indices, scan
from opframe.loops.values import Value, as_node
from opframe.ops import built_in as ops
from opframe.ops.definitions import cases, composition, indexed, reference, shape_rule
from opframe.ops.random_shapes import RandomCall, narrowed, random_shape
from opframe.ops.shorthands import non_channel_axes, reshaped, where, wide_dtype
from opframe.schema.size import differ
from opframe.schema.tensor import Array, Shape, TensorType, with_size


@shape_rule("ReduceSum")
@shape_rule("ReduceMean")
@shape_rule("ReduceMax")
@shape_rule("ReduceMin")
@shape_rule("ReduceProd")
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


@indexed("ReduceMin")
def reduce_min_rule(X: Tensor, *, axes: tuple[int, ...], keepdims: bool) -> Tensor:
    return _reduced(X, axes, keepdims, Value.min)


@indexed("ReduceProd")
def reduce_prod_rule(X: Tensor, *, axes: tuple[int, ...], keepdims: bool) -> Tensor:
    return _reduced(X, axes, keepdims, lambda value, at: value.astype(wide_dtype(X.dtype)).prod(at))


@shape_rule("ArgMax")
@shape_rule("ArgMin")
def arg_extreme_type(X: TensorType, *, axis: int, keepdims: bool) -> TensorType:
    return TensorType(reduced_type(X, axes=(axis,), keepdims=keepdims).shape, "int64")


def _arg_extreme_rule(extreme: Callable[..., Value]) -> Callable[..., Tensor]:
    def rule(X: Tensor, *, axis: int, keepdims: bool, select_last_index: bool) -> Tensor:
        def index_of(value: Value, at: list[Value]) -> Value:
            is_best = (value == extreme(value, at)) | (value != value)
            if select_last_index:
                return where(is_best, at[0], 0).max(at[0])
            return where(is_best, at[0], X.shape[axis] - 1).min(at[0])

        return _reduced(X, (axis,), keepdims, index_of)

    return rule


def _arg_extreme_reference(first: Callable[..., Array]) -> Callable[..., Array]:
    def rule(X: Array, *, axis: int, keepdims: bool, select_last_index: bool) -> Array:
        found = first(np.flip(X, axis) if select_last_index else X, axis, keepdims=keepdims)
        return X.shape[axis] - 1 - found if select_last_index else found

    return rule


for _name, _extreme, _first in (("ArgMax", Value.max, np.argmax), ("ArgMin", Value.min, np.argmin)):
    indexed(_name)(_arg_extreme_rule(_extreme))
    reference(_name)(_arg_extreme_reference(_first))


def _running_rule(combine: np.ufunc) -> Callable[..., Tensor]:
    def rule(X: Tensor, *, axis: int, exclusive: bool, reverse: bool) -> Tensor:
        at, neutral = indices(*X.shape), combine.identity
        earlier = with_size(at, axis, at[axis] + (1 if reverse else -1))
        term = (X.padded(neutral)[earlier] if exclusive else X[at]).astype(wide_dtype(X.dtype))
        initial = Value(as_node(neutral, term.dtype))
        return scan(lambda so_far: combine(so_far, term), at[axis], initial, reverse).tensor(*at)

    return rule


def _running_reference(combine: np.ufunc) -> Callable[..., Array]:
    def rule(X: Array, *, axis: int, exclusive: bool, reverse: bool) -> Array:
        terms = np.moveaxis(X, axis, 0)[:: -1 if reverse else 1]
        start = np.full((int(exclusive), *terms.shape[1:]), combine.identity, X.dtype)
        results = combine.accumulate(np.concatenate([start, terms])[: len(terms)], dtype=wide_dtype(X.dtype))
        return np.moveaxis(results[:: -1 if reverse else 1], 0, axis).astype(X.dtype)

    return rule


for _name, _combine in (("CumSum", np.add), ("CumProd", np.multiply)):
    indexed(_name)(_running_rule(_combine))
    reference(_name)(_running_reference(_combine))


@reference("ReduceSum")
def reduce_sum(X: Array, *, axes: tuple[int, ...], keepdims: bool) -> Array:
    return X.sum(axes, wide_dtype(X.dtype), keepdims=keepdims).astype(X.dtype)


@reference("ReduceMean")
def reduce_mean(X: Array, *, axes: tuple[int, ...], keepdims: bool) -> Array:
    return (X.sum(axes, np.float64, keepdims=keepdims) / math.prod(X.shape[axis] for axis in axes)).astype(X.dtype)


@reference("ReduceMax")
def reduce_max(X: Array, *, axes: tuple[int, ...], keepdims: bool) -> Array:
    return X.max(axes, keepdims=keepdims, initial=identity_of("Max", X.dtype))


@reference("ReduceMin")
def reduce_min(X: Array, *, axes: tuple[int, ...], keepdims: bool) -> Array:
    return X.min(axes, keepdims=keepdims, initial=identity_of("Min", X.dtype))


@reference("ReduceProd")
def reduce_prod(X: Array, *, axes: tuple[int, ...], keepdims: bool) -> Array:
    return X.prod(axes, wide_dtype(X.dtype), keepdims=keepdims).astype(X.dtype)


def _with_kept_axes(op: Op, reduced: Blob) -> Blob:
    return reshaped(reduced, reduced_type(op.inputs[0].type, axes=op.attrs["axes"], keepdims=True).shape)


@gradient("ReduceSum")
def reduce_sum_gradient(op: Op, dY: Blob, wanted: frozenset[str]) -> dict[str, Blob]:
    return {"X": ops.Expand(_with_kept_axes(op, dY), shape=op.inputs[0].shape)}


@gradient("ReduceMean")
def reduce_mean_gradient(op: Op, dY: Blob, wanted: frozenset[str]) -> dict[str, Blob]:
    return reduce_sum_gradient(op, dY / math.prod(op.inputs[0].shape[axis] for axis in op.attrs["axes"]), wanted)


@gradient("ReduceMax")
@gradient("ReduceMin")
def reduce_extreme_gradient(op: Op, dY: Blob, wanted: frozenset[str]) -> dict[str, Blob]:
    (X,) = op.inputs
    best = _with_kept_axes(op, op.outputs[0])
    winners = ops.Cast(ops.Equal(X, best), to=X.dtype)
    share = _with_kept_axes(op, dY) / ops.ReduceSum(winners, axes=op.attrs["axes"])
    # The other elements get 0 even if dY is infinite. If the extreme is NaN, no comparison holds, and all get NaN.
    return {"X": ops.Where(best > X if op._key == "ReduceMax" else best < X, 0, winners * share)}


def _summed_axes(shape: Shape, like: Shape) -> tuple[int, ...]:
    extra = len(shape) - len(like)
    return tuple(axis for axis, size in enumerate(shape) if axis < extra or like[axis - extra] == 1 != size)


@shape_rule("SumTo")
def sum_to_type(X: TensorType, like: TensorType) -> TensorType:
    if like.ndim > X.ndim or any(differ(a, b) and differ(b, 1) for a, b in zip(X.shape[::-1], like.shape[::-1])):
        raise ShapeError(f"needs the shape of like to broadcast to that of X, but they are {like.shape} and {X.shape}")
    return like


@reference("SumTo")
def sum_to(X: Array, like: Array) -> Array:
    return X.sum(_summed_axes(X.shape, like.shape), wide_dtype(X.dtype)).astype(X.dtype).reshape(like.shape)


@composition("SumTo")
def sum_to_ops(X: Blob, like: Blob) -> Blob:
    axes = _summed_axes(X.shape, like.shape)
    return reshaped(ops.ReduceSum(X, axes=axes) if axes else X, like.shape)


@cases("SumTo")
def sum_to_case(rng: np.random.Generator) -> RandomCall:
    shape = random_shape(rng)
    return [shape, narrowed(rng, shape)], {}


@reference("ChannelSum")
def channel_sum(X: Array) -> Array:
    return X.sum((0, *range(2, X.ndim)), np.float64).astype(X.dtype)


@composition("ChannelSum")
def channel_sum_ops(X: Blob, *, order: str) -> Blob:
    return ops.ReduceSum(X, axes=non_channel_axes(X, order), keepdims=False)


def _log_softmax(X: Array, axis: int) -> Array:
    shifted = X.astype(np.float64) - X.max(axis, keepdims=True, initial=-np.inf)
    # The largest term of the sum is 1. log1p takes the others alone, since adding them to 1 would round them away.
    others = np.where(shifted == 0, 0, np.exp(shifted)).sum(axis, keepdims=True)
    return shifted - np.log1p(others + ((shifted == 0).sum(axis, keepdims=True) - 1))


@reference("Softmax")
def softmax(X: Array, *, axis: int) -> Array:
    return np.exp(_log_softmax(X, axis)).astype(X.dtype)


@reference("LogSoftmax")
def log_softmax(X: Array, *, axis: int) -> Array:
    return _log_softmax(X, axis).astype(X.dtype)


@indexed("Softmax")
def softmax_rule(X: Tensor, *, axis: int) -> Tensor:
    at = indices(*X.shape)
    weight = np.exp(X[at] - X[at].max(at[axis]))
    return (weight / weight.sum(at[axis])).tensor(*at)


@indexed("LogSoftmax")
def log_softmax_rule(X: Tensor, *, axis: int) -> Tensor:
    at = indices(*X.shape)
    shifted = X[at] - X[at].max(at[axis])
    ties, others = (shifted == 0).astype(X.dtype), np.where(shifted == 0, 0, np.exp(shifted))
    # The largest term of the sum is 1. log1p takes the others alone, since adding them to 1 would round them away.
    return (shifted - np.log1p(others.sum(at[axis]) + (ties.sum(at[axis]) - 1))).tensor(*at)


@reference("SoftmaxWithLoss")
def softmax_with_loss(logits: Array, labels: Array) -> tuple[Array, Array]:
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
def softmax_with_loss_gradient(op: Op, dP: Blob | None, dloss: Blob | None, wanted: frozenset[str]) -> dict[str, Blob]:
    P, parts = op.outputs[0], []
    if dloss is not None:
        parts.append((P - ops.OneHotLike(P, op.inputs[1])) * (dloss / P.shape[0]))
    if dP is not None:
        parts.append(P * (dP - ops.ReduceSum(dP * P, axes=1)))
    return {"logits": sum(parts[1:], parts[0])}


@reference("OneHotLike")
def one_hot_like(like: Array, labels: Array) -> Array:
    return (labels[:, None] == np.arange(like.shape[1])).astype(like.dtype)


@indexed("OneHotLike")
def one_hot_like_rule(like: Tensor, labels: Tensor) -> Tensor:
    n, c = indices(*like.shape)
    return where(labels[n].astype(np.int64) == c, 1.0, 0.0).tensor(n, c)
