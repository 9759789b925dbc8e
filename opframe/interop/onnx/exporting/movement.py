"""Writers for the ops that move, pick or sort elements."""

import math

import numpy as np
from onnx import helper

from opframe.grad.makers import zeros_like
from opframe.graph.nodes import Blob
from opframe.interop.onnx.exporting.builder import OnnxValue
from opframe.interop.onnx.exporting.primitives import reduce, sort_key
from opframe.interop.onnx.exporting.translation import ExportCall, Results, writes
from opframe.loops.primitives import BOOL, INT64
from opframe.ops import built_in as ops
from opframe.ops.shorthands import arange, reshaped
from opframe.schema.indexing import slice_ranges
from opframe.schema.size import Dim, at_least, maximum, minimum
from opframe.schema.tensor import with_size

_BIT_CAST_OPSET = 26


@writes("Allreduce", "Broadcast")
def on_one_rank(call: ExportCall, X: OnnxValue) -> Results:
    return X


@writes("RankLike")
def first_rank(call: ExportCall, like: None) -> Results:
    return call.sizes.full(call.shape, 0, call.dtype)


@writes("Assert")
def assertion(call: ExportCall, X: OnnxValue, condition: OnnxValue) -> Results:
    """Where the condition fails, it gathers past the end, which a runtime refuses."""
    fails = reduce("Max", ~condition, range(len(call.shapes[1])))
    return call.builder.op("Gather", call.builder.unsqueeze(X, [0]), fails.cast(INT64))


@writes("AsSize")
def as_size(call: ExportCall, X: OnnxValue) -> Results:
    call.sizes.define(call.shape[1], call.builder.unsqueeze(X.cast(INT64), [0]))
    return call.sizes.full(call.shape, 0, BOOL)


@writes("RandomUniform")
def random_uniform(call: ExportCall, key: OnnxValue) -> Results:
    """A file cannot advance a key. For a key that the net advances, it uses the runtime's generator instead."""
    if key not in call.translation.advancing_keys:
        return None
    made = call.builder.graph.made
    if (draw := (key, call.attrs["seed"], call.shape)) not in made:
        like = call.sizes.full(call.shape, len(made), call.dtype)  # its own, or two draws would be merged into one
        made[draw] = [call.builder.op("RandomUniformLike", like)]
    return made[draw]


@writes("BitCast")
def bit_cast(call: ExportCall, X: OnnxValue) -> Results:
    if X.dtype == call.dtype or (X.dtype.kind in "biu" and call.dtype.kind in "iu"):
        return X.cast(call.dtype)
    call.builder.opset = _BIT_CAST_OPSET
    return call.builder.node("BitCast", [X], [call.dtype], to=helper.np_dtype_to_tensor_dtype(call.dtype))


