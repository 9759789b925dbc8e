"""Functions that give the same elements in another shape or order of axes."""

import math
from collections.abc import Iterable

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from opframe.graph.nodes import Blob
from opframe.graph.numpy_api.promotion import BlobLike, as_blobs, op
from opframe.graph.protocols import Axes, ShapeLike, implements
from opframe.schema.size import Dim, Size, differ
from opframe.schema.tensor import Shape, as_dim, broadcast_shapes, with_size

implements(np.shape)(lambda a: a.shape)
implements(np.ndim)(lambda a: a.ndim)
implements(np.size)(lambda a, axis=None: math.prod(a.shape[k] for k in axes_of(a, axis)))
implements(np.copy)(lambda a, order=None: op("Identity", a))


def as_sizes(sizes: ShapeLike) -> Shape:
    """Convert a shape to a tuple. A single size stands for a shape with one axis."""
    listed: object = sizes.tolist() if isinstance(sizes, np.ndarray) else sizes
    return tuple(map(as_dim, listed if isinstance(listed, list | tuple | range) else [listed]))


def axes_of(a: Blob, axis: Axes | None) -> tuple[int, ...]:
    return tuple(range(a.ndim)) if axis is None else normalize_axis_tuple(axis, a.ndim)


def along(a: Blob, axis: int | None) -> tuple[Blob, int]:
    """Give the tensor and the axis along which a function works. Without an axis, NumPy flattens the tensor."""
    return (ravel(a), 0) if axis is None else (a, normalize_axis_index(axis, a.ndim))


def sized(a: Blob, axis: int, size: Dim) -> Blob:
    """Require this size on the axis. Where symbolic sizes leave that open, a Split into one part checks it later."""
    if differ(a.shape[axis], size):
        raise ValueError(f"axis {axis} of {a.type} must have the size {size}")
    return a if a.shape[axis] == size else op("Split", a, axis=axis, split=[size])


@implements(np.reshape)
def reshape(a: Blob, shape: ShapeLike, order: str = "C") -> Blob:
    return a if as_sizes(shape) == a.shape else op("Reshape", a, shape=as_sizes(shape), allowzero=True)


@implements(np.ravel)
def ravel(a: Blob, order: str = "C") -> Blob:
    return reshape(a, a.size)


@implements(np.transpose)
def transpose(a: Blob, axes: Axes | None = None) -> Blob:
    order = axes_of(a, axes)[:: -1 if axes is None else 1]
    return a if order == tuple(range(a.ndim)) else op("Transpose", a, axes=order)


@implements(np.moveaxis)
def moveaxis(a: Blob, source: Axes, destination: Axes) -> Blob:
    sources, places = axes_of(a, source), axes_of(a, destination)
    if len(sources) != len(places):
        raise ValueError(f"source = {source} and destination = {destination} must be equally long")
    order = [axis for axis in range(a.ndim) if axis not in sources]
    for place, axis in sorted(zip(places, sources)):
        order.insert(place, axis)
    return transpose(a, order)


@implements(np.swapaxes)
def swapaxes(a: Blob, axis1: int, axis2: int) -> Blob:
    order, first, second = list(range(a.ndim)), *(normalize_axis_index(axis, a.ndim) for axis in (axis1, axis2))
    order[first], order[second] = second, first
    return transpose(a, order)


implements(np.matrix_transpose, np.linalg.matrix_transpose)(lambda x: swapaxes(x, -1, -2))


@implements(np.expand_dims)
def expand_dims(a: Blob, axis: Axes) -> Blob:
    shape = list(a.shape)
    for place in sorted(normalize_axis_tuple(axis, a.ndim + np.size(axis))):
        shape.insert(place, 1)
    return reshape(a, shape)


@implements(np.squeeze)
def squeeze(a: Blob, axis: Axes | None = None) -> Blob:
    if axis is None and any(isinstance(size, Size) and not differ(size, 1) for size in a.shape):
        raise ValueError(f"a symbolic size of {a.type} may be 1, so the rank would not be known; give axis=")
    axes = [k for k, size in enumerate(a.shape) if size == 1] if axis is None else axes_of(a, axis)
    for k in axes:
        a = sized(a, k, 1)
    return reshape(a, [size for k, size in enumerate(a.shape) if k not in axes])


def with_rank(a: Blob, rank: int) -> Blob:
    """Put axes of size 1 in front, until the tensor has at least this rank."""
    return reshape(a, (*[1] * (rank - a.ndim), *a.shape))


def _one_or_all(results: Iterable[Blob]) -> Blob | tuple[Blob, ...]:
    first, *others = results
    return (first, *others) if others else first


implements(np.atleast_1d)(lambda *arys: _one_or_all(with_rank(a, 1) for a in as_blobs(*arys)))
implements(np.atleast_2d)(lambda *arys: _one_or_all(with_rank(a, 2) for a in as_blobs(*arys)))


@implements(np.broadcast_to)
def broadcast_to(array: Blob, shape: ShapeLike) -> Blob:
    if array.ndim > len(sizes := as_sizes(shape)):
        raise ValueError(f"{array.type} has more axes than the shape {sizes}")
    result = array if array.shape == sizes else op("Expand", array, shape=sizes)
    for axis, size in enumerate(sizes):  # Expand would also broadcast the shape to the tensor
        result = sized(result, axis, size)
    return result


@implements(np.broadcast_arrays)
def broadcast_arrays(*args: BlobLike) -> tuple[Blob, ...]:
    blobs = as_blobs(*args)
    shape = broadcast_shapes(*(x.shape for x in blobs))
    return tuple(broadcast_to(x, shape) for x in blobs)


@implements(np.tile)
def tile(A: Blob, reps: ShapeLike) -> Blob:
    counts = as_sizes(reps)
    return op("Tile", with_rank(A, len(counts)), repeats=(*[1] * (A.ndim - len(counts)), *counts))


@implements(np.repeat)
def repeat(a: Blob, repeats: ShapeLike, axis: int | None = None) -> Blob:
    (a, axis), counts = along(a, axis), as_sizes(repeats)
    if len(counts) != 1:
        places = np.repeat(np.arange(len(counts)), np.array(counts, np.int64))
        return op("Gather", sized(a, axis, len(counts)), places, axis=axis)
    size = a.shape[axis]
    copies = broadcast_to(expand_dims(a, axis + 1), with_size(a.shape, axis, size, counts[0]))
    return reshape(copies, with_size(a.shape, axis, size * counts[0]))
