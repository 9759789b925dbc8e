"""Refusing a call in which a rule would leave a tensor, before anything is written."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

from opframe.errors import ShapeError
from opframe.loops import nodes
from opframe.loops.loop import BoundLoop, Loop, extremes_of
from opframe.loops.primitives import INT64
from opframe.runtime.call import Call, Launch
from opframe.runtime.devices import get_device
from opframe.schema.tensor import ArrayType


@contextlib.contextmanager
def _naming(op: str) -> Iterator[None]:
    try:
        yield
    except ShapeError as error:
        raise ShapeError(f"{op}: {error}") from None


@functools.lru_cache(maxsize=1024)
def _has_complex(loop: Loop) -> bool:
    """No code generator has complex numbers. A complex input of which only the shape is read does not count."""
    return any(step.dtype.kind == "c" for step in nodes.walk(loop.outputs))


def with_checks(call: Call, plan: Callable[[Call, BoundLoop], Launch]) -> Launch | None:
    """Plan the call's loop, behind a check that every place which depends on data lies inside its tensor.

    For `X[ids[i]]`, a first loop finds the lowest and the highest of `ids`. The check is only there to give an error:
    a kernel reads 0 outside a tensor, and writes nothing there.
    """
    loop, sizes = call._loop.loop, call._loop.known_sizes
    if _has_complex(loop):
        return None
    with _naming(call.op):
        loop.check_sizes(sizes)
    launch = plan(call, call._loop)
    if not (checks := loop.open_checks(sizes)):
        return launch
    scalar, device = ArrayType((), INT64), get_device(call.device)
    checking = dataclasses.replace(call, outputs=[scalar] * (2 * len(checks)), _extras=[])
    find_extremes = plan(checking, BoundLoop(extremes_of(loop, tuple(checks)), sizes))
    slots = [call.workspace(*tensor) for tensor in (*checking.outputs, *(extra.type for extra in checking._extras))]

    def checked(*arrays: Any) -> None:
        find_extremes(*arrays[: len(call.inputs)], *(arrays[slot] for slot in slots))
        ends = [int(device.to_host(arrays[slot])) for slot in slots[: 2 * len(checks)]]
        with _naming(call.op):
            for check, lowest, highest in zip(checks, ends[::2], ends[1::2]):
                check.require(lowest, highest, sizes)
        launch(*arrays)

    return checked
