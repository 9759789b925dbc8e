"""Writers for activations, reductions, normalisation and products."""

import math

import numpy as np

from opframe.graph.nodes import Blob
from opframe.interop.onnx.exporting.builder import OnnxValue
from opframe.interop.onnx.exporting.primitives import REDUCTIONS, reduce
from opframe.interop.onnx.exporting.translation import ExportCall, Results, writes
from opframe.ops import built_in as ops
from opframe.ops.shorthands import arange, reshaped, with_axes
from opframe.schema.indexing import by_heads
from opframe.schema.size import Size, maximum, minimum

_COMBINES = {reduction: combine for combine, reduction in REDUCTIONS.items()}


@writes("Relu", "LeakyRelu", "Elu", "Sigmoid", "HardSigmoid", "HardSwish", "Softplus", "Gelu", "Ceil", "IsNaN", "IsInf")
@writes("Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh")
def function_of_one(call: ExportCall, X: OnnxValue) -> Results:
    return call.onnx_op(X, **call.attrs) if X.dtype == np.float32 else None


@writes("Swish")
def swish(call: ExportCall, X: OnnxValue) -> Results:
    alpha = call.attrs["alpha"]
    return X * call.onnx_op(X if alpha == 1 else X * alpha, op="Sigmoid") if call.is_nonempty_float32 else None


@writes("PRelu")
def prelu(call: ExportCall, X: OnnxValue, slope: OnnxValue) -> Results:
    return call.onnx_op(X, slope) if call.is_nonempty_float32 and call.shape == call.shapes[0] else None


@writes("Clip")
def clip(call: ExportCall, X: OnnxValue, low: OnnxValue | None, high: OnnxValue | None) -> Results:
    """Without one of its bounds, ONNX's op would make an infinity finite."""
    return (
        call.onnx_op(X, low, high) if call.is_nonempty_float32 and low and high and not any(call.shapes[1:]) else None
    )


@writes(*_COMBINES)
def reduction(call: ExportCall, X: OnnxValue) -> Results:
    return reduce(_COMBINES[call.op.type], X, call.attrs["axes"], call.attrs["keepdims"])


@writes("ReduceMean")
def reduce_mean(call: ExportCall, X: OnnxValue) -> Results:
    if not (axes := call.attrs["axes"]):
        return X
    count = math.prod(call.shapes[0][axis] for axis in axes)
    if isinstance(count, Size) or count == 0:  # ONNX leaves the mean of nothing undefined
        return reduce("Add", X, axes, call.attrs["keepdims"]) / call.sizes.scalar(count).cast(X.dtype)
    return call.onnx_op(X, call.builder.ints(axes), **call.pick("keepdims"))


@writes("SumTo")
def sum_to(call: ExportCall, X: OnnxValue, like: None) -> Results:
    """Sums X to the shape of `like`, in which a symbolic size may turn out to be 1.

    For such an axis, the sum is joined on before the elements, and a Slice then picks either the sum or the elements.
    """
    shape = call.shapes[0]
    extra = len(shape) - len(call.shape)
    X = reduce("Add", X, range(extra))
    X = reduce("Add", X, [k for k, size in enumerate(call.shape) if size == 1 != shape[extra + k]], keepdims=True)
    for axis, size in enumerate(call.shape):
        if isinstance(size, Size) and size != shape[extra + axis]:
            both = call.builder.op("Concat", reduce("Add", X, [axis], keepdims=True), X, axis=axis)
            start = minimum(maximum(size - 1, 0), 1)
            X = call.builder.op("Slice", both, *map(call.sizes.one, (start, start + size, axis)))
    return X


@writes("CumSum")
def cumulative_sum(call: ExportCall, X: OnnxValue) -> Results:
    return call.onnx_op(X, call.sizes.scalar(call.attrs["axis"]), **call.pick("exclusive", "reverse"))


@writes("Softmax", "LogSoftmax")
def softmax(call: ExportCall, X: OnnxValue) -> Results:
    return call.onnx_op(X, **call.pick("axis")) if call.is_nonempty_float32 else None


@writes("SpatialBN", "InstanceNormalization", channels_first=True)
def by_channel(call: ExportCall, *inputs: OnnxValue) -> Results:
    op = "BatchNormalization" if call.op.type == "SpatialBN" else call.op.type
    return call.onnx_op(*inputs, op=op, **call.pick("epsilon")) if call.is_nonempty_float32 else None


