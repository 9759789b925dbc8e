"""The microkernel, which keeps an MR x NR tile of the result in registers, and the 1st loop round it.

A strip routine multiplies some rows of the left operand, read where they lie, by one packed panel of the right operand.
There is a routine for each width of panel. Its callers have only its address, so it is compiled once for all of them,
and a routine with another inner product can take its place.

A panel is a whole number of vectors wide. Where its columns are not, the last vector is moved back to end on the last
column, and so repeats a few. With 8 lanes, the vectors of 19 columns start at 0, 8 and 11. Only a result that is
narrower than one vector needs masks.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np
from llvmlite import ir

from opframe.schema.size import ceil_div
from opframe.schema.tensor import DType

from ..native import host
from ..native.frontend import inlined
from ..native.simd import (
    Emit,
    Emitter,
    VectorType,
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
from ..native.values import Pointer, Vector

MOST_MR = 8  # each row of a tile holds a pointer, and x86 has few registers for them
STAGED_ROWS = 6  # a transposed left operand is copied into strips of this many interleaved rows
UNROLL = 4
AHEAD_LINES = host.VECTOR_BYTES // 16  # so many cache lines are prefetched in each iteration of the inner loop
AHEAD_BYTES = AHEAD_LINES * host.CACHE_LINE
CHAINS_IN_FLIGHT = 8  # two FMA units with a latency of four keep 8 sums busy, so a smaller tile is no faster


class Registers(NamedTuple):
    """A vector register file, and the tiles that fill it."""

    bytes: int
    number: int

    def lanes(self, dtype: DType) -> int:
        return self.bytes // dtype.itemsize

    @property
    def multiplies_by_lane(self) -> bool:
        """NEON cannot broadcast a factor from memory, but can take it from any lane of a register."""
        return self == (16, 32)

    @property
    def usual_vectors(self) -> int:
        """The usual NR, in vectors. With 16 registers a 4 x 3 tile loads least, but SSE needs one for its product."""
        return 4 if self.number >= 32 else 3 if self.bytes >= 32 else 2

    @property
    def most_vectors(self) -> int:
        return max(self.usual_vectors, 3)

    def mr(self, vectors: int) -> int:
        """Returns the most rows whose sums fit in the registers, beside a row of the panel and one left element.

        A tile that multiplies by lane holds instead a vector of each left row, and two vectors of the panel.
        """
        if self.multiplies_by_lane:
            return min((self.number - 2) // (vectors + 1), MOST_MR)
        return min((self.number - vectors - 1) // vectors, MOST_MR)


REGISTERS = Registers(host.VECTOR_BYTES, host.VECTOR_REGISTERS)


class Prefetching(NamedTuple):
    """What a strip routine prefetches for later calls while it multiplies."""

    later: int  # row r prefetches the result and the addend at the offset `later + r * later_stride`
    later_stride: int  # 0 prefetches neither
    ahead: Pointer  # the bytes of an operand that are needed next
    ahead_stride: int  # how far `ahead` advances for each UNROLL rows of the panel


class Strip(NamedTuple):
    """The arguments of a strip routine, which computes some rows of `result = clip(left @ panel + bias + addend)`.

    Row r of the left operand is `run_count` runs of `run_length` elements. Run i starts at
    `left + left_rows[r] + runs[i]`. Row r of the result is `columns` adjacent elements at `result + result_rows[r]`.
    """

    left: Pointer
    left_rows: Pointer
    runs: Pointer
    run_count: int
    run_length: int
    staged: int  # whether the elements of a run are STAGED_ROWS apart, and not adjacent
    panel: Pointer
    columns: int
    result: Pointer
    result_rows: Pointer
    bias: Pointer  # may be null
    addend: Pointer  # lies as the result does; may be null, or the result itself
    bounds: Pointer  # low and high
    prefetching: Prefetching


@inlined
def invoke(routine: int, begin: int, end: int, arguments: tuple[object, ...]) -> None:
    """Calls a routine from a task. The routine's one argument is a named tuple of pointers and integers."""
    listed = (np.int64(0), arguments)  # a task's first word is the address of None, which only a `Buffer` needs
    words = local(listed, 1)
    words[0] = listed
    call_native(routine, words, 0, begin, end, 0)


MultiplyAdd: TypeAlias = Callable[[Vector, Vector, Vector], Vector]  # (sums, left, right) gives the new sums


@inlined
def fused_multiply_add(sums: Vector, left: Vector, right: Vector) -> Vector:
    return fma(left, right, sums)


@inlined
def unchanged(vector: Vector) -> Vector:
    return vector


def rank_1_update(
    lanes: int,
    vectors: int,
    multiply_add: MultiplyAdd = fused_multiply_add,
    unpack: Callable[[Vector], Vector] = unchanged,
) -> Callable[..., None]:
    """Returns the step of every microkernel: `sums[r, :] += rows[r][at] * panel_row[:]`, for each row of a tile.

    The panel is `vectors` vectors wide, and `unpack` is applied to each of them as it is loaded.
    """

    @inlined
    def update(sums: Pointer, rows_held: int, rows: Pointer, at: int, panel_row: Pointer) -> None:
        weights = local(zeros(panel_row, lanes), vectors)
        for v in range(vectors):
            weights[v] = unpack(load(panel_row + v * lanes, lanes))
        for r in range(rows_held):
            left = splat(rows[r][at], lanes)
            for v in range(vectors):
                sums[r * vectors + v] = multiply_add(sums[r * vectors + v], left, weights[v])

    return update


