"""`Value`, the scalar that a rule computes with while it is traced. Each operation on it makes a node."""

import contextvars
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NoReturn, TypeAlias

import numpy as np
import numpy.typing as npt

from opframe.errors import SchemaError
from opframe.loops import nodes
from opframe.loops.loop import Check
from opframe.loops.nodes import Node
from opframe.loops.primitives import BOOL, COMPARISONS, FLOAT_ONLY, INT64
from opframe.schema.declaration import as_tuple
from opframe.schema.size import Size
from opframe.schema.tensor import HALVES, DType, as_dtype, is_float

if TYPE_CHECKING:
    from opframe.loops.tensors import Tensor

Scalar: TypeAlias = "Value | Size | float | np.generic"
_FLOAT64 = np.dtype(np.float64)
REDUCTIONS = ("sum", "mean", "max", "min", "prod", "argmax", "argmin")


@dataclass
class Trace:
    """What is known about the rule that is being traced."""

    real: DType = _FLOAT64  # the dtype of `i / 2` and of `i * 0.5`, where no operand is a float
    is_indexed: bool = False  # a pointwise rule is also called on arrays, so it must promote as NumPy does
    checks: list[Check] = field(default_factory=list)


current_trace: contextvars.ContextVar[Trace | None] = contextvars.ContextVar("trace", default=None)
# For each NumPy function that a rule may use, its version for traced values. The module `functions` fills it.
FUNCTIONS: dict[Callable[..., object], Callable[..., object]] = {}


def _trace() -> Trace:
    return current_trace.get() or Trace()


def as_node(scalar: Scalar, dtype: DType | None = None) -> Node:
    """The node of a value, a size or a number. Without `dtype`, a Python int is int64 and a float is `Trace.real`."""
    if isinstance(scalar, Value | Size):
        found = scalar.node if isinstance(scalar, Value) else nodes.size(scalar)
        return found if dtype is None else nodes.cast(found, dtype)
    return nodes.constant(_literal(scalar), dtype or common_dtype([scalar]))


def _literal(scalar: object) -> float:
    """The Python number that an operand stands for. Anything else is refused, with a guess at what was meant."""
    if hasattr(scalar, "traced_as"):
        raise SchemaError(f"a rule computes with single elements, but uses the whole {scalar}; index it first")
    if isinstance(scalar, tuple | list) and any(isinstance(item, Value) for item in scalar):
        raise SchemaError(
            f"a rule works on scalars, but uses {scalar!r:.80}; unpack it first, as in (i,) = of.indices(n)"
        )
    if type(scalar) is int:  # which may be too large for any of NumPy's integers
        return scalar
    if (number := np.asarray(scalar)).ndim:
        raise SchemaError(
            f"a rule works on scalars, but uses an array of shape {number.shape}; a table of numbers must be an input"
        )
    if not (number.dtype.kind in "biu" or is_float(number.dtype)):
        raise SchemaError(f"a rule computes with values, sizes and real numbers, but uses {scalar!r:.80}")
    item: float = number.item()
    return item


def common_dtype(scalars: Sequence[Scalar], compares: bool = False) -> DType:
    """The dtype to which the operands of a primitive are converted. `compares` says that it is a comparison.

    float32 value, np.float64(2)   float32: no literal widens a float, not even one of NumPy's
    float32 value, int64 value     float32 in an indexed rule, and float64 in a pointwise one, as in NumPy
    int64 value, 0.5               `Trace.real`
    uint8 value, 256               int64, or else `pixel < 256` would mean `pixel < 0`
    """
    trace = _trace()
    dtypes = [s.dtype if isinstance(s, Value) else INT64 for s in scalars if isinstance(s, Value | Size)]
    literals = [_literal(s) for s in scalars if not isinstance(s, Value | Size)]
    if floats := [dtype for dtype in dtypes if is_float(dtype)]:
        return np.result_type(*(floats if trace.is_indexed else dtypes))
    if any(isinstance(literal, float) for literal in literals):
        return trace.real
    if any(not -(2**63) <= literal < 2**64 for literal in literals):
        raise SchemaError("a rule uses an integer that does not fit 64 bits; write it as a float")
    dtype = np.result_type(*dtypes, *literals)
    if dtype.kind in "iu" and (trace.is_indexed or compares) and _misfits(literals, dtype):
        dtype = INT64 if dtype.itemsize < 8 else dtype
        if compares and (misfits := _misfits(literals, dtype)):  # in arithmetic it wraps, as a hash wants
            raise SchemaError(f"a rule compares {dtype} with {misfits[0]}, which that dtype cannot hold")
    return dtype


