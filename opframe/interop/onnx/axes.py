"""Axes that a node is given as a tensor. Where only a run knows them, they move sizes about and not data."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from opframe.errors import ShapeError
from opframe.graph.nodes import Blob
from opframe.interop.onnx.conversion import Node
from opframe.interop.onnx.sizes import one_value
from opframe.ops.control import as_size
from opframe.ops.shorthands import reshaped, sliced, with_axes
from opframe.schema.attributes import Attribute
from opframe.schema.size import Dim


def resolved_axes(axes: Any, rank: int) -> Any:
    attribute = Attribute("axes", "axes")
    return attribute.resolve_axes(attribute.convert(axes), rank)


def _count_of(node: Node, axes: Blob) -> Any:
    node.require_fixed(f"the length of {axes.name!r}", axes.shape)
    return math.prod(axes.shape)


def marks_of(node: Node, axes: Blob, rank: int) -> tuple[Any, int]:
    """For each of `rank` axes, whether it is among `axes`; and how many those are."""
    if (count := _count_of(node, axes)) > rank:
        raise ShapeError(f"{node.type} is given {count} axes of a tensor of rank {rank}")
    every = node.arange(rank)
    chosen = node.add("Gather", every, reshaped(axes, (count, 1)))  # which checks them
    return node.add("ReduceMax", node.add("Equal", chosen, every), axes=0, keepdims=False), count


def unmarked_sizes(node: Node, X: Blob, marks: Blob, count: int) -> Any:
    unmarked_first = node.add("Sort", node.cast(marks, np.int64))[1]
    return as_size(node.add("Gather", node.constant(X.shape), sliced(unmarked_first, 0, 0, X.ndim - count)))


def sizes_with_ones(node: Node, X: Blob, axes: Blob) -> Any:
    """The shape that Unsqueeze gives."""
    marks, _ = marks_of(node, axes, X.ndim + _count_of(node, axes))
    own = node.add("CumSum", 1 - node.cast(marks, np.int64))
    return as_size(node.add("Gather", node.constant([1, *X.shape]), node.add("Where", marks, 0, own)))


def over_marked_axes(node: Node, X: Blob, axes: Blob, keepdims: bool, reduce: Callable[[Any, Any], Any]) -> Any:
    """Each axis becomes two, of which one has its size, and `reduce(tensor, axes)` takes every second one."""
    (marks, count), shape = marks_of(node, axes, X.ndim), node.constant(X.shape)
    kept, reduced = as_size(node.add("Where", marks, 1, shape)), as_size(node.add("Where", marks, shape, 1))
    Y = reduce(reshaped(X, [size for pair in zip(kept, reduced) for size in pair]), range(1, 2 * X.ndim, 2))
    return reshaped(Y, kept if keepdims else unmarked_sizes(node, X, marks, count))


def around_axis(node: Node, X: Blob, axis: Blob) -> tuple[Any, int]:
    """X under a shape in which that axis has a known position, and the position."""
    if node.knows(axis):
        return X, node.scalar(axis, 0)
    every, shape = node.arange(X.ndim), node.constant(X.shape)
    chosen = node.add("Gather", every, one_value(node, axis))
    parts = node.add("Equal", node.add("Sign", every - chosen), with_axes(node.constant([-1, 0, 1]), after=1))
    sizes: tuple[Dim, ...] = as_size(node.add("ReduceProd", node.add("Where", parts, shape, 1), axes=1, keepdims=False))
    return reshaped(X, sizes), 1
