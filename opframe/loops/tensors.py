"""What an indexed rule is written with: tensors, `of.indices`, `of.scatter` and `of.scan`."""

import numbers
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import FrameType
from typing import Any, NoReturn

import numpy as np

from opframe.errors import SchemaError, suggestion
from opframe.loops import nodes, places, rewriting
from opframe.loops.loop import Check
from opframe.loops.nodes import Node
from opframe.loops.primitives import BOOL, INT64
from opframe.loops.values import (
    REDUCTIONS,
    Scalar,
    Trace,
    Value,
    as_index,
    as_node,
    current_trace,
    distinct_indices,
    primitive,
    require_arithmetic,
)
from opframe.schema.size import Dim, Size
from opframe.schema.tensor import HIGHEST_RANK, DType, Shape

_FOLDER = os.path.dirname(__file__)
_COMBINES = {"sum": "Add", "max": "Max", "min": "Min"}


def is_authors(filename: str) -> bool:
    """Whether a file can hold a rule's own code. The tracer and NumPy are on the stack too, but never to blame."""
    return os.path.dirname(filename) != _FOLDER and f"{os.sep}numpy{os.sep}" not in filename


def _author_frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if is_authors(frame.f_code.co_filename):
            yield frame
        frame = frame.f_back


def _names_of(indices: Iterable[Node]) -> str:
    """The names of the rule's own variables that hold these indices, for an error message."""
    variables = [pair for frame in _author_frames() for pair in frame.f_locals.items() if type(pair[1]) is Value]
    named = {value.node: name for name, value in reversed(variables)}
    return ", ".join(named.get(index, f"one over {index.extent}") for index in nodes.in_order(indices))


def _indexed_trace(role: str) -> Trace:
    if (trace := current_trace.get()) is None or not trace.is_indexed:
        raise SchemaError(f"{role} works only inside a rule of of.indexed")
    return trace


def traced_size(dim: Dim) -> "int | Value":
    """A size as a rule sees it: an int if it is fixed, and a `Value` if it is symbolic."""
    return Value(nodes.size(dim)) if isinstance(dim, Size) else dim


def size_of(given: object, role: str = "a rule") -> Dim:
    """The inverse of `traced_size`."""
    dim = nodes.dim_of(given.node) if isinstance(given, Value) else given
    if isinstance(dim, tuple | list):
        raise SchemaError(f"{role} takes sizes one by one, but is given {given!r:.80}; unpack them, as in *X.shape")
    if not isinstance(dim, Size | numbers.Integral):
        raise SchemaError(
            f"{role} takes sizes, which come from shapes, integer attributes and + - * // % on them, "
            f"but is given {given!r:.80}"
        )
    return dim if isinstance(dim, Size) else int(dim)


def _as_places(given: object, shape: Shape, what: str) -> list[Node]:
    """The nodes of a subscript, as one int64 place for each axis. `what` names the tensor in errors."""
    listed: list[Any] = list(given) if isinstance(given, tuple | list) else [given]
    if any(item is None or item is ... or isinstance(item, slice) for item in listed):
        raise SchemaError(f"{what} is indexed by one integer for each axis; a rule has no slices, None or ...")
    if len(listed) != len(shape):
        raise SchemaError(f"{what} has {len(shape)} axes, but is given {len(listed)} places")
    found = [as_node(item) for item in listed]
    for axis, place in enumerate(found):
        if place.dtype.kind not in "iu":
            raise SchemaError(
                f"{what} needs an integer on axis {axis}, but is given {place.dtype}; use .astype('int64')"
            )
    return [nodes.cast(place, INT64) for place in found]


