"""What the ONNX and Caffe2 importers share: reading a file, reporting its faults, making weights, and a few ops."""

import contextlib
import graphlib
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from opframe.errors import FormatError, GraphError, ShapeError
from opframe.graph.net import Net
from opframe.graph.nodes import Blob
from opframe.graph.state import Param, Stored, host_array, param_copy
from opframe.ops.shorthands import reshaped
from opframe.schema import catalog
from opframe.schema.size import Size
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
def blamed_on(source: str, location: str = "") -> Iterator[None]:
    """Puts the file's name and the location in it before the message of an error from the block.

    The fields of a file can hold anything, so Python's own errors, such as a `KeyError`, become a `FormatError` too.
    """
    try:
        yield
    except (FormatError, GraphError, ShapeError) as error:
        if not str(error).startswith(source) and f"added at {source}" not in str(error):
            error.args = (f"{source}{location}: {error}",)
        raise
    except (ArithmeticError, LookupError, MemoryError, RecursionError, TypeError, ValueError) as error:
        raise FormatError(f"{source}{location}: it is malformed ({type(error).__name__}: {error!s:.200})") from error


def listed(names: Iterable[object], most: int = 8) -> str:
    """Gives names as text for an error, cut short if they are long or many."""
    shown = [f"{name!r:.120}" for name in names]
    return ", ".join(shown[:most]) + (f" and {len(shown) - most} more" if len(shown) > most else "")


def is_plugin_op(name: str) -> bool:
    """Tells whether a plugin defines an op of this name. Its op is then used in place of any converter."""
    schema = catalog.find(name)
    return schema is not None and not schema.is_built_in


def unsupported(source: str, missing: Collection[str]) -> FormatError:
    names = ", ".join(sorted(name if name.isprintable() else repr(name) for name in map(str, missing)))
    advice = "A plugin can supply an op: declare one of that name before loading. See docs/importing.md."
    return FormatError(f"{source} uses ops that opframe does not support: {names}\n  {advice}")


def dependency_order(reads: Sequence[Sequence[str]], writes: Sequence[Sequence[str]]) -> Sequence[int]:
    """Gives the indices of the nodes in an order in which they can run: the file's own, if that is one."""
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
    """Makes a param that owns the array, without a copy."""
    return Param(Stored(array), TensorType(array.shape, array.dtype), is_float(array.dtype))


def filled_weight(tensor: TensorType, fill: Callable[[tuple[int, ...]], Array]) -> Param:
    """Makes a param whose value `fill(shape)` gives when it is first read, so that until then it takes no memory."""
    if math.prod(tensor.shape) * tensor.dtype.itemsize > LARGEST_FILL:  # type: ignore[operator]
        raise FormatError(f"filling a weight of {tensor} is past the limit of {LARGEST_FILL} bytes")
    return Param(Stored(tensor.shape, "unfilled", fill), tensor, is_float(tensor.dtype))


def given_weight(name: str, value: ArrayLike, declared: TensorType | None) -> Param:
    """Makes a param from an entry of `params=`, which must fit the type that the file declares, if it declares one."""
    array = host_array(value, f"the param {name!r}", declared.dtype if declared else None)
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
    """Adds a float weight as a param, and any other as a constant, whose values may then be used as sizes."""
    if is_float(cell.type.dtype):
        return net._add_param(name, cell)
    return net._constant(cell.type, cell.stored, name)


def freeze(blob: Blob) -> None:
    if isinstance(blob._held, Param):
        blob._held.trainable = False


def drop_unread(net: Net) -> None:
    """Drops the weights and constants that no op reads, such as those that only gave a size."""
    read = {*net._outputs.values(), *(blob for op in net._ops for blob in op.inputs)}
    for blob in [blob for blob in net._blobs.values() if blob._held is not None and blob not in read]:
        del net._blobs[blob.name]
        net.params._cells.pop(blob.name, None)
    net._reserved = ()


def named(blob: Blob, name: str, file_names: Collection[str]) -> Blob:
    """Gives the blob the file's name for it. A blob that has one of the file's names already is copied first."""
    if blob.name == name:
        return blob
    if blob.name in file_names:
        blob = blob.net._add("Identity", [blob])
    blob.net._rename(blob, name)
    return blob


def split_point(axis: int, rank: int) -> int:
    """Resolves an `axis` that splits the axes into those before it and the rest. It may equal the rank."""
    if not -rank <= axis <= rank:
        raise ShapeError(f"needs {-rank} <= axis <= {rank} at rank {rank}, but axis = {axis}")
    return axis + rank if axis < 0 else axis


def as_matrix(X: Blob, axis: int) -> Blob:
    axis = split_point(axis, X.ndim)
    return reshaped(X, (math.prod(X.shape[:axis]), math.prod(X.shape[axis:])))


def over_trailing_axes(op: str, X: Blob, axis: int) -> Blob:
    """Appends Softmax or LogSoftmax as old formats define it: over all axes from `axis` on, taken together."""
    axis = split_point(axis, X.ndim)
    if axis < X.ndim and all(size == 1 for size in X.shape[axis + 1 :]):
        return X.net._add(op, [X], axis=axis)
    return reshaped(X.net._add(op, [as_matrix(X, axis)]), X.shape)


def dropout_with_mask(X: Blob, ratio: float | None, seed: int = 0) -> tuple[Blob, Blob]:
    """Gives Dropout's result and the mask of the elements that it keeps. With no ratio, it keeps all."""
    net = X.net
    if ratio is None:
        return X, net._add("Expand", [np.True_], shape=X.shape)
    gain = net._add("Dropout", [net._add("Expand", [X.dtype.type(1)], shape=X.shape)], ratio=ratio, seed=seed)
    return X * gain, gain > 0
