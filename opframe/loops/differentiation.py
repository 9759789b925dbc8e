"""Reverse-mode differentiation of loops. The result is a loop again, so it can be differentiated again.

Each value is taken as an array over its free indices, and so is its adjoint. A read then turns into a scatter and
back, a broadcast into a sum and back, and a scan into a scan that runs the other way.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

from opframe.loops import nodes, rewriting
from opframe.loops.derivatives import CHOICES, DERIVATIVES
from opframe.loops.nodes import Node, apply, where_or_zero
from opframe.loops.values import Value
from opframe.schema.size import at_least

_STRUCTURES = ("Read", "Reduce", "Build", "Scatter", "Term", "Scan", "Recurrence")


def total(value: Node, indices: Iterable[Node], may_leave: Callable[[Node], bool] = lambda factor: True) -> Node:
    """The sum of a value, with the factors that do not depend on the indices taken out of it."""
    bound = nodes.in_order(indices)
    if not bound:
        return value
    inner, outer = _split(value, lambda factor: not nodes.depends_on(factor, bound) and may_leave(factor))
    result = nodes.reduce("Add", inner, bound)
    for op, factor in outer:
        result = apply(op, result, factor)
    if outer and not at_least(count := nodes.count_of(bound), 1):  # an empty sum is 0, even times infinity
        return where_or_zero(apply("Less", nodes.ZERO, nodes.size(count)), result)
    return result


def _split(value: Node, leaves: Callable[[Node], bool], depth: int = 4) -> tuple[Node, list[tuple[str, Node]]]:
    """A product as the part that stays, and the multiplications and divisions that are left to do."""
    if depth and value.op in ("Mul", "Div"):
        left, right = value.args
        if value.op == "Mul" and leaves(left):
            left, right = right, left
        inner, outer = _split(left, leaves, depth - 1)
        if leaves(right):
            return inner, [*outer, (value.op, right)]
        other, more = _split(right, leaves, depth - 1) if value.op == "Mul" else (right, [])
        return apply(value.op, inner, other), outer + more
    return value, []


def _wins(value: Node, extreme: Node) -> Node:
    return apply("Or", apply("Equal", value, extreme), apply("Not", apply("Equal", value, value)))


def _split_among(g: Node, ties: Node) -> Node:
    """Where nothing wins this is not used, but 0 / 0 would still reach the next gradient."""
    return apply("Div", g, apply("Max", ties, nodes.constant(1, ties.dtype)))


class _Share(NamedTuple):
    """A part of an adjoint, which counts only where all its conditions hold.

    The conditions are applied as late as possible. A branch that is not taken would otherwise get an adjoint
    of 0, and 0 times an infinite slope is NaN, as in `where(x > 0, log(x), 0)`.
    """

    value: Node
    conditions: tuple[Node, ...] = ()

    def applied(self, but: Iterable[Node] = ()) -> Node:
        due = [condition for condition in self.conditions if condition not in but]
        return where_or_zero(nodes.folded("And", [nodes.TRUE, *due]), self.value)


def _sum_of(shares: Sequence[_Share], summed: Collection[Node] = ()) -> _Share:
    common = [c for c in shares[0].conditions if all(c in share.conditions for share in shares)]
    later = [condition for condition in common if not nodes.depends_on(condition, summed)]
    return _Share(total(nodes.folded("Add", [share.applied(later) for share in shares]), summed), tuple(later))


def _through_reduction(reduced: Node, g: Node) -> _Share:
    value, combine = reduced.args[0], reduced.attr.combine
    if combine == "Mul":  # the product of the others, with no division that a 0 would spoil
        (index,), one = reduced.bound, nodes.constant(1, value.dtype)
        for reverse in (False, True):
            (state,) = nodes.states({index, *value.free}, [value.dtype])
            running = nodes.recurrence(index, [state], [one], [apply("Mul", state, value)], reverse)
            g = apply("Mul", g, nodes.scan(running, 0, before=True))
    if combine in ("Add", "Mul"):
        return _Share(g)
    wins = _wins(value, reduced)
    return _Share(_split_among(g, nodes.reduce("Add", nodes.cast(wins, g.dtype), reduced.bound)), (wins,))


class _Sweep:
    """The adjoints of the nodes that vary, gathered from their users."""

    def __init__(self, varying: set[Node]) -> None:
        self.varying = varying
        self.shares: dict[Node, dict[frozenset[Node], list[_Share]]] = {}  # by the indices still to be summed
        self.terms: dict[Node, list[Node]] = {}  # for a tensor

    def give(self, value: Node, share: Node, indices: Iterable[Node], *conditions: Node) -> None:
        """`share` is the adjoint of one use of the value at each point of `indices`."""
        if value in self.varying:
            summed = frozenset(indices) - value.free
            self.shares.setdefault(value, {}).setdefault(summed, []).append(_Share(share, conditions))

    def _collected(self, value: Node) -> _Share | None:
        parts = [_sum_of(shares, summed) for summed, shares in self.shares.pop(value, {}).items()]
        return _sum_of(parts) if parts else None

    def adjoint(self, value: Node) -> Node | None:
        share = self._collected(value)
        return share and share.applied()

    def tensor_adjoint(self, tensor: Node) -> Node:
        return nodes.scatter(self.terms.get(tensor, ()), tensor.shape, tensor.dtype)

    def gradient(self, source: Node) -> Node:
        if nodes.is_tensor(source):
            return self.tensor_adjoint(source)
        return self.adjoint(source) or nodes.constant(0, source.dtype)

    def pull(self, value: Node) -> None:
        """Pass a value's adjoint on to its operands."""
        if (share := self._collected(value)) is None:
            return
        g, conditions = share
        if value.op == "Read":
            term = nodes.term(share.applied(), value.places, value.attr, value.free)
            self.terms.setdefault(value.args[0], []).append(term)
        elif value.op == "Reduce":
            g, more = _through_reduction(value, g)
            self.give(value.args[0], g, (*value.free, *value.bound), *conditions, *more)
        elif value.op in CHOICES:
            is_second = CHOICES[value.op](*value.args)
            self.give(value.args[-2], g, value.free, *conditions, apply("Not", is_second))
            self.give(value.args[-1], g, value.free, *conditions, is_second)
        else:
            for operand, part in zip(value.args, DERIVATIVES[value.op](*map(Value, (g, value, *value.args)))):
                self.give(operand, part.node, value.free, *conditions)

    def pull_tensor(self, tensor: Node, adjoint: Node) -> None:
        if tensor.op == "Build":
            self.give(tensor.args[0], nodes.read(adjoint, [*map(nodes.flattened, tensor.axes)]), tensor.bound)
            return
        if tensor.attr[1] == "Add":
            for term in tensor.args:
                self.give(term.args[0], nodes.read(adjoint, term.places, term.attr), term.bound)
            return
        winners, counted = [], []
        for term in tensor.args:
            is_extreme = _wins(term.args[0], nodes.read(tensor, term.places, term.attr))
            wins = apply("And", is_extreme, nodes.inside(term.places, tensor.shape, term.attr))
            winners.append(wins)
            counted.append(nodes.term(nodes.cast(wins, tensor.dtype), term.places, term.attr, term.bound))
        ties = nodes.scatter(counted, tensor.shape, tensor.dtype)
        for wins, term in zip(winners, tensor.args):
            g, count = (nodes.read(source, term.places, term.attr) for source in (adjoint, ties))
            self.give(term.args[0], _split_among(g, count), term.bound, wins)

    def pull_scan(self, recurrence: Node) -> None:
        """The scan that runs the other way carries the adjoint of the state before each step."""
        t, (states, starts, steps), free = recurrence.args[0], recurrence.scan_parts(), nodes.in_order(recurrence.free)
        parts = [k for k, state in enumerate(states) if state in self.varying]
        carried = nodes.states(free, [states[k].dtype for k in parts])
        local = _Sweep(self.varying)
        for k, later in zip(parts, carried):
            g = self.adjoint(nodes.scan(recurrence, k))
            local.give(steps[k], later if g is None else apply("Add", g, later), free)
        for step in reversed(nodes.walk(steps, lambda found: not found.open_scans)):
            if step.open_scans and step.op != "State":
                local.pull(step)
        zeros = [nodes.constant(0, state.dtype) for state in carried]
        earlier = []
        for k, zero in zip(parts, zeros):
            uses = [g for g in (local.adjoint(states[k]), self.adjoint(nodes.scan(recurrence, k, True))) if g]
            earlier.append(nodes.folded("Add", uses or [zero]))
        known = {state: nodes.scan(recurrence, k, before=True) for k, state in enumerate(states)}
        backward = nodes.recurrence(t, carried, zeros, rewriting.replace(earlier, known), not recurrence.attr)
        known |= {state: nodes.scan(backward, slot, before=True) for slot, state in enumerate(carried)}
        for value, groups in local.shares.items():
            for summed, shares in groups.items():
                for g, conditions in shares:
                    known_g, *known_conditions = rewriting.replace([g, *conditions], known)
                    self.give(value, known_g, summed, *known_conditions)
        for tensor, terms in local.terms.items():
            self.terms.setdefault(tensor, []).extend(rewriting.replace(terms, known))
        is_first = apply("Equal", t, nodes.size(t.extent - 1 if recurrence.attr else 0))
        for slot, k in enumerate(parts):
            self.give(starts[k], nodes.scan(backward, slot), free, is_first)


