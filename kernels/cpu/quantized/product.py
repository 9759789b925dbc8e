"""Plans a `Product` of 8-bit operands, and the loops around its microkernel.

An item stages some rows of the left operand as words, takes them through some panels, and finishes each
panel's sums while they are in the first-level cache. VNNI multiplies the bytes as they are, and then

    sum (x - zx)(w - zw) = sum x w - zx * sum (w - zw) - zw * sum x

where the weights' own sum is packed with them, and the last term is skipped if zw is 0, as it usually is. Without
VNNI, a panel of small weights is multiplied in bytes too, with zw subtracted ahead (`small_weights.py`).
Arm's `sdot` takes x as signed, which makes both x and zx smaller by 128.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from opframe.runtime.call import Call
from opframe.schema.size import ceil_div

from ...rules.quantizing import slots_of
from ..native import host
from ..native.frontend import inlined, outlined
from ..native.simd import any_lane, convert, load, local, opaque, pointer_to, splat, store, sum_lanes, zeros
from ..native.tasks import Buffer, Step, Task, task
from ..native.threads import Program
from ..product.description import Product, along, count, k_runs
from ..product.grids import OFFSET_LANES, grid, list_offsets, merged, offset_at
from ..product.microkernel import UNROLL, invoke
from ..product.planning import packed_batch
from ..product.staging import WORD, Blocking, locate, plan_blocking, plan_staging, prefetch_stride
from . import microkernel
from .microkernel import Method, Strip, strip_step
from .small_weights import pack_turns, places_room, takes_small_weights, turns_step
from .terms import Bytes, Output, bytes_of, finisher, limits_of, plan_output, zero_of

MOST_ROWS = 96  # of an item, whose sums lie on the stack
BLOCK_BYTES = host.L1_BYTES // 2  # of a panel, which every tile reads again while the next block arrives
HEADER_ROWS = 3  # before a panel's words: each column's sum, its zero point as a signed byte, and a count of turns


class Left(NamedTuple):
    x: Bytes
    batch: Any  # a grid
    rows: Any  # a grid
    runs: Any
    run_count: int
    run_length: int
    staged: Any
    row_stride: int  # of the staged rows, in words, with room for a vector past the depth


class Right(NamedTuple):
    packed: Any
    batch: Any  # a grid
    words: int
    block_words: int
    routine: int
    small_routine: int  # or 0, if no panel is packed in turns


class Result(NamedTuple):
    batch: Any  # a grid
    channels: Any  # a grid: where an entry of the batch has its terms
    row_stride: int
    columns: int


@functools.cache
def _pack_task(per_word: int, tries_turns: bool) -> Task:
    element = np.int8 if per_word == 4 else np.int16

    @task
    def pack_integers(begin: int, end: int, w: Bytes, packed: Any, grids: tuple[Any, ...], sizes: Any) -> None:
        """An item is a panel."""
        width, columns, column_stride, depth, k_stride = sizes
        panels, words = ceil_div(columns, width), ceil_div(depth, per_word)
        for item in range(begin, end):
            matrix, first = item // panels, item % panels * width
            source, channel = w.data + offset_at(grids[0], matrix), offset_at(grids[1], matrix)
            sums = packed + item * (HEADER_ROWS + words) * width
            zero_points, held = sums + width, min(columns - first, width)
            for at in range(0, (HEADER_ROWS + words) * width, WORD):
                store(sums + at, zeros(sums, WORD))
            for column in range(held):
                zero, total = zero_of(w, channel + first + column), 0
                line = source + (first + column) * column_stride
                target = pointer_to(sums + (HEADER_ROWS * width + column), element)
                for k in range(depth):
                    value = np.int64(line[k * k_stride]) ^ w.flip
                    target[(k & -per_word) * width + (k & per_word - 1)] = value - (128 if per_word == 4 else zero)
                    total += value - zero
                sums[column], zero_points[column] = total, zero - 128
            if tries_turns:
                columns_at, panel = source + first * column_stride, sums + HEADER_ROWS * width
                sums[2 * width] = pack_turns(w, columns_at, channel + first, held, sizes, panel)

    return pack_integers


@functools.cache
def _stager(per_word: int, lanes: int) -> Callable[..., None]:
    """Stages runs of at least `lanes` elements. A run's last vector overlaps the one before."""
    element = np.uint8 if per_word == 4 else np.int16

    @inlined
    def move(source: Any, target: Any, flip: int, zero: int) -> None:
        values = convert(load(source, lanes) ^ flip, element)
        store(target, values if per_word == 4 else values - zero)

    @inlined
    def stage(left: Left, origin: Any, offsets: Any, rows: int, zero: int) -> None:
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
    longest, row_room = lanes * per_word, MOST_ROWS + OFFSET_LANES
    stage_long, stage_medium, stage_short, stage_bytes = (_stager(per_word, n) for n in (longest, 8, 4, 1))

    @outlined
    def stage(left: Left, entry: int, top: int, rows: int) -> None:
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
def _multiply_task(method: Method, vectors: int) -> Task:
    lanes, mr, has_vnni = method.lanes, method.mr(vectors), method.per_word == 4
    width, longest, dot = lanes * vectors, lanes * method.per_word, method.dot
    shift = 128 * method.is_left_signed
    has_turns, stage, stage_bytes = (
        takes_small_weights(method),
        _rows_stager(method.per_word, lanes),
        _rows_stager(4, lanes),
    )
    bias_at, multipliers_at, put = finisher(width)
    sum_room, block_turns = MOST_ROWS * vectors, BLOCK_BYTES // (2 * width * WORD)

    @inlined
    def left_zero(left: Left) -> Any:
        return (zero_of(left.x, 0) ^ shift) - shift

    @inlined
    def add_up_rows(left: Left, rows: int, words: int, totals: Any) -> None:
        for row in range(rows):
            staged, total = left.staged + row * left.row_stride, zeros(totals, lanes)
            store(pointer_to(staged, np.uint8) + left.run_count * left.run_length, zeros(np.uint8, longest))
            for at in range(0, words, lanes):
                total = dot(total, load(staged + at, lanes), splat(np.int32(0x01010101), lanes))
            totals[row] = sum_lanes(total)

    @inlined
    def multiply_turns(left: Left, right: Right, rows: int, panel: Any, turns: int, start: Any, sums: Any) -> None:
        blocks, body = ceil_div(turns, block_turns), panel + places_room(right.words, width)
        for index in range(blocks):
            first, stop = index * turns // blocks, (index + 1) * turns // blocks
            so_far, row_stride = (sums, width) if index else (start, 0)
            ahead = pointer_to(body + 2 * stop * width if stop < turns else panel + right.words * width, np.uint8)
            block, stride = body + 2 * first * width, min(8 * width * WORD // rows + 1, host.CACHE_LINE)
            strip = Strip(left.staged, left.row_stride, stop - first, block, so_far, row_stride, sums, ahead, stride)
            invoke(right.small_routine, 0, rows, (strip, panel + first))

    @task
    def multiply_integers(
        begin: int, end: int, left: Left, right: Right, result: Result, output: Output, blocking: Blocking
    ) -> None:
        sums = pointer_to(local(zeros(np.int32, lanes), sum_room), np.int32)  # aligned as its vectors
        start, totals = local(np.int32, width), local(np.int32, MOST_ROWS)
        staged = -1
        has_totals, limits = False, limits_of(output)
        for item in range(begin, end):
            entry, top, rows, first, stop = locate(item, blocking)
            matrix, channel = right.packed + offset_at(right.batch, entry), offset_at(result.channels, entry)
            place = offset_at(result.batch, entry) + top * result.row_stride
            ahead_stride = prefetch_stride(rows, mr, width)
            for index in range(first, stop):
                header, column = matrix + index * (HEADER_ROWS + right.words) * width, index * width
                bias, turns = bias_at(output, channel + column), header[2 * width] if has_turns else 0
                wanted = 2 * (entry * blocking.rows + top) + min(turns, 1)
                if staged != wanted:
                    staged = wanted
                    has_totals = False
                    if turns:
                        stage_bytes(left, entry, top, rows)
                    else:
                        stage(left, entry, top, rows)
                store(start, bias - load(header, width) * left_zero(left) if has_vnni or turns else bias)
                if turns:
                    multiply_turns(left, right, rows, header + HEADER_ROWS * width, turns, start, sums)
                for done in range(0, 0 if turns else max(right.words, 1), right.block_words):
                    words, block = min(right.block_words, right.words - done), header + (HEADER_ROWS + done) * width
                    so_far, row_stride = (sums, width) if done else (start, 0)
                    ahead = pointer_to(block + words * width, np.uint8)
                    strip = Strip(
                        left.staged + done, left.row_stride, words, block, so_far, row_stride, sums, ahead, ahead_stride
                    )
                    invoke(right.routine, 0, rows, strip)
                if has_vnni and any_lane(load(header + width, width) != 0):
                    if not has_totals:
                        add_up_rows(left, rows, right.words, totals)
                        has_totals = True
                    for row in range(rows):
                        line = sums + row * width
                        store(line, load(line, width) - load(header + width, width) * totals[row])
                columns, multipliers = min(result.columns - column, width), multipliers_at(output, channel + column)
                for row in range(rows):
                    at = place + column + row * result.row_stride
                    put(load(sums + row * width, width), output, multipliers, limits, at, columns)

    return multiply_integers


def _packed_right(call: Call, product: Product, method: Method, vectors: int) -> tuple[list[Step], Right]:
    """Weights are packed once. Any other operand is packed by a step of each run, as its size may change."""
    slots, width, columns = slots_of(call), vectors * method.lanes, product.columns
    ((depth, k_stride),) = merged(along(product.k, "right"))
    words, panels = ceil_div(depth, method.per_word), ceil_div(columns.size, width)
    size, matrices = panels * (HEADER_ROWS + words) * width, count(product.matrices)
    sizes = (width, columns.size, columns.right, depth, k_stride)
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
    blocks = max(ceil_div(words * width * WORD, BLOCK_BYTES), 1)
    block_words = max(ceil_div(words, blocks * UNROLL), 1) * UNROLL
    right = Right(
        Buffer(packed, np.int32),
        grid(packed_batch(product, size)),
        words,
        block_words,
        strip_step(method, vectors).entry,
        turns_step(method, vectors).entry if tries_turns else 0,
    )
    return [] if is_kept else [pack], right


def integer_product_steps(call: Call, product: Product, source: Buffer) -> list[Step]:
    """`source` holds the left operand. The result's rows must be evenly spaced."""
    if product.is_empty:
        return []
    method, slots, columns = microkernel.METHOD, slots_of(call), product.columns.size
    vectors = method.vectors_for(columns)
    packing, right = _packed_right(call, product, method, vectors)
    ((rows, row_stride),) = merged(along(product.rows, "result"))
    tile = method.mr(vectors), vectors * method.lanes
    blocking = plan_blocking(call, (count(product.batch), rows, columns), tile, right.words, MOST_ROWS)
    runs, length, step = k_runs(product)
    if step != 1:
        runs, length = np.arange(length) * step, 1
    x = bytes_of(call, slots.x, slots.x_zero_point, at=(source.slot, slots.x_zero_point))
    x = x._replace(flip=x.flip ^ 128 * method.is_left_signed)
    grids = grid(along(product.batch, "left")), grid(along(product.rows, "left"))
    left = Left(x, *grids, runs, len(runs), length, *plan_staging(call, blocking, right.words))
    result = Result(grid(along(product.batch, "result")), grid(along(product.batch, "bias")), row_stride, columns)
    output = plan_output(call, columns * count([axis for axis in product.batch if axis.bias]))
    outputs = blocking.batch * rows * columns
    work = {"flops": 2 * outputs * right.words, "bytes": 2 * outputs}
    return [
        *packing,
        Step(_multiply_task(method, vectors), blocking.items, left, right, result, output, blocking, **work),
    ]
