"""Shares jobs with forked children. Numba's front end is Python, so threads could not run it side by side."""

import array
import contextlib
import os
import select
import signal
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")

_MOST_SHARED = 1024  # the numbers of the jobs must fit in a pipe's buffer
_PATIENCE_SECONDS = 30  # a child may wait for ever for a lock that another thread held at the fork


def in_children(count: int, jobs: Sequence[T], in_child: Callable[[T], object], here: Callable[[T], object]) -> None:
    """Let this process and `count` children take jobs from one queue, and do them with `here` and `in_child`.

    A child may die or hang, and the queue has a limit, so the caller must afterwards do whatever jobs remain undone.
    """
    if sys.platform == "win32" or not count:
        for job in jobs:
            here(job)
        return
    queue, filling = os.pipe()
    ended, living = os.pipe()  # every child holds `living` open, so `ended` is ready when the last one exits
    children: list[int] = []
    os.write(filling, array.array("H", range(min(len(jobs), _MOST_SHARED))).tobytes())
    os.close(filling)

    def taken() -> Iterator[T]:
        while number := os.read(queue, 2):
            yield jobs[array.array("H", number)[0]]

    try:
        # Python warns of forking with threads, and the system may have no room for a child.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning), contextlib.suppress(OSError):
            while len(children) < count:
                if not (pid := os.fork()):
                    try:
                        for job in taken():
                            in_child(job)
                    finally:
                        os._exit(0)
                children.append(pid)
    finally:
        os.close(living)
    try:
        for job in taken():
            here(job)
        (watcher := select.poll()).register(ended)
        watcher.poll(1000 * _PATIENCE_SECONDS)
    finally:
        os.close(queue)
        os.close(ended)
        for pid in children:
            with contextlib.suppress(OSError):  # a program that ignores SIGCHLD has no children to wait for
                if not os.waitpid(pid, os.WNOHANG)[0]:
                    os.kill(pid, signal.SIGKILL)
                    os.waitpid(pid, 0)
