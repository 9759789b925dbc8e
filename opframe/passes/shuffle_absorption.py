"""Make a ChannelShuffle free by permuting the weights of the layer before it or after it.

That layer must mix all channels. Pointwise ops on one tensor and depthwise layers may lie in between.
"""

import math
from typing import Any

from opframe.graph.net import Net
from opframe.graph.nodes import Blob, Op, data_inputs
from opframe.graph.queries import constant_blobs
from opframe.graph.rewriting import Build, Copier, replace_ops, users_of
from opframe.passes.queries import output_channel_axis
from opframe.passes.transposes import view_as

_INVERSE = {"ChannelShuffle": "ChannelShuffleGradient", "ChannelShuffleGradient": "ChannelShuffle"}


def _shuffled(blob: Any, axis: int, shuffle: str, group: int) -> Any:
    if blob is None:
        return None
    planes = (math.prod(blob.shape[:axis]), blob.shape[axis], math.prod(blob.shape[axis + 1 :]))
    return view_as(blob.net._add(shuffle, [view_as(blob, planes)], group=group), blob.shape)


class _Absorber:
    def __init__(self, shuffle: Op, constant: set[Blob], users: dict[Blob, list[Op | None]]) -> None:
        self.shuffle, self.constant, self.users = shuffle, constant, users
        self.axis = output_channel_axis(shuffle)

    def _role(self, op: Op | None) -> str | None:
        """How an op treats the shuffled channels of its first input: dense, depthwise or pointwise."""
        if op is None or len(op.outputs) > 1 or op.inputs[0] is None or op.outputs[0].ndim != op.inputs[0].ndim:
            return None
        others = [blob for blob in op.inputs[1:] if blob is not None]
        if op._schema.is_pointwise:
            return "pointwise" if all(math.prod(blob.shape) == 1 for blob in others) else None
        # Which weights meet which input channel is more than `affine` declares, so this knows the layers.
        if (
            op._key not in ("Conv", "FC")
            or output_channel_axis(op) != self.axis
            or not self.constant.issuperset(others)
        ):
            return None
        groups = op.attrs.get("group", 1)
        channels = {op.inputs[0].shape[self.axis], op.outputs[0].shape[self.axis]}
        return "dense" if groups == 1 else "depthwise" if channels == {groups} else None

    def _rebuilt(self, copier: Copier, op: Op, x: Blob, shuffle: str, on_inputs: bool = False) -> Any:
        others, group = [copier[blob] for blob in op.inputs[1:]], self.shuffle.attrs["group"]
        if on_inputs:
            others[0] = _shuffled(others[0], 1 if self.axis == 1 else others[0].ndim - 1, shuffle, group)
        elif not op._schema.is_pointwise:
            others = [_shuffled(blob, 0, shuffle, group) for blob in others]
        return copier.target._add(op._key, [x, *others], **op.attrs)

    def backwards(self) -> tuple[list[Op], Build] | None:
        chain, blob = [self.shuffle], self.shuffle.inputs[0]
        while len(self.users[blob]) == 1 and (role := self._role(blob._op)):
            chain.insert(0, blob._op)
            blob = blob._op.inputs[0]
            if role == "dense":
                break
        else:
            return None

        def build(copier: Copier) -> Any:
            x = copier[blob]
            for op in chain[:-1]:
                x = self._rebuilt(copier, op, x, self.shuffle._key)
            return x

        return chain, build

    def forwards(self) -> tuple[list[Op], Build] | None:
        chain = [self.shuffle]
        while len(users := self.users[chain[-1].outputs[0]]) == 1 and (role := self._role(users[0])):
            assert users[0] is not None
            if data_inputs(users[0])[0] is not chain[-1].outputs[0]:
                return None
            chain.append(users[0])
            if role == "dense":
                break
        else:
            return None

        def build(copier: Copier) -> Any:
            x = copier[self.shuffle.inputs[0]]
            for op in chain[1:]:
                x = self._rebuilt(copier, op, x, _INVERSE[self.shuffle._key], on_inputs=op is chain[-1])
            return x

        return chain, build


def absorb_shuffles(net: Net, device: str) -> Net:
    if not (shuffles := [op for op in net._ops if op._key in _INVERSE]):
        return net
    constant, users = constant_blobs(net), users_of(net)
    builds: dict[Op, Build] = {}
    claimed: set[Op] = set()
    for shuffle in shuffles:
        absorber = _Absorber(shuffle, constant, users)
        for chain, build in filter(None, (absorber.backwards(), absorber.forwards())):
            if claimed.isdisjoint(chain):
                claimed.update(chain)
                builds[chain[-1]] = build
    return replace_ops(net, builds)
