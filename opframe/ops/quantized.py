"""The ops of quantized inference, as ONNX defines them. Sums are exact in int32, and are rescaled in float32."""

import math
from collections.abc import Sequence

import numpy as np

from opframe.errors import ShapeError
from opframe.graph.nodes import Blob
from opframe.ops import built_in as ops
from opframe.ops.definitions import cases, composition, reference, shape_rule
from opframe.ops.matrices import as_matrices, matmul_type
from opframe.ops.random_shapes import RandomCall, narrowed, random_axis, random_shape
from opframe.ops.shorthands import cast, reshaped, with_axes
from opframe.ops.windows import conv
from opframe.schema.size import differ
from opframe.schema.tensor import Array, ArrayType, DType, Shape, TensorType, shapes_differ
from opframe.schema.window import Window

_BYTES = ("uint8", "int8")


def is_single(tensor: Array | ArrayType | TensorType | Blob | None) -> bool:
    """Whether a scale or a zero point is one value for the whole tensor. An absent one counts as that."""
    return tensor is None or tensor.shape in ((), (1,))


def _check_single(**tensors: TensorType | None) -> None:
    for name, tensor in tensors.items():
        if tensor is not None and (tensor.ndim > 1 or any(differ(size, 1) for size in tensor.shape)):
            raise ShapeError(f"needs {name} to be one value, but it is {tensor}")


def _check_counts(shapes: list[Shape], each: str, **tensors: TensorType | None) -> None:
    for name, tensor in tensors.items():
        if tensor is not None and all(shapes_differ(tensor.shape, shape) for shape in ((), (1,), *shapes)):
            wanted = " or ".join(str(list(shape)) for shape in shapes)
            raise ShapeError(f"needs {name} to be one value, or {wanted} with one for each {each}, but it is {tensor}")


def _check_along(x: TensorType, axis: int, **tensors: TensorType | None) -> None:
    if -x.ndim <= axis < x.ndim:
        _check_counts([(x.shape[axis],)], f"index of axis {axis}", **tensors)
    elif any(tensor and tensor.ndim and shapes_differ(tensor.shape, (1,)) for tensor in tensors.values()):
        raise ShapeError(f"needs {-x.ndim} <= axis < {x.ndim} for several scales or zero points, but axis = {axis}")


def _along(values: Array | None, axis: int, rank: int) -> Array | np.float32:
    """Convert a scale or a zero point to float32, in a shape that broadcasts along `axis`."""
    if values is None:
        return np.float32(0)
    return values.astype(np.float32).reshape(() if is_single(values) else (len(values), *[1] * (~axis % rank)))


def _saturated(values: Array, zero_point: Array | np.float32, dtype: DType) -> Array:
    limits = np.iinfo(dtype)
    return np.nan_to_num(np.clip(np.rint(values) + zero_point, limits.min, limits.max)).astype(dtype)


def _requantized(sums: Array, scales: Array | np.float32, y_scale: Array, y_zero_point: Array) -> Array:
    multiplier = np.minimum(scales / y_scale.reshape(()), np.finfo(np.float32).max)
    return _saturated(sums.astype(np.float32) * multiplier, y_zero_point.reshape(()), y_zero_point.dtype)


def _wrapped(sums: Array) -> Array:
    return np.asarray(sums).astype(np.int64).astype(np.int32)


@shape_rule("QuantizeLinear")
def quantize_type(x: TensorType, y_scale: TensorType, y_zero_point: TensorType | None, *, axis: int) -> TensorType:
    _check_along(x, axis, y_scale=y_scale, y_zero_point=y_zero_point)
    return TensorType(x.shape, "uint8" if y_zero_point is None else y_zero_point.dtype)


@reference("QuantizeLinear")
def quantize(x: Array, y_scale: Array, y_zero_point: Array | None, *, axis: int) -> Array:
    dtype = np.dtype(np.uint8) if y_zero_point is None else y_zero_point.dtype
    return _saturated(x / _along(y_scale, axis, x.ndim), _along(y_zero_point, axis, x.ndim), dtype)


