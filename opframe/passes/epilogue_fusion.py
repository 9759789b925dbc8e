"""Fuse a residual add and an activation into the kernel before them, where that kernel takes an epilogue."""

import math
from typing import Any

from opframe.graph.expansion import formula_of
from opframe.graph.net import Net
from opframe.graph.nodes import Blob, Fusion, Op, data_inputs
from opframe.graph.rewriting import Copier, users_of
from opframe.passes.literals import with_literals, without_literals
from opframe.passes.queries import first_kernel
from opframe.runtime.selection import is_generic
from opframe.schema.formula import Formula, Instruction, Term, trace


def _whole_formula(op: Op, formula: Formula) -> tuple[list[Blob], Formula]:
    read = list(dict.fromkeys(data_inputs(op)))
    operands = without_literals(read)

    def rule(*terms: Term) -> Term:
        values = with_literals(read, operands, terms)
        return formula(*(values[blob] for blob in data_inputs(op)))

    return operands, trace(rule, [blob.dtype for blob in operands])


def _only_reader(formula: Formula, index: int) -> int | None:
    readers = [at for at, step in enumerate(formula.instructions) for operand in step.operands if operand == index]
    return readers[0] if len(readers) == 1 else None


def _as_epilogue(formula: Formula) -> Fusion | None:
    """The formula as `rule(clip(first + second, low, high))`, where each part is optional."""
    steps, at = formula.instructions, 0
    operands = [index for index, step in enumerate(steps) if step.op == "Operand"]
    if operands != list(range(len(formula.operand_dtypes))) or len(operands) > 2:
        return None
    if len(operands) == 2:
        total = _only_reader(formula, 0)
        if total is None or total != _only_reader(formula, 1) or steps[total].op != "Add":
            return None
        at = total
    bounds = {"Max": -math.inf, "Min": math.inf}
    for kind in bounds:
        if (reader := _only_reader(formula, at)) is not None and steps[reader].op == kind:
            (bound,) = (steps[index] for index in steps[reader].operands if index != at)
            if bound.op != "Constant" or math.isnan(bound.constant):
                continue
            if bound.constant != 0 or steps[reader].operands[0] == at:  # the order decides a tie of 0 and -0
                bounds[kind], at = float(bound.constant), reader
    # What came before `at` is then unused, and tracing drops it.
    rest = Formula((*steps[:at], Instruction("Operand", (), steps[at].dtype, 0), *steps[at + 1 :]), ())
    rule = None if at == len(steps) - 1 else trace(lambda x: rest(x, x), [steps[at].dtype])
    return Fusion((), None, len(operands) == 2, bounds["Max"], bounds["Min"], rule)


def _fused(op: Op, device: str, users: dict[Blob, list[Op | None]], position: dict[Any, int]) -> tuple[Op, Op] | None:
    """The op that can take over this pointwise one, and what it becomes."""

    def can_take_over(blob: Blob) -> bool:
        kernel = blob._op and len(blob._op.outputs) == 1 and first_kernel(blob._op, device)
        return bool(kernel and kernel.epilogue) and blob.dtype.kind == "f" and set(users[blob]) == {op}

    if not (hosts := list(filter(can_take_over, data_inputs(op)))) or (formula := formula_of(op)) is None:
        return None
    if not op._fusion and not ((kernel := first_kernel(op, device)) and is_generic(kernel)):
        return None
    operands, formula = _whole_formula(op, formula)
    if any(blob.type != op.outputs[0].type for blob in operands) or (epilogue := _as_epilogue(formula)) is None:
        return None
    result = max(hosts, key=lambda blob: position[blob._op])
    host: Any = result._op
    if epilogue.rule and not first_kernel(host, device).is_built_in:
        return None
    fusion = epilogue._replace(ops=(host.type, *(op._fusion.ops if op._fusion else [op.type])))
    addend = [blob for blob in operands if blob is not result]
    return host, Op(host._schema, host._typed, (*host.inputs, *addend), op.outputs, host.origin, fusion)


def fuse_epilogues(net: Net, device: str) -> Net:
    users, position = users_of(net), {op: index for index, op in enumerate(net._ops)}
    fused = {
        op: pair for op in net._ops if op._schema.rules.pointwise and (pair := _fused(op, device, users, position))
    }
    if not fused:
        return net
    copier, hosts = Copier(net), {host for host, _ in fused.values()}
    for op in net._ops:
        if op not in hosts:  # a host runs in its follower's place, where the addend is ready
            copier.copy(fused[op][1] if op in fused else op)
    return copier.finish()
