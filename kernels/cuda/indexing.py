"""Where the elements are. Planners name their axes; kernels get walks over them, which never divide."""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .language import below, equal, high_product, index, where
from .launch import Buffer, Extent, Reciprocal

Steps = Mapping[Any, int]  # by axis; 0 for one that is left out
Place = Sequence[Any]  # in one array: an offset, then a coordinate for each of its limits


class Divisor(NamedTuple):
    size: Any
    reciprocal: Any = None
    shift: Any = None

    def divide(self, value: Any) -> tuple[Any, Any]:
        """The quotient and remainder of a value that is not negative, after Granlund and Montgomery."""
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
    """An axis of an array on which a coordinate, counted from `origin`, may miss.

    With the mode `constant` it must be a multiple of `period`, and the quotient below `size`.
    The other modes are Pad's, and always hit.
    """

    origin: Any
    size: Any
    row_stride: Any
    period: Divisor = Divisor(1)
    mode: str = "constant"

    def position(self, coordinate: Any) -> tuple[Any, Any]:
        at = coordinate + self.origin
        if self.mode == "edge":
            return where(at < 0, 0, where(at < self.size, at, self.size - 1)), True
        quotient, rest = self.period.divide(at)
        if self.mode != "constant":
            return where(rest < self.size, rest, self.period.size - rest), True
        if self.period.reciprocal is None:
            return at, below(at, self.size)
        return quotient, (at >= 0) & equal(rest, 0) & (quotient < self.size)


def both(first: Any, second: Any) -> Any:
    return second if first is True else first if second is True else first & second


class Source(NamedTuple):
    """An array as a kernel reads it."""

    data: Any
    limits: tuple[Limit, ...] = ()

    def locate(self, place: Place, ok: Any = True) -> tuple[Any, Any]:
        offset = place[0]
        for limit, coordinate in zip(self.limits, place[1:]):
            position, hits = limit.position(coordinate)
            offset, ok = offset + position * limit.row_stride, both(ok, hits)
        return offset, ok

    def read(self, place: Place, ok: Any = True) -> Any:
        return self.data.load(*self.locate(place, ok))


class Access(NamedTuple):
    """An array as a planner describes it: how each axis moves its offset, and the coordinate of each limit."""

    buffer: Buffer
    steps: Steps
    limits: Sequence[tuple[Steps, Limit]] = ()

    @property
    def source(self) -> Source:
        return Source(self.buffer, tuple(limit for _, limit in self.limits))

    def along(self, axis: Hashable) -> tuple[int, ...]:
        return self.steps.get(axis, 0), *(steps.get(axis, 0) for steps, _ in self.limits)

    def stride_along(self, axis: Hashable) -> int:
        """How far in memory one step along the axis goes."""
        return abs(self.steps.get(axis, 0) + sum(steps.get(axis, 0) * limit.row_stride for steps, limit in self.limits))


def packed(sizes: Steps, axes: Iterable[Hashable]) -> dict[Hashable, int]:
    """The steps of a contiguous array with these axes."""
    steps, step = {}, 1
    for axis in reversed(list(axes)):
        steps[axis], step = step, step * sizes[axis]
    return steps


class MergedAxis(NamedTuple):
    size: int
    steps: tuple[tuple[int, ...], ...]  # by array, what it adds to the place

    def times(self, factor: int) -> tuple[tuple[int, ...], ...]:
        return tuple(tuple(step * factor for step in steps) for steps in self.steps)


def merged(sizes: Steps, axes: Iterable[Hashable], accesses: Sequence[Access]) -> list[MergedAxis]:
    """Outermost first, and as few as will do, but at least one."""
    result: list[MergedAxis] = []
    for name in axes:
        axis = MergedAxis(sizes[name], tuple(access.along(name) for access in accesses))
        if result and result[-1].steps == axis.times(axis.size):
            result[-1] = MergedAxis(result[-1].size * axis.size, axis.steps)
        elif axis.size != 1:
            result.append(axis)
    return result or [MergedAxis(1, tuple(access.along(None) for access in accesses))]


def widened(
    axes: Sequence[MergedAxis],
    accesses: Sequence[Access],
    most: int,
    others: Sequence[MergedAxis] = (),
    broadcasts: bool = False,
) -> tuple[list[MergedAxis], int]:
    """The axes with the innermost in runs of up to `most` elements that are aligned in every array, and their length.

    `others` are further axes that the kernel moves along. With `broadcasts`, an array may stand still within a run.
    """
    *outer, inner = axes
    count = math.gcd(max(most, 1), inner.size)
    for position, (access, (step, *coordinates)) in enumerate(zip(accesses, inner.steps)):
        if any(coordinates) or step not in ((0, 1) if broadcasts else (1,)):
            return list(axes), 1
        if step:
            strides = [axis.steps[position][0] for axis in (*outer, *others)]
            count = math.gcd(count, access.buffer.offset, *strides, *(limit.row_stride for _, limit in access.limits))
    return [*outer, MergedAxis(inner.size // count, inner.times(count))], count


class IndexSpace(NamedTuple):
    """The points of some axes, numbered in C order."""

    total: Any
    divisors: tuple[Divisor, ...]  # innermost first; the outermost axis needs none
    steps: tuple[tuple[tuple[Any, ...], ...], ...]
    extent: Any

    def digits(self, number: Any) -> list[Any]:
        digits = []
        for size in self.divisors:
            number, digit = size.divide(number)
            digits.append(digit)
        return [*digits, number]

    def at(self, number: Any) -> list[Place]:
        """The point's place in each array."""
        first, *digits = self.digits(number)
        places: list[Place] = [[first * step for step in steps] for steps in self.steps[0]]
        for digit, axis in zip(digits, self.steps[1:]):
            places = [[at + digit * step for at, step in zip(place, steps)] for place, steps in zip(places, axis)]
        return places


def walk_of(axes: Sequence[MergedAxis], accesses: Sequence[Access] = ()) -> IndexSpace:
    total = math.prod(axis.size for axis in axes)
    moves = zip(*([axis.size * abs(step) for steps in axis.steps for step in steps] for axis in axes))
    limited = [sum(abs(limit.origin) + limit.size * abs(limit.row_stride) for _, limit in a.limits) for a in accesses]
    extent = Extent(max(map(sum, moves), default=0) + max(limited, default=0))
    inner_first = axes[::-1]
    return IndexSpace(
        total, tuple(divisor(a.size) for a in inner_first[:-1]), tuple(a.steps for a in inner_first), extent
    )


def walk(sizes: Steps, axes: Iterable[Hashable], *accesses: Access) -> IndexSpace:
    return walk_of(merged(sizes, axes, accesses), accesses)


def plus(first: Sequence[Place], second: Sequence[Place]) -> list[Place]:
    return [[a + b for a, b in zip(one, other)] for one, other in zip(first, second)]
