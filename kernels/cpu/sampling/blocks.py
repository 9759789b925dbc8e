"""GridSample's three jobs on one block of located points, each in a few forms.

`across_points` works with any strides and has a point in each lane. The others need adjacent channels.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..native import host
from ..native.frontend import inlined
from ..native.simd import fma, load, load_first, local, select, shuffler, store, store_first, sum_lanes, zeros
from .points import Variant, spaced

AT_ONCE = 4  # planes, or vectors of channels, that share one reading of the tables


class Jobs(NamedTuple):
    """Each takes `(image, output, count, geometry, taps)`, with `output` at the block's first point."""

    sample: Callable[..., None]
    correlate: Callable[..., None]  # also takes `dots`, for the sums over channels of each tap times dY
    scatter: Callable[..., None]  # also takes the first offset and the extent of the part of dX to add to


def _gatherer(lanes: int, paired: bool) -> Callable[..., None]:
    """`gather(plane, offsets, found)`, for one tap or a pair. Plain loads beat the gather instruction."""
    # Pairs are put where one shuffle inside the 16-byte parts of two registers can separate them.
    part = lanes * 16 // host.VECTOR_BYTES

    @inlined
    def place_of(i: int) -> int:
        """Not a table: looking one up is a jump, and LLVM would not unroll 16 of those."""
        return 2 * i % part + 2 * i // part % 2 * lanes + i // part * part

    lefts, rights = (shuffler([place_of(i) + side for i in range(lanes)]) for side in range(2))
    both = 2 * lanes

    @inlined
    def gather_pairs(plane: Any, offsets: Any, found: Any) -> None:
        values = local(plane[0], both)
        for i in range(lanes):
            store(values + place_of(i), load(plane + offsets[i], 2))
        first, second = load(values, lanes), load(values + lanes, lanes)
        found[0], found[1] = lefts(first, second), rights(first, second)

    @inlined
    def gather(plane: Any, offsets: Any, found: Any) -> None:
        values = local(plane[0], lanes)
        for i in range(lanes):
            values[i] = plane[offsets[i]]
        found[0] = load(values, lanes)

    return gather_pairs if paired else gather


@functools.cache
def across_points(variant: Variant) -> Jobs:
    lanes, taps, block, run = variant.lanes, variant.taps, variant.block, 1 + variant.paired
    (load_spaced, store_spaced), gather = spaced(lanes), _gatherer(lanes, variant.paired)

    @inlined
    def sample(x: Any, y: Any, count: int, g: Any, tables: Any) -> None:
        totals, found = local(zeros(x, lanes), AT_ONCE), local(zeros(x, lanes), run)
        for first in range(0, g.channels, AT_ONCE):
            planes, left = x + first * g.image_plane, g.channels - first
            for point in range(0, count, lanes):
                for c in range(AT_ONCE):
                    totals[c] = zeros(x, lanes)
                for at in range(point, taps * block, run * block):
                    for c in range(AT_ONCE):
                        if c < left:
                            gather(planes + c * g.image_plane, tables.readable + at, found)
                            for k in range(run):
                                value = select(load(tables.offsets + (at + k * block), lanes) >= 0, found[k], 0)
                                totals[c] = fma(value, load(tables.weights + (at + k * block), lanes), totals[c])
                for c in range(AT_ONCE):
                    if c < left:
                        target = y + ((first + c) * g.output_plane + point * g.output_stride)
                        store_spaced(target, g.output_stride, count - point, totals[c])

    @inlined
    def correlate(x: Any, dy: Any, count: int, g: Any, tables: Any, dots: Any) -> None:
        zero = zeros(x, lanes)
        upstream, found, totals = local(zero, AT_ONCE), local(zero, run), local(zero, run)
        for first in range(0, g.channels, AT_ONCE):
            planes, left = x + first * g.image_plane, g.channels - first
            for point in range(0, count, lanes):
                for c in range(AT_ONCE):
                    if c < left:
                        source = dy + ((first + c) * g.output_plane + point * g.output_stride)
                        upstream[c] = load_spaced(source, g.output_stride, count - point)
                for at in range(point, taps * block, run * block):
                    for k in range(run):
                        totals[k] = load(dots + (at + k * block), lanes) if first else zero
                    for c in range(AT_ONCE):
                        if c < left:
                            gather(planes + c * g.image_plane, tables.readable + at, found)
                            for k in range(run):
                                totals[k] = fma(found[k], upstream[c], totals[k])
                    for k in range(run):
                        inside = load(tables.offsets + (at + k * block), lanes) >= 0
                        store(dots + (at + k * block), select(inside, totals[k], 0))

    @inlined
    def scatter(dx: Any, dy: Any, count: int, g: Any, tables: Any, low: int, extent: int) -> None:
        upstream = local(dy[0], AT_ONCE)
        for first in range(0, g.channels, AT_ONCE):
            planes, left = dx + first * g.image_plane, g.channels - first
            for point in range(count):
                for c in range(AT_ONCE):
                    upstream[c] = dy[(first + min(c, left - 1)) * g.output_plane + point * g.output_stride]
                for tap in range(taps):
                    offset, weight = tables.offsets[tap * block + point], tables.weights[tap * block + point]
                    if np.uint64(offset - low) < np.uint64(extent):
                        for c in range(AT_ONCE):
                            if c < left:
                                planes[c * g.image_plane + offset] += weight * upstream[c]

    return Jobs(sample, correlate, scatter)


