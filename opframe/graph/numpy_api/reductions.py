"""Reductions, running sums and sorting."""

import functools
import math

import numpy as np

from opframe.graph.nodes import Blob
from opframe.graph.numpy_api.promotion import as_blob, cast, floating, op, op_outputs, widened
from opframe.graph.numpy_api.shapes import along, axes_of, reshape
from opframe.graph.protocols import Axes, NumpyFunction, OptionalDType, implements
from opframe.schema.tensor import DType, as_dtype

_ON_BOOLS = {"ReduceSum": "ReduceMax", "ReduceProd": "ReduceMin"}


def _reduced(name: str, a: Blob, axis: Axes | None, keepdims: bool) -> Blob:
    axes = axes_of(a, axis)  # an empty tuple reduces nothing in NumPy, but every axis in the ops
    name = _ON_BOOLS.get(name, name) if a.dtype == bool else name
    return op(name, a, axes=axes, keepdims=bool(keepdims)) if axes else a


def _accumulator(a: Blob, dtype: OptionalDType) -> DType:
    """The dtype of a sum or a product. As in NumPy, bools and narrow integers add up in 64 bits."""
    return as_dtype({"b": "int64", "i": "int64", "u": "uint64"}.get(a.dtype.kind, a.dtype) if dtype is None else dtype)


def _total(
    name: str,
    /,
    a: Blob,
    axis: Axes | None = None,
    dtype: OptionalDType = None,
    out: None = None,
    keepdims: bool = False,
) -> Blob:
    return _reduced(name, cast(a, _accumulator(a, dtype)), axis, keepdims)


def _extreme(name: str, /, a: Blob, axis: Axes | None = None, out: None = None, keepdims: bool = False) -> Blob:
    if any(a.shape[k] == 0 for k in axes_of(a, axis)):
        raise ValueError(f"{a.type} has no element to give for axis = {axis}")
    return _reduced(name, a, axis, keepdims)


def _logical(name: str, /, a: Blob, axis: Axes | None = None, out: None = None, keepdims: bool = False) -> Blob:
    return _reduced(name, cast(a, bool), axis, keepdims)


def _running(name: str, /, a: Blob, axis: int | None = None, dtype: OptionalDType = None, out: None = None) -> Blob:
    a, axis = along(cast(a, _accumulator(a, dtype)), axis)
    return op(name, a, axis=axis)


def _as_numbers(a: Blob) -> Blob:
    return cast(a, np.uint8) if a.dtype == bool else a


def _arg_extreme(name: str, /, a: Blob, axis: int | None = None, out: None = None, *, keepdims: bool = False) -> Blob:
    flat, k = along(_as_numbers(a), axis)
    found = op(name, flat, axis=k, keepdims=bool(keepdims))
    return reshape(found, [1] * a.ndim) if keepdims and axis is None else found


_sum = functools.partial(_total, "ReduceSum")
_max, _min = functools.partial(_extreme, "ReduceMax"), functools.partial(_extreme, "ReduceMin")
implements(np.sum)(_sum)
implements(np.max, np.amax)(_max)
implements(np.min, np.amin)(_min)
implements(np.prod)(functools.partial(_total, "ReduceProd"))
implements(np.any)(functools.partial(_logical, "ReduceMax"))
implements(np.all)(functools.partial(_logical, "ReduceMin"))
implements(np.cumsum)(functools.partial(_running, "CumSum"))
implements(np.cumprod)(functools.partial(_running, "CumProd"))
implements(np.argmax)(functools.partial(_arg_extreme, "ArgMax"))
implements(np.argmin)(functools.partial(_arg_extreme, "ArgMin"))
implements(np.count_nonzero)(lambda a, axis=None, *, keepdims=False: _sum(cast(a, bool), axis, keepdims=keepdims))
implements(np.ptp)(
    lambda a, axis=None, *, keepdims=False: _max(a, axis, None, keepdims) - _min(a, axis, None, keepdims)
)


