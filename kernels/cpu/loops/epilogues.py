"""An epilogue's rule, as a routine that a hand-written kernel calls on each block of its result."""

import functools

import llvmlite.binding as llvm
import numpy as np
import numpy.typing as npt

from opframe.loops import nodes, places
from opframe.loops.loop import Formula, spelling
from opframe.loops.nodes import Node
from opframe.schema.size import symbol

from ...loops.costs import Estimates
from ...loops.loads import load
from ...loops.stages import Statement
from ...rules.numbers import lifted_numbers
from ...rules.values import IrValue
from ..native import cache, frontend
from ..native.simd import I8, I64
from .code import Code
from .compiling import WORDS, bits_of, load_argument
from .memory import Memory
from .nests import NestCostModel
from .writing import Frame, NestWriter

_SIZES = {"rows": 8, "columns": 64, "row_stride": 256}  # the routine's arguments, with values that are typical


def _module(rule: Formula) -> llvm.ModuleRef:
    code, numbers = Code((I8.as_pointer(), I64, I64, I64, WORDS)), lifted_numbers(rule.steps)
    start, *sizes, words = code.arguments
    rows, columns, row_stride = map(symbol, _SIZES)
    row, column = nodes.index(rows), nodes.index(columns)
    element = load(nodes.array(0, (rows, row_stride), rule.dtype), places.Linear({row: row_stride, column: 1}, 0))
    (result,) = rule.on([element])
    _, nest = NestCostModel([row, column], [Statement(element, result)], column, Estimates(_SIZES)).best()

    def argument(step: Node) -> IrValue | None:
        if step.op == "Size":
            return sizes[[*_SIZES].index(step.attr)]
        return load_argument(code, code.at(words, numbers.index(step)), step) if step in numbers else None

    NestWriter(Frame(code, Memory(code), argument, lambda _: start, {}), nest).write()
    return code.finish()


@functools.lru_cache(maxsize=1024)
def block_routine(rule: Formula) -> int:
    """The address of `void(pointer, rows, columns, row_stride, numbers)`, which applies `rule` in place.

    The stride is in elements, and `numbers` points to the words of those that are lifted out of the rule.
    """
    numbers = lifted_numbers(rule.steps)
    key = spelling(rule.results, lambda step: numbers.index(step) if step in numbers else step.attr)
    return cache.entry_point("epilogue", key + frontend.source_digest(__name__), lambda: _module(rule))


def rule_table(rule: Formula | None, dtype: npt.DTypeLike) -> npt.NDArray[np.int64]:
    """An epilogue's rule as tasks take it: the address of its block routine, or 0 for none, and then its numbers."""
    if rule is None:
        return np.zeros(1, np.int64)
    assert rule.operand_dtypes == (rule.dtype,) == (np.dtype(dtype),)
    words = [block_routine(rule), *map(bits_of, lifted_numbers(rule.steps))]
    return np.array(words, np.uint64).view(np.int64)
