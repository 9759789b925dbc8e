"""Refusing a plugin's kernel that returns its result in place of filling its outputs."""

from collections.abc import Callable, Sequence

import numpy as np

from opframe.errors import SchemaError
from opframe.runtime.call import Call, Launch
from opframe.runtime.devices import get_device
from opframe.schema.declaration import OpSchema


def must_fill(launch: Callable[..., object], call: Call, schema: OpSchema, kernel: str) -> Launch:
    """Wraps a launch. If that returns an array, the wrapper checks once that it has filled its outputs too."""
    first, fills = len(call.inputs), False

    def watched(*arrays: object) -> None:
        nonlocal fills
        result = launch(*arrays)
        if result is None or result is arrays[first] or fills:
            return
        outputs = arrays[first : first + len(call.outputs)]
        returned = result if isinstance(result, list | tuple) else [result]
        if not any(_is_foreign(value, outputs) for value in returned):
            return
        if unfilled := _unfilled(launch, call, arrays):
            name = schema.by_output(call.outputs)[unfilled[0]][0].name
            raise SchemaError(
                f"{call.op}: the kernel {kernel} returns a new array and leaves its output {name} unfilled; "
                f"write the result into it, as in {name}[...] = result"
            )
        fills = True

    return watched


def _is_foreign(value: object, outputs: Sequence[object]) -> bool:
    if not (hasattr(value, "shape") or isinstance(value, float)) or any(value is output for output in outputs):
        return False
    on_host = [output for output in outputs if isinstance(output, np.ndarray)]
    return not (isinstance(value, np.ndarray) and any(np.may_share_memory(value, output) for output in on_host))


def _unfilled(launch: Callable[..., object], call: Call, arrays: Sequence[object]) -> list[int]:
    """The positions of the outputs that the launch does not write.

    It runs on outputs filled with 0 and then with 1, since a true result may be all 0 or all 1, but not both.
    """
    device, first = get_device(call.device), len(call.inputs)
    present = [i for i, tensor in enumerate(call.outputs) if tensor]
    suspects = [i for i in present if call.outputs[i].size]
    for mark in (0, 1):
        spare = {i: device.adopt(np.full(call.outputs[i].shape, mark, call.outputs[i].dtype), "") for i in present}
        launch(*(spare.get(slot - first, array) for slot, array in enumerate(arrays)))
        if not (suspects := [i for i in suspects if (device.to_host(spare[i]) == mark).all()]):
            break
    return suspects
