"""The one thread pool, and programs: tables of steps that it runs without returning to Python.

Workers are Python threads inside a native loop. They spin while steps keep coming and sleep on a lock
soon after. Each thread starts on its own share of a step, so that it meets the data that it wrote in
the step before, and then takes chunks from the others; a worker that wakes late is never waited for.
A caller that finds the pool taken runs alone, and a forked child starts a pool of its own.

Every word that one thread writes while another reads it is atomic and sequentially consistent, so this holds under
Arm's weak ordering too. Opening an epoch publishes the step and all earlier results, and leaving INSIDE publishes a
worker's. A worker enters before it checks the epoch, and the caller closes the epoch before it checks who is inside,
so one of the two always sees the other. The one exception is STARTED, which only sets the number of shares: any of
its values will do, as a thread takes the shares that are left.

Inside an OpenMP program, whose idle threads spin for milliseconds, the workers would have to fight for
their cores. There a caller can set `borrowed.team`, and its steps then run on OpenMP's own threads.
"""

import array
import ctypes
import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from opframe import system
from opframe.runtime.threads import MOST_THREADS
from opframe.schema.size import Size, substitute

from . import cache, host
from .frontend import inlined, outlined
from .simd import I64, Emit, Emitter, address_of, call_llvm, call_native, local, primitive
from .tasks import ARRAY_DATA, TUPLE_ITEMS, Step, task

IDLE_SPINS = 4000  # a few hundred µs: bridges Python between two calls, and soon leaves the core to others
YIELD_SPINS = 255

# The pool's state, in words. What different threads write lies on different cache lines.
LINE = 16
TAKEN, STARTED = 0, 1
EPOCH, ROW, ARRAYS, THREADS = LINE, LINE + 1, LINE + 2, LINE + 3  # an odd epoch is an open step
INSIDE = 2 * LINE
ACQUIRE, RELEASE, YIELD = range(3 * LINE, 3 * LINE + 3)
OPENMP_PARALLEL, OPENMP_THREAD, MEMBER_ENTRY, MEMBER_WORDS = range(YIELD + 1, YIELD + 5)
SHARES = 4 * LINE  # a line a thread: the next item of its share, and the share's end
SLEEPERS = SHARES + MOST_THREADS * LINE  # a line a thread: whether it sleeps, and its lock

# A program's table: two words, a row a step, then the steps' words. WORDS counts bytes from the row, so that a copy of
# the table is a program too.
STEP_COUNT, THREAD_COUNT, HEADER_WORDS = 0, 1, 2
ENTRY, WORDS, COUNT, CHUNK, ROW_WORDS = range(5)
# A chain of programs has CHAIN in place of the count, then the addresses of its links and of the programs' tables.
# The links are their number, and for each the number of its program, how many arrays that takes, and their slots.
# It runs TIMES times. MOVES is the address of the number of arrays that move in between, and of a `Move` for each.
CHAIN, LINKS, PROGRAMS, TIMES, MOVES = -1, 2, 3, 4, 5
MOST_LINKED_ARRAYS = 256
_TUPLE_ROOM = TUPLE_ITEMS + MOST_LINKED_ARRAYS


@primitive
def _atomic_load(pointer: Any) -> tuple[Any, Emitter]:
    return types.int64, lambda e, p: e.builder.load_atomic(p, "seq_cst", 8)


@primitive
def _atomic_add(pointer: Any, amount: Any) -> tuple[Any, Emitter]:
    return types.int64, lambda e, p, n: e.builder.atomic_rmw("add", p, n, "seq_cst")


@primitive
def _atomic_swap(pointer: Any, value: Any) -> tuple[Any, Emitter]:
    return types.int64, lambda e, p, v: e.builder.atomic_rmw("xchg", p, v, "seq_cst")


