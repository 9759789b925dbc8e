"""The kernel language under Numba's simulator, where a kernel's function runs in every thread.

Indices are Python's integers and data are NumPy's scalars. An access that is out of bounds or misaligned raises.
`language` explains each function.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Sequence
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np
import numpy.typing as npt

from opframe.loops.nodes import Node
from opframe.loops.primitives import compute
from opframe.schema.tensor import Array, DType

if TYPE_CHECKING:
    from .language import Scalar

SharedMemory = dict[tuple[str, int], "DevicePointer"]  # by name and block


class _SimulatedThread(threading.local):
    cuda: ModuleType
    barrier: Callable[[], object]
    shared: SharedMemory


_thread = _SimulatedThread()
_atomic = threading.Lock()


def begin(cuda: ModuleType, meet: Callable[[], object], shared_memory: SharedMemory) -> None:
    _thread.cuda, _thread.barrier, _thread.shared = cuda, meet, shared_memory


def thread() -> int:
    return _thread.cuda.threadIdx.x


def block() -> int:
    return _thread.cuda.blockIdx.x


def blocks() -> int:
    return _thread.cuda.gridDim.x


def barrier() -> None:
    _thread.barrier()


def constant(number: Scalar, dtype: npt.DTypeLike) -> Scalar:
    return np.dtype(dtype).type(number)


def convert(value: Scalar, dtype: npt.DTypeLike) -> Scalar:
    return value if getattr(value, "dtype", None) is dtype else np.asarray(value).astype(dtype)[()]


def index(value: Scalar) -> int:
    return int(value)


def below(value: int, limit: int) -> bool:
    return 0 <= value < limit


def equal(a: Scalar, b: Scalar) -> Scalar:
    return a == b


def where(condition: Scalar, chosen: Scalar, otherwise: Scalar) -> Scalar:
    picked, other = (chosen, otherwise) if condition else (otherwise, chosen)
    return type(other)(picked) if isinstance(other, np.generic) else picked


def high_product(value: int, multiplier: np.uint32 | np.uint64) -> int:
    return value * int(multiplier) >> 8 * multiplier.itemsize


def multiply_add(a: Scalar, b: Scalar, c: Scalar) -> Scalar:
    return a * b + c


def apply(op: str, *operands: Scalar) -> Scalar:
    return compute(op, operands, operands[0].dtype)[()]


def primitive(step: Node, operands: Sequence[Scalar]) -> Scalar:
    return step.number if step.op == "Constant" else compute(step.op, operands, step.dtype)[()]


def registers(starts: Sequence[Scalar]) -> list[Scalar]:
    return list(starts)


def loop(start: int, stop: int, step: int = 1) -> Iterable[int]:
    return range(start, stop, step)


class DevicePointer:
    def __init__(self, memory: Array, start: int = 0) -> None:
        self.dtype, self._memory, self._start = memory.dtype, memory, start
        self._phase, self._zero = memory.ctypes.data // memory.itemsize, np.zeros((), memory.dtype)[()]

    def _at(self, offset: int, count: int = 1) -> int:
        at = self._start + offset
        if at < 0 or at + count > len(self._memory) or (self._phase + at) % count:
            raise IndexError(f"an access of {count} at {at} is misaligned or outside {len(self._memory)} elements")
        return at

    def load(self, offset: int, ok: bool = True) -> Scalar:
        return self._memory[self._at(offset)] if ok else self._zero

    def store(self, offset: int, value: Scalar, ok: bool = True) -> None:
        if ok:
            self._memory[self._at(offset)] = value

    def load_many(self, offset: int, count: int, ok: bool = True) -> list[Scalar]:
        return list(self._memory[(at := self._at(offset, count)) : at + count]) if ok else [self._zero] * count

    def store_many(self, offset: int, lanes: Sequence[Scalar], ok: bool = True) -> None:
        if ok:
            self._memory[(at := self._at(offset, len(lanes))) : at + len(lanes)] = lanes

    def load_bits(self, offset: int, count: int = 1, ok: bool = True, filler: bytes = b"") -> bytes:
        if ok:
            return self._memory[(at := self._at(offset, count)) : at + count].tobytes()
        return (filler or bytes(self.dtype.itemsize)) * count

    def store_bits(self, offset: int, count: int, bits: bytes, ok: bool = True) -> None:
        if ok:
            self._memory[(at := self._at(offset, count)) : at + count] = np.frombuffer(bits, self.dtype)

    def combine(self, op: str, offset: int, value: Scalar, ok: bool = True) -> None:
        with _atomic:
            self.store(offset, apply(op, self.load(offset, ok), value), ok)


def shared(name: str, count: int, dtype: DType) -> DevicePointer:
    if (key := (name, block())) not in _thread.shared:
        memory = np.full(count * dtype.itemsize, 0xFF, np.uint8)  # NaN, to show a read that comes too early
        _thread.shared.setdefault(key, DevicePointer(memory.view(dtype)))
    return _thread.shared[key]
