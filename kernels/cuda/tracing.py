"""The kernel language on a card: running a kernel's function emits its LLVM IR. `language` explains each word."""

import functools
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
from llvmlite import ir

from opframe.loops.loop import Formula
from opframe.loops.nodes import Node
from opframe.schema.tensor import DType

from ..rules import lowering, values
from ..rules.values import I32, Value, memory_type
from .functions import FUNCTIONS

_SHARED_SPACE = 3


class _Trace(threading.local):
    builder: Any
    index: DType


_trace = _Trace()


def begin(builder: Any, index_dtype: DType) -> None:
    _trace.builder, _trace.index = builder, index_dtype


def _call(name: str, result: Any, *arguments: Any) -> Any:
    module = _trace.builder.module
    if name not in module.globals:
        ir.Function(module, ir.FunctionType(result, [argument.type for argument in arguments]), name)
    return _trace.builder.call(module.globals[name], arguments)


def _special_register(name: str) -> Any:
    return index(Value(_trace.builder, _call(f"llvm.nvvm.read.ptx.sreg.{name}.x", I32), np.uint32))


def thread() -> Any:
    return _special_register("tid")


def block() -> Any:
    return _special_register("ctaid")


def blocks() -> Any:
    return _special_register("nctaid")


def barrier() -> None:
    _call("llvm.nvvm.barrier0", ir.VoidType())


def constant(number: Any, dtype: npt.DTypeLike) -> Any:
    return Value.constant(_trace.builder, number, dtype)


def convert(value: Any, dtype: npt.DTypeLike) -> Any:
    if not isinstance(value, Value):
        return constant(value, dtype)
    return value if value.dtype == dtype else value.convert(dtype)


def index(value: Any) -> Any:
    return convert(value, _trace.index)


def below(value: Any, limit: Any) -> Any:
    return index(value).bits() < index(limit).bits()


def equal(a: Any, b: Any) -> Any:
    return a.equals(b)


def where(condition: Any, chosen: Any, otherwise: Any) -> Any:
    return chosen if condition is True else values.where(condition, chosen, otherwise)


def high_product(value: Any, multiplier: Any) -> Any:
    name = "__nv_umulhi" if multiplier.dtype.itemsize == 4 else "__nv_umul64hi"
    return index(value).call(name, multiplier)


def multiply_add(a: Any, b: Any, c: Any) -> Any:
    return a.call("__nv_fmaf" if a.dtype == np.float32 else "__nv_fma", b, c) if a.dtype.kind == "f" else a * b + c


_ON_FLOATS: lowering.Functions = {**FUNCTIONS, "MulAdd": multiply_add}


def apply(op: str, *operands: Any) -> Any:
    return (_ON_FLOATS if operands[0].dtype.kind == "f" and op in _ON_FLOATS else lowering.OPERATIONS)[op](*operands)


def primitive(step: Node, operands: Sequence[Any]) -> Any:
    return lowering.emit_primitive(step, operands, _ON_FLOATS)


def evaluate(formula: Formula, operands: Sequence[Any]) -> Any:
    return lowering.emit_formula(_trace.builder, formula, operands, _ON_FLOATS)


class _Registers:
    def __init__(self, starts: Sequence[Any]) -> None:
        builder = _trace.builder
        self._dtypes = [start.dtype for start in starts]
        current = builder.block
        builder.position_at_start(builder.function.entry_basic_block)
        self._cells = [builder.alloca(start.ir.type) for start in starts]
        builder.position_at_end(current)
        for position, start in enumerate(starts):
            self[position] = start

    def __getitem__(self, position: int) -> Any:
        return Value(_trace.builder, _trace.builder.load(self._cells[position]), self._dtypes[position])

    def __setitem__(self, position: int, value: Any) -> None:
        _trace.builder.store(value.ir, self._cells[position])


def registers(starts: Sequence[Any]) -> Any:
    return _Registers(starts)


def loop(start: Any, stop: Any, step: Any = 1) -> Iterator[Any]:
    builder, counter = _trace.builder, registers([index(start)])
    test, body, done = (builder.append_basic_block() for _ in range(3))
    builder.branch(test)
    builder.position_at_end(test)
    current = counter[0]
    builder.cbranch((current < index(stop)).ir, body, done)
    builder.position_at_end(body)
    yield current
    counter[0] = current + step
    builder.branch(test)
    builder.position_at_end(done)


