"""Tasks and steps, which CPU kernels are made of.

A *task* is a serial function over a range of items. A *step* is a task with its arguments and its number of items,
which the thread pool splits into chunks. A kernel is a `Program` of steps:

    @task
    def double(begin, end, x, y):
        for i in range(begin, end):
            y[i] = x[i] + x[i]

    step = Step(double, size, Buffer(0, "float32"), Buffer(1, "float32"), bytes=8 * size)
    Program([step], threads)(x, y)

A task is compiled once for each set of argument types, never for sizes. What must be a compile-time
constant goes in its closure, through a `functools.cache`d factory.

A step passes its arguments as 64-bit *words*. The first word is the address of None, by which an absent array is
recognised. A `Buffer` then takes three words (slot, offset in bytes, bytes per thread), a table or a number takes one,
and a tuple takes those of its items.
"""

import array
import ctypes
import itertools
import platform
import struct
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, TypeAlias

import llvmlite.binding as llvm
import numpy as np
import numpy.typing as npt
from llvmlite import ir
from numba import from_dtype, types
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from opframe.errors import DeviceError
from opframe.schema.size import Dim, Size, ceil_div

from . import backend, cache, frontend
from .simd import I64
from .values import Scalar

# An argument's kind is all that the compiled code knows of it: "buffer", "table" or "scalar" with a dtype, or the class
# of a tuple with the kinds of its items.
ArgumentKind: TypeAlias = "tuple[str, np.dtype] | tuple[type, tuple[ArgumentKind, ...]]"

_BYTES_PER_NANOSECOND, _FLOPS_PER_NANOSECOND = 24, 48  # roughly what one core does
_SERIAL_NANOSECONDS = 2_500  # under this, handing work over costs more than it saves
_CHUNK_NANOSECONDS = 1_500
_MOST_CHUNKS = 128
_INTEGER = "scalar", np.dtype(int)

# These say at which word a NumPy array holds the address of its data, and at which a tuple's items start. With them a
# task finds its arrays in nanoseconds, whereas `array.ctypes.data` takes a microsecond.
ARRAY_DATA = object.__basicsize__ // 8
TUPLE_ITEMS = tuple.__basicsize__ // 8


def check_layouts() -> None:
    """Check those two positions. Neither is promised, and with a wrong one kernels would write to wild addresses."""
    held = (sample := np.empty(3),)
    item, data = id(held) + 8 * TUPLE_ITEMS, id(sample) + 8 * ARRAY_DATA
    found = [ctypes.c_void_p.from_address(address).value for address in (item, data)]
    if ctypes.sizeof(ctypes.c_void_p) != 8 or found != [id(sample), sample.ctypes.data]:
        raise DeviceError(
            f"opframe's CPU kernels need the memory layout of tuples and arrays of a 64-bit CPython, which Python "
            f"{platform.python_version()} with NumPy {np.__version__} does not have; use an earlier version"
        )


check_layouts()


@dataclass(slots=True, unsafe_hash=True)
class Buffer:
    """The array at position `slot` of a launch, which a task sees as a pointer: a null one for None."""

    slot: int
    dtype: npt.DTypeLike
    offset: int = 0  # the pointer is this many elements past the start of the array
    per_thread: int = 0  # and t * per_thread elements further for thread t, which so gets scratch of its own

    def __add__(self, elements: int) -> "Buffer":
        return replace(self, offset=self.offset + elements)

    if TYPE_CHECKING:  # so that a planner can fill a named tuple's `Pointer` field with it

        def __getitem__(self, index: int) -> Scalar: ...
        def __setitem__(self, index: int, value: Scalar) -> None: ...


