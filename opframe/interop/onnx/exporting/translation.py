"""Translates the ops of a net into ONNX's.

An op is written by the first of these that takes the call: its writer, its pointwise rule, its composition, its indexed
rule.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from opframe.errors import FormatError, ShapeError
from opframe.graph.core import NetCore
from opframe.graph.expansion import DEEPEST_COMPOSITION, compose, in_float32, in_other_order
from opframe.graph.net import Net
from opframe.graph.nodes import Blob, Op
from opframe.graph.rewriting import check_stands_for, needed_ops, placeholder
from opframe.graph.state import Stored
from opframe.interop.onnx.exporting.builder import Builder, OnnxValue
from opframe.interop.onnx.exporting.loops import write_loop
from opframe.interop.onnx.exporting.primitives import primitive
from opframe.interop.onnx.exporting.sizes import SizeValues
from opframe.loops import nodes
from opframe.loops.loop import operands_of
from opframe.loops.rules import formula_of, loop_of
from opframe.schema.declaration import as_tuple
from opframe.schema.size import Size, at_least
from opframe.schema.tensor import Shape, broadcast_shapes
from opframe.schema.widening import widened_positions

Results = OnnxValue | Sequence[OnnxValue] | None
Writer = TypeVar("Writer", bound=Callable[..., Results])
_writers: dict[str, Callable[..., Results]] = {}


def writes(*ops: str, channels_first: bool = False) -> Callable[[Writer], Writer]:
    """Registers `f(call, *values)` for built-in ops. It gives the results, or `None` to turn the call down."""

    def register(writer: Writer) -> Writer:
        def in_its_order(call: ExportCall, *inputs: OnnxValue | None) -> Results:
            if channels_first and call.attrs["order"] != "NCHW":
                return call.composed(lambda *blobs: in_other_order(blobs[0].net, call.op, *blobs))
            return writer(call, *inputs)

        _writers.update(dict.fromkeys(ops, in_its_order))
        return writer

    return register


class Translation:
    """What all the graphs of one model share."""

    def __init__(self) -> None:
        self.builder = Builder()
        self.refused: dict[str, dict[str, None]] = {}  # by reason, the names of the ops
        self.advancing_keys: set[OnnxValue] = set()  # the random keys that each run of the net moves on
        self._size_names: set[str] = set()
        self._depth = 0

    def write(
        self, net: NetCore, given: Mapping[Blob, OnnxValue], results: Sequence[Blob], sizes: SizeValues
    ) -> list[OnnxValue]:
        """Writes the ops that `results` need, and gives their values. `given` has those of inputs and params."""
        values, sources = dict(given), set(given.values())
        self._size_names |= net._size_names

        def value_of(blob: Blob) -> OnnxValue:
            if blob not in values:
                values[blob] = _constant(blob, sizes)
            return values[blob]

        for op in needed_ops(net._ops, results, data_only=True):
            inputs = [None if x is None or o.shape_only else value_of(x) for o, x in op._schema.by_input(op.inputs)]
            for blob, value in zip(op.outputs, ExportCall(self, op, inputs, sizes).results(), strict=True):
                values[blob] = value
                sizes.note(value, blob.shape)
                if value.array is None and value not in inputs and value not in sources and not self._depth:
                    value.name = blob.name
        return [*map(value_of, results)]

    def compose(self, call: "ExportCall", function: Callable[..., Blob | Sequence[Blob]]) -> list[OnnxValue]:
        if self._depth == DEEPEST_COMPOSITION:
            raise FormatError(f"{call.op.type}: compositions nest past the limit of {DEEPEST_COMPOSITION} levels")
        net = Net(call.op.type)
        net._size_names |= self._size_names
        blobs = [placeholder(net, tensor) for tensor in call.op._typed.inputs]
        with net._added_at(call.op.origin):
            results = as_tuple(function(*blobs))
        for old, new in zip(call.op.outputs, results):
            check_stands_for(call.op, old, new)
        given = {blob: value for blob, value in zip(blobs, call.inputs) if blob is not None and value}
        self._depth += 1
        try:
            return self.write(net, given, results, call.sizes)
        finally:
            self._depth -= 1


def _constant(blob: Blob, sizes: SizeValues) -> OnnxValue:
    if isinstance(blob._held, Stored):
        return sizes.builder.constant(blob._held.on_host())
    assert isinstance(blob._held, tuple)
    if not blob.ndim:
        return sizes.scalar(blob._held[0]).cast(blob.dtype)
    vector = sizes.vector(blob._held)
    return (vector if blob.ndim == 1 else sizes.reshape(vector, blob.shape)).cast(blob.dtype)


class ExportCall:
    """One op as its writer sees it. An input that is absent, or whose shape alone is used, is `None`."""

    def __init__(self, translation: Translation, op: Op, inputs: Sequence[OnnxValue | None], sizes: SizeValues) -> None:
        self.translation, self.op, self.inputs, self.sizes, self.builder = translation, op, inputs, sizes, sizes.builder
        self.attrs, self.shape, self.dtype = op.attrs, op.outputs[0].shape, op.outputs[0].dtype
        self.shapes: list[Shape] = [() if blob is None else blob.shape for blob in op.inputs]

    @property
    def is_empty(self) -> bool:
        return any(0 in shape for shape in self.shapes)

    @property
    def is_nonempty_float32(self) -> bool:
        """Tells whether the result is float32 and no input is empty. Every runtime takes such a call."""
        return self.dtype == np.float32 and not self.is_empty

    def onnx_op(self, *inputs: OnnxValue | float | None, op: str | None = None, **attrs: object) -> OnnxValue:
        """Adds ONNX's op of the same name, or else `op`."""
        return self.builder.op(op or self.op.type, *inputs, **attrs)

    def pick(self, *names: str) -> dict[str, Any]:
        """Gives these attributes, for an op of ONNX that has them under the same names."""
        return {name: self.attrs[name] for name in names}

    def composed(self, function: Callable[..., Blob | Sequence[Blob]]) -> list[OnnxValue]:
        """Writes what `function` builds with opframe's own ops from blobs that stand for the inputs."""
        return self.translation.compose(self, function)

    def results(self) -> Sequence[OnnxValue]:
        op, schema = self.op, self.op._schema
        if all(0 in blob.shape for blob in op.outputs) and not schema.decides:
            return [self.sizes.full(blob.shape, 0, blob.dtype) for blob in op.outputs]
        if schema.view and (X := self.inputs[0]):
            return [X if self.shape == self.shapes[0] else self.sizes.reshape(X, self.shape, self.shapes[0])]
        if widened_positions(schema, op._typed.inputs):
            return self.composed(lambda *blobs: in_float32(next(x for x in blobs if x is not None).net, op, *blobs))
        if op._key in _writers and (written := _writers[op._key](self, *self.inputs)) is not None:
            return as_tuple(written)
        if schema.is_pointwise:
            return self._formula()
        reason = "only a kernel or a reference, where a composition or a rule is needed"
        if schema.rules.composition:
            try:
                return self.composed(functools.partial(compose, schema, op._typed))
            except (TypeError, ShapeError):
                if not op._typed.names:
                    raise
                reason = "a composition that needs numbers for its sizes, so give the inputs fixed shapes"
        if schema.has_loop and self._may_have_negative_size():
            reason = "a rule that needs the sign of a symbolic attribute, so give the inputs fixed shapes"
        elif schema.has_loop:
            return write_loop(loop_of(schema, op._typed), self.inputs, self.sizes)
        self.translation.refused.setdefault(reason, {})[op.type] = None
        return [OnnxValue(self.builder, blob.dtype, blob.name) for blob in op.outputs]

    def _may_have_negative_size(self) -> bool:
        """A rule is traced with a name for each size, and a name stands for 0 or more."""
        signed = [name for name, one in self.op._schema.attrs.items() if one.minimum is None or one.minimum < 0]
        sizes = [size for name in signed for size in as_tuple(self.attrs.get(name)) if isinstance(size, Size)]
        return any(at_least(size, 0) is None for size in sizes)

    def _formula(self) -> list[OnnxValue]:
        """ONNX broadcasts as a pointwise op does, but a result need not depend on every operand."""
        formula, builder = formula_of(self.op._schema, self.op._typed), self.builder

        def apply(step: nodes.Node, *operands: OnnxValue) -> OnnxValue:
            return builder.constant(step.number) if step.op == "Constant" else primitive(step.op, operands, step.dtype)

        values = formula.evaluate([value for value in self.inputs if value], apply)
        shapes = dict(zip(operands_of(formula.operand_dtypes), (x.shape for x in self.op.inputs if x is not None)))
        for position, result in enumerate(formula.results):
            read = [shapes[step] for step in nodes.walk([result]) if step in shapes]
            if broadcast_shapes((), *read) != self.shape:
                values[position] = self.sizes.expand(values[position], self.shape)
        return values
