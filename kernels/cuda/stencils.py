"""Sums over a small window, fully unrolled. Each thread computes a *patch* of neighbouring results.

A patch covers whole strides, so a tap that cannot land on one of its pixels is never visited: Col2Im of 3 x 3 at
stride 2 makes 9 loads for 4 pixels, not 36 tests. Neighbouring results share their loads and their weights: depthwise
3 x 3 makes 18 loads of the image for a column of 4 results.
"""

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from opframe.schema.size import ceil_div

from .indexing import (
    Addressing,
    ByAxis,
    GuardedArray,
    IndexSpace,
    Limit,
    Place,
    both,
    index_space,
    merge_axes,
    vectorize,
)
from .language import Pointer, Scalar, below, blocks_for, constant, items, multiply_add
from .launch import GridStep, IndexBound, takes_registers

# The lengths of a patch along the outer spatial axes, when its results share loads. The first that fits is taken.
_STRIPS = ((4, 2), (4,), ())
_MOST_TERMS, _MOST_RESULTS = 200, 16

Point = tuple[int, ...]
Terms = tuple[tuple[tuple[int, int], ...], ...]  # along one axis, for each result of a patch: its taps and their reads


class _StencilAxis(NamedTuple):
    """A spatial axis. Tap `t` of result `i` reads at `(i * by_result + t * by_tap + limit.origin) / period`."""

    result: Hashable
    tap: Hashable
    by_result: int
    by_tap: int
    limit: Limit

    @property
    def period(self) -> int:
        return int(self.limit.period.size)

    def terms(self, length: int, taps: int) -> Terms:
        """List, for each of `length` results, the taps that hit and where each reads, from the patch's corner."""

        def at(i: int, tap: int) -> tuple[int, int]:
            return divmod(i * self.by_result + tap * self.by_tap + self.limit.origin % self.period, self.period)

        return tuple(tuple((t, at(i, t)[0]) for t in range(taps) if not at(i, t)[1]) for i in range(length))


def _dot(start: Scalar, point: Point, strides: Sequence[Scalar]) -> Scalar:
    return sum((stride * k for k, stride in zip(point, strides) if k), start)


def _around(array: GuardedArray, place: Place) -> Callable[[Point], tuple[Scalar, Scalar]]:
    """Return a function that gives the offset of a point near the place, and whether it is inside the array."""
    corner, strides = array.locate(place)[0], [limit.stride for limit in array.limits]

    @functools.cache
    def is_inside(axis: int, shift: int) -> Scalar:
        limit = array.limits[axis]
        return below(place[1 + axis] + limit.origin + shift, limit.size)

    return lambda point: (
        _dot(corner, point, strides),
        functools.reduce(both, itertools.starmap(is_inside, enumerate(point))),
    )


@takes_registers
def _stencil(
    source: GuardedArray,
    target: GuardedArray,
    weights: Pointer | None,
    bias: Pointer | None,
    patches: IndexSpace,
    tap_strides: Sequence[Scalar],
    bound: None,
    *,
    terms: tuple[Terms, ...],
    lanes: int,
) -> None:
    """`tap_strides` are those of the weights or, in Col2Im, which has none, those of the source."""
    for patch in items(patches.total):
        places = patches.at(patch)
        in_source, in_target = _around(source, places[0]), _around(target, places[1])
        start = [constant(0, target.data.dtype)] * lanes if bias is None else bias.load_many(places[3][0], lanes)
        pixels: dict[Point, list[Scalar]] = {}
        factors: dict[Point, list[Scalar]] = {}
        results = []
        for chosen in itertools.product(*map(enumerate, terms)):
            total = start
            for term in itertools.product(*(own for _, own in chosen)):
                tap, read = zip(*term)
                if weights is None:
                    offset, ok = in_source(read)
                    values = source.data.load_many(_dot(offset, tap, tap_strides), lanes, ok)
                    total = [a + b for a, b in zip(total, values)]
                    continue
                if read not in pixels:
                    offset, ok = in_source(read)
                    pixels[read] = source.data.load_many(offset, lanes, ok)
                if tap not in factors:
                    factors[tap] = weights.load_many(_dot(places[2][0], tap, tap_strides), lanes)
                total = [*map(multiply_add, pixels[read], factors[tap], total)]
            results.append((tuple(i for i, _ in chosen), total))
        for point, total in results:  # last, since no load may move up past a store
            offset, ok = in_target(point)
            target.data.store_many(offset, total, ok)


def _patch(axes: Sequence[_StencilAxis], sizes: ByAxis, innermost: Hashable, shares_loads: bool) -> list[int] | None:
    """Return the length of a patch along each axis, or `None` if even the smallest patch has too many terms.

    Neighbouring threads must stay neighbours in memory, so along the innermost axis a patch is only one stride long.
    """
    outer = [axis.result for axis in reversed(axes) if axis.result != innermost]
    for strips in _STRIPS if shares_loads else ((),):
        wanted = dict(zip(outer, strips))
        lengths = [max(wanted.get(axis.result, 1) // axis.period, 1) * axis.period for axis in axes]
        count = math.prod(length // axis.period * sizes[axis.tap] for length, axis in zip(lengths, axes))
        if count <= _MOST_TERMS and math.prod(lengths) <= _MOST_RESULTS:
            return lengths
    return None


def stencil_step(
    sizes: ByAxis, kept: Sequence[Hashable], summed: Sequence[Hashable], arrays: Sequence[Addressing], most_lanes: int
) -> GridStep | None:
    """Plan the sum, unless the window is too large. `arrays` are the source, the target, and any weights and bias."""
    source, target, *others = arrays
    axes = [_StencilAxis._make([*strides, *strides.values(), limit]) for strides, limit in source.limits]
    taps = [axis.tap for axis in axes]
    if not axes or any(sizes[axis] != 1 for axis in summed if axis not in taps):
        return None
    if (lengths := _patch(axes, sizes, kept[-1], bool(others))) is None:
        return None
    terms = tuple(axis.terms(length, sizes[axis.tap]) for axis, length in zip(axes, lengths))
    strides, counts, reads, writes = dict(target.strides), dict(sizes), [], []
    for (result, _, by_result, _, limit), length in zip(axes, lengths):
        period, counts[result] = limit.period.size, ceil_div(sizes[result], length)
        reads.append(({result: by_result * length // period}, Limit(limit.origin // period, *limit[1:3])))
        writes.append(({result: length}, Limit(0, sizes[result], strides.pop(result))))
    source, target = source._replace(limits=reads), Addressing(target.buffer, strides, writes)
    arrays = [source, target, *others]
    window = merge_axes(sizes, taps, arrays)
    patches, lanes = vectorize(merge_axes(counts, kept, arrays), arrays, most_lanes, window)
    farthest = max((abs(read) for axis in terms for own in axis for _, read in own), default=0)
    weights, bias = [*(array.buffer for array in others), None, None][:2]
    space, tap_strides = index_space(patches, arrays), [(others or [source])[0].strides[tap] for tap in taps]
    arguments = source.guarded, target.guarded, weights, bias, space, tap_strides
    bound = IndexBound(index_space(window).bound + farthest)
    return GridStep(_stencil, blocks_for(space.total), *arguments, bound, terms=terms, lanes=lanes)
