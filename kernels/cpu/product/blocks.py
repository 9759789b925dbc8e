"""The loops around the microkernel: tasks that pack a right operand and multiply blocks of a product.

They only move pointers and call routines by address, so they serve any element type.
"""

from typing import Any, NamedTuple

import numpy as np

from opframe.schema.size import ceil_div

from ..native.frontend import inlined
from ..native.simd import call_native, load, load_first, local, pointer_to, store, store_first
from ..native.tasks import task
from .grids import OFFSET_LANES, innermost_stride, list_offsets, offset_at
from .microkernel import AHEAD_BYTES, STAGED_ROWS, UNROLL, Strip, invoke
from .panels import COLUMNS, FIRST_COLUMN, HEIGHT, PANEL_WORDS, ROUTINE, STAGED_LANES, WIDTH, Block, Stage

MOST_ROWS = 512  # of one item, whose offsets lie on the stack
MOST_DEPTH = 1024  # of one block, likewise
PANELS_AT_ONCE = 4  # packed between two multiplications, when packing is not done ahead
SUM_LANES = 32
ROW_ROOM, DEPTH_ROOM = MOST_ROWS + OFFSET_LANES, MOST_DEPTH + OFFSET_LANES


class Right(NamedTuple):
    """Where the elements of a right operand are, and how it is cut into panels."""

    batch: Any  # a grid
    rows: Any  # a grid
    depth: int
    column_step: int
    panels: Any
    panel_count: int
    width: int  # of all panels together
    packing_routine: int


@inlined
def pack_block(source: Any, right: Right, rows: Any, depth: int, begin: int, end: int, packed: Any, pitch: int) -> None:
    block = Block(source, rows, depth, right.column_step, right.panels, packed, pitch)
    invoke(right.packing_routine, begin, end, block)


@task
def pack_panels(begin: int, end: int, source: Any, packed: Any, right: Right, tall: int, wide: int) -> None:
    """An item is `tall` rows of `wide` panels."""
    rows = local(np.int64, DEPTH_ROOM)
    down, across = ceil_div(right.depth, tall), ceil_div(right.panel_count, wide)
    for item in range(begin, end):
        top, first, entry = item % down * tall, item // down % across * wide, item // (down * across)
        depth = min(tall, right.depth - top)
        list_offsets(right.rows, top, depth if right.column_step == 1 else 1, rows)
        matrix, panels = source + offset_at(right.batch, entry), packed + entry * right.width * right.depth
        for index in range(first, min(first + wide, right.panel_count)):
            pack_block(matrix, right, rows, depth, index, index + 1, _packed_at(panels, right, index, top), right.depth)


class Left(NamedTuple):
    batch: Any  # a grid
    rows: Any  # a grid
    runs: Any
    run_count: int
    run_length: int
    step: int
    staging_routine: int  # or 0, to read it in place


class Result(NamedTuple):
    batch: Any  # a grid
    rows: Any  # a grid
    row_count: Any
    part_pitch: int


class Finish(NamedTuple):
    bias_batch: Any  # a grid
    has_bias: int
    has_addend: int
    bounds: Any  # low and high, then infinities for the blocks before the last
    rule: Any  # a rule table


class Cut(NamedTuple):
    """How a product is cut into items, and an item's depth into blocks."""

    batch: int
    row_blocks: int
    column_blocks: int
    rows_outermost: int
    height: int  # of the usual tile, a multiple of which every block of rows starts at
    part_length: int  # each part of the depth is summed into a result of its own
    block_runs: int
    block_length: int
    packed: int  # whether the right operand was packed ahead
    itemsize: int
    stream_step: int  # if not 0, the next rows are prefetched at this pace, in place of the next panel


@inlined
def share(total: int, shares: int, index: int) -> int:
    return total // shares * index + total % shares * index // shares


