"""Which values of a stage to compute ahead of the loops that use them, and keep in a table.

The weights of a bilinear sample do not depend on the channel, and the maximum of a row does not depend on the
column. Computed where they are used, they would be computed again for each. A stage runs block by block, and a
*local* table covers just one block, so it stays in the cache however large the tensors are.
"""

import collections
import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from opframe.loops import nodes, rewriting
from opframe.loops.nodes import Node

from .costs import Estimates, Levels, levels_needed, memory_order, weight
from .loads import stored_in
from .stages import Stage, Statement, temporary

_WORTH_A_TABLE = 10  # instructions
_NEGLIGIBLE = 0.02  # of a stage's work
_ENOUGH_BLOCKS = 16
_NARROWEST_BLOCK = 16

# The loops around one use of a value: which nest they are, and its indices, level by level.
_Surroundings = tuple[Hashable, Levels]


class Tables(NamedTuple):
    groups: list[list[Node]]  # each is one nest of loops, and needs only those before it
    whole: frozenset[Node]  # the indices that cannot be divided into blocks, since a reduction or scan runs along them


def with_tables(stage: Stage, estimate: Estimates, room: int) -> tuple[list[Stage], Stage, Tables]:
    """Give the stages that fill whole tables, the stage that reads those, and its local tables.

    A local table should take at most `room` bytes for one block.
    """
    before: list[Stage] = []
    while True:
        chosen, whole = _candidates(stage, estimate, room), _whole_indices(stage)
        moved = _better_whole(stage, chosen, whole, estimate, room)
        if not moved:
            return before, stage, Tables(_grouped(stage, chosen), whole)
        indices = memory_order(moved, moved[0].free, estimate)
        targets = {value: stored_in(temporary([i.extent for i in indices], value.dtype), indices) for value in moved}
        before.append(Stage(indices, tuple(Statement(target, value) for value, target in targets.items())))
        stage = stage.rewritten(functools.partial(rewriting.replace, replacements=targets))


def _whole_indices(stage: Stage) -> frozenset[Node]:
    steps = nodes.walk(stage.roots)
    reduced = [index for step in steps if step.op == "Reduce" for index in step.bound]
    return frozenset([*reduced, *(step.args[0] for step in steps if step.op == "Recurrence")])


def _bytes_a_block(value: Node, blockable: frozenset[Node], estimate: Estimates) -> int:
    narrowest = min(estimate.points(value.free & blockable), _NARROWEST_BLOCK)
    return estimate.points(value.free - blockable) * narrowest * value.dtype.itemsize


def _candidates(stage: Stage, estimate: Estimates, room: int) -> list[Node]:
    """The values that are worth a table, from the last to be computed to the first.

    Those are the scans, and the costly values that the loops round their uses would compute several times over.
    """
    order, costs = nodes.walk(stage.roots), estimate.costs(stage.roots)
    blockable, work = frozenset(stage.indices) - _whole_indices(stage), estimate.work(stage.roots)
    domain, targets = frozenset(stage.indices), {statement.target for statement in stage.statements}
    # What is done once for each point, around the reductions: in their loop it might not get vectors.
    outside = sum(map(weight, nodes.walk(stage.roots, lambda step: step.op == "Reduce")))
    uses: dict[Node, set[_Surroundings]] = collections.defaultdict(set)
    for root in stage.roots:
        uses[root].add((None, (domain,)))
    chosen = []
    for step in reversed(order):
        around, own = uses.pop(step), estimate.points(step.free)
        hoisted = {(nest, levels_needed(levels, step)) for nest, levels in around}
        repeats = sum(estimate.points(frozenset[Node]().union(*levels)) for _, levels in hoisted) / own
        is_wanted = costs[step] >= _WORTH_A_TABLE and costs[step] * own * repeats > _NEGLIGIBLE * work
        if step.op == "Reduce":
            is_wanted = repeats > 1 or (outside > 4 * _WORTH_A_TABLE and around == {(None, (domain,))})
        else:
            is_wanted = is_wanted and bool(step.free) and (repeats >= 2 or hoisted != around)
        fits = _bytes_a_block(step, blockable, estimate) <= room or estimate.is_small(step.free)
        is_value = not (step.open_scans or step.op == "Recurrence" or step in targets)
        if step.op == "Scan" or (is_wanted and fits and is_value):
            chosen.append(step)
            hoisted = {(step.args[0] if step.op == "Scan" else step.free, (step.free,))}
        if step.op == "Reduce":
            hoisted = {(nest, (*levels, frozenset(step.bound))) for nest, levels in hoisted}
        for arg in step.args:
            uses[arg] |= hoisted
    return chosen


def _better_whole(
    stage: Stage, chosen: Sequence[Node], whole: frozenset[Node], estimate: Estimates, room: int
) -> list[Node]:
    """Some tables that a stage of their own should compute once, and not each block for itself.

    That is so for a table that every block would repeat, that is too large for a block, or whose reduction would keep
    the stage from being shared among threads.
    """
    domain, work = frozenset(stage.indices), estimate.work(stage.roots)
    common = blockable = domain - whole
    values = {statement.value for statement in stage.statements}
    works = {value: estimate.work([value]) for value in chosen}
    is_serial = estimate.points(blockable) < _ENOUGH_BLOCKS <= estimate.points(domain) // _ENOUGH_BLOCKS**2
    for value in sorted(chosen, key=lambda value: -works[value]):
        rebound = domain.intersection(value.bound) if value.op == "Reduce" else frozenset()
        shares = estimate.points(common & value.free) >= min(estimate.points(common), _ENOUGH_BLOCKS * _NARROWEST_BLOCK)
        is_negligible = works[value] * _ENOUGH_BLOCKS**2 < 0.1 * work
        is_bulky = value.op != "Scan" and _bytes_a_block(value, blockable, estimate) > room
        is_better = not (shares or is_negligible) or is_bulky or (rebound and (is_serial or rebound & stage.shared))
        is_whole_stage = value in values and value.free == domain
        if (is_better or not value.free) and estimate.is_small(value.free) and not is_whole_stage:
            return [other for other in chosen if _are_siblings(value, other)]
        common &= common if is_negligible else value.free
    return []


def _are_siblings(first: Node, second: Node) -> bool:
    if "Scan" in (first.op, second.op):
        return first.args == second.args
    return (
        first.free == second.free
        and (first.op == "Reduce") == (second.op == "Reduce")
        and (first is second or (first not in set(nodes.walk([second])) and second not in set(nodes.walk([first]))))
    )


def _grouped(stage: Stage, chosen: Sequence[Node]) -> list[list[Node]]:
    """Tables over the same indices share a nest, unless one needs another at other points than its own."""
    tables = set(chosen)
    # For each node, the latest turn among the tables that it needs, by the nest of those that it could join.
    needs: dict[Node, Mapping[Hashable, int]] = {}
    groups: dict[tuple[int, Hashable], list[Node]] = collections.defaultdict(list)
    for step in nodes.walk(stage.roots):
        below: dict[Hashable, int] = {}
        for nest, turn in (pair for arg in step.args for pair in needs[arg].items()):
            nest = None if step.op in ("Reduce", "Recurrence") else nest
            below[nest] = max(below.get(nest, 0), turn)
        needs[step] = below
        if step in tables:
            own = step.args[0] if step.op == "Scan" else (step.free, step.op == "Reduce")
            turn = max((turn + (nest != own) for nest, turn in below.items()), default=0)
            groups[turn, own].append(step)
            needs[step] = {own: turn}
    return [groups[key] for key in sorted(groups, key=lambda key: key[0])]
