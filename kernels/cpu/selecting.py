"""AsSize, NonZero and UniqueRows, by NumPy's vectorised search and sort. Each returns the size that it decides."""

import numpy as np

from opframe.runtime.registry import kernel
from opframe.schema.tensor import Array


@kernel("AsSize")
def as_size(X: Array, Y: Array) -> int:
    return int(X)


@kernel("NonZero")
def non_zero(X: Array, Y: Array) -> int:
    places = np.flatnonzero(X if X.dtype == bool else X != 0)  # only a flat search of bools is vectorised
    count = len(places)
    for axis in range(X.ndim - 1, 0, -1):
        outer = places // X.shape[axis]
        np.subtract(places, outer * X.shape[axis], out=Y[axis, :count])
        places = outer
    Y[:1, :count] = places
    return count


@kernel("UniqueRows")
def unique_rows(X: Array, indices: Array, inverse: Array, counts: Array, *, sorted: bool) -> int:
    length, width = X.shape
    if not length:
        return 0
    # The vectorised sort is not stable, so the first occurrence of a row is found as the least index among its equals.
    order = np.argsort(X[:, 0]) if width == 1 else np.lexsort(X.T[::-1]) if width else np.arange(length)
    rows = X[order]
    differs = rows[1:] != rows[:-1]
    if X.dtype.kind == "f":
        differs &= ~(np.isnan(rows[1:]) & np.isnan(rows[:-1]))
    starts = np.flatnonzero(np.concatenate([[True], differs.any(1)]))
    firsts, lengths, count = np.minimum.reduceat(order, starts), np.diff(starts, append=length), len(starts)
    numbers = np.arange(count)
    if not sorted:
        numbers[np.argsort(firsts)] = np.arange(count)
    indices[numbers], counts[numbers], inverse[order] = firsts, lengths, np.repeat(numbers, lengths)
    return count
