"""Gather and its gradient, on arrays seen as (outer, picked axis, row)."""

import functools
import math
from typing import Any

import numpy as np

from opframe.runtime.call import Call
from opframe.runtime.registry import planner

from .copying.runs import clear_run, copy_run, run_adder
from .native import host
from .native.simd import pointer_to
from .native.tasks import Buffer, Step, Task, task
from .native.threads import Program


@task
def _gather(begin: int, end: int, x: Any, indices: Any, y: Any, size: int, count: int, row: int) -> None:
    outer, pick = divmod(begin, count)
    for item in range(begin, end):
        index = indices[pick] + (size if indices[pick] < 0 else 0)
        copy_run(x + (outer * size + index) * row, y + item * row, row)
        pick += 1
        if pick == count:
            outer, pick = outer + 1, 0


@planner("Gather", device="cpu")
def plan_gather(call: Call) -> Program:
    (x, indices), (y,), axis = call.inputs, call.outputs, call.attrs["axis"]
    row = math.prod(x.shape[axis + 1 :]) * x.dtype.itemsize
    arrays = Buffer(0, np.uint8), Buffer(1, indices.dtype), Buffer(2, np.uint8)
    items = y.nbytes // row
    step = Step(_gather, items, *arrays, x.shape[axis], indices.size, row, bytes=2 * y.nbytes + 32 * items)
    return Program([step], call.threads)


@functools.cache
def _scatterer(lanes: int, width: int) -> Task:
    add = run_adder(lanes, 1)

    @task
    def scatter(
        begin: int, end: int, dy: Any, indices: Any, dx: Any, size: int, count: int, row: int, bands: int
    ) -> None:
        """An item owns a band of the picked axis, and adds to it in the order of the indices."""
        for item in range(begin, end):
            outer, band = divmod(item, bands)
            top, bottom = size * band // bands, size * (band + 1) // bands
            sums = dx + outer * size * row
            clear_run(pointer_to(sums + top * row, np.uint8), (bottom - top) * row * width)
            for pick in range(count):
                index = indices[pick] + (size if indices[pick] < 0 else 0)
                if top <= index < bottom:
                    add(dy + (outer * count + pick) * row, sums + index * row, row, 1)

    return scatter


@planner("GatherGradient", device="cpu", dtypes="float")
def plan_gather_gradient(call: Call) -> Program:
    (dy, indices, _), (dx,), axis = call.inputs, call.outputs, call.attrs["axis"]
    outer, size, row = math.prod(dx.shape[:axis]), dx.shape[axis], math.prod(dx.shape[axis + 1 :])
    bands = min(-(-call.threads // outer), size)
    arrays = Buffer(0, dx.dtype), Buffer(1, indices.dtype), Buffer(3, dx.dtype)
    scatter = _scatterer(host.lanes(dx.dtype), dx.dtype.itemsize)
    step = Step(scatter, outer * bands, *arrays, size, indices.size, row, bands, bytes=dx.nbytes + 2 * dy.nbytes)
    return Program([step], call.threads)
