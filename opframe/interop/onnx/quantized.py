"""Converters for the quantized ops."""

from typing import Any

import numpy as np

from opframe.errors import FormatError
from opframe.graph.nodes import Blob
from opframe.graph.state import Param, Stored
from opframe.interop.onnx.conversion import Node, converts
from opframe.interop.onnx.tensors import dtype_of
from opframe.interop.onnx.windows import window_attrs
from opframe.ops.quantized import is_single
from opframe.ops.shorthands import reshaped


def _scale(node: Node, scale: Blob) -> Any:
    """One that the file fixes is a constant: it is never trained, and passes may rely on its value."""
    if isinstance(scale._held, Param):
        return node.constant(scale._held.stored.on_host().astype(np.float32), np.float32)
    return node.cast(scale, np.float32)


def _axis(node: Node) -> dict[str, Any]:
    if node.attrs.get("block_size"):
        raise FormatError(f"{node.type} in blocks is not supported, but block_size = {node.attrs['block_size']}")
    return node.pick("axis")


@converts("QuantizeLinear")
def quantize(node: Node, x: Blob, scale: Blob, zero_point: Any = None) -> Any:
    if (precision := node.attrs.get("precision")) and dtype_of(precision) != np.float32:
        raise FormatError(f"QuantizeLinear divides in float32, but its precision is {dtype_of(precision)}")
    if zero_point is None and node.attrs.get("output_dtype"):
        zero_point = np.zeros((), dtype_of(node.attrs["output_dtype"]))
    return node.add(node.type, node.cast(x, np.float32), _scale(node, scale), zero_point, **_axis(node))


@converts("DequantizeLinear")
def dequantize(node: Node, x: Blob, scale: Blob, zero_point: Blob | None = None) -> Any:
    factor = _scale(node, scale)
    fixed = factor._held.on_host() if isinstance(factor._held, Stored) else None
    if fixed is not None and np.all((fixed > 0) & (fixed < np.inf)):
        y = node.add(node.type, x, factor, zero_point, **_axis(node))
    else:  # ONNX allows any scale here, and the op only one that is positive and finite
        y = node.add(node.type, x, node.add("Expand", np.float32(1), shape=factor.shape), zero_point, **_axis(node))
        y *= reshaped(factor, () if is_single(factor) else (*factor.shape, *[1] * (~y._op.attrs["axis"] % x.ndim)))
    return node.cast(y, dtype_of(node.attrs["output_dtype"]) if node.attrs.get("output_dtype") else scale.dtype)


@converts("ConvInteger", "MatMulInteger", "QLinearConv", "QLinearMatMul")
def integer_layer(node: Node, *inputs: Any) -> Any:
    operands = [_scale(node, blob) if blob is not None and blob.dtype.kind == "f" else blob for blob in inputs]
    for position in (1, 4) if node.type.startswith("QLinear") else ():
        # A channel of zeros may have the scale 0, which the op refuses. With the smallest, its sums round to 0 too.
        if isinstance(held := operands[position]._held, Stored) and not (scales := held.on_host()).all():
            operands[position] = node.constant(np.where(scales == 0, np.finfo(np.float32).tiny, scales), np.float32)
    return node.add(node.type, *operands, **window_attrs(node), **node.pick("group"))
