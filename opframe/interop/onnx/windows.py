"""Converters for the ops that slide a window over an image."""

import math
from typing import Any

import numpy as np

from opframe.errors import FormatError, ShapeError
from opframe.graph.nodes import Blob
from opframe.interop.onnx.conversion import Node, converts
from opframe.interop.onnx.sizes import sizes_of
from opframe.ops.shorthands import reshaped
from opframe.schema.window import ConvGeometry, per_axis, reached_pad_end


def window_attrs(node: Node) -> dict[str, Any]:
    """Those that every window op has. Exporters leave stale pads beside an `auto_pad`, and empty lists."""
    attrs = node.pick("kernel_shape", "strides", "dilations", "pads", "auto_pad")
    if attrs.get("auto_pad") not in (None, "", "NOTSET"):
        attrs.pop("pads", None)
    return {name: value for name, value in attrs.items() if value}


@converts("Conv", "AveragePool")
def window_op(node: Node, *inputs: Blob) -> Any:
    return node.add(node.type, *inputs, **window_attrs(node), **node.pick("group", "ceil_mode", "count_include_pad"))


@converts("MaxPool")
def max_pool(node: Node, X: Blob) -> Any:
    Y = window_op(node, X)
    return (Y, _argmax(node, X, Y)) if node.wants(1) else Y


def _counting(node: Node, sizes: Any, axes: Any) -> Any:
    """An int64 tensor that counts from 0, with the last of `axes` running fastest."""
    total, step = node.constant(0), 1
    for axis in reversed(axes):
        if sizes[axis] > 2**20:
            raise FormatError(f"MaxPool gives indices on axes of up to 2**20, but one has {sizes[axis]}")
        total = total + np.arange(sizes[axis]).reshape([-1 if i == axis else 1 for i in range(len(sizes))]) * step
        step *= sizes[axis]
    return total


def _argmax(node: Node, X: Blob, Y: Blob) -> Any:
    """The flat index in X of the first largest value of each window."""
    node.require_fixed("its indices", X.shape)
    window, planes = Y._op._typed.window, math.prod(X.shape[:2])  # type: ignore[union-attr]
    assert window is not None
    ends = reached_pad_end(window)
    attrs = {"kernel": window.kernel, "stride": window.stride, "dilation": window.dilation}

    def taps(image: Blob) -> Any:
        return node.add("Im2Col", reshaped(image, (planes, 1, *X.shape[2:])), pad=(*window.pad_begin, *ends), **attrs)

    # Counting down makes the first tap the largest, and leaves 0 to the padding.
    count, spatial = math.prod(X.shape), range(2, X.ndim)
    values, ranks = taps(X), taps(count - _counting(node, X.shape, range(X.ndim)))
    is_nan = node.add("Not", node.add("Equal", values, values))
    wins = node.add("Or", is_nan, node.add("Equal", values, reshaped(Y, (planes, 1, *Y.shape[2:]))))
    best = node.add("ReduceMax", node.add("Where", wins, ranks, 0), axes=1)
    indices = count - node.add("Max", reshaped(best, Y.shape), 1)
    if not node.attrs.get("storage_order"):
        return indices
    return node.add("Gather", reshaped(_counting(node, X.shape, (0, 1, *reversed(spatial))), (count,)), indices)


@converts("ConvTranspose")
def conv_transpose(node: Node, X: Blob, W: Blob, b: Blob | None = None) -> Any:
    attrs = window_attrs(node) | node.pick("group", "output_padding")
    auto_pad, wanted, rank = attrs.pop("auto_pad", "NOTSET"), node.attrs.get("output_shape"), X.ndim - 2
    if not wanted and not auto_pad.startswith("SAME"):
        return node.add("ConvTranspose", X, W, b, **attrs)
    attrs.pop("pads", None)
    strides, dilations = (per_axis(name, attrs.get(name, (1,)), rank) for name in ("strides", "dilations"))
    extras = per_axis("output_padding", attrs.get("output_padding", (0,)), rank)
    wanted = wanted[-rank:] if wanted else [size * step for size, step in zip(X.shape[2:], strides)]
    if not len(wanted) == W.ndim - 2 == rank:
        raise ShapeError(f"ConvTranspose needs {rank} spatial axes in output_shape = {wanted} and in {W}")
    spans = zip(X.shape[2:], strides, W.shape[2:], dilations, extras, wanted)
    totals = [(size - 1) * step + (k - 1) * gap + 1 + extra - out for size, step, k, gap, extra, out in spans]
    node.require_fixed("its output_shape", totals)
    begins = [0 if total < 0 else total // 2 if auto_pad == "SAME_UPPER" else total - total // 2 for total in totals]
    pads = [*begins, *(max(total, 0) - begin for total, begin in zip(totals, begins))]
    if min(totals) >= 0:
        return node.add("ConvTranspose", X, W, b, pad=pads, **attrs)
    beyond = [0] * (X.ndim + 2) + [max(-total, 0) for total in totals]
    Y = node.add("Pad", node.add("ConvTranspose", X, W, pad=pads, **attrs), pads=beyond)
    return Y if b is None else Y + reshaped(b, (Y.shape[1], *[1] * rank))


@converts("Col2Im")
def col2im(node: Node, col: Blob, image: Blob, block: Blob) -> Any:
    attrs = {
        name: node.attrs.get(f"{name}s", default) for name, default in (("stride", 1), ("dilation", 1), ("pad", 0))
    }
    attrs |= {"size": sizes_of(node, image), "kernel": node.numbers(block)}
    return node.add("Col2Im", reshaped(col, (*col.shape[:2], *ConvGeometry(1, 1, 1, **attrs).output_size)), **attrs)
