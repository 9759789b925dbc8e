"""Packing: the right operand of a product as panels, and a transposed left operand as strips."""

import functools
from typing import Any, NamedTuple

import numpy as np

from .microkernel import STAGED_ROWS, Registers, strip_routine
from .native.frontend import inlined
from .native.simd import load, load_first, local, prefetch, shuffler, store, zeros
from .native.tasks import Step, task

# A panel table has a row of these words for each panel. A panel is `depth` rows of WIDTH elements, and
# every panel before it is full, so it starts at `FIRST_COLUMN * depth`.
FIRST_COLUMN, COLUMNS, WIDTH, HEIGHT, ROUTINE, PANEL_WORDS = range(6)
STAGED_LANES = 8  # a vector that holds STAGED_ROWS
ROWS_AT_ONCE = 8  # source rows read side by side: few enough streams for the caches and their prefetchers


def panel_table(registers: Registers, dtype: np.dtype[Any], columns: int) -> np.ndarray:
    """Cuts `columns` into panels. A lone vector makes a slow tile, so it joins the panel before it."""
    lanes, usual = registers.lanes(dtype), registers.usual_vectors
    # Every width is compiled now, so that no other size compiles anything.
    routines = np.array([strip_routine(registers, dtype, v) for v in range(registers.most_vectors + 1)])
    full, rest = divmod(-(-columns // lanes), usual)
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
    lanes = registers.lanes(dtype)
    side = min(lanes, 4)
    rounds = side.bit_length() - 1
    zip_low = shuffler([i // 2 + i % 2 * side for i in range(side)])
    zip_high = shuffler([(i + side) // 2 + i % 2 * side for i in range(side)])

    @inlined
    def copy_rows(begin: int, end: int, b: Block) -> None:
        origin = b.panels[begin * PANEL_WORDS + FIRST_COLUMN]
        for top in range(0, b.depth, ROWS_AT_ONCE):
            bottom = min(top + ROWS_AT_ONCE, b.depth)
            for index in range(begin, end):
                panel = b.panels + index * PANEL_WORDS
                columns, width = panel[COLUMNS], panel[WIDTH]
                packed = b.packed + (panel[FIRST_COLUMN] - origin) * b.packed_depth
                source = b.source + panel[FIRST_COLUMN]
                for k in range(top, bottom):
                    row, target = source + b.rows[k], packed + k * width
                    prefetch(source + (b.rows[min(k + 2 * ROWS_AT_ONCE, b.depth - 1)] + columns - 1))
                    if columns < lanes:
                        store(target, load_first(row, columns, lanes))
                        continue
                    store(target + (width - lanes), load(row + (columns - lanes), lanes))
                    at = 0
                    while at + lanes < width:
                        store(target + at, load(row + at, lanes))
                        at += lanes

    @inlined
    def transpose_columns(sources: Any, depth: int, target: Any, width: int, ahead: int) -> None:
        square, zipped = local(zeros(target, side), side), local(zeros(target, side), side)
        for k in range(0, depth - side + 1, side):
            prefetch(sources[k // side % side] + (k + ahead))
            for i in range(side):
                square[i] = load(sources[i] + k, side)
            for _ in range(rounds):
                for i in range(side // 2):
                    zipped[2 * i] = zip_low(square[i], square[i + side // 2])
                    zipped[2 * i + 1] = zip_high(square[i], square[i + side // 2])
                for i in range(side):
                    square[i] = zipped[i]
            for i in range(side):
                store(target + (k + i) * width, square[i])
        for k in range(depth - depth % side, depth):
            for i in range(side):
                target[k * width + i] = sources[i][k]

    @task
    def pack(begin: int, end: int, b: Block) -> None:
        if b.column_step == 1:
            return copy_rows(begin, end, b)
        sources = local(b.source, side)
        origin = b.panels[begin * PANEL_WORDS + FIRST_COLUMN]
        for index in range(begin, end):
            panel = b.panels + index * PANEL_WORDS
            columns, width = panel[COLUMNS], panel[WIDTH]
            packed = b.packed + (panel[FIRST_COLUMN] - origin) * b.packed_depth
            for at in range(0, width, side):
                column = at if at + lanes < width or columns < lanes else at - width + columns
                for i in range(side):
                    place = panel[FIRST_COLUMN] + min(column + i, columns - 1)
                    sources[i] = b.source + (b.rows[0] + place * b.column_step)
                transpose_columns(sources, b.depth, packed + at, width, 2 * side * b.column_step)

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
                        prefetch(source + 2 * ROWS_AT_ONCE * s.step)
                        store(strip + (top + i) * STAGED_ROWS, load(source, STAGED_LANES))
                else:
                    for k in range(top, bottom):
                        store(
                            strip + k * STAGED_ROWS,
                            load_first(s.source + (row + k * s.step), end - row, STAGED_LANES),
                        )
                strip += s.pitch

    data = np.empty(0, dtype)
    return Step(stage, 0, Stage(data, 0, 0, data, 0)).entry
