"""The loops round the microkernel. They only move pointers and call routines by address, so they serve any dtype."""

from typing import Any, NamedTuple

import numpy as np

from opframe.schema.size import ceil_div

from ..native.frontend import inlined
from ..native.simd import address_of, call_native, load, load_first, local, pointer_to, store, store_first
from ..native.tasks import task
from .grids import OFFSET_LANES, innermost_stride, list_offsets, offset_at
from .microkernel import AHEAD_BYTES, STAGED_ROWS, UNROLL, Prefetching, Strip, invoke
from .panels import COLUMNS, FIRST_COLUMN, MR, NR, PANEL_WORDS, ROUTINE, STAGED_LANES, Block, Stage

MOST_MC, MOST_KC = 512, 1024  # the offsets of that many rows of each operand lie on the stack
PANELS_AT_ONCE = 4  # packed between two multiplications, when packing is not done ahead
SUM_LANES = 32
MC_ROOM, KC_ROOM = MOST_MC + OFFSET_LANES, MOST_KC + OFFSET_LANES
NO_BOUNDS = 2  # where `Finish.bounds` has its infinities


class Right(NamedTuple):
    """Where the elements of a right operand are, and how it is divided into panels."""

    batch: Any  # a grid
    rows: Any  # a grid
    k: int
    column_stride: int
    panels: Any
    panel_count: int
    width: int  # of all panels together
    packing_routine: int


class Left(NamedTuple):
    batch: Any  # a grid
    rows: Any  # a grid
    runs: Any
    run_count: int
    run_length: int
    inner_stride: int
    staging_routine: int  # or 0, to read it in place


class Result(NamedTuple):
    batch: Any  # a grid
    rows: Any  # a grid
    row_count: Any
    part_stride: int


class Finish(NamedTuple):
    bias_batch: Any  # a grid
    has_bias: int
    has_addend: int
    bounds: Any  # low and high, then infinities for the blocks of K before the last
    rule: Any  # a rule table


class Blocking(NamedTuple):
    """How a product is divided into items, and an item's K into blocks."""

    batch: int
    row_blocks: int
    column_blocks: int
    rows_outermost: int
    mr: int  # of the usual tile; every block of rows starts at a multiple of it
    part_length: int  # each part of K is summed into a result of its own, which is also known as split-K
    block_runs: int  # KC is this many runs...
    block_length: int  # ...of this length
    packed: int  # whether the right operand was packed ahead
    itemsize: int
    prefetches_result: int  # a small one stays in the caches, where prefetching only costs instructions
    stream_stride: int  # if not 0, the next item's rows are prefetched at this stride, in place of the next panel


class Item(NamedTuple):
    """MC rows by some panels, of one entry of the batch. The pointers are that entry's."""

    top: int
    rows: int
    first_panel: int
    last_panel: int
    left: Any
    right: Any
    result: Any
    bias: Any  # or null
    addend: Any  # or null
    left_rows: Any  # the offset of each row in `left`, or in the staged strips
    result_rows: Any
    row_stride: int  # between neighbouring rows of the result
    place: int  # of `result` in the whole one


class KBlock(NamedTuple):
    left: Any  # where it starts, or its staged strips
    runs: Any
    run_count: int
    run_length: int
    staged: int
    first_k: int
    is_first: bool
    is_last: bool


@inlined
def share(total: int, shares: int, index: int) -> int:
    return total // shares * index + total % shares * index // shares


