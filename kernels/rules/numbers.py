"""Lifting the numbers out of a loop, so that one kernel serves every size and every value of an attribute."""

from collections.abc import Sequence

import numpy as np

from opframe.loops.nodes import Node
from opframe.loops.primitives import INT64
from opframe.schema.tensor import HALVES

from .polynomials import QUICK_EXPONENTS


def lifted_numbers(steps: Sequence[Node]) -> list[Node]:
    """Return the constants among these nodes that a kernel takes as arguments. They are all finite.

    A constant stays in the code if that saves whole instructions: 0, 1 and -1, some exponents, an integer divisor,
    and the int64 values that places are made of. So does a 16-bit float, which a CUDA launch cannot pass as a number.
    """
    kept = {step.args[1] for step in steps if step.op == "Pow" and step.args[1].number in QUICK_EXPONENTS}
    kept |= {step.args[1] for step in steps if step.op in ("Div", "FloorDiv", "Mod") and step.dtype.kind != "f"}
    constants = [step for step in steps if step.op == "Constant" and step.dtype not in (INT64, *HALVES)]
    return [
        step
        for step in constants
        if step not in kept and np.isfinite(step.number) and step.number.item() not in (0, 1, -1)
    ]
