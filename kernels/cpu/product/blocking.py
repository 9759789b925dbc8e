"""Chooses MC, NC and KC: how a product is divided into items for the threads, and blocks for the caches."""

import math

from opframe.schema.size import ceil_div

from ..native import host
from . import microkernel
from .description import Product, along, count, k_runs
from .grids import merged
from .macrokernel import MOST_KC, MOST_MC, Blocking
from .panels import MR

PANEL_BYTES = 48 << 10  # of KC x NR; a larger block streams from L2 and leaves the rows no room
OWN_PANEL_BYTES = 24 << 10  # the same when it is packed on the way, for more rows
LEFT_BYTES = host.L2_BYTES * 3 // 8  # of MC x KC, which every panel reads again
RESULT_BYTES = host.L2_BYTES // 4  # of MC x NC, which every block of K reads again
USUAL_MC = 108  # enough passes over a panel to hide fetching the next
STREAM_BYTES = 48 << 10  # the rows and results of an item, when the panels stay in the caches
MOST_STREAM_MC, LEAST_STREAM_BLOCKS = 240, 4
ITEMS_A_THREAD = 4


def even_share(total: int, most: int) -> int:
    """The size of the fewest equal shares of `total` that are no larger than `most`."""
    return ceil_div(total, max(ceil_div(total, most), 1))


def _kc(product: Product, packed: bool, parts: int = 1) -> tuple[int, int]:
    """A block of K is some whole runs, or a piece of one. This gives their number and their length."""
    starts, length, _ = k_runs(product)
    row_bytes = product.registers.usual_vectors * product.registers.bytes
    most = min(max((PANEL_BYTES if packed else OWN_PANEL_BYTES) // row_bytes, 128), MOST_KC)
    length = max(ceil_div(length, parts), 1)
    if length > most:
        return 1, even_share(length, most)
    return even_share(len(starts), most // length), length


def _rows_outermost(product: Product) -> bool:
    """Whether threads should share out the rows, of which there are more, and each read all panels."""
    row_stride = merged(along(product.rows, "result"))[-1][1]
    side_by_side = all(axis.size == 1 or axis.result < row_stride for axis in product.batch)
    return side_by_side and count(product.rows) > product.width


def _streams(product: Product) -> bool:
    """Whether the panels stay in the caches, while the rows and their results come and go."""
    small = product.packed_size * product.dtype.itemsize <= 2 * host.L2_BYTES
    return small and _rows_outermost(product) and not product.is_staged


def _row_bytes(product: Product, array: str) -> int:
    return merged(along(product.rows, array))[-1][1] * product.dtype.itemsize


def most_mc(product: Product, packed: bool) -> int:
    fitting = LEFT_BYTES // (math.prod(_kc(product, packed)) * product.dtype.itemsize)
    most = USUAL_MC if packed else MOST_MC
    if packed and _streams(product):
        row_bytes = _row_bytes(product, "left") + _row_bytes(product, "result")
        most = min(max(STREAM_BYTES // max(row_bytes, 1), USUAL_MC), MOST_STREAM_MC)
    return max(min(fitting, most), 3 * microkernel.MOST_MR)


def _stream_stride(product: Product) -> int:
    """The bytes to prefetch in each turn of the inner loop, so that one row's work fetches another."""
    passes = count(product.batch) * float((1 / product.panels[:, MR]).sum())
    turns = passes * max(count(product.k) // microkernel.UNROLL, 1)
    return min(int(_row_bytes(product, "left") / turns) + 1, microkernel.AHEAD_BYTES)


def finer_blocks(
    blocks: tuple[int, int], most: tuple[int, int], aspect: float, products: int, threads: int, each: int
) -> tuple[int, int]:
    """Adds blocks of rows and of columns until every thread gets `each` items or more of the `products` products.

    Dividing the rows makes the threads read the right operand again, and dividing the columns the left one. The two
    cost the same when there are `aspect` blocks of rows for each block of columns, so the division keeps near that.
    """
    down, across = blocks
    while threads > 1:
        items = products * down * across
        if items >= each * threads and (items % threads == 0 or items > 4 * ITEMS_A_THREAD * threads):
            break
        if down < most[0] and (aspect * across > down or across == most[1]):
            down += 1
        elif across < most[1]:
            across += 1
        else:
            break
    return down, across


def blocking_of(product: Product, threads: int, packed: bool, parts: int) -> Blocking:
    itemsize = product.dtype.itemsize
    batch, rows, k = count(product.batch), count(product.rows), count(product.k)
    panels, width = len(product.panels), product.width
    mr = int(product.panels[0, MR])
    tiles = ceil_div(rows, mr)
    block_runs, block_length = _kc(product, packed, parts)
    row_blocks, column_blocks = ceil_div(tiles, most_mc(product, packed) // mr), 1
    if block_runs * block_length * parts < k:
        column_blocks = min(ceil_div(rows * width * itemsize, row_blocks * RESULT_BYTES), panels)

    # To pack or stage an operand again costs about three times as much as to read it again.
    row_weight = (1 if packed else 3) / (3 if product.is_staged else 1)
    aspect, each = rows / (row_weight * width), ITEMS_A_THREAD if packed else 1
    row_blocks, column_blocks = finer_blocks(
        (row_blocks, column_blocks), (tiles, panels), aspect, parts * batch, threads, each
    )
    streams = packed and column_blocks == 1 and row_blocks >= LEAST_STREAM_BLOCKS and _streams(product)
    return Blocking(
        batch=batch,
        row_blocks=row_blocks,
        column_blocks=column_blocks,
        rows_outermost=int(_rows_outermost(product)),
        mr=mr,
        part_length=ceil_div(k_runs(product)[1], parts),
        block_runs=block_runs,
        block_length=block_length,
        packed=int(packed),
        itemsize=itemsize,
        prefetches_result=int(batch * rows * width * itemsize > host.L2_BYTES),
        stream_stride=_stream_stride(product) if streams else 0,
    )
