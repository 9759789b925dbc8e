"""Softmax and LogSoftmax along the last axis, and SoftmaxWithLoss."""

import functools
import math

import numpy as np

from opframe.loops.rules import loop_of
from opframe.loops.tracing import trace
from opframe.runtime.call import Call, Launch
from opframe.runtime.registry import planner
from opframe.schema import catalog
from opframe.schema.inference import infer
from opframe.schema.tensor import DType, TensorType

from .loops.functions import vectorised
from .loops.planning import LoopOperand, formula_steps, loop_steps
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
from .native.values import Pointer, Scalar, Vector

BATCH_ROWS, BATCH_ELEMENTS = 64, 2048

# The largest term of a sum of exps is 1. A sum below this has lost digits of the others, which LogSoftmax would show.
NEAR_ONE = 1.0625

exp, log, log1p = vectorised(np.exp), vectorised(np.log), vectorised(np.log1p)


@functools.cache
def _rows_task(dtype: DType, logarithm: bool) -> Task:
    """Make the task, whose items are rows. It finds their maxima, sums their exps, and then normalises them.

    Each pass covers a batch of rows that fits in L1, so that the CPU can overlap the work of several short rows.
    """
    LANES = host.lanes(dtype)
    WIDE = 4 * LANES
    swap_1, swap_2, swap_4, swap_8 = (shuffler([(i ^ bit) % LANES for i in range(LANES)]) for bit in (1, 2, 4, 8))
    quarter_0, quarter_1, quarter_2, quarter_3 = (shuffler(range(i, i + LANES)) for i in range(0, WIDE, LANES))

    @inlined
    def last_vector(x: Pointer, size: int) -> Vector:
        """The end of a row, which may overlap the vector before. A short row is padded with its first element."""
        if size >= LANES:
            return load(x + (size - LANES), LANES)
        return select(iota(LANES) < size, load_first(x, size, LANES), x[0])

    @inlined
    def store_last(y: Pointer, size: int, vector: Vector) -> None:
        if size >= LANES:
            store(y + (size - LANES), vector)
        else:
            store_first(y, size, vector)

    @inlined
    def largest(x: Pointer, size: int) -> Scalar:
        """The maximum of a row. A NaN may be missed here, but it still reaches every result through the sum."""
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
    def sum_of_exps(x: Pointer, y: Pointer, size: int, shift: Scalar) -> float:
        """The sum of `exp(x - shift)` in float64. For Softmax, the terms are also stored in `y`."""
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
    def sum_below_largest(x: Pointer, size: int, shift: Scalar) -> float:
        """The same sum without its largest term, for `log1p`."""
        total = zeros(np.float64, LANES)
        for i in range(0, size, LANES):
            shifted = load_first(x + i, min(size - i, LANES), LANES) - shift
            total += convert(select(iota(LANES) < size - i, select(shifted < 0, exp(shifted), 0), 0), np.float64)
        return sum_lanes(total)

    @inlined
    def normalised(vector: Vector, shift: Scalar, factor: Scalar) -> Vector:
        return (vector - shift) - factor if logarithm else vector * factor

    @task
    def softmax_rows(
        begin: int, end: int, x: Pointer, y: Pointer, size: int, labels: Pointer, losses: Pointer, scored: int
    ) -> None:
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


def _rows_step(call: Call, y: int, logarithm: bool, axis: int, scoring: tuple[int, int] | None = None) -> Step:
    """The step that normalises the first input along `axis`, into the slot `y`.

    With `scoring`, the slots of the int64 labels and of the losses, it also writes each row's cross-entropy.
    """
    dtype, elements, size = call.inputs[0].dtype, call.inputs[0].size, call.inputs[0].shape[axis]
    shape = (call if scoring or not call._symbolic else call._symbolic).inputs[0].shape
    labels, losses = scoring or (0, 0)
    arguments = (Buffer(0, dtype), Buffer(y, dtype), shape[axis], Buffer(labels, np.int64), Buffer(losses, dtype))
    flops = (elements + 16 * elements // size) * (24 if dtype == np.float32 else 400)
    task, rows = _rows_task(dtype, logarithm), math.prod(shape[:axis])
    return Step(task, rows, *arguments, int(scoring is not None), flops=flops, typical_count=elements // size)


@planner("Softmax")
@planner("LogSoftmax")
def plan_softmax(call: Call) -> Launch | None:
    """Decline unless the rows are contiguous, since along any other axis the op's rule is as fast."""
    (x,), axis = call.inputs, call.attrs["axis"]
    if math.prod(x.shape[axis:]) != x.shape[axis]:
        return None
    return call._serving_class(Program([_rows_step(call, 1, call.op == "LogSoftmax", axis)], call.threads).at)


@planner("SoftmaxWithLoss")
def plan_softmax_with_loss(call: Call) -> Launch:
    (logits, labels), steps = call.inputs, []
    losses, wide_labels = call.workspace(labels.shape, logits.dtype), 1
    if logits.size:
        if labels.dtype != np.int64:
            wide_labels = call.workspace(labels.shape, np.int64)
            steps += formula_steps(
                call, trace(np.positive, [labels.dtype], np.int64), [LoopOperand(1, labels.shape)], wide_labels
            )
        steps.append(_rows_step(call, 2, False, 1, (wide_labels, losses)))
    mean = catalog.by_key("ReduceMean")
    typed = infer(mean, [TensorType(labels.shape, logits.dtype)], {})
    return Program(steps + loop_steps(call, loop_of(mean, typed), [losses], {0: 3}), call.threads)
