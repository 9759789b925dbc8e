"""The end of a layer, `rule(clip(sums + bias + addend, low, high))`, in the forms that tasks take."""

import struct
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from opframe.runtime.call import Call, Epilogue
from opframe.schema.tensor import DType

from ..loops.epilogues import rule_table
from ..native.frontend import inlined
from ..native.simd import call_native
from ..native.tasks import Buffer
from ..native.values import Pointer, Scalar
from .description import Product, along
from .grids import grid

NO_BOUNDS = 2  # a table of bounds has -inf and inf from this position on, for sums that are not yet complete


@lru_cache(maxsize=256)
def _bounds_table(low_and_high: bytes, dtype: DType) -> np.ndarray:
    with np.errstate(over="ignore"):  # a bound that float32 cannot hold becomes infinite, and so clips nothing
        return np.array([*np.frombuffer(low_and_high), -np.inf, np.inf], dtype)


def bounds_table(epilogue: Epilogue, dtype: DType) -> np.ndarray:
    """Returns `[low, high, -inf, inf]`. The cache is keyed by their bits, because 0.0 and -0.0 compare equal."""
    return _bounds_table(struct.pack("2d", epilogue.low, epilogue.high), dtype)


@inlined
def apply_rule(rule: Pointer, corner: Pointer, rows: int, columns: int, row_stride: int) -> None:
    """Applies the rule of a `rule_table`, if it holds one, in place to the block that starts at `corner`."""
    if rule[0]:
        call_native(rule[0], corner, rows, columns, row_stride, rule + 1)


class ProductEpilogue(NamedTuple):
    """The epilogue of a `Product`, whose bias may differ along the batch."""

    bias_batch: Pointer  # a grid
    has_bias: int
    has_addend: int
    bounds: Pointer  # from `bounds_table`
    rule: Pointer  # from `rule_table`


def product_epilogue(
    product: Product, operands: tuple[Buffer, Buffer, Buffer], bias: Buffer | None, epilogue: Epilogue
) -> tuple[tuple[Buffer, ...], ProductEpilogue]:
    """Returns the arrays (left, right, result, bias, addend) and the epilogue. The result replaces an absent one."""
    dtype, result = product.dtype, operands[2]
    addend = result if epilogue.addend is None else Buffer(epilogue.addend, dtype, result.offset)
    return (*operands, bias or result, addend), ProductEpilogue(
        bias_batch=grid(along(product.batch, "bias")),
        has_bias=int(bias is not None),
        has_addend=int(epilogue.addend is not None),
        bounds=bounds_table(epilogue, dtype),
        rule=rule_table(epilogue.rule, dtype),
    )


class ChannelEpilogue(NamedTuple):
    """The epilogue of a task that stores its own vectors of channels, with one bias for each channel."""

    bias: Pointer
    has_bias: bool
    addend: Pointer
    has_addend: bool
    low: Scalar
    high: Scalar
    rule: Pointer  # from `rule_table`


def channel_epilogue(call: Call, bias_slot: int) -> ChannelEpilogue:
    """The call may have no input at `bias_slot`, as the gradient of a convolution has none."""
    epilogue, dtype = call.epilogue, call.outputs[0].dtype
    bounds = bounds_table(epilogue, dtype)
    return ChannelEpilogue(
        bias=Buffer(bias_slot, dtype),
        has_bias=bias_slot < len(call.inputs) and call.inputs[bias_slot] is not None,
        addend=Buffer(len(call.inputs) if epilogue.addend is None else epilogue.addend, dtype),
        has_addend=epilogue.addend is not None,
        low=bounds[0],
        high=bounds[1],
        rule=rule_table(epilogue.rule, dtype),
    )
