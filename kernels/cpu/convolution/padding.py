"""Padded copies of images. In one, every window lies inside the array, so a product can read it by strides alone."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from opframe.errors import ShapeError
from opframe.runtime.call import Call
from opframe.schema.size import ceil_div
from opframe.schema.tensor import c_strides
from opframe.schema.window import Window, reached_pad_end

from ..native import host
from ..native.frontend import inlined
from ..native.simd import load, splat, store
from ..native.tasks import Buffer, Step, task
from ..native.values import Pointer

LANES = host.lanes("float32")
MOST_BYTES = 1 << 56  # this is beyond any address space, and well within 64-bit offsets


class Images(NamedTuple):
    """A batch of images, which `buffer` holds once `steps` have run."""

    steps: list[Step]
    buffer: Buffer
    strides: tuple[int, ...]  # between images, and then along each spatial axis


@inlined
def _fill(target: Pointer, count: int, value: Pointer) -> None:
    if count < LANES:
        for i in range(count):
            target[i] = value
        return
    for at in range(0, count, LANES):
        store(target + min(at, count - LANES), splat(value, LANES))


@inlined
def _source_line(line: int, axes: Pointer, rank: int) -> int:
    """Returns the line of the source that a line of the padded copy holds, or -1 if it is all padding.

    `axes` has three words for each axis, from the innermost on: its size, its first pad, and its padded size.
    """
    source, lines = 0, 1
    for axis in range(rank):
        size, begin, padded_size = axes[3 * axis], axes[3 * axis + 1], axes[3 * axis + 2]
        line, position = divmod(line, padded_size)
        if not begin <= position < begin + size:
            return -1
        source += (position - begin) * lines
        lines *= size
    return source + line * lines


@task
def _pad_lines(
    begin: int, end: int, x: Pointer, padded: Pointer, axes: Pointer, sizes: tuple[int, ...], fill: Pointer
) -> None:
    """An item is a *line*, which is the last spatial axis with its channels. `axes` describes the other axes."""
    (rank, before, length, after, line_stride), value = sizes, fill[0]
    for item in range(begin, end):
        target, line = padded + item * (before + length + after), _source_line(item, axes, rank)
        if line < 0:
            _fill(target, before + length + after, value)
        else:
            source = x + line * line_stride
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


def padded_images(
    call: Call,
    source: Buffer,
    shape: Sequence[int],
    begins: Sequence[int],
    ends: Sequence[int],
    fill: Buffer | None = None,
) -> Images:
    """Returns `source` itself if it needs no padding, and else a copy with zeros, or `fill[0]`, round each image.

    `begins` and `ends` are the pads of each spatial axis. A negative pad leaves pixels out.
    """
    batch, *size, channels = shape
    if max([*begins, *ends], default=0) <= 0:
        strides = c_strides(shape)[:-1]
        return Images([], source + -sum(begin * stride for begin, stride in zip(begins, strides[1:])), strides)
    dtype = np.dtype(source.dtype)
    padded_shape = (batch, *map(sum, zip(size, begins, ends)), channels)
    if math.prod(padded_shape[1:]) * max(batch, 1) * dtype.itemsize > MOST_BYTES:
        raise ShapeError(f"{call.op} pads its images to the shape {padded_shape}, which no memory holds")
    padded = Buffer(call.workspace(math.prod(padded_shape), dtype), dtype)
    *outer, _ = zip(size, begins, padded_shape[1:])
    axes = np.array(outer[::-1], np.int64)
    before, after = max(begins[-1], 0), max(ends[-1], 0)
    pixels = before, padded_shape[-2] - before - after, after, size[-1]
    sizes, source = (len(outer), *(count * channels for count in pixels)), source + (before - begins[-1]) * channels
    moved = 2 * math.prod(padded_shape) * dtype.itemsize
    value = fill or np.zeros(1, dtype)
    step = Step(_pad_lines, math.prod(padded_shape[:-2]), source, padded, axes, sizes, value, bytes=moved)
    return Images([step], padded, c_strides(padded_shape)[:-1])


def is_scattered(window: Window) -> bool:
    """Whether the windows lie so far apart that padded copies or stride phases would cost far more than the sums."""
    padded = math.prod(map(sum, zip(window.size, window.pad_begin, window.pad_end)))
    needed = math.prod(window.size) + math.prod(window.output) * math.prod(window.kernel)
    return bool(padded > 64 * needed + 4096 or math.prod(window.stride) > 4096)


def borders_apart(window: Window) -> list[list[range]]:
    """Divides the outputs into boxes: first the middle, whose windows need no padding, and then the borders.

    A box is a range for each axis. For 3 taps over 10 pixels padded by 1, the boxes are 1:9, 0:1 and 9:10.
    It returns no boxes if the middle is empty, or if some window lies wholly in the padding.
    """
    inner = []
    for span, stride, begin, end, count in zip(
        _spans(window), window.stride, window.pad_begin, reached_pad_end(window), window.output
    ):
        inner.append(range(ceil_div(begin, stride), count - ceil_div(end, stride)))
        if not inner[-1] or max(begin, end) >= span:
            return []
    whole = list(map(range, window.output))
    return [inner] + [
        [*inner[:axis], border, *whole[axis + 1 :]]
        for axis, middle in enumerate(inner)
        for border in (range(middle.start), range(middle.stop, window.output[axis]))
        if border
    ]


def _spans(window: Window) -> list[int]:
    return [(kernel - 1) * dilation + 1 for kernel, dilation in zip(window.kernel, window.dilation)]


def box_images(call: Call, source: Buffer, shape: Sequence[int], box: Sequence[range]) -> Images:
    """Returns the part of the images that the windows of a box of outputs cover, with any padding."""
    window = call.window
    begins = [pad - outputs.start * stride for pad, outputs, stride in zip(window.pad_begin, box, window.stride)]
    ends = [
        outputs[-1] * stride + span - pad - size
        for outputs, stride, span, pad, size in zip(box, window.stride, _spans(window), window.pad_begin, window.size)
    ]
    return padded_images(call, source, shape, begins, ends)


def window_images(call: Call, source: Buffer, shape: Sequence[int], fill: Buffer | None = None) -> Images:
    """Returns the images padded as far as the windows of `call.window` reach."""
    return padded_images(call, source, shape, call.window.pad_begin, reached_pad_end(call.window), fill)
