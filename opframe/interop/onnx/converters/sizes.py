"""Helpers that read sizes out of tensors: at import where the values are known, and else at run time.

An `Element` is one number of such a tensor. It is a number or a symbolic size if the import knows it, and else a scalar
blob.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from opframe.errors import ShapeError
from opframe.graph.nodes import Blob, Op
from opframe.interop.onnx.conversion import Element, NodeContext
from opframe.interop.onnx.folding import MOST_FOLDED, MOVES, is_small
from opframe.ops.control import as_size
from opframe.ops.shorthands import cast, reshaped
from opframe.runtime.reference import run_reference
from opframe.schema.size import Dim, differ, names_in
from opframe.schema.tensor import Array

_DEEPEST_RETRACING = 64  # ops, well within Python's stack


def one_value(node: NodeContext, blob: Blob) -> Blob:
    """Gives a tensor of one element as a scalar. Files often hold one as a vector of length 1."""
    if any(differ(size, 1) for size in blob.shape):
        raise ShapeError(f"{node.type} needs one value, but is given {blob}")
    return reshaped(blob, ())


def element(node: NodeContext, blob: Blob) -> Any:
    """Gives the only `Element` of a tensor."""
    return node.items(blob)[0] if node.knows(blob) and set(blob.shape) <= {1} else one_value(node, blob)


def elements(node: NodeContext, blob: Blob | None, attribute: str = "") -> Any:
    """Does as `node.items`, but gives a scalar blob for each element that only a run knows.

    It follows the ops that put the list together, so that in Concat(known, fed) the first elements stay known.
    """
    if blob is None or node.knows(blob):
        return node.items(blob, attribute)
    node.fixed_sizes(f"the length of {blob.name!r}", blob.shape)
    if not is_small(blob.type):
        raise ShapeError(f"{node.type} reads up to {MOST_FOLDED} sizes at run time, but is given {blob}")
    return tuple(_retraced(node, blob, {}).flat)


def _retraced(node: NodeContext, blob: Blob, seen: dict[Blob, Array], depth: int = 0) -> Array:
    """Gives the elements of a small tensor as an array of objects, by moving them as its ops do.

    Concat is not enough: PyTorch also reverses and transposes its list of pads.
    """
    if blob in seen:
        return seen[blob]
    if node.knows(blob):
        items = node.items(blob)
    elif (op := blob._op) is None or depth == _DEEPEST_RETRACING or not _only_moves(node, op):
        items = _read_at_run_time(node, blob)
    else:
        inputs = [_retraced(node, x, seen, depth + 1) for x in op.inputs]
        results = inputs if op._key == "Cast" else run_reference(op._schema, op._typed, inputs)
        items = np.ravel(results[op.outputs.index(blob)])
    seen[blob] = np.fromiter(items, object).reshape(blob.shape)  # type: ignore[arg-type]
    return seen[blob]


def _only_moves(node: NodeContext, op: Op) -> bool:
    if op._key == "Cast":
        return bool(op.inputs[0].dtype.kind == "i" and op.outputs[0].dtype == np.int64)
    # A Gather's indices may be unknown, or out of range.
    is_move = op._key in MOVES and op._key != "Gather"
    return is_move and all(is_small(x.type) for x in op.inputs) and not any(names_in(tuple(op.attrs.values())))


def _read_at_run_time(node: NodeContext, blob: Blob) -> tuple[Blob, ...]:
    count = math.prod(node.fixed_sizes(f"the length of {blob.name!r}", blob.shape))
    flat = reshaped(cast(blob, np.int64) if blob.dtype.kind == "i" else blob, (count,))
    return tuple(node.add("Gather", flat, index) for index in range(count))


def is_known(items: Sequence[Element]) -> bool:
    return not any(isinstance(item, Blob) for item in items)


def as_blob(node: NodeContext, item: Element, dtype: DTypeLike = np.int64) -> Blob:
    return cast(item, dtype) if isinstance(item, Blob) else node.constant(item, dtype)


def as_sizes(node: NodeContext, items: Sequence[Any]) -> tuple[Dim, ...]:
    """Turns elements into sizes. A blob becomes a new symbolic size, which a run refuses if it is negative."""
    return tuple(as_size(item) if isinstance(item, Blob) else item for item in items)


def sizes_of(node: NodeContext, blob: Blob | None, attribute: str = "") -> Any:
    items = elements(node, blob, attribute)
    return items and as_sizes(node, items)


def on_every_axis(node: NodeContext, axes: Blob, rank: int, items: Sequence[Element], default: int) -> list[Blob]:
    """Gives an element for every axis: `items` for `axes`, which only a run knows, and `default` for the rest."""
    every = node.constant(np.arange(rank))
    chosen = [node.add("Gather", every, as_blob(node, axis)) for axis in elements(node, axes)]  # which checks them
    if len(chosen) != len(items):
        raise ShapeError(f"{node.type} needs a value for each of {len(chosen)} axes, but has {len(items)}")
    spread = node.constant(np.full(rank, default))
    for axis, item in zip(chosen, items):
        spread = node.add("Where", node.add("Equal", every, axis), as_blob(node, item), spread)
    return [node.add("Gather", spread, axis) for axis in range(rank)]
