"""Converters for reductions, running sums and products, and the determinant."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from opframe.errors import ShapeError
from opframe.graph.nodes import Blob
from opframe.graph.tracing import append_scan
from opframe.interop.onnx.conversion import NodeContext, converts
from opframe.interop.onnx.converters.axes import around_axis, over_marked_axes, resolved_axes
from opframe.interop.onnx.converters.halves import rounded_once
from opframe.ops import built_in as ops
from opframe.ops.shorthands import cast, reshaped, with_axes
from opframe.schema.size import differ
from opframe.schema.tensor import HALVES, is_float


def _reduced(kind: str, X: Blob, axes: Sequence[int], keepdims: bool = True) -> Blob:
    """Appends the reduction `kind`. With no axes only the sum is skipped, so ReduceL1 then gives `abs(X)`."""

    def over(op: str, terms: Blob, keep: bool = keepdims) -> Blob:
        return X.net._add(op, [terms], axes=axes, keepdims=keep) if axes else terms

    if kind in ("ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceSumSquare") and X.dtype in HALVES:
        return cast(_reduced(kind, cast(X, np.float32), axes, keepdims), X.dtype)
    if kind in ("ReduceL2", "ReduceLogSum", "ReduceLogSumExp") and not is_float(X.dtype):
        return cast(_reduced(kind, cast(X, np.float64), axes, keepdims), X.dtype)
    if kind == "ReduceMean" and not is_float(X.dtype):
        return cast(over("ReduceSum", cast(X, np.int64)) / math.prod(X.shape[axis] for axis in axes), X.dtype)
    if kind == "ReduceLogSumExp":
        largest = over("ReduceMax", X, keep=True)
        shift = ops.Where(abs(largest) < math.inf, largest, 0)
        total = over("ReduceSum", ops.Exp(X - shift))
        return ops.Log(total) + reshaped(shift, total.shape)
    if kind in ("ReduceL1", "ReduceSumSquare"):
        return over("ReduceSum", abs(X) if kind == "ReduceL1" else X * X)
    if kind in ("ReduceL2", "ReduceLogSum"):
        return ops.Sqrt(over("ReduceSum", X * X)) if kind == "ReduceL2" else ops.Log(over("ReduceSum", X))
    return over(kind, X)


@converts("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd")
@converts("ReduceL1", "ReduceL2", "ReduceSumSquare", "ReduceLogSum", "ReduceLogSumExp")
def reduce(node: NodeContext, X: Blob, axes: Blob | None = None) -> Blob:
    keepdims, axes = bool(node.attrs.get("keepdims", 1)), None if axes is not None and 0 in axes.shape else axes
    if axes is not None and not node.knows(axes):
        return over_marked_axes(node, X, axes, keepdims, functools.partial(_reduced, node.type))
    every = () if node.attrs.get("noop_with_empty_axes") else range(X.ndim)
    return _reduced(node.type, X, resolved_axes(node.numbers(axes, "axes") or every, X.ndim), keepdims)


@converts("CumSum", "CumProd")
def running(node: NodeContext, X: Blob, axis: Blob) -> Blob:
    along, position = around_axis(node, X, axis)
    return reshaped(node.add(node.type, along, axis=position, **node.attrs), X.shape)


@converts("Det")
@rounded_once
def determinant(node: NodeContext, X: Blob) -> Blob:
    """Computes the determinant by Gaussian elimination, in a Scan with a step for each column."""
    if X.ndim < 2 or differ(*X.shape[-2:]):
        raise ShapeError(f"Det needs square matrices, but is given {X}")
    count, side = math.prod(X.shape[:-2]), X.shape[-1]
    rows = node.arange(side)

    def step(A: Blob, so_far: Blob, k: Blob) -> list[Blob]:
        best = ops.ArgMax(ops.Where(rows < k, -1, abs(ops.Gather(A, k, axis=2))), axis=1)
        order = ops.Where(ops.Equal(rows, k), best, ops.Where(ops.Equal(rows, best), k, rows))
        swapped = ops.GatherElements(A, ops.Expand(with_axes(order, after=1), shape=A.shape), axis=1)
        column = ops.Gather(swapped, k, axis=2)
        pivot = with_axes(ops.Gather(column, k, axis=1), after=1)
        factors = ops.Where(rows > k, column / ops.Where(ops.Equal(pivot, 0), 1, pivot), 0)
        rest = swapped - with_axes(factors, after=1) * ops.Gather(swapped, with_axes(k, after=1), axis=1)
        return [rest, so_far * ops.Where(ops.Equal(best, k), pivot, -pivot)]

    start = [reshaped(X, (count, side, side)), node.full((count, 1), 1, X.dtype)]
    return reshaped(append_scan(X.net, step, start, [rows], side)[1] if side != 0 else start[1], X.shape[:-2])
