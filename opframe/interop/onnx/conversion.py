"""The table of converters, and what a converter sees of its node and of the net so far."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from opframe.errors import FormatError
from opframe.graph.net import Net
from opframe.graph.nodes import Blob
from opframe.graph.state import Param, Stored
from opframe.interop.building import freeze, listed
from opframe.interop.onnx.folding import LONGEST_SIZE, MOST_FOLDED, fold, is_small, simplest
from opframe.ops.shorthands import arange, cast, reshaped
from opframe.schema.size import Dim, Size
from opframe.schema.tensor import Array, TensorType

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class TensorList:
    """One of ONNX's sequences. Its length is known at import, so the net only ever sees its tensors."""

    items: tuple[Blob, ...]


@dataclass(frozen=True)
class BlockedMatrix:
    """What a blocked DequantizeLinear made a matrix of. A product can read these in its place."""

    axis: int
    block_size: int
    codes: Array
    scales: Array
    zero_points: Array | None = None


Operand = Blob | TensorList
Subgraph = Callable[[Sequence[Operand]], list[Operand]]  # appends a body's nodes on these, and gives its results

CONVERTERS: dict[str, Callable[..., Any]] = {}
TAKE_SEQUENCES: set[str] = set()
VENDOR_OPS = {("com.microsoft", "MatMulNBits")}  # ONNX has no schema of these, so their converters check the nodes


def converts(*op_types: str, sequences: bool = False) -> Callable[[F], F]:
    """Register `f(node, *inputs)`, which appends ops and gives the node's outputs. An absent input is `None`.

    The node has been checked against ONNX's schema. Outputs that `node.wants` denies may be left off.
    Only with `sequences` can an input be a `TensorList`.
    """

    def register(convert: F) -> F:
        CONVERTERS.update(dict.fromkeys(op_types, convert))
        TAKE_SEQUENCES.update(op_types if sequences else ())
        return convert

    return register


