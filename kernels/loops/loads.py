"""Flattening a stage: each Read becomes a Load, which has a position in memory in place of a place for each axis.

A Load's arguments are a condition, outside which it gives 0 and touches nothing, and then the terms of its position.
"""

import collections
import functools
import itertools
from collections.abc import Collection, Sequence
from typing import NamedTuple

from opframe.loops import nodes, places, rewriting
from opframe.loops.nodes import Node
from opframe.schema.size import Dim

from .costs import strides_of
from .stages import Stage


class ArrayAccess(NamedTuple):
    """The attribute of a Load."""

    array: Node
    strides: tuple[Dim, ...]  # in elements, for each term
    offset: Dim
    has_slack: bool = False  # whether each row has room past its end for the rest of a vector


def load(array: Node, position: places.Linear, condition: Node = nodes.TRUE, has_slack: bool = False) -> Node:
    """Terms that are not indices are summed where they depend on the same indices, so they can be computed as one."""
    terms = {term: stride for term, stride in position.terms.items() if term.op == "Index"}
    computed: dict[frozenset[Node], dict[Node, Dim]] = collections.defaultdict(dict)
    for term, stride in position.terms.items():
        if term.op != "Index":
            computed[term.free][term] = stride
    terms |= {places.Linear(group, 0).value(): 1 for group in computed.values()}
    return nodes.node(
        "Load", [condition, *terms], array.dtype, ArrayAccess(array, tuple(terms.values()), position.offset, has_slack)
    )


def as_loads(roots: Sequence[Node], slack: Collection[Node] = ()) -> list[Node]:
    """`slack` holds the arrays whose rows are padded to whole vectors."""

    def visit(_: Node, new: Node) -> Node | None:
        if new.op != "Read":
            return None
        array, condition = new.args[0], nodes.inside(new.places, new.args[0].shape, new.guards)
        return load(array, strides_of(new), condition, array in slack and new.places[-1].op == "Index")

    return rewriting.rewrite(roots, visit)


def loads_in(roots: Sequence[Node]) -> list[Node]:
    return [step for step in nodes.walk(roots) if step.op == "Load"]


@functools.lru_cache(maxsize=4096)
def stride_along(access: Node, index: Node) -> Dim | None:
    """How far a Load moves for one step of the index. `None` if that is not constant."""
    terms = strides_of(access).terms
    return None if any(index in term.free for term in terms if term is not index) else terms.get(index, 0)


def merge_indices(stage: Stage) -> Stage:
    """Replace two indices by one wherever every Load walks them as one, such as the rows and columns of images."""
    while pair := _mergeable(stage):
        stage = _merged(stage, *pair)
    return stage


def _mergeable(stage: Stage) -> tuple[Node, Node] | None:
    steps = nodes.walk(stage.roots)
    groups = [set(stage.indices), set(stage.shared), *(set(step.bound) for step in steps if step.op == "Reduce")]
    forms = [strides_of(step).terms for step in steps if step.op == "Load"]
    as_values = {
        arg for step in steps if step.op != "Load" for arg in (step.args[:1] if step.op == "Reduce" else step.args)
    }
    free = nodes.in_order(set().union(*groups) - as_values - {statement.value for statement in stage.statements})
    for outer, inner in itertools.permutations(free, 2):
        together = all((outer in group) == (inner in group) for group in groups)
        if together and all(form.get(outer, 0) == form.get(inner, 0) * inner.extent for form in forms):
            return outer, inner
    return None


def _merged(stage: Stage, outer: Node, inner: Node) -> Stage:
    both = nodes.index(outer.extent * inner.extent)

    def kept(indices: Collection[Node]) -> list[Node]:
        return [both if index is inner else index for index in indices if index is not outer]

    def visit(_: Node, new: Node) -> Node | None:
        if new.op == "Reduce":
            return nodes.node("Reduce", [new.args[0], *kept(new.bound)], new.dtype, new.attr)
        if new.op != "Load" or inner not in new.args:
            return None
        strides = tuple(stride for term, stride in zip(new.args[1:], new.attr.strides) if term is not outer)
        return nodes.node("Load", kept(new.args), new.dtype, new.attr._replace(strides=strides, has_slack=False))

    stage = stage.rewritten(lambda roots: rewriting.rewrite(roots, visit))
    return stage._replace(indices=tuple(kept(stage.indices)), shared=frozenset(kept(stage.shared)))


def stored_in(array: Node, indices: Sequence[Node]) -> Node:
    """The Load of an array that has an axis for each index."""
    return as_loads([nodes.read(array, indices)])[0]