@shape_rule("DequantizeLinear")
def dequantize_type(x: TensorType, x_scale: TensorType, x_zero_point: TensorType | None, *, axis: int) -> TensorType:
    _check_along(x, axis, x_scale=x_scale, x_zero_point=x_zero_point)
    return TensorType(x.shape, "float32")


@reference("DequantizeLinear")
def dequantize(x: Array, x_scale: Array, x_zero_point: Array | None, *, axis: int) -> Array:
    return (x.astype(np.float32) - _along(x_zero_point, axis, x.ndim)) * _along(x_scale, axis, x.ndim)


@shape_rule("ConvInteger")
def conv_integer_type(
    x: TensorType, w: TensorType, x_zero_point: TensorType | None, w_zero_point: TensorType | None, *, window: Window
) -> TensorType:
    _check_single(x_zero_point=x_zero_point)
    _check_counts([w.shape[:1]], "filter", w_zero_point=w_zero_point)
    return TensorType((x.shape[0], w.shape[0], *window.output), "int32")


@reference("ConvInteger")
def conv_integer(
    x: Array, w: Array, x_zero_point: Array | None, w_zero_point: Array | None, *, window: Window, group: int
) -> Array:
    centred = x.astype(np.float64) - _along(x_zero_point, 0, x.ndim)
    return _wrapped(conv(centred, w - _along(w_zero_point, 0, w.ndim), None, window=window, group=group))


@shape_rule("QLinearConv")
def qlinear_conv_type(*inputs: TensorType, window: Window) -> TensorType:
    x, x_scale, x_zero_point, w, w_scale, w_zero_point, y_scale, y_zero_point, _ = inputs
    _check_single(x_scale=x_scale, y_scale=y_scale, y_zero_point=y_zero_point)
    _check_counts([w.shape[:1]], "filter", w_scale=w_scale)
    return TensorType(conv_integer_type(x, w, x_zero_point, w_zero_point, window=window).shape, y_zero_point.dtype)


@reference("QLinearConv")
def qlinear_conv(*inputs: Array, window: Window, group: int) -> Array:
    x, x_scale, x_zero_point, w, w_scale, w_zero_point, y_scale, y_zero_point, b = inputs
    sums = conv_integer(x, w, x_zero_point, w_zero_point, window=window, group=group)
    sums = sums if b is None else sums + b.reshape(len(b), *[1] * (x.ndim - 2))
    return _requantized(sums, x_scale.reshape(()) * _along(w_scale, 1, x.ndim), y_scale, y_zero_point)


def _check_per_line(matrix: TensorType, line: str, **tensors: TensorType | None) -> None:
    """Check that each tensor is one value, or has one for each `line` of the matrix: a "row" or a "column"."""
    if matrix.ndim < 2:
        return _check_single(**tensors)
    *batch, rows, columns = matrix.shape
    shapes = [(rows,), (*batch, rows, 1)] if line == "row" else [(columns,), (*batch, 1, columns)]
    _check_counts(shapes, line, **tensors)


@shape_rule("MatMulInteger")
def matmul_integer_type(
    a: TensorType, b: TensorType, a_zero_point: TensorType | None, b_zero_point: TensorType | None
) -> TensorType:
    shape = matmul_type(a, b, transpose_a=False, transpose_b=False).shape
    _check_per_line(a, "row", a_zero_point=a_zero_point)
    _check_per_line(b, "column", b_zero_point=b_zero_point)
    return TensorType(shape, "int32")


def _per_line(values: Array | None, axis: int) -> Array | np.float32:
    return values if values is not None and values.ndim > 1 else _along(values, axis, 2)


@reference("MatMulInteger")
def matmul_integer(a: Array, b: Array, a_zero_point: Array | None, b_zero_point: Array | None) -> Array:
    left, right = a.astype(np.float64), b.astype(np.float64)
    return _wrapped((left - _per_line(a_zero_point, 0)) @ (right - _per_line(b_zero_point, 1)))


def _by_row(values: Blob) -> Blob:
    return with_axes(values, after=int(values.ndim == 1))


