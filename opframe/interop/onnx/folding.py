"""Computes small tensors at import, so that a file's arithmetic on shapes becomes symbolic sizes.

Shape(x), Gather and Mul by 2 thus give the size `2*N` and leave no op behind. A value that has symbolic sizes in it is
an array of objects. Numbers, and ops that only move elements, go through the op's own reference. A reference cannot add
or compare symbolic sizes, so `_ON_SIZES` maps those ops to the operators of `Size`.
"""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from opframe.errors import ShapeError
from opframe.graph.nodes import Blob, Op
from opframe.graph.queries import checked_inputs
from opframe.interop.onnx.scaling import scaled_size
from opframe.runtime.reference import run_reference
from opframe.schema.size import Dim, Size, at_least, differ, maximum, minimum
from opframe.schema.tensor import Array, TensorType
from opframe.schema.values import value_range

MOST_FOLDED = 64  # elements: a begin and an end for each axis, at the highest rank
LONGEST_SIZE = 1500  # characters: a run works out a longer size, so that no chain of ops reaches the limit of its text


def is_small(tensor: TensorType) -> bool:
    """Tells whether a tensor has fixed sizes and few enough elements to be computed at import."""
    sizes = [size or 1 for size in tensor.shape if not isinstance(size, Size)]
    return len(sizes) == tensor.ndim and math.prod(sizes) <= MOST_FOLDED


def simplest(values: object, tensor: TensorType) -> Array:
    """Gives the values in the tensor's shape and dtype, or as objects if one of them is a symbolic size."""
    array = np.asarray(values).reshape(tensor.shape)  # type: ignore[arg-type]
    if array.dtype == object and any(isinstance(item, Size) for item in array.flat):
        return array
    return array.astype(tensor.dtype, order="C")


class _Undecided(Exception):
    """The result is not an integer expression, or depends on what the names stand for."""


def _whole(value: Dim | float) -> Dim:
    if isinstance(value, Size):
        return value
    if not math.isfinite(value) or value != int(value):
        raise _Undecided
    return int(value)


def _decided(truth: bool | None) -> bool:
    if truth is None:
        raise _Undecided
    return truth


def _truncated_quotient(a: Dim, b: Dim) -> Dim:
    if b == 0 or not at_least(b, 0):
        raise _Undecided
    return maximum(a, 0) // b - maximum(-a, 0) // b


def _remainder(a: Dim, b: Dim) -> Dim:
    """Gives `a % b` if it is the same whether the quotient is rounded down or towards 0."""
    if not (at_least(a, 0) and at_least(b, 1)):
        raise _Undecided
    return a % b


_ON_SIZES: dict[str, Callable[..., Dim]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Div": _truncated_quotient,
    "Max": maximum,
    "Min": minimum,
    "Abs": lambda a: maximum(a, -a),
    "Floor": lambda a: a,
    "Ceil": lambda a: a,
    "Mod": _remainder,
    "Cast": lambda a: a,
    "Equal": lambda a, b: a == b or not _decided(differ(a, b) or None),
    "Less": lambda a, b: not _decided(at_least(a, b)),
    "LessOrEqual": lambda a, b: _decided(at_least(b, a)),
    "Where": lambda condition, a, b: a if _decided(None if isinstance(condition, Size) else bool(condition)) else b,
}
MOVES = {"Identity", "Reshape", "Transpose", "Expand", "Concat", "Split", "Slice", "Gather", "Tile"}
_REDUCTIONS = {"ReduceSum": "Add", "ReduceProd": "Mul", "ReduceMax": "Max", "ReduceMin": "Min"}


