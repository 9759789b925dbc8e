"""A caching allocator of device memory, since the driver's allocations are slow and its frees stall the card."""

import collections
import threading
from collections.abc import Hashable

from . import compat

_GRANULE = 512
_IDLE_SHARE = 0.25  # of the card, beyond which idle memory goes back to the driver before more is taken

_Key = tuple[Hashable, int]  # of a free list: a stream and a size


class Lease:
    """Memory that goes back to the pool when the last array over it dies.

    The pool owns the memory all the while. If a lease did, and died in a reference cycle, the collector would
    run Numba's finalizer, which frees the memory, before `__del__` had returned it.
    """

    __slots__ = ("_key", "_pool", "address")

    def __init__(self, pool: "Pool", key: _Key, address: int) -> None:
        self._pool, self._key, self.address = pool, key, address

    def __del__(self) -> None:
        self._pool.returned.append((self._key, self.address))


class Pool:
    """Each block is reused only on one stream, whose order keeps the block's next user behind its last."""

    def __init__(self) -> None:
        self._free_lists: dict[_Key, list[int]] = {}  # the addresses of idle blocks
        # Blocks wait here for `take` to list them, since a lease may die at any moment, even while the lock is held.
        self.returned: collections.deque[tuple[_Key, int]] = collections.deque()
        self._blocks: dict[int, object] = {}  # idle or lent, by address
        self._lock = threading.Lock()
        self._most_idle = 0.0

    def take(self, size: int, queue: Hashable) -> Lease:
        step = max(_GRANULE, 1 << size.bit_length() >> 5)  # wastes at most a sixteenth
        size += -size % step
        with self._lock:
            while self.returned:
                key, address = self.returned.popleft()
                self._free_lists.setdefault(key, []).append(address)
            free = self._free_lists.get((queue, size))
            return Lease(self, (queue, size), free.pop() if free else self._allocate(size))

    def _allocate(self, size: int) -> int:
        self._most_idle = self._most_idle or _IDLE_SHARE * compat.total_memory()
        if sum(held * len(free) for (_, held), free in self._free_lists.items()) > self._most_idle:
            self._release()
        try:
            block, address = compat.allocate(size)
        except MemoryError:
            self._release()
            block, address = compat.allocate(size)
        self._blocks[address] = block
        return address

    def _release(self) -> None:
        while self._free_lists:
            for address in self._free_lists.popitem()[1]:
                del self._blocks[address]
