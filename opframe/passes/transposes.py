"""Merge neighbouring transposes and views, and turn a transpose that moves nothing into a view."""

from opframe.graph.net import Net
from opframe.graph.nodes import Blob, Op
from opframe.graph.rewriting import Copier, rewrite


def view_as(blob: Blob, shape: tuple[int, ...]) -> Blob:
    while blob._op and blob._op._schema.view:
        blob = blob._op.inputs[0]
    view: Blob = blob if blob.shape == shape else blob.net._add("Reshape", [blob], shape=shape, allowzero=True)
    return view


def transposed(blob: Blob, axes: tuple[int, ...]) -> Blob:
    if blob._op and blob._op._key == "Transpose":
        blob, axes = blob._op.inputs[0], tuple(blob._op.attrs["axes"][axis] for axis in axes)
    moved = [axis for axis in axes if blob.shape[axis] != 1]
    if moved == sorted(moved):
        return view_as(blob, tuple(blob.shape[axis] for axis in axes))  # type: ignore[misc]
    result: Blob = blob.net._add("Transpose", [blob], axes=axes)
    return result


def merge_transposes(net: Net, device: str) -> Net:
    def visit(copier: Copier, op: Op) -> bool:
        if op._key == "Transpose":
            copier.replace(op, lambda x: transposed(x, op.attrs["axes"]))
        return op._key == "Transpose"

    return rewrite(net, visit) if any(op._key == "Transpose" for op in net._ops) else net