class Task:
    """A function that is compiled once for each tuple of argument kinds."""

    def __init__(self, function: Callable[..., None]) -> None:
        self.function = function
        self.__wrapped__ = function
        self.__module__ = function.__module__
        self._addresses: dict[tuple[ArgumentKind, ...], int] = {}

    @property
    def is_loaded(self) -> bool:
        return bool(self._addresses)

    def address(self, kinds: tuple[ArgumentKind, ...]) -> int:
        """The address of `void entry(int64* words, tuple* arrays, int64 begin, int64 end, int64 thread)`."""
        if (address := self._addresses.get(kinds)) is None:
            key = f"{frontend.fingerprint(self.function)}{kinds}{frontend.source_digest(__name__)}"
            address = self._addresses[kinds] = cache.entry_point(
                self.function.__name__, key, lambda: self.module(kinds)
            )
        return address

    def module(self, kinds: tuple[ArgumentKind, ...]) -> llvm.ModuleRef:
        """The IR of the entry, which unpacks the words into arguments and calls the function."""
        context = cpu_target.target_context
        body = frontend.lower(self.function, (types.int64, types.int64, *map(_numba_type, kinds)))
        library = frontend.new_library(backend.ENTRY)
        module = library.create_ir_module(backend.ENTRY)
        entry_type = ir.FunctionType(ir.VoidType(), [I64.as_pointer()] * 2 + [I64] * 3)
        entry = ir.Function(module, entry_type, backend.ENTRY)
        builder = ir.IRBuilder(entry.append_basic_block())
        words, arrays, begin, end, thread = entry.args
        positions = itertools.count()

        def word() -> ir.Value:
            return builder.load(builder.gep(words, [I64(next(positions))]))

        none = word()

        def data_of(slot: ir.Value) -> ir.Value:
            held = builder.load(builder.gep(arrays, [builder.add(slot, I64(TUPLE_ITEMS))]))
            absent = builder.icmp_unsigned("==", held, none)
            fields = builder.select(absent, words, builder.inttoptr(held, I64.as_pointer()))
            return builder.select(absent, I64(0), builder.load(builder.gep(fields, [I64(ARRAY_DATA)])))

        def unpack(kind: ArgumentKind) -> ir.Value:
            numba_type = _numba_type(kind)
            value_type = context.get_value_type(numba_type)
            if kind[0] == "buffer":
                start = builder.add(data_of(word()), word())
                return builder.inttoptr(builder.add(start, builder.mul(word(), thread)), value_type)
            if kind[0] == "table":
                return builder.inttoptr(word(), value_type)
            if isinstance(kind[1], tuple):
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
    """A task over `count` independent items. `bytes` and `flops` estimate the whole step, and size its chunks.

    An argument is a `Buffer`, a constant NumPy table (also seen as a pointer), a number (a NumPy scalar
    keeps its dtype), or a tuple or named tuple of those. An integer, and the count, may be a symbolic size
    that `Program.at` works out; `typical_count` is then a number near that count.
    """

    def __init__(
        self, task: Task, count: Dim, *arguments: object, bytes: float = 0, flops: float = 0, typical_count: float = 0
    ) -> None:
        self.task, self.count, self.arguments = task, count, arguments
        words, self.sizes_at = [id(None)], dict[int, Size]()
        self.kinds = _flatten(arguments, words, self.sizes_at)
        self.entry, self.words = task.address(self.kinds), array.array("q", words)
        nanoseconds = bytes / _BYTES_PER_NANOSECOND + flops / _FLOPS_PER_NANOSECOND
        chunks = 1 if nanoseconds < _SERIAL_NANOSECONDS else min(nanoseconds / _CHUNK_NANOSECONDS, _MOST_CHUNKS)
        items = int(typical_count) if isinstance(count, Size) else count
        self.chunk = max(1, ceil_div(items, max(int(chunks), 1)))
        self.is_parallel = items > self.chunk

    def addresses(self) -> Iterator[Iterable[int] | np.ndarray]:
        """All the words that may be addresses of code: the step's own, and those in its int64 tables."""
        yield (self.entry, *self.words)
        pending = list(self.arguments)
        for argument in pending:
            if isinstance(argument, tuple):
                pending += argument
            elif isinstance(argument, np.ndarray) and argument.dtype == np.int64:
                yield argument

    def assembly(self) -> str:
        """The machine code of the task, to read while tuning."""
        with global_compiler_lock:
            return backend.assembly(self.task.module(self.kinds))


def _numba_type(kind: ArgumentKind) -> types.Type:
    if isinstance(kind[1], tuple):
        return types.BaseTuple.from_types([_numba_type(item) for item in kind[1]], kind[0])
    element = from_dtype(kind[1])
    return element if kind[0] == "scalar" else types.CPointer(element)


def _flatten(arguments: tuple[object, ...], words: list[int], sizes_at: dict[int, Size]) -> tuple[ArgumentKind, ...]:
    """Append the arguments' words to `words`, note the symbolic ones in `sizes_at`, and return the arguments' kinds.

    This runs for every new shape, so the commonest kinds are tested first.
    """
    kinds: list[ArgumentKind] = []
    for argument in arguments:
        if type(argument) is int and argument < 1 << 63:
            kinds.append(_INTEGER)
            words.append(argument)
        elif type(argument) is Buffer:
            kinds.append(("buffer", dtype := np.dtype(argument.dtype)))
            words += argument.slot, argument.offset * dtype.itemsize, argument.per_thread * dtype.itemsize
        elif type(argument) is Size:
            kinds.append(_INTEGER)
            sizes_at[len(words)] = argument
            words.append(0)
        elif isinstance(argument, np.ndarray):
            assert argument.flags.c_contiguous
            kinds.append(("table", argument.dtype))
            words.append(ctypes.c_int64.from_address(id(argument) + 8 * ARRAY_DATA).value)
        elif isinstance(argument, tuple):
            kinds.append((type(argument), _flatten(argument, words, sizes_at)))
        elif isinstance(argument, float | np.floating):
            kinds.append(("scalar", np.dtype(type(argument))))
            words += struct.unpack("q", struct.pack("d", argument))
        else:
            assert isinstance(argument, int | np.integer | np.bool_), f"a step cannot pass {argument!r}"
            kinds.append(("scalar", np.dtype(type(argument))))
            words.append((int(argument) + (1 << 63)) % (1 << 64) - (1 << 63))  # a uint64 keeps its bits
    return tuple(kinds)
