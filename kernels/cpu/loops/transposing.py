"""The routine that every transposing copy of a kernel calls. It is compiled once for each width of element."""

import functools

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir

from opframe.schema.tensor import DType

from ...rules.values import IrValue, where
from ..native import cache, frontend, host
from ..native.simd import I8, I32, I64
from .code import Code

# void(source, target, rows, columns, source's stride between rows, target's stride between columns), in elements
ROUTINE = ir.FunctionType(ir.VoidType(), [I8.as_pointer()] * 2 + [I64] * 4)


def _transposed(rows: list[IrValue]) -> list[IrValue]:
    """Each round interleaves the first half of the rows with the second."""
    side, builder = len(rows), rows[0].builder
    for _ in range(side.bit_length() - 1):
        orders = [[lane + offset for lane in range(k, k + side // 2) for offset in (0, side)] for k in (0, side // 2)]
        rows = [
            IrValue(builder, builder.shuffle_vector(a.ir, b.ir, ir.VectorType(I32, side)(order)), a.dtype)
            for a, b in zip(rows, rows[side // 2 :])
            for order in orders
        ]
    return rows


def _square(code: Code, source: ir.Value, stride: IrValue, side: int, dtype: DType) -> list[IrValue]:
    """The columns of a square of the source."""
    builder, quarter = code.builder, 16 // dtype.itemsize
    if side <= quarter:
        return _transposed([code.load(source, stride * row, dtype, side) for row in range(side)])
    # x86 shuffles quickly only within 16 bytes, so the halves of the vectors change places as they are loaded.
    columns = []
    for first in (0, quarter):
        halves = [
            _transposed([code.load(source, stride * (top + row) + first, dtype, quarter) for row in range(quarter)])
            for top in (0, quarter)
        ]
        columns += [
            IrValue(builder, builder.shuffle_vector(a.ir, b.ir, ir.VectorType(I32, side)(list(range(side)))), dtype)
            for a, b in zip(*halves)
        ]
    return columns


def _module(itemsize: int) -> llvm.ModuleRef:
    code, dtype = Code(ROUTINE.args), np.dtype(f"f{itemsize}")
    source, target, rows, columns, row_stride, column_stride = code.arguments
    for side in sorted({min(host.VECTOR_BYTES, 32) // itemsize, 16 // itemsize, 1}, reverse=True):
        with code.builder.if_then(((rows >= side) & (columns >= side)).ir):
            # The longer side is the outer loop, so that both arrays are walked in a few streams.
            by_rows = rows >= columns
            outer_end, inner_end = (where(by_rows, a, b) for a, b in ((rows, columns), (columns, rows)))
            with (
                code.loop(0, outer_end, 16) as band,
                code.loop(0, inner_end, side) as inner,
                code.loop(band, (band + 16).at_most(outer_end), side) as outer,
            ):
                # The last square of each side moves back to overlap the one before.
                row = where(by_rows, outer, inner).at_most(rows - side)
                column = where(by_rows, inner, outer).at_most(columns - side)
                start = code.at(source, (row * row_stride + column) * itemsize)
                for k, values in enumerate(_square(code, start, row_stride, side, dtype)):
                    code.store(target, (column + k) * column_stride + row, values)
            code.builder.ret_void()
    return code.finish()


@functools.cache
def routine_address(itemsize: int) -> int:
    return cache.entry_point("transpose", f"{itemsize}{frontend.source_digest(__name__)}", lambda: _module(itemsize))
