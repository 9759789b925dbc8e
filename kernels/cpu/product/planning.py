"""Plans a product of two strided operands: what MatMul, FC and the convolutions all are.

    result[batch, row, column] = sum over depth of left[batch, row, depth] * right[batch, depth, column]

Batch, rows and depth may each be several axes, so a convolution's windows need no column buffer. The
order of every sum follows from the shapes alone; the threads only decide who computes which element.
"""

import math
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

import numpy as np

from opframe.runtime.call import Call, Epilogue, Round, planning_round
from opframe.schema.size import Dim, ceil_div

from ..loops.epilogues import rule_table
from ..native import host
from ..native.tasks import Buffer, Step
from ..native.threads import Program
from . import blocks, microkernel
from .blocks import Cut
from .grids import grid, merged
from .microkernel import STAGED_ROWS, Registers
from .panels import HEIGHT, STAGED_LANES, WIDTH, packing_routine, panel_table, staging_routine

T = TypeVar("T")

PANEL_BYTES = 48 << 10  # of one block of a panel; a larger one streams from L2 and leaves the rows no room
OWN_PANEL_BYTES = 24 << 10  # the same when it is packed on the way, for more rows
LEFT_BYTES = host.L2_BYTES * 3 // 8  # the rows of an item, which every panel reads again
RESULT_BYTES = host.L2_BYTES // 4  # the result of an item, which every block of the depth reads again
USUAL_ROWS = 96  # enough passes over a panel to hide fetching the next
STREAM_BYTES = 48 << 10  # the rows and results of an item, when the panels stay in the caches
MOST_STREAM_ROWS, LEAST_STREAM_BLOCKS = 240, 4
ITEMS_A_THREAD = 4
PARALLEL_ITEMS = 32  # a long sum with a small result is cut into parts until there are this many items
LEAST_PART = 512


class Axis(NamedTuple):
    """An axis of a product, with its stride in each array that has it."""

    size: int
    left: int = 0
    right: int = 0
    result: int = 0
    bias: int = 0


def along(axes: Sequence[Axis], array: str) -> list[tuple[int, int]]:
    return [(axis.size, getattr(axis, array)) for axis in axes]


def count(axes: Sequence[Axis]) -> int:
    total = 1
    for axis in axes:
        total *= axis.size
    return total


def _even_share(total: int, most: int) -> int:
    """The size of the fewest equal shares of `total` that are no larger than `most`."""
    return ceil_div(total, max(ceil_div(total, most), 1))


_panels = lru_cache(maxsize=256)(panel_table)


@lru_cache(maxsize=256)
def _widths(registers: Registers, dtype: np.dtype[Any], columns: int) -> tuple[int, int]:
    """Of all the panels together, and of the widest."""
    widths = _panels(registers, dtype, columns)[:, WIDTH].tolist()
    return sum(widths), max(widths, default=0)


@dataclass(frozen=True)
class Product:
    """Columns are adjacent in the result and the bias. In the right operand they, or else the depth, are."""

    dtype: np.dtype[Any]
    batch: tuple[Axis, ...]
    rows: tuple[Axis, ...]
    depth: tuple[Axis, ...]
    columns: Axis
    true_rows: Dim | None = None  # if `rows` are only the most that a class of sizes has
    registers: Registers = field(default_factory=lambda: microkernel.REGISTERS)

    @property
    def row_count(self) -> Dim:
        return count(self.rows) if self.true_rows is None else self.true_rows

    @property
    def panels(self) -> np.ndarray:
        return _panels(self.registers, self.dtype, self.columns.size)

    @property
    def width(self) -> int:
        return _widths(self.registers, self.dtype, self.columns.size)[0]

    @property
    def matrices(self) -> list[Axis]:
        """The batch axes that the right operand is not broadcast along."""
        return [axis for axis in self.batch if axis.right]

    @property
    def packed_size(self) -> int:
        return count(self.matrices) * count(self.depth) * self.width

    @property
    def is_empty(self) -> bool:
        return count([*self.batch, *self.rows, self.columns]) == 0

    def right(self, batch: Sequence[tuple[int, int]]) -> blocks.Right:
        return blocks.Right(
            grid(batch),
            grid(along(self.depth, "right")),
            count(self.depth),
            self.columns.right if self.columns.size > 1 and count(self.depth) else 1,
            self.panels,
            len(self.panels),
            self.width,
            packing_routine(self.registers, self.dtype),
        )


