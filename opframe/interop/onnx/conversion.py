"""The table of converters, and what a converter sees of its node and of the net so far.

A converter is a function that appends the ops for one type of ONNX node:

    @converts("Flatten")
    def flatten(node, X):
        return as_matrix(X, node.attrs.get("axis", 1))
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from opframe.errors import FormatError
from opframe.graph.net import Net
from opframe.graph.nodes import Blob
from opframe.graph.state import Param, Stored
from opframe.interop.building import freeze, listed
from opframe.interop.onnx.folding import LONGEST_SIZE, MOST_FOLDED, fold, is_small, simplest
from opframe.ops.shorthands import arange, reshaped
from opframe.schema.declaration import as_tuple
from opframe.schema.size import Dim, Size
from opframe.schema.tensor import Array, Shape, TensorType


@dataclass(frozen=True)
class TensorList:
    """One of ONNX's sequences. Its length is known at import, so the net only ever sees its tensors."""

    items: tuple[Blob, ...]


@dataclass(frozen=True)
class BlockedMatrix:
    """The inputs of a DequantizeLinear with blocks. A product with its result can read these narrow weights instead."""

    axis: int
    block_size: int
    codes: Array
    scales: Array
    zero_points: Array | None = None


Operand = Blob | TensorList
Converted = Operand | Param | tuple[Operand | None, ...]  # the outputs of a node; a `Param` becomes a weight of the net
Element = Dim | float | Blob  # one number of a small tensor: its value if the import knows it, else a scalar blob
Subgraph = Callable[[Sequence[Operand]], list[Operand]]  # appends a body's nodes, from its inputs to its outputs
B = TypeVar("B", bound=Blob | None)
F = TypeVar("F", bound=Callable[..., Converted])

CONVERTERS: dict[str, Callable[..., Converted]] = {}
TAKE_SEQUENCES: set[str] = set()
VENDOR_OPS = {("com.microsoft", "MatMulNBits")}  # ONNX has no schema of these, so their converters check the nodes