def _varying(order: Sequence[Node], sources: Sequence[Node]) -> set[Node]:
    """What carries a gradient from the sources. Every float state of a scan is taken to."""
    varying = set(sources)
    for step in order:
        if step.op == "Recurrence" or step.dtype.kind == "f":
            passes = step.op in (*DERIVATIVES, *CHOICES, *_STRUCTURES)
            if step.op == "State" or (passes and not varying.isdisjoint(step.args)):
                varying.add(step)
    return varying


def differentiate(outputs: Sequence[Node], seeds: Sequence[Node], sources: Sequence[Node]) -> list[Node]:
    """The gradient for each source. Outputs, seeds and sources are all tensors, or all values with no index."""
    order = nodes.walk(outputs, set(sources).__contains__)
    sweep, whole_seeds = _Sweep(_varying(order, sources)), {}
    for output, seed in zip(outputs, seeds):
        if not nodes.is_tensor(output):
            sweep.give(output, seed, ())
        elif output in sweep.varying:
            copy = nodes.whole(seed)
            direct = [*map(nodes.flattened, copy.axes)]
            term = nodes.term(copy.args[0], direct, [False] * len(direct), copy.bound)
            sweep.terms.setdefault(output, []).append(term)
            whole_seeds[term] = seed
    for step in reversed(order):
        if step not in sweep.varying or step in sources or step.open_scans or step.op in ("Term", "Scan"):
            continue
        if step.op == "Recurrence":
            if any(user.op == "Scan" and user.args[0] is step for user in sweep.shares):
                sweep.pull_scan(step)
        elif not nodes.is_tensor(step):
            sweep.pull(step)
        elif terms := sweep.terms.get(step):
            only_seed = whole_seeds.get(terms[0]) if len(terms) == 1 else None
            sweep.pull_tensor(step, only_seed or sweep.tensor_adjoint(step))
    return [sweep.gradient(source) for source in sources]
