"""Horizontal fusion: pointwise ops that read the same large tensor, or each other, become one loop with several
results.
"""

from dataclasses import dataclass

from opframe.graph.net import Net
from opframe.graph.nodes import Blob, Op, data_inputs
from opframe.graph.queries import constant_blobs, typical_elements
from opframe.graph.rewriting import users_of
from opframe.passes.editing import with_fused
from opframe.passes.joining import joined_pointwise
from opframe.passes.loop_fusion import MOST_INSTRUCTIONS, MOST_OPERANDS, instructions_of
from opframe.passes.queries import runs_as_loop

MOST_RESULTS = 4  # more streams of stores than this gain nothing


@dataclass(eq=False)
class _Merged:
    members: list[Op]
    position: int  # they all run in the place of the op at this position in the net

    @property
    def outputs(self) -> list[Blob]:
        return [blob for op in self.members for blob in op.outputs]


def _fits(merged: _Merged, op: Op) -> bool:
    members = [*merged.members, op]
    return (
        op.outputs[0].shape == merged.outputs[0].shape
        and len(merged.outputs) + len(op.outputs) <= MOST_RESULTS
        and len({blob for member in members for blob in member.inputs}) <= MOST_OPERANDS
        and sum(map(instructions_of, members)) <= MOST_INSTRUCTIONS
    )


def merge_loops(net: Net, device: str) -> Net:
    users, constant = users_of(net), constant_blobs(net)
    positions = {op: position for position, op in enumerate(net._ops)}
    homes: dict[Op, _Merged] = {}
    latest: dict[Blob, _Merged] = {}  # the last loop that read or wrote each large tensor

    def runs_at(op: Op) -> int:
        return homes[op].position if op in homes else positions[op]

    def place_for(merged: _Merged, op: Op) -> int | None:
        """Where both can run: at the loop if the op's inputs are ready there, or at the op if the loop can wait."""
        makers = [blob._op for blob in data_inputs(op) if blob._op in positions and homes.get(blob._op) is not merged]
        if all(runs_at(maker) < merged.position for maker in makers):
            return merged.position
        readers = [user for blob in merged.outputs for user in users[blob] if user and homes.get(user) is not merged]
        return positions[op] if all(positions[reader] >= positions[op] for reader in readers) else None

    for op in net._ops:
        if not op._schema.is_pointwise or op.outputs[0] in constant or not runs_as_loop(op, device):
            continue
        large = [blob for blob in data_inputs(op) if typical_elements(blob) == typical_elements(op.outputs[0])]
        homes[op] = _Merged([op], positions[op])
        for merged in (latest[blob] for blob in large if blob in latest):
            if _fits(merged, op) and (position := place_for(merged, op)) is not None:
                merged.members.append(op)
                homes[op], merged.position = merged, position
                break
        latest.update(dict.fromkeys([*large, *op.outputs], homes[op]))
    fused = {}
    for merged in dict.fromkeys(merged for merged in homes.values() if len(merged.members) > 1):
        read = [blob for blob in merged.outputs if not set(merged.members).issuperset(users[blob])]
        fused[net._ops[merged.position]] = joined_pointwise(merged.members, read)
    return with_fused(net, fused, {op for op, merged in homes.items() if len(merged.members) > 1})
