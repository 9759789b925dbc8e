"""Turns a `Product` into steps: packing its right operand, and multiplying."""

import math
import struct
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np

from opframe.runtime.call import Call, Epilogue, Round, planning_round
from opframe.schema.size import ceil_div

from ..loops.epilogues import rule_table
from ..native import host
from ..native.tasks import Buffer, Step
from ..native.threads import Program
from . import macrokernel
from .blocking import RESULT_BYTES, blocking_of, most_mc
from .description import Product, along, count, k_runs
from .grids import grid
from .microkernel import STAGED_ROWS
from .panels import STAGED_LANES, packing_routine, staging_routine

T = TypeVar("T")

PARALLEL_ITEMS = 32  # a long sum with a small result is divided into parts until there are this many items
LEAST_PART = 512


def right_operand(product: Product, batch: Sequence[tuple[int, int]]) -> macrokernel.Right:
    return macrokernel.Right(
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
    """What the first method plans. The others are compiled too, as another batch size may prefer one."""
    for method in methods[1:] if planning_round.get() is not Round.LATER else ():
        method(replace(call, _extras=[]))
    return methods[0](call)


def packed_layout(product: Product, right: Buffer) -> tuple[Any, ...]:
    """All that decides what the packed right operand holds."""
    return right.offset, product.columns, tuple(along(product.matrices, "right")), tuple(along(product.k, "right"))


def packed_batch(product: Product, matrix_size: int) -> list[tuple[int, int]]:
    """The batch axes, with their strides in a right operand whose packed matrices lie one after another."""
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
    """The right operand is packed once if it is a constant or reused input, else ahead or on the way, as is cheaper."""
    if product.is_empty:
        return []
    dtype, size = product.dtype, product.packed_size
    steps = []
    if packed := size > 0 and call._is_worth_packing(right.slot):
        weights = replace(product, batch=tuple(product.matrices), rows=(), true_rows=None)
        pack = _packing(weights, right.offset, call.threads)
        layout = packed_layout(product, right)
        right = Buffer(call._packed_in_place_of(right.slot, size, dtype, pack, layout), dtype)
    else:
        uses = count([*product.batch, *product.rows]) // count(product.matrices)
        if planning_round.get() is not Round.LATER:
            pack_step(product, right, right)  # compiled even if unused, as another batch size may use it
        if packed := size > 0 and uses > 2 * most_mc(product, packed=False):
            panels = Buffer(call.workspace(size, dtype), dtype)
            ahead, right = pack_step(product, right, panels), panels
            steps.append(ahead)
    return [*steps, multiply_step(call, product, (left, right, result), bias, epilogue, packed=packed)]


@lru_cache(maxsize=256)
def _packing(product: Product, offset: int, threads: int) -> Program:
    return Program([pack_step(product, Buffer(0, product.dtype, offset), Buffer(1, product.dtype))], threads)


def long_product_steps(call: Call, product: Product, left: Buffer, right: Buffer, result: Buffer) -> list[Step]:
    """For a K that is one run, and may be far larger than the result, which must be dense."""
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
    right = right_operand(product, along(product.matrices, "right"))
    tall, wide = (64, 16) if right.column_stride == 1 else (macrokernel.MOST_KC, 1)
    items = count(product.matrices) * ceil_div(right.k, tall) * ceil_div(right.panel_count, wide)
    moved = 3 * product.packed_size * product.dtype.itemsize
    return Step(macrokernel.pack_panels, items, source, packed, right, tall, wide, bytes=moved)


@lru_cache(maxsize=256)
def _bounds(ends: bytes, dtype: np.dtype[Any]) -> np.ndarray:
    """They come as bytes, since 0.0 and -0.0 are equal keys."""
    with np.errstate(over="ignore"):  # a bound beyond float32 is no bound
        return np.array([*np.frombuffer(ends), -np.inf, np.inf], dtype)


def finishing(
    product: Product, operands: tuple[Buffer, Buffer, Buffer], bias: Buffer | None, epilogue: Epilogue
) -> tuple[tuple[Buffer, ...], macrokernel.Finish]:
    """The operands followed by bias and addend, for which the result stands in if absent, and their use."""
    dtype, result = product.dtype, operands[2]
    addend = result if epilogue.addend is None else Buffer(epilogue.addend, dtype, result.offset)
    bounds = _bounds(struct.pack("2d", epilogue.low, epilogue.high), dtype)
    rule = rule_table(epilogue.rule, dtype)
    biases = grid(along(product.batch, "bias"))
    finish = macrokernel.Finish(biases, int(bias is not None), int(epilogue.addend is not None), bounds, rule)
    return (*operands, bias or result, addend), finish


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
    """`operands` are left, right and result. A `packed` right operand holds its matrices' panels in order."""
    dtype, result = product.dtype, operands[2]
    arrays, finish = finishing(product, operands, bias, epilogue or Epilogue())
    starts, length, inner_stride = k_runs(product)
    k, outputs = count(product.k), count([*product.batch, *product.rows, product.columns])
    staged = product.is_staged
    blocking = blocking_of(product, call.threads, packed, parts)

    def scratch(size: int) -> Buffer:
        size += -size % host.CACHE_LINE
        return Buffer(call.workspace(call.threads * size, dtype), dtype, per_thread=size) if size else result

    strips = ceil_div(count(product.rows) // blocking.row_blocks + 2 * blocking.mr, STAGED_ROWS)
    strip_size = blocking.block_length * STAGED_ROWS + STAGED_LANES
    widest = min(macrokernel.PANELS_AT_ONCE * product.widest_panel, product.width)
    matrices = packed_batch(product, k * product.width) if packed else along(product.batch, "right")
    return Step(
        macrokernel.multiply_blocks,
        parts * blocking.batch * blocking.row_blocks * blocking.column_blocks,
        arrays,
        (
            scratch(staged * strips * strip_size),
            scratch((not packed) * blocking.block_runs * blocking.block_length * widest),
        ),
        macrokernel.Left(
            grid(along(product.batch, "left")),
            grid(along(product.rows, "left")),
            starts,
            len(starts),
            length,
            inner_stride,
            staging_routine(dtype) * staged,
        ),
        right_operand(product, matrices),
        macrokernel.Result(
            grid(along(product.batch, "result")), grid(along(product.rows, "result")), product.row_count, outputs
        ),
        finish,
        blocking,
        flops=2 * outputs * k,
        bytes=(outputs + product.packed_size) * dtype.itemsize,
    )
