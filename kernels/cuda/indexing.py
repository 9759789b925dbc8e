"""How a kernel finds the elements of its arrays.

A planner gives each axis of an op a name, and describes each array by an `Addressing`: its stride along each of those
axes. For `Y[n, c] = X[c, n]` with the sizes `{"n": 2, "c": 3}`, X has `{"n": 1, "c": 2}` and Y has `{"n": 3, "c": 1}`.
`merge_axes` joins the axes that lie together in every array, and `index_space` makes of them what the kernel gets: a
way from the number of a point to its place in each array, which needs no division instruction.
"""

import itertools
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..rules.axes import merge_contiguous
from .language import Scalar, below, equal, high_product, index, where
from .launch import ArraySlot, IndexBound, Reciprocal

ByAxis = Mapping[Any, int]  # sizes or strides, by the name of the axis; a stride that is left out is 0
Place = Sequence[Scalar]  # where a point is in one array: an offset, then a coordinate for each of the array's limits


class Divisor(NamedTuple):
    """A size, with the multiplier and the shift that divide by it. The size 1 needs neither."""

    size: Scalar
    reciprocal: Scalar = None
    shift: Scalar = None

    def divide(self, value: Scalar) -> tuple[Scalar, Scalar]:
        """Return the quotient and remainder of a value that is not negative, by Granlund and Montgomery's method."""
        if self.reciprocal is None:
            return value, index(0)
        quotient = high_product(value, self.reciprocal) >> index(self.shift)
        return quotient, value - quotient * self.size


