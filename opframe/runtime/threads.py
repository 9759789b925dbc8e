"""How many threads CPU kernels use, and locks that survive a fork."""

import numbers
import os
import threading
import weakref

from opframe import system
from opframe.errors import Error
from opframe.schema import catalog

MOST_THREADS = 256


def _default_threads() -> int:
    """OpenMP's variable may be a list, of which the first is for the outermost level."""
    given = [os.environ.get(name, "").partition(",")[0].strip() for name in ("OMP_NUM_THREADS", "NUMBA_NUM_THREADS")]
    counts = [int(text) for text in given if text.isdecimal() and int(text) > 0]
    return min(*(counts or [system.usable_cores()]), MOST_THREADS)


_threads = _default_threads()

_locks: "weakref.WeakSet[threading.Lock]" = weakref.WeakSet()


def new_lock() -> threading.Lock:
    """A lock that is released in a forked child, where the thread that held it no longer exists."""
    _locks.add(lock := threading.Lock())
    return lock


def _free_locks() -> None:
    for lock in _locks:
        if lock.locked():
            lock.release()


system.on_fork(after_in_child=_free_locks)


def get_num_threads() -> int:
    """The threads that CPU kernels use: at first `OMP_NUM_THREADS` or `NUMBA_NUM_THREADS`, else the usable cores."""
    return _threads


def set_num_threads(count: int) -> None:
    """Use this many threads from now on, also in nets that are already compiled."""
    global _threads
    if isinstance(count, bool) or not isinstance(count, numbers.Integral) or not 1 <= count <= MOST_THREADS:
        raise Error(f"set_num_threads needs an integer from 1 to {MOST_THREADS}, but is given {count!r}")
    if count != _threads:
        _threads = int(count)
        catalog.changed()
