"""Putting the gradients of many slices and gathers of one tensor together, in one pass over it.

The gradient of `x[2:4]` is zero but for two rows. Those rows and their place are a *piece*. The pieces of `x[0:2]`,
`x[2:4]` and `x[4:6]` become one Concat, where adding their gradients would take three tensors of the size of `x`.
"""

import functools
import itertools
import math
import operator
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from opframe.grad.makers import reshaped, zeros_like
from opframe.graph.net import Net
from opframe.graph.nodes import Blob
from opframe.schema.indexing import slice_ranges
from opframe.schema.size import Dim, maximum, names_in, substitute
from opframe.schema.tensor import Array, Shape, with_size

_TYPICAL_SIZE = 2**20  # stands for every symbolic size when a slice's share is estimated
_NARROW = 1 / 8  # a tensor has few slices wider than this share, and adding their gradients beats scattering them


class _Sliced(NamedTuple):
    """What a slice takes of an axis: `length` elements from `first` on, `step` apart."""

    bounds: tuple[Dim, Dim, int]  # the start, the end and the step, as they were given
    first: Dim
    step: int
    length: Dim
    size: Dim  # of the axis

    @property
    def share(self) -> float:
        if isinstance(self.length, int):
            return _share(self.length, self.size)
        sizes = self.length, self.size
        estimate = _share(*substitute(sizes, dict.fromkeys(names_in(sizes), _TYPICAL_SIZE)))
        return estimate if estimate < _NARROW else 1

    def indices(self, net: Net) -> Blob | Array:
        if isinstance(self.first, int) and isinstance(self.length, int):
            return np.arange(self.length, dtype=np.int64) * self.step + self.first
        indices: Blob = net._add("Range", [np.int64(0), np.int64(self.step)], length=self.length) + self.first
        return indices


class _Gathered(NamedTuple):
    """What a Gather takes of an axis."""

    picked: Blob
    length: Dim
    size: Dim

    @property
    def share(self) -> float:
        return _share(self.length, self.size)

    def indices(self, net: Net) -> Blob:
        flat = reshaped(self.picked, (self.length,))
        return flat if flat.dtype == np.int64 else net._add("Cast", [flat], to="int64")


_Selection: TypeAlias = _Sliced | _Gathered


class Piece(NamedTuple):
    """A tensor of zeros with `value` added at `selections`, which are by axis. The other axes are taken whole."""

    value: Blob
    selections: dict[int, _Selection]


def _share(length: Dim, size: Dim) -> float:
    """The fraction of an axis that is taken. It counts as 0 if either size is symbolic."""
    return length / max(size, 1) if isinstance(length, int) and isinstance(size, int) else 0


def as_piece(partial: Blob, shape: Shape) -> Piece | None:
    """Give a partial gradient of this shape as a piece, or `None` unless it comes from a Slice or a Gather."""
    op = partial._op
    if op is None or op._key not in ("SliceGradient", "GatherGradient") or partial.shape != shape:
        return None
    selections: dict[int, _Selection] = {}
    if op._key == "GatherGradient":
        axis, indices = op.attrs["axis"], op.inputs[1]
        selections[axis] = _Gathered(indices, math.prod(indices.shape), shape[axis])
    else:
        ranges, starts = slice_ranges(shape, op.attrs), op.attrs["starts"]
        axes, strides = op.attrs["axes"] or range(len(starts)), op.attrs["steps"] or itertools.repeat(1)
        for axis, start, end, stride in zip(axes, starts, op.attrs["ends"], strides):
            (first, step, length), size = ranges[axis], shape[axis]
            if step != 1 or length not in (size, maximum(size, 0)):
                selections[axis] = _Sliced((start, end, stride), first, step, length, size)
    lengths = tuple(selections[axis].length if axis in selections else size for axis, size in enumerate(shape))
    return Piece(reshaped(op.inputs[0], lengths), selections)


def assemble(pieces: Sequence[Piece], shape: Shape) -> Blob:
    """Append the sum of the pieces. On one axis at a time, those that agree on the other axes become one.

    The tiles of a grid thus become strips, and the strips the whole. The axis with the narrowest pieces goes last.
    """
    widths: Counter[int] = Counter()
    for piece in pieces:
        widths.update({axis: taken.share for axis, taken in piece.selections.items()})
    for axis, _ in widths.most_common():
        groups: dict[frozenset[tuple[int, _Selection]], list[tuple[Blob, _Selection]]] = {}
        for value, selections in pieces:
            if axis in selections:
                others = frozenset(pair for pair in selections.items() if pair[0] != axis)
                groups.setdefault(others, []).append((value, selections[axis]))
        pieces = [piece for piece in pieces if axis not in piece.selections]
        pieces += [Piece(_spread(parts, axis, shape[axis]), dict(others)) for others, parts in groups.items()]
    return functools.reduce(operator.add, [piece.value for piece in pieces])


def _spread(parts: list[tuple[Blob, _Selection]], axis: int, size: Dim) -> Blob:
    """Append the sum of the values, each at its selection of an axis of this size."""
    if (tiled := _tiled(parts, axis, size)) is not None:
        return tiled
    net = parts[0][0].net
    like = zeros_like(parts[0][0], with_size(parts[0][0].shape, axis, size))
    sums, values, indices = [], [], []
    for value, taken in parts:
        if isinstance(taken, _Sliced) and (taken.share == 1 or len(parts) == 1):
            start, end, step = taken.bounds
            sums.append(net._add("SliceGradient", [value, like], starts=start, ends=end, axes=axis, steps=step))
        else:
            values.append(value)
            indices.append(taken.indices(net))
    if values:
        joined = [net._add("Concat", values, axis=axis), net._add("Concat", indices, axis=0)]
        sums.append(net._add("GatherGradient", [*joined, like], axis=axis))
    total: Blob = functools.reduce(operator.add, sums)
    return total


def _tiled(parts: list[tuple[Blob, _Selection]], axis: int, size: Dim) -> Blob | None:
    """Append a Concat with zeros in the gaps, or give `None` unless the parts are known runs that do not overlap."""
    runs = []
    for value, taken in parts:
        if not (isinstance(taken, _Sliced) and taken.step == 1 and isinstance(taken.first, int)):
            return None
        if not (isinstance(taken.length, int) and isinstance(size, int)):
            return None
        runs.append((taken.first, taken.first + taken.length, value))
    blocks, reached = [], 0
    for first, end, value in sorted(runs, key=lambda run: run[:2]):
        if first < reached:
            return None
        if first > reached:
            blocks.append(zeros_like(value, with_size(value.shape, axis, first - reached)))
        blocks.append(value)
        reached = end
    if reached != size:
        blocks.append(zeros_like(value, with_size(value.shape, axis, size - reached)))
    joined: Blob = value.net._add("Concat", blocks, axis=axis)
    return joined
