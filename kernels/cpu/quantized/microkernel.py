"""The microkernel of integer products. Its sums are exact, since no instruction here saturates.

K is taken a 32-bit word at a time, and one instruction adds the inner product of two words to each int32 lane. With
x86's VNNI a word is four bytes, unsigned on the left and signed on the right. With Arm's `sdot` it is four signed bytes
on both sides. Elsewhere it is two int16s, from which the zero points have been subtracted.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir

from opframe.schema.size import ceil_div

from ..native import host
from ..native.frontend import inlined
from ..native.simd import (
    I8,
    I32,
    Emit,
    Emitter,
    VectorType,
    call_llvm,
    indices,
    load,
    local,
    opaque,
    prefetch,
    primitive,
    store,
)
from ..native.tasks import Step, task
from ..native.values import Pointer, Vector
from ..product.microkernel import (
    MOST_MR,
    REGISTERS,
    UNROLL,
    MultiplyAdd,
    Registers,
    by_lanes,
    pinned,
    rank_1_update,
    unchanged,
)
from .blocking import WORD

ADD_PAIRS = "llvm.aarch64.neon.addp.v4i32"


class IntegerMethod(NamedTuple):
    """The instruction that multiplies integers, and the tiles that suit it."""

    registers: Registers
    per_word: int  # the elements in a word: 4 with VNNI or `sdot`, and else 2
    instruction: str  # an LLVM intrinsic, or "" to compute the same sums in portable IR
    is_left_signed: bool = False  # whether the instruction takes the left bytes as signed

    @property
    def lanes(self) -> int:
        return self.registers.bytes // WORD

    @property
    def dot(self) -> MultiplyAdd:
        return dot_of(self.per_word, self.instruction, self.is_left_signed)

    def mr(self, vectors: int) -> int:
        """Beside the sums, a tile holds a row of the panel, a word of the left and, without VNNI, a product."""
        if self.registers.multiplies_by_lane and self.per_word == 4:
            return self.registers.mr(vectors)
        copies = 4 * (self.registers == Registers(16, 16))  # SSE's instructions overwrite an operand
        copies += (vectors + 1) * self.registers.multiplies_by_lane  # the panel's upper halves, and a second product
        return min((self.registers.number - vectors - 1 - (self.per_word == 2) - copies) // vectors, MOST_MR)

    def vectors_for(self, columns: int) -> int:
        """Returns the NR, in vectors, that covers `columns` with the fewest multiplications and loads."""

        def cost(vectors: int) -> float:
            return ceil_div(columns, vectors * self.lanes) * (vectors + 0.5)

        return min(range(4 if self.registers.number >= 32 else 2, 0, -1), key=cost)


def pair_instruction(lanes: int) -> str:
    """Returns the host's intrinsic that multiplies int16s and adds them in pairs, or "" if it has none so wide."""
    if not host.IS_X86:
        return ADD_PAIRS if lanes == 4 else ""
    feature, name = {
        4: ("sse2", "llvm.x86.sse2.pmadd.wd"),
        8: ("avx2", "llvm.x86.avx2.pmadd.wd"),
        16: ("avx512bw", "llvm.x86.avx512.pmaddw.d.512"),
    }.get(lanes, ("", ""))
    return name if feature and host.has(feature) else ""