def converts(*op_types: str, sequences: bool = False) -> Callable[[F], F]:
    """Registers `f(node, *inputs)`, which appends ops and gives the node's outputs. An absent input is `None`.

    The node has been checked against ONNX's schema. Trailing outputs that nothing reads may be left off; see
    `node.wants`. An input can be a `TensorList` only if `sequences` is set.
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


class KnownValues:
    """What the import knows about the blobs of a net, above all the values of small tensors that no feed changes."""

    def __init__(self, net: Net) -> None:
        self.net = net
        self.known: dict[Blob, Array] = {}
        self.blocked: dict[Blob, BlockedMatrix] = {}
        self._fed: set[Blob] = set()  # those that depend on the data of an input
        self._frozen: set[Blob] = set()
        self._named: dict[Dim, Blob] = {}  # for a long size, the AsSize whose output names it

    def source(self, blob: Blob) -> Blob:
        """Takes note of an input, a param or a constant, and gives it back."""
        held = blob._held.stored if isinstance(blob._held, Param) else blob._held
        if held is None:
            self._fed.add(blob)
        elif is_small(blob.type) and blob not in self.known:
            self.known[blob] = held.on_host() if isinstance(held, Stored) else simplest(np.array(held), blob.type)
        return blob

    def constant(self, value: Array | Dim, tensor: TensorType) -> Blob:
        array = simplest(value, tensor)
        return self.source(self.net._constant(tensor, _held_as(array)))

    def fold_from(self, first: int) -> None:
        """Computes what it can of the ops from index `first` on. An op that reads only constants becomes a constant."""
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
                        blob._op, blob._held = None, _held_as(array)
                    continue
            kept.append(op)
        ops[first:] = kept

    def shortened(self, size: Dim, longest: int = LONGEST_SIZE) -> Dim:
        """Gives the size, or a new name for it if its text is long. An expression can double with each layer."""
        if len(str(size)) <= longest:
            return size
        if size not in self._named or self._named[size]._op not in self.net._ops:  # a body takes its ops away
            self._named[size] = self.net._add("AsSize", [self.constant(size, TensorType((), "int64"))])
        return self._named[size].shape[1]

    def with_short_sizes(self, blob: Blob) -> Blob:
        return reshaped(blob, [*map(self.shortened, blob.shape)])

    def is_fed(self, blob: Blob) -> bool:
        """Tells whether the blob depends on the data of an input."""
        return blob in self._fed

    def freeze(self, blob: Blob) -> None:
        """Freezes the params that a setting or a statistic is computed from, so that training leaves them alone."""
        if blob not in self._fed:
            for source in _upstream(blob, self._frozen):
                freeze(source)

    def needed(self, blob: Blob) -> Array:
        """Gives the value of a blob that has to become an attribute, or raises `NeedsValues`."""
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


def _held_as(array: Array) -> Stored | Shape:
    """Gives what a constant blob holds for this value: the array, or its elements if some are symbolic sizes."""
    return tuple(array.ravel().tolist()) if array.dtype == object else Stored(array)


def _upstream(blob: Blob, seen: set[Blob]) -> Iterator[Blob]:
    waiting = [blob]
    while waiting:
        if (blob := waiting.pop()) is not None and blob not in seen:
            seen.add(blob)
            waiting += blob._op.inputs if blob._op else ()
            yield blob


@dataclass
class NodeContext:
    """One node as its converter sees it, with helpers that append ops and read the values known at import."""

    type: str
    opset: int
    attrs: dict[str, Any]
    values: KnownValues
    outputs: list[str]  # an empty name is an absent output
    read_outputs: list[bool]
    reads_initializer: bool  # whether its first input is an initializer

    def wants(self, output: int) -> bool:
        """Tells whether anything reads the output at this position."""
        return output < len(self.read_outputs) and self.read_outputs[output]

    def add(self, op: str, *inputs: object, **attrs: Any) -> Blob:
        """Appends a built-in op that has one output."""
        return self.values.net._add(op, inputs, **attrs)

    def add_all(self, op: str, *inputs: object, **attrs: object) -> tuple[Blob, ...]:
        """Appends a built-in op, and gives all its outputs."""
        return as_tuple(self.add(op, *inputs, **attrs))

    def choice(self, name: str, *choices: str) -> str:
        """Gives a string attribute, which must be one of `choices`. The first of them is its default."""
        if (value := self.attrs.get(name) or choices[0]) not in choices:
            raise FormatError(f"{self.type} needs {name} to be one of {choices}, but it is {value!r:.80}")
        return value

    def arange(self, length: Dim, dtype: DTypeLike = np.int64) -> Blob:
        if isinstance(length, int) and 0 <= length <= MOST_FOLDED:
            return self.constant(np.arange(length), dtype)
        return arange(self.values.net, length, dtype)

    def full(self, shape: Sequence[Dim], value: float, dtype: DTypeLike) -> Blob:
        return self.add("Expand", np.array(value, dtype), shape=shape)

    def pick(self, *names: str) -> dict[str, Any]:
        """Gives those of these attributes that the node has."""
        return {name: self.attrs[name] for name in names if name in self.attrs}

    def constant(self, value: object, dtype: DTypeLike = "int64") -> Blob:
        """Makes a constant of numbers or symbolic sizes."""
        array = value if isinstance(value, np.ndarray) else np.array(value, object)
        return self.values.constant(array, TensorType(array.shape, dtype))

    def knows(self, blob: Blob) -> bool:
        return blob in self.values.known or isinstance(blob._held, Stored)

    def items(self, blob: Blob | None, attribute: str = "") -> Any:
        """Gives the elements of an input at import.

        If the input is absent, it gives the `attribute` that older opsets have in its place, or else `None`.
        """
        if blob is None:
            return self.attrs.get(attribute)
        return tuple(self.values.needed(blob).ravel().tolist())

    def numbers(self, blob: Blob | None, attribute: str = "") -> Any:
        """Does as `items`, and refuses symbolic sizes."""
        items = self.items(blob, attribute)
        if blob is not None and self.values.needed(blob).dtype == object:
            raise NeedsValues(f"{self.type} needs numbers in {blob.name!r}, but has {items}; fix them in inputs=")
        return items

    def fixed_sizes(self, why: str, sizes: Sequence[Dim]) -> list[int]:
        """Gives the sizes as integers, and refuses symbolic ones. `why` says in the error what they are needed for."""
        if len(fixed := [size for size in sizes if not isinstance(size, Size)]) < len(sizes):
            raise NeedsValues(f"{self.type} needs fixed sizes for {why}, but has {tuple(sizes)}; give them in inputs=")
        return fixed

    def scalar(self, blob: Blob | None, default: float) -> Any:
        """Gives the one number that an input holds at import, or `default` if the input is absent."""
        items = (default,) if blob is None else self.numbers(blob)
        if len(items) != 1:
            raise FormatError(f"{self.type} needs one value, but is given {blob}")
        return items[0]

    def setting(self, blob: B) -> B | Blob:
        """Turns a param of one element, such as a bound or an exponent, into a constant, which passes can fuse."""
        if blob is not None and isinstance(blob._held, Param) and blob.shape == (1,):
            return self.constant(self.values.needed(blob), blob.dtype)
        return blob
