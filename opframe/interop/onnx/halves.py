"""Nodes on 16-bit floats that become several ops."""

import functools
from collections.abc import Callable
from typing import Any

from opframe.graph.nodes import Blob
from opframe.interop.onnx.conversion import Node
from opframe.schema.declaration import as_tuple
from opframe.schema.tensor import HALVES
from opframe.schema.widening import FLOAT32


def rounded_once(convert: Callable[..., Any]) -> Callable[..., Any]:
    """The converter works in float32, so that a square, a count or a position on the way need not fit 16 bits."""

    @functools.wraps(convert)
    def widened(node: Node, X: Blob, *others: Blob | None) -> Any:
        if X.dtype not in HALVES:
            return convert(node, X, *others)
        wide = [node.cast(x, FLOAT32) if x is not None and x.dtype in HALVES else x for x in (X, *others)]
        return tuple(None if y is None else node.cast(y, X.dtype) for y in as_tuple(convert(node, *wide)))

    return widened
