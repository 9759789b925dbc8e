"""Turns a `Product` into steps: packing its right operand, and multiplying."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import TypeVar

from opframe.runtime.call import Call, Epilogue, Round, planning_round
from opframe.schema.size import ceil_div

from ..native.tasks import Buffer, Step
from ..native.threads import Program
from . import macrokernel
from .blocking import RESULT_BYTES, blocking_of, most_mc
from .description import Product, along, count, k_runs
from .epilogue import product_epilogue
from .grids import grid
from .microkernel import STAGED_ROWS
from .panels import MOST_KC, RightOperand, pack_panels, packing_routine, staged_group_stride, staging_routine
from .sharing import thread_scratch

T = TypeVar("T")

PARALLEL_ITEMS = 32  # a long sum with a small result is divided into parts until there are this many items
LEAST_PART = 512


def _right_operand(product: Product, batch: Sequence[tuple[int, int]]) -> RightOperand:
    return RightOperand(
        batch=grid(batch),
        rows=grid(along(product.k, "right")),
        k=count(product.k),
        column_stride=product.columns.right if product.columns.size > 1 and count(product.k) else 1,
        panels=product.panels,
        panel_count=len(product.panels),
        width=product.width,
        packing_routine=packing_routine(product.registers, product.dtype),
    )


def first_of(call: Call, methods: Sequence[Callable[[Call], T]]) -> T:
    """Returns what the first method plans. The others are compiled too, since another batch size may prefer one."""
    for method in methods[1:] if planning_round.get() is not Round.LATER else ():
        method(replace(call, _extras=[]))
    return methods[0](call)


def packed_batch(product: Product, matrix_size: int) -> list[tuple[int, int]]:
    """Returns the batch axes with their strides in a packed right operand, whose matrices lie one after another."""
    sizes = [axis.size if axis.right else 1 for axis in product.batch]
    return [
        (axis.size, math.prod(sizes[i + 1 :]) * matrix_size if axis.right else 0)
        for i, axis in enumerate(product.batch)
    ]


def product_steps(
    call: Call,
    product: Product,
    left: Buffer,
    right: Buffer,
    result: Buffer,
    bias: Buffer | None = None,
    epilogue: Epilogue | None = None,
) -> list[Step]:
    """Plans a product. Its right operand is packed in one of three ways:

    - once for all runs, if it is a constant or other ops of the plan read it too;
    - by a step before the product, if many rows use it;
    - otherwise by each item for itself, a few panels at a time.
    """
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
            tuple(along(product.matrices, "right")),
            tuple(along(product.k, "right")),
        )
        right = Buffer(call._packed_in_place_of(right.slot, size, dtype, pack, layout), dtype)
    else:
        uses = count([*product.batch, *product.rows]) // count(product.matrices)
        if planning_round.get() is not Round.LATER:
            pack_step(product, right, right)  # it is compiled even if unused, for other batch sizes
        if packed := size > 0 and uses > 2 * most_mc(product, packed=False):
            panels = Buffer(call.workspace(size, dtype), dtype)
            ahead, right = pack_step(product, right, panels), panels
            steps.append(ahead)
    return [*steps, multiply_step(call, product, (left, right, result), bias, epilogue, packed=packed)]


@lru_cache(maxsize=256)
def _packing(product: Product, offset: int, threads: int) -> Program:
    return Program([pack_step(product, Buffer(0, product.dtype, offset), Buffer(1, product.dtype))], threads)


def split_k_steps(call: Call, product: Product, left: Buffer, right: Buffer, result: Buffer) -> list[Step]:
    """Plans a product whose K may be far larger than its result, as that of a weight gradient is.

    K must be one run, and the result contiguous. The number of parts depends on the sizes and not on the threads.
    """
    if product.is_empty:
        return []
    dtype, k = product.dtype, count(product.k)
    size = count([*product.batch, *product.rows, product.columns])
    items = max(count(product.batch), size * dtype.itemsize // RESULT_BYTES)
    wanted = max(min(PARALLEL_ITEMS // items, k // LEAST_PART), 1)
    parts = 1 << wanted.bit_length() - 1
    partial = Buffer(call.workspace(parts * size, dtype), dtype) if parts > 1 else result
    multiply = multiply_step(call, product, (left, right, partial), packed=False, parts=parts)
    items = ceil_div(size, macrokernel.SUM_LANES) if parts > 1 else 0
    return [
        multiply,
        Step(macrokernel.sum_parts, items, partial, result, parts, size, bytes=parts * size * dtype.itemsize),
    ]


def pack_step(product: Product, source: Buffer, packed: Buffer) -> Step:
    right = _right_operand(product, along(product.matrices, "right"))
    kc, panels_at_once = (64, 16) if right.column_stride == 1 else (MOST_KC, 1)
    items = count(product.matrices) * ceil_div(right.k, kc) * ceil_div(right.panel_count, panels_at_once)
    moved = 3 * product.packed_size * product.dtype.itemsize
    return Step(pack_panels, items, source, packed, right, kc, panels_at_once, bytes=moved)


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
    """`operands` are the left operand, the right one and the result. `packed` says that the right one is in panels."""
    dtype, result = product.dtype, operands[2]
    arrays, planned_epilogue = product_epilogue(product, operands, bias, epilogue or Epilogue())
    starts, length, inner_stride = k_runs(product)
    k, outputs = count(product.k), count([*product.batch, *product.rows, product.columns])
    staged = product.is_staged
    blocking = blocking_of(product, call.threads, packed, parts)

    def scratch(size: int) -> Buffer:
        return thread_scratch(call, size, dtype) if size else result

    staged_groups = ceil_div(count(product.rows) // blocking.row_blocks + 2 * blocking.mr, STAGED_ROWS)
    staged_size = staged_groups * staged_group_stride(blocking.block_length) if staged else 0
    widest = min(macrokernel.PANELS_AT_ONCE * product.widest_panel, product.width)
    own_panels_size = 0 if packed else blocking.block_runs * blocking.block_length * widest
    matrices = packed_batch(product, k * product.width) if packed else along(product.batch, "right")
    return Step(
        macrokernel.multiply_blocks,
        parts * blocking.batch * blocking.row_blocks * blocking.column_blocks,
        arrays,
        (scratch(staged_size), scratch(own_panels_size)),
        macrokernel.LeftOperand(
            batch=grid(along(product.batch, "left")),
            rows=grid(along(product.rows, "left")),
            runs=starts,
            run_count=len(starts),
            run_length=length,
            inner_stride=inner_stride,
            staging_routine=staging_routine(dtype) * staged,  # it is compiled even if unused, for other sizes
        ),
        _right_operand(product, matrices),
        macrokernel.ProductResult(
            batch=grid(along(product.batch, "result")),
            rows=grid(along(product.rows, "result")),
            row_count=product.row_count,
            part_stride=outputs,
        ),
        planned_epilogue,
        blocking,
        flops=2 * outputs * k,
        bytes=(outputs + product.packed_size) * dtype.itemsize,
    )