@inlined
def prefetch_step(panel: Any, rows: int, itemsize: int) -> int:
    """The pace at which the passes of `rows` over a panel fetch as much again, skipping no cache line."""
    return min(UNROLL * panel[WIDTH] * panel[HEIGHT] * itemsize // rows + 1, AHEAD_BYTES)


@inlined
def _locate(item: int, cut: Cut) -> tuple[int, int, int, int]:
    """An item's part of the depth, entry of the batch, block of rows and block of columns."""
    part, rest = divmod(item, cut.batch * cut.row_blocks * cut.column_blocks)
    if cut.rows_outermost:
        row_block, rest = divmod(rest, cut.batch * cut.column_blocks)
    else:
        rest, row_block = divmod(rest, cut.row_blocks)
    entry, column_block = divmod(rest, cut.column_blocks)
    return part, entry, row_block, column_block


@inlined
def _packed_at(matrix: Any, right: Right, index: int, top: int) -> Any:
    """Row `top` of a panel. Past the last panel is the start of the next matrix."""
    if index == right.panel_count:
        return matrix + right.width * right.depth
    panel = right.panels + index * PANEL_WORDS
    return matrix + (panel[FIRST_COLUMN] * right.depth + top * panel[WIDTH])


@inlined
def _apply_rule(rule: Any, corner: Any, rows: int, pitch: int, first: Any, last: Any) -> None:
    columns = last[FIRST_COLUMN] + last[COLUMNS] - first[FIRST_COLUMN]
    call_native(rule[0], corner + first[FIRST_COLUMN], rows, columns, pitch, rule + 1)


@task
def multiply_blocks(
    begin: int,
    end: int,
    arrays: tuple[Any, ...],
    scratch: tuple[Any, ...],
    left: Left,
    right: Right,
    result: Result,
    finish: Finish,
    cut: Cut,
) -> None:
    a, b, c, bias, addend = arrays
    strips, own_panels = scratch
    left_rows, result_rows = local(np.int64, ROW_ROOM), local(np.int64, ROW_ROOM)
    right_rows = local(np.int64, DEPTH_ROOM)
    nothing = pointer_to(0, c)
    strip_pitch = cut.block_length * STAGED_ROWS + STAGED_LANES
    tiles = ceil_div(result.row_count, cut.height)
    listed, row_pitch = -1, innermost_stride(result.rows)
    for item in range(begin, end):
        part, entry, row_block, column_block = _locate(item, cut)
        top = share(tiles, cut.row_blocks, row_block) * cut.height
        rows = min(share(tiles, cut.row_blocks, row_block + 1) * cut.height, result.row_count) - top
        if rows <= 0:  # the blocking was made for the most rows of a class of sizes
            continue
        first = share(right.panel_count, cut.column_blocks, column_block)
        last = share(right.panel_count, cut.column_blocks, column_block + 1) - 1
        if listed != row_block:
            listed = row_block
            list_offsets(result.rows, top, rows, result_rows)
            if left.staging_routine:
                for row in range(0, rows, STAGED_ROWS):
                    for i in range(min(STAGED_ROWS, rows - row)):
                        left_rows[row + i] = row // STAGED_ROWS * strip_pitch + i
            else:
                list_offsets(left.rows, top, rows, left_rows)
        matrix = b + offset_at(right.batch, entry)
        place = offset_at(result.batch, entry) + part * result.part_pitch
        own_left, own_bias = a + offset_at(left.batch, entry), bias + offset_at(finish.bias_batch, entry)
        start, stop = part * cut.part_length, min((part + 1) * cut.part_length, left.run_length)
        # Groups lie side by side, so each prefetches its share of the next rows, in the order of memory.
        next_rows = offset_at(left.rows, top + rows) + entry * rows * innermost_stride(left.rows) // cut.batch
        coming = pointer_to(a + next_rows, np.uint8)
        run, k = 0, start
        while run < left.run_count:
            runs, length = min(cut.block_runs, left.run_count - run), min(cut.block_length, stop - k)
            opening, closing = run == 0 and k == start, run + runs == left.run_count and k + length == stop
            done, depth = run * left.run_length + k, runs * length
            block = own_left + k * left.step
            if left.staging_routine:
                stage = Stage(block, left.step, length, strips, strip_pitch)
                invoke(left.staging_routine, top, top + rows, stage)
                block = strips
            if not cut.packed:
                list_offsets(right.rows, done, depth if right.column_step == 1 else 1, right_rows)
            packed = own_panels
            for index in range(first, last + 1):
                panel = right.panels + index * PANEL_WORDS
                column = panel[FIRST_COLUMN]
                ahead, ahead_step = pointer_to(packed, np.uint8), 0
                later, later_pitch = result_rows[0] + panel[WIDTH], row_pitch
                if cut.packed:
                    packed = _packed_at(matrix, right, index, done)
                elif (index - first) % PANELS_AT_ONCE == 0:
                    packed, until = own_panels, min(index + PANELS_AT_ONCE, last + 1)
                    pack_block(matrix, right, right_rows, depth, index, until, packed, depth)
                if cut.stream_step:
                    ahead, ahead_step = coming, cut.stream_step
                    coming += rows // panel[HEIGHT] * runs * (length // UNROLL) * ahead_step
                    later = result_rows[0] + rows * row_pitch + (place + column) * (rows - 1)
                    later_pitch = panel[COLUMNS]
                elif cut.packed:
                    following, row = (
                        (index + 1, done) if index < last else (last + 1, 0) if closing else (first, done + depth)
                    )
                    ahead = pointer_to(_packed_at(matrix, right, following, row), np.uint8)
                    ahead_step = prefetch_step(panel, rows, cut.itemsize)
                so_far = c if not opening else addend if finish.has_addend else nothing
                strip = Strip(
                    block,
                    left_rows,
                    left.runs + run,
                    runs,
                    length,
                    left.staging_routine,
                    packed,
                    panel[COLUMNS],
                    c + (place + column),
                    result_rows,
                    own_bias + column if opening and finish.has_bias else nothing,
                    so_far + (place + column) if finish.has_addend or not opening else nothing,
                    finish.bounds + (0 if closing else 2),
                    later,
                    later_pitch,
                    ahead,
                    ahead_step,
                )
                invoke(panel[ROUTINE], 0, rows, strip)
                packed += panel[WIDTH] * depth
            k += length
            if k == stop:
                run, k = run + runs, start
        if finish.rule[0]:
            ends = right.panels + first * PANEL_WORDS, right.panels + last * PANEL_WORDS
            _apply_rule(finish.rule, c + (place + result_rows[0]), rows, row_pitch, ends[0], ends[1])


@task
def sum_parts(begin: int, end: int, parts: Any, total: Any, count: int, size: int) -> None:
    """An item is SUM_LANES elements of `total`, added up in one order whatever the threads."""
    for at in range(begin * SUM_LANES, min(end * SUM_LANES, size), SUM_LANES):
        if at + SUM_LANES <= size:
            sums = load(parts + at, SUM_LANES)
            for part in range(1, count):
                sums += load(parts + (part * size + at), SUM_LANES)
            store(total + at, sums)
        else:
            sums = load_first(parts + at, size - at, SUM_LANES)
            for part in range(1, count):
                sums += load_first(parts + (part * size + at), size - at, SUM_LANES)
            store_first(total + at, size - at, sums)
