"""Scheduling one nest of loops: their order, the index along which vectors lie, and the tile kept in registers."""

import collections
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from opframe.loops import nodes
from opframe.loops.nodes import Node
from opframe.loops.primitives import BOOL, INT64
from opframe.schema.size import Size

from ...loops.costs import Estimates, memory_order, weight
from ...loops.loads import loads_in, stride_along
from ...loops.stages import Statement, role_of, roots_of
from ..native import host

SHUFFLED_STRIDES = (-1, 2, 3, 4)  # loaded as whole vectors, from which the lanes are then picked
NARROWEST = 4
_INSTRUCTIONS_A_CYCLE, _LATENCY, _LOOP_ENTRY = 2.5, 4, 8
_MOST_INSTRUCTIONS = 700  # in one version of a loop's body, which bounds the time to compile it
_PAST_THE_CACHES = 16 << 20  # bytes
_LIBRARY_CALL = 60  # for each lane of a function of float64, which the C library computes


class Nest(NamedTuple):
    """`for loops: statements`, where each statement that combines first folds its value over `folded`."""

    loops: tuple[Node, ...]  # outermost first
    folded: tuple[Node, ...]
    statements: tuple[Statement, ...]
    vector: Node | None = None  # every loop over this index, also inside a reduction, runs on vectors
    lanes: int = 1
    width: int = 1  # vectors at once; what is left at the end of the loop goes one at a time
    tiled: Node | None = None  # one of `loops` that takes `tile` steps at once, sharing what does not depend on it
    tile: int = 1
    backwards: Node | None = None  # the index of a scan that runs in reverse
    is_transpose: bool = False  # a plain copy, whose two sides are contiguous along the last two loops

    @property
    def roots(self) -> list[Node]:
        return roots_of(self.statements)


def reduction_groups(roots: Sequence[Node]) -> dict[Node, list[Node]]:
    """For each Reduce, those that can share its loop: they have the same indices, and none needs another."""
    groups: dict[object, list[Node]] = collections.defaultdict(list)
    depth: dict[Node, int] = {}
    for step in nodes.walk(roots):
        depth[step] = max((depth[arg] for arg in step.args), default=0) + (step.op == "Reduce")
        if step.op == "Reduce":
            groups[step.free, step.bound, depth[step]].append(step)
    return {member: group for group in groups.values() for member in group}


def vector_candidates(indices: Sequence[Node], roots: Sequence[Node], estimate: Estimates) -> list[Node]:
    reductions = [step for step in nodes.walk(roots) if step.op == "Reduce"]
    serial = {index for r in reductions if r.attr.in_order or r.combine == "Mul" for index in r.bound}
    found = dict.fromkeys([*indices, *(index for reduced in reductions for index in reduced.bound)])
    return [index for index in found if index not in serial and estimate.extent(index) > 1]


def transposition(indices: Sequence[Node], statements: Sequence[Statement], estimate: Estimates) -> Nest | None:
    """The nest for statements that only copy between two layouts."""
    target, value, combine = statements[0]
    if len(statements) > 1 or combine or value.op != "Load" or value.dtype.itemsize < 4:
        return None
    if any(access.args[0] is not nodes.TRUE or set(access.args[1:]) != set(indices) for access in (target, value)):
        return None
    across, down = (next((i for i in indices if stride_along(access, i) == 1), None) for access in (value, target))
    if across is None or down is None or across is down:
        return None
    others = [index for index in memory_order([target, value], indices, estimate) if index not in (across, down)]
    return Nest((*others, down, across), (), tuple(statements), is_transpose=True)


def transposition_cycles(copy: Nest, estimate: Estimates) -> float:
    shorter = min(map(estimate.extent, copy.loops[-2:]))
    return estimate.points(copy.loops) * ((0.6 if shorter >= 4 else 1.5) + 30 / estimate.points(copy.loops[-2:]))


class _Work(NamedTuple):
    """Nodes that run equally often. `path` is the loops around them, down to the last one that they depend on."""

    path: tuple[Node, ...]
    free: frozenset[Node]


