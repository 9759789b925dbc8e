"""Converters for constants, and for the ops that read or change shapes."""

import math
from typing import Any

import numpy as np

from opframe.errors import FormatError, ShapeError
from opframe.graph.nodes import Blob
from opframe.graph.state import Stored
from opframe.interop.building import as_matrix, filled_weight
from opframe.interop.onnx.conversion import NeedsValues, Node, converts
from opframe.interop.onnx.folding import MOST_FOLDED
from opframe.ops.shorthands import reshaped
from opframe.schema.attributes import Attribute
from opframe.schema.size import Size, at_least, differ, maximum, minimum
from opframe.schema.tensor import TensorType

LONGEST_RANGE = 2**16
_CONSTANT_DTYPES = {"value_float": "float32", "value_floats": "float32", "value_int": "int64", "value_ints": "int64"}


def resolved_axes(axes: Any, rank: int) -> Any:
    attribute = Attribute("axes", "axes")
    return attribute.resolve_axes(attribute.convert(axes), rank)


@converts("Constant")
def constant(node: Node) -> Any:
    if len(node.attrs) != 1 or not node.attrs.keys() <= {"value", *_CONSTANT_DTYPES}:
        raise FormatError(f"a Constant needs one dense, numeric value, but has {list(node.attrs)}")
    ((name, value),) = node.attrs.items()
    array = np.asarray(value, _CONSTANT_DTYPES.get(name))
    return node.values.source(node.values.net._constant(TensorType(array.shape, array.dtype), Stored(array)))


@converts("ConstantOfShape")
def constant_of_shape(node: Node, shape: Blob) -> Any:
    value = node.attrs.get("value", np.zeros(1, np.float32)).reshape(())
    tensor = TensorType(node.items(shape), value.dtype)
    # This is how a file leaves a weight's values out.
    if node.reads_initializer and value.dtype.kind == "f":
        return filled_weight(tensor, lambda sizes: np.full(sizes, value))
    return node.add("Expand", value, shape=tensor.shape)


@converts("Shape")
def shape_of(node: Node, X: Blob) -> Any:
    return node.constant(X.shape[node.attrs.get("start") : node.attrs.get("end")])


@converts("Size")
def size_of(node: Node, X: Blob) -> Any:
    return node.constant(math.prod(X.shape))


@converts("Range")
def range_of(node: Node, *bounds: Blob) -> Any:
    start, limit, step = (node.scalar(bound, None) for bound in bounds)
    if step == 0 or not (count := max(math.ceil((limit - start) / step), 0)) <= LONGEST_RANGE:
        raise FormatError(f"a Range from {start} to {limit} by {step} is past the limit of {LONGEST_RANGE} values")
    return node.constant(start + step * np.arange(count), bounds[0].dtype)


@converts("ReduceProd")
def product_of_sizes(node: Node, X: Blob, axes: Blob | None = None) -> Any:
    chosen = node.numbers(axes, "axes")
    if not chosen and node.attrs.get("noop_with_empty_axes"):
        return X
    if X.dtype.kind != "i" or X.ndim != 1 or chosen not in (None, (), (0,), (-1,)) or X not in node.values.known:
        raise FormatError(f"ReduceProd is supported only on a list of up to {MOST_FOLDED} sizes, not on {X}")
    product = math.prod(node.items(X))
    return node.constant([product] if node.attrs.get("keepdims", 1) else product, X.dtype)


@converts("Reshape", "Expand")
def to_shape(node: Node, X: Blob, shape: Blob) -> Any:
    return node.add(node.type, X, shape=node.items(shape), **node.attrs)


@converts("Flatten")
def flatten(node: Node, X: Blob) -> Any:
    return as_matrix(X, node.attrs.get("axis", 1))


