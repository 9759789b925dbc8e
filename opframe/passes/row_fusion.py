"""Fuses the statistics of each row into the loop that applies them, so that a normalisation is one pass.

In `(x - mean(x)) / sqrt(var(x))` over the last axis, each row is then read from memory once, and twice more from the
cache.
"""

import math

from opframe.graph.net import Net
from opframe.graph.nodes import Blob, Op, data_inputs
from opframe.graph.queries import constant_blobs
from opframe.graph.rewriting import users_of
from opframe.loops import nodes
from opframe.loops.rules import loop_of
from opframe.passes.editing import with_fused
from opframe.passes.joining import joined_op
from opframe.passes.premises import Premises
from opframe.passes.queries import runs_as_loop
from opframe.runtime.fused import FusedSchema
from opframe.schema.tensor import Shape

SHORTEST_ROW, LONGEST_ROW = 16, 16384  # a longer one leaves the caches before it is read again
MOST_MEMBERS = 6


def _is_statistic(blob: Blob, whole: Shape) -> bool:
    """Whether the blob has one value for each row of `whole`, as [N, L, 1] has for [N, L, C]. A row may span axes."""
    if blob.ndim != len(whole) or blob.shape == whole:
        return False
    axis = next(k for k, (own, size) in enumerate(zip(blob.shape, whole)) if own != size)
    length = math.prod(whole[axis:])
    return set(blob.shape[axis:]) == {1} and isinstance(length, int) and SHORTEST_ROW <= length <= LONGEST_ROW


def _is_plain_loop(op: Op | None, device: str) -> bool:
    """Whether the op may be fused here. A user's indexed rule is not, and a loop that gathers would gather twice."""
    if op is None or len(op.outputs) > 1 or not runs_as_loop(op, device):
        return False
    if op._schema.is_pointwise:
        return True
    steps = nodes.walk(loop_of(op._schema, op._typed).loop.outputs)
    is_direct = all(place.op in ("Index", "Constant", "Size") for x in steps if x.op == "Read" for place in x.places)
    return is_direct and (op._schema.is_built_in or isinstance(op._schema, FusedSchema))


def fuse_rows(net: Net, device: str, premises: Premises) -> Net:
    users, constant = users_of(net), constant_blobs(net)
    position = {op: number for number, op in enumerate(net._ops)}
    groups: dict[Op, list[Op]] = {}
    absorbed: set[Op] = set()
    for root in reversed(net._ops):
        if root in absorbed or not root._schema.is_pointwise or not _is_plain_loop(root, device):
            continue
        whole, members = root.outputs[0].shape, [root]
        while len(members) < MOST_MEMBERS:
            read = dict.fromkeys(blob for member in members for blob in data_inputs(member))
            found = [
                blob._op
                for blob in read
                if blob._op and blob._op not in members and blob not in constant and _is_statistic(blob, whole)
                if set(members).issuperset(users[blob]) and _is_plain_loop(blob._op, device)
            ]
            if not found:
                break
            members += found
        if not all(member._schema.is_pointwise for member in members):
            groups[root] = sorted(members, key=position.__getitem__)
            absorbed.update(members[1:])
    return with_fused(net, {op: joined_op(group, op.outputs, premises) for op, group in groups.items()}, absorbed)
