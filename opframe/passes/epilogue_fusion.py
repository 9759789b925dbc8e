"""Fuse a residual add and an activation into the kernel before them, where that kernel takes an epilogue."""

import math

from opframe.graph.net import Net
from opframe.graph.nodes import Op, data_inputs
from opframe.graph.rewriting import users_of
from opframe.loops import rewriting
from opframe.loops.loop import Formula, operands_of
from opframe.loops.nodes import Node
from opframe.passes.editing import with_fused
from opframe.passes.joining import joined_formula
from opframe.passes.queries import Users, first_kernel, runs_as_loop
from opframe.runtime.call import Epilogue
from opframe.runtime.fused import with_epilogue


def _only_reader(formula: Formula, value: Node) -> Node | None:
    readers = [step for step in formula.steps for operand in step.args if operand is value]
    return readers[0] if len(readers) == 1 else None


def _as_epilogue(formula: Formula) -> Epilogue | None:
    """The formula as `rule(clip(first + second, low, high))`, where each part is optional."""
    first, *others = operands_of(formula.operand_dtypes)
    at = _only_reader(formula, first) if others else first
    if at is None or len(others) > 1 or (others and (at.op != "Add" or at is not _only_reader(formula, others[0]))):
        return None
    bounds = {"Max": -math.inf, "Min": math.inf}
    for kind in bounds:
        if (reader := _only_reader(formula, at)) is not None and reader.op == kind:
            (bound,) = (operand.number for operand in reader.args if operand is not at)
            if bound is None or math.isnan(bound):
                continue
            if bound != 0 or reader.args[0] is at:  # the order decides a tie of 0 and -0
                bounds[kind], at = float(bound), reader
    (rest,) = rewriting.replace(formula.results, {at: first})
    return Epilogue(None, bounds["Max"], bounds["Min"], None if rest is first else Formula((rest,), (first.dtype,)))


def _fused(op: Op, device: str, users: Users, position: dict[Op, int]) -> tuple[Op, Op] | None:
    """The op before this pointwise one that can do its work as an epilogue, and the fused op that the two become."""

    def can_take_over(maker: Op) -> bool:
        kernel = len(maker.outputs) == 1 and not maker._schema.is_variadic and first_kernel(maker, device)
        return (
            bool(kernel and kernel.epilogue)
            and maker.outputs[0].dtype.kind == "f"
            and set(users[maker.outputs[0]]) == {op}
        )

    hosts = [blob._op for blob in data_inputs(op) if blob._op and can_take_over(blob._op)]
    if not hosts or len(op.outputs) > 1 or not runs_as_loop(op, device):
        return None
    operands, formula = joined_formula([op], op.outputs)
    if any(blob.type != op.outputs[0].type for blob in operands) or (epilogue := _as_epilogue(formula)) is None:
        return None
    host = max(hosts, key=position.__getitem__)
    if epilogue.rule and not first_kernel(host, device).is_built_in:  # type: ignore[union-attr]
        return None
    return host, with_epilogue(host, op, epilogue, *(blob for blob in operands if blob._op is not host))


def fuse_epilogues(net: Net, device: str) -> Net:
    users, position = users_of(net), {op: index for index, op in enumerate(net._ops)}
    fused = {op: pair for op in net._ops if op._schema.is_pointwise and (pair := _fused(op, device, users, position))}
    # The fused op runs in the follower's place, since the addend may not be ready in the host's.
    return with_fused(net, {op: new for op, (_, new) in fused.items()}, {host for host, _ in fused.values()})
