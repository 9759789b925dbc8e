"""The ops that rearrange a tensor's elements, such as Transpose, Reshape and DepthToSpace."""

import math

import numpy as np

from opframe.errors import ShapeError
from opframe.grad.makers import gradient
from opframe.graph.nodes import Blob, Op
from opframe.loops.tensors import Tensor, indices, size_of
from opframe.loops.values import Value
from opframe.ops import built_in as ops
from opframe.ops.definitions import cases, composition, indexed, reference, shape_rule
from opframe.ops.random_shapes import RandomCall, narrowed, random_shape
from opframe.ops.shorthands import broadcast_place, reshaped, where
from opframe.schema.size import Dim, differ
from opframe.schema.tensor import (
    Array,
    Shape,
    TensorType,
    broadcast_shapes,
    channels_first_axes,
    channels_last_axes,
    inverse_axes,
    permuted,
)


@reference("StopGradient")
@reference("Identity")
def identity(X: Array) -> Array:
    return X.copy()


@indexed("Identity")
def identity_rule(X: Tensor) -> Tensor:
    return X


@shape_rule("Transpose")
def transpose_type(X: TensorType, *, axes: tuple[int, ...]) -> TensorType:
    return permuted(X, axes)


@reference("Transpose")
def transpose(X: Array, *, axes: tuple[int, ...]) -> Array:
    return X.transpose(axes)


@indexed("Transpose")
def transpose_rule(X: Tensor, *, axes: tuple[int, ...]) -> Tensor:
    at = indices(*X.shape)
    return X[at].tensor(*(at[axis] for axis in axes))


@gradient("Transpose")
def transpose_gradient(op: Op, dY: Blob, wanted: frozenset[str]) -> dict[str, Blob]:
    return {"X": ops.Transpose(dY, axes=inverse_axes(op.attrs["axes"]))}


@reference("NCHW2NHWC")
def to_channels_last(X: Array) -> Array:
    return np.moveaxis(X, 1, -1)


@composition("NCHW2NHWC")
def to_channels_last_ops(X: Blob) -> Blob:
    return ops.Transpose(X, axes=channels_last_axes(X.ndim))


@reference("NHWC2NCHW")
def to_channels_first(X: Array) -> Array:
    return np.moveaxis(X, -1, 1)


@composition("NHWC2NCHW")
def to_channels_first_ops(X: Blob) -> Blob:
    return ops.Transpose(X, axes=channels_first_axes(X.ndim))


