"""Applies the taps of one block of points to all channels, for GridSample and its two gradients.

There are three ways to vectorise that. `across_points` has a point in each lane, and works with any strides. The other
two have a channel in each lane, and need the channels to be adjacent.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..native import host
from ..native.frontend import inlined
from ..native.simd import fma, load, load_first, local, select, shuffler, store, store_first, sum_lanes, zeros
from ..native.values import Pointer
from .points import SamplingGeometry, SamplingVariant, Taps, spaced

AT_ONCE = 4  # planes, or vectors of channels, that share one reading of the tables


class BlockRoutines(NamedTuple):
    """Each routine takes `(image, output, count, geometry, tables)`, with `output` at the block's first point."""

    sample: Callable[..., None]  # computes Y
    correlate: Callable[..., None]  # also takes `dots`, and fills it with each tap times dY, summed over channels
    scatter: Callable[..., None]  # adds to dX, and also takes the first offset and the extent of the part that it owns


def _gatherer(lanes: int, paired: bool) -> Callable[..., None]:
    """Make `gather(plane, offsets, found)`, which loads a vector for one tap, or two vectors for a pair of taps.

    It uses plain loads, which are faster than the CPU's gather instruction.
    """
    # Pairs are put where one shuffle inside the 16-byte parts of two registers can separate them.
    part = lanes * 16 // host.VECTOR_BYTES

    @inlined
    def place_of(i: int) -> int:
        """Where pair i goes. Looking that up in a tuple would be a jump, and LLVM would not unroll 16 of those."""
        return 2 * i % part + 2 * i // part % 2 * lanes + i // part * part

    lefts, rights = (shuffler([place_of(i) + side for i in range(lanes)]) for side in range(2))
    both = 2 * lanes

    @inlined
    def gather_pairs(plane: Pointer, offsets: Pointer, found: Pointer) -> None:
        values = local(plane[0], both)
        for i in range(lanes):
            store(values + place_of(i), load(plane + offsets[i], 2))
        first, second = load(values, lanes), load(values + lanes, lanes)
        found[0], found[1] = lefts(first, second), rights(first, second)

    @inlined
    def gather(plane: Pointer, offsets: Pointer, found: Pointer) -> None:
        values = local(plane[0], lanes)
        for i in range(lanes):
            values[i] = plane[offsets[i]]
        found[0] = load(values, lanes)

    return gather_pairs if paired else gather


@functools.cache
def across_points(variant: SamplingVariant) -> BlockRoutines:
    lanes, taps, block, run = variant.lanes, variant.taps, variant.block, 1 + variant.paired
    (load_spaced, store_spaced), gather = spaced(lanes), _gatherer(lanes, variant.paired)

    @inlined
    def sample(x: Pointer, y: Pointer, count: int, g: SamplingGeometry, tables: Taps) -> None:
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
    def correlate(x: Pointer, dy: Pointer, count: int, g: SamplingGeometry, tables: Taps, dots: Pointer) -> None:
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
    def scatter(dx: Pointer, dy: Pointer, count: int, g: SamplingGeometry, tables: Taps, low: int, extent: int) -> None:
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

    return BlockRoutines(sample, correlate, scatter)


@functools.cache
def across_channels(variant: SamplingVariant) -> BlockRoutines:
    """The routines for channels that fill at least one vector."""
    lanes, taps, block = variant.lanes, variant.taps, variant.block

    @inlined
    def sample(x: Pointer, y: Pointer, count: int, g: SamplingGeometry, tables: Taps) -> None:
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
    def correlate(x: Pointer, dy: Pointer, count: int, g: SamplingGeometry, tables: Taps, dots: Pointer) -> None:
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
    def scatter(dx: Pointer, dy: Pointer, count: int, g: SamplingGeometry, tables: Taps, low: int, extent: int) -> None:
        last = g.channels - lanes
        for point in range(count):
            source = dy + point * g.channels
            for tap in range(taps):
                offset, weight = tables.offsets[tap * block + point], tables.weights[tap * block + point]
                if np.uint64(offset - low) < np.uint64(extent):
                    target = dx + offset
                    # The last vector may overlap the others, so it is read before they are written.
                    ending = fma(load(source + last, lanes), weight, load(target + last, lanes))
                    c = 0
                    while c < last:
                        store(target + c, fma(load(source + c, lanes), weight, load(target + c, lanes)))
                        c += lanes
                    store(target + last, ending)

    return BlockRoutines(sample, correlate, scatter)


@functools.cache
def across_few_channels(variant: SamplingVariant, lanes: int) -> BlockRoutines:
    """The routines for at most `lanes` channels. Only sampling differs from `across_points`."""
    taps, block = variant.taps, variant.block

    @inlined
    def sample(x: Pointer, y: Pointer, count: int, g: SamplingGeometry, tables: Taps) -> None:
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
