"""A product of a few rows with a transposed right operand, as dot products. It is also known as GEMV.

With so few rows packing would cost more than it saves, so the right operand is read once, where it lies.
"""

import functools

from opframe.runtime.call import Call
from opframe.schema.size import ceil_div

from ..native import host
from ..native.frontend import inlined
from ..native.simd import fma, load, load_first, local, opaque, prefetch, sum_lanes, zeros
from ..native.tasks import Buffer, Step, Task, task
from ..native.values import Pointer
from .description import Product, along, count
from .epilogue import ProductEpilogue, apply_rule, product_epilogue
from .grids import grid, offset_at

DOT_MR, DOT_NR = 3, 4  # with a vector of each row and one of a column, these sums fill 16 registers
SUMS = DOT_MR * DOT_NR


@functools.cache
def _dot_task(lanes: int, line: int) -> Task:
    @inlined
    def add_products(sums: Pointer, rows_held: int, rows: Pointer, columns: Pointer, at: int, length: int) -> None:
        lefts = local(zeros(rows[0], lanes), DOT_MR)
        for r in range(rows_held):
            lefts[r] = load(rows[r] + at, lanes) if length == lanes else load_first(rows[r] + at, length, lanes)
        for c in range(DOT_NR):
            right = load(columns[c] + at, lanes) if length == lanes else load_first(columns[c] + at, length, lanes)
            for r in range(rows_held):
                sums[r * DOT_NR + c] = fma(lefts[r], right, sums[r * DOT_NR + c])

    @inlined
    def tile(rows_held: int, left: Pointer, columns: Pointer, k: int, dots: Pointer) -> None:
        sums, rows = local(zeros(left, lanes), SUMS), local(left, DOT_MR)
        for r in range(rows_held):
            rows[r] = opaque(left + r * k)
            for c in range(DOT_NR):
                sums[r * DOT_NR + c] = zeros(left, lanes)
        at = 0
        while at + lanes <= k:
            # The next item's columns are prefetched, because the hardware's prefetcher stops at each page.
            for i in range(0, DOT_NR * lanes, line):
                prefetch(columns[0] + (DOT_NR * (k + at) + i))
            add_products(sums, rows_held, rows, columns, at, lanes)
            at = opaque(at + lanes)
        if at < k:
            add_products(sums, rows_held, rows, columns, at, k % lanes)
        for i in range(rows_held * DOT_NR):
            dots[i] = sum_lanes(sums[i])

    @inlined
    def multiply_columns(
        arrays: tuple[Pointer, ...], sizes: tuple[int, ...], epilogue: ProductEpilogue, begin: int, end: int
    ) -> None:
        left, right, y, bias, addend = arrays
        (rows, k, width), low, high = sizes, epilogue.bounds[0], epilogue.bounds[1]
        columns, dots = local(right, DOT_NR), local(y[0], SUMS)
        for first in range(begin, end, DOT_NR):
            for c in range(DOT_NR):
                columns[c] = opaque(right + min(first + c, end - 1) * k)
            for top in range(0, rows, DOT_MR):
                if rows - top == 1:
                    tile(1, left + top * k, columns, k, dots)
                elif rows - top == 2:
                    tile(2, left + top * k, columns, k, dots)
                else:
                    tile(DOT_MR, left + top * k, columns, k, dots)
                for r in range(min(DOT_MR, rows - top)):
                    for c in range(min(DOT_NR, end - first)):
                        place, value = (top + r) * width + first + c, dots[r * DOT_NR + c]
                        if epilogue.has_bias:
                            value += bias[first + c]
                        if epilogue.has_addend:
                            value += addend[place]
                        value = low if value < low else value
                        y[place] = high if value > high else value
        apply_rule(epilogue.rule, y + begin, rows, end - begin, width)

    @task
    def multiply_rows(
        begin: int,
        end: int,
        arrays: tuple[Pointer, ...],
        lefts: Pointer,
        rights: Pointer,
        sizes: tuple[int, ...],
        epilogue: ProductEpilogue,
    ) -> None:
        """An item is DOT_NR columns of one matrix."""
        a, b, y, bias, addend = arrays
        rows, _, width = sizes
        items = ceil_div(width, DOT_NR)
        for entry in range(begin // items, ceil_div(end, items)):
            place = entry * rows * width
            own = a + offset_at(lefts, entry), b + offset_at(rights, entry), y + place, bias, addend + place
            first, stop = max(begin - entry * items, 0) * DOT_NR, min((end - entry * items) * DOT_NR, width)
            multiply_columns(own, sizes, epilogue, first, stop)

    return multiply_rows


def dot_steps(
    call: Call, product: Product, left: Buffer, right: Buffer, result: Buffer, bias: Buffer | None
) -> list[Step]:
    """Each left matrix must be contiguous as [rows, K], each right one as [columns, K], and so must the result be."""
    batch, rows, k, width = (count(product.batch), count(product.rows), count(product.k), product.columns.size)
    lanes = product.registers.lanes(product.dtype)
    arrays, epilogue = product_epilogue(product, (left, right, result), bias, call.epilogue)
    step = Step(
        _dot_task(lanes, host.CACHE_LINE // product.dtype.itemsize),
        batch * ceil_div(width, DOT_NR),
        arrays,
        grid(along(product.batch, "left")),
        grid(along(product.batch, "right")),
        (product.row_count, k, width),
        epilogue,
        flops=2 * batch * rows * k * width,
        bytes=batch * k * width * product.dtype.itemsize,
    )
    return [step]
