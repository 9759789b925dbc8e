"""The thread pool, and programs: tables of steps that the pool runs without returning to Python.

Workers are Python threads inside a native loop. They spin while steps keep coming, and sleep on a lock soon after.
A step's items are divided into one *share* for each thread. A thread starts on its own share, where it meets the data
that it wrote in the step before, and then steals chunks from the others, so a worker that wakes late is never waited
for. A caller that finds the pool taken runs alone, and a forked child starts a pool of its own.

The caller opens a step by making the counter EPOCH odd, and closes it by making it even. INSIDE counts the workers that
are in the step. Every word that one thread writes while another reads it is atomic and sequentially consistent, so
the following holds under Arm's weak ordering too. Opening an epoch publishes the step and all earlier results, and
leaving INSIDE publishes a worker's results. A worker enters before it checks the epoch, and the caller closes the epoch
before it checks who is inside, so one of the two always sees the other. Only STARTED is read without synchronisation:
it sets the number of shares, and any number is right, since threads steal the shares that are left.

Inside an OpenMP program, whose idle threads spin for milliseconds, the workers would have to fight for
their cores. There a caller can set `borrowed.team`, and its steps then run on OpenMP's own threads.
"""

import array
import ctypes
import functools
import threading
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from llvmlite import ir
from numba import types

from opframe import system
from opframe.runtime.threads import MOST_THREADS
from opframe.schema.size import Size, substitute

from . import cache, host
from .frontend import inlined, outlined
from .simd import I64, Definition, Emit, address_of, call_llvm, call_native, local, primitive
from .tasks import ARRAY_DATA, TUPLE_ITEMS, Step, task
from .values import Pointer

IDLE_SPINS = 4000  # a few hundred µs, which outlasts the Python between two calls, yet soon frees the core
YIELD_SPINS = 255

# The pool's state is an array of words, at these positions. Different threads write to different cache lines.
LINE = 16  # words in the longest cache line
TAKEN, STARTED = 0, 1  # whether a caller has the pool, and how many threads it has, the caller included
EPOCH, ROW, ARRAYS, THREADS = range(LINE, LINE + 4)  # the open step: its row, its arrays and its number of shares
INSIDE = 2 * LINE
ACQUIRE, RELEASE, YIELD = range(3 * LINE, 3 * LINE + 3)  # the addresses of C functions
OPENMP_PARALLEL, OPENMP_THREAD, MEMBER_ENTRY, MEMBER_WORDS = range(YIELD + 1, YIELD + 5)
SHARES = 4 * LINE  # a line for each thread: the next item of its share, and the share's end
SLEEPERS = SHARES + MOST_THREADS * LINE  # a line for each thread: whether it sleeps, and its lock

# A program's table has a header of two words, a row for each step, and then the steps' words. WORDS is an offset in
# bytes from the row, and not an address, so that a copy of the table is a program too.
STEP_COUNT, THREAD_COUNT, HEADER_WORDS = 0, 1, 2
ENTRY, WORDS, COUNT, CHUNK, ROW_WORDS = range(5)

# A chain runs several programs in order. Its table has CHAIN in place of the number of steps, and after the header:
#   LINKS     the address of [number of links, then for each: its program's number, how many arrays, and their slots]
#   PROGRAMS  the address of the list of the addresses of the programs' tables
#   TIMES     how often the chain runs
#   MOVES     the address of [number of arrays that move between two turns, then a `Move` for each]
CHAIN, LINKS, PROGRAMS, TIMES, MOVES = -1, 2, 3, 4, 5
MOST_LINKED_ARRAYS = 256
_TUPLE_ROOM = TUPLE_ITEMS + MOST_LINKED_ARRAYS


@primitive
def _atomic_load(pointer: types.CPointer) -> Definition:
    return types.int64, lambda e, p: e.builder.load_atomic(p, "seq_cst", 8)


