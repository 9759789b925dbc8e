"""Zero points, scales and bias as the integer kernels see them, and the requantization that those kernels share.

Requantizing turns an int32 sum into 8 bits: `round((sum + bias) * multiplier) + zero_point`, saturated. The *terms* of
a channel are its bias and its multiplier, which is `x_scale * w_scale / y_scale`.

Tasks read 8-bit data as unsigned. An int8 with its top bit flipped is a uint8 that is 128 larger, and so is
its zero point, which leaves their difference as it was.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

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
from ..native.values import Pointer, Scalar, Vector

SLACK = 64  # each row of terms is so much longer, for the spare lanes of a last panel
ROUNDER = 1.5 * 2**23  # adding it rounds a small float32 half to even, and leaves the integer in the low bits

Limits = tuple[np.float32, np.float32, np.uint8]


class Bytes(NamedTuple):
    """An 8-bit tensor and its zero points, which are null if absent."""

    data: Pointer
    zero_points: Pointer
    zero_stride: int  # 0 if one zero point serves all the channels
    flip: int  # an exclusive or with it makes a value unsigned: 128 for int8, and 0 for uint8


def bytes_of(call: Call, data: int, zero_point: int, at: tuple[int, int] | None = None) -> Bytes:
    """Describes the arrays at the slots `data` and `zero_point`. `at` gives their slots in a launch that packs them."""
    tensor, zero_points = [*call.inputs, *call.outputs][data], call.inputs[zero_point]
    values, points = (Buffer(slot, np.uint8) for slot in at or (data, zero_point))
    several = zero_points is not None and zero_points.size > 1
    return Bytes(values, points, int(several), 128 * (tensor.dtype.kind == "i"))


@inlined
def zero_of(tensor: Bytes, index: int) -> Scalar:
    """Returns the zero point of a channel, as unsigned."""
    given = np.int64(tensor.zero_points[index * tensor.zero_stride]) if address_of(tensor.zero_points) else 0
    return given ^ tensor.flip


class IntegerOutput(NamedTuple):
    """Where an op's sums go, and how they are requantized on the way."""

    y: Bytes
    requantizes: int  # if not, `y` is int32 and the rest is unused
    terms: Pointer  # a row of biases, then one of float32 multipliers
    terms_stride: int
    low: int  # the bounds of a result, as unsigned
    high: int


@task
def _list_terms(
    begin: int,
    end: int,
    scales: tuple[Pointer, ...],
    w_stride: int,
    bias: Pointer,
    has_bias: int,
    terms: Pointer,
    count: int,
) -> None:
    x_scale, w_scale, y_scale = scales
    multipliers = pointer_to(terms + (count + SLACK), np.float32)
    for i in range(begin, end):
        terms[i] = bias[i] if has_bias and i < count else 0
        multipliers[i] = min(x_scale[0] * w_scale[i * w_stride] / y_scale[0], LARGEST) if i < count else 0.0


def can_finish(call: Call) -> bool:
    """Whether the integer kernels can do the call's epilogue. They can only clip."""
    return call.epilogue.addend is None and call.epilogue.rule is None


def plan_output(call: Call, channels: int) -> IntegerOutput:
    slots, place = slots_of(call), len(call.inputs)
    y = Buffer(place, np.uint8, call._placement.offset * call.outputs[0].dtype.itemsize if call._placement else 0)
    if not slots.scales:
        sums = Bytes(y, zero_points=Buffer(slots.x_zero_point, np.uint8), zero_stride=0, flip=0)
        return IntegerOutput(sums, requantizes=0, terms=Buffer(place, np.int32), terms_stride=0, low=0, high=0)
    sources, row_stride = (*slots.scales, *slots.bias), channels + SLACK
    has_bias = int(any(call.inputs[slot] is not None for slot in slots.bias))
    scales, per_channel = tuple(Buffer(i, np.float32) for i in range(3)), int(call.inputs[sources[1]].size > 1)
    arrays = scales, per_channel, Buffer(3, np.int32), has_bias, Buffer(len(sources), np.int32)
    pack = Program([Step(_list_terms, row_stride, *arrays, channels)], threads=1)
    terms = call.packed(sources, 2 * row_stride, np.int32, pack)
    output = bytes_of(call, place, slots.y_zero_point)._replace(data=y)
    low, high = (int(np.clip(bound + output.flip, 0, 255)) for bound in (call.epilogue.low, call.epilogue.high))
    return IntegerOutput(
        output, requantizes=1, terms=Buffer(terms, np.int32), terms_stride=row_stride, low=low, high=high
    )


@inlined
def limits_of(output: IntegerOutput) -> Limits:
    """Returns the bounds of a result before its zero point is added, and that zero point as a byte."""
    zero = zero_of(output.y, 0)
    return np.float32(output.low - zero), np.float32(output.high - zero), np.uint8(zero ^ output.y.flip)


@inlined
def _copy_few(source: Pointer, target: Pointer, size: int) -> None:
    if size < 4:
        target[0], target[size // 2], target[size - 1] = source[0], source[size // 2], source[size - 1]
        return
    at = 0
    while at < size - 4:
        store(target + at, load(source + at, 4))
        at = opaque(at + 4)
    store(target + (size - 4), load(source + (size - 4), 4))


@functools.cache
def finisher(lanes: int) -> tuple[Callable[..., Vector], Callable[..., Vector], Callable[..., None]]:
    """Returns three functions for a vector of `lanes` channels.

    `bias_at` gives the values that its sums start from, and `multipliers_at` the factors that rescale them. `put`
    requantizes the sums, and stores the first `count`.
    """

    @inlined
    def bias_at(output: IntegerOutput, channel: int) -> Vector:
        return load(output.terms + channel, lanes) if output.requantizes else zeros(np.int32, lanes)

    @inlined
    def multipliers_at(output: IntegerOutput, channel: int) -> Vector:
        return reinterpret(bias_at(output, output.terms_stride + channel), np.float32)

    @inlined
    def store_some(target: Pointer, vector: Vector, count: int) -> None:
        if count == lanes:
            store(target, vector)
        else:
            spilled = pointer_to(local(vector, 1), target)
            store(spilled, vector)
            _copy_few(spilled, target, count)

    @inlined
    def put(sums: Vector, output: IntegerOutput, multipliers: Vector, limits: Limits, at: int, count: int) -> None:
        if output.requantizes:
            low, high, zero = limits
            real = at_most(at_least(convert(sums, np.float32) * multipliers, low), high)
            store_some(output.y.data + at, convert(reinterpret(real + ROUNDER, np.int32), np.uint8) + zero, count)
        else:
            store_some(pointer_to(output.y.data, np.int32) + at, sums, count)

    return bias_at, multipliers_at, put
