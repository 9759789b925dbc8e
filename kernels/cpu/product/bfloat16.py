"""Products whose right operand is in bfloat16.

Two neighbours along K make a 32-bit *word*, which the packing and the loops move as if it were one float32. So only the
rank-1 update differs from a float32 product. AVX-512's BF16 extension multiplies a word of each operand in one
instruction. Elsewhere the left operand stays in float32, and each word of a panel is widened as it is loaded, which is
cheap because a bfloat16 is the upper half of a float32.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from llvmlite import ir

from opframe.runtime.call import Access, Call
from opframe.schema.inference import Typed
from opframe.schema.tensor import BFLOAT16

from ..native import host
from ..native.frontend import inlined
from ..native.simd import Emitter, VectorType, call_llvm, fma, opaque, primitive, reinterpret
from ..native.values import Pointer, Vector
from .description import Axis, Product
from .microkernel import Update, rank_1_update

UPPER_HALF = 0xFFFF0000
DOT_INSTRUCTION = "llvm.x86.avx512bf16.dpbf16ps.512"


class Bfloat16Method(NamedTuple):
    in_pairs: bool  # whether the left operand is read in bfloat16 too
    instruction: str = ""  # an LLVM intrinsic, or "" to compute the same sums in portable IR


METHOD = Bfloat16Method(True, DOT_INSTRUCTION) if host.has("avx512bf16") else Bfloat16Method(False)


class _BFloat(ir.Type):
    """LLVM has this type, and llvmlite does not."""

    def _to_string(self) -> str:
        return "bfloat"


@inlined
def _lower_halves(words: Vector) -> Vector:
    return reinterpret(reinterpret(words, np.uint32) << 16, np.float32)


@inlined
def _upper_halves(words: Vector) -> Vector:
    return reinterpret(reinterpret(words, np.uint32) & UPPER_HALF, np.float32)


@functools.cache
def paired_update(instruction: str) -> Update:
    """Returns the update for two operands in bfloat16."""

    @inlined
    def portable(sums: Vector, left: Vector, right: Vector) -> Vector:
        return fma(_lower_halves(left), _lower_halves(right), fma(_upper_halves(left), _upper_halves(right), sums))

    @primitive
    def native(sums: VectorType, left: VectorType, right: VectorType) -> tuple[VectorType, Emitter]:
        halves = ir.VectorType(_BFloat(), 2 * sums.lanes)
        return sums, lambda e, total, *words: call_llvm(
            e.builder, instruction, total.type, total, *(e.builder.bitcast(word, halves) for word in words)
        )

    return Update(functools.partial(rank_1_update, multiply_add=native if instruction else portable))


def _widening_update(lanes: int, vectors: int) -> Callable[..., None]:
    add_lower, add_upper = (rank_1_update(lanes, vectors, unpack=half) for half in (_lower_halves, _upper_halves))

    @inlined
    def update(sums: Pointer, rows_held: int, rows: Pointer, at: int, panel_row: Pointer) -> None:
        # `opaque` makes each half load the words again, as no register is free to keep them.
        add_lower(sums, rows_held, rows, at, opaque(panel_row))
        add_upper(sums, rows_held, rows, at + 1, opaque(panel_row))

    return update


WIDENING = Update(_widening_update, left_stride=2)


def reads_in_words(typed: Typed, slot: int, access: Access) -> bool:
    """Whether FC or Conv can read an input in bfloat16. The last axis of their weights, part of K, must be even."""
    size = typed.inputs[1].shape[-1]  # type: ignore[union-attr]
    is_even = isinstance(size, int) and size > 0 and size % 2 == 0
    return access.widened_to == np.float32 and is_even and (slot == 1 or (slot == 0 and METHOD.in_pairs))


def has_only_left_narrow(call: Call) -> bool:
    """Whether only the left operand is in bfloat16, for which there is no update."""
    return bool(call.inputs[0].dtype == BFLOAT16 != call.inputs[1].dtype)


def in_words(call: Call, product: Product) -> Product:
    """Returns the product with sizes and strides that count words, in each operand that is stored in bfloat16."""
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
