"""Gives the address of machine code: from memory, from disk, or else that of a stub, to be compiled when it is needed.

Planners ask for more code than a run will use, so a stub costs nothing until a program that has its address is about to
run. All that is needed by then is compiled together, on all cores.

Numba's own cache misses edits to callees, cannot key closures and needs a writable folder. This one
is keyed by whatever its caller says the code depends on, and works from memory when it cannot write.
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

_STUBS_A_BLOCK = 64
_JOBS_A_PROCESS = 2  # with fewer, a fork and the helpers that it compiles again cost more than they save


class _Job(NamedTuple):
    name: str
    identity: bytes
    build: Callable[[], llvm.ModuleRef]
    target: int  # the address of the word through which its stub jumps


_addresses: dict[str, int] = {}
_free_stubs: list[tuple[int, int]] = []
pending: dict[int, _Job] = {}  # by the address of the stub
waiting: dict["weakref.ref[object]", set[int]] = {}  # the stubs that each living program has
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
                pending[address] = _Job(name, identity, build, target)
            _addresses[key] = address
    return _addresses[key]


def _new_stub() -> tuple[int, int]:
    if not _free_stubs:
        code = _code_of(_Job("stubs", _identity(f"{_STUBS_A_BLOCK} stubs"), lambda: backend.stubs(_STUBS_A_BLOCK), 0))
        table = ctypes.CFUNCTYPE(ctypes.c_void_p)(backend.load(code))()
        pairs = range(table, table + 16 * _STUBS_A_BLOCK, 16)
        _free_stubs.extend((ctypes.c_int64.from_address(pair).value, pair + 8) for pair in pairs)
    return _free_stubs.pop()


def _code_of(job: _Job) -> bytes:
    if (code := code_cache.read(job.name, job.identity)) is None:
        collects = gc.isenabled()
        gc.disable()  # Numba makes millions of objects, and looking for cycles among them takes much of its time
        try:
            code = backend.machine_code(job.build())
        finally:
            if collects:
                gc.enable()
        code_cache.write(job.name, job.identity, code)
    return code


def will_call(caller: object, words: Iterable[Iterable[int] | np.ndarray]) -> None:
    """While `caller` lives, `compile_waiting` covers the stubs among these words. A number may be taken for one."""
    stubs = set(pending)
    lowest, found = min(stubs, default=0), set[int]()
    for part in words:
        found.update(stubs.intersection(part[part >= lowest].tolist() if isinstance(part, np.ndarray) else part))
    if found:
        waiting[weakref.ref(caller, lambda dead: waiting.pop(dead, None))] = found


def compile_waiting(spares: bool = False) -> None:
    """With `spares`, also the code that was asked for and that no program has yet."""
    with global_compiler_lock:
        callers = dict(waiting)
        needed = set[int]().union(*callers.values())
        jobs = {stub: job for stub, job in pending.items() if spares or stub in needed}

        def compile_here(job: _Job) -> None:
            for listener in compile_listeners:
                listener(job.name)
            codes[job] = _code_of(job)

        # A child hands its code over through the disk, and so does not fork without it.
        codes: dict[_Job, bytes] = {}
        children = min(get_num_threads(), len(jobs) // _JOBS_A_PROCESS) - 1
        children = children if children > 0 and system.CAN_FORK and code_cache.is_writable() else 0
        longest_first = sorted(jobs.values(), key=lambda job: job.name == "loop")  # which needs no Numba
        in_children(children, longest_first, _code_of, compile_here)
        for stub, job in jobs.items():
            ctypes.c_int64.from_address(job.target).value = backend.load(codes.get(job) or _code_of(job))
            pending.pop(stub, None)
        for caller in callers:
            waiting.pop(caller, None)
