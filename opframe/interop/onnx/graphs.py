"""The nodes of one ONNX graph, the model's own or a body's, appended to a net."""

import functools
import itertools
from collections import ChainMap, Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx

from opframe.errors import FormatError
from opframe.graph.nodes import Blob
from opframe.graph.state import Param
from opframe.interop import building
from opframe.interop.building import blamed_on, listed
from opframe.interop.onnx.conversion import CONVERTERS, TAKE_SEQUENCES, VENDOR_OPS, Node, Subgraph, TensorList, Values
from opframe.interop.onnx.functions import (
    DEEPEST_CALLS,
    MOST_NODES,
    LocalFunctions,
    bodies_in,
    called,
    standard_function,
)
from opframe.interop.onnx.halves import SUMMING_FUNCTIONS, in_float32
from opframe.interop.onnx.refusals import Refusals
from opframe.interop.onnx.tensors import array_of
from opframe.schema.declaration import as_tuple


class Names:
    """What a graph defines and reads. A node also reads whatever its bodies take from around them."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        if graph.sparse_initializer:
            raise FormatError("sparse initializers are not supported")
        self.initializers = {tensor.name: tensor for tensor in graph.initializer}
        self.reads = [[*node.input, *(n for body in bodies_in(node) for n in Names(body).free)] for node in graph.node]
        self.writes = [list(node.output) for node in graph.node]
        self.read = {name for names in self.reads for name in names} | {value.name for value in graph.output}
        counts = Counter(tensor.name for tensor in graph.initializer)
        counts.update(value.name for value in graph.input if value.name not in self.initializers)
        counts.update(name for names in self.writes for name in names if name)
        if twice := [name for name, count in counts.items() if count > 1]:
            raise FormatError(f"it defines {listed(twice)} more than once")
        self.defined = set(counts)
        self.free: list[str] = sorted(self.read - {"", *self.defined})


@functools.cache
def _checker_for(opset: int) -> Any:
    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = onnx.IR_VERSION, {"": opset}
    return context


def _check(proto: onnx.NodeProto, opset: int) -> None:
    if proto.domain or proto.op_type == "Constant" or bodies_in(proto):
        # The checker knows one spelling of the domain, would look for a constant's external data itself, and
        # cannot see the names around a body.
        given = () if proto.op_type == "Constant" else proto.attribute
        empty = onnx.GraphProto(name="body")
        kept = [onnx.AttributeProto(name=a.name, type=a.type, g=empty) if a.type == a.GRAPH else a for a in given]
        proto = onnx.NodeProto(op_type=proto.op_type, input=proto.input, output=proto.output, attribute=kept)
    try:
        onnx.checker.check_node(proto, _checker_for(opset))
    except onnx.checker.ValidationError as error:
        problem = str(error).partition("\n")[0]
        raise FormatError(f"it is not a valid {proto.op_type} of opset {opset}: {problem!r:.300}") from None


@dataclass
class Model:
    """What all the graphs of a model share."""

    source: str
    file: Path | None
    values: Values
    functions: LocalFunctions
    replacements: dict[str, Any] = field(default_factory=dict)  # from params=, for the weights that nodes make
    inner_nodes: int = 0  # how many of bodies and functions have been read
    depth: int = 0  # of the function that is being read


class Scope:
    """One reading of a graph. Only the model's own graph names its blobs, since the names of bodies may repeat."""

    def __init__(
        self, model: Model, graph: onnx.GraphProto, opset: int, outer: Mapping[str, Any] | None = None, place: str = ""
    ) -> None:
        self.model, self.graph, self.names, self.net = model, graph, Names(graph), model.values.net
        self.blobs: ChainMap[str, Any] = ChainMap({}, outer or {})  # type: ignore[arg-type]
        self._opset, self._place, self._is_body = opset, place, outer is not None
        model.inner_nodes += len(graph.node) * self._is_body
        if model.inner_nodes > MOST_NODES:
            raise FormatError(f"its bodies and functions come to more than the limit of {MOST_NODES:,} nodes")

    def add_weight(self, name: str, cell: Param) -> None:
        is_taken = self._is_body and (name in self.net._reserved or name in self.net._blobs)
        own = self.net._fresh_name(name) if is_taken else name
        if cell.type.ndim == 0:  # exporters store the literals of a formula as initializers too
            blob = self.net._constant(cell.type, cell.stored, own)
        else:
            blob = building.add_weight(self.net, own, cell)
        self.blobs[name] = self.model.values.source(blob)

    def add_nodes(self, refusals: Refusals | None = None) -> list[Any]:
        """Gives the graph's outputs. With `refusals` it goes on past a node that fails, to find every reason."""
        for index in building.dependency_order(self.names.reads, self.names.writes):
            proto, writes = self.graph.node[index], self.names.writes[index]
            place = self._place + (f", node {proto.name!r}" if proto.name else f", node {index}")
            if refusals is None:
                self._add_node(proto, writes, place)
                continue
            if not refusals.would_fail(proto) and all(name in self.blobs for name in self.names.reads[index] if name):
                with refusals.noting(is_guess=any(name in refusals.guessed for name in self.names.reads[index])):
                    self._add_node(proto, writes, place)
            refusals.stand_in(self.names.reads[index], writes, self.blobs, self.model.values)
        if refusals is not None:
            refusals.raise_any()
        return [self.blobs[value.name] for value in self.graph.output]

    def _add_node(self, proto: onnx.NodeProto, writes: list[str], place: str) -> None:
        model, first = self.model, len(self.net._ops)
        with blamed_on(model.source, place), self.net._added_at(model.source + place):
            wanted = [bool(name) and name in self.names.read for name in writes]
            outputs = as_tuple(self._results_of(proto, wanted, place))
            if any(wanted[len(outputs) :]):
                raise FormatError(f"{proto.op_type} gives {len(outputs)} outputs here, but the node has {len(writes)}")
            if not self._is_body:  # a size that a body names would change from step to step
                outputs = tuple(map(model.values.with_short_sizes, outputs))
            for name, output in zip(writes, outputs):
                if not name or output is None:
                    continue
                if isinstance(output, Blob) and not self._is_body:
                    self.blobs[name] = building.named(output, name, self.names.defined)
                elif not isinstance(output, Param):
                    self.blobs[name] = output
                elif name in model.replacements and not self._is_body:
                    self.add_weight(name, building.given_weight(name, model.replacements.pop(name), output.type))
                else:
                    self.add_weight(name, output)
            model.values.fold_from(first)

    def _results_of(self, proto: onnx.NodeProto, wanted: list[bool], place: str) -> Any:
        inputs, op = [self.blobs[name] if name else None for name in proto.input], proto.op_type
        is_plugin = building.is_plugin_op(op)
        if not is_plugin and (local := self.model.functions.called_by(proto)):
            return self._call(
                *called(local, proto, local.attribute_proto, wanted, self._opset), inputs, f"{place}, {op}"
            )
        if not is_plugin and (proto.domain, op) not in VENDOR_OPS:
            _check(proto, self._opset)
            if op not in CONVERTERS:
                expand = functools.partial(self._expand, proto, wanted, f"{place}, {op}")
                return in_float32(expand, inputs) if op in SUMMING_FUNCTIONS else expand(*inputs)
        if (is_plugin or op not in TAKE_SEQUENCES) and any(isinstance(given, TensorList) for given in inputs):
            raise FormatError(f"{op} takes tensors, but is given a sequence")
        attrs = {attribute.name: self._attribute_value(attribute, place) for attribute in proto.attribute}
        if is_plugin:
            while inputs and inputs[-1] is None:  # the plugin need not declare what the node leaves out
                inputs.pop()
            return self.net.add(op, inputs, **attrs)
        reads_initializer = bool(inputs) and proto.input[0] in self.names.initializers
        node = Node(op, self._opset, attrs, self.model.values, list(proto.output), wanted, reads_initializer)
        return CONVERTERS[op](node, *inputs)

    def _expand(self, proto: onnx.NodeProto, wanted: list[bool], place: str, *inputs: Any) -> Any:
        function, defaults = standard_function(proto, self._opset, inputs)
        return self._call(*called(function, proto, defaults, wanted, self._opset), [*inputs], place)

    def _call(self, graph: onnx.GraphProto, opset: int, wanted: list[bool], inputs: list[Any], place: str) -> Any:
        """`graph` is a function's body, with only the outputs that are wanted."""
        body = Scope(self.model, graph, opset, {}, place)
        body.blobs.update(itertools.zip_longest([value.name for value in graph.input], inputs[: len(graph.input)]))
        if self.model.depth >= DEEPEST_CALLS:
            raise FormatError(f"its functions nest past the limit of {DEEPEST_CALLS} levels")
        self.model.depth += 1
        try:
            results = iter(body.add_nodes())
        finally:
            self.model.depth -= 1
        return tuple(next(results) if is_wanted else None for is_wanted in wanted)

    def _attribute_value(self, attribute: onnx.AttributeProto, place: str) -> Any:
        if attribute.type == attribute.TENSOR:
            return array_of(attribute.t, self.model.file)
        if attribute.type == attribute.GRAPH:
            return self._subgraph(attribute.g, f"{place}, {attribute.name}")
        value = onnx.helper.get_attribute_value(attribute)
        if attribute.type == attribute.STRINGS:
            return tuple(text.decode() for text in value)
        return value.decode() if isinstance(value, bytes) else tuple(value) if isinstance(value, list) else value

    def _subgraph(self, graph: onnx.GraphProto, place: str) -> Subgraph:
        def append(operands: Sequence[Any]) -> list[Any]:
            body = Scope(self.model, graph, self._opset, self.blobs, place)
            weights, names = body.names.initializers, [value.name for value in graph.input]
            if len(operands) > len(names) or not weights.keys() >= set(names[len(operands) :]):
                raise FormatError(f"its body takes {len(names)} inputs, but is given {len(operands)}")
            body.blobs.update(zip(names, operands))
            for name, proto in weights.items():
                if name in body.names.read and name not in names[: len(operands)]:
                    body.add_weight(name, building.weight(array_of(proto, self.model.file)))
            return body.add_nodes()

        return append
