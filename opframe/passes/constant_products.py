"""Turns a MatMul by a constant matrix into an FC, into which a bias and a scale can then be folded."""

from opframe.graph.net import Net
from opframe.graph.nodes import Op
from opframe.graph.queries import constant_blobs
from opframe.graph.rewriting import Build, replace_ops
from opframe.passes.editing import transposed


def _as_layer(op: Op) -> Build:
    x, matrix = op.inputs
    axes = (0, 1) if op.attrs["transpose_b"] else (1, 0)
    return lambda copier: copier.target._add("FC", [copier[x], transposed(copier[matrix], axes)])


def products_to_layers(net: Net, device: str) -> Net:
    constant = constant_blobs(net)
    products = [op for op in net._ops if op._key == "MatMul" and not op.attrs["transpose_a"]]
    by_weights = [op for op in products if op.inputs[1] in constant and op.inputs[1].ndim == 2]
    return replace_ops(net, {op: _as_layer(op) for op in by_weights if op.inputs[1].dtype.kind == "f"})
