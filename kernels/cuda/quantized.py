"""The quantized ops. Each is a loop for the code generator, so a product gets no tiles and no int8 instructions."""

from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from opframe.loops import nodes
from opframe.loops.nodes import Node
from opframe.loops.rules import broadcast
from opframe.runtime.call import Call
from opframe.runtime.registry import planner

from ..rules.quantizing import conversion, requantization, slots_of
from .convolution import ConvolutionAxes
from .launch import GridProgram
from .loops.named_axes import NamedLoop
from .loops.planning import loop_program

_INT32 = np.dtype(np.int32)


@planner("QuantizeLinear", device="cuda")
@planner("DequantizeLinear", device="cuda")
def plan_conversion(call: Call) -> GridProgram:
    return loop_program(call, broadcast(*conversion(call)))


def _integer_sums(
    call: Call,
    loop: NamedLoop,
    axes: Mapping[int, Sequence[Hashable]],
    summed: Sequence[Hashable],
    result: Sequence[Hashable],
    pixels: Mapping[Hashable, Node] | None = None,
) -> GridProgram:
    """Plan `bias + sum((x - x_zero_point) * (w - w_zero_point))`, requantized if the op has scales.

    `axes` has the axes of each input that is present, by slot. A convolution reads x at `pixels`.
    """

    def read(slot: int, places: Mapping[Hashable, Node] | None = None) -> Node:
        return loop.read(slot, call.inputs[slot].dtype, axes[slot], places)

    def centred(codes: Node, zero_point: int) -> Node:
        wide = nodes.cast(codes, _INT32)
        return nodes.apply("Sub", wide, nodes.cast(read(zero_point), _INT32)) if zero_point in axes else wide

    slots = slots_of(call)
    x = read(slots.x, pixels)
    is_inside = nodes.inside(x.places, x.args[0].shape, x.attr)  # padding stands for the real 0, not for the code 0
    left = nodes.where_or_zero(is_inside, centred(x, slots.x_zero_point))
    total = loop.sum(nodes.apply("Mul", left, centred(read(slots.w), slots.w_zero_point)), summed)
    total = nodes.folded("Add", [total, *(read(slot) for slot in slots.bias if slot in axes)])
    if slots.scales:
        (total,) = requantization(call.outputs[0].dtype).on([total, *map(read, (*slots.scales, slots.y_zero_point))])
    return loop_program(call, loop.giving(total, result))


@planner("ConvInteger", device="cuda")
@planner("QLinearConv", device="cuda")
def plan_integer_conv(call: Call) -> GridProgram:
    slots = slots_of(call)
    at = ConvolutionAxes(call, call.inputs[slots.x].shape[0], call.inputs[slots.w])
    # A scale, a zero point or a bias has one value, or one for each filter.
    axes: dict[int, Sequence[Hashable]] = {k: [] if x.size == 1 else ["g", "m"] for k, x in enumerate(call.inputs) if x}
    axes |= {slots.x: at.x_axes, slots.w: at.w_axes}
    loop = NamedLoop(at.sizes)
    return _integer_sums(call, loop, axes, at.w_axes[2:], at.y_axes, at.pixels_under_taps(loop))


@planner("MatMulInteger", device="cuda")
@planner("QLinearMatMul", device="cuda")
def plan_integer_matmul(call: Call) -> GridProgram:
    slots = slots_of(call)
    a, b = call.inputs[slots.x].shape, call.inputs[slots.w].shape
    a, b = (1, *a) if len(a) == 1 else a, (*b, 1) if len(b) == 1 else b
    batch = {f"batch {axis}": size for axis, size in enumerate(np.broadcast_shapes(a[:-2], b[:-2]))}

    def named(shape: Sequence[int], *last: str) -> list[str]:
        """Name the axes of a shape that broadcasts, and leave out those of size 1."""
        names = [*batch, *last]
        return [name for name, size in zip(names[len(names) - len(shape) :], shape) if size != 1]

    axes = {slots.x: named(a, "row", "k"), slots.w: named(b, "k", "column")}
    for slot, x in enumerate(call.inputs):
        if x and slot not in axes:  # a vector of scales or zero points goes by the rows of `a`, or the columns of `b`
            by_row = x.ndim == 1 and slot in (slots.x_zero_point, *slots.scales[:1])
            axes[slot] = named(x.shape, "row") if by_row else named(x.shape, "row", "column")
    loop = NamedLoop(batch | {"row": a[-2], "column": b[-1], "k": a[-1]})
    return _integer_sums(call, loop, axes, ["k"], [*batch, "row", "column"])
