"""The values that a net holds. An array never changes while anything holds it; a param changes by taking another."""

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
    """One immutable value, with its copies by device. `serial` identifies it, so caches can be keyed by it."""

    __slots__ = ("__weakref__", "copies", "download", "serial")
    _serials = itertools.count()

    def __init__(self, array: Any, device: str = "cpu", download: Callable[[Any], Array] | None = None) -> None:
        self.copies = {device: array}
        self.download = download
        self.serial = next(self._serials)

    @classmethod
    def renew(cls, values: Iterable["Stored"]) -> None:
        """Make other values of these, which nothing else may hold."""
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


def host_array(value: Any, what: str, dtype: Any = None, may_overflow: bool = False) -> Array:
    """Any array-like as a NumPy array of a supported dtype. It copies only where it must.

    A number beside a tensor `may_overflow` to infinity, as it does in NumPy's `x < 1e300`.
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
            # Scalars and lists take the dtype that is expected.
            array = _converted(array, np.dtype(dtype), may_overflow)
        return array.astype(as_dtype(array.dtype), copy=False)
    except (TypeError, ValueError, OverflowError, RuntimeError, BufferError, ShapeError) as error:
        raise ShapeError(f"{what} cannot be read as an array ({type(value).__name__}): {error}") from None


def _converted(array: Array, dtype: DType, may_overflow: bool = False) -> Array:
    """A copy. A float may be rounded, but an integer may not change, and nothing finite may become infinite."""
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
    """A new value for a param, in the param's dtype."""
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
    """A cell that nets can share."""

    __slots__ = ("stored", "trainable", "type")
    writes = 0  # changes with each write, which lets a plan see at a glance that no param has changed
    _write_serials = itertools.count(1)

    def __init__(self, stored: Stored, type: TensorType, trainable: bool) -> None:
        self.stored, self.type, self.trainable = stored, type, trainable

    # A lock does not keep out a signal handler, which runs on the thread that holds it, between two bytecodes.
    # So `read` and `write` each loop inside one call into C, where no handler, Ctrl-C or thread can come between.

    @staticmethod
    def read(params: Iterable["Param"]) -> dict["Param", Stored]:
        """Their values, all of one step."""
        listed = list(params)
        return dict(zip(listed, Param.values(listed)))

    @staticmethod
    def values(params: Collection["Param"]) -> list[Stored]:
        """`read` as a list."""
        return list(map(operator.attrgetter("stored"), params))

    @classmethod
    def write(cls, values: Mapping["Param", Stored]) -> None:
        fields = ["stored"] * len(values) + ["writes"]
        old = cls.values(values)  # freeing one inside the loop could run a finalizer's bytecode
        list(map(setattr, [*values, cls], fields, [*values.values(), next(cls._write_serials)]))
        del old


class Turn:
    """Whoever changes the params of a net, or of the nets that share them, holds this, so no change is lost."""

    def __init__(self) -> None:
        self.reset()
        _turns.add(self)

    def reset(self) -> None:
        self.lock = threading.RLock()  # a signal handler must not wait for the run that it interrupts
        self.is_in_run = False


_turns: "weakref.WeakSet[Turn]" = weakref.WeakSet()


def _free_turns() -> None:
    for turn in _turns:  # the threads that held them do not come along into a child
        turn.reset()


system.on_fork(after_in_child=_free_turns)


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
        self._turn = Turn()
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
        stored = Stored(param_copy(name, array, cell.type.dtype))
        with self._turn.lock:
            Param.write({cell: stored})
