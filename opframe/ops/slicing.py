"""The ops that join, cut, pad or pick from tensors: Concat, Split, Slice, Pad and Gather, with their gradients."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from opframe.errors import ShapeError
from opframe.grad.makers import gradient, zeros_like
from opframe.graph.nodes import Blob, Op
from opframe.loops import tensors
from opframe.loops.tensors import Tensor
from opframe.loops.values import Value, as_node, primitive
from opframe.ops import built_in as ops
from opframe.ops.definitions import cases, composition, indexed, reference, shape_rule
from opframe.ops.random_shapes import RandomCall, random_axis, random_shape
from opframe.ops.shorthands import check_upstream, from_start, where
from opframe.schema import catalog
from opframe.schema.attributes import Attrs
from opframe.schema.indexing import slice_ranges
from opframe.schema.inference import infer
from opframe.schema.size import Dim, at_least, differ, minimum
from opframe.schema.tensor import Array, Shape, TensorType, shapes_differ, with_size


@shape_rule("Concat")
def concat_type(*Xs: TensorType, axis: int) -> TensorType:
    first = Xs[0]
    for other in Xs:
        if other.ndim != first.ndim or shapes_differ(with_size(first.shape, axis), with_size(other.shape, axis)):
            raise ShapeError(f"needs shapes that differ only on axis {axis}, but has {first.shape} and {other.shape}")
    return TensorType(with_size(first.shape, axis, sum(X.shape[axis] for X in Xs)), first.dtype)


@reference("Concat")
def concat(*Xs: Array, axis: int) -> Array:
    return np.concatenate(Xs, axis)


@indexed("Concat")
def concat_rule(*Xs: Tensor, axis: int) -> Tensor:
    starts = list(itertools.accumulate((X.shape[axis] for X in Xs), initial=0))
    at, value = tensors.indices(*with_size(Xs[0].shape, axis, starts[-1])), Value(as_node(0, Xs[0].dtype))
    for X, start in reversed(list(zip(Xs, starts))):
        value = X.padded(value)[with_size(at, axis, at[axis] - start)]
    return value.tensor(*at)


def _random_parts(rng: np.random.Generator, length: int) -> list[int]:
    return np.diff([0, *np.sort(rng.integers(length + 1, size=rng.integers(4))), length]).tolist()


@cases("Concat")
def concat_case(rng: np.random.Generator) -> RandomCall:
    shape = random_shape(rng, 1)
    axis = random_axis(rng, shape)
    parts = _random_parts(rng, shape[axis])
    return [with_size(tuple(shape), axis % len(shape), part) for part in parts], {"axis": axis}


@gradient("Concat")
def concat_gradient(op: Op, dY: Blob, wanted: frozenset[str]) -> dict[str, tuple[Blob, ...]]:
    axis = op.attrs["axis"]
    return {"Xs": ops.Split(dY, axis=axis, split=[X.shape[axis] for X in op.inputs])}


def _split_sizes(length: Dim, split: Sequence[Dim] | None, num_outputs: int | None) -> Sequence[Dim]:
    if (split is None) == (num_outputs is None):
        raise ShapeError("needs either split or num_outputs")
    if num_outputs is not None:
        part = (length + num_outputs - 1) // num_outputs
        split = [minimum(part * (i + 1), length) - minimum(part * i, length) for i in range(num_outputs)]
    if not split or differ(sum(split), length):
        raise ShapeError(f"needs split to sum to the size of the axis, {length}, but split = {split}")
    return split


@shape_rule("Split")
def split_types(X: TensorType, *, axis: int, split: Shape | None, num_outputs: int | None) -> list[TensorType]:
    sizes = _split_sizes(X.shape[axis], split, num_outputs)
    return [TensorType(with_size(X.shape, axis, size), X.dtype) for size in sizes]


@reference("Split")
def split_reference(X: Array, *, axis: int, split: Shape | None, num_outputs: int | None) -> list[Array]:
    return np.split(X, np.array(_split_sizes(X.shape[axis], split, num_outputs)).cumsum()[:-1], axis)


@composition("Split")
def split_ops(X: Blob, *, axis: int, split: Shape | None, num_outputs: int | None) -> list[Blob]:
    edges = itertools.accumulate(_split_sizes(X.shape[axis], split, num_outputs), initial=0)
    return [ops.Slice(X, starts=start, ends=end, axes=axis) for start, end in itertools.pairwise(edges)]


@gradient("Split")
def split_gradient(op: Op, *dYs: Blob | None, wanted: frozenset[str]) -> dict[str, Blob]:
    axis, used = op.attrs["axis"], [i for i, dY in enumerate(dYs) if dY is not None]
    if len(used) == 1:  # a SliceGradient can be merged with the gradients of the other slices of X
        *before, length = (Y.shape[axis] for Y in op.outputs[: used[0] + 1])
        start = sum(before)
        return {"X": ops.SliceGradient(dYs[used[0]], op.inputs[0], starts=start, ends=start + length, axes=axis)}
    parts = [zeros_like(Y) if dY is None else dY for Y, dY in zip(op.outputs, dYs)]
    return {"X": ops.Concat(*parts, axis=axis)}


@cases("Split")
def split_case(rng: np.random.Generator) -> RandomCall:
    shape = random_shape(rng, 1)
    axis = random_axis(rng, shape)
    how = {"split": _random_parts(rng, shape[axis])} if rng.random() < 0.6 else {"num_outputs": rng.integers(1, 5)}
    return [shape], {"axis": axis, **how}


@shape_rule("Slice")
def slice_type(X: TensorType, **attrs: object) -> TensorType:
    return TensorType([count for _, _, count in slice_ranges(X.shape, attrs)], X.dtype)


def _index(shape: tuple[int, ...], attrs: Attrs) -> tuple[slice, ...]:
    starts, ends, axes, steps = (attrs[name] for name in ("starts", "ends", "axes", "steps"))
    index = [slice(None)] * len(shape)
    for axis, start, end, step in zip(axes or range(len(starts)), starts, ends, steps or itertools.repeat(1)):
        # Where Python gives nothing for a backward slice that starts before the array, ONNX clamps the start.
        index[axis] = slice(max(start, -shape[axis]) if shape[axis] else start, end, step)
    return tuple(index)


@reference("Slice")
def slice_reference(X: Array, **attrs: object) -> Array:
    return np.asarray(X[_index(X.shape, attrs)])


def _traced_ranges(X: Tensor, attrs: Attrs) -> list[tuple[Dim, int, Dim]]:
    bounds = {name: [*map(tensors.size_of, attrs[name])] for name in ("starts", "ends")}
    return slice_ranges([*map(tensors.size_of, X.shape)], {**attrs, **bounds})


@indexed("Slice")
def slice_rule(X: Tensor, **attrs: object) -> Tensor:
    ranges = _traced_ranges(X, attrs)
    at = tensors.indices(*(count for _, _, count in ranges))
    return X[[index * step + first for index, (first, step, _) in zip(at, ranges)]].tensor(*at)


@cases("Slice")
def slice_case(rng: np.random.Generator) -> RandomCall:
    shape = random_shape(rng, 1)
    count, named = rng.integers(1, len(shape) + 1), rng.random() < 0.7
    axes = rng.permutation(len(shape))[:count] - len(shape) * rng.integers(2) if named else range(count)
    steps = rng.choice([1, 1, 1, 2, 3, -1, -2], count) if rng.random() < 0.7 else None
    bounds = []
    for size, step in zip([shape[axis] for axis in axes], itertools.repeat(1) if steps is None else steps):
        low, high = int(rng.integers(size // 2 + 1)), int(rng.integers(size // 2, size + 2))
        ends = [rng.choice([low, low, low - size, -size - 3]), rng.choice([high, high, -1, 2**63 - 1])]
        bounds.append(ends if step > 0 else ends[::-1])
    starts, ends = map(list, zip(*bounds))
    return [shape], {"starts": starts, "ends": ends, "axes": axes if named else None, "steps": steps}


def _gradient_case(op: str, call: RandomCall) -> RandomCall:
    """Turn a call of `op` into one of its gradient op, which takes `dY`, the other inputs of `op`, and `like`."""
    (like, *others), attrs = call
    types = [TensorType(like), *(TensorType(shape, "int64") for shape in others)]
    try:
        upstream = infer(catalog.by_key(op), types, attrs).outputs[0].shape
    except ShapeError:  # the gradient op refuses it too, and another call is drawn
        upstream = like
    return [upstream, *others, like], {name: value for name, value in attrs.items() if name != "value"}


@shape_rule("SliceGradient")
def slice_gradient_type(dY: TensorType, like: TensorType, **attrs: object) -> TensorType:
    check_upstream(dY, slice_type(like, **attrs), "Slice")
    return like


@reference("SliceGradient")
def slice_gradient(dY: Array, like: Array, **attrs: object) -> Array:
    dX = np.zeros(like.shape, dY.dtype)
    dX[_index(like.shape, attrs)] = dY
    return dX


@indexed("SliceGradient")
def slice_gradient_rule(dY: Tensor, like: Tensor, **attrs: object) -> Tensor:
    """Read each element from `dY`. Unlike a scatter, which adds, this serves every dtype and fuses as Slice does."""
    at, ranges = tensors.indices(*like.shape), _traced_ranges(like, attrs)
    offsets = [
        (index - first if step > 0 else -index + first, abs(step)) for index, (first, step, _) in zip(at, ranges)
    ]
    value = dY.padded()[[offset // step for offset, step in offsets]]
    for offset, step in offsets:
        value = where(offset % step == 0, value, 0) if step > 1 else value
    return value.tensor(*at)


@cases("SliceGradient")
def slice_gradient_case(rng: np.random.Generator) -> RandomCall:
    return _gradient_case("Slice", slice_case(rng))


@shape_rule("Pad")
def pad_type(X: TensorType, *, pads: Shape, mode: str, value: float = 0) -> TensorType:
    if len(pads) != 2 * X.ndim:
        raise ShapeError(f"needs {2 * X.ndim} pads, a begin and an end for each axis, but pads = {pads}")
    if X.dtype.kind in "iu" and not (value % 1 == 0 and np.iinfo(X.dtype).min <= value <= np.iinfo(X.dtype).max):
        raise ShapeError(f"needs a value that fits {X.dtype}, but value = {value}")
    ends = list(zip(X.shape, pads, pads[X.ndim :]))
    for axis, (size, begin, end) in enumerate(ends):
        kept = size + minimum(begin, 0) + minimum(end, 0)
        if at_least(kept, 0) is False:
            raise ShapeError(f"needs to crop no more than the {size} on axis {axis}, but pads = {pads}")
        if mode != "constant" and kept == 0 and differ(size + begin + end, 0):
            raise ShapeError(f"needs elements to repeat in the mode {mode}, but axis {axis} has none left")
    return TensorType([size + begin + end for size, begin, end in ends], X.dtype)


@reference("Pad")
def pad(X: Array, *, pads: tuple[int, ...], mode: Any, value: float = 0) -> Array:
    for axis, (begin, end) in enumerate(zip(pads, pads[X.ndim :])):
        kept = np.arange(max(-begin, 0), X.shape[axis] - max(-end, 0))
        grown = (max(begin, 0), max(end, 0))
        if mode == "constant":
            widths = [grown if other == axis else (0, 0) for other in range(X.ndim)]
            X = np.pad(X.take(kept, axis), widths, constant_values=X.dtype.type(value))
        else:
            X = X.take(np.pad(kept, grown, mode), axis)
    return X


def _repeated_place(index: Value, size: int | Value, begin: int | Value, end: int | Value, mode: str) -> Value:
    """Give the input index that an index of a padded axis reads. These modes repeat what cropping has left."""
    cropped = primitive("Max", -begin, 0)
    place, kept = index - begin - cropped, size - cropped - primitive("Max", -end, 0)
    if mode == "reflect":
        period = np.maximum(2 * kept - 2, 1)
        return cropped + np.minimum(place % period, period - place % period)
    return cropped + (place % kept if mode == "wrap" else np.clip(place, 0, kept - 1))


@indexed("Pad")
def pad_rule(X: Tensor, *, pads: tuple[int | Value, ...], mode: str, value: float) -> Tensor:
    axes = list(zip(X.shape, pads, pads[X.ndim :]))
    at = tensors.indices(*(size + begin + end for size, begin, end in axes))
    if mode == "constant":
        fill = Value(as_node(value, X.dtype))
        return X.padded(fill)[[index - begin for index, begin in zip(at, pads)]].tensor(*at)
    return X.padded()[[_repeated_place(index, *axis, mode) for index, axis in zip(at, axes)]].tensor(*at)


@cases("Pad")
def pad_case(rng: np.random.Generator) -> RandomCall:
    shape = random_shape(rng, 1)
    pads = rng.choice([0, 0, 0, 1, 1, 2, 5, -1], 2 * len(shape))
    mode = rng.choice(["constant", "constant", "reflect", "edge", "wrap"])
    return [shape], {"pads": pads, "mode": mode, "value": rng.choice([0, 1, 3, -1.5])}


@shape_rule("PadGradient")
def pad_gradient_type(dY: TensorType, like: TensorType, *, pads: Shape, mode: str) -> TensorType:
    check_upstream(dY, pad_type(like, pads=pads, mode=mode), "Pad")
    return like


@reference("PadGradient")
def pad_gradient(dY: Array, like: Array, *, pads: tuple[int, ...], mode: str) -> Array:
    sources = pad(np.arange(like.size).reshape(like.shape), pads=pads, mode=mode, value=like.size)
    return np.bincount(sources.ravel(), dY.ravel(), like.size + 1)[:-1].reshape(like.shape).astype(dY.dtype)


@composition("PadGradient")
def pad_gradient_ops(dY: Blob, like: Any, *, pads: tuple[int, ...], mode: str) -> Blob:
    if mode == "constant":
        return ops.Pad(dY, pads=[-width for width in pads])
    for axis, (size, begin, end) in enumerate(zip(like.shape, pads, pads[like.ndim :])):
        if begin or end:
            target = zeros_like(dY, with_size(dY.shape, axis, size))
            dY = ops.GatherGradient(dY, pad(np.arange(size), pads=(begin, end), mode=mode), target, axis=axis)
    return dY


@cases("PadGradient")
def pad_gradient_case(rng: np.random.Generator) -> RandomCall:
    return _gradient_case("Pad", pad_case(rng))


@shape_rule("Gather")
def gather_type(X: TensorType, indices: TensorType, *, axis: int) -> TensorType:
    return TensorType(with_size(X.shape, axis, *indices.shape), X.dtype)


def _along(axis: int, indices: Array) -> Any:
    return (*[slice(None)] * axis, indices)


@reference("Gather")
def gather(X: Array, indices: Array, *, axis: int) -> Array:
    return X[_along(axis, indices)]


def _gathered_places(X: Tensor, indices: Tensor, axis: int) -> tuple[tuple[Value, ...], tuple[Value, ...]]:
    """Give the indices of Gather's result, and the place in X that the element at those indices comes from."""
    at, end = tensors.indices(*with_size(X.shape, axis, *indices.shape)), axis + indices.ndim
    return at, (*at[:axis], from_start(indices[at[axis:end]], X.shape[axis]), *at[end:])


