"""Divides an integer product into items, each of which is some rows by some panels.

An item first *stages* its rows: it converts them, for the whole of K, into the words that the microkernel multiplies.
"""

from typing import NamedTuple

import numpy as np

from opframe.runtime.call import Call
from opframe.schema.size import ceil_div

from ..native import host
from ..native.frontend import inlined
from ..native.tasks import Buffer
from ..product.microkernel import UNROLL
from ..product.sharing import ITEMS_A_THREAD, finer_blocks, locate, share, share_of_rows, thread_scratch

WORD = 4  # bytes
STAGED_BYTES = host.L2_BYTES // 2  # limits the rows of an item, which every panel reads again


class IntegerBlocking(NamedTuple):
    batch: int
    rows: int
    panels: int
    mr: int  # every block of rows starts at a multiple of it
    row_blocks: int
    column_blocks: int
    rows_outermost: int
    items: int


def plan_blocking(
    call: Call, shape: tuple[int, int, int], *, mr: int, nr: int, words: int, most_rows: int
) -> IntegerBlocking:
    """`shape` is the batch, rows and columns of the result. A staged row has `words` words."""
    batch, rows, columns = shape
    tiles, panels = ceil_div(rows, mr), ceil_div(columns, nr)
    most_tiles = min(max(STAGED_BYTES // max(words * WORD * mr, 1), 1), most_rows // mr)
    # Dividing the rows fetches the panels again, and dividing the columns stages the rows again.
    row_blocks, column_blocks = finer_blocks(
        (ceil_div(tiles, most_tiles), 1),
        (tiles, panels),
        aspect=2 * rows / columns,
        products=batch,
        threads=call.threads,
        items_a_thread=ITEMS_A_THREAD,
    )
    items = batch * row_blocks * column_blocks
    return IntegerBlocking(batch, rows, panels, mr, row_blocks, column_blocks, int(rows > columns), items)


def plan_staging(call: Call, blocking: IntegerBlocking, words: int) -> tuple[Buffer, int]:
    """Returns each thread's scratch for staged rows, and their stride, which has room for a vector past the words."""
    line = host.CACHE_LINE // WORD
    row_stride = (ceil_div(words, line) + 1 | 1) * line  # an odd number of lines spreads the rows over the cache
    rows = ceil_div(blocking.rows, blocking.mr * blocking.row_blocks) * blocking.mr
    return thread_scratch(call, rows * row_stride, np.int32), row_stride


@inlined
def extent_of(item: int, b: IntegerBlocking) -> tuple[int, int, int, int, int]:
    """Returns an item's entry of the batch, its first row, its number of rows, and the start and stop of its panels."""
    entry, row_block, column_block = locate(item, b.batch, b.row_blocks, b.column_blocks, b.rows_outermost)
    top, rows = share_of_rows(b.rows, b.mr, b.row_blocks, row_block)
    first, stop = share(b.panels, b.column_blocks, column_block)
    return entry, top, rows, first, stop


@inlined
def prefetch_stride(rows: int, mr: int, nr: int) -> int:
    """Returns the `ahead_stride` with which `rows` rows fetch one block of a panel while they multiply another.

    It is limited so that no cache line is skipped.
    """
    return min(UNROLL * mr * nr * WORD // rows + 1, nr * WORD)