def _run_type(size: int) -> Any:
    return ir.IntType(8 * size) if size <= 8 else ir.VectorType(I32, size // 4)


def _run_constant(data: bytes) -> Any:
    bits = int.from_bytes(data, "little") if len(data) <= 8 else np.frombuffer(data, np.uint32).tolist()
    return ir.Constant(_run_type(len(data)), bits)


class Pointer:
    def __init__(self, address: Any, dtype: DType) -> None:
        self.dtype = dtype
        self._element = ir.ArrayType(ir.IntType(8), dtype.itemsize) if dtype.type is np.void else memory_type(dtype)
        self._start = _trace.builder.bitcast(address, self._element.as_pointer())

    def _at(self, offset: Any, kind: Any) -> Any:
        return _trace.builder.bitcast(_trace.builder.gep(self._start, [index(offset).ir]), kind.as_pointer())

    def _read(self, offset: Any, count: int, ok: Any, otherwise: Any) -> Any:
        builder = _trace.builder
        read = functools.partial(builder.load, self._at(offset, otherwise.type), align=count * self.dtype.itemsize)
        if isinstance(ok, bool):
            return read() if ok else otherwise
        before = builder.block
        with builder.if_then(ok.ir):
            loaded, inside = read(), builder.block
        merged = builder.phi(otherwise.type)
        merged.add_incoming(loaded, inside)
        merged.add_incoming(otherwise, before)
        return merged

    def _write(self, offset: Any, count: int, value: Any, ok: Any) -> None:
        with _trace.builder.if_then(convert(ok, bool).ir):
            _trace.builder.store(value, self._at(offset, value.type), align=count * self.dtype.itemsize)

    def load(self, offset: Any, ok: Any = True) -> Any:
        return self.load_many(offset, 1, ok)[0]

    def store(self, offset: Any, value: Any, ok: Any = True) -> None:
        self.store_many(offset, [value], ok)

    def load_many(self, offset: Any, count: int, ok: Any = True) -> list[Any]:
        builder = _trace.builder
        loaded = self._read(offset, count, ok, ir.Constant(memory_type(self.dtype, count), None))
        lanes = [loaded] if count == 1 else [builder.extract_element(loaded, I32(lane)) for lane in range(count)]
        return [Value.from_memory(builder, lane, self.dtype) for lane in lanes]

    def store_many(self, offset: Any, lanes: Sequence[Any], ok: Any = True) -> None:
        assert all(lane.dtype == self.dtype for lane in lanes)
        whole = lanes[0].to_memory()
        if len(lanes) > 1:
            whole = ir.Constant(memory_type(self.dtype, len(lanes)), ir.Undefined)
            for position, lane in enumerate(lanes):
                whole = _trace.builder.insert_element(whole, lane.to_memory(), I32(position))
        self._write(offset, len(lanes), whole, ok)

    def load_run(self, offset: Any, count: int = 1, ok: Any = True, filler: bytes = b"") -> Any:
        return self._read(offset, count, ok, _run_constant((filler or bytes(self.dtype.itemsize)) * count))

    def store_run(self, offset: Any, count: int, run: Any, ok: Any = True) -> None:
        self._write(offset, count, run, ok)

    def combine(self, op: str, offset: Any, value: Any, ok: Any = True) -> None:
        """By Add, Max or Min, on elements of 4 or 8 bytes."""
        builder, width, ok = _trace.builder, self.dtype.itemsize, convert(ok, bool)
        if self.dtype.kind != "f":
            self._atomic("u" * (self.dtype.kind == "u" and op != "Add") + op.lower(), offset, value, ok)
        elif op == "Add":
            name, at = f"llvm.nvvm.atomic.load.add.f{8 * width}.p0f{8 * width}", self._at(offset, self._element)
            with builder.if_then(ok.ir):
                _call(name, self._element, at, value.ir)
        else:
            # Floats order as their bits do, but the negative ones in reverse. A NaN becomes the one that wins.
            nan = np.iinfo(f"i{width}").max if op == "Max" else -1
            bits = values.where(value.is_nan(), nan, value.view(f"i{width}"))
            self._atomic(op.lower(), offset, bits, ok & (bits >= 0))
            self._atomic("umin" if op == "Max" else "umax", offset, bits, ok & (bits < 0))

    def _atomic(self, operation: str, offset: Any, value: Value, ok: Value) -> None:
        with _trace.builder.if_then(ok.ir):
            _trace.builder.atomic_rmw(operation, self._at(offset, value.ir.type), value.ir, "monotonic")


def shared(name: str, count: int, dtype: DType) -> Any:
    module, name = _trace.builder.module, f"shared_{name}"
    if name not in module.globals:
        memory = ir.GlobalVariable(module, ir.ArrayType(ir.IntType(8), count * dtype.itemsize), name, _SHARED_SPACE)
        memory.align, memory.linkage = 16, "internal"
        memory.initializer = ir.Constant(memory.value_type, ir.Undefined)
    memory = module.globals[name]
    return Pointer(_trace.builder.addrspacecast(memory, memory.value_type.as_pointer()), dtype)
