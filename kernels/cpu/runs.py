"""Runs of bytes: copied, cleared, or streamed past the caches. Nothing outside a run is touched."""

from typing import Any

import numpy as np

from .native import host
from .native.frontend import inlined
from .native.simd import address_of, load, local, prefetch, store, stream, zeros
from .native.tasks import Buffer

VECTOR = host.VECTOR_BYTES
LINE = host.CACHE_LINE
# An output this large has pushed its own start out of the cache before anything reads it.
STREAM_BYTES = min(host.L3_BYTES // 2, 32 << 20)
STAGE_BYTES = 192 << 10
_STAGE_ROOM = STAGE_BYTES + LINE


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
    at = 0
    while at < count - LINE:
        store(target + at, load(source + at, LINE))
        at += LINE
    store(target + (count - LINE), load(source + (count - LINE), LINE))


@inlined
def stream_run(source: Any, target: Any, count: int) -> None:
    """Whole cache lines are streamed and the ends are stored. The caller owes a `fence`."""
    at = min(-address_of(target) & (LINE - 1), count)
    _copy_short(source, target, at)
    while at + LINE <= count:
        stream(target + at, load(source + at, LINE))
        at += LINE
    _copy_short(source + at, target + at, count - at)
