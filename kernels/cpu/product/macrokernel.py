"""The 5th to the 2nd loop round the microkernel. They only move pointers and call routines, so they serve any dtype."""

from typing import NamedTuple

import numpy as np

from ..native.frontend import inlined
from ..native.simd import address_of, load, load_first, local, pointer_to, store, store_first
from ..native.tasks import task
from ..native.values import Pointer, Scalar
from .epilogue import NO_BOUNDS, ProductEpilogue, apply_rule
from .grids import OFFSET_LANES, innermost_stride, list_offsets, offset_at
from .microkernel import AHEAD_BYTES, STAGED_ROWS, UNROLL, Prefetching, Strip, invoke
from .panels import (
    COLUMNS,
    FIRST_COLUMN,
    MR,
    NR,
    PANEL_WORDS,
    ROUTINE,
    RightOperand,
    StagingBlock,
    pack_block,
    packed_row,
    staged_group_stride,
)
from .sharing import locate, share, share_of_rows

MOST_MC = 512  # the offsets of so many rows lie on the stack
MC_ROOM = MOST_MC + OFFSET_LANES
PANELS_AT_ONCE = 4  # an item that packs its own panels packs so many between two multiplications
SUM_LANES = 32


class LeftOperand(NamedTuple):
    batch: Pointer  # a grid
    rows: Pointer  # a grid
    runs: Pointer  # where each run of K starts in a row
    run_count: int
    run_length: int
    inner_stride: int  # between the elements of a run
    staging_routine: int  # 0 if the operand is read where it lies


class ProductResult(NamedTuple):
    batch: Pointer  # a grid
    rows: Pointer  # a grid
    row_count: Scalar  # the planner may give a symbolic size
    part_stride: int  # between the results of the parts of a split K


class Blocking(NamedTuple):
    """How a product is divided into items, and an item's K into blocks."""

    batch: int
    row_blocks: int
    column_blocks: int
    rows_outermost: int
    mr: int  # every block of rows starts at a multiple of it
    part_length: int  # each part of K is summed into a result of its own, which is also known as split-K
    block_runs: int  # KC is `block_runs` runs of `block_length` elements
    block_length: int
    packed: int  # whether the right operand was packed ahead
    itemsize: int
    prefetches_result: int  # a small result stays in the caches, where prefetching it only costs instructions
    stream_stride: int  # if not 0, the next item's rows are prefetched at this stride, in place of the next panel


class Item(NamedTuple):
    """An item is MC rows by some panels, in one entry of the batch. The five arrays are pointed at that entry."""

    top: int  # its first row
    rows: int
    first_panel: int
    last_panel: int
    left: Pointer
    right: Pointer
    result: Pointer
    bias: Pointer  # may be null
    addend: Pointer  # may be null
    left_rows: Pointer  # the offset of each row in `left`, or in the staged copy
    result_rows: Pointer
    row_stride: int  # between neighbouring rows of the result
    place: int  # the offset of `result` in the whole result


class KBlock(NamedTuple):
    """A block of KC terms of an item's sums."""

    left: Pointer  # where the block starts in the left operand, or its staged copy
    runs: Pointer
    run_count: int
    run_length: int
    staged: int
    first_k: int
    is_first: bool
    is_last: bool