def _best_method() -> IntegerMethod:
    if host.has("avx512vnni" if REGISTERS.bytes == 64 else "avxvnni"):
        return IntegerMethod(REGISTERS, 4, f"llvm.x86.avx512.vpdpbusd.{8 * REGISTERS.bytes}")
    if host.has("dotprod"):
        return IntegerMethod(REGISTERS, 4, "llvm.aarch64.neon.sdot.v4i32.v16i8", is_left_signed=True)
    return IntegerMethod(REGISTERS, 2, pair_instruction(REGISTERS.bytes // WORD))


METHOD = _best_method()


@functools.cache
def dot_of(per_word: int, instruction: str, is_left_signed: bool = False) -> MultiplyAdd:
    """Returns `dot(sums, left, right)`, which adds to each int32 lane the inner product of its two words."""

    @primitive
    def dot(sums: VectorType, left: VectorType, right: VectorType) -> tuple[VectorType, Emitter]:
        count = sums.lanes * per_word
        parts, wide = ir.VectorType(I8 if per_word == 4 else ir.IntType(16), count), ir.VectorType(I32, count)

        def emit(e: Emit, total: ir.Value, *words: ir.Value) -> ir.Value:
            builder = e.builder
            a, b = factors = [builder.bitcast(word, parts) for word in words]
            if instruction and is_left_signed:  # only the last factor can be a lane
                return call_llvm(builder, instruction, total.type, total, b, a)
            if instruction and per_word == 4:
                takes_bytes = llvm.llvm_version_info[0] >= 22
                return call_llvm(builder, instruction, total.type, total, *(factors if takes_bytes else words))
            if instruction == ADD_PAIRS:  # it takes the products of the lower halves, and those of the upper
                halves = [[builder.shuffle_vector(f, f, indices(range(at, at + 4))) for f in factors] for at in (0, 4)]
                a, b = (call_llvm(builder, "llvm.aarch64.neon.smull.v4i32", total.type, *half) for half in halves)
            if instruction:
                return builder.add(total, call_llvm(builder, instruction, total.type, a, b))
            widen = builder.zext if per_word == 4 and not is_left_signed else builder.sext
            products = builder.mul(widen(a, wide), builder.sext(b, wide))
            picked = [
                builder.shuffle_vector(products, products, indices(range(i, count, per_word))) for i in range(per_word)
            ]
            return builder.add(total, functools.reduce(builder.add, picked))

        return sums, emit

    return dot


class IntegerStrip(NamedTuple):
    """The arguments of a strip routine, which computes some rows of `sums = start + left @ panel`.

    The strides of `left` and `start` count words. With a `start_stride` of 0, every row starts from the same values.
    """

    left: Pointer
    left_stride: int
    words: int  # the length of K
    panel: Pointer
    start: Pointer
    start_stride: int
    sums: Pointer  # its rows are NR apart
    ahead: Pointer  # the bytes that are needed next, which are prefetched meanwhile
    ahead_stride: int  # how far `ahead` advances in each iteration of the loop over K
    places: Pointer  # only `small_weights.py` reads it


def strip_step_round(accumulate: Callable[..., Pointer], lanes: int, vectors: int, mr: int) -> Step:
    """Builds a strip routine round its loop over K, `accumulate(sums, rows_held, rows, ahead, strip)`.

    That loop returns `ahead`, advanced. The step is never run, and its `entry` is the routine.
    """
    sum_count, nr = mr * vectors, vectors * lanes

    @inlined
    def tile(rows_held: int, first: int, ahead: Pointer, s: IntegerStrip) -> Pointer:
        """The microkernel. `rows_held` is a constant once inlined."""
        sums, rows = local(load(s.start, lanes), sum_count), local(s.left, mr)
        for r in range(rows_held):
            rows[r] = opaque(s.left + (first + r) * s.left_stride)
            for v in range(vectors):
                sums[r * vectors + v] = load(s.start + ((first + r) * s.start_stride + v * lanes), lanes)
        ahead = accumulate(sums, rows_held, rows, ahead, s)
        for i in range(rows_held * vectors):
            store(s.sums + (first * nr + i * lanes), sums[i])
        return ahead

    @task
    def integer_strip(begin: int, end: int, s: IntegerStrip) -> None:
        """The 1st loop round the microkernel, over the rows from `begin` to `end`."""
        ahead = s.ahead
        while begin < end:
            if end - begin >= mr:
                ahead, begin = tile(mr, begin, ahead, s), begin + mr
            elif end - begin >= 2:
                ahead, begin = tile(2, begin, ahead, s), begin + 2
            else:
                ahead, begin = tile(1, begin, ahead, s), begin + 1

    data = np.empty(0, np.int32)
    example = IntegerStrip(
        left=data,
        left_stride=0,
        words=0,
        panel=data,
        start=data,
        start_stride=0,
        sums=data,
        ahead=np.empty(0, np.uint8),
        ahead_stride=0,
        places=data,
    )
    return Step(integer_strip, 0, example)


@functools.cache
def strip_step(method: IntegerMethod, vectors: int) -> Step:
    """Returns a step whose `entry` is the strip routine for panels of `vectors` vectors."""
    lanes, nr, dot = method.lanes, vectors * method.lanes, method.dot
    settled = pinned if method.instruction and method.per_word == 2 else unchanged
    lines_ahead = max(nr * WORD // host.CACHE_LINE, 1)

    @inlined
    def multiply_add(sums: Vector, left: Vector, right: Vector) -> Vector:
        return settled(dot(sums, left, right))

    takes_lanes = method.registers.multiplies_by_lane and method.per_word == 4
    add_product, add_by_lanes = rank_1_update(lanes, vectors, multiply_add), by_lanes(lanes, vectors, dot)

    @inlined
    def accumulate(sums: Pointer, rows_held: int, rows: Pointer, ahead: Pointer, s: IntegerStrip) -> Pointer:
        at, panel = 0, s.panel
        while at != s.words & -UNROLL:
            for line in range(lines_ahead):
                prefetch(ahead + line * host.CACHE_LINE)
            if takes_lanes:
                add_by_lanes(sums, rows_held, rows, at, panel)
            else:
                for k in range(UNROLL):
                    add_product(sums, rows_held, rows, at + k, panel + k * nr)
            at, panel, ahead = opaque(at + UNROLL), opaque(panel + UNROLL * nr), ahead + s.ahead_stride
        while at != s.words:
            add_product(sums, rows_held, rows, at, panel)
            at, panel = opaque(at + 1), opaque(panel + nr)
        return ahead

    return strip_step_round(accumulate, lanes, vectors, method.mr(vectors))
