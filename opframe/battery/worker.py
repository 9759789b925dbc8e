"""A forked process that does a run's jobs, so that a crash or a hang ends only the job.

Forking carries over ops that were defined anywhere, even inside a function.
"""

import faulthandler
import os
import signal
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from typing import Any

from opframe.runtime.threads import get_num_threads

CPU_SECONDS = 20.0  # of one job, not counting compilation; a busy or paused machine does not use them up
WALL_SECONDS = 600.0  # for a job that waits for ever, and so uses no CPU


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

        class Listener(event.Listener):
            def on_start(self, _: Any) -> None:
                clock._depth += 1
                if clock._depth == 1:
                    clock._stop()

            def on_end(self, _: Any) -> None:
                clock._depth -= 1
                if clock._depth == 0:
                    clock._start()

        self._listening = lambda: event.install_listener("numba:compiler_lock", Listener())

    def _start(self) -> None:
        self._since = time.process_time()
        if self.limit:
            signal.setitimer(signal.ITIMER_PROF, max(self.limit - self.used, 0.1))

    def _stop(self) -> None:
        self.used += time.process_time() - self._since
        if self.limit:
            signal.setitimer(signal.ITIMER_PROF, 0)

    def run(self, job: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        self.used = 0.0
        with self._listening():
            self._start()
            try:
                return job(*arguments)
            finally:
                self._stop()


def _serve(connection: Connection) -> None:
    clock = _Clock(CPU_SECONDS * max(get_num_threads() // 4, 1))
    while True:
        try:
            job, arguments = connection.recv()
        except EOFError:
            return
        try:
            connection.send((clock.run(job, arguments), clock.used, None))
        except Exception:
            connection.send((None, clock.used, traceback.format_exc()))


def _openmp_is_running() -> bool:
    parallel = sys.modules.get("numba.np.ufunc.parallel")
    return bool(parallel and parallel._is_initialized and parallel.threading_layer() == "omp")


class Worker:
    """With `apart=False`, or where a fork cannot work, jobs run in this process."""

    def __init__(self, apart: bool = True) -> None:
        self.apart = apart and hasattr(os, "fork")
        self.seconds = 0.0  # of CPU that the last job took
        self._child: tuple[int, Connection] | None = None

    def _fork(self) -> tuple[int, Connection]:
        ours, theirs = Pipe()
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # about forking with threads
            pid = os.fork()
        if pid:
            theirs.close()
            return pid, ours
        try:
            import resource

            ours.close()
            faulthandler.disable()
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            for number in (signal.SIGPROF, signal.SIGTERM, signal.SIGINT):
                signal.signal(number, signal.SIG_DFL)
            # OpenMP keeps a team for each thread, and that of the forking thread did not come along.
            thread = threading.Thread(target=_serve, args=(theirs,))
            thread.start()
            thread.join()
            sys.stdout.flush()
        finally:
            os._exit(0)

    def run(self, job: Callable[..., Any], *arguments: Any) -> Any:
        if not self.apart:
            clock = _Clock(0)
            result = clock.run(job, arguments)
            self.seconds = clock.used
            return result
        _, connection = self._child = self._child or self._fork()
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
        (pid, connection), self._child = self._child, None
        connection.close()
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    def close(self) -> None:
        """The next job gets a fresh process."""
        if self._child:
            os.kill(self._child[0], signal.SIGKILL)
            self._reap()


def _death(code: int) -> Died:
    if code == -signal.SIGPROF:
        return Died("hang", f"it hangs: it was stopped after {CPU_SECONDS:g} s or more of CPU, compiling aside")
    if code >= 0:
        return Died("crash", f"it crashed: the process exited with the status {code}")
    outside = ", as a read or write outside an array does" if -code in (signal.SIGSEGV, signal.SIGBUS) else ""
    return Died("crash", f"it crashed: the process ended with {signal.Signals(-code).name}{outside}")
