"""The transforms of Winograd's F(2x2, 3x3) and F(4x4, 3x3), between tiles of images and planes.

F(m x m, 3x3) computes a *tile* of m x m outputs from (m + 2) x (m + 2) *points*. A *plane* holds one point of every
tile, as [tile][channel], so it is a matrix. Each transform is one function of a line of vectors, which is applied in
place down the columns of a tile and then along its rows.

F(2x2) interpolates at 0, ±1 and infinity. F(4x4) interpolates at 0, ±NEAR, ±FAR and infinity, which round several
times less than the usual ±1 and ±2.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..native import host
from ..native.frontend import inlined
from ..native.simd import address_of, at_least, at_most, fma, load, local, opaque, prefetch, store, zeros
from ..native.tasks import Step, task
from ..native.values import Pointer
from ..product.epilogue import apply_rule

LINE = host.CACHE_LINE // 4
NEAR, FAR = 0.625, 1.5
NEAR_2, FAR_2 = NEAR**2, FAR**2
ZERO_SCALE = 1 / (NEAR_2 * FAR_2)
NEAR_SCALE = 1 / (2 * NEAR_2 * (NEAR_2 - FAR_2))
FAR_SCALE = 1 / (2 * FAR_2 * (FAR_2 - NEAR_2))


@inlined
def _input_2(v: Pointer) -> None:
    v[0], v[1], v[2], v[3] = v[0] - v[2], v[2] + v[1], v[2] - v[1], v[3] - v[1]


@inlined
def _filter_2(v: Pointer) -> None:
    even = (v[0] + v[2]) * 0.5
    v[1], v[2], v[3] = fma(v[1], 0.5, even), fma(v[1], -0.5, even), v[2]


@inlined
def _output_2(v: Pointer) -> None:
    v[0], v[1] = v[0] + (v[1] + v[2]), v[1] - v[2] + v[3]


@inlined
def _input_4(v: Pointer) -> None:
    near_even, near_odd = fma(v[2], -FAR_2, v[4]), fma(v[1], -FAR_2, v[3])
    far_even, far_odd = fma(v[2], -NEAR_2, v[4]), fma(v[1], -NEAR_2, v[3])
    v[0] = fma(fma(v[0], -FAR_2, v[2]), -NEAR_2, near_even)
    v[5] = fma(near_odd, -NEAR_2, fma(v[3], -FAR_2, v[5]))
    v[1], v[2] = fma(near_odd, NEAR, near_even), fma(near_odd, -NEAR, near_even)
    v[3], v[4] = fma(far_odd, FAR, far_even), fma(far_odd, -FAR, far_even)


@inlined
def _filter_4(v: Pointer) -> None:
    near_even, far_even = fma(v[2], NEAR_2, v[0]) * NEAR_SCALE, fma(v[2], FAR_2, v[0]) * FAR_SCALE
    v[0], v[5] = v[0] * ZERO_SCALE, v[2]
    v[3], v[4] = fma(v[1], FAR * FAR_SCALE, far_even), fma(v[1], -FAR * FAR_SCALE, far_even)
    v[1], v[2] = fma(v[1], NEAR * NEAR_SCALE, near_even), fma(v[1], -NEAR * NEAR_SCALE, near_even)


@inlined
def _output_4(v: Pointer) -> None:
    near_even, near_odd, far_even, far_odd = v[1] + v[2], v[1] - v[2], v[3] + v[4], v[3] - v[4]
    v[0] = v[0] + near_even + far_even
    v[1] = fma(near_odd, NEAR, far_odd * FAR)
    v[2] = fma(near_even, NEAR_2, far_even * FAR_2)
    v[3] = fma(near_odd, NEAR * NEAR_2, fma(far_odd, FAR * FAR_2, v[5]))


@inlined
def _output_4_transposed(v: Pointer) -> None:
    near_even, near_odd = fma(v[2], NEAR_2, v[0]), fma(v[3], NEAR_2, v[1])
    far_even, far_odd = fma(v[2], FAR_2, v[0]), fma(v[3], FAR_2, v[1])
    v[5] = v[3]
    v[1], v[2] = fma(near_odd, NEAR, near_even), fma(near_odd, -NEAR, near_even)
    v[3], v[4] = fma(far_odd, FAR, far_even), fma(far_odd, -FAR, far_even)


@inlined
def _filter_4_transposed(v: Pointer) -> None:
    near_even, far_even = (v[1] + v[2]) * NEAR_SCALE, (v[3] + v[4]) * FAR_SCALE
    v[0] = fma(v[0], ZERO_SCALE, near_even + far_even)
    v[1] = fma(v[1] - v[2], NEAR * NEAR_SCALE, (v[3] - v[4]) * (FAR * FAR_SCALE))
    v[2] = fma(near_even, NEAR_2, fma(far_even, FAR_2, v[5]))


class Tiling(NamedTuple):
    """Each image is covered by `down` x `across` tiles, which start `top` and `left` pixels outside it."""

    height: int
    width: int
    pixel_stride: int
    down: int = 1
    across: int = 1
    top: int = 0
    left: int = 0


class Planes(NamedTuple):
    data: Pointer  # points at the first tile of the range that a routine is given
    tile_stride: int
    plane_stride: int
    channels: int  # they must fill at least one vector


class ToPlanes(NamedTuple):
    """The arguments of a routine that transforms a range of tiles of images into planes."""

    images: Pointer
    tiling: Tiling
    planes: Planes
    zeros: Pointer  # a pixel of zeros, which is read in place of any outside an image


class FromPlanes(NamedTuple):
    """The arguments of a routine that transforms planes into a range of tiles of images, and applies an epilogue."""

    images: Pointer
    tiling: Tiling
    planes: Planes
    bias: Pointer  # one for each channel
    addend: Pointer  # may be null
    bounds: Pointer
    rule: Pointer  # from `rule_table`


# A routine is compiled for the types of these arguments, and never run on them.
_DATA = np.empty(0, np.float32)
_TILING, _PLANES = Tiling(height=0, width=0, pixel_stride=0), Planes(_DATA, tile_stride=0, plane_stride=0, channels=0)


@inlined
def _corner(tile: int, t: Tiling, stride: int) -> tuple[int, int, int]:
    """Returns a tile's first row and column, and the offset of that pixel."""
    band, across = divmod(tile, t.across)
    image, down = divmod(band, t.down)
    y, x = down * stride - t.top, across * stride - t.left
    return y, x, ((image * t.height + y) * t.width + x) * t.pixel_stride


