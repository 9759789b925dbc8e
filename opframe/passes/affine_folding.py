"""Fold per-channel scales and shifts, such as SpatialBN's, into the weights and bias of the op before them."""

import math
from typing import Any

from opframe.graph.expansion import formula_of
from opframe.graph.net import Net
from opframe.graph.nodes import Blob, Op, data_inputs
from opframe.graph.rewriting import Copier, rewrite, users_of
from opframe.passes.queries import output_channel_axis
from opframe.passes.transposes import view_as
from opframe.runtime.lowering import steady_blobs


def _arithmetic(op: Op) -> tuple[str, Blob, Blob] | None:
    """The operator and operands of an op that is one sum, difference, product or quotient."""
    formula = None if any(operand.values for operand in op._schema.inputs) else formula_of(op)
    if formula is None or [step.op for step in formula.instructions[:-1]] != ["Operand"] * 2:
        return None
    last, inputs = formula.instructions[-1], data_inputs(op)
    if last.op not in ("Add", "Sub", "Mul", "Div"):
        return None
    left, right = (inputs[formula.instructions[index].value] for index in last.operands)
    return last.op, left, right


def _is_per_channel(operand: Blob, layer: Op) -> bool:
    rank = layer.outputs[0].ndim
    sizes = enumerate(operand.shape, rank - operand.ndim)
    return operand.ndim <= rank and all(size == 1 or axis == output_channel_axis(layer) for axis, size in sizes)


def _folded(layer: Op, operator: str, operand: Blob) -> Any:
    assert layer._schema.affine is not None
    net, inputs, (weights, bias) = operand.net, list(layer.inputs), layer._schema.affine
    count: Any = math.prod(operand.shape)
    vector = net._add("Expand", [view_as(operand, (count,))], shape=inputs[weights].shape[:1])
    if operator in ("Mul", "Div"):
        column = view_as(vector, (*vector.shape, *[1] * (inputs[weights].ndim - 1)))
        inputs[weights] = net._add(operator, [inputs[weights], column])
    if inputs[bias] is not None or operator in ("Add", "Sub"):
        inputs[bias] = net._add(operator, [0 if inputs[bias] is None else inputs[bias], vector])
    return net._add(layer._key, inputs, **layer.attrs)


def fold_affine(net: Net, device: str) -> Net:
    steady, users = steady_blobs(net, through_ops=True), users_of(net)
    # What an affine op with steady weights gives, also once something has been folded into it.
    layer_outputs = {
        op.outputs[0]
        for op in net._ops
        if op._schema.affine and all(op.inputs[i] is None or op.inputs[i] in steady for i in op._schema.affine)
    }

    def visit(copier: Copier, op: Op) -> bool:
        if layer_outputs.isdisjoint(op.inputs) or (arithmetic := _arithmetic(op)) is None:
            return False
        operator, x, operand = arithmetic
        if operator in ("Add", "Mul") and x not in layer_outputs:
            x, operand = operand, x
        if x not in layer_outputs or len(users[x]) > 1 or operand not in steady or op.outputs[0].type != x.type:
            return False
        if not _is_per_channel(operand, copier[x]._op):
            return False
        copier.replace(op, lambda *_: _folded(copier[x]._op, operator, copier[operand]))
        layer_outputs.add(op.outputs[0])
        return True

    return rewrite(net, visit) if layer_outputs else net
