"""The window ops: Im2Col, convolution and pooling. The references work one tap of the window at a time, in float64."""

import math
from collections.abc import Callable, Iterator
from types import EllipsisType

import numpy as np

from opframe.graph.nodes import Blob
from opframe.loops.primitives import identity_of
from opframe.loops.tensors import Tensor, indices
from opframe.ops import built_in as ops
from opframe.ops.definitions import composition, indexed, reference
from opframe.ops.shorthands import per_channel, reshaped, where
from opframe.ops.sliding import counted_taps, is_inside, pixels_under, tap_number, windows_over
from opframe.schema.attributes import Attrs
from opframe.schema.tensor import Array
from opframe.schema.window import Window, average_divisors

_Index = tuple[EllipsisType | Array, ...]


def _taps(window: Window) -> Iterator[tuple[int, _Index, _Index]]:
    """Yield each tap's number, the windows in which it is not on the padding, and the pixels that it reads in them."""
    for number, tap in enumerate(np.ndindex(*window.kernel)):
        windows, pixels = [], []
        for axis, k in enumerate(tap):
            offset = k * window.dilation[axis] - window.pad_begin[axis]
            at = np.arange(window.output[axis]) * window.stride[axis] + offset
            windows.append(np.flatnonzero((at >= 0) & (at < window.size[axis])))
            pixels.append(at[windows[-1]])
        yield number, (..., *np.ix_(*windows)), (..., *np.ix_(*pixels))


def _unfold(X: Array, window: Window, padding: float = 0) -> Array:
    """Copy out every window, turning [N, C, *size] into [N, C, taps, *output]."""
    columns = np.full((*X.shape[:2], math.prod(window.kernel), *window.output), padding, X.dtype)
    for tap, windows, pixels in _taps(window):
        columns[:, :, tap][windows] = X[pixels]
    return columns


def _fold(columns: Array, window: Window) -> Array:
    """Add every window back into the image. This is the adjoint of `_unfold`."""
    X = np.zeros((*columns.shape[:2], *window.size))
    for tap, windows, pixels in _taps(window):
        X[pixels] += columns[:, :, tap][windows]
    return X


@reference("Im2Col")
def im2col(X: Array, *, window: Window, order: str) -> Array:
    columns = _unfold(X if order == "NCHW" else np.moveaxis(X, -1, 1), window)
    batch, rows = len(X), math.prod(columns.shape[1:3])
    if order == "NCHW":
        return columns.reshape(batch, rows, *window.output)
    return np.moveaxis(columns, (1, 2), (-1, -2)).reshape(batch, *window.output, rows)


