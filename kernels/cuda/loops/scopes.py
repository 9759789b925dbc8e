"""Computing the nodes of a generated kernel at one point of its indices, in the kernel language."""

import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from opframe.loops import nodes
from opframe.loops.nodes import Node
from opframe.loops.primitives import BOOL, INT64, identity_of
from opframe.schema.size import Dim, Size

from ..indexing import Divisor, both, divisor
from ..language import (
    IN_FLIGHT,
    THREADS,
    Pointer,
    Scalar,
    apply,
    below,
    block,
    constant,
    convert,
    equal,
    index,
    loop,
    primitive,
    registers,
    where,
)
from ..launch import DynamicIndex, Reciprocal
from .kernels import DIVISIONS, GridKernel, divisor_of, is_serial
from .teams import Team

_RUN = 64 * IN_FLIGHT  # terms are summed in runs of this many, since a large total would round single ones away
_LONGEST_UNROLLED = 40  # nodes

_ON_INDICES: dict[str, Callable[..., Scalar]] = {
    "Add": operator.add, "Sub": operator.sub, "Mul": operator.mul, "Neg": operator.neg,
    "Max": lambda a, b: where(a < b, b, a), "Min": lambda a, b: where(a < b, a, b),
}  # fmt: skip
_TESTS_OF_INDICES: dict[str, Callable[..., Scalar]] = {
    "Less": operator.lt, "LessOrEqual": operator.le, "Equal": equal, "Inside": below,
}  # fmt: skip


def any_divisor(size: int) -> Divisor:
    """Return a divisor for `quotient`. Unlike those of `divisor`, it compiles to the same code when the size is 1."""
    return (
        divisor(size)._replace(size=DynamicIndex(size))
        if size > 1
        else Divisor(DynamicIndex(size), Reciprocal(), np.int32())
    )


def quotient(value: Scalar, by: Divisor) -> Scalar:
    return where(by.size > 1, by.divide(value)[0], value)


def digits(number: Scalar, indices: Sequence[Node], divisors: Sequence[Divisor]) -> dict[Node, Scalar]:
    """Return the point with this number. The last index counts fastest, and the first needs no divisor."""
    point = {}
    for one, by in zip(indices[::-1], divisors[::-1]):
        rest = quotient(number, by)
        point[one], number = number - rest * by.size, rest
    return point | dict(zip(indices, [number]))


class LoopArguments(NamedTuple):
    """What a launch gives for each of the kernel's lists of the same name."""

    arrays: Sequence[Scalar]  # a planner gives an `ArraySlot` for each, which the kernel gets as a `Pointer`
    sizes: Sequence[Scalar]
    divisors: Sequence[Divisor]
    numbers: Sequence[Scalar]


class ThreadState:
    """What stays the same for a thread throughout a launch."""

    def __init__(self, kernel: GridKernel, arguments: LoopArguments, team: Team | None = None) -> None:
        self.kernel, self.team = kernel, team
        self.arrays = dict(zip(kernel.arrays, arguments.arrays))
        self.sizes = dict(zip(kernel.sizes, arguments.sizes))
        self.divisors = dict(zip(kernel.divisors, arguments.divisors))
        self.numbers = dict(zip(kernel.numbers, arguments.numbers))

    def size(self, dim: Dim) -> Scalar:
        return self.sizes[dim] if isinstance(dim, Size) else index(dim)

    def product(self, dims: Sequence[Dim]) -> Scalar:
        return functools.reduce(operator.mul, map(self.size, dims), index(1))

    def count(self, indices: Sequence[Node]) -> Scalar:
        return self.product([one.extent for one in indices])

    def point(self, number: Scalar, indices: Sequence[Node]) -> dict[Node, Scalar]:
        return digits(number, indices, [self.divisors[one.extent] for one in indices[1:]])

    def in_table(self, table: Node, offset: Scalar) -> Scalar:
        """Turn an offset in this team's table into one in the memory that holds the tables of all teams."""
        assert self.team
        room = self.product(table.shape)
        start = block() * (index(THREADS) >> self.team.levels) * room + self.team.table_start(room)
        return start + (offset << self.team.shift)


@functools.lru_cache(maxsize=4096)
def _invariants(roots: tuple[Node, ...], indices: frozenset[Node]) -> list[Node]:
    """Find the largest parts of these values that can be computed before a loop over the indices."""
    found: list[Node] = []
    for step in nodes.walk(roots, lambda step: step.op == "Reduce" or step.free.isdisjoint(indices)):
        if step.free.isdisjoint(indices):
            found.append(step)
        elif step.op == "Reduce":
            found += _invariants(step.args[:1], indices.union(step.bound))
    return found


@functools.lru_cache(maxsize=4096)
def is_short(value: Node, indices: tuple[Node, ...]) -> bool:
    """Whether a loop over the indices does so little for the value that it is worth unrolling."""
    steps = [step for step in nodes.walk([value], lambda s: s.free.isdisjoint(indices)) if step.free & {*indices}]
    return len(steps) <= _LONGEST_UNROLLED and all(step.op != "Reduce" for step in steps)


