"""Dividing a loop into stages whose reads and writes are positions in memory, in a form that a card can run."""

from collections.abc import Mapping, Sequence

import numpy as np

from opframe.loops import nodes, places, rewriting
from opframe.loops.nodes import Node
from opframe.loops.primitives import BOOL, identity_of
from opframe.schema.size import Dim

from ...loops.costs import Estimates
from ...loops.loads import as_loads, load, merge_indices
from ...loops.stages import Stage, clearing, stages_of
from .scheduling import in_memory_order


def lowered(outputs: Mapping[int, Node], strides: Mapping[Node, Sequence[Dim]], estimate: Estimates) -> list[Stage]:
    """Return the stages that compute the outputs. `strides` has those of the inputs that are not contiguous."""

    def strided(_: Node, new: Node) -> Node | None:
        if new.op != "Read" or (array := new.args[0]) not in strides:
            return None
        position = places.NOTHING
        for place, stride in zip(new.places, strides[array]):
            position = position.plus(places.linear(place), stride)
        return load(array, position, nodes.inside(new.places, array.shape, new.attr))

    stages: list[Stage] = []
    for stage in stages_of(dict(zip(outputs, rewriting.rewrite(outputs.values(), _in_whole_words))), estimate):
        combines = {s.target.args[0]: s.combine for s in stage.statements if stage.clears and s.combine}
        stages += [*(clearing(array, combine) for array, combine in combines.items()), stage]
    flattened = [stage.rewritten(lambda roots: as_loads(rewriting.rewrite(roots, strided))) for stage in stages]
    return [in_memory_order(merge_indices(stage), estimate) for stage in flattened]


def _in_whole_words(_: Node, scatter: Node) -> Node | None:
    """Atomics take 4 or 8 bytes, so a scatter of smaller elements goes through a wider tensor."""
    if scatter.op != "Scatter" or scatter.dtype.itemsize >= 4:
        return None
    dtype, wide = scatter.dtype, np.dtype(np.float32 if scatter.dtype.kind == "f" else np.int32)
    combine = "Max" if (dtype, scatter.combine) == (BOOL, "Add") else scatter.combine
    terms = [nodes.term(nodes.cast(term.args[0], wide), term.places, term.attr, term.bound) for term in scatter.args]
    whole = nodes.whole(nodes.scatter(terms, scatter.shape, wide, combine))
    value = nodes.apply(combine, whole.args[0], nodes.constant(identity_of(combine, dtype), wide))
    return nodes.build(nodes.cast(value, dtype), whole.axes)
