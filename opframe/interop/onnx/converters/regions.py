"""Converters for the ops that sample an image at positions given by a tensor: RoiAlign, MaxRoiPool and DeformConv.

Each becomes a Gather and a reduction, which fuse into one loop.
"""

import math

import numpy as np

from opframe.errors import FormatError, ShapeError
from opframe.graph.nodes import Blob
from opframe.interop.onnx.conversion import NodeContext, converts
from opframe.interop.onnx.converters.halves import rounded_once
from opframe.interop.onnx.converters.windows import window_attrs
from opframe.ops import built_in as ops
from opframe.ops.control import as_size
from opframe.ops.shorthands import cast, moved, reshaped, with_axes
from opframe.schema import catalog
from opframe.schema.inference import infer
from opframe.schema.size import Dim

MOST_SAMPLES = 4096  # along one axis of a bin of RoiAlign


def _neighbours(position: Blob, size: Dim) -> tuple[Blob, Blob]:
    """Gives the two pixels around each position and their weights, along a new last axis. One outside weighs 0."""
    below = with_axes(ops.Floor(position), after=1)
    pixel, fraction = below + np.array([0, 1], position.dtype), with_axes(position, after=1) - below
    weight = ops.Where(np.array([True, False]), 1 - fraction, fraction)
    is_inside = ops.And(pixel >= 0, pixel < size)
    return cast(ops.Where(is_inside, pixel, 0), np.int64), ops.Where(is_inside, weight, 0)


def _check_image(node: NodeContext, X: Blob, boxes: Blob, width: int) -> None:
    if X.ndim != 4 or boxes.ndim != 2 or boxes.shape[1] != width:
        raise ShapeError(f"{node.type} needs images of rank 4 and boxes of {width} numbers, but has {X} and {boxes}")


@converts("RoiAlign")
@rounded_once
def roi_align(node: NodeContext, X: Blob, boxes: Blob, images: Blob) -> Blob:
    _check_image(node, X, boxes, 4)
    attrs, (batch, channels, height, width) = node.attrs, X.shape
    mode = node.choice("coordinate_transformation_mode", "half_pixel", "output_half_pixel")
    is_centred = node.opset >= 16 and mode == "half_pixel"
    corners = boxes * attrs.get("spatial_scale", 1) - 0.5 * is_centred

    def samples_along(side: int, bins: int, size: Dim) -> tuple[Blob, ...]:
        """Gives pixels and weights as [box, bin, sample, 2], whether a box takes each sample, and how many it takes."""
        start, end = (with_axes(ops.Gather(corners, k, axis=1), after=2) for k in (side, side + 2))
        step = (end - start if is_centred else ops.Max(end - start, 1)) / bins
        if (most := attrs.get("sampling_ratio", 0)) > 0:
            count = node.full(step.shape, most, X.dtype)
        else:
            count = ops.Clip(ops.Ceil(step), 0, MOST_SAMPLES)
            most = as_size(ops.Max(ops.ReduceMax(cast(count, np.int64), keepdims=False), 1))
        samples = node.arange(most, X.dtype)
        at = start + with_axes(node.arange(bins, X.dtype), after=1) * step + (samples + 0.5) * step / ops.Max(count, 1)
        is_taken, is_near = samples < count, ops.And(at >= -1, at <= size)
        pixel, weight = _neighbours(ops.Where(ops.And(is_taken, is_near), ops.Clip(at, 0, size - 1), -2), size)
        return pixel, weight, with_axes(is_taken, after=1), with_axes(count, after=1)

    down = [with_axes(x, after=4) for x in samples_along(1, attrs.get("output_height", 1), height)]
    across = samples_along(0, attrs.get("output_width", 1), width)
    across = tuple(reshaped(x, (x.shape[0], 1, 1, 1, *x.shape[1:], 1)) for x in across)
    image = with_axes(ops.Gather(node.arange(batch), images), after=7)
    places = (image * height + down[0]) * width + across[0]
    pixels = ops.Gather(
        reshaped(moved(X, 1, -1), (batch * height * width, channels)), reshaped(places, places.shape[:-1])
    )
    count, summed = down[3] * across[3], {"axes": (2, 3, 5, 6), "keepdims": False}
    if node.choice("mode", "avg", "max") == "avg":
        return moved(ops.ReduceSum(pixels * (down[1] * across[1] / ops.Max(count, 1)), **summed), -1, 1)
    terms = ops.Where(ops.Or(ops.And(down[2], across[2]), count < 1), pixels * (down[1] * across[1]), -math.inf)
    return moved(ops.ReduceMax(terms, **summed), -1, 1)


