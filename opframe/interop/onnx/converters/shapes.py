"""Converters for constants, and for the ops that read or change shapes."""

import functools
import math
import operator
from collections.abc import Sequence

import numpy as np

from opframe.errors import FormatError, ShapeError
from opframe.graph.nodes import Blob
from opframe.graph.state import Param, Stored
from opframe.interop.building import as_matrix, filled_weight
from opframe.interop.onnx.conversion import Element, NeedsValues, NodeContext, converts
from opframe.interop.onnx.converters.axes import marks_of, resolved_axes, sizes_with_ones, unmarked_sizes
from opframe.interop.onnx.converters.sizes import as_blob, as_sizes, element, elements, is_known, one_value, sizes_of
from opframe.interop.onnx.folding import MOST_FOLDED
from opframe.ops.shorthands import cast, reshaped
from opframe.schema.size import Dim, Size, differ, maximum
from opframe.schema.tensor import TensorType, is_float

_CONSTANT_DTYPES = {"value_float": "float32", "value_floats": "float32", "value_int": "int64", "value_ints": "int64"}


@converts("Constant")
def constant(node: NodeContext) -> Blob:
    if len(node.attrs) != 1 or not node.attrs.keys() <= {"value", *_CONSTANT_DTYPES}:
        raise FormatError(f"a Constant needs one dense, numeric value, but has {list(node.attrs)}")
    ((name, value),) = node.attrs.items()
    array = np.asarray(value, _CONSTANT_DTYPES.get(name))
    return node.values.source(node.values.net._constant(TensorType(array.shape, array.dtype), Stored(array)))


@converts("ConstantOfShape")
def constant_of_shape(node: NodeContext, shape: Blob) -> Blob | Param:
    value = node.attrs.get("value", np.zeros(1, np.float32)).reshape(())
    tensor = TensorType(sizes_of(node, shape), value.dtype)
    # This is how a file leaves a weight's values out.
    if node.reads_initializer and node.knows(shape) and is_float(value.dtype):
        return filled_weight(tensor, lambda sizes: np.full(sizes, value))
    return node.add("Expand", value, shape=tensor.shape)


@converts("Shape")
def shape_of(node: NodeContext, X: Blob) -> Blob:
    return node.constant(X.shape[node.attrs.get("start") : node.attrs.get("end")])


@converts("Size")
def size_of(node: NodeContext, X: Blob) -> Blob:
    return node.constant(math.prod(X.shape))