@primitive
def _pause() -> tuple[Any, Emitter]:
    def emit(e: Emit) -> None:
        if host.IS_X86:
            call_llvm(e.builder, "llvm.x86.sse2.pause", ir.VoidType())
        else:  # `yield` takes no time on most Arm cores, so the idle spins would end too soon
            call_llvm(e.builder, "llvm.aarch64.isb", ir.VoidType(), ir.IntType(32)(15))

    return types.void, emit


@primitive
def _words_at(address: Any) -> tuple[Any, Emitter]:
    return types.CPointer(types.int64), lambda e, a: e.builder.inttoptr(a, I64.as_pointer())


@primitive
def _int_from(address: Any) -> tuple[Any, Emitter]:
    """What the C function `int f(void)` at an address returns."""
    kind = ir.FunctionType(ir.IntType(32), []).as_pointer()
    return types.int32, lambda e, a: e.builder.call(e.builder.inttoptr(a, kind), [])


@inlined
def _spin(pool: Any, spins: int) -> None:
    _pause()
    if spins & YIELD_SPINS == YIELD_SPINS:  # on a crowded machine, the thread waited for needs this core
        call_native(pool[YIELD])


@outlined
def _work(pool: Any, thread: int) -> None:
    row, threads = _words_at(pool[ROW]), pool[THREADS]
    for turn in range(threads):
        share = pool + (SHARES + (thread + turn) % threads * LINE)
        while _atomic_load(share) < share[1]:
            begin = _atomic_add(share, row[CHUNK])
            if begin < share[1]:
                end = min(begin + row[CHUNK], share[1])
                call_native(row[ENTRY], address_of(row) + row[WORDS], pool[ARRAYS], begin, end, thread)


@inlined
def _divide(pool: Any, row: Any, arrays: int, threads: int) -> None:
    for thread in range(threads):
        pool[SHARES + thread * LINE] = row[COUNT] * thread // threads
        pool[SHARES + thread * LINE + 1] = row[COUNT] * (thread + 1) // threads
    pool[ROW], pool[ARRAYS], pool[THREADS] = address_of(row), arrays, threads


@inlined
def _work_with_workers(pool: Any, threads: int) -> None:
    _atomic_add(pool + EPOCH, 1)
    for thread in range(1, threads):
        sleeper = pool + (SLEEPERS + thread * LINE)
        if _atomic_load(sleeper) and _atomic_swap(sleeper, 0):
            call_native(pool[RELEASE], sleeper[1])
    _work(pool, 0)
    _atomic_add(pool + EPOCH, 1)
    spins = 0
    while _atomic_load(pool + INSIDE):
        spins += 1
        _spin(pool, spins)


@inlined
def _serve(pool: Any, thread: int) -> None:
    sleeper = pool + (SLEEPERS + thread * LINE)
    served = spins = 0
    while True:
        epoch = _atomic_load(pool + EPOCH)
        if epoch & 1 and epoch != served:
            _atomic_add(pool + INSIDE, 1)
            if _atomic_load(pool + EPOCH) == epoch and thread < pool[THREADS]:
                _work(pool, thread)
                spins = 0
            _atomic_add(pool + INSIDE, -1)
            served = epoch
        elif spins < IDLE_SPINS:
            spins += 1
            _spin(pool, spins)
        else:
            _atomic_swap(sleeper, 1)
            # Whoever clears the flag first decides: this thread stays up, or the waker releases the lock.
            if _atomic_load(pool + EPOCH) == epoch or not _atomic_swap(sleeper, 0):
                call_native(pool[ACQUIRE], sleeper[1], 1)
            spins = 0


@outlined
def _run_steps(pool: Any, table: Any, arrays: int, threads: int, team: int) -> None:
    threads = min(threads, table[THREAD_COUNT])
    for step in range(table[STEP_COUNT]):
        row = table + (HEADER_WORDS + step * ROW_WORDS)
        if threads > 1 and row[COUNT] > row[CHUNK]:
            _divide(pool, row, arrays, threads)
            if team:  # always the whole team: OpenMP ends the threads that a smaller one leaves out
                call_native(pool[OPENMP_PARALLEL], pool[MEMBER_ENTRY], pool[MEMBER_WORDS], team, 0)
            else:
                _work_with_workers(pool, threads)
        else:
            call_native(row[ENTRY], address_of(row) + row[WORDS], arrays, 0, row[COUNT], 0)


