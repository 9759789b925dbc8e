"""Packing: the right operand of a product as panels, and a transposed left operand as strips."""

import functools
from typing import Any, NamedTuple

import numpy as np

from opframe.schema.size import ceil_div

from ..native.frontend import inlined
from ..native.host import CACHE_LINE
from ..native.simd import load, load_first, local, opaque, prefetch, shuffler, store, zeros
from ..native.tasks import Step, task
from .microkernel import PLAIN, STAGED_ROWS, Registers, Update, strip_routine

# A panel table has a row of these words for each panel. A panel is K rows of NR elements, and
# every panel before it is full, so it starts at `FIRST_COLUMN * K`.
FIRST_COLUMN, COLUMNS, NR, MR, ROUTINE, PANEL_WORDS = range(6)
STAGED_LANES = 8  # a vector that holds STAGED_ROWS
ROWS_AT_ONCE = 8  # source rows read side by side: few enough streams for the caches and their prefetchers
ROWS_AHEAD = 2 * ROWS_AT_ONCE


def panel_table(registers: Registers, dtype: np.dtype[Any], columns: int, update: Update = PLAIN) -> np.ndarray:
    """Divides `columns` into panels. A lone vector makes a slow tile, so it joins the panel before it."""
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


class Block(NamedTuple):
    """Element (k, n) is `source[rows[k] + n * column_stride]`. The first panel asked for goes to `packed`."""

    source: Any
    rows: Any
    kc: int
    column_stride: int
    panels: Any
    packed: Any
    packed_k: int  # the rows of the panels at `packed`, of which this block may be a part


class Stage(NamedTuple):
    """Element (r, k) is `source[r + k * k_stride]`. Strips of STAGED_ROWS lie `strip_stride` apart, each k after k."""

    source: Any
    k_stride: int
    kc: int
    strips: Any
    strip_stride: int


@functools.cache
def packing_routine(registers: Registers, dtype: np.dtype[Any]) -> int:
    """Packs a range of the panels of a `Block`, whose columns or else whose rows are adjacent."""
    lanes, line = registers.lanes(dtype), CACHE_LINE // dtype.itemsize
    # Shuffles are cheap within 16 bytes, so a vector transposes several small squares side by side.
    side, span = 16 // dtype.itemsize, min(lanes, 32 // dtype.itemsize)
    rounds, halves = side.bit_length() - 1, span // side
    zipped_lanes = [i // side * side + i % side // 2 + i % 2 * span for i in range(span)]
    zip_low, zip_high = shuffler(zipped_lanes), shuffler([lane + side // 2 for lane in zipped_lanes])
    join = shuffler(range(span))

    @inlined
    def copy_rows(count: int, top: int, begin: int, end: int, b: Block) -> None:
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
    def transpose_squares(sources: Any, k: int, target: Any, width: int) -> None:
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
    def transpose_columns(sources: Any, kc: int, target: Any, width: int, ahead: int) -> None:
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
    def pack(begin: int, end: int, b: Block) -> None:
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
        pack, 0, Block(source=data, rows=table, kc=0, column_stride=0, panels=table, packed=data, packed_k=0)
    ).entry


@functools.cache
def staging_routine(dtype: np.dtype[Any]) -> int:
    """Copies a range of the rows of a `Stage`. Each strip needs STAGED_LANES elements of slack."""

    @task
    def stage(begin: int, end: int, s: Stage) -> None:
        for top in range(0, s.kc, ROWS_AT_ONCE):
            bottom = min(top + ROWS_AT_ONCE, s.kc)
            strip = s.strips
            for row in range(begin, end, STAGED_ROWS):
                # Lanes past the strip's height are overwritten by the next store.
                if row + STAGED_LANES <= end and bottom - top == ROWS_AT_ONCE:
                    for i in range(ROWS_AT_ONCE):
                        source = s.source + (row + (top + i) * s.k_stride)
                        prefetch(source + ROWS_AHEAD * s.k_stride)
                        store(strip + (top + i) * STAGED_ROWS, load(source, STAGED_LANES))
                else:
                    for k in range(top, bottom):
                        store(
                            strip + k * STAGED_ROWS,
                            load_first(s.source + (row + k * s.k_stride), end - row, STAGED_LANES),
                        )
                strip += s.strip_stride

    data = np.empty(0, dtype)
    return Step(stage, 0, Stage(source=data, k_stride=0, kc=0, strips=data, strip_stride=0)).entry
