"""The blocking of products in 8 or 16 bits. An item is some rows, which a thread stages for itself, by some panels.

Staging converts the rows once, for the whole of K, into the words that the microkernel multiplies.
"""

from typing import Any, NamedTuple

import numpy as np

from opframe.runtime.call import Call
from opframe.schema.size import ceil_div

from ..native import host
from ..native.frontend import inlined
from ..native.tasks import Buffer
from .blocking import ITEMS_A_THREAD, finer_blocks
from .macrokernel import share
from .microkernel import UNROLL

WORD = 4  # bytes
STAGED_BYTES = host.L2_BYTES // 2  # the rows of an item, which every panel reads again


class Blocking(NamedTuple):
    batch: int
    rows: Any
    panels: int
    mr: int  # of a tile, a multiple of which every block of rows starts at
    row_blocks: int
    column_blocks: int
    rows_outermost: int
    items: int


def plan_blocking(
    call: Call, shape: tuple[int, int, int], tile: tuple[int, int], words: int, most_rows: int
) -> Blocking:
    """`shape` is the result's batch, rows and columns, and `words` what is staged for a row."""
    (batch, rows, columns), (mr, width), threads = shape, tile, call.threads
    tiles, panels = ceil_div(rows, mr), ceil_div(columns, width)
    most_tiles = min(max(STAGED_BYTES // max(words * WORD * mr, 1), 1), most_rows // mr)
    # Dividing the rows fetches the panels again, and dividing the columns stages the rows again.
    fewest, aspect = (ceil_div(tiles, most_tiles), 1), 2 * rows / columns
    row_blocks, column_blocks = finer_blocks(fewest, (tiles, panels), aspect, batch, threads, ITEMS_A_THREAD)
    items = batch * row_blocks * column_blocks
    return Blocking(batch, rows, panels, mr, row_blocks, column_blocks, int(rows > columns), items)


def plan_staging(call: Call, blocking: Blocking, words: int) -> tuple[Buffer, int]:
    """A thread's scratch for the rows of an item, and their stride, which has room for a vector past the words."""
    line = host.CACHE_LINE // WORD
    row_stride = (ceil_div(words, line) + 1 | 1) * line  # an odd number of lines spreads the rows over the cache
    room = ceil_div(blocking.rows, blocking.mr * blocking.row_blocks) * blocking.mr * row_stride
    return Buffer(call.workspace(call.threads * room, np.int32), np.int32, per_thread=room), row_stride


@inlined
def locate(item: int, blocking: Blocking) -> tuple[int, int, int, int, int]:
    """An item's entry of the batch, its first row and their number, and its range of panels."""
    if blocking.rows_outermost:
        row_block, rest = divmod(item, blocking.batch * blocking.column_blocks)
    else:
        rest, row_block = divmod(item, blocking.row_blocks)
    entry, column_block = divmod(rest, blocking.column_blocks)
    tiles = ceil_div(blocking.rows, blocking.mr)
    top = share(tiles, blocking.row_blocks, row_block) * blocking.mr
    rows = min(share(tiles, blocking.row_blocks, row_block + 1) * blocking.mr, blocking.rows) - top
    first = share(blocking.panels, blocking.column_blocks, column_block)
    return entry, top, rows, first, share(blocking.panels, blocking.column_blocks, column_block + 1)


@inlined
def prefetch_stride(rows: int, mr: int, width: int) -> int:
    """The stride at which the passes of `rows` over a block of a panel fetch as much again, skipping no line."""
    return min(UNROLL * mr * width * WORD // rows + 1, width * WORD)
