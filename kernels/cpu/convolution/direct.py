"""Direct convolution, channels last: rows are pixels, columns filters, and K the taps and channels."""

import math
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

LEAST_BYTES_A_BORDER = 256 << 10  # of the images; copying less takes no longer than the two steps of a border
LEAST_MIDDLE = 0.92  # of the outputs; a border reads all the weights for few rows


def conv_product(call: Call, images: Images, weights: ArrayType) -> Product:
    window, groups, output = call.window, call.attrs["group"], call.outputs[0]
    channels, filters = weights.shape[-1], weights.shape[0] // groups
    filter_stride, *tap_strides, _ = c_strides(weights.shape)
    image_stride, *pixel_strides, _ = c_strides((*output.shape[:-1], call._output_rows.row_stride))
    pixels = [
        Axis(size, left=stride * source, result=target)
        for size, stride, source, target in zip(window.output, window.stride, images.strides, pixel_strides)
    ]
    taps = [
        Axis(size, left=dilation * source, right=tap)
        for size, dilation, source, tap in zip(window.kernel, window.dilation, images.strides, tap_strides)
    ]
    return Product(
        output.dtype,
        batch=(Axis(groups, left=channels, right=filters * filter_stride, result=filters, bias=filters),),
        rows=(Axis(output.shape[0], left=images.image_stride, result=image_stride), *pixels),
        k=(*taps, Axis(channels, left=1, right=1)),
        columns=Axis(filters, right=filter_stride),
    )


@planner("Conv", device="cpu", order="NHWC", dtypes="float", epilogue=True)
@takes_placement
@takes_accesses(reads_in_words)
def plan_conv(call: Call) -> Program | None:
    return None if is_scattered(call.window) or has_only_left_narrow(call) else direct_conv(call)


def _worthwhile_boxes(call: Call) -> list[list[range]]:
    """Large images are read where they lie, and only what their borders cover is copied with its padding."""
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
        whole = conv_product(call, images, weights)
        batch, *pixels = whole.rows
        rows = batch, *(axis._replace(size=len(outputs)) for axis, outputs in zip(pixels, box))
        corner = y + sum(axis.result * outputs.start for axis, outputs in zip(pixels, box))
        product, left = in_words(call, replace(whole, rows=rows)), replace(images.buffer, dtype=x.dtype)
        steps += images.steps
        steps += product_steps(call, product, left, w, corner, None if bias is None else b, call.epilogue)
    return Program(steps, call.threads)
