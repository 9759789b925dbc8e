"""Gather, on arrays seen as (outer, picked axis, row).

Gather has a rule too. This kernel moves bits, so it also takes complex numbers, and 16 bytes at a time of any dtype.
"""

import math
from collections.abc import Hashable

import numpy as np

from opframe.runtime.call import Call
from opframe.runtime.registry import planner

from .copying import bits
from .indexing import Addressing, IndexSpace, contiguous_strides, index_space, merge_axes, vectorize
from .language import Pointer, Scalar, blocks_for, convert, index, items, where
from .launch import ArraySlot, GridProgram, GridStep, IndexBound


def _gather(
    x: Pointer, y: Pointer, indices: Pointer, points: IndexSpace, size: Scalar, row: Scalar, bound: None, *, lanes: int
) -> None:
    """An index out of range gives zeros."""
    for item in items(points.total):
        (start,), (written,), (pick,) = points.at(item)
        given, limit = convert(indices.load(pick), np.int64), convert(size, np.int64)
        at = where(given < 0, given + limit, given)
        y.store_bits(written, lanes, x.load_bits(start + index(at) * row, lanes, (at >= 0) & (at < limit)))


@planner("Gather", device="cuda")
def plan_gather(call: Call) -> GridProgram:
    ((shape, dtype), indices), axis = call.inputs, call.attrs["axis"]
    size, row = shape[axis], math.prod(shape[axis + 1 :])
    sizes: dict[Hashable, int] = {"outer": math.prod(shape[:axis]), "pick": indices.size, "row": row}
    x, y, picks = bits(0, dtype), bits(2, dtype), ArraySlot(1, indices.dtype)
    arrays = [
        Addressing(x, {"outer": size * row, "row": 1}),
        Addressing(y, contiguous_strides(sizes, sizes)),
        Addressing(picks, {"pick": 1}),
    ]

    def steps(alignment: int) -> list[GridStep]:
        most = math.gcd(max(alignment // dtype.itemsize, 1), row)
        axes, lanes = vectorize(merge_axes(sizes, sizes, arrays), arrays, most, broadcasts=True)
        points = index_space(axes)
        return [
            GridStep(
                _gather, blocks_for(points.total), x, y, picks, points, size, row, IndexBound(size * row), lanes=lanes
            )
        ]

    return GridProgram(steps)
