"""The register tile that every matrix product and dense convolution runs on.

A routine multiplies rows of the left operand, read where they lie, by one packed panel of the right
operand. Routines are compiled apart from their callers and reached by address, so that each is compiled
once and another inner product can take its place.

A panel is a whole number of vectors wide. Where its columns are not, the last vector is moved back to
end on the last column, and repeats a few: only an output narrower than one vector needs masks.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from opframe.schema.size import ceil_div

from ..native import host
from ..native.frontend import inlined
from ..native.simd import (
    address_of,
    at_least,
    at_most,
    call_native,
    fma,
    load,
    load_first,
    local,
    opaque,
    pointer_to,
    prefetch,
    store,
    store_first,
    zeros,
)
from ..native.tasks import Step, task

MOST_HEIGHT = 8  # each row of a tile holds a pointer, and x86 has few registers for them
STAGED_ROWS = 6  # a transposed left operand is copied into strips of this many interleaved rows
UNROLL = 4
AHEAD_LINES = host.VECTOR_BYTES // 16  # prefetched in each turn of the inner loop
AHEAD_BYTES = AHEAD_LINES * host.CACHE_LINE
CHAINS_IN_FLIGHT = 8  # two FMA units with a latency of four: a smaller tile is no faster


class Registers(NamedTuple):
    """A vector register file, and the tiles that fill it."""

    bytes: int
    number: int

    def lanes(self, dtype: np.dtype[Any]) -> int:
        return self.bytes // dtype.itemsize

    @property
    def usual_vectors(self) -> int:
        """4 x 3 needs the fewest loads that 16 registers allow, but leaves none for a separate multiply."""
        return 4 if self.number >= 32 else 3 if self.bytes >= 32 else 2

    @property
    def most_vectors(self) -> int:
        return max(self.usual_vectors, 3)

    def height(self, vectors: int) -> int:
        """Beside the sums, a tile holds a row of the panel and one element of the left operand."""
        return min((self.number - vectors - 1) // vectors, MOST_HEIGHT)


REGISTERS = Registers(host.VECTOR_BYTES, host.VECTOR_REGISTERS)


class Strip(NamedTuple):
    """`result = clip(left @ panel + bias + addend)`, for the rows that a routine is asked for.

    Row r of the left operand is `run_count` runs of `run_length` elements, and run i starts at
    `left + left_rows[r] + runs[i]`. `bias` and `addend` may be null.
    """

    left: Any
    left_rows: Any
    runs: Any
    run_count: int
    run_length: int
    staged: int  # whether the elements of a run are STAGED_ROWS apart, and not adjacent
    panel: Any
    columns: int
    result: Any
    result_rows: Any
    bias: Any
    addend: Any  # laid out as the result, which it may be
    bounds: Any  # low, high
    later: int  # row r prefetches the result and addend at `later + r * later_pitch`
    later_pitch: int
    ahead: Any  # bytes that are needed next, and are prefetched meanwhile...
    ahead_step: int  # ...this many for each UNROLL rows of the panel


@inlined
def invoke(routine: int, begin: int, end: int, arguments: Any) -> None:
    """Call a compiled task whose one argument is a named tuple of pointers and integers."""
    listed = (np.int64(0), arguments)  # a task's first word is the address of None, for buffers alone
    words = local(listed, 1)
    words[0] = listed
    call_native(routine, words, 0, begin, end, 0)


@functools.cache
def strip_routine(registers: Registers, dtype: np.dtype[Any], vectors: int) -> int:
    """The routine for panels of `vectors` vectors; 0 stands for a part of one."""
    masked, vectors = vectors == 0, max(vectors, 1)
    lanes, tall = registers.lanes(dtype), registers.height(vectors)
    short = min(ceil_div(CHAINS_IN_FLIGHT, vectors), tall)
    sum_count, width = tall * vectors, vectors * lanes
    line = host.CACHE_LINE // dtype.itemsize
    lines = ceil_div(width, line)

    @inlined
    def column_of(vector: int, columns: int) -> int:
        return vector * lanes if masked or vector < vectors - 1 else columns - lanes

    @inlined
    def fetch(row: Any, vector: int, columns: int) -> Any:
        if masked:
            return load_first(row, columns, lanes)
        return load(row + column_of(vector, columns), lanes)

    @inlined
    def store_part(row: Any, columns: int, vector: Any) -> None:
        if lanes > 8:
            return store_first(row, columns, vector)
        # Without AVX-512's masks, two overlapping stores are several times faster than a masked one.
        spilled = pointer_to(local(vector, 1), row)
        store(spilled, vector)
        if lanes > 4 and columns >= 4:
            store(row, load(spilled, 4))
            store(row + (columns - 4), load(spilled + (columns - 4), 4))
        else:
            row[0], row[columns // 2], row[columns - 1] = spilled[0], spilled[columns // 2], spilled[columns - 1]

    @inlined
    def add_product(sums: Any, height: int, rows: Any, at: int, panel_row: Any) -> None:
        weights = local(zeros(panel_row, lanes), vectors)
        for v in range(vectors):
            weights[v] = load(panel_row + v * lanes, lanes)
        for r in range(height):
            for v in range(vectors):
                sums[r * vectors + v] = fma(rows[r][at], weights[v], sums[r * vectors + v])

    @inlined
    def accumulate(sums: Any, height: int, rows: Any, step: int, ahead: Any, s: Strip) -> Any:
        """Every instruction beside the loads and FMAs counts when two threads share a core's front end."""
        panel = s.panel
        for run in range(s.run_count):
            at = s.runs[run]
            end = at + (s.run_length & -UNROLL) * step
            while at != end:
                for i in range(AHEAD_LINES):
                    prefetch(ahead + i * host.CACHE_LINE)
                for k in range(UNROLL):
                    add_product(sums, height, rows, at + k * step, panel + k * width)
                at, panel = opaque(at + UNROLL * step), opaque(panel + UNROLL * width)
                ahead += s.ahead_step
            end += (s.run_length & UNROLL - 1) * step
            while at != end:
                add_product(sums, height, rows, at, panel)
                at, panel = opaque(at + step), opaque(panel + width)
        return ahead

    @inlined
    def finish(sums: Any, height: int, places: Any, s: Strip) -> None:
        # Repeated rows and columns are stored twice, so every addend is read before the first store.
        if address_of(s.addend):
            for r in range(height):
                for v in range(vectors):
                    sums[r * vectors + v] += fetch(s.addend + places[r], v, s.columns)
        if s.bounds[0] > -np.inf:
            for i in range(height * vectors):
                sums[i] = at_least(sums[i], s.bounds[0])
        if s.bounds[1] < np.inf:
            for i in range(height * vectors):
                sums[i] = at_most(sums[i], s.bounds[1])
        for r in range(height):
            for v in range(vectors):
                if masked:
                    store_part(s.result + places[r], s.columns, sums[r])
                else:
                    store(s.result + (places[r] + column_of(v, s.columns)), sums[r * vectors + v])

    @inlined
    def tile(height: int, first: int, last: int, ahead: Any, s: Strip) -> Any:
        """`height` is a constant once inlined. Rows past `last` repeat it."""
        sums = local(zeros(s.result, lanes), sum_count)
        rows, places = local(s.left, tall), local(np.int64, tall)
        for v in range(vectors):
            start = fetch(s.bias, v, s.columns) if address_of(s.bias) else zeros(s.result, lanes)
            for r in range(height):
                sums[r * vectors + v] = start
        for r in range(height):
            row = first + r if height > short or first + r < last else last
            rows[r], places[r] = opaque(s.left + s.left_rows[row]), s.result_rows[row]
            for at in range(lines):
                prefetch(s.result + (s.later + (first + r) * s.later_pitch + at * line))
        if address_of(s.addend):
            for r in range(height):
                for at in range(lines):
                    prefetch(s.addend + (s.later + (first + r) * s.later_pitch + at * line))
        if s.staged:
            ahead = accumulate(sums, height, rows, STAGED_ROWS, ahead, s)
        else:
            ahead = accumulate(sums, height, rows, 1, ahead, s)
        finish(sums, height, places, s)
        return ahead

    @task
    def strip(begin: int, end: int, s: Strip) -> None:
        ahead = s.ahead
        while begin < end:
            # The last tiles are a row lower, so that none is left nearly empty.
            rest = end - begin
            missing = -rest % tall
            if tall > short and rest >= tall and rest > missing * (tall - 1):
                ahead = tile(tall, begin, end - 1, ahead, s)
                begin += tall
            elif tall - 1 > short and (rest == tall - 1 or rest > 2 * short):
                ahead = tile(tall - 1, begin, end - 1, ahead, s)
                begin += tall - 1
            else:
                ahead = tile(short, begin, end - 1, ahead, s)
                begin += short

    data, table, raw = np.empty(0, dtype), np.empty(0, np.int64), np.empty(0, np.uint8)
    example = Strip(data, table, table, 0, 0, 0, data, 0, data, table, data, data, data, 0, 0, raw, 0)
    return Step(strip, 0, example).entry
