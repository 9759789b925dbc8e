"""Rewrites of a loop's outputs that help on every device."""

import collections
from collections.abc import Sequence

from opframe.loops import nodes, rewriting
from opframe.loops.nodes import Node

from .costs import Estimates
from .gathering import as_build

_CHEAP = 6  # instructions that are quicker done again than stored and read back
_LONGEST_UNROLLED, _MOST_UNROLLED_TERMS, _MOST_UNROLLED_NODES = 5, 9, 170


def simplified(outputs: Sequence[Node], estimate: Estimates) -> list[Node]:
    roots = _merge_scatters(outputs)
    roots = rewriting.rewrite(roots, lambda _, new: as_build(new, estimate) if new.op == "Scatter" else None)
    return _inline_builds(_fix_compared_sums(roots), estimate)


def with_short_reductions_unrolled(roots: Sequence[Node]) -> list[Node]:
    return rewriting.rewrite(roots, lambda _, new: _unrolled(new) if new.op == "Reduce" else None)


def _is_extreme(step: Node) -> bool:
    return step.op in ("Reduce", "Scatter") and step.combine in ("Max", "Min") and step.dtype.kind == "f"


def _fix_compared_sums(roots: Sequence[Node]) -> list[Node]:
    """`v == v.max(i)` computes `v` twice, perhaps in different loops, so the sums in `v` must have one order."""
    tests = [step for step in nodes.walk(roots) if step.op == "Equal" and step.args[0].dtype.kind == "f"]
    with_extremes: set[Node] = set()
    for step in nodes.walk(tests):
        if _is_extreme(step) or not with_extremes.isdisjoint(step.args):
            with_extremes.add(step)
    # A value that is compared with itself is only being tested for NaN.
    compared = set(nodes.walk(test for test in tests if test in with_extremes and test.args[0] is not test.args[1]))

    def visit(old: Node, new: Node) -> Node | None:
        if old not in compared or old.op != "Reduce" or old.combine != "Add" or old.dtype.kind != "f":
            return None
        value = new.args[0]
        for index in reversed(new.bound):
            value = nodes.reduce("Add", value, [index], in_order=True)
        return value

    return rewriting.rewrite(roots, visit) if compared else list(roots)


def _merge_scatters(roots: Sequence[Node]) -> list[Node]:
    """The sum of several scatters, such as one for each corner, is one scatter with all their terms."""
    users = collections.Counter(arg for step in nodes.walk(roots) for arg in step.args) + collections.Counter(roots)

    def is_lone_sum(read: Node) -> bool:
        tensor = read.args[0] if read.op == "Read" else read
        return tensor.op == "Scatter" and tensor.combine == "Add" and max(users[read], users[tensor]) <= 1

    def visit(_: Node, new: Node) -> Node | None:
        if new.op != "Add" or not all(map(is_lone_sum, new.args)):
            return None
        (first, *at), (second, *other) = (read.args for read in new.args)
        if (at, first.shape, new.args[0].attr) != (other, second.shape, new.args[1].attr):
            return None
        return nodes.read(nodes.scatter(first.args + second.args, first.shape, first.dtype), at, new.args[0].attr)

    return rewriting.rewrite(roots, visit)


def _inline_builds(roots: Sequence[Node], estimate: Estimates) -> list[Node]:
    """A Build is computed where it is read, unless that would repeat much work and it is small enough to keep."""
    reads: collections.Counter[Node] = collections.Counter()
    for step in nodes.walk(roots):
        if step.op == "Read" and step.args[0].op == "Build" and step.places != step.args[0].bound:
            reads[step.args[0]] += estimate.points(step.free)

    def visit(old: Node, new: Node) -> Node | None:
        if new.op != "Read" or (built := new.args[0]).op != "Build":
            return None
        if new.places != built.bound and estimate.is_small(built.bound):
            body, is_output = built.args[0], old.args[0] in roots
            repeats = reads[old.args[0]] / estimate.points(built.bound) + is_output
            is_costly = (repeats - 1) * estimate.costs([body])[body] > _CHEAP * repeats
            # Under other indices, a reduction is no longer the one that other stages compute, nor shared by a row.
            reduces = any(step.op == "Reduce" for step in nodes.walk([body], nodes.is_tensor))
            if is_costly or rewriting.moves_a_scan(body, built.bound) or (reduces and _is_shifted(new)):
                return None
        return rewriting.element(built, new.places, new.attr)

    return rewriting.rewrite(roots, visit)


def _is_shifted(read: Node) -> bool:
    return any(place.op != "Index" and place.free for place in read.places)


def _depending_on(index: Node, value: Node) -> list[Node]:
    return [step for step in nodes.walk([value], lambda step: index not in step.free) if index in step.free]


def _unrolled(reduced: Node) -> Node | None:
    """Unroll a reduction's short fixed indices, so that what they leave constant can move out of other loops."""
    body, left, (combine, in_order) = reduced.args[0], list(reduced.bound), reduced.attr
    room = _MOST_UNROLLED_TERMS
    for index in reversed(reduced.bound):
        if not isinstance(extent := index.extent, int) or not 0 < extent <= min(room, _LONGEST_UNROLLED):
            continue
        varying = _depending_on(index, body)
        if extent * len(varying) > _MOST_UNROLLED_NODES or any(step.op in ("Scan", "State") for step in varying):
            continue
        body, *terms = (rewriting.substitute(body, {index: nodes.size(k)}) for k in range(extent))
        for term in terms:
            body = _added(body, term) if combine == "Add" and not in_order else nodes.apply(combine, body, term)
        left.remove(index)
        room //= extent
    return nodes.reduce(combine, body, left, in_order) if len(left) < len(reduced.bound) else None


def _added(total: Node, term: Node) -> Node:
    """`total + term`, as a chain of multiply-adds if the term is a product or such a chain."""
    products = []
    while term.op == "MulAdd":
        products.append(term.args[:2])
        term = term.args[2]
    is_product = term.op == "Mul" and term.dtype.kind == "f"
    total = nodes.apply("MulAdd", *term.args, total) if is_product else nodes.apply("Add", total, term)
    for factors in reversed(products):
        total = nodes.apply("MulAdd", *factors, total)
    return total
