"""How threads share a step: each item takes an even share of the rows or panels, and each thread has its scratch."""

import numpy as np
import numpy.typing as npt

from opframe.runtime.call import Call
from opframe.schema.size import ceil_div

from ..native import host
from ..native.frontend import inlined
from ..native.tasks import Buffer

ITEMS_A_THREAD = 4  # with several items each, threads that run at different speeds still end together


@inlined
def share(total: int, shares: int, index: int) -> tuple[int, int]:
    """Returns the start and the stop of one of `shares` even parts of `range(total)`.

    The three parts of 10 are (0, 3), (3, 6) and (6, 10).
    """
    each, rest = total // shares, total % shares
    return each * index + rest * index // shares, each * (index + 1) + rest * (index + 1) // shares


@inlined
def share_of_rows(rows: int, mr: int, shares: int, index: int) -> tuple[int, int]:
    """Returns the first row and the number of rows of one part, where parts are made of whole tiles of `mr` rows."""
    first, stop = share(ceil_div(rows, mr), shares, index)
    return first * mr, min(stop * mr, rows) - first * mr


@inlined
def locate(item: int, batch: int, row_blocks: int, column_blocks: int, rows_outermost: int) -> tuple[int, int, int]:
    """Returns an item's entry of the batch, its block of rows and its block of columns."""
    if rows_outermost:
        row_block, rest = divmod(item, batch * column_blocks)
    else:
        rest, row_block = divmod(item, row_blocks)
    entry, column_block = divmod(rest, column_blocks)
    return entry, row_block, column_block


def finer_blocks(
    blocks: tuple[int, int], most: tuple[int, int], *, aspect: float, products: int, threads: int, items_a_thread: int
) -> tuple[int, int]:
    """Raises the numbers of blocks of rows and of columns, up to `most`, until every thread has enough items.

    Each of the `products` products has an item for each pair of blocks. Dividing the rows makes the threads read the
    right operand again, and dividing the columns the left one. The two cost the same when there are `aspect` blocks of
    rows for each block of columns, so the division keeps near that ratio.
    """
    down, across = blocks
    while threads > 1:
        items = products * down * across
        if items >= items_a_thread * threads and (items % threads == 0 or items > 4 * ITEMS_A_THREAD * threads):
            break
        if down < most[0] and (aspect * across > down or across == most[1]):
            down += 1
        elif across < most[1]:
            across += 1
        else:
            break
    return down, across


def thread_scratch(call: Call, size: int, dtype: npt.DTypeLike) -> Buffer:
    """Asks for `size` elements for each thread, in whole cache lines so that no two threads write to one."""
    size += -size % (host.CACHE_LINE // np.dtype(dtype).itemsize)
    return Buffer(call.workspace(call.threads * size, dtype), dtype, per_thread=size)
