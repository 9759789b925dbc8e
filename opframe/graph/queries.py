"""What the passes and the runtime ask about a net."""

import math

from opframe.graph.control import bodies_of
from opframe.graph.net import Net
from opframe.graph.nodes import Blob, Op, data_inputs, decided_names
from opframe.schema.size import TYPICAL_SIZE, Dim, Size


def typical_size(size: Dim) -> int:
    """A number for choices that affect only speed. Every symbolic size counts as the same typical one."""
    return TYPICAL_SIZE if isinstance(size, Size) else size


def typical_elements(blob: Blob) -> int:
    return math.prod(map(typical_size, blob.shape))


def constant_blobs(net: Net, through_ops: bool = True) -> set[Blob]:
    """The blobs that have the same value in every run and at every size, unless somebody assigns a param.

    Without `through_ops`, only params, constants and views of them count.
    """
    held = (blob for blob in net._blobs.values() if blob._held is not None and not isinstance(blob._held, tuple))
    constant = {blob for blob in held if blob not in net._updates}
    for op in net._ops:
        is_pure = (through_ops or op._schema.view) and not (op._schema.collective or op._schema.decides)
        if is_pure and constant.issuperset(data_inputs(op)) and not op._typed.names:
            constant.update(op.outputs)
    return constant


def is_dynamic(op: Op) -> bool:
    """Whether the op is control flow or decides a size. A net is planned in segments between such ops."""
    return bool(op._schema.decides and (decided_names(op) or bodies_of(op)))


def checked_inputs(op: Op) -> list[int]:
    """The positions of the inputs whose values the schema bounds, as it does those of an index."""
    return [
        i for i, (operand, blob) in enumerate(op._schema.by_input(op.inputs)) if blob is not None and operand.values
    ]