def _guards(at: Sequence[Node], shape: Shape, access: str | None) -> list[bool]:
    """For each place, whether the kernel must test that it lies inside the shape.

    `access` is `None` where a place may lie outside, as in a padded read. Otherwise it words the error, with `#` for
    the axis, and each doubtful place adds a `Check` to the trace. With `i` running over the whole of X:

        X[i]               surely inside, so it needs nothing
        X[i + 1]           a check on the sizes before the kernel runs, and so no guard
        X[ids[i]]          a check on the data, and a guard as well, so that the kernel is safe on its own
        X.padded()[i + 1]  a guard and no check
    """
    doubtful = [not places.is_surely_inside(place, size) for place, size in zip(at, shape)]
    if access is None:
        return doubtful
    forms, frame = [places.linear(place) for place in at], next(_author_frames())
    # `X[k - k]` is read outside the loop over `k`, so it must be checked even if that loop is empty.
    indices = nodes.in_order({index for form in forms for term in form.terms for index in term.free})
    location = f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
    _indexed_trace("indexing").checks += [
        Check(place, nodes.size(size), indices, access.replace("#", str(axis), 1), location)
        for axis, (place, size) in enumerate(zip(at, shape))
        if doubtful[axis]
    ]
    return [doubt and not form.is_affine for doubt, form in zip(doubtful, forms)]


class Tensor:
    """An input of a rule, or what `.tensor` or `of.scatter` made. Indexing it gives a value."""

    __array_ufunc__ = None

    def __init__(
        self, node: Node, name: str = "a tensor", padding: "Scalar | None" = None, has_data: bool = True
    ) -> None:
        self.traced_as, self._name, self._padding, self._has_data = node, name, padding, has_data

    @property
    def shape(self) -> "tuple[int | Value, ...]":
        return tuple(map(traced_size, self.traced_as.shape))

    @property
    def ndim(self) -> int:
        return len(self.traced_as.shape)

    @property
    def dtype(self) -> DType:
        return self.traced_as.dtype

    def padded(self, value: Scalar = 0) -> "Tensor":
        """The same tensor, with `value` at every place outside it."""
        if self.dtype == BOOL and isinstance(value, int) and value in (0, 1):
            value = bool(value)  # so that a padded mask is still bool
        return Tensor(self.traced_as, self._name, value, self._has_data)

    def __getitem__(self, given: object) -> Value:
        if not self._has_data:
            raise SchemaError(f"{self._name} is shape_only, so its elements cannot be read")
        tensor, is_padded = self.traced_as, self._padding is not None
        at = _as_places(given, tensor.shape, self._name)
        guards = _guards(at, tensor.shape, None if is_padded else f"reads axis # of {self._name}")
        found = Value(nodes.read(tensor, at, guards))
        if self._padding is None:
            return found
        padded = primitive("Where", Value(nodes.inside(at, tensor.shape, guards)), found, self._padding)
        is_zero = as_node(self._padding, padded.dtype) is nodes.constant(0, padded.dtype)
        return found.astype(padded.dtype) if is_zero else padded

    def __setitem__(self, *_: object) -> None:
        raise SchemaError("a rule cannot assign to a tensor; return v.tensor(...), or use of.scatter")

    def refuse(self, *_: object, **__: object) -> NoReturn:
        """Stand in for each operator and reduction, which a rule must apply to elements."""
        raise SchemaError(f"a rule computes with single elements, but uses the whole {self}; index it first")

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = refuse
    __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = __pow__ = __rpow__ = __matmul__ = __rmatmul__ = refuse
    __and__ = __rand__ = __or__ = __ror__ = __xor__ = __rxor__ = __lshift__ = __rlshift__ = refuse
    __rshift__ = __rrshift__ = __neg__ = __abs__ = __invert__ = __round__ = __float__ = __int__ = refuse
    __lt__ = __le__ = __gt__ = __ge__ = __iter__ = __array__ = refuse

    def __eq__(self, other: object) -> bool:
        # By default `ids == 0` would be a plain False, and np.where would silently take one branch everywhere.
        if isinstance(other, Value | numbers.Number | np.generic) or (isinstance(other, Tensor) and other is not self):
            self.refuse()
        return other is self

    __hash__ = object.__hash__

    def __bool__(self) -> bool:
        raise SchemaError(f"a rule cannot branch on the {self}; test for an absent input with `is None`")

    def __getattr__(self, name: str) -> NoReturn:
        if name in (*REDUCTIONS, "astype", "tensor"):
            self.refuse()
        raise AttributeError(f"a tensor of a rule has shape, ndim, dtype and padded, but no {name}")

    def __len__(self) -> int:
        raise SchemaError(f"len() would need a Python number; use .shape[0] of the {self}")

    def __repr__(self) -> str:
        name = "" if self._name == "a tensor" else f" {self._name}"
        return f"tensor{name} {self.dtype}{list(self.traced_as.shape)}"


