"""What an indexed rule is written with: tensors, `of.indices`, `of.scatter` and `of.scan`."""

import numbers
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import FrameType
from typing import Any

from opframe.errors import SchemaError, suggestion
from opframe.loops import nodes, places, rewriting
from opframe.loops.loop import Check
from opframe.loops.nodes import Node
from opframe.loops.primitives import BOOL, INT64
from opframe.loops.values import (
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
    """Whether a file can hold a rule's own code: it is neither the tracer nor NumPy, through which calls pass."""
    return os.path.dirname(filename) != _FOLDER and f"{os.sep}numpy{os.sep}" not in filename


def _author_frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if is_authors(frame.f_code.co_filename):
            yield frame
        frame = frame.f_back


def _names_of(indices: Iterable[Node]) -> str:
    """As the rule's variables call them."""
    variables = [pair for frame in _author_frames() for pair in frame.f_locals.items() if type(pair[1]) is Value]
    named = {value.node: name for name, value in reversed(variables)}
    return ", ".join(named.get(index, f"one over {index.extent}") for index in nodes.in_order(indices))


def _indexed_trace(role: str) -> Trace:
    if (trace := current_trace.get()) is None or not trace.is_indexed:
        raise SchemaError(f"{role} works only inside a rule of of.indexed")
    return trace


def traced_size(dim: Dim) -> "int | Value":
    """A size as a rule sees it."""
    return Value(nodes.size(dim)) if isinstance(dim, Size) else dim


def size_of(given: object, role: str = "a rule") -> Dim:
    """The inverse of `traced_size`."""
    dim = nodes.dim_of(given.node) if isinstance(given, Value) else given
    if not isinstance(dim, Size | numbers.Integral):
        raise SchemaError(
            f"{role} takes sizes, which come from shapes, integer attributes and + - * // % on them, "
            f"but is given {given!r:.80}"
        )
    return dim if isinstance(dim, Size) else int(dim)


def _as_places(given: Any, shape: Shape, what: str) -> list[Node]:
    listed = list(given) if isinstance(given, tuple | list) else [given]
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
    """Which places the kernel must test. With `access`, a place outside is an error, and checks are noted."""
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
            value = bool(value)  # a mask stays a mask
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

    def refuse(self, *_: object) -> Any:
        raise SchemaError(f"a rule computes with single elements, but uses the whole {self}; index it first")

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = refuse
    __pow__ = __matmul__ = __neg__ = __lt__ = __le__ = __gt__ = __ge__ = __iter__ = __array__ = refuse

    def __getattr__(self, name: str) -> Any:
        if name in ("sum", "mean", "max", "min", "prod", "argmax", "argmin", "astype", "tensor"):
            self.refuse()
        raise AttributeError(f"a tensor of a rule has shape, ndim, dtype and padded, but no {name}")

    def __len__(self) -> int:
        raise SchemaError(f"len() would need a Python number; use {self._name}.shape[0]")

    def __repr__(self) -> str:
        name = "" if self._name == "a tensor" else f" {self._name}"
        return f"tensor{name} {self.dtype}{list(self.traced_as.shape)}"


def _refuse_state(values: Iterable[Node], role: str) -> None:
    if any(value.open_scans for value in values):
        raise SchemaError(f"inside the step of a scan, {role} cannot take a value that depends on the state")


def tensor_of(value: Value, axes: Sequence[object]) -> Tensor:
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
    """An index for each size: an int64 value that runs over `range(size)`."""
    _indexed_trace("of.indices")
    return tuple(Value(nodes.index(size_of(size, "of.indices"))) for size in sizes)


def scatter(v: Scalar, at: object, shape: object, combine: str = "sum", drop: bool = False) -> Tensor:
    """A tensor of `shape` with each `v` combined into the place `at`, over all indices that either depends on.

    `combine` is "sum", "max" or "min". A place that nothing reaches is 0. One outside the shape is an error
    or, with `drop=True`, is left out.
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
    """An axis that one index runs along from end to end is reached all over, so the marks leave it out."""
    (term,), copy = combined.args, nodes.whole(combined)

    def is_swept(axis: int) -> bool:
        place, others = term.places[axis], term.places[:axis] + term.places[axis + 1 :]
        return place.op == "Index" and place.extent == combined.shape[axis] and not any(place in p.free for p in others)

    kept = [axis for axis in range(len(term.places)) if not is_swept(axis)]
    swept = {place for axis, place in enumerate(term.places) if axis not in kept}
    mark = nodes.term(nodes.TRUE, [term.places[a] for a in kept], [term.attr[a] for a in kept], set(term.bound) - swept)
    marks = nodes.scatter([mark], tuple(combined.shape[axis] for axis in kept), BOOL, "Max")
    return nodes.build(nodes.where_or_zero(nodes.read(marks, [copy.bound[a] for a in kept]), copy.args[0]), copy.axes)


def scan(step: Callable[..., Any], t: Value, initial: Any = 0, reverse: bool = False) -> Any:
    """The value `h[t] = step(h[t - 1])` for every `t`, starting from `initial`. The state may be a tuple of values.

    With `reverse`, it is `h[t] = step(h[t + 1])`.
    """
    trace, moment = _indexed_trace("of.scan"), as_index(t, "of.scan")
    is_tuple = isinstance(initial, tuple | list)
    given = list(initial) if is_tuple else [initial]
    starts = [as_node(start) for start in given]
    if not starts or any(moment in start.free for start in starts):
        raise SchemaError(f"of.scan needs an initial state that does not depend on its index {_names_of([moment])}")
    # The state's indices and dtypes show only in what the step gives, so it is traced until they settle.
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
        if step.op == "Reduce" and step.open_scans and (moment in step.bound or step.attr.combine == "Mul"):
            raise SchemaError(
                "the step of a scan cannot reduce the state over the scan's own index, nor take its .prod"
            )