@composition("MatMulInteger")
def matmul_integer_ops(a: Blob, b: Blob, a_zero_point: Blob | None, b_zero_point: Blob | None) -> Blob:
    """Serve zero points that vary by row or along the batch, by `(a - za)(b - zb) = a b - a zb - za (b - zb)`."""
    left, right = as_matrices(a, b)
    y, centred = ops.MatMulInteger(left, right), cast(right, np.int32)
    if b_zero_point is not None:
        zero = cast(b_zero_point, np.int32)
        y, centred = y - ops.ReduceSum(cast(left, np.int32), axes=(-1,), keepdims=True) * zero, centred - zero
    if a_zero_point is not None:
        y -= _by_row(cast(a_zero_point, np.int32)) * ops.ReduceSum(centred, axes=(-2,), keepdims=True)
    return reshaped(y, matmul_integer_type(a.type, b.type, None, None).shape)


@shape_rule("QLinearMatMul")
def qlinear_matmul_type(*inputs: TensorType) -> TensorType:
    a, a_scale, a_zero_point, b, b_scale, b_zero_point, y_scale, y_zero_point = inputs
    shape = matmul_integer_type(a, b, a_zero_point, b_zero_point).shape
    _check_per_line(a, "row", a_scale=a_scale)
    _check_per_line(b, "column", b_scale=b_scale)
    _check_single(y_scale=y_scale, y_zero_point=y_zero_point)
    return TensorType(shape, y_zero_point.dtype)


@reference("QLinearMatMul")
def qlinear_matmul(*inputs: Array) -> Array:
    a, a_scale, a_zero_point, b, b_scale, b_zero_point, y_scale, y_zero_point = inputs
    sums = matmul_integer(np.atleast_2d(a), b[:, None] if b.ndim == 1 else b, a_zero_point, b_zero_point)
    y = _requantized(sums, _per_line(a_scale, 0) * _per_line(b_scale, 1), y_scale, y_zero_point)
    return y.squeeze((-2,) * (a.ndim == 1) + (-1,) * (b.ndim == 1))


@composition("QLinearMatMul")
def qlinear_matmul_ops(*inputs: Blob) -> Blob:
    """Serve scales that vary by row or along the batch, which the kernels do not take."""
    a, a_scale, a_zero_point, b, b_scale, b_zero_point, y_scale, y_zero_point = inputs
    sums = ops.MatMulInteger(*as_matrices(a, b), a_zero_point, b_zero_point)
    multiplier = ops.Min(_by_row(a_scale) * b_scale / y_scale, np.finfo(np.float32).max)
    y = cast(ops.Round(cast(sums, np.float32) * multiplier) + cast(y_zero_point, np.float32), y_zero_point.dtype)
    return reshaped(y, matmul_integer_type(a.type, b.type, None, None).shape)


# These cases give arrays and not shapes: the battery's own integers are small, and its scales would saturate results.


def _integers(rng: np.random.Generator, shape: Sequence[int], dtype: str) -> Array:
    limits = np.iinfo(dtype)
    return rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)


def _scales(rng: np.random.Generator, shape: Sequence[int], typical: float = 1) -> Array:
    """Draw scales. Some are powers of two, which give results exactly halfway between two integers."""
    scales = typical * rng.uniform(0.5, 2, shape)
    return np.asarray(np.exp2(np.rint(np.log2(scales))) if rng.random() < 0.3 else scales, np.float32)


def _one_or(rng: np.random.Generator, *shapes: tuple[int, ...]) -> tuple[int, ...]:
    """Draw the shape of a scale or a zero point: that of one value, or one of `shapes`."""
    return ((), (1,), *shapes, *shapes)[rng.integers(2 + 2 * len(shapes))]


def _conversion_case(rng: np.random.Generator, dtypes: list[str]) -> tuple[Array, Array, Array | None, int]:
    shape, dtype = random_shape(rng), rng.choice(dtypes)
    axis = random_axis(rng, shape) if shape else 1
    count = _one_or(rng, *([(shape[axis],)] if shape else []))
    zero_point = _integers(rng, count, dtype) if rng.random() < 0.8 else None
    return _integers(rng, shape, dtype), _scales(rng, count), zero_point, axis