@inlined
def prefetch_stride(panel: Any, rows: int, itemsize: int) -> int:
    """The stride at which the passes of `rows` over a panel fetch as much again, skipping no cache line."""
    return min(UNROLL * panel[NR] * panel[MR] * itemsize // rows + 1, AHEAD_BYTES)


@inlined
def pack_block(source: Any, right: Right, first_k: int, kc: int, begin: int, end: int, packed: Any, room: int) -> None:
    """Packs `kc` rows of a range of panels, each of which has `room` rows at `packed`."""
    rows = local(np.int64, KC_ROOM)
    list_offsets(right.rows, first_k, kc if right.column_stride == 1 else 1, rows)
    invoke(right.packing_routine, begin, end, Block(source, rows, kc, right.column_stride, right.panels, packed, room))


@inlined
def _packed_at(matrix: Any, right: Right, index: int, k: int) -> Any:
    """Row `k` of a panel. Past the last panel is the start of the next matrix."""
    if index == right.panel_count:
        return matrix + right.width * right.k
    panel = right.panels + index * PANEL_WORDS
    return matrix + (panel[FIRST_COLUMN] * right.k + k * panel[NR])


@task
def pack_panels(begin: int, end: int, source: Any, packed: Any, right: Right, kc: int, panels_at_once: int) -> None:
    """An item is `kc` rows of some panels."""
    down, across = ceil_div(right.k, kc), ceil_div(right.panel_count, panels_at_once)
    for item in range(begin, end):
        top, first, entry = item % down * kc, item // down % across * panels_at_once, item // (down * across)
        matrix, panels = source + offset_at(right.batch, entry), packed + entry * right.width * right.k
        for index in range(first, min(first + panels_at_once, right.panel_count)):
            target = _packed_at(panels, right, index, top)
            pack_block(matrix, right, top, min(kc, right.k - top), index, index + 1, target, right.k)


@inlined
def _locate(item: int, blocking: Blocking) -> tuple[int, int, int, int]:
    """An item's part of K, entry of the batch, block of rows and block of columns."""
    part, rest = divmod(item, blocking.batch * blocking.row_blocks * blocking.column_blocks)
    if blocking.rows_outermost:
        row_block, rest = divmod(rest, blocking.batch * blocking.column_blocks)
    else:
        rest, row_block = divmod(rest, blocking.row_blocks)
    entry, column_block = divmod(rest, blocking.column_blocks)
    return part, entry, row_block, column_block


@inlined
def _strip_stride(blocking: Blocking) -> int:
    return blocking.block_length * STAGED_ROWS + STAGED_LANES


@inlined
def _prefetching(item: Item, block: KBlock, right: Right, blocking: Blocking, index: int, coming: Any) -> Prefetching:
    """What the microkernel fetches while it works on a panel: the next item's rows, or else the next panel."""
    panel = right.panels + index * PANEL_WORDS
    wanted = blocking.prefetches_result
    if blocking.stream_stride:
        later = item.result_rows[0] + item.rows * item.row_stride + (item.place + panel[FIRST_COLUMN]) * (item.rows - 1)
        return Prefetching(later, wanted * panel[COLUMNS], coming, blocking.stream_stride)
    following, k = index + 1, block.first_k
    if index == item.last_panel:
        following, k = (following, 0) if block.is_last else (item.first_panel, k + block.run_count * block.run_length)
    ahead = pointer_to(_packed_at(item.right, right, following, k) if blocking.packed else block.left, np.uint8)
    stride = prefetch_stride(panel, item.rows, blocking.itemsize) if blocking.packed else 0
    return Prefetching(item.result_rows[0] + panel[NR], wanted * item.row_stride, ahead, stride)


@inlined
def _loop_over_panels(
    item: Item, block: KBlock, right: Right, bounds: Any, blocking: Blocking, own_panels: Any, coming: Any
) -> Any:
    """The 2nd loop, which BLIS calls the macrokernel. It gives how far `coming` has been prefetched."""
    kc, packed, nothing = block.run_count * block.run_length, own_panels, pointer_to(0, item.result)
    bias, so_far = (item.bias, item.addend) if block.is_first else (nothing, item.result)
    for index in range(item.first_panel, item.last_panel + 1):
        panel = right.panels + index * PANEL_WORDS
        column = panel[FIRST_COLUMN]
        if blocking.packed:
            packed = _packed_at(item.right, right, index, block.first_k)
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
            bias=moved_if_present(bias, column),
            addend=moved_if_present(so_far, column),
            bounds=bounds + (0 if block.is_last else NO_BOUNDS),
            prefetching=_prefetching(item, block, right, blocking, index, coming),
        )
        invoke(panel[ROUTINE], 0, item.rows, strip)
        packed += panel[NR] * kc
        if blocking.stream_stride:
            coming += item.rows // panel[MR] * block.run_count * (block.run_length // UNROLL) * blocking.stream_stride
    return coming


