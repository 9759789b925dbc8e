"""Tensor types: a shape, whose sizes may be symbolic, and a dtype."""

import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import ml_dtypes
import numpy as np
import numpy.typing as npt

from opframe.errors import ShapeError
from opframe.schema.expression import parse_size
from opframe.schema.size import Dim, Size, at_least, broadcast, differ

Array: TypeAlias = npt.NDArray[Any]
DType: TypeAlias = np.dtype[Any]
Shape: TypeAlias = tuple[Dim, ...]

HIGHEST_RANK = 32
LARGEST_SIZE = 2**62

FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
HALVES = (FLOAT16, BFLOAT16)

_FLOATS = ("float32", "float64")
_HALVES = ("float16", "bfloat16")
_INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
DTYPE_GROUPS: dict[str, tuple[DType, ...]] = {
    group: tuple(map(np.dtype, names))
    for group, names in {
        "float": _FLOATS,
        "half": _HALVES,
        "int": _INTEGERS,
        "number": (*_FLOATS, *_INTEGERS),
        "any": (*_FLOATS, *_INTEGERS, "bool", *_HALVES, "complex64", "complex128"),
    }.items()
}
DTYPES = {dtype.name: dtype for dtype in DTYPE_GROUPS["any"]}
_NATIVE = {either: dtype for dtype in DTYPES.values() for either in (dtype, dtype.newbyteorder())}


def as_dtype(value: Any) -> DType:
    """Give the dtype in this machine's byte order, or raise `ShapeError` if opframe does not support it."""
    try:
        if value is not None:
            return _NATIVE[np.dtype(value)]
    except (KeyError, TypeError, ValueError, SyntaxError):
        pass
    raise ShapeError(f"the dtype {value!s:.80} is not supported; the supported ones are {', '.join(DTYPES)}")


def is_float(dtype: DType) -> bool:
    """Whether it is a real floating dtype of any width. To NumPy, the kind of bfloat16 is "V" and not "f"."""
    return dtype.kind == "f" or dtype == BFLOAT16


def is_inexact(dtype: DType) -> bool:
    return dtype.kind == "c" or is_float(dtype)


def as_dim(value: object) -> Dim:
    if type(value) is int or isinstance(value, Size):
        return value
    if isinstance(value, str):
        return parse_size(value)
    if isinstance(value, np.integer):
        return operator.index(value)
    raise ShapeError(f"a size is an integer, or a name such as 'N', but {value!r:.80} is neither")


@dataclass(frozen=True, init=False, slots=True)
class TensorType:
    """A shape and a dtype. A string in the shape is a symbolic size."""

    shape: Shape
    dtype: DType

    def __init__(self, shape: Iterable[Dim | str], dtype: npt.DTypeLike = "float32") -> None:
        is_tensor = hasattr(shape, "net") or getattr(shape, "ndim", 1) == 0  # a blob, or an array without an axis
        if isinstance(shape, str | bytes) or not isinstance(shape, Iterable) or is_tensor:
            raise ShapeError(f"a shape is a sequence of sizes, such as ('N', 3), but {shape!r:.80} is not")
        sizes = tuple(map(as_dim, shape))
        if len(sizes) > HIGHEST_RANK:
            raise ShapeError(f"a rank of {len(sizes)} is past the limit of {HIGHEST_RANK}")
        known = 1
        for size in sizes:
            if size < 0 if isinstance(size, int) else at_least(size, 0) is False:
                raise ShapeError(f"the shape {sizes} has a negative size; an unknown one is a name, such as 'N'")
            known *= size if isinstance(size, int) and size else 1
        if known > LARGEST_SIZE:
            raise ShapeError(f"the shape {sizes} is past the limit of 2**62 elements")
        object.__setattr__(self, "shape", sizes)
        object.__setattr__(self, "dtype", as_dtype(dtype))

    def __repr__(self) -> str:
        return f"{self.dtype.name}[{', '.join(map(str, self.shape))}]"

    @property
    def ndim(self) -> int:
        return len(self.shape)


class ArrayType(NamedTuple):
    """A tensor type whose sizes are all numbers, as planners see it."""

    shape: tuple[int, ...]
    dtype: DType

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def c_strides(shape: Sequence[int]) -> tuple[int, ...]:
    """Give the strides of a C-contiguous array, in elements: (12, 4, 1) for the shape (2, 3, 4)."""
    return tuple([math.prod(shape[axis + 1 :]) for axis in range(len(shape))])


def shapes_differ(first: Shape, second: Shape) -> bool:
    """Whether they are sure to be unequal, whatever their names stand for."""
    return len(first) != len(second) or any(map(differ, first, second))


def broadcast_shapes(*shapes: Shape) -> Shape:
    """Broadcast shapes as NumPy does. Their sizes may be symbolic."""
    result: list[Dim] = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            other = result[axis]
            if size == 1 or size == other:
                continue
            if other != 1 and isinstance(size, int) and isinstance(other, int):
                listed = " and ".join(map(str, shapes))
                raise ShapeError(f"needs shapes that broadcast, but {listed} have {other} and {size} on one axis")
            result[axis] = size if other == 1 else broadcast(size, other)
    return tuple(result)


def with_size(shape: Sequence[Any], axis: int, *sizes: Any) -> tuple[Any, ...]:
    """Replace the size on `axis` by any number of `sizes`.

    `with_size((2, 3, 4), 1, 7, 8)` is (2, 7, 8, 4), and `with_size((2, 3, 4), 1)` is (2, 4).
    """
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def channel_axis(order: str, rank: int) -> int:
    return 1 if order == "NCHW" else rank - 1


def channels_last_axes(rank: int) -> tuple[int, ...]:
    """Give the axes of the transpose from NCHW to NHWC."""
    return (0, *range(2, rank), 1) if rank > 2 else tuple(range(rank))


def channels_first_axes(rank: int) -> tuple[int, ...]:
    """Give the axes of the transpose from NHWC to NCHW."""
    return (0, rank - 1, *range(1, rank - 1)) if rank > 2 else tuple(range(rank))


def inverse_axes(axes: Sequence[int]) -> tuple[int, ...]:
    """Give the axes of the transpose that undoes this one."""
    return tuple(sorted(range(len(axes)), key=axes.__getitem__))


def permuted(tensor: TensorType, axes: Sequence[int]) -> TensorType:
    return TensorType([tensor.shape[axis] for axis in axes], tensor.dtype)
