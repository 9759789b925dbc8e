"""Writers for convolution, pooling and sampling."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from opframe.graph.nodes import Blob
from opframe.interop.onnx.exporting.builder import OnnxValue
from opframe.interop.onnx.exporting.translation import ExportCall, Results, writes
from opframe.ops import built_in as ops
from opframe.ops.resizing import as_ratio
from opframe.ops.shorthands import arange, per_channel, reshaped, with_axes
from opframe.schema.attributes import Attrs
from opframe.schema.size import Dim, maximum, names_in
from opframe.schema.tensor import DType, Shape
from opframe.schema.window import Window, reached_pad_end


def _is_fixed(*sizes: object) -> bool:
    return not any(names_in(sizes))


def _window(call: ExportCall) -> Window:
    assert call.op._typed.window is not None
    return call.op._typed.window


def window_attributes(call: ExportCall) -> dict[str, Any] | None:
    """Gives ONNX's attributes for the op's window, or `None` for symbolic pads on which runtimes do not agree."""
    w = _window(call)
    attrs = {"strides": w.stride, "dilations": w.dilation} | ({"kernel_shape": w.kernel} if _is_fixed(w.kernel) else {})
    if _is_fixed(pads := w.pad_begin + w.pad_end):
        return attrs | {"pads": pads}
    is_usual = _is_fixed(w.kernel) and max(w.dilation) == 1 and all(k >= s for k, s in zip(w.kernel, w.stride))
    return attrs | call.pick("auto_pad") if is_usual else None


def _first(call: ExportCall, x: OnnxValue, sizes: Shape) -> OnnxValue:
    """Slices out the first `sizes` elements of each spatial axis."""
    bounds = [0] * len(sizes), sizes, range(2, 2 + len(sizes))
    return call.builder.op("Slice", x, *map(call.sizes.vector, bounds))


def _unpadded(call: ExportCall) -> Attrs:
    """Gives the attributes of a convolution without its pads, which are symbolic and are left to a Pad."""
    return call.pick("kernel", "stride", "dilation", "group")


def _grown(X: Blob, begins: Sequence[Dim], ends: Sequence[Dim]) -> Blob:
    return ops.Pad(X, pads=(0, 0, *begins, 0, 0, *ends))


@writes("Conv", channels_first=True)
def conv(call: ExportCall, X: OnnxValue, W: OnnxValue, b: OnnxValue | None) -> Results:
    w = _window(call)
    if call.is_nonempty_float32 and (attrs := window_attributes(call)):
        return call.onnx_op(X, W, b, **attrs, **call.pick("group"))
    if _is_fixed(w.pad_begin, w.pad_end):
        return None
    return call.composed(lambda X, W, b: ops.Conv(_grown(X, w.pad_begin, w.pad_end), W, b, **_unpadded(call)))


@writes("ConvTranspose", "ConvInputGradient", channels_first=True)
def conv_transpose(call: ExportCall, X: OnnxValue, W: OnnxValue, b: OnnxValue | None = None) -> Results:
    w = _window(call)
    whole = [(n - 1) * step + (k - 1) * gap + 1 for n, k, step, gap in zip(w.output, w.kernel, w.stride, w.dilation)]
    # What is cut from the end of the whole result. Where that is negative, the result grows.
    cuts = [length - begin - size for length, begin, size in zip(whole, w.pad_begin, w.size)]

    def cropped(X: Blob, W: Blob, b: Blob | None = None) -> Blob:
        Y = ops.ConvInputGradient(X, W, size=whole, **_unpadded(call))
        Y = _grown(Y, [-begin for begin in w.pad_begin], [-cut for cut in cuts])
        return Y if b is None else Y + per_channel(b, Y, "NCHW")

    if not _is_fixed(*cuts, w.pad_begin, w.pad_end) or any(-cut >= step for cut, step in zip(cuts, w.stride)):
        return call.composed(cropped)
    pads, extra = [*w.pad_begin, *(max(cut, 0) for cut in cuts)], [max(-cut, 0) for cut in cuts]
    attrs = {"strides": w.stride, "dilations": w.dilation, "pads": pads, "output_padding": extra, **call.pick("group")}
    return call.onnx_op(X, W, b, op="ConvTranspose", **attrs) if call.is_nonempty_float32 else None


@writes("ConvWeightGradient", channels_first=True)
def conv_weight_gradient(call: ExportCall, dY: OnnxValue, X: OnnxValue) -> Results:
    """Writes a convolution of X with dY, in which batch and channels swap roles, as do stride and dilation."""
    w, builder, group = _window(call), call.builder, call.attrs["group"]
    if not _is_fixed(pads := w.pad_begin + w.pad_end):
        return call.composed(
            lambda dY, X: ops.ConvWeightGradient(dY, _grown(X, w.pad_begin, w.pad_end), **_unpadded(call))
        )
    if not call.is_nonempty_float32:
        return None
    (batch, channels, *size), rank = call.shapes[1], len(call.shape)
    grouped = call.sizes.reshape(X, (batch, group, channels // group, *size))
    grouped = builder.transpose(grouped, [2, 1, 0, *range(3, rank + 1)])
    images, swap = call.sizes.reshape(grouped, (channels // group, group * batch, *size)), [1, 0, *range(2, rank)]
    attrs = {"strides": w.dilation, "dilations": w.stride, "pads": pads, "group": group}
    return builder.transpose(
        _first(call, builder.op("Conv", images, builder.transpose(dY, swap), **attrs), w.kernel), swap
    )


@writes("MaxPool", "AveragePool", channels_first=True)
def pool(call: ExportCall, X: OnnxValue) -> Results:
    """Versions of ONNX differ on `ceil_mode`, so the overhang becomes padding."""
    w, attrs = _window(call), window_attributes(call)
    counting = call.pick("count_include_pad") if call.op.type == "AveragePool" else {}
    if call.is_empty or X.dtype == np.float64 or not attrs or not _is_fixed(w.kernel) or max(w.dilation) > 1:
        return None
    ends, has_spare = w.pad_end, False
    if call.op._typed.keywords["ceil_mode"]:
        has_spare = not _is_fixed(w.size)
        ends = tuple(n + step - 1 for n, step in zip(ends, w.stride)) if has_spare else reached_pad_end(w)
        if any(counting.values()) and any(new > old for new, old in zip(ends, w.pad_end)):
            return None
        attrs["pads"] = w.pad_begin + ends
    if any(pad >= k for pad, k in zip(attrs.get("pads", ()), w.kernel * 2)):
        return None
    Y = call.onnx_op(X, **attrs, **counting)
    return _first(call, Y, w.output) if has_spare else Y


@writes("GlobalAveragePool", channels_first=True)
def global_average_pool(call: ExportCall, X: OnnxValue) -> Results:
    return call.onnx_op(X) if call.is_nonempty_float32 and len(call.shape) > 2 else None


@writes("GridSample", channels_first=True)
def grid_sample(call: ExportCall, X: OnnxValue, grid: OnnxValue) -> Results:
    is_usual = call.is_nonempty_float32 and call.attrs["mode"] != "cubic" and call.attrs["padding_mode"] != "reflection"
    return call.onnx_op(X, grid, **call.pick("mode", "padding_mode", "align_corners")) if is_usual else None


def _base_points(like: Blob, size: Shape, align_corners: bool, dtype: DType) -> Blob:
    """Gives the matrix [pixels, rank + 1] that holds each pixel's coordinates, x first, and then a 1."""

    def coordinates(axis: int, n: Dim) -> Blob:
        line = ops.Cast(2 * arange(like.net, n) - (n - 1), to=dtype) / maximum(n - align_corners, 1)
        return ops.Expand(with_axes(line, after=len(size) - axis), shape=(*size, 1))

    columns = ops.Concat(*[coordinates(*pair) for pair in enumerate(size)][::-1], axis=-1)
    return ops.Pad(reshaped(columns, (math.prod(size), len(size))), pads=(0, 0, 0, 1), value=1)


