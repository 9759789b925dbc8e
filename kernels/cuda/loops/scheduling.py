"""Making kernels of a stage, by choosing which indices are rows, and what a row computes once and keeps.

A softmax has a row for each maximum, which stays in registers while the team passes along the columns. A bilinear
sample has a row for each pixel, whose weights serve every channel. A scan's states go in a table for each row.
"""

import collections
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from opframe.loops import nodes, rewriting
from opframe.loops.nodes import Node
from opframe.schema.size import symbol

from ...loops.costs import Estimates, Levels, levels_needed, memory_order, weight
from ...loops.loads import as_loads, stored_in
from ...loops.stages import Stage, Statement, temporary
from .kernels import GridKernel, SplitReduction, TeamNest, is_serial

_WORTH_HOISTING = 24  # instructions


class StageKernel(NamedTuple):
    stage: Stage
    kernel: GridKernel


def schedule(stage: Stage, estimate: Estimates) -> list[StageKernel]:
    """Return the kernels of a lowered stage, in the order to run them."""
    domain, steps = frozenset(stage.indices), nodes.walk(stage.roots)
    costly = sorted(_costly(stage, estimate), key=lambda value: -estimate.points(value.free))
    # A row has one point of each outer index, so it cannot reduce or scan along one.
    outer = domain.difference(*(step.bound for step in steps if step.op == "Reduce")) if costly else domain
    outer -= {step.args[0] for step in steps if step.op == "Recurrence"}
    kept: set[Node] = set()
    for value in costly:
        fits = outer <= value.free if kept else not outer.isdisjoint(value.free)
        is_scan = value.op == "Recurrence"
        if not fits and value.free != domain and estimate.is_small(value.free):
            values = [step for step in steps if step.op == "Scan" and step.args[0] is value] if is_scan else [value]
            return [found for part in moved_out(stage, values, estimate) for found in schedule(part, estimate)]
        if is_scan or (outer & value.free and estimate.is_small(value.free - outer)):
            outer &= value.free
            kept.add(value)
    if not kept:
        outer = domain - _hoisting_index(stage, estimate)
    return [StageKernel(stage, _kernel(stage, outer, kept, estimate))]


def _costly(stage: Stage, estimate: Estimates) -> list[Node]:
    """Find the scans, and the reductions that would be computed many times in a loop that they do not depend on."""
    uses: dict[Node, set[Levels]] = collections.defaultdict(set)
    for root in stage.roots:
        uses[root].add((frozenset(stage.indices),))
    found = []
    for step in reversed(nodes.walk(stage.roots)):
        around = {levels_needed(levels, step) for levels in uses.pop(step)}
        if step.op in ("Reduce", "Recurrence") and not step.open_scans:
            repeats = max(estimate.points(frozenset[Node]().union(*levels) - step.free) for levels in around)
            if repeats > 1 or step.op == "Recurrence":
                found.append(step)
                around = {(step.free,)}
        if step.op == "Reduce":
            around = {(*levels, frozenset(step.bound)) for levels in around}
        for arg in step.args:
            uses[arg] |= around
    return found


def _hoisting_index(stage: Stage, estimate: Estimates) -> set[Node]:
    """Find the index, if any, that much of the work does not depend on, so that a thread should loop over it."""
    steps, domain = nodes.walk(stage.roots), frozenset(stage.indices)
    if len(domain) < 2 or all(arg.op in ("Index", "Constant") for s in steps if s.op == "Load" for arg in s.args):
        return set()  # no place has to be computed, so memory limits the speed
    saved = {
        index: sum(weight(step) for step in steps if step.free and step.free <= domain - {index})
        for index in stage.indices
        if estimate.extent(index) > 2
    }
    best = max(saved, key=saved.__getitem__, default=None)
    work = sum(weight(step) * estimate.points(step.free - domain) for step in steps)
    return {best} if best and saved[best] >= max(_WORTH_HOISTING, work / 4) else set()


def moved_out(stage: Stage, values: Sequence[Node], estimate: Estimates) -> tuple[Stage, Stage]:
    """Return a stage that stores these values, which have the same indices, and the stage that then reads them."""
    indices = memory_order(values, values[0].free, estimate)
    targets = {value: _stored(value, indices) for value in values}
    first = Stage(indices, tuple(Statement(target, value) for value, target in targets.items()))
    return first, stage.rewritten(lambda roots: rewriting.replace(roots, targets))