class Update(NamedTuple):
    """How a strip routine adds one row of a panel to a tile."""

    make: Callable[[int, int], Callable[..., None]]  # takes `lanes` and `vectors`, as `rank_1_update` does
    left_stride: int = 1  # how many elements of a left row one update takes


PLAIN = Update(rank_1_update)


@primitive
def pinned(vector: VectorType) -> tuple[VectorType, Emitter]:
    """Returns its argument, and keeps later loads after it. LLVM would bunch a tile's products until they spill."""

    def emit(e: Emit, v: ir.Value) -> ir.Value:
        constraints = f"={'v' if host.IS_X86 else 'w'},0,~{{memory}}"
        return e.builder.asm(ir.FunctionType(v.type, [v.type]), "", constraints, [v], side_effect=True)

    return vector, emit


def by_lanes(lanes: int, vectors: int, multiply_add: MultiplyAdd = fused_multiply_add) -> Callable[..., None]:
    """Returns UNROLL rank-1 updates in one function, which loads `lanes` adjacent elements of a left row at once."""
    assert UNROLL == 4

    @inlined
    def add_row(
        k: int, sums: Pointer, rows_held: int, rows: Pointer, at: int, panel: Pointer, lefts: Pointer, following: Vector
    ) -> Vector:
        for r in range(0 if k % lanes else rows_held):
            lefts[r] = load(rows[r] + (at + k), lanes)
        for v in range(vectors):
            weights = following  # it was loaded one iteration ahead, for cores that run in order
            following = load(panel + min(k * vectors + v + 1, UNROLL * vectors - 1) * lanes, lanes)
            for r in range(rows_held):
                left = splat(lane(lefts[r], k % lanes), lanes)
                sums[r * vectors + v] = pinned(multiply_add(sums[r * vectors + v], left, weights))
        return following

    @inlined
    def add_products(sums: Pointer, rows_held: int, rows: Pointer, at: int, panel: Pointer) -> None:
        # LLVM would not unroll so long a loop, and a lane must be a constant.
        lefts = local(zeros(panel, lanes), MOST_MR)
        following = add_row(0, sums, rows_held, rows, at, panel, lefts, load(panel, lanes))
        following = add_row(1, sums, rows_held, rows, at, panel, lefts, following)
        following = add_row(2, sums, rows_held, rows, at, panel, lefts, following)
        add_row(3, sums, rows_held, rows, at, panel, lefts, following)

    return add_products


@functools.cache
def strip_routine(registers: Registers, dtype: DType, vectors: int, update: Update = PLAIN) -> int:
    """Returns the address of the routine for panels of `vectors` vectors, or with 0 for a part of one vector."""
    masked, vectors = vectors == 0, max(vectors, 1)
    lanes, mr = registers.lanes(dtype), registers.mr(vectors)
    least_mr = min(ceil_div(CHAINS_IN_FLIGHT, vectors), mr)
    sum_count, nr = mr * vectors, vectors * lanes
    line = host.CACHE_LINE // dtype.itemsize
    lines = ceil_div(nr, line)
    add_product, left_stride, may_stage = update.make(lanes, vectors), update.left_stride, update == PLAIN
    takes_lanes, add_by_lanes = registers.multiplies_by_lane and update == PLAIN, by_lanes(lanes, vectors)

    @inlined
    def column_of(vector: int, columns: int) -> int:
        return vector * lanes if masked or vector < vectors - 1 else columns - lanes

    @inlined
    def fetch(row: Pointer, vector: int, columns: int) -> Vector:
        if masked:
            return load_first(row, columns, lanes)
        return load(row + column_of(vector, columns), lanes)

    @inlined
    def store_part(row: Pointer, columns: int, vector: Vector) -> None:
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
    def accumulate(sums: Pointer, rows_held: int, rows: Pointer, stride: int, ahead: Pointer, s: Strip) -> Pointer:
        """The loop over K. Every instruction beside its loads and FMAs costs time where two threads share a core."""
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
    def finish(sums: Pointer, rows_held: int, places: Pointer, s: Strip) -> None:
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
    def tile(rows_held: int, first: int, last: int, ahead: Pointer, s: Strip) -> Pointer:
        """The microkernel. `rows_held` is a constant once inlined. Rows past the row `last` repeat that one."""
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
        """The 1st loop round the microkernel, over the rows from `begin` to `end`."""
        ahead = s.prefetching.ahead
        while begin < end:
            # The last tiles have a row less, so that none is nearly empty: at MR = 6, 16 rows are 6 + 5 + 5.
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

    # Only the types of these arguments matter, since the step is never run.
    data, table = np.empty(0, dtype), np.empty(0, np.int64)
    example = Strip(
        left=data,
        left_rows=table,
        runs=table,
        run_count=0,
        run_length=0,
        staged=0,
        panel=data,
        columns=0,
        result=data,
        result_rows=table,
        bias=data,
        addend=data,
        bounds=data,
        prefetching=Prefetching(later=0, later_stride=0, ahead=np.empty(0, np.uint8), ahead_stride=0),
    )
    return Step(strip, 0, example).entry