def divisor(size: int) -> Divisor:
    if size <= 1:
        return Divisor(1)
    # An index has a spare bit, its sign, so 2**(width - 1 + bits) / size, rounded up, is exact enough and fits.
    bits = (size - 1).bit_length()
    return Divisor(size, Reciprocal((1 << 63 + bits) // size), np.int32(bits - 1))


class Limit(NamedTuple):
    """An axis of an array along which a coordinate may fall outside, as it does in a convolution's padding.

    `origin` is added to the coordinate first. In the mode `constant`, the sum hits an element only if it is a multiple
    of `period` and the quotient is below `size`. The other modes are Pad's, which bring every coordinate inside.
    """

    origin: Scalar
    size: Scalar
    stride: Scalar
    period: Divisor = Divisor(1)
    mode: str = "constant"

    def position(self, coordinate: Scalar) -> tuple[Scalar, Scalar]:
        """Return the index along the axis, and whether there is an element at it."""
        at = coordinate + self.origin
        if self.mode == "edge":
            return where(at < 0, 0, where(at < self.size, at, self.size - 1)), True
        quotient, rest = self.period.divide(at)
        if self.mode != "constant":
            return where(rest < self.size, rest, self.period.size - rest), True
        if self.period.reciprocal is None:
            return at, below(at, self.size)
        return quotient, (at >= 0) & equal(rest, 0) & (quotient < self.size)


def both(first: Scalar, second: Scalar) -> Scalar:
    """Return `first & second`, with no instruction if either is known to hold."""
    return second if first is True else first if second is True else first & second


class GuardedArray(NamedTuple):
    """An array as a kernel gets it: a pointer, and the limits that each access is tested against."""

    data: Scalar  # an `ArraySlot` in the planner, which the kernel gets as a `Pointer`
    limits: tuple[Limit, ...] = ()

    def locate(self, place: Place, ok: Scalar = True) -> tuple[Scalar, Scalar]:
        """Return the offset of a place, and whether `ok` holds and the place is inside the array."""
        offset = place[0]
        for limit, coordinate in zip(self.limits, place[1:]):
            position, hits = limit.position(coordinate)
            offset, ok = offset + position * limit.stride, both(ok, hits)
        return offset, ok

    def read(self, place: Place, ok: Scalar = True) -> Scalar:
        return self.data.load(*self.locate(place, ok))


class Addressing(NamedTuple):
    """An array as a planner describes it. Each limit comes with the strides by which the axes move its coordinate."""

    buffer: ArraySlot
    strides: ByAxis
    limits: Sequence[tuple[ByAxis, Limit]] = ()

    @property
    def guarded(self) -> GuardedArray:
        return GuardedArray(self.buffer, tuple(limit for _, limit in self.limits))

    def along(self, axis: Hashable) -> tuple[int, ...]:
        """Return what one step along the axis adds to a `Place` in this array."""
        return self.strides.get(axis, 0), *(strides.get(axis, 0) for strides, _ in self.limits)

    def stride_along(self, axis: Hashable) -> int:
        """Return how far in memory one step along the axis goes, whichever the direction."""
        through_limits = sum(strides.get(axis, 0) * limit.stride for strides, limit in self.limits)
        return abs(self.strides.get(axis, 0) + through_limits)


def contiguous_strides(sizes: ByAxis, axes: Iterable[Hashable]) -> dict[Hashable, int]:
    """Return the strides of a contiguous array that has these axes, outermost first."""
    strides, stride = {}, 1
    for axis in reversed(list(axes)):
        strides[axis], stride = stride, stride * sizes[axis]
    return strides


class MergedAxis(NamedTuple):
    size: int
    strides: tuple[tuple[int, ...], ...]  # for each array, what one step adds to its place

    def times(self, factor: int) -> tuple[tuple[int, ...], ...]:
        return tuple(tuple(stride * factor for stride in strides) for strides in self.strides)


def merge_axes(sizes: ByAxis, axes: Iterable[Hashable], arrays: Sequence[Addressing]) -> list[MergedAxis]:
    """Return the fewest axes, but at least one, that walk these arrays as the named ones do."""
    flat = [(sizes[name], *(stride for array in arrays for stride in array.along(name))) for name in axes]
    ends = list(itertools.accumulate((1 + len(array.limits) for array in arrays), initial=1))
    return [
        MergedAxis(axis[0], tuple(axis[start:end] for start, end in itertools.pairwise(ends)))
        for axis in merge_contiguous(flat) or [(1, *[0] * (ends[-1] - 1))]
    ]


def vectorize(
    axes: Sequence[MergedAxis],
    arrays: Sequence[Addressing],
    most_lanes: int,
    others: Sequence[MergedAxis] = (),
    broadcasts: bool = False,
) -> tuple[list[MergedAxis], int]:
    """Return the axes with the innermost counted in vectors, and the number of lanes in a vector.

    That is the largest divisor of `most_lanes` for which every vector is contiguous and aligned in every array.
    `others` are more axes that the kernel moves along. With `broadcasts`, an array may have the stride 0 in a vector.
    """
    *outer, inner = axes
    lanes = math.gcd(max(most_lanes, 1), inner.size)
    for position, (array, (stride, *coordinates)) in enumerate(zip(arrays, inner.strides)):
        if any(coordinates) or stride not in ((0, 1) if broadcasts else (1,)):
            return list(axes), 1
        if stride:
            strides = [axis.strides[position][0] for axis in (*outer, *others)]
            lanes = math.gcd(lanes, array.buffer.offset, *strides, *(limit.stride for _, limit in array.limits))
    return [*outer, MergedAxis(inner.size // lanes, inner.times(lanes))], lanes


class IndexSpace(NamedTuple):
    """The points of some axes, numbered in C order. A planner makes one of integers, and passes it to a kernel."""

    total: Scalar
    divisors: tuple[Divisor, ...]  # innermost first; the outermost axis needs none
    strides: tuple[tuple[Place, ...], ...]  # by axis, innermost first, and then by array
    bound: IndexBound

    def digits(self, number: Scalar) -> list[Scalar]:
        """Return the point's index along each axis, innermost first."""
        digits = []
        for size in self.divisors:
            number, digit = size.divide(number)
            digits.append(digit)
        return [*digits, number]

    def at(self, number: Scalar) -> list[Place]:
        """Return the point's place in each array."""
        first, *digits = self.digits(number)
        places: list[Place] = [[first * stride for stride in strides] for strides in self.strides[0]]
        for digit, axis in zip(digits, self.strides[1:]):
            places = [[at + digit * stride for at, stride in zip(*pair)] for pair in zip(places, axis)]
        return places


def index_space(axes: Sequence[MergedAxis], arrays: Sequence[Addressing] = ()) -> IndexSpace:
    """Make the space of these axes. Its bound also covers the limits of `arrays`."""
    total = math.prod(axis.size for axis in axes)
    moves = zip(*([axis.size * abs(stride) for strides in axis.strides for stride in strides] for axis in axes))
    limited = [sum(abs(limit.origin) + limit.size * abs(limit.stride) for _, limit in a.limits) for a in arrays]
    bound = IndexBound(max(map(sum, moves), default=0) + max(limited, default=0))
    inner_first = axes[::-1]
    divisors = tuple(divisor(axis.size) for axis in inner_first[:-1])
    return IndexSpace(total, divisors, tuple(axis.strides for axis in inner_first), bound)


def plus(first: Sequence[Place], second: Sequence[Place]) -> list[Place]:
    """Add the places of two points, array by array."""
    return [[a + b for a, b in zip(one, other)] for one, other in zip(first, second)]
