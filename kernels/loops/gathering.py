"""Turning scatters into gathers. `dX[y + i] += v(y, i)` is `dX[p] = sum over i of v(p - i, i)`.

A gather keeps its sums in registers, and needs neither zeroed memory nor a way for threads to share it.
"""

from collections.abc import Sequence

from opframe.loops import nodes, places, rewriting
from opframe.loops.differentiation import total
from opframe.loops.nodes import Node
from opframe.schema.size import Dim

from .costs import Estimates, memory_order


def as_build(scatter: Node, estimate: Estimates) -> Node | None:
    """A Build with the same elements, if each place of each term can be solved for an index."""
    if scatter.combine != "Add":
        return None
    axes: list[Sequence[Node]] = []
    for axis, size in enumerate(scatter.shape):
        # A term's own indices are kept where they fit, so that this tensor still shares values with others.
        swept = [places.mixed_radix(places.linear(term.places[axis]), size) for term in scatter.args]
        taken = {index for earlier in axes for index in earlier}
        unused = [found for found in swept if found and taken.isdisjoint(found)]
        axes.append(unused[0] if unused else [nodes.index(size)])
    sums = [found for term in scatter.args if (found := _gathered(term, axes, estimate))]
    if len(sums) < len(scatter.args):
        return None
    return nodes.build(nodes.folded("Add", sums or [nodes.constant(0, scatter.dtype)]), axes)


def _gathered(term: Node, axes: Sequence[Sequence[Node]], estimate: Estimates) -> Node | None:
    """What one term adds to the element at `axes`, or `None` if its places cannot be solved.

    Each place `p = y + i` is solved for one of its indices, the *pivot*, as `y = p - i`. The others are summed over.
    """
    forms = [places.linear(place) for place in term.places]
    if not all(form.is_affine for form in forms):
        return None
    results = {index for axis in axes for index in axis}
    # The indices that end up summed over must differ from those of the result.
    mapping = {index: nodes.index(index.extent) if index in results else index for index in term.bound}
    solved: dict[Node, Node] = {}
    for position, (form, axis) in enumerate(zip(forms, axes)):
        size = nodes.count_of(axis)
        own = [i for i in form.terms if not any(i in other.terms for k, other in enumerate(forms) if k != position)]
        digits = places.mixed_radix(form, size)
        if digits and set(digits) == set(own) and [i.extent for i in digits] == [i.extent for i in axis]:
            solved.update(zip(digits, axis))
        elif size != 1 or form != places.NOTHING:
            pivot = max((i for i in own if form.terms[i] in (1, -1)), key=estimate.extent, default=None)
            if pivot is None or estimate(size) > 2 * estimate.extent(pivot) + 8:
                return None
            rest = places.Linear({mapping[i]: c for i, c in form.terms.items() if i is not pivot}, form.offset)
            moved = places.linear(nodes.flattened(axis)).plus(rest, -1)
            solved[pivot] = places.NOTHING.plus(moved, form.terms[pivot]).value()
    mapping |= solved
    shifted = [index for index, place in solved.items() if place.op != "Index"]
    value = _with_reductions_stored(term, shifted, estimate)
    if value is None or rewriting.moves_a_scan(value, [old for old, new in mapping.items() if old is not new]):
        return None
    unsure = [index for index, place in solved.items() if not places.is_surely_inside(place, index.extent)]
    value = rewriting.substitute(value, mapping, unsure)
    summed = [new for old, new in mapping.items() if old not in solved]
    tests = [(solved[index], index.extent) for index in unsure if not _vanishes(value, solved[index], index.extent)]
    if not tests:
        return total(value, summed, _is_known)
    exists = nodes.inside([place for place, _ in tests], tuple(size for _, size in tests), [True] * len(tests))
    return total(nodes.where_or_zero(exists, value), summed)


def _with_reductions_stored(term: Node, shifted: Sequence[Node], estimate: Estimates) -> Node | None:
    """The term's value, with each part that holds a reduction and lacks some index read from a tensor.

    A sum for each `y` would otherwise become a sum for each `p - i`, which is one for each pair of `p` and `i`.
    """
    domain, reducing = frozenset(term.bound), set[Node]()
    for step in nodes.walk(term.args[:1], nodes.is_tensor):
        if not nodes.is_tensor(step) and (step.op == "Reduce" or not reducing.isdisjoint(step.args)):
            reducing.add(step)

    def is_part(step: Node) -> bool:
        is_moved = step in reducing and step.free < domain and not step.free.isdisjoint(shifted)
        return is_moved and not step.open_scans and step.op != "Recurrence"

    parts = [*filter(is_part, nodes.walk(term.args[:1], lambda step: step not in reducing or is_part(step)))]
    if not all(estimate.is_small(part.free) for part in parts):
        return None
    stored = {part: rewriting.stored(part, memory_order([part], part.free, estimate)) for part in parts}
    return rewriting.replace(term.args[:1], stored)[0]


def _is_known(value: Node) -> bool:
    """Whether it is a finite number that depends on no data: a constant, or a size as a float."""
    source = value.args[0] if value.op == "Cast" else value
    return source.op == "Size" or (source.op == "Constant" and abs(source.number) < float("inf") and source.number != 0)


def _vanishes(value: Node, place: Node, size: Dim, depth: int = 4) -> bool:
    """Whether the value is 0 anyway wherever the place is outside `range(size)`."""
    if value.op == "Read":
        axes = zip(value.guards, value.places, value.args[0].shape)
        return any(guard and n == size and places.linear(at) == places.linear(place) for guard, at, n in axes)
    if depth == 0 or value.op not in ("Mul", "Div", "Neg"):
        return False
    zeros = [_vanishes(arg, place, size, depth - 1) for arg in value.args]
    if value.op == "Div":
        return zeros[0] and _is_known(value.args[1])
    return any(zeros) and all(zero or _is_known(arg) for zero, arg in zip(zeros, value.args))
