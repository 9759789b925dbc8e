"""Softmax, its logarithm and its loss: a team of threads passes over each row, which the caches then hold."""

import math
from typing import Any

import numpy as np

from opframe.runtime.call import Call
from opframe.runtime.registry import planner

from .indexing import Access, Walk, walk
from .language import apply, block, blocks, convert, index, loop, where
from .launch import Buffer, Extent, Program, Step
from .reduction import Team, joining_steps, team_for


def _softmax(
    x: Any, y: Any, rows: Walk, size: Any, pitch: Any, loss: Any, extent: None, *, team: Team, logarithm: bool
) -> None:
    def logit(column: Any, exists: Any) -> Any:
        return x.load(start + column * pitch, exists)

    def weight(column: Any, exists: Any) -> Any:
        return apply("Exp", logit(column, exists) - peak)

    def tie(column: Any, exists: Any) -> Any:
        return convert(logit(column, exists) - peak >= 0, x.dtype)

    def small_weight(column: Any, exists: Any) -> Any:
        shifted = logit(column, exists) - peak
        return where(shifted >= 0, 0, apply("Exp", shifted))

    seat, rank = team.seat()
    for first in loop(block() * team.per_block, rows.total, blocks() * team.per_block):
        row = first + seat
        ((start,),), ok = rows.at(row), row < rows.total
        peak = team.fold("Max", x.dtype, logit, 0, size, ok)
        if logarithm or loss is not None:  # summed apart from the peak's 1, small weights are not rounded away
            small, ties = (team.fold("Add", x.dtype, term, 0, size, ok) for term in (small_weight, tie))
            total, scale = small + ties, apply("Log1p", small + (ties - 1))
        else:
            total = team.fold("Add", x.dtype, weight, 0, size, ok)
        for batch in team.terms(0, size, ok):
            values = [logit(*term) - peak - scale if logarithm else weight(*term) / total for term in batch]
            for (column, exists), value in zip(batch, values):
                y.store(start + column * pitch, value, exists)
        if loss is not None:
            labels, losses = loss
            label = convert(labels.load(row, ok), np.int64)
            picked = logit(index(label), ok & (label >= 0) & (label < convert(size, np.int64)))
            losses.store(row, scale - (picked - peak), ok & (rank < 1))


def _softmax_step(call: Call, axis: int, loss: tuple[Buffer, Buffer] | None = None) -> Step:
    shape, dtype = call.inputs[0]
    size, pitch = shape[axis], math.prod(shape[axis + 1 :])
    x, y = Buffer(0, dtype), Buffer(len(call.inputs), dtype)
    sizes: dict[Any, int] = {"outer": math.prod(shape[:axis]), "inner": pitch}
    rows = walk(sizes, sizes, Access(x, {"outer": size * pitch, "inner": 1}))
    team = team_for(rows.total, size, adjacent=pitch == 1)
    arguments = x, y, rows, size, pitch, loss, Extent(size * pitch)
    return Step(_softmax, -(-rows.total // team.per_block), *arguments, team=team, logarithm=call.op == "LogSoftmax")


@planner("Softmax", device="cuda")
@planner("LogSoftmax", device="cuda")
def plan_softmax(call: Call) -> Program:
    return Program([_softmax_step(call, call.attrs["axis"])])


@planner("SoftmaxWithLoss", device="cuda")
def plan_softmax_with_loss(call: Call) -> Program:
    ((rows, _), dtype), labels = call.inputs
    losses = Buffer(call.workspace(rows, dtype), dtype)
    mean = joining_steps(call, "Add", losses, rows, 1, Buffer(3, dtype), count=rows)
    return Program([_softmax_step(call, 1, (Buffer(1, labels.dtype), losses)), *mean])
