"""Uploads that the host does not wait for, and whose source may be overwritten as soon as they are queued."""

import threading
from typing import Any

from opframe.schema.tensor import Array

from . import compat
from .compat import CudaArray

SLOTS, SLOT_BYTES = 128, 512 << 10


class Staging:
    """A ring of pinned memory. Each slot has an event, which tells when the card has read it.

    A direct copy would not do. The driver reads a pinned source only when the stream gets to the copy, and for any
    other source it may make the host wait for the stream.
    """

    def __init__(self) -> None:
        self._slots: list[tuple[int, Array, object]] = []
        self._turn = 0
        self._lock = threading.Lock()

    def _allocate(self, driver: Any) -> None:
        start = int(driver.cuMemHostAlloc(SLOTS * SLOT_BYTES, 0))
        addresses = range(start, start + SLOTS * SLOT_BYTES, SLOT_BYTES)
        self._slots = [(address, compat.host_bytes(address, SLOT_BYTES), compat.new_event()) for address in addresses]

    def send(self, target: int, source: Array, stream: int) -> None:
        """Queue a copy of a vector of bytes to the address `target`, on the stream with this handle."""
        driver = compat.submodule("cudadrv.driver").driver
        with self._lock:
            if not self._slots:
                self._allocate(driver)
            for start in range(0, source.size, SLOT_BYTES):
                (address, memory, event), piece = self._slots[self._turn], source[start : start + SLOT_BYTES]
                self._turn = (self._turn + 1) % SLOTS
                driver.cuEventSynchronize(event)
                memory[: piece.size] = piece
                driver.cuMemcpyHtoDAsync(target + start, address, piece.size, stream)
                driver.cuEventRecord(event, stream)


_STAGING = Staging()


def upload(target: CudaArray, source: Array) -> None:
    """Queue a copy between two contiguous arrays, on the target's stream."""
    if compat.SIMULATED:
        target[...] = source
    elif source.size:
        stream = compat.handle_of(target.stream) or 0
        _STAGING.send(compat.address_of(target), source.reshape(-1).view(compat.BYTE), stream)