@reference("Col2Im")
def col2im(col: Array, like: Array | None, *, window: Window, order: str) -> Array:
    batch, taps = len(col), math.prod(window.kernel)
    if order == "NCHW":
        return _fold(col.reshape(batch, col.shape[1] // taps, taps, *window.output), window).astype(col.dtype)
    columns = np.moveaxis(col.reshape(batch, *window.output, taps, col.shape[-1] // taps), (-1, -2), (1, 2))
    return np.moveaxis(_fold(columns, window), 1, -1).astype(col.dtype)


@indexed("Im2Col")
def im2col_rule(X: Tensor, *, window: Window, order: str) -> Tensor:
    n, c = indices(X.shape[0], X.shape[1 if order == "NCHW" else -1])
    windows, taps = indices(*window.output), indices(*window.kernel)
    pixels = pixels_under(window, windows, taps)
    if order == "NCHW":
        return X.padded()[n, c, *pixels].tensor(n, (c, *taps), *windows)
    return X.padded()[n, *pixels, c].tensor(n, *windows, (*taps, c))


@indexed("Col2Im")
def col2im_rule(col: Tensor, like: Tensor | None, *, window: Window, order: str) -> Tensor:
    taps = math.prod(window.kernel)
    channels = col.shape[1 if order == "NCHW" else -1] // taps
    n, c, *pixels = indices(col.shape[0], channels, *window.size)
    cover = windows_over(window, pixels)
    tap = tap_number(window, cover.taps)
    at = (n, c * taps + tap, *cover.windows) if order == "NCHW" else (n, *cover.windows, tap * channels + c)
    total = cover.sum(col.padded()[at])
    return total.tensor(n, c, *pixels) if order == "NCHW" else total.tensor(n, *pixels, c)


def _grouped_columns(X: Array, window: Window, group: int) -> Array:
    rows = X.shape[1] // group * math.prod(window.kernel)
    return _unfold(X.astype(np.float64), window).reshape(len(X), group, rows, math.prod(window.output))


def _grouped_outputs(Y: Array, group: int) -> Array:
    return Y.astype(np.float64).reshape(len(Y), group, Y.shape[1] // group, math.prod(Y.shape[2:]))


def _grouped_weights(W: Array, group: int) -> Array:
    return W.reshape(group, len(W) // group, math.prod(W.shape[1:]))


def _plus_bias(Y: Array, b: Array | None) -> Array:
    return Y if b is None else Y + b.reshape(len(b), *[1] * (Y.ndim - 2))


@reference("Conv")
def conv(X: Array, W: Array, b: Array | None, *, window: Window, group: int) -> Array:
    Y = _grouped_weights(W, group) @ _grouped_columns(X, window, group)
    return _plus_bias(Y.reshape(len(X), len(W), *window.output), b).astype(X.dtype)


@reference("ConvInputGradient")
def conv_input_gradient(dY: Array, W: Array, *, window: Window, group: int) -> Array:
    columns = _grouped_weights(W, group).swapaxes(1, 2) @ _grouped_outputs(dY, group)
    shape = (len(dY), W.shape[1] * group, math.prod(window.kernel), *window.output)
    return _fold(columns.reshape(shape), window).astype(dY.dtype)


@reference("ConvWeightGradient")
def conv_weight_gradient(dY: Array, X: Array, *, window: Window, group: int) -> Array:
    dW = (_grouped_outputs(dY, group) @ _grouped_columns(X, window, group).swapaxes(2, 3)).sum(0)
    return np.asarray(dW.reshape(dY.shape[1], X.shape[1] // group, *window.kernel), X.dtype)


# The kernels decline a convolution whose windows lie very far apart. These compositions then run it through Im2Col.


def _geometry(window: Window) -> Attrs:
    pad = window.pad_begin + window.pad_end
    return {"kernel": window.kernel, "stride": window.stride, "dilation": window.dilation, "pad": pad}


def _by_group(x: Blob, group: int) -> Blob:
    """Reshape to [N, group, channels of a group, positions]."""
    return reshaped(x, (x.shape[0], group, x.shape[1] // group, math.prod(x.shape[2:])))


def _filters_by_group(W: Blob, group: int) -> Blob:
    return reshaped(W, (group, W.shape[0] // group, math.prod(W.shape[1:])))


@composition("Conv")
def conv_ops(X: Blob, W: Blob, b: Blob | None, *, window: Window, group: int) -> Blob:
    Y = ops.MatMul(_filters_by_group(W, group), _by_group(ops.Im2Col(X, **_geometry(window)), group))
    Y = reshaped(Y, (X.shape[0], W.shape[0], *window.output))
    return Y if b is None else Y + per_channel(b, Y, "NCHW")


@composition("ConvInputGradient")
def conv_input_gradient_ops(dY: Blob, W: Blob, *, window: Window, group: int) -> Blob:
    columns = ops.MatMul(_filters_by_group(W, group), _by_group(dY, group), transpose_a=True)
    columns = reshaped(columns, (dY.shape[0], group * math.prod(W.shape[1:]), *window.output))
    return ops.Col2Im(columns, size=window.size, **_geometry(window))


@composition("ConvWeightGradient")
def conv_weight_gradient_ops(dY: Blob, X: Blob, *, window: Window, group: int) -> Blob:
    dW = ops.MatMul(_by_group(dY, group), _by_group(ops.Im2Col(X, **_geometry(window)), group), transpose_b=True)
    return reshaped(ops.ReduceSum(dW, axes=0), (dY.shape[1], X.shape[1] // group, *window.kernel))


@reference("ConvTranspose")
def conv_transpose(X: Array, W: Array, b: Array | None, *, window: Window, group: int) -> Array:
    return _plus_bias(conv_input_gradient(X, W, window=window, group=group), b)


@composition("ConvTranspose")
def conv_transpose_ops(
    X: Blob, W: Blob, b: Blob | None, *, window: Window, output_padding: tuple[int, ...], order: str, **attrs: object
) -> Blob:
    rank = len(window.size)
    # An output_padding of a whole stride or more makes room for further windows, which hold zeros.
    spare = [extra // stride for extra, stride in zip(output_padding * (rank // len(output_padding)), window.stride)]
    if any(spare):
        X = ops.Pad(X, pads=[0] * X.ndim + ([0, 0, *spare] if order == "NCHW" else [0, *spare, 0]))
    Y = ops.ConvInputGradient(X, W, size=window.size, order=order, **attrs)
    return Y if b is None else Y + per_channel(b, Y, order)


@reference("MaxPool")
def max_pool(X: Array, *, window: Window) -> Array:
    return _unfold(X, window, -np.inf if X.dtype.kind == "f" else np.iinfo(X.dtype).min).max(2)


@reference("MaxPoolGradient")
def max_pool_gradient(dY: Array, X: Array, *, window: Window) -> Array:
    columns, inside = _unfold(X, window, -np.inf), _unfold(np.ones(X.shape, bool), window)
    best = inside & ((columns == columns.max(2, keepdims=True)) | np.isnan(columns))
    return _fold(np.where(best & (best.cumsum(2) == 1), dY[:, :, None], 0), window).astype(X.dtype)


def _lowest_outside(X: Tensor) -> Tensor:
    return X.padded(identity_of("Max", X.dtype))


@indexed("MaxPool")
def max_pool_rule(X: Tensor, *, window: Window) -> Tensor:
    n, c, *windows = indices(*X.shape[:2], *window.output)
    taps = indices(*window.kernel)
    return _lowest_outside(X)[n, c, *pixels_under(window, windows, taps)].max(*taps).tensor(n, c, *windows)


def _winning_taps(X: Tensor, window: Window) -> Tensor:
    """Give each window's first tap on a NaN, or else on its largest value. Padding does not win even against -inf."""
    n, c, *windows = indices(*X.shape[:2], *window.output)
    taps = indices(*window.kernel)
    pixels = pixels_under(window, windows, taps)
    value = _lowest_outside(X)[n, c, *pixels]
    wins = is_inside(pixels, window.size) & ((value == value.max(*taps)) | (value != value))
    return where(wins, tap_number(window, taps), math.prod(window.kernel)).min(*taps).tensor(n, c, *windows)


@indexed("MaxPoolGradient")
def max_pool_gradient_rule(dY: Tensor, X: Tensor, *, window: Window) -> Tensor:
    n, c, *pixels = indices(*X.shape)
    cover = windows_over(window, pixels)
    has_won = _winning_taps(X, window).padded()[n, c, *cover.windows] == tap_number(window, cover.taps)
    return cover.sum(where(has_won, dY.padded()[n, c, *cover.windows], 0)).tensor(n, c, *pixels)


@reference("AveragePool")
def average_pool(X: Array, *, window: Window, count_include_pad: bool) -> Array:
    return (_unfold(X, window).sum(2, np.float64) / average_divisors(window, count_include_pad)).astype(X.dtype)


@reference("AveragePoolGradient")
def average_pool_gradient(dY: Array, *, window: Window, count_include_pad: bool) -> Array:
    shares = (dY / average_divisors(window, count_include_pad))[:, :, None]
    return _fold(shares.repeat(math.prod(window.kernel), 2), window).astype(dY.dtype)


@indexed("AveragePool")
def average_pool_rule(X: Tensor, *, window: Window, count_include_pad: bool) -> Tensor:
    n, c, *windows = indices(*X.shape[:2], *window.output)
    taps = indices(*window.kernel)
    total = X.padded()[n, c, *pixels_under(window, windows, taps)].sum(*taps)
    return (total / counted_taps(window, windows, count_include_pad)).tensor(n, c, *windows)


@indexed("AveragePoolGradient")
def average_pool_gradient_rule(dY: Tensor, *, window: Window, count_include_pad: bool) -> Tensor:
    n, c, *pixels = indices(*dY.shape[:2], *window.size)
    cover = windows_over(window, pixels)
    share = dY.padded()[n, c, *cover.windows] / counted_taps(window, cover.windows, count_include_pad)
    return cover.sum(share).tensor(n, c, *pixels)


def _over_space(reduce: Callable[..., Blob], X: Blob, order: str) -> Blob:
    axes = range(2, X.ndim) if order == "NCHW" else range(1, X.ndim - 1)
    return reduce(X, axes=axes) if axes else X


@reference("GlobalMaxPool")
def global_max_pool(X: Array) -> Array:
    return X.max(tuple(range(2, X.ndim)), keepdims=True, initial=-np.inf)


@composition("GlobalMaxPool")
def global_max_pool_ops(X: Blob, *, order: str) -> Blob:
    return _over_space(ops.ReduceMax, X, order)


@reference("GlobalAveragePool")
def global_average_pool(X: Array) -> Array:
    return (X.sum(tuple(range(2, X.ndim)), np.float64, keepdims=True) / math.prod(X.shape[2:])).astype(X.dtype)


@composition("GlobalAveragePool")
def global_average_pool_ops(X: Blob, *, order: str) -> Blob:
    return _over_space(ops.ReduceMean, X, order)
