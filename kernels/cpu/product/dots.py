"""A product of a few rows with a transposed right operand, which is read once, where it lies."""

import functools
from typing import Any

import numpy as np

from opframe.runtime.call import Call
from opframe.schema.size import ceil_div

from ..native.frontend import inlined
from ..native.simd import call_native, fma, load, load_first, local, opaque, sum_lanes, zeros
from ..native.tasks import Buffer, Step, Task, task
from .blocks import Finish
from .grids import grid, offset_at
from .planning import Product, along, count, finishing

TALL, WIDE = 3, 4  # with a vector of each row and one of a column, these sums fill 16 registers
SUMS = TALL * WIDE


@functools.cache
def _dot_task(lanes: int) -> Task:
    @inlined
    def add_products(sums: Any, height: int, rows: Any, columns: Any, k: int, length: int) -> None:
        lefts = local(zeros(rows[0], lanes), TALL)
        for r in range(height):
            lefts[r] = load(rows[r] + k, lanes) if length == lanes else load_first(rows[r] + k, length, lanes)
        for c in range(WIDE):
            right = load(columns[c] + k, lanes) if length == lanes else load_first(columns[c] + k, length, lanes)
            for r in range(height):
                sums[r * WIDE + c] = fma(lefts[r], right, sums[r * WIDE + c])

    @inlined
    def tile(height: int, left: Any, columns: Any, depth: int, dots: Any) -> None:
        sums, rows = local(zeros(left, lanes), SUMS), local(left, TALL)
        for r in range(height):
            rows[r] = opaque(left + r * depth)
            for c in range(WIDE):
                sums[r * WIDE + c] = zeros(left, lanes)
        k = 0
        while k + lanes <= depth:
            add_products(sums, height, rows, columns, k, lanes)
            k = opaque(k + lanes)
        if k < depth:
            add_products(sums, height, rows, columns, k, depth % lanes)
        for i in range(height * WIDE):
            dots[i] = sum_lanes(sums[i])

    @task
    def multiply_rows(
        begin: int, end: int, arrays: tuple[Any, ...], lefts: Any, rights: Any, sizes: tuple[int, ...], finish: Finish
    ) -> None:
        """An item is WIDE columns of one matrix."""
        a, b, y, bias, addend = arrays
        rows, depth, width = sizes
        columns, dots = local(b, WIDE), local(y[0], SUMS)
        for item in range(begin, end):
            entry, first = divmod(item * WIDE, ceil_div(width, WIDE) * WIDE)
            left, right = a + offset_at(lefts, entry), b + offset_at(rights, entry)
            for c in range(WIDE):
                columns[c] = opaque(right + min(first + c, width - 1) * depth)
            held = min(WIDE, width - first)
            for top in range(0, rows, TALL):
                if rows - top == 1:
                    tile(1, left + top * depth, columns, depth, dots)
                elif rows - top == 2:
                    tile(2, left + top * depth, columns, depth, dots)
                else:
                    tile(TALL, left + top * depth, columns, depth, dots)
                for r in range(min(TALL, rows - top)):
                    for c in range(held):
                        place, value = (entry * rows + top + r) * width + first + c, dots[r * WIDE + c]
                        if finish.has_bias:
                            value += bias[first + c]
                        if finish.has_addend:
                            value += addend[place]
                        value = finish.bounds[0] if value < finish.bounds[0] else value
                        y[place] = finish.bounds[1] if value > finish.bounds[1] else value
            if finish.rule[0]:
                call_native(finish.rule[0], y + (entry * rows * width + first), rows, held, width, finish.rule + 1)

    return multiply_rows


def dot_steps(
    call: Call, product: Product, left: Buffer, right: Buffer, result: Buffer, bias: Buffer | None
) -> list[Step]:
    """For dense matrices: rows and columns are each `depth` adjacent elements."""
    batch, rows, depth, width = (count(product.batch), count(product.rows), count(product.depth), product.columns.size)
    lanes = product.registers.lanes(product.dtype)
    arrays, finish = finishing(product, (left, right, result), bias, call.epilogue)
    step = Step(
        _dot_task(lanes),
        batch * ceil_div(width, WIDE),
        arrays,
        grid(along(product.batch, "left")),
        grid(along(product.batch, "right")),
        (product.row_count, depth, width),
        finish,
        flops=2 * batch * rows * depth * width,
        bytes=batch * depth * width * np.dtype(product.dtype).itemsize,
    )
    return [step]
