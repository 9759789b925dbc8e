"""Cutting tensors into blocks, and the step that calls a routine on each."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import llvmlite.binding as llvm
import numpy as np
import numpy.typing as npt

from opframe.schema.formula import Formula

from ..native.simd import I64
from ..native.tasks import ARRAY_DATA, TUPLE_ITEMS, Buffer, Step, Task
from . import functions
from .code import Code, Variable
from .routines import ROUTINE, WORDS, Pattern, Variation, number_words


class Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]  # in elements, in each operand and then in the result
    tile: int = 1  # how much of it one block spans
    spread: int = 0  # along a reduced axis, the elements between the results of one tile and the next

    @property
    def tiles(self) -> int:
        return -(-self.size // self.tile)


def merged_axes(shape: Sequence[int], array_shapes: Sequence[Sequence[int]]) -> list[Axis]:
    """The fewest axes that walk `shape` through contiguous arrays that broadcast to it."""
    axes: list[Axis] = []
    passed = [1] * len(array_shapes)
    for back, size in enumerate(reversed(shape), 1):
        if size == 1:
            continue
        strides = tuple(n if back <= len(s) and s[-back] != 1 else 0 for n, s in zip(passed, array_shapes))
        passed = [n * size if stride else n for n, stride in zip(passed, strides)]
        if axes and strides == tuple(stride * axes[0].size for stride in axes[0].strides):
            axes[0] = axes[0]._replace(size=axes[0].size * size)
        else:
            axes.insert(0, Axis(size, strides))
    return axes


def pattern_of(rows: Axis, columns: Axis) -> Pattern:
    return tuple(Variation(a != 0, b != 0) for a, b in zip(rows.strides[:-1], columns.strides))


def tiled(axis: Axis, most: int, multiple: int = 1) -> Axis:
    """Cut into nearly equal tiles of about `most`. With several, none is shorter than `multiple`."""
    tiles = -(-axis.size // max(most, 1))
    tile = -(-axis.size // (tiles * multiple)) * multiple
    while tile < axis.size and 0 < axis.size % tile < multiple:
        tile += multiple
    return axis._replace(tile=min(tile, axis.size))


# The walk's table: a header, a row for each axis from the last, and the routine's strides, setting and numbers.
_ROUTINE, _ARRAY_COUNT, _AXIS_COUNT, _HEADER = range(4)
_TILES, _TILE, _SIZE, _STEPS = range(4)
# A step's words are `id(None)`, the table's address, and those of each buffer, which start with its slot.
_FIRST_BUFFER, _BUFFER_WORDS = 2, 3


def _walk_module() -> llvm.ModuleRef:
    code = Code(ROUTINE)
    builder, (words, arrays, begin, end, _) = code.builder, code.arguments
    table = builder.inttoptr(code.word(words, 1).ir, WORDS)
    count, rank = code.word(table, _ARRAY_COUNT), code.word(table, _AXIS_COUNT)
    routine = builder.inttoptr(code.word(table, _ROUTINE).ir, builder.function.type)
    rows = code.at(table, _HEADER)
    strides = code.at(rows, rank * (count + _STEPS))
    addresses, extents = builder.alloca(I64, count.ir), builder.alloca(I64, rank.ir)
    with code.loop(begin, end) as item:
        with code.loop(0, count) as i:
            array = code.word(arrays, code.word(words, i * _BUFFER_WORDS + _FIRST_BUFFER) + TUPLE_ITEMS)
            builder.store(code.word(builder.inttoptr(array.ir, WORDS), ARRAY_DATA).ir, code.at(addresses, i))
        rest = Variable(item)
        with code.loop(0, rank) as axis:
            row = code.at(rows, axis * (count + _STEPS))
            tiles, tile, size = (code.word(row, field) for field in (_TILES, _TILE, _SIZE))
            index = rest.get() - (quotient := rest.get() / tiles) * tiles
            rest.set(quotient)
            builder.store((size - index * tile).at_most(tile).ir, code.at(extents, axis))
            with code.loop(0, count) as i:
                moved = code.word(addresses, i) + index * code.word(row, i + _STEPS)
                builder.store(moved.ir, code.at(addresses, i))
        builder.call(routine, [addresses, strides, *(code.word(extents, k).ir for k in (2, 1, 0))])
    return code.finish()


class _Walk(Task):
    """Written as IR because a Numba task would be compiled again for each number of arrays."""

    def address(self, kinds: tuple[Any, ...]) -> int:
        return super().address(())

    def module(self, kinds: tuple[Any, ...]) -> Any:
        return _walk_module()


_walk = _Walk(_walk_module)


class Array(NamedTuple):
    slot: int
    shape: tuple[int, ...]
    dtype: npt.DTypeLike


def block_step(
    routine: int,
    axes: Sequence[Axis],
    arrays: Sequence[Array],
    formula: Formula,
    numbers: Sequence[np.generic],
    setting: int = 0,
) -> Step:
    """A step that calls `routine` on every block. The last three axes are its layers, rows and columns."""
    widths = [np.dtype(array.dtype).itemsize for array in arrays]
    table = [routine, len(arrays), len(axes)]
    for axis in reversed(axes):
        table += [axis.tiles, axis.tile, axis.size, *(s * w * axis.tile for s, w in zip(axis.strides, widths))]
        table[-1] += axis.spread * widths[-1]
    table += [stride * width for axis in axes[-3:-1] for stride, width in zip(axis.strides, widths)]
    table += [setting, *number_words(numbers)]
    elements = math.prod(axis.size for axis in axes)
    moved = sum(math.prod(array.shape) * width for array, width in zip(arrays, widths))
    items = math.prod(axis.tiles for axis in axes)
    buffers = [Buffer(array.slot, array.dtype) for array in arrays]
    return Step(_walk, items, np.array(table, np.int64), *buffers, bytes=moved / 2, flops=elements * _cost(formula))


def _cost(formula: Formula) -> float:
    """About how many of a matrix product's flops take as long as one element."""
    costs = dict.fromkeys(("Sin", "Cos"), 400) | dict.fromkeys(("Div", "Sqrt"), 6) | {"Operand": 0, "Constant": 0}
    total = 0.0
    for step in formula.instructions:
        if step.op in functions.POLYNOMIALS:
            total += 24 if step.dtype == np.float32 else 400
        else:
            total += costs.get(step.op, 1)
    return total