@functools.cache
def across_channels(variant: Variant) -> Jobs:
    """For a vector of channels or more."""
    lanes, taps, block = variant.lanes, variant.taps, variant.block

    @inlined
    def sample(x: Any, y: Any, count: int, g: Any, tables: Any) -> None:
        totals, channels = local(zeros(x, lanes), AT_ONCE), g.channels
        for point in range(count):
            target, first = y + point * channels, 0
            while first < channels:
                vectors = AT_ONCE if first + AT_ONCE * lanes <= channels else 1
                first = min(first, channels - lanes)
                for v in range(AT_ONCE):
                    totals[v] = zeros(x, lanes)
                for tap in range(taps):
                    offset, weight = tables.offsets[tap * block + point], tables.weights[tap * block + point]
                    for v in range(AT_ONCE):
                        if offset >= 0 and v < vectors:
                            totals[v] = fma(load(x + first + offset + v * lanes, lanes), weight, totals[v])
                for v in range(AT_ONCE):
                    if v < vectors:
                        store(target + first + v * lanes, totals[v])
                first += vectors * lanes

    @inlined
    def correlate(x: Any, dy: Any, count: int, g: Any, tables: Any, dots: Any) -> None:
        totals, rest = local(zeros(x, lanes), taps), g.channels % lanes
        whole = g.channels - rest
        for point in range(count):
            source, offsets = dy + point * g.channels, tables.readable + point
            for tap in range(taps):
                totals[tap] = zeros(x, lanes)
            for c in range(0, whole, lanes):
                for tap in range(taps):
                    values = load(x + offsets[tap * block] + c, lanes)
                    totals[tap] = fma(values, load(source + c, lanes), totals[tap])
            for tap in range(taps):
                total, at = totals[tap], tap * block + point
                if rest:
                    values = load_first(x + offsets[tap * block] + whole, rest, lanes)
                    total = fma(values, load_first(source + whole, rest, lanes), total)
                dots[at] = sum_lanes(select(zeros(tables.offsets, lanes) <= tables.offsets[at], total, 0))

    @inlined
    def scatter(dx: Any, dy: Any, count: int, g: Any, tables: Any, low: int, extent: int) -> None:
        last = g.channels - lanes
        for point in range(count):
            source = dy + point * g.channels
            for tap in range(taps):
                offset, weight = tables.offsets[tap * block + point], tables.weights[tap * block + point]
                if np.uint64(offset - low) < np.uint64(extent):
                    target = dx + offset
                    # Read before the others are written, the last vector may overlap them.
                    ending = fma(load(source + last, lanes), weight, load(target + last, lanes))
                    c = 0
                    while c < last:
                        store(target + c, fma(load(source + c, lanes), weight, load(target + c, lanes)))
                        c += lanes
                    store(target + last, ending)

    return Jobs(sample, correlate, scatter)


@functools.cache
def across_few_channels(variant: Variant, lanes: int) -> Jobs:
    """For fewer than `lanes` channels."""
    taps, block = variant.taps, variant.block

    @inlined
    def sample(x: Any, y: Any, count: int, g: Any, tables: Any) -> None:
        for point in range(count):
            total = zeros(x, lanes)
            for tap in range(taps):
                offset, weight = tables.offsets[tap * block + point], tables.weights[tap * block + point]
                if offset >= 0:
                    total = fma(load_first(x + offset, g.channels, lanes), weight, total)
            if (count - point) * g.channels >= lanes:  # the next points overwrite the spare lanes
                store(y + point * g.channels, total)
            else:
                store_first(y + point * g.channels, g.channels, total)

    return across_points(variant)._replace(sample=sample)
