"""Merging the axes of a strided walk, so that a kernel has fewer and longer loops."""

from collections.abc import Iterable


def merge_contiguous(axes: Iterable[tuple[int, ...]]) -> list[tuple[int, ...]]:
    """Drop the axes of size 1, and join the neighbours that lie together in every array.

    Each axis is its size and then its stride in each array, outermost first. The sizes (2, 3, 4), at the strides
    (12, 4, 1) in one array and (1, 8, 2) in another, become `[(2, 12, 1), (12, 1, 2)]`.
    """
    merged: list[tuple[int, ...]] = []
    for axis in axes:
        if (size := axis[0]) == 1:
            continue
        if merged and merged[-1][1:] == tuple([size * stride for stride in axis[1:]]):
            merged[-1] = (merged[-1][0] * size, *axis[1:])
        else:
            merged.append(axis)
    return merged
