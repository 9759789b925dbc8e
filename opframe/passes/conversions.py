"""Decomposes QuantizeLinear and DequantizeLinear into arithmetic, which can follow any storage order and be fused.

That drops their check of the scale, so it is done only where the scale is a valid constant.
"""

from typing import NamedTuple

import numpy as np

from opframe.graph.net import Net
from opframe.graph.nodes import Blob, Op
from opframe.graph.rewriting import Build, Copier, replace_ops
from opframe.passes.queries import constant_value
from opframe.schema.tensor import Array


class Conversion(NamedTuple):
    """A QuantizeLinear or a DequantizeLinear whose scales and zero points are known: each a scalar or a vector."""

    source: Blob
    scale: Array
    zero_point: Array
    axis: int | None  # None if one scale and one zero point serve the whole tensor


def conversion_of(op: Op | None, kind: str) -> Conversion | None:
    if op is None or op._key != kind:
        return None
    source, scale, zero_point = op.inputs
    integers = op.outputs[0] if kind == "QuantizeLinear" else source
    scales = constant_value(scale)
    zero_points = np.zeros((), integers.dtype) if zero_point is None else constant_value(zero_point)
    if scales is None or zero_points is None or not np.all((scales > 0) & (scales < np.inf)):
        return None
    is_single = scales.size == zero_points.size == 1
    return Conversion(
        source, scales.squeeze(), zero_points.squeeze(), None if is_single else op.attrs["axis"] % source.ndim
    )


def _decomposed(op: Op, conversion: Conversion) -> Build:
    scale, zero_point = conversion.scale, conversion.zero_point.astype(np.float32)

    def build(copier: Copier) -> object:
        add, x = copier.target._add, copier[conversion.source]
        if op._key == "QuantizeLinear":
            steps = add("Round", [x / scale])
            return add("Cast", [steps + zero_point if zero_point else steps], to=op.outputs[0].dtype)
        real = add("Cast", [x], to="float32")
        return (real - zero_point if zero_point else real) * scale

    return build


def decompose_conversions(net: Net, device: str) -> Net:
    found = {op: conversion_of(op, op._key) for op in net._ops if op._key in ("QuantizeLinear", "DequantizeLinear")}
    return replace_ops(net, {op: _decomposed(op, known) for op, known in found.items() if known and known.axis is None})
