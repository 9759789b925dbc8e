"""`blob[key]`, and the functions that pick elements by their indices."""

import math
import operator
from collections.abc import Mapping
from typing import SupportsIndex

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from opframe.graph.nodes import Blob
from opframe.graph.numpy_api.creation import arange, eye
from opframe.graph.numpy_api.promotion import BlobLike, as_blob, as_blobs, cast, op, operand
from opframe.graph.numpy_api.shapes import along, axes_of, broadcast_to, moveaxis, ravel, reshape, sized
from opframe.graph.protocols import Axes, implements
from opframe.schema.size import Dim, Size, at_least, maximum, minimum
from opframe.schema.tensor import LARGEST_SIZE, broadcast_shapes, with_size


def _as_index(x: Blob, item: BlobLike) -> BlobLike:
    """Convert one item of a key to an array or a blob, of integers or of bools."""
    index = operand(x.net, item)
    index = as_blob(x.net, index) if isinstance(index, Blob | Size) else np.asarray(index)
    if isinstance(item, list | tuple | range) and index.size == 0:
        return index.astype(np.int64)
    if index.dtype.kind not in "biu":
        raise TypeError(f"an index is an integer, a slice, None, ..., or integers or conditions, but is {item!r:.80}")
    return index


def _gathered(x: Blob, index: BlobLike, axis: int) -> Blob:
    size = x.shape[axis]
    if isinstance(index, np.ndarray) and isinstance(size, int) and (outside := (index < -size) | (index >= size)).any():
        raise ValueError(f"the index {index[outside][0]} is outside an axis of size {size}")
    return op("Gather", x, as_blob(x.net, index, np.int32 if index.dtype == np.int32 else np.int64), axis=axis)


def _bound(value: SupportsIndex | Size | Blob | None) -> Dim | None:
    if isinstance(value, Blob):
        raise TypeError(f"a slice takes integers and sizes, but is given {value}; of.as_size makes a size of a blob")
    if value is None or isinstance(value, Size):
        return value
    return max(-LARGEST_SIZE, min(operator.index(value), LARGEST_SIZE))


def _sliced(x: Blob, slices: Mapping[int, slice]) -> Blob:
    rows = []
    for axis, item in slices.items():
        start, stop, step = map(_bound, (item.start, item.stop, 1 if item.step is None else item.step))
        if not isinstance(step, int) or step == 0:
            raise ValueError(f"the step of a slice must be a known integer other than 0, but is {step}")
        if step < 0 and start is not None and not at_least(start, -1):
            # From before the first element Python takes nothing, where Slice would start at that element.
            x = _sliced(x, {axis: slice(None, None, -1)})
            start, stop, step = -1 - start, None if stop is None else -1 - stop, -step
        if (start, stop, step) != (None, None, 1):
            first, end = (0, LARGEST_SIZE) if step > 0 else (-1, -LARGEST_SIZE)
            rows.append((first if start is None else start, end if stop is None else stop, axis, step))
    return op("Slice", x, **dict(zip(("starts", "ends", "axes", "steps"), zip(*rows)))) if rows else x


def _axes_taken(item: BlobLike) -> int:
    if item is None or item is ...:
        return 0
    return 1 if isinstance(item, slice) or item.dtype != bool else int(item.ndim)


def _one_for_each_axis(x: Blob, items: list[BlobLike]) -> tuple[Blob, list[BlobLike]]:
    """Reshape `x` and rewrite the key, so that each axis has one item: a slice or integers.

    A `None` adds an axis, and a mask merges those that it covers. For `x[None, mask]` with `x` of `[2, 3, 4]` and a
    mask of `[2, 3]`, `x` becomes `[1, 6, 4]` and the key `(:, np.flatnonzero(mask), :)`.
    """
    spare = x.ndim - sum(map(_axes_taken, items))
    if spare < 0:
        raise ValueError(f"{x.type} has {x.ndim} axes, but is given indices for {x.ndim - spare}")
    shape, plain, axis = list[Dim](), list[BlobLike](), 0
    for item in items:
        if item is ...:
            shape += x.shape[axis : axis + spare]
            plain += [slice(None)] * spare
            axis += spare
            continue
        end = axis + _axes_taken(item)
        if item is not None and not isinstance(item, slice) and item.dtype == bool:
            for k, size in enumerate(item.shape, axis):
                x = sized(x, k, size)
            item = np.flatnonzero(item)
        shape.append(math.prod(x.shape[axis:end]))
        plain.append(slice(None) if item is None else item)
        axis = end
    return reshape(x, shape), plain