@cases("QuantizeLinear")
def quantize_case(rng: np.random.Generator) -> RandomCall:
    x, scale, zero_point, axis = _conversion_case(rng, [*_BYTES, *_BYTES, "uint16", "int16"])
    return [np.asarray(x * 0.75 - 40, np.float32), scale, zero_point], {"axis": axis}


@cases("DequantizeLinear")
def dequantize_case(rng: np.random.Generator) -> RandomCall:
    *inputs, axis = _conversion_case(rng, [*_BYTES, *_BYTES, "uint16", "int16", "int32"])
    return inputs, {"axis": axis}


def _quantized(rng: np.random.Generator, shape: Sequence[int], *counts: tuple[int, ...]) -> list[Array]:
    """Draw a quantized tensor with its scale and its zero point."""
    dtype = rng.choice(_BYTES)
    return [
        _integers(rng, shape, dtype),
        _scales(rng, _one_or(rng, *counts)),
        _integers(rng, _one_or(rng, *counts), dtype),
    ]


def _output_terms(rng: np.random.Generator, depth: int) -> list[Array]:
    return [_scales(rng, (), 200 * math.sqrt(depth + 1)), _integers(rng, (), rng.choice(_BYTES))]


def _without_scales(rng: np.random.Generator, inputs: list[Array]) -> list[Array | None]:
    return [inputs[0], inputs[3], *(inputs[i] if rng.random() < 0.8 else None for i in (2, 5))]


@cases("QLinearConv")
def qlinear_conv_case(rng: np.random.Generator) -> RandomCall:
    rank, order = int(rng.choice([1, 2, 2, 3])), str(rng.choice(["NCHW", "NHWC"]))
    group, (channels, filters) = int(rng.choice([1, 1, 2, 3])), map(int, rng.choice([1, 2, 3, 5, 8, 17, 35], 2))
    if rng.random() < 0.25:
        group, channels, filters = channels, 1, 1
    kernel, stride, dilation = rng.integers(1, [[4], [3], [3]], (3, rank))
    size = (kernel - 1) * dilation + rng.integers(1, 1 + 12 // rank, rank)
    shapes = [(int(rng.choice([0, 1, 1, 1, 2, 3])), group * channels, *size), (group * filters, channels, *kernel)]
    x, w = [(first, *rest, second) if order == "NHWC" else (first, second, *rest) for first, second, *rest in shapes]
    padding = {"pad": rng.integers(0, 3, 2 * rank).tolist()} if rng.random() < 0.8 else {"auto_pad": "SAME_LOWER"}
    bias = rng.integers(-9999, 9999, w[0], np.int32) if rng.random() < 0.7 else None
    inputs = [*_quantized(rng, x), *_quantized(rng, w, w[:1]), *_output_terms(rng, math.prod(w[1:])), bias]
    return inputs, {"group": group, "stride": stride.tolist(), "dilation": dilation.tolist(), "order": order, **padding}


@cases("ConvInteger")
def conv_integer_case(rng: np.random.Generator) -> RandomCall:
    inputs, attrs = qlinear_conv_case(rng)
    return _without_scales(rng, inputs), attrs


@cases("QLinearMatMul")
def qlinear_matmul_case(rng: np.random.Generator) -> RandomCall:
    *batch, rows, inner, columns = random_shape(rng, 3, 5)
    left, right = narrowed(rng, batch), narrowed(rng, batch)
    per_row = [(rows,), (*left, rows, 1)] if rng.random() < 0.3 else []
    a = _quantized(rng, (*left, rows, inner), *per_row) if rng.random() < 0.9 else _quantized(rng, (inner,))
    per_column = (columns,) if rng.random() < 0.8 else (*right, 1, columns)
    b = _quantized(rng, (*right, inner, columns), per_column) if rng.random() < 0.9 else _quantized(rng, (inner,))
    return [*a, *b, *_output_terms(rng, inner)], {}


@cases("MatMulInteger")
def matmul_integer_case(rng: np.random.Generator) -> RandomCall:
    return _without_scales(rng, qlinear_matmul_case(rng)[0]), {}
