"""The values that a net holds, and the conversion of a user's values to arrays.

A stored array never changes while anything holds it. A param changes by taking another array, so a run can read the
params without a lock.
"""

import itertools
import operator
import sys
import threading
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from opframe import system
from opframe.errors import GraphError, ShapeError, suggestion
from opframe.schema.tensor import BFLOAT16, Array, DType, Shape, TensorType, as_dtype, is_float


class Stored:
    """One immutable value, with its copies by device. `serial` identifies it, so caches can be keyed by it.

    A value that starts on another device than the CPU needs `download`, which copies it to the host.
    """

    __slots__ = ("__weakref__", "copies", "download", "serial")
    _serials = itertools.count()

    def __init__(self, array: Any, device: str = "cpu", download: Callable[[Any], Array] | None = None) -> None:
        self.copies = {device: array}
        self.download = download
        self.serial = next(self._serials)

    @classmethod
    def renew(cls, values: Iterable["Stored"]) -> None:
        """Give these a new identity, because their arrays are being reused. Nothing else may hold them."""
        list(map(setattr, values, itertools.repeat("serial"), cls._serials))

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


def host_array(value: Any, what: str, dtype: DType | None = None, may_overflow: bool = False) -> Array:
    """Convert an array-like to a NumPy array of a supported dtype, copying only where it must.

    A number or a list takes `dtype`, while an array keeps its own. With `may_overflow`, a float that is too large
    becomes infinite, as in NumPy's `x < 1e300`. `what` is the subject of the error's sentence.
    """
    try:
        # A result on a GPU has DLPack too, but only `asarray` copies it to the host.
        if not isinstance(value, np.ndarray) and hasattr(value, "__dlpack__") and not hasattr(value, "copy_to_host"):
            is_torch = hasattr(value, "resolve_neg")  # DLPack would drop its lazy signs, and refuse its gradient
            value = value.detach().resolve_conj().resolve_neg() if is_torch else value
            if str(getattr(value, "dtype", "")).endswith("bfloat16"):  # NumPy's DLPack lacks it
                value = np.from_dlpack(value.view(sys.modules["torch"].int16 if is_torch else np.int16)).view(BFLOAT16)
            else:
                value = np.from_dlpack(value)
        if isinstance(value, np.ma.MaskedArray):
            raise TypeError("a masked array would lose its mask; fill it first")
        array = np.asarray(value)
        is_real = array.dtype.kind in "biu" or is_float(array.dtype)
        if dtype is not None and not isinstance(value, np.ndarray) and is_real:
            if array.ndim and array.dtype.kind == "f" and np.dtype(dtype).kind in "iu":
                array = np.array(value, object)  # as floats, its large integers would be rounded
            array = _converted(array, np.dtype(dtype), may_overflow)
        return array.astype(as_dtype(array.dtype), copy=False)
    except (TypeError, ValueError, OverflowError, RuntimeError, BufferError, ShapeError) as error:
        raise ShapeError(f"{what} cannot be read as an array ({type(value).__name__}): {error}") from None


def _converted(array: Array, dtype: DType, may_overflow: bool = False) -> Array:
    """Copy to another dtype. A float may be rounded, but not to infinity, and an integer may not change."""
    with np.errstate(all="ignore"):
        converted = array.astype(dtype, order="C")
    if dtype.kind in "biu":
        lost = np.asarray(converted != array)
    elif may_overflow or array.dtype == dtype or np.isfinite(converted).all():
        return converted
    else:
        lost = np.isfinite(array) & ~np.isfinite(converted)
    if lost.any():
        raise ValueError(f"{array[lost][0]} does not fit {dtype.name}")
    return converted


def param_copy(name: str, array: Array, dtype: DType) -> Array:
    """Copy a param's new value to its dtype."""
    try:
        return _converted(array, dtype)
    except ValueError as error:
        raise ShapeError(f"the param {name!r} cannot take this value: {error}") from None


def sizes_array(sizes: Shape, tensor: TensorType, name: str) -> Array:
    """The value of a constant whose elements are sizes, once they are all bound."""
    try:
        array = np.array(sizes)
        array = array.astype(bool) if tensor.dtype.kind == "b" else _converted(array, tensor.dtype)
    except (ValueError, OverflowError, TypeError) as error:
        raise ShapeError(f"the constant {name!r} is {tensor} and holds a symbolic size, but {error}") from None
    return array.reshape(tensor.shape)  # type: ignore[arg-type]


class Param:
    """The cell that holds a param's current value. Nets that share a param share this."""

    __slots__ = ("stored", "trainable", "type")
    writes = 0  # changes with each write, which lets a plan see at a glance that no param has changed
    _write_serials = itertools.count(1)

    def __init__(self, stored: Stored, type: TensorType, trainable: bool) -> None:
        self.stored, self.type, self.trainable = stored, type, trainable

    # A lock does not keep out a signal handler, which runs on the thread that holds it, between two bytecodes.
    # So `read` and `write` each loop inside one call into C, where no handler, Ctrl-C or thread can come between.

    @staticmethod
    def read(params: Iterable["Param"]) -> dict["Param", Stored]:
        """Read the values of these params, all from the same training step."""
        listed = list(params)
        return dict(zip(listed, Param.values(listed)))

    @staticmethod
    def values(params: Collection["Param"]) -> list[Stored]:
        """Do what `read` does, but give a list."""
        return list(map(operator.attrgetter("stored"), params))

    @classmethod
    def write(cls, values: Mapping["Param", Stored]) -> None:
        fields = ["stored"] * len(values) + ["writes"]
        old = cls.values(values)  # freeing one inside the loop could run a finalizer's bytecode
        list(map(setattr, [*values, cls], fields, [*values.values(), next(cls._write_serials)]))
        del old


class Turn:
    """The lock that serialises changes to a net's params, so that none is lost. Nets that share params share it."""

    def __init__(self) -> None:
        self.reset()
        _turns.add(self)

    def reset(self) -> None:
        self.lock = threading.RLock()  # a signal handler must not wait for the run that it interrupts
        self.is_in_run = False  # whether the holder is a run that updates params


_turns: "weakref.WeakSet[Turn]" = weakref.WeakSet()


def _free_turns() -> None:
    for turn in _turns:  # the threads that held them do not come along into a child
        turn.reset()


system.on_fork(after_in_child=_free_turns)


class UnknownName(GraphError, KeyError):
    """A name that a net lacks. It is also a `KeyError`, which is what a mapping must raise."""

    __str__ = GraphError.__str__


class Named(Mapping[str, Any]):
    """A read-only view of blobs or params by name. For a name that it lacks, it suggests a close one."""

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
        self._turn = Turn()
        super().__init__("param", self._cells)

    def __getitem__(self, name: str) -> Array:
        cell: Param = super().__getitem__(name)
        return cell.stored.on_host()

    def __setitem__(self, name: str, value: object) -> None:
        cell: Param = super().__getitem__(name)
        array = host_array(value, f"the param {name!r}", cell.type.dtype)
        given = TensorType(array.shape, array.dtype)
        if given.shape != cell.type.shape or not np.can_cast(given.dtype, cell.type.dtype, "same_kind"):
            raise ShapeError(f"the param {name!r} is {cell.type}, but is given {given}")
        stored = Stored(param_copy(name, array, cell.type.dtype))
        with self._turn.lock:
            Param.write({cell: stored})
