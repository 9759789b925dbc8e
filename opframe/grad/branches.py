"""Keeping the branch that `np.where` does not take out of a formula's gradient.

That branch gets a gradient of 0, but 0 times an infinite slope is NaN. So each value enters a branch through a
`Where` of its own, whose gradient drops whatever comes back: `where(x > 0, log(x), 0)` is differentiated as
`where(x > 0, log(where(x > 0, x, 1)), 0)`.
"""

import functools
import itertools
import math
from typing import TypeAlias

from opframe.schema.formula import Formula, Tape, Term

# The branches that an instruction lies in, outermost first: each a Where's index and its operand, 1 or 2.
_Path: TypeAlias = tuple[tuple[int, int], ...]


def _shared(first: _Path, second: _Path) -> _Path:
    return tuple(a for a, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(first, second)))


def _paths(formula: Formula) -> dict[int, _Path]:
    """An instruction lies in a branch if nothing outside that branch reads it."""
    paths: dict[int, _Path] = {len(formula.instructions) - 1: ()}
    for index, step in reversed(list(enumerate(formula.instructions))):
        for position, operand in enumerate(step.operands):
            path = (*paths[index], (index, position)) if step.op == "Where" and position else paths[index]
            is_source = formula.instructions[operand].op in ("Operand", "Constant")
            paths[operand] = () if is_source else _shared(paths.get(operand, path), path)
    return paths


@functools.lru_cache(maxsize=256)
def with_guarded_branches(formula: Formula) -> Formula:
    """A formula of the same value."""
    steps, paths, tape = formula.instructions, _paths(formula), Tape()
    terms: dict[int, Term] = {}

    def read(operand: int, path: _Path) -> int:
        term = terms[operand]
        if term.dtype.kind == "f" and steps[operand].op != "Constant":
            for where, position in path[len(paths[operand]) :]:
                branches = (term, 1) if position == 1 else (1, term)
                term = tape.apply("Where", terms[steps[where].operands[0]], *branches)
        return term.index

    # A branch goes just before its Where, and so after the condition that its guards need.
    for index in sorted(paths, key=lambda index: (*(where for where, _ in paths[index]), index, math.inf)):
        operands = tuple(read(operand, paths[index]) for operand in steps[index].operands)
        terms[index] = tape.append(steps[index]._replace(operands=operands))
    return Formula(tuple(tape.indices)[: terms[len(steps) - 1].index + 1], formula.operand_dtypes)
