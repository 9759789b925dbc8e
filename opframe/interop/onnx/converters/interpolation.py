"""Resize with scales or a region that only a run knows.

The built-in op needs those as attributes, so this module computes the sample positions and weights with other ops.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from opframe.errors import FormatError, ShapeError
from opframe.graph.nodes import Blob
from opframe.interop.onnx.conversion import Element, NodeContext
from opframe.interop.onnx.converters.axes import resolved_axes
from opframe.interop.onnx.converters.sizes import as_blob, as_sizes, is_known
from opframe.ops.shorthands import cast, with_axes
from opframe.schema import catalog
from opframe.schema.attributes import Attrs
from opframe.schema.size import Dim
from opframe.schema.tensor import is_float

_POLICIES = {"not_larger": "Min", "not_smaller": "Max"}


def resized_at_run_time(
    node: NodeContext,
    X: Blob,
    given: Attrs,
    factors: Sequence[Element],
    lengths: Sequence[Element],
    box: Sequence[Element],
) -> Blob:
    """`factors`, `lengths` and `box` hold the elements of ONNX's scales, sizes and roi, and are empty if absent.

    A `nearest_mode` of `None` in `given` asks for the rounding of Upsample.
    """
    declared = catalog.by_key("Resize").attrs
    attrs = {name: attribute.default for name, attribute in declared.items()} | dict(given)
    for name in ("mode", "coordinate_transformation_mode", "nearest_mode"):
        if attrs[name] not in (None, *declared[name].choices):
            raise FormatError(f"Resize needs {name} to be one of {declared[name].choices}, but it is {attrs[name]!r}")
    axes = resolved_axes(attrs.get("axes", range(X.ndim)), X.ndim)
    if len(factors or lengths) != len(axes) or (box and len(box) != 2 * len(axes)):
        found = f"{len(factors or lengths)}, and {len(box)} in roi"
        raise ShapeError(f"Resize needs values for {len(axes)} axes, but has {found}")
    policy = "stretch" if factors else attrs.get("keep_aspect_ratio_policy", "stretch")
    boxes: Sequence[tuple[Element, Element]] = list(zip(box, box[len(axes) :])) if box else [(0, 1)] * len(axes)
    changes = [
        (axis, value, ends)
        for axis, value, ends in zip(axes, factors or lengths, boxes)
        if policy != "stretch"
        or not is_known([value, *ends])
        or (value, *ends) != (1 if factors else X.shape[axis], 0, 1)
    ]
    before = [as_blob(node, X.shape[axis], np.float32) for axis, _, _ in changes]
    scales, counts = _scales_and_counts(node, before, [value for _, value, _ in changes], bool(factors), policy)
    is_exact = is_float(X.dtype) or (attrs["mode"] == "nearest" and not box)
    Y, masks = X if is_exact else cast(X, np.promote_types(X.dtype, np.float32)), []
    real = np.float32 if attrs["mode"] == "nearest" else np.float64  # the file's own floats decide a tie
    for (axis, _, ends), scale, count in zip(changes, scales, as_sizes(node, counts)):
        size, scale, *region = (as_blob(node, item, real) for item in (X.shape[axis], scale, *ends))
        centres = _centres(node, attrs["coordinate_transformation_mode"], size, count, scale, region)
        Y = _sampled(node, Y, axis, centres, size, scale, attrs)
        if box:
            masks.append(with_axes(node.add("And", centres >= 0, centres <= size - 1), after=X.ndim - axis - 1))
    for inside in masks:
        Y = node.add("Where", inside, Y, attrs["extrapolation_value"])
    return Y if is_exact else cast(node.add("Round", Y), X.dtype)


def _scales_and_counts(
    node: NodeContext, before: Sequence[Blob], values: Sequence[Element], are_scales: bool, policy: str
) -> tuple[Sequence[Blob], Sequence[Element]]:
    reals = [as_blob(node, value, np.float32) for value in values]
    if are_scales:  # one that is not above 0 gives -1, which no size can be
        return reals, [node.add("Where", by > 0, cast(old * by, np.int64), -1) for old, by in zip(before, reals)]
    ratios = [new / old for new, old in zip(reals, before)]
    if policy == "stretch":
        return ratios, values
    if policy not in _POLICIES:
        raise FormatError(f"Resize cannot keep the aspect ratio by the policy {policy!r}")
    scale = functools.reduce(functools.partial(node.add, _POLICIES[policy]), ratios)
    return [scale] * len(before), [cast(old * scale + 0.5, np.int64) for old in before]


def _centres(node: NodeContext, how: str, size: Blob, length: Dim, scale: Blob, box: Sequence[Blob]) -> Blob:
    """Gives the position on the input of each output along one axis. `how` is the coordinate transformation mode."""
    outputs = node.add("Range", size.dtype.type(0), size.dtype.type(1), length=length)
    count = as_blob(node, length, size.dtype)
    if how == "asymmetric":
        return outputs / scale
    if how == "tf_half_pixel_for_nn":
        return (outputs + 0.5) / scale
    if how in ("align_corners", "tf_crop_and_resize"):
        spread = outputs * (size - 1) / node.add("Max", count - 1, 1)
        if how == "align_corners":
            return spread
        return node.add("Where", count > 1, spread, (size - 1) / 2) * (box[1] - box[0]) + box[0] * (size - 1)
    centres = (outputs + 0.5) / scale - 0.5
    if how == "pytorch_half_pixel":
        return node.add("Where", count > 1, centres, 0)
    return centres + (size - count / scale) / 2 if how == "half_pixel_symmetric" else centres


def _sampled(node: NodeContext, X: Blob, axis: int, centres: Blob, size: Blob, scale: Blob, attrs: Attrs) -> Blob:
    """Interpolates X along one axis at the positions `centres`."""

    def at(places: Blob) -> Blob:
        within = node.add("Max", node.add("Min", places, size - 1), 0)
        return node.add("Gather", X, cast(within, np.int64), axis=axis)

    if attrs["mode"] == "nearest":
        return at(_nearest(node, centres, scale, attrs["nearest_mode"]))
    reach: Dim = 1 if attrs["mode"] == "linear" else 2  # the taps on each side of a centre
    stretch: Any = 1
    if attrs["antialias"]:
        stretch = node.add("Min", scale, 1)
        (reach,) = as_sizes(node, [cast(-node.add("Floor", -reach / stretch), np.int64)])
    offsets = node.add("Range", as_blob(node, 1 - reach, np.float64), np.float64(1), length=2 * reach)
    places = node.add("Floor", centres) + with_axes(offsets, after=1)
    d, a = abs(places - centres) * stretch, attrs["cubic_coeff_a"]
    if attrs["mode"] == "linear":
        weights = node.add("Max", 1 - d, 0)
    else:
        far = node.add("Where", d < 2, a * (d - 1) * (d - 2) * (d - 2), 0)
        weights = node.add("Where", d <= 1, ((a + 2) * d - a - 3) * d * d + 1, far)
    if attrs["exclude_outside"]:
        weights = node.add("Where", node.add("And", places >= 0, places < size), weights, 0)
    total = node.add("ReduceSum", weights, axes=[0])
    shares = with_axes(cast(weights / node.add("Where", total == 0, 1, total), X.dtype), after=X.ndim - axis - 1)
    # On an axis that keeps its size, an infinity must not reach its neighbours through a weight of 0.
    return node.add("ReduceSum", node.add("Where", shares == 0, 0, at(places)) * shares, axes=[axis], keepdims=False)


def _nearest(node: NodeContext, centres: Blob, scale: Blob, rounding: str | None) -> Blob:
    if rounding is None:
        return node.add("Where", scale < 1, *(_nearest(node, centres, scale, how) for how in ("ceil", "floor")))
    shift = 0.5 if rounding.startswith("round") else 0
    if rounding in ("floor", "round_prefer_ceil"):
        return node.add("Floor", centres + shift)
    return -node.add("Floor", shift - centres)
