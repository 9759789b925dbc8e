"""Plans a `Product` of 8-bit operands, and has the loops round its microkernel.

An item stages some rows of the left operand as words, takes them through some panels, and requantizes each panel's sums
while they are in L1. Words of int16 have their zero points zx and zw subtracted ahead. VNNI multiplies the bytes as
they are, and then corrects the sums:

    sum (x - zx)(w - zw) = sum x w - zx * sum (w - zw) - zw * sum x

The sum of the weights is packed with them, and the last term is skipped if zw is 0, as it usually is. Without
VNNI, a panel of small weights is multiplied in bytes too, with zw subtracted ahead (`small_weights.py`).
Arm's `sdot` takes x as signed, which makes both x and zx smaller by 128.

The left operand may have any strides. K must be evenly spaced in the right operand, and so must the rows of the result.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from opframe.runtime.call import Call
from opframe.schema.size import ceil_div

from ...rules.quantizing import slots_of
from ..native import host
from ..native.frontend import inlined, outlined
from ..native.simd import any_lane, convert, load, local, opaque, pointer_to, splat, store, sum_lanes, zeros
from ..native.tasks import Buffer, Step, Task, task
from ..native.threads import Program
from ..native.values import Pointer
from ..product.description import Product, along, count, k_runs
from ..product.grids import OFFSET_LANES, grid, list_offsets, merged, offset_at
from ..product.microkernel import UNROLL, invoke
from ..product.planning import packed_batch
from . import microkernel
from .blocking import WORD, IntegerBlocking, extent_of, plan_blocking, plan_staging, prefetch_stride
from .microkernel import IntegerMethod, IntegerStrip, strip_step
from .small_weights import pack_turns, places_room, takes_small_weights, turns_step
from .terms import Bytes, IntegerOutput, bytes_of, finisher, limits_of, plan_output, zero_of

MOST_ROWS = 96  # limits the rows of an item, whose sums lie on the stack
BLOCK_BYTES = host.L1_BYTES // 2  # limits KC x NR, which every tile reads again while the next block arrives
# A packed panel starts with three rows: each column's sum, each column's zero point less 128, and the panel's number of
# turns, which is 0 unless `small_weights.py` packed it.
HEADER_ROWS = 3


class IntegerLeft(NamedTuple):
    x: Bytes
    batch: Pointer  # a grid
    rows: Pointer  # a grid
    runs: Pointer  # where each run of K starts in a row
    run_count: int
    run_length: int
    staged: Pointer  # the thread's scratch
    row_stride: int  # between staged rows, in words


class IntegerRight(NamedTuple):
    packed: Pointer
    batch: Pointer  # a grid
    words: int  # K
    block_words: int  # KC
    routine: int
    small_routine: int  # for panels of small weights; 0 if there can be none


class IntegerResult(NamedTuple):
    batch: Pointer  # a grid
    channels: Pointer  # a grid of the first channel of each entry of the batch
    row_stride: int
    columns: int


@functools.cache
def _pack_task(per_word: int, tries_turns: bool) -> Task:
    element = np.int8 if per_word == 4 else np.int16

    @task
    def pack_integers(
        begin: int, end: int, w: Bytes, packed: Pointer, grids: tuple[Pointer, Pointer], sizes: tuple[int, ...]
    ) -> None:
        """An item is a panel. `grids` say where each matrix starts, and which is its first channel."""
        nr, columns, column_stride, k_size, k_stride = sizes
        panels, words = ceil_div(columns, nr), ceil_div(k_size, per_word)
        for item in range(begin, end):
            matrix, first = item // panels, item % panels * nr
            source, channel = w.data + offset_at(grids[0], matrix), offset_at(grids[1], matrix)
            sums = packed + item * (HEADER_ROWS + words) * nr
            zero_points, held = sums + nr, min(columns - first, nr)
            for at in range(0, (HEADER_ROWS + words) * nr, WORD):
                store(sums + at, zeros(sums, WORD))
            for column in range(held):
                zero, total = zero_of(w, channel + first + column), 0
                line = source + (first + column) * column_stride
                target = pointer_to(sums + (HEADER_ROWS * nr + column), element)
                for k in range(k_size):
                    value = np.int64(line[k * k_stride]) ^ w.flip
                    target[(k & -per_word) * nr + (k & per_word - 1)] = value - (128 if per_word == 4 else zero)
                    total += value - zero
                sums[column], zero_points[column] = total, zero - 128
            if tries_turns:
                columns_at, panel = source + first * column_stride, sums + HEADER_ROWS * nr
                sums[2 * nr] = pack_turns(w, columns_at, channel + first, held, sizes, panel)

    return pack_integers


@functools.cache
def _stager(per_word: int, lanes: int) -> Callable[..., None]:
    """Returns a function that stages rows with runs of `lanes` or more. A run's last vector is moved back."""
    element = np.uint8 if per_word == 4 else np.int16

    @inlined
    def move(source: Pointer, target: Pointer, flip: int, zero: int) -> None:
        values = convert(load(source, lanes) ^ flip, element)
        store(target, values if per_word == 4 else values - zero)

    @inlined
    def stage(left: IntegerLeft, origin: Pointer, offsets: Pointer, rows: int, zero: int) -> None:
        last, flip = left.run_length - lanes, left.x.flip
        for row in range(rows):
            target = pointer_to(left.staged + row * left.row_stride, element)
            for run in range(left.run_count):
                source, at = origin + (offsets[row] + left.runs[run]), 0
                while at < last:
                    move(source + at, target + at, flip, zero)
                    at = opaque(at + lanes)
                move(source + last, target + last, flip, zero)
                target += left.run_length

    return stage