def first_of(call: Call, methods: Sequence[Callable[[Call], T]]) -> T:
    """What the first method plans. The others are compiled too, as another batch size may prefer one."""
    for method in methods[1:] if planning_round.get() is not Round.LATER else ():
        method(replace(call, _extras=[]))
    return methods[0](call)


def product_steps(
    call: Call,
    product: Product,
    left: Buffer,
    right: Buffer,
    result: Buffer,
    bias: Buffer | None = None,
    epilogue: Epilogue | None = None,
) -> list[Step]:
    """The right operand is packed once if it is a constant or reused input, else ahead or on the way, as is cheaper."""
    if product.is_empty:
        return []
    dtype, size = product.dtype, product.packed_size
    steps = []
    if packed := size > 0 and call._is_worth_packing(right.slot):
        weights = replace(product, batch=tuple(product.matrices), rows=(), true_rows=None)
        pack = _packing(weights, right.offset, call.threads)
        layout = (
            right.offset,
            product.columns,
            *map(tuple, (along(product.matrices, "right"), along(product.depth, "right"))),
        )
        right = Buffer(call.packed([right.slot], size, dtype, pack, layout), dtype)
    else:
        uses = count([*product.batch, *product.rows]) // count(product.matrices)
        if planning_round.get() is not Round.LATER:
            pack_step(product, right, right)  # compiled even if unused, as another batch size may use it
        if packed := size > 0 and uses > 2 * _most_rows(product, packed=False):
            panels = Buffer(call.workspace(size, dtype), dtype)
            ahead, right = pack_step(product, right, panels), panels
            steps.append(ahead)
    return [*steps, multiply_step(call, product, (left, right, result), bias, epilogue, packed=packed)]


@lru_cache(maxsize=256)
def _packing(product: Product, offset: int, threads: int) -> Program:
    return Program([pack_step(product, Buffer(0, product.dtype, offset), Buffer(1, product.dtype))], threads)