@indexed("Gather")
def gather_rule(X: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    at, source = _gathered_places(X, indices, axis)
    # The schema's bounds refuse an index that is outside, so this rule and its gradient's need not.
    return X.padded()[source].tensor(*at)


@cases("Gather")
def gather_case(rng: np.random.Generator) -> RandomCall:
    shape = random_shape(rng, 1)
    axis = random_axis(rng, shape)
    indices = rng.choice([1, 2, 3, 9], rng.integers(3)).tolist() if shape[axis] else [0]
    return [shape, indices], {"axis": axis}


@shape_rule("GatherGradient")
def gather_gradient_type(dY: TensorType, indices: TensorType, like: TensorType, *, axis: int) -> TensorType:
    check_upstream(dY, gather_type(like, indices, axis=axis), "Gather")
    return like


@reference("GatherGradient")
def gather_gradient(dY: Array, indices: Array, like: Array, *, axis: int) -> Array:
    dX = np.zeros(like.shape, dY.dtype)
    np.add.at(dX, _along(axis, indices), dY)
    return dX


@indexed("GatherGradient")
def gather_gradient_rule(dY: Tensor, indices: Tensor, like: Tensor, *, axis: int) -> Tensor:
    at, source = _gathered_places(like, indices, axis)
    return tensors.scatter(dY[at], source, like.shape, drop=True)


@cases("GatherGradient")
def gather_gradient_case(rng: np.random.Generator) -> RandomCall:
    return _gradient_case("Gather", gather_case(rng))
