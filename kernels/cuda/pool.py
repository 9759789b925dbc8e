"""Device memory that is used again, since the driver's allocations are slow and its frees stall the card."""

import threading
from collections.abc import Hashable
from typing import Any

from . import compat

_GRANULE = 512
_IDLE_SHARE = 0.25  # of the card, beyond which idle memory goes back to the driver before more is taken


class Lease:
    """Memory that goes back to its shelf when the last array over it dies."""

    __slots__ = ("_block", "_shelf", "address")

    def __init__(self, block: tuple[Any, int], shelf: list[tuple[Any, int]]) -> None:
        self._block, self._shelf, self.address = block, shelf, block[1]

    def __del__(self) -> None:
        self._shelf.append(self._block)


class Pool:
    """A block stays with one queue, whose order keeps its next user behind its last."""

    def __init__(self) -> None:
        self._shelves: dict[tuple[Hashable, int], list[tuple[Any, int]]] = {}
        self._lock = threading.Lock()
        self._most_idle = 0.0

    def take(self, size: int, queue: Hashable) -> Lease:
        step = max(_GRANULE, 1 << size.bit_length() >> 5)  # wastes at most a sixteenth
        size += -size % step
        with self._lock:
            shelf = self._shelves.setdefault((queue, size), [])
            return Lease(shelf.pop() if shelf else self._allocate(size), shelf)

    def _allocate(self, size: int) -> tuple[Any, int]:
        self._most_idle = self._most_idle or _IDLE_SHARE * compat.total_memory()
        if sum(held * len(shelf) for (_, held), shelf in self._shelves.items()) > self._most_idle:
            self._release()
        try:
            return compat.allocate(size)
        except MemoryError:
            self._release()
            return compat.allocate(size)

    def _release(self) -> None:
        for shelf in self._shelves.values():
            shelf.clear()
