"""AffineGrid and GridSample, the two ops of a spatial transformer."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from opframe.graph.nodes import Blob
from opframe.loops.differentiation import differentiate
from opframe.loops.tensors import Tensor, indices
from opframe.loops.values import Value, as_node
from opframe.ops import built_in as ops
from opframe.ops.definitions import composition, indexed, reference
from opframe.ops.grid_taps import CUBIC, FAR, Tap, axis_taps
from opframe.ops.shorthands import reshaped, where
from opframe.schema.tensor import Array


def _base_points(size: Sequence[Any], align_corners: bool, dtype: npt.DTypeLike) -> Array:
    """Give a row for each pixel, which holds its coordinates, x first, and then a 1."""
    axes = [(2 * np.arange(n) - (n - 1)) / max(n - align_corners, 1) for n in size]
    columns = [*reversed(np.meshgrid(*axes, indexing="ij")), np.ones(size)]
    return np.stack(columns, -1).reshape(math.prod(size), len(size) + 1).astype(dtype)


@reference("AffineGrid")
def affine_grid(theta: Array, *, size: tuple[int, ...], align_corners: bool) -> Array:
    points = _base_points(size[2:], align_corners, np.float64) @ theta.swapaxes(1, 2)
    return points.reshape(size[0], *size[2:], len(size) - 2).astype(theta.dtype)


@composition("AffineGrid")
def affine_grid_ops(theta: Blob, *, size: tuple[int, ...], align_corners: bool) -> Blob:
    points = ops.MatMul(_base_points(size[2:], align_corners, theta.dtype), theta, transpose_b=True)
    return reshaped(points, (size[0], *size[2:], len(size) - 2))


@reference("AffineGridGradient")
def affine_grid_gradient(dgrid: Array, *, align_corners: bool) -> Array:
    base = _base_points(dgrid.shape[1:-1], align_corners, np.float64)
    return (dgrid.reshape(len(dgrid), len(base), dgrid.shape[-1]).swapaxes(1, 2) @ base).astype(dgrid.dtype)


@composition("AffineGridGradient")
def affine_grid_gradient_ops(dgrid: Blob, *, align_corners: bool) -> Blob:
    base = _base_points(dgrid.shape[1:-1], align_corners, dgrid.dtype)
    return ops.MatMul(reshaped(dgrid, (dgrid.shape[0], len(base), dgrid.shape[-1])), base, transpose_a=True)


def _inside(at: Array, size: int, padding_mode: str, align_corners: bool) -> tuple[Array, Array]:
    """Move a pixel coordinate onto the image as the padding mode says, and give that move's derivative too."""
    slope = np.ones_like(at)
    if padding_mode == "reflection":
        low, span = (0, size - 1) if align_corners else (-0.5, size)
        turns, rest = np.divmod(np.abs(at - low), span or 1)
        slope = np.where(at < low, -1.0, 1.0) * np.where(turns % 2, -1, 1)
        at = np.where(turns % 2, span - rest, rest) + low
    if padding_mode != "zeros":
        slope, at = slope * ((at > 0) & (at < size - 1)), np.clip(at, 0, size - 1)
    return at, slope


def _axis_taps(
    coordinate: Array, size: int, mode: str, padding_mode: str, align_corners: bool
) -> list[tuple[Array, ...]]:
    """Give the pixels that the points read along one axis: for each, its index, its weight and that weight's slope."""
    scale = (size - align_corners) / 2
    at = np.clip(np.nan_to_num(coordinate.astype(np.float64) * scale + (size - 1) / 2, nan=-FAR), -FAR, FAR)
    if mode == "cubic":  # the padding mode applies to each tap here, and to the point in the other modes
        taps: list[tuple[Array, ...]] = []
        for offset in (-1, 0, 1, 2):
            d = np.abs(at - np.floor(at) - offset)
            near = (((CUBIC + 2) * d - (CUBIC + 3)) * d * d + 1, (3 * (CUBIC + 2) * d - 2 * (CUBIC + 3)) * d)
            far = CUBIC * (((d - 5) * d + 8) * d - 4), CUBIC * ((3 * d - 10) * d + 8)
            weight, slope = near if offset in (0, 1) else far
            index = _inside(np.floor(at) + offset, size, padding_mode, align_corners)[0]
            taps.append((index, weight, slope * scale * (1 if offset <= 0 else -1)))
        return taps
    at, slope = _inside(at, size, padding_mode, align_corners)
    if mode == "nearest":
        return [(np.rint(at), np.ones_like(at), np.zeros_like(at))]
    low = np.floor(at)
    return [(low, 1 - (at - low), -slope * scale), (low + 1, at - low, slope * scale)]


def _corners(
    X: Array, grid: Array, mode: str, padding_mode: str, align_corners: bool
) -> Iterator[tuple[tuple[Array, ...], Array, list[Array], list[Array]]]:
    """Yield each pixel around the points.

    It comes as its index in X with the channels last, whether it is on the image, and its weight and slope by axis.
    """
    size = X.shape[2:]
    per_axis = [_axis_taps(grid[..., -1 - axis], n, mode, padding_mode, align_corners) for axis, n in enumerate(size)]
    batch = np.arange(len(X)).reshape(len(X), *[1] * len(size))
    for corner in itertools.product(*per_axis):
        places, weights, slopes = map(list, zip(*corner))
        exists = np.all([(index >= 0) & (index < n) for index, n in zip(places, size)], 0)
        at = (batch, *(np.where(exists, index, 0).astype(int) for index in places))
        yield at, exists[..., None], weights, slopes