@primitive
def _atomic_add(pointer: types.CPointer, amount: types.Integer) -> Definition:
    return types.int64, lambda e, p, n: e.builder.atomic_rmw("add", p, n, "seq_cst")


@primitive
def _atomic_swap(pointer: types.CPointer, value: types.Integer) -> Definition:
    return types.int64, lambda e, p, v: e.builder.atomic_rmw("xchg", p, v, "seq_cst")


@primitive
def _pause() -> Definition:
    def emit(e: Emit) -> None:
        if host.IS_X86:
            call_llvm(e.builder, "llvm.x86.sse2.pause", ir.VoidType())
        else:  # `yield` takes no time on most Arm cores, so the idle spins would end too soon
            call_llvm(e.builder, "llvm.aarch64.isb", ir.VoidType(), ir.IntType(32)(15))

    return types.void, emit


@primitive
def _words_at(address: types.Integer) -> Definition:
    return types.CPointer(types.int64), lambda e, a: e.builder.inttoptr(a, I64.as_pointer())


@primitive
def _int_from(address: types.Integer) -> Definition:
    """Call the C function `int f(void)` at an address."""
    kind = ir.FunctionType(ir.IntType(32), []).as_pointer()
    return types.int32, lambda e, a: e.builder.call(e.builder.inttoptr(a, kind), [])


@inlined
def _spin(pool: Pointer, spins: int) -> None:
    _pause()
    if spins & YIELD_SPINS == YIELD_SPINS:  # on a crowded machine, the thread waited for needs this core
        call_native(pool[YIELD])


@outlined
def _work(pool: Pointer, thread: int) -> None:
    """Do chunks of the open step until none is left, starting with this thread's own share."""
    row, threads = _words_at(pool[ROW]), pool[THREADS]
    for turn in range(threads):
        share = pool + (SHARES + (thread + turn) % threads * LINE)
        while _atomic_load(share) < share[1]:
            begin = _atomic_add(share, row[CHUNK])
            if begin < share[1]:
                end = min(begin + row[CHUNK], share[1])
                call_native(row[ENTRY], address_of(row) + row[WORDS], pool[ARRAYS], begin, end, thread)


@inlined
def _divide(pool: Pointer, row: Pointer, arrays: int, threads: int) -> None:
    """Describe a step in the pool's state, and give each thread an equal share of its items."""
    for thread in range(threads):
        pool[SHARES + thread * LINE] = row[COUNT] * thread // threads
        pool[SHARES + thread * LINE + 1] = row[COUNT] * (thread + 1) // threads
    pool[ROW], pool[ARRAYS], pool[THREADS] = address_of(row), arrays, threads


@inlined
def _work_with_workers(pool: Pointer, threads: int) -> None:
    """Open the step, wake the workers and work beside them. Then close it, and wait until all have left."""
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
def _serve(pool: Pointer, thread: int) -> None:
    """The loop of a worker, which never returns."""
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
def _run_steps(pool: Pointer, table: Pointer, arrays: int, threads: int, team: int) -> None:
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
def _run_chain(pool: Pointer, chain: Pointer, arrays: int, threads: int, team: int) -> None:
    """Run a chain. Each program's arrays are gathered in `own`, which a task reads as it would read a tuple."""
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
def _run_table(pool: Pointer, table: Pointer, arrays: int, team: int) -> None:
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
    """The only function that Python calls. A worker calls it with 0 for `table`, and its own number for `arrays`."""
    pool = _words_at(state)
    if table == 0:
        _serve(pool, arrays)
    _run_table(pool, _words_at(table), arrays, team)


@task
def _member(_begin: int, _end: int, state: int) -> None:
    """Each of OpenMP's threads runs this. OpenMP passes one argument, the words, so the entry may use no other."""
    pool, thread = _words_at(state), np.int64(_int_from(_words_at(state)[OPENMP_THREAD]))
    if thread < pool[THREADS]:
        _work(pool, thread)  # type: ignore[arg-type]