@functools.cache
def _to_planes(line: Callable[[Pointer], None], side: int, points: int, stride: int, lanes: int) -> int:
    """`line` turns `side` values into `points`. Neighbouring tiles start `stride` pixels apart."""
    area = points * points

    @task
    def to_planes(begin: int, end: int, job: ToPlanes) -> None:
        t, planes = job.tiling, job.planes
        pixels = local(job.images, area)
        v, square = local(zeros(job.images, lanes), points), local(zeros(job.images, lanes), area)
        for tile in range(begin, end):
            y, x, offset = _corner(tile, t, stride)
            for i in range(side):
                for j in range(side):
                    inside = (y + i >= 0) & (y + i < t.height) & (x + j >= 0) & (x + j < t.width)
                    pixel = job.images + (offset + (i * t.width + j) * t.pixel_stride)
                    pixels[j * side + i] = pixel if inside else job.zeros
            for start in range(0, planes.channels, lanes):
                at = min(start, planes.channels - lanes)
                if t.across > 1 and start % LINE == 0:
                    for i in range((side - stride) * side, side * side):
                        prefetch(pixels[i] + (at + stride * t.pixel_stride))
                for j in range(side):
                    for i in range(side):
                        v[i] = load(pixels[j * side + i] + at, lanes)
                    line(v)
                    for i in range(points):
                        square[i * side + j] = v[i]
                target = planes.data + ((tile - begin) * planes.tile_stride + at)
                for i in range(points):
                    for j in range(side):
                        v[j] = square[i * side + j]
                    line(v)
                    for j in range(points):
                        store(target, v[j])
                        target = opaque(target + planes.plane_stride)

    return Step(to_planes, 0, ToPlanes(_DATA, _TILING, _PLANES, zeros=_DATA)).entry


@functools.cache
def _from_planes(line: Callable[[Pointer], None], side: int, points: int, lanes: int) -> int:
    """`line` turns `points` values into `side`."""
    area = points * points

    @task
    def from_planes(begin: int, end: int, job: FromPlanes) -> None:
        t, planes = job.tiling, job.planes
        v, square = local(zeros(job.images, lanes), points), local(zeros(job.images, lanes), area)
        low, high = job.bounds[0], job.bounds[1]
        for tile in range(begin, end):
            y, x, offset = _corner(tile, t, side)
            rows, columns = min(side, t.height - y), min(side, t.width - x)
            for start in range(0, planes.channels, lanes):
                at = min(start, planes.channels - lanes)
                source = planes.data + ((tile - begin) * planes.tile_stride + at)
                for i in range(points):
                    for j in range(points):
                        v[j] = load(source, lanes)
                        source = opaque(source + planes.plane_stride)
                    line(v)
                    for j in range(side):
                        square[j * points + i] = v[j]
                bias = load(job.bias + at, lanes)
                for j in range(columns):
                    for i in range(points):
                        v[i] = square[j * points + i]
                    line(v)
                    place = offset + j * t.pixel_stride + at
                    for i in range(side):
                        if i < rows:
                            value = v[i] + bias
                            if address_of(job.addend):
                                value += load(job.addend + place, lanes)
                            store(job.images + place, at_most(at_least(value, low), high))
                            prefetch(job.images + (place + side * t.pixel_stride))
                            place += t.width * t.pixel_stride
            for i in range(rows if job.rule[0] else 0):
                row = job.images + (offset + i * t.width * t.pixel_stride)
                apply_rule(job.rule, row, columns, planes.channels, t.pixel_stride)

    example = FromPlanes(_DATA, _TILING, _PLANES, bias=_DATA, addend=_DATA, bounds=_DATA, rule=np.empty(0, np.int64))
    return Step(from_planes, 0, example).entry


def input_routine(side: int, lanes: int) -> int:
    """Here and below, a tile gives `side` x `side` outputs."""
    return _to_planes({2: _input_2, 4: _input_4}[side], side + 2, side + 2, side, lanes)


def filter_routine(side: int, lanes: int) -> int:
    return _to_planes({2: _filter_2, 4: _filter_4}[side], 3, side + 2, 3, lanes)


def output_routine(side: int, lanes: int) -> int:
    return _from_planes({2: _output_2, 4: _output_4}[side], side, side + 2, lanes)


def upstream_routine(lanes: int) -> int:
    """Transforms dY, by the adjoint of F(4x4)'s output transform."""
    return _to_planes(_output_4_transposed, 4, 6, 4, lanes)


def filter_gradient_routine(lanes: int) -> int:
    """Gives dW, by the adjoint of F(4x4)'s filter transform."""
    return _from_planes(_filter_4_transposed, 3, 6, lanes)
