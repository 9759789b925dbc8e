"""Have the kernels before a Concat write their results straight into place."""

from collections.abc import Callable

from opframe.graph.nodes import Blob, Op
from opframe.runtime.call import Placement
from opframe.runtime.selection import Planned, Request, select


def place_concat_inputs(
    kernels: dict[Op, Planned],
    request_of: Callable[[Op], Request],
    users: dict[Blob, list[Op | None]],
    steady: set[Blob],
) -> None:
    """Plan again those ops that can do so, and each Concat for the inputs that are left to copy."""

    def replanned(op: Op, **changes: object) -> Planned | None:
        kernel = kernels[op].kernel if op in kernels else None
        return select(request_of(op)._replace(**changes), [kernel]) if kernel and kernel.takes_placement else None  # type: ignore[arg-type]

    for concat in [op for op in kernels if op._key == "Concat"]:
        (whole,), offset = concat.outputs, 0
        if concat.attrs["axis"] != whole.ndim - 1:
            continue
        writers = {}
        for part in concat.inputs:
            maker, placement = part._op, Placement(offset, whole.shape[-1])  # type: ignore[arg-type]
            offset += part.shape[-1]
            is_writer = maker and maker._key != "Concat" and len(maker.outputs) == 1
            alone = is_writer and len(users[part]) == 1 and part not in steady
            if (
                alone
                and not kernels.get(maker, kernels[concat]).trailing
                and (planned := replanned(maker, placement=placement))
            ):
                writers[maker] = planned._replace(into=whole)
        if writers and (rest := replanned(concat, already_placed=tuple(b._op in writers for b in concat.inputs))):
            kernels.update(writers | {concat: rest})
