"""Converters for the ops that slide a window over an image."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from opframe.errors import FormatError, ShapeError
from opframe.graph.nodes import Blob
from opframe.interop.onnx.conversion import Converted, NodeContext, converts
from opframe.interop.onnx.converters.halves import rounded_once
from opframe.interop.onnx.converters.sizes import sizes_of
from opframe.ops.shorthands import reshaped, transposed
from opframe.schema import catalog
from opframe.schema.attributes import Attrs
from opframe.schema.inference import infer
from opframe.schema.size import Dim, maximum
from opframe.schema.window import ConvGeometry, Window, per_axis


def window_attrs(node: NodeContext) -> dict[str, Any]:
    """Gives the attributes that all window ops have, without empty lists and the pads left beside an `auto_pad`."""
    attrs = node.pick("kernel_shape", "strides", "dilations", "pads", "auto_pad")
    if attrs.get("auto_pad") not in (None, "", "NOTSET"):
        attrs.pop("pads", None)
    return {name: value for name, value in attrs.items() if value}


@converts("Conv", "AveragePool")
def window_op(node: NodeContext, *inputs: Blob) -> Blob:
    return node.add(node.type, *inputs, **window_attrs(node), **node.pick("group", "ceil_mode", "count_include_pad"))


@converts("MaxPool")
def max_pool(node: NodeContext, X: Blob) -> Converted:
    Y = window_op(node, X)
    return (Y, _argmax(node, X, Y)) if node.wants(1) else Y


def _counting(node: NodeContext, sizes: Sequence[Dim], axes: Sequence[int]) -> Blob:
    """Gives an int64 tensor of these sizes that counts from 0, with the last of `axes` running fastest."""
    ordered = reshaped(node.arange(math.prod(sizes)), [sizes[axis] for axis in axes])
    return transposed(ordered, np.argsort(axes).tolist())


def _padded_to_windows(node: NodeContext, X: Blob, window: Window) -> tuple[Blob, Attrs]:
    """Pads X with zeros wherever a window reaches past it, and gives the attributes for sliding over the result."""
    axes = zip(window.size, window.output, window.kernel, window.stride, window.dilation, window.pad_begin)
    ends = [maximum((out - 1) * step + (k - 1) * gap + 1 - size - begin, 0) for size, out, k, step, gap, begin in axes]
    attrs = {"kernel": window.kernel, "stride": window.stride, "dilation": window.dilation}
    return node.add("Pad", X, pads=(0, 0, *window.pad_begin, 0, 0, *ends)), attrs


def _argmax(node: NodeContext, X: Blob, Y: Blob) -> Blob:
    """Gives the flat index in X of the first largest value of each window of the MaxPool `Y`."""
    count, planes = math.prod(X.shape), math.prod(X.shape[:2])
    assert Y._op is not None and Y._op._typed.window is not None
    window = Y._op._typed.window

    def taps(image: Blob) -> Blob:
        padded, attrs = _padded_to_windows(node, reshaped(image, (planes, 1, *X.shape[2:])), window)
        columns = node.add("Im2Col", padded, **attrs)
        return reshaped(columns, (*columns.shape[:2], *Y.shape[2:]))

    # Counting down makes the first tap the largest, and leaves 0 to the padding.
    values, ranks = taps(X), taps(count - _counting(node, X.shape, range(X.ndim)))
    is_nan = node.add("Not", node.add("Equal", values, values))
    wins = node.add("Or", is_nan, node.add("Equal", values, reshaped(Y, (planes, 1, *Y.shape[2:]))))
    best = node.add("ReduceMax", node.add("Where", wins, ranks, 0), axes=1)
    indices = count - node.add("Max", reshaped(best, Y.shape), 1)
    if not node.attrs.get("storage_order"):
        return indices
    return node.add("Gather", reshaped(_counting(node, X.shape, (0, 1, *range(X.ndim - 1, 1, -1))), (count,)), indices)


@converts("MaxUnpool")
def max_unpool(node: NodeContext, X: Blob, indices: Blob, output_shape: Blob | None = None) -> Blob:
    if (shape := sizes_of(node, output_shape)) is None:
        rank = X.ndim - 2
        strides, pads = node.attrs.get("strides", (1,) * rank), node.attrs.get("pads", (0,) * 2 * rank)
        axes = zip(X.shape[2:], node.attrs["kernel_shape"], strides, pads[:rank], pads[rank:], strict=True)
        shape = (*X.shape[:2], *((size - 1) * step + k - begin - end for size, k, step, begin, end in axes))
    places, values = (reshaped(x, (math.prod(X.shape),)) for x in (indices, X))
    return reshaped(node.add("ScatterElements", node.full((math.prod(shape),), 0, X.dtype), places, values), shape)


@converts("LpPool", "GlobalLpPool")
@rounded_once
def lp_pool(node: NodeContext, X: Blob) -> Blob:
    if (p := node.attrs.get("p", 2)) < 1:
        raise FormatError(f"{node.type} needs p >= 1, but p = {p}")
    powers = abs(X) ** p
    if node.type == "GlobalLpPool":
        return node.add("ReduceSum", powers, axes=range(2, X.ndim)) ** (1 / p)
    pooling = infer(catalog.by_key("AveragePool"), [X.type], window_attrs(node) | node.pick("ceil_mode"))
    assert pooling.window is not None
    padded, attrs = _padded_to_windows(node, powers, pooling.window)
    sums = node.add("AveragePool", padded, **attrs) * math.prod(pooling.window.kernel)
    return reshaped(sums, pooling.outputs[0].shape) ** (1 / p)


@converts("ConvTranspose")
def conv_transpose(node: NodeContext, X: Blob, W: Blob, b: Blob | None = None) -> Blob:
    attrs = window_attrs(node) | node.pick("group", "output_padding")
    attrs.pop("auto_pad", None)
    auto_pad = node.choice("auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    wanted, rank = node.attrs.get("output_shape"), X.ndim - 2
    if not wanted and not auto_pad.startswith("SAME"):
        return node.add("ConvTranspose", X, W, b, **attrs)
    attrs.pop("pads", None)
    strides, dilations = (per_axis(name, attrs.get(name, (1,)), rank) for name in ("strides", "dilations"))
    extras = per_axis("output_padding", attrs.get("output_padding", (0,)), rank)
    wanted = wanted[-rank:] if wanted else [size * step for size, step in zip(X.shape[2:], strides)]
    if not len(wanted) == W.ndim - 2 == rank:
        raise ShapeError(f"ConvTranspose needs {rank} spatial axes in output_shape = {wanted} and in {W}")
    spans = zip(X.shape[2:], strides, W.shape[2:], dilations, extras, wanted)
    overhangs = [(size - 1) * step + (k - 1) * gap + 1 + extra - out for size, step, k, gap, extra, out in spans]
    totals = node.fixed_sizes("its output_shape", overhangs)
    begins = [0 if total < 0 else total // 2 if auto_pad == "SAME_UPPER" else total - total // 2 for total in totals]
    pads = [*begins, *(max(total, 0) - begin for total, begin in zip(totals, begins))]
    if min(totals) >= 0:
        return node.add("ConvTranspose", X, W, b, pad=pads, **attrs)
    beyond = [0] * (X.ndim + 2) + [max(-total, 0) for total in totals]
    Y = node.add("Pad", node.add("ConvTranspose", X, W, pad=pads, **attrs), pads=beyond)
    return Y if b is None else Y + reshaped(b, (Y.shape[1], *[1] * rank))


@converts("Col2Im")
def col2im(node: NodeContext, col: Blob, image: Blob, block: Blob) -> Blob:
    attrs = {
        name: node.attrs.get(f"{name}s", default) for name, default in (("stride", 1), ("dilation", 1), ("pad", 0))
    }
    attrs |= {"size": sizes_of(node, image), "kernel": node.numbers(block)}
    return node.add("Col2Im", reshaped(col, (*col.shape[:2], *ConvGeometry(1, 1, 1, **attrs).output_size)), **attrs)
