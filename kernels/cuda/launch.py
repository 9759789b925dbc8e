"""From a kernel's function and its arguments to a launch. This is the one place that starts kernels."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from opframe.loops.loop import Formula
from opframe.schema.tensor import DType

from ..rules.values import Value
from . import compat, compiling, simulation, streams, tracing
from .language import MOST_BLOCKS, THREADS

WIDEST = 16  # bytes in one access
NARROW_LIMIT = 2**31 - 2**27  # leaves room for one stride of the largest grid


class Buffer(NamedTuple):
    """The launch's array at `slot`. The kernel gets a pointer to its element `offset`."""

    slot: int
    dtype: DType
    offset: int = 0


class Extent(int):
    """How far some index may move. It decides between 32 and 64 bits, and the kernel gets `None`."""


class Variable(int):
    """An index that is never compiled in, whatever its value. An `Extent` must cover it."""


class Reciprocal(int):
    """A fraction of 2**64. The kernel gets it rounded up to the width of an index."""


class _Word(NamedTuple):
    """In a variant's arguments, one that comes with each launch."""

    dtype: DType
    is_pointer: bool = False


class _Known(NamedTuple):
    """An index of 0 or 1 is compiled in: most strides are one of the two."""

    number: int


_LEAVES = (Buffer, Formula, _Word, _Known)


def _mapped(tree: Any, change: Callable[[Any], Any]) -> Any:
    if not isinstance(tree, tuple | list) or isinstance(tree, _LEAVES):
        return change(tree)
    parts = [_mapped(part, change) for part in tree]
    return type(tree)(*parts) if hasattr(tree, "_fields") else tuple(parts)


def _leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    _mapped(tree, found.append)
    return found


class Variant(NamedTuple):
    """All that a kernel's machine code depends on."""

    function: Callable[..., None]
    arguments: tuple[Any, ...]
    options: tuple[tuple[str, Any], ...]
    index_dtype: DType

    def bound(self, words: Iterator[Any], known: Callable[[int], Any]) -> Callable[[], None]:
        def fill(leaf: Any) -> Any:
            return next(words) if isinstance(leaf, _Word) else known(leaf.number) if isinstance(leaf, _Known) else leaf

        return functools.partial(self.function, *_mapped(self.arguments, fill), **dict(self.options))

    @property
    def name(self) -> str:
        return f"opframe_{self.function.__name__.strip('_')}"

    def module(self) -> str:
        """Its LLVM IR."""
        words = [(w.dtype, w.is_pointer) for w in _leaves(self.arguments) if isinstance(w, _Word)]

        def emit(builder: Any, values: list[Any]) -> None:
            tracing.begin(builder, self.index_dtype)
            given = [
                tracing.Pointer(value, dtype) if is_pointer else Value(builder, value, dtype)
                for value, (dtype, is_pointer) in zip(values, words)
            ]
            self.bound(iter(given), tracing.index)()

        # ptxas spills to fit more blocks, unless it is told that one will do. Values of two registers come close.
        is_wide = self.index_dtype == np.int64 or any(dtype == np.float64 for dtype, _ in words)
        bounds = (THREADS, 1) if is_wide or self.function in _taking_registers else (THREADS,)
        kinds = [None if is_pointer else dtype for dtype, is_pointer in words]
        return compiling.module_of(self.name, kinds, emit, bounds)


_compiled: dict[Any, Any] = {}
_taking_registers: set[Callable[..., None]] = set()


def takes_registers(function: Callable[..., None]) -> Callable[..., None]:
    """Marks a kernel's function that may need many registers, and should get them before it spills."""
    _taking_registers.add(function)
    return function


def _kernel(variant: Variant) -> Any:
    # Named tuples of different classes can be equal, and their reprs cannot.
    key = variant.function, repr(variant[1:])
    if key not in _compiled:
        _compiled[key] = compiling.loaded(variant.name, variant.module())
    return _compiled[key]


class GridStep:
    """One launch of `function(*arguments, **options)`, on at most `blocks` blocks; none skips it.

    In `arguments`, which may nest in tuples, a `Buffer` becomes a pointer, an `int` an index, and a NumPy
    scalar a number of its dtype. Anything else, and every option, is compiled in.
    """

    def __init__(self, function: Callable[..., None], blocks: int, *arguments: Any, **options: Any) -> None:
        leaves = _leaves(arguments)
        reach = sum(leaf for leaf in leaves if isinstance(leaf, Extent))
        narrow = reach < NARROW_LIMIT and all(abs(leaf) < NARROW_LIMIT for leaf in leaves if type(leaf) is int)
        index = np.dtype(np.int32 if narrow else np.int64)
        self.blocks = min(blocks, MOST_BLOCKS)
        self._words: list[Any] = []
        self.variant = Variant(
            function, _mapped(arguments, lambda leaf: self._take(leaf, index)), tuple(options.items()), index
        )
        self._buffers = [(at, word) for at, word in enumerate(self._words) if isinstance(word, Buffer)]
        self._launch: Callable[[Any, Sequence[Any]], None] | None = None

    def _take(self, leaf: Any, index: DType) -> Any:
        if isinstance(leaf, Extent):
            return None
        if isinstance(leaf, Reciprocal):
            leaf = np.dtype(f"u{index.itemsize}").type((leaf >> (64 - 8 * index.itemsize)) + 1)
        if type(leaf) is int and leaf in (0, 1):
            return _Known(leaf)
        if isinstance(leaf, Variable):
            leaf = int(leaf)
        if type(leaf) is not int and not isinstance(leaf, Buffer | np.number):
            return leaf
        word = _Word(getattr(leaf, "dtype", index), isinstance(leaf, Buffer))
        self._words.append(leaf if word.is_pointer or compat.SIMULATED else compiling.argument(leaf, word.dtype))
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


def _simulated_pointer(array: Any, buffer: Buffer) -> simulation.Pointer:
    low, high = compat.extent_of(array)
    start = (compat.address_of(array) - low) // buffer.dtype.itemsize + buffer.offset
    return simulation.Pointer(compat.host_bytes(low, high - low).view(buffer.dtype), start)


def _simulate(body: Callable[[], None], blocks: int) -> None:
    shared_memory: dict[Any, Any] = {}

    def run(cuda: Any, barrier: Callable[[], object]) -> None:
        simulation.begin(cuda, barrier, shared_memory)
        body()

    compat.simulate(run, blocks, THREADS)


class Program:
    """What a CUDA planner returns: steps, or a function that gives them for arrays aligned to so many bytes."""

    def __init__(self, steps: Sequence[GridStep] | Callable[[int], Sequence[GridStep]]) -> None:
        self.steps = functools.cache(steps if callable(steps) else lambda alignment: steps)

    def __call__(self, *arrays: Any) -> None:
        addresses = [0 if array is None else compat.address_of(array) for array in arrays]
        for step in self.steps(math.gcd(WIDEST, *addresses)):
            if step.blocks:
                step.run(arrays, addresses)
