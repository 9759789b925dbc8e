"""The kernel language under Numba's simulator, where a kernel's function runs in every thread.

Indices are Python's integers and data are NumPy's scalars. An access that is out of bounds or misaligned raises.
"""

import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from opframe.loops.loop import Formula
from opframe.loops.nodes import Node
from opframe.loops.primitives import compute
from opframe.schema.tensor import Array, DType


class _Thread(threading.local):
    cuda: Any
    barrier: Callable[[], object]
    shared: dict[tuple[str, int], "Pointer"]


_thread = _Thread()
_atomic = threading.Lock()


def begin(cuda: Any, meet: Callable[[], object], shared_memory: dict[tuple[str, int], "Pointer"]) -> None:
    _thread.cuda, _thread.barrier, _thread.shared = cuda, meet, shared_memory


def thread() -> Any:
    return _thread.cuda.threadIdx.x


def block() -> Any:
    return _thread.cuda.blockIdx.x


def blocks() -> Any:
    return _thread.cuda.gridDim.x


def barrier() -> None:
    _thread.barrier()


def constant(number: Any, dtype: npt.DTypeLike) -> Any:
    return np.dtype(dtype).type(number)


def convert(value: Any, dtype: npt.DTypeLike) -> Any:
    return value if getattr(value, "dtype", None) is dtype else np.asarray(value).astype(dtype)[()]


def index(value: Any) -> Any:
    return int(value)


def below(value: Any, limit: Any) -> Any:
    return 0 <= value < limit


def equal(a: Any, b: Any) -> Any:
    return a == b


def where(condition: Any, chosen: Any, otherwise: Any) -> Any:
    picked, other = (chosen, otherwise) if condition else (otherwise, chosen)
    return type(other)(picked) if isinstance(other, np.generic) else picked


def high_product(value: Any, multiplier: Any) -> Any:
    return value * int(multiplier) >> 8 * multiplier.itemsize


def multiply_add(a: Any, b: Any, c: Any) -> Any:
    return a * b + c


def apply(op: str, *operands: Any) -> Any:
    return compute(op, operands, operands[0].dtype)[()]


def primitive(step: Node, operands: Sequence[Any]) -> Any:
    return step.number if step.op == "Constant" else compute(step.op, operands, step.dtype)[()]


def evaluate(formula: Formula, operands: Sequence[Any]) -> Any:
    return formula.evaluate(operands, lambda step, *values: primitive(step, values))[0]


def registers(starts: Sequence[Any]) -> Any:
    return list(starts)


def loop(start: Any, stop: Any, step: Any = 1) -> Iterable[Any]:
    return range(start, stop, step)


class Pointer:
    def __init__(self, memory: Array, start: int = 0) -> None:
        self.dtype, self._memory, self._start = memory.dtype, memory, start
        self._phase, self._zero = memory.ctypes.data // memory.itemsize, np.zeros((), memory.dtype)[()]

    def _at(self, offset: int, count: int = 1) -> int:
        at = self._start + offset
        if at < 0 or at + count > len(self._memory) or (self._phase + at) % count:
            raise IndexError(f"an access of {count} at {at} is misaligned or outside {len(self._memory)} elements")
        return at

    def load(self, offset: Any, ok: Any = True) -> Any:
        return self._memory[self._at(offset)] if ok else self._zero

    def store(self, offset: Any, value: Any, ok: Any = True) -> None:
        if ok:
            self._memory[self._at(offset)] = value

    def load_many(self, offset: Any, count: int, ok: Any = True) -> list[Any]:
        return list(self._memory[(at := self._at(offset, count)) : at + count]) if ok else [self._zero] * count

    def store_many(self, offset: Any, lanes: Sequence[Any], ok: Any = True) -> None:
        if ok:
            self._memory[(at := self._at(offset, len(lanes))) : at + len(lanes)] = lanes

    def load_run(self, offset: Any, count: int = 1, ok: Any = True, filler: bytes = b"") -> Any:
        if ok:
            return self._memory[(at := self._at(offset, count)) : at + count].tobytes()
        return (filler or bytes(self.dtype.itemsize)) * count

    def store_run(self, offset: Any, count: int, run: Any, ok: Any = True) -> None:
        if ok:
            self._memory[(at := self._at(offset, count)) : at + count] = np.frombuffer(run, self.dtype)

    def combine(self, op: str, offset: Any, value: Any, ok: Any = True) -> None:
        with _atomic:
            self.store(offset, apply(op, self.load(offset, ok), value), ok)


def shared(name: str, count: int, dtype: DType) -> Any:
    if (key := (name, block())) not in _thread.shared:
        memory = np.full(count * dtype.itemsize, 0xFF, np.uint8)  # NaN, to show a read that comes too early
        _thread.shared.setdefault(key, Pointer(memory.view(dtype)))
    return _thread.shared[key]
