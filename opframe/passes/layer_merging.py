"""Layers that read the same tensor, as those for queries, keys and values do, become one wider layer."""

from collections import defaultdict

from opframe.graph.net import Net
from opframe.graph.nodes import Blob, Op, data_inputs
from opframe.graph.queries import constant_blobs
from opframe.graph.rewriting import Copier, results_of


def _merged(copier: Copier, layers: list[Op]) -> Blob:
    weights, biases = ([copier[layer.inputs[slot]] for layer in layers] for slot in (1, 2))
    joined = [None if parts[0] is None else copier.target._add("Concat", parts, axis=0) for parts in (weights, biases)]
    result: Blob = copier.target._add("FC", [copier[layers[0].inputs[0]], *joined])
    return result


def merge_layers(net: Net, device: str) -> Net:
    """Each layer becomes a slice of the merged one, which what follows can usually read in place.

    A result of the net would have to be copied out of it, so its layer stays apart.
    """
    results = set(results_of(net))
    constant, alike = constant_blobs(net), defaultdict[tuple[Blob, bool], list[Op]](list)
    for op in net._ops:
        is_layer = op._key == "FC" and op.inputs[0] not in constant and constant.issuperset(data_inputs(op)[1:])
        if is_layer and op.outputs[0] not in results:
            alike[op.inputs[0], op.inputs[2] is None].append(op)
    groups = {op: layers for layers in alike.values() if len(layers) > 1 for op in layers}
    if not groups:
        return net
    # A later layer's weights may be made after the first layer, so all that is constant goes first.
    copier, merged = Copier(net), dict[Op, Blob]()
    for op in sorted(net._ops, key=lambda op: op.outputs[0] not in constant):
        if not (layers := groups.get(op)):
            copier.copy(op)
            continue
        if op is layers[0]:
            with copier.target._added_at(op.origin):
                merged[op] = _merged(copier, layers)
        start = sum(layer.outputs[0].shape[-1] for layer in layers[: layers.index(op)])
        part = {"starts": start, "ends": start + op.outputs[0].shape[-1], "axes": -1}
        copier.replace(op, lambda *_, whole=merged[layers[0]], part=part: copier.target._add("Slice", [whole], **part))
    return copier.finish()