class NestCostModel:
    """Estimates the cycles of a nest with its vectors along one index, and so picks its register tile.

    It counts instructions, the latency of the sums, and the traffic to memory. `carried` is the index of a scan.
    """

    def __init__(
        self,
        indices: Sequence[Node],
        statements: Sequence[Statement],
        vector: Node | None,
        estimate: Estimates,
        carried: Node | None = None,
    ) -> None:
        self.estimate, self.vector, self.carried = estimate, vector, carried
        placed = frozenset[Node]().union(*(statement.target.free for statement in statements))
        self.nest = nest = Nest((), (), tuple(statements), vector)
        order = self._order(indices)
        folded = [index for index in order if statements[0].combine and index not in placed]
        self.nest = nest._replace(loops=tuple(index for index in order if index not in folded), folded=tuple(folded))
        self.groups = reduction_groups(nest.roots)
        self.works: dict[_Work, list[Node]] = collections.defaultdict(list)
        self.sums: dict[_Work, int] = {}  # the innermost loops that accumulate, with how many values each does
        self.targets = {statement.target for statement in statements}
        whole = (*self.nest.loops, *folded)
        self._visit([statement.value for statement in statements], whole, set())
        self._visit(list(self.targets), self.nest.loops, set())
        if folded:
            self.sums[_Work(whole, frozenset(self.nest.loops))] = len(statements)

    def _order(self, indices: Sequence[Node]) -> list[Node]:
        """Order the loops. An index that a large array lacks goes inside, so that the array is read only once."""
        accesses = [access for access in loads_in(self.nest.roots) if role_of(access.attr.array) != "table"]
        least = max(host.L1_BYTES, min(host.L2_BYTES // 2, max(map(self._bytes, accesses), default=0) // 16))
        large = [access for access in accesses if self._bytes(access) > least]
        arrays = {index: len({access.attr.array for access in large if index in access.free}) for index in indices}
        order = list(memory_order(self.nest.roots, indices, self.estimate))
        inner = {index for step in nodes.walk(self.nest.roots) if step.op == "Reduce" for index in step.bound}
        order.sort(key=lambda index: (index is self.vector, -arrays[index]))
        if self.carried and (inner.intersection(indices) or order[-1] is self.carried):
            # A step that reduces the state needs all of the step before, and the others gain from work between steps.
            return [self.carried, *(index for index in order if index is not self.carried)]
        return order

    def _bytes(self, access: Node) -> int:
        array = access.attr.array
        points = self.estimate.points(access.free)
        elements = points if role_of(array) == "table" else min(points, self.estimate.elements(array))
        return elements * access.dtype.itemsize

    def _visit(self, roots: Sequence[Node], loops: tuple[Node, ...], seen: set[tuple[Node, tuple[Node, ...]]]) -> None:
        for step in nodes.walk(roots, lambda found: found.op == "Reduce"):
            path = loops[: max((k + 1 for k, index in enumerate(loops) if index in step.free), default=0)]
            if (step, path) in seen:
                continue
            seen.add((step, path))
            self.works[_Work(path, step.free)].append(step)
            if step.op == "Reduce":
                inner = (*path, *in_loop_order(step.bound, self.vector))
                self.sums[_Work(inner, step.free)] = len(self.groups[step])
                self._visit(step.args[:1], inner, seen)

    def lane_choices(self) -> list[int]:
        if self.vector is None:
            return [1]
        moving = [step for work, steps in self.works.items() if self.vector in work.free for step in steps]
        data = [s.dtype for s in moving if s.dtype != INT64 and (s.dtype != BOOL or s.op == "Load")]
        lanes = max(min(map(host.lanes, data or [INT64])), min(NARROWEST, host.VECTOR_BYTES // 8))
        fitting = max(1 << (self.estimate.extent(self.vector) - 1).bit_length(), NARROWEST)
        return [lanes, fitting] if fitting < lanes else [lanes]

    def _instructions(self, step: Node, is_vector: bool, lanes: int) -> float:
        registers = math.ceil(step.dtype.itemsize * lanes / host.VECTOR_BYTES) if is_vector else 1
        if step.op == "Load":
            stride = stride_along(step, self.vector) if is_vector and self.vector else 1
            is_guarded, is_target = step.args[0] is not nodes.TRUE, step in self.targets
            if stride in (0, 1):
                return registers * (1 + is_target * (1 + bool(self.nest.statements[0].combine))) + is_guarded
            if stride in SHUFFLED_STRIDES and not (is_guarded or is_target):
                return registers * 2.5 * abs(self.estimate(stride))
            return lanes * ((3.5 if is_target else 2.5) + is_guarded + isinstance(stride, Size))
        if step.op in ("FloorDiv", "Mod") or (step.op == "Div" and step.dtype.kind != "f"):
            is_known = step.args[1].number is not None
            return (4 if is_known else weight(step)) * (lanes if is_vector else 1)
        if step.op == "Fmod" or (step.dtype.itemsize == 8 and weight(step) > 10):
            return _LIBRARY_CALL * (lanes if is_vector else 1)
        is_slow = (
            is_vector
            and INT64 in (step.dtype, step.args and step.args[0].dtype)
            and step.op in ("Mul", "Cast", "Inside")
        )
        return weight(step) * registers * (4 if is_slow else 1)

    def _tiles(self, lanes: int) -> Iterator[tuple[int, Node | None, int]]:
        widths = [1] if self.vector is None else [1, 2, 4, 8]
        deepest = max(self.sums, key=lambda work: self.estimate.points(work.path), default=None)
        if deepest is None:
            yield from ((width, None, 1) for width in widths[:3])
            return
        most = max((host.VECTOR_REGISTERS - 4) // self.sums[deepest], 1)
        yield from ((width, None, 1) for width in widths if width <= most)
        for index in self.nest.loops:
            if index not in (self.vector, self.carried) and index in deepest.free:
                extent = index.extent
                fixed = [n for n in range(2, most + 1) if isinstance(extent, int) and extent % n == 0]
                for width, tile in itertools.product(widths, fixed or (2, 4, 6, 8)):
                    if width * tile <= most:
                        yield width, index, tile

    def _costs(self, lanes: int) -> dict[_Work, float]:
        return {
            work: sum(self._instructions(step, self.vector in work.free, lanes) for step in steps)
            for work, steps in self.works.items()
        }

    def cycles_like(self, other: Nest) -> float:
        """The cycles with the tile of another nest, which was scheduled for other sizes."""
        nest = self.nest._replace(lanes=other.lanes, width=other.width, tiled=other.tiled, tile=other.tile)
        return self._cycles(nest, self._costs(nest.lanes)) + self._memory_cycles(nest)

    def best(self) -> tuple[float, Nest]:
        """The fewest cycles, and the nest that takes them."""
        found = []
        for lanes in self.lane_choices():
            costs = self._costs(lanes)
            for width, tiled, tile in self._tiles(lanes):
                nest = self.nest._replace(lanes=lanes, width=width, tiled=tiled, tile=tile)
                size = sum(
                    c * (width if self.vector in w.free else 1) * (tile if tiled in w.free else 1)
                    for w, c in costs.items()
                )
                if size <= _MOST_INSTRUCTIONS or width * tile == 1:
                    # Code that is no quicker should be shorter.
                    found.append((self._cycles(nest, costs) * (1 + size / 4000), nest))
        cycles, nest = min(found, key=lambda pair: pair[0])
        return cycles + self._memory_cycles(nest), nest

    def _runs(self, nest: Nest, path: Sequence[Node], free: frozenset[Node]) -> float:
        """How many registers' worth of a value with these indices is computed."""
        runs = 1.0
        for position, index in enumerate(path):
            extent, is_own = self.estimate.extent(index), index in free and index not in path[position + 1 :]
            if index is nest.vector:
                whole, rest = divmod(extent, nest.lanes * nest.width)
                runs *= whole * (nest.width if is_own else 1) + math.ceil(rest / nest.lanes) * 1.3
            elif index is nest.tiled and position < len(nest.loops):
                runs *= math.ceil(extent / nest.tile) * (nest.tile if is_own else 1)
            else:
                runs *= extent
        return runs

    def _cycles(self, nest: Nest, costs: dict[_Work, float]) -> float:
        instructions = sum(cost * self._runs(nest, work.path, work.free) for work, cost in costs.items())
        waiting, nothing = 0.0, frozenset[Node]()
        for path in {nest.loops, *(work.path for work in self.sums)}:
            instructions += 2 * self._runs(nest, path, nothing) + _LOOP_ENTRY * self._runs(nest, path[:-1], nothing)
        for work, count in self.sums.items():
            outer = work.path[: max((k + 1 for k, index in enumerate(work.path) if index in work.free), default=0)]
            if nest.vector in work.path[len(outer) :]:  # its lanes are added up at the end
                instructions += count * (6 + nest.width) * self._runs(nest, outer, work.free)
            # Each step waits for the sum before it, unless the loop is so short that the next one overlaps it.
            if self.estimate.points(work.path[len(outer) :]) > 8:
                waiting = max(waiting, _LATENCY * self._runs(nest, work.path, nothing))
        busy = instructions / _INSTRUCTIONS_A_CYCLE
        return max(busy, waiting) + 0.1 * min(busy, waiting)

    def _memory_cycles(self, nest: Nest) -> float:
        """Each array moves through the caches once, and more slowly in short pieces that lie far apart."""
        by_array: dict[Node, float] = {}
        for work, steps in self.works.items():
            for access in (step for step in steps if step.op == "Load" and role_of(step.attr.array) != "table"):
                size = self._bytes(access)
                long = [index for index in work.path if self.estimate.extent(index) > 16]
                stride = stride_along(access, long[-1]) if long else 1
                is_scattered = (
                    size > host.L2_BYTES
                    and stride is not None
                    and not (long and long[-1] in nest.folded)  # whose blocks are short
                    and abs(self.estimate(stride)) * access.dtype.itemsize > 512
                )
                piece = nest.lanes * nest.width * access.dtype.itemsize if nest.vector in access.free else 4
                # The loop of a reduction is never blocked, so one that leaps through memory waits at each step.
                moves = [stride_along(access, i) for i in long if i not in (*nest.loops, *nest.folded)]
                leaps = size > _PAST_THE_CACHES and any(abs(self.estimate(step or 0)) > 1024 for step in moves)
                cycles = size / 16 * (1 + max(is_scattered * min(256 / piece, 4), 3 * leaps))
                by_array[access.attr.array] = max(by_array.get(access.attr.array, 0), cycles)
        return sum(by_array.values())


def in_loop_order(indices: Sequence[Node], vector: Node | None) -> list[Node]:
    """The loops of a reduction, with the one on vectors innermost."""
    return sorted(indices, key=lambda index: index is vector)
