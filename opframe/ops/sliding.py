"""This module works out where a sliding window reads, for the indexed rules of pooling, Im2Col and Col2Im.

A *tap* is one position inside the window. A window may have 2**31 taps, so they are indices and not a Python loop.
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
    """Give the place in the input of one tap of one window, by axis. A tap on the padding is outside the input."""
    axes = zip(windows, taps, window.stride, window.dilation, window.pad_begin)
    return [position * stride + tap * dilation - pad for position, tap, stride, dilation, pad in axes]


def is_inside(places: Sequence[Value], sizes: Sequence[int | Value]) -> Value:
    return functools.reduce(operator.and_, [(at >= 0) & (at < size) for at, size in zip(places, sizes)])


def tap_number(window: Window, taps: Sequence[Value]) -> Value:
    """Number a tap in row-major order."""
    number = taps[0]
    for tap, size in zip(taps[1:], window.kernel[1:]):
        number = number * size + tap
    return number


class Cover(NamedTuple):
    """These are the windows that cover a pixel. Summing over them gives the pixel one writer; a scatter has many."""

    turns: list[Value]  # for each axis, the index that runs through the candidate windows
    windows: list[Value]  # the candidate's place, which may lie outside the output
    taps: list[Value]  # the candidate's tap that would lie on the pixel
    is_hit: Value | bool  # false if the candidate has no tap on the pixel

    def sum(self, value: Value) -> Value:
        return where(self.is_hit, value, 0).sum(*self.turns)


def windows_over(window: Window, pixels: Sequence[Value]) -> Cover:
    """Find the windows that cover a pixel. This is the inverse of `pixels_under`.

    With a kernel of 3 and a stride of 2, pixel 4 is tap 0 of window 2 and tap 2 of window 1. Pixel 5 is tap 1 of
    window 2, and its second candidate, tap 3 of window 1, is no hit.
    """
    turns, windows, taps, hits = [], [], [], []
    axes = zip(pixels, window.kernel, window.stride, window.dilation, window.pad_begin)
    for pixel, size, stride, dilation, pad in axes:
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
    """Give the divisor of a window's mean, which is at least 1. Taps beyond the padding are never counted."""
    counts = []
    for axis, position in enumerate(windows):
        start, dilation = position * window.stride[axis] - window.pad_begin[axis], window.dilation[axis]
        end = window.size[axis] + (window.pad_end[axis] if count_include_pad else 0)
        skipped = 0 if count_include_pad else np.maximum((dilation - 1 - start) // dilation, 0)
        reached = np.minimum((end - start + dilation - 1) // dilation, window.kernel[axis])
        counts.append(np.maximum(reached - skipped, 1))
    return functools.reduce(operator.mul, counts)
