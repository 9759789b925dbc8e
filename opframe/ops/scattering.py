"""The ops that gather and scatter single elements along an axis, or whole slices by their coordinates."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from opframe.errors import ShapeError
from opframe.graph.nodes import Blob
from opframe.loops import tensors
from opframe.loops.tensors import Tensor
from opframe.loops.values import Scalar, Value
from opframe.ops import built_in as ops
from opframe.ops.definitions import cases, composition, indexed, reference, shape_rule
from opframe.ops.random_shapes import RandomCall, random_axis, random_shape
from opframe.ops.shorthands import arange, from_start, reshaped, where, wide_dtype, with_axes
from opframe.schema.size import Size, at_least
from opframe.schema.tensor import DTYPES, Array, DType, TensorType, shapes_differ, with_size

_COMBINES: dict[str, np.ufunc] = {
    "add": np.add,
    "mean": np.add,
    "mul": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
}
_REDUCTIONS = ["none", *_COMBINES]


@shape_rule("GatherElements")
def gather_elements_type(X: TensorType, indices: TensorType, *, axis: int) -> TensorType:
    others = zip(with_size(X.shape, axis), with_size(indices.shape, axis))
    if X.ndim != indices.ndim or any(at_least(size, own) is False for size, own in others):
        raise ShapeError(f"needs indices of the rank of X, and no larger off axis {axis}, but they are {indices.shape}")
    return TensorType(indices.shape, X.dtype)


def _element_places(indices: Array, axis: int) -> tuple[Array, ...]:
    return with_size([*np.indices(indices.shape)], axis, indices)


@reference("GatherElements")
def gather_elements(X: Array, indices: Array, *, axis: int) -> Array:
    return X[_element_places(indices, axis)]


def _traced_places(X: Tensor, indices: Tensor, axis: int) -> tuple[tuple[Value, ...], tuple[Value, ...]]:
    """Give an index for each axis of `indices`, and the place in X that the element at those indices names."""
    at = tensors.indices(*indices.shape)
    return at, with_size(at, axis, from_start(indices[at], X.shape[axis]))


@indexed("GatherElements")
def gather_elements_rule(X: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    at, place = _traced_places(X, indices, axis)
    # The schema's bounds refuse an index that is outside, so these rules need not.
    return X.padded()[place].tensor(*at)


@cases("GatherElements")
def gather_elements_case(rng: np.random.Generator) -> RandomCall:
    shape = random_shape(rng, 1, 3)
    axis = random_axis(rng, shape)
    own = [max(size - int(rng.random() < 0.2), 0) for size in shape]
    own[axis] = int(rng.choice([1, 2, 5, 9])) if shape[axis] else 0
    return [shape, own], {"axis": axis}


def _check_reduction(X: TensorType, reduction: str) -> None:
    if X.dtype == bool and reduction == "mean":
        raise ShapeError("has no mean of bool")


@shape_rule("ScatterElements")
def scatter_elements_type(
    X: TensorType, indices: TensorType, updates: TensorType, *, axis: int, reduction: str
) -> TensorType:
    gather_elements_type(X, indices, axis=axis)
    _check_reduction(X, reduction)
    return X


def _scattered(X: Array, places: tuple[Array, ...], updates: Array, reduction: str) -> Array:
    wide = wide_dtype(_summing_dtype(X.dtype) if reduction == "mean" else X.dtype)
    Y, counts = X.astype(wide), np.ones(X.shape, wide)
    if reduction == "none":
        Y[places] = updates
    else:
        _COMBINES[reduction].at(Y, places, updates)
    if reduction == "mean":
        np.add.at(counts, places, 1)
        Y = Y / counts if X.dtype.kind == "f" else Y // counts
    return Y.astype(X.dtype)


def _summing_dtype(dtype: DType) -> DType:
    return {"i": DTYPES["int64"], "u": DTYPES["uint64"]}.get(dtype.kind, dtype)


@reference("ScatterElements")
def scatter_elements(X: Array, indices: Array, updates: Array, *, axis: int, reduction: str) -> Array:
    return _scattered(X, _element_places(indices, axis), updates, reduction)


@indexed("ScatterElements")
def scatter_elements_rule(X: Tensor, indices: Tensor, updates: Tensor, *, axis: int, reduction: str) -> Tensor:
    (at, place), here = _traced_places(X, indices, axis), tensors.indices(*X.shape)

    def scattered(value: Scalar, combine: str = "sum") -> Value:
        return tensors.scatter(value, place, X.shape, combine, drop=True)[here]

    if X.dtype == bool:
        reduction = {"add": "max", "mul": "min"}.get(reduction, reduction)
    if reduction == "add":
        return (X[here] + scattered(updates[at])).tensor(*here)
    if reduction == "mean":
        wide = _summing_dtype(X.dtype)
        total, count = X[here].astype(wide) + scattered(updates[at].astype(wide)), (1 + scattered(1)).astype(wide)
        return (total / count if X.dtype.kind == "f" else total // count).tensor(*here)
    if reduction == "mul":
        source = with_size(here, axis, at[axis])
        is_here = (indices.padded()[source] == here[axis]) | (indices.padded()[source] + X.shape[axis] == here[axis])
        return (X[here] * where(is_here, updates.padded(1)[source], 1).prod(at[axis])).tensor(*here)
    last = scattered(at[axis] + 1, "max") - 1  # the last update of each place, or -1
    if reduction == "none":
        return where(last < 0, X[here], updates.padded()[with_size(here, axis, last)]).tensor(*here)
    return where(last < 0, X[here], _COMBINES[reduction](X[here], scattered(updates[at], reduction))).tensor(*here)


@cases("ScatterElements")
def scatter_elements_case(rng: np.random.Generator) -> RandomCall:
    (shape, own), attrs = gather_elements_case(rng)
    return [shape, own, own], {**attrs, "reduction": rng.choice(_REDUCTIONS)}


@shape_rule("GatherND")
def gather_nd_type(X: TensorType, indices: TensorType, *, batch_dims: int = 0) -> TensorType:
    if indices.ndim <= batch_dims or shapes_differ(X.shape[:batch_dims], indices.shape[:batch_dims]):
        raise ShapeError(f"needs indices to have the first {batch_dims} sizes of X and more, but it is {indices.shape}")
    if isinstance(count := indices.shape[-1], Size) or batch_dims + count > X.ndim:
        raise ShapeError(f"needs a fixed number of coordinates, up to {X.ndim - batch_dims}, but indices has {count}")
    return TensorType((*indices.shape[:-1], *X.shape[batch_dims + count :]), X.dtype)


def _rows_of(shape: Sequence[int], indices: Array, batch_dims: int = 0) -> Array:
    """Turn coordinates into row numbers. In a shape that starts with (4, 5), the coordinates (2, 3) give 13."""
    places = (*np.indices(indices.shape[:-1])[:batch_dims], *np.moveaxis(indices, -1, 0))
    sizes = shape[: len(places)]
    if any(np.any((place < -size) | (place >= size)) for place, size in zip(places, sizes)):
        raise ShapeError(f"the indices must lie inside the shape {tuple(shape)}, but are {indices!s:.200}")
    return np.broadcast_to(np.arange(math.prod(sizes)).reshape(sizes)[places], indices.shape[:-1])


def _as_rows(shape: Sequence[Any], leading: int) -> tuple[Any, Any]:
    return math.prod(shape[:leading]), math.prod(shape[leading:])


@reference("GatherND")
def gather_nd(X: Array, indices: Array, *, batch_dims: int) -> Array:
    leading = batch_dims + indices.shape[-1]
    return X.reshape(math.prod(X.shape[:leading]), *X.shape[leading:])[_rows_of(X.shape, indices, batch_dims)]


def _coordinates(indices: Blob) -> int:
    count = indices.shape[-1]
    assert isinstance(count, int)  # the shape rule has checked this
    return count


def _row_ops(X: Blob, indices: Blob, batch_dims: int = 0) -> Blob:
    """Append ops that compute what `_rows_of` does."""
    net, batch, rest = X.net, indices.shape[:batch_dims], indices.ndim - 1 - batch_dims
    row = with_axes(reshaped(arange(net, math.prod(batch)), batch), after=rest)
    for position, size in enumerate(X.shape[batch_dims : batch_dims + _coordinates(indices)]):
        # Gathering from a range checks the coordinate, and counts a negative one from the end.
        row = row * size + ops.Gather(arange(net, size), ops.Gather(indices, position, axis=-1))
    return row if indices.shape[-1] else ops.Expand(row, shape=indices.shape[:-1])


@composition("GatherND")
def gather_nd_ops(X: Blob, indices: Blob, *, batch_dims: int) -> Blob:
    leading = batch_dims + _coordinates(indices)
    return ops.Gather(reshaped(X, (math.prod(X.shape[:leading]), *X.shape[leading:])), _row_ops(X, indices, batch_dims))


def _random_coordinates(rng: np.random.Generator, shape: list[int], batch_dims: int) -> Array:
    sizes = shape[batch_dims : rng.integers(batch_dims, len(shape)) + 1]
    listed = (*shape[:batch_dims], *(rng.choice([1, 3, 9], rng.integers(3)) if all(sizes) else [0]))
    return np.stack([rng.integers(-size, max(size, 1), listed) for size in sizes], -1)


@cases("GatherND")
def gather_nd_case(rng: np.random.Generator) -> RandomCall:
    shape = random_shape(rng, 1, 3)
    batch_dims = int(rng.integers(len(shape))) if rng.random() < 0.4 else 0
    return [shape, _random_coordinates(rng, shape, batch_dims)], {"batch_dims": batch_dims}


@shape_rule("ScatterND")
def scatter_nd_type(X: TensorType, indices: TensorType, updates: TensorType, *, reduction: str) -> TensorType:
    if shapes_differ(wanted := gather_nd_type(X, indices).shape, updates.shape):
        raise ShapeError(f"needs updates to have the shape {wanted}, but it has {updates.shape}")
    _check_reduction(X, reduction)
    return X


@reference("ScatterND")
def scatter_nd(X: Array, indices: Array, updates: Array, *, reduction: str) -> Array:
    rows, matrix = _rows_of(X.shape, indices).ravel(), X.reshape(_as_rows(X.shape, indices.shape[-1]))
    return _scattered(matrix, (rows,), updates.reshape(len(rows), *matrix.shape[1:]), reduction).reshape(X.shape)


@composition("ScatterND")
def scatter_nd_ops(X: Blob, indices: Blob, updates: Blob, *, reduction: str) -> Blob:
    (height, width), count = _as_rows(X.shape, _coordinates(indices)), math.prod(indices.shape[:-1])
    rows = reshaped(_row_ops(X, indices), (count,))
    old, new = reshaped(X, (height, width)), reshaped(updates, (count, width))
    if reduction != "none":
        places = ops.Expand(with_axes(rows, after=1), shape=new.shape)
        return reshaped(ops.ScatterElements(old, places, new, reduction=reduction), X.shape)
    # Scattering row numbers decides once for each row, and not for each element, which update wins.
    source = ops.ScatterElements(arange(X.net, height), rows, arange(X.net, count) + height)
    return reshaped(ops.Gather(ops.Concat(old, new, axis=0), source), X.shape)


@cases("ScatterND")
def scatter_nd_case(rng: np.random.Generator) -> RandomCall:
    shape = random_shape(rng, 1, 3)
    indices = _random_coordinates(rng, shape, 0)
    return [shape, indices, [*indices.shape[:-1], *shape[indices.shape[-1] :]]], {"reduction": rng.choice(_REDUCTIONS)}
