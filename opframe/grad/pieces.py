"""The gradients of many slices and gathers of one tensor, put together in one pass over it."""

import functools
import itertools
import math
import operator
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from opframe.grad.makers import zeros_like
from opframe.graph.net import Net
from opframe.graph.nodes import Blob
from opframe.schema.indexing import slice_ranges
from opframe.schema.size import Dim, ceil_div, maximum
from opframe.schema.tensor import Array, Shape, with_size

_LONGEST_TABLE = 2**16  # of the indices that are listed for a slice which may turn out shorter


class _Range(NamedTuple):
    """What a slice takes of an axis: `length` elements from `first` on, `step` apart."""

    bounds: tuple[Dim, Dim, int]  # the start, the end and the step, as they were given
    first: Dim
    step: int
    length: Dim
    longest: int | None  # a bound on `length`, if one is known
    size: Dim  # of the axis

    @property
    def share(self) -> float:
        return 1 if self.longest is None else _share(self.length, self.size)

    def indices(self, net: Net) -> Blob | Array:
        assert self.longest is not None
        table = np.arange(self.longest, dtype=np.int64) * self.step
        if isinstance(self.first, int) and isinstance(self.length, int):
            return table + self.first
        indices: Blob = net._add("Slice", [table], starts=0, ends=self.length) + self.first
        return indices


class _Picks(NamedTuple):
    """What a Gather takes of an axis."""

    picked: Blob
    length: Dim
    size: Dim

    @property
    def share(self) -> float:
        return _share(self.length, self.size)

    def indices(self, net: Net) -> Blob:
        flat = _reshaped(self.picked, (self.length,))
        return flat if flat.dtype == np.int64 else net._add("Cast", [flat], to="int64")


_Cut: TypeAlias = _Range | _Picks


class Piece(NamedTuple):
    """A tensor of zeros with `value` added at `cuts`, which are by axis. The other axes are taken whole."""

    value: Blob
    cuts: dict[int, _Cut]


def _share(length: Dim, size: Dim) -> float:
    """What part of an axis is taken. A few elements of a symbolic size count as nothing."""
    return length / max(size, 1) if isinstance(length, int) and isinstance(size, int) else 0


def _reshaped(blob: Blob, shape: Shape) -> Blob:
    return blob if blob.shape == shape else blob.net._add("Reshape", [blob], shape=shape, allowzero=True)


def _longest(length: Dim, reach: Dim, step: int) -> int | None:
    """`reach` is the slice's end less its start, which bounds the length whatever the signs of the two."""
    if isinstance(length, int):
        return length
    if isinstance(reach, int) and 0 < (most := ceil_div(reach, step)) <= _LONGEST_TABLE:
        return most
    return None


def as_piece(partial: Blob, shape: Shape) -> Piece | None:
    """A partial of this shape as a piece, if it is the gradient of a Slice or a Gather."""
    op = partial._op
    if op is None or op._key not in ("SliceGradient", "GatherGradient") or partial.shape != shape:
        return None
    cuts: dict[int, _Cut] = {}
    if op._key == "GatherGradient":
        axis, indices = op.attrs["axis"], op.inputs[1]
        cuts[axis] = _Picks(indices, math.prod(indices.shape), shape[axis])
    else:
        ranges, starts = slice_ranges(shape, op.attrs), op.attrs["starts"]
        axes, strides = op.attrs["axes"] or range(len(starts)), op.attrs["steps"] or itertools.repeat(1)
        for axis, start, end, stride in zip(axes, starts, op.attrs["ends"], strides):
            (first, step, length), size = ranges[axis], shape[axis]
            if step != 1 or length not in (size, maximum(size, 0)):
                cuts[axis] = _Range(
                    (start, end, stride), first, step, length, _longest(length, end - start, step), size
                )
    lengths = tuple(cuts[axis].length if axis in cuts else size for axis, size in enumerate(shape))
    return Piece(_reshaped(op.inputs[0], lengths), cuts)


def assemble(pieces: Sequence[Piece], shape: Shape) -> Blob:
    """The sum of the pieces. On one axis at a time, those that agree on the other axes become one.

    The tiles of a grid thus become strips, and the strips the whole. The axis that is cut finest goes last.
    """
    widths: Counter[int] = Counter()
    for piece in pieces:
        widths.update({axis: cut.share for axis, cut in piece.cuts.items()})
    for axis, _ in widths.most_common():
        groups: dict[frozenset[tuple[int, _Cut]], list[tuple[Blob, _Cut]]] = {}
        for value, cuts in pieces:
            if axis in cuts:
                others = frozenset(pair for pair in cuts.items() if pair[0] != axis)
                groups.setdefault(others, []).append((value, cuts[axis]))
        pieces = [piece for piece in pieces if axis not in piece.cuts]
        pieces += [Piece(_spread(parts, axis, shape[axis]), dict(others)) for others, parts in groups.items()]
    return functools.reduce(operator.add, [piece.value for piece in pieces])


def _spread(parts: list[tuple[Blob, _Cut]], axis: int, size: Dim) -> Blob:
    """The sum of the values, each at its cut of an axis of this size."""
    if (tiled := _tiled(parts, axis, size)) is not None:
        return tiled
    net = parts[0][0].net
    like = zeros_like(parts[0][0], with_size(parts[0][0].shape, axis, size))
    sums, values, indices = [], [], []
    for value, cut in parts:
        if isinstance(cut, _Range) and (cut.longest is None or len(parts) == 1):
            start, end, step = cut.bounds
            sums.append(net._add("SliceGradient", [value, like], starts=start, ends=end, axes=axis, steps=step))
        else:
            values.append(value)
            indices.append(cut.indices(net))
    if values:
        joined = [net._add("Concat", values, axis=axis), net._add("Concat", indices, axis=0)]
        sums.append(net._add("GatherGradient", [*joined, like], axis=axis))
    total: Blob = functools.reduce(operator.add, sums)
    return total


def _tiled(parts: list[tuple[Blob, _Cut]], axis: int, size: Dim) -> Blob | None:
    """A plain Concat with zeros in the gaps, if the cuts are known runs that do not overlap."""
    runs = []
    for value, cut in parts:
        if not (isinstance(cut, _Range) and cut.step == 1 and isinstance(cut.first, int)):
            return None
        if not (isinstance(cut.length, int) and isinstance(size, int)):
            return None
        runs.append((cut.first, cut.first + cut.length, value))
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
