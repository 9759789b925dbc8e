"""Gather, on arrays seen as (outer, picked axis, row). It moves bits, 16 bytes at a time whatever the dtype."""

import math
from collections.abc import Hashable

import numpy as np

from opframe.runtime.call import Call
from opframe.runtime.registry import planner

from .copying import bits
from .indexing import Access, IndexSpace, merged, packed, walk_of, widened
from .language import Pointer, Scalar, blocks_for, convert, index, items, where
from .launch import Buffer, Extent, GridStep, Program


def _gather(
    x: Pointer, y: Pointer, indices: Pointer, points: IndexSpace, size: Scalar, row: Scalar, extent: None, *, run: int
) -> None:
    """An index out of range gives zeros."""
    for item in items(points.total):
        (start,), (written,), (pick,) = points.at(item)
        given, limit = convert(indices.load(pick), np.int64), convert(size, np.int64)
        at = where(given < 0, given + limit, given)
        y.store_run(written, run, x.load_run(start + index(at) * row, run, (at >= 0) & (at < limit)))


@planner("Gather", device="cuda")
def plan_gather(call: Call) -> Program:
    ((shape, dtype), indices), axis = call.inputs, call.attrs["axis"]
    size, row = shape[axis], math.prod(shape[axis + 1 :])
    sizes: dict[Hashable, int] = {"outer": math.prod(shape[:axis]), "pick": indices.size, "row": row}
    x, y, picks = bits(0, dtype), bits(2, dtype), Buffer(1, indices.dtype)
    accesses = [Access(x, {"outer": size * row, "row": 1}), Access(y, packed(sizes, sizes)), Access(picks, {"pick": 1})]

    def steps(alignment: int) -> list[GridStep]:
        most = math.gcd(max(alignment // dtype.itemsize, 1), row)
        axes, run = widened(merged(sizes, sizes, accesses), accesses, most, broadcasts=True)
        points = walk_of(axes)
        return [
            GridStep(_gather, blocks_for(points.total), x, y, picks, points, size, row, Extent(size * row), run=run)
        ]

    return Program(steps)
