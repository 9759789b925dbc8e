"""The property that the iterations of a `prange` loop, and the items of a `ctx.parallel`, are independent.

Real threads may never collide on a busy machine. So a parallel function runs here as the Python that it was written
in, on one thread, and the arrays that it can see are compared between iterations. A task stays compiled,
and is called on one chunk at a time. Nothing depends on the scheduler.
"""

import contextlib
import dis
import functools
import inspect
import itertools
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FrameType
from typing import TYPE_CHECKING

import numpy as np

from opframe.battery.guards import POISONS, Forced, forced_kernels, launch
from opframe.battery.trial import Fault, NotApplicable, Trial, Undefined
from opframe.schema.tensor import Array

if TYPE_CHECKING:
    from numba.core.registry import CPUDispatcher

_SINGLY = 32  # iterations that are watched one by one; the rest go in about as many groups
_SECONDS = 0.04  # of CPU, after which a large case has had its share; its first iterations are always watched
_SMALL = 2000  # elements of input, up to which a case runs to its end


class _Stop(BaseException):
    """Ends a watched launch, past any `except Exception` of the kernel. It has a message if a race was found."""


class _Watched:
    """An array that a loop's iterations share, and which of them last changed each element."""

    def __init__(self, name: str, array: Array) -> None:
        self.name, self.array = name, array
        self._bytes = self._read()
        self._writers = np.full(array.size, -1, np.int32)

    def _read(self) -> Array:
        return np.frombuffer(self.array.tobytes(), np.uint8)

    def clash(self, writer: int) -> str | None:
        """An element that has changed since the last call, and that another writer had changed before."""
        before, self._bytes = self._bytes, self._read()
        changed = np.flatnonzero(before != self._bytes) // self.array.itemsize
        clashes = changed[(self._writers[changed] >= 0) & (self._writers[changed] != writer)]
        self._writers[changed] = writer
        return f"{self.name}{list(map(int, np.unravel_index(clashes[0], self.array.shape)))}" if clashes.size else None


def _writable_arrays(name: str, value: object) -> Iterator[_Watched]:
    if isinstance(value, np.ndarray) and value.flags.writeable:
        yield _Watched(name, value)
    elif isinstance(value, tuple | list):
        for index, item in enumerate(value):
            yield from _writable_arrays(f"{name}[{index}]", item)


@functools.lru_cache(maxsize=256)
def _accumulators(code: CodeType) -> set[str]:
    """Each `name` of a `name += ...`, or of another operator in place. Numba gives each thread its own copy."""
    return {
        store.argval if isinstance(store.argval, str) else store.argval[0]  # Python 3.13 joins a store and a load
        for operator, store in itertools.pairwise(dis.get_instructions(code))
        if operator.opname == "BINARY_OP" and operator.argrepr.endswith("=") and store.opname.startswith("STORE_")
    }


def _reaches_parallel(function: "CPUDispatcher", seen: tuple["CPUDispatcher", ...] = ()) -> bool:
    """Whether a compiled function is parallel, or names one that reaches a parallel one."""
    names = inspect.getclosurevars(function.py_func)
    return bool(function.targetoptions.get("parallel")) or any(
        isinstance(other, type(function)) and other not in seen and _reaches_parallel(other, (*seen, other))
        for other in (*names.globals.values(), *names.nonlocals.values())
    )


