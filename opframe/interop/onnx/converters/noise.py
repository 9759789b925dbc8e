"""Converters for the ops that draw random numbers. Each run draws new ones."""

import math
from collections.abc import Sequence

import numpy as np

from opframe.errors import ShapeError
from opframe.graph.nodes import Blob
from opframe.interop.building import dropout_with_mask
from opframe.interop.onnx.conversion import Converted, NodeContext, converts
from opframe.interop.onnx.converters.sizes import one_value
from opframe.interop.onnx.tensors import dtype_of
from opframe.ops import built_in as ops
from opframe.ops.shorthands import cast, reshaped, with_axes
from opframe.schema.size import Dim


def _uniform(node: NodeContext, shape: Sequence[Dim]) -> Blob:
    seed = node.attrs.get("seed", 0)  # a float, in all ops but Dropout
    return node.add(
        "RandomUniform", shape=shape, seed=seed if isinstance(seed, int) else int(np.float32(seed).view("i4"))
    )


@converts("RandomUniform", "RandomUniformLike", "RandomNormal", "RandomNormalLike")
def random_tensor(node: NodeContext, like: Blob | None = None) -> Blob:
    attrs = node.attrs
    shape = attrs["shape"] if like is None else like.shape
    dtype = dtype_of(attrs.get("dtype", 1)) if like is None or "dtype" in attrs else like.dtype
    if "Uniform" in node.type:
        Y = _uniform(node, shape) * (attrs.get("high", 1) - attrs.get("low", 0)) + attrs.get("low", 0)
    else:  # by Box and Muller's method
        radius, angle = ops.Sqrt(-2 * ops.Log(1 - _uniform(node, shape))), 2 * math.pi * _uniform(node, shape)
        Y = radius * ops.Cos(angle) * attrs.get("scale", 1) + attrs.get("mean", 0)
    return cast(Y, dtype)


@converts("Multinomial")
def multinomial(node: NodeContext, logits: Blob) -> Blob:
    if logits.ndim != 2:
        raise ShapeError(f"Multinomial needs a row of logits for each sample, but is given {logits}")
    below = ops.CumSum(ops.Softmax(cast(logits, np.float64)), axis=1)
    draws = cast(_uniform(node, (logits.shape[0], node.attrs.get("sample_size", 1))), np.float64)
    passed = reshaped(below, (logits.shape[0], 1, logits.shape[1])) <= with_axes(draws, after=1)
    return ops.ReduceSum(cast(passed, dtype_of(node.attrs.get("dtype", 6))), axes=2, keepdims=False)


@converts("Dropout")
def dropout(node: NodeContext, X: Blob, ratio: Blob | None = None, training: Blob | None = None) -> Converted:
    if training is None or (node.knows(training) and not node.scalar(training, False)):
        Y, mask = dropout_with_mask(X, None) if node.wants(1) else (X, None)
    elif node.knows(training) and (ratio is None or node.knows(ratio)):
        share = node.scalar(ratio, 0.5) or None
        if not node.wants(1):
            return X if share is None else ops.Dropout(X, ratio=share, **node.pick("seed"))
        Y, mask = dropout_with_mask(X, share, **node.pick("seed"))
    else:
        given = np.float32(0.5) if ratio is None else cast(one_value(node, ratio), np.float32)
        share = ops.Where(one_value(node, training), given, np.float32(0))
        mask = _uniform(node, X.shape) >= share
        Y = ops.Where(mask, X / cast(1 - share, X.dtype), 0)
    return Y, mask if mask is None or node.opset >= 10 else cast(mask, X.dtype)
