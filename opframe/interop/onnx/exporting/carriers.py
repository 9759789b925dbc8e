"""Lists the dtypes that ONNX Runtime lacks for each op, and picks a wider dtype that carries their values exactly."""

import numpy as np

from opframe.schema.tensor import DType, is_float

_SMALL = "bool int8 int16 uint8 uint16"
_LACKING = {
    op: frozenset(dtypes.split())
    for ops, dtypes in {
        "Less LessOrEqual": "bool",
        "Max Min": "bool int16 uint16",
        "Where": "bool int8 int16 uint16 uint32 uint64 float16 bfloat16",
        "Expand Equal": "bfloat16",
        "Tile": "float16 bfloat16",
        "Pad": "int16 uint16 float16 bfloat16",
        "Trilu": "int8 int16 uint8 uint16 uint32 uint64 float16 bfloat16",
        "ReduceSum ReduceProd ReduceMax ReduceMin CumSum": f"{_SMALL} uint32 uint64",
        "ScatterElements": "bool",
    }.items()
    for op in ops.split()
}


def carrier_of(op: str, dtype: DType) -> DType:
    """Gives the dtype in which to run the op. A uint64 goes into an int64, which keeps its bits but not its order."""
    if dtype.name not in _LACKING.get(op, ()):
        return dtype
    return np.dtype("float32" if is_float(dtype) else "int32" if dtype.itemsize < 4 else "int64")
