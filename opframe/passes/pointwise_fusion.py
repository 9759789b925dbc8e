"""Fuse chains of pointwise ops into one pass over memory, and into the reductions that read them."""

import math
from dataclasses import dataclass, field
from typing import Any

from opframe.graph.expansion import formula_of
from opframe.graph.net import Net
from opframe.graph.nodes import Blob, Fusion, Op, data_inputs
from opframe.graph.rewriting import Copier, users_of
from opframe.passes.literals import with_literals, without_literals
from opframe.passes.queries import first_kernel
from opframe.runtime.lowering import steady_blobs
from opframe.runtime.selection import is_generic
from opframe.schema.formula import FLOAT_ONLY, Formula, trace

MOST_OPERANDS = 14
MOST_INSTRUCTIONS = 96
CHEAP_INSTRUCTIONS = 5


@dataclass
class _Group:
    """An op that stays, and the pointwise ops that it computes on the way, last first."""

    root: Op
    members: list[Op] = field(default_factory=list)
    operands: set[Blob] = field(default_factory=set)
    instructions: int = 0

    @property
    def elements(self) -> Any:
        return math.prod((self.root.outputs if self.root._schema.rules.pointwise else self.root.inputs)[0].shape)


def _is_cheap_to_repeat(op: Op, formula: Formula) -> bool:
    """Computing it in each reader moves no more memory than reading its result would."""
    large = {blob for blob in data_inputs(op) if math.prod(blob.shape) == math.prod(op.outputs[0].shape)}
    slow = any(step.op in FLOAT_ONLY or step.op in ("Pow", "Div") for step in formula.instructions)
    return len(large) <= 1 and not slow and len(formula.instructions) <= CHEAP_INSTRUCTIONS


def _groups(net: Net, device: str) -> tuple[dict[Op, _Group], set[Op]]:
    users, steady = users_of(net), steady_blobs(net, through_ops=True)
    homes: dict[Op | None, list[_Group]] = {}  # the groups that compute each fusable op
    roots: dict[Op, _Group] = {}
    absorbed: set[Op] = set()
    for op in reversed(net._ops):
        if (kernel := first_kernel(op, device)) is None or not (is_generic(kernel) or kernel.takes_prologue):
            continue
        formula, (output,) = formula_of(op), op.outputs
        size = len(formula.instructions) if formula else 0
        readers = list({id(group): group for user in users[output] for group in homes.get(user, ())}.values())
        if (
            formula is not None
            and readers
            and all(user in homes for user in users[output])
            and (len(readers) == 1 or _is_cheap_to_repeat(op, formula))
            and all(
                # Not under a broadcast, which would repeat it, and not once a run if it could be folded.
                group.elements == math.prod(output.shape)
                and (output in steady) == (group.root.outputs[0] in steady)
                and len(group.operands.union(data_inputs(op))) <= MOST_OPERANDS + 1
                and group.instructions + size <= MOST_INSTRUCTIONS
                for group in readers
            )
        ):
            absorbed.add(op)
        else:
            readers = [roots.setdefault(op, _Group(op))]
        homes[op] = readers
        for group in readers:
            group.members += [op] if formula else []
            group.operands = group.operands.union(data_inputs(op)) - {output}
            group.instructions += size
    return roots, absorbed


def _fused(group: _Group) -> tuple[list[Blob], Fusion]:
    members = group.members[::-1]
    read = list(dict.fromkeys(blob for op in members for blob in data_inputs(op) if blob in group.operands))
    operands = without_literals(read)

    def rule(*terms: Any) -> Any:
        values = with_literals(read, operands, terms)
        for op in members:
            formula = formula_of(op)
            assert formula is not None
            values[op.outputs[0]] = formula(*(values[blob] for blob in data_inputs(op)))
        return values[members[-1].outputs[0]]

    types = tuple(op.type for op in dict.fromkeys([*members, group.root]))
    return operands, Fusion(types, trace(rule, [blob.dtype for blob in operands]))


def fuse_pointwise(net: Net, device: str) -> Net:
    roots, absorbed = _groups(net, device)
    copier = Copier(net)
    for op in net._ops:
        if op in roots and any(member is not op for member in roots[op].members):
            operands, fusion = _fused(roots[op])
            copier.copy(Op(op._schema, op._typed, tuple(operands), op.outputs, op.origin, fusion))
        elif op not in absorbed:
            copier.copy(op)
    return copier.finish()
