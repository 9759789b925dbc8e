"""Converters for the ops that select elements or work on their positions, such as TopK, OneHot and Trilu."""

import math

import numpy as np

from opframe.errors import FormatError, ShapeError
from opframe.graph.nodes import Blob
from opframe.interop.onnx.conversion import Converted, NodeContext, converts
from opframe.interop.onnx.converters.axes import resolved_axes
from opframe.interop.onnx.converters.sizes import as_sizes, element, one_value, sizes_of
from opframe.interop.onnx.tensors import dtype_of
from opframe.ops import built_in as ops
from opframe.ops.shorthands import cast, reshaped, with_axes
from opframe.schema.size import maximum
from opframe.schema.tensor import with_size

MOST_NGRAM_PATTERNS = 1024


@converts("Scatter")
def scatter(node: NodeContext, *inputs: Blob) -> Blob:
    return ops.ScatterElements(*inputs, **node.attrs)


@converts("TopK")
def top_k(node: NodeContext, X: Blob, k: Blob | None = None) -> Converted:
    """It always sorts, which `sorted = 0` allows too."""
    counts = (node.attrs["k"],) if k is None else sizes_of(node, k)
    if len(counts) != 1:
        raise FormatError(f"TopK needs one value for k, but is given {k}")
    return node.add_all("TopK", X, k=counts[0], **node.pick("axis", "largest"))


@converts("NonMaxSuppression")
def non_max_suppression(node: NodeContext, boxes: Blob, scores: Blob, *settings: Blob | None) -> Blob:
    given = [None if blob is None or 0 in blob.shape else one_value(node, node.setting(blob)) for blob in settings]
    return node.add("NonMaxSuppression", boxes, scores, *given, **node.attrs)


@converts("Trilu")
def triangle(node: NodeContext, X: Blob, k: Blob | None = None) -> Blob:
    return ops.Trilu(X, None if k is None else one_value(node, k), **node.attrs)


@converts("EyeLike")
def eye_like(node: NodeContext, X: Blob) -> Blob:
    if X.ndim != 2:
        raise ShapeError(f"EyeLike needs a matrix, but is given {X}")
    diagonal = node.arange(X.shape[1]) - with_axes(node.arange(X.shape[0]), after=1)
    dtype = dtype_of(node.attrs["dtype"]) if "dtype" in node.attrs else X.dtype
    return cast(ops.Equal(diagonal, node.attrs.get("k", 0)), dtype)


@converts("OneHot")
def one_hot(node: NodeContext, indices: Blob, depth: Blob, values: Blob) -> Blob:
    given = element(node, depth)
    if isinstance(given, Blob | float):
        given = cast(given, np.int64) if isinstance(given, Blob) else int(given)
    (count,), (axis,) = as_sizes(node, [given]), resolved_axes([node.attrs.get("axis", -1)], indices.ndim + 1)
    chosen = reshaped(cast(indices, np.int64), (*indices.shape[:axis], 1, *indices.shape[axis:]))
    chosen = ops.Where(chosen < 0, chosen + count, chosen) if node.opset >= 11 else chosen
    node.values.freeze(values)
    is_on = ops.Equal(chosen, with_axes(node.arange(count), after=indices.ndim - axis))
    return ops.Where(is_on, ops.Gather(values, 1), ops.Gather(values, 0))


@converts("ReverseSequence")
def reverse_sequence(node: NodeContext, X: Blob, lengths: Blob) -> Blob:
    time, batch = node.attrs.get("time_axis", 0), node.attrs.get("batch_axis", 1)
    if {time, batch} != {0, 1} or X.ndim < 2:
        raise ShapeError(f"ReverseSequence needs the axes 0 and 1 of {X.type}, but has {time} and {batch}")
    steps = with_axes(node.arange(X.shape[time]), time, batch)
    ends = with_axes(reshaped(lengths, (X.shape[batch],)), batch, time)
    places = with_axes(ops.Where(steps < ends, ends - 1 - steps, steps), after=X.ndim - 2)
    return ops.GatherElements(X, ops.Expand(places, shape=X.shape), axis=time)


@converts("TensorScatter")
def write_to_cache(node: NodeContext, cache: Blob, update: Blob, starts: Blob | None = None) -> Blob:
    (axis,) = resolved_axes([node.attrs.get("axis", -2)], cache.ndim)
    places = with_axes(node.arange(update.shape[axis]), after=cache.ndim - 1 - axis)
    if starts is not None:
        places = places + with_axes(starts, after=cache.ndim - 1)
    if node.choice("mode", "linear", "circular") == "circular":
        places = ops.Mod(places, cache.shape[axis])
    return ops.ScatterElements(cache, ops.Expand(places, shape=update.shape), update, axis=axis)


@converts("TfIdfVectorizer")
def count_ngrams(node: NodeContext, X: Blob) -> Blob:
    """Every n-gram of the input is compared with each of the pool."""
    attrs = node.attrs
    if "pool_int64s" not in attrs or X.ndim not in (1, 2):
        raise FormatError(f"TfIdfVectorizer is read for a pool of integers and an input of rank 1 or 2, but has {X}")
    pool, starts, targets = (
        np.array(attrs[name], np.int64) for name in ("pool_int64s", "ngram_counts", "ngram_indexes")
    )
    if len(starts) * (attrs["max_skip_count"] + 1) > MOST_NGRAM_PATTERNS:
        raise FormatError(f"TfIdfVectorizer has more lengths times skips than the limit of {MOST_NGRAM_PATTERNS}")
    rows, counts = reshaped(cast(X, np.int64), (math.prod(X.shape[:-1]), X.shape[-1])), []
    for length, grams in enumerate(np.split(pool, starts[1:]), 1):
        found = node.full((rows.shape[0], len(grams) // length), 0, np.float32)
        is_counted = attrs["min_gram_length"] <= length <= attrs["max_gram_length"]
        for gap in range(1, 2 if length == 1 else attrs["max_skip_count"] + 2) if is_counted else ():
            firsts = with_axes(node.arange(maximum(X.shape[-1] - (length - 1) * gap, 0)), after=2)
            same = ops.Equal(ops.Gather(rows, firsts + np.arange(length) * gap, axis=1), grams.reshape(-1, length))
            matches = cast(ops.ReduceMin(same, axes=-1, keepdims=False), np.float32)
            found = found + ops.ReduceSum(matches, axes=1, keepdims=False)
        counts.append(found)
    scores, weights = ops.Concat(*counts, axis=1), np.array(attrs.get("weights", 1), np.float32)
    empty = node.full((rows.shape[0], int(targets.max()) + 1), 0, np.float32)
    Y = ops.ScatterElements(empty, node.add("Expand", targets, shape=scores.shape), scores, axis=1, reduction="add")
    if (mode := node.choice("mode", "TF", "IDF", "TFIDF")) != "TF":
        Y = (ops.Min(Y, 1) if mode == "IDF" else Y) * weights
    return reshaped(Y, with_size(X.shape, X.ndim - 1, Y.shape[1]))
