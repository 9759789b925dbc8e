"""The kernel language on a card, where running a kernel emits its LLVM IR. `language` explains each function."""

import functools
import threading
from collections.abc import Iterator, Sequence
from typing import Literal

import numpy as np
import numpy.typing as npt
from llvmlite import ir

from opframe.loops.nodes import Node
from opframe.schema.tensor import DType

from ..rules import lowering, values
from ..rules.values import I32, IrValue, memory_type
from .functions import FUNCTIONS

_SHARED_SPACE = 3  # NVVM's address space of shared memory


class _KernelTrace(threading.local):
    builder: ir.IRBuilder
    index: DType


_trace = _KernelTrace()


def begin(builder: ir.IRBuilder, index_dtype: DType) -> None:
    _trace.builder, _trace.index = builder, index_dtype


def _call(name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    module = _trace.builder.module
    if name not in module.globals:
        ir.Function(module, ir.FunctionType(result, [argument.type for argument in arguments]), name)
    return _trace.builder.call(module.globals[name], arguments)


def _special_register(name: str) -> IrValue:
    return index(IrValue(_trace.builder, _call(f"llvm.nvvm.read.ptx.sreg.{name}.x", I32), np.uint32))


def thread() -> IrValue:
    return _special_register("tid")


def block() -> IrValue:
    return _special_register("ctaid")


def blocks() -> IrValue:
    return _special_register("nctaid")


def barrier() -> None:
    _call("llvm.nvvm.barrier0", ir.VoidType())


def constant(number: float, dtype: npt.DTypeLike) -> IrValue:
    return IrValue.constant(_trace.builder, number, dtype)


def convert(value: IrValue | float, dtype: npt.DTypeLike) -> IrValue:
    if not isinstance(value, IrValue):
        return constant(value, dtype)
    return value if value.dtype == dtype else value.convert(dtype)


def index(value: IrValue | int) -> IrValue:
    return convert(value, _trace.index)


def below(value: IrValue | int, limit: IrValue | int) -> IrValue:
    return index(value).bits() < index(limit).bits()


def equal(a: IrValue, b: IrValue | int) -> IrValue:
    return a.equals(b)


def where(condition: IrValue | Literal[True], chosen: IrValue | int, otherwise: IrValue | int) -> IrValue:
    if condition is True:
        return chosen if isinstance(chosen, IrValue) else index(chosen)
    return values.where(condition, chosen, otherwise)


def high_product(value: IrValue, multiplier: IrValue) -> IrValue:
    name = "__nv_umulhi" if multiplier.dtype.itemsize == 4 else "__nv_umul64hi"
    return index(value).call(name, multiplier)


def multiply_add(a: IrValue, b: IrValue, c: IrValue) -> IrValue:
    return a.call("__nv_fmaf" if a.dtype == np.float32 else "__nv_fma", b, c) if a.dtype.kind == "f" else a * b + c


_ON_FLOATS: lowering.Functions = {**FUNCTIONS, "MulAdd": multiply_add}


def apply(op: str, *operands: IrValue) -> IrValue:
    return (_ON_FLOATS if operands[0].dtype.kind == "f" and op in _ON_FLOATS else lowering.OPERATIONS)[op](*operands)


def primitive(step: Node, operands: Sequence[IrValue]) -> IrValue:
    return lowering.emit_primitive(step, operands, _ON_FLOATS)


class _Registers:
    """Variables on the stack, which LLVM turns into registers."""

    def __init__(self, starts: Sequence[IrValue]) -> None:
        builder = _trace.builder
        self._dtypes = [start.dtype for start in starts]
        current = builder.block
        builder.position_at_start(builder.function.entry_basic_block)
        self._cells = [builder.alloca(start.ir.type) for start in starts]
        builder.position_at_end(current)
        for position, start in enumerate(starts):
            self[position] = start

    def __getitem__(self, position: int) -> IrValue:
        return IrValue(_trace.builder, _trace.builder.load(self._cells[position]), self._dtypes[position])

    def __setitem__(self, position: int, value: IrValue) -> None:
        _trace.builder.store(value.ir, self._cells[position])


def registers(starts: Sequence[IrValue]) -> _Registers:
    return _Registers(starts)


def loop(start: IrValue | int, stop: IrValue | int, step: IrValue | int = 1) -> Iterator[IrValue]:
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


def _bits_type(size: int) -> ir.Type:
    return ir.IntType(8 * size) if size <= 8 else ir.VectorType(I32, size // 4)


def _bits_constant(data: bytes) -> ir.Constant:
    bits = int.from_bytes(data, "little") if len(data) <= 8 else np.frombuffer(data, np.uint32).tolist()
    return ir.Constant(_bits_type(len(data)), bits)


class DevicePointer:
    """A pointer to global or shared memory. An access of several elements must be aligned to their whole size."""

    def __init__(self, address: ir.Value, dtype: DType) -> None:
        self.dtype = dtype
        self._element = ir.ArrayType(ir.IntType(8), dtype.itemsize) if dtype.type is np.void else memory_type(dtype)
        self._start = _trace.builder.bitcast(address, self._element.as_pointer())

    def _at(self, offset: IrValue | int, kind: ir.Type) -> ir.Value:
        return _trace.builder.bitcast(_trace.builder.gep(self._start, [index(offset).ir]), kind.as_pointer())

    def _read(self, offset: IrValue | int, count: int, ok: IrValue | bool, otherwise: ir.Value) -> ir.Value:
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

    def _write(self, offset: IrValue | int, count: int, value: ir.Value, ok: IrValue | bool) -> None:
        with _trace.builder.if_then(convert(ok, bool).ir):
            _trace.builder.store(value, self._at(offset, value.type), align=count * self.dtype.itemsize)

    def load(self, offset: IrValue | int, ok: IrValue | bool = True) -> IrValue:
        return self.load_many(offset, 1, ok)[0]

    def store(self, offset: IrValue | int, value: IrValue, ok: IrValue | bool = True) -> None:
        self.store_many(offset, [value], ok)

    def load_many(self, offset: IrValue | int, count: int, ok: IrValue | bool = True) -> list[IrValue]:
        builder = _trace.builder
        loaded = self._read(offset, count, ok, ir.Constant(memory_type(self.dtype, count), None))
        lanes = [loaded] if count == 1 else [builder.extract_element(loaded, I32(lane)) for lane in range(count)]
        return [IrValue.from_memory(builder, lane, self.dtype) for lane in lanes]

    def store_many(self, offset: IrValue | int, lanes: Sequence[IrValue], ok: IrValue | bool = True) -> None:
        assert all(lane.dtype == self.dtype for lane in lanes)
        whole = lanes[0].to_memory()
        if len(lanes) > 1:
            whole = ir.Constant(memory_type(self.dtype, len(lanes)), ir.Undefined)
            for position, lane in enumerate(lanes):
                whole = _trace.builder.insert_element(whole, lane.to_memory(), I32(position))
        self._write(offset, len(lanes), whole, ok)

    def load_bits(
        self, offset: IrValue | int, count: int = 1, ok: IrValue | bool = True, filler: bytes = b""
    ) -> ir.Value:
        return self._read(offset, count, ok, _bits_constant((filler or bytes(self.dtype.itemsize)) * count))

    def store_bits(self, offset: IrValue | int, count: int, bits: ir.Value, ok: IrValue | bool = True) -> None:
        self._write(offset, count, bits, ok)

    def combine(self, op: str, offset: IrValue | int, value: IrValue, ok: IrValue | bool = True) -> None:
        """Update an element of 4 or 8 bytes atomically, by Add, Max or Min."""
        builder, width, ok = _trace.builder, self.dtype.itemsize, convert(ok, bool)
        if self.dtype.kind != "f":
            self._atomic("u" * (self.dtype.kind == "u" and op != "Add") + op.lower(), offset, value, ok)
        elif op == "Add":
            name, at = f"llvm.nvvm.atomic.load.add.f{8 * width}.p0f{8 * width}", self._at(offset, self._element)
            with builder.if_then(ok.ir):
                _call(name, self._element, at, value.ir)
        else:
            # Floats order as their bits do, but the negative ones in reverse. A NaN gets the bits that always win.
            nan = np.iinfo(f"i{width}").max if op == "Max" else -1
            bits = values.where(value.is_nan(), nan, value.view(f"i{width}"))
            self._atomic(op.lower(), offset, bits, ok & (bits >= 0))
            self._atomic("umin" if op == "Max" else "umax", offset, bits, ok & (bits < 0))

    def _atomic(self, operation: str, offset: IrValue | int, value: IrValue, ok: IrValue) -> None:
        with _trace.builder.if_then(ok.ir):
            _trace.builder.atomic_rmw(operation, self._at(offset, value.ir.type), value.ir, "monotonic")


def shared(name: str, count: int, dtype: DType) -> DevicePointer:
    module, name = _trace.builder.module, f"shared_{name}"
    if name not in module.globals:
        memory = ir.GlobalVariable(module, ir.ArrayType(ir.IntType(8), count * dtype.itemsize), name, _SHARED_SPACE)
        memory.align, memory.linkage = 16, "internal"
        memory.initializer = ir.Constant(memory.value_type, ir.Undefined)
    memory = module.globals[name]
    return DevicePointer(_trace.builder.addrspacecast(memory, memory.value_type.as_pointer()), dtype)