@writes("LayerNormalization")
def layer_normalization(call: ExportCall, X: OnnxValue, scale: OnnxValue, bias: OnnxValue | None) -> Results:
    fits = all(shape == call.shape[call.attrs["axis"] :] for shape in call.shapes[1 : 3 if bias else 2])
    return call.onnx_op(X, scale, bias, **call.pick("axis", "epsilon")) if call.is_nonempty_float32 and fits else None


@writes("LRN", channels_first=True)
def local_response(call: ExportCall, X: OnnxValue) -> Results:
    fits = len(call.shape) == 4 and call.attrs["size"] % 2 and min(call.pick("alpha", "beta", "bias").values()) > 0
    return call.onnx_op(X, **call.pick("size", "alpha", "beta", "bias")) if call.is_nonempty_float32 and fits else None


@writes("MatMul")
def matmul(call: ExportCall, A: OnnxValue, B: OnnxValue) -> Results:
    def swapped(x: OnnxValue, rank: int, swaps: bool) -> OnnxValue:
        return call.builder.transpose(x, [*range(rank - 2), rank - 1, rank - 2]) if swaps else x

    if call.is_empty:
        return call.sizes.full(call.shape, 0, call.dtype)
    if 1 in (ranks := [*map(len, call.shapes)]):
        return None
    return call.onnx_op(*map(swapped, (A, B), ranks, (call.attrs["transpose_a"], call.attrs["transpose_b"])))


@writes("FC")
def fully_connected(call: ExportCall, X: OnnxValue, W: OnnxValue, b: OnnxValue | None) -> Results:
    def product(X: Blob, W: Blob, b: Blob | None) -> Blob:
        Y = ops.MatMul(X, W, transpose_b=True)
        return Y if b is None else Y + b

    if len(call.shape) == 2 and not call.is_empty:
        return call.onnx_op(X, W, b, op="Gemm", transB=1)
    return call.composed(product)


@writes("Attention")
def attention(call: ExportCall, *inputs: OnnxValue | None) -> Results:
    attrs = call.attrs

    def heads_first(X: Blob, heads: int | None) -> Blob:
        batch, count, length, width = by_heads(X.shape, heads)[0]
        return X if X.ndim == 4 else ops.Transpose(reshaped(X, (batch, length, count, width)), axes=(0, 2, 1, 3))

    def attended(Q: Blob, K: Blob, V: Blob, mask: Blob | None) -> Blob:
        q, k, v = map(heads_first, (Q, K, V), (attrs["q_num_heads"], attrs["kv_num_heads"], attrs["kv_num_heads"]))
        (batch, heads, length, depth), (_, shared, keys, _) = q.shape, k.shape
        grouped = (batch, shared, heads // shared * length)  # the queries of a group share one product
        scores = reshaped(ops.MatMul(reshaped(q, (*grouped, depth)), k, transpose_b=True), (batch, heads, length, keys))
        assert isinstance(depth, int)
        scores = scores * (1 / math.sqrt(max(depth, 1)) if attrs["scale"] is None else attrs["scale"])
        zero, seen = Q.dtype.type(0), None
        if mask is not None:
            scores = scores + (ops.Where(mask, zero, -math.inf) if mask.dtype == bool else mask)
            seen = with_axes(mask if mask.dtype == bool else mask != -math.inf, before=4 - mask.ndim)
        if attrs["is_causal"]:
            is_seen = arange(Q.net, keys) <= with_axes(arange(Q.net, length) + attrs["past"], after=1)
            scores, seen = ops.Where(is_seen, scores, -math.inf), None if seen is None else ops.And(seen, is_seen)
        weights = ops.Softmax(scores)
        Y = reshaped(ops.MatMul(reshaped(weights, (*grouped, keys)), v), (batch, heads, length, v.shape[3]))
        if attrs["zero_rows"] == "undefined":
            Y = ops.Where(ops.ReduceSum(weights, axes=-1) > 0, Y, zero)
        elif attrs["zero_rows"] == "masked" and seen is not None:
            Y = ops.Where(ops.ReduceMax(seen, axes=-1), Y, zero)
        return Y if Q.ndim == 4 else reshaped(ops.Transpose(Y, axes=(0, 2, 1, 3)), call.shape)

    return None if call.is_empty or isinstance(call.shapes[0][-1], Size) else call.composed(attended)
