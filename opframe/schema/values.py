"""The `values` field: bounds that an input's data must keep, such as those of an index."""

import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from opframe.errors import ShapeError
from opframe.schema.declaration import Operand
from opframe.schema.tensor import Array

_RELATIONS = {
    "min": (">=", operator.ge),
    "above": (">", operator.gt),
    "max": ("<=", operator.le),
    "below": ("<", operator.lt),
}


class ValueRange(NamedTuple):
    """The bounds of one input, evaluated for one call."""

    op: str
    input: str
    bounds: Mapping[str, Any]  # the keys are those of `_RELATIONS`
    origin: str | None = None

    def check(self, array: Array) -> None:
        if array.size == 0:
            return
        lowest, highest = array.min().item(), array.max().item()  # a NaN makes both NaN, which fails any bound
        for end, bound in self.bounds.items():
            symbol, holds = _RELATIONS[end]
            if not holds(lowest if end in ("min", "above") else highest, bound):
                index = tuple(map(int, np.argwhere(~holds(array, bound))[0]))
                raise ShapeError(
                    f"{self.op} needs {self.input} {symbol} {bound}, but {self.input}{list(index)} = {array[index]}"
                    + (f"\n  added at {self.origin}" if self.origin else "")
                )


def value_range(op: str, operand: Operand, known: Mapping[str, object], origin: str | None = None) -> ValueRange:
    return ValueRange(op, operand.name, {end: bound(known) for end, bound in operand.values.items()}, origin)
