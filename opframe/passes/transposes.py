"""Merge neighbouring transposes and views, and turn a transpose that moves nothing into a view."""

from opframe.graph.net import Net
from opframe.graph.nodes import Op
from opframe.graph.rewriting import Copier, rewrite
from opframe.passes.editing import transposed


def merge_transposes(net: Net, device: str) -> Net:
    def visit(copier: Copier, op: Op) -> bool:
        if op._key == "Transpose":
            copier.replace(op, lambda x: transposed(x, op.attrs["axes"]))
        return op._key == "Transpose"

    return rewrite(net, visit) if any(op._key == "Transpose" for op in net._ops) else net
