"""Block routines, the loops around a formula, and the walk that calls one on each block of a tensor.

Hundreds of formulas get compiled, so these are built as LLVM IR, which is many times quicker than Numba.
A routine is `void(int64* addresses, int64* strides, int64 layers, int64 rows, int64 columns)`. It gets the
address of the block in each operand and then in the result, and likewise their strides in bytes: all
those between layers, then all those between rows. One more word, its setting, follows them.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import llvmlite.binding as llvm
import numpy as np
import numpy.typing as npt
from llvmlite import ir

from opframe.schema.formula import Formula

from ..rules.values import Value, memory_type
from . import functions
from .native import cache, frontend, host
from .native.simd import I8, I32, I64
from .native.tasks import _ARRAY_DATA, _TUPLE_ITEMS, Buffer, Step, Task

WORDS = I64.as_pointer()
ROUTINE = (WORDS, WORDS, I64, I64, I64)
NARROW_LANES = 4


class Variable:
    """A value that loops can change. It lives in a register once optimised."""

    def __init__(self, start: Value) -> None:
        self._builder, self._dtype = start.builder, start.dtype
        with self._builder.goto_entry_block():
            self._slot = self._builder.alloca(start.ir.type)
        self.set(start)

    def get(self) -> Value:
        return Value(self._builder, self._builder.load(self._slot), self._dtype)

    def set(self, value: Value) -> None:
        self._builder.store(value.ir, self._slot)


class Code:
    """The entry function of a module, being written. Its integers are `Value`s of int64."""

    def __init__(self, argument_types: Sequence[ir.Type]) -> None:
        self.module = ir.Module()
        function = ir.Function(self.module, ir.FunctionType(ir.VoidType(), argument_types), cache.ENTRY)
        function.attributes.add("nounwind")
        self.builder = ir.IRBuilder(function.append_basic_block())
        self.arguments = [Value(self.builder, a, np.int64) if a.type == I64 else a for a in function.args]

    def integer(self, number: Value | int) -> Value:
        return number if isinstance(number, Value) else Value.constant(self.builder, number, np.int64)

    def at(self, pointer: Any, index: Value | int) -> Any:
        return self.builder.gep(pointer, [self.integer(index).ir])

    def word(self, pointer: Any, index: Value | int) -> Value:
        return Value(self.builder, self.builder.load(self.at(pointer, index)), np.int64)

    def stack(self, kind: ir.Type, count: int) -> Any:
        with self.builder.goto_entry_block():
            return self.builder.alloca(kind, size=count)

    def disguised(self, pointer: Any) -> Any:
        """The same pointer, though LLVM cannot tell.

        It turns storing either a new value or the one just loaded into a masked store, which is slow on AMD.
        """
        return self.builder.asm(ir.FunctionType(pointer.type, [pointer.type]), "", "=r,0", [pointer], False)

    def _element(self, pointer: Any, index: Value | int, dtype: np.dtype[Any], lanes: int) -> Any:
        first = self.at(pointer, self.integer(index) * dtype.itemsize)
        return self.builder.bitcast(first, memory_type(dtype, lanes).as_pointer())

    def load(self, pointer: Any, index: Value | int, dtype: np.dtype[Any], lanes: int) -> Value:
        """From `index` elements past a pointer to bytes."""
        loaded = self.builder.load(self._element(pointer, index, dtype, lanes), align=1)
        return Value.from_memory(self.builder, loaded, dtype)

    def store(self, pointer: Any, index: Value | int, value: Value) -> None:
        self.builder.store(value.to_memory(), self._element(pointer, index, value.dtype, value.lanes), align=1)

    def stream(self, pointer: Any, index: Value, value: Value) -> None:
        """A store that bypasses the caches. It must be aligned to one register, and fenced afterwards."""
        address = self._element(pointer, index, value.dtype, value.lanes)
        alignment = min(host.VECTOR_BYTES, value.lanes * value.dtype.itemsize)
        stored = self.builder.store(value.to_memory(), address, align=alignment)
        stored.set_metadata("nontemporal", self.module.add_metadata([I32(1)]))

    @contextlib.contextmanager
    def loop(self, start: Value | int, stop: Value | int, step: int = 1) -> Iterator[Value]:
        """Like `range`. LLVM is kept from unrolling or cloning it, which would triple the time to compile."""
        builder, index = self.builder, Variable(self.integer(start))
        test, body, done = (builder.append_basic_block() for _ in range(3))
        builder.branch(test)
        builder.position_at_end(test)
        current = index.get()
        builder.cbranch((current < stop).ir, body, done)
        builder.position_at_end(body)
        yield current
        index.set(current + step)
        hint = self.module.add_metadata([test.name])
        hint.operands = (hint, self.module.add_metadata(["llvm.loop.unroll.disable"]))
        builder.branch(test).set_metadata("llvm.loop", hint)
        builder.position_at_end(done)

    def finish(self) -> llvm.ModuleRef:
        self.builder.ret_void()
        return llvm.parse_assembly(str(self.module))


class Variation(NamedTuple):
    """Whether an operand changes from row to row, and along a row, where it is then contiguous."""

    rows: bool
    columns: bool


Pattern = tuple[Variation, ...]


class Block(NamedTuple):
    """A routine's view of its arrays, the result being the last."""

    code: Code
    formula: Formula
    pattern: Pattern
    starts: list[Any]
    layer_strides: list[Value]
    row_strides: list[Value]

    @staticmethod
    def of_routine(code: Code, formula: Formula, pattern: Pattern) -> "Block":
        addresses, strides = code.arguments[:2]
        count = len(pattern) + 1
        starts = [code.builder.inttoptr(code.word(addresses, i).ir, I8.as_pointer()) for i in range(count)]
        steps = [code.word(strides, i) for i in range(2 * count)]
        row_strides = [s if v.rows else code.integer(0) for s, v in zip(steps[count:], pattern)]
        return Block(code, formula, pattern, starts, steps[:count], [*row_strides, steps[-1]])

    def setting(self) -> Value:
        return self.code.word(self.code.arguments[1], 2 * len(self.starts))

    def row(self, row: Value | int, layer: Value | int = 0) -> "Block":
        """The block from that row on."""
        strides = zip(self.starts, self.layer_strides, self.row_strides)
        return self._replace(starts=[self.code.at(start, a * layer + b * row) for start, a, b in strides])

    def constants(self) -> dict[int, Value]:
        """The operands that are constant along the first row, read once: LLVM cannot know that they stay."""
        dtypes = self.formula.operand_dtypes
        return {i: self.code.load(self.starts[i], 0, dtypes[i], 1) for i, v in enumerate(self.pattern) if not v.columns}

    def evaluate(self, constants: dict[int, Value], column: Value, lanes: int) -> Value:
        """The formula at some columns of the first row."""
        operands = [
            constants[i].splat(lanes) if i in constants else self.code.load(self.starts[i], column, dtype, lanes)
            for i, dtype in enumerate(self.formula.operand_dtypes)
        ]
        return functions.emit(self.code.builder, self.formula, operands, lanes)