def fold(op: Op, known: Mapping[Blob, Array]) -> list[Array] | None:
    """Gives the values of the op's outputs, or `None` if they cannot be computed at import."""
    schema = op._schema
    is_pure = not (schema.random or schema.collective or schema.decides) and (schema.is_built_in or schema.is_pointwise)
    if not is_pure or not all(is_small(blob.type) for blob in op.outputs):
        return None
    try:
        if all(blob is None or blob in known for blob in op.inputs):
            results = _evaluate(op, [None if blob is None else known[blob] for blob in op.inputs])
        else:
            results = [_rounded_down(op, known)]
    except (_Undecided, ShapeError):  # a run reports a bad index with its node, and works out an overlong size
        return None
    arrays = [simplest(result, blob.type) for result, blob in zip(results, op.outputs)]
    is_long = any(len(str(item)) > LONGEST_SIZE for array in arrays if array.dtype == object for item in array.flat)
    return None if is_long else arrays


def _evaluate(op: Op, inputs: Sequence[Any]) -> Sequence[Array]:
    lists = [value if isinstance(value, tuple) else (value,) for value in op.attrs.values()]
    if any(isinstance(item, Size) for items in lists for item in items):
        raise _Undecided
    symbolic = [array is not None and array.dtype == object for array in inputs]
    checked = checked_inputs(op)
    if (op._key in MOVES and not any(symbolic[k] for k in checked)) or not any(symbolic):
        for k in checked:
            value_range(op.type, op._schema.input_at(k), op._typed.known).check(inputs[k])
        return run_reference(op._schema, op._typed, inputs)
    if op._key in _REDUCTIONS and inputs[0].size and op.outputs[0].dtype.kind == "i":
        combine = np.frompyfunc(_ON_SIZES[_REDUCTIONS[op._key]], 2, 1)
        return [functools.reduce(lambda x, axis: combine.reduce(x, axis, keepdims=True), op.attrs["axes"], inputs[0])]
    dtype = op.outputs[0].dtype
    inexact = (op._key == "Div" and dtype.kind == "f") or (op._key == "Cast" and dtype.itemsize < 4)
    if op._key not in _ON_SIZES or inexact:
        raise _Undecided
    result = _each(lambda *items: _ON_SIZES[op._key](*map(_whole, items)), inputs)
    if dtype.kind == "u" and not all(at_least(item, 0) for item in np.ravel(result)):
        raise _Undecided  # it may wrap
    return [result]


def _each(function: Callable[..., Dim], inputs: Sequence[Array]) -> Array:
    return np.frompyfunc(function, len(inputs), 1)(*(array.astype(object) for array in inputs))


def _rounded_down(op: Op, known: Mapping[Blob, Array]) -> Array:
    """Folds a Floor or a Cast of a float product or quotient, which is how exporters write a scaled size."""
    rounds = op._key == "Floor" or (op._key == "Cast" and op.outputs[0].dtype.name in ("int32", "int64"))
    scaling = op.inputs[0]._op if rounds else None
    if scaling is None or scaling._key not in ("Mul", "Div") or not all(blob in known for blob in scaling.inputs):
        raise _Undecided

    dtype, divides = scaling.outputs[0].dtype, scaling._key == "Div"
    if dtype.kind != "f":
        raise _Undecided

    def scaled(size: Dim | float, factor: Dim | float) -> Dim:
        if isinstance(factor, Size) and not divides:
            size, factor = factor, size
        if not all(isinstance(item, Size) or 0 < item < math.inf for item in (size, factor)):
            raise _Undecided
        if isinstance(factor, Size):  # the dividend is exact, so the quotient never rounds up to an integer
            top, bottom = (size, 1) if isinstance(size, Size) else size.as_integer_ratio()
            return _truncated_quotient(top, bottom * factor) if op._key == "Cast" else top // (bottom * factor)
        if not isinstance(size, Size):
            with np.errstate(over="ignore"):
                return _whole(np.floor(dtype.type(size) / factor if divides else dtype.type(size) * factor))
        floored = functools.partial(scaled_size, factor=factor, dtype=dtype, divides=divides)
        return floored(maximum(size, 0)) - floored(maximum(-size, 0)) if op._key == "Cast" else floored(size)

    return _each(scaled, [known[blob] for blob in scaling.inputs])
