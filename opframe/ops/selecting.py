"""The ops that select elements by their values, such as NonZero, Unique and TopK."""

import math

import numpy as np

from opframe.errors import ShapeError
from opframe.grad.makers import gradient, zeros_like
from opframe.graph.nodes import Blob, Op
from opframe.ops import built_in as ops
from opframe.ops.definitions import cases, composition, reference, shape_rule
from opframe.ops.random_shapes import RandomCall, random_axis, random_shape
from opframe.ops.shorthands import reshaped
from opframe.schema.size import Dim, at_least
from opframe.schema.tensor import Array, Shape, TensorType, with_size


def _along(shape: Shape, axis: int | None) -> tuple[Shape, int]:
    """Give the shape and the axis that an op works along. Without an axis, it works on the flattened tensor."""
    return ((math.prod(shape),), 0) if axis is None else (shape, axis)


@reference("NonZero")
def non_zero(X: Array) -> Array:
    return np.argwhere(X).T.astype(np.int64)


@shape_rule("Compress")
def compress_type(X: TensorType, condition: TensorType, *, axis: int | None, K: Dim) -> TensorType:
    shape, axis = _along(X.shape, axis)
    if at_least(shape[axis] - condition.shape[0], 0) is False:
        raise ShapeError(f"needs at most {shape[axis]} conditions, one for each slice, but has {condition.shape[0]}")
    return TensorType(with_size(shape, axis, K), X.dtype)


@reference("Compress")
def compress(X: Array, condition: Array, *, axis: int | None) -> Array:
    return np.compress(condition, X, axis)


@composition("Compress")
def compress_ops(X: Blob, condition: Blob, *, axis: int | None) -> Blob:
    shape, axis = _along(X.shape, axis)
    kept = ops.NonZero(condition)
    return ops.Gather(reshaped(X, shape), reshaped(kept, kept.shape[1:]), axis=axis)


@cases("Compress")
def compress_case(rng: np.random.Generator) -> RandomCall:
    shape = random_shape(rng, 1)
    axis = random_axis(rng, shape) if rng.random() < 0.7 else None
    length = math.prod(shape) if axis is None else shape[axis]
    return [shape, [length if rng.random() < 0.7 else int(rng.integers(length + 1))]], {"axis": axis}


@reference("UniqueRows")
def unique_rows(X: Array, *, sorted: bool) -> tuple[Array, Array, Array]:
    order = np.lexsort(X.T[::-1]) if X.shape[1] else np.arange(len(X))  # equal rows keep their order
    later, earlier = X[order[1:]], X[order[:-1]]
    is_first = np.ones(len(X), bool)
    is_first[1:] = ((later != earlier) & ~(np.isnan(later) & np.isnan(earlier))).any(1)
    indices, inverse = order[is_first], np.empty(len(X), np.int64)
    inverse[order] = np.cumsum(is_first) - 1
    if not sorted:
        indices, inverse = np.sort(indices), np.argsort(np.argsort(indices))[inverse]
    return indices, inverse, np.bincount(inverse)


@shape_rule("Unique")
def unique_types(X: TensorType, *, axis: int | None, K: Dim) -> list[TensorType]:
    shape, axis = _along(X.shape, axis)
    lists = [TensorType((size,), "int64") for size in (K, shape[axis], K)]
    return [TensorType(with_size(shape, axis, K), X.dtype), *lists]


@reference("Unique")
def unique(X: Array, *, axis: int | None, sorted: bool) -> tuple[Array, ...]:
    slices = X.ravel() if axis is None else np.moveaxis(X, axis, 0)
    indices, inverse, counts = unique_rows(slices.reshape(len(slices), math.prod(slices.shape[1:])), sorted=sorted)
    return X.take(indices, axis), indices, inverse, counts


