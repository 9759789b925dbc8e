"""Writing a function as LLVM IR: variables, loops and memory."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir

from ...rules.values import Value, memory_type
from ..native import cache, host
from ..native.simd import I32, I64


class Variable:
    """A value that loops can change. It lives in a register once optimised."""

    def __init__(self, start: Value) -> None:
        self._builder, self._dtype = start.builder, start.dtype
        with self._builder.goto_entry_block():
            self._slot = self._builder.alloca(start.ir.type)
        self.set(start)

    def get(self) -> Value:
        return Value(self._builder, self._builder.load(self._slot), self._dtype)

    def set(self, value: Value) -> None:
        self._builder.store(value.ir, self._slot)


class Code:
    """The entry function of a module, being written. Its integers are `Value`s of int64."""

    def __init__(self, argument_types: Sequence[ir.Type]) -> None:
        self.module = ir.Module()
        function = ir.Function(self.module, ir.FunctionType(ir.VoidType(), argument_types), cache.ENTRY)
        function.attributes.add("nounwind")
        self.builder = ir.IRBuilder(function.append_basic_block())
        self.arguments = [Value(self.builder, a, np.int64) if a.type == I64 else a for a in function.args]

    def integer(self, number: Value | int) -> Value:
        return number if isinstance(number, Value) else Value.constant(self.builder, number, np.int64)

    def at(self, pointer: Any, index: Value | int) -> Any:
        return self.builder.gep(pointer, [self.integer(index).ir])

    def word(self, pointer: Any, index: Value | int) -> Value:
        return Value(self.builder, self.builder.load(self.at(pointer, index)), np.int64)

    def stack(self, kind: ir.Type, count: int) -> Any:
        with self.builder.goto_entry_block():
            return self.builder.alloca(kind, size=count)

    def disguised(self, pointer: Any) -> Any:
        """The same pointer, though LLVM cannot tell.

        It turns storing either a new value or the one just loaded into a masked store, which is slow on AMD.
        """
        return self.builder.asm(ir.FunctionType(pointer.type, [pointer.type]), "", "=r,0", [pointer], False)

    def _element(self, pointer: Any, index: Value | int, dtype: np.dtype[Any], lanes: int) -> Any:
        first = self.at(pointer, self.integer(index) * dtype.itemsize)
        return self.builder.bitcast(first, memory_type(dtype, lanes).as_pointer())

    def load(self, pointer: Any, index: Value | int, dtype: np.dtype[Any], lanes: int) -> Value:
        """From `index` elements past a pointer to bytes."""
        loaded = self.builder.load(self._element(pointer, index, dtype, lanes), align=1)
        return Value.from_memory(self.builder, loaded, dtype)

    def store(self, pointer: Any, index: Value | int, value: Value) -> None:
        self.builder.store(value.to_memory(), self._element(pointer, index, value.dtype, value.lanes), align=1)

    def stream(self, pointer: Any, index: Value, value: Value) -> None:
        """A store that bypasses the caches. It must be aligned to one register, and fenced afterwards."""
        address = self._element(pointer, index, value.dtype, value.lanes)
        alignment = min(host.VECTOR_BYTES, value.lanes * value.dtype.itemsize)
        stored = self.builder.store(value.to_memory(), address, align=alignment)
        stored.set_metadata("nontemporal", self.module.add_metadata([I32(1)]))

    @contextlib.contextmanager
    def loop(self, start: Value | int, stop: Value | int, step: int = 1) -> Iterator[Value]:
        """Like `range`. LLVM is kept from unrolling or cloning it, which would triple the time to compile."""
        builder, index = self.builder, Variable(self.integer(start))
        test, body, done = (builder.append_basic_block() for _ in range(3))
        builder.branch(test)
        builder.position_at_end(test)
        current = index.get()
        builder.cbranch((current < stop).ir, body, done)
        builder.position_at_end(body)
        yield current
        index.set(current + step)
        hint = self.module.add_metadata([test.name])
        hint.operands = (hint, self.module.add_metadata(["llvm.loop.unroll.disable"]))
        builder.branch(test).set_metadata("llvm.loop", hint)
        builder.position_at_end(done)

    def finish(self) -> llvm.ModuleRef:
        self.builder.ret_void()
        return llvm.parse_assembly(str(self.module))
