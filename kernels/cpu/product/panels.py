"""Packing, which copies the right operand into panels, and staging, which copies a transposed left operand."""

import functools
from typing import NamedTuple

import numpy as np

from opframe.schema.size import ceil_div
from opframe.schema.tensor import DType

from ..native.frontend import inlined
from ..native.host import CACHE_LINE
from ..native.simd import load, load_first, local, opaque, prefetch, shuffler, store, zeros
from ..native.tasks import Step, task
from ..native.values import Pointer
from .grids import OFFSET_LANES, list_offsets, offset_at
from .microkernel import STAGED_ROWS, Registers, Update, invoke, strip_routine

# A panel table has a row of these words for each panel. COLUMNS is how many of its NR columns the result has. A packed
# panel is K rows of NR elements. Only the last panel can have NR > COLUMNS, so each starts at `FIRST_COLUMN * K`.
FIRST_COLUMN, COLUMNS, NR, MR, ROUTINE, PANEL_WORDS = range(6)
MOST_KC = 1024  # the offsets of so many rows of the right operand lie on the stack
KC_ROOM = MOST_KC + OFFSET_LANES
STAGED_LANES = 8  # a vector of so many lanes holds STAGED_ROWS
ROWS_AT_ONCE = 8  # so many rows are read side by side, which is few enough for the hardware's prefetchers
ROWS_AHEAD = 2 * ROWS_AT_ONCE


@functools.lru_cache(maxsize=256)
def panel_table(registers: Registers, dtype: DType, columns: int, update: Update) -> np.ndarray:
    """Divides `columns` into panels.

    A panel of one vector makes a slow tile, so a last lone vector is joined with the panel before it. Where the usual
    and the widest panel both have 3 vectors, 7 vectors become panels of 3, 2 and 2.
    """
    lanes, usual = registers.lanes(dtype), registers.usual_vectors
    # Every width is compiled now, so that no other size compiles anything.
    routines = np.array([strip_routine(registers, dtype, v, update) for v in range(registers.most_vectors + 1)])
    full, rest = divmod(ceil_div(columns, lanes), usual)
    tail = [rest] if rest else []
    if rest == 1 and full:
        full, tail = full - 1, [usual + 1] if usual < registers.most_vectors else [usual - 1, 2]
    vectors = np.array([usual] * full + tail, np.int64)
    first = (np.cumsum(vectors) - vectors) * lanes
    held = np.minimum(vectors * lanes, columns - first)
    mrs = np.array([registers.mr(v + 1) for v in range(registers.most_vectors)])[vectors - 1]
    return np.stack([first, held, vectors * lanes, mrs, routines[vectors * (held >= lanes)]], axis=1)


class RightOperand(NamedTuple):
    """Where the elements of a right operand are, and how it is divided into panels."""

    batch: Pointer  # a grid
    rows: Pointer  # a grid of K
    k: int
    column_stride: int
    panels: Pointer  # a panel table
    panel_count: int
    width: int  # the sum of the panels' NR
    packing_routine: int


class PackingBlock(NamedTuple):
    """The arguments of a packing routine. Element (k, n) of the block is `source[rows[k] + n * column_stride]`."""

    source: Pointer
    rows: Pointer
    kc: int
    column_stride: int
    panels: Pointer
    packed: Pointer  # where the first panel of the range goes
    packed_k: int  # how many rows each panel at `packed` has; this block may be only some of them


class StagingBlock(NamedTuple):
    """The arguments of a staging routine. Element (r, k) of the block is `source[r + k * k_stride]`.

    It is copied to `staged[r // STAGED_ROWS * group_stride + k * STAGED_ROWS + r % STAGED_ROWS]`, with r counted from
    the first row of the range. So each group of STAGED_ROWS rows is interleaved, as a micro-panel of A is in BLIS.
    """

    source: Pointer
    k_stride: int
    kc: int
    staged: Pointer
    group_stride: int


