"""The elementwise engine: any formula, over operands that broadcast."""

from collections.abc import Sequence
from typing import Any

from opframe.loops.loop import Formula
from opframe.runtime.call import Call
from opframe.runtime.registry import POINTWISE, planner

from ..rules.numbers import lift_numbers
from .indexing import Access, Walk, merged, packed, walk_of, widened
from .language import IN_FLIGHT, batches, blocks_for, evaluate
from .launch import Buffer, Program, Step

_MOST_LANES = 4


def operands_of(call: Call, rank: int) -> list[Access]:
    """The inputs, broadcast against axes that are named by their number."""
    strides = filter(None, call.strides)  # absent inputs and scalars have none
    accesses = []
    for slot, x in enumerate(call.inputs):
        axes = zip(range(rank - x.ndim, rank), x.shape, next(strides) if x.ndim else ())
        accesses.append(Access(Buffer(slot, x.dtype), {axis: step for axis, size, step in axes if size > 1}))
    return accesses


def _pointwise(
    operands: Sequence[Any],
    result: Any,
    points: Walk,
    numbers: Sequence[Any],
    *,
    formula: Formula,
    lanes: tuple[int, ...],
    each: int,
) -> None:
    for batch in batches(points.total, each):
        loaded = []
        for point, ok in batch:
            *places, (written,) = points.at(point)
            runs = [x.load_many(offset, count, ok) for x, (offset,), count in zip(operands, places, lanes)]
            loaded.append((written, runs, ok))
        for written, runs, ok in loaded:
            values = [
                evaluate(formula, [*(run[lane % len(run)] for run in runs), *numbers]) for lane in range(lanes[-1])
            ]
            result.store_many(written, values, ok)


@planner(POINTWISE, device="cuda", strides=True, in_place=True)
def plan_pointwise(call: Call) -> Program:
    (y,) = call.outputs
    sizes: dict[Any, int] = dict(enumerate(y.shape))
    accesses = [*operands_of(call, y.ndim), Access(Buffer(len(call.inputs), y.dtype), packed(sizes, sizes))]
    *operands, result = buffers = [access.buffer for access in accesses]
    formula, numbers = lift_numbers(call._formula)

    def steps(alignment: int) -> list[Step]:
        most = min(alignment // max(buffer.dtype.itemsize for buffer in buffers), _MOST_LANES)
        axes, run = widened(merged(sizes, sizes, accesses), accesses, most, broadcasts=True)
        lanes = tuple(run if step else 1 for (step,) in axes[-1].steps)
        each, points = max(IN_FLIGHT // max(run // 2, 1) // max(len(operands), 1), 1), walk_of(axes)
        grid = blocks_for(points.total, each)
        return [Step(_pointwise, grid, operands, result, points, numbers, formula=formula, lanes=lanes, each=each)]

    return Program(steps)
