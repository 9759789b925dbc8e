"""Lets a kernel do a neighbouring Transpose, Slice, ChannelShuffle or widening Cast as it reads or writes.

For example, a MatMul reads a transposed operand by swapping its strides, and the Transpose is dropped.
"""

from opframe.graph.net import Net
from opframe.graph.nodes import Blob, Op
from opframe.graph.queries import constant_blobs
from opframe.graph.rewriting import users_of
from opframe.passes.editing import with_fused
from opframe.passes.queries import Users, first_kernel
from opframe.runtime.call import Access
from opframe.runtime.fused import with_accesses
from opframe.runtime.registry import TakesAccess
from opframe.runtime.selection import candidates
from opframe.schema.indexing import slice_ranges
from opframe.schema.tensor import BFLOAT16, inverse_axes


def _as_access(op: Op) -> Access | None:
    if op._key == "Transpose":
        return Access(axes=tuple(op.attrs["axes"]))
    if op._key == "ChannelShuffle" and op.attrs["order"] == "NHWC":
        return Access(shuffled=op.attrs["group"])
    if op._key == "Cast":
        return Access(widened_to=op.outputs[0].dtype) if op.inputs[0].dtype == BFLOAT16 else None
    if op._key == "Slice" and op.inputs[0].ndim:
        *others, (start, step, count) = slice_ranges(shape := op.inputs[0].shape, op.attrs)
        is_plain = step == 1 and all(isinstance(size, int) for size in (start, count, shape[-1])) and count > 0
        if is_plain and others == [(0, 1, size) for size in shape[:-1]]:
            return Access(columns=range(start, start + count))
    return None


def _takers(op: Op, device: str) -> list[TakesAccess]:
    """For each kernel of the op that does accesses, the test of which ones. There are none if a plugin has a kernel."""
    if len(op.outputs) > 1 or not (first := first_kernel(op, device)) or not first.is_built_in:
        return []
    return [takes for kernel in candidates(op._schema, op._typed, device) if (takes := kernel.takes_access)]


def _absorbing(op: Op, takes: TakesAccess, users: Users, constant: set[Blob], absorbed: set[Op]) -> Op | None:
    """The op with all the accesses that `takes` accepts. A Transpose after it that it takes over is added to
    `absorbed`.
    """
    accesses, blobs = [Access()] * (len(op.inputs) + 1), [*op.inputs, *op.outputs]
    for slot, blob in enumerate(op.inputs):
        access = _as_access(blob._op) if blob is not None and blob._op and blob._op not in absorbed else None
        # Moving a constant costs nothing in a run, but widening it would double its memory.
        if access and (access.widened_to or blob not in constant) and takes(op._typed, slot, access):
            accesses[slot], blobs[slot] = access, blob._op.inputs[0]
    follower, *others = users[op.outputs[0]] or [None]
    if follower and not others and follower._key == "Transpose":
        access = Access(axes=inverse_axes(follower.attrs["axes"]))
        if takes(op._typed, len(op.inputs), access):
            accesses[-1], blobs[-1] = access, follower.outputs[0]
            absorbed.add(follower)
    return None if set(accesses) == {Access()} else with_accesses(op, takes, tuple(accesses), blobs[:-1], blobs[-1])


def absorb_accesses(net: Net, device: str) -> Net:
    users, constant, absorbed = users_of(net), constant_blobs(net), set[Op]()
    fused = {}
    for op in net._ops:
        ways = (_absorbing(op, takes, users, constant, absorbed) for takes in _takers(op, device))
        if new := next(filter(None, ways), None):
            fused[op] = new
    return with_fused(net, fused, absorbed)
