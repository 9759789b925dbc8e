"""Converters for Fourier transforms, which run as matrix products, and for the mel filter bank."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import DTypeLike

from opframe.errors import ShapeError
from opframe.graph.nodes import Blob
from opframe.interop.onnx.conversion import NodeContext, converts
from opframe.interop.onnx.converters.axes import resolved_axes
from opframe.interop.onnx.converters.halves import rounded_once
from opframe.interop.onnx.converters.sizes import as_sizes, element, one_value
from opframe.interop.onnx.tensors import dtype_of
from opframe.ops import built_in as ops
from opframe.ops.shorthands import cast, moved, reshaped, sliced, with_axes
from opframe.schema.size import Dim, maximum, minimum

_LONGEST_PRODUCT = 1024  # a longer transform is split in two, if its length is fixed and has a factor
_LARGEST_FACTOR = 1 << 16  # the search for a factor of the length stops here

Complex = tuple[Blob, Blob | None]  # the real and the imaginary part; a real signal has None for the latter


def _size(node: NodeContext, blob: Blob) -> Dim:
    return as_sizes(node, [element(node, blob)])[0]


def _roots(node: NodeContext, rows: Dim, columns: Dim, period: Dim, sign: int, dtype: DTypeLike) -> Complex:
    """Gives the matrix of `exp(sign * 2 pi i * row * column / period)`."""
    turns = ops.Mod(with_axes(node.arange(rows), after=1) * node.arange(columns), period)
    angle = cast(turns, np.float64) / period * (sign * 2 * math.pi)
    return cast(ops.Cos(angle), dtype), cast(ops.Sin(angle), dtype)


def _product(x: Complex, y: Complex, multiply: Callable[..., Blob]) -> Complex:
    real, imaginary = multiply(x[0], y[0]), multiply(x[0], y[1])
    return (real, imaginary) if x[1] is None else (real - multiply(x[1], y[1]), imaginary + multiply(x[1], y[0]))


def _each(function: Callable[[Blob], Blob], x: Complex) -> Complex:
    return function(x[0]), None if x[1] is None else function(x[1])


def _fourier(node: NodeContext, x: Complex, length: Dim, bins: Dim, sign: int) -> Complex:
    """Gives the first `bins` of the transform along the last axis, which is cut or filled with zeros to `length`."""
    (*batch, given), dtype = x[0].shape, x[0].dtype
    x = _each(lambda part: sliced(part, -1, 0, minimum(given, length)), x)
    is_long = isinstance(length, int) and length > _LONGEST_PRODUCT
    candidates = range(min(math.isqrt(length), _LARGEST_FACTOR), 1, -1) if is_long else ()  # type: ignore[arg-type]
    if (rows := next((factor for factor in candidates if length % factor == 0), None)) is None:
        return _product(x, _roots(node, x[0].shape[-1], bins, length, sign, dtype), ops.MatMul)
    # Cooley and Tukey's step: transform the columns of a matrix, turn each element, and transform the rows.
    columns, pads = length // rows, [*[0] * (2 * len(batch) + 1), maximum(length - given, 0)]
    x = _each(lambda part: moved(reshaped(ops.Pad(part, pads=pads), (*batch, rows, columns)), -1, -2), x)
    x = _product(_fourier(node, x, rows, rows, sign), _roots(node, columns, rows, length, sign, dtype), ops.Mul)
    x = _fourier(node, _each(lambda part: moved(part, -1, -2), x), columns, columns, sign)
    return _each(lambda part: sliced(reshaped(moved(part, -1, -2), (*batch, length)), -1, 0, bins), x)


def _parts_of(node: NodeContext, X: Blob) -> Complex:
    if X.ndim < 2 or X.shape[-1] not in (1, 2):
        raise ShapeError(f"{node.type} needs a last axis of 1 for a real signal or 2 for a complex one, but has {X}")
    parts = [reshaped(sliced(X, -1, k, k + 1), X.shape[:-1]) for k in range(1 if X.shape[-1] == 1 else 2)]
    return parts[0], parts[1] if len(parts) == 2 else None


def _joined(x: Complex) -> Blob:
    return ops.Concat(*(with_axes(part, after=1) for part in x if part is not None), axis=-1)


@converts("DFT")
@rounded_once
def transform(node: NodeContext, X: Blob, length: Blob | None = None, axis: Blob | None = None) -> Blob:
    (along,) = resolved_axes([node.scalar(axis, node.attrs.get("axis", 1 if node.opset < 20 else -2))], X.ndim)
    if along == X.ndim - 1:
        raise ShapeError(f"DFT cannot run along the last axis of {X.type}, which holds the two parts of a number")
    x, given = _each(lambda part: moved(part, along, -1), _parts_of(node, X)), X.shape[along]
    is_inverse, is_half = node.attrs.get("inverse"), node.attrs.get("onesided")
    size = _size(node, length) if length is not None else 2 * (given - 1) if is_inverse and is_half else given
    y: Complex
    if is_inverse and is_half:  # each bin but the first and the middle one also stands for its mirror image
        twice = 2 * node.arange(given)
        counts = cast(twice <= size, X.dtype) + cast(ops.And(twice > 0, twice < size), X.dtype)
        y = _fourier(node, _each(lambda part: part * counts, x), size, size, 1)[0], None
    else:
        y = _fourier(node, x, size, size // 2 + 1 if is_half else size, 1 if is_inverse else -1)
    return _joined(_each(lambda part: moved(part / size if is_inverse else part, -1, along), y))


@converts("STFT")
@rounded_once
def short_time_transform(
    node: NodeContext, X: Blob, hop: Blob, window: Blob | None = None, length: Blob | None = None
) -> Blob:
    X = with_axes(X, after=1) if X.ndim == 2 else X  # as PyTorch writes it
    step, total = _size(node, hop), X.shape[1]
    size = _size(node, length) if length is not None else total if window is None else window.shape[0]
    places = with_axes(node.arange((total - size) // step + 1), after=1) * step + node.arange(size)
    frames = _each(lambda part: ops.Gather(part, places, axis=1), _parts_of(node, X))
    if window is not None:
        node.values.freeze(window)
        frames = _each(lambda part: part * window, frames)
    return _joined(_fourier(node, frames, size, size // 2 + 1 if node.attrs.get("onesided", 1) else size, -1))


@converts("MelWeightMatrix")
def mel_filters(node: NodeContext, bands: Blob, length: Blob, rate: Blob, lowest: Blob, highest: Blob) -> Blob:
    """Makes triangular filters whose corners are whole bins, evenly spaced on the mel scale."""
    count, size = _size(node, bands), _size(node, length)
    rate, lowest, highest = (cast(one_value(node, x), np.float64) for x in (rate, lowest, highest))
    dtype = dtype_of(node.attrs.get("output_datatype", 1))
    low, high = ops.Log1p(lowest / 700), ops.Log1p(highest / 700)
    hertz = 700 * ops.Expm1(node.arange(count + 2, np.float64) * ((high - low) / (count + 2)) + low)
    edges, bins = ops.Floor(hertz * (size + 1) / rate), with_axes(node.arange(size // 2 + 1, np.float64), after=1)
    left, peak, right = (sliced(edges, 0, k, count + k) for k in range(3))
    slope = ops.Where(bins < peak, (bins - left) / (peak - left), (right - bins) / (right - peak))
    return cast(ops.Where(ops.Equal(bins, peak), 1, ops.Max(slope, 0)), dtype)
