"""Blobs, and the records of the ops that make them."""

import os
import sys
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from opframe.errors import GraphError
from opframe.graph.state import Param, Stored
from opframe.schema.declaration import OpSchema, as_tuple
from opframe.schema.inference import Typed
from opframe.schema.size import Size, names_in
from opframe.schema.tensor import DType, Shape, TensorType

if TYPE_CHECKING:  # only for the type of the public `blob.net`
    from opframe.graph.net import Net

_PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep


def caller_location() -> str:
    """The innermost line that is not opframe's own."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE_FOLDER):
        frame = frame.f_back
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"


def _operator(op: str, reflected: bool = False) -> Any:
    def apply(self: "Blob", other: Any) -> Any:
        return self.net._add(op, [other, self] if reflected else [self, other])

    return apply


def _comparison(is_equal: bool) -> Any:
    def compare(self: "Blob", other: object) -> "Blob":
        if not (isinstance(other, _COMPARABLE) or hasattr(other, "__dlpack__")):
            return NotImplemented  # type: ignore[no-any-return]
        comparison = Comparison.__new__(Comparison)
        comparison.net, comparison._pending = self.net, (self, other, is_equal)
        return comparison

    return compare


class Blob:
    """A tensor of a net: an input, a param, a constant or an op's output. Its operators append ops."""

    __slots__ = ("_held", "_op", "name", "net", "type")
    __array_ufunc__ = None  # makes `array + blob` come here

    def __init__(self, net: "Net", name: str, type: TensorType, held: Param | Stored | Shape | None = None) -> None:
        self.net, self.name, self.type = net, name, type
        self._op: Op | None = None
        self._held = held  # a param's cell, a constant's value, or the symbolic sizes that are a constant's elements

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def ndim(self) -> int:
        return len(self.type.shape)

    def __repr__(self) -> str:
        return f"<Blob {self.name!r} {self.type}>"

    def __bool__(self) -> bool:
        raise GraphError(f"{self} has no value until its net runs; to choose by a condition, use ops.Where")

    def __array__(self, *_: Any, **__: Any) -> Any:
        raise GraphError(f"{self} has no value until its net runs; make it an output and call of.compile(net)")

    def __neg__(self) -> Any:
        return self.net._add("Neg", [self])

    def __abs__(self) -> Any:
        return self.net._add("Abs", [self])

    __add__, __radd__ = _operator("Add"), _operator("Add", True)
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", True)
    __mul__, __rmul__ = _operator("Mul"), _operator("Mul", True)
    __truediv__, __rtruediv__ = _operator("Div"), _operator("Div", True)
    __pow__, __rpow__ = _operator("Pow"), _operator("Pow", True)
    __matmul__, __rmatmul__ = _operator("MatMul"), _operator("MatMul", True)
    __lt__, __gt__ = _operator("Less"), _operator("Less", True)
    __le__, __ge__ = _operator("LessOrEqual"), _operator("LessOrEqual", True)
    __eq__, __ne__ = _comparison(is_equal=True), _comparison(is_equal=False)
    __hash__ = object.__hash__


_COMPARABLE = (Blob, int, float, complex, np.number, np.bool_, list, tuple, Size)


class Comparison(Blob):
    """What `==` and `!=` give: a blob whose ops are appended only when it is first used as one.

    Lists and tuples search with `==` and take the truth of the result. That says whether the two sides are the same
    object, so `blob in blobs` works and appends nothing.
    """

    __slots__ = ("_pending",)
    _pending: tuple[Blob, object, bool] | None  # the two sides, and whether it is `==`

    def __bool__(self) -> bool:
        if self._pending is None:
            return super().__bool__()
        left, right, is_equal = self._pending
        return (left is right) == is_equal

    def __repr__(self) -> str:
        if self._pending is None:
            return super().__repr__()
        left, right, is_equal = self._pending
        return f"<Blob {left!r} {'==' if is_equal else '!='} {right!r:.80}>"

    def __getattr__(self, name: str) -> object:
        """Python comes here for a slot that is not set yet."""
        if name not in Blob.__slots__ or self._pending is None:
            raise AttributeError(f"'Blob' object has no attribute {name!r}")
        left, right, is_equal = self._pending
        made = self.net._add("Equal", [left, right])
        if not is_equal:
            made = self.net._add("Not", [made])
        # A net knows its blobs by identity, so this one takes the place of the op's output.
        super().__init__(self.net, made.name, made.type)
        self._op, made._op.outputs, self.net._blobs[made.name] = made._op, (self,), self
        self._pending = None
        return getattr(self, name)


class Op:
    """One op of a net: `type`, `inputs` (`None` where one is absent), `outputs`, `attrs` and `origin`."""

    __slots__ = ("_schema", "_typed", "inputs", "origin", "outputs")

    def __init__(
        self, schema: OpSchema, typed: Typed, inputs: tuple[Any, ...], outputs: tuple[Blob, ...], origin: str
    ) -> None:
        self._schema, self._typed = schema, typed
        self.inputs, self.outputs, self.origin = inputs, outputs, origin

    @property
    def type(self) -> str:
        return self._schema.name

    @property
    def _key(self) -> str:
        """What patterns compare: unlike `type`, it tells a plugin from the built-in op of the same name."""
        return self._schema.key

    @property
    def attrs(self) -> Mapping[str, Any]:
        return self._typed.attrs

    def __repr__(self) -> str:
        inputs = ", ".join("None" if blob is None else blob.name for blob in self.inputs)
        return f"<{', '.join(blob.name for blob in self.outputs)} = {self.type}({inputs})>"


def decided_names(op: Op) -> list[str]:
    """The sizes that have no value until this op has run."""
    values = [size for name in op._schema.decides for size in as_tuple(op.attrs[name])]
    return [str(size) for size in values if isinstance(size, Size)]


def names_of(blob: Blob) -> Iterable[str]:
    """The symbolic sizes in its shape or, for a constant that holds sizes, among its elements."""
    return names_in((blob.shape, blob._held))


def names_needed_by(op: Op) -> set[str]:
    held = [blob._held for blob in op.inputs if blob is not None]
    return {*op._typed.names, *names_in(tuple(held))}.difference(decided_names(op))


def data_inputs(op: Op) -> list[Blob]:
    """The inputs whose values the op reads."""
    if not op._schema.has_shape_only_input:
        return [blob for blob in op.inputs if blob is not None]
    return [blob for operand, blob in op._schema.by_input(op.inputs) if blob is not None and not operand.shape_only]
