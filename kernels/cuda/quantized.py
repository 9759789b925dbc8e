"""The quantized ops, plainly: a thread sums the terms of one result."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from opframe.loops.loop import Formula
from opframe.loops.rules import broadcast
from opframe.runtime.call import Call
from opframe.runtime.registry import planner
from opframe.schema.tensor import c_strides

from ..rules.quantizing import conversion, requantization, slots_of
from .convolution import Convolution
from .indexing import Access, IndexSpace, Source, Steps, merged, packed, plus, walk_of
from .language import blocks_for, constant, convert, evaluate, items, loop, registers
from .launch import Buffer, GridStep, Program
from .loops.planning import loop_program


@planner("QuantizeLinear", device="cuda")
@planner("DequantizeLinear", device="cuda")
def plan_conversion(call: Call) -> Program:
    return loop_program(call, broadcast(*conversion(call)))


def _integer_sums(
    left: Source,
    right: Any,
    y: Any,
    others: Sequence[Any],
    points: IndexSpace,
    terms: IndexSpace,
    *,
    formula: Formula | None,
) -> None:
    """`others` are the two zero points, the bias, and then what `formula` takes after the sum."""
    for item in items(points.total):
        start = points.at(item)
        values = [constant(0, np.int32) if x is None else x.load(at[0]) for x, at in zip(others, start[3:])]
        left_zero, right_zero, bias = (convert(value, np.int32) for value in values[:3])
        total = registers([bias])
        for term in loop(0, terms.total):
            here, there = plus(start[:2], terms.at(term))
            offset, hits = left.locate(here)
            centred = convert(left.data.load(offset, hits), np.int32) - left_zero
            product = centred * (convert(right.load(there[0]), np.int32) - right_zero)
            total[0] = total[0] + (product if hits is True else product * convert(hits, np.int32))
        y.store(start[2][0], total[0] if formula is None else evaluate(formula, [total[0], *values[3:]]))


def _program(
    call: Call, sizes: Steps, summed: Sequence[Hashable], arrays: Sequence[Access], steps: dict[int, Steps]
) -> Program:
    """`arrays` are left, right and result. `steps` tells by slot how a term with several values follows the axes."""
    slots, (left, right, y) = slots_of(call), arrays
    listed = [slots.x_zero_point, slots.w_zero_point, slots.bias[0] if slots.bias else None]
    listed += [*slots.scales, slots.y_zero_point] if slots.scales else []
    others = [
        None if slot is None or call.inputs[slot] is None else Buffer(slot, call.inputs[slot].dtype) for slot in listed
    ]
    several = [other is not None and call.inputs[other.slot].size > 1 for other in others]
    accesses = [
        *arrays,
        *(Access(x, steps[x.slot]) if x and many else Access(y.buffer, {}) for x, many in zip(others, several)),
    ]
    points = walk_of(merged(sizes, reversed(list(y.steps)), accesses), accesses)
    terms = walk_of(merged(sizes, summed, [left, right]))
    formula = requantization(y.buffer.dtype) if slots.scales else None
    arguments = left.source, right.buffer, y.buffer, others, points, terms
    return Program([GridStep(_integer_sums, blocks_for(points.total), *arguments, formula=formula)])


def _buffers(call: Call) -> list[Buffer]:
    slots, types = slots_of(call), [*call.inputs, *call.outputs]
    return [Buffer(slot, types[slot].dtype) for slot in (slots.x, slots.w, len(call.inputs))]


@planner("ConvInteger", device="cuda")
@planner("QLinearConv", device="cuda")
def plan_integer_conv(call: Call) -> Program:
    x, w, y = _buffers(call)
    at = Convolution(call, call.inputs[x.slot].shape[0], call.inputs[w.slot])
    arrays = at.under_taps(x, at.x_axes), at.plain(w, at.w_axes), at.plain(y, at.y_axes)
    by_filter: dict[int, Steps] = dict.fromkeys(range(len(call.inputs)), packed(at.sizes, ["g", "m"]))
    return _program(call, at.sizes, at.w_axes[2:], arrays, by_filter)


@planner("MatMulInteger", device="cuda")
@planner("QLinearMatMul", device="cuda")
def plan_integer_matmul(call: Call) -> Program:
    slots, (left, right, y) = slots_of(call), _buffers(call)
    a, b = call.inputs[left.slot].shape, call.inputs[right.slot].shape
    a, b = (1, *a) if len(a) == 1 else a, (*b, 1) if len(b) == 1 else b
    sizes: dict[Any, int] = dict(enumerate(np.broadcast_shapes(a[:-2], b[:-2])))
    batch = list(sizes)
    sizes |= {"row": a[-2], "column": b[-1], "depth": a[-1]}

    def steps(shape: Sequence[int], *matrix: str) -> Steps:
        pairs = zip([*batch, *matrix][::-1], shape[::-1], c_strides(tuple(shape))[::-1])
        return {axis: step for axis, size, step in pairs if size > 1}

    arrays = [Access(left, steps(a, "row", "depth")), Access(right, steps(b, "depth", "column"))]
    by_slot = {slot: steps(x.shape, "row", "column") for slot, x in enumerate(call.inputs) if x is not None}
    for slot in (slots.x_zero_point, *slots.scales[:1]):
        if call.inputs[slot] is not None and call.inputs[slot].ndim == 1:
            by_slot[slot] = {"row": 1}
    return _program(call, sizes, ["depth"], [*arrays, Access(y, packed(sizes, [*batch, "row", "column"]))], by_slot)
