"""Refusing a call in which a rule would leave a tensor, before anything is written."""

import dataclasses
from collections.abc import Callable
from typing import Any

from opframe.errors import ShapeError
from opframe.loops.loop import BoundLoop, extremes_of
from opframe.loops.primitives import INT64
from opframe.runtime.call import Call, Launch
from opframe.runtime.devices import get_device
from opframe.schema.tensor import ArrayType


def with_checks(call: Call, plan: Callable[[Call, BoundLoop], Launch]) -> Launch | None:
    """The launch that `plan` makes for the call's loop, after one for the extremes of the places that data decide.

    Kernels are safe without that: they read 0 outside a tensor, and write nothing there.
    """
    loop, sizes = call._loop
    if any(tensor and tensor.dtype.kind == "c" for tensor in (*call.inputs, *call.outputs)):
        return None
    try:
        loop.check_sizes(sizes)  # type: ignore[arg-type]
    except ShapeError as error:
        raise ShapeError(f"{call.op}: {error}") from None
    launch = plan(call, call._loop)
    if not (checks := loop.open_checks(sizes)):  # type: ignore[arg-type]
        return launch
    scalar, device = ArrayType((), INT64), get_device(call.device)
    checking = dataclasses.replace(call, outputs=[scalar] * (2 * len(checks)), _extras=[])
    find_extremes = plan(checking, BoundLoop(extremes_of(loop, tuple(checks)), sizes))
    slots = [call.workspace(*tensor) for tensor in (*checking.outputs, *(extra.type for extra in checking._extras))]

    def checked(*arrays: Any) -> None:
        find_extremes(*arrays[: len(call.inputs)], *(arrays[slot] for slot in slots))
        for check, lowest, highest in zip(checks, slots[::2], slots[1::2]):
            try:
                check.require(int(device.to_host(arrays[lowest])), int(device.to_host(arrays[highest])), sizes)  # type: ignore[arg-type]
            except ShapeError as error:
                raise ShapeError(f"{call.op}: {error}") from None
        launch(*arrays)

    return checked