@writes("AffineGrid", "AffineGridGradient")
def affine_grid(call: ExportCall, given: OnnxValue) -> Results:
    """Writes these ops for symbolic sizes. Their compositions hold a table of the pixels, so they need fixed ones."""
    is_forward = call.op.type == "AffineGrid"
    batch, *size, rank = call.shape if is_forward else call.shapes[0]

    def product(x: Blob) -> Blob:
        base = _base_points(x, tuple(size), call.attrs["align_corners"], x.dtype)
        if is_forward:
            return reshaped(ops.MatMul(base, x, transpose_b=True), call.shape)
        return ops.MatMul(reshaped(x, (batch, base.shape[0], rank)), base, transpose_a=True)

    return None if _is_fixed(*size) else call.composed(product)


@writes("Resize", channels_first=True)
def resize(call: ExportCall, X: OnnxValue) -> Results:
    """A runtime places the samples in float32. Where that could pick another pixel, the composition gathers them."""
    attrs, old, new = call.attrs, call.shapes[0][2:], call.shape[2:]
    how, mode = attrs["coordinate_transformation_mode"], attrs["mode"]
    if not call.is_nonempty_float32 or len(old) != 2 or how.startswith("tf_") or attrs["roi"]:
        return None
    if attrs["scales"] and any(
        a * top != b * bottom for a, b, (top, bottom) in zip(old, new, map(as_ratio, attrs["scales"]))
    ):
        return None
    if mode == "nearest" and (
        how == "align_corners" or not all(b in (a, 2 * a, 4 * a, 8 * a) for a, b in zip(old, new))
    ):
        return None
    is_rare = mode == "cubic" or attrs["antialias"] or attrs["exclude_outside"]
    if is_rare and (_is_fixed(old, new) or mode == "nearest"):
        return None
    kept = call.pick("mode", "coordinate_transformation_mode", "nearest_mode", "cubic_coeff_a", "antialias")
    excludes = attrs["exclude_outside"] and (mode == "cubic" or attrs["antialias"])
    return call.onnx_op(X, None, None, call.sizes.vector(call.shape), exclude_outside=int(excludes), **kept)
