"""`Value`: what a rule computes with while it is traced. NumPy's operators and functions on it make nodes."""

import contextvars
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import numpy.typing as npt

from opframe.errors import SchemaError
from opframe.loops import nodes
from opframe.loops.loop import Check
from opframe.loops.nodes import Node
from opframe.loops.primitives import BOOL, COMPARISONS, FLOAT_ONLY, INT64
from opframe.schema.size import Size
from opframe.schema.tensor import HALVES, DType, as_dtype, is_float

if TYPE_CHECKING:
    from opframe.loops.tensors import Tensor

Scalar: TypeAlias = "Value | Size | float | np.generic"
_FLOAT64 = np.dtype(np.float64)


@dataclass
class Trace:
    """What is known about the rule that is being traced."""

    real: DType = _FLOAT64  # the rule's own float
    is_indexed: bool = False  # a pointwise rule is also called on arrays, so it must promote as NumPy does
    checks: list[Check] = field(default_factory=list)


current_trace: contextvars.ContextVar[Trace | None] = contextvars.ContextVar("trace", default=None)
# NumPy's functions, each as a function of values. `functions` fills it.
FUNCTIONS: dict[Callable[..., Any], Callable[..., Any]] = {}


def _trace() -> Trace:
    return current_trace.get() or Trace()


def as_node(scalar: Scalar, dtype: DType | None = None) -> Node:
    """A number with no `dtype` is an int64, or the rule's own float."""
    if isinstance(scalar, Value | Size):
        found = scalar.node if isinstance(scalar, Value) else nodes.size(scalar)
        return found if dtype is None else nodes.cast(found, dtype)
    return nodes.constant(_literal(scalar), dtype or common_dtype([scalar]))


def _literal(scalar: object) -> float:
    if hasattr(scalar, "traced_as"):
        raise SchemaError(f"a rule computes with single elements, but uses the whole {scalar}; index it first")
    if (number := np.asarray(scalar)).ndim or not (number.dtype.kind in "biu" or is_float(number.dtype)):
        what = f"an array of shape {number.shape}" if number.ndim else f"{scalar!r:.80}"
        raise SchemaError(f"a rule works on scalars, but uses {what}; a table of numbers must be an input")
    item: float = number.item()
    return item


def common_dtype(scalars: Sequence[Scalar], compares: bool = False) -> DType:
    """No number widens float32, not even one of NumPy's, such as np.sqrt(2).

    A number that a narrow integer cannot hold makes it int64, or `pixel < 256` would be `pixel < 0`.
    """
    trace = _trace()
    dtypes = [s.dtype if isinstance(s, Value) else INT64 for s in scalars if isinstance(s, Value | Size)]
    literals = [_literal(s) for s in scalars if not isinstance(s, Value | Size)]
    if floats := [dtype for dtype in dtypes if is_float(dtype)]:
        return np.result_type(*(floats if trace.is_indexed else dtypes))
    if any(isinstance(literal, float) for literal in literals):
        return trace.real
    dtype = np.result_type(*dtypes, *literals)
    if dtype.kind in "iu" and dtype.itemsize < 8 and (trace.is_indexed or compares):
        limits = np.iinfo(dtype)
        return dtype if all(limits.min <= literal <= limits.max for literal in literals) else INT64
    return dtype


def float_dtype(scalars: Sequence[Scalar]) -> DType:
    """The dtype in which a function of floats takes these."""
    if (dtype := common_dtype(scalars)).kind == "f":
        return dtype
    return trace.real if (trace := _trace()).is_indexed else _FLOAT64


def require_arithmetic(dtype: DType) -> None:
    if dtype in HALVES:
        raise SchemaError(
            f"a rule cannot compute in {dtype}; with `types: {{T: [float, half]}}` it is given float32 in its place"
        )
    if dtype.kind == "c":
        raise SchemaError(f"a rule cannot compute in {dtype}; it has float32, float64, the integers and bool")


def primitive(op: str, *scalars: Scalar, dtype: DType | None = None) -> "Value":
    """One primitive, on operands that are first brought to one dtype."""
    conditions = [as_node(scalars[0], BOOL)] if op == "Where" else []
    scalars = scalars[len(conditions) :]
    dtype = dtype or (float_dtype(scalars) if op in FLOAT_ONLY else common_dtype(scalars, op in COMPARISONS))
    if op != "Where":
        require_arithmetic(dtype)
    if dtype == BOOL and op in ("Sub", "Neg", "Div", "FloorDiv", "Mod"):
        raise SchemaError("a rule cannot subtract, negate or divide conditions; use ~, or .astype first")
    return Value(nodes.apply(op, *conditions, *(as_node(scalar, dtype) for scalar in scalars)))


def as_index(candidate: object, role: str) -> Node:
    if not isinstance(candidate, Value) or candidate.node.op != "Index":
        raise SchemaError(f"{role} takes indices as of.indices gave them, but is given {candidate!r:.80}")
    return candidate.node


def distinct_indices(candidates: Sequence[object], role: str) -> list[Node]:
    """A tuple among them stands for its items."""
    listed = [item for one in candidates for item in (one if isinstance(one, tuple | list) else [one])]
    indices = [as_index(item, role) for item in listed]
    if len(set(indices)) < len(indices):
        raise SchemaError(f"{role} is given one index twice")
    return indices


