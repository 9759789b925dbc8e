"""What the importers share: weights, refusals, and the spellings that ONNX and Caffe2 have in common."""

import contextlib
import graphlib
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from opframe.errors import FormatError, ShapeError
from opframe.graph.net import Net
from opframe.graph.nodes import Blob
from opframe.graph.state import Param, Stored, host_array, param_copy
from opframe.ops.shorthands import reshaped
from opframe.schema import catalog
from opframe.schema.size import Dim, Size
from opframe.schema.tensor import Array, TensorType, is_float

LARGEST_FILE = 2**31 - 1  # protobuf's own limit
LARGEST_FILL = 2**32  # bytes of one weight that a file describes and does not hold


def read_bytes(file: Path, limit: int = LARGEST_FILE) -> bytes:
    try:
        if (size := file.stat().st_size) > limit:
            raise FormatError(f"{file}: its {size} bytes are past the limit of {limit}")
        return file.read_bytes()
    except OSError as error:
        raise FormatError(f"{file}: it cannot be read: {error.strerror}") from None


@contextlib.contextmanager
def blamed_on(source: str, place: str = "") -> Iterator[None]:
    """Errors name the place in the file. Its fields can hold anything, so Python's own complaints count too."""
    try:
        yield
    except (FormatError, ShapeError) as error:
        if not str(error).startswith(source) and f"added at {source}" not in str(error):
            error.args = (f"{source}{place}: {error}",)
        raise
    except (ArithmeticError, LookupError, MemoryError, RecursionError, TypeError, ValueError) as error:
        raise FormatError(f"{source}{place}: it is malformed ({type(error).__name__}: {error!s:.200})") from error


def listed(names: Iterable[Any], most: int = 8) -> str:
    shown = [f"{name!r:.120}" for name in names]
    return ", ".join(shown[:most]) + (f" and {len(shown) - most} more" if len(shown) > most else "")


def is_plugin_op(name: str) -> bool:
    """Whether a plugin answers for the nodes of this type, in place of any converter."""
    schema = catalog.find(name)
    return schema is not None and not schema.is_built_in


def unsupported(source: str, missing: Collection[str]) -> FormatError:
    names = ", ".join(sorted(name if name.isprintable() else repr(name) for name in map(str, missing)))
    advice = "A plugin can supply an op: declare one of that name before loading. See docs/importing.md."
    return FormatError(f"{source} uses ops that opframe does not support: {names}\n  {advice}")


def refuse_unsupported(source: str, missing: Collection[str]) -> None:
    if missing:
        raise unsupported(source, missing)


def dependency_order(reads: Sequence[Sequence[str]], writes: Sequence[Sequence[str]]) -> Sequence[int]:
    """The indices of the nodes in an order in which they can run: the file's own, if that will do."""
    writer = {name: index for index, names in enumerate(writes) for name in names if name}
    needs = {index: [writer[name] for name in names if name in writer] for index, names in enumerate(reads)}
    if all(earlier < index for index, needed in needs.items() for earlier in needed):
        return range(len(reads))
    try:
        return list(graphlib.TopologicalSorter(needs).static_order())
    except graphlib.CycleError as error:
        on_cycle = (next(filter(None, writes[index])) for index in error.args[1][1:])
        raise FormatError(f"the graph has a cycle, through {listed(on_cycle)}") from None


def weight(array: Array) -> Param:
    """A cell that takes the array over, without a copy."""
    return Param(Stored(array), TensorType(array.shape, array.dtype), is_float(array.dtype))


def filled_weight(tensor: TensorType, fill: Callable[[Any], Array]) -> Param:
    """`fill(shape)` runs when the value is first read, so a declared shape alone costs no memory."""
    if math.prod(tensor.shape) * tensor.dtype.itemsize > LARGEST_FILL:  # type: ignore[operator]
        raise FormatError(f"filling a weight of {tensor} is past the limit of {LARGEST_FILL} bytes")
    return Param(Stored(tensor.shape, "unfilled", fill), tensor, is_float(tensor.dtype))


def given_weight(name: str, value: Any, declared: TensorType | None) -> Param:
    """An entry of `params=`, in the dtype of what it replaces."""
    array = host_array(value, f"the param {name!r}", declared and declared.dtype)
    if declared is None:
        return weight(np.array(array, order="C"))
    fits = array.ndim == declared.ndim and all(
        isinstance(a, Size) or a == b for a, b in zip(declared.shape, array.shape)
    )
    if not fits or not np.can_cast(array.dtype, declared.dtype, "same_kind"):
        raise ShapeError(f"the param {name!r} is {declared}, but is given {TensorType(array.shape, array.dtype)}")
    try:
        return weight(param_copy(name, array, declared.dtype))
    except ValueError as error:
        raise ShapeError(f"the param {name!r} is {declared}, but {error}") from None


def add_weight(net: Net, name: str, cell: Param) -> Blob:
    """Floats are params. Anything else is a constant, which may give a size."""
    if is_float(cell.type.dtype):
        return net._add_param(name, cell)
    return net._constant(cell.type, cell.stored, name)


def sizes_constant(net: Net, sizes: Sequence[Dim], tensor: TensorType) -> Blob:
    symbolic = any(isinstance(size, Size) for size in sizes)
    return net._constant(tensor, tuple(sizes) if symbolic else Stored(np.array(sizes, tensor.dtype)))


def freeze(blob: Blob) -> None:
    if isinstance(blob._held, Param):
        blob._held.trainable = False


def drop_unread(net: Net) -> None:
    """Forget the weights and constants that no op reads, such as those that only gave a size."""
    read = {*net._outputs.values(), *(blob for op in net._ops for blob in op.inputs)}
    for blob in [blob for blob in net._blobs.values() if blob._held is not None and blob not in read]:
        del net._blobs[blob.name]
        net.params._cells.pop(blob.name, None)
    net._reserved = ()


def named(blob: Blob, name: str, file_names: Collection[str]) -> Blob:
    """The blob under the file's name for it; a copy, if it has one of the file's names already."""
    if blob.name == name:
        return blob
    if blob.name in file_names:
        blob = blob.net._add("Identity", [blob])
    blob.net._rename(blob, name)
    return blob


def split_point(axis: int, rank: int) -> int:
    """An `axis` that lies between axes, and so may equal the rank."""
    if not -rank <= axis <= rank:
        raise ShapeError(f"needs {-rank} <= axis <= {rank} at rank {rank}, but axis = {axis}")
    return axis + rank if axis < 0 else axis


def as_matrix(X: Blob, axis: int) -> Any:
    axis = split_point(axis, X.ndim)
    return reshaped(X, (math.prod(X.shape[:axis]), math.prod(X.shape[axis:])))


def over_trailing_axes(op: str, X: Blob, axis: int) -> Any:
    """Softmax as old formats have it: over all axes from `axis` on, taken together."""
    axis = split_point(axis, X.ndim)
    if axis < X.ndim and all(size == 1 for size in X.shape[axis + 1 :]):
        return X.net._add(op, [X], axis=axis)
    return reshaped(X.net._add(op, [as_matrix(X, axis)]), X.shape)


def dropout_with_mask(X: Blob, ratio: float | None, seed: int = 0) -> tuple[Any, Any]:
    """The result and which elements it keeps. With no ratio, that is all of them."""
    net = X.net
    if ratio is None:
        return X, net._add("Expand", [np.True_], shape=X.shape)
    gain = net._add("Dropout", [net._add("Expand", [X.dtype.type(1)], shape=X.shape)], ratio=ratio, seed=seed)
    return X * gain, gain > 0
