"""The dtype that a scalar or a list takes as an op's input."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opframe.schema.declaration import OpSchema
from opframe.schema.tensor import DTYPES, is_float


def expected_dtype(schema: OpSchema, inputs: Sequence[Any], position: int) -> Any:
    """That of another input with the same type variable, or the only one allowed; else `None`."""
    variable = schema.input_at(position).dtype
    if variable not in schema.types:
        return DTYPES[variable]
    siblings = [other for operand, other in schema.by_input(inputs) if operand.dtype == variable]
    for other in sorted(siblings, key=lambda other: isinstance(other, np.generic)):
        if isinstance(getattr(other, "dtype", None), np.dtype):
            return other.dtype.newbyteorder("=")
    allowed = schema.types[variable]
    if all(is_float(dtype) for dtype in allowed) or any(isinstance(other, float) for other in siblings):
        return DTYPES["float64"] if DTYPES["float64"] in allowed else None
    is_narrow = all(dtype.kind in "iu" for dtype in allowed) and DTYPES["int64"] not in allowed
    return allowed[0] if len(allowed) == 1 or is_narrow else None  # a plain int would be an int64, and be refused