def _from_axis_0(
    function: NumpyFunction, /, array: Blob, axis: Axes | None = 0, dtype: OptionalDType = None, keepdims: bool = False
) -> object:
    """Stand for a ufunc's `reduce` or `accumulate`, which differ from `function` in that their default axis is 0."""
    options = {"keepdims": True} if keepdims else {}
    if function.__name__ in ("max", "min", "any", "all"):  # they take no dtype
        return function(array if dtype is None else cast(array, dtype), axis, **options)
    return function(array, axis, dtype, **options)


_METHODS: dict[NumpyFunction, NumpyFunction] = {
    np.add.reduce: np.sum, np.multiply.reduce: np.prod, np.maximum.reduce: np.max, np.minimum.reduce: np.min,
    np.logical_or.reduce: np.any, np.logical_and.reduce: np.all, np.add.accumulate: np.cumsum,
    np.multiply.accumulate: np.cumprod,
}  # fmt: skip
for _method, _function in _METHODS.items():
    implements(_method)(functools.partial(_from_axis_0, _function))


@implements(np.mean)
def mean(
    a: Blob, axis: Axes | None = None, dtype: OptionalDType = None, out: None = None, keepdims: bool = False
) -> Blob:
    return _reduced("ReduceMean", floating(a) if dtype is None else cast(a, dtype), axis, keepdims)


def _variance(
    is_root: bool,
    /,
    a: Blob,
    axis: Axes | None = None,
    dtype: OptionalDType = None,
    out: None = None,
    ddof: float = 0,
    keepdims: bool = False,
) -> Blob:
    x = widened(a := floating(a) if dtype is None else cast(a, dtype))
    centred = x - mean(x, axis, keepdims=True)
    squares = centred * centred
    if ddof == 0:
        variance = mean(squares, axis, keepdims=keepdims)
    else:
        count = as_blob(x.net, math.prod(x.shape[k] for k in axes_of(x, axis)), x.dtype)
        variance = _sum(squares, axis, keepdims=keepdims) / op("Max", count - ddof, 0)
    return cast(op("Sqrt", variance) if is_root else variance, a.dtype)


implements(np.var)(functools.partial(_variance, False))
implements(np.std)(functools.partial(_variance, True))


@implements(np.linalg.norm)
def norm(x: Blob, ord: float | str | None = None, axis: Axes | None = None, keepdims: bool = False) -> Blob:
    wide, axes = widened(x := floating(x)), axes_of(x, axis)
    if len(axes) not in (1, 2) and not (ord is None and axis is None):
        raise ValueError(f"a norm is over one axis or two, but is asked over {len(axes)} of {x.type}")
    if ord is None or ord == ("fro" if len(axes) == 2 else 2):
        result = op("Sqrt", _sum(wide * wide, axes, keepdims=True))
    elif isinstance(ord, str) or (len(axes) == 2 and abs(ord) not in (1, math.inf)):
        raise ValueError(f"blobs do not have the norm ord = {ord!r} over {len(axes)} axes")
    elif len(axes) == 2:
        summed, compared = axes if abs(ord) == 1 else axes[::-1]
        result = (_max if ord > 0 else _min)(_sum(abs(wide), summed, keepdims=True), compared, keepdims=True)
    elif abs(ord) == math.inf:
        result = (_max if ord > 0 else _min)(abs(wide), axes, keepdims=True)
    elif ord in (0, 1):
        result = _sum(abs(wide) if ord else wide != 0, axes, keepdims=True)
    else:
        result = _sum(abs(wide) ** ord, axes, keepdims=True) ** (1 / ord)
    return cast(result if keepdims else result.squeeze(axes), x.dtype)


def _sorted(
    output: int, /, a: Blob, axis: int | None = -1, kind: str | None = None, *, stable: bool | None = None
) -> Blob:
    """Give the values (output 0) or their indices (output 1). The sort is stable, which every `kind` allows."""
    flat, axis = along(_as_numbers(a), axis)
    return cast(op_outputs("Sort", flat, axis=axis)[output], np.int64 if output else a.dtype)


implements(np.sort)(functools.partial(_sorted, 0))
implements(np.argsort)(functools.partial(_sorted, 1))
