"""The nodes of the loop IR. They are immutable and interned, so equal nodes are the same object.

A *value* is a scalar that depends on some indices, which are its `free` ones. A *tensor* has a shape and no free index.
A *place* is an integer value that says where on an axis to read or write. The rule `(X[i, j] * 2).sum(j).tensor(i)`
becomes this graph:

    Build(Reduce(Mul(Read(X, i, j), Constant 2), j), i)

There the Mul has `i` and `j` free. The Reduce *binds* `j`, which leaves `i`, and the Build binds that.

    op          args                                  attr
    Constant                                          its bytes, so that NaN and -0.0 compare rightly
    Size                                              an `of.Size`
    Index                                             a serial number, and its extent
    Add, Exp... the operands (see `primitives`)
    Read        a tensor, a place for each axis       a guard for each axis: a guarded read gives 0 outside
    Reduce      a value, the indices that it binds    a `Reduction`
    State       the indices of a scan                 the scan's serial number, and a position in its state
    Recurrence  t, then the states, starts and steps  whether it runs backwards
    Scan        a Recurrence                          a `Part`

    Array                                             a name and a shape; an input's name is its position
    Build       a value, the indices of its axes      for each axis, how many indices are flattened into it
    Scatter     Terms                                 a shape, and the primitive that combines the terms
    Term        a value, its places, its indices      a guard for each axis: a guarded term is dropped outside

Array, Build and Scatter are the tensors. A scan takes three kinds of node. In `of.scan(lambda h: h + X[t], t)`, `h` is
a State, the Recurrence ties it to its start `0` and its step `h + X[t]`, and the result is a Scan of that.
"""

import itertools
import math
import threading
import weakref
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Never

import numpy as np
import numpy.typing as npt

from opframe import system
from opframe.loops.primitives import BOOL, COMPARISONS, INT64, compute
from opframe.schema.size import Dim, Size, maximum, minimum
from opframe.schema.tensor import DType, Shape

TENSORS = ("Array", "Build", "Scatter")
_NONE: frozenset[Never] = frozenset()


class Reduction(NamedTuple):
    """The attribute of a Reduce."""

    combine: str  # Add, Mul, Max or Min
    in_order: bool = False  # add term by term, with no fused multiply-add, so every schedule gives the same bits


class Part(NamedTuple):
    """The attribute of a Scan: which item of the state it gives, and whether as it is before the step at `t`."""

    position: int
    before: bool = False


class Node:
    """One operation of the IR. The functions below make nodes, so that equal ones are shared."""

    __slots__ = ("__weakref__", "args", "attr", "dtype", "free", "op", "open_scans")

    def __init__(self, op: str, args: tuple["Node", ...], dtype: DType, attr: Any) -> None:
        self.op, self.args, self.dtype, self.attr = op, args, dtype, attr
        self.free: frozenset[Node] = _NONE.union(*(arg.free for arg in args))
        # The serial numbers of the scans whose State it uses. Such a value exists only inside the step of that scan.
        self.open_scans: frozenset[int] = _NONE.union(*(arg.open_scans for arg in args))
        if op == "Index":
            self.free = frozenset([self])
        elif op == "State":
            self.open_scans = frozenset([attr[0]])
        elif op == "Recurrence":
            self.open_scans -= args[1].open_scans
        elif op in ("Reduce", "Build", "Term"):
            self.free -= set(self.bound)

    @property
    def bound(self) -> tuple["Node", ...]:
        """The indices that a Reduce, a Build or a Term runs over."""
        return self.args[1 + len(self.attr) :] if self.op == "Term" else self.args[1:]

    @property
    def places(self) -> tuple["Node", ...]:
        """The place on each axis, for a Read or a Term."""
        return self.args[1 : 1 + len(self.attr)]

    @property
    def guards(self) -> tuple[bool, ...]:
        """For each place of a Read or a Term, whether the kernel must test that it lies inside the tensor."""
        guards: tuple[bool, ...] = self.attr
        return guards

    @property
    def combine(self) -> str:
        """The primitive with which a Reduce or a Scatter combines its values."""
        combine: str = self.attr.combine if self.op == "Reduce" else self.attr[1]
        return combine

    @property
    def is_reverse(self) -> bool:
        """Whether a Recurrence runs from its last step to its first."""
        return bool(self.attr)

    @property
    def extent(self) -> Dim:
        """How many values an Index takes."""
        extent: Dim = self.attr[1]
        return extent

    @property
    def number(self) -> Any:
        """The value of a Constant as a NumPy scalar, and `None` for any other node."""
        return np.frombuffer(self.attr, self.dtype)[0] if self.op == "Constant" else None

    @property
    def axes(self) -> list[tuple["Node", ...]]:
        """The indices of each axis of a Build."""
        indices = iter(self.bound)
        return [tuple(itertools.islice(indices, count)) for count in self.attr]

    @property
    def shape(self) -> Shape:
        if self.op == "Build":
            return tuple(count_of(axis) for axis in self.axes)
        shape: Shape = self.attr[1 if self.op == "Array" else 0]
        return shape

    def scan_parts(self) -> tuple[tuple["Node", ...], ...]:
        """The states, starts and steps of a Recurrence."""
        count = len(self.args) // 3
        return tuple(self.args[1 + k * count : 1 + (k + 1) * count] for k in range(3))

    def __repr__(self) -> str:
        return f"<{self.op} {self.dtype}>"


