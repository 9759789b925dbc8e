"""Sums over a small window, written out in full for a patch of results.

A patch covers whole strides, so a tap that cannot land on one of its pixels is never visited: Col2Im of 3 x 3 at
stride 2 makes 9 loads for 4 pixels, not 36 tests. Neighbouring results share their loads and their weights: depthwise
3 x 3 makes 18 loads of the image for a column of 4 results.
"""

import functools
import itertools
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from opframe.schema.size import ceil_div

from .indexing import Access, IndexSpace, Limit, Source, Steps, both, merged, walk_of, widened
from .language import below, blocks_for, constant, items, multiply_add
from .launch import Extent, GridStep, takes_registers

_STRIPS = ((4, 2), (4,), ())  # results along the outer spatial axes, where they share loads; the first that fits
_MOST_TERMS, _MOST_RESULTS = 200, 16

Point = tuple[int, ...]
Terms = tuple[tuple[tuple[int, int], ...], ...]  # along one axis, for each result of a patch: its taps and their reads


class _Axis(NamedTuple):
    """A result at `i` reads, for the tap `t`, at `(i * by_result + t * by_tap + limit.origin) / period`."""

    result: Hashable
    tap: Hashable
    by_result: int
    by_tap: int
    limit: Limit

    @property
    def period(self) -> int:
        return int(self.limit.period.size)

    def terms(self, length: int, taps: int) -> Terms:
        def at(i: int, tap: int) -> tuple[int, int]:
            return divmod(i * self.by_result + tap * self.by_tap + self.limit.origin % self.period, self.period)

        return tuple(tuple((t, at(i, t)[0]) for t in range(taps) if not at(i, t)[1]) for i in range(length))


def _dot(start: Any, point: Point, strides: Sequence[Any]) -> Any:
    return sum((stride * k for k, stride in zip(point, strides) if k), start)


def _around(array: Source, place: Sequence[Any]) -> Any:
    """A function that gives the offset of a point near the place, and whether it is inside the array."""
    corner, strides = array.locate(place)[0], [limit.row_stride for limit in array.limits]

    @functools.cache
    def is_inside(axis: int, shift: int) -> Any:
        limit = array.limits[axis]
        return below(place[1 + axis] + limit.origin + shift, limit.size)

    return lambda point: (
        _dot(corner, point, strides),
        functools.reduce(both, itertools.starmap(is_inside, enumerate(point))),
    )


@takes_registers
def _stencil(
    source: Source,
    target: Source,
    weights: Any,
    bias: Any,
    patches: IndexSpace,
    tap_strides: Sequence[Any],
    extent: None,
    *,
    terms: tuple[Terms, ...],
    run: int,
) -> None:
    """The taps move along the weights if there are any, and else along the source."""
    for patch in items(patches.total):
        places = patches.at(patch)
        in_source, in_target = _around(source, places[0]), _around(target, places[1])
        start = [constant(0, target.data.dtype)] * run if bias is None else bias.load_many(places[3][0], run)
        pixels: dict[Point, list[Any]] = {}
        factors: dict[Point, list[Any]] = {}
        results = []
        for chosen in itertools.product(*map(enumerate, terms)):
            total = start
            for term in itertools.product(*(own for _, own in chosen)):
                tap, read = zip(*term)
                if weights is None:
                    offset, ok = in_source(read)
                    values = source.data.load_many(_dot(offset, tap, tap_strides), run, ok)
                    total = [a + b for a, b in zip(total, values)]
                    continue
                if read not in pixels:
                    offset, ok = in_source(read)
                    pixels[read] = source.data.load_many(offset, run, ok)
                if tap not in factors:
                    factors[tap] = weights.load_many(_dot(places[2][0], tap, tap_strides), run)
                total = [*map(multiply_add, pixels[read], factors[tap], total)]
            results.append((tuple(i for i, _ in chosen), total))
        for point, total in results:  # last, since no load may move up past a store
            offset, ok = in_target(point)
            target.data.store_many(offset, total, ok)


def _patch(axes: Sequence[_Axis], sizes: Steps, innermost: Hashable, shares_loads: bool) -> list[int] | None:
    """Its lengths. Neighbouring threads must stay neighbours in memory, so no strip lies along the innermost axis."""
    outer = [axis.result for axis in reversed(axes) if axis.result != innermost]
    for strips in _STRIPS if shares_loads else ((),):
        wanted = dict(zip(outer, strips))
        lengths = [max(wanted.get(axis.result, 1) // axis.period, 1) * axis.period for axis in axes]
        count = math.prod(length // axis.period * sizes[axis.tap] for length, axis in zip(lengths, axes))
        if count <= _MOST_TERMS and math.prod(lengths) <= _MOST_RESULTS:
            return lengths
    return None


def stencil_step(
    sizes: Steps, kept: Sequence[Hashable], summed: Sequence[Hashable], accesses: Sequence[Access], most_lanes: int
) -> GridStep | None:
    """`accesses` are the source, the target, and perhaps weights and a bias. `None` if the window is too large."""
    source, target, *others = accesses
    axes = [_Axis(*steps, *steps.values(), limit) for steps, limit in source.limits]  # type: ignore[call-arg]
    taps = [axis.tap for axis in axes]
    if not axes or any(sizes[axis] != 1 for axis in summed if axis not in taps):
        return None
    if (lengths := _patch(axes, sizes, kept[-1], bool(others))) is None:
        return None
    terms = tuple(axis.terms(length, sizes[axis.tap]) for axis, length in zip(axes, lengths))
    steps, counts, reads, writes = dict(target.steps), dict(sizes), [], []
    for (result, _, by_result, _, limit), length in zip(axes, lengths):
        period, counts[result] = limit.period.size, ceil_div(sizes[result], length)
        reads.append(({result: by_result * length // period}, Limit(limit.origin // period, *limit[1:3])))
        writes.append(({result: length}, Limit(0, sizes[result], steps.pop(result))))
    source, target = source._replace(limits=reads), Access(target.buffer, steps, writes)
    accesses = [source, target, *others]
    window = merged(sizes, taps, accesses)
    patches, run = widened(merged(counts, kept, accesses), accesses, most_lanes, window)
    farthest = max((abs(read) for axis in terms for own in axis for _, read in own), default=0)
    weights, bias = [*(access.buffer for access in others), None, None][:2]
    space, tap_strides = walk_of(patches, accesses), [(others or [source])[0].steps[tap] for tap in taps]
    arguments = source.source, target.source, weights, bias, space, tap_strides
    extent = Extent(walk_of(window).extent + farthest)
    return GridStep(_stencil, blocks_for(space.total), *arguments, extent, terms=terms, run=run)