class PointScope:
    """The values at one point of a loop. It also sees those of the loops around it that its indices do not change.

    A scope has a `team` if all the threads of one are at its point together, and so can share a reduction.
    """

    def __init__(
        self,
        thread: ThreadState,
        point: Mapping[Node, Scalar],
        outside: "PointScope | None" = None,
        team: Team | None = None,
    ) -> None:
        self.thread, self.outside, self.team = thread, outside, team
        self.indices, self.known = frozenset(point), dict(point)

    def at(self, point: Mapping[Node, Scalar], team: Team | None = None) -> "PointScope":
        return PointScope(self.thread, point, self, team)

    def hoist(self, roots: Sequence[Node], indices: Sequence[Node]) -> None:
        """Compute now what a loop over the indices would otherwise compute at each point."""
        for value in _invariants(tuple(roots), frozenset(indices)):
            self[value]

    def _find(self, value: Node) -> Scalar | None:
        if value in self.known:
            return self.known[value]
        return self.outside._find(value) if self.outside and value.free.isdisjoint(self.indices) else None

    def __getitem__(self, value: Node) -> Scalar:
        """Return the value, computing it if need be. One of the kernel's `index_values` has the width of an index."""
        if self._find(value) is None:
            for step in nodes.walk([value], lambda step: step.op == "Reduce" or self._find(step) is not None):
                if self._find(step) is None:
                    self.known[step] = self._compute(step)
        return self._find(value)

    def typed(self, value: Node) -> Scalar:
        """Return the value in its node's own dtype, even if it is computed as an index."""
        return convert(self[value], INT64) if value in self.thread.kernel.index_values else self[value]

    def locate(self, load: Node, ok: Scalar = True) -> tuple[Pointer, Scalar, Scalar]:
        """Return a Load's array, its offset there, and whether the access happens."""
        thread, (condition, *terms), array = self.thread, load.args, load.attr.array
        offset = thread.size(load.attr.offset)
        for term, stride in zip(terms, load.attr.strides):
            offset = offset + index(self[term]) * thread.size(stride)
        offset = thread.in_table(array, offset) if array in thread.kernel.tables else offset
        return thread.arrays[array], offset, ok if condition is nodes.TRUE else both(ok, self[condition])

    def _compute(self, step: Node) -> Scalar:
        thread, index_values = self.thread, self.thread.kernel.index_values
        if step.op == "Load":
            array, offset, ok = self.locate(step)
            return array.load(offset, ok)
        if step.op == "Reduce":
            return self._reduced(step)
        if step in index_values:
            return self._index_value(step)
        if step.op == "Constant":
            return thread.numbers[step] if step in thread.numbers else constant(step.number, step.dtype)
        if step.op in _TESTS_OF_INDICES and index_values.issuperset(step.args):
            return convert(_TESTS_OF_INDICES[step.op](*(self[arg] for arg in step.args)), BOOL)
        if step.op == "Cast" and step.args[0] in index_values and step.dtype in (np.float32, np.float64):
            return convert(self[step.args[0]], step.dtype)
        return primitive(step, [self.typed(arg) for arg in step.args])

    def _index_value(self, step: Node) -> Scalar:
        if (dim := nodes.dim_of(step)) is not None:
            return self.thread.size(dim)
        if step.op not in DIVISIONS:
            return _ON_INDICES[step.op](*(self[arg] for arg in step.args))
        value, by = self[step.args[0]], self.thread.divisors[divisor_of(step)]
        rounded = quotient(where(value < 0, -1 - value, value), by)
        rounded = where(value < 0, -1 - rounded, rounded)
        return where(by.size < 1, 0, rounded if step.op == "FloorDiv" else value - rounded * by.size)

    def _reduced(self, reduction: Node) -> Scalar:
        """Compute a reduction. The order of its terms depends only on the sizes, so the result repeats exactly."""
        combine, dtype, split = reduction.combine, reduction.dtype, self.thread.kernel.split
        self.hoist(reduction.args[:1], reduction.bound)
        begin, end, stride = index(0), self.thread.count(reduction.bound), index(1)
        if split and split.reduction is reduction:
            length = self.thread.size(split.length)
            begin = self[split.part] * length
            end = where(end - begin < length, end, begin + length)
        if team := None if is_serial(reduction) else self.team:
            begin, stride = begin + team.rank(), stride << team.levels
        if combine == "Add" and dtype.kind == "f" and not is_serial(reduction):
            runs = registers([constant(0, dtype)])
            for first in loop(begin, end, stride * _RUN):
                last = where(end - first < stride * _RUN, end, first + stride * _RUN)
                run = self._accumulated(reduction, first, last, stride)
                runs[0] = apply("Add", runs[0], run)
            total = runs[0]
        else:
            total = self._accumulated(reduction, begin, end, stride)
        return team.combined(combine, total) if team else total

    def _accumulated(self, reduction: Node, begin: Scalar, end: Scalar, stride: Scalar) -> Scalar:
        term, combine, dtype = reduction.args[0], reduction.combine, reduction.dtype
        is_fused = (combine, term.op, dtype.kind) == ("Add", "Mul", "f") and not is_serial(reduction)
        op, operands = ("MulAdd", term.args) if is_fused else (combine, (term,))
        total = registers([constant(identity_of(combine, dtype), dtype)])
        for batch in self.batches(reduction.bound, begin, end, stride, is_short(term, reduction.bound)):
            for values, exists in [([scope.typed(operand) for operand in operands], exists) for scope, exists in batch]:
                total[0] = where(exists, apply(op, *values, total[0]), total[0])
        return total[0]

    def batches(
        self, indices: Sequence[Node], begin: Scalar, end: Scalar, stride: Scalar, unrolls: bool
    ) -> Iterator[list[tuple["PointScope", Scalar]]]:
        """Loop over some points, a few at a time so that their loads overlap, each with whether it exists.

        A point that does not exist repeats the first, so that its loads need no test.
        """
        count = IN_FLIGHT if unrolls else 1
        for first in loop(begin, end, stride * count):
            others = [first + stride * k for k in range(1, count)]
            numbers = [(first, True), *((where(other < end, other, first), other < end) for other in others)]
            yield [(self.at(self.thread.point(number, indices)), exists) for number, exists in numbers]
