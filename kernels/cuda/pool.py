"""Device memory that is used again, since the driver's allocations are slow and its frees stall the card."""

import threading
from collections.abc import Hashable

from . import compat

_GRANULE = 512
_IDLE_SHARE = 0.25  # of the card, beyond which idle memory goes back to the driver before more is taken


class Lease:
    """Memory that goes back to its shelf when the last array over it dies.

    The pool owns the memory all the while. If a lease did, and died in a reference cycle, the collector would
    run Numba's finalizer, which frees the memory, before `__del__` had shelved it.
    """

    __slots__ = ("_pool", "_shelf", "address")

    def __init__(self, pool: "Pool", shelf: list[int], address: int) -> None:
        self._pool, self._shelf, self.address = pool, shelf, address

    def __del__(self) -> None:
        self._shelf.append(self.address)


class Pool:
    """A block stays with one queue, whose order keeps its next user behind its last."""

    def __init__(self) -> None:
        self._shelves: dict[tuple[Hashable, int], list[int]] = {}  # the addresses of idle blocks, by queue and size
        self._blocks: dict[int, object] = {}  # idle or lent, by address
        self._lock = threading.Lock()
        self._most_idle = 0.0

    def take(self, size: int, queue: Hashable) -> Lease:
        step = max(_GRANULE, 1 << size.bit_length() >> 5)  # wastes at most a sixteenth
        size += -size % step
        with self._lock:
            shelf = self._shelves.setdefault((queue, size), [])
            return Lease(self, shelf, shelf.pop() if shelf else self._allocate(size))

    def _allocate(self, size: int) -> int:
        self._most_idle = self._most_idle or _IDLE_SHARE * compat.total_memory()
        if sum(held * len(shelf) for (_, held), shelf in self._shelves.items()) > self._most_idle:
            self._release()
        try:
            block, address = compat.allocate(size)
        except MemoryError:
            self._release()
            block, address = compat.allocate(size)
        self._blocks[address] = block
        return address

    def _release(self) -> None:
        for shelf in self._shelves.values():
            while shelf:
                del self._blocks[shelf.pop()]
