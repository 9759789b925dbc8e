"""Sums over a window, for Col2Im and depthwise convolution.

Each thread gathers the terms of its own results, so there are no atomics, and the results repeat exactly. A small
window is unrolled by `stencils`; the kernel here loops over the taps of any other.
"""

from collections.abc import Hashable, Sequence

from .indexing import Addressing, ByAxis, GuardedArray, IndexSpace, index_space, merge_axes, plus, vectorize
from .language import IN_FLIGHT, Pointer, batches, blocks_for, constant, loop, multiply_add, registers
from .launch import GridStep
from .stencils import stencil_step

_MOST_LANES = 4


def _window_sum(
    source: GuardedArray,
    target: Pointer,
    weights: Pointer | None,
    bias: Pointer | None,
    points: IndexSpace,
    terms: IndexSpace,
    *,
    lanes: int,
) -> None:
    each, zero = max(IN_FLIGHT // lanes, 1), constant(0, target.dtype)
    for batch in batches(points.total, each):
        starts = [(points.at(point), ok) for point, ok in batch]
        firsts = [[zero] * lanes if bias is None else bias.load_many(start[3][0], lanes, ok) for start, ok in starts]
        totals = [registers(first) for first in firsts]
        for term in loop(0, terms.total):
            shift, found = terms.at(term), []
            for start, ok in starts:
                places = plus(start, shift)
                offset, hits = source.locate(places[0], ok)
                factors = [] if weights is None else weights.load_many(places[2][0], lanes, hits)
                found.append((source.data.load_many(offset, lanes, hits), factors))
            for total, (values, factors) in zip(totals, found):
                for lane, value in enumerate(values):
                    total[lane] = multiply_add(value, factors[lane], total[lane]) if factors else total[lane] + value
        for (start, ok), total in zip(starts, totals):
            target.store_many(start[1][0], [total[lane] for lane in range(lanes)], ok)


def window_sum_step(
    sizes: ByAxis,
    kept: Sequence[Hashable],
    summed: Sequence[Hashable],
    source: Addressing,
    target: Addressing,
    alignment: int,
    weights: Addressing | None = None,
    bias: Addressing | None = None,
) -> GridStep:
    """Plan `target[kept] = bias + sum(source * weights)` over the `summed` axes. A bias needs weights."""
    arrays = [array for array in (source, target, weights, bias) if array]
    terms, most = merge_axes(sizes, summed, arrays), min(alignment // target.buffer.dtype.itemsize, _MOST_LANES)
    if step := stencil_step(sizes, kept, summed, arrays, most):
        return step
    axes, lanes = vectorize(merge_axes(sizes, kept, arrays), arrays, most, terms)
    points = index_space(axes, arrays)
    pointers = source.guarded, target.buffer, weights and weights.buffer, bias and bias.buffer
    return GridStep(
        _window_sum,
        blocks_for(points.total, max(IN_FLIGHT // lanes, 1)),
        *pointers,
        points,
        index_space(terms),
        lanes=lanes,
    )
