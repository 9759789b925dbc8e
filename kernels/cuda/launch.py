"""Launching a kernel's function with its arguments. This is the one place that starts kernels.

A planner returns a `GridProgram` of `GridStep`s. A step divides its arguments into those that are compiled in, which
make up its `KernelVariant`, and the *words* that are passed at each launch. Each variant is compiled once.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from opframe.schema.tensor import DType

from ..rules.values import IrValue
from . import compat, compiling, simulation, streams, tracing
from .compat import CudaArray, Stream
from .language import MOST_BLOCKS, THREADS, Scalar

WIDEST = 16  # bytes in one access
NARROW_LIMIT = 2**31 - 2**27  # of 32-bit indices; it leaves room for one stride of the largest grid


class ArraySlot(NamedTuple):
    """The launch's array at `slot`. The kernel gets a pointer to its element `offset`."""

    slot: int
    dtype: DType
    offset: int = 0


class IndexBound(int):
    """How far an index may move. The sum of a step's bounds picks 32-bit or 64-bit indices. The kernel gets `None`."""


class DynamicIndex(int):
    """An index that is never compiled in, whatever its value. An `IndexBound` must cover it."""


class Reciprocal(int):
    """A fraction of 2**64. The kernel gets it rounded up to the width of an index."""


class _Word(NamedTuple):
    """A placeholder in a variant for an argument that is passed at each launch."""

    dtype: DType
    is_pointer: bool = False


class _Known(NamedTuple):
    """An index of 0 or 1, which is compiled in because most strides are one of the two."""

    number: int


_LEAVES = (ArraySlot, _Word, _Known)  # named tuples that count as one argument


def _mapped(tree: object, change: Callable[[Any], object]) -> Any:
    """Return nested tuples and lists with each leaf changed. Named tuples keep their class."""
    if not isinstance(tree, tuple | list) or isinstance(tree, _LEAVES):
        return change(tree)
    parts = [_mapped(part, change) for part in tree]
    return type(tree)(*parts) if hasattr(tree, "_fields") else tuple(parts)


def _leaves(tree: object) -> list[object]:
    found: list[object] = []
    _mapped(tree, found.append)
    return found


class KernelVariant(NamedTuple):
    """All that a kernel's machine code depends on."""

    function: Callable[..., None]
    arguments: tuple[object, ...]
    options: tuple[tuple[str, object], ...]
    index_dtype: DType

    def bound(self, words: Iterator[object], known: Callable[[int], Scalar]) -> Callable[[], None]:
        """Return the function with `words` in place of the placeholders, and `known(n)` for each compiled-in index."""

        def fill(leaf: object) -> object:
            return next(words) if isinstance(leaf, _Word) else known(leaf.number) if isinstance(leaf, _Known) else leaf

        return functools.partial(self.function, *_mapped(self.arguments, fill), **dict(self.options))

    @property
    def name(self) -> str:
        return f"opframe_{self.function.__name__.strip('_')}"

    def module(self) -> str:
        """Trace the function, and return its LLVM IR."""
        words = [(w.dtype, w.is_pointer) for w in _leaves(self.arguments) if isinstance(w, _Word)]

        def emit(builder: ir.IRBuilder, values: list[ir.Value]) -> None:
            tracing.begin(builder, self.index_dtype)
            given = [
                tracing.DevicePointer(value, dtype) if is_pointer else IrValue(builder, value, dtype)
                for value, (dtype, is_pointer) in zip(values, words)
            ]
            self.bound(iter(given), tracing.index)()

        # ptxas spills registers to fit more blocks on a multiprocessor, unless it is told that one block will do.
        # A kernel with 64-bit values, which take two registers each, is at risk of that.
        is_wide = self.index_dtype == np.int64 or any(dtype == np.float64 for dtype, _ in words)
        bounds = (THREADS, 1) if is_wide or self.function in _taking_registers else (THREADS,)
        kinds = [None if is_pointer else dtype for dtype, is_pointer in words]
        return compiling.module_of(self.name, kinds, emit, bounds)


_compiled: dict[tuple[Callable[..., None], str], object] = {}
_taking_registers: set[Callable[..., None]] = set()


def takes_registers(function: Callable[..., None]) -> Callable[..., None]:
    """Mark a kernel's function that may need many registers, and should get them before it spills."""
    _taking_registers.add(function)
    return function