class Value(np.lib.mixins.NDArrayOperatorsMixin):
    """A scalar that may depend on indices."""

    __slots__ = ("node",)
    build_tensor: Callable[["Value", Sequence[object]], "Tensor"]  # set by `tensors`, which is built on this class

    def __init__(self, node: Node) -> None:
        self.node = node

    @property
    def dtype(self) -> DType:
        return self.node.dtype

    def astype(self, dtype: npt.DTypeLike) -> "Value":
        """A float becomes an integer by truncation. It saturates, and NaN gives 0."""
        return Value(nodes.cast(self.node, as_dtype(dtype)))

    def _reduced(self, combine: str, role: str, indices: Sequence[object]) -> "Value":
        if not _trace().is_indexed:
            raise SchemaError(f"a pointwise rule cannot use {role}; write an of.indexed rule")
        require_arithmetic(self.dtype)
        bound = distinct_indices(indices, role)
        if not bound and not indices:
            raise SchemaError(f"{role} needs the indices to reduce over, as in v{role}(i, j)")
        value = nodes.cast(self.node, INT64) if self.dtype == BOOL and combine in ("Add", "Mul") else self.node
        if combine != "Mul":
            return Value(nodes.reduce(combine, value, bound))
        for index in reversed(bound):  # the gradient of a product runs along one index
            value = nodes.reduce(combine, value, [index])
        return Value(value)

    def sum(self, *indices: "Value") -> "Value":
        return self._reduced("Add", ".sum", indices)

    def prod(self, *indices: "Value") -> "Value":
        return self._reduced("Mul", ".prod", indices)

    def max(self, *indices: "Value") -> "Value":
        return self._reduced("Max", ".max", indices)

    def min(self, *indices: "Value") -> "Value":
        return self._reduced("Min", ".min", indices)

    def mean(self, *indices: "Value") -> "Value":
        total = self._reduced("Add", ".mean", indices)
        count = nodes.count_of(distinct_indices(indices, ".mean"))
        return primitive("Div", total, count, dtype=float_dtype([total]))

    def _first_at(self, combine: str, role: str, index: "Value") -> "Value":
        last = Value(nodes.size(as_index(index, role).extent - 1))
        is_best = (self == self._reduced(combine, role, [index])) | (self != self)
        return primitive("Where", is_best, index, last).min(index)

    def argmax(self, index: "Value") -> "Value":
        """The first index of the largest value, or of a NaN."""
        return self._first_at("Max", ".argmax", index)

    def argmin(self, index: "Value") -> "Value":
        return self._first_at("Min", ".argmin", index)

    def tensor(self, *axes: "Value | tuple[Value, ...]") -> "Tensor":
        """The tensor of this value with these axes. A tuple of indices is flattened into one."""
        return Value.build_tensor(self, axes)

    def __radd__(self, other: Any) -> Any:
        # Python's sum starts from 0, which would cost an addition.
        is_start = type(other) is int and other == 0 and self.dtype != BOOL and _trace().is_indexed
        return self if is_start else primitive("Add", other, self)

    def __round__(self) -> "Value":
        return primitive("Round", self) if self.dtype.kind == "f" else self

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *scalars: Scalar, **options: Any) -> Any:
        # `x += y` passes out=, and only rebinds the name: a value never changes.
        return _call(ufunc if method == "__call__" else getattr(ufunc, method), scalars, {})

    def __array_function__(self, function: Any, kinds: Any, scalars: Sequence[Scalar], options: dict[str, Any]) -> Any:
        return _call(function, scalars, options)

    def __hash__(self) -> int:
        return hash(self.node)

    def __repr__(self) -> str:
        if (dim := nodes.dim_of(self.node)) is not None:
            return f"the size {dim}"
        return f"an index over {self.node.extent}" if self.node.op == "Index" else f"a value of {self.dtype}"

    def __bool__(self) -> bool:
        raise SchemaError(
            "a rule cannot branch on a value or a size; use np.where(condition, a, b), np.maximum or np.minimum, "
            "and & or | between conditions"
        )

    def __float__(self) -> float:
        raise SchemaError(f"a rule needs NumPy's functions, such as np.sqrt, and not those of math, for {self}")

    def __int__(self) -> int:
        raise SchemaError(f"a rule cannot make a Python number of {self}; use .astype('int64')")

    def __index__(self) -> int:
        raise SchemaError(
            f"{self} is not known while the rule is traced, so Python cannot count to it or look it up in a list; "
            "loop with of.indices, or fix the size in the schema"
        )

    def __getitem__(self, _: object) -> "Value":
        raise SchemaError("a value cannot be indexed; make it a tensor first, as in v.tensor(i, j)[i, j + 1]")

    __iter__ = None


def _call(function: Callable[..., Any], scalars: Sequence[Scalar], options: dict[str, Any]) -> Any:
    if function not in FUNCTIONS:
        name = function.__name__
        if name in ("sum", "mean", "max", "min", "prod", "argmax", "argmin") and _trace().is_indexed:
            raise SchemaError(f"a rule cannot use np.{name}; reduce over an index, as in v.{name}(i)")
        known = ", ".join(sorted(map(operator.attrgetter("__name__"), FUNCTIONS)))
        raise SchemaError(f"a rule cannot use np.{name}; it can use {known}")
    return FUNCTIONS[function](*scalars, **options)
