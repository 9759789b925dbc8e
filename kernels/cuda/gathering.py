"""Gather and its gradient, on arrays seen as (outer, picked axis, row). An index out of range touches nothing."""

import math
from typing import Any

import numpy as np

from opframe.runtime.call import Call
from opframe.runtime.registry import planner

from .copying import bits, clear_step
from .indexing import Access, Walk, merged, packed, walk_of, widened
from .language import blocks_for, convert, index, items, where
from .launch import Buffer, Extent, Program, Step


def _picked(indices: Any, pick: Any, size: Any) -> tuple[Any, Any]:
    given, limit = convert(indices.load(pick), np.int64), convert(size, np.int64)
    at = where(given < 0, given + limit, given)
    return index(at), (at >= 0) & (at < limit)


def _gather(x: Any, y: Any, indices: Any, points: Walk, size: Any, row: Any, extent: None, *, run: int) -> None:
    for item in items(points.total):
        (start,), (written,), (pick,) = points.at(item)
        at, ok = _picked(indices, pick, size)
        y.store_run(written, run, x.load_run(start + at * row, run, ok))


def _scatter(dx: Any, dy: Any, indices: Any, points: Walk, size: Any, row: Any, extent: None) -> None:
    for item in items(points.total):
        (start,), (read,), (pick,) = points.at(item)
        at, ok = _picked(indices, pick, size)
        dx.combine("Add", start + at * row, dy.load(read), ok)


def _arguments(call: Call, shape: tuple[int, ...], whole: Buffer, picks: Buffer, most: int) -> tuple[Any, int]:
    """What both kernels take, and how many elements they may move at once."""
    axis, indices = call.attrs["axis"], Buffer(1, call.inputs[1].dtype)
    size, row = shape[axis], math.prod(shape[axis + 1 :])
    sizes: dict[Any, int] = {"outer": math.prod(shape[:axis]), "pick": call.inputs[1].size, "row": row}
    accesses = [
        Access(whole, {"outer": size * row, "row": 1}),
        Access(picks, packed(sizes, sizes)),
        Access(indices, {"pick": 1}),
    ]
    axes, run = widened(merged(sizes, sizes, accesses), accesses, math.gcd(most, row), broadcasts=True)
    return (whole, picks, indices, walk_of(axes), size, row, Extent(size * row)), run


@planner("Gather", device="cuda")
def plan_gather(call: Call) -> Program:
    x, (y,) = call.inputs[0], call.outputs

    def steps(alignment: int) -> list[Step]:
        most = max(alignment // x.dtype.itemsize, 1)
        arguments, run = _arguments(call, x.shape, bits(0, x.dtype), bits(2, x.dtype), most)
        return [Step(_gather, blocks_for(y.size // run), *arguments, run=run)]

    return Program(steps)


@planner("GatherGradient", device="cuda")
def plan_gather_gradient(call: Call) -> Program:
    dy, (dx,) = call.inputs[0], call.outputs
    arguments, _ = _arguments(call, dx.shape, Buffer(3, dx.dtype), Buffer(0, dx.dtype), 1)
    scatter = Step(_scatter, blocks_for(dy.size), *arguments)
    return Program(lambda alignment: [clear_step(3, dx.dtype, dx.size, alignment), scatter])