@composition("Unique")
def unique_ops(X: Blob, *, axis: int | None, sorted: bool) -> tuple[Blob, ...]:
    shape, axis = _along(X.shape, axis)
    X, others = reshaped(X, shape), with_size(tuple(range(len(shape))), axis)
    rows = reshaped(ops.Transpose(X, axes=(axis, *others)), (shape[axis], math.prod(with_size(shape, axis))))
    indices, inverse, counts = ops.UniqueRows(rows, sorted=sorted)
    return ops.Gather(X, indices, axis=axis), indices, inverse, counts


@gradient("Unique")
def unique_gradient(op: Op, dY: Blob, *others: Blob | None, wanted: frozenset[str]) -> dict[str, Blob]:
    """Send each slice's gradient to its first occurrence."""
    (X,) = op.inputs
    shape, axis = _along(X.shape, op.attrs["axis"])
    return {"X": reshaped(ops.GatherGradient(dY, op.outputs[1], reshaped(X, shape), axis=axis), X.shape)}


@shape_rule("TopK")
def top_k_types(X: TensorType, *, k: Dim, axis: int) -> list[TensorType]:
    return [TensorType(with_size(X.shape, axis, k), dtype) for dtype in (X.dtype, "int64")]


def _ranking(X: Array, axis: int, largest: bool) -> Array:
    if not largest:
        return np.argsort(X, axis, kind="stable")
    from_the_end = np.argsort(np.flip(X, axis), axis, kind="stable")  # so that ties come out in order once flipped
    return np.asarray(X.shape[axis] - 1 - np.flip(from_the_end, axis))


@reference("TopK")
def top_k(X: Array, *, k: int, axis: int, largest: bool) -> tuple[Array, Array]:
    indices = _ranking(X, axis, largest).take(np.arange(k), axis)
    return np.take_along_axis(X, indices, axis), indices


@gradient("TopK")
def top_k_gradient(op: Op, dvalues: Blob, dindices: None, wanted: frozenset[str]) -> dict[str, Blob]:
    axis = op.attrs["axis"]
    return {"X": ops.ScatterElements(zeros_like(op.inputs[0]), op.outputs[1], dvalues, axis=axis, reduction="add")}


@reference("Sort")
def sort(X: Array, *, axis: int, descending: bool) -> tuple[Array, Array]:
    return top_k(X, k=X.shape[axis], axis=axis, largest=descending)


@composition("Sort")
def sort_ops(X: Blob, *, axis: int, descending: bool) -> tuple[Blob, Blob]:
    return ops.TopK(X, k=X.shape[axis], axis=axis, largest=descending)


@cases("TopK")
def top_k_case(rng: np.random.Generator) -> RandomCall:
    shape = random_shape(rng, 1)
    axis = random_axis(rng, shape)
    return [shape], {"k": int(rng.integers(shape[axis] + 1)), "axis": axis, "largest": bool(rng.integers(2))}


def _corners(boxes: Array, center_point_box: bool) -> tuple[Array, Array]:
    first, second = boxes[:, :2], boxes[:, 2:]
    if center_point_box:
        return first - second / 2, first + second / 2
    return np.minimum(first, second), np.maximum(first, second)


@reference("NonMaxSuppression")
def non_max_suppression(
    boxes: Array,
    scores: Array,
    most: Array | None,
    iou_threshold: Array | None,
    score_threshold: Array | None,
    *,
    center_point_box: bool,
) -> Array:
    selected = []
    for image, kind in np.ndindex(scores.shape[:2]):
        low, high = _corners(boxes[image], center_point_box)
        areas, left = (high - low).prod(1), _ranking(scores[image, kind], 0, largest=True)
        if score_threshold is not None:
            left = left[scores[image, kind, left] > score_threshold]
        for _ in range(0 if most is None else int(most)):
            if not left.size:
                break
            best, left = left[0], left[1:]
            selected.append((image, kind, best))
            shared = np.maximum(np.minimum(high[best], high[left]) - np.maximum(low[best], low[left]), 0).prod(1)
            with np.errstate(all="ignore"):  # 0 / 0 suppresses nothing
                overlap = shared / (areas[best] + areas[left] - shared)
            left = left[~(overlap > (0 if iou_threshold is None else iou_threshold))]
    return np.array(selected, np.int64).reshape(-1, 3)