@reference("ChannelShuffle")
def channel_shuffle(X: Array, *, group: int) -> Array:
    batch, channels, *size = X.shape
    return X.reshape(batch, group, channels // group, *size).swapaxes(1, 2).reshape(X.shape)


@reference("ChannelShuffleGradient")
def channel_unshuffle(dY: Array, *, group: int) -> Array:
    batch, channels, *size = dY.shape
    return dY.reshape(batch, channels // group, group, *size).swapaxes(1, 2).reshape(dY.shape)


def _channels_transposed(X: Tensor, rows: int | Value, columns: int | Value) -> Tensor:
    """See the channels as a matrix of `rows` by `columns`, and read it column by column."""
    n, row, column, *at = indices(X.shape[0], rows, columns, *X.shape[2:])
    return X[n, row * columns + column, *at].tensor(n, (column, row), *at)


@indexed("ChannelShuffle")
def channel_shuffle_rule(X: Tensor, *, group: int) -> Tensor:
    return _channels_transposed(X, group, X.shape[1] // group)


@indexed("ChannelShuffleGradient")
def channel_unshuffle_rule(dY: Tensor, *, group: int) -> Tensor:
    return _channels_transposed(dY, dY.shape[1] // group, group)


@shape_rule("Reshape")
def reshape_type(X: TensorType, *, shape: Shape, allowzero: bool) -> TensorType:
    if shape.count(-1) > 1:
        raise ShapeError(f"needs at most one -1, but shape = {shape}")
    if not allowzero and 0 in shape[X.ndim :]:
        raise ShapeError(f"needs a size of X for each 0 to copy, but shape = {shape} and X has {X.ndim} axes")
    sizes = [X.shape[axis] if size == 0 and not allowzero else size for axis, size in enumerate(shape)]
    if -1 in sizes:
        # Copied sizes cancel, so that an empty batch does not make the rest ambiguous.
        copied = [axis for axis, size in enumerate(shape) if size == 0 and not allowzero]
        rest = math.prod(size for axis, size in enumerate(sizes) if size != -1 and axis not in copied)
        if rest == 0:
            raise ShapeError(f"needs no size of 0 beside a -1, but shape = {shape}")
        sizes[sizes.index(-1)] = math.prod(size for axis, size in enumerate(X.shape) if axis not in copied) // rest
    if differ(count := math.prod(X.shape), math.prod(sizes)):
        raise ShapeError(f"needs a shape that holds the {count} elements of X, but shape = {shape}")
    return TensorType(sizes, X.dtype)


@reference("Reshape")
def reshape(X: Array, *, shape: tuple[int, ...], allowzero: bool) -> Array:
    copied = [axis for axis, size in enumerate(shape) if size == 0 and not allowzero]
    stand_in = np.broadcast_to(0, [1 if axis in copied else size for axis, size in enumerate(X.shape)])
    sizes = [1 if axis in copied else size for axis, size in enumerate(shape)]
    sizes = list(stand_in.reshape(sizes).shape) if -1 in sizes else sizes
    return X.reshape([X.shape[axis] if axis in copied else size for axis, size in enumerate(sizes)])


@cases("Reshape")
def reshape_case(rng: np.random.Generator) -> RandomCall:
    shape = random_shape(rng)
    cut = rng.integers(len(shape) + 1)
    merged = [*shape[:cut], math.prod(shape[cut:])]
    if rng.random() < 0.4:
        return [shape], {"shape": rng.permutation([*merged, 1]), "allowzero": True}
    return [shape], {"shape": [0 if rng.random() < 0.5 else size for size in shape[:cut]] + [-1]}


@shape_rule("Expand")
def expand_type(X: TensorType, *, shape: Shape) -> TensorType:
    return TensorType(broadcast_shapes(X.shape, shape), X.dtype)


@reference("Expand")
def expand(X: Array, *, shape: tuple[int, ...]) -> Array:
    return np.broadcast_to(X, np.broadcast_shapes(X.shape, shape))


@indexed("Expand")
def expand_rule(X: Tensor, *, shape: tuple[int | Value, ...]) -> Tensor:
    at = indices(*broadcast_shapes(tuple(map(size_of, X.shape)), tuple(map(size_of, shape))))
    return X[broadcast_place(at, X.shape)].tensor(*at)


@cases("Expand")
def expand_case(rng: np.random.Generator) -> RandomCall:
    shape = random_shape(rng)
    return [narrowed(rng, shape)], {"shape": shape if rng.random() < 0.7 else narrowed(rng, shape)}


@reference("Tile")
def tile(X: Array, *, repeats: tuple[int, ...]) -> Array:
    return np.tile(X, repeats)


@composition("Tile")
def tile_ops(X: Blob, *, repeats: Shape) -> Blob:
    """Put a new axis of size 1 before each axis that repeats, expand it, and merge the two."""
    pairs = list(zip(repeats, X.shape))
    spaced = reshaped(X, [size for count, own in pairs for size in (1, own)[count == 1 :]])
    copies = ops.Expand(spaced, shape=[size for count, own in pairs for size in (count, own)[count == 1 :]])
    return reshaped(copies, [count * own for count, own in pairs])


@cases("Tile")
def tile_case(rng: np.random.Generator) -> RandomCall:
    shape = random_shape(rng, 0, 3)
    return [shape], {"repeats": rng.choice([1, 1, 2, 2, 3, 0], len(shape))}


@indexed("Trilu")
def trilu_rule(X: Tensor, k: Tensor | None, *, upper: bool) -> Tensor:
    *batch, row, column = indices(*X.shape)
    diagonal, offset = column - row, 0 if k is None else k[()]
    is_kept = diagonal >= offset if upper else diagonal <= offset
    return where(is_kept, X[*batch, row, column], X.dtype.type(0)).tensor(*batch, row, column)


@shape_rule("BitCast")
def bit_cast_type(X: TensorType, *, to: str) -> TensorType:
    if X.dtype.itemsize != np.dtype(to).itemsize:
        raise ShapeError(f"needs dtypes of one width, but is given {X.dtype} and to = {to}")
    return TensorType(X.shape, to)


@reference("BitCast")
def bit_cast(X: Array, *, to: str) -> Array:
    return X.view(to)


@reference("Assert")
def assertion(X: Array, condition: Array) -> Array:
    return X.copy()


@composition("Assert")
def assertion_ops(X: Blob, condition: Blob) -> Blob:
    """Nothing is left to check here, because the schema's `values` field refuses a false `condition`."""
    return ops.Identity(X)


# An image that is divided into blocks has six axes: n is the batch, c the channel, y and x a block's row and column,
# and i and j the row and column inside the block. These tables give the order of the six in each tensor.
_IN_SPACE = {"NCHW": "ncyixj", "NHWC": "nyixjc"}
_IN_DEPTH = {("NCHW", "DCR"): "nijcyx", ("NCHW", "CRD"): "ncijyx", ("NHWC", "DCR"): "nyxijc", ("NHWC", "CRD"): "nyxcij"}


def _rearranged(X: Blob, sizes: dict[str, Dim], source: str, target: str, groups: list[str]) -> Blob:
    """Split `X` into the axes `source`, transpose them to `target`, and merge each of `groups` into one axis."""
    moved = ops.Transpose(reshaped(X, [sizes[axis] for axis in source]), axes=[source.index(axis) for axis in target])
    return reshaped(moved, [math.prod(sizes[axis] for axis in group) for group in groups])


@reference("DepthToSpace")
def depth_to_space(X: Array, *, blocksize: int, mode: str) -> Array:
    (batch, depth, height, width), area = X.shape, blocksize**2
    Y = np.empty((batch, depth // area, height * blocksize, width * blocksize), X.dtype)
    for place in range(area):
        planes = X[:, place::area] if mode == "CRD" else np.split(X, area, 1)[place]
        Y[:, :, place // blocksize :: blocksize, place % blocksize :: blocksize] = planes
    return Y


@composition("DepthToSpace")
def depth_to_space_ops(X: Blob, *, blocksize: int, mode: str, order: str) -> Blob:
    sizes = dict(zip("ncyx" if order == "NCHW" else "nyxc", X.shape), i=blocksize, j=blocksize)
    sizes["c"] //= blocksize**2
    groups = ["n", "c", "yi", "xj"] if order == "NCHW" else ["n", "yi", "xj", "c"]
    return _rearranged(X, sizes, _IN_DEPTH[order, mode], _IN_SPACE[order], groups)


@reference("SpaceToDepth")
def space_to_depth(X: Array, *, blocksize: int, mode: str) -> Array:
    places = [X[:, :, i::blocksize, j::blocksize] for i in range(blocksize) for j in range(blocksize)]
    batch, channels, *size = places[0].shape
    return np.stack(places, 2 if mode == "CRD" else 1).reshape(batch, channels * len(places), *size)


@composition("SpaceToDepth")
def space_to_depth_ops(X: Blob, *, blocksize: int, mode: str, order: str) -> Blob:
    sizes = dict(zip("ncyx" if order == "NCHW" else "nyxc", X.shape), i=blocksize, j=blocksize)
    sizes |= {axis: sizes[axis] // blocksize for axis in "yx"}
    groups = ["n", "cij", "y", "x"] if order == "NCHW" else ["n", "y", "x", "cij"]
    return _rearranged(X, sizes, _IN_SPACE[order], _IN_DEPTH[order, mode], groups)
