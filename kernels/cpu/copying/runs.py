"""Contiguous runs: copied, cleared, added, or streamed past the caches. Nothing outside a run is touched."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ..native import host
from ..native.frontend import inlined
from ..native.simd import address_of, load, pointer_to, prefetch, shuffler, store, stream, zeros
from ..native.tasks import Buffer

VECTOR = host.VECTOR_BYTES
LINE = host.CACHE_LINE
# An output this large has pushed its own start out of the cache before anything reads it.
STREAM_BYTES = min(host.L3_BYTES // 2, 32 << 20)
LONG_RUN = 4 * LINE  # from here on it pays to align the stores
PREFETCH_BYTES = 2 << 10


def as_bytes(buffer: Buffer) -> Buffer:
    width = np.dtype(buffer.dtype).itemsize
    return Buffer(buffer.slot, np.uint8, buffer.offset * width, buffer.per_thread * width)


@inlined
def line_aligned(pointer: Any) -> Any:
    return pointer + (-address_of(pointer) & (LINE - 1))


@inlined
def _copy_short(source: Any, target: Any, count: int) -> None:
    """Up to 64 bytes, as two pieces that may overlap."""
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
def copy_run(source: Any, target: Any, count: int) -> None:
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
def clear_run(target: Any, count: int) -> None:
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
def stream_run(source: Any, target: Any, count: int) -> None:
    """Whole cache lines are streamed and the ends are stored. The caller owes a `fence`."""
    at = min(-address_of(target) & (LINE - 1), count)
    _copy_short(source, target, at)
    while at + LINE <= count:
        stream(target + at, load(source + at, LINE))
        at += LINE
    _copy_short(source + at, target + at, count - at)


@inlined
def add_each(source: Any, target: Any, count: int, step: int) -> None:
    for i in range(count):
        target[i * step] += source[i]


@functools.cache
def run_adder(lanes: int, step: int) -> Callable[..., None]:
    """`target[::step] += source[:count]` for a step of 1 or 2, which adds zeros to the elements between."""
    taken = lanes // step
    if taken < 2:
        return add_each
    narrower = run_adder(lanes // 2, step)
    spread = shuffler([lane // step if lane % step == 0 else taken for lane in range(lanes)])
    spread_to_end = shuffler([lane // step if lane % step == step - 1 else taken for lane in range(lanes)])

    @inlined
    def add(source: Any, target: Any, count: int, _: int) -> None:
        last = (count - 1) * step + 1 - lanes
        if last < 0:
            narrower(source, target, count, step)
            return
        # The last vector is summed first, so that where it overlaps another both store the same sums.
        none = zeros(source, taken)
        tail = load(target + last, lanes) + spread_to_end(load(source + (count - taken), taken), none)
        i = 0
        while i * step < last:
            prefetch(pointer_to(address_of(source + i) + PREFETCH_BYTES, source))
            store(target + i * step, load(target + i * step, lanes) + spread(load(source + i, taken), none))
            i += taken
        store(target + last, tail)

    return add