def _refuse_state(values: Iterable[Node], role: str) -> None:
    """A tensor is computed whole, so it cannot be made of a value that exists for only one step of a scan."""
    if any(value.open_scans for value in values):
        raise SchemaError(f"inside the step of a scan, {role} cannot take a value that depends on the state")


def tensor_of(value: Value, axes: Sequence[object]) -> Tensor:
    """The body of `Value.tensor`."""
    _indexed_trace(".tensor")
    _refuse_state([value.node], ".tensor")
    if left := value.node.free - set(distinct_indices(axes, ".tensor")):
        raise SchemaError(
            f"the value given to .tensor also depends on the index {_names_of(left)}, which is left over; "
            "list it as an axis, or reduce over it"
        )
    if len(axes) > HIGHEST_RANK:
        raise SchemaError(f"a rank of {len(axes)} is past the limit of {HIGHEST_RANK}")
    return Tensor(nodes.build(value.node, [distinct_indices([axis], ".tensor") for axis in axes]))


Value.build_tensor = tensor_of


def indices(*sizes: "int | Size | Value") -> tuple[Value, ...]:
    """An index for each size: an int64 value that runs over `range(size)`. The result is always a tuple.

    i, j = of.indices(*X.shape)
    (k,) = of.indices(3)
    """
    _indexed_trace("of.indices")
    return tuple(Value(nodes.index(size_of(size, "of.indices"))) for size in sizes)


def scatter(v: Scalar, at: object, shape: object, combine: str = "sum", drop: bool = False) -> Tensor:
    """A tensor of `shape` with each `v` combined into the place `at`, over all indices that either depends on.

    `combine` is "sum", "max" or "min". A place that nothing reaches is 0. One outside the shape is an error or, with
    `drop=True`, is left out. This is `np.add.at`, or PyTorch's `index_add` and `scatter_reduce`:

        of.scatter(X[i], ids[i], 4)   # X = [5, 6, 7] and ids = [2, 0, 2] give [6, 0, 12, 0]
    """
    _indexed_trace("of.scatter")
    if not isinstance(combine, str) or combine not in _COMBINES:
        raise SchemaError(f"of.scatter cannot combine by {combine!r}{suggestion(combine, _COMBINES)}")
    dims = tuple(size_of(size, "of.scatter") for size in (shape if isinstance(shape, tuple | list) else [shape]))
    value, where = as_node(v), _as_places(at, dims, "the shape of of.scatter")
    _refuse_state([value, *where], "of.scatter")
    require_arithmetic(value.dtype)
    value = nodes.cast(value, INT64) if value.dtype == BOOL and combine == "sum" else value
    guards = _guards(where, dims, None if drop else "scatters into axis # of a tensor")
    term = nodes.term(value, where, guards, value.free.union(*(place.free for place in where)))
    combined = nodes.scatter([term], dims, value.dtype, _COMBINES[combine])
    return Tensor(combined if combine == "sum" else _zero_where_unreached(combined))