@inlined
def staged_group_stride(kc: int) -> int:
    """A group has room for a vector past its end, which the last store of a staging routine needs."""
    return kc * STAGED_ROWS + STAGED_LANES


@functools.cache
def packing_routine(registers: Registers, dtype: DType) -> int:
    """Returns the address of the routine that packs a range of panels. Either columns or rows must be adjacent."""
    lanes, line = registers.lanes(dtype), CACHE_LINE // dtype.itemsize
    # Shuffles are cheap within 16 bytes, so a vector transposes several small squares side by side.
    side, span = 16 // dtype.itemsize, min(lanes, 32 // dtype.itemsize)
    rounds, halves = side.bit_length() - 1, span // side
    zipped_lanes = [i // side * side + i % side // 2 + i % 2 * span for i in range(span)]
    zip_low, zip_high = shuffler(zipped_lanes), shuffler([lane + side // 2 for lane in zipped_lanes])
    join = shuffler(range(span))

    @inlined
    def copy_rows(count: int, top: int, begin: int, end: int, b: PackingBlock) -> None:
        rows = local(b.source, ROWS_AT_ONCE)
        for i in range(count):
            rows[i] = opaque(b.source + b.rows[top + i])
        ahead = b.rows[min(top + ROWS_AHEAD, b.kc - 1)] - b.rows[top]
        origin = b.panels[begin * PANEL_WORDS + FIRST_COLUMN]
        for index in range(begin, end):
            panel = b.panels + index * PANEL_WORDS
            first, columns, width = panel[FIRST_COLUMN], panel[COLUMNS], panel[NR]
            packed = b.packed + ((first - origin) * b.packed_k + top * width)
            if columns < lanes:
                for i in range(count):
                    store(packed + i * lanes, load_first(rows[i], columns, lanes))
                continue
            at = 0
            while at < width:
                column = first + min(at, columns - lanes)
                for i in range(count):
                    store(packed + (i * width + at), load(rows[i] + column, lanes))
                if (first + at) % line == 0:
                    later = opaque(column + ahead)
                    for i in range(count):
                        prefetch(rows[i] + later)
                at = opaque(at + lanes)

    @inlined
    def transpose_squares(sources: Pointer, k: int, target: Pointer, width: int) -> None:
        square, zipped = local(zeros(target, span), side), local(zeros(target, span), side)
        for i in range(side):
            square[i] = join(load(sources[i] + k, side), load(sources[i + (halves - 1) * side] + k, side))
        for _ in range(rounds):
            for i in range(side // 2):
                zipped[2 * i] = zip_low(square[i], square[i + side // 2])
                zipped[2 * i + 1] = zip_high(square[i], square[i + side // 2])
            for i in range(side):
                square[i] = zipped[i]
        for i in range(side):
            store(target + i * width, square[i])

    @inlined
    def transpose_columns(sources: Pointer, kc: int, target: Pointer, width: int, ahead: int) -> None:
        k = 0
        while k + side <= kc:
            if k % line == 0:
                later = opaque(k + ahead)
                for i in range(span):
                    prefetch(sources[i] + later)
            transpose_squares(sources, k, target, width)
            k, target = opaque(k + side), target + side * width
        for rest in range(kc - k):
            for i in range(span):
                target[rest * width + i] = sources[i][k + rest]

    @task
    def pack(begin: int, end: int, b: PackingBlock) -> None:
        if b.column_stride == 1:
            whole = b.kc - b.kc % ROWS_AT_ONCE
            for top in range(0, whole, ROWS_AT_ONCE):
                copy_rows(ROWS_AT_ONCE, top, begin, end, b)
            for top in range(whole, b.kc):
                copy_rows(1, top, begin, end, b)
            return
        sources = local(b.source, span)
        origin = b.panels[begin * PANEL_WORDS + FIRST_COLUMN]
        for index in range(begin, end):
            panel = b.panels + index * PANEL_WORDS
            columns, width = panel[COLUMNS], panel[NR]
            packed = b.packed + (panel[FIRST_COLUMN] - origin) * b.packed_k
            for at in range(0, width, span):
                column = at if at + lanes < width or columns < lanes else at - width + columns
                for i in range(span):
                    place = panel[FIRST_COLUMN] + min(column + i, columns - 1)
                    sources[i] = opaque(b.source + (b.rows[0] + place * b.column_stride))
                transpose_columns(sources, b.kc, packed + at, width, span * b.column_stride)

    data, table = np.empty(0, dtype), np.empty(0, np.int64)
    return Step(
        pack, 0, PackingBlock(source=data, rows=table, kc=0, column_stride=0, panels=table, packed=data, packed_k=0)
    ).entry


@functools.cache
def staging_routine(dtype: DType) -> int:
    """Returns the address of the routine that stages a range of the rows of a `StagingBlock`."""

    @task
    def stage(begin: int, end: int, s: StagingBlock) -> None:
        for top in range(0, s.kc, ROWS_AT_ONCE):
            bottom = min(top + ROWS_AT_ONCE, s.kc)
            group = s.staged
            for row in range(begin, end, STAGED_ROWS):
                # The lanes past STAGED_ROWS are overwritten by the next store.
                if row + STAGED_LANES <= end and bottom - top == ROWS_AT_ONCE:
                    for i in range(ROWS_AT_ONCE):
                        source = s.source + (row + (top + i) * s.k_stride)
                        prefetch(source + ROWS_AHEAD * s.k_stride)
                        store(group + (top + i) * STAGED_ROWS, load(source, STAGED_LANES))
                else:
                    for k in range(top, bottom):
                        store(
                            group + k * STAGED_ROWS,
                            load_first(s.source + (row + k * s.k_stride), end - row, STAGED_LANES),
                        )
                group += s.group_stride

    data = np.empty(0, dtype)
    return Step(stage, 0, StagingBlock(source=data, k_stride=0, kc=0, staged=data, group_stride=0)).entry


@inlined
def packed_row(matrix: Pointer, right: RightOperand, index: int, k: int) -> Pointer:
    """Returns the address of row `k` of a packed panel. Past the last panel lies the start of the next matrix."""
    if index == right.panel_count:
        return matrix + right.width * right.k
    panel = right.panels + index * PANEL_WORDS
    return matrix + (panel[FIRST_COLUMN] * right.k + k * panel[NR])


@inlined
def pack_block(
    source: Pointer, right: RightOperand, first_k: int, kc: int, begin: int, end: int, packed: Pointer, packed_k: int
) -> None:
    """Packs `kc` rows of the panels from `begin` to `end`, each of which has `packed_k` rows at `packed`."""
    rows = local(np.int64, KC_ROOM)
    list_offsets(right.rows, first_k, kc if right.column_stride == 1 else 1, rows)
    block = PackingBlock(source, rows, kc, right.column_stride, right.panels, packed, packed_k)
    invoke(right.packing_routine, begin, end, block)


@task
def pack_panels(
    begin: int, end: int, source: Pointer, packed: Pointer, right: RightOperand, kc: int, panels_at_once: int
) -> None:
    """Packs a whole right operand ahead of its product. An item is `kc` rows of some panels of one matrix."""
    down, across = ceil_div(right.k, kc), ceil_div(right.panel_count, panels_at_once)
    for item in range(begin, end):
        top, first, entry = item % down * kc, item // down % across * panels_at_once, item // (down * across)
        matrix, panels = source + offset_at(right.batch, entry), packed + entry * right.width * right.k
        for index in range(first, min(first + panels_at_once, right.panel_count)):
            target = packed_row(panels, right, index, top)
            pack_block(matrix, right, top, min(kc, right.k - top), index, index + 1, target, right.k)
