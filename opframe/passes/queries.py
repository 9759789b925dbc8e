"""What several passes ask about an op or a blob."""

from collections.abc import Mapping

from opframe.graph.nodes import Blob, Op
from opframe.graph.state import Stored
from opframe.runtime.call import Epilogue
from opframe.runtime.fused import epilogue_of
from opframe.runtime.registry import Kernel
from opframe.runtime.selection import candidates
from opframe.schema.tensor import Array

Users = Mapping[Blob, list[Op | None]]  # the ops that read each blob, and None for each use as a result of the net


def first_kernel(op: Op, device: str) -> Kernel | None:
    """The kernel that would be asked first, or `None` if the op cannot be fused with others."""
    has_checks = any(operand.values for operand in op._schema.inputs)
    has_epilogue = epilogue_of(op._schema) != Epilogue()
    return None if has_epilogue or has_checks else next(iter(candidates(op._schema, op._typed, device)), None)


def runs_as_loop(op: Op, device: str) -> bool:
    """Whether its kernel is the one that is generated from its rule."""
    return op._schema.has_loop and (kernel := first_kernel(op, device)) is not None and kernel.is_generic


def constant_value(blob: Blob) -> Array | None:
    """The value of a constant, or `None` for any other blob. A param is no constant here, since it can be assigned."""
    return blob._held.on_host() if type(blob._held) is Stored else None


def output_channel_axis(layer: Op) -> int:
    is_first = layer._schema.outputs[0].name in layer._schema.ordered and layer.attrs["order"] == "NCHW"
    return 1 if is_first else layer.outputs[0].ndim - 1
