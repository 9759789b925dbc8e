"""Copies of a stage's arrays in a layout that suits it: with another axis last, or with zeros all round.

A gather of pixels from `X[n, c, y, x]` is a vector load from a copy with `c` last. A window that hangs over the
edge needs no test on a padded copy. Either pays only for an array that is read several times over.
"""

import collections
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from opframe.loops import nodes, places, rewriting
from opframe.loops.nodes import Node
from opframe.schema.size import Dim

from ...loops.costs import Estimates
from ...loops.stages import ArrayName, Stage, copying, role_of
from ..native import host

ROW_MULTIPLE = host.lanes(np.float32)
_WORTH_MOVING, _WORTH_PADDING = 4, 20  # reads of each element


class Layout(NamedTuple):
    before: list[Stage]
    stage: Stage
    after: list[Stage]
    slack: frozenset[Node] = frozenset()


def with_slack(shape: Sequence[Dim]) -> list[Dim]:
    return [*shape[:-1], (shape[-1] + ROW_MULTIPLE - 1) // ROW_MULTIPLE * ROW_MULTIPLE]


def layouts(stage: Stage, estimate: Estimates) -> Iterator[Layout]:
    """The stage on its arrays as they lie, and on each set of copies that may be quicker."""
    reads = collections.defaultdict(list)
    for step in nodes.walk(stage.roots):
        if step.op == "Read":
            reads[step.args[0]].append(step)
    tried = []
    for index in (None, *nodes.in_order({index for found in reads.values() for read in found for index in read.free})):
        axes = {array: _axis_to_move(array, found, index, estimate) for array, found in reads.items() if index}
        moves = {array: axis for array, axis in axes.items() if axis is not None}
        if moves not in tried:
            tried.append(moves)
            yield _padded(_moved(stage, moves), estimate)


def _reuse(array: Node, reads: Sequence[Node], estimate: Estimates) -> float:
    return sum(estimate.points(read.free) for read in reads) / estimate.elements(array)


def _axis_to_move(array: Node, reads: Sequence[Node], index: Node, estimate: Estimates) -> int | None:
    axes = {axis for read in reads for axis, place in enumerate(read.places) if index in place.free}
    if len(axes) != 1 or estimate.extent(index) < 3 or array.dtype.itemsize < 4:
        return None
    (axis,), reuse = axes, _reuse(array, reads, estimate)
    forms = [places.linear(place) for read in reads for place in read.places]
    is_direct = all(form.is_affine and form.terms.get(index, 1) == 1 for form in forms[axis :: len(array.shape)])
    is_gathered = not all(form.is_affine for form in forms)
    is_last = all(size == 1 for size in array.shape[axis + 1 :])
    # A read that leaves out an index of the stage is repeated along it, as one side of a matrix product is.
    return axis if is_direct and not is_last and reuse >= (0.5 if is_gathered else _WORTH_MOVING) else None


def _moved(stage: Stage, moves: Mapping[Node, int]) -> Layout:
    written = {statement.target.args[0]: statement.combine for statement in stage.statements}
    before, after, copies = [], [], {}
    for array, last in moves.items():
        if array in written and not written[array]:
            continue
        axes = (*(axis for axis in range(len(array.shape)) if axis != last), last)
        # The name tells the copies of an input apart by layout alone, so that stages share them.
        name = ArrayName("temporary", (array.attr[0], axes) if array not in written else next(nodes.serial_numbers))
        copy = nodes.array(name, with_slack([array.shape[axis] for axis in axes]), array.dtype)
        copies[array], built = (copy, axes), nodes.whole(array)
        if not (array in written and stage.clears):
            before.append(copying(copy, rewriting.transposed(built, axes)))
        if array in written:
            after.append(copying(array, nodes.build(nodes.read(copy, [built.bound[a] for a in axes]), built.axes)))
    shapes = {copy: tuple(array.shape[axis] for axis in axes) for array, (copy, axes) in copies.items()}

    def guard_true_size(_: Node, new: Node) -> Node | None:
        """The slack is not part of the tensor, so a guarded place in it must count as outside."""
        if new.op != "Read" or new.args[0] not in shapes or not new.attr[-1]:
            return None
        is_inside = nodes.apply("Inside", new.places[-1], nodes.size(shapes[new.args[0]][-1]))
        last = nodes.apply("Where", is_inside, new.places[-1], nodes.size(-1))
        return nodes.read(new.args[0], [*new.places[:-1], last], new.attr)

    moved = stage.rewritten(lambda roots: rewriting.rewrite(rewriting.rearranged(roots, copies), guard_true_size))
    # A vector may run past the end of its index only where that is the end of the row, or it would add to elements.
    targets = [(s.target.args[0], s.target.places[-1]) for s in moved.statements if s.target.args[0] in shapes]
    partly_written = {copy for copy, last in targets if last.op == "Index" and last.extent != shapes[copy][-1]}
    return Layout(before, moved, after, frozenset(shapes) - partly_written)


def _margins(array: Node, reads: Sequence[Node]) -> list[tuple[int, int]] | None:
    """How far the guarded reads reach before and past each axis, if that is the same at all sizes."""
    margins = [(0, 0)] * len(array.shape)
    for read in reads:
        for axis in (axis for axis, guard in enumerate(read.attr) if guard):
            ends = places.reach(form) if (form := places.linear(read.places[axis])).is_affine else None
            if ends is None:
                return None
            before, past = -ends[0], ends[1] + 1 - array.shape[axis]
            if not (isinstance(before, int) and isinstance(past, int)):
                return None
            margins[axis] = max(margins[axis][0], before), max(margins[axis][1], past)
    return margins if any(map(any, margins)) else None


def _padded(layout: Layout, estimate: Estimates) -> Layout:
    targets = {statement.target.args[0] for statement in layout.stage.statements}
    reads = collections.defaultdict(list)
    for step in nodes.walk(layout.stage.roots):
        if step.op == "Read" and step.args[0] not in targets and step.args[0] not in layout.slack:
            reads[step.args[0]].append(step)
    before, copies = list(layout.before), {}
    for array, found in reads.items():
        if _reuse(array, found, estimate) < _WORTH_PADDING or (margins := _margins(array, found)) is None:
            continue
        indices = [nodes.index(size + sum(margin)) for size, margin in zip(array.shape, margins)]
        copy = nodes.array(ArrayName("temporary", (array.attr[0], *margins)), [i.extent for i in indices], array.dtype)
        if estimate.elements(copy) <= 2 * estimate.elements(array) and role_of(array) != "table":
            at = [nodes.apply("Sub", index, nodes.size(low)) for index, (low, _) in zip(indices, margins)]
            source = nodes.read(array, at, [any(margin) for margin in margins])
            before.append(copying(copy, nodes.build(source, [(index,) for index in indices])))
            copies[array] = copy, margins

    def visit(old: Node, new: Node) -> Node | None:
        if old.op != "Read" or old.args[0] not in copies:
            return None
        copy, margins = copies[old.args[0]]
        return nodes.read(copy, [nodes.apply("Add", at, nodes.size(low)) for at, (low, _) in zip(new.places, margins)])

    return layout._replace(before=before, stage=layout.stage.rewritten(lambda roots: rewriting.rewrite(roots, visit)))
