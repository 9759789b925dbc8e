"""SoftmaxWithLoss, as a loop."""

import functools

from opframe.loops import nodes
from opframe.loops.loop import BoundLoop, Loop
from opframe.loops.nodes import apply
from opframe.loops.primitives import INT64
from opframe.runtime.call import Call
from opframe.runtime.registry import planner
from opframe.schema.size import symbol
from opframe.schema.tensor import DType

from .launch import Program
from .loops.planning import loop_program


@functools.cache
def _loop(dtype: DType, label_dtype: DType) -> Loop:
    row, column = nodes.index(symbol("rows")), nodes.index(symbol("columns"))
    logits, labels = nodes.array(0, [row.extent, column.extent], dtype), nodes.array(1, [row.extent], label_dtype)
    logit, zero, one = nodes.read(logits, [row, column]), nodes.constant(0, dtype), nodes.constant(1, dtype)
    peak = nodes.reduce("Max", logit, [column])
    shifted = apply("Sub", logit, peak)
    weight, is_peak = apply("Exp", shifted), apply("Equal", shifted, zero)
    # Summed apart from the peak's 1, small weights are not rounded away.
    small = nodes.reduce("Add", apply("Where", is_peak, zero, weight), [column])
    ties = nodes.reduce("Add", nodes.cast(is_peak, dtype), [column])
    picked = nodes.read(logits, [row, nodes.cast(nodes.read(labels, [row]), INT64)], [False, True])
    loss = apply("Sub", apply("Log1p", apply("Add", small, apply("Sub", ties, one))), apply("Sub", picked, peak))
    mean = apply("Div", nodes.reduce("Add", loss, [row]), nodes.cast(nodes.size(row.extent), dtype))
    probabilities = nodes.build(apply("Div", weight, apply("Add", small, ties)), [(row,), (column,)])
    return Loop((probabilities, nodes.build(mean, [])), (logits, labels))


@planner("SoftmaxWithLoss", device="cuda")
def plan_softmax_with_loss(call: Call) -> Program:
    ((rows, columns), dtype), labels = call.inputs
    return loop_program(call, BoundLoop(_loop(dtype, labels.dtype), {"rows": rows, "columns": columns}))
