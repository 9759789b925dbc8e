"""Where a sliding window reads, for the indexed rules of pooling, Im2Col and Col2Im.

A tap is one place in the window. Taps are indices and never a Python loop, because a window may have 2**31 of them.
"""

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from opframe.loops.tensors import indices
from opframe.loops.values import Value
from opframe.ops.shorthands import where
from opframe.schema.window import Window


def pixels_under(window: Window, windows: Sequence[Value], taps: Sequence[Value]) -> list[Value]:
    """On each axis, the place in the input of this tap of this window. In the padding, it is outside the input."""
    axes = zip(windows, taps, window.stride, window.dilation, window.pad_begin)
    return [position * stride + tap * dilation - pad for position, tap, stride, dilation, pad in axes]


def is_inside(places: Sequence[Value], sizes: Sequence[int | Value]) -> Value:
    inside: Value = functools.reduce(operator.and_, [(at >= 0) & (at < size) for at, size in zip(places, sizes)])
    return inside


def tap_number(window: Window, taps: Sequence[Value]) -> Value:
    """Taps are counted row by row."""
    number = taps[0]
    for tap, size in zip(taps[1:], window.kernel[1:]):
        number = number * size + tap
    return number


class Cover(NamedTuple):
    """The windows that cover a pixel. Summing over them gives each pixel one writer, where a scatter has many."""

    turns: list[Value]  # the indices that run through the candidates
    windows: list[Value]  # a candidate, which may lie outside the output
    taps: list[Value]
    is_hit: Value | bool  # false where the stride steps over the pixel

    def sum(self, value: Value) -> Value:
        return where(self.is_hit, value, 0).sum(*self.turns)


def windows_over(window: Window, pixels: Sequence[Value]) -> Cover:
    """The inverse of `pixels_under`.

    With a kernel of 3 and a stride of 2, pixel 4 is tap 0 of window 2 and tap 2 of window 1. Pixel 5 is tap 1 of
    window 2, and its second candidate, tap 3 of window 1, is no hit.
    """
    turns, windows, taps, hits = [], [], [], []
    for pixel, size, stride, dilation, pad in zip(
        pixels, window.kernel, window.stride, window.dilation, window.pad_begin
    ):
        if stride > 1 and dilation == 1:  # only one tap in each stride can hit
            (turn,) = indices((size + stride - 1) // stride)
            position, tap = (pixel + pad) // stride - turn, (pixel + pad) % stride + turn * stride
            hits.append(tap < size)
        else:
            (turn,) = indices(size)
            position, tap = (pixel + pad - turn * dilation) // stride, turn
            hits += [(pixel + pad - turn * dilation) % stride == 0] if stride > 1 else []
        turns.append(turn)
        windows.append(position)
        taps.append(tap)
    return Cover(turns, windows, taps, functools.reduce(operator.and_, hits) if hits else True)


def counted_taps(window: Window, windows: Sequence[Value], count_include_pad: bool) -> Value:
    """The divisor of a window's mean, which is at least 1. What overhangs the padding is never counted."""
    counts = []
    for axis, position in enumerate(windows):
        start, dilation = position * window.stride[axis] - window.pad_begin[axis], window.dilation[axis]
        end = window.size[axis] + (window.pad_end[axis] if count_include_pad else 0)
        skipped = 0 if count_include_pad else np.maximum((dilation - 1 - start) // dilation, 0)
        reached = np.minimum((end - start + dilation - 1) // dilation, window.kernel[axis])
        counts.append(np.maximum(reached - skipped, 1))
    divisor: Value = functools.reduce(operator.mul, counts)
    return divisor
