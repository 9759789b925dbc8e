"""Index arithmetic that shape rules and kernels share: the elements of a slice, and the heads of Attention."""

from collections.abc import Sequence
from typing import Any

from opframe.errors import ShapeError
from opframe.schema.attributes import Attrs
from opframe.schema.size import Dim, Size, at_least, maximum, minimum
from opframe.schema.tensor import c_strides

_ENDLESS = 2**62  # exporters write "to the end" as the largest integer
_PAST_ANY_MEMORY = 2**44  # no axis is this long, so a larger step takes at most one element


def _from_start(index: Dim, size: Dim) -> Dim:
    """Count a slice's start or end from the start of its axis, without clamping it.

    A symbolic index may turn out to be negative, so the result then holds the test as arithmetic.
    """
    if isinstance(index, int):
        if abs(index) >= _ENDLESS:
            return size if index > 0 else -1
        return index + size if index < 0 else index
    if at_least(index, size - 1):  # then it is negative only where the size is 0
        return index
    is_negative = minimum(maximum(-index, 0), 1)
    return index + size * is_negative


def slice_ranges(shape: Sequence[Dim], attrs: Attrs) -> list[tuple[Any, int, Any]]:
    """Give the start, the step and the count of a Slice on every axis. Bounds are clamped, as in ONNX.

    For the shape (4, 10), the slice `[:, 1:99:3]` gives `[(0, 1, 4), (1, 3, 3)]`.
    """
    starts, ends = attrs["starts"], attrs["ends"]
    axes = range(len(starts)) if attrs["axes"] is None else attrs["axes"]
    steps = (1,) * len(starts) if attrs["steps"] is None else attrs["steps"]
    if not len(starts) == len(ends) == len(axes) == len(steps) <= len(shape) or 0 in steps:
        raise ShapeError(
            f"needs a start, an end and a step other than 0 for each sliced axis of {len(shape)}, but "
            f"starts = {starts}, ends = {ends}, axes = {tuple(axes)} and steps = {steps}"
        )
    ranges: list[tuple[Dim, int, Dim]] = [(0, 1, size) for size in shape]
    for axis, start, end, step in zip(axes, starts, ends, steps):
        size = shape[axis]
        start, stop = _from_start(start, size), _from_start(end, size)
        # A clamp that only an empty slice would need is left out, which keeps symbolic counts short.
        if step > 0:
            first = maximum(start, 0)
            span = (stop if at_least(size, end) else minimum(stop, size)) - first
        else:
            first = minimum(maximum(start, 0), size - 1)
            span = first - maximum(stop, -1)
        count = maximum((span + abs(step) - 1) // abs(step), 0)
        # With one element or none the step does not matter, and a huge one would overflow a stride.
        is_single = count in (0, 1) or (isinstance(count, Size) and abs(step) > _PAST_ANY_MEMORY)
        ranges[axis] = (0 if count == 0 else first, 1 if is_single else step, count)
    return ranges


def sliced_view(attrs: Attrs, shape: Sequence[int], strides: Sequence[int]) -> tuple[list[int], int]:
    """Give the strides and the offset, in elements, of a slice of an array."""
    ranges = slice_ranges(shape, attrs)
    offset = sum(start * stride for (start, _, _), stride in zip(ranges, strides))
    return [step * stride for (_, step, _), stride in zip(ranges, strides)], offset


def by_heads(shape: Sequence[Any], heads: Any, strides: Sequence[Any] = ()) -> tuple[tuple[Dim, ...], tuple[Dim, ...]]:
    """Give the shape and the strides of a tensor of Attention, seen as [batch, head, position, feature].

    A tensor of rank 4 has those axes already. One of rank 3 is [batch, position, heads * features].
    """
    strides = strides or c_strides(shape)
    if len(shape) == 4:
        return tuple(shape), tuple(strides)
    batch, length, joined = shape
    return (batch, heads, length, joined // heads), (strides[0], joined // heads, strides[1], 1)
