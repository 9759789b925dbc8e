"""Products of bytes without VNNI, for panels whose weights are small, as those of `reduce_range` are.

`vpmaddubsw` multiplies bytes and adds neighbours in int16. That is exact for any activations if the positive weights
that meet in a sum add up to at most 128, and the negative ones too. Packing checks this, so nothing ever saturates.

A turn of the microkernel takes two words of each row, and adds them in int16 too, which takes five instructions where
words of int16 take eight. Two words whose weights are too large for that together get a turn each.
"""

import functools
from typing import Any

import numpy as np
from llvmlite import ir

from opframe.schema.size import ceil_div

from ..native.frontend import inlined, outlined
from ..native.simd import (
    I8,
    Emit,
    Emitter,
    address_of,
    call_llvm,
    load,
    local,
    opaque,
    pointer_to,
    prefetch,
    primitive,
    splat,
    store,
)
from ..native.tasks import Step, task
from ..product.microkernel import pinned
from ..product.staging import WORD
from .microkernel import Method, Strip, dot_of
from .terms import Bytes, zero_of

LARGEST_WEIGHT_SUM = 128  # 255 * 128 < 2**15
TURN = 2 * WORD  # elements of K
WORDS_A_TURN = 3  # a turn must save this many words of int16, on average, or the panel stays in those
_MOST_TURN_BYTES = 2 * 4 * 64  # two rows of the widest panel
_INSTRUCTIONS = {
    "llvm.x86.avx2.pmadd.wd": "llvm.x86.avx2.pmadd.ub.sw",
    "llvm.x86.avx512.pmaddw.d.512": "llvm.x86.avx512.pmaddubs.w.512",
}


def takes_small_weights(method: Method) -> bool:
    return method.instruction in _INSTRUCTIONS


@inlined
def places_room(words: int, width: int) -> int:
    """A panel starts with the word of the left that each turn takes first, and then has two rows for each turn."""
    return ceil_div(words, WORDS_A_TURN * width) * width


@inlined
def _fits(weights: Any, width: int, first: int, stop: int) -> bool:
    """Whether the rows from `first` to `stop` are bytes whose products can be added in int16."""
    fits = True
    for at in range(0, width * WORD, 2):
        positive = negative = 0
        for i in range(2 * first, 2 * stop):
            weight = weights[i // 2 * width * WORD + at + i % 2]
            positive, negative = positive + max(weight, 0), negative - min(weight, 0)
            fits &= weight < 128
        fits &= max(positive, negative) <= LARGEST_WEIGHT_SUM
    return fits


@outlined
def pack_turns(w: Bytes, source: Any, channel: int, held: int, sizes: Any, panel: Any) -> int:
    """Packs `held` columns in bytes and gives the number of turns, or leaves the panel as it is and gives 0."""
    width, _, column_stride, depth, k_stride = sizes
    words, row_bytes, turns = ceil_div(depth, 2), width * WORD, 0
    weights, target = local(np.int16, _MOST_TURN_BYTES), pointer_to(panel + places_room(words, width), np.int8)
    for writes in (False, True):
        turns = 0
        for first in range(0, depth, TURN):
            for column in range(width):
                for i in range(TURN):
                    value = np.int64(0)
                    if column < held and first + i < depth:
                        value = np.int64(source[column * column_stride + (first + i) * k_stride]) ^ w.flip
                        value -= zero_of(w, channel + column)
                    weights[i // WORD * row_bytes + column * WORD + i % WORD] = value
            count = 1 if _fits(weights, width, 0, 2) else 2
            if count == 2 and not (_fits(weights, width, 0, 1) and _fits(weights, width, 1, 2)):
                return 0
            for turn in range(count if writes else 0):
                panel[turns + turn] = first // WORD
                for i in range(2 * row_bytes):
                    is_taken = count == 1 or (i >= row_bytes) == turn
                    target[(turns + turn) * 2 * row_bytes + i] = weights[i] if is_taken else 0
            turns += count
        if turns * WORDS_A_TURN > words:
            return 0
    return turns


@functools.cache
def turns_step(method: Method, vectors: int) -> Step:
    """Its entry is the routine for panels of `vectors` vectors. The strip's `words` are turns."""
    lanes, widen, instruction = method.lanes, dot_of(2, method.instruction), _INSTRUCTIONS[method.instruction]
    tall, width = min((method.registers.number - 2 * vectors - 5) // vectors, method.mr(vectors)), vectors * lanes
    sum_count, weight_count = tall * vectors, 2 * vectors

    @primitive
    def multiply_words(*words: Any) -> tuple[Any, Emitter]:
        """The products of a left and a right word, plus those of another two, as pairs of int16."""
        as_bytes, halves = ir.VectorType(I8, 4 * lanes), ir.VectorType(ir.IntType(16), 2 * lanes)

        def emit(e: Emit, *values: Any) -> Any:
            a, b, c, d = (e.builder.bitcast(value, as_bytes) for value in values)
            products = (call_llvm(e.builder, instruction, halves, *pair) for pair in ((a, b), (c, d)))
            return e.builder.bitcast(e.builder.add(*products), values[0].type)

        return words[0], emit

    @inlined
    def tile(mr: int, first: int, ahead: Any, s: Strip, places: Any) -> Any:
        """`mr` is a constant once inlined."""
        ones = pinned(splat(np.int32(0x00010001), lanes))
        sums, weights, rows = local(ones, sum_count), local(ones, weight_count), local(s.left, tall)
        for r in range(mr):
            rows[r] = opaque(s.left + (first + r) * s.left_stride)
            for v in range(vectors):
                sums[r * vectors + v] = load(s.start + ((first + r) * s.start_stride + v * lanes), lanes)
        panel, end = s.panel, address_of(places + s.words)
        while address_of(places) != end:
            at = opaque(np.int64(places[0]))
            prefetch(ahead)
            for v in range(2 * vectors):
                weights[v] = load(panel + v * lanes, lanes)
            for r in range(mr):
                one, other = splat(rows[r][at], lanes), splat(rows[r][at + 1], lanes)
                for v in range(vectors):
                    products = multiply_words(one, weights[v], other, weights[vectors + v])
                    sums[r * vectors + v] = pinned(widen(sums[r * vectors + v], products, ones))
            places, panel, ahead = opaque(places + 1), opaque(panel + 2 * width), ahead + s.ahead_stride
        for i in range(mr * vectors):
            store(s.sums + (first * width + i * lanes), sums[i])
        return ahead

    @task
    def small_strip(begin: int, end: int, s: Strip, places: Any) -> None:
        ahead = s.ahead
        while begin < end:
            if end - begin >= tall:
                ahead, begin = tile(tall, begin, ahead, s, places), begin + tall
            elif end - begin >= 2:
                ahead, begin = tile(2, begin, ahead, s, places), begin + 2
            else:
                ahead, begin = tile(1, begin, ahead, s, places), begin + 1

    words = np.empty(0, np.int32)
    return Step(small_strip, 0, Strip(words, 0, 0, words, words, 0, words, np.empty(0, np.uint8), 0), words)
