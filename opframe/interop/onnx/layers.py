"""Converters for dense layers, normalisation and Dropout."""

from typing import Any

from opframe.errors import FormatError, ShapeError
from opframe.graph.nodes import Blob
from opframe.interop.building import dropout_with_mask, over_trailing_axes
from opframe.interop.onnx.conversion import Node, converts
from opframe.ops.shorthands import reshaped
from opframe.schema.tensor import broadcast_shapes, shapes_differ


@converts("Gemm")
def gemm(node: Node, A: Blob, B: Blob, C: Blob | None = None) -> Any:
    alpha, beta = node.attrs.get("alpha", 1), node.attrs.get("beta", 1)
    flip_a, flip_b = bool(node.attrs.get("transA")) and A.ndim > 1, bool(node.attrs.get("transB"))
    if B.ndim != 2:
        raise ShapeError(f"Gemm needs B to be a matrix, but is given {B}")
    addend = None if C is None or beta == 0 else C if beta == 1 else C * beta
    if flip_b and not flip_a and alpha == 1 and A.dtype.kind == "f" and (addend is None or addend.shape == B.shape[:1]):
        return node.add("FC", A, B, addend)
    Y = node.add("MatMul", A, B, transpose_a=flip_a, transpose_b=flip_b)
    if addend is not None and shapes_differ(broadcast_shapes(Y.shape, addend.shape), Y.shape):
        raise ShapeError(f"Gemm needs C to broadcast to the product, {Y.type}, but is given {C}")
    Y = Y if alpha == 1 else Y * alpha
    return Y if addend is None else Y + addend


@converts("Softmax", "LogSoftmax")
def softmax(node: Node, X: Blob) -> Any:
    if node.opset < 13:
        return over_trailing_axes(node.type, X, node.attrs.get("axis", 1))
    return node.add(node.type, X, **node.attrs)


@converts("BatchNormalization")
def batch_normalization(node: Node, X: Blob, *per_channel: Blob) -> Any:
    for statistic in per_channel[2:]:
        node.values.freeze(statistic)
    vectors = [node.cast(blob, X.dtype) for blob in per_channel]
    batch = reshaped(X, (*X.shape, 1)) if X.ndim == 1 else X  # a vector is a batch with one channel
    # Before opset 14, only the outputs tell the two modes apart.
    if node.attrs.get("training_mode", node.opset < 14 and any(node.outputs[1:])):
        Y, *statistics = node.add("SpatialBNTrain", batch, *vectors, **node.pick("epsilon", "momentum"))
        return reshaped(Y, X.shape), *statistics
    return reshaped(node.add("SpatialBN", batch, *vectors, **node.pick("epsilon")), X.shape)


@converts("LayerNormalization")
def layer_normalization(node: Node, X: Blob, scale: Blob, bias: Blob | None = None) -> Any:
    Y = node.add("LayerNormalization", X, scale, bias, **node.pick("axis", "epsilon"))
    if not (node.wants(1) or node.wants(2)):
        return Y
    if node.attrs.get("stash_type", 1) != 1:
        raise FormatError("LayerNormalization gives its statistics only with stash_type = 1, as float32")
    axes = range(Y._op.attrs["axis"], X.ndim)
    mean = node.add("ReduceMean", X, axes=axes)
    centred = X - mean
    spread = node.add("Sqrt", node.add("ReduceMean", centred * centred, axes=axes) + Y._op.attrs["epsilon"])
    return Y, node.add("Cast", mean, to="float32"), node.add("Cast", 1 / spread, to="float32")


@converts("Dropout")
def dropout(node: Node, X: Blob, ratio: Blob | None = None, training: Blob | None = None) -> Any:
    share = (node.scalar(ratio, 0.5) or None) if node.scalar(training, False) else None
    if not node.wants(1):
        return X if share is None else node.add("Dropout", X, ratio=share, **node.pick("seed"))
    Y, mask = dropout_with_mask(X, share, **node.pick("seed"))
    return Y, mask if node.opset >= 10 else node.add("Cast", mask, to=X.dtype)
