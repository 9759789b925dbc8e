"""Several strided axes that a task counts through as one."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from ..native.frontend import inlined, outlined
from ..native.simd import convert, iota, store

OFFSET_LANES = 8


def merged(axes: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    """Axes of (size, stride), as few as list the same offsets in the same order. There is at least one."""
    result: list[tuple[int, int]] = []
    for size, stride in axes:
        if size == 0:
            return [(0, 1)]
        if result and result[-1][1] == size * stride:
            result[-1] = (result[-1][0] * size, stride)
        elif size > 1:
            result.append((size, stride))
    return result or [(1, 1)]


def grid(axes: Iterable[tuple[int, int]]) -> np.ndarray:
    """Axes of (size, stride) for `offset_at`: their number, then the pairs from the innermost on."""
    fewest = merged(axes)
    return np.array([len(fewest), *(word for axis in reversed(fewest) for word in axis)], np.int64)


@inlined
def innermost_stride(axes: Any) -> int:
    return axes[2]


@outlined
def offset_at(axes: Any, index: int) -> int:
    offset = 0
    for axis in range(axes[0] - 1):
        size = axes[1 + 2 * axis]
        offset += index % size * axes[2 + 2 * axis]
        index //= size
    return offset + index * axes[2 * axes[0]]


@outlined
def list_offsets(axes: Any, first: int, count: int, offsets: Any) -> None:
    """`offsets` needs OFFSET_LANES of slack."""
    size, stride = axes[1], innermost_stride(axes)
    ramp = convert(iota(OFFSET_LANES), np.int64) * stride
    done = 0
    while done < count:
        values = ramp + offset_at(axes, first + done)
        length = min(size - (first + done) % size, count - done)
        for at in range(done, done + length, OFFSET_LANES):
            store(offsets + at, values)
            values += OFFSET_LANES * stride
        done += length