_interned: "weakref.WeakValueDictionary[Hashable, Node]" = weakref.WeakValueDictionary()
serial_numbers = itertools.count()
# Two threads must not each make their own copy of a node. A fork waits, so that the child finds the lock free.
_interning = threading.RLock()
system.on_fork(before=_interning.acquire, after_in_parent=_interning.release, after_in_child=_interning.release)


def node(op: str, args: Iterable[Node], dtype: DType, attr: Hashable = None) -> Node:
    """The one node with these fields. Unlike `apply`, this simplifies nothing."""
    key = (op, operands := tuple(args), dtype, attr)
    if found := _interned.get(key):
        return found
    with _interning:
        return _interned.setdefault(key, Node(op, operands, dtype, attr))


def constant(number: npt.ArrayLike, dtype: npt.DTypeLike) -> Node:
    with np.errstate(all="ignore"):
        return node("Constant", (), np.dtype(dtype), np.asarray(number).astype(dtype).tobytes())


def size(dim: Dim) -> Node:
    """A size as an int64 value. A number outside int64 wraps, as it would in a kernel."""
    return node("Size", (), INT64, dim) if isinstance(dim, Size) else constant((dim + 2**63) % 2**64 - 2**63, INT64)


ZERO, TRUE = size(0), constant(True, BOOL)


def dim_of(value: Node) -> Dim | None:
    """The size that a value is, if it depends on nothing but sizes."""
    if value.op == "Constant" and value.dtype == INT64:
        return int(value.number)
    return value.attr if value.op == "Size" else None


def index(extent: Dim) -> Node:
    return node("Index", (), INT64, (next(serial_numbers), extent))


def array(name: Hashable, shape: Iterable[Dim], dtype: DType) -> Node:
    return node("Array", (), dtype, (name, tuple(shape)))


def in_order(indices: Iterable[Node]) -> tuple[Node, ...]:
    """The indices in the order of their creation. A set's order differs between runs, and so would the code."""
    return tuple(sorted(indices, key=lambda index: index.attr[0]))


def count_of(indices: Iterable[Node]) -> Dim:
    """How many points the indices have together."""
    return math.prod(index.extent for index in indices)


_ON_SIZES: dict[str, Callable[..., Dim]] = {
    "Add": lambda a, b: a + b, "Sub": lambda a, b: a - b, "Mul": lambda a, b: a * b, "Neg": lambda a: -a,
    "FloorDiv": lambda a, b: a // b if b != 0 else 0, "Mod": lambda a, b: a % b if b != 0 else 0,
    "Max": maximum, "Min": minimum,
}  # fmt: skip


def apply(op: str, *operands: Node) -> Node:
    """The node of a primitive other than Cast. It is simplified wherever that changes no bit of the result."""
    dtype = BOOL if op in COMPARISONS else operands[-1].dtype
    if all(operand.op == "Constant" for operand in operands):
        return constant(compute(op, [operand.number for operand in operands], dtype), dtype)
    if op in _ON_SIZES and None not in (dims := [dim_of(operand) for operand in operands]):
        return size(_ON_SIZES[op](*dims))
    return _shortcut(op, operands, dtype) or node(op, operands, dtype)


def _shortcut(op: str, operands: Sequence[Node], dtype: DType) -> Node | None:
    """A simpler node with the same bits, such as `x` for `x * 1`, or `None`. A float `x + 0` stays, because of -0."""
    first, last = operands[0], operands[-1]
    if op == "Where":
        if first.op == "Constant":
            return operands[1] if first.number else last
        return last if operands[1] is last else None
    if op == "Not" and first.op == "Not":
        return first.args[0]
    if op == "Pow" and last.number in (2, 3, 4):
        return folded("Mul", [first] * int(last.number))
    if op == "Pow" and last.number == 0.5:  # pow(-inf, 0.5) is inf and pow(-0, 0.5) is +0, unlike sqrt
        root = apply("Add", apply("Sqrt", first), constant(0, dtype))
        return apply("Where", apply("Equal", first, constant(-math.inf, dtype)), constant(math.inf, dtype), root)
    commutes = op in ("Add", "Mul", "And", "Or")
    for other, known in [(first, last), (last, first)] if commutes else [(first, last)]:
        if (number := known.number) is None:
            continue
        if number == 1 and (op in ("Mul", "Div", "FloorDiv") or (op == "And" and dtype == BOOL)):
            return other
        if number == 0 and dtype.kind != "f" and op in ("Add", "Sub", "Or", "Mul", "And"):
            return known if op in ("Mul", "And") else other
    return None