def long_product_steps(call: Call, product: Product, left: Buffer, right: Buffer, result: Buffer) -> list[Step]:
    """For a depth that is one run, and may be far larger than the result, which must be dense."""
    if product.is_empty:
        return []
    dtype, depth = product.dtype, count(product.depth)
    size = count([*product.batch, *product.rows, product.columns])
    items = max(count(product.batch), size * dtype.itemsize // RESULT_BYTES)
    wanted = max(min(PARALLEL_ITEMS // items, depth // LEAST_PART), 1)
    parts = 1 << wanted.bit_length() - 1
    partial = Buffer(call.workspace(parts * size, dtype), dtype) if parts > 1 else result
    multiply = multiply_step(call, product, (left, right, partial), packed=False, parts=parts)
    items = ceil_div(size, blocks.SUM_LANES) if parts > 1 else 0
    return [multiply, Step(blocks.sum_parts, items, partial, result, parts, size, bytes=parts * size * dtype.itemsize)]


def pack_step(product: Product, source: Buffer, packed: Buffer) -> Step:
    right = product.right(along(product.matrices, "right"))
    tall, wide = (64, 16) if right.column_step == 1 else (blocks.MOST_DEPTH, 1)
    items = count(product.matrices) * ceil_div(right.depth, tall) * ceil_div(right.panel_count, wide)
    moved = 3 * product.packed_size * product.dtype.itemsize
    return Step(blocks.pack_panels, items, source, packed, right, tall, wide, bytes=moved)


@lru_cache(maxsize=8)
def depth_runs(product: Product) -> tuple[np.ndarray, int, int]:
    """The depth of a left row: where its runs start, their length, and the step within one.

    A step other than 1 means that the left operand is transposed, and is staged block by block.
    """
    *outer, (length, step) = merged(along(product.depth, "left"))
    if step != 1 and (outer or merged(along(product.rows, "left")) != [(count(product.rows), 1)]):
        outer, length, step = [*outer, (length, step)], 1, 1
    starts = np.zeros(1, np.int64)
    for size, stride in outer:
        starts = np.add.outer(starts, np.arange(size) * stride).ravel()
    return starts, length, step


def _depth_block(product: Product, packed: bool, parts: int = 1) -> tuple[int, int]:
    """Some whole runs, or a piece of one: how many, and how long."""
    starts, length, _ = depth_runs(product)
    row_bytes = product.registers.usual_vectors * product.registers.bytes
    most = min(max((PANEL_BYTES if packed else OWN_PANEL_BYTES) // row_bytes, 128), blocks.MOST_DEPTH)
    length = max(ceil_div(length, parts), 1)
    if length > most:
        return 1, _even_share(length, most)
    return _even_share(len(starts), most // length), length


def _rows_outermost(product: Product) -> bool:
    """Whether threads should share out the rows, of which there are more, and each read all panels."""
    row_pitch = merged(along(product.rows, "result"))[-1][1]
    side_by_side = all(axis.size == 1 or axis.result < row_pitch for axis in product.batch)
    return side_by_side and count(product.rows) > product.width


def _streams(product: Product) -> bool:
    """Whether the panels stay in the caches, while the rows and their results come and go."""
    small = product.packed_size * product.dtype.itemsize <= 2 * host.L2_BYTES
    return small and _rows_outermost(product) and depth_runs(product)[2] == 1


def _row_bytes(product: Product, array: str) -> int:
    return merged(along(product.rows, array))[-1][1] * product.dtype.itemsize


def _most_rows(product: Product, packed: bool) -> int:
    fitting = LEFT_BYTES // (math.prod(_depth_block(product, packed)) * product.dtype.itemsize)
    most = USUAL_ROWS if packed else blocks.MOST_ROWS
    if packed and _streams(product):
        row_bytes = _row_bytes(product, "left") + _row_bytes(product, "result")
        most = min(max(STREAM_BYTES // max(row_bytes, 1), USUAL_ROWS), MOST_STREAM_ROWS)
    return max(min(fitting, most), 3 * microkernel.MOST_HEIGHT)


def _stream_step(product: Product) -> int:
    """The bytes to prefetch in each turn of the inner loop, so that one row's work fetches another."""
    passes = count(product.batch) * float((1 / product.panels[:, HEIGHT]).sum())
    turns = passes * max(count(product.depth) // microkernel.UNROLL, 1)
    return min(int(_row_bytes(product, "left") / turns) + 1, microkernel.AHEAD_BYTES)


def finer_blocks(
    blocks: tuple[int, int], most: tuple[int, int], tallness: float, products: int, threads: int, each: int
) -> tuple[int, int]:
    """Blocks of rows and of columns, enough that `products` products give every thread `each` items or more.

    `tallness` is the cost of the uncut rows over that of the uncut columns; the dearer side of a block is cut.
    """
    down, across = blocks
    while threads > 1:
        items = products * down * across
        if items >= each * threads and (items % threads == 0 or items > 4 * ITEMS_A_THREAD * threads):
            break
        if down < most[0] and (tallness * across > down or across == most[1]):
            down += 1
        elif across < most[1]:
            across += 1
        else:
            break
    return down, across


def _cut(product: Product, threads: int, packed: bool, staged: bool, parts: int) -> Cut:
    itemsize = product.dtype.itemsize
    batch, rows, depth = count(product.batch), count(product.rows), count(product.depth)
    panels, width = len(product.panels), product.width
    height = int(product.panels[0, HEIGHT])
    tiles = ceil_div(rows, height)
    block_runs, block_length = _depth_block(product, packed, parts)
    row_blocks, column_blocks = ceil_div(tiles, _most_rows(product, packed) // height), 1
    if block_runs * block_length * parts < depth:
        column_blocks = min(ceil_div(rows * width * itemsize, row_blocks * RESULT_BYTES), panels)

    # Cutting the rows packs or fetches the right operand again, and cutting the columns the left one.
    row_weight = (1 if packed else 3) / (3 if staged else 1)
    tallness, each = rows / (row_weight * width), ITEMS_A_THREAD if packed else 1
    row_blocks, column_blocks = finer_blocks(
        (row_blocks, column_blocks), (tiles, panels), tallness, parts * batch, threads, each
    )
    streams = packed and column_blocks == 1 and row_blocks >= LEAST_STREAM_BLOCKS and _streams(product)
    return Cut(
        batch,
        row_blocks,
        column_blocks,
        int(_rows_outermost(product)),
        height,
        ceil_div(depth_runs(product)[1], parts),
        block_runs,
        block_length,
        int(packed),
        itemsize,
        _stream_step(product) if streams else 0,
    )


@lru_cache(maxsize=256)
def _bounds(ends: bytes, dtype: np.dtype[Any]) -> np.ndarray:
    """They come as bytes, since 0.0 and -0.0 are equal keys."""
    with np.errstate(over="ignore"):  # a bound beyond float32 is no bound
        return np.array([*np.frombuffer(ends), -np.inf, np.inf], dtype)


def finishing(
    product: Product, operands: tuple[Buffer, Buffer, Buffer], bias: Buffer | None, epilogue: Epilogue
) -> tuple[tuple[Buffer, ...], blocks.Finish]:
    """The operands followed by bias and addend, for which the result stands in if absent, and their use."""
    dtype, result = product.dtype, operands[2]
    addend = result if epilogue.addend is None else Buffer(epilogue.addend, dtype, result.offset)
    bounds = _bounds(struct.pack("2d", epilogue.low, epilogue.high), dtype)
    rule = rule_table(epilogue.rule, dtype)
    biases = grid(along(product.batch, "bias"))
    finish = blocks.Finish(biases, int(bias is not None), int(epilogue.addend is not None), bounds, rule)
    return (*operands, bias or result, addend), finish


def multiply_step(
    call: Call,
    product: Product,
    operands: tuple[Buffer, Buffer, Buffer],
    bias: Buffer | None = None,
    epilogue: Epilogue | None = None,
    *,
    packed: bool,
    parts: int = 1,
) -> Step:
    """`operands` are left, right and result. A `packed` right operand holds its matrices' panels in order."""
    dtype, result = product.dtype, operands[2]
    arrays, finish = finishing(product, operands, bias, epilogue or Epilogue())
    starts, length, step = depth_runs(product)
    depth, outputs = count(product.depth), count([*product.batch, *product.rows, product.columns])
    staged = step != 1
    cut = _cut(product, call.threads, packed, staged, parts)

    def scratch(size: int) -> Buffer:
        size += -size % host.CACHE_LINE
        return Buffer(call.workspace(call.threads * size, dtype), dtype, per_thread=size) if size else result

    strips = ceil_div(count(product.rows) // cut.row_blocks + 2 * cut.height, STAGED_ROWS)
    strip_size = cut.block_length * STAGED_ROWS + STAGED_LANES
    widest = min(blocks.PANELS_AT_ONCE * _widths(product.registers, dtype, product.columns.size)[1], product.width)
    matrices = along(product.batch, "right")
    if packed:
        sizes = [axis.size if axis.right else 1 for axis in product.batch]
        matrices = [
            (axis.size, math.prod(sizes[i + 1 :]) * depth * product.width if axis.right else 0)
            for i, axis in enumerate(product.batch)
        ]
    return Step(
        blocks.multiply_blocks,
        parts * cut.batch * cut.row_blocks * cut.column_blocks,
        arrays,
        (scratch(staged * strips * strip_size), scratch((not packed) * cut.block_runs * cut.block_length * widest)),
        blocks.Left(
            grid(along(product.batch, "left")),
            grid(along(product.rows, "left")),
            starts,
            len(starts),
            length,
            step,
            staging_routine(dtype) * staged,
        ),
        product.right(matrices),
        blocks.Result(
            grid(along(product.batch, "result")), grid(along(product.rows, "result")), product.row_count, outputs
        ),
        finish,
        cut,
        flops=2 * outputs * depth,
        bytes=(outputs + product.packed_size) * dtype.itemsize,
    )
