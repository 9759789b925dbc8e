"""Converters for Caffe2's ops. Each takes the arguments that it knows and, like Caffe2, ignores the rest."""

import math
from collections.abc import Sequence

import numpy as np

from opframe.errors import FormatError, ShapeError
from opframe.graph.nodes import Blob
from opframe.graph.state import Stored
from opframe.interop.building import as_matrix, dropout_with_mask, freeze, over_trailing_axes, split_point
from opframe.interop.caffe2.conversion import Operator, converts
from opframe.ops.shorthands import reshaped
from opframe.schema.size import Dim, Size
from opframe.schema.tensor import TensorType, channel_axis, shapes_differ


@converts("Abs", "Cos", "Erf", "Exp", "Floor", "Log", "Log1p", "Sin", "Sqrt")
@converts("Relu", "Sigmoid", "Softplus", "Swish", "Tanh", "NCHW2NHWC", "NHWC2NCHW")
def _same_op(op: Operator, X: Blob) -> Blob:
    return op.add(op.type, X)


@converts("Elu", "LeakyRelu")
def _sloped(op: Operator, X: Blob) -> Blob:
    return op.add(op.type, X, **op.pick("alpha"))


@converts("HardSigmoid")
def _hard_sigmoid(op: Operator, X: Blob) -> Blob:
    return op.add("HardSigmoid", X, **op.pick("alpha", "beta"))


@converts("Clip")
def _clip(op: Operator, X: Blob) -> Blob:
    limits = np.finfo(X.dtype) if X.dtype.kind == "f" else np.iinfo(X.dtype)
    return op.add("Clip", X, op.args.get("min", limits.min), op.args.get("max", limits.max))


@converts("Transpose")
def _transpose(op: Operator, X: Blob) -> Blob:
    return op.add("Transpose", X, axes=op.args.get("axes") or None)


@converts("ChannelShuffle")
def _channel_shuffle(op: Operator, X: Blob) -> Blob:
    return op.add("ChannelShuffle", X, order=op.order, **op.pick("group"))


@converts("Sum", inputs=range(1, 2**31))
def _sum(op: Operator, *inputs: Blob) -> Blob:
    for other in inputs:
        if shapes_differ(other.shape, inputs[0].shape):
            raise ShapeError(f"Sum needs inputs of one shape, but is given {inputs[0]} and {other}")
    return op.add("Sum", *inputs)


@converts("Add", "Sub", "Mul", "Div", inputs=range(2, 3))
def _arithmetic(op: Operator, A: Blob, B: Blob) -> Blob:
    axis = op.order.index(op.args["axis_str"]) if op.args.get("axis_str") else op.args.get("axis", -1)
    if op.args.get("broadcast") and axis != -1:
        if not 0 <= axis <= A.ndim - B.ndim:
            raise ShapeError(f"{op.type} cannot line up {B} with {A} from axis {axis} on")
        B = reshaped(B, (*B.shape, *[1] * (A.ndim - B.ndim - axis)))
    return op.add(op.type, A, B)


@converts("FC", inputs=range(3, 4))
def _fully_connected(op: Operator, X: Blob, W: Blob, b: Blob) -> Blob:
    axis = split_point(op.args.get("axis", 1), X.ndim)
    rows = reshaped(X, (*X.shape[:axis], math.prod(X.shape[axis:])))
    return op.add("FC", rows, as_matrix(W, op.args.get("axis_w", 1)), reshaped(b, (math.prod(b.shape),)))


@converts("Softmax")
def _softmax(op: Operator, X: Blob) -> Blob:
    return over_trailing_axes("Softmax", X, op.args.get("axis", 1))


@converts("SpatialBN", inputs=range(5, 6))
def _spatial_bn(op: Operator, X: Blob, scale: Blob, bias: Blob, mean: Blob, var: Blob) -> Blob:
    if op.args.get("is_test") != 1:
        raise FormatError(f"SpatialBN is supported with is_test = 1, but is_test = {op.args.get('is_test')}")
    freeze(mean)
    freeze(var)
    return op.add("SpatialBN", X, scale, bias, mean, var, order=op.order, **op.pick("epsilon"))


@converts("LRN")
def _lrn(op: Operator, X: Blob) -> Blob | tuple[Blob, Blob]:
    Y = op.add("LRN", X, order=op.order, **{"alpha": 0, "beta": 0} | op.pick("size", "alpha", "beta", "bias"))
    if not op.second_output_is_read:
        return Y
    assert Y._op is not None
    size, alpha, bias = (Y._op.attrs[name] for name in ("size", "alpha", "bias"))
    axis = channel_axis(op.order, X.ndim)
    squares = reshaped(X * X, (math.prod(X.shape[:axis]), X.shape[axis], math.prod(X.shape[axis + 1 :])))
    pads = ((size - 1) // 2, size // 2)
    mean = op.add("AveragePool", squares, kernel=size, pad=pads, count_include_pad=True, order="NHWC")
    return Y, bias + alpha * reshaped(mean, X.shape)


@converts("Dropout")
def _dropout(op: Operator, X: Blob) -> Blob | tuple[Blob, Blob]:
    ratio = None if op.args.get("is_test") else op.args.get("ratio", 0.5)
    if op.second_output_is_read:
        return dropout_with_mask(X, ratio)
    return X if ratio is None else op.add("Dropout", X, ratio=ratio)


def _sizes_constant(op: Operator, sizes: Sequence[Dim], dtype: str) -> Blob:
    held = tuple(sizes) if any(isinstance(size, Size) for size in sizes) else Stored(np.array(sizes, dtype))
    return op.net._constant(TensorType([len(sizes)], dtype), held)


@converts("Concat", inputs=range(1, 2**31))
def _concat(op: Operator, *inputs: Blob) -> tuple[Blob, Blob]:
    axis = op.args.get("axis", 3 if op.order == "NHWC" else 1)
    if op.args.get("add_axis") and "axis" in op.args:
        axis = split_point(axis + (inputs[0].ndim + 1 if axis < 0 else 0), inputs[0].ndim)
        inputs = tuple(reshaped(X, (*X.shape[:axis], 1, *X.shape[axis:])) for X in inputs)
    Y = op.add("Concat", *inputs, axis=axis)
    return Y, _sizes_constant(op, [X.shape[axis] for X in inputs], "int32")


@converts("Reshape", inputs=range(1, 3))
def _reshape(op: Operator, X: Blob, shape: Blob | None = None) -> tuple[Blob, Blob]:
    held = None if shape is None else shape._held
    if shape is not None and not isinstance(held, Stored | tuple):
        raise FormatError(f"Reshape needs the integers of {shape} at import; give them in params=")
    sizes = op.args.get("shape") if held is None else np.ravel(held.on_host()) if isinstance(held, Stored) else held
    return op.add("Reshape", X, shape=sizes), _sizes_constant(op, X.shape, "int64")