def in_parts(scheduled: StageKernel, reduction: Node, name: str) -> tuple[GridKernel, Stage]:
    """Return a kernel that stores the parts of a row's reduction, and the stage that combines them.

    The size `name` is how many parts there are, and `terms of name` how long each is.
    """
    part, (stage, kernel) = nodes.index(symbol(name)), scheduled
    outer = (part, *kernel.outer)
    partial = _stored(reduction, outer)
    split = SplitReduction(reduction, part, symbol(f"terms of {name}"))
    joined = {reduction: nodes.reduce(reduction.combine, partial, [part])}
    first = GridKernel(outer, (TeamNest((), (Statement(partial, reduction),)),), split)
    return first, stage.rewritten(lambda roots: rewriting.replace(roots, joined))


def in_memory_order(stage: Stage, estimate: Estimates) -> Stage:
    """Put the indices of each reduction in the order of memory, so that neighbouring threads read neighbours."""

    def visit(_: Node, new: Node) -> Node | None:
        if new.op != "Reduce" or is_serial(new):
            return None
        return nodes.reduce(new.combine, new.args[0], memory_order([new], new.bound, estimate))

    return stage.rewritten(lambda roots: rewriting.rewrite(roots, visit))


def _stored(value: Node, indices: Sequence[Node], role: str = "temporary") -> Node:
    return stored_in(temporary([index.extent for index in indices], value.dtype, role), indices)


def _kernel(stage: Stage, outer: frozenset[Node], kept: set[Node], estimate: Estimates) -> GridKernel:
    def ordered(indices: Iterable[Node]) -> tuple[Node, ...]:
        return memory_order(stage.roots, indices, estimate)

    nests: list[TeamNest] = []
    histories: dict[Node, _History] = {}

    def visit(old: Node, new: Node) -> Node | None:
        if old.op == "Recurrence":
            histories[old] = _History(new, ordered(old.free - outer - {old.args[0]}))
            nests.extend(histories[old].nests())
        elif old.op == "Scan":
            return histories[old.args[0]].read(*old.attr)
        elif old in kept and (indices := ordered(old.free - outer)):
            table = _stored(old, indices, "table")
            nests.append(TeamNest(indices, (Statement(table, new),)))
            return table
        return None

    last = stage.rewritten(lambda roots: rewriting.rewrite(roots, visit))
    return GridKernel(ordered(outer), (*nests, TeamNest(ordered(set(stage.indices) - outer), last.statements)))


class _History:
    """The tables of a scan, one for each part of its state. The step at `t` lies between their rows `t` and `t + 1`."""

    def __init__(self, recurrence: Node, indices: tuple[Node, ...]) -> None:
        self.t, self.reverse, self.indices = recurrence.args[0], recurrence.attr, indices
        self.states, self.starts, self.steps = recurrence.scan_parts()
        shape = [self.t.extent + 1, *(index.extent for index in indices)]
        self.tables = [temporary(shape, state.dtype, "table") for state in self.states]

    def _at(self, position: int, *places: Node) -> Node:
        return as_loads([nodes.read(self.tables[position], places)])[0]

    def read(self, position: int, before: bool, places: Sequence[Node] = ()) -> Node:
        """Return one part of the state, as it is before or after the step at `t`."""
        row = nodes.apply("Add", self.t, nodes.size(int(before == self.reverse)))
        return self._at(position, row, *(places or self.indices))

    def nests(self) -> list[TeamNest]:
        """Return the nest that stores the starting state, and the one that takes the steps."""

        def visit(old: Node, _: Node) -> Node | None:
            if old.op != "State":
                return None
            # Unrolling a reduction over the state leaves numbers in the place of its indices.
            given = dict(zip(self.states[old.attr[1]].args, old.args))
            return self.read(old.attr[1], True, [given.get(index, index) for index in self.indices])

        steps = rewriting.rewrite(self.steps, visit, lambda step: not step.open_scans)
        first = nodes.size(self.t.extent if self.reverse else 0)
        starting = [Statement(self._at(k, first, *self.indices), start) for k, start in enumerate(self.starts)]
        stepping = [Statement(self.read(k, False), step) for k, step in enumerate(steps)]
        return [TeamNest(self.indices, tuple(starting)), TeamNest(self.indices, tuple(stepping), self.t, self.reverse)]
