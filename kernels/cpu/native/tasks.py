"""Tasks, the serial functions that kernels are made of, and steps, which give one its arguments.

    @task
    def double(begin, end, x, y):
        for i in range(begin, end):
            y[i] = x[i] + x[i]

    step = Step(double, size, Buffer(0, "float32"), Buffer(1, "float32"), bytes=8 * size)
    Program([step], threads)(x, y)

A task is compiled once for each set of argument types, never for sizes. What must be a compile-time
constant goes in its closure, through a `functools.cache`d factory.
"""

import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import numpy.typing as npt
from llvmlite import ir
from numba import from_dtype, types
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from . import cache, frontend
from .simd import I64

_BYTES_A_NANOSECOND, _FLOPS_A_NANOSECOND = 24, 48
_SERIAL_NANOSECONDS = 2_500  # under this, handing work over costs more than it saves
_CHUNK_NANOSECONDS = 1_500
_MOST_CHUNKS = 128

# Tasks take addresses straight from a tuple of arrays, in nanoseconds; `array.ctypes.data` takes a microsecond.
ARRAY_DATA = object.__basicsize__ // 8
TUPLE_ITEMS = tuple.__basicsize__ // 8


@dataclass(frozen=True)
class Buffer:
    """The array at position `slot` of a launch, which a task sees as a pointer. Absent, it is null."""

    slot: int
    dtype: npt.DTypeLike
    offset: int = 0  # in elements, as is the next
    per_thread: int = 0  # thread t sees the array from t * per_thread on: its own scratch

    def __add__(self, elements: int) -> "Buffer":
        return replace(self, offset=self.offset + elements)


class _Slot(int):
    pass


class Task:
    def __init__(self, function: Callable[..., None]) -> None:
        self.function = function
        self.__wrapped__ = function
        self.__module__ = function.__module__
        self._addresses: dict[Any, int] = {}

    def address(self, kinds: tuple[Any, ...]) -> int:
        """Where `void entry(int64* words, tuple* arrays, int64 begin, int64 end, int64 thread)` is."""
        if kinds not in self._addresses:
            key = f"{frontend.fingerprint(self.function)}{kinds}{frontend.source_digest(__name__)}"
            self._addresses[kinds] = cache.entry_point(self.function.__name__, key, lambda: self.module(kinds))
        return self._addresses[kinds]

    def module(self, kinds: tuple[Any, ...]) -> Any:
        context = cpu_target.target_context
        body = frontend.lower(self.function, (types.int64, types.int64, *map(_numba_type, kinds)))
        library = frontend.new_library(cache.ENTRY)
        module = library.create_ir_module(cache.ENTRY)
        entry_type = ir.FunctionType(ir.VoidType(), [I64.as_pointer()] * 2 + [I64] * 3)
        entry = ir.Function(module, entry_type, cache.ENTRY)
        builder = ir.IRBuilder(entry.append_basic_block())
        words, arrays, begin, end, thread = entry.args
        positions = iter(range(1 << 16))

        def word() -> Any:
            return builder.load(builder.gep(words, [I64(next(positions))]))

        none = word()

        def data_of(slot: Any) -> Any:
            array = builder.load(builder.gep(arrays, [builder.add(slot, I64(TUPLE_ITEMS))]))
            absent = builder.icmp_unsigned("==", array, none)
            fields = builder.select(absent, words, builder.inttoptr(array, I64.as_pointer()))
            return builder.select(absent, I64(0), builder.load(builder.gep(fields, [I64(ARRAY_DATA)])))

        def unpack(kind: Any) -> Any:
            numba_type = _numba_type(kind)
            value_type = context.get_value_type(numba_type)
            if kind[0] == "buffer":
                start = builder.add(data_of(word()), word())
                return builder.inttoptr(builder.add(start, builder.mul(word(), thread)), value_type)
            if kind[0] == "table":
                return builder.inttoptr(word(), value_type)
            if kind[0] != "scalar":
                return context.make_tuple(builder, numba_type, [unpack(item) for item in kind[1]])
            if isinstance(numba_type, types.Float):
                return context.cast(builder, builder.bitcast(word(), ir.DoubleType()), types.float64, numba_type)
            return builder.trunc(word(), value_type)

        callee = context.declare_function(module, body.fndesc)
        arguments = [begin, end, *map(unpack, kinds)]
        context.call_conv.call_function(builder, callee, body.signature.return_type, body.signature.args, arguments)
        builder.ret_void()
        library.add_ir_module(module)
        library.add_linking_library(body.library)
        library.finalize()
        return library._final_module


def task(function: Callable[..., None]) -> Task:
    """Marks `function(begin, end, ...)`, which does the items from `begin` up to `end` of a step."""
    return Task(function)


class Step:
    """A task over `count` independent items. `bytes` and `flops` estimate all of it, to size its chunks.

    An argument is a `Buffer`, a constant NumPy table (also seen as a pointer), a number (a NumPy scalar
    keeps its dtype), or a tuple or named tuple of those.
    """

    def __init__(self, task: Task, count: int, *arguments: Any, bytes: float = 0, flops: float = 0) -> None:
        self.task, self.count, self.arguments = task, count, arguments
        self.kinds = tuple(map(_kind, arguments))
        self.entry = task.address(self.kinds)
        self.words = [id(None), *_words(arguments)]
        nanoseconds = bytes / _BYTES_A_NANOSECOND + flops / _FLOPS_A_NANOSECOND
        chunks = 1 if nanoseconds < _SERIAL_NANOSECONDS else min(nanoseconds / _CHUNK_NANOSECONDS, _MOST_CHUNKS)
        self.chunk = max(1, -(-count // max(int(chunks), 1)))

    def words_for(self, slots: Sequence[int]) -> list[int]:
        """The arguments as the task's entry reads them, when slot i of its launch is at `slots[i]`."""
        return [slots[word] if type(word) is _Slot else word for word in self.words]

    def assembly(self) -> str:
        """The machine code of the task, to read while tuning."""
        with global_compiler_lock:
            return cache.assembly(self.task.module(self.kinds))


def _kind(argument: Any) -> tuple[Any, ...]:
    if isinstance(argument, Buffer):
        return "buffer", np.dtype(argument.dtype)
    if isinstance(argument, np.ndarray):
        assert argument.flags.c_contiguous
        return "table", argument.dtype
    if isinstance(argument, tuple):
        return type(argument), tuple(map(_kind, argument))
    return "scalar", np.dtype(type(argument))


def _numba_type(kind: tuple[Any, ...]) -> Any:
    if kind[0] in ("buffer", "table"):
        return types.CPointer(from_dtype(kind[1]))
    if kind[0] == "scalar":
        return from_dtype(kind[1])
    return types.BaseTuple.from_types([_numba_type(item) for item in kind[1]], kind[0])


def _words(argument: Any) -> Iterator[int]:
    if isinstance(argument, Buffer):
        width = np.dtype(argument.dtype).itemsize
        yield from (_Slot(argument.slot), argument.offset * width, argument.per_thread * width)
    elif isinstance(argument, np.ndarray):
        yield argument.ctypes.data
    elif isinstance(argument, tuple):
        for item in argument:
            yield from _words(item)
    elif isinstance(argument, float | np.floating):
        yield from struct.unpack("q", struct.pack("d", argument))
    else:
        yield (int(argument) + (1 << 63)) % (1 << 64) - (1 << 63)  # a uint64 keeps its bits
