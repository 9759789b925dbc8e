"""The gradients of a convolution, channels last."""

import itertools
import math
from typing import NamedTuple

from opframe.runtime.call import Call
from opframe.runtime.registry import planner
from opframe.schema.tensor import c_strides
from opframe.schema.window import Window

from ..native.tasks import Buffer
from ..native.threads import Program
from ..product.description import Axis, Product
from ..product.grids import merged
from ..product.planning import long_product_steps, product_steps
from .padding import is_scattered, padded_images, window_images


class Phase(NamedTuple):
    """Every stride-th position of one axis of the input. The same taps meet them all."""

    first: int
    positions: int
    taps: range  # descending, so that the outputs which they come from ascend
    outputs: range  # for the first position, a tap each; the next position's are one further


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
    """Of each spatial axis."""
    return list(map(_phases, window.size, window.kernel, window.stride, window.dilation, window.pad_begin))


@planner("ConvInputGradient", device="cpu", order="NHWC", dtypes="float")
def plan_input_gradient(call: Call) -> Program | None:
    return None if is_scattered(call.window) else direct_input_gradient(call)


def direct_input_gradient(call: Call) -> Program:
    """Each phase is an unstrided convolution of dY with some taps, so no inserted zero is multiplied."""
    (upstream, weights), (gradient,) = call.inputs, call.outputs
    window, groups, dtype = call.window, call.attrs["group"], gradient.dtype
    dy, w, dx = (Buffer(slot, dtype) for slot in range(3))
    channels, filters = weights.shape[-1], weights.shape[0] // groups
    axes = phases_of(window)
    begins = [max([0, *(-p.outputs[0] for p in phases if p.taps)]) for phases in axes]
    ends = [
        max([0, *(p.outputs[-1] + p.positions - size for p in phases if p.taps)])
        for phases, size in zip(axes, window.output)
    ]
    images = padded_images(call, dy, upstream.shape, begins, ends)
    filter_stride, *tap_strides, _ = c_strides(weights.shape)
    image_stride, *pixel_strides, _ = c_strides(gradient.shape)
    steps = list(images.steps)
    for phases in itertools.product(*axes):
        left, right, result = images.buffer, w, dx
        pixels, taps = [], []
        for phase, begin, stride, source, tap, target in zip(
            phases, begins, window.stride, images.strides, tap_strides, pixel_strides
        ):
            left += (phase.outputs.start + begin) * source
            right += phase.taps.start * tap
            result += phase.first * target
            pixels.append(Axis(phase.positions, left=source, result=stride * target))
            taps.append(Axis(len(phase.taps), left=phase.outputs.step * source, right=phase.taps.step * tap))
        product = Product(
            dtype,
            batch=(Axis(groups, left=filters, right=filters * filter_stride, result=channels),),
            rows=(Axis(gradient.shape[0], left=images.image_stride, result=image_stride), *pixels),
            k=(*taps, Axis(filters, left=1, right=filter_stride)),
            columns=Axis(channels, right=1),
        )
        steps += product_steps(call, product, left, right, result)
    return Program(steps, call.threads)


@planner("ConvWeightGradient", device="cpu", order="NHWC", dtypes="float")
def plan_weight_gradient(call: Call) -> Program | None:
    return None if is_scattered(call.window) else direct_weight_gradient(call)


def direct_weight_gradient(call: Call) -> Program:
    """Rows are filters, K is the pixels, and the columns are taps and channels adjacent in X."""
    (upstream, features), (gradient,) = call.inputs, call.outputs
    window, groups, dtype = call.window, call.attrs["group"], gradient.dtype
    dy, x, dw = (Buffer(slot, dtype) for slot in range(3))
    channels, filters = gradient.shape[-1], gradient.shape[0] // groups
    images = window_images(call, x, features.shape)
    filter_size = math.prod(gradient.shape[1:])
    image_stride, *pixel_strides, _ = c_strides(upstream.shape)
    pixels = [
        Axis(size, left=source, right=stride * target)
        for size, stride, source, target in zip(window.output, window.stride, pixel_strides, images.strides)
    ]
    tap_strides = [dilation * stride for dilation, stride in zip(window.dilation, images.strides)]
    runs = merged([*zip(window.kernel, tap_strides), (channels, 1)])
    columns = runs.pop()[0] if runs[-1][1] == 1 else 1
    run_strides = c_strides([*(size for size, _ in runs), columns])
    product = Product(
        dtype,
        batch=(
            Axis(groups, left=filters, right=channels, result=filters * filter_size),
            *(Axis(size, right=source, result=target) for (size, source), target in zip(runs, run_strides)),
        ),
        rows=(Axis(filters, left=1, result=filter_size),),
        k=(Axis(upstream.shape[0], left=image_stride, right=images.image_stride), *pixels),
        columns=Axis(columns, right=1),
    )
    return Program([*images.steps, *long_product_steps(call, product, dy, images.buffer, dw)], call.threads)
