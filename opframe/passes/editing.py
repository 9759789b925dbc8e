"""What several passes do to a net."""

from collections.abc import Container, Mapping

from opframe.graph.net import Net
from opframe.graph.nodes import Blob, Op
from opframe.graph.rewriting import Copier
from opframe.schema.tensor import Shape


def with_fused(net: Net, fused: Mapping[Op, Op], absorbed: Container[Op]) -> Net:
    """A copy of the net in which each op of `fused` runs in the place of its key, and the `absorbed` ops are gone."""
    if not fused:
        return net
    copier = Copier(net)
    for op in net._ops:
        if op in fused or op not in absorbed:
            copier.copy(fused.get(op, op))
    return copier.finish()


def view_as(blob: Blob, shape: Shape) -> Blob:
    """The blob reshaped, by one Reshape at most from the tensor that it is itself a view of."""
    while blob._op and blob._op._schema.view:
        blob = blob._op.inputs[0]
    view: Blob = blob if blob.shape == shape else blob.net._add("Reshape", [blob], shape=shape, allowzero=True)
    return view


def transposed(blob: Blob, axes: tuple[int, ...]) -> Blob:
    """The blob transposed. This merges with a Transpose before it, and is a view if only axes of size 1 move."""
    if blob._op and blob._op._key == "Transpose":
        blob, axes = blob._op.inputs[0], tuple(blob._op.attrs["axes"][axis] for axis in axes)
    moved = [axis for axis in axes if blob.shape[axis] != 1]
    if moved == sorted(moved):
        return view_as(blob, tuple(blob.shape[axis] for axis in axes))
    result: Blob = blob.net._add("Transpose", [blob], axes=axes)
    return result


def last_two_swapped(rank: int) -> tuple[int, ...]:
    """The axes that transpose each matrix of a batch."""
    return (*range(rank - 2), rank - 1, rank - 2)
