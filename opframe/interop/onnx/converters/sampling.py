"""Converters for the ops that resample an image."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from opframe.errors import FormatError, ShapeError
from opframe.graph.nodes import Blob
from opframe.interop.onnx.conversion import Element, NodeContext, converts
from opframe.interop.onnx.converters.axes import resolved_axes
from opframe.interop.onnx.converters.interpolation import resized_at_run_time
from opframe.interop.onnx.converters.sizes import elements, sizes_of
from opframe.interop.onnx.scaling import scaled_size
from opframe.ops.resizing import as_ratio
from opframe.ops.shorthands import cast, reshaped
from opframe.schema.attributes import Attrs
from opframe.schema.size import Dim
from opframe.schema.tensor import is_float

_OLD_MODES = {"bilinear": "linear", "bicubic": "cubic"}


@converts("AffineGrid")
def affine_grid(node: NodeContext, theta: Blob, size: Blob) -> Blob:
    return node.add("AffineGrid", theta, size=sizes_of(node, size), **node.attrs)


@converts("GridSample")
def grid_sample(node: NodeContext, X: Blob, grid: Blob) -> Blob:
    mode = node.attrs.get("mode", "linear")
    return node.add("GridSample", X, cast(grid, X.dtype), **node.attrs | {"mode": _OLD_MODES.get(mode, mode)})


@converts("Upsample")
def upsample(node: NodeContext, X: Blob, scales: Blob) -> Blob:
    mode = node.attrs.get("mode", "nearest")
    attrs = {"mode": _OLD_MODES.get(mode, mode), "coordinate_transformation_mode": "asymmetric"}
    if not _are_numbers(factors := elements(node, scales)):
        return resized_at_run_time(node, X, attrs | {"nearest_mode": None}, factors, (), ())
    if mode == "nearest" and min(factors, default=1) < 1:  # it rounds up on an axis that shrinks, and else down
        X = _resize(node, X, attrs | {"nearest_mode": "ceil"}, [min(factor, 1) for factor in factors])
        if max(factors := [max(factor, 1) for factor in factors]) == 1:
            return X
    return _resize(node, X, attrs | {"nearest_mode": "floor"}, factors)


@converts("Resize")
def resize(node: NodeContext, X: Blob, *inputs: Blob) -> Blob:
    if node.opset < 11:
        return upsample(node, X, *inputs)
    roi, scales, sizes = [None if blob is None or 0 in blob.shape else blob for blob in (*inputs, None, None, None)][:3]
    crops = node.attrs.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    if (scales is None) == (sizes is None):
        raise FormatError("Resize needs either scales or sizes")
    factors, box = elements(node, scales), elements(node, roi if crops else None)
    if node.attrs.get("keep_aspect_ratio_policy", "stretch") == "stretch" or sizes is None:
        lengths, deciding = sizes_of(node, sizes), factors or ()
    else:  # the sizes give a scale
        lengths = elements(node, sizes)
        deciding = (*lengths, *(X.shape[axis] for axis in resolved_axes(node.attrs.get("axes", range(X.ndim)), X.ndim)))
    if _are_numbers([*deciding, *(box or ())]):
        return _resize(node, X, node.attrs, factors, lengths, box)
    return resized_at_run_time(node, X, node.attrs, factors or (), lengths or (), box or ())


def _are_numbers(items: Sequence[Element]) -> bool:
    return all(isinstance(item, int | float) for item in items)


def _scaled_length(node: NodeContext, old: Dim, factor: float) -> Dim:
    try:
        return scaled_size(old, factor, np.dtype(np.float32))
    except ShapeError:  # the expression repeats the old size for each bit of a float
        return scaled_size(node.values.shortened(old, longest=0), factor, np.dtype(np.float32))


def _scaled_lengths(node: NodeContext, before: Sequence[Dim], factors: Sequence[float]) -> list[Dim] | None:
    """Gives the output sizes as float32 computes them, or `None` if the op finds the same from the factors."""
    if not all(0 < factor < math.inf for factor in factors):  # the op refuses them
        return None
    lengths = [_scaled_length(node, old, factor) for old, factor in zip(before, factors)]
    if lengths == [old * a // b for old, (a, b) in zip(before, map(as_ratio, factors))]:
        return None
    return [node.values.shortened(length) for length in lengths]


def _resize(
    node: NodeContext,
    X: Blob,
    given: Attrs,
    factors: Sequence[float] | None,
    lengths: Any = None,
    box: Sequence[float] | None = None,
) -> Blob:
    attrs = dict(given)
    if not is_float(X.dtype) and (attrs.get("mode", "nearest") != "nearest" or box):  # the op does these on floats
        real = cast(X, np.promote_types(X.dtype, np.float32))
        return cast(node.add("Round", _resize(node, real, attrs, factors, lengths, box)), X.dtype)
    axes = resolved_axes(attrs.pop("axes", range(X.ndim)), X.ndim)
    policy, before = attrs.pop("keep_aspect_ratio_policy", "stretch"), [X.shape[axis] for axis in axes]
    if len(factors or lengths or ()) != len(axes) or (box and len(box) != 2 * len(axes)):
        raise ShapeError(f"Resize needs values for {len(axes)} axes, but has {factors or lengths} and roi = {box}")
    if lengths and policy != "stretch":
        if policy not in ("not_larger", "not_smaller") or 0 in before:
            raise ShapeError(f"Resize cannot keep the aspect ratio of {X.type} by the policy {policy!r}")
        factor = (min if policy == "not_larger" else max)(new / old for new, old in zip(lengths, before))
        factors, lengths = [factor] * len(axes), [math.floor(factor * old + 0.5) for old in before]
    elif factors:
        lengths = _scaled_lengths(node, before, factors)

    def on_every_axis(values: Sequence[Dim | float] | None, untouched: Sequence[Dim]) -> list[Dim | float]:
        by_axis = dict(zip(axes, values or ()))
        return [by_axis.get(axis, other) for axis, other in enumerate(untouched)]

    ones, zeros = [1] * X.ndim, [0] * X.ndim
    by_scale, by_size = on_every_axis(factors, ones), on_every_axis(lengths, X.shape)
    starts, ends = on_every_axis(box, zeros), on_every_axis(box[len(axes) :] if box else None, ones)
    # The op leaves the batch and the channels alone; where ONNX does not, every axis becomes a spatial one.
    leading = [by_scale[:2], by_size[:2], starts[:2], ends[:2]]
    kept = 2 if X.ndim > 2 and leading == [[1, 1], list(X.shape[:2]), [0, 0], [1, 1]] else 0
    attrs |= {"scales": factors and by_scale[kept:], "sizes": lengths and by_size[kept:]}
    attrs["roi"] = box and starts[kept:] + ends[kept:]
    Y = node.add("Resize", X if kept else reshaped(X, (1, 1, *X.shape)), **attrs)
    return Y if kept else reshaped(Y, Y.shape[2:])
