"""Chooses MC, NC and KC: how a product is divided into items for the threads, and blocks for the caches."""

import math
from typing import Literal

from opframe.schema.size import ceil_div

from ..native import host
from . import microkernel
from .description import Product, along, count, k_runs
from .grids import merged
from .macrokernel import MOST_MC, Blocking
from .panels import MOST_KC, MR
from .sharing import ITEMS_A_THREAD, finer_blocks

PANEL_BYTES = 48 << 10  # limits KC x NR; a larger block streams from L2 and leaves no room for the rows
OWN_PANEL_BYTES = 24 << 10  # limits KC x NR where each item packs its own panels, which leaves room for more rows
LEFT_BYTES = host.L2_BYTES * 3 // 8  # limits MC x KC, which every panel reads again
RESULT_BYTES = host.L2_BYTES // 4  # limits MC x NC, which every block of K reads again
USUAL_MC = 108  # so many rows take long enough over one panel to hide the fetch of the next
STREAM_BYTES = 48 << 10  # limits the rows and results of an item in a product that `_streams`
MOST_STREAM_MC, LEAST_STREAM_BLOCKS = 240, 4


def _even_size(total: int, most: int) -> int:
    """Returns the size of the fewest equal blocks that cover `total`, none of them larger than `most`."""
    return ceil_div(total, max(ceil_div(total, most), 1))


def _kc(product: Product, packed: bool, parts: int = 1) -> tuple[int, int]:
    """Returns KC as a number of runs and their length. A block of K is some whole runs, or a piece of one."""
    starts, length, _ = k_runs(product)
    row_bytes = product.registers.usual_vectors * product.registers.bytes
    most = min(max((PANEL_BYTES if packed else OWN_PANEL_BYTES) // row_bytes, 128), MOST_KC)
    length = max(ceil_div(length, parts), 1)
    if length > most:
        return 1, _even_size(length, most)
    return _even_size(len(starts), most // length), length


def _rows_outermost(product: Product) -> bool:
    """Whether each thread should take its own rows through all the panels, because the rows are the larger side."""
    row_stride = merged(along(product.rows, "result"))[-1][1]
    side_by_side = all(axis.size == 1 or axis.result < row_stride for axis in product.batch)
    return side_by_side and count(product.rows) > product.width


def _streams(product: Product) -> bool:
    """Whether the panels stay in the caches, while the rows and their results come and go."""
    small = product.packed_size * product.dtype.itemsize <= 2 * host.L2_BYTES
    return small and _rows_outermost(product) and not product.is_staged


def _row_bytes(product: Product, array: Literal["left", "result"]) -> int:
    return merged(along(product.rows, array))[-1][1] * product.dtype.itemsize


def most_mc(product: Product, packed: bool) -> int:
    fitting = LEFT_BYTES // (math.prod(_kc(product, packed)) * product.dtype.itemsize)
    most = USUAL_MC if packed else MOST_MC
    if packed and _streams(product):
        row_bytes = _row_bytes(product, "left") + _row_bytes(product, "result")
        most = min(max(STREAM_BYTES // max(row_bytes, 1), USUAL_MC), MOST_STREAM_MC)
    return max(min(fitting, most), 3 * microkernel.MOST_MR)


def _stream_stride(product: Product) -> int:
    """Returns the bytes to prefetch in each iteration of the microkernel, so that work on a row fetches a new one."""
    passes = count(product.batch) * float((1 / product.panels[:, MR]).sum())
    iterations = passes * max(count(product.k) // microkernel.UNROLL, 1)
    return min(int(_row_bytes(product, "left") / iterations) + 1, microkernel.AHEAD_BYTES)


def blocking_of(product: Product, threads: int, packed: bool, parts: int) -> Blocking:
    """`packed` says whether the right operand is packed ahead, and `parts` is the number of parts of a split K."""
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
    row_blocks, column_blocks = finer_blocks(
        (row_blocks, column_blocks),
        (tiles, panels),
        aspect=rows / (row_weight * width),
        products=parts * batch,
        threads=threads,
        items_a_thread=ITEMS_A_THREAD if packed else 1,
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
