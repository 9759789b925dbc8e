"""How a call such as `np.sum(blob)` finds the function that appends its ops, or is refused.

NumPy hands the call to the blob's `__array_function__` or `__array_ufunc__`, which look it up in `FUNCTIONS`.
"""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, TypeAlias, TypeVar

import numpy as np
import numpy.typing as npt

from opframe.errors import GraphError
from opframe.schema.size import Dim

Axes: TypeAlias = int | Sequence[int]
ShapeLike: TypeAlias = Dim | Sequence[Dim]
OptionalDType: TypeAlias = "npt.DTypeLike | None"
NumpyFunction: TypeAlias = Callable[..., Any]
F = TypeVar("F", bound=NumpyFunction)

# From each of NumPy's functions to the one that does its job on blobs, with the same arguments. `numpy_api` fills it.
FUNCTIONS: dict[NumpyFunction, NumpyFunction] = {}
# Some arguments are declared only to keep NumPy's positions, and may have no other value than this or `None`.
_FIXED = {"out": None, "order": "C", "device": "cpu"}


class UnsupportedError(GraphError, TypeError):
    """Something that an array can do and a blob cannot. Code that probes an object expects a TypeError."""


class _MissingError(GraphError, AttributeError):
    """An attribute that only arrays have. `hasattr` expects an AttributeError."""


def implements(*functions: NumpyFunction) -> Callable[[F], F]:
    """Register the decorated function as the meaning of these functions of NumPy's on blobs."""

    def register(own: F) -> F:
        FUNCTIONS.update(dict.fromkeys(functions, own))
        return own

    return register


def name_of(function: NumpyFunction) -> str:
    """The name as a user writes it, such as `np.linalg.norm` or `np.add.reduce`."""
    if isinstance(owner := getattr(function, "__self__", None), np.ufunc):
        return f"{name_of(owner)}.{function.__name__}"
    if function.__name__ == "getitem":
        return "indexing"
    if getattr(np, function.__name__, None) is function:
        return f"np.{function.__name__}"
    return f"{getattr(function, '__module__', '')}.{function.__name__}".replace("numpy.", "np.").lstrip(".")


_signature = functools.cache(inspect.signature)


def bound_call(
    function: NumpyFunction, args: Sequence[object], keywords: Mapping[str, object], like: object
) -> Callable[[], object]:
    """Check the arguments and bind them to the function on blobs. NumPy strips `like=`, so it is put back."""
    if (own := FUNCTIONS.get(function)) is None:
        raise UnsupportedError(f"{name_of(function)} does not take blobs; docs/numpy.md lists the functions that do")
    signature = _signature(own)
    if unknown := [name for name in keywords if name not in signature.parameters]:
        raise UnsupportedError(f"{name_of(function)} does not take {unknown[0]}= on blobs")
    try:
        call = signature.bind(*args, **keywords, **({"like": like} if "like" in signature.parameters else {}))
    except TypeError as error:
        raise UnsupportedError(f"{name_of(function)} on blobs: {error}") from None
    for name, allowed in _FIXED.items():
        if (given := call.arguments.get(name)) is not None and not (isinstance(given, str) and given == allowed):
            raise UnsupportedError(f"{name_of(function)} does not take {name}={given!r:.40} on blobs")
    return functools.partial(own, *call.args, **call.kwargs)


class RefusesArrayAttributes:
    """A base class that refuses by name each attribute of an array that its subclass does not define."""

    __slots__ = ()


def _missing(name: str) -> property:
    def refuse(self: object) -> NoReturn:
        raise _MissingError(f"a blob does not have the .{name} of an array; docs/numpy.md lists what it has")

    return property(refuse)


for _name in dir(np.ndarray):
    if not _name.startswith("_"):
        setattr(RefusesArrayAttributes, _name, _missing(_name))