@inlined
def _run_chain(pool: Any, chain: Any, arrays: int, threads: int, team: int) -> None:
    """Each program gets its own arrays, laid out as a tuple's items are."""
    links, programs, own = _words_at(chain[LINKS]), _words_at(chain[PROGRAMS]), local(np.int64, _TUPLE_ROOM)
    moves, items = _words_at(chain[MOVES]), _words_at(arrays) + TUPLE_ITEMS
    for turn in range(chain[TIMES]):
        for k in range(moves[0] if turn else 0):
            slot, stride, swing = moves[1 + 3 * k], moves[2 + 3 * k], moves[3 + 3 * k]
            _words_at(items[slot])[ARRAY_DATA] += stride + (swing if turn & 1 else -swing)
        link = links + 1
        for _ in range(links[0]):
            for k in range(link[1]):
                own[TUPLE_ITEMS + k] = items[link[2 + k]]
            _run_steps(pool, _words_at(programs[link[0]]), address_of(own), threads, team)
            link += 2 + link[1]


@inlined
def _run_table(pool: Any, table: Any, arrays: int, team: int) -> None:
    threads = min(table[THREAD_COUNT], team if team else pool[STARTED])
    owner = threads > 1 and _atomic_swap(pool + TAKEN, 1) == 0
    if table[STEP_COUNT] == CHAIN:
        _run_chain(pool, table, arrays, threads if owner else 1, team)
    else:
        _run_steps(pool, table, arrays, threads if owner else 1, team)
    if owner:
        _atomic_swap(pool + TAKEN, 0)


@task
def _enter(table: int, arrays: int, state: int, team: int) -> None:
    """The one door from Python. With no table, a worker enters, and `arrays` is its number."""
    pool = _words_at(state)
    if table == 0:
        _serve(pool, arrays)
    _run_table(pool, _words_at(table), arrays, team)


@task
def _member(_begin: int, _end: int, state: int) -> None:
    """What each of OpenMP's threads runs. OpenMP passes one argument, the words, and no other is read."""
    pool, thread = _words_at(state), np.int64(_int_from(_words_at(state)[OPENMP_THREAD]))
    if thread < pool[THREADS]:
        _work(pool, thread)  # type: ignore[arg-type]


def _c_address(function: Any) -> int:
    return int(ctypes.cast(function, ctypes.c_void_p).value or 0)


class _Pool:
    def __init__(self) -> None:
        self.state = np.zeros(SLEEPERS + MOST_THREADS * LINE, np.int64)
        self.state[ACQUIRE] = _c_address(ctypes.pythonapi.PyThread_acquire_lock)
        self.state[RELEASE] = _c_address(ctypes.pythonapi.PyThread_release_lock)
        self.state[YIELD] = _c_address(system.yield_function())
        self.forget_workers()
        system.on_fork(after_in_child=self.forget_workers)
        self._kept_words: list[Any] = []
        self.door = functools.cache(self._door)
        self.enter = self.door(0)

    def _placed(self, step: Step) -> tuple[int, int]:
        """The addresses of a step's entry and words, which last as long as the pool."""
        self._kept_words.append(words := np.array(step.words, np.int64))
        cache.will_call(step, step.addresses())
        self._kept_words.append(step)
        return step.entry, words.ctypes.data

    def _door(self, team: int) -> Callable[[int, int], Any]:
        entry, words = self._placed(Step(_enter, 0, self.state.ctypes.data, team))
        word = ctypes.c_void_p
        return functools.partial(ctypes.CFUNCTYPE(None, word, word, word, word)(entry), word(words), None)

    def forget_workers(self) -> None:
        self.state[:ACQUIRE] = self.state[SHARES:] = 0
        self.state[STARTED] = self.started = 1
        self._starting = threading.Lock()

    def grow(self, threads: int) -> None:
        new_lock = ctypes.CFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
        with self._starting:
            for thread in range(self.started, threads):
                self.state[SLEEPERS + thread * LINE + 1] = lock = new_lock()
                ctypes.pythonapi.PyThread_acquire_lock(ctypes.c_void_p(lock), 1)
                threading.Thread(target=self._work, args=(thread,), name=f"opframe-{thread}", daemon=True).start()
                self.state[STARTED] = self.started = thread + 1

    def _work(self, thread: int) -> None:
        self.enter(0, thread)  # this frame keeps the state alive while Python exits


