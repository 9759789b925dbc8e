"""Reverse-mode differentiation of loops. The result is a loop again, so it can be differentiated again.

The *adjoint* of a node is the gradient of the loss with respect to it. A value is taken as an array over its free
indices, and so is its adjoint. Each construct then has a mirror image:

    forward                               backward
    a read       v = X[ids[i]]            a scatter    dX = scatter(dv, ids[i])
    a scatter    Y = scatter(v, ids[i])   a read       dv = dY[ids[i]]
    a broadcast  w = v * U[i, j]          a sum        dv = (dw * U[i, j]).sum(j), if v has only i
    a sum        s = v.sum(j)             a broadcast  dv = ds, at every j
    a scan                                a scan that runs the other way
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
    """The sum of a value over some indices, with constant factors moved out: `sum(a * X[j])` is `a * sum(X[j])`.

    Only the factors for which `may_leave` holds are moved.
    """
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
    """Split a product into the part that stays in a sum, and the `(op, factor)` pairs to apply after the sum."""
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
    """Whether a value is one that a Max or a Min picked. A NaN always is."""
    return apply("Or", apply("Equal", value, extreme), apply("Not", apply("Equal", value, value)))


def _split_among(g: Node, ties: Node) -> Node:
    """Share an adjoint equally among ties. A count of 0 is taken as 1, or 0 / 0 would reach the next gradient."""
    return apply("Div", g, apply("Max", ties, nodes.constant(1, ties.dtype)))


class _Share(NamedTuple):
    """A part of an adjoint, which counts only where all its conditions hold.

    The conditions are applied as late as possible. A branch that is not taken would otherwise get an adjoint
    of 0, and 0 times an infinite slope is NaN, as in `where(x > 0, log(x), 0)`.
    """

    value: Node
    conditions: tuple[Node, ...] = ()

    def applied(self, but: Iterable[Node] = ()) -> Node:
        """The value, with 0 wherever a condition fails. The conditions in `but` are left for the caller to apply."""
        due = [condition for condition in self.conditions if condition not in but]
        return where_or_zero(nodes.folded("And", [nodes.TRUE, *due]), self.value)


def _sum_of(shares: Sequence[_Share], summed: Collection[Node] = ()) -> _Share:
    """Add shares up, and sum them over the indices `summed`. A condition that they all have is still put off."""
    common = [c for c in shares[0].conditions if all(c in share.conditions for share in shares)]
    later = [condition for condition in common if not nodes.depends_on(condition, summed)]
    return _Share(total(nodes.folded("Add", [share.applied(later) for share in shares]), summed), tuple(later))


def _through_reduction(reduced: Node, g: Node) -> _Share:
    """The adjoint of the value inside a Reduce, from the adjoint `g` of its result."""
    value, combine = reduced.args[0], reduced.combine
    if combine == "Mul":  # two scans give the product of the other factors, where dividing would fail at a 0
        (index,), one = reduced.bound, nodes.constant(1, value.dtype)
        for reverse in (False, True):
            (state,) = nodes.states({index, *value.free}, [value.dtype])
            running = nodes.recurrence(index, [state], [one], [apply("Mul", state, value)], reverse)
            g = apply("Mul", g, nodes.scan(running, 0, before=True))
    if combine in ("Add", "Mul"):
        return _Share(g)
    wins = _wins(value, reduced)
    return _Share(_split_among(g, nodes.reduce("Add", nodes.cast(wins, g.dtype), reduced.bound)), (wins,))


class _Adjoints:
    """The adjoints of one backward sweep. Each node collects shares from its users, and then passes their sum on."""

    def __init__(self, varying: set[Node]) -> None:
        self.varying = varying
        # The shares of each value, grouped by the indices over which they must still be summed.
        self.shares: dict[Node, dict[frozenset[Node], list[_Share]]] = {}
        self.terms: dict[Node, list[Node]] = {}  # the adjoint of a tensor is a Scatter of these Terms

    def give(self, value: Node, share: Node, indices: Iterable[Node], *conditions: Node) -> None:
        """Add to the adjoint of a value. `share` is that of one use, which happens at each point of `indices`."""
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
            term = nodes.term(share.applied(), value.places, value.guards, value.free)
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
        """Pass the adjoint of a Build or a Scatter on to the values that it is made of."""
        if tensor.op == "Build":
            self.give(tensor.args[0], nodes.read(adjoint, [*map(nodes.flattened, tensor.axes)]), tensor.bound)
            return
        if tensor.combine == "Add":
            for term in tensor.args:
                self.give(term.args[0], nodes.read(adjoint, term.places, term.guards), term.bound)
            return
        winners, counted = [], []
        for term in tensor.args:
            is_extreme = _wins(term.args[0], nodes.read(tensor, term.places, term.guards))
            wins = apply("And", is_extreme, nodes.inside(term.places, tensor.shape, term.guards))
            winners.append(wins)
            counted.append(nodes.term(nodes.cast(wins, tensor.dtype), term.places, term.guards, term.bound))
        ties = nodes.scatter(counted, tensor.shape, tensor.dtype)
        for wins, term in zip(winners, tensor.args):
            g, count = (nodes.read(source, term.places, term.guards) for source in (adjoint, ties))
            self.give(term.args[0], _split_among(g, count), term.bound, wins)

    def pull_scan(self, recurrence: Node) -> None:
        """Pass the adjoints of a scan's results on to its starts, and to whatever its steps read.

        For `h[t] = a[t] * h[t - 1] + x[t]` with the adjoint `g[t]`, a second scan runs the other way. It carries the
        adjoint of the state before each step, `c[t] = a[t] * (g[t] + c[t + 1])`. Then `dx[t] = g[t] + c[t + 1]`,
        `da[t] = dx[t] * h[t - 1]`, and the start gets `c[0]`. A sweep of its own through one step finds these formulas.
        """
        t, (states, starts, steps), free = recurrence.args[0], recurrence.scan_parts(), nodes.in_order(recurrence.free)
        parts = [k for k, state in enumerate(states) if state in self.varying]
        carried = nodes.states(free, [states[k].dtype for k in parts])
        local = _Adjoints(self.varying)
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
        backward = nodes.recurrence(t, carried, zeros, rewriting.replace(earlier, known), not recurrence.is_reverse)
        known |= {state: nodes.scan(backward, slot, before=True) for slot, state in enumerate(carried)}
        for value, groups in local.shares.items():
            for summed, shares in groups.items():
                for g, conditions in shares:
                    known_g, *known_conditions = rewriting.replace([g, *conditions], known)
                    self.give(value, known_g, summed, *known_conditions)
        for tensor, terms in local.terms.items():
            self.terms.setdefault(tensor, []).extend(rewriting.replace(terms, known))
        is_first = apply("Equal", t, nodes.size(t.extent - 1 if recurrence.is_reverse else 0))
        for slot, k in enumerate(parts):
            self.give(starts[k], nodes.scan(backward, slot), free, is_first)


def _varying(order: Sequence[Node], sources: Sequence[Node]) -> set[Node]:
    """The nodes that a gradient can flow through to the sources. Every float State is assumed to be one."""
    varying = set(sources)
    for step in order:
        if step.op == "Recurrence" or step.dtype.kind == "f":
            passes = step.op in (*DERIVATIVES, *CHOICES, *_STRUCTURES)
            if step.op == "State" or (passes and not varying.isdisjoint(step.args)):
                varying.add(step)
    return varying


def differentiate(outputs: Sequence[Node], seeds: Sequence[Node], sources: Sequence[Node]) -> list[Node]:
    """The gradient with respect to each source, given the gradient of each output as its *seed*.

    The outputs, seeds and sources are either all tensors, or all values with no index, as those of a formula are.
    """
    order = nodes.walk(outputs, set(sources).__contains__)
    sweep, whole_seeds = _Adjoints(_varying(order, sources)), {}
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