@converts("Range")
def range_of(node: NodeContext, *bounds: Blob) -> Blob:
    start, limit, step = items = [element(node, bound) for bound in bounds]
    dtype = bounds[0].dtype
    count: Dim
    if isinstance(step, int | float) and step == 0:
        raise FormatError("Range needs a step other than 0")
    if is_known(items) and isinstance(step, int) and not is_float(dtype):
        count = maximum(-((start - limit) // step), 0)
    elif all(isinstance(item, float) for item in items):
        count = max(math.ceil((limit - start) / step), 0)
    elif is_known(items) and isinstance(step, float) and all(isinstance(x, Size) or x % 1 == 0 for x in items):
        first, last = (item if isinstance(item, Size) else int(item) for item in (start, limit))
        count = maximum(-((first - last) // int(step)), 0)
    else:
        wide = [as_blob(node, item, np.float64 if is_float(dtype) else np.int64) for item in items]
        (count,) = as_sizes(node, [steps_between(node, *wide)])
    if all(isinstance(item, int | float) for item in items) and isinstance(count, int) and count <= MOST_FOLDED:
        return node.constant(start + step * np.arange(count), dtype)
    return node.add("Range", one_value(node, bounds[0]), one_value(node, bounds[2]), length=count)


def steps_between(node: NodeContext, start: Blob, limit: Blob, step: Blob) -> Blob:
    """Gives the length of a range. For a step of 0 it is -1, which a run refuses as a size."""
    if is_float(step.dtype):
        count = cast(node.add("Max", -node.add("Floor", (start - limit) / step), 0), np.int64)
    else:
        sign = node.add("Where", step < 0, np.int64(-1), np.int64(1))
        count = node.add("Where", (limit - start) * sign > 0, (limit - start - sign) / step + 1, 0)
    return node.add("Where", node.add("Equal", step, 0), -1, count)


@converts("Reshape")
def reshape(node: NodeContext, X: Blob, shape: Blob) -> Blob:
    items = elements(node, shape)
    if not is_known(items):
        items = as_sizes(node, _with_special_sizes_resolved(node, X, items))
    return node.add("Reshape", X, shape=items, **node.attrs)


def _with_special_sizes_resolved(node: NodeContext, X: Blob, items: Sequence[Element]) -> list[Element]:
    """Replaces each 0 or -1 that Reshape may get at run time by the size that it stands for."""
    given, own = [as_blob(node, item) for item in items], [node.constant(size) for size in X.shape]
    sizes, one = list(given), node.constant(1)
    for axis in range(0 if node.attrs.get("allowzero") else min(X.ndim, len(items))):
        if isinstance(items[axis], Blob) or items[axis] == 0:
            copies = node.add("Equal", given[axis], 0)
            sizes[axis] = node.add("Where", copies, own[axis], given[axis])
            # Copied sizes cancel, so that an empty batch does not make the rest ambiguous.
            given[axis], own[axis] = (node.add("Where", copies, one, side[axis]) for side in (given, own))
    if not any(isinstance(item, int) and item == -1 for item in items):
        total, others = (functools.reduce(operator.mul, side, one) for side in (own, given))
        rest = node.add("Where", others < 0, total / -others, -1)
        sizes = [node.add("Where", node.add("Equal", size, -1), rest, size) for size in sizes]
    return [size if isinstance(item, Blob) else item for item, size in zip(items, sizes)]


@converts("Expand")
def expand(node: NodeContext, X: Blob, shape: Blob) -> Blob:
    return node.add("Expand", X, shape=sizes_of(node, shape))


@converts("Tile")
def tile(node: NodeContext, X: Blob, repeats: Blob) -> Blob:
    return node.add("Tile", X, repeats=sizes_of(node, repeats) or ())


@converts("Flatten")
def flatten(node: NodeContext, X: Blob) -> Blob:
    return as_matrix(X, node.attrs.get("axis", 1))


@converts("Squeeze")
def squeeze(node: NodeContext, X: Blob, axes: Blob | None = None) -> Blob:
    if axes is not None and not node.knows(axes) and 0 not in axes.shape:
        return reshaped(X, unmarked_sizes(node, X, *marks_of(node, axes, X.ndim)))
    chosen = () if axes is not None and 0 in axes.shape else node.numbers(axes, "axes")
    if not chosen and any(isinstance(size, Size) for size in X.shape):
        raise NeedsValues(f"without axes, Squeeze of {X.type} has no fixed rank; fix the sizes in inputs=")
    dropped = resolved_axes(chosen, X.ndim) if chosen else [axis for axis, size in enumerate(X.shape) if size == 1]
    if any(differ(X.shape[axis], 1) for axis in dropped):
        raise ShapeError(f"Squeeze needs a size of 1 on the axes {chosen}, but is given {X}")
    return reshaped(X, [size for axis, size in enumerate(X.shape) if axis not in dropped])


@converts("Unsqueeze")
def unsqueeze(node: NodeContext, X: Blob, axes: Blob | None = None) -> Blob:
    if axes is not None and not node.knows(axes):
        return reshaped(X, sizes_with_ones(node, X, axes))
    chosen, sizes = node.numbers(axes, "axes"), list(X.shape)
    for axis in sorted(resolved_axes(chosen, X.ndim + len(chosen))):
        sizes.insert(axis, 1)
    return reshaped(X, sizes)


@converts("Transpose")
def transpose(node: NodeContext, X: Blob) -> Blob:
    return node.add("Transpose", X, axes=node.attrs.get("perm"))
