"""A microkernel that multiplies bytes without VNNI, for weights as small as ONNX Runtime's `reduce_range` makes them.

`vpmaddubsw` multiplies bytes and adds neighbours in int16. That is exact for any activations if the positive weights
that meet in a sum add up to at most 128, and the negative ones too. Packing checks this, so nothing ever saturates.

One iteration of the loop over K is a *turn*. It takes two words of each row, and adds their products in int16 too. That
needs five instructions where words of int16 need eight. Two words whose weights are too large together get a turn each,
in which the other's weights are zeros. So a panel starts with its *places*, which say where along K each turn reads.
"""

import functools

import numpy as np
from llvmlite import ir

from opframe.schema.size import ceil_div

from ..native.frontend import inlined, outlined
from ..native.simd import (
    I8,
    Emit,
    Emitter,
    VectorType,
    address_of,
    call_llvm,
    load,
    local,
    opaque,
    pointer_to,
    prefetch,
    primitive,
    splat,
)
from ..native.tasks import Step
from ..native.values import Pointer
from ..product.microkernel import pinned
from .blocking import WORD
from .microkernel import IntegerMethod, IntegerStrip, dot_of, strip_step_round
from .terms import Bytes, zero_of

LARGEST_WEIGHT_SUM = 128  # 255 * 128 < 2**15
TURN = 2 * WORD  # the elements of K in a turn
WORDS_A_TURN = 3  # a panel stays in int16 unless each turn replaces so many of those words, on average
_MOST_TURN_BYTES = 2 * 4 * 64  # two rows of the widest panel
_INSTRUCTIONS = {
    "llvm.x86.avx2.pmadd.wd": "llvm.x86.avx2.pmadd.ub.sw",
    "llvm.x86.avx512.pmaddw.d.512": "llvm.x86.avx512.pmaddubs.w.512",
}


def takes_small_weights(method: IntegerMethod) -> bool:
    return method.instruction in _INSTRUCTIONS


@inlined
def places_room(words: int, nr: int) -> int:
    """Returns the words that a panel keeps for its places. After them it has two rows of weights for each turn."""
    return ceil_div(words, WORDS_A_TURN * nr) * nr


@inlined
def _fits(weights: Pointer, nr: int, first: int, stop: int) -> bool:
    """Whether the rows from `first` to `stop` are bytes whose products can be added in int16."""
    fits = True
    for at in range(0, nr * WORD, 2):
        positive = negative = 0
        for i in range(2 * first, 2 * stop):
            weight = weights[i // 2 * nr * WORD + at + i % 2]
            positive, negative = positive + max(weight, 0), negative - min(weight, 0)
            fits &= weight < 128
        fits &= max(positive, negative) <= LARGEST_WEIGHT_SUM
    return fits


@outlined
def pack_turns(w: Bytes, source: Pointer, channel: int, held: int, sizes: tuple[int, ...], panel: Pointer) -> int:
    """Packs `held` columns as bytes and returns the number of turns.

    If the weights are too large, it leaves the panel as it is and returns 0. So a first round only counts.
    """
    nr, _, column_stride, k_size, k_stride = sizes
    words, row_bytes, turns = ceil_div(k_size, 2), nr * WORD, 0
    weights, target = local(np.int16, _MOST_TURN_BYTES), pointer_to(panel + places_room(words, nr), np.int8)
    for writes in (False, True):
        turns = 0
        for first in range(0, k_size, TURN):
            for column in range(nr):
                for i in range(TURN):
                    value = np.int64(0)
                    if column < held and first + i < k_size:
                        value = np.int64(source[column * column_stride + (first + i) * k_stride]) ^ w.flip
                        value -= zero_of(w, channel + column)
                    weights[i // WORD * row_bytes + column * WORD + i % WORD] = value
            count = 1 if _fits(weights, nr, 0, 2) else 2
            if count == 2 and not (_fits(weights, nr, 0, 1) and _fits(weights, nr, 1, 2)):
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
def turns_step(method: IntegerMethod, vectors: int) -> Step:
    """Returns a step whose `entry` is the strip routine for panels of `vectors` vectors. Its `words` counts turns."""
    lanes, widen, instruction = method.lanes, dot_of(2, method.instruction), _INSTRUCTIONS[method.instruction]
    mr, nr = min((method.registers.number - 2 * vectors - 5) // vectors, method.mr(vectors)), vectors * lanes
    weight_count = 2 * vectors

    @primitive
    def multiply_words(*words: VectorType) -> tuple[VectorType, Emitter]:
        """Given the words a, b, c and d, it returns `a * b + c * d`, with each lane summed as far as two int16s."""
        as_bytes, halves = ir.VectorType(I8, 4 * lanes), ir.VectorType(ir.IntType(16), 2 * lanes)

        def emit(e: Emit, *values: ir.Value) -> ir.Value:
            a, b, c, d = (e.builder.bitcast(value, as_bytes) for value in values)
            products = (call_llvm(e.builder, instruction, halves, *pair) for pair in ((a, b), (c, d)))
            return e.builder.bitcast(e.builder.add(*products), values[0].type)

        return words[0], emit

    @inlined
    def accumulate(sums: Pointer, rows_held: int, rows: Pointer, ahead: Pointer, s: IntegerStrip) -> Pointer:
        ones = pinned(splat(np.int32(0x00010001), lanes))
        weights, places, panel, end = local(ones, weight_count), s.places, s.panel, address_of(s.places + s.words)
        while address_of(places) != end:
            at = opaque(np.int64(places[0]))
            prefetch(ahead)
            for v in range(2 * vectors):
                weights[v] = load(panel + v * lanes, lanes)
            for r in range(rows_held):
                one, other = splat(rows[r][at], lanes), splat(rows[r][at + 1], lanes)
                for v in range(vectors):
                    products = multiply_words(one, weights[v], other, weights[vectors + v])
                    sums[r * vectors + v] = pinned(widen(sums[r * vectors + v], products, ones))
            places, panel, ahead = opaque(places + 1), opaque(panel + 2 * nr), ahead + s.ahead_stride
        return ahead

    return strip_step_round(accumulate, lanes, vectors, mr)
