"""This module decides which 16-bit floats of a call are *widened*, that is, computed in float32.

An op that computes on float16 or bfloat16 means: cast those inputs to float32, run the op, and round its results.
Inference, plans, references and gradients all follow that one definition.
"""

from collections.abc import Sequence

from opframe.schema.declaration import OpSchema
from opframe.schema.tensor import DTYPES, HALVES, TensorType

FLOAT32 = DTYPES["float32"]
_WITHOUT_ARITHMETIC = {"Cast", "BitCast", "Where", "Trilu"}  # these only convert or select elements


def is_widened(schema: OpSchema, variable: str) -> bool:
    """Whether a 16-bit float of this type variable becomes float32.

    An op that accepts every dtype, even the complex ones, is taken to move its elements without computing on them.
    """
    allowed = schema.types.get(variable, ())
    computes = not (schema.view or schema.key in _WITHOUT_ARITHMETIC or DTYPES["complex64"] in allowed)
    return computes and FLOAT32 in allowed and not schema.is_fused


def widened_positions(schema: OpSchema, inputs: Sequence[TensorType | None]) -> list[int]:
    halves = [position for position, tensor in enumerate(inputs) if tensor and tensor.dtype in HALVES]
    return [position for position in halves if is_widened(schema, schema.input_at(position).dtype)]


def widened_types(schema: OpSchema, inputs: Sequence[TensorType | None]) -> list[TensorType | None]:
    positions = widened_positions(schema, inputs)
    return [TensorType(x.shape, FLOAT32) if x and k in positions else x for k, x in enumerate(inputs)]