def _c_address(function: object) -> int:
    return int(ctypes.cast(function, ctypes.c_void_p).value or 0)  # type: ignore[arg-type]


class _Pool:
    def __init__(self) -> None:
        self.state = np.zeros(SLEEPERS + MOST_THREADS * LINE, np.int64)
        self.state[ACQUIRE] = _c_address(ctypes.pythonapi.PyThread_acquire_lock)
        self.state[RELEASE] = _c_address(ctypes.pythonapi.PyThread_release_lock)
        self.state[YIELD] = _c_address(system.yield_function())
        self.forget_workers()
        system.on_fork(after_in_child=self.forget_workers)
        self.steps: list[Step] = []  # the pool's own code, whose words must live as long as it does
        self.addresses_for_team = functools.cache(lambda team: self.keep(Step(_enter, 0, self.state.ctypes.data, team)))
        self.entry_for_team = functools.cache(self._entry_for_team)
        self.enter = self.entry_for_team(0)

    def keep(self, step: Step) -> tuple[int, int]:
        """Keep a step alive, and return the addresses of its entry and of its words."""
        self.steps.append(step)
        cache.will_call(step, step.addresses())
        return step.entry, step.words.buffer_info()[0]

    def _entry_for_team(self, team: int) -> Callable[[int, int], object]:
        """`_enter` as a Python function of `table` and `arrays`, which releases the GIL."""
        entry, words = self.addresses_for_team(team)
        word = ctypes.c_void_p
        return functools.partial(ctypes.CFUNCTYPE(None, word, word, word, word)(entry), word(words), None)

    def forget_workers(self) -> None:
        self.state[:ACQUIRE] = self.state[SHARES:] = 0
        self.state[STARTED] = self.started = 1
        self._starting = threading.Lock()

    def grow(self, threads: int) -> None:
        """Start workers until there are `threads` threads, counting the caller."""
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
    pool.state[OPENMP_PARALLEL] = _c_address(library.GOMP_parallel)
    pool.state[OPENMP_THREAD] = _c_address(library.omp_get_thread_num)
    pool.state[[MEMBER_ENTRY, MEMBER_WORDS]] = pool.keep(Step(_member, 0, pool.state.ctypes.data))
    return True


def finish_compiling(spares: bool = False) -> None:
    """Compile the deferred code of all living programs and, with `spares`, all other deferred code."""
    if cache.pending:
        _pool()  # so that the pool's own code is compiled together with the rest
        cache.compile_waiting(spares=spares)


def run_table(address: int, threads: int, arrays: tuple[object, ...], programs: Sequence[object]) -> None:
    """Run the table of a program or of a chain. `programs` must include every program that the table reaches."""
    pool = _pool()
    if cache.waiting:
        cache.compile_waiting([*pool.steps, *programs])
    if threads > 1 and borrowed.team:
        pool.entry_for_team(borrowed.team)(address, id(arrays))
        return
    if pool.started < threads:
        pool.grow(threads)
    pool.enter(address, id(arrays))


def native_entry(threads: int) -> tuple[int, int]:
    """Ready the pool for native code that calls `_enter` itself. Return the addresses of that entry and its words."""
    pool, team = _pool(), borrowed.team
    addresses = pool.addresses_for_team(team)
    if cache.waiting:
        cache.compile_waiting(pool.steps)
    if not team and pool.started < threads:
        pool.grow(threads)
    return addresses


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
        """A copy of the program in which the symbolic sizes have these values."""
        sized = object.__new__(Program)
        sized._steps, sized.threads, sized._table = self._steps, self.threads, self._table[:]
        for position, size in self._sizes_at.items():
            sized._table[position] = substitute(size, sizes)
        sized.address = sized._table.buffer_info()[0]
        sized._note_calls()
        return sized

    def __call__(self, *arrays: object) -> None:
        run_table(self.address, self.threads, arrays, (self,))
