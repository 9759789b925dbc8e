"""The planners of the 8-bit ops, which choose among this package's kernels."""

import math

import numpy as np

from opframe.runtime.call import Call
from opframe.runtime.registry import planner, takes_placement

from ...rules.quantizing import conversion, slots_of
from ..convolution.depthwise import is_depthwise
from ..convolution.direct import forward_product
from ..convolution.padding import is_scattered, window_images
from ..loops.planning import LoopOperand, formula_steps
from ..matmul import matrix_product
from ..native.tasks import Buffer
from ..native.threads import Program
from .depthwise import FEWEST_CHANNELS, depthwise_steps
from .product import integer_product_steps
from .terms import can_finish
from .winograd import suits_winograd, winograd_steps


@planner("QuantizeLinear", device="cpu")
@planner("DequantizeLinear", device="cpu")
def plan_conversion(call: Call) -> Program:
    formula, shapes = conversion(call)
    slots = [slot for slot, tensor in enumerate(call.inputs) if tensor is not None]
    return Program(formula_steps(call, formula, [*map(LoopOperand, slots, shapes)], len(call.inputs)), call.threads)


@planner("ConvInteger", device="cpu", order="NHWC")
@planner("QLinearConv", device="cpu", order="NHWC", epilogue=True)
@takes_placement
def plan_integer_conv(call: Call) -> Program | None:
    if not can_finish(call):
        return None
    slots = slots_of(call)
    features, weights = call.inputs[slots.x], call.inputs[slots.w]
    if is_depthwise(call, weights) and is_scattered(call.window):
        return None
    if is_depthwise(call, weights) and weights.shape[0] >= FEWEST_CHANNELS:
        return None if call._placement else Program(depthwise_steps(call), call.threads)
    padding = None if call.inputs[slots.x_zero_point] is None else Buffer(slots.x_zero_point, np.uint8)
    if suits_winograd(call, weights):
        return Program(winograd_steps(call, padding), call.threads)
    images = window_images(call, Buffer(slots.x, np.uint8), features.shape, padding)
    product = forward_product(call, images, weights)
    return Program([*images.steps, *integer_product_steps(call, product, images.buffer)], call.threads)


@planner("MatMulInteger", device="cpu")
@planner("QLinearMatMul", device="cpu", epilogue=True)
def plan_integer_matmul(call: Call) -> Program | None:
    """Scales and zero points that vary by row, or along the batch, are left to the composition."""
    slots = slots_of(call)
    per_row = [call.inputs[slot] for slot in (slots.x_zero_point, *slots.scales[:1])]
    per_column = [call.inputs[slot] for slot in (slots.w_zero_point, *slots.scales[1:2])]
    if any(t and t.size != 1 for t in per_row) or any(t and math.prod(t.shape[:-1]) != 1 for t in per_column):
        return None
    if not can_finish(call):
        return None
    a, b = call.inputs[slots.x].shape, call.inputs[slots.w].shape
    a, b = (1, *a) if len(a) == 1 else a, (*b, 1) if len(b) == 1 else b
    product = matrix_product(call.outputs[0].dtype, a, b)
    return Program(integer_product_steps(call, product, Buffer(slots.x, np.uint8)), call.threads)
