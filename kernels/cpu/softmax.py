"""Softmax, LogSoftmax and SoftmaxWithLoss."""

import functools
import math
from typing import Any

import numpy as np

from opframe.runtime.call import Call, Launch
from opframe.runtime.registry import planner
from opframe.schema.formula import trace

from .formulas.functions import vectorised
from .formulas.tiling import Array
from .native import host
from .native.frontend import inlined
from .native.simd import (
    at_least,
    convert,
    iota,
    lane,
    load,
    load_first,
    local,
    select,
    shuffler,
    splat,
    store,
    store_first,
    sum_lanes,
    zeros,
)
from .native.tasks import Buffer, Step, Task, task
from .native.threads import Program
from .pointwise import arrays_of, pointwise_step
from .reduction import identity_formula, reduction_steps

BATCH_ROWS, BATCH_ELEMENTS = 64, 2048

# A sum of exps below this has lost digits to the 1 of its largest term, which LogSoftmax would show.
NEAR_ONE = 1.0625

exp, log, log1p = vectorised(np.exp), vectorised(np.log), vectorised(np.log1p)


@functools.cache
def _rows_task(dtype: np.dtype[Any], logarithm: bool) -> Task:
    """Each pass covers a batch of rows that fits L1, so that short rows need not wait for each other."""
    LANES = host.lanes(dtype)
    WIDE = 4 * LANES
    swap_1, swap_2, swap_4, swap_8 = (shuffler([(i ^ bit) % LANES for i in range(LANES)]) for bit in (1, 2, 4, 8))
    quarter_0, quarter_1, quarter_2, quarter_3 = (shuffler(range(i, i + LANES)) for i in range(0, WIDE, LANES))

    @inlined
    def last_vector(x: Any, size: int) -> Any:
        """It overlaps the one before. A row shorter than a vector is padded with its first element."""
        if size >= LANES:
            return load(x + (size - LANES), LANES)
        return select(iota(LANES) < size, load_first(x, size, LANES), x[0])

    @inlined
    def store_last(y: Any, size: int, vector: Any) -> None:
        if size >= LANES:
            store(y + (size - LANES), vector)
        else:
            store_first(y, size, vector)

    @inlined
    def largest(x: Any, size: int) -> Any:
        """A NaN may be missed here; it still reaches every result, through the sum."""
        best, grouped = last_vector(x, size), size & -WIDE
        for i in range(0, grouped, WIDE):
            first = at_least(load(x + i, LANES), load(x + (i + LANES), LANES))
            second = at_least(load(x + (i + 2 * LANES), LANES), load(x + (i + 3 * LANES), LANES))
            best = at_least(best, at_least(first, second))
        for i in range(grouped, size - LANES, LANES):
            best = at_least(best, load(x + i, LANES))
        best = at_least(best, swap_8(best, best))
        best = at_least(best, swap_4(best, best))
        best = at_least(best, swap_2(best, best))
        return lane(at_least(best, swap_1(best, best)), 0)

    @inlined
    def sum_of_exps(x: Any, y: Any, size: int, shift: Any) -> Any:
        total, grouped = zeros(np.float64, LANES), size & -WIDE
        for i in range(0, grouped, WIDE):
            wide = exp(load(x + i, WIDE) - shift)
            if not logarithm:
                store(y + i, wide)
            group = quarter_0(wide, wide) + quarter_1(wide, wide) + quarter_2(wide, wide) + quarter_3(wide, wide)
            total += convert(group, np.float64)
        if grouped < size:
            tail = exp(last_vector(x, size) - shift)
            counts = iota(LANES) < size if size < LANES else iota(LANES) >= (-size & (LANES - 1))
            rest = select(counts, tail, 0)
            for i in range(grouped, size - LANES, LANES):
                vector = exp(load(x + i, LANES) - shift)
                rest += vector
                if not logarithm:
                    store(y + i, vector)
            if not logarithm:
                store_last(y, size, tail)
            total += convert(rest, np.float64)
        return sum_lanes(total)

    @inlined
    def sum_below_largest(x: Any, size: int, shift: Any) -> Any:
        total = zeros(np.float64, LANES)
        for i in range(0, size, LANES):
            shifted = load_first(x + i, min(size - i, LANES), LANES) - shift
            total += convert(select(iota(LANES) < size - i, select(shifted < 0, exp(shifted), 0), 0), np.float64)
        return sum_lanes(total)

    @inlined
    def normalised(vector: Any, shift: Any, factor: Any) -> Any:
        return (vector - shift) - factor if logarithm else vector * factor

    @task
    def softmax_rows(begin: int, end: int, x: Any, y: Any, size: int, labels: Any, losses: Any, scored: int) -> None:
        shifts, factors = local(x[0], BATCH_ROWS), local(x[0], BATCH_ROWS)
        batch = max(1, min(BATCH_ROWS, BATCH_ELEMENTS // size))
        for first in range(begin, end, batch):
            rows = min(batch, end - first)
            for row in range(rows):
                shifts[row] = largest(x + (first + row) * size, size)
            for row in range(rows):
                start = (first + row) * size
                factors[row] = sum_of_exps(x + start, y + start, size, shifts[row])
            if scored:
                for row in range(rows):
                    chosen = x[(first + row) * size + labels[first + row]]
                    losses[first + row] = log(factors[row]) - (chosen - shifts[row])
            for row in range(rows):
                target = y + (first + row) * size
                source = x + (first + row) * size if logarithm else target
                factor = log(factors[row]) if logarithm else lane(1 / splat(factors[row], 2), 0)
                if logarithm and factors[row] < NEAR_ONE:
                    factors[row] = sum_below_largest(source, size, shifts[row])
                    factor = log1p(factors[row])
                tail = normalised(last_vector(source, size), shifts[row], factor)
                for i in range(0, size - LANES, LANES):
                    store(target + i, normalised(load(source + i, LANES), shifts[row], factor))
                store_last(target, size, tail)

    return softmax_rows


def _rows_step(x: Array, y: Array, size: int, logarithm: bool, scoring: tuple[int, int] | None = None) -> Step:
    """Along rows of `size`. `scoring` is the slots of int64 labels and of the rows' losses."""
    dtype, elements = np.dtype(x.dtype), math.prod(x.shape)
    labels, losses = scoring or (x.slot, x.slot)
    arguments = (Buffer(x.slot, dtype), Buffer(y.slot, dtype), size, Buffer(labels, np.int64), Buffer(losses, dtype))
    flops = (elements + 16 * elements // size) * (24 if dtype == np.float32 else 400)
    return Step(_rows_task(dtype, logarithm), elements // size, *arguments, int(scoring is not None), flops=flops)


def _inner_axis_steps(call: Call, x: Array, y: Array, axis: int, logarithm: bool) -> list[Step]:
    """Vectors run across the later axes, which is what the two engines do."""
    dtype, shape = np.dtype(x.dtype), (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    shifts, totals = (Array(call.workspace(shape, dtype), shape, dtype) for _ in range(2))
    shifted_exp = trace(lambda x, shift: np.exp(x - shift), [dtype] * 2)
    steps = reduction_steps(call, "ReduceMax", identity_formula(dtype), [x], [axis], shifts.slot)
    if logarithm:
        ties = Array(call.workspace(shape, dtype), shape, dtype)
        is_largest = trace(lambda x, shift: (x == shift).astype(dtype), [dtype] * 2)
        exp_below = trace(lambda x, shift: np.where(x - shift == 0, 0, np.exp(x - shift)), [dtype] * 2)
        return [
            *steps,
            *reduction_steps(call, "ReduceSum", is_largest, [x, shifts], [axis], ties.slot),
            *reduction_steps(call, "ReduceSum", exp_below, [x, shifts], [axis], totals.slot),
            pointwise_step(
                trace(lambda below, ties: np.log1p(below + (ties - 1)), [dtype] * 2), [totals, ties], totals
            ),
            pointwise_step(trace(lambda x, shift, total: x - shift - total, [dtype] * 3), [x, shifts, totals], y),
        ]
    return [
        *steps,
        pointwise_step(shifted_exp, [x, shifts], y),
        *reduction_steps(call, "ReduceSum", identity_formula(dtype), [y], [axis], totals.slot),
        pointwise_step(trace(np.divide, [dtype] * 2), [y, totals], y),
    ]


@planner("Softmax")
@planner("LogSoftmax")
def plan_softmax(call: Call) -> Launch:
    (x,), (y,) = arrays_of(call)
    axis, logarithm = call.attrs["axis"], call.op == "LogSoftmax"
    if not all(x.shape):
        return Program([], 1)
    if math.prod(x.shape[axis:]) == x.shape[axis]:
        return Program([_rows_step(x, y, x.shape[axis], logarithm)], call.threads)
    return Program(_inner_axis_steps(call, x, y, axis, logarithm), call.threads)


@planner("SoftmaxWithLoss")
def plan_softmax_with_loss(call: Call) -> Launch:
    (logits, labels), (probabilities, loss) = arrays_of(call)
    dtype, steps = np.dtype(logits.dtype), []
    losses = Array(call.workspace(labels.shape, dtype), labels.shape, dtype)
    if all(logits.shape):
        if labels.dtype != np.int64:
            widened = Array(call.workspace(labels.shape, np.int64), labels.shape, np.int64)
            steps.append(pointwise_step(trace(lambda x: x, [labels.dtype], np.int64), [labels], widened))
            labels = widened
        steps.append(_rows_step(logits, probabilities, logits.shape[1], False, (labels.slot, losses.slot)))
    steps += reduction_steps(call, "ReduceMean", identity_formula(dtype), [losses], [0], loss.slot)
    return Program(steps, call.threads)
