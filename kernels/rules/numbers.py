"""Lifting the numbers out of a formula, so that one kernel serves every size and every value of an attribute."""

import functools

import numpy as np

from opframe.schema.formula import Formula, Instruction

from .polynomials import QUICK_EXPONENTS


def _is_lifted(step: Instruction, is_exponent: bool) -> bool:
    """A few values stay, because they save whole instructions. So does float16, which CUDA takes in another form."""
    if step.op != "Constant" or step.dtype == np.float16 or not np.isfinite(step.constant):
        return False
    return step.constant.item() not in (0, 1, -1, *(QUICK_EXPONENTS if is_exponent else ()))


@functools.lru_cache(maxsize=4096)
def lift_numbers(formula: Formula) -> tuple[Formula, tuple[np.generic, ...]]:
    """The formula with its constants as further operands, and their values, which are finite.

    `x * 0.3 + 1` becomes `x * a + 1`, with `(0.3,)`.
    """
    exponents = {step.operands[1] for step in formula.instructions if step.op == "Pow"}
    instructions, dtypes, numbers = list(formula.instructions), list(formula.operand_dtypes), []
    for index, step in enumerate(formula.instructions):
        if _is_lifted(step, index in exponents):
            instructions[index] = Instruction("Operand", (), step.dtype, len(dtypes))
            dtypes.append(step.dtype)
            numbers.append(step.constant)
    return Formula(tuple(instructions), tuple(dtypes)), tuple(numbers)
