"""Which elements a slice takes; shape rules and kernels agree through this."""

from collections.abc import Mapping, Sequence
from typing import Any

from opframe.errors import ShapeError
from opframe.schema.size import Dim, at_least, maximum, minimum

_ENDLESS = 2**62  # exporters write "to the end" as the largest integer


def _position(index: Dim, size: Dim, low: Dim, high: Dim) -> Dim:
    if isinstance(index, int) and abs(index) >= _ENDLESS:
        return high if index > 0 else low
    if at_least(index, 0) is False:
        return minimum(maximum(index + size, low), high) if high != size else maximum(index + size, low)
    return minimum(index, high)


def slice_ranges(shape: Sequence[Dim], attrs: Mapping[str, Any]) -> list[tuple[Any, int, Any]]:
    """The start, step and count on every axis. Out-of-range bounds are clamped, as in ONNX."""
    starts, ends = attrs["starts"], attrs["ends"]
    axes = range(len(starts)) if attrs["axes"] is None else attrs["axes"]
    steps = (1,) * len(starts) if attrs["steps"] is None else attrs["steps"]
    if not len(starts) == len(ends) == len(axes) == len(steps) <= len(shape) or 0 in steps:
        raise ShapeError(
            f"needs a start, an end and a step other than 0 for each sliced axis of {len(shape)}, but "
            f"starts = {starts}, ends = {ends}, axes = {tuple(axes)} and steps = {steps}"
        )
    ranges: list[tuple[Any, int, Any]] = [(0, 1, size) for size in shape]
    for axis, start, end, step in zip(axes, starts, ends, steps):
        size = shape[axis]
        if step > 0:
            first = _position(start, size, 0, size)
            span = _position(end, size, 0, size) - first
        else:
            first = minimum(_position(start, size, 0, size - 1), size - 1)
            span = first - _position(end, size, -1, size - 1)
        count = maximum((span + abs(step) - 1) // abs(step), 0)
        # With one element or none the step is moot, and a huge one would overflow a stride.
        ranges[axis] = (0 if count == 0 else first, 1 if count in (0, 1) else step, count)
    return ranges


def sliced_view(attrs: Mapping[str, Any], shape: Sequence[int], strides: Sequence[int]) -> tuple[list[int], int]:
    """The strides and the offset of a slice of an array."""
    ranges = slice_ranges(shape, attrs)
    offset = sum(start * stride for (start, _, _), stride in zip(ranges, strides))
    return [step * stride for (_, step, _), stride in zip(ranges, strides)], offset
