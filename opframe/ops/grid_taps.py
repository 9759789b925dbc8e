"""This module finds the pixels that GridSample's indexed rules read around a point, and their weights.

The references in `sampling` find the same pixels with separate code, so that each checks the other.
"""

from typing import NamedTuple

import numpy as np

from opframe.loops.values import Scalar, Value, as_node, primitive
from opframe.ops.shorthands import where

CUBIC = -0.75  # the coefficient of Keys' kernel that PyTorch and ONNX use
FAR = 2.0**40  # this coordinate is outside any image, and still converts to an exact integer


class Tap(NamedTuple):
    """A tap is one of the pixels that a point reads along one axis. It may lie outside the image."""

    pixel: Value
    weight: Value | float
    slope: Value | float  # the derivative of the weight with respect to the grid's coordinate


def _clamped(value: Value, low: Scalar, high: Scalar) -> Value:
    """Clamp a value. Unlike `np.clip`, this turns NaN into `low`."""
    return where(value > low, where(value < high, value, high), low)


def _padded(at: Value, size: Value, padding_mode: str, align_corners: bool) -> tuple[Value, Value]:
    """Move a pixel coordinate onto the image as the padding mode says, and give that move's derivative too."""
    slope = Value(as_node(1, at.dtype))
    if padding_mode == "reflection":
        low, span = (0.0, np.maximum(size - 1, 1)) if align_corners else (-0.5, size)
        distance = abs(at - low)
        rest = distance - np.floor(distance / (2 * span)) * (2 * span)
        is_mirrored = rest >= span
        slope = where((at < low) ^ is_mirrored, -slope, slope)
        at = where(is_mirrored, 2 * span - rest, rest) + low
    if padding_mode != "zeros":
        slope, at = where((at > 0) & (at < size - 1), slope, 0), _clamped(at, 0, size - 1)
    return at, slope


def _keys(d: Value, is_near: bool) -> tuple[Value, Value]:
    """Give Keys' cubic kernel and its derivative at the distance `d`, which is up to 1 if near, and else 1 to 2."""
    if is_near:
        return ((CUBIC + 2) * d - (CUBIC + 3)) * d * d + 1, (3 * (CUBIC + 2) * d - 2 * (CUBIC + 3)) * d
    return CUBIC * (((d - 5) * d + 8) * d - 4), CUBIC * ((3 * d - 10) * d + 8)


def axis_taps(coordinate: Value, length: int | Value, mode: str, padding_mode: str, align_corners: bool) -> list[Tap]:
    """Give the taps along an axis of `length` pixels, for a coordinate that runs from -1 to 1."""
    size = Value(as_node(length, coordinate.dtype))
    scale = (size - int(align_corners)) / 2
    at = _clamped(coordinate * scale + (size - 1) / 2, -FAR, FAR)
    if mode == "cubic":  # the padding mode applies to each tap here, and to the point in the other modes
        low, taps = primitive("Floor", at), []
        for offset in (-1, 0, 1, 2):
            way = 1 if offset <= 0 else -1
            weight, slope = _keys(way * (at - low - offset), is_near=offset in (0, 1))
            pixel, _ = _padded(low + offset, size, padding_mode, align_corners)
            taps.append(Tap(pixel.astype("int64"), weight, way * slope * scale))
        return taps
    at, slope = _padded(at, size, padding_mode, align_corners)
    if mode == "nearest":
        return [Tap(primitive("Round", at).astype("int64"), 1, 0)]
    low = primitive("Floor", at)
    pixel = low.astype("int64")
    return [Tap(pixel, 1 - (at - low), -slope * scale), Tap(pixel + 1, at - low, slope * scale)]
