"""Functions that join, split or pad tensors along an axis."""

import itertools
import operator
from collections.abc import Sequence

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from opframe.graph.nodes import Blob
from opframe.graph.numpy_api.creation import full_like
from opframe.graph.numpy_api.promotion import BlobLike, as_blobs, op, op_outputs, promoted
from opframe.graph.numpy_api.shapes import along, as_sizes, broadcast_to, expand_dims, moveaxis, with_rank
from opframe.graph.protocols import OptionalDType, ShapeLike, implements
from opframe.schema.size import Dim, at_least
from opframe.schema.tensor import with_size


def _part(a: Blob, axis: int, start: Dim | None, stop: Dim | None) -> Blob:
    return a[(*[slice(None)] * normalize_axis_index(axis, a.ndim), slice(start, stop))]


@implements(np.concatenate)
def concatenate(
    arrays: Sequence[BlobLike], axis: int | None = 0, out: None = None, *, dtype: OptionalDType = None
) -> Blob:
    parts = [along(part, axis) for part in promoted(*arrays, dtype=dtype)]
    return op("Concat", *(part for part, _ in parts), axis=parts[0][1])


@implements(np.stack)
def stack(arrays: Sequence[BlobLike], axis: int = 0, out: None = None, *, dtype: OptionalDType = None) -> Blob:
    return concatenate([expand_dims(part, axis) for part in as_blobs(*arrays)], axis, dtype=dtype)


@implements(np.hstack)
def hstack(tup: Sequence[BlobLike]) -> Blob:
    parts = [with_rank(part, 1) for part in as_blobs(*tup)]
    return concatenate(parts, 0 if parts[0].ndim == 1 else 1)


implements(np.vstack)(lambda tup: concatenate([with_rank(part, 2) for part in as_blobs(*tup)]))
implements(np.column_stack)(lambda tup: hstack([x if x.ndim > 1 else with_rank(x, 2).T for x in as_blobs(*tup)]))
implements(np.append)(lambda arr, values, axis=None: concatenate(as_blobs(arr, values), axis))
implements(np.unstack)(lambda x, *, axis=0: tuple(moveaxis(x, axis, 0)))


def _split(a: Blob, where: ShapeLike, axis: int, evenly: bool) -> list[Blob]:
    if isinstance(where, Blob) or np.ndim(np.array(where, object)):
        return [_part(a, axis, start, stop) for start, stop in itertools.pairwise([None, *as_sizes(where), None])]
    size, count = a.shape[normalize_axis_index(axis, a.ndim)], operator.index(where)  # type: ignore[arg-type]
    if count < 1 or (evenly and isinstance(size, int) and size % count):
        raise ValueError(f"an axis of size {size} cannot be split into {count} equal parts")
    sizes = [size // count if evenly else (size + count - 1 - k) // count for k in range(count)]
    return list(op_outputs("Split", a, axis=axis, split=sizes))


implements(np.split)(lambda ary, indices_or_sections, axis=0: _split(ary, indices_or_sections, axis, True))
implements(np.array_split)(lambda ary, indices_or_sections, axis=0: _split(ary, indices_or_sections, axis, False))


@implements(np.diff)
def diff(a: Blob, n: int = 1, axis: int = -1, prepend: BlobLike = None, append: BlobLike = None) -> Blob:
    if n <= 0:
        if n < 0:
            raise ValueError(f"n must be 0 or more, but is {n}")
        return a
    if prepend is not None or append is not None:
        edge = with_size(np.shape(a), normalize_axis_index(axis, np.ndim(a)), 1)
        parts = as_blobs(*(part for part in (prepend, a, append) if part is not None))
        a = concatenate([part if part.ndim else broadcast_to(part, edge) for part in parts], axis)
    for _ in range(n):
        a = op("Xor" if a.dtype == bool else "Sub", _part(a, axis, 1, None), _part(a, axis, None, -1))
    return a


@implements(np.pad)
def pad(array: Blob, pad_width: object, mode: str = "constant", *, constant_values: BlobLike = 0) -> Blob:
    if mode not in ("constant", "edge", "reflect", "wrap"):
        raise ValueError(f"blobs take the modes constant, edge, reflect and wrap, and not {mode!r}")
    widths = [as_sizes(pair) for pair in np.broadcast_to(np.array(pad_width, object), (array.ndim, 2))]
    pads = [pair[side] for side in (0, 1) for pair in widths]
    if any(at_least(width, 0) is False for width in pads):
        raise ValueError(f"a width cannot be negative, but pad_width = {pad_width}")
    if type(constant_values) in (int, float) and abs(constant_values) < 2**15:  # the op's float attribute holds it
        return op("Pad", array, pads=pads, mode=mode, value=float(np.array(constant_values, array.dtype)))
    if mode != "constant":
        raise ValueError(f"the mode {mode} takes no constant_values")
    values = constant_values if isinstance(constant_values, Blob) else np.asarray(constant_values)
    for axis, (pair, fills) in enumerate(zip(widths, np.broadcast_to(values, (array.ndim, 2)))):
        ends = [full_like(array, fill, shape=with_size(array.shape, axis, width)) for width, fill in zip(pair, fills)]
        array = concatenate([ends[0], array, ends[1]], axis)
    return array