@writes("ChannelShuffle", "ChannelShuffleGradient")
def channel_shuffle(call: ExportCall, X: OnnxValue) -> Results:
    axis, group = 1 if call.attrs["order"] == "NCHW" else len(call.shape) - 1, call.attrs["group"]
    matrix = (group, call.shape[axis] // group)[:: 1 if call.op.type == "ChannelShuffle" else -1]
    swapped = [*range(axis), axis + 1, axis, *range(axis + 2, len(call.shape) + 1)]
    split = call.sizes.reshape(X, with_size(call.shape, axis, *matrix))
    return call.sizes.reshape(call.builder.transpose(split, swapped), call.shape)


@writes("Expand")
def expand(call: ExportCall, X: OnnxValue) -> Results:
    return call.sizes.expand(X, call.attrs["shape"])


@writes("Trilu")
def trilu(call: ExportCall, X: OnnxValue, k: OnnxValue | None) -> Results:
    return call.onnx_op(X, k, **call.pick("upper"))


@writes("Concat", "Gather", "GatherElements")
def along_an_axis(call: ExportCall, *inputs: OnnxValue) -> Results:
    return call.onnx_op(*inputs, **call.pick("axis"))


@writes("ScatterElements")
def scatter_elements(call: ExportCall, X: OnnxValue, indices: OnnxValue, updates: OnnxValue) -> Results:
    if call.attrs["reduction"] not in ("none", "add", "mul") or X.dtype == BOOL:
        return None
    return call.onnx_op(X, indices, updates, **call.pick("axis", "reduction"))


@writes("Split")
def split(call: ExportCall, X: OnnxValue) -> Results:
    lengths = call.sizes.vector([Y.shape[call.attrs["axis"]] for Y in call.op.outputs])
    return call.builder.node("Split", [X, lengths], [X.dtype] * len(call.op.outputs), **call.pick("axis"))


@writes("Slice")
def slicing(call: ExportCall, X: OnnxValue) -> Results:
    if not (count := len(call.attrs["starts"])):
        return X
    axes, steps = call.attrs["axes"] or range(count), call.attrs["steps"] or [1] * count
    # ONNX Runtime takes the largest integer as the far end of a backward slice too.
    ends = [end - (step < 0 and end in (2**31 - 1, 2**63 - 1)) for end, step in zip(call.attrs["ends"], steps)]
    return call.onnx_op(X, *map(call.sizes.vector, (call.attrs["starts"], ends, axes, steps)))


@writes("SliceGradient")
def slice_gradient(call: ExportCall, dY: OnnxValue, like: None) -> Results:
    """Puts zeros between the elements of dY for the steps, and then around them."""

    def spread(dY: Blob, like: Blob) -> Blob:
        for axis, (first, step, count) in enumerate(slice_ranges(like.shape, call.attrs)):
            if step < 0:
                dY, first = ops.Slice(dY, starts=-1, ends=-(2**63), axes=axis, steps=-1), first + (count - 1) * step
            if abs(step) > 1:
                spaced = _grown(reshaped(dY, with_size(dY.shape, axis, count, 1)), axis + 1, 0, abs(step) - 1)
                dY = reshaped(spaced, with_size(dY.shape, axis, count * abs(step)))
            first = minimum(maximum(first, 0), like.shape[axis])  # an empty slice may start anywhere
            dY = _grown(dY, axis, first, like.shape[axis] - first - dY.shape[axis])
        return dY

    return call.sizes.full(call.shape, 0, call.dtype) if call.is_empty else call.composed(spread)


def _grown(X: Blob, axis: int, begin: Dim, end: Dim) -> Blob:
    zeros = (0,) * X.ndim
    return X if begin == end == 0 else ops.Pad(X, pads=(*with_size(zeros, axis, begin), *with_size(zeros, axis, end)))


def _padded_places(call: ExportCall, like: Blob) -> list[tuple[int, Blob]]:
    """Gives each padded axis, with the index in `like` that each of its elements comes from."""
    places = []
    for axis, size in enumerate(like.shape):
        if (pads := call.attrs["pads"][axis :: like.ndim]) != (0, 0):
            kept = _grown(arange(like.net, size), 0, *(minimum(n, 0) for n in pads))
            places.append((axis, ops.Pad(kept, pads=[maximum(n, 0) for n in pads], mode=call.attrs["mode"])))
    return places


@writes("Pad")
def pad(call: ExportCall, X: OnnxValue) -> Results:
    def gathered(X: Blob) -> Blob:
        for axis, places in _padded_places(call, X):
            X = ops.Gather(X, places, axis=axis)
        return X

    pads, mode, (shape,) = call.attrs["pads"], call.attrs["mode"], call.shapes
    if not shape:
        return X
    if mode == "constant":
        return call.onnx_op(X, call.sizes.vector(pads), call.builder.constant(X.dtype.type(call.attrs["value"])))
    if mode != "wrap" and all(at_least(n, 0) and at_least(size - 1, n) for n, size in zip(pads, shape * 2)):
        return call.onnx_op(X, call.sizes.vector(pads), mode=mode)
    return None if len(shape) == 1 and all(at_least(n, 0) for n in pads) else call.composed(gathered)


@writes("PadGradient")
def pad_gradient(call: ExportCall, dY: OnnxValue, like: None) -> Results:
    def scattered(dY: Blob, like: Blob) -> Blob:
        for axis, places in _padded_places(call, like):
            dY = ops.GatherGradient(dY, places, zeros_like(dY, with_size(dY.shape, axis, like.shape[axis])), axis=axis)
        return dY

    return None if call.attrs["mode"] == "constant" else call.composed(scattered)


@writes("NonZero")
def non_zero(call: ExportCall, X: OnnxValue) -> Results:
    builder, is_scalar = call.builder, not call.shapes[0]
    (found,) = builder.node("NonZero", [builder.unsqueeze(X.cast(BOOL), [0] * is_scalar)], [INT64])
    return builder.op("Slice", found, builder.ints([0]), builder.ints([0])) if is_scalar else found


@writes("TopK")
def top_k(call: ExportCall, X: OnnxValue) -> Results:
    key, count = sort_key(X), call.sizes.one(call.attrs["k"])
    _, indices = call.builder.node("TopK", [key, count], [key.dtype, INT64], **call.pick("axis", "largest"))
    return call.onnx_op(X, indices, op="GatherElements", **call.pick("axis")), indices


@writes("UniqueRows")
def unique_rows(call: ExportCall, X: OnnxValue) -> Results:
    rows, width = call.shapes[0]
    if rows == 0:
        return [call.sizes.full([0], 0, INT64)] * 3
    key = call.sizes.full([rows, 1], 0, INT64) if width == 0 else sort_key(X)
    return call.builder.node("Unique", [key], [key.dtype, *[INT64] * 3], axis=0, **call.pick("sorted"))[1:]


@writes("NonMaxSuppression")
def non_max_suppression(
    call: ExportCall, boxes: OnnxValue, scores: OnnxValue, most: OnnxValue | None, *thresholds: OnnxValue | None
) -> Results:
    if most is None or math.prod(call.shapes[1]) == 0:
        return call.sizes.full([0, 3], 0, INT64)
    limits = [x and call.builder.unsqueeze(x, [0]) for x in (most, *(x and x.cast(np.float32) for x in thresholds))]
    inputs = [boxes.cast(np.float32), scores.cast(np.float32), *limits]
    return call.builder.node(call.op.type, inputs, [INT64], **call.pick("center_point_box"))