_pool = functools.cache(_Pool)


class _Borrowed(threading.local):
    team = 0  # the number of OpenMP threads that this thread's programs run on; 0 for the pool's own workers


borrowed = _Borrowed()


def connect_openmp(library: ctypes.CDLL) -> bool:
    """Make `borrowed.team` mean the OpenMP runtime that `library` links, if it links one."""
    if not hasattr(library, "GOMP_parallel"):  # GNU's entry, which LLVM's and Intel's runtimes also have
        return False
    pool = _pool()
    pool.state[[OPENMP_PARALLEL, OPENMP_THREAD]] = [
        *map(_c_address, (library.GOMP_parallel, library.omp_get_thread_num))
    ]
    pool.state[[MEMBER_ENTRY, MEMBER_WORDS]] = pool._placed(Step(_member, 0, pool.state.ctypes.data))
    return True


def finish_compiling(spares: bool = False) -> None:
    if cache.pending:
        _pool()  # whose own code then joins the rest
        cache.compile_waiting(spares)


def run_table(address: int, threads: int, arrays: tuple[Any, ...]) -> None:
    pool = _pool()
    if cache.waiting:
        cache.compile_waiting()
    if threads > 1 and borrowed.team:
        pool.door(borrowed.team)(address, id(arrays))
        return
    if pool.started < threads:
        pool.grow(threads)
    pool.enter(address, id(arrays))


class Program:
    """Steps that run in order, each finished before the next starts. Calling it launches a kernel.

    `threads` must be the number that any per-thread scratch was sized for.
    """

    __slots__ = ("__weakref__", "_sizes_at", "_steps", "_table", "address", "threads")

    def __init__(self, steps: Sequence[Step], threads: int) -> None:
        self._steps = steps = [step for step in steps if step.count != 0]  # they keep their tables alive
        self.threads = threads if any(step.is_parallel for step in steps) else 1
        self._table = table = array.array("q", [len(steps), self.threads, *[0] * (ROW_WORDS * len(steps))])
        self._sizes_at: dict[int, Size] = {}
        for step, row in zip(steps, range(HEADER_WORDS, len(table), ROW_WORDS)):
            table[row + ENTRY], table[row + WORDS], table[row + CHUNK] = step.entry, 8 * (len(table) - row), step.chunk
            if isinstance(step.count, Size):
                self._sizes_at[row + COUNT] = step.count
            else:
                table[row + COUNT] = step.count
            self._sizes_at.update({len(table) + position: size for position, size in step.sizes_at.items()})
            table += step.words
        self.address = table.buffer_info()[0]
        self._note_calls()

    def _note_calls(self) -> None:
        if cache.pending:
            cache.will_call(self, (words for step in self._steps for words in step.addresses()))

    def at(self, sizes: Mapping[str, int]) -> "Program":
        """The same steps, with the values of their symbolic words."""
        sized = object.__new__(Program)
        sized._steps, sized.threads, sized._table = self._steps, self.threads, self._table[:]
        for position, size in self._sizes_at.items():
            sized._table[position] = substitute(size, sizes)
        sized.address = sized._table.buffer_info()[0]
        sized._note_calls()
        return sized

    def __call__(self, *arrays: Any) -> None:
        run_table(self.address, self.threads, arrays)
