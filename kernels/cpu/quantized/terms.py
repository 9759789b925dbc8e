"""Zero points, scales and bias as the integer kernels see them, and the requantization that they share.

Tasks read 8-bit data as unsigned. An int8 with its top bit flipped is a uint8 that is 128 larger, and so is
its zero point, which leaves their difference as it was.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from opframe.runtime.call import Call

from ...rules.quantizing import LARGEST, slots_of
from ..native.frontend import inlined
from ..native.simd import (
    address_of,
    at_least,
    at_most,
    convert,
    load,
    local,
    opaque,
    pointer_to,
    reinterpret,
    store,
    zeros,
)
from ..native.tasks import Buffer, Step, task
from ..native.threads import Program

SLACK = 64  # after each row of terms, for the lanes of a last panel
ROUNDER = 1.5 * 2**23  # adding it rounds a small float32 half to even, and leaves the integer in the low bits


class Bytes(NamedTuple):
    """An 8-bit tensor and its zero points, which are null if absent."""

    data: Any
    zero_points: Any
    zero_step: int  # 0 if one serves all
    flip: int


def bytes_of(call: Call, data: int, zero_point: int, at: tuple[int, int] | None = None) -> Bytes:
    """Of two inputs. `at` gives their slots in a launch other than the op's own."""
    tensor, zero_points = [*call.inputs, *call.outputs][data], call.inputs[zero_point]
    values, points = (Buffer(slot, np.uint8) for slot in at or (data, zero_point))
    several = zero_points is not None and zero_points.size > 1
    return Bytes(values, points, int(several), 128 * (tensor.dtype.kind == "i"))


@inlined
def zero_of(tensor: Bytes, index: int) -> Any:
    given = np.int64(tensor.zero_points[index * tensor.zero_step]) if address_of(tensor.zero_points) else 0
    return given ^ tensor.flip


class Output(NamedTuple):
    y: Bytes
    requantizes: int  # if not, `y` is int32 and the rest is unused
    terms: Any  # a row of biases, then one of float32 multipliers
    terms_stride: int
    low: int  # as unsigned
    high: int


@task
def _list_terms(begin: int, end: int, scales: Any, step: int, bias: Any, has_bias: int, terms: Any, count: int) -> None:
    x_scale, w_scale, y_scale = scales
    multipliers = pointer_to(terms + (count + SLACK), np.float32)
    for i in range(begin, end):
        terms[i] = bias[i] if has_bias and i < count else 0
        multipliers[i] = min(x_scale[0] * w_scale[i * step] / y_scale[0], LARGEST) if i < count else 0.0


def can_finish(call: Call) -> bool:
    """Of an epilogue, only the bounds are served."""
    return call.epilogue.addend is None and call.epilogue.rule is None


def plan_output(call: Call, channels: int) -> Output:
    slots, place = slots_of(call), len(call.inputs)
    y = Buffer(place, np.uint8, call._placement.offset * call.outputs[0].dtype.itemsize if call._placement else 0)
    if not slots.scales:
        return Output(Bytes(y, Buffer(slots.x_zero_point, np.uint8), 0, 0), 0, Buffer(place, np.int32), 0, 0, 0)
    sources, row_stride = (*slots.scales, *slots.bias), channels + SLACK
    has_bias = int(any(call.inputs[slot] is not None for slot in slots.bias))
    scales, per_channel = tuple(Buffer(i, np.float32) for i in range(3)), int(call.inputs[sources[1]].size > 1)
    arrays = scales, per_channel, Buffer(3, np.int32), has_bias, Buffer(len(sources), np.int32)
    terms = call.packed(
        sources, 2 * row_stride, np.int32, Program([Step(_list_terms, row_stride, *arrays, channels)], 1)
    )
    output = bytes_of(call, place, slots.y_zero_point)._replace(data=y)
    low, high = (int(np.clip(bound + output.flip, 0, 255)) for bound in (call.epilogue.low, call.epilogue.high))
    return Output(output, 1, Buffer(terms, np.int32), row_stride, low, high)


@inlined
def limits_of(output: Output) -> tuple[Any, Any, Any]:
    """The bounds of a result before its zero point is added, and that as a byte."""
    zero = zero_of(output.y, 0)
    return np.float32(output.low - zero), np.float32(output.high - zero), np.uint8(zero ^ output.y.flip)


@inlined
def _copy_few(source: Any, target: Any, size: int) -> None:
    if size < 4:
        target[0], target[size // 2], target[size - 1] = source[0], source[size // 2], source[size - 1]
        return
    at = 0
    while at < size - 4:
        store(target + at, load(source + at, 4))
        at = opaque(at + 4)
    store(target + (size - 4), load(source + (size - 4), 4))


@functools.cache
def finisher(lanes: int) -> tuple[Callable[..., Any], ...]:
    """For a vector of channels: how its sums start, what rescales them, and how the first `count` are stored."""

    @inlined
    def bias_at(output: Output, channel: int) -> Any:
        return load(output.terms + channel, lanes) if output.requantizes else zeros(np.int32, lanes)

    @inlined
    def multipliers_at(output: Output, channel: int) -> Any:
        return reinterpret(bias_at(output, output.terms_stride + channel), np.float32)

    @inlined
    def store_some(target: Any, vector: Any, count: int) -> None:
        if count == lanes:
            store(target, vector)
        else:
            spilled = pointer_to(local(vector, 1), target)
            store(spilled, vector)
            _copy_few(spilled, target, count)

    @inlined
    def put(sums: Any, output: Output, multipliers: Any, limits: tuple[Any, ...], at: int, count: int) -> None:
        if output.requantizes:
            low, high, zero = limits
            real = at_most(at_least(convert(sums, np.float32) * multipliers, low), high)
            store_some(output.y.data + at, convert(reinterpret(real + ROUNDER, np.int32), np.uint8) + zero, count)
        else:
            store_some(pointer_to(output.y.data, np.int32) + at, sums, count)

    return bias_at, multipliers_at, put