class NeedsValues(FormatError):
    """An attribute or a rank depends on the shapes of the inputs, or on the values of those named."""

    def __init__(self, message: str, inputs: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.inputs = inputs


class Values:
    """What is known at import: the small tensors that depend on no input's data."""

    def __init__(self, net: Net) -> None:
        self.net = net
        self.known: dict[Blob, Array] = {}
        self.blocked: dict[Blob, BlockedMatrix] = {}
        self._fed: set[Blob] = set()  # those that do depend on one
        self._frozen: set[Blob] = set()
        self._named: dict[Dim, Blob] = {}  # by a long size, the tensor whose last size stands for it

    def source(self, blob: Blob) -> Blob:
        """Take note of an input, a param or a constant."""
        held = blob._held.stored if isinstance(blob._held, Param) else blob._held
        if held is None:
            self._fed.add(blob)
        elif is_small(blob.type) and blob not in self.known:
            self.known[blob] = held.on_host() if isinstance(held, Stored) else simplest(np.array(held), blob.type)
        return blob

    def constant(self, value: Any, tensor: TensorType) -> Blob:
        array = simplest(value, tensor)
        held = tuple(array.ravel().tolist()) if array.dtype == object else Stored(array)
        return self.source(self.net._constant(tensor, held))

    def fold_from(self, first: int) -> None:
        """Go over the ops from this index on. One that reads only constants gives way to its result."""
        ops, kept = self.net._ops, []
        for op in ops[first:]:
            inputs = [self.source(b) if b._held is not None else b for b in op.inputs if b is not None]
            if not self._fed.isdisjoint(inputs):
                self._fed.update(op.outputs)
            elif results := fold(op, self.known):
                self.known.update(zip(op.outputs, results))
                # What derives from a param stays an op, so that it follows the param's changes. So does a
                # DequantizeLinear, or a layer with a short bias could not become an integer one.
                if op._key != "DequantizeLinear" and all(isinstance(blob._held, Stored | tuple) for blob in inputs):
                    for blob, array in zip(op.outputs, results):
                        blob._op = None
                        blob._held = tuple(array.ravel().tolist()) if array.dtype == object else Stored(array)
                    continue
            kept.append(op)
        ops[first:] = kept

    def shortened(self, size: Dim, longest: int = LONGEST_SIZE) -> Dim:
        """The size, or a new name for it if its text is long. An expression can double with each layer of a model."""
        if len(str(size)) <= longest:
            return size
        if size not in self._named or self._named[size]._op not in self.net._ops:  # a body takes its ops away
            self._named[size] = self.net._add("AsSize", [self.constant(size, TensorType((), "int64"))])
        return self._named[size].shape[1]

    def with_short_sizes(self, operand: Any) -> Any:
        return reshaped(operand, [*map(self.shortened, operand.shape)]) if isinstance(operand, Blob) else operand

    def is_fed(self, blob: Blob) -> bool:
        return blob in self._fed

    def freeze(self, blob: Blob) -> None:
        """Keep training away from the params that this setting or statistic is made of."""
        if blob not in self._fed:
            for source in _upstream(blob, self._frozen):
                freeze(source)

    def needed(self, blob: Blob) -> Array:
        """The value of an input that becomes an attribute."""
        if blob in self.known:
            self.freeze(blob)
            return self.known[blob]
        if isinstance(blob._held, Stored):
            return blob._held.on_host()
        fed = [source.name for source in _upstream(blob, set()) if source.name in self.net.inputs]
        problem = f"the value of {blob.name!r}, {blob.type}, is needed at import"
        if fed:
            remedy = "give it in params=, or run the model through opframe.interop.onnx.Backend"
            raise NeedsValues(f"{problem}, but comes from the input {listed(fed)}; {remedy}", fed)
        raise NeedsValues(f"{problem}, but is not arithmetic on up to {MOST_FOLDED} sizes; try fixed shapes in inputs=")


def _upstream(blob: Blob, seen: set[Blob]) -> Iterator[Blob]:
    waiting = [blob]
    while waiting:
        if (blob := waiting.pop()) is not None and blob not in seen:
            seen.add(blob)
            waiting += blob._op.inputs if blob._op else ()
            yield blob


@dataclass
class Node:
    type: str
    opset: int
    attrs: dict[str, Any]
    values: Values
    outputs: list[str]  # an empty name is an absent output
    read_outputs: list[bool]
    reads_initializer: bool  # as its first input

    def wants(self, output: int) -> bool:
        return output < len(self.read_outputs) and self.read_outputs[output]

    def add(self, op: str, *inputs: Any, **attrs: Any) -> Any:
        return self.values.net._add(op, inputs, **attrs)

    def cast(self, blob: Blob, dtype: Any) -> Any:
        return cast(blob, dtype)

    def arange(self, length: Dim, dtype: Any = np.int64) -> Any:
        if isinstance(length, int) and 0 <= length <= MOST_FOLDED:
            return self.constant(np.arange(length), dtype)
        return arange(self.values.net, length, dtype)

    def full(self, shape: Sequence[Dim], value: float, dtype: Any) -> Any:
        return self.add("Expand", np.array(value, dtype), shape=shape)

    def pick(self, *names: str) -> dict[str, Any]:
        return {name: self.attrs[name] for name in names if name in self.attrs}

    def constant(self, value: Any, dtype: Any = "int64") -> Blob:
        """Of numbers or symbolic sizes."""
        array = value if isinstance(value, np.ndarray) else np.array(value, object)
        return self.values.constant(array, TensorType(array.shape, dtype))

    def knows(self, blob: Blob) -> bool:
        return blob in self.values.known or isinstance(blob._held, Stored)

    def items(self, blob: Blob | None, attribute: str = "") -> Any:
        """An input's value at import as a tuple; else the attribute that older opsets have for it; else `None`."""
        if blob is None:
            return self.attrs.get(attribute)
        return tuple(self.values.needed(blob).ravel().tolist())

    def numbers(self, blob: Blob | None, attribute: str = "") -> Any:
        """The same, for an input that cannot be symbolic."""
        items = self.items(blob, attribute)
        if blob is not None and self.values.needed(blob).dtype == object:
            raise NeedsValues(f"{self.type} needs numbers in {blob.name!r}, but has {items}; fix them in inputs=")
        return items

    def require_fixed(self, why: str, sizes: Sequence[Dim]) -> None:
        if any(isinstance(size, Size) for size in sizes):
            raise NeedsValues(f"{self.type} needs fixed sizes for {why}, but has {tuple(sizes)}; give them in inputs=")

    def scalar(self, blob: Blob | None, default: Any) -> Any:
        items = (default,) if blob is None else self.numbers(blob)
        if len(items) != 1:
            raise FormatError(f"{self.type} needs one value, but is given {blob}")
        return items[0]

    def setting(self, blob: Blob | None) -> Any:
        """A bound or an exponent. Where the file fixes it, it is a constant, which passes can fuse."""
        if blob is not None and isinstance(blob._held, Param) and blob.shape == (1,):
            return self.constant(self.values.needed(blob), blob.dtype)
        return blob
