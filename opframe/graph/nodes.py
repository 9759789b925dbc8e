"""The nodes of a net: blobs, with their operators and methods, and the ops that make them."""

# mypy: disable-error-code="empty-body"

import functools
import math
import operator
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar, cast

import numpy as np
import numpy.typing as npt

from opframe.errors import Error, GraphError, ShapeError
from opframe.graph.protocols import (
    Axes,
    NumpyFunction,
    OptionalDType,
    RefusesArrayAttributes,
    ShapeLike,
    UnsupportedError,
    bound_call,
    name_of,
)
from opframe.graph.state import Param, Stored
from opframe.schema.attributes import Attrs
from opframe.schema.declaration import OpSchema, as_tuple
from opframe.schema.inference import Typed
from opframe.schema.size import Dim, Size, names_in
from opframe.schema.tensor import DType, Shape, TensorType

if TYPE_CHECKING:  # only for the type of the public `blob.net`
    from opframe.graph.net import Net

_Method = TypeVar("_Method", bound=Callable[..., object])

_PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep


def caller_location() -> str:
    """The file and line of the innermost call that is not opframe's own, such as `model.py:41`."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE_FOLDER):
        frame = frame.f_back
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"


def _operate(blob: "Blob", op: str, ufunc: np.ufunc, operands: list[object]) -> "Blob":
    """Append the op behind a Python operator. If it refuses the operands, the ufunc promotes them as NumPy does."""
    try:
        result: Blob = blob.net._add(op, operands)
        return result
    except ShapeError as error:
        refusal = error
    try:
        return blob._call(ufunc, operands)
    except ShapeError:
        if all(isinstance(x, Blob) for x in operands):  # promotion has ruled the dtypes out, so this error says more
            raise
    raise refusal


def _operator(op: str, ufunc: np.ufunc, reflected: bool = False) -> Callable[["Blob", object], "Blob"]:
    def apply(self: "Blob", other: object) -> "Blob":
        return _operate(self, op, ufunc, [other, self] if reflected else [self, other])

    return apply


def _reflected(ufunc: np.ufunc) -> Callable[["Blob", object], "Blob"]:
    return lambda self, other: self._call(ufunc, (other, self))


def _method(function: NumpyFunction) -> Callable[..., "Blob"]:
    def method(self: "Blob", *args: object, **keywords: object) -> "Blob":
        return self._call(function, (self, *args), keywords)

    method.__doc__ = f"`{name_of(function)}` of this blob."
    return method


def _calls(function: NumpyFunction) -> Callable[[_Method], _Method]:
    """Make a method of a bare signature, which is there for editors, type checkers and `help`.

    The method passes on whatever it is given, so an argument that only arrays take is refused with an `of.Error`.
    """

    def decorate(signature: _Method) -> _Method:
        return cast(_Method, functools.wraps(signature, ("__name__", "__qualname__"))(_method(function)))

    return decorate


def _comparison(is_equal: bool) -> Any:
    def compare(self: "Blob", other: object) -> "Blob":
        if not (isinstance(other, _COMPARABLE) or hasattr(other, "__dlpack__")):
            return NotImplemented  # type: ignore[no-any-return]
        comparison = Comparison.__new__(Comparison)
        comparison.net, comparison._sides, comparison._is_pending = self.net, (self, other, is_equal), True
        return comparison

    return compare


class Blob(RefusesArrayAttributes):
    """A tensor of a net: an input, a param, a constant or an op's output.

    Its operators, its methods, indexing and NumPy's functions on it append ops.
    """

    __slots__ = ("_held", "_op", "name", "net", "type")

    def __init__(self, net: "Net", name: str, type: TensorType, held: Param | Stored | Shape | None = None) -> None:
        self.net, self.name, self.type = net, name, type
        self._op: Op | None = None
        self._held = held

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

    def __array__(self, *_: object, **__: object) -> NoReturn:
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

    def _call(
        self, function: NumpyFunction, args: Sequence[object], keywords: Mapping[str, object] | None = None
    ) -> "Blob":
        """Append the ops that one of NumPy's functions stands for. A refused call appends nothing.

        The result is typed as methods and operators need it. A function such as `np.split` gives what NumPy's does.
        """
        call = bound_call(function, args, keywords or {}, self)
        try:
            with self.net._all_or_nothing():
                return cast(Blob, call())
        except (TypeError, ValueError, LookupError, OverflowError) as error:
            if isinstance(error, Error):
                raise
            origin = self.net._origin or caller_location()
            raise ShapeError(f"{name_of(function)}: {error}\n  added at {origin}") from None

    def __array_function__(
        self, function: NumpyFunction, _: object, args: Sequence[object], keywords: dict[str, object]
    ) -> object:
        return self._call(function, args, keywords)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: object, **keywords: object) -> object:
        if method != "__call__":
            return self._call(getattr(ufunc, method), inputs, keywords)
        if keywords or ufunc not in _MIRRORS or not isinstance(left := inputs[0], np.ndarray | np.generic):
            return self._call(ufunc, inputs, keywords)
        # `array + blob` arrives as np.add(array, blob), and a scalar that is compared arrives as an array.
        is_scalar = not _MIRRORS[ufunc].startswith("__r") and left.ndim == 0 and left.dtype.kind in "biuf"
        return getattr(self, _MIRRORS[ufunc])(np.asarray(left)[()] if is_scalar else left)

    def __getitem__(self, key: object) -> "Blob":
        return self._call(operator.getitem, (self, key))

    def __len__(self) -> int:
        if not self.ndim or not isinstance(length := self.shape[0], int):
            raise UnsupportedError(f"len() and iteration need a first axis of a known size, which {self} lacks")
        return length

    def __iter__(self) -> Iterator["Blob"]:
        return map(self.__getitem__, range(len(self)))

    def reshape(self, *shape: ShapeLike, **keywords: object) -> "Blob":
        """`np.reshape` of this blob. The sizes may also be given one by one."""
        return self._call(np.reshape, (self, shape[0] if len(shape) == 1 else shape), keywords)

    def transpose(self, *axes: Axes | None) -> "Blob":
        """`np.transpose` of this blob. The axes may also be given one by one."""
        return self._call(np.transpose, (self, axes[0] if len(axes) == 1 else axes or None))

    @property
    @_calls(np.transpose)
    def T(self) -> "Blob": ...
    @property
    @_calls(np.matrix_transpose)
    def mT(self) -> "Blob": ...
    @_calls(np.astype)
    def astype(self, dtype: npt.DTypeLike, *, copy: bool = True) -> "Blob": ...
    @_calls(np.copy)
    def copy(self, order: str | None = None) -> "Blob": ...
    @_calls(np.ravel)
    def flatten(self, order: str = "C") -> "Blob": ...
    @_calls(np.ravel)
    def ravel(self, order: str = "C") -> "Blob": ...
    @_calls(np.squeeze)
    def squeeze(self, axis: Axes | None = None) -> "Blob": ...
    @_calls(np.swapaxes)
    def swapaxes(self, axis1: int, axis2: int) -> "Blob": ...
    @_calls(np.repeat)
    def repeat(self, repeats: ShapeLike, axis: int | None = None) -> "Blob": ...
    @_calls(np.take)
    def take(self, indices: object, axis: int | None = None, out: None = None) -> "Blob": ...
    @_calls(np.sum)
    def sum(
        self, axis: Axes | None = None, dtype: OptionalDType = None, out: None = None, keepdims: bool = False
    ) -> "Blob": ...
    @_calls(np.prod)
    def prod(
        self, axis: Axes | None = None, dtype: OptionalDType = None, out: None = None, keepdims: bool = False
    ) -> "Blob": ...
    @_calls(np.mean)
    def mean(
        self, axis: Axes | None = None, dtype: OptionalDType = None, out: None = None, keepdims: bool = False
    ) -> "Blob": ...
    @_calls(np.var)
    def var(
        self,
        axis: Axes | None = None,
        dtype: OptionalDType = None,
        out: None = None,
        ddof: float = 0,
        keepdims: bool = False,
    ) -> "Blob": ...
    @_calls(np.std)
    def std(
        self,
        axis: Axes | None = None,
        dtype: OptionalDType = None,
        out: None = None,
        ddof: float = 0,
        keepdims: bool = False,
    ) -> "Blob": ...
    @_calls(np.max)
    def max(self, axis: Axes | None = None, out: None = None, keepdims: bool = False) -> "Blob": ...
    @_calls(np.min)
    def min(self, axis: Axes | None = None, out: None = None, keepdims: bool = False) -> "Blob": ...
    @_calls(np.any)
    def any(self, axis: Axes | None = None, out: None = None, keepdims: bool = False) -> "Blob": ...
    @_calls(np.all)
    def all(self, axis: Axes | None = None, out: None = None, keepdims: bool = False) -> "Blob": ...
    @_calls(np.argmax)
    def argmax(self, axis: int | None = None, out: None = None, *, keepdims: bool = False) -> "Blob": ...
    @_calls(np.argmin)
    def argmin(self, axis: int | None = None, out: None = None, *, keepdims: bool = False) -> "Blob": ...
    @_calls(np.argsort)
    def argsort(self, axis: int | None = -1, kind: str | None = None, *, stable: bool | None = None) -> "Blob": ...
    @_calls(np.cumsum)
    def cumsum(self, axis: int | None = None, dtype: OptionalDType = None, out: None = None) -> "Blob": ...
    @_calls(np.cumprod)
    def cumprod(self, axis: int | None = None, dtype: OptionalDType = None, out: None = None) -> "Blob": ...
    @_calls(np.clip)
    def clip(self, min: object = None, max: object = None, out: None = None) -> "Blob": ...
    @_calls(np.round)
    def round(self, decimals: int = 0, out: None = None) -> "Blob": ...
    @_calls(np.dot)
    def dot(self, b: object, out: None = None) -> "Blob": ...

    def __neg__(self) -> "Blob":
        negated: Blob = self.net._add("Neg", [self])
        return negated

    def __divmod__(self, other: object) -> tuple["Blob", "Blob"]:
        return cast(tuple[Blob, Blob], self._call(np.divmod, (self, other)))

    def __rdivmod__(self, other: object) -> tuple["Blob", "Blob"]:
        return cast(tuple[Blob, Blob], self._call(np.divmod, (other, self)))

    def __abs__(self) -> "Blob":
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
# For each ufunc of an operator, the method that a blob on the right answers with.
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

    __slots__ = ("_is_pending", "_sides")
    _sides: tuple[Blob, object, bool]  # the left, the right, and whether it is `==`
    _is_pending: bool  # whether its ops are yet to be appended

    def __bool__(self) -> bool:
        left, right, is_equal = self._sides
        return (left is right) == is_equal if self._is_pending else super().__bool__()

    def __repr__(self) -> str:
        if not self._is_pending:
            return super().__repr__()
        left, right, is_equal = self._sides
        return f"<Blob {left!r} {'==' if is_equal else '!='} {right!r:.80}>"

    def __getattr__(self, name: str) -> object:
        """Append the ops on first use. Python comes here because a pending comparison's slots are not set."""
        if name not in Blob.__slots__ or not self._is_pending:
            return object.__getattribute__(self, name)  # which raises the error that led here
        left, right, is_equal = self._sides
        made = _operate(left, "Equal", np.equal, [left, right])
        if not is_equal:
            made = self.net._add("Not", [made])
        # A net knows its blobs by identity, so this one takes the place of the op's output.
        super().__init__(self.net, made.name, made.type)
        assert made._op is not None
        self._op, made._op.outputs, self.net._blobs[made.name] = made._op, (self,), self
        self._is_pending = False
        return getattr(self, name)

    def _take_back(self) -> Blob:
        """Become pending again, and give the plain blob that is now the op's output.

        Its ops have left the net with the body or the refused call that first used it, but the user may use it again.
        """
        plain = Blob(self.net, self.name, self.type)
        assert self._op is not None
        plain._op, self._op.outputs = self._op, (plain,)
        del self.name, self.type, self._op, self._held
        self._is_pending = True
        return plain