def _misfits(literals: Sequence[float], dtype: DType) -> list[float]:
    limits = np.iinfo(dtype)
    return [literal for literal in literals if not limits.min <= literal <= limits.max]


def float_dtype(scalars: Sequence[Scalar]) -> DType:
    """The dtype in which a function of floats, such as `exp` or `/`, takes these operands."""
    if (dtype := common_dtype(scalars)).kind == "f":
        return dtype
    return trace.real if (trace := _trace()).is_indexed else _FLOAT64


def require_arithmetic(dtype: DType) -> None:
    """Refuse the dtypes that a rule may only move or cast: the 16-bit floats and the complex numbers."""
    if dtype in HALVES:
        raise SchemaError(
            f"a rule cannot compute in {dtype}; with `types: {{T: [float, half]}}` it is given float32 in its place"
        )
    if dtype.kind == "c":
        raise SchemaError(f"a rule cannot compute in {dtype}; it has float32, float64, the integers and bool")


def primitive(op: str, *scalars: Scalar, dtype: DType | None = None) -> "Value":
    """Apply a primitive, after converting its operands to one dtype. That is `dtype` if it is given."""
    conditions = [as_node(scalars[0], BOOL)] if op == "Where" else []
    scalars = scalars[len(conditions) :]
    dtype = dtype or (float_dtype(scalars) if op in FLOAT_ONLY else common_dtype(scalars, op in COMPARISONS))
    if op != "Where":
        require_arithmetic(dtype)
    if dtype == BOOL and op in ("Sub", "Neg", "Div", "FloorDiv", "Mod"):
        raise SchemaError("a rule cannot subtract, negate or divide conditions; use ~, or .astype first")
    return Value(nodes.apply(op, *conditions, *(as_node(scalar, dtype) for scalar in scalars)))


def as_index(candidate: object, role: str) -> Node:
    """The node of an index. `role` names the caller for the error, as in ".sum"."""
    if not isinstance(candidate, Value) or candidate.node.op != "Index":
        raise SchemaError(f"{role} takes indices as of.indices gave them, but is given {candidate!r:.80}")
    return candidate.node


def distinct_indices(candidates: Sequence[object], role: str) -> list[Node]:
    """The nodes of some indices, none of which may repeat. A tuple among the candidates stands for its items."""
    listed = [item for one in candidates for item in (one if isinstance(one, tuple | list) else [one])]
    indices = [as_index(item, role) for item in listed]
    if len(set(indices)) < len(indices):
        raise SchemaError(f"{role} is given one index twice")
    return indices