def _kernel(variant: KernelVariant) -> object:
    # Named tuples of different classes can be equal, and their reprs cannot.
    key = variant.function, repr(variant[1:])
    if key not in _compiled:
        _compiled[key] = compiling.load_kernel(variant.name, variant.module())
    return _compiled[key]


class GridStep:
    """One launch of `function(*arguments, **options)`, on at most `blocks` blocks. With 0 blocks it is skipped.

    In `arguments`, which may nest in tuples, an `ArraySlot` becomes a pointer, an `int` an index, and a NumPy
    scalar a number of its dtype. Anything else, and every option, is compiled in.
    """

    def __init__(self, function: Callable[..., None], blocks: int, *arguments: object, **options: object) -> None:
        leaves = _leaves(arguments)
        reach = sum(leaf for leaf in leaves if isinstance(leaf, IndexBound))
        narrow = reach < NARROW_LIMIT and all(abs(leaf) < NARROW_LIMIT for leaf in leaves if type(leaf) is int)
        index = np.dtype(np.int32 if narrow else np.int64)
        self.blocks = min(blocks, MOST_BLOCKS)
        self._words: list[object] = []
        self.variant = KernelVariant(
            function, _mapped(arguments, lambda leaf: self._take(leaf, index)), tuple(options.items()), index
        )
        self._buffers = [(at, word) for at, word in enumerate(self._words) if isinstance(word, ArraySlot)]
        self._launch: Callable[[Stream, Sequence[object]], None] | None = None

    def _take(self, leaf: Any, index: DType) -> object:
        """Return what stands for an argument in the variant, and keep its value if that is passed at each launch."""
        if isinstance(leaf, IndexBound):
            return None
        if isinstance(leaf, Reciprocal):
            leaf = np.dtype(f"u{index.itemsize}").type((leaf >> (64 - 8 * index.itemsize)) + 1)
        if type(leaf) is int and leaf in (0, 1):
            return _Known(leaf)
        if isinstance(leaf, DynamicIndex):
            leaf = int(leaf)
        if type(leaf) is not int and not isinstance(leaf, ArraySlot | np.number):
            return leaf
        word = _Word(getattr(leaf, "dtype", index), isinstance(leaf, ArraySlot))
        self._words.append(
            leaf if isinstance(leaf, ArraySlot) or compat.SIMULATED else compiling.argument(leaf, word.dtype)
        )
        return word

    def run(self, arrays: Sequence[Any], addresses: Sequence[int]) -> None:
        words = list(self._words)
        if compat.SIMULATED:
            for at, buffer in self._buffers:
                words[at] = _simulated_pointer(arrays[buffer.slot], buffer)
            return _simulate(self.variant.bound(iter(words), int), self.blocks)
        for at, (slot, dtype, offset) in self._buffers:
            words[at] = addresses[slot] + offset * dtype.itemsize
        if self._launch is None:
            self._launch = compiling.launcher(_kernel(self.variant), self.blocks, THREADS)
        self._launch(streams.current.stream, words)


def _simulated_pointer(array: CudaArray, buffer: ArraySlot) -> simulation.DevicePointer:
    low, high = compat.byte_bounds(array)
    start = (compat.address_of(array) - low) // buffer.dtype.itemsize + buffer.offset
    return simulation.DevicePointer(compat.host_bytes(low, high - low).view(buffer.dtype), start)


def _simulate(body: Callable[[], None], blocks: int) -> None:
    shared_memory: simulation.SharedMemory = {}

    def run(cuda: ModuleType, barrier: Callable[[], object]) -> None:
        simulation.begin(cuda, barrier, shared_memory)
        body()

    compat.simulate(run, blocks, THREADS)


class GridProgram:
    """What a CUDA planner returns: its steps, or a function from the arrays' alignment in bytes to the steps."""

    def __init__(self, steps: Sequence[GridStep] | Callable[[int], Sequence[GridStep]]) -> None:
        self.steps = functools.cache(steps if callable(steps) else lambda alignment: steps)

    def __call__(self, *arrays: CudaArray | None) -> None:
        addresses = [0 if array is None else compat.address_of(array) for array in arrays]
        for step in self.steps(math.gcd(WIDEST, *addresses)):
            if step.blocks:
                step.run(arrays, addresses)
