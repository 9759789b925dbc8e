"""Converters for the ops that cut a tensor or grow it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opframe.errors import FormatError, ShapeError
from opframe.graph.nodes import Blob
from opframe.interop.onnx.conversion import Converted, Element, NodeContext, converts
from opframe.interop.onnx.converters.axes import resolved_axes
from opframe.interop.onnx.converters.shapes import steps_between
from opframe.interop.onnx.converters.sizes import (
    as_blob,
    as_sizes,
    element,
    elements,
    is_known,
    on_every_axis,
    sizes_of,
)
from opframe.ops.shorthands import cast
from opframe.schema.size import Dim, Size, at_least, maximum, minimum


@converts("Split")
def split(node: NodeContext, X: Blob, sizes: Blob | None = None) -> Converted:
    lengths, count = sizes_of(node, sizes, "split") or None, len(node.outputs)
    if (declared := len(lengths) if lengths else node.attrs.get("num_outputs", count)) != count:
        raise FormatError(f"Split makes {declared} parts, but has {count} outputs")
    return node.add_all("Split", X, split=lengths, num_outputs=None if lengths else count, **node.pick("axis"))


@converts("Slice")
def slice_of(
    node: NodeContext,
    X: Blob,
    starts: Blob | None = None,
    ends: Blob | None = None,
    axes: Blob | None = None,
    steps: Blob | None = None,
) -> Blob:
    first, last = elements(node, starts, "starts"), elements(node, ends, "ends")
    strides = (1,) * len(first) if steps is None else elements(node, steps)
    if axes is None or node.knows(axes):
        chosen = node.numbers(axes, "axes")
        chosen = resolved_axes(range(len(first)) if chosen is None else chosen, X.ndim)
    else:
        chosen, lists = range(X.ndim), zip((first, last, strides), (0, np.iinfo(np.int64).max, 1))
        first, last, strides = (on_every_axis(node, axes, X.ndim, items, default) for items, default in lists)
    if is_known([*first, *last]) and all(isinstance(step, int) for step in strides):
        return node.add("Slice", X, starts=first, ends=last, axes=chosen, steps=None if steps is None else strides)
    if not len(first) == len(last) == len(strides) == len(chosen):
        counts = f"{len(first)} starts, {len(last)} ends and {len(strides)} steps"
        raise ShapeError(f"Slice needs bounds for each of {len(chosen)} axes, but has {counts}")
    ranges = {}
    for axis, start, end, step in zip(chosen, first, last, strides):
        if is_known([start, end]) and isinstance(step, int):
            X = node.add("Slice", X, starts=[start], ends=[end], axes=[axis], steps=[step])
        else:
            ranges[axis] = _clamped_range(node, *(as_blob(node, item) for item in (X.shape[axis], start, end, step)))
    # As indices, a start and a step stay data, and only the count has to become a size.
    lengths = as_sizes(node, [count for _, _, count in ranges.values()])
    for (axis, (start, step, _)), length in zip(ranges.items(), lengths):
        X = node.add("Gather", X, node.add("Range", start, step, length=length), axis=axis)
    return X


def _clamped_range(node: NodeContext, size: Blob, start: Blob, end: Blob, step: Blob) -> tuple[Blob, Blob, Blob]:
    """Gives the first index, the step and the count of a slice whose bounds only a run knows."""

    def clamped(bound: Blob, low: Blob | int) -> Blob:
        return node.add("Min", node.add("Max", node.add("Where", bound < 0, bound + size, bound), low), size + back)

    back = -cast(step < 0, np.int64)
    first = clamped(start, 0)
    return first, step, steps_between(node, first, clamped(end, back), step)


@converts("Pad")
def pad(
    node: NodeContext, X: Blob, pads: Blob | None = None, value: Blob | None = None, axes: Blob | None = None
) -> Blob:
    given = _widths(node, X, elements(node, pads, "pads"), axes)
    if is_known(given):
        widths, growth, crops = given, [maximum(x, 0) for x in given], [minimum(x, 0) for x in given]
    else:  # a size is never negative, so each width is the difference of two
        parts = [
            node.add("Max", x, 0) if isinstance(x, Blob) else maximum(x, 0) for x in (*given, *(-x for x in given))
        ]
        sizes = as_sizes(node, parts)
        growth, crops = list(sizes[: len(given)]), [-size for size in sizes[len(given) :]]
        widths = [up + down for up, down in zip(growth, crops)]
    if node.attrs.get("mode", "constant") != "constant":
        return node.add("Pad", X, pads=widths, mode=node.attrs["mode"])
    fill = node.attrs.get("value", 0) if value is None or 0 in value.shape else element(node, value)
    is_within = all(at_least(size + begin + end, 0) for size, begin, end in zip(X.shape, crops, crops[X.ndim :]))
    if any(width != 0 for width in growth) and any(width != 0 for width in crops) and not is_within:
        # A crop may reach past the data, into what the other end grows.
        return node.add("Pad", _filled_around(node, X, growth, fill), pads=crops)
    return _filled_around(node, X, widths, fill)


def _widths(node: NodeContext, X: Blob, given: Sequence[Element], axes: Blob | None) -> list[Any]:
    """Gives the pads of every axis: all the begins, and then all the ends."""
    if axes is not None and not node.knows(axes):
        halves = given[: len(given) // 2], given[len(given) // 2 :]
        return [width for half in halves for width in on_every_axis(node, axes, X.ndim, half, 0)]
    chosen = resolved_axes(range(X.ndim) if axes is None else node.numbers(axes), X.ndim)
    if len(given) != 2 * len(chosen):
        raise ShapeError(f"Pad needs a begin and an end for each of {len(chosen)} axes, but pads = {given}")
    widths: list[Element] = [0] * (2 * X.ndim)
    for axis, begin, end in zip(chosen, given, given[len(chosen) :]):
        widths[axis], widths[X.ndim + axis] = begin, end
    return widths


def _filled_around(node: NodeContext, X: Blob, pads: Sequence[Dim], fill: Element) -> Blob:
    if isinstance(fill, float) or (not isinstance(fill, Blob | Size) and float(fill) == fill):
        return node.add("Pad", X, pads=pads, value=float(fill))
    # The op's float attribute holds neither a tensor nor every integer.
    inside = node.add("Pad", node.add("Expand", np.True_, shape=X.shape), pads=pads)
    return node.add("Where", inside, node.add("Pad", X, pads=pads), as_blob(node, fill, X.dtype))
