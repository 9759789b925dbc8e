"""Blobs, and the records of the ops that make them."""

import math
import operator
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from opframe.errors import Error, GraphError, ShapeError
from opframe.graph.protocols import Function, OnlyArraysHave, UnsupportedError, bound, name_of
from opframe.graph.state import Param, Stored
from opframe.schema.declaration import OpSchema, as_tuple
from opframe.schema.inference import Typed
from opframe.schema.size import Dim, Size, names_in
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


def _operate(blob: "Blob", op: str, ufunc: np.ufunc, operands: list[Any]) -> Any:
    """An operator is its op wherever the op takes the operands as they are. Other dtypes are promoted as in NumPy."""
    try:
        return blob.net._add(op, operands)
    except ShapeError as error:
        refusal = error
    try:
        return blob._call(ufunc, operands)
    except ShapeError:
        if all(isinstance(x, Blob) for x in operands):  # the fault is not that their dtypes differ
            raise
    raise refusal


def _operator(op: str, ufunc: np.ufunc, reflected: bool = False) -> Any:
    def apply(self: "Blob", other: Any) -> Any:
        return _operate(self, op, ufunc, [other, self] if reflected else [self, other])

    return apply


def _reflected(ufunc: np.ufunc) -> Callable[["Blob", Any], Any]:
    return lambda self, other: self._call(ufunc, (other, self))


def _method(function: Function) -> Callable[..., Any]:
    def method(self: "Blob", *args: Any, **keywords: Any) -> Any:
        return self._call(function, (self, *args), keywords)

    method.__doc__ = f"`{name_of(function)}` of this blob."
    return method


def _methods(*functions: Function) -> list[Callable[..., Any]]:
    return [*map(_method, functions)]


def _comparison(is_equal: bool) -> Any:
    def compare(self: "Blob", other: object) -> "Blob":
        if not (isinstance(other, _COMPARABLE) or hasattr(other, "__dlpack__")):
            return NotImplemented  # type: ignore[no-any-return]
        comparison = Comparison.__new__(Comparison)
        comparison.net, comparison._pending = self.net, (self, other, is_equal)
        return comparison

    return compare


