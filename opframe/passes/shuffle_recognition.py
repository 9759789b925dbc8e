"""Turns Reshape, Transpose, Reshape into ChannelShuffle, for which ONNX has no op."""

from opframe.graph.net import Net
from opframe.graph.nodes import Op
from opframe.graph.rewriting import Build, replace_ops


def _as_shuffle(merge: Op) -> Build | None:
    swap = merge.inputs[0]._op if merge._schema.view else None
    split = swap.inputs[0]._op if swap and swap._key == "Transpose" else None
    if swap is None or split is None or not split._schema.view:
        return None
    x, grouped = split.inputs[0], swap.inputs[0].shape
    if (
        x.ndim < 2
        or len(grouped) < 3
        or not isinstance(grouped[1], int)
        or x.shape != merge.outputs[0].shape
        or 0 in x.shape
    ):
        return None
    if swap.attrs["axes"] != (0, 2, 1, *range(3, len(grouped))) or x.shape[:2] != (grouped[0], grouped[1] * grouped[2]):
        return None
    return lambda copier: copier.target._add("ChannelShuffle", [copier[x]], group=grouped[1])


def recognise_shuffles(net: Net, device: str) -> Net:
    return replace_ops(net, {op: build for op in net._ops if (build := _as_shuffle(op))})
