"""Make a ChannelShuffle free by permuting the weights of the layer before it or after it.

That layer must mix all channels, or be a grouped 1 x 1 layer after the shuffle whose groups each take equally many
channels from every group before it. Pointwise ops on one tensor and depthwise layers may lie in between.
"""

import math
from typing import Any

from opframe.graph.net import Net
from opframe.graph.nodes import Blob, Op, data_inputs
from opframe.graph.queries import constant_blobs
from opframe.graph.rewriting import Build, Copier, replace_ops, users_of
from opframe.passes.editing import view_as
from opframe.passes.queries import Users, output_channel_axis

_INVERSE = {"ChannelShuffle": "ChannelShuffleGradient", "ChannelShuffleGradient": "ChannelShuffle"}
_SHORTEST_RUN = 4  # reading fewer adjacent channels than this costs a layer more than the shuffle does


def _shuffled(blob: Blob, axis: int, shuffle: str, group: int) -> Blob:
    planes = (math.prod(blob.shape[:axis]), blob.shape[axis], math.prod(blob.shape[axis + 1 :]))
    return view_as(blob.net._add(shuffle, [view_as(blob, planes)], group=group), blob.shape)


class _Absorber:
    def __init__(self, shuffle: Op, constant: set[Blob], users: Users) -> None:
        self.shuffle, self.constant, self.users = shuffle, constant, users
        self.axis = output_channel_axis(shuffle)

    def _role(self, op: Op | None) -> str | None:
        """How an op treats the shuffled channels of its first input: dense, grouped, depthwise or pointwise."""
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
        return "dense" if groups == 1 else "depthwise" if channels == {groups} else "grouped"

    def _reads_in_runs(self, layer: Op) -> bool:
        """Whether a grouped layer can take its channels from where they lie before the shuffle."""
        width, group, window = layer.inputs[1].shape[-1], self.shuffle.attrs["group"], layer._typed.window
        if self.shuffle._key != "ChannelShuffle" or self.axis == 1 or not window or not isinstance(width, int):
            return False
        is_plain = set(window.kernel) == {1} and not any((*window.pad_begin, *window.pad_end))
        return is_plain and width % group == 0 and width // group >= _SHORTEST_RUN

    def _in_runs(self, copier: Copier, layer: Op, x: Blob) -> object:
        """Each group before the shuffle becomes a pixel, and the layer's window spans those of one true pixel.

        For 4 groups, X of [N, H, W, 272] is seen as [N, H, 4 W, 68], under a 1 x 4 kernel at a stride of 4.
        """
        weights, bias, group = copier[layer.inputs[1]], copier[layer.inputs[2]], self.shuffle.attrs["group"]
        weights = _shuffled(weights, weights.ndim - 1, "ChannelShuffleGradient", group)
        x, weights = (view_as(b, (*b.shape[:-2], b.shape[-2] * group, b.shape[-1] // group)) for b in (x, weights))
        *others, stride = layer.attrs["stride"]
        attrs = {"stride": (*others, stride * group), "group": layer.attrs["group"], "order": "NHWC"}
        return copier.target._add("Conv", [x, weights, bias], **attrs)

    def _rebuilt(self, copier: Copier, op: Op, x: Blob, shuffle: str, on_inputs: bool = False) -> Any:
        others, group = [copier[blob] for blob in op.inputs[1:]], self.shuffle.attrs["group"]
        if on_inputs:
            others[0] = _shuffled(others[0], 1 if self.axis == 1 else others[0].ndim - 1, shuffle, group)
        elif not op._schema.is_pointwise:
            others = [None if blob is None else _shuffled(blob, 0, shuffle, group) for blob in others]
        return copier.target._add(op._key, [x, *others], **op.attrs)

    def backwards(self) -> tuple[list[Op], Build] | None:
        """Moves the shuffle into the filters of a dense layer before it. Gives the ops on the way, and their
        replacement.
        """
        chain, blob = [self.shuffle], self.shuffle.inputs[0]
        while len(self.users[blob]) == 1 and (role := self._role(blob._op)) not in (None, "grouped"):
            chain.insert(0, blob._op)
            blob = blob._op.inputs[0]
            if role == "dense":
                break
        else:
            return None

        def build(copier: Copier) -> object:
            x = copier[blob]
            for op in chain[:-1]:
                x = self._rebuilt(copier, op, x, self.shuffle._key)
            return x

        return chain, build

    def forwards(self, to_groups: bool) -> tuple[list[Op], Build] | None:
        """Moves the shuffle into the input channels of a layer after it. Gives the ops on the way, and their
        replacement.
        """
        chain = [self.shuffle]
        while len(users := self.users[chain[-1].outputs[0]]) == 1 and (role := self._role(users[0])):
            assert users[0] is not None
            if data_inputs(users[0])[0] is not chain[-1].outputs[0]:
                return None
            chain.append(users[0])
            if role in ("dense", "grouped"):
                break
        else:
            return None
        if role == "grouped" and not (to_groups and self._reads_in_runs(chain[-1])):
            return None

        def build(copier: Copier) -> object:
            x, inverse = copier[self.shuffle.inputs[0]], _INVERSE[self.shuffle._key]
            for op in chain[1:-1]:
                x = self._rebuilt(copier, op, x, inverse)
            if role == "grouped":
                return self._in_runs(copier, chain[-1], x)
            return self._rebuilt(copier, chain[-1], x, inverse, on_inputs=True)

        return chain, build


def absorb_shuffles(net: Net, device: str) -> Net:
    if not (shuffles := [op for op in net._ops if op._key in _INVERSE]):
        return net
    constant, users = constant_blobs(net), users_of(net)
    builds: dict[Op, Build] = {}
    claimed: set[Op] = set()
    for shuffle in shuffles:
        absorber = _Absorber(shuffle, constant, users)
        for chain, build in filter(None, (absorber.backwards(), absorber.forwards(to_groups=device == "cpu"))):
            if claimed.isdisjoint(chain):
                claimed.update(chain)
                builds[chain[-1]] = build
    return replace_ops(net, builds)