@converts("Squeeze")
def squeeze(node: Node, X: Blob, axes: Blob | None = None) -> Any:
    chosen = node.numbers(axes, "axes")
    if not chosen and any(isinstance(size, Size) for size in X.shape):
        raise NeedsValues(f"without axes, Squeeze of {X.type} has no fixed rank; fix the sizes in inputs=")
    dropped = resolved_axes(chosen, X.ndim) if chosen else [axis for axis, size in enumerate(X.shape) if size == 1]
    if any(differ(X.shape[axis], 1) for axis in dropped):
        raise ShapeError(f"Squeeze needs a size of 1 on the axes {chosen}, but is given {X}")
    return reshaped(X, [size for axis, size in enumerate(X.shape) if axis not in dropped])


@converts("Unsqueeze")
def unsqueeze(node: Node, X: Blob, axes: Blob | None = None) -> Any:
    chosen, sizes = node.numbers(axes, "axes"), list(X.shape)
    for axis in sorted(resolved_axes(chosen, X.ndim + len(chosen))):
        sizes.insert(axis, 1)
    return reshaped(X, sizes)


@converts("Transpose")
def transpose(node: Node, X: Blob) -> Any:
    return node.add("Transpose", X, axes=node.attrs.get("perm"))


@converts("Split")
def split(node: Node, X: Blob, sizes: Blob | None = None) -> Any:
    lengths, count = node.items(sizes, "split") or None, len(node.outputs)
    if (declared := len(lengths) if lengths else node.attrs.get("num_outputs", count)) != count:
        raise FormatError(f"Split makes {declared} parts, but has {count} outputs")
    return node.add("Split", X, split=lengths, num_outputs=None if lengths else count, **node.pick("axis"))


@converts("Slice")
def slice_of(node: Node, X: Blob, starts: Any = None, ends: Any = None, axes: Any = None, steps: Any = None) -> Any:
    first, last, chosen = node.items(starts, "starts"), node.items(ends, "ends"), node.numbers(axes, "axes")
    chosen = resolved_axes(range(len(first)) if chosen is None else chosen, X.ndim)
    return node.add("Slice", X, starts=first, ends=last, axes=chosen, steps=node.numbers(steps))


@converts("Pad")
def pad(node: Node, X: Blob, pads: Any = None, value: Any = None, axes: Any = None) -> Any:
    given, chosen = (
        node.items(pads, "pads"),
        resolved_axes(range(X.ndim) if axes is None else node.numbers(axes), X.ndim),
    )
    if len(given) != 2 * len(chosen):
        raise ShapeError(f"Pad needs a begin and an end for each of {len(chosen)} axes, but pads = {given}")
    widths = [0] * (2 * X.ndim)
    for axis, begin, end in zip(chosen, given, given[len(chosen) :]):
        widths[axis], widths[X.ndim + axis] = begin, end
    fill = node.attrs.get("value", 0) if value is None or 0 in value.shape else node.scalar(value, 0)
    if node.attrs.get("mode", "constant") != "constant":
        return node.add("Pad", X, pads=widths, mode=node.attrs["mode"])
    crops = [minimum(width, 0) for width in widths]
    growth = [maximum(width, 0) for width in widths]
    is_within = all(at_least(size + begin + end, 0) for size, begin, end in zip(X.shape, crops, crops[X.ndim :]))
    if any(width != 0 for width in growth) and any(width != 0 for width in crops) and not is_within:
        # A crop may reach past the data, into what the other end grows.
        return node.add("Pad", _filled_around(node, X, growth, fill), pads=crops)
    return _filled_around(node, X, widths, fill)


def _filled_around(node: Node, X: Blob, pads: Any, fill: Any) -> Any:
    if not isinstance(fill, int) or float(fill) == fill:
        return node.add("Pad", X, pads=pads, value=float(fill))
    # The op's float attribute cannot hold this integer.
    inside = node.add("Pad", node.add("Expand", np.True_, shape=X.shape), pads=pads)
    return node.add("Where", inside, node.add("Pad", X, pads=pads), X.dtype.type(fill))
