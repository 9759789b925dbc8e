"""Packing: the right operand of a product as panels, and a transposed left operand as strips."""

import functools
from typing import Any, NamedTuple

import numpy as np

from opframe.schema.size import ceil_div

from ..native.frontend import inlined
from ..native.host import CACHE_LINE
from ..native.simd import load, load_first, local, opaque, prefetch, shuffler, store, zeros
from ..native.tasks import Step, task
from .microkernel import STAGED_ROWS, Registers, strip_routine

# A panel table has a row of these words for each panel. A panel is `depth` rows of WIDTH elements, and
# every panel before it is full, so it starts at `FIRST_COLUMN * depth`.
FIRST_COLUMN, COLUMNS, WIDTH, HEIGHT, ROUTINE, PANEL_WORDS = range(6)
STAGED_LANES = 8  # a vector that holds STAGED_ROWS
ROWS_AT_ONCE = 8  # source rows read side by side: few enough streams for the caches and their prefetchers
ROWS_AHEAD = 2 * ROWS_AT_ONCE


def panel_table(registers: Registers, dtype: np.dtype[Any], columns: int) -> np.ndarray:
    """Cuts `columns` into panels. A lone vector makes a slow tile, so it joins the panel before it."""
    lanes, usual = registers.lanes(dtype), registers.usual_vectors
    # Every width is compiled now, so that no other size compiles anything.
    routines = np.array([strip_routine(registers, dtype, v) for v in range(registers.most_vectors + 1)])
    full, rest = divmod(ceil_div(columns, lanes), usual)
    tail = [rest] if rest else []
    if rest == 1 and full:
        full, tail = full - 1, [usual + 1] if usual < registers.most_vectors else [usual - 1, 2]
    vectors = np.array([usual] * full + tail, np.int64)
    first = (np.cumsum(vectors) - vectors) * lanes
    held = np.minimum(vectors * lanes, columns - first)
    heights = np.array([registers.height(v + 1) for v in range(registers.most_vectors)])[vectors - 1]
    return np.stack([first, held, vectors * lanes, heights, routines[vectors * (held >= lanes)]], axis=1)


class Block(NamedTuple):
    """Element (k, n) is `source[rows[k] + n * column_step]`. The first panel asked for goes to `packed`."""

    source: Any
    rows: Any
    depth: int
    column_step: int
    panels: Any
    packed: Any
    packed_depth: int  # the depth of the panels at `packed`, of which this block may be a part


class Stage(NamedTuple):
    """Element (r, k) is `source[r + k * step]`. Strips of STAGED_ROWS lie `pitch` apart, each k after k."""

    source: Any
    step: int
    depth: int
    strips: Any
    pitch: int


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
        ahead = b.rows[min(top + ROWS_AHEAD, b.depth - 1)] - b.rows[top]
        origin = b.panels[begin * PANEL_WORDS + FIRST_COLUMN]
        for index in range(begin, end):
            panel = b.panels + index * PANEL_WORDS
            first, columns, width = panel[FIRST_COLUMN], panel[COLUMNS], panel[WIDTH]
            packed = b.packed + ((first - origin) * b.packed_depth + top * width)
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
    def transpose_columns(sources: Any, depth: int, target: Any, width: int, ahead: int) -> None:
        k = 0
        while k + side <= depth:
            if k % line == 0:
                later = opaque(k + ahead)
                for i in range(span):
                    prefetch(sources[i] + later)
            transpose_squares(sources, k, target, width)
            k, target = opaque(k + side), target + side * width
        for rest in range(depth - k):
            for i in range(span):
                target[rest * width + i] = sources[i][k + rest]

    @task
    def pack(begin: int, end: int, b: Block) -> None:
        if b.column_step == 1:
            whole = b.depth - b.depth % ROWS_AT_ONCE
            for top in range(0, whole, ROWS_AT_ONCE):
                copy_rows(ROWS_AT_ONCE, top, begin, end, b)
            for top in range(whole, b.depth):
                copy_rows(1, top, begin, end, b)
            return
        sources = local(b.source, span)
        origin = b.panels[begin * PANEL_WORDS + FIRST_COLUMN]
        for index in range(begin, end):
            panel = b.panels + index * PANEL_WORDS
            columns, width = panel[COLUMNS], panel[WIDTH]
            packed = b.packed + (panel[FIRST_COLUMN] - origin) * b.packed_depth
            for at in range(0, width, span):
                column = at if at + lanes < width or columns < lanes else at - width + columns
                for i in range(span):
                    place = panel[FIRST_COLUMN] + min(column + i, columns - 1)
                    sources[i] = opaque(b.source + (b.rows[0] + place * b.column_step))
                transpose_columns(sources, b.depth, packed + at, width, span * b.column_step)

    data, table = np.empty(0, dtype), np.empty(0, np.int64)
    return Step(pack, 0, Block(data, table, 0, 0, table, data, 0)).entry


@functools.cache
def staging_routine(dtype: np.dtype[Any]) -> int:
    """Copies a range of the rows of a `Stage`. Each strip needs STAGED_LANES elements of slack."""

    @task
    def stage(begin: int, end: int, s: Stage) -> None:
        for top in range(0, s.depth, ROWS_AT_ONCE):
            bottom = min(top + ROWS_AT_ONCE, s.depth)
            strip = s.strips
            for row in range(begin, end, STAGED_ROWS):
                # Lanes past the strip's height are overwritten by the next store.
                if row + STAGED_LANES <= end and bottom - top == ROWS_AT_ONCE:
                    for i in range(ROWS_AT_ONCE):
                        source = s.source + (row + (top + i) * s.step)
                        prefetch(source + ROWS_AHEAD * s.step)
                        store(strip + (top + i) * STAGED_ROWS, load(source, STAGED_LANES))
                else:
                    for k in range(top, bottom):
                        store(
                            strip + k * STAGED_ROWS, load_first(s.source + (row + k * s.step), end - row, STAGED_LANES)
                        )
                strip += s.pitch

    data = np.empty(0, dtype)
    return Step(stage, 0, Stage(data, 0, 0, data, 0)).entry
