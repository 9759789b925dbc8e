"""The matrix products MatMul and FC."""

import math
from typing import Any

import numpy as np

from opframe.errors import ShapeError
from opframe.grad.makers import gradient
from opframe.graph.nodes import Blob, Op
from opframe.ops import built_in as ops
from opframe.ops.definitions import cases, composition, reference, shape_rule
from opframe.ops.random_shapes import RandomCall, narrowed, random_shape
from opframe.ops.shorthands import reshaped, wide_dtype, with_axes
from opframe.schema.size import differ
from opframe.schema.tensor import Array, Shape, TensorType, broadcast_shapes


def _as_rows(x: Blob) -> Blob:
    return reshaped(x, (math.prod(x.shape[:-1]), x.shape[-1]))


def _swapped(shape: Shape) -> Shape:
    return (*shape[:-2], shape[-1], shape[-2])


@shape_rule("MatMul")
def matmul_type(A: TensorType, B: TensorType, *, transpose_a: bool, transpose_b: bool) -> TensorType:
    if A.ndim < 1 + transpose_a or B.ndim < 1 + transpose_b:
        raise ShapeError("needs at least one axis in each input, and two in one that it transposes")
    a, b = _swapped(A.shape) if transpose_a else A.shape, _swapped(B.shape) if transpose_b else B.shape
    if differ(a[-1], inner := b[-min(len(b), 2)]):
        raise ShapeError(f"needs the inner sizes to agree, but A has {a[-1]} and B has {inner}")
    return TensorType((*broadcast_shapes(a[:-2], b[:-2]), *a[-2:-1], *b[1:][-1:]), A.dtype)


@reference("MatMul")
def matmul(A: Array, B: Array, *, transpose_a: bool, transpose_b: bool) -> Array:
    wide = wide_dtype(A.dtype)
    return np.asarray((A.mT if transpose_a else A).astype(wide) @ (B.mT if transpose_b else B)).astype(A.dtype)


@cases("MatMul")
def matmul_case(rng: np.random.Generator) -> RandomCall:
    *batch, rows, inner, columns = random_shape(rng, 3, 5)
    flips = rng.random(2) < 0.4
    shapes = [
        [inner] if not flip and rng.random() < 0.15 else [*narrowed(rng, batch), *(sizes[::-1] if flip else sizes)]
        for flip, sizes in zip(flips, ([rows, inner], [inner, columns]))
    ]
    return shapes, {"transpose_a": flips[0], "transpose_b": flips[1]}


def as_matrices(A: Blob, B: Blob) -> tuple[Blob, Blob]:
    """Turn a vector `A` into one row, and a vector `B` into one column."""
    return with_axes(A, before=int(A.ndim == 1)), with_axes(B, after=int(B.ndim == 1))


@composition("MatMul")
def vector_product_ops(A: Blob, B: Blob, **attrs: Any) -> Blob:
    """Turn vectors into matrices, since the kernels take only those."""
    return reshaped(ops.MatMul(*as_matrices(A, B), **attrs), matmul_type(A.type, B.type, **attrs).shape)


@gradient("MatMul")
def matmul_gradient(op: Op, dY: Blob, wanted: frozenset[str]) -> dict[str, Blob]:
    A, B = as_matrices(*op.inputs)
    flip_a, flip_b = op.attrs["transpose_a"], op.attrs["transpose_b"]
    dY = reshaped(dY, matmul_type(A.type, B.type, **op.attrs).shape)
    if flip_a:
        dA = ops.MatMul(B, dY, transpose_a=flip_b, transpose_b=True)
    else:
        dA = ops.MatMul(dY, B, transpose_b=not flip_b)
    # With one B for the whole batch, one long product sums over the batch too.
    left, right = (_as_rows(A), _as_rows(dY)) if B.ndim == 2 and not flip_a else (A, dY)
    if flip_b:
        dB = ops.MatMul(right, left, transpose_a=True, transpose_b=flip_a)
    else:
        dB = ops.MatMul(left, right, transpose_a=not flip_a)
    summed = [partial if partial.shape == x.shape else ops.SumTo(partial, x) for partial, x in ((dA, A), (dB, B))]
    return {name: reshaped(partial, x.shape) for name, partial, x in zip("AB", summed, op.inputs)}


@reference("FC")
def fc(X: Array, W: Array, b: Array | None) -> Array:
    return (X.astype(np.float64) @ W.T + (0 if b is None else b)).astype(X.dtype)


@gradient("FC")
def fc_gradient(op: Op, dY: Blob, wanted: frozenset[str]) -> dict[str, Blob]:
    X, W, _ = op.inputs
    rows = _as_rows(dY)
    return {
        "X": ops.MatMul(dY, W),
        "W": ops.MatMul(rows, _as_rows(X), transpose_a=True),
        "b": ops.ReduceSum(rows, axes=0, keepdims=False),
    }