@functools.cache
def compiled(build: Callable[..., llvm.ModuleRef], *arguments: Any) -> int:
    """The address of the code that `build(*arguments)` makes. The arguments' reprs must identify them."""
    key = f"{build.__qualname__}{arguments!r}{frontend.source_digest(build.__module__)}"
    return cache.entry_point(build.__name__.strip("_"), key, lambda: build(*arguments))


def lane_choices(formula: Formula) -> list[int]:
    """The vector lengths that a formula runs at, longest first. A row needs one that fits inside it."""
    longest = min(host.lanes(step.dtype) for step in formula.instructions)
    return sorted({longest, min(longest, 2 * NARROW_LANES), min(longest, NARROW_LANES), 1}, reverse=True)


def lanes_for(formula: Formula, columns: int) -> int:
    return next(lanes for lanes in lane_choices(formula) if lanes <= columns)


def bounded(columns: Value, formula: Formula, lanes: int) -> Value:
    """The same number, with the bound that `lanes` implies, so that LLVM drops a short row's loops."""
    longer = [choice for choice in lane_choices(formula) if choice > lanes]
    return columns.bits().at_most(longer[-1] - 1).view(np.int64) if longer else columns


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


# The walk's table: a header, the routine's strides, and a row for each axis from the last.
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
    strides = code.at(table, _HEADER)
    addresses, extents = builder.alloca(I64, count.ir), builder.alloca(I64, rank.ir)
    with code.loop(begin, end) as item:
        with code.loop(0, count) as i:
            array = code.word(arrays, code.word(words, i * _BUFFER_WORDS + _FIRST_BUFFER) + _TUPLE_ITEMS)
            builder.store(code.word(builder.inttoptr(array.ir, WORDS), _ARRAY_DATA).ir, code.at(addresses, i))
        rest = Variable(item)
        with code.loop(0, rank) as axis:
            row = code.at(strides, count * 2 + 1 + axis * (count + _STEPS))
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


def walk(routine: int, axes: Sequence[Axis], arrays: Sequence[Array], formula: Formula, setting: int = 0) -> Step:
    """A step that calls `routine` on every block. The last three axes are its layers, rows and columns."""
    widths = [np.dtype(array.dtype).itemsize for array in arrays]
    table = [routine, len(arrays), len(axes)]
    table += [stride * width for axis in axes[-3:-1] for stride, width in zip(axis.strides, widths)]
    table.append(setting)
    for axis in reversed(axes):
        table += [axis.tiles, axis.tile, axis.size, *(s * w * axis.tile for s, w in zip(axis.strides, widths))]
        table[-1] += axis.spread * widths[-1]
    elements = math.prod(axis.size for axis in axes)
    moved = sum(math.prod(array.shape) * width for array, width in zip(arrays, widths))
    items = math.prod(axis.tiles for axis in axes)
    buffers = [Buffer(array.slot, array.dtype) for array in arrays]
    return Step(_walk, items, np.array(table, np.int64), *buffers, bytes=moved / 2, flops=elements * cost(formula))


def cost(formula: Formula) -> float:
    """About how many of a matrix product's flops take as long as one element."""
    costs = dict.fromkeys(("Sin", "Cos"), 400) | dict.fromkeys(("Div", "Sqrt"), 6) | {"Operand": 0, "Constant": 0}
    total = 0.0
    for step in formula.instructions:
        if step.op in functions.POLYNOMIALS:
            total += 24 if step.dtype == np.float32 else 400
        else:
            total += costs.get(step.op, 1)
    return total
