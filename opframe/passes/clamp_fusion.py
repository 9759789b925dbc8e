"""Fuse a Clip of integers, which is what Relu is on quantized values, into the requantization before it."""

import math

from opframe.graph.net import Net
from opframe.graph.nodes import Op
from opframe.graph.rewriting import Copier, rewrite, users_of
from opframe.passes.queries import constant_value
from opframe.runtime.call import Epilogue
from opframe.runtime.fused import host_of, with_epilogue
from opframe.runtime.selection import candidates


def _bounds(clip: Op) -> list[float] | None:
    bounds = []
    for blob, end in zip(clip.inputs[1:], (-math.inf, math.inf)):
        value = None if blob is None else constant_value(blob)
        if blob is not None and (value is None or value.ndim):
            return None
        bounds.append(end if value is None else float(value))
    return bounds


def fuse_clamps(net: Net, device: str) -> Net:
    if not (clips := {op for op in net._ops if op._key == "Clip" and op.outputs[0].dtype.itemsize == 1}):
        return net
    users = users_of(net)

    def visit(copier: Copier, op: Op) -> bool:
        host = op.inputs[0]._op if op in clips and len(users[op.inputs[0]]) == 1 else None
        if (
            host is None
            or host_of(host._schema) is not host._schema
            or len(host.outputs) > 1
            or (bounds := _bounds(op)) is None
        ):
            return False
        if not any(kernel.epilogue for kernel in candidates(host._schema, host._typed, device)[:1]):
            return False
        copier.copy(with_epilogue(host, op, Epilogue(low=bounds[0], high=bounds[1])))
        return True

    return rewrite(net, visit)
