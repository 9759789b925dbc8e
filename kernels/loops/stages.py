"""A loop as stages that run in turn, each of which fills some arrays from others."""

import collections
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from opframe.loops import nodes, places, rewriting
from opframe.loops.nodes import Node
from opframe.loops.primitives import identity_of
from opframe.schema.size import Dim
from opframe.schema.tensor import DType

from .costs import Estimates, memory_order
from .simplifying import simplified, with_short_reductions_unrolled

_WORTH_KEEPING = 12  # instructions


class ArrayName(NamedTuple):
    """The name of an array that is not an input."""

    role: str  # output, temporary, or table: one that each block of a stage has for itself
    number: Hashable


def temporary(shape: Iterable[Dim], dtype: DType, role: str = "temporary") -> Node:
    return nodes.array(ArrayName(role, next(nodes.serial_numbers)), shape, dtype)


def role_of(array: Node) -> str:
    return array.attr[0].role if isinstance(array.attr[0], ArrayName) else "input"


class Statement(NamedTuple):
    """`target = value` or, with `combine`, `target = combine(target, value)`. Outside its guards, nothing happens."""

    target: Node  # what would read the element: a Read, or once the stage is flattened a Load
    value: Node
    combine: str | None = None


def roots_of(statements: Iterable[Statement]) -> list[Node]:
    """The target and the value of each statement, in turn."""
    return [root for statement in statements for root in (statement.target, statement.value)]


def with_roots(statements: Iterable[Statement], roots: Sequence[Node]) -> list[Statement]:
    """The inverse of `roots_of`."""
    return [Statement(target, value, old.combine) for old, target, value in zip(statements, roots[::2], roots[1::2])]


class Stage(NamedTuple):
    """Statements that run at each point of the indices. They read no array that they write."""

    indices: tuple[Node, ...]
    statements: tuple[Statement, ...]
    # For statements that combine, these are the indices along which two points may write the same element.
    shared: frozenset[Node] = frozenset()
    clears: bool = False  # whether the targets must first be filled with the identity of the combination

    @property
    def roots(self) -> list[Node]:
        return roots_of(self.statements)

    def rewritten(self, change: Callable[[list[Node]], Sequence[Node]]) -> "Stage":
        return self._replace(statements=tuple(with_roots(self.statements, change(self.roots))))


def copying(target: Node, built: Node) -> Stage:
    """The stage that fills an array with the elements of a Build."""
    return Stage(built.bound, (Statement(nodes.read(target, [*map(nodes.flattened, built.axes)]), built.args[0]),))


def clearing(target: Node, combine: str) -> Stage:
    start = nodes.constant(identity_of(combine, target.dtype), target.dtype)
    return copying(target, nodes.build(start, nodes.whole(target).axes))


def stages_of(outputs: Mapping[int, Node], estimate: Estimates) -> list[Stage]:
    """The stages that fill these outputs, by position, and the temporaries that they need."""
    roots = _keep_shared_reductions(simplified(list(outputs.values()), estimate), estimate)
    roots = with_short_reductions_unrolled(roots)
    arrays: dict[Node, Node] = {}
    copies = []
    for position, root in zip(outputs, roots):
        output = nodes.array(ArrayName("output", position), root.shape, root.dtype)
        if arrays.setdefault(root, output) is not output:
            copies.append(copying(output, nodes.whole(arrays[root])))
    depths = _depths(roots)
    for tensor in depths:
        arrays.setdefault(tensor, temporary(tensor.shape, tensor.dtype))
    stages: list[Stage] = []
    for tensors in _groups(depths).values():
        if tensors[0].op == "Scatter":
            found = _scattering(arrays[tensors[0]], tensors[0])
        else:
            statements = [copying(arrays[tensor], tensor).statements[0] for tensor in tensors]
            found = [Stage(tensors[0].bound, tuple(statements))]
        stages += [stage.rewritten(lambda parts: rewriting.replace(parts, arrays)) for stage in found]
    return stages + copies


def _depths(roots: Sequence[Node]) -> dict[Node, int]:
    """For each tensor to be computed, how many others must be computed in turn before it."""
    below: dict[Node, int] = {}
    for step in nodes.walk(roots):
        below[step] = max((below[arg] + (arg.op in ("Build", "Scatter")) for arg in step.args), default=0)
    return {step: depth for step, depth in below.items() if step.op in ("Build", "Scatter")}


def _groups(depths: Mapping[Node, int]) -> dict[Hashable, list[Node]]:
    """Builds over the same indices are one stage, and so compute once what they have in common."""
    groups: dict[Hashable, list[Node]] = collections.defaultdict(list)
    for tensor in sorted(depths, key=depths.__getitem__):
        groups[(depths[tensor], frozenset(tensor.bound)) if tensor.op == "Build" else tensor].append(tensor)
    return dict(groups)


def _keep_shared_reductions(roots: Sequence[Node], estimate: Estimates) -> list[Node]:
    """A reduction or a scan that several stages need becomes a tensor, if it is small."""
    order = nodes.walk(roots)
    costs = estimate.costs([step for step in order if step.op == "Reduce"])
    group_of = {tensor: key for key, tensors in _groups(_depths(roots)).items() for tensor in tensors}
    stages: dict[Node, set[Hashable]] = collections.defaultdict(set)
    kept: dict[Node, tuple[Node, ...]] = {}

    def is_worth_keeping(step: Node) -> bool:
        is_costly = step.op == "Recurrence" or (step.op == "Reduce" and costs[step] > _WORTH_KEEPING)
        return is_costly and not step.open_scans and estimate.is_small(step.free)

    for step in reversed(order):
        users = stages[step]
        if step.op in ("Build", "Term"):
            users = {group_of[step] if step.op == "Build" else (*users, step.bound)}
        elif step.op == "Scatter":
            users = {step}
        elif len(users) > 1 and is_worth_keeping(step):
            kept[step], users = memory_order([step], step.free, estimate), {step.free}
        for arg in step.args:
            stages[arg] |= users

    def visit(old: Node, new: Node) -> Node | None:
        indices = kept.get(old.args[0] if old.op == "Scan" else old) if old.op != "Recurrence" else None
        return None if indices is None else rewriting.stored(new, indices)

    return rewriting.rewrite(roots, visit) if kept else list(roots)


def _scattering(target: Node, scatter: Node) -> list[Stage]:
    by_indices = collections.defaultdict(list)
    for term in scatter.args:
        by_indices[term.bound, frozenset[Node]().union(*(place.free for place in term.places))].append(term)
    stages: list[Stage] = []
    for (indices, _), terms in by_indices.items():
        statements = [Statement(nodes.read(target, t.places, t.guards), t.args[0], scatter.combine) for t in terms]
        stages.append(Stage(indices, tuple(statements), frozenset(indices) - _owners(terms), clears=not stages))
    return stages or [clearing(target, scatter.combine)]


def _owners(terms: Sequence[Node]) -> set[Node]:
    """The indices that alone decide the place on some axis, so that different values of one never collide."""
    owners: set[Node] = set()
    for at in zip(*(term.places for term in terms)):
        form = places.linear(at[0])
        if len(set(at)) == 1 and form.is_affine:
            steps = list(form.terms.values())
            is_scaled = len(steps) == 1 and isinstance(steps[0], int)
            digits = places.mixed_radix(form._replace(offset=0), nodes.count_of(form.terms))
            owners.update(form.terms if is_scaled else digits or ())
    return owners
