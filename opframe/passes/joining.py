"""Joins the loops of several ops, the *members*, into one. Where one read another's result, it now computes it."""

import functools
import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from opframe.graph.nodes import Blob, Op, data_inputs
from opframe.loops import nodes, rewriting
from opframe.loops.loop import BoundLoop, Formula, Loop, operands_of
from opframe.loops.nodes import Node
from opframe.loops.rules import formula_of, loop_of
from opframe.passes.premises import NeedsSizes, Premises
from opframe.passes.queries import constant_value
from opframe.runtime.fused import loop_op
from opframe.schema.size import Dim, Size, names_in, substitute, symbol
from opframe.schema.tensor import DType, Shape


def joined_op(members: Sequence[Op], outputs: Sequence[Blob], premises: Premises) -> Op:
    """One op for the members, which are in the order in which they run. Its outputs have one shape."""
    if all(op._schema.is_pointwise for op in members):
        return joined_pointwise(members, outputs)
    operands, loop = _joined_loop(members, outputs, premises)
    return loop_op([op.type for op in members], loop, operands, outputs, members[-1].origin)


def joined_pointwise(members: Sequence[Op], outputs: Sequence[Blob]) -> Op:
    operands, formula = joined_formula(members, outputs)
    return loop_op([op.type for op in members], formula, operands, outputs, members[-1].origin)


def _literals_among(operands: list[Blob]) -> dict[Blob, Node]:
    """The scalar constants to write into the loop, unless the result would lose an axis without them."""
    scalars = {blob: constant_value(blob) for blob in operands if math.prod(blob.shape) == 1}
    found = {blob: nodes.constant(value.flat[0], blob.dtype) for blob, value in scalars.items() if value is not None}
    ranks = [blob.ndim for blob in operands if blob not in found]
    return found if ranks and max(ranks) == max(blob.ndim for blob in operands) else {}


def _sources(members: Sequence[Op]) -> tuple[list[Blob], dict[Blob, Node]]:
    """What the members read from outside: the operands, and the literals."""
    made = {blob for op in members for blob in op.outputs}
    read = list(dict.fromkeys(blob for op in members for blob in data_inputs(op) if blob not in made))
    literals = _literals_among(read)
    return [blob for blob in read if blob not in literals], literals


def joined_formula(members: Sequence[Op], outputs: Sequence[Blob]) -> tuple[list[Blob], Formula]:
    operands, values = _sources(members)
    dtypes = tuple(blob.dtype for blob in operands)
    values |= zip(operands, operands_of(dtypes))
    for op in members:
        values |= zip(op.outputs, formula_of(op._schema, op._typed).on([values[blob] for blob in data_inputs(op)]))
    return operands, Formula(tuple(values[blob] for blob in outputs), dtypes)


class _Member(NamedTuple):
    loop: Loop
    sizes: tuple[Dim, ...]  # what each of the loop's `dims` is in the joined loop
    sources: tuple[int | Node | None, ...]  # for each input: the number of a tensor, or a literal


class _SizeNames:
    """Gives a name to each set of sizes that must be equal, by union-find.

    The joined loop has these names in place of numbers, so nets that differ only in their sizes share its code.
    """

    def __init__(self, batches: Sequence[Hashable], premises: Premises) -> None:
        self._batches, self._premises = batches, premises
        self._same_as: dict[Hashable, Hashable] = {}
        self._names: dict[Hashable, str] = {}
        self.sizes: dict[str, Dim] = {}

    def _first(self, key: Hashable) -> Hashable:
        while key in self._same_as:
            key = self._same_as[key]
        return key

    def tie(self, first: Hashable, second: Hashable) -> None:
        if (first := self._first(first)) != (second := self._first(second)):
            self._same_as[second] = first

    def of(self, key: Hashable, size: Dim) -> Dim:
        kind = self._premises.class_of(size)
        # A batch of one keeps its name, so that it needs no code of its own.
        if kind == 0 or (kind == 1 and self._first(key) not in map(self._first, self._batches)):
            return kind
        name, sign = self._names.setdefault(self._first(key), f"size {len(self._names)}"), min(kind, 1)
        self.sizes[name] = size * sign
        return symbol(name) * sign


def _joined_loop(members: Sequence[Op], outputs: Sequence[Blob], premises: Premises) -> tuple[list[Blob], BoundLoop]:
    operands, literals = _sources(members)
    numbers = {blob: k for k, blob in enumerate([*operands, *(blob for op in members for blob in op.outputs)])}
    loops, names = (
        {op: loop_of(op._schema, op._typed) for op in members},
        _SizeNames([(op.outputs[0], 0) for op in members], premises),
    )
    for op, (loop, sizes) in loops.items():
        if any(isinstance(size, Size) and premises.class_of(size) < 0 for size in sizes.values()):
            raise NeedsSizes(names_in(tuple(sizes.values())), is_lasting=False)
        for blob, tensor in zip((*op.inputs, *op.outputs), (*loop.inputs, *loop.outputs)):
            for axis, dim in enumerate(tensor.shape if tensor else ()):
                if isinstance(dim, Size):
                    names.tie((blob, axis), (op, dim))
    parts = [
        _Member(
            loop,
            tuple(names.of((op, dim), substitute(dim, sizes)) for dim in loop.dims),
            tuple(literals.get(blob) or numbers.get(blob) for blob in op.inputs),
        )
        for op, (loop, sizes) in loops.items()
    ]
    types = [(tuple(names.of((x, axis), n) for axis, n in enumerate(x.shape)), x.dtype) for x in operands]
    loop = _composed(tuple(parts), tuple(types), tuple(numbers[blob] for blob in outputs))
    return operands, BoundLoop(loop, names.sizes)


@functools.lru_cache(maxsize=1024)
def _composed(
    members: tuple[_Member, ...], operands: tuple[tuple[Shape, DType], ...], outputs: tuple[int, ...]
) -> Loop:
    arrays = tuple(nodes.array(position, *operand) for position, operand in enumerate(operands))
    tensors = list(arrays)
    for member in members:
        tensors += _attached(member, tensors)
    first, *others = (tensors[number] for number in outputs)
    at = [nodes.flattened(axis) for axis in first.axes] if others else []  # alone, it may be a scan or a scatter
    alike = [nodes.build(rewriting.element(other, at, [False] * len(at)), first.axes) for other in others]
    return Loop((first, *alike), arrays)


def _attached(member: _Member, tensors: Sequence[Node]) -> list[Node]:
    """The member's outputs, with each read of an input replaced by a tensor's element or by a literal."""

    def visit(old: Node, new: Node) -> Node | None:
        if old.op != "Read" or old.args[0].op != "Array":
            return None
        source = member.sources[old.args[0].attr[0]]
        if isinstance(source, Node):
            return nodes.where_or_zero(nodes.inside(new.places, new.args[0].shape, new.attr), source)
        tensor = tensors[source]
        return (nodes.read if tensor.op == "Array" else rewriting.element)(tensor, new.places, new.attr)

    return rewriting.rewrite(
        rewriting.with_sizes(member.loop.outputs, dict(zip(member.loop.dims, member.sizes))), visit
    )
