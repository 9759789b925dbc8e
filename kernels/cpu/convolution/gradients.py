"""The gradients of a convolution as matrix products. That of the input is also known as transposed convolution."""

import itertools
import math
from typing import NamedTuple

from opframe.runtime.call import Call
from opframe.runtime.registry import planner
from opframe.schema.tensor import c_strides
from opframe.schema.window import Window

from ..native.tasks import Buffer
from ..native.threads import Program
from ..product.description import Axis, Product, along
from ..product.grids import merged
from ..product.planning import product_steps, split_k_steps
from .direct import conv_product
from .padding import is_scattered, padded_images, window_images


class Phase(NamedTuple):
    """Every stride-th position along one axis of the input. The same taps meet all these positions.

    With 3 taps, a stride of 2 and no padding, the even positions meet the taps 2 and 0, and the odd ones the tap 1.
    """

    first: int
    positions: int
    taps: range  # they descend, so that the outputs which they come from ascend
    outputs: range  # the output that each tap joins to the first position; for the next position each is one further


def _phases(size: int, kernel: int, stride: int, dilation: int, pad: int) -> list[Phase]:
    tap_step, output_step = stride // math.gcd(stride, dilation), dilation // math.gcd(stride, dilation)
    phases = []
    for first in range(min(stride, size)):
        meeting = [tap for tap in range(kernel) if (first + pad - tap * dilation) % stride == 0]
        taps = range(meeting[-1], -1, -tap_step) if meeting else range(0)
        output = (first + pad - taps.start * dilation) // stride if meeting else 0
        outputs = range(output, output + len(taps) * output_step, output_step)
        phases.append(Phase(first, len(range(first, size, stride)), taps, outputs))
    return phases


def phases_of(window: Window) -> list[list[Phase]]:
    """Returns the phases of each spatial axis."""
    return list(map(_phases, window.size, window.kernel, window.stride, window.dilation, window.pad_begin))


@planner("ConvInputGradient", device="cpu", order="NHWC", dtypes="float")
def plan_input_gradient(call: Call) -> Program | None:
    return None if is_scattered(call.window) else direct_input_gradient(call)


def direct_input_gradient(call: Call) -> Program:
    """Plans `dX = dY @ W.T`.

    Each phase is an unstrided convolution of dY with some taps, so no inserted zero is multiplied.
    """
    (upstream, weights), (gradient,), window = call.inputs, call.outputs, call.window
    dy, w, dx = (Buffer(slot, gradient.dtype) for slot in range(3))
    axes = phases_of(window)
    begins = [max([0, *(-p.outputs[0] for p in phases if p.taps)]) for phases in axes]
    ends = [
        max([0, *(p.outputs[-1] + p.positions - size for p in phases if p.taps)])
        for phases, size in zip(axes, window.output)
    ]
    images, dx_strides = padded_images(call, dy, upstream.shape, begins, ends), c_strides(gradient.shape)
    forward = conv_product(call, weights, dx_strides, images.strides)

    def turned(axis: Axis) -> Axis:
        return Axis(axis.size, left=axis.result, right=axis.right, result=axis.left)

    groups, filters = tuple(map(turned, forward.batch)), turned(forward.columns)
    (image, *pixels), (*taps, channels) = map(turned, forward.rows), map(turned, forward.k)
    steps = list(images.steps)
    for phases in itertools.product(*axes):
        left, right, result, rows, k = images.buffer, w, dx, [image], []
        for phase, begin, pixel, tap, dx_stride in zip(phases, begins, pixels, taps, dx_strides[1:]):
            left += (phase.outputs.start + begin) * pixel.left
            right += phase.taps.start * tap.right
            result += phase.first * dx_stride
            rows.append(pixel._replace(size=phase.positions))
            k.append(Axis(len(phase.taps), left=phase.outputs.step * pixel.left, right=phase.taps.step * tap.right))
        product = Product(gradient.dtype, batch=groups, rows=tuple(rows), k=(*k, filters), columns=channels)
        steps += product_steps(call, product, left, right, result)
    return Program(steps, call.threads)


@planner("ConvWeightGradient", device="cpu", order="NHWC", dtypes="float")
def plan_weight_gradient(call: Call) -> Program | None:
    return None if is_scattered(call.window) else direct_weight_gradient(call)


def direct_weight_gradient(call: Call) -> Program:
    """Plans `dW = dY.T @ X`, whose rows are the filters and whose K is the pixels.

    The columns must be adjacent in X, so they are the innermost run of taps and channels. Other taps join the batch.
    """
    (upstream, features), (gradient,) = call.inputs, call.outputs
    dy, x, dw = (Buffer(slot, gradient.dtype) for slot in range(3))
    images = window_images(call, x, features.shape)
    forward = conv_product(call, gradient, images.strides, c_strides(upstream.shape))

    def turned(axis: Axis) -> Axis:
        return Axis(axis.size, left=axis.result, right=axis.left, result=axis.right)

    runs = merged(along(forward.k, "left"))
    columns = runs.pop()[0] if runs[-1][1] == 1 else 1
    dw_strides = c_strides([*(size for size, _ in runs), columns])
    taps = [Axis(size, right=in_x, result=in_dw) for (size, in_x), in_dw in zip(runs, dw_strides)]
    product = Product(
        gradient.dtype,
        batch=(*map(turned, forward.batch), *taps),
        rows=(turned(forward.columns),),
        k=tuple(map(turned, forward.rows)),
        columns=Axis(columns, right=1),
    )
    return Program([*images.steps, *split_k_steps(call, product, dy, images.buffer, dw)], call.threads)