def _zero_where_unreached(combined: Node) -> Node:
    """A Scatter by Max or Min, with 0 in place of the infinity that it holds wherever no term lands.

    A second Scatter marks the places that are reached. The marks need no axis that one index sweeps from end to end:
    for the place `(target[e], h)` there is one mark for each row, since a row is reached for every `h` or for none.
    """
    (term,), copy = combined.args, nodes.whole(combined)

    def is_swept(axis: int) -> bool:
        place, others = term.places[axis], term.places[:axis] + term.places[axis + 1 :]
        return place.op == "Index" and place.extent == combined.shape[axis] and not any(place in p.free for p in others)

    kept = [axis for axis in range(len(term.places)) if not is_swept(axis)]
    swept = {place for axis, place in enumerate(term.places) if axis not in kept}
    mark = nodes.term(
        nodes.TRUE, [term.places[a] for a in kept], [term.guards[a] for a in kept], set(term.bound) - swept
    )
    marks = nodes.scatter([mark], tuple(combined.shape[axis] for axis in kept), BOOL, "Max")
    return nodes.build(nodes.where_or_zero(nodes.read(marks, [copy.bound[a] for a in kept]), copy.args[0]), copy.axes)


def scan(step: Callable[..., Any], t: Value, initial: Any = 0, reverse: bool = False) -> Any:
    """The value `h[t] = step(h[t - 1])` for every `t`, starting from `initial`. The state may be a tuple of values.

    With `reverse`, it is `h[t] = step(h[t + 1])`. The state has the dtype that the step gives.

        of.scan(lambda h: h + X[t], t)   # X = [1, 2, 3] gives the running sums 1, 3, 6
    """
    trace, moment = _indexed_trace("of.scan"), as_index(t, "of.scan")
    is_tuple = isinstance(initial, tuple | list)
    given = list(initial) if is_tuple else [initial]
    starts = [as_node(start) for start in given]
    if not starts or any(moment in start.free for start in starts):
        raise SchemaError(f"of.scan needs an initial state that does not depend on its index {_names_of([moment])}")
    # Only the step's result tells which indices and dtypes the state has, so the step is traced until they settle.
    free, dtypes = frozenset([moment]).union(*(start.free for start in starts)), [start.dtype for start in starts]
    first_check = len(trace.checks)
    for _ in range(HIGHEST_RANK):
        del trace.checks[first_check:]
        states = nodes.states(free, dtypes)
        result = step(tuple(map(Value, states)) if is_tuple else Value(states[0]))
        if isinstance(result, tuple | list) != is_tuple or (is_tuple and len(result) != len(states)):
            raise SchemaError(f"the step of of.scan must give a state like `initial`, which has {len(states)} values")
        steps = [as_node(part) for part in (result if is_tuple else [result])]
        reached = free.union(*(part.free for part in steps))
        if (reached, [part.dtype for part in steps]) == (free, dtypes):
            break
        free, dtypes = reached, [part.dtype for part in steps]
    else:
        raise SchemaError("the step of of.scan gives other indices or dtypes each time; make its indices outside it")
    _refuse_nesting(moment, states[0], starts, steps)
    starts = [as_node(start, dtype) for start, dtype in zip(given, dtypes)]
    running = nodes.recurrence(moment, states, starts, steps, bool(reverse))
    known = {state: nodes.scan(running, k, before=True) for k, state in enumerate(states)}
    for position, check in enumerate(trace.checks[first_check:], first_check):
        trace.checks[position] = check._replace(place=rewriting.replace([check.place], known)[0])
    parts = tuple(Value(nodes.scan(running, k)) for k in range(len(states)))
    return parts if is_tuple else parts[0]


def _refuse_nesting(moment: Node, state: Node, starts: Sequence[Node], steps: Sequence[Node]) -> None:
    if any(part.open_scans - state.open_scans for part in (*starts, *steps)):
        raise SchemaError("inside the step of a scan, of.scan cannot take a value that depends on the state")
    for step in nodes.walk(steps, lambda found: not found.open_scans):
        if step.op == "Reduce" and step.open_scans and (moment in step.bound or step.combine == "Mul"):
            raise SchemaError(
                "the step of a scan cannot reduce the state over the scan's own index, nor take its .prod"
            )
