"""Converters for the quantized ops."""

import numpy as np

from opframe.errors import FormatError, ShapeError
from opframe.graph.nodes import Blob
from opframe.graph.state import Param, Stored
from opframe.interop.onnx.conversion import Converted, NodeContext, converts
from opframe.interop.onnx.converters.axes import resolved_axes
from opframe.interop.onnx.converters.narrow_weights import note_blocked_matrix
from opframe.interop.onnx.converters.windows import window_attrs
from opframe.interop.onnx.tensors import dtype_of
from opframe.ops.quantized import is_single
from opframe.ops.shorthands import cast, reshaped, with_axes
from opframe.schema.size import ceil_div
from opframe.schema.tensor import Array, is_float, shapes_differ, with_size


def _scale(node: NodeContext, scale: Blob) -> Blob:
    """Gives a scale in float32. One from an initializer becomes a constant, so that passes may rely on its value."""
    if isinstance(scale._held, Param):
        return node.constant(scale._held.stored.on_host().astype(np.float32), np.float32)
    return cast(scale, np.float32)


def _spread(node: NodeContext, x: Blob, by_block: Blob) -> Blob:
    """Gives the scale or the zero point of each element, from those of the blocks along the axis."""
    (axis,), block = resolved_axes([node.attrs.get("axis", 1)], x.ndim), node.attrs["block_size"]
    if block < 0 or shapes_differ(wanted := with_size(x.shape, axis, ceil_div(x.shape[axis], block)), by_block.shape):
        raise ShapeError(f"{node.type} needs one value for each block of {block} in {x.type}, but has {by_block.type}")
    return node.add("Gather", reshaped(by_block, wanted), node.arange(x.shape[axis]) / block, axis=axis)


@converts("QuantizeLinear")
def quantize(node: NodeContext, x: Blob, scale: Blob, zero_point: Blob | Array | None = None) -> Blob:
    if (precision := node.attrs.get("precision")) and dtype_of(precision) != np.float32:
        raise FormatError(f"QuantizeLinear divides in float32, but its precision is {dtype_of(precision)}")
    if zero_point is None and node.attrs.get("output_dtype"):
        zero_point = np.zeros((), dtype_of(node.attrs["output_dtype"]))
    if node.attrs.get("block_size"):
        steps = node.add("Round", cast(x, np.float32) / _spread(node, x, _scale(node, scale)))
        if zero_point is None or isinstance(zero_point, np.ndarray):
            return cast(steps, np.uint8 if zero_point is None else zero_point.dtype)
        return cast(steps + _spread(node, x, cast(zero_point, np.float32)), zero_point.dtype)
    return node.add(node.type, cast(x, np.float32), _scale(node, scale), zero_point, **node.pick("axis"))


@converts("DequantizeLinear")
def dequantize(node: NodeContext, x: Blob, scale: Blob, zero_point: Blob | None = None) -> Blob:
    factor = _scale(node, scale)
    fixed = factor._held.on_host() if isinstance(factor._held, Stored) else None
    if node.attrs.get("block_size"):
        offset = 0 if zero_point is None else _spread(node, x, cast(zero_point, np.float32))
        y = (cast(x, np.float32) - offset) * _spread(node, x, factor)
    elif fixed is not None and np.all((fixed > 0) & (fixed < np.inf)):
        y = node.add(node.type, x, factor, zero_point, **node.pick("axis"))
    else:  # ONNX allows any scale here, and the op only one that is positive and finite
        y = node.add(
            node.type, x, node.add("Expand", np.float32(1), shape=factor.shape), zero_point, **node.pick("axis")
        )
        y *= reshaped(factor, ()) if is_single(factor) else with_axes(factor, after=~node.attrs.get("axis", 1) % x.ndim)
    y = cast(y, dtype_of(node.attrs["output_dtype"]) if node.attrs.get("output_dtype") else scale.dtype)
    if node.attrs.get("block_size"):
        note_blocked_matrix(node, y, x, factor, zero_point)
    return y


@converts("DynamicQuantizeLinear")
def quantize_by_range(node: NodeContext, x: Blob) -> Converted:
    """As in ONNX Runtime, a tensor of zeros gets the scale 1."""
    low = node.add("Min", node.add("ReduceMin", x, keepdims=False), 0)
    step = (node.add("Max", node.add("ReduceMax", x, keepdims=False), 0) - low) / 255
    scale = node.add("Where", step > 0, step, 1)
    zero_point = cast(node.add("Round", -low / scale), np.uint8)
    steps = node.add("Round", x / scale) + cast(zero_point, np.float32)
    return cast(steps, np.uint8), scale, zero_point


@converts("ConvInteger", "MatMulInteger", "QLinearConv", "QLinearMatMul")
def integer_layer(node: NodeContext, *inputs: Blob) -> Blob:
    operands = [_scale(node, blob) if blob is not None and is_float(blob.dtype) else blob for blob in inputs]
    for position in (1, 4) if node.type.startswith("QLinear") else ():
        # A channel of zeros may have the scale 0, which the op refuses. With the smallest, its sums round to 0 too.
        if isinstance(held := operands[position]._held, Stored) and not (scales := held.on_host()).all():
            operands[position] = node.constant(np.where(scales == 0, np.finfo(np.float32).tiny, scales), np.float32)
    return node.add(node.type, *operands, **window_attrs(node), **node.pick("group"))
