"""A convolution's windows as axes of a product, over channels-last images that hold their own padding."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from opframe.runtime.call import Call

from .copying import contiguous_strides
from .native import host
from .native.frontend import inlined
from .native.simd import load, splat, store
from .native.tasks import Buffer, Step, task

LANES = host.lanes("float32")


class Images(NamedTuple):
    """A batch of images, once `steps` have run."""

    steps: list[Step]
    buffer: Buffer
    image_stride: int
    strides: tuple[int, ...]  # of the spatial axes


@inlined
def _fill(target: Any, count: int, value: Any) -> None:
    if count < LANES:
        for i in range(count):
            target[i] = value
        return
    for at in range(0, count, LANES):
        store(target + min(at, count - LANES), splat(value, LANES))


@task
def _pad_lines(begin: int, end: int, x: Any, padded: Any, sources: Any, sizes: tuple[int, ...], value: Any) -> None:
    """`sources` has the offset in its image of each padded line, or -1 for one that is all padding."""
    lines, image_size, before, length, after = sizes
    image, line = divmod(begin, lines)
    for item in range(begin, end):
        target = padded + item * (before + length + after)
        if sources[line] < 0:
            _fill(target, before + length + after, value)
        else:
            source = x + (image * image_size + sources[line])
            _fill(target, before, value)
            target += before
            if length < LANES:
                for i in range(length):
                    target[i] = source[i]
            else:
                for at in range(0, length - LANES, LANES):
                    store(target + at, load(source + at, LANES))
                store(target + (length - LANES), load(source + (length - LANES), LANES))
            _fill(target + length, after, value)
        image, line = (image, line + 1) if line + 1 < lines else (image + 1, 0)


def padded_images(
    call: Call, source: Buffer, shape: Sequence[int], begins: Sequence[int], ends: Sequence[int]
) -> Images:
    """`source` itself where it needs no padding, and otherwise a copy with zeros around each image."""
    batch, *size, channels = shape
    if not any([*begins, *ends]):
        image_stride, *strides, _ = contiguous_strides(shape)
        return Images([], source, image_stride, tuple(strides))
    dtype = np.dtype(source.dtype)
    padded_shape = (batch, *map(sum, zip(size, begins, ends)), channels)
    padded = Buffer(call.workspace(math.prod(padded_shape), dtype), dtype)
    lines = np.arange(math.prod(size[:-1])).reshape(1, *size[:-1]) * size[-1] * channels
    sources = np.pad(lines, [(0, 0), *zip(begins[:-1], ends[:-1])], constant_values=-1).ravel()
    sizes = (
        len(sources),
        math.prod(shape[1:]),
        *(pixels * channels for pixels in (begins[-1], size[-1], ends[-1])),
    )
    moved = 2 * math.prod(padded_shape) * dtype.itemsize
    step = Step(_pad_lines, batch * len(sources), source, padded, sources, sizes, dtype.type(0), bytes=moved)
    image_stride, *strides, _ = contiguous_strides(padded_shape)
    return Images([step], padded, image_stride, tuple(strides))


def window_images(call: Call, source: Buffer, shape: Sequence[int]) -> Images:
    """The images under `call.window`, padded as far as its windows reach."""
    w = call.window
    ends = [
        max((output - 1) * stride + (kernel - 1) * dilation + 1 - begin - size, 0)
        for size, kernel, stride, dilation, begin, output in zip(
            w.size, w.kernel, w.stride, w.dilation, w.pad_begin, w.output
        )
    ]
    return padded_images(call, source, shape, w.pad_begin, ends)