class Blob(OnlyArraysHave):
    """A tensor of a net: an input, a param, a constant or an op's output.

    Its operators, its methods, indexing and NumPy's functions on it append ops.
    """

    __slots__ = ("_held", "_op", "name", "net", "type")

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

    @property
    def size(self) -> Dim:
        return math.prod(self.type.shape)

    def __repr__(self) -> str:
        return f"<Blob {self.name!r} {self.type}>"

    def __bool__(self) -> bool:
        raise GraphError(f"{self} has no value until its net runs; to choose by a condition, use ops.Where")

    def __array__(self, *_: Any, **__: Any) -> Any:
        raise GraphError(
            f"{self} has no value until its net runs, so np.asarray cannot make an array of it; make it an output and "
            "call of.compile(net)"
        )

    def __float__(self) -> NoReturn:
        raise UnsupportedError(f"{self} has no value until its net runs, so float() and int() cannot take it")

    def __contains__(self, _: object) -> NoReturn:
        raise UnsupportedError(f"{self} has no value until its net runs, so `in` cannot search it; use (x == y).any()")

    def __setitem__(self, *_: object) -> NoReturn:
        raise UnsupportedError(f"{self} never changes, so it has no item assignment; use np.where or ops.ScatterND")

    __int__, __delitem__ = __float__, __setitem__

    def _call(self, function: Function, args: Sequence[Any], keywords: Mapping[str, Any] | None = None) -> Any:
        """Append what one of NumPy's functions stands for, or nothing if it is refused."""
        call = bound(function, args, keywords or {}, self)
        pending = _pending_in([*args, *(keywords or {}).values()])
        try:
            with self.net._all_or_nothing():
                return call()
        except Exception as error:
            for comparison, sides in pending:
                comparison._defer(sides)
            if isinstance(error, Error) or not isinstance(error, TypeError | ValueError | LookupError | OverflowError):
                raise
            origin = self.net._origin or caller_location()
            raise ShapeError(f"{name_of(function)}: {error}\n  added at {origin}") from None

    def __array_function__(self, function: Function, _: object, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
        return self._call(function, args, keywords)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        if method != "__call__":
            return self._call(getattr(ufunc, method), inputs, keywords)
        if keywords or ufunc not in _MIRRORS or not isinstance(left := inputs[0], np.ndarray | np.generic):
            return self._call(ufunc, inputs, keywords)
        # `array + blob` arrives as np.add(array, blob), and a scalar that is compared arrives as an array.
        is_scalar = not _MIRRORS[ufunc].startswith("__r") and left.ndim == 0 and left.dtype.kind in "biuf"
        return getattr(self, _MIRRORS[ufunc])(np.asarray(left)[()] if is_scalar else left)

    def __getitem__(self, key: Any) -> "Blob":
        item: Blob = self._call(operator.getitem, (self, key))
        return item

    def __len__(self) -> int:
        if not self.ndim or not isinstance(length := self.shape[0], int):
            raise UnsupportedError(f"len() and iteration need a first axis of a known size, which {self} lacks")
        return length

    def __iter__(self) -> Iterator["Blob"]:
        return map(self.__getitem__, range(len(self)))

    def reshape(self, *shape: Any, **keywords: Any) -> Any:
        """`np.reshape` of this blob. The sizes may also be given one by one."""
        return self._call(np.reshape, (self, shape[0] if len(shape) == 1 else shape), keywords)

    def transpose(self, *axes: Any) -> Any:
        """`np.transpose` of this blob. The axes may also be given one by one."""
        return self._call(np.transpose, (self, axes[0] if len(axes) == 1 else axes or None))

    T, mT = property(_method(np.transpose)), property(_method(np.matrix_transpose))
    astype, copy, squeeze, swapaxes = _methods(np.astype, np.copy, np.squeeze, np.swapaxes)
    flatten, ravel, repeat, take = _methods(np.ravel, np.ravel, np.repeat, np.take)
    sum, prod, mean, var, std, max, min = _methods(np.sum, np.prod, np.mean, np.var, np.std, np.max, np.min)
    any, all, argmax, argmin, argsort = _methods(np.any, np.all, np.argmax, np.argmin, np.argsort)
    cumsum, cumprod, clip, round, dot = _methods(np.cumsum, np.cumprod, np.clip, np.round, np.dot)

    def __neg__(self) -> Any:
        return self.net._add("Neg", [self])

    def __abs__(self) -> Any:
        return _operate(self, "Abs", np.absolute, [self])

    __pos__, __invert__ = _method(np.positive), _method(np.invert)
    __add__, __radd__ = _operator("Add", np.add), _operator("Add", np.add, True)
    __sub__, __rsub__ = _operator("Sub", np.subtract), _operator("Sub", np.subtract, True)
    __mul__, __rmul__ = _operator("Mul", np.multiply), _operator("Mul", np.multiply, True)
    __truediv__, __rtruediv__ = _operator("Div", np.divide), _operator("Div", np.divide, True)
    __pow__, __rpow__ = _operator("Pow", np.power), _operator("Pow", np.power, True)
    __matmul__, __rmatmul__ = _operator("MatMul", np.matmul), _operator("MatMul", np.matmul, True)
    __floordiv__, __rfloordiv__ = _method(np.floor_divide), _reflected(np.floor_divide)
    __mod__, __rmod__ = _method(np.remainder), _reflected(np.remainder)
    __divmod__, __rdivmod__ = _method(np.divmod), _reflected(np.divmod)
    __and__, __rand__ = _method(np.bitwise_and), _reflected(np.bitwise_and)
    __or__, __ror__ = _method(np.bitwise_or), _reflected(np.bitwise_or)
    __xor__, __rxor__ = _method(np.bitwise_xor), _reflected(np.bitwise_xor)
    __lshift__, __rlshift__ = _method(np.left_shift), _reflected(np.left_shift)
    __rshift__, __rrshift__ = _method(np.right_shift), _reflected(np.right_shift)
    __lt__, __gt__ = _operator("Less", np.less), _operator("Less", np.less, True)
    __le__, __ge__ = _operator("LessOrEqual", np.less_equal), _operator("LessOrEqual", np.less_equal, True)
    __eq__, __ne__ = _comparison(is_equal=True), _comparison(is_equal=False)
    __hash__ = object.__hash__


_COMPARABLE = (Blob, int, float, complex, np.number, np.bool_, list, tuple, Size)
_MIRRORS: dict[np.ufunc, str] = {
    np.add: "__radd__", np.subtract: "__rsub__", np.multiply: "__rmul__", np.divide: "__rtruediv__",
    np.power: "__rpow__", np.matmul: "__rmatmul__", np.less: "__gt__", np.less_equal: "__ge__", np.greater: "__lt__",
    np.greater_equal: "__le__", np.equal: "__eq__", np.not_equal: "__ne__",
}  # fmt: skip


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

    def _defer(self, sides: tuple[Blob, object, bool]) -> None:
        """The call that first used it was refused, and has taken its ops back."""
        if self._pending is None:
            del self.name, self.type, self._op, self._held
            self._pending = sides

    def __getattr__(self, name: str) -> object:
        """Python comes here for a slot that is not set yet."""
        if name not in Blob.__slots__ or self._pending is None:
            return object.__getattribute__(self, name)  # which raises the error that led here
        left, right, is_equal = self._pending
        made = _operate(left, "Equal", np.equal, [left, right])
        if not is_equal:
            made = self.net._add("Not", [made])
        # A net knows its blobs by identity, so this one takes the place of the op's output.
        super().__init__(self.net, made.name, made.type)
        self._op, made._op.outputs, self.net._blobs[made.name] = made._op, (self,), self
        self._pending = None
        return getattr(self, name)


def blobs_in(values: Iterable[object]) -> Iterator[Blob]:
    """Also those in lists and tuples."""
    for value in values:
        if isinstance(value, Blob):
            yield value
        elif isinstance(value, list | tuple):
            yield from blobs_in(value)


def _pending_in(values: Iterable[object]) -> list[tuple[Comparison, tuple[Blob, object, bool]]]:
    found = [(x, x._pending) for x in blobs_in(values) if isinstance(x, Comparison) and x._pending]
    return found + [inner for _, sides in found for inner in _pending_in(sides)]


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
