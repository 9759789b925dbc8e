"""An op's attributes, and the conversion of what a caller passes into the stored form.

The stored form is made of Python scalars, sizes and tuples, so that equal attributes compare and hash alike:
`axes=np.array([0, 1])` and `axes=[0, 1]` are both stored as `(0, 1)`.
"""

import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from opframe.errors import ShapeError, suggestion
from opframe.schema.size import Dim, Size
from opframe.schema.tensor import as_dim, as_dtype

Attrs: TypeAlias = Mapping[str, Any]  # by name; the schema decides the type of each

REQUIRED: object = type("Required", (), {"__repr__": lambda self: "required"})()  # stands for a missing default


def _integer(value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not -(2**63) <= int(value) < 2**63:
        raise TypeError
    return int(value)


def _real(value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError
    return float(value)


def _flag(value: object) -> bool:
    if not isinstance(value, numbers.Integral | np.bool_) or value not in (0, 1):
        raise TypeError
    return bool(value)


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError
    return str(value)


def _size(value: object) -> Dim:
    return as_dim(value) if isinstance(value, str | Size) else _integer(value)


# Each kind has a converter, which raises TypeError for a wrong value, and a description for the error message.
SCALAR_KINDS: dict[str, tuple[Callable[[object], object], str]] = {
    "int": (_integer, "a 64-bit integer"),
    "float": (_real, "a number"),
    "bool": (_flag, "True or False"),
    "str": (_text, "a string"),
    "size": (_size, "an integer or a symbolic size"),
    "axis": (_integer, "an integer"),
    "dtype": (lambda value: as_dtype(value).name, "a dtype"),
}
LIST_KINDS = {"ints": "int", "floats": "float", "sizes": "size", "axes": "axis"}  # the kind of the items
AXES_DEFAULTS = ("all", "reversed")


@dataclass(frozen=True)
class Attribute:
    name: str
    kind: str
    default: Any = REQUIRED  # None for an optional attribute
    minimum: float | None = None
    maximum: float | None = None
    choices: tuple[Any, ...] = ()
    doc: str = ""
    of: str | None = None  # the input whose rank an axis counts in; the first by default

    def convert(self, value: object) -> Any:
        """Check a value and give its stored form. A list becomes a tuple, and so does one item given for a list."""
        if self.kind == "net":  # the body of a control-flow op, which only opframe builds
            return value
        if isinstance(value, np.ndarray):
            value = value.tolist()
        is_list = self.kind in LIST_KINDS
        convert_item, description = SCALAR_KINDS[LIST_KINDS.get(self.kind, self.kind)]
        try:
            items = tuple(map(convert_item, value if is_list and isinstance(value, list | tuple | range) else [value]))
        except (TypeError, OverflowError):
            wanted = f"a list, each item {description}" if is_list else description
            raise ShapeError(f"needs {self.name} to be {wanted}, but {self.name} = {value!r:.200}") from None
        for item in items:
            self._check_range(item, value)
        return items if is_list else items[0]

    def _check_range(self, item: Any, value: object) -> None:
        if isinstance(item, Size):
            return
        if self.minimum is not None and not item >= self.minimum:
            raise ShapeError(f"needs {self.name} >= {self.minimum}, but {self.name} = {value}")
        if self.maximum is not None and not item <= self.maximum:
            raise ShapeError(f"needs {self.name} <= {self.maximum}, but {self.name} = {value}")
        if self.choices and item not in self.choices:
            hint = suggestion(item, map(str, self.choices))
            raise ShapeError(f"does not have {self.name} = {value!r}{hint}")

    def resolve_axes(self, value: Any, rank: int) -> int | tuple[int, ...]:
        """Count an `axis` or `axes` value from 0. At rank 3, -1 becomes 2, and "reversed" becomes (2, 1, 0)."""
        if value == "all" or (value == () and self.default == "all"):
            return tuple(range(rank))
        if value == "reversed":
            return tuple(reversed(range(rank)))
        given = value if self.kind == "axes" else (value,)
        if any(not -rank <= axis < rank for axis in given):
            raise ShapeError(f"needs {-rank} <= {self.name} < {rank} at rank {rank}, but {self.name} = {value}")
        axes: tuple[int, ...] = tuple(axis % rank for axis in given)
        if len(set(axes)) < len(axes):
            raise ShapeError(f"needs each axis once, but {self.name} = {value} repeats one at rank {rank}")
        return axes if self.kind == "axes" else axes[0]