class Value(np.lib.mixins.NDArrayOperatorsMixin):
    """A scalar that may depend on indices, such as `X[i, j] * 2`. It stands for all its points at once."""

    __slots__ = ("node",)
    build_tensor: Callable[["Value", Sequence[object]], "Tensor"]  # set by `tensors`, which imports this module

    def __init__(self, node: Node) -> None:
        self.node = node

    @property
    def dtype(self) -> DType:
        return self.node.dtype

    def astype(self, dtype: npt.DTypeLike) -> "Value":
        """Convert to another dtype. A float becomes an integer by truncation; that saturates, and NaN gives 0."""
        if (target := as_dtype(dtype)).kind == "c" != self.dtype.kind:
            require_arithmetic(target)
        return Value(nodes.cast(self.node, target))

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
        """The lowest index at which this value equals its extreme or is NaN. It takes two reductions."""
        last = Value(nodes.size(as_index(index, role).extent - 1))
        is_best = (self == self._reduced(combine, role, [index])) | (self != self)
        return primitive("Where", is_best, index, last).min(index)

    def argmax(self, index: "Value") -> "Value":
        """The first index of the largest value, or of a NaN."""
        return self._first_at("Max", ".argmax", index)

    def argmin(self, index: "Value") -> "Value":
        return self._first_at("Min", ".argmin", index)

    def tensor(self, *axes: "Value | tuple[Value, ...]") -> "Tensor":
        """The tensor that holds this value at each point of these axes. A tuple of indices is flattened into one axis.

        X[i, j].tensor(j, i)     the transpose of X
        X[i, j].tensor((i, j))   X as a vector
        """
        return Value.build_tensor(self, axes)

    def __radd__(self, other: Scalar) -> "Value":
        # Python's sum starts from 0, which would cost an addition.
        is_start = type(other) is int and other == 0 and self.dtype != BOOL and _trace().is_indexed
        return self if is_start else primitive("Add", other, self)

    def __round__(self, ndigits: int = 0) -> object:
        return _call(np.round, [self], {"decimals": ndigits})

    def __array_ufunc__(
        self,
        ufunc: np.ufunc,
        method: str,
        *scalars: Scalar,
        out: Sequence[Scalar] = (),
        where: Scalar = True,
        dtype: npt.DTypeLike | None = None,
        **_: object,
    ) -> object:
        """Trace a ufunc. An explicit `out=` is the one thing that changes a `Value`, as it would change an array."""
        if method != "__call__":
            raise SchemaError(f"a rule cannot use np.{ufunc.__name__}.{method}")
        if dtype is not None and as_dtype(dtype) != BOOL:  # bool is the dtype of a test's result, not of its operands
            scalars = tuple(Value(as_node(scalar, as_dtype(dtype))) for scalar in scalars)
        results = as_tuple(_call(ufunc, scalars, {}))
        if where is not True:
            if not out:
                raise SchemaError(f"np.{ufunc.__name__} with where= needs out=; or write np.where(condition, a, b)")
            results = tuple(primitive("Where", where, new, old) for new, old in zip(results, out))
        for result, target in zip(results, out):
            if isinstance(target, Value):
                target.node = as_node(result)
        return results if ufunc.nout > 1 else results[0]

    def __array_function__(
        self, function: Callable[..., object], _: object, scalars: Sequence[Scalar], options: Mapping[str, object]
    ) -> object:
        return _call(function, scalars, options)

    def _missing(self, name: str) -> NoReturn:
        hint = f"; write np.{name}(v)" if any(function.__name__ == name for function in FUNCTIONS) else ""
        raise AttributeError(
            f"a value is a scalar with dtype, astype, tensor, {', '.join(REDUCTIONS)}, and has no {name}{hint}"
        )

    if not TYPE_CHECKING:  # which would then accept any attribute
        __getattr__ = _missing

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


# `x += y` only rebinds the name, as for a number. NumPy's mixin would pass `out=x`, and change every alias of `x`.
for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lshift", "rshift", "and", "or", "xor"):
    setattr(Value, f"__i{_name}__", getattr(Value, f"__{_name}__"))


def _call(function: Callable[..., object], scalars: Sequence[Scalar], options: Mapping[str, object]) -> object:
    if function not in FUNCTIONS:
        name = function.__name__
        if name in REDUCTIONS and _trace().is_indexed:
            raise SchemaError(f"a rule cannot use np.{name}; reduce over an index, as in v.{name}(i)")
        if name in ("dot", "matmul", "einsum") and _trace().is_indexed:
            raise SchemaError(f"a rule cannot use np.{name}; multiply and sum, as in (A[i, k] * B[k, j]).sum(k)")
        known = ", ".join(sorted(function.__name__ for function in FUNCTIONS))
        raise SchemaError(f"a rule cannot use np.{name}; it can use {known}")
    return FUNCTIONS[function](*scalars, **options)