def blobs_in(values: Iterable[object]) -> Iterator[Blob]:
    """The blobs among these values, and in the lists and tuples among them."""
    for value in values:
        if isinstance(value, Blob):
            yield value
        elif isinstance(value, list | tuple):
            yield from blobs_in(value)


def listed(wanted: Blob | str | Iterable[Blob | str]) -> list[Blob | str]:
    """A user's blobs or names as a list, also if there is just one. The caller checks each item."""
    return [wanted] if isinstance(wanted, Blob | str) or not isinstance(wanted, Iterable) else list(wanted)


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
        return self._schema.key

    @property
    def attrs(self) -> Attrs:
        return self._typed.attrs

    def __repr__(self) -> str:
        inputs = ", ".join("None" if blob is None else blob.name for blob in self.inputs)
        return f"<{', '.join(blob.name for blob in self.outputs)} = {self.type}({inputs})>"


def decided_names(op: Op) -> list[str]:
    """The names of the sizes that have no value until this op has run."""
    values = [size for name in op._schema.decides for size in as_tuple(op.attrs[name])]
    return [str(size) for size in values if isinstance(size, Size)]


def names_of(blob: Blob) -> Iterable[str]:
    """The names of the sizes in a blob's shape and, for a constant that holds sizes, among its elements."""
    return names_in((blob.shape, blob._held))


def names_needed_by(op: Op) -> set[str]:
    """The names of the sizes that must have values before this op can run."""
    held = [blob._held for blob in op.inputs if blob is not None]
    return {*op._typed.names, *names_in(tuple(held))}.difference(decided_names(op))


def data_inputs(op: Op) -> list[Blob]:
    """The inputs whose values the op reads."""
    if not op._schema.has_shape_only_input:
        return [blob for blob in op.inputs if blob is not None]
    return [blob for operand, blob in op._schema.by_input(op.inputs) if blob is not None and not operand.shape_only]
