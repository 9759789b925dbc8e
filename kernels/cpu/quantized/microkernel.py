"""The register tile of integer products. Its sums are exact: no instruction here saturates.

The depth goes in 32-bit words. With VNNI a word is four bytes, unsigned on the left and signed on the right.
With Arm's `sdot` it is four signed bytes on both sides. Elsewhere it is two int16s, from which the zero points have
been subtracted.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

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
    call_llvm,
    indices,
    load,
    local,
    opaque,
    prefetch,
    primitive,
    splat,
    store,
)
from ..native.tasks import Step, task
from ..product.microkernel import MOST_MR, REGISTERS, UNROLL, Registers, by_lanes, pinned
from ..product.staging import WORD

ADD_PAIRS = "llvm.aarch64.neon.addp.v4i32"


class Method(NamedTuple):
    """How integers are multiplied."""

    registers: Registers
    per_word: int  # 4 with VNNI or `sdot`, else 2
    instruction: str  # an LLVM intrinsic, or nothing for the same sums in portable IR
    is_left_signed: bool = False  # of bytes

    @property
    def lanes(self) -> int:
        return self.registers.bytes // WORD

    @property
    def dot(self) -> Callable[..., Any]:
        return dot_of(self.per_word, self.instruction, self.is_left_signed)

    def mr(self, vectors: int) -> int:
        """Beside the sums, a tile holds a row of the panel, a word of the left and, without VNNI, a product."""
        if self.registers.multiplies_by_lane and self.per_word == 4:
            return self.registers.mr(vectors)
        copies = 4 * (self.registers == Registers(16, 16))  # SSE's instructions overwrite an operand
        copies += (vectors + 1) * self.registers.multiplies_by_lane  # the panel's upper halves, and a second product
        return min((self.registers.number - vectors - 1 - (self.per_word == 2) - copies) // vectors, MOST_MR)

    def vectors_for(self, columns: int) -> int:
        """The width of panel that takes the fewest multiplications and loads."""

        def cost(vectors: int) -> float:
            return ceil_div(columns, vectors * self.lanes) * (vectors + 0.5)

        return min(range(4 if self.registers.number >= 32 else 2, 0, -1), key=cost)


def pair_instruction(lanes: int) -> str:
    if not host.IS_X86:
        return ADD_PAIRS if lanes == 4 else ""
    feature, name = {
        4: ("sse2", "llvm.x86.sse2.pmadd.wd"),
        8: ("avx2", "llvm.x86.avx2.pmadd.wd"),
        16: ("avx512bw", "llvm.x86.avx512.pmaddw.d.512"),
    }.get(lanes, ("", ""))
    return name if feature and host.has(feature) else ""


def _best_method() -> Method:
    if host.has("avx512vnni" if REGISTERS.bytes == 64 else "avxvnni"):
        return Method(REGISTERS, 4, f"llvm.x86.avx512.vpdpbusd.{8 * REGISTERS.bytes}")
    if host.has("dotprod"):
        return Method(REGISTERS, 4, "llvm.aarch64.neon.sdot.v4i32.v16i8", is_left_signed=True)
    return Method(REGISTERS, 2, pair_instruction(REGISTERS.bytes // WORD))


METHOD = _best_method()


@functools.cache
def dot_of(per_word: int, instruction: str, is_left_signed: bool = False) -> Callable[..., Any]:
    """`dot(sums, left, right)` on vectors of int32, which adds the inner product of each pair of words."""

    @primitive
    def dot(sums: Any, left: Any, right: Any) -> tuple[Any, Emitter]:
        count = sums.lanes * per_word
        parts, wide = ir.VectorType(I8 if per_word == 4 else ir.IntType(16), count), ir.VectorType(I32, count)

        def emit(e: Emit, total: Any, *words: Any) -> Any:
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


@inlined
def _unpinned(vector: Any) -> Any:
    return vector


class Strip(NamedTuple):
    """`sums = start + left @ panel`, for the rows that a routine is asked for. Strides count words."""

    left: Any
    left_stride: int
    words: int
    panel: Any
    start: Any
    start_stride: int
    sums: Any  # as wide as the panel
    ahead: Any  # bytes that are needed next, and are prefetched meanwhile...
    ahead_stride: int  # ...this many for each UNROLL rows of the panel


@functools.cache
def strip_step(method: Method, vectors: int) -> Step:
    """Its entry is the routine for panels of `vectors` vectors."""
    lanes, tall, dot = method.lanes, method.mr(vectors), method.dot
    takes_lanes, add_by_lanes = (
        method.registers.multiplies_by_lane and method.per_word == 4,
        by_lanes(lanes, vectors, dot),
    )
    sum_count, width = tall * vectors, vectors * lanes
    settled = pinned if method.instruction and method.per_word == 2 else _unpinned
    lines_ahead = max(width * WORD // host.CACHE_LINE, 1)

    @inlined
    def add_product(sums: Any, mr: int, rows: Any, at: int, panel_row: Any) -> None:
        weights = local(sums[0], vectors)
        for v in range(vectors):
            weights[v] = load(panel_row + v * lanes, lanes)
        for r in range(mr):
            word = splat(rows[r][at], lanes)
            for v in range(vectors):
                sums[r * vectors + v] = settled(dot(sums[r * vectors + v], word, weights[v]))

    @inlined
    def tile(mr: int, first: int, ahead: Any, s: Strip) -> Any:
        """`height` is a constant once inlined."""
        sums, rows = local(load(s.start, lanes), sum_count), local(s.left, tall)
        for r in range(mr):
            rows[r] = opaque(s.left + (first + r) * s.left_stride)
            for v in range(vectors):
                sums[r * vectors + v] = load(s.start + ((first + r) * s.start_stride + v * lanes), lanes)
        at, panel = 0, s.panel
        while at != s.words & -UNROLL:
            for line in range(lines_ahead):
                prefetch(ahead + line * host.CACHE_LINE)
            if takes_lanes:
                add_by_lanes(sums, mr, rows, at, panel)
            else:
                for k in range(UNROLL):
                    add_product(sums, mr, rows, at + k, panel + k * width)
            at, panel, ahead = opaque(at + UNROLL), opaque(panel + UNROLL * width), ahead + s.ahead_stride
        while at != s.words:
            add_product(sums, mr, rows, at, panel)
            at, panel = opaque(at + 1), opaque(panel + width)
        for i in range(mr * vectors):
            store(s.sums + (first * width + i * lanes), sums[i])
        return ahead

    @task
    def integer_strip(begin: int, end: int, s: Strip) -> None:
        ahead = s.ahead
        while begin < end:
            if end - begin >= tall:
                ahead, begin = tile(tall, begin, ahead, s), begin + tall
            elif end - begin >= 2:
                ahead, begin = tile(2, begin, ahead, s), begin + 2
            else:
                ahead, begin = tile(1, begin, ahead, s), begin + 1

    words = np.empty(0, np.int32)
    return Step(integer_strip, 0, Strip(words, 0, 0, words, words, 0, words, np.empty(0, np.uint8), 0))
