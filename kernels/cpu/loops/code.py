"""Writing a function as LLVM IR: variables, loops and memory."""

import contextlib
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager

import llvmlite.binding as llvm
import numpy as np
import numpy.typing as npt
from llvmlite import ir

from opframe.schema.tensor import DType

from ...rules.values import IrValue, memory_type, register_type
from ..native import backend, host
from ..native.simd import I32, I64


def _on_stack(builder: ir.IRBuilder, kind: ir.Type, count: int | None = None) -> ir.Value:
    """Allocate in the function's first block, where LLVM can turn it into a register. `finish` ends that block."""
    return ir.IRBuilder(builder.function.entry_basic_block).alloca(kind, size=count)


def lane_numbers(builder: ir.IRBuilder, lanes: int, dtype: npt.DTypeLike) -> IrValue:
    return IrValue(builder, register_type(dtype, lanes)(list(range(lanes))), dtype)


def without_unrolling(back_edge: ir.Instruction) -> None:
    """LLVM would otherwise unroll or clone the loop, which triples the time to compile."""
    module = back_edge.module
    hint = module.add_metadata([back_edge.parent.name])
    hint.operands = (hint, module.add_metadata(["llvm.loop.unroll.disable"]))
    back_edge.set_metadata("llvm.loop", hint)


class Variable:
    """A value that loops can change. It lives in a register once optimised."""

    def __init__(self, start: IrValue) -> None:
        self._builder, self._dtype, self.lanes = start.builder, start.dtype, start.lanes
        self._slot = _on_stack(self._builder, start.ir.type)
        self.set(start)

    def get(self) -> IrValue:
        return IrValue(self._builder, self._builder.load(self._slot), self._dtype)

    def set(self, value: IrValue) -> None:
        self._builder.store(value.ir, self._slot)


class Code:
    """The entry function of a module, being written. Its integers are `IrValue`s of int64."""

    def __init__(self, argument_types: Sequence[ir.Type]) -> None:
        self.module = ir.Module()
        function = ir.Function(self.module, ir.FunctionType(ir.VoidType(), argument_types), backend.ENTRY)
        function.attributes.add("nounwind")
        function.append_basic_block()
        self.builder = ir.IRBuilder(function.append_basic_block())
        self.arguments = [IrValue(self.builder, a, np.int64) if a.type == I64 else a for a in function.args]

    def integer(self, number: IrValue | int) -> IrValue:
        return number if isinstance(number, IrValue) else IrValue.constant(self.builder, number, np.int64)

    def at(self, pointer: ir.Value, index: IrValue | int) -> ir.Value:
        offset = self.integer(index)
        return pointer if offset.number == 0 else self.builder.gep(pointer, [offset.ir])

    def word(self, pointer: ir.Value, index: IrValue | int) -> IrValue:
        return IrValue(self.builder, self.builder.load(self.at(pointer, index)), np.int64)

    def stack(self, kind: ir.Type, count: int) -> ir.Value:
        return _on_stack(self.builder, kind, count)

    def disguised(self, pointer: ir.Value) -> ir.Value:
        """The same pointer, though LLVM cannot tell.

        When a value is stored where it was just loaded, and only some lanes have changed, LLVM would use a masked
        store, which is slow on AMD.
        """
        return self.builder.asm(ir.FunctionType(pointer.type, [pointer.type]), "", "=r,0", [pointer], False)

    def _element(self, pointer: ir.Value, index: IrValue | int, dtype: DType, lanes: int) -> ir.Value:
        first = self.at(pointer, index * dtype.itemsize)
        return self.builder.bitcast(first, memory_type(dtype, lanes).as_pointer())

    def load(self, pointer: ir.Value, index: IrValue | int, dtype: DType, lanes: int) -> IrValue:
        """Load from `index` elements past a pointer to bytes."""
        loaded = self.builder.load(self._element(pointer, index, dtype, lanes), align=1)
        return IrValue.from_memory(self.builder, loaded, dtype)

    def store(self, pointer: ir.Value, index: IrValue | int, value: IrValue) -> None:
        self.builder.store(value.to_memory(), self._element(pointer, index, value.dtype, value.lanes), align=1)

    def stream(self, pointer: ir.Value, value: IrValue) -> None:
        """A store that bypasses the caches. It must be aligned to one register, and fenced afterwards."""
        address = self._element(pointer, 0, value.dtype, value.lanes)
        alignment = min(host.VECTOR_BYTES, value.lanes * value.dtype.itemsize)
        stored = self.builder.store(value.to_memory(), address, align=alignment)
        stored.set_metadata("nontemporal", self.module.add_metadata([I32(1)]))

    def loop(self, start: IrValue | int, stop: IrValue | int, step: int = 1) -> AbstractContextManager[IrValue]:
        """Like `range`."""
        return self.counting(Variable(self.integer(start)), stop, step)

    @contextlib.contextmanager
    def counting(self, index: Variable, stop: IrValue | int, step: int) -> Iterator[IrValue]:
        builder = self.builder
        test, body, done = (builder.append_basic_block() for _ in range(3))
        builder.branch(test)
        builder.position_at_end(test)
        current = index.get()
        builder.cbranch((current < stop).ir, body, done)
        builder.position_at_end(body)
        yield current
        index.set(current + step)
        without_unrolling(builder.branch(test))
        builder.position_at_end(done)

    def finish(self) -> llvm.ModuleRef:
        self.builder.ret_void()
        entry, first, *_ = self.builder.function.blocks
        ir.IRBuilder(entry).branch(first)
        return llvm.parse_assembly(str(self.module))
