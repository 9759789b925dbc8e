"""Helpers for nodes on 16-bit floats that become several ops.

Those ops work in float32 and round once, so that a square, a count or a position on the way need not fit 16 bits.
"""

import functools
from collections.abc import Callable, Sequence

from opframe.graph.nodes import Blob
from opframe.interop.onnx.conversion import Converted, NodeContext, Operand
from opframe.ops.shorthands import cast
from opframe.schema.declaration import as_tuple
from opframe.schema.tensor import HALVES, is_float
from opframe.schema.widening import FLOAT32

# The ops that ONNX defines by a function with long sums, and whose results all have the dtype of their inputs.
SUMMING_FUNCTIONS = {"Attention", "MeanVarianceNormalization", "NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"}


def in_float32(build: Callable[..., Converted], inputs: Sequence[Operand | None]) -> Converted:
    """Calls `build(*inputs)`. If all floats among the inputs have one 16-bit dtype, it does so in float32 and casts
    back.
    """
    floats = [x for x in inputs if isinstance(x, Blob) and is_float(x.dtype)]
    if len({x.dtype for x in floats}) != 1 or (half := floats[0].dtype) not in HALVES:
        return build(*inputs)
    wide = [cast(x, FLOAT32) if isinstance(x, Blob) and x.dtype == half else x for x in inputs]
    return tuple(None if y is None else cast(y, half) for y in as_tuple(build(*wide)))


def rounded_once(convert: Callable[..., Converted]) -> Callable[..., Converted]:
    """Decorates a converter, so that it works in float32 on 16-bit floats."""

    @functools.wraps(convert)
    def widened(node: NodeContext, *inputs: Blob | None) -> Converted:
        return in_float32(functools.partial(convert, node), inputs)

    return widened
