"""Finds machine code in memory or on disk, and otherwise defers its compilation until a run needs it.

Planners ask for more code than a run will use. So code that is not on disk starts as a *stub*: an address that can go
into a program at once, and that will jump to the code once it is compiled. Just before a program runs, the stubs of all
living programs are compiled together, on all cores. A *spare* is a stub that no program holds yet.

Numba's own cache misses edits to callees, cannot key closures and needs a writable folder. This one is keyed by
whatever its caller says the code depends on, and works from memory when it cannot write.
"""

import ctypes
import gc
import hashlib
import weakref
from collections.abc import Callable, Iterable
from typing import NamedTuple

import llvmlite.binding as llvm
import numpy as np
from numba.core.compiler_lock import global_compiler_lock

from opframe import system
from opframe.runtime import code_cache
from opframe.runtime.threads import get_num_threads

from . import backend
from .forking import in_children

_STUBS_PER_MODULE = 64
_JOBS_PER_PROCESS = 2  # with fewer, a fork and the helpers that it compiles again cost more than they save


class _Deferred(NamedTuple):
    """Code that has a stub, and is yet to be compiled."""

    name: str
    identity: bytes
    build: Callable[[], llvm.ModuleRef]
    target: int  # the address of the word through which the stub jumps


_addresses: dict[str, int] = {}
_free_stubs: list[tuple[int, int]] = []
_failed: set[int] = set()  # the stubs whose compilation has raised
pending: dict[int, _Deferred] = {}  # by the address of the stub
waiting: dict["weakref.ref[object]", set[int]] = {}  # the pending stubs that each living program holds
compile_listeners: list[Callable[[str], None]] = []


def _identity(key: str) -> bytes:
    return hashlib.sha256(backend.TOOLCHAIN + key.encode()).digest()


def entry_point(name: str, key: str, build: Callable[[], llvm.ModuleRef]) -> int:
    """The address of the function `ENTRY` of the module that `build` makes, which `key` must identify.

    The function takes up to six integers or pointers. Whoever will call it must say so with `will_call`.
    """
    if (address := _addresses.get(key)) is not None:
        return address
    with global_compiler_lock:
        if key not in _addresses:
            if (code := code_cache.read(name, identity := _identity(key))) is not None:
                address = backend.load(code)
            else:
                address, target = _new_stub()
                pending[address] = _Deferred(name, identity, build, target)
            _addresses[key] = address
    return _addresses[key]


def _new_stub() -> tuple[int, int]:
    """The address of an unused stub, and that of the word through which it jumps."""
    if not _free_stubs:
        code = _machine_code("stubs", _identity(f"{_STUBS_PER_MODULE} stubs"), lambda: backend.stubs(_STUBS_PER_MODULE))
        table = ctypes.CFUNCTYPE(ctypes.c_void_p)(backend.load(code))()
        pairs = range(table, table + 16 * _STUBS_PER_MODULE, 16)
        _free_stubs.extend((ctypes.c_int64.from_address(pair).value, pair + 8) for pair in pairs)
    return _free_stubs.pop()


def _machine_code(name: str, identity: bytes, build: Callable[[], llvm.ModuleRef]) -> bytes:
    if (code := code_cache.read(name, identity)) is None:
        collects = gc.isenabled()
        gc.disable()  # Numba makes millions of objects, and looking for cycles among them takes much of its time
        try:
            code = backend.machine_code(build())
        finally:
            if collects:
                gc.enable()
        code_cache.write(name, identity, code)
    return code


def will_call(caller: object, words: Iterable[Iterable[int] | np.ndarray]) -> None:
    """Have `compile_waiting` compile the stubs whose addresses are among these words, as long as `caller` lives.

    A word that equals a stub's address by chance only costs a needless compilation.
    """
    stubs = set(pending)
    lowest, found = min(stubs, default=0), set[int]()
    for part in words:
        found.update(stubs.intersection(part[part >= lowest].tolist() if isinstance(part, np.ndarray) else part))
    if found:
        waiting[weakref.ref(caller, lambda dead: waiting.pop(dead, None))] = found


def compile_waiting(about_to_run: Iterable[object] = (), spares: bool = False) -> None:
    """Compile the stubs of all living callers and, with `spares`, every other stub too.

    A failed compilation raises only if one of the callers `about_to_run` needs that code, and is tried again only for
    such a caller. So one broken kernel does not stop the others.
    """
    with global_compiler_lock:
        callers, running = dict(waiting), set(map(id, about_to_run))
        required = set[int]().union(*(stubs for caller, stubs in callers.items() if id(caller()) in running))
        wanted = set(pending) if spares else set[int]().union(*callers.values())
        chosen = required | (wanted - _failed)
        _compile({stub: job for stub, job in pending.items() if stub in chosen}, required)
        for caller, stubs in callers.items():
            if stubs.isdisjoint(pending):
                waiting.pop(caller, None)


def _compile(jobs: dict[int, _Deferred], required: set[int]) -> None:
    """Compile the jobs, and point their stubs at the code."""
    untried = set(jobs)

    def code_of(stub: int) -> bytes:
        job = jobs[stub]
        return _machine_code(job.name, job.identity, job.build)

    def resolve(stub: int) -> None:
        untried.remove(stub)
        try:
            ctypes.c_int64.from_address(jobs[stub].target).value = backend.load(code_of(stub))
        except Exception:
            _failed.add(stub)
            if stub in required:
                raise
        else:
            pending.pop(stub, None)

    def compile_here(stub: int) -> None:
        for listener in compile_listeners:
            listener(jobs[stub].name)
        resolve(stub)

    # A child hands its code over through the disk, so there is no fork without a writable cache.
    children = min(get_num_threads(), len(jobs) // _JOBS_PER_PROCESS) - 1
    children = children if children > 0 and system.CAN_FORK and code_cache.is_writable() else 0
    slowest_first = sorted(jobs, key=lambda stub: jobs[stub].name == "loop")  # a loop is quick, as it needs no Numba
    in_children(children, slowest_first, code_of, compile_here)
    for stub in list(untried):
        resolve(stub)
