"""Functions that make a tensor from sizes, and the triangles of a matrix."""

import numpy as np

from opframe.graph.nodes import Blob
from opframe.graph.numpy_api.promotion import BlobLike, as_blob, cast, op
from opframe.graph.numpy_api.shapes import broadcast_to
from opframe.graph.protocols import OptionalDType, ShapeLike, implements
from opframe.schema.size import Dim, ceil_div, maximum
from opframe.schema.tensor import as_dim


@implements(np.full_like)
def full_like(a: Blob, fill_value: BlobLike, dtype: OptionalDType = None, *, shape: ShapeLike | None = None) -> Blob:
    value = as_blob(a.net, fill_value, a.dtype if dtype is None else dtype)
    return broadcast_to(value, a.shape if shape is None else shape)


implements(np.zeros_like)(lambda a, dtype=None, *, shape=None: full_like(a, 0, dtype, shape=shape))
implements(np.ones_like)(lambda a, dtype=None, *, shape=None: full_like(a, 1, dtype, shape=shape))


@implements(np.arange)
def arange(start: Dim = 0, stop: Dim | None = None, step: int = 1, dtype: OptionalDType = None, *, like: Blob) -> Blob:
    first, end, stride = map(as_dim, (0, start, step) if stop is None else (start, stop, step))
    if stride == 0:
        raise ValueError("the step cannot be 0")
    length = maximum(ceil_div(end - first, stride), 0)
    numbers = op("Range", as_blob(like.net, first), as_blob(like.net, stride), length=length)
    return cast(numbers, np.int64 if dtype is None else dtype)


@implements(np.eye)
def eye(
    N: Dim,
    M: Dim | None = None,
    k: Dim = 0,
    dtype: OptionalDType = float,
    order: str = "C",
    *,
    device: None = None,
    like: Blob,
) -> Blob:
    rows, columns = arange(N, like=like), arange(N if M is None else M, like=like)
    return cast(op("Equal", rows[:, None] + k, columns), np.float64 if dtype is None else dtype)


def _triangle(m: Blob, k: Dim, upper: bool) -> Blob:
    return op("Trilu", broadcast_to(m, m.shape * 2) if m.ndim == 1 else m, k, upper=upper)


implements(np.tril)(lambda m, k=0: _triangle(m, k, upper=False))
implements(np.triu)(lambda m, k=0: _triangle(m, k, upper=True))
