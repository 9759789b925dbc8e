"""How many threads CPU kernels use, and locks that survive a fork."""

import numbers
import os
import threading
import weakref

from opframe.errors import Error
from opframe.schema import catalog

MOST_THREADS = 256

_threads = min(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1, MOST_THREADS)


_locks: "weakref.WeakSet[threading.Lock]" = weakref.WeakSet()


def new_lock() -> threading.Lock:
    """One that a forked child finds free: the thread that held it does not come along."""
    _locks.add(lock := threading.Lock())
    return lock


def _free_locks() -> None:
    for lock in _locks:
        if lock.locked():
            lock.release()


os.register_at_fork(after_in_child=_free_locks)


def get_num_threads() -> int:
    """The threads that CPU kernels use: at first, one for each core that this process may run on."""
    return _threads


def set_num_threads(count: int) -> None:
    """Use this many threads from now on, also in nets that are already compiled."""
    global _threads
    if isinstance(count, bool) or not isinstance(count, numbers.Integral) or not 1 <= count <= MOST_THREADS:
        raise Error(f"set_num_threads needs an integer from 1 to {MOST_THREADS}, but is given {count!r}")
    if count != _threads:
        _threads = int(count)
        catalog.changed()