@inlined
def _loop_over_k(
    item: Item, part: int, left: Left, right: Right, bounds: Any, blocking: Blocking, scratch: Any, coming: Any
) -> None:
    """The 4th loop. Its first block starts from the bias and the addend, and the others from the result so far."""
    strips, own_panels = scratch
    start, stop = part * blocking.part_length, min((part + 1) * blocking.part_length, left.run_length)
    run, at = 0, start
    while run < left.run_count:
        runs, length = min(blocking.block_runs, left.run_count - run), min(blocking.block_length, stop - at)
        source = item.left + at * left.inner_stride
        if left.staging_routine:
            stage = Stage(source, left.inner_stride, length, strips, _strip_stride(blocking))
            invoke(left.staging_routine, item.top, item.top + item.rows, stage)
            source = strips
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
        coming = _loop_over_panels(item, block, right, bounds, blocking, own_panels, coming)
        at += length
        if at == stop:
            run, at = run + runs, start


@inlined
def moved_if_present(pointer: Any, offset: int) -> Any:
    return pointer + offset if address_of(pointer) else pointer


@inlined
def apply_rule(rule: Any, corner: Any, rows: int, row_stride: int, panels: Any, first: int, last: int) -> None:
    """The epilogue's rule, if it has one, on some rows of a range of panels."""
    if rule[0]:
        start, end = panels[first * PANEL_WORDS + FIRST_COLUMN], panels + last * PANEL_WORDS
        call_native(rule[0], corner + start, rows, end[FIRST_COLUMN] + end[COLUMNS] - start, row_stride, rule + 1)


@inlined
def _list_left_rows(left: Left, blocking: Blocking, top: int, rows: int, offsets: Any) -> None:
    if left.staging_routine:
        for row in range(0, rows, STAGED_ROWS):
            for i in range(min(STAGED_ROWS, rows - row)):
                offsets[row + i] = row // STAGED_ROWS * _strip_stride(blocking) + i
    else:
        list_offsets(left.rows, top, rows, offsets)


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
    blocking: Blocking,
) -> None:
    """The 5th and 3rd loops."""
    a, b, c, bias, addend = arrays
    left_rows, result_rows, nothing = local(np.int64, MC_ROOM), local(np.int64, MC_ROOM), pointer_to(0, c)
    tiles, listed = ceil_div(result.row_count, blocking.mr), -1
    for number in range(begin, end):
        part, entry, row_block, column_block = _locate(number, blocking)
        top = share(tiles, blocking.row_blocks, row_block) * blocking.mr
        rows = min(share(tiles, blocking.row_blocks, row_block + 1) * blocking.mr, result.row_count) - top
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
            first_panel=share(right.panel_count, blocking.column_blocks, column_block),
            last_panel=share(right.panel_count, blocking.column_blocks, column_block + 1) - 1,
            left=a + offset_at(left.batch, entry),
            right=b + offset_at(right.batch, entry),
            result=c + place,
            bias=bias + offset_at(finish.bias_batch, entry) if finish.has_bias else nothing,
            addend=addend + place if finish.has_addend else nothing,
            left_rows=left_rows,
            result_rows=result_rows,
            row_stride=innermost_stride(result.rows),
            place=place,
        )
        # Groups lie side by side, so each prefetches its share of the next rows, in the order of memory.
        next_rows = offset_at(left.rows, top + rows) + entry * rows * innermost_stride(left.rows) // blocking.batch
        _loop_over_k(item, part, left, right, finish.bounds, blocking, scratch, pointer_to(a + next_rows, np.uint8))
        corner = item.result + result_rows[0]
        apply_rule(finish.rule, corner, rows, item.row_stride, right.panels, item.first_panel, item.last_panel)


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
