"""Caffe2's ops as opframe's. Each converter takes the arguments that it knows; like Caffe2, it ignores the rest."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from opframe.errors import FormatError, ShapeError
from opframe.graph.net import Net
from opframe.graph.nodes import Blob
from opframe.graph.state import Stored
from opframe.interop.building import (
    as_matrix,
    dropout_with_mask,
    freeze,
    over_trailing_axes,
    sizes_constant,
    split_point,
)
from opframe.ops.shorthands import reshaped
from opframe.schema import window
from opframe.schema.size import Size
from opframe.schema.tensor import TensorType, channel_axis, shapes_differ

F = TypeVar("F", bound=Callable[..., Any])

CONVERTERS: dict[str, tuple[Callable[..., Any], range]] = {}
_LEGACY_PADS = {0: "NOTSET", 1: "VALID", 2: "SAME_UPPER"}
_CAFFE_POOLING = 3


def _converts(*op_types: str, inputs: range = range(1, 2)) -> Callable[[F], F]:
    def register(convert: F) -> F:
        CONVERTERS.update(dict.fromkeys(op_types, (convert, inputs)))
        return convert

    return register


@dataclass
class Operator:
    type: str
    args: dict[str, Any]
    net: Net
    second_output_is_read: bool

    def add(self, op: str, *inputs: Any, **attrs: Any) -> Any:
        return self.net._add(op, inputs, **attrs)

    def pick(self, *names: str) -> dict[str, Any]:
        return {name: self.args[name] for name in names if name in self.args}

    @property
    def order(self) -> str:
        return str(self.args.get("order", "NCHW")).upper()

    def window(self) -> dict[str, Any]:
        given = {name: value for name, value in self.args.items() if value != ()}
        spellings = (*window.ATTRIBUTES, *window.OTHER_SPELLINGS)
        return window.respell({name: given[name] for name in spellings if name in given}) | {"order": self.order}

    def auto_pad(self) -> str:
        if (legacy := self.args.get("legacy_pad", 0)) not in _LEGACY_PADS:
            raise FormatError(f"{self.type} does not have legacy_pad = {legacy!r}")
        return _LEGACY_PADS[legacy]


@_converts("Abs", "Cos", "Erf", "Exp", "Floor", "Log", "Log1p", "Sin", "Sqrt")
@_converts("Relu", "Sigmoid", "Softplus", "Swish", "Tanh", "NCHW2NHWC", "NHWC2NCHW")
def _same_op(op: Operator, X: Blob) -> Any:
    return op.add(op.type, X)


@_converts("Elu", "LeakyRelu")
def _sloped(op: Operator, X: Blob) -> Any:
    return op.add(op.type, X, **op.pick("alpha"))


@_converts("HardSigmoid")
def _hard_sigmoid(op: Operator, X: Blob) -> Any:
    return op.add("HardSigmoid", X, **op.pick("alpha", "beta"))


@_converts("Clip")
def _clip(op: Operator, X: Blob) -> Any:
    return op.add("Clip", X, op.args.get("min"), op.args.get("max"))


@_converts("Transpose")
def _transpose(op: Operator, X: Blob) -> Any:
    return op.add("Transpose", X, axes=op.args.get("axes") or None)


@_converts("ChannelShuffle")
def _channel_shuffle(op: Operator, X: Blob) -> Any:
    return op.add("ChannelShuffle", X, order=op.order, **op.pick("group"))


@_converts("Sum", inputs=range(1, 2**31))
def _sum(op: Operator, *inputs: Blob) -> Any:
    for other in inputs:
        if shapes_differ(other.shape, inputs[0].shape):
            raise ShapeError(f"Sum needs inputs of one shape, but is given {inputs[0]} and {other}")
    return op.add("Sum", *inputs)


@_converts("Add", "Sub", "Mul", "Div", inputs=range(2, 3))
def _arithmetic(op: Operator, A: Blob, B: Blob) -> Any:
    axis = op.order.index(op.args["axis_str"]) if op.args.get("axis_str") else op.args.get("axis", -1)
    if op.args.get("broadcast") and axis != -1:
        if not 0 <= axis <= A.ndim - B.ndim:
            raise ShapeError(f"{op.type} cannot line up {B} with {A} from axis {axis} on")
        B = reshaped(B, (*B.shape, *[1] * (A.ndim - B.ndim - axis)))
    return op.add(op.type, A, B)


@_converts("Conv", inputs=range(2, 4))
def _conv(op: Operator, *inputs: Blob) -> Any:
    return op.add("Conv", *inputs, auto_pad=op.auto_pad(), **op.window(), **op.pick("group"))


@_converts("ConvTranspose", inputs=range(2, 4))
def _conv_transpose(op: Operator, *inputs: Blob) -> Any:
    if op.auto_pad() == "SAME_UPPER":
        raise FormatError("ConvTranspose is not supported with legacy_pad = 2")
    extra = op.args.get("adjs") or op.args.get("adj") or (op.args.get("adj_h", 0), op.args.get("adj_w", 0))
    return op.add(
        "ConvTranspose", *inputs, output_padding=0 if extra == (0, 0) else extra, **op.window(), **op.pick("group")
    )


@_converts("Im2Col")
@_converts("Col2Im", inputs=range(2, 3))
def _columns(op: Operator, *inputs: Blob) -> Any:
    return op.add(op.type, *inputs, **op.window())


@_converts("MaxPool", "AveragePool")
def _pool(op: Operator, X: Blob) -> Any:
    if op.args.get("global_pooling"):
        return op.add(f"Global{op.type}", X, order=op.order)
    attrs = op.window() | (op.pick("count_include_pad") if op.type == "AveragePool" else {})
    if op.args.get("legacy_pad") != _CAFFE_POOLING:
        return op.add(op.type, X, auto_pad=op.auto_pad(), **attrs)
    size = X.shape[2:] if op.order == "NCHW" else X.shape[1:-1]
    kernel, stride, pad = (
        window.per_axis(name, window.ATTRIBUTES[name].convert(attrs.get(name, default)), len(size))
        for name, default in (("kernel", None), ("stride", 1), ("pad", 0))
    )
    return op.add(op.type, X, **attrs | {"pad": (*pad[: len(size)], *map(_caffe_end_pad, size, kernel, stride, pad))})


def _caffe_end_pad(size: Any, kernel: int, stride: int, begin: int) -> int:
    """Caffe rounds up and, if it pads, drops a window that starts in the padding. More padding does the same."""
    end = min(begin + stride, kernel) - 1 if begin else stride - 1
    return end if isinstance(size, Size) else max(end - (size + begin + end - kernel) % stride, 0)


@_converts("FC", inputs=range(3, 4))
def _fully_connected(op: Operator, X: Blob, W: Blob, b: Blob) -> Any:
    axis = split_point(op.args.get("axis", 1), X.ndim)
    rows = reshaped(X, (*X.shape[:axis], math.prod(X.shape[axis:])))
    return op.add("FC", rows, as_matrix(W, op.args.get("axis_w", 1)), reshaped(b, (math.prod(b.shape),)))


@_converts("Softmax")
def _softmax(op: Operator, X: Blob) -> Any:
    return over_trailing_axes("Softmax", X, op.args.get("axis", 1))


@_converts("SpatialBN", inputs=range(5, 6))
def _spatial_bn(op: Operator, X: Blob, scale: Blob, bias: Blob, mean: Blob, var: Blob) -> Any:
    if op.args.get("is_test") != 1:
        raise FormatError(f"SpatialBN is supported with is_test = 1, but is_test = {op.args.get('is_test')}")
    freeze(mean)
    freeze(var)
    return op.add("SpatialBN", X, scale, bias, mean, var, order=op.order, **op.pick("epsilon"))


@_converts("LRN")
def _lrn(op: Operator, X: Blob) -> Any:
    Y = op.add("LRN", X, order=op.order, **{"alpha": 0, "beta": 0} | op.pick("size", "alpha", "beta", "bias"))
    if not op.second_output_is_read:
        return Y
    size, alpha, bias = (Y._op.attrs[name] for name in ("size", "alpha", "bias"))
    axis = channel_axis(op.order, X.ndim)
    squares = reshaped(X * X, (math.prod(X.shape[:axis]), X.shape[axis], math.prod(X.shape[axis + 1 :])))
    pads = ((size - 1) // 2, size // 2)
    mean = op.add("AveragePool", squares, kernel=size, pad=pads, count_include_pad=True, order="NHWC")
    return Y, bias + alpha * reshaped(mean, X.shape)


@_converts("Dropout")
def _dropout(op: Operator, X: Blob) -> Any:
    ratio = None if op.args.get("is_test") else op.args.get("ratio", 0.5)
    if op.second_output_is_read:
        return dropout_with_mask(X, ratio)
    return X if ratio is None else op.add("Dropout", X, ratio=ratio)


@_converts("Concat", inputs=range(1, 2**31))
def _concat(op: Operator, *inputs: Blob) -> Any:
    axis = op.args.get("axis", 3 if op.order == "NHWC" else 1)
    if op.args.get("add_axis"):
        axis = split_point(axis + (inputs[0].ndim + 1 if axis < 0 else 0), inputs[0].ndim)
        inputs = tuple(reshaped(X, (*X.shape[:axis], 1, *X.shape[axis:])) for X in inputs)
    Y = op.add("Concat", *inputs, axis=axis)
    return Y, sizes_constant(op.net, [X.shape[axis] for X in inputs], TensorType([len(inputs)], "int32"))


@_converts("Reshape", inputs=range(1, 3))
def _reshape(op: Operator, X: Blob, shape: Blob | None = None) -> Any:
    held = None if shape is None else shape._held
    if shape is not None and not isinstance(held, Stored | tuple):
        raise FormatError(f"Reshape needs the integers of {shape} at import; give them in params=")
    sizes = op.args.get("shape") if held is None else np.ravel(held.on_host()) if isinstance(held, Stored) else held
    return op.add("Reshape", X, shape=sizes), sizes_constant(op.net, X.shape, TensorType([X.ndim], "int64"))