@implements(operator.getitem)
def getitem(x: Blob, key: object) -> Blob:
    """Apply the single integers of the key first, then its slices, and then all its arrays together in one Gather."""
    items = list(key) if isinstance(key, tuple) else [key]
    advanced = [k for k, item in enumerate(items) if not (item is None or item is ... or isinstance(item, slice))]
    items = [_as_index(x, item) if k in advanced else item for k, item in enumerate(items)]
    if (ellipses := sum(item is ... for item in items)) > 1:
        raise ValueError(f"an index can have one ..., but has {ellipses}")
    x, items = _one_for_each_axis(x, items if ellipses else [*items, ...])
    for axis in reversed(range(x.ndim)):
        if not isinstance(items[axis], slice) and items[axis].ndim == 0:
            x = _gathered(x, items.pop(axis), axis)
    x = _sliced(x, {axis: item for axis, item in enumerate(items) if isinstance(item, slice)})
    if not (axes := [axis for axis, item in enumerate(items) if not isinstance(item, slice)]):
        return x
    # The axes of the arrays stay in their place if nothing stands between them in the key, and otherwise come first.
    first = axes[0] if advanced[-1] - advanced[0] < len(advanced) else 0
    x, end, index = moveaxis(x, axes, range(first, first + len(axes))), first + len(axes), items[axes[0]]
    if len(axes) > 1:
        for k, (axis, size) in enumerate(zip(axes, x.shape[first:end])):
            # Looking a coordinate up checks it, and counts a negative one from the end.
            coordinate = _gathered(arange(size, like=x), items[axis], 0)
            index = index * size + coordinate if k else coordinate
        x = reshape(x, (*x.shape[:first], math.prod(x.shape[first:end]), *x.shape[end:]))
    return _gathered(x, index, first)


@implements(np.take)
def take(a: Blob, indices: BlobLike, axis: int | None = None, out: None = None) -> Blob:
    a, axis = along(a, axis)
    return _gathered(a, _as_index(a, indices), axis)


@implements(np.take_along_axis)
def take_along_axis(arr: BlobLike, indices: BlobLike, axis: int | None = -1) -> Blob:
    x, index = as_blobs(arr, indices)
    x, axis = along(x, axis)
    if index.ndim != x.ndim or index.dtype.kind not in "iu":
        raise ValueError(f"the indices must be integers of the rank of {x.type}, but are {index.type}")
    shape = broadcast_shapes(with_size(x.shape, axis, 1), with_size(index.shape, axis, 1))
    x, index = (broadcast_to(one, with_size(shape, axis, one.shape[axis])) for one in (x, cast(index, np.int64)))
    return op("GatherElements", x, index, axis=axis)


@implements(np.flatnonzero)
def flatnonzero(a: Blob) -> Blob:
    return ravel(op("NonZero", ravel(a)))


@implements(np.nonzero)
def nonzero(a: Blob) -> tuple[Blob, ...]:
    if not a.ndim:
        raise ValueError(f"{a.type} has no axis to give places on")
    return tuple(op("NonZero", a))


implements(np.argwhere)(lambda a: op("NonZero", a).T)


@implements(np.flip)
def flip(m: Blob, axis: Axes | None = None) -> Blob:
    return _sliced(m, dict.fromkeys(axes_of(m, axis), slice(None, None, -1)))


implements(np.flipud)(lambda m: flip(m, 0))
implements(np.fliplr)(lambda m: flip(m, 1))


@implements(np.roll)
def roll(a: Blob, shift: BlobLike, axis: Axes | None = None) -> Blob:
    if axis is None:
        return reshape(roll(ravel(a), shift, 0), a.shape)
    for count, given in np.broadcast(np.array(shift, object), axis):
        size = a.shape[k := normalize_axis_index(given, a.ndim)]
        if isinstance(size, int) and isinstance(count, int):  # two copies are faster than a gather
            cut = -count % max(size, 1)
            a = op("Concat", _sliced(a, {k: slice(cut, None)}), _sliced(a, {k: slice(cut)}), axis=k) if cut else a
        else:
            a = _gathered(a, (arange(size, like=a) - count) % size, k)
    return a


@implements(np.diagonal)
def diagonal(a: Blob, offset: Dim = 0, axis1: int = 0, axis2: int = 1) -> Blob:
    a, row, column = moveaxis(a, (axis1, axis2), (-2, -1)), maximum(-offset, 0), maximum(offset, 0)
    steps = arange(minimum(a.shape[-2] - row, a.shape[-1] - column), like=a)
    return getitem(a, (..., steps + row, steps + column))


@implements(np.diag)
def diag(v: Blob, k: int = 0) -> Blob:
    if v.ndim == 2:
        return diagonal(v, k)
    if v.ndim != 1:
        raise ValueError(f"it takes a vector or a matrix, but is given {v.type}")
    rows = op("Pad", v, pads=(max(-k, 0), max(k, 0)))[:, None]
    return op("Where", eye(rows.shape[0], k=k, dtype=bool, like=v), rows, 0)
