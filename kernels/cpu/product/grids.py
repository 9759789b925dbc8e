"""Grids. A grid is a table of several strided axes, which a task counts through in C order as if they were one.

The axes [(2, 100), (3, 1)], each a size and a stride, have the offsets 0, 1, 2, 100, 101 and 102.
"""

from collections.abc import Iterable

import numpy as np

from ...rules.axes import merge_contiguous
from ..native.frontend import inlined, outlined
from ..native.simd import convert, iota, store
from ..native.values import Pointer

OFFSET_LANES = 8


def merged(axes: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    """Returns the fewest axes, but at least one, that have the same offsets in the same order."""
    fewest = [(size, stride) for size, stride in merge_contiguous(axes)]
    return [(0, 1)] if any(size == 0 for size, _ in fewest) else fewest or [(1, 1)]


def grid(axes: Iterable[tuple[int, int]]) -> np.ndarray:
    """The table holds the number of merged axes, and then the size and stride of each from the innermost on."""
    fewest = merged(axes)
    return np.array([len(fewest), *(word for axis in reversed(fewest) for word in axis)], np.int64)


@inlined
def innermost_stride(axes: Pointer) -> int:
    return axes[2]


@outlined
def offset_at(axes: Pointer, index: int) -> int:
    offset = 0
    for axis in range(axes[0] - 1):
        size = axes[1 + 2 * axis]
        offset += index % size * axes[2 + 2 * axis]
        index //= size
    return offset + index * axes[2 * axes[0]]


@outlined
def list_offsets(axes: Pointer, first: int, count: int, offsets: Pointer) -> None:
    """Writes `count` offsets from the index `first` on. `offsets` needs room for OFFSET_LANES more."""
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
