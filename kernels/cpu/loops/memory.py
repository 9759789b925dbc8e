"""Loads and stores of scalars and vectors, which touch no element for which their mask is false."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from llvmlite import ir

from opframe.schema.tensor import DType

from ...rules.values import BOOL, IrValue, memory_type, where
from ..native import host
from ..native.simd import I8, I32, I64, masked_load, masked_store
from .code import Code, lane_numbers
from .nests import SHUFFLED_STRIDES

_SPARE_BYTES = 4096  # the widest access: int64 beside bytes, which have 64 lanes a register and 8 registers at once


class Location(NamedTuple):
    """The elements of one access. Lane k is `k * stride + offsets[k]` elements past `pointer`."""

    pointer: ir.Value
    dtype: DType
    lanes: int = 1
    stride: IrValue | None = None
    offsets: IrValue | None = None
    condition: IrValue | None = None  # for all lanes alike
    mask: IrValue | None = None  # for each lane
    is_full: IrValue | None = None  # if the mask is only for the end of a loop: whether it leaves out nothing

    @property
    def step(self) -> float | None:
        """The stride, if it is known."""
        if self.lanes == 1:
            return 1
        return self.stride.number if self.stride is not None and self.offsets is None else None


def has_masked_access(dtype: DType) -> bool:
    """Elsewhere LLVM makes a masked access into a branch for each lane."""
    return host.has("avx512bw") or (host.has("avx2") and dtype.itemsize >= 4)


class Memory:
    """Emits accesses. One that must not happen is sent to spare memory instead, which takes no branch."""

    def __init__(self, code: Code) -> None:
        self.code, self.builder = code, code.builder
        zeros = ir.GlobalVariable(code.module, ir.ArrayType(I8, _SPARE_BYTES), "zeros")
        zeros.initializer, zeros.global_constant, zeros.align = ir.Constant(zeros.value_type, None), True, 64
        self.zeros = code.disguised(self.builder.bitcast(zeros, I8.as_pointer()))
        self.sink = code.disguised(code.stack(I8, _SPARE_BYTES))

    def _start(self, place: Location, spare: ir.Value) -> ir.Value:
        return (
            place.pointer if place.condition is None else self.builder.select(place.condition.ir, place.pointer, spare)
        )

    def _lane_pointers(self, place: Location, spare: ir.Value) -> list[ir.Value]:
        builder, lanes, size = self.builder, place.lanes, place.dtype.itemsize
        masks = [
            mask.splat(lanes) if mask.lanes == 1 else mask for mask in (place.condition, place.mask) if mask is not None
        ]
        if not masks and place.offsets is None and place.stride is not None:
            return [self.code.at(place.pointer, place.stride * (lane * size)) for lane in range(lanes)]
        offsets = place.offsets
        if place.stride is not None:
            steps = lane_numbers(builder, lanes, np.int64) * place.stride.splat(lanes)
            offsets = steps if offsets is None else offsets + steps
        assert offsets is not None
        if not masks:
            first = builder.bitcast(place.pointer, memory_type(place.dtype).as_pointer())
            return [builder.bitcast(builder.gep(first, [offsets.pick([k]).ir]), I8.as_pointer()) for k in range(lanes)]
        start, other = (
            IrValue(builder, builder.ptrtoint(p, I64), np.int64).splat(lanes) for p in (place.pointer, spare)
        )
        addresses = where(masks[0] & masks[-1], start + offsets * size, other)
        return [builder.inttoptr(addresses.pick([lane]).ir, I8.as_pointer()) for lane in range(lanes)]

    def _whole(self, pointer: ir.Value, place: Location) -> IrValue:
        if place.mask is None:
            return self.code.load(pointer, 0, place.dtype, place.lanes)
        kind = memory_type(place.dtype, place.lanes)
        loaded = masked_load(self.builder, self.builder.bitcast(pointer, kind.as_pointer()), place.mask.ir, kind)
        return IrValue.from_memory(self.builder, loaded, place.dtype)

    def load(self, place: Location) -> IrValue:
        if place.step == 1 and (place.mask is None or has_masked_access(place.dtype)):
            return self._whole(self._start(place, self.zeros), place)
        if place.step in SHUFFLED_STRIDES and place.mask is None and place.condition is None:
            return self._shuffled(place, int(place.step))
        stored = np.dtype(np.uint8) if place.dtype == BOOL else place.dtype
        gathered = ir.Constant(memory_type(stored, place.lanes), ir.Undefined)
        for lane, pointer in enumerate(self._lane_pointers(place, self.zeros)):
            gathered = self.builder.insert_element(gathered, self.code.load(pointer, 0, stored, 1).ir, I32(lane))
        return IrValue.from_memory(self.builder, gathered, place.dtype)

    def _shuffled(self, place: Location, stride: int) -> IrValue:
        """The second half is loaded from further back, so that nothing past the last lane is touched."""
        lanes, half = place.lanes, place.lanes // 2
        if stride == -1:
            return self.code.load(place.pointer, 1 - lanes, place.dtype, lanes).pick(range(lanes - 1, -1, -1))
        span = half * stride
        first, second = (self.code.load(place.pointer, at, place.dtype, span) for at in (0, span - stride + 1))
        order = [*range(0, span, stride), *range(span + stride - 1, 2 * span, stride)]
        picked = self.builder.shuffle_vector(first.ir, second.ir, ir.VectorType(I32, lanes)(order))
        return IrValue(self.builder, picked, place.dtype)

    def store(
        self,
        place: Location,
        value: IrValue,
        combine: Callable[[IrValue, IrValue], IrValue] | None,
        streams: bool = False,
    ) -> None:
        """With `combine`, lanes that share an element reach it in turn."""
        code, builder = self.code, self.builder
        if place.step != 1 or not (place.mask is None or has_masked_access(place.dtype)):
            for lane, pointer in enumerate(self._lane_pointers(place, self.sink)):
                part = value.pick([lane])
                code.store(pointer, 0, combine(code.load(pointer, 0, place.dtype, 1), part) if combine else part)
            return
        pointer = self._start(place, self.sink)
        if combine:
            value, pointer = combine(self._whole(pointer, place), value), code.disguised(pointer)
        if place.mask is None and streams and place.lanes * place.dtype.itemsize >= host.VECTOR_BYTES:
            address = IrValue(builder, builder.ptrtoint(pointer, I64), np.int64)
            with builder.if_else((address & (host.VECTOR_BYTES - 1)).equals(0).ir) as (aligned, otherwise):
                with aligned:
                    code.stream(pointer, value)
                with otherwise:
                    code.store(code.disguised(pointer), 0, value)
        elif place.mask is None:
            code.store(pointer, 0, value)
        elif place.is_full is None or host.has("avx512f"):
            self._store_masked(pointer, place.mask, value)
        else:  # a masked store is several times slower than a plain one on AMD's AVX2 cores
            with builder.if_else(place.is_full.ir) as (full, partial):
                with full:
                    code.store(pointer, 0, value)
                with partial:
                    self._store_first(pointer, place.mask, value)

    def _store_first(self, pointer: ir.Value, mask: IrValue, value: IrValue) -> None:
        """Some but not all of the first lanes, in pieces of half a vector, a quarter and so on."""
        while half := value.lanes // 2:
            low, high, is_stored = range(half), range(half, 2 * half), mask.pick([half - 1])
            with self.builder.if_then(is_stored.ir):
                self.code.store(pointer, 0, value.pick(low))
            pointer = self.code.at(pointer, is_stored.convert(np.int64) * (half * value.dtype.itemsize))
            value, mask = (where(is_stored.splat(half), both.pick(high), both.pick(low)) for both in (value, mask))

    def _store_masked(self, pointer: ir.Value, mask: IrValue, value: IrValue) -> None:
        stored = value.to_memory()
        masked_store(self.builder, self.builder.bitcast(pointer, stored.type.as_pointer()), mask.ir, stored)
