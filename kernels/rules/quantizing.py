"""What the quantized kernels of every device share: where their inputs are, and their rounding as formulas."""

from typing import NamedTuple

import numpy as np

from opframe.loops.loop import Formula
from opframe.loops.tracing import trace
from opframe.runtime.call import Call
from opframe.schema.tensor import Array, DType

LARGEST = float(np.finfo(np.float32).max)  # of multipliers: an infinite one would make NaN of a sum of 0


class Slots(NamedTuple):
    """Where an op has its inputs. An op that does not requantize has only the first four."""

    x: int
    w: int
    x_zero_point: int
    w_zero_point: int
    scales: tuple[int, ...] = ()  # of x, w and y
    y_zero_point: int = 0
    bias: tuple[int, ...] = ()


def slots_of(call: Call) -> Slots:
    count = len(call.inputs)
    return Slots(0, 1, 2, 3) if count == 4 else Slots(0, 3, 2, 5, (1, 4, 6), 7, tuple(range(8, count)))


def _quantize(x: Array, scale: Array, zero_point: Array | None = None) -> Array:
    steps = np.rint(x / scale)
    return steps if zero_point is None else steps + zero_point.astype(np.float32)


def _dequantize(x: Array, scale: Array, zero_point: Array | None = None) -> Array:
    real = x.astype(np.float32)
    return (real if zero_point is None else real - zero_point.astype(np.float32)) * scale


def conversion(call: Call) -> tuple[Formula, list[tuple[int, ...]]]:
    """Return the formula of QuantizeLinear or DequantizeLinear, and shapes under which its inputs broadcast."""
    x, *terms = present = [tensor for tensor in call.inputs if tensor is not None]
    shapes = [() if term.size == 1 else (term.size, *[1] * (~call.attrs["axis"] % x.ndim)) for term in terms]
    rule = _quantize if x.dtype.kind == "f" else _dequantize
    return trace(rule, [tensor.dtype for tensor in present], call.outputs[0].dtype), [x.shape, *shapes]


def requantization(dtype: DType) -> Formula:
    """Return the formula that turns an int32 sum into `dtype`, given the three scales and the result's zero point."""

    def rule(total: Array, x_scale: Array, w_scale: Array, y_scale: Array, zero_point: Array) -> Array:
        multiplier = np.minimum(x_scale * w_scale / y_scale, LARGEST)
        return np.rint(total.astype(np.float32) * multiplier) + zero_point.astype(np.float32)

    return trace(rule, [np.int32, np.float32, np.float32, np.float32, dtype], dtype)
