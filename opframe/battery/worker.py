"""A process that does a run's jobs, so that a crash or a hang ends only the job.

A fork starts at once and has every op. Where there is none, a fresh interpreter is sent what plugins have defined.
"""

import faulthandler
import multiprocessing.connection
import os
import signal
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from opframe import system
from opframe.runtime.threads import get_num_threads

if sys.platform == "win32":
    from multiprocessing.connection import PipeConnection as Connection
else:
    from multiprocessing.connection import Connection

T = TypeVar("T")

CPU_SECONDS = 20.0  # of one job, not counting compilation; a busy or paused machine does not use them up
WALL_SECONDS = 600.0  # for a job that waits for ever, and so uses no CPU
_SPAWNED = f"import sys; sys.path[:] = sys.argv[2:]; import {__name__} as w; w._serve_spawned(int(sys.argv[1]))"


class Died(Exception):
    def __init__(self, kind: str, message: str) -> None:
        super().__init__(message)
        self.kind = kind


class _Clock:
    """A job's CPU time, less that of compiling. The system ends a process that passes the limit, unless it is 0."""

    def __init__(self, limit: float) -> None:
        from numba.core import event

        clock = self
        self.limit, self.used, self._depth, self._since = limit, 0.0, 0, 0.0
        self._alarm = system.cpu_alarm() if limit else lambda seconds: None

        class Listener(event.Listener):
            def on_start(self, _: object) -> None:
                clock._depth += 1
                if clock._depth == 1:
                    clock._stop()

            def on_end(self, _: object) -> None:
                clock._depth -= 1
                if clock._depth == 0:
                    clock._start()

        self._listening = lambda: event.install_listener("numba:compiler_lock", Listener())

    def _start(self) -> None:
        self._since = time.process_time()
        self._alarm(max(self.limit - self.used, 0.1))

    def _stop(self) -> None:
        self.used += time.process_time() - self._since
        self._alarm(0)

    def run(self, job: Callable[..., T], arguments: tuple[object, ...]) -> T:
        self.used = 0.0
        with self._listening():
            self._start()
            try:
                return job(*arguments)
            finally:
                self._stop()


def _serve(connection: Connection, seconds: float) -> None:
    clock = _Clock(seconds * max(get_num_threads() // 4, 1))
    while True:
        try:
            job, arguments = connection.recv()
        except (EOFError, OSError):
            return
        try:
            connection.send((clock.run(job, arguments), clock.used, None))
        except Exception:
            connection.send((None, clock.used, traceback.format_exc()))


def _serve_spawned(handle: int) -> None:
    from opframe.battery import shipping

    system.die_quietly()
    connection = Connection(handle)
    seconds, packed = connection.recv()
    try:
        shipping.unpack(*packed)
    except Exception as error:
        connection.send(repr(error))
        return
    connection.send(None)
    _serve(connection, seconds)


class _Child(NamedTuple):
    connection: Connection
    kill: Callable[[], None]
    wait: Callable[[], int]  # gives the exit code


def _fork() -> _Child:
    if sys.platform == "win32":
        raise OSError("Windows has no fork")
    ours, theirs = multiprocessing.connection.Pipe()
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # about forking with threads
        pid = os.fork()
    if pid:
        theirs.close()
        return _Child(
            ours, lambda: os.kill(pid, signal.SIGKILL), lambda: os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        )
    try:
        ours.close()
        faulthandler.disable()
        system.die_quietly()
        # Under Python 3.14's default, Numba's lock for `prange` is a named semaphore, which a killed process leaks.
        multiprocessing.set_start_method("fork", force=True)
        # OpenMP keeps a team for each thread, and that of the forking thread did not come along.
        thread = threading.Thread(target=_serve, args=(theirs, CPU_SECONDS))
        thread.start()
        thread.join()
        sys.stdout.flush()
    finally:
        os._exit(0)


def _spawn() -> _Child:
    """Not by `multiprocessing`, which would run the user's script again."""
    ours, theirs = multiprocessing.connection.Pipe()
    with theirs:
        # Its output is unbuffered, since it ends by being killed.
        command = [sys.executable, "-u", "-c", _SPAWNED, str(theirs.fileno()), *map(str, sys.path)]
        process = system.start_with(theirs.fileno(), command)
    return _Child(ours, process.kill, process.wait)


def _openmp_is_running() -> bool:
    parallel = sys.modules.get("numba.np.ufunc.parallel")
    return bool(parallel and parallel._is_initialized and parallel.threading_layer() == "omp")


class Worker:
    """With `apart=False`, or where no other process can have the ops, jobs run in this one."""

    def __init__(self, apart: bool = True) -> None:
        self.apart = apart
        self.seconds = 0.0  # of CPU that the last job took
        self._child: _Child | None = None

    def _start(self) -> None:
        for stream in filter(None, (sys.stdout, sys.stderr)):
            stream.flush()
        if system.CAN_FORK:
            self._child = _fork()
            return
        from opframe.battery import shipping

        try:
            packed = shipping.pack()
            self._child = _spawn()
            self._child.connection.send((CPU_SECONDS, packed))
            problem = self._child.connection.recv() if self._child.connection.poll(WALL_SECONDS) else "no answer"
        except Exception as error:  # pickling runs the code of whatever a rule refers to
            problem = repr(error)
        if problem:
            self.close()
            self.apart = False
            warnings.warn(
                f"the plugins could not be sent to another process ({problem}), so the battery runs in this one, "
                "which a kernel can crash or hang",
                RuntimeWarning,
                stacklevel=1,
            )

    def run(self, job: Callable[..., T], *arguments: object) -> T:
        if self.apart and not self._child:
            self._start()
        if not self._child:
            clock = _Clock(0)
            result = clock.run(job, arguments)
            self.seconds = clock.used
            return result
        connection = self._child.connection
        try:
            connection.send((job, arguments))
            if not connection.poll(WALL_SECONDS):
                self.close()
                raise Died("hang", f"it hangs: there was no answer in {WALL_SECONDS:g} s")
            result, self.seconds, failure = connection.recv()
        except (EOFError, OSError):
            code = self._reap()
            if code == -signal.SIGTERM and _openmp_is_running():  # Numba ends a forked child that enters `prange`
                self.apart = False
                return self.run(job, *arguments)
            raise _death(code) from None
        if failure:
            raise Died("crash", f"the check itself failed:\n{failure}")
        return result

    def _reap(self) -> int:
        assert self._child is not None
        child, self._child = self._child, None
        child.connection.close()
        return child.wait()

    def close(self) -> None:
        """The next job gets a fresh process."""
        if self._child:
            self._child.kill()
            self._reap()


def _death(code: int) -> Died:
    if code == system.OUT_OF_CPU:
        return Died("hang", f"it hangs: it was stopped after {CPU_SECONDS:g} s or more of CPU, compiling aside")
    if 0 <= code < 256:
        return Died("crash", f"it crashed: the process exited with the status {code}")
    cause = signal.Signals(-code).name if code < 0 else f"the exception 0x{code:X}"
    outside = ", as a read or write outside an array does" if code in system.BAD_ACCESSES else ""
    return Died("crash", f"it crashed: the process ended with {cause}{outside}")
