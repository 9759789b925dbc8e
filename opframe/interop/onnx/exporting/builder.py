"""Builds ONNX graphs node by node, as plain Python objects that `protos.py` later turns into messages."""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
from onnx import helper

from opframe.interop.onnx.exporting.carriers import carrier_of
from opframe.loops.primitives import BOOL
from opframe.schema.attributes import Attrs
from opframe.schema.tensor import Array, DType, Shape

OPSET = 21
_TESTS = {"Less", "LessOrEqual", "Equal", "IsNaN", "IsInf"}
_LARGEST_SHARED = 256  # equal constants of up to so many bytes are written once


def _operator(op: str, reflected: bool = False) -> Callable[["OnnxValue", "OnnxValue | float"], "OnnxValue"]:
    return lambda self, other: self.builder.op(op, *((other, self) if reflected else (self, other)))


@dataclass(eq=False, repr=False)
class OnnxValue:
    """A tensor of the file. Its operators add ONNX's nodes, so they have ONNX's meaning."""

    builder: "Builder"
    dtype: DType
    name: str  # the name that it gets, unless another value takes it first
    array: Array | None = None  # the value, for a constant or a param

    __add__, __radd__ = _operator("Add"), _operator("Add", True)
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", True)
    __mul__, __rmul__ = _operator("Mul"), _operator("Mul", True)
    __truediv__, __rtruediv__ = _operator("Div"), _operator("Div", True)
    __lt__, __gt__ = _operator("Less"), _operator("Less", True)
    __le__, __ge__ = _operator("LessOrEqual"), _operator("LessOrEqual", True)
    __and__, __or__, __xor__ = _operator("And"), _operator("Or"), _operator("Xor")
    equals = _operator("Equal")

    def __invert__(self) -> "OnnxValue":
        return self.builder.op("Not", self)

    def __abs__(self) -> "OnnxValue":
        return self.builder.op("Abs", self)

    def cast(self, dtype: npt.DTypeLike) -> "OnnxValue":
        if self.dtype == (dtype := np.dtype(dtype)):
            return self
        return self.builder.node("Cast", [self], [dtype], to=helper.np_dtype_to_tensor_dtype(dtype))[0]


class OnnxNode(NamedTuple):
    op: str
    inputs: Sequence[OnnxValue | None]
    outputs: Sequence[OnnxValue]
    attrs: Attrs


@dataclass(eq=False)
class OnnxGraph:
    """The main graph, or a body, which may read the values of the graphs around it."""

    outer: "OnnxGraph | None" = None
    inputs: list[tuple[OnnxValue, Shape]] = field(default_factory=list)
    outputs: list[tuple[OnnxValue, Shape]] = field(default_factory=list)
    nodes: list[OnnxNode] = field(default_factory=list)
    made: dict[Hashable, list[OnnxValue]] = field(default_factory=dict)  # so that equal nodes are added once


class Builder:
    """Adds nodes to `graph`, which is the main graph or the body that is being written."""

    def __init__(self) -> None:
        self.graph, self.opset = OnnxGraph(), OPSET

    @contextlib.contextmanager
    def inside(self, graph: OnnxGraph) -> Iterator[OnnxGraph]:
        before, self.graph = self.graph, graph
        try:
            yield graph
        finally:
            self.graph = before

    def input(self, name: str, shape: Shape, dtype: DType) -> OnnxValue:
        self.graph.inputs.append((value := OnnxValue(self, dtype, name), shape))
        return value

    def node(
        self, op: str, inputs: Sequence[OnnxValue | None], dtypes: Sequence[DType], **attrs: object
    ) -> list[OnnxValue]:
        """Adds one node exactly as it is given, unless the graph has an equal one."""
        key = (op, *inputs, *((name, x if isinstance(x, OnnxGraph) else repr(x)) for name, x in attrs.items()))
        if key not in self.graph.made:
            self.graph.made[key] = outputs = [OnnxValue(self, dtype, op) for dtype in dtypes]
            self.graph.nodes.append(OnnxNode(op, inputs, outputs, attrs))
        return self.graph.made[key]

    def constant(self, value: npt.ArrayLike, dtype: npt.DTypeLike | None = None) -> OnnxValue:
        array = np.asarray(value, dtype)
        key = (array.dtype, array.shape, array.tobytes()) if array.nbytes <= _LARGEST_SHARED else object()
        if key not in self.graph.made:
            self.graph.made[key] = outputs = [OnnxValue(self, array.dtype, "constant", array)]
            self.graph.nodes.append(OnnxNode("Constant", [], outputs, {"value": array}))
        return self.graph.made[key][0]

    def ints(self, values: Sequence[int]) -> OnnxValue:
        return self.constant(list(values), np.int64)

    def op(self, op: str, *inputs: OnnxValue | float | None, **attrs: object) -> OnnxValue:
        """Adds a node whose result is a comparison's, or has the dtype of its first operand. Numbers take that dtype
        too.

        Where ONNX Runtime lacks the op for the dtype, it runs in a wider one between casts.
        """
        dtype = next(x.dtype for x in inputs if isinstance(x, OnnxValue))
        carrier = carrier_of(op, dtype)
        values = [x if x is None or isinstance(x, OnnxValue) else self.constant(x, dtype) for x in inputs]
        values = [x.cast(carrier) if x and x.dtype == dtype else x for x in values]
        if op in _TESTS:
            return self.node(op, values, [BOOL], **attrs)[0]
        return self.node(op, values, [carrier], **attrs)[0].cast(dtype)

    def where(self, condition: OnnxValue, chosen: OnnxValue | float, otherwise: OnnxValue | float) -> OnnxValue:
        dtype = next(x.dtype for x in (chosen, otherwise) if isinstance(x, OnnxValue))
        first, second = (x if isinstance(x, OnnxValue) else self.constant(x, dtype) for x in (chosen, otherwise))
        carrier = carrier_of("Where", dtype)
        return self.node("Where", [condition, first.cast(carrier), second.cast(carrier)], [carrier])[0].cast(dtype)

    def transpose(self, x: OnnxValue, axes: Sequence[int]) -> OnnxValue:
        return x if list(axes) == sorted(axes) else self.op("Transpose", x, perm=list(axes))

    def unsqueeze(self, x: OnnxValue, axes: Sequence[int]) -> OnnxValue:
        return self.op("Unsqueeze", x, self.ints(axes)) if axes else x

    def flip(self, x: OnnxValue) -> OnnxValue:
        """Reverses the first axis."""
        return self.op("Slice", x, *(self.ints([n]) for n in (-1, np.iinfo(np.int64).min, 0, -1)))
