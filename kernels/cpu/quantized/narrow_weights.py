"""MatMulNBits, which multiplies floats by weights that stay in 4 or 8 bits. A weight is `(code - zero) * scale`.

The weights are packed in panels as wide as the float microkernel's. K is divided into *groups*, each of which is one of
the op's blocks, or a part of a long one. A group of a panel holds rows of 32-bit words of codes, then its scales, and
then any zero points.

A product with many rows *expands* some groups at a time into floats, and calls the float microkernel. One with a few
rows multiplies the codes as they are loaded, and applies the scale and the zero point once for each group:

    sum x (code - zero) scale = (sum x code - zero * sum x) scale

There a code is masked out of its word but not shifted down, which leaves it too large by a power of two. So the rows
are *prepared* ahead: each x is divided by that power.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from opframe.runtime.call import Call
from opframe.runtime.registry import planner
from opframe.schema.size import ceil_div

from ..native import host
from ..native.frontend import inlined, outlined
from ..native.simd import (
    address_of,
    any_lane,
    at_least,
    at_most,
    convert,
    fma,
    load,
    load_first,
    local,
    opaque,
    pointer_to,
    prefetch,
    splat,
    store,
    store_first,
    sum_lanes,
    zeros,
)
from ..native.tasks import Buffer, Step, Task, task
from ..native.threads import Program
from ..native.values import Pointer, Vector
from ..product.epilogue import NO_BOUNDS, ChannelEpilogue, apply_rule, bounds_table, channel_epilogue
from ..product.microkernel import REGISTERS, Prefetching, Strip, invoke, strip_routine
from ..product.sharing import share, thread_scratch
from .blocking import WORD

LANES, VECTORS = REGISTERS.bytes // WORD, REGISTERS.usual_vectors
NR = LANES * VECTORS
FEW_ROWS = 3  # up to here, unpacking the codes again for each row costs less than expanding them
MOST_ROWS = 128  # limits the rows of an item
LONGEST_GROUP = 128
KC = max(host.L1_BYTES // (WORD * NR) * 5 // 8, LONGEST_GROUP)  # so many rows of expanded weights stay in L1
AHEAD_WORDS = 512  # how far ahead the packed weights are prefetched
LINE_WORDS = host.CACHE_LINE // WORD
PARTIAL_SUMS = 2 * VECTORS  # so many hide the latency of an FMA


class CodeGroups(NamedTuple):
    number: int
    starts: Pointer  # where each group begins along K, and then K
    words: int  # the words of codes that a column has in a group
    zero_point_bytes: int  # 0 if there are none
    size: int  # the words of one group of a panel


class NarrowResult(NamedTuple):
    y: Pointer
    rows: int
    columns: int
    row_blocks: int
    epilogue: ChannelEpilogue


@task
def _pack_groups(
    begin: int, end: int, sources: tuple[Pointer, ...], packed: Pointer, groups: CodeGroups, sizes: tuple[int, ...]
) -> None:
    """An item is a panel. The last one repeats the last column."""
    (codes, scales, zero_points), (columns, blocks, block_size, block_bytes, bits) = sources, sizes
    zero_bytes = groups.zero_point_bytes
    for index in range(begin * groups.number, end * groups.number):
        panel, group = divmod(index, groups.number)
        block, place = divmod(groups.starts[group], block_size)
        target, first = packed + index * groups.size, place * bits // 8
        terms, held = target + groups.words * NR, min(block_bytes - first, groups.words * WORD)
        for c in range(NR):
            at = min(panel * NR + c, columns - 1) * blocks + block
            source = codes + (at * block_bytes + first)
            for w in range(groups.words):
                word = pointer_to(target + (w * NR + c), np.uint8)
                if (w + 1) * WORD <= held:
                    store(word, load(source + w * WORD, WORD))
                else:
                    store(word, load_first(source + w * WORD, held - w * WORD, WORD))
            terms[c] = scales[at]
            for i in range(zero_bytes):
                pointer_to(terms + NR, np.uint8)[c * zero_bytes + i] = zero_points[at * zero_bytes + i]


@task
def _prepare_rows(
    begin: int, end: int, x: Pointer, prepared: Pointer, groups: CodeGroups, factors: Pointer, length: int
) -> None:
    """Writes each group of a row times `factors`, filled up with zeros to whole vectors, and then its `-sum x`."""
    room = ceil_div(length, LANES) * LANES
    for row in range(begin, end):
        for group in range(groups.number):
            first, target = groups.starts[group], prepared + (row * groups.number + group) * (room + 1)
            source, total = x + (row * groups.starts[groups.number] + first), zeros(x, LANES)
            for at in range(0, room, LANES):
                rest = groups.starts[group + 1] - first - at
                values = load(source + at, LANES) if rest >= LANES else load_first(source + at, rest, LANES)
                store(target + at, values * load(factors + at, LANES))
                total += values
            target[room] = -sum_lanes(total)


@functools.cache
def _readers(bits: int) -> tuple[Callable[..., bool], Callable[..., None]]:
    """Returns the two ways to read a panel: to multiply one row by it, and to expand one of its groups."""
    per_word, per_half, mask, middle = 32 // bits, 16 // bits, 2**bits - 1, np.float32(2 ** (bits - 1))

    @inlined
    def terms_at(terms: Pointer, groups: CodeGroups, v: int) -> tuple[Vector, Vector]:
        """Returns a vector of scales, and one of zero points."""
        scales, zero_points = pointer_to(terms, np.float32) + v * LANES, splat(middle, LANES)
        if groups.zero_point_bytes == 1:
            narrow = load(pointer_to(terms + NR, np.uint8) + v * LANES, LANES)
            zero_points = convert(convert(narrow, np.int32), np.float32)
        elif groups.zero_point_bytes:
            zero_points = load(scales + NR, LANES)
        return load(scales, LANES), zero_points

    @inlined
    def add_half(parts: Pointer, words: Pointer, x: Pointer) -> None:
        for j in range(per_half):
            for v in range(VECTORS):
                i = j % 2 * VECTORS + v
                parts[i] = fma(convert(words[v] & (mask << bits * j), np.float32), x[j], parts[i])

    @outlined
    def multiply_row(x: Pointer, panel: Pointer, groups: CodeGroups, sums: Pointer) -> bool:
        """Multiplies a prepared row, and returns whether all its sums are finite.

        If not, the row must be done again with expanded weights, since rearranging can turn an infinity into NaN.
        """
        zero, room = zeros(x, LANES), ceil_div(groups.words * per_word, LANES) * LANES
        totals, parts, words = local(zero, VECTORS), local(zero, PARTIAL_SUMS), local(zeros(panel, LANES), VECTORS)
        for v in range(VECTORS):
            totals[v] = zero
        for _ in range(groups.number):
            terms, row, at = panel + groups.words * NR, panel, x
            for i in range(PARTIAL_SUMS):
                parts[i] = zero
            while address_of(row) != address_of(terms):
                for line in range(0, NR, LINE_WORDS):
                    prefetch(row + (AHEAD_WORDS + line))
                for v in range(VECTORS):
                    words[v] = load(row + v * LANES, LANES)
                add_half(parts, words, at)
                for v in range(VECTORS):
                    words[v] = words[v] >> 16
                add_half(parts, words, at + per_half)
                row, at = opaque(row + NR), opaque(at + per_word)
            for line in range(0, NR, LINE_WORDS):
                prefetch(terms + (AHEAD_WORDS + line))
            for v in range(VECTORS):
                scales, zero_points = terms_at(terms, groups, v)
                totals[v] = fma(fma(zero_points, x[room], parts[v] + parts[VECTORS + v]), scales, totals[v])
            panel, x = panel + groups.size, x + (room + 1)
        for v in range(VECTORS):
            store(sums + v * LANES, totals[v])
            zero += totals[v] - totals[v]
        return not any_lane(zero != 0)

    @outlined
    def expand(group: Pointer, groups: CodeGroups, floats: Pointer) -> None:
        for v in range(VECTORS):
            scales, zero_points = terms_at(group + groups.words * NR, groups, v)
            for w in range(groups.words):
                word, target = load(group + (w * NR + v * LANES), LANES), floats + (w * per_word * NR + v * LANES)
                for j in range(per_word):
                    store(target + j * NR, (convert(word >> bits * j & mask, np.float32) - zero_points) * scales)

    return multiply_row, expand


@inlined
def _finish(sums: Pointer, result: NarrowResult, top: int, rows: int, column: int) -> None:
    """Applies the epilogue to the sums of a panel, and stores them."""
    epilogue = result.epilogue
    held, first = min(result.columns - column, NR), top * result.columns + column
    for v in range(ceil_div(held, LANES)):
        count, bias = held - v * LANES, zeros(sums, LANES)
        if epilogue.has_bias:
            bias = load_first(epilogue.bias + (column + v * LANES), count, LANES)
        for row in range(rows):
            place, total = first + row * result.columns + v * LANES, load(sums + (row * NR + v * LANES), LANES) + bias
            if epilogue.has_addend:
                total += load_first(epilogue.addend + place, count, LANES)
            total = at_most(at_least(total, epilogue.low), epilogue.high)
            if count >= LANES:
                store(result.y + place, total)
            else:
                store_first(result.y + place, count, total)
    apply_rule(epilogue.rule, result.y + first, rows, held, result.columns)


@functools.cache
def _multiply_task(bits: int) -> Task:
    multiply_row, expand = _readers(bits)

    @outlined
    def multiply_expanded(
        x: Pointer, rows: int, panel: Pointer, groups: CodeGroups, sums: Pointer, routine: int, bounds: Pointer
    ) -> None:
        floats, starts, absent = sums + MOST_ROWS * NR, groups.starts, pointer_to(0, x)
        left_rows, sum_rows = local(np.int64, MOST_ROWS), local(np.int64, MOST_ROWS)
        for row in range(rows):
            left_rows[row], sum_rows[row] = row * starts[groups.number], row * NR
        first = 0
        while first < groups.number:
            stop = first
            while stop < groups.number and starts[stop + 1] - starts[first] <= KC:
                expand(panel + stop * groups.size, groups, floats + (starts[stop] - starts[first]) * NR)
                stop += 1
            ahead = pointer_to(panel + stop * groups.size, np.uint8)
            strip = Strip(
                left=x,
                left_rows=left_rows,
                runs=starts + first,
                run_count=1,
                run_length=starts[stop] - starts[first],
                staged=0,
                panel=floats,
                columns=NR,
                result=sums,
                result_rows=sum_rows,
                bias=absent,
                addend=sums if first else absent,
                bounds=bounds + NO_BOUNDS,
                prefetching=Prefetching(later=0, later_stride=0, ahead=ahead, ahead_stride=NR),
            )
            invoke(routine, 0, rows, strip)
            first = stop

    @task
    def multiply_narrow(
        begin: int,
        end: int,
        arrays: tuple[Pointer, ...],
        groups: CodeGroups,
        result: NarrowResult,
        sizes: tuple[int, int],
    ) -> None:
        """An item is a block of rows by a panel."""
        (x, prepared, packed, sums, bounds), (prepared_stride, routine) = arrays, sizes
        for item in range(begin, end):
            block, index = divmod(item, ceil_div(result.columns, NR))
            top, bottom = share(result.rows, result.row_blocks, block)
            rows, panel = bottom - top, packed + index * groups.number * groups.size
            is_done = result.rows <= FEW_ROWS or groups.number == 0
            for row in range(rows if is_done else 0):
                is_done &= multiply_row(prepared + row * prepared_stride, panel, groups, sums + row * NR)
            if not is_done:
                left = x + top * groups.starts[groups.number]
                multiply_expanded(left, rows, panel, groups, sums, routine, bounds)
            _finish(sums, result, top, rows, index * NR)

    return multiply_narrow


def _groups(k: int, block_size: int, bits: int, zero_point_bytes: int) -> CodeGroups:
    block_size, per_word = max(min(block_size, k), 1), 32 // bits
    words = ceil_div(block_size, ceil_div(block_size, LONGEST_GROUP) * per_word)
    starts = np.add.outer(np.arange(0, k, block_size), np.arange(0, block_size, words * per_word)).ravel()
    starts = np.append(starts[starts < k], k)
    return CodeGroups(
        len(starts) - 1, starts, words, zero_point_bytes, (words + 1) * NR + zero_point_bytes * NR // WORD
    )


def _packed_weights(call: Call, groups: CodeGroups, k: int) -> Buffer:
    (columns, blocks, block_bytes), attrs = call.inputs[1].shape, call.attrs
    panels, sizes = ceil_div(columns, NR), (columns, blocks, attrs["block_size"], block_bytes, attrs["bits"])
    size, sources = (
        panels * groups.number * groups.size,
        (Buffer(0, np.uint8), Buffer(1, np.int32), Buffer(2, np.uint8)),
    )
    pack = Step(_pack_groups, panels, sources, Buffer(3, np.int32), groups, sizes, bytes=8 * WORD * size)
    return Buffer(call.packed((1, 2, 3), size, np.int32, Program([pack], call.threads), (k, sizes)), np.int32)


@planner("MatMulNBits", device="cpu", dtypes="float32", epilogue=True)
def plan_narrow_product(call: Call) -> Program | None:
    (features, codes, _, zero_points, _), bits = call.inputs, call.attrs["bits"]
    if zero_points and zero_points.dtype not in (np.uint8, np.float32):
        return None
    dtype, rows, k, columns = features.dtype, math.prod(features.shape[:-1]), features.shape[-1], codes.shape[0]
    groups = _groups(k, call.attrs["block_size"], bits, zero_points.dtype.itemsize if zero_points else 0)
    packed = _packed_weights(call, groups, k)

    length = groups.words * 32 // bits
    prepared_stride = groups.number * (ceil_div(length, LANES) * LANES + 1)
    x, prepared = Buffer(0, dtype), Buffer(call.workspace(FEW_ROWS * prepared_stride, dtype), dtype)
    factors = np.exp2(-(np.arange(LONGEST_GROUP) * bits % 16)).astype(dtype)
    prepare = Step(_prepare_rows, rows if rows <= FEW_ROWS else 0, x, prepared, groups, factors, length)

    # The scratch holds the sums, and then the expanded weights with the padding of a last group.
    scratch, row_blocks = thread_scratch(call, (MOST_ROWS + KC + LONGEST_GROUP) * NR, dtype), ceil_div(rows, MOST_ROWS)
    arrays = x, prepared, packed, scratch, bounds_table(call.epilogue, dtype)
    result = NarrowResult(
        Buffer(len(call.inputs), dtype), rows, columns, row_blocks, channel_epilogue(call, bias_slot=4)
    )
    arguments = arrays, groups, result, (prepared_stride, strip_routine(REGISTERS, dtype, VECTORS))
    multiply = Step(_multiply_task(bits), row_blocks * ceil_div(columns, NR), *arguments, flops=2 * rows * k * columns)
    return Program([prepare, multiply], call.threads)
