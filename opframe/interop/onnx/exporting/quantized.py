"""Writers for the quantized ops. A form that ONNX Runtime lacks is written as arithmetic."""

from collections.abc import Sequence

import numpy as np

from opframe.graph.nodes import Blob
from opframe.interop.onnx.exporting.builder import OnnxValue
from opframe.interop.onnx.exporting.images import window_attributes
from opframe.interop.onnx.exporting.translation import ExportCall, Results, writes
from opframe.ops import built_in as ops
from opframe.ops.quantized import is_single
from opframe.ops.shorthands import cast, reshaped, with_axes

_LARGEST_UNCLIPPED = 64


def _are_single(call: ExportCall, *positions: int) -> bool:
    return all(is_single(call.op.inputs[position]) for position in positions)


def _unsaturated(inputs: Sequence[OnnxValue | None], *operands: tuple[int, int]) -> list[OnnxValue | None]:
    """Shifts an int8 operand to uint8 if the other one is uint8, and gives the node's inputs.

    Without VNNI, ONNX Runtime clips pairs of products of uint8 and int8 to 16 bits. Those of two uint8 are exact. Each
    of the two `operands` is the position of a tensor, and that of its zero point.
    """
    values = list(inputs)
    signed = [(x, pair) for pair in operands if (x := inputs[pair[0]]) and x.dtype == np.int8]
    for x, positions in signed if len(signed) == 1 else ():
        if x.array is None or (np.abs(x.array.astype(np.int16)) > _LARGEST_UNCLIPPED).any():
            for position in positions:
                values[position] = ((inputs[position] or x.builder.constant(0, np.int8)).cast(np.int32) + 128).cast(
                    np.uint8
                )
    return values


def _has_usual_signs(x: OnnxValue, w: OnnxValue, y: OnnxValue) -> bool:
    return x.dtype == y.dtype and (x.dtype == np.uint8 or w.dtype == np.int8)


@writes("QuantizeLinear", "DequantizeLinear")
def conversion(call: ExportCall, x: OnnxValue, scale: OnnxValue, zero_point: OnnxValue | None) -> Results:
    axis, rank = call.attrs["axis"], len(call.shape)
    shape = (call.shape[axis],) if -rank <= axis < rank and not _are_single(call, 1, 2) else ()

    def fitted(value: OnnxValue, own: object) -> OnnxValue:
        return value if own == shape else call.sizes.expand(value, shape) if shape else call.sizes.reshape(value, ())

    scale, zero_point = fitted(scale, call.shapes[1]), zero_point and fitted(zero_point, call.shapes[2])
    if x.dtype == np.int32 and zero_point and (zero_point.array is None or zero_point.array.any()):
        after = range(1, rank - axis % rank) if shape else ()
        offset, factor = (call.builder.unsqueeze(value, after) for value in (zero_point.cast(np.float32), scale))
        return (x.cast(np.float32) - offset) * factor
    return call.builder.node(call.op.type, [x, scale, zero_point], [call.dtype], **({"axis": axis} if shape else {}))


def _along(values: Blob, after: int) -> Blob:
    return reshaped(values, ()) if is_single(values) else with_axes(values, after=after)


@writes("ConvInteger", channels_first=True)
def conv_integer(call: ExportCall, *inputs: OnnxValue | None) -> Results:
    def in_float64(x: Blob, w: Blob, *zero_points: Blob | None) -> Blob:
        centred = [
            cast(codes, np.float64) - (0 if zero is None else _along(cast(zero, np.float64), x.ndim - 1))
            for codes, zero in zip((x, w), zero_points)
        ]
        return cast(cast(ops.Conv(*centred, **call.attrs), np.int64), np.int32)

    if (attrs := window_attributes(call)) and _are_single(call, 3) and not call.is_empty:
        return call.builder.node(
            call.op.type, _unsaturated(inputs, (0, 2), (1, 3)), [call.dtype], **attrs, **call.pick("group")
        )
    return call.composed(in_float64)


@writes("QLinearConv", channels_first=True)
def qlinear_conv(call: ExportCall, *inputs: OnnxValue) -> Results:
    def requantized(*blobs: Blob) -> Blob:
        x, x_scale, x_zero_point, w, w_scale, w_zero_point, y_scale, y_zero_point, b = blobs
        sums = ops.ConvInteger(x, w, x_zero_point, w_zero_point, **call.attrs)
        sums = sums if b is None else sums + with_axes(b, after=x.ndim - 2)
        multiplier = ops.Min(x_scale * _along(w_scale, x.ndim - 2) / y_scale, np.finfo(np.float32).max)
        return cast(ops.Round(cast(sums, np.float32) * multiplier) + cast(y_zero_point, np.float32), call.dtype)

    zeros = inputs[5].array
    is_shared = _are_single(call, 5) or (zeros is not None and len(np.unique(zeros)) == 1)
    attrs = window_attributes(call)
    if attrs and is_shared and _has_usual_signs(inputs[0], inputs[3], inputs[7]) and not call.is_empty:
        return call.builder.node(
            call.op.type, _unsaturated(inputs, (0, 2), (3, 5)), [call.dtype], **attrs, **call.pick("group")
        )
    return call.composed(requantized)


def _is_usual_product(call: ExportCall, right: int, of_left: tuple[int, ...], of_right: tuple[int, ...]) -> bool:
    """Tells whether ONNX Runtime takes this product of matrices.

    It allows one scale and zero point on the left, and on the right at most one for each column.
    """
    by_column = len(call.shapes[right]) == 2 and all(len(call.shapes[position]) < 2 for position in of_right)
    are_matrices = min(len(call.shapes[0]), len(call.shapes[right])) > 1
    return are_matrices and _are_single(call, *of_left) and (by_column or _are_single(call, *of_right))


@writes("MatMulInteger")
def matmul_integer(call: ExportCall, *inputs: OnnxValue | None) -> Results:
    if call.is_empty:
        return call.sizes.full(call.shape, 0, call.dtype)
    if not _is_usual_product(call, 1, (2,), (3,)):
        return None
    return call.builder.node(call.op.type, _unsaturated(inputs, (0, 2), (1, 3)), [call.dtype])


@writes("QLinearMatMul")
def qlinear_matmul(call: ExportCall, *inputs: OnnxValue) -> Results:
    fits = _is_usual_product(call, 3, (1, 2), (4, 5)) and call.shapes[4] == call.shapes[5] and not call.is_empty
    if fits and _has_usual_signs(inputs[0], inputs[3], inputs[7]):
        return call.builder.node(call.op.type, _unsaturated(inputs, (0, 2), (3, 5)), [call.dtype])
    return None