@converts("MaxRoiPool")
@rounded_once
def max_roi_pool(node: NodeContext, X: Blob, boxes: Blob) -> Blob:
    _check_image(node, X, boxes, 5)
    if len(shape := node.attrs["pooled_shape"]) != 2:
        raise FormatError(f"MaxRoiPool needs a height and a width, but pooled_shape = {shape}")
    scaled = boxes * node.attrs.get("spatial_scale", 1)
    corners = ops.Sign(scaled) * ops.Floor(abs(scaled) + 0.5)

    def bins_along(side: int, bins: int, size: Dim) -> tuple[Blob, Blob]:
        """Gives the pixels of each bin as [box, bin, pixel], padded with the last one, and whether the bin has any."""
        start, end = (with_axes(ops.Gather(corners, k, axis=1), after=2) for k in (side, side + 2))
        step, number = ops.Max(end - start + 1, 1) / bins, with_axes(node.arange(bins, X.dtype), after=1)
        ends = start + ops.Floor(number * step), start + ops.Ceil((number + 1) * step)
        first, stop = (cast(ops.Clip(x, 0, size), np.int64) for x in ends)
        longest = as_size(ops.Max(ops.ReduceMax(stop - first, keepdims=False), 1))
        return ops.Max(ops.Min(first + node.arange(longest), stop - 1), 0), first < stop

    (rows, has_rows), (columns, has_columns) = bins_along(2, shape[0], X.shape[2]), bins_along(1, shape[1], X.shape[3])
    image = ops.Gather(node.arange(X.shape[0]), cast(ops.Gather(boxes, 0, axis=1), np.int64))
    lines = with_axes(with_axes(image, after=2) * X.shape[2] + rows, after=2)
    places = lines * X.shape[3] + reshaped(columns, (columns.shape[0], 1, 1, *columns.shape[1:]))
    pixels = ops.Gather(reshaped(moved(X, 1, -1), (X.shape[0] * X.shape[2] * X.shape[3], X.shape[1])), places)
    is_filled = with_axes(ops.And(has_rows, moved(has_columns, 1, 2)), after=1)
    return moved(ops.Where(is_filled, ops.ReduceMax(pixels, axes=(2, 4), keepdims=False), 0), -1, 1)


@converts("DeformConv")
@rounded_once
def deformable_conv(
    node: NodeContext, X: Blob, W: Blob, offset: Blob, bias: Blob | None = None, mask: Blob | None = None
) -> Blob:
    plain = infer(catalog.by_key("Conv"), [X.type, W.type], window_attrs(node) | node.pick("group"))
    window, group, fields = plain.window, plain.attrs["group"], node.attrs.get("offset_group", 1)
    assert window is not None
    (batch, channels, *sizes), taps, points = X.shape, math.prod(window.kernel), math.prod(window.output)
    shifts = reshaped(offset, (batch, fields, taps, len(sizes), points))
    # Both gain an axis of two neighbours for each spatial one.
    places = with_axes(reshaped(node.arange(batch * fields), (batch, fields)), after=2)
    weights = node.constant(1, X.dtype) if mask is None else reshaped(mask, (batch, fields, taps, points))
    tap, point = with_axes(node.arange(taps), after=1), node.arange(points)
    for axis, size in enumerate(sizes):
        own_tap = ops.Mod(tap / math.prod(window.kernel[axis + 1 :]), window.kernel[axis])
        own_point = ops.Mod(point / math.prod(window.output[axis + 1 :]), window.output[axis])
        usual = own_point * window.stride[axis] + own_tap * window.dilation[axis] - window.pad_begin[axis]
        pixel, weight = _neighbours(
            with_axes(cast(usual, X.dtype) + ops.Gather(shifts, axis, axis=3), after=axis), size
        )
        places, weights = with_axes(places, after=1) * size + pixel, with_axes(weights, after=1) * weight
    planes = moved(reshaped(X, (batch * fields, channels // fields, math.prod(sizes))), 1, 2)
    pixels = ops.Gather(reshaped(planes, (batch * fields * math.prod(sizes), channels // fields)), places)
    columns = ops.ReduceSum(pixels * with_axes(weights, after=1), axes=range(4, 4 + len(sizes)), keepdims=False)
    columns = reshaped(ops.Transpose(columns, axes=(0, 3, 2, 1, 4)), (batch, points, taps, group, channels // group))
    filters = reshaped(W, (group, W.shape[0] // group, channels // group, taps))
    Y = reshaped(ops.Einsum(columns, filters, equation="nptgc,gmct->ngmp"), plain.outputs[0].shape)
    return Y if bias is None else Y + with_axes(bias, after=len(sizes))
