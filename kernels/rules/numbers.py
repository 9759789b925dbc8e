"""Lifting the numbers out of a loop, so that one kernel serves every size and every value of an attribute."""

import functools
from collections.abc import Sequence

import numpy as np

from opframe.loops import rewriting
from opframe.loops.loop import Formula, operands_of
from opframe.loops.nodes import Node
from opframe.loops.primitives import INT64

from .polynomials import QUICK_EXPONENTS


def lifted_numbers(steps: Sequence[Node]) -> list[Node]:
    """The constants among these nodes that a kernel takes as arguments. They are all finite.

    Those stay that save whole instructions: 0, 1 and -1, some exponents, an integer divisor, and the int64 that
    places are made of. So does float16, which CUDA takes in another form.
    """
    kept = {step.args[1] for step in steps if step.op == "Pow" and step.args[1].number in QUICK_EXPONENTS}
    kept |= {step.args[1] for step in steps if step.op in ("Div", "FloorDiv", "Mod") and step.dtype.kind != "f"}
    constants = [step for step in steps if step.op == "Constant" and step.dtype not in (INT64, np.float16)]
    return [
        step
        for step in constants
        if step not in kept and np.isfinite(step.number) and step.number.item() not in (0, 1, -1)
    ]


@functools.lru_cache(maxsize=4096)
def lift_numbers(formula: Formula) -> tuple[Formula, tuple[np.generic, ...]]:
    """The formula with those constants as further operands, and their values.

    `x * 0.3 + 1` becomes `x * a + 1`, with `(0.3,)`.
    """
    numbers = lifted_numbers(formula.steps)
    dtypes = (*formula.operand_dtypes, *(number.dtype for number in numbers))
    results = rewriting.replace(formula.results, dict(zip(numbers, operands_of(dtypes)[len(formula.operand_dtypes) :])))
    return Formula(tuple(results), dtypes), tuple(number.number for number in numbers)
