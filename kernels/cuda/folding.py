"""Sums in which each thread gathers the terms of its own results: no atomics, so they repeat exactly."""

from collections.abc import Hashable, Sequence
from typing import Any

from .indexing import Access, IndexSpace, Source, Steps, merged, plus, walk_of, widened
from .language import IN_FLIGHT, batches, blocks_for, constant, loop, multiply_add, registers
from .launch import GridStep
from .stencils import stencil_step

_MOST_LANES = 4


def _fold(
    source: Source, target: Any, weights: Any, bias: Any, points: IndexSpace, terms: IndexSpace, *, run: int
) -> None:
    each, zero = max(IN_FLIGHT // run, 1), constant(0, target.dtype)
    for batch in batches(points.total, each):
        starts = [(points.at(point), ok) for point, ok in batch]
        firsts = [[zero] * run if bias is None else bias.load_many(start[3][0], run, ok) for start, ok in starts]
        totals = [registers(first) for first in firsts]
        for term in loop(0, terms.total):
            shift, found = terms.at(term), []
            for start, ok in starts:
                places = plus(start, shift)
                offset, hits = source.locate(places[0], ok)
                factors = [] if weights is None else weights.load_many(places[2][0], run, hits)
                found.append((source.data.load_many(offset, run, hits), factors))
            for total, (values, factors) in zip(totals, found):
                for lane, value in enumerate(values):
                    total[lane] = multiply_add(value, factors[lane], total[lane]) if factors else total[lane] + value
        for (start, ok), total in zip(starts, totals):
            target.store_many(start[1][0], [total[lane] for lane in range(run)], ok)


def fold_step(
    sizes: Steps,
    kept: Sequence[Hashable],
    summed: Sequence[Hashable],
    source: Access,
    target: Access,
    alignment: int,
    weights: Access | None = None,
    bias: Access | None = None,
) -> GridStep:
    """`target = bias + sum(source * weights)`. A bias needs weights. Only a large window is walked by a loop."""
    accesses = [access for access in (source, target, weights, bias) if access]
    terms, most = merged(sizes, summed, accesses), min(alignment // target.buffer.dtype.itemsize, _MOST_LANES)
    if step := stencil_step(sizes, kept, summed, accesses, most):
        return step
    axes, run = widened(merged(sizes, kept, accesses), accesses, most, terms)
    points = walk_of(axes, accesses)
    arrays = source.source, target.buffer, weights and weights.buffer, bias and bias.buffer
    return GridStep(_fold, blocks_for(points.total, max(IN_FLIGHT // run, 1)), *arrays, points, walk_of(terms), run=run)
