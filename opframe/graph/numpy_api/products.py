"""Matrix products and their relatives."""

import math
from collections.abc import Sequence

import numpy as np

from opframe.graph.nodes import Blob
from opframe.graph.numpy_api.promotion import BlobLike, as_blobs, cast, op, promoted
from opframe.graph.numpy_api.shapes import axes_of, moveaxis, ravel, reshape, sized
from opframe.graph.protocols import Axes, OptionalDType, implements


def _product(name: str, values: Sequence[BlobLike], dtype: OptionalDType = None, **attrs: object) -> Blob:
    factors = promoted(*as_blobs(*values), dtype=dtype)
    own = factors[0].dtype
    # Of the integers, the ops take only int32 and int64. A narrower result wraps round when it is cast back.
    wide = np.int64 if own.kind in "biu" and own != np.int32 else own
    return cast(op(name, *(cast(factor, wide) for factor in factors), **attrs), own)


@implements(np.matmul, np.linalg.matmul)
def matmul(x1: BlobLike, x2: BlobLike, *, dtype: OptionalDType = None) -> Blob:
    return _product("MatMul", (x1, x2), dtype)


@implements(np.einsum)
def einsum(subscripts: str, *operands: BlobLike, dtype: OptionalDType = None, optimize: object = False) -> Blob:
    if not isinstance(subscripts, str):
        raise TypeError("blobs take the subscripts as one string, such as 'ij,jk->ik'")
    return _product("Einsum", operands, dtype, equation=subscripts)


@implements(np.tensordot)
def tensordot(a: BlobLike, b: BlobLike, axes: int | Sequence[Axes] = 2) -> Blob:
    x, y = as_blobs(a, b)
    left, right = (range(-axes, 0), range(axes)) if isinstance(axes, int | np.integer) else axes
    left, right = axes_of(x, left), axes_of(y, right)
    if len(left) != len(right):
        raise ValueError(f"it needs equally many axes of both, but axes = {axes}")
    for own, other in zip(left, right):
        y = sized(y, other, x.shape[own])
    x, y = moveaxis(x, left, range(-len(left), 0)), moveaxis(y, right, range(len(right)))
    rows, depth, columns = x.shape[: x.ndim - len(left)], math.prod(y.shape[: len(right)]), y.shape[len(right) :]
    return reshape(matmul(reshape(x, (*rows, depth)), reshape(y, (depth, math.prod(columns)))), (*rows, *columns))


@implements(np.dot)
def dot(a: BlobLike, b: BlobLike, out: None = None) -> Blob:
    x, y = as_blobs(a, b)
    if not (x.ndim and y.ndim):
        return x._call(np.multiply, (x, y))
    return matmul(x, y) if y.ndim <= 2 else tensordot(x, y, (-1, -2))


@implements(np.inner)
def inner(a: BlobLike, b: BlobLike) -> Blob:
    x, y = as_blobs(a, b)
    return tensordot(x, y, (-1, -1)) if x.ndim and y.ndim else x._call(np.multiply, (x, y))


@implements(np.vecdot, np.linalg.vecdot)
def vecdot(x1: BlobLike, x2: BlobLike, *, axis: int = -1) -> Blob:
    x, y = (moveaxis(factor, axis, -1) for factor in as_blobs(x1, x2))
    return einsum("...i,...i", x, sized(y, y.ndim - 1, x.shape[-1]))


implements(np.outer)(lambda a, b, out=None: np.multiply.outer(*map(ravel, as_blobs(a, b))))
implements(np.trace)(lambda a, offset=0, axis1=0, axis2=1: np.diagonal(a, offset, axis1, axis2).sum(-1))
