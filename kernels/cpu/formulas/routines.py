"""Block routines: the loops around a formula.

Hundreds of formulas get compiled, so these are built as LLVM IR, which is many times quicker than Numba.
A routine is `void(int64* addresses, int64* strides, int64 layers, int64 rows, int64 columns)`. It gets the
address of the block in each operand and then in the result, and likewise their strides in bytes: all
those between layers, then all those between rows. One more word, its setting, follows them, and then a word
for each number that was lifted out of the formula.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir

from opframe.schema.formula import Formula
from opframe.schema.tensor import DType

from ...rules.values import BOOL, Value
from ..native import cache, frontend, host
from ..native.simd import I8, I64
from . import functions
from .code import Code

WORDS = I64.as_pointer()
ROUTINE = (WORDS, WORDS, I64, I64, I64)
NARROW_LANES = 4


class Variation(NamedTuple):
    """Whether an operand changes from row to row, and along a row, where it is then contiguous."""

    rows: bool
    columns: bool


Pattern = tuple[Variation, ...]


def number_words(numbers: Sequence[np.generic]) -> list[int]:
    """Each number at the start of a word."""
    words: list[int] = np.frombuffer(
        b"".join(number.tobytes().ljust(8, b"\0") for number in numbers), np.int64
    ).tolist()
    return words


def load_numbers(code: Code, words: ir.Value, dtypes: Sequence[DType]) -> list[Value]:
    return [code.load(code.builder.bitcast(code.at(words, i), I8.as_pointer()), 0, d, 1) for i, d in enumerate(dtypes)]


class _Number(Value):
    """A lifted number is never NaN, so a clamp to it stays one instruction."""

    def is_nan(self) -> Value:
        return Value.constant(self.builder, False, BOOL, self.lanes)


class Block(NamedTuple):
    """A routine's view of its arrays, the result being the last. The formula's last operands are `numbers`."""

    code: Code
    formula: Formula
    pattern: Pattern
    starts: list[Any]
    layer_strides: list[Value]
    row_strides: list[Value]
    numbers: list[Value]

    @staticmethod
    def of_routine(code: Code, formula: Formula, pattern: Pattern) -> "Block":
        addresses, strides = code.arguments[:2]
        count = len(pattern) + 1
        starts = [code.builder.inttoptr(code.word(addresses, i).ir, I8.as_pointer()) for i in range(count)]
        steps = [code.word(strides, i) for i in range(2 * count)]
        row_strides = [s if v.rows else code.integer(0) for s, v in zip(steps[count:], pattern)]
        numbers = load_numbers(code, code.at(strides, 2 * count + 1), formula.operand_dtypes[len(pattern) :])
        return Block(code, formula, pattern, starts, steps[:count], [*row_strides, steps[-1]], numbers)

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
            for i, dtype in enumerate(self.formula.operand_dtypes[: len(self.pattern)])
        ]
        operands += [_Number(self.code.builder, number.splat(lanes).ir, number.dtype) for number in self.numbers]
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
