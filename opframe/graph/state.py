"""The values that a net holds. An array never changes once stored; a param changes by taking a new one."""

import itertools
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from opframe.errors import GraphError, ShapeError, suggestion
from opframe.schema.tensor import Array, TensorType, as_dtype


class Stored:
    """One immutable value, with its copies by device. `serial` identifies it, so caches can be keyed by it."""

    __slots__ = ("__weakref__", "copies", "download", "serial")
    _serials = itertools.count()

    def __init__(self, array: Any, device: str = "cpu", download: Callable[[Any], Array] | None = None) -> None:
        self.copies = {device: array}
        self.download = download
        self.serial = next(self._serials)

    def on_host(self) -> Array:
        if "cpu" not in self.copies:
            assert self.download is not None
            self.copies["cpu"] = self.download(next(iter(self.copies.values())))
        view: Array = self.copies["cpu"].view()
        view.flags.writeable = False  # a change in place would leave packed weights stale
        return view


class BoundSizes(Stored):
    """A constant that changes with the input shapes, and so must never be compiled into a kernel."""

    __slots__ = ()


def host_array(value: Any, what: str, dtype: Any = None) -> Array:
    """Any array-like as a NumPy array of a supported dtype. It copies only where it must."""
    try:
        if not isinstance(value, np.ndarray) and hasattr(value, "__dlpack__"):
            is_torch = hasattr(value, "resolve_neg")  # DLPack would drop its lazy signs, and refuse its gradient
            value = np.from_dlpack(value.detach().resolve_conj().resolve_neg() if is_torch else value)
        if isinstance(value, np.ma.MaskedArray):
            raise TypeError("a masked array would lose its mask; fill it first")
        array = np.asarray(value)
        if dtype is not None and not isinstance(value, np.ndarray):
            array = _adopt_dtype(array, dtype)
        return array.astype(as_dtype(array.dtype), copy=False)
    except (TypeError, ValueError, OverflowError, RuntimeError, BufferError, ShapeError) as error:
        raise ShapeError(f"{what} cannot be read as an array ({type(value).__name__}): {error}") from None


def _adopt_dtype(array: Array, dtype: Any) -> Array:
    """Scalars and lists take the dtype that is expected, unless that would change them."""
    if array.dtype.kind not in "biuf":
        return array
    with np.errstate(all="ignore"):
        converted = array.astype(dtype)
    if converted.dtype.kind in "biu" and not np.array_equal(converted, array):
        raise ValueError(f"{array!s:.80} does not fit {converted.dtype.name}")
    return converted


class Param:
    """A cell that nets can share."""

    __slots__ = ("stored", "trainable", "type")
    lock = threading.RLock()  # held to read or write several params as one
    writes = 0  # lets a plan see at a glance that no param has changed

    def __init__(self, stored: Stored, type: TensorType, trainable: bool) -> None:
        self.stored, self.type, self.trainable = stored, type, trainable

    @classmethod
    def write(cls, values: Mapping["Param", Stored]) -> None:
        with cls.lock:
            try:
                cls.writes += 1
                for param, stored in values.items():
                    param.stored = stored
            except BaseException:  # Ctrl-C must not leave half of the params a step ahead
                cls.write(values)
                raise


# A fork waits for a write, so that the child has the params of one step.
os.register_at_fork(before=Param.lock.acquire, after_in_parent=Param.lock.release, after_in_child=Param.lock.release)


class UnknownName(GraphError, KeyError):
    """Also a `KeyError`, as a mapping's must be."""

    __str__ = GraphError.__str__


class Named(Mapping[str, Any]):
    """A read-only view of things that have a `type`, which suggests a name when it lacks one."""

    def __init__(self, kind: str, entries: Mapping[str, Any]) -> None:
        self._kind, self._entries = kind, entries

    def __getitem__(self, name: str) -> Any:
        if name not in self._entries:
            raise UnknownName(f"the net has no {self._kind} {name!r}{suggestion(name, self._entries)}")
        return self._entries[name]

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __repr__(self) -> str:
        return repr({name: entry.type for name, entry in self._entries.items()})


class Params(Named):
    """A net's params by name. Reading gives a read-only array; assigning copies a new value in."""

    def __init__(self) -> None:
        self._cells: dict[str, Param] = {}
        super().__init__("param", self._cells)

    def __getitem__(self, name: str) -> Array:
        cell: Param = super().__getitem__(name)
        return cell.stored.on_host()

    def __setitem__(self, name: str, value: Any) -> None:
        cell: Param = super().__getitem__(name)
        array = host_array(value, f"the param {name!r}", cell.type.dtype)
        given = TensorType(array.shape, array.dtype)
        if given.shape != cell.type.shape or not np.can_cast(given.dtype, cell.type.dtype, "same_kind"):
            raise ShapeError(f"the param {name!r} is {cell.type}, but is given {given}")
        Param.write({cell: Stored(np.array(array, cell.type.dtype, order="C"))})
