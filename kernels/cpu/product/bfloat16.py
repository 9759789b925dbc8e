"""Products whose right operand is in bfloat16. Two neighbours along K make a word, which stands in for a float32.

A product of words needs no packing or loops of its own, only another update in the microkernel. AVX-512's BF16
extension multiplies a word of each operand in one instruction. Elsewhere the left operand is in float32, and each
word of a panel is widened as it is loaded, since a bfloat16 is the upper half of a float32.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from opframe.runtime.call import Access, Call
from opframe.schema.inference import Typed
from opframe.schema.tensor import BFLOAT16

from ..native import host
from ..native.frontend import inlined
from ..native.simd import Emitter, call_llvm, fma, load, local, opaque, primitive, reinterpret, splat, zeros
from .description import Axis, Product
from .microkernel import Update

UPPER_HALF = 0xFFFF0000
DOT_INSTRUCTION = "llvm.x86.avx512bf16.dpbf16ps.512"


class Method(NamedTuple):
    in_pairs: bool  # whether the left operand is read in bfloat16 too
    instruction: str = ""  # an LLVM intrinsic, or nothing for the same sums in portable IR


METHOD = Method(True, DOT_INSTRUCTION) if host.has("avx512bf16") else Method(False)


class _BFloat(ir.Type):
    """LLVM has this type, and llvmlite does not."""

    def _to_string(self) -> str:
        return "bfloat"


@inlined
def _widened(words: Any, is_upper: int) -> Any:
    bits = reinterpret(words, np.uint32)
    return reinterpret(bits & UPPER_HALF if is_upper else bits << 16, np.float32)


def _dot_of(instruction: str) -> Callable[..., Any]:
    @inlined
    def portable(sums: Any, left: Any, right: Any) -> Any:
        return fma(_widened(left, 0), _widened(right, 0), fma(_widened(left, 1), _widened(right, 1), sums))

    @primitive
    def native(sums: Any, left: Any, right: Any) -> tuple[Any, Emitter]:
        halves = ir.VectorType(_BFloat(), 2 * sums.lanes)
        return sums, lambda e, total, *words: call_llvm(
            e.builder, instruction, total.type, total, *(e.builder.bitcast(word, halves) for word in words)
        )

    return native if instruction else portable


@functools.cache
def paired_update(instruction: str) -> Update:
    dot = _dot_of(instruction)

    def code(lanes: int, vectors: int) -> Callable[..., None]:
        @inlined
        def add_product(sums: Any, rows_held: int, rows: Any, at: int, panel_row: Any) -> None:
            weights = local(zeros(panel_row, lanes), vectors)
            for v in range(vectors):
                weights[v] = load(panel_row + v * lanes, lanes)
            for r in range(rows_held):
                for v in range(vectors):
                    sums[r * vectors + v] = dot(sums[r * vectors + v], splat(rows[r][at], lanes), weights[v])

        return add_product

    return Update(code)


def _widening_code(lanes: int, vectors: int) -> Callable[..., None]:
    @inlined
    def add_product(sums: Any, rows_held: int, rows: Any, at: int, panel_row: Any) -> None:
        weights = local(zeros(panel_row, lanes), vectors)
        for half in range(2):
            words = opaque(panel_row)  # they are loaded twice, as no register is free to keep them
            for v in range(vectors):
                weights[v] = _widened(load(words + v * lanes, lanes), half)
            for r in range(rows_held):
                for v in range(vectors):
                    sums[r * vectors + v] = fma(rows[r][at + half], weights[v], sums[r * vectors + v])

    return add_product


WIDENING = Update(_widening_code, left_stride=2)


def reads_in_words(typed: Typed, slot: int, access: Access) -> bool:
    """For FC and Conv, whose weights have the innermost axis of K last."""
    size = typed.inputs[1].shape[-1]  # type: ignore[union-attr]
    is_even = isinstance(size, int) and size > 0 and size % 2 == 0
    return access.widened_to == np.float32 and is_even and (slot == 1 or (slot == 0 and METHOD.in_pairs))


def has_only_left_narrow(call: Call) -> bool:
    """No update serves that."""
    return bool(call.inputs[0].dtype == BFLOAT16 != call.inputs[1].dtype)


def in_words(call: Call, product: Product) -> Product:
    """The product as the loops see it, for the dtypes that its operands are stored in. K's last axis is even."""
    is_left_narrow, is_right_narrow = (tensor.dtype == BFLOAT16 for tensor in call.inputs[:2])
    if not is_right_narrow:
        return product

    def halved(axis: Axis) -> Axis:
        return axis._replace(left=axis.left // 2 if is_left_narrow else axis.left, right=axis.right // 2)

    *outer, inner = product.k
    return replace(
        product,
        batch=tuple(map(halved, product.batch)),
        rows=tuple(map(halved, product.rows)),
        k=(*map(halved, outer), Axis(inner.size // 2, left=1 if is_left_narrow else 2, right=1)),
        columns=halved(product.columns),
        update=paired_update(METHOD.instruction) if is_left_narrow else WIDENING,
    )