def _groups(count: int) -> Iterator[tuple[int, int]]:
    """The starts and ends of the groups of iterations that are watched as one."""
    return itertools.pairwise([*range(min(count, _SINGLY)), *range(_SINGLY, count, count // _SINGLY + 1), count])


class _Interpreter:
    """Runs a kernel with its parallel functions uncompiled, and watches its outermost loops and its tasks."""

    def __init__(self, backwards: bool, seconds: float) -> None:
        self.backwards, self.seconds = backwards, seconds
        self.loops: list[str] = []  # each that ran, in words
        self.asks_for_thread = False
        self._thread = threading.get_ident()
        self.parallel: set[CodeType] = set()  # the parallel functions that ran
        self._turn: int | None = None  # within a loop, the number of the group of iterations that is running
        self._patches = contextlib.ExitStack()

    def launch(self, trial: Trial, forced: Forced) -> Sequence[Array | None]:
        import numba
        from numba.core.registry import CPUDispatcher

        compiled_call = CPUDispatcher.__call__

        def call(function: CPUDispatcher, /, *arguments: object, **keywords: object) -> object:
            if threading.get_ident() == self._thread and self._interprets(function):
                return function.py_func(*arguments, **keywords)
            return compiled_call(function, *arguments, **keywords)

        def prange(_: type, *bounds: int) -> Iterator[int] | range:
            frame, indices = sys._getframe(1), range(*bounds)
            is_outermost = threading.get_ident() == self._thread and self._turn is None
            return self._loop(frame, indices) if is_outermost and frame.f_code in self.parallel else indices

        on_threads = trial.device.parallel

        def parallel(task: CPUDispatcher, count: int, arguments: tuple[object, ...]) -> None:
            if threading.get_ident() != self._thread:
                return on_threads(task, count, arguments)
            on_threads(task, min(count, 0), arguments)  # which refuses a wrong call, and compiles the task
            return self._chunks(task, range(count), arguments)

        with self._patches:
            self._patch(trial.device, "parallel", parallel)
            self._patch(CPUDispatcher, "__call__", call)
            self._patch(numba.prange, "__new__", prange)
            return launch(trial, forced, POISONS[0], checks_memory=False)

    def _patch(self, owner: object, name: str, value: Callable[..., object]) -> None:
        from unittest import mock

        self._patches.enter_context(mock.patch.object(owner, name, value))

    def _interprets(self, function: "CPUDispatcher") -> bool:
        from numba.np.ufunc import parallel

        if function.targetoptions.get("parallel"):
            if not self.parallel:
                parallel.get_num_threads()  # which defines the function that is replaced here
                self._patch(parallel, "_get_thread_id", self._thread_id)
            self.parallel.add(function.py_func.__code__)
        # Compiled, a helper in a loop could hide an atomic update or a question for the thread.
        return self._turn is not None or _reaches_parallel(function)

    def _thread_id(self) -> int:
        import numba

        self.asks_for_thread = True
        return (self._turn or 0) % int(numba.get_num_threads())

    def _loop(self, frame: FrameType, indices: range) -> Iterator[int]:
        self.loops.append(where := f"the prange loop at {frame.f_code.co_filename}:{frame.f_lineno}")
        variables = dict(frame.f_locals)
        shared = [watched for name, value in variables.items() for watched in _writable_arrays(name, value)]
        sums = [watched for watched in shared if watched.name in _accumulators(frame.f_code)]
        indices = indices[::-1] if self.backwards else indices
        try:
            for self._turn, (start, end) in enumerate(_groups(len(indices))):
                began = time.thread_time()
                yield from indices[start:end]
                # Iterations of one thread may share what is kept for that thread.
                writer = self._thread_id() if self.asks_for_thread else start
                sums = [total for total in sums if frame.f_locals.get(total.name) is total.array]
                for watched in shared:
                    element = watched.clash(writer)
                    if element and not any(np.may_share_memory(watched.array, total.array) for total in sums):
                        raise _Stop(f"two iterations of {where} both write {element}")
                self._spend(began, may_stop=start > 0)
        finally:
            self._turn = None

    def _chunks(self, task: "CPUDispatcher", items: range, arguments: tuple[object, ...]) -> None:
        code = task.py_func.__code__
        self.loops.append(where := f"the task {code.co_name} at {code.co_filename}:{code.co_firstlineno}")
        named = list(inspect.signature(task.py_func).bind(0, 0, *arguments).arguments.items())
        shared = [watched for name, value in named for watched in _writable_arrays(name, value)]
        for start, end in _groups(len(items)):
            began = time.thread_time()
            task(*((len(items) - end, len(items) - start) if self.backwards else (start, end)), *arguments)
            for watched in shared:
                if element := watched.clash(start):
                    raise _Stop(f"two chunks of {where} both write {element}")
            self._spend(began, may_stop=start > 0)

    def _spend(self, since: float, may_stop: bool) -> None:
        self.seconds -= time.thread_time() - since
        if self.seconds < 0 and may_stop:
            raise _Stop


def _is_right(trial: Trial, forced: Forced, interpreter: _Interpreter) -> bool:
    results = interpreter.launch(trial, forced)
    return not any(y is not None and forced.oracle.difference(position, y) for position, y in enumerate(results))


def _has_independent_loops(trial: Trial, forced: Forced) -> bool:
    """False if the kernel runs no loop. Going backwards shows an iteration that reads what another one writes."""
    is_small = sum(x.size for x in trial.oracle.inputs if x is not None) <= _SMALL
    backwards, forwards = (_Interpreter(way, np.inf if is_small else _SECONDS) for way in (True, False))
    try:
        is_suspect = not _is_right(trial, forced, backwards) and backwards.loops and not backwards.asks_for_thread
        if is_suspect and _is_right(trial, forced, forwards):
            where = " or ".join(dict.fromkeys(backwards.loops))
            raise _Stop(f"{where} is right only if its iterations run in order")
    except _Stop as stop:
        if stop.args:
            raise Fault(f"{forced.who} has a data race: {stop}") from None
    except Fault as fault:  # if the kernel also raises when it is compiled, the next property says so
        if backwards.parallel:
            raise Undefined(f"its parallel function does not run as plain Python: {fault}") from None
    return bool(backwards.loops)


def races(trial: Trial) -> None:
    if not any([_has_independent_loops(trial, forced) for forced in forced_kernels(trial)]):
        raise NotApplicable("no kernel has a prange loop or calls ctx.parallel")
