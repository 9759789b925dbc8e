"""ONNX graphs under construction: values, nodes, and the bodies of control flow."""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
from onnx import helper

from opframe.interop.onnx.exporting.carriers import carrier_of
from opframe.loops.primitives import BOOL
from opframe.schema.tensor import Array, DType, Shape

OPSET = 21
_TESTS = {"Less", "LessOrEqual", "Equal", "IsNaN", "IsInf"}
_LARGEST_SHARED = 256  # bytes of a constant that is looked for among the earlier ones


def _operator(op: str, reflected: bool = False) -> Callable[["Value", "Value | float"], "Value"]:
    return lambda self, other: self.builder.op(op, *((other, self) if reflected else (self, other)))


@dataclass(eq=False, repr=False)
class Value:
    """A tensor of the file. Its operators add ONNX's nodes, with ONNX's meaning."""

    builder: "Builder"
    dtype: DType
    name: str  # a wish, until the file is written
    array: Array | None = None  # of a constant

    __add__, __radd__ = _operator("Add"), _operator("Add", True)
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", True)
    __mul__, __rmul__ = _operator("Mul"), _operator("Mul", True)
    __truediv__, __rtruediv__ = _operator("Div"), _operator("Div", True)
    __lt__, __gt__ = _operator("Less"), _operator("Less", True)
    __le__, __ge__ = _operator("LessOrEqual"), _operator("LessOrEqual", True)
    __and__, __or__, __xor__ = _operator("And"), _operator("Or"), _operator("Xor")
    equals = _operator("Equal")

    def __invert__(self) -> "Value":
        return self.builder.op("Not", self)

    def __abs__(self) -> "Value":
        return self.builder.op("Abs", self)

    def cast(self, dtype: npt.DTypeLike) -> "Value":
        if self.dtype == (dtype := np.dtype(dtype)):
            return self
        return self.builder.node("Cast", [self], [dtype], to=helper.np_dtype_to_tensor_dtype(dtype))[0]


class Node(NamedTuple):
    op: str
    inputs: Sequence[Value | None]
    outputs: Sequence[Value]
    attrs: dict[str, Any]


@dataclass(eq=False)
class Graph:
    """A body may read the values of the graphs around it."""

    outer: "Graph | None" = None
    inputs: list[tuple[Value, Shape]] = field(default_factory=list)
    outputs: list[tuple[Value, Shape]] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    made: dict[Hashable, list[Value]] = field(default_factory=dict)  # so that equal nodes are added once


class Builder:
    """It adds nodes to `graph`, which is the main graph or the body that is being written."""

    def __init__(self) -> None:
        self.graph, self.opset = Graph(), OPSET

    @contextlib.contextmanager
    def inside(self, graph: Graph) -> Iterator[Graph]:
        before, self.graph = self.graph, graph
        try:
            yield graph
        finally:
            self.graph = before

    def input(self, name: str, shape: Shape, dtype: DType) -> Value:
        self.graph.inputs.append((value := Value(self, dtype, name), shape))
        return value

    def node(self, op: str, inputs: Sequence[Value | None], dtypes: Sequence[DType], **attrs: Any) -> list[Value]:
        """One node, exactly as it is given."""
        key = (op, *inputs, *((name, x if isinstance(x, Graph) else repr(x)) for name, x in attrs.items()))
        if key not in self.graph.made:
            self.graph.made[key] = outputs = [Value(self, dtype, op) for dtype in dtypes]
            self.graph.nodes.append(Node(op, inputs, outputs, attrs))
        return self.graph.made[key]

    def constant(self, value: npt.ArrayLike, dtype: npt.DTypeLike | None = None) -> Value:
        array = np.asarray(value, dtype)
        key = (array.dtype, array.shape, array.tobytes()) if array.nbytes <= _LARGEST_SHARED else object()
        if key not in self.graph.made:
            self.graph.made[key] = outputs = [Value(self, array.dtype, "constant", array)]
            self.graph.nodes.append(Node("Constant", [], outputs, {"value": array}))
        return self.graph.made[key][0]

    def ints(self, values: Sequence[int]) -> Value:
        return self.constant(list(values), np.int64)

    def op(self, op: str, *inputs: Value | float | None, **attrs: Any) -> Value:
        """A node whose result is a test, or has the dtype of its first operand. Numbers take that dtype too.

        Where ONNX Runtime lacks the op for the dtype, it runs in a wider one between casts.
        """
        dtype = next(x.dtype for x in inputs if isinstance(x, Value))
        carrier = carrier_of(op, dtype)
        values = [x if x is None or isinstance(x, Value) else self.constant(x, dtype) for x in inputs]
        values = [x.cast(carrier) if x and x.dtype == dtype else x for x in values]
        if op in _TESTS:
            return self.node(op, values, [BOOL], **attrs)[0]
        return self.node(op, values, [carrier], **attrs)[0].cast(dtype)

    def where(self, condition: Value, chosen: Value | float, otherwise: Value | float) -> Value:
        dtype = next(x.dtype for x in (chosen, otherwise) if isinstance(x, Value))
        first, second = (x if isinstance(x, Value) else self.constant(x, dtype) for x in (chosen, otherwise))
        carrier = carrier_of("Where", dtype)
        return self.node("Where", [condition, first.cast(carrier), second.cast(carrier)], [carrier])[0].cast(dtype)

    def transpose(self, x: Value, axes: Sequence[int]) -> Value:
        return x if list(axes) == sorted(axes) else self.op("Transpose", x, perm=list(axes))

    def unsqueeze(self, x: Value, axes: Sequence[int]) -> Value:
        return self.op("Unsqueeze", x, self.ints(axes)) if axes else x

    def flip(self, x: Value) -> Value:
        """Along the first axis."""
        return self.op("Slice", x, *(self.ints([n]) for n in (-1, np.iinfo(np.int64).min, 0, -1)))
