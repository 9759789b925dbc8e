"""Converters for dense layers and normalisation."""

import math

import numpy as np

from opframe.errors import FormatError, ShapeError
from opframe.graph.nodes import Blob
from opframe.interop.building import as_matrix, over_trailing_axes
from opframe.interop.onnx.conversion import Converted, NodeContext, converts
from opframe.interop.onnx.converters.halves import rounded_once
from opframe.interop.onnx.converters.narrow_weights import narrow_product
from opframe.ops.shorthands import cast, reshaped, with_axes
from opframe.schema.tensor import broadcast_shapes, is_float, shapes_differ


@converts("Gemm")
def gemm(node: NodeContext, A: Blob, B: Blob, C: Blob | None = None) -> Blob:
    alpha, beta = node.attrs.get("alpha", 1), node.attrs.get("beta", 1)
    flip_a, flip_b = bool(node.attrs.get("transA")) and A.ndim > 1, bool(node.attrs.get("transB"))
    if B.ndim != 2:
        raise ShapeError(f"Gemm needs B to be a matrix, but is given {B}")
    addend = None if C is None or beta == 0 else C if beta == 1 else C * beta
    Y = None if flip_a else narrow_product(node, A, B, int(flip_b))
    is_layer = flip_b and not flip_a and alpha == 1 and is_float(A.dtype)
    if Y is None and is_layer and (addend is None or addend.shape == B.shape[:1]):
        return node.add("FC", A, B, addend)
    Y = node.add("MatMul", A, B, transpose_a=flip_a, transpose_b=flip_b) if Y is None else Y
    if addend is not None and shapes_differ(broadcast_shapes(Y.shape, addend.shape), Y.shape):
        raise ShapeError(f"Gemm needs C to broadcast to the product, {Y.type}, but is given {C}")
    Y = Y if alpha == 1 else Y * alpha
    return Y if addend is None else Y + addend


@converts("Hardmax")
def hardmax(node: NodeContext, X: Blob) -> Blob:
    rows, axis = (as_matrix(X, node.attrs.get("axis", 1)), 1) if node.opset < 13 else (X, node.attrs.get("axis", -1))
    best = node.add("ArgMax", rows, axis=axis)
    places = with_axes(node.arange(rows.shape[axis]), after=~axis % rows.ndim)
    return reshaped(cast(node.add("Equal", places, best), X.dtype), X.shape)


@converts("Softmax", "LogSoftmax")
def softmax(node: NodeContext, X: Blob) -> Blob:
    if node.opset < 13:
        return over_trailing_axes(node.type, X, node.attrs.get("axis", 1))
    return node.add(node.type, X, **node.attrs)


@converts("BatchNormalization")
def batch_normalization(node: NodeContext, X: Blob, *per_channel: Blob) -> Converted:
    for statistic in per_channel[2:]:
        node.values.freeze(statistic)
    vectors = [cast(blob, X.dtype) for blob in per_channel]
    batch = reshaped(X, (*X.shape, 1)) if X.ndim == 1 else X  # a vector is a batch with one channel
    # Before opset 14, only the outputs tell the two modes apart.
    if node.attrs.get("training_mode", node.opset < 14 and any(node.outputs[1:])):
        Y, *statistics = node.add_all("SpatialBNTrain", batch, *vectors, **node.pick("epsilon", "momentum"))
        return reshaped(Y, X.shape), *statistics
    return reshaped(node.add("SpatialBN", batch, *vectors, **node.pick("epsilon")), X.shape)


@converts("LayerNormalization")
def layer_normalization(node: NodeContext, X: Blob, scale: Blob, bias: Blob | None = None) -> Converted:
    Y = node.add("LayerNormalization", X, scale, bias, **node.pick("axis", "epsilon"))
    if not (node.wants(1) or node.wants(2)):
        return Y
    if node.attrs.get("stash_type", 1) != 1:
        raise FormatError("LayerNormalization gives its statistics only with stash_type = 1, as float32")
    assert Y._op is not None
    axes = range(Y._op.attrs["axis"], X.ndim)
    X = cast(X, np.promote_types(X.dtype, np.float32))
    mean = node.add("ReduceMean", X, axes=axes)
    centred = X - mean
    spread = node.add("Sqrt", node.add("ReduceMean", centred * centred, axes=axes) + Y._op.attrs["epsilon"])
    return Y, node.add("Cast", mean, to="float32"), node.add("Cast", 1 / spread, to="float32")


@converts("RMSNormalization")
def rms_normalization(node: NodeContext, X: Blob, scale: Blob) -> Blob:
    wide = X.dtype if X.dtype == scale.dtype else np.result_type(np.promote_types(X.dtype, np.float32), scale.dtype)
    return cast(node.add(node.type, cast(X, wide), cast(scale, wide), **node.pick("axis", "epsilon")), scale.dtype)


@converts("GroupNormalization")
def group_normalization(node: NodeContext, X: Blob, scale: Blob, bias: Blob) -> Blob:
    """Before opset 21 there is one scale and one bias for each group."""
    if X.ndim < 2 or (groups := node.attrs["num_groups"]) < 1:
        raise ShapeError(f"GroupNormalization needs channels and groups, but has {X.type} and {node.attrs}")
    grouped = reshaped(X, (X.shape[0], groups, X.shape[1] // groups, math.prod(X.shape[2:])))
    scale, bias = (reshaped(x, (groups, x.shape[0] // groups, 1)) for x in (scale, bias))
    return reshaped(node.add("LayerNormalization", grouped, scale, bias, axis=2, **node.pick("epsilon")), X.shape)


@converts("LpNormalization")
@rounded_once
def lp_normalization(node: NodeContext, X: Blob) -> Blob:
    if (p := node.attrs.get("p", 2)) not in (1, 2):
        raise FormatError(f"LpNormalization needs p to be 1 or 2, but p = {p}")
    total = node.add("ReduceSum", abs(X) if p == 1 else X * X, axes=node.attrs.get("axis", -1))
    safe = node.add("Where", node.add("Equal", total, 0), 1, total)  # zeros stay zeros
    return X / (safe if p == 1 else node.add("Sqrt", safe))
