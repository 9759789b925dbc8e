"""The microkernel, which keeps an MR x NR tile of the result in registers, and the 1st loop round it.

A routine multiplies rows of the left operand, read where they lie, by one packed panel of the right
operand. Routines are compiled apart from their callers and reached by address, so that each is compiled
once and another inner product can take its place.

A panel is a whole number of vectors wide. Where its columns are not, the last vector is moved back to
end on the last column, and repeats a few: only an output narrower than one vector needs masks.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from opframe.schema.size import ceil_div

from ..native import host
from ..native.frontend import inlined
from ..native.simd import (
    Emit,
    Emitter,
    address_of,
    at_least,
    at_most,
    call_native,
    fma,
    lane,
    load,
    load_first,
    local,
    opaque,
    pointer_to,
    prefetch,
    primitive,
    splat,
    store,
    store_first,
    zeros,
)
from ..native.tasks import Step, task

MOST_MR = 8  # each row of a tile holds a pointer, and x86 has few registers for them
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
    def multiplies_by_lane(self) -> bool:
        """NEON cannot broadcast a factor from memory, but can take it from any lane of a register."""
        return self == (16, 32)

    @property
    def usual_vectors(self) -> int:
        """4 x 3 needs the fewest loads that 16 registers allow, but leaves none for a separate multiply."""
        return 4 if self.number >= 32 else 3 if self.bytes >= 32 else 2

    @property
    def most_vectors(self) -> int:
        return max(self.usual_vectors, 3)

    def mr(self, vectors: int) -> int:
        """Beside the sums, a tile holds a row of the panel and one element of the left operand.

        By lanes, it holds a vector of each left row, and two vectors of the panel at a time.
        """
        if self.multiplies_by_lane:
            return min((self.number - 2) // (vectors + 1), MOST_MR)
        return min((self.number - vectors - 1) // vectors, MOST_MR)


REGISTERS = Registers(host.VECTOR_BYTES, host.VECTOR_REGISTERS)


class Prefetching(NamedTuple):
    later: int  # row r prefetches the result and the addend at `later + r * later_stride`
    later_stride: int  # or 0, for neither
    ahead: Any  # bytes that are needed next...
    ahead_stride: int  # ...of which this many are fetched for each UNROLL rows of the panel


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
    prefetching: Prefetching


@inlined
def invoke(routine: int, begin: int, end: int, arguments: Any) -> None:
    """Call a compiled task whose one argument is a named tuple of pointers and integers."""
    listed = (np.int64(0), arguments)  # a task's first word is the address of None, for buffers alone
    words = local(listed, 1)
    words[0] = listed
    call_native(routine, words, 0, begin, end, 0)


class Update(NamedTuple):
    """How one row of a panel is added to a tile, which is also known as a rank-1 update."""

    code: Callable[[int, int], Callable[..., None]]  # from the lanes and the vectors of a panel
    left_stride: int = 1  # how many elements of a left row it takes


def _multiply_adds(lanes: int, vectors: int) -> Callable[..., None]:
    @inlined
    def add_product(sums: Any, rows_held: int, rows: Any, at: int, panel_row: Any) -> None:
        weights = local(zeros(panel_row, lanes), vectors)
        for v in range(vectors):
            weights[v] = load(panel_row + v * lanes, lanes)
        for r in range(rows_held):
            for v in range(vectors):
                sums[r * vectors + v] = fma(rows[r][at], weights[v], sums[r * vectors + v])

    return add_product


PLAIN = Update(_multiply_adds)


@primitive
def pinned(vector: Any) -> tuple[Any, Emitter]:
    """The same register, which no later load may pass. LLVM would gather the products of a tile until they spill."""

    def emit(e: Emit, v: Any) -> Any:
        constraints = f"={'v' if host.IS_X86 else 'w'},0,~{{memory}}"
        return e.builder.asm(ir.FunctionType(v.type, [v.type]), "", constraints, [v], side_effect=True)

    return vector, emit


@inlined
def _fused(total: Any, left: Any, right: Any) -> Any:
    return fma(left, right, total)


def by_lanes(lanes: int, vectors: int, multiply_add: Callable[..., Any]) -> Callable[..., None]:
    """Adds UNROLL rows of a panel to a tile, with one load for `lanes` adjacent elements of a left row."""
    assert UNROLL == 4

    @inlined
    def add_row(k: int, sums: Any, rows_held: int, rows: Any, at: int, panel: Any, lefts: Any, following: Any) -> Any:
        for r in range(0 if k % lanes else rows_held):
            lefts[r] = load(rows[r] + (at + k), lanes)
        for v in range(vectors):
            weights = following  # loaded a turn ahead, for cores that run in order
            following = load(panel + min(k * vectors + v + 1, UNROLL * vectors - 1) * lanes, lanes)
            for r in range(rows_held):
                left = splat(lane(lefts[r], k % lanes), lanes)
                sums[r * vectors + v] = pinned(multiply_add(sums[r * vectors + v], left, weights))
        return following

    @inlined
    def add_products(sums: Any, rows_held: int, rows: Any, at: int, panel: Any) -> None:
        # LLVM would not unroll so long a loop, and a lane must be a constant.
        lefts = local(zeros(panel, lanes), MOST_MR)
        following = add_row(0, sums, rows_held, rows, at, panel, lefts, load(panel, lanes))
        following = add_row(1, sums, rows_held, rows, at, panel, lefts, following)
        following = add_row(2, sums, rows_held, rows, at, panel, lefts, following)
        add_row(3, sums, rows_held, rows, at, panel, lefts, following)

    return add_products


@functools.cache
def strip_routine(registers: Registers, dtype: np.dtype[Any], vectors: int, update: Update = PLAIN) -> int:
    """The routine for panels of `vectors` vectors; 0 stands for a part of one."""
    masked, vectors = vectors == 0, max(vectors, 1)
    lanes, mr = registers.lanes(dtype), registers.mr(vectors)
    least_mr = min(ceil_div(CHAINS_IN_FLIGHT, vectors), mr)
    sum_count, nr = mr * vectors, vectors * lanes
    line = host.CACHE_LINE // dtype.itemsize
    lines = ceil_div(nr, line)
    add_product, left_stride, may_stage = update.code(lanes, vectors), update.left_stride, update == PLAIN
    takes_lanes, add_by_lanes = registers.multiplies_by_lane and update == PLAIN, by_lanes(lanes, vectors, _fused)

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
    def accumulate(sums: Any, rows_held: int, rows: Any, stride: int, ahead: Any, s: Strip) -> Any:
        """Every instruction beside the loads and FMAs counts when two threads share a core's front end."""
        panel = s.panel
        for run in range(s.run_count):
            at = s.runs[run]
            end = at + (s.run_length & -UNROLL) * stride
            while at != end:
                for i in range(AHEAD_LINES):
                    prefetch(ahead + i * host.CACHE_LINE)
                if takes_lanes and stride == 1:
                    add_by_lanes(sums, rows_held, rows, at, panel)
                else:
                    for k in range(UNROLL):
                        add_product(sums, rows_held, rows, at + k * stride, panel + k * nr)
                at, panel = opaque(at + UNROLL * stride), opaque(panel + UNROLL * nr)
                ahead += s.prefetching.ahead_stride
            end += (s.run_length & UNROLL - 1) * stride
            while at != end:
                add_product(sums, rows_held, rows, at, panel)
                at, panel = opaque(at + stride), opaque(panel + nr)
        return ahead

    @inlined
    def finish(sums: Any, rows_held: int, places: Any, s: Strip) -> None:
        # Repeated rows and columns are stored twice, so every addend is read before the first store.
        if address_of(s.addend):
            for r in range(rows_held):
                for v in range(vectors):
                    sums[r * vectors + v] += fetch(s.addend + places[r], v, s.columns)
        if s.bounds[0] > -np.inf:
            for i in range(rows_held * vectors):
                sums[i] = at_least(sums[i], s.bounds[0])
        if s.bounds[1] < np.inf:
            for i in range(rows_held * vectors):
                sums[i] = at_most(sums[i], s.bounds[1])
        for r in range(rows_held):
            for v in range(vectors):
                if masked:
                    store_part(s.result + places[r], s.columns, sums[r])
                else:
                    store(s.result + (places[r] + column_of(v, s.columns)), sums[r * vectors + v])

    @inlined
    def tile(rows_held: int, first: int, last: int, ahead: Any, s: Strip) -> Any:
        """`rows_held` is a constant once inlined. Rows past `last` repeat it."""
        sums = local(zeros(s.result, lanes), sum_count)
        later, later_stride = s.prefetching.later, s.prefetching.later_stride
        rows, places = local(s.left, mr), local(np.int64, mr)
        for v in range(vectors):
            start = fetch(s.bias, v, s.columns) if address_of(s.bias) else zeros(s.result, lanes)
            for r in range(rows_held):
                sums[r * vectors + v] = start
        for r in range(rows_held):
            row = first + r if rows_held > least_mr or first + r < last else last
            rows[r], places[r] = opaque(s.left + s.left_rows[row]), s.result_rows[row]
        if later_stride:
            for r in range(rows_held):
                for at in range(lines):
                    prefetch(s.result + (later + (first + r) * later_stride + at * line))
        if later_stride and address_of(s.addend):
            for r in range(rows_held):
                for at in range(lines):
                    prefetch(s.addend + (later + (first + r) * later_stride + at * line))
        if may_stage and s.staged:
            ahead = accumulate(sums, rows_held, rows, STAGED_ROWS, ahead, s)
        else:
            ahead = accumulate(sums, rows_held, rows, left_stride, ahead, s)
        finish(sums, rows_held, places, s)
        return ahead

    @task
    def strip(begin: int, end: int, s: Strip) -> None:
        ahead = s.prefetching.ahead
        while begin < end:
            # The last tiles are a row lower, so that none is left nearly empty.
            rest = end - begin
            missing = -rest % mr
            if mr > least_mr and rest >= mr and rest > missing * (mr - 1):
                ahead = tile(mr, begin, end - 1, ahead, s)
                begin += mr
            elif mr - 1 > least_mr and (rest == mr - 1 or rest > 2 * least_mr):
                ahead = tile(mr - 1, begin, end - 1, ahead, s)
                begin += mr - 1
            else:
                ahead = tile(least_mr, begin, end - 1, ahead, s)
                begin += least_mr

    data, table, raw = np.empty(0, dtype), np.empty(0, np.int64), np.empty(0, np.uint8)
    # Only the types of the arguments matter here.
    numbers = dict.fromkeys(("run_count", "run_length", "staged", "columns"), 0)
    tables = dict.fromkeys(("left_rows", "runs", "result_rows"), table)
    example: dict[str, Any] = dict.fromkeys(Strip._fields, data) | numbers | tables
    example["prefetching"] = Prefetching(0, 0, raw, 0)
    return Step(strip, 0, Strip(**example)).entry
