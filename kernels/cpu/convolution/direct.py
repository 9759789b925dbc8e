"""Direct convolution, channels last: rows are pixels, columns filters, and K the taps and channels."""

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
from .padding import Images, is_scattered, window_images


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


def direct_conv(call: Call) -> Program:
    features, weights, bias = call.inputs
    x, w, b, y = (Buffer(slot, call.outputs[0].dtype) for slot in range(4))
    y += call._output_rows.offset
    images = window_images(call, Buffer(0, np.uint16) if features.dtype == BFLOAT16 else x, features.shape)
    product = in_words(call, conv_product(call, images, weights))
    steps = product_steps(
        call, product, replace(images.buffer, dtype=x.dtype), w, y, None if bias is None else b, call.epilogue
    )
    return Program([*images.steps, *steps], call.threads)
