"""Device memory that is used again, since the driver's allocations are slow and its frees stall the card."""

import collections
import threading
from collections.abc import Hashable

from . import compat

_GRANULE = 512
_IDLE_SHARE = 0.25  # of the card, beyond which idle memory goes back to the driver before more is taken

_Label = tuple[Hashable, int]  # of a shelf: a queue and a size


class Lease:
    """Memory that goes back to its shelf when the last array over it dies.

    The pool owns the memory all the while. If a lease did, and died in a reference cycle, the collector would
    run Numba's finalizer, which frees the memory, before `__del__` had shelved it.
    """

    __slots__ = ("_label", "_pool", "address")

    def __init__(self, pool: "Pool", label: _Label, address: int) -> None:
        self._pool, self._label, self.address = pool, label, address

    def __del__(self) -> None:
        self._pool.returned.append((self._label, self.address))


class Pool:
    """A block stays with one queue, whose order keeps its next user behind its last."""

    def __init__(self) -> None:
        self._shelves: dict[_Label, list[int]] = {}  # the addresses of idle blocks
        # Not yet shelved: a lease may die at any moment, even in the thread that has the lock.
        self.returned: collections.deque[tuple[_Label, int]] = collections.deque()
        self._blocks: dict[int, object] = {}  # idle or lent, by address
        self._lock = threading.Lock()
        self._most_idle = 0.0

    def take(self, size: int, queue: Hashable) -> Lease:
        step = max(_GRANULE, 1 << size.bit_length() >> 5)  # wastes at most a sixteenth
        size += -size % step
        with self._lock:
            while self.returned:
                label, address = self.returned.popleft()
                self._shelves.setdefault(label, []).append(address)
            shelf = self._shelves.get((queue, size))
            return Lease(self, (queue, size), shelf.pop() if shelf else self._allocate(size))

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
        while self._shelves:
            for address in self._shelves.popitem()[1]:
                del self._blocks[address]
