"""The dtype that a scalar or a list takes as an op's input."""

from collections.abc import Sequence

import numpy as np

from opframe.schema.declaration import OpSchema
from opframe.schema.tensor import DTYPES, DType, is_float


def expected_dtype(schema: OpSchema, inputs: Sequence[object], position: int) -> DType | None:
    """The dtype of another input with the same type variable, or else one that the schema allows.

    In `Add(x, 1)` the 1 takes the dtype of `x`. `None` means that the value keeps the dtype that NumPy gives it.
    """
    variable = schema.input_at(position).dtype
    if variable not in schema.types:
        return DTYPES[variable]
    siblings = [other for operand, other in schema.by_input(inputs) if operand.dtype == variable]
    for other in sorted(siblings, key=lambda other: isinstance(other, np.generic)):  # tensors win over scalars
        if isinstance(dtype := getattr(other, "dtype", None), np.dtype):
            return dtype.newbyteorder("=")
    allowed = schema.types[variable]
    if all(is_float(dtype) for dtype in allowed) or any(isinstance(other, float) for other in siblings):
        return DTYPES["float64"] if DTYPES["float64"] in allowed else None
    # A plain int would become an int64, which an op for narrower integers refuses.
    is_narrow = all(dtype.kind in "iu" for dtype in allowed) and DTYPES["int64"] not in allowed
    return allowed[0] if len(allowed) == 1 or is_narrow else None
