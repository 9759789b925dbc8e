"""Nodes on 16-bit floats that become several ops.

They work in float32 and round once, so that a square, a count or a position on the way need not fit 16 bits.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from opframe.graph.nodes import Blob
from opframe.interop.onnx.conversion import Node
from opframe.ops.shorthands import cast
from opframe.schema.declaration import as_tuple
from opframe.schema.tensor import HALVES, is_float
from opframe.schema.widening import FLOAT32

# The ops that ONNX defines by a function with long sums, and whose results all have the dtype of their inputs.
SUMMING_FUNCTIONS = {"Attention", "MeanVarianceNormalization", "NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"}


def in_float32(build: Callable[..., Any], inputs: Sequence[Any]) -> Any:
    """`build(*inputs)`, in float32 if all their floats have one dtype of 16 bits."""
    floats = [x for x in inputs if isinstance(x, Blob) and is_float(x.dtype)]
    if len({x.dtype for x in floats}) != 1 or (half := floats[0].dtype) not in HALVES:
        return build(*inputs)
    wide = [cast(x, FLOAT32) if isinstance(x, Blob) and x.dtype == half else x for x in inputs]
    return tuple(None if y is None else cast(y, half) for y in as_tuple(build(*wide)))


def rounded_once(convert: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(convert)
    def widened(node: Node, *inputs: Blob | None) -> Any:
        return in_float32(functools.partial(convert, node), inputs)

    return widened