@functools.cache
def _rows_stager(per_word: int, lanes: int) -> Callable[..., None]:
    """Returns a function that stages rows with the widest vectors that their runs fill."""
    longest, row_room = lanes * per_word, MOST_ROWS + OFFSET_LANES
    stage_long, stage_medium, stage_short, stage_bytes = (_stager(per_word, n) for n in (longest, 8, 4, 1))

    @outlined
    def stage(left: IntegerLeft, entry: int, top: int, rows: int) -> None:
        offsets = local(np.int64, row_room)
        list_offsets(left.rows, top, rows, offsets)
        origin, zero = left.x.data + offset_at(left.batch, entry), zero_of(left.x, 0)
        if left.run_length >= longest:
            stage_long(left, origin, offsets, rows, zero)
        elif left.run_length >= 8:
            stage_medium(left, origin, offsets, rows, zero)
        elif left.run_length >= 4:
            stage_short(left, origin, offsets, rows, zero)
        elif left.run_length:
            stage_bytes(left, origin, offsets, rows, zero)

    return stage


@functools.cache
def _multiply_task(method: IntegerMethod, vectors: int) -> Task:
    lanes, mr, has_vnni = method.lanes, method.mr(vectors), method.per_word == 4
    nr, longest, dot = lanes * vectors, lanes * method.per_word, method.dot
    shift = 128 * method.is_left_signed
    has_turns = takes_small_weights(method)
    stage, stage_bytes = _rows_stager(method.per_word, lanes), _rows_stager(4, lanes)
    bias_at, multipliers_at, put = finisher(nr)
    sum_room, block_turns = MOST_ROWS * vectors, BLOCK_BYTES // (2 * nr * WORD)

    @inlined
    def left_zero(left: IntegerLeft) -> int:
        return (zero_of(left.x, 0) ^ shift) - shift

    @inlined
    def add_up_rows(left: IntegerLeft, rows: int, words: int, totals: Pointer) -> None:
        """Computes `sum x` for each staged row, as its inner product with ones."""
        for row in range(rows):
            staged, total = left.staged + row * left.row_stride, zeros(totals, lanes)
            store(pointer_to(staged, np.uint8) + left.run_count * left.run_length, zeros(np.uint8, longest))
            for at in range(0, words, lanes):
                total = dot(total, load(staged + at, lanes), splat(np.int32(0x01010101), lanes))
            totals[row] = sum_lanes(total)

    @inlined
    def loop_over_k(
        left: IntegerLeft,
        right: IntegerRight,
        rows: int,
        panel: Pointer,
        start: Pointer,
        sums: Pointer,
        ahead_stride: int,
    ) -> None:
        """The loop over blocks of KC words. The first starts from `start`, and the others from the sums so far."""
        for done in range(0, max(right.words, 1), right.block_words):
            words, block = min(right.block_words, right.words - done), panel + done * nr
            strip = IntegerStrip(
                left=left.staged + done,
                left_stride=left.row_stride,
                words=words,
                panel=block,
                start=sums if done else start,
                start_stride=nr if done else 0,
                sums=sums,
                ahead=pointer_to(block + words * nr, np.uint8),
                ahead_stride=ahead_stride,
                places=panel,
            )
            invoke(right.routine, 0, rows, strip)

    @inlined
    def loop_over_turns(
        left: IntegerLeft, right: IntegerRight, rows: int, panel: Pointer, start: Pointer, sums: Pointer, turns: int
    ) -> None:
        """This takes the place of `loop_over_k` for a panel of small weights."""
        blocks, body = ceil_div(turns, block_turns), panel + places_room(right.words, nr)
        for index in range(blocks):
            first, stop = index * turns // blocks, (index + 1) * turns // blocks
            strip = IntegerStrip(
                left=left.staged,
                left_stride=left.row_stride,
                words=stop - first,
                panel=body + 2 * first * nr,
                start=sums if index else start,
                start_stride=nr if index else 0,
                sums=sums,
                ahead=pointer_to(body + 2 * stop * nr if stop < turns else panel + right.words * nr, np.uint8),
                ahead_stride=min(8 * nr * WORD // rows + 1, host.CACHE_LINE),
                places=panel + first,
            )
            invoke(right.small_routine, 0, rows, strip)

    @task
    def multiply_integers(
        begin: int,
        end: int,
        left: IntegerLeft,
        right: IntegerRight,
        result: IntegerResult,
        output: IntegerOutput,
        blocking: IntegerBlocking,
    ) -> None:
        """The loops over items and over their panels."""
        sums = pointer_to(local(zeros(np.int32, lanes), sum_room), np.int32)  # it is aligned as its vectors are
        start, totals = local(np.int32, nr), local(np.int32, MOST_ROWS)
        staged = -1  # says which rows the scratch holds, and whether as bytes for small weights
        has_totals, limits = False, limits_of(output)
        for item in range(begin, end):
            entry, top, rows, first, stop = extent_of(item, blocking)
            matrix, channel = right.packed + offset_at(right.batch, entry), offset_at(result.channels, entry)
            place = offset_at(result.batch, entry) + top * result.row_stride
            ahead_stride = prefetch_stride(rows, mr, nr)
            for index in range(first, stop):
                header, column = matrix + index * (HEADER_ROWS + right.words) * nr, index * nr
                bias, turns = bias_at(output, channel + column), header[2 * nr] if has_turns else 0
                wanted = 2 * (entry * blocking.rows + top) + min(turns, 1)
                if staged != wanted:
                    staged = wanted
                    has_totals = False
                    if turns:
                        stage_bytes(left, entry, top, rows)
                    else:
                        stage(left, entry, top, rows)
                store(start, bias - load(header, nr) * left_zero(left) if has_vnni or turns else bias)
                if turns:
                    loop_over_turns(left, right, rows, header + HEADER_ROWS * nr, start, sums, turns)
                else:
                    loop_over_k(left, right, rows, header + HEADER_ROWS * nr, start, sums, ahead_stride)
                if has_vnni and any_lane(load(header + nr, nr) != 0):
                    if not has_totals:
                        add_up_rows(left, rows, right.words, totals)
                        has_totals = True
                    for row in range(rows):
                        line = sums + row * nr
                        store(line, load(line, nr) - load(header + nr, nr) * totals[row])
                columns, multipliers = min(result.columns - column, nr), multipliers_at(output, channel + column)
                for row in range(rows):
                    at = place + column + row * result.row_stride
                    put(load(sums + row * nr, nr), output, multipliers, limits, at, columns)

    return multiply_integers


def _packed_right(call: Call, product: Product, method: IntegerMethod, vectors: int) -> tuple[list[Step], IntegerRight]:
    """Weights are packed once. Any other operand is packed by a step of each run, as its size may change."""
    slots, nr, columns = slots_of(call), vectors * method.lanes, product.columns
    ((k_size, k_stride),) = merged(along(product.k, "right"))
    words, panels = ceil_div(k_size, method.per_word), ceil_div(columns.size, nr)
    size, matrices = panels * (HEADER_ROWS + words) * nr, count(product.matrices)
    sizes = (nr, columns.size, columns.right, k_size, k_stride)
    grids = grid(along(product.matrices, "right")), grid(along(product.matrices, "bias"))
    is_kept = call._is_worth_packing(slots.w)
    packed = 2 if is_kept else call.workspace(matrices * size, np.int32)
    weights = bytes_of(call, slots.w, slots.w_zero_point, at=(0, 1) if is_kept else None)
    arguments = weights, Buffer(packed, np.int32), grids, sizes
    tries_turns = is_kept and takes_small_weights(method)
    pack = Step(
        _pack_task(method.per_word, tries_turns), matrices * panels, *arguments, bytes=16 * WORD * matrices * size
    )
    if is_kept:
        sources, layout = (slots.w, slots.w_zero_point), (method, sizes)
        packed = call.packed(sources, matrices * size, np.int32, Program([pack], call.threads), layout)
    blocks = max(ceil_div(words * nr * WORD, BLOCK_BYTES), 1)
    block_words = max(ceil_div(words, blocks * UNROLL), 1) * UNROLL
    right = IntegerRight(
        packed=Buffer(packed, np.int32),
        batch=grid(packed_batch(product, size)),
        words=words,
        block_words=block_words,
        routine=strip_step(method, vectors).entry,
        small_routine=turns_step(method, vectors).entry if tries_turns else 0,
    )
    return [] if is_kept else [pack], right


def integer_product_steps(call: Call, product: Product, source: Buffer) -> list[Step]:
    """`source` holds the left operand, which may be a padded copy of the input."""
    if product.is_empty:
        return []
    method, slots, columns = microkernel.METHOD, slots_of(call), product.columns.size
    vectors = method.vectors_for(columns)
    packing, right = _packed_right(call, product, method, vectors)
    ((rows, row_stride),) = merged(along(product.rows, "result"))
    shape, mr, nr = (count(product.batch), rows, columns), method.mr(vectors), vectors * method.lanes
    blocking = plan_blocking(call, shape, mr=mr, nr=nr, words=right.words, most_rows=MOST_ROWS)
    runs, length, inner_stride = k_runs(product)
    if inner_stride != 1:
        runs, length = np.arange(length) * inner_stride, 1
    x = bytes_of(call, slots.x, slots.x_zero_point, at=(source.slot, slots.x_zero_point))
    x = x._replace(flip=x.flip ^ 128 * method.is_left_signed)
    grids = grid(along(product.batch, "left")), grid(along(product.rows, "left"))
    left = IntegerLeft(x, *grids, runs, len(runs), length, *plan_staging(call, blocking, right.words))
    result = IntegerResult(
        grid(along(product.batch, "result")), grid(along(product.batch, "bias")), row_stride, columns
    )
    output = plan_output(call, columns * count([axis for axis in product.batch if axis.bias]))
    outputs = blocking.batch * rows * columns
    work = {"flops": 2 * outputs * right.words, "bytes": 2 * outputs}
    return [
        *packing,
        Step(_multiply_task(method, vectors), blocking.items, left, right, result, output, blocking, **work),
    ]