@reference("GridSample")
def grid_sample(X: Array, grid: Array, *, mode: str, padding_mode: str, align_corners: bool) -> Array:
    pixels = np.moveaxis(X, 1, -1)
    Y = sum(
        np.where(exists, pixels[at] * np.prod(weights, 0)[..., None], 0)
        for at, exists, weights, _ in _corners(X, grid, mode, padding_mode, align_corners)
    )
    return np.moveaxis(np.asarray(Y), -1, 1).astype(X.dtype)


@reference("GridSampleGradient")
def grid_sample_gradient(
    dY: Array, X: Array, grid: Array, *, mode: str, padding_mode: str, align_corners: bool
) -> tuple[Array, Array]:
    pixels, upstream = np.moveaxis(X, 1, -1), np.moveaxis(dY, 1, -1).astype(np.float64)
    dpixels, dgrid = np.zeros(pixels.shape), np.zeros(grid.shape)
    for at, exists, weights, slopes in _corners(X, grid, mode, padding_mode, align_corners):
        np.add.at(dpixels, at, np.where(exists, upstream * np.prod(weights, 0)[..., None], 0))
        pull = np.where(exists, upstream * pixels[at], 0).sum(-1)
        for axis, slope in enumerate(slopes):
            dgrid[..., -1 - axis] += pull * slope * np.prod(weights[:axis] + weights[axis + 1 :], 0)
    return np.moveaxis(dpixels, -1, 1).astype(X.dtype), dgrid.astype(X.dtype)


def _taps_around(
    X: Tensor, grid: Tensor, point: Sequence[Value], mode: str, padding_mode: str, align_corners: bool
) -> list[list[Tap]]:
    """Give the taps of a point on each spatial axis of X. The grid lists those axes backwards, x first."""
    modes = mode, padding_mode, align_corners
    return [axis_taps(grid[*point, X.ndim - 1 - axis], X.shape[axis], *modes) for axis in range(2, X.ndim)]


def _blend(per_axis: Sequence[Sequence[Tap]], read: Callable[[list[Value]], Value]) -> Value:
    """Give the weighted sum of `read(pixels)` over the corners, each of which has one tap of every axis."""
    first, *others = (
        math.prod(tap.weight for tap in corner) * read([tap.pixel for tap in corner])
        for corner in itertools.product(*per_axis)
    )
    return sum(others, first)


@indexed("GridSample")
def grid_sample_rule(X: Tensor, grid: Tensor, *, mode: str, padding_mode: str, align_corners: bool) -> Tensor:
    n, c, *point = indices(*X.shape[:2], *grid.shape[1:-1])
    per_axis = _taps_around(X, grid, (n, *point), mode, padding_mode, align_corners)
    return _blend(per_axis, lambda pixels: X.padded()[n, c, *pixels]).tensor(n, c, *point)


def _slope_along(axis: int, per_axis: list[list[Tap]], read: Callable[[list[Value]], Value]) -> Value:
    """Give the derivative of the sampled value with respect to one coordinate.

    The slopes of an axis's taps sum to 0, so it can use differences of pixels. Those are exactly 0 on a flat image.
    """
    first, *others = per_axis[axis]

    def rise(pixels: list[Value]) -> Value:
        return read(pixels) - read([*pixels[:axis], first.pixel, *pixels[axis + 1 :]])

    sloped = [tap._replace(weight=tap.slope) for tap in others]
    return _blend([*per_axis[:axis], sloped, *per_axis[axis + 1 :]], rise)


@indexed("GridSampleGradient")
def grid_sample_gradient_rule(
    dY: Tensor, X: Tensor, grid: Tensor, *, mode: str, padding_mode: str, align_corners: bool
) -> tuple[Tensor, Tensor]:
    Y = grid_sample_rule(X, grid, mode=mode, padding_mode=padding_mode, align_corners=align_corners)
    (dX,) = differentiate([Y.traced_as], [dY.traced_as], [X.traced_as])

    n, c, *point, coordinate = indices(*X.shape[:2], *grid.shape[1:])
    per_axis = _taps_around(X, grid, (n, *point), mode, padding_mode, align_corners)
    dgrid = Value(as_node(0, X.dtype))
    for axis in range(len(per_axis)) if mode != "nearest" else ():
        slope = _slope_along(axis, per_axis, lambda pixels: X.padded()[n, c, *pixels])
        dgrid = where(coordinate == len(per_axis) - 1 - axis, (dY[n, c, *point] * slope).sum(c), dgrid)
    if padding_mode == "zeros":  # a point that reads no pixel gets 0 even if dY is infinite
        for taps, size in zip(per_axis, X.shape[2:]):
            dgrid = where((taps[-1].pixel >= 0) & (taps[0].pixel < size), dgrid, 0)
    return Tensor(dX), dgrid.tensor(n, *point, coordinate)
