"""Replacing ops by simpler ones: a composition by its parts, and an op on 16-bit floats by one between casts."""

import functools
from collections.abc import Callable, Iterable, Mapping

from opframe.errors import SchemaError, ShapeError
from opframe.graph.expansion import DEEPEST_COMPOSITION, OTHER_ORDER, compose, in_float32
from opframe.graph.net import Net
from opframe.graph.nodes import Blob, Op
from opframe.graph.queries import checked_inputs, is_dynamic
from opframe.graph.rewriting import Copier, pruned, rewrite
from opframe.passes.premises import NeedsSizes
from opframe.runtime.fused import host_of
from opframe.runtime.selection import candidates
from opframe.schema.widening import widened_positions

Decomposition = Callable[
    ..., object
]  # `f(net, op, *inputs)` appends the ops that replace `op`, and gives their results


class NeedsSegments(Exception):
    """A composition has brought in control flow, or an op that decides a size, so no one plan can run `net`."""

    def __init__(self, net: Net) -> None:
        self.net = net


def orders_on_offer(op: Op, device: str) -> list[str]:
    """The storage orders in which the device has a kernel for the op."""
    return [order for order in OTHER_ORDER if candidates(op._schema, op._typed, device, order)]


def as_composition(net: Net, op: Op, *inputs: Blob) -> object:
    """Appends the op's composition. A plugin's gets plain integers as sizes, and so does a built-in one that fails
    without.
    """
    if op._typed.names and not host_of(op._schema).is_built_in:
        raise NeedsSizes(op._typed.names)
    try:
        return compose(op._schema, op._typed, *inputs)
    except (TypeError, ShapeError):
        if op._typed.names:
            raise NeedsSizes(op._typed.names) from None
        raise


def decompose(net: Net, decompositions: Mapping[Op, Decomposition]) -> Net:
    def visit(copier: Copier, op: Op) -> bool:
        if op in decompositions:
            copier.replace(op, functools.partial(decompositions[op], copier.target, op))
            if decompositions[op] is as_composition:  # the op is gone, but its inputs' values must still be checked
                copier.target._checks += [(copier[op.inputs[i]], op, i) for i in checked_inputs(op)]
        return op in decompositions

    decomposed = rewrite(net, visit)
    if in_float32 in decompositions.values():  # the cast of an input that lends only its shape is dead
        decomposed = pruned(decomposed)
    if any(map(is_dynamic, decomposed._ops)):
        raise NeedsSegments(decomposed)
    return decomposed


def nested_too_deep(ops: Iterable[Op]) -> SchemaError:
    return SchemaError(f"{next(iter(ops)).type}: compositions nest past the limit of {DEEPEST_COMPOSITION} levels")


def widen_halves(net: Net, device: str) -> Net:
    """Put casts around each op that computes on 16-bit floats, unless a kernel is registered for that very dtype."""
    narrow = [
        op for op in net._ops if widened_positions(op._schema, op._typed.inputs) and not orders_on_offer(op, device)
    ]
    return decompose(net, dict.fromkeys(narrow, in_float32)) if narrow else net


def decompose_compositions(net: Net, device: str) -> Net:
    """Decompose the composed ops for which the device has no kernel in either order."""
    for _ in range(DEEPEST_COMPOSITION):
        net = widen_halves(net, device)
        composed = [op for op in net._ops if op._schema.rules.composition and not orders_on_offer(op, device)]
        if not composed:
            return net
        net = decompose(net, dict.fromkeys(composed, as_composition))
    raise nested_too_deep(composed)
