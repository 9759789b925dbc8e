"""Helpers that copy, clear, stream or add a *run*, which is a contiguous piece of memory.

They take byte pointers and count bytes, except those that add. None of them touches anything outside the run.
"""

import functools
from collections.abc import Callable

import numpy as np

from ..native import host
from ..native.frontend import inlined
from ..native.simd import address_of, load, pointer_to, prefetch, shuffler, store, stream, zeros
from ..native.tasks import Buffer
from ..native.values import Pointer

VECTOR = host.VECTOR_BYTES
LINE = host.CACHE_LINE
# An output this large has pushed its own start out of the cache before anything reads it.
STREAM_BYTES = min(host.L3_BYTES // 2, 32 << 20)
LONG_RUN = 4 * LINE  # in a run of this many bytes, it pays to align the stores
PREFETCH_BYTES = 2 << 10


def as_bytes(buffer: Buffer) -> Buffer:
    width = np.dtype(buffer.dtype).itemsize
    return Buffer(buffer.slot, np.uint8, buffer.offset * width, buffer.per_thread * width)


@inlined
def line_aligned(pointer: Pointer) -> Pointer:
    """Round a byte pointer up to the start of a cache line."""
    return pointer + (-address_of(pointer) & (LINE - 1))


@inlined
def _copy_short(source: Pointer, target: Pointer, count: int) -> None:
    """Copy up to 64 bytes, as two pieces that may overlap."""
    if count >= 32:
        store(target, load(source, 32))
        store(target + (count - 32), load(source + (count - 32), 32))
    elif count >= 16:
        store(target, load(source, 16))
        store(target + (count - 16), load(source + (count - 16), 16))
    elif count >= 8:
        store(target, load(source, 8))
        store(target + (count - 8), load(source + (count - 8), 8))
    elif count >= 4:
        store(target, load(source, 4))
        store(target + (count - 4), load(source + (count - 4), 4))
    elif count > 0:
        target[0] = source[0]
        target[count >> 1] = source[count >> 1]
        target[count - 1] = source[count - 1]


@inlined
def copy_run(source: Pointer, target: Pointer, count: int) -> None:
    if count <= LINE:
        _copy_short(source, target, count)
        return
    store(target, load(source, LINE))
    at = LINE - (address_of(target) & (LINE - 1) if count >= LONG_RUN else 0)
    while at < count - LINE:
        store(target + at, load(source + at, LINE))
        at += LINE
    store(target + (count - LINE), load(source + (count - LINE), LINE))


@inlined
def clear_run(target: Pointer, count: int) -> None:
    if count >= 32:
        at = 0
        while at < count - 32:
            store(target + at, zeros(target, 32))
            at += 32
        store(target + (count - 32), zeros(target, 32))
    elif count >= 16:
        store(target, zeros(target, 16))
        store(target + (count - 16), zeros(target, 16))
    elif count >= 8:
        store(target, zeros(target, 8))
        store(target + (count - 8), zeros(target, 8))
    elif count >= 4:
        store(target, zeros(target, 4))
        store(target + (count - 4), zeros(target, 4))
    elif count > 0:
        target[0] = target[count >> 1] = target[count - 1] = 0


@inlined
def stream_run(source: Pointer, target: Pointer, count: int) -> None:
    """Copy a run with non-temporal stores, except for the partial cache lines at its ends. A `fence` must follow."""
    at = min(-address_of(target) & (LINE - 1), count)
    _copy_short(source, target, at)
    while at + LINE <= count:
        stream(target + at, load(source + at, LINE))
        at += LINE
    _copy_short(source + at, target + at, count - at)


@inlined
def add_each(source: Pointer, target: Pointer, count: int, stride: int) -> None:
    for i in range(count):
        target[i * stride] += source[i]


@functools.cache
def run_adder(lanes: int, stride: int) -> Callable[..., None]:
    """Make a vectorised `add_each`, which does `target[::stride] += source[:count]`, for a stride of 1 or 2.

    With a stride of 2 it adds zeros to the elements in between.
    """
    taken = lanes // stride
    if taken < 2:
        return add_each
    narrower = run_adder(lanes // 2, stride)
    spread = shuffler([lane // stride if lane % stride == 0 else taken for lane in range(lanes)])
    spread_to_end = shuffler([lane // stride if lane % stride == stride - 1 else taken for lane in range(lanes)])

    @inlined
    def add(source: Pointer, target: Pointer, count: int, _: int) -> None:
        last = (count - 1) * stride + 1 - lanes
        if last < 0:
            narrower(source, target, count, stride)
            return
        # The last vector is summed first, so that where it overlaps another both store the same sums.
        none = zeros(source, taken)
        tail = load(target + last, lanes) + spread_to_end(load(source + (count - taken), taken), none)
        i = 0
        while i * stride < last:
            prefetch(pointer_to(address_of(source + i) + PREFETCH_BYTES, source))
            store(target + i * stride, load(target + i * stride, lanes) + spread(load(source + i, taken), none))
            i += taken
        store(target + last, tail)

    return add
