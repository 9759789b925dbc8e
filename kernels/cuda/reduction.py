"""The reduction engine: a team of threads folds each result, and long folds are cut into parts.

The order of the additions depends only on the shapes, so results repeat exactly.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from opframe.loops.loop import Formula
from opframe.loops.tracing import trace
from opframe.runtime.call import Call
from opframe.runtime.registry import planner
from opframe.schema.tensor import DType, broadcast_shapes

from ..rules.numbers import lift_numbers
from .indexing import Access, Divisor, Source, Steps, Walk, both, divisor, packed, plus, walk
from .language import (
    BUSY_BLOCKS,
    IN_FLIGHT,
    THREADS,
    apply,
    barrier,
    block,
    blocks,
    constant,
    divided,
    evaluate,
    loop,
    registers,
    shared,
    thread,
    where,
)
from .launch import Buffer, Program, Step
from .pointwise import operands_of

_SHORTEST_SHARE, _LONGEST_SHARE = 4 * IN_FLIGHT, 1024 * IN_FLIGHT  # terms a thread; more would lose precision


def neutral_of(op: str, dtype: DType) -> Any:
    if op == "Add" or dtype.kind == "b":
        return constant(0, dtype)
    return constant(-np.inf if dtype.kind == "f" else np.iinfo(dtype).min, dtype)


class Team(NamedTuple):
    """The threads of a block that share one result: neighbours, if the terms lie side by side, or else far apart."""

    size: int
    adjacent: bool

    @property
    def per_block(self) -> int:
        return THREADS // self.size

    def seat(self) -> tuple[Any, Any]:
        """This thread's team in the block, and its rank in the team."""
        return divided(thread(), self.size) if self.adjacent else divided(thread(), self.per_block)[::-1]

    def terms(self, begin: Any, end: Any, ok: Any) -> Iterator[list[tuple[Any, Any]]]:
        """This thread's share, a few at a time, each with whether it exists."""
        for first in loop(begin + self.seat()[1], where(ok, end, 0), self.size * IN_FLIGHT):
            yield [(first, True), *((first + k * self.size, first + k * self.size < end) for k in range(1, IN_FLIGHT))]

    def fold(self, op: str, dtype: DType, term: Callable[[Any, Any], Any], begin: Any, end: Any, ok: Any) -> Any:
        """Every thread of the block must call this, and each gets its team's result."""
        neutral = neutral_of(op, dtype)
        totals = registers([neutral] * IN_FLIGHT)
        for batch in self.terms(begin, end, ok):
            for k, value in enumerate([where(exists, term(number, exists), neutral) for number, exists in batch]):
                totals[k] = apply(op, totals[k], value)
        total = totals[0]
        for k in range(1, IN_FLIGHT):
            total = apply(op, total, totals[k])
        if self.size == 1:
            return total
        partial, rank = shared("partial", THREADS, dtype), self.seat()[1]
        pitch = 1 if self.adjacent else self.per_block
        partial.store(thread(), total)
        barrier()
        for half in (self.size >> level for level in range(1, self.size.bit_length())):
            total = apply(op, total, partial.load(thread() + half * pitch, rank < half))
            partial.store(thread(), total, rank < half)
            barrier()
        total = partial.load(thread() - rank * pitch)
        barrier()
        return total


def team_for(results: int, terms: int, adjacent: bool) -> Team:
    def covering(count: int) -> int:
        return min(1 << max(count - 1, 0).bit_length(), THREADS)

    if adjacent:
        return Team(covering(terms // IN_FLIGHT), True)
    # A warp's worth of neighbouring results keeps the loads coalesced.
    across = min(covering(results), max(THREADS // 8, 2))
    return Team(min(THREADS // across, covering(terms // _SHORTEST_SHARE)), False)


def _reduce(
    sources: Sequence[Source],
    target: Any,
    results: Walk,
    terms: Walk,
    groups: Divisor,
    jobs: Any,
    length: Any,
    count: Any,
    numbers: Sequence[Any],
    *,
    op: str,
    formula: Formula,
    team: Team,
) -> None:
    def term(number: Any, exists: Any) -> Any:
        places = plus(start, terms.at(number))
        return evaluate(formula, [*(source.read(place, exists) for source, place in zip(sources, places)), *numbers])

    seat, rank = team.seat()
    for job in loop(block(), jobs, blocks()):
        part, group = groups.divide(job)
        result, begin = group * team.per_block + seat, part * length
        start, ok = results.at(result), result < results.total
        end = where(terms.total - begin < length, terms.total, begin + length)
        total = team.fold(op, target.dtype, term, begin, end, ok)
        target.store(part * results.total + result, total if count is None else total / count, both(ok, rank < 1))


def reduction_steps(
    call: Call,
    op: str,
    sizes: Steps,
    kept: Sequence[Hashable],
    operands: Sequence[Access],
    target: Buffer,
    formula: Formula | None = None,
    count: int | None = None,
) -> list[Step]:
    """Fold the formula by `op`, Add or Max, into the contiguous target with the axes `kept`, and divide by `count`."""
    folded = [axis for axis in sizes if axis not in kept]
    results, terms = walk(sizes, kept, *operands), walk(sizes, folded, *operands)
    if not results.total:
        return []
    largest = max(operands, key=lambda access: math.prod(n for axis, n in sizes.items() if access.pace(axis)))
    moving = [axis for axis in sizes if sizes[axis] > 1 and largest.pace(axis)]
    team = team_for(results.total, terms.total, min(moving, key=largest.pace, default=None) in folded)
    groups, share = -(-results.total // team.per_block), terms.total // team.size
    parts = max(min(BUSY_BLOCKS // groups, share // _SHORTEST_SHARE), -(-share // _LONGEST_SHARE), 1)
    length = -(-terms.total // (parts * team.size)) * team.size
    parts = -(-terms.total // length) if length else 1
    written = target if parts == 1 else Buffer(call.workspace((parts, results.total), target.dtype), target.dtype)
    divide_by = None if count is None or parts > 1 else target.dtype.type(count)
    lifted, numbers = lift_numbers(formula or trace(lambda x: x, [target.dtype]))
    first = Step(
        _reduce,
        groups * parts,
        *([access.source for access in operands], written, results, terms),
        *(divisor(groups), groups * parts, length, divide_by, numbers),
        op=op,
        formula=lifted,
        team=team,
    )
    return [first, *(joining_steps(call, op, written, parts, results.total, target, count) if parts > 1 else [])]


def joining_steps(
    call: Call, op: str, partial: Buffer, parts: int, size: int, target: Buffer, count: int | None = None
) -> list[Step]:
    """Fold the rows of a matrix of `parts` by `size`."""
    sizes: dict[Any, int] = {"part": parts, "result": size}
    return reduction_steps(call, op, sizes, ["result"], [Access(partial, packed(sizes, sizes))], target, count=count)


@planner("ReduceSum", device="cuda", strides=True)
@planner("ReduceMean", device="cuda", strides=True)
@planner("ReduceMax", device="cuda", strides=True)
def plan_reduction(call: Call) -> Program:
    sizes: dict[Any, Any] = dict(enumerate(broadcast_shapes(*(x.shape for x in call.inputs))))
    axes, target = call.attrs["axes"], Buffer(len(call.inputs), call.outputs[0].dtype)
    count = math.prod(sizes[axis] for axis in axes) if call.op == "ReduceMean" else None
    op, kept = "Max" if call.op == "ReduceMax" else "Add", [axis for axis in sizes if axis not in axes]
    return Program(reduction_steps(call, op, sizes, kept, operands_of(call, len(sizes)), target, None, count))
