"""How an integer product is cut into items: some rows, which a thread stages for itself, by some panels."""

from typing import NamedTuple

import numpy as np

from opframe.runtime.call import Call
from opframe.schema.size import ceil_div

from ..native import host
from ..native.frontend import inlined
from ..native.tasks import Buffer
from ..product.blocks import share
from ..product.planning import ITEMS_A_THREAD, finer_blocks
from .microkernel import UNROLL, WORD

STAGED_BYTES = host.L2_BYTES // 2  # the rows of an item, which every panel reads again


class Cut(NamedTuple):
    batch: int
    rows: int
    panels: int
    height: int  # of a tile, a multiple of which every block of rows starts at
    row_blocks: int
    column_blocks: int
    rows_outermost: int
    items: int


def plan_cut(call: Call, shape: tuple[int, int, int], tile: tuple[int, int], words: int, most_rows: int) -> Cut:
    """`shape` is the result's batch, rows and columns, and `words` what is staged for a row."""
    (batch, rows, columns), (height, width), threads = shape, tile, call.threads
    tiles, panels = ceil_div(rows, height), ceil_div(columns, width)
    most_tiles = min(max(STAGED_BYTES // max(words * WORD * height, 1), 1), most_rows // height)
    # Cutting the rows fetches the panels again, and cutting the columns stages the rows again.
    fewest, tallness = (ceil_div(tiles, most_tiles), 1), 2 * rows / columns
    row_blocks, column_blocks = finer_blocks(fewest, (tiles, panels), tallness, batch, threads, ITEMS_A_THREAD)
    items = batch * row_blocks * column_blocks
    return Cut(batch, rows, panels, height, row_blocks, column_blocks, int(rows > columns), items)


def plan_staging(call: Call, cut: Cut, words: int) -> tuple[Buffer, int]:
    """A thread's scratch for the rows of an item, and their pitch, which has room for a vector past the words."""
    line = host.CACHE_LINE // WORD
    pitch = (ceil_div(words, line) + 1 | 1) * line  # an odd number of lines spreads the rows over the cache
    room = ceil_div(cut.rows, cut.height * cut.row_blocks) * cut.height * pitch
    return Buffer(call.workspace(call.threads * room, np.int32), np.int32, per_thread=room), pitch


@inlined
def locate(item: int, cut: Cut) -> tuple[int, int, int, int, int]:
    """An item's entry of the batch, its first row and their number, and its range of panels."""
    if cut.rows_outermost:
        row_block, rest = divmod(item, cut.batch * cut.column_blocks)
    else:
        rest, row_block = divmod(item, cut.row_blocks)
    entry, column_block = divmod(rest, cut.column_blocks)
    tiles = ceil_div(cut.rows, cut.height)
    top = share(tiles, cut.row_blocks, row_block) * cut.height
    rows = min(share(tiles, cut.row_blocks, row_block + 1) * cut.height, cut.rows) - top
    first = share(cut.panels, cut.column_blocks, column_block)
    return entry, top, rows, first, share(cut.panels, cut.column_blocks, column_block + 1)


@inlined
def prefetch_pace(rows: int, height: int, width: int) -> int:
    """The step at which the passes of `rows` over a block of a panel fetch as much again, skipping no line."""
    return min(UNROLL * height * width * WORD // rows + 1, width * WORD)
