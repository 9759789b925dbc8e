"""Helpers for nodes that take their axes as a tensor.

Ops need their axes as attributes. If only a run knows the axes, the tensor is reshaped by sizes that are computed at
run time, so that the op can work on fixed axes. No data is moved.
"""

import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from opframe.errors import ShapeError
from opframe.graph.nodes import Blob
from opframe.interop.onnx.conversion import NodeContext
from opframe.interop.onnx.converters.sizes import one_value
from opframe.ops.control import as_size
from opframe.ops.shorthands import cast, reshaped, sliced, with_axes
from opframe.schema.attributes import Attribute
from opframe.schema.declaration import as_tuple
from opframe.schema.size import Dim
from opframe.schema.tensor import Shape


def resolved_axes(axes: Iterable[int], rank: int) -> tuple[int, ...]:
    attribute = Attribute("axes", "axes")
    return as_tuple(attribute.resolve_axes(attribute.convert(axes), rank))


def _count_of(node: NodeContext, axes: Blob) -> int:
    return math.prod(node.fixed_sizes(f"the length of {axes.name!r}", axes.shape))


def marks_of(node: NodeContext, axes: Blob, rank: int) -> tuple[Blob, int]:
    """Gives a vector that says for each of `rank` axes whether it is among `axes`, and how many those are."""
    if (count := _count_of(node, axes)) > rank:
        raise ShapeError(f"{node.type} is given {count} axes of a tensor of rank {rank}")
    every = node.arange(rank)
    chosen = node.add("Gather", every, reshaped(axes, (count, 1)))  # which checks them
    return node.add("ReduceMax", node.add("Equal", chosen, every), axes=0, keepdims=False), count


def unmarked_sizes(node: NodeContext, X: Blob, marks: Blob, count: int) -> Shape:
    """Gives the shape of X without its `count` marked axes."""
    unmarked_first = node.add_all("Sort", cast(marks, np.int64))[1]
    return as_size(node.add("Gather", node.constant(X.shape), sliced(unmarked_first, 0, 0, X.ndim - count)))


def sizes_with_ones(node: NodeContext, X: Blob, axes: Blob) -> Shape:
    """Gives the shape of Unsqueeze's result."""
    marks, _ = marks_of(node, axes, X.ndim + _count_of(node, axes))
    own = node.add("CumSum", 1 - cast(marks, np.int64))
    return as_size(node.add("Gather", node.constant([1, *X.shape]), node.add("Where", marks, 0, own)))


def over_marked_axes(
    node: NodeContext, X: Blob, axes: Blob, keepdims: bool, reduce: Callable[[Blob, Sequence[int]], Blob]
) -> Blob:
    """Reduces over axes that only a run knows, by splitting each axis into a kept one and a reduced one.

    For `axes = [1]`, X of shape [A, B] is reshaped to [A, 1, 1, B], and `reduce(tensor, axes)` takes every second axis.
    """
    (marks, count), shape = marks_of(node, axes, X.ndim), node.constant(X.shape)
    kept, reduced = as_size(node.add("Where", marks, 1, shape)), as_size(node.add("Where", marks, shape, 1))
    Y = reduce(reshaped(X, [size for pair in zip(kept, reduced) for size in pair]), range(1, 2 * X.ndim, 2))
    return reshaped(Y, kept if keepdims else unmarked_sizes(node, X, marks, count))


def around_axis(node: NodeContext, X: Blob, axis: Blob) -> tuple[Blob, int]:
    """Gives X and the position of `axis` in it. If only a run knows the axis, X becomes [before, axis, after]."""
    if node.knows(axis):
        return X, node.scalar(axis, 0)
    every, shape = node.arange(X.ndim), node.constant(X.shape)
    chosen = node.add("Gather", every, one_value(node, axis))
    parts = node.add("Equal", node.add("Sign", every - chosen), with_axes(node.constant([-1, 0, 1]), after=1))
    sizes: tuple[Dim, ...] = as_size(node.add("ReduceProd", node.add("Where", parts, shape, 1), axes=1, keepdims=False))
    return reshaped(X, sizes), 1
