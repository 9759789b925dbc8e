"""Direct convolution, as one matrix product that reads its windows in place. It is also known as implicit GEMM."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from opframe.runtime.call import Call
from opframe.runtime.registry import planner, takes_accesses, takes_placement
from opframe.schema.tensor import BFLOAT16, ArrayType, c_strides

from ..native.tasks import Buffer
from ..native.threads import Program
from ..product.bfloat16 import has_only_left_narrow, in_words, reads_in_words
from ..product.description import Axis, Product
from ..product.planning import product_steps
from .padding import Images, borders_apart, box_images, is_scattered, window_images

LEAST_BYTES_A_BORDER = 256 << 10  # copying smaller images takes no longer than the two steps that a border needs
LEAST_MIDDLE = 0.92  # this share of the outputs must need no padding, as a border reads all the weights for few rows


def conv_product(call: Call, weights: ArrayType, x_strides: Sequence[int], y_strides: Sequence[int]) -> Product:
    """Describes a convolution as `Y = X @ W`. Its gradients have the same axes, in other roles.

        batch: (groups,)    rows: (images, *output pixels)    k: (*taps, channels)    columns: filters

    `x_strides` and `y_strides` have the stride between images, and then that of each spatial axis.
    """
    window, groups = call.window, call.attrs["group"]
    channels, filters = weights.shape[-1], weights.shape[0] // groups
    filter_stride, *tap_strides, _ = c_strides(weights.shape)
    rows = zip((call.inputs[0].shape[0], *window.output), (1, *window.stride), x_strides, y_strides)
    taps = zip(window.kernel, window.dilation, x_strides[1:], tap_strides)
    return Product(
        call.outputs[0].dtype,
        batch=(Axis(groups, left=channels, right=filters * filter_stride, result=filters, bias=filters),),
        rows=tuple(Axis(size, left=stride * in_x, result=in_y) for size, stride, in_x, in_y in rows),
        k=(
            *(Axis(size, left=dilation * in_x, right=in_w) for size, dilation, in_x, in_w in taps),
            Axis(channels, left=1, right=1),
        ),
        columns=Axis(filters, right=filter_stride, result=1),
    )


def forward_product(call: Call, images: Images, weights: ArrayType) -> Product:
    """Describes a call of Conv, whose output may be some of the channels of a wider array."""
    y_strides = c_strides((*call.outputs[0].shape[:-1], call._output_rows.row_stride))
    return conv_product(call, weights, images.strides, y_strides)


@planner("Conv", device="cpu", order="NHWC", dtypes="float", epilogue=True)
@takes_placement
@takes_accesses(reads_in_words)
def plan_conv(call: Call) -> Program | None:
    return None if is_scattered(call.window) or has_only_left_narrow(call) else direct_conv(call)


def _worthwhile_boxes(call: Call) -> list[list[range]]:
    """Returns the boxes of outputs to compute one by one, or none if the whole images are better copied with padding.

    With boxes, the middle of a large image is read in place, and only the pixels under its borders are copied.
    """
    features, boxes = call.inputs[0], borders_apart(call.window)
    if len(boxes) < 2 or features.nbytes < LEAST_BYTES_A_BORDER * (len(boxes) - 1) or features.dtype == BFLOAT16:
        return []
    is_thin = math.prod(map(len, boxes[0])) >= LEAST_MIDDLE * math.prod(call.window.output)
    # The boxes share one packing of the weights, and a rule takes only rows that are evenly spaced.
    return boxes if is_thin and call._is_worth_packing(1) and not call.epilogue.rule else []


def direct_conv(call: Call) -> Program:
    features, weights, bias = call.inputs
    x, w, b, y = (Buffer(slot, call.outputs[0].dtype) for slot in range(4))
    y += call._output_rows.offset
    source, steps = Buffer(0, np.uint16) if features.dtype == BFLOAT16 else x, []
    parts = [(box, box_images(call, source, features.shape, box)) for box in _worthwhile_boxes(call)]
    for box, images in parts or [(list(map(range, call.window.output)), window_images(call, source, features.shape))]:
        whole = forward_product(call, images, weights)
        batch, *pixels = whole.rows
        rows = batch, *(axis._replace(size=len(outputs)) for axis, outputs in zip(pixels, box))
        corner = y + sum(axis.result * outputs.start for axis, outputs in zip(pixels, box))
        product, left = in_words(call, replace(whole, rows=rows)), replace(images.buffer, dtype=x.dtype)
        steps += images.steps
        steps += product_steps(call, product, left, w, corner, None if bias is None else b, call.epilogue)
    return Program(steps, call.threads)
