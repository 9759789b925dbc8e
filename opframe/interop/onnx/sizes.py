"""Sizes out of tensors: folded at import where they can be, and else read at run time.

An element is a number or a symbolic size if the import knows it, and else a scalar blob.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opframe.errors import ShapeError
from opframe.graph.nodes import Blob
from opframe.interop.onnx.conversion import Node
from opframe.interop.onnx.folding import MOST_FOLDED, is_small
from opframe.ops.control import as_size
from opframe.ops.shorthands import reshaped
from opframe.schema.size import Dim, differ


def one_value(node: Node, blob: Blob) -> Any:
    """As a scalar. Files often give one as a vector of length 1."""
    if any(differ(size, 1) for size in blob.shape):
        raise ShapeError(f"{node.type} needs one value, but is given {blob}")
    return reshaped(blob, ())


def element(node: Node, blob: Blob) -> Any:
    return node.items(blob)[0] if node.knows(blob) and set(blob.shape) <= {1} else one_value(node, blob)


def elements(node: Node, blob: Blob | None, attribute: str = "") -> Any:
    """Like `node.items`. What a list joins is taken apart, so that one unknown size leaves the others known."""
    if blob is None or node.knows(blob):
        return node.items(blob, attribute)
    node.require_fixed(f"the length of {blob.name!r}", blob.shape)
    if not is_small(blob.type):
        raise ShapeError(f"{node.type} reads up to {MOST_FOLDED} sizes at run time, but is given {blob}")
    if (op := blob._op) is not None and blob.ndim == 1:
        if op._key == "Concat":
            return tuple(item for part in op.inputs for item in elements(node, part))
        if op._key == "Identity" or (op._key == "Cast" and op.inputs[0].dtype.kind == "i" and blob.dtype == np.int64):
            return elements(node, op.inputs[0])
    flat = reshaped(node.cast(blob, np.int64) if blob.dtype.kind == "i" else blob, (int(np.prod(blob.shape)),))  # type: ignore[arg-type]
    return tuple(node.add("Gather", flat, index) for index in range(flat.shape[0]))


def is_known(items: Sequence[Any]) -> bool:
    return not any(isinstance(item, Blob) for item in items)


def as_blob(node: Node, item: Any, dtype: Any = np.int64) -> Any:
    return node.cast(item, dtype) if isinstance(item, Blob) else node.constant(item, dtype)


def as_sizes(node: Node, items: Sequence[Any]) -> tuple[Dim, ...]:
    """A run refuses a negative one."""
    return tuple(as_size(item) if isinstance(item, Blob) else item for item in items)


def sizes_of(node: Node, blob: Blob | None, attribute: str = "") -> Any:
    items = elements(node, blob, attribute)
    return items and as_sizes(node, items)


def on_every_axis(node: Node, axes: Blob, rank: int, items: Sequence[Any], default: int) -> list[Any]:
    """Spread one element for each of `axes`, which only a run can tell, over all the axes of a tensor."""
    every = node.constant(np.arange(rank))
    chosen = [node.add("Gather", every, as_blob(node, axis)) for axis in elements(node, axes)]  # which checks them
    if len(chosen) != len(items):
        raise ShapeError(f"{node.type} needs a value for each of {len(chosen)} axes, but has {len(items)}")
    spread = node.constant(np.full(rank, default))
    for axis, item in zip(chosen, items):
        spread = node.add("Where", node.add("Equal", every, axis), as_blob(node, item), spread)
    return [node.add("Gather", spread, axis) for axis in range(rank)]