def cast(value: Node, dtype: DType) -> Node:
    if value.dtype == dtype:
        return value
    if value.op == "Constant":
        return constant(compute("Cast", [value.number], dtype), dtype)
    return node("Cast", [value], dtype)


def where_or_zero(condition: Node, value: Node) -> Node:
    return apply("Where", condition, value, constant(0, value.dtype))


def folded(op: str, values: Iterable[Node]) -> Node:
    """The values combined from left to right."""
    first, *others = values
    for other in others:
        first = apply(op, first, other)
    return first


def inside(places: Sequence[Node], shape: Shape, guards: Sequence[bool]) -> Node:
    """Whether the guarded places lie in the shape."""
    return folded("And", [TRUE, *(apply("Inside", p, size(n)) for p, n, guard in zip(places, shape, guards) if guard)])


def read(tensor: Node, places: Sequence[Node], guards: Sequence[bool] | None = None) -> Node:
    return node("Read", [tensor, *places], tensor.dtype, tuple(guards or [False] * len(places)))


def reduce(combine: str, value: Node, indices: Sequence[Node], in_order: bool = False) -> Node:
    return node("Reduce", [value, *indices], value.dtype, Reduction(combine, in_order)) if indices else value


def build(value: Node, axes: Sequence[Sequence[Node]]) -> Node:
    return node("Build", [value, *(index for axis in axes for index in axis)], value.dtype, tuple(map(len, axes)))


def term(value: Node, places: Sequence[Node], guards: Sequence[bool], indices: Iterable[Node]) -> Node:
    return node("Term", [value, *places, *in_order(indices)], value.dtype, tuple(guards))


def scatter(terms: Sequence[Node], shape: Shape, dtype: DType, combine: str = "Add") -> Node:
    """A place that no term reaches holds the identity of `combine`."""
    return node("Scatter", terms, dtype, (tuple(shape), combine))


def states(indices: Iterable[Node], dtypes: Sequence[DType]) -> list[Node]:
    """The parts of the state of a new scan."""
    serial, ordered = next(serial_numbers), in_order(indices)
    return [node("State", ordered, dtype, (serial, position)) for position, dtype in enumerate(dtypes)]


def recurrence(t: Node, states: Sequence[Node], starts: Sequence[Node], steps: Sequence[Node], reverse: bool) -> Node:
    return node("Recurrence", [t, *states, *starts, *steps], BOOL, reverse)


def scan(recurrence: Node, position: int, before: bool = False) -> Node:
    return node("Scan", [recurrence], recurrence.args[1 + position].dtype, Part(position, before))


def flattened(indices: Sequence[Node]) -> Node:
    """The row-major position of a point of these indices. For `(i, j)` it is `i * extent(j) + j`."""
    place = ZERO
    for one in indices:
        place = apply("Add", apply("Mul", place, size(one.extent)), one)
    return place


def whole(tensor: Node) -> Node:
    """The tensor as a Build. An Array or a Scatter `X` becomes `X[i, j].tensor(i, j)`, with new indices."""
    if tensor.op == "Build":
        return tensor
    indices = [index(extent) for extent in tensor.shape]
    return build(read(tensor, indices), [(one,) for one in indices])


def walk(roots: Iterable[Node], stop: Callable[[Node], object] | None = None) -> list[Node]:
    """Every node under the roots, once each and after its arguments. It does not descend where `stop` holds."""
    seen: set[Node] = set()
    found: list[Node] = []
    pending: list[tuple[Node | None, Iterator[Node]]] = [(None, iter(roots))]
    while pending:
        for arg in pending[-1][1]:
            if arg not in seen:
                seen.add(arg)
                if arg.args and not (stop and stop(arg)):
                    pending.append((arg, iter(arg.args)))
                    break
                found.append(arg)
        else:
            if finished := pending.pop()[0]:
                found.append(finished)
    return found


def is_tensor(candidate: Node) -> bool:
    return candidate.op in TENSORS


def depends_on(value: Node, indices: Collection[Node]) -> bool:
    return not value.free.isdisjoint(indices)