@inlined
def prefetch_stride(panel: Pointer, rows: int, itemsize: int) -> int:
    """Returns the `ahead_stride` with which `rows` rows fetch one panel while they multiply another.

    It is limited so that no cache line is skipped.
    """
    return min(UNROLL * panel[NR] * panel[MR] * itemsize // rows + 1, AHEAD_BYTES)


@inlined
def _moved_if_present(pointer: Pointer, offset: int) -> Pointer:
    return pointer + offset if address_of(pointer) else pointer


@inlined
def _prefetching(
    item: Item, block: KBlock, right: RightOperand, blocking: Blocking, index: int, next_rows: Pointer
) -> Prefetching:
    """Chooses what the microkernel fetches while it works on a panel: the next item's rows, or else the next panel."""
    panel = right.panels + index * PANEL_WORDS
    wanted = blocking.prefetches_result
    if blocking.stream_stride:
        later = item.result_rows[0] + item.rows * item.row_stride + (item.place + panel[FIRST_COLUMN]) * (item.rows - 1)
        return Prefetching(later, wanted * panel[COLUMNS], next_rows, blocking.stream_stride)
    following, k = index + 1, block.first_k
    if index == item.last_panel:
        following, k = (following, 0) if block.is_last else (item.first_panel, k + block.run_count * block.run_length)
    ahead = pointer_to(packed_row(item.right, right, following, k) if blocking.packed else block.left, np.uint8)
    stride = prefetch_stride(panel, item.rows, blocking.itemsize) if blocking.packed else 0
    return Prefetching(item.result_rows[0] + panel[NR], wanted * item.row_stride, ahead, stride)


@inlined
def _loop_over_panels(
    item: Item,
    block: KBlock,
    right: RightOperand,
    bounds: Pointer,
    blocking: Blocking,
    own_panels: Pointer,
    next_rows: Pointer,
) -> Pointer:
    """The 2nd loop round the microkernel, over the panels of an item. BLIS calls it the macrokernel.

    It returns `next_rows`, advanced past what has been prefetched.
    """
    kc, packed, nothing = block.run_count * block.run_length, own_panels, pointer_to(0, item.result)
    bias, so_far = (item.bias, item.addend) if block.is_first else (nothing, item.result)
    for index in range(item.first_panel, item.last_panel + 1):
        panel = right.panels + index * PANEL_WORDS
        column = panel[FIRST_COLUMN]
        if blocking.packed:
            packed = packed_row(item.right, right, index, block.first_k)
        elif (index - item.first_panel) % PANELS_AT_ONCE == 0:
            packed, until = own_panels, min(index + PANELS_AT_ONCE, item.last_panel + 1)
            pack_block(item.right, right, block.first_k, kc, index, until, packed, kc)
        strip = Strip(
            left=block.left,
            left_rows=item.left_rows,
            runs=block.runs,
            run_count=block.run_count,
            run_length=block.run_length,
            staged=block.staged,
            panel=packed,
            columns=panel[COLUMNS],
            result=item.result + column,
            result_rows=item.result_rows,
            bias=_moved_if_present(bias, column),
            addend=_moved_if_present(so_far, column),
            bounds=bounds + (0 if block.is_last else NO_BOUNDS),
            prefetching=_prefetching(item, block, right, blocking, index, next_rows),
        )
        invoke(panel[ROUTINE], 0, item.rows, strip)
        packed += panel[NR] * kc
        if blocking.stream_stride:
            next_rows += (
                item.rows // panel[MR] * block.run_count * (block.run_length // UNROLL) * blocking.stream_stride
            )
    return next_rows


@inlined
def _loop_over_k(
    item: Item,
    part: int,
    left: LeftOperand,
    right: RightOperand,
    bounds: Pointer,
    blocking: Blocking,
    scratch: tuple[Pointer, Pointer],
    next_rows: Pointer,
) -> None:
    """The 4th loop round the microkernel, over the blocks of one part of K.

    The first block starts from the bias and the addend, the others from the result so far, and only the last clips.
    """
    staged, own_panels = scratch
    start, stop = part * blocking.part_length, min((part + 1) * blocking.part_length, left.run_length)
    run, at = 0, start
    while run < left.run_count:
        runs, length = min(blocking.block_runs, left.run_count - run), min(blocking.block_length, stop - at)
        source = item.left + at * left.inner_stride
        if left.staging_routine:
            stage = StagingBlock(source, left.inner_stride, length, staged, staged_group_stride(blocking.block_length))
            invoke(left.staging_routine, item.top, item.top + item.rows, stage)
            source = staged
        block = KBlock(
            left=source,
            runs=left.runs + run,
            run_count=runs,
            run_length=length,
            staged=left.staging_routine,
            first_k=run * left.run_length + at,
            is_first=run == 0 and at == start,
            is_last=run + runs == left.run_count and at + length == stop,
        )
        next_rows = _loop_over_panels(item, block, right, bounds, blocking, own_panels, next_rows)
        at += length
        if at == stop:
            run, at = run + runs, start


@inlined
def _list_left_rows(left: LeftOperand, blocking: Blocking, top: int, rows: int, offsets: Pointer) -> None:
    if left.staging_routine:
        for row in range(0, rows, STAGED_ROWS):
            for i in range(min(STAGED_ROWS, rows - row)):
                offsets[row + i] = row // STAGED_ROWS * staged_group_stride(blocking.block_length) + i
    else:
        list_offsets(left.rows, top, rows, offsets)


@task
def multiply_blocks(
    begin: int,
    end: int,
    arrays: tuple[Pointer, ...],
    scratch: tuple[Pointer, Pointer],
    left: LeftOperand,
    right: RightOperand,
    result: ProductResult,
    epilogue: ProductEpilogue,
    blocking: Blocking,
) -> None:
    """The 5th and 3rd loops round the microkernel, over items of NC columns by MC rows."""
    a, b, c, bias, addend = arrays
    left_rows, result_rows, nothing = local(np.int64, MC_ROOM), local(np.int64, MC_ROOM), pointer_to(0, c)
    listed = -1
    for number in range(begin, end):
        part, in_part = divmod(number, blocking.batch * blocking.row_blocks * blocking.column_blocks)
        entry, row_block, column_block = locate(
            in_part, blocking.batch, blocking.row_blocks, blocking.column_blocks, blocking.rows_outermost
        )
        top, rows = share_of_rows(result.row_count, blocking.mr, blocking.row_blocks, row_block)
        first_panel, stop_panel = share(right.panel_count, blocking.column_blocks, column_block)
        if rows <= 0:  # the blocking was made for the most rows of a class of sizes
            continue
        if listed != row_block:
            listed = row_block
            list_offsets(result.rows, top, rows, result_rows)
            _list_left_rows(left, blocking, top, rows, left_rows)
        place = offset_at(result.batch, entry) + part * result.part_stride
        item = Item(
            top=top,
            rows=rows,
            first_panel=first_panel,
            last_panel=stop_panel - 1,
            left=a + offset_at(left.batch, entry),
            right=b + offset_at(right.batch, entry),
            result=c + place,
            bias=bias + offset_at(epilogue.bias_batch, entry) if epilogue.has_bias else nothing,
            addend=addend + place if epilogue.has_addend else nothing,
            left_rows=left_rows,
            result_rows=result_rows,
            row_stride=innermost_stride(result.rows),
            place=place,
        )
        # The groups of a convolution lie side by side, so each prefetches its share of the next rows' memory.
        next_rows = offset_at(left.rows, top + rows) + entry * rows * innermost_stride(left.rows) // blocking.batch
        _loop_over_k(item, part, left, right, epilogue.bounds, blocking, scratch, pointer_to(a + next_rows, np.uint8))
        column, last = (
            right.panels[first_panel * PANEL_WORDS + FIRST_COLUMN],
            right.panels + item.last_panel * PANEL_WORDS,
        )
        columns = last[FIRST_COLUMN] + last[COLUMNS] - column
        apply_rule(epilogue.rule, item.result + (result_rows[0] + column), rows, columns, item.row_stride)


@task
def sum_parts(begin: int, end: int, parts: Pointer, total: Pointer, count: int, size: int) -> None:
    """Adds up the `count` results of a split K, always in the same order. An item is SUM_LANES elements."""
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
