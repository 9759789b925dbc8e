"""Converters for the quantized ops."""

from typing import Any

import numpy as np

from opframe.errors import FormatError
from opframe.graph.nodes import Blob
from opframe.graph.state import Param
from opframe.interop.onnx.conversion import Node, converts
from opframe.interop.onnx.tensors import dtype_of
from opframe.interop.onnx.windows import window_attrs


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
    y = node.add(node.type, x, _scale(node, scale), zero_point, **_axis(node))
    return node.cast(y, dtype_of(node.attrs["output_dtype"]) if node.attrs.get("output_dtype") else scale.dtype)


@converts("ConvInteger", "MatMulInteger", "QLinearConv", "QLinearMatMul")
def integer_layer(node: Node, *inputs: Any) -> Any:
    operands = [_scale(node, blob) if blob is not None and blob.dtype.kind == "f" else blob for blob in inputs]
    return node.add(node.type, *operands, **window_attrs(node), **node.pick("group"))
