"""The nodes of one ONNX graph, the model's own or a body's, appended to a net."""

from collections import ChainMap, Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx

from opframe.errors import FormatError
from opframe.graph.nodes import Blob
from opframe.graph.state import Param
from opframe.interop import building
from opframe.interop.building import blamed_on, listed
from opframe.interop.onnx.conversion import CONVERTERS, Node, Subgraph, Values
from opframe.interop.onnx.tensors import array_of
from opframe.schema.declaration import as_tuple


def _bodies(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.type == attribute.GRAPH]


def all_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        for body in _bodies(node):
            yield from all_nodes(body)


class Names:
    """What a graph defines and reads. A node also reads whatever its bodies take from around them."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        if graph.sparse_initializer:
            raise FormatError("sparse initializers are not supported")
        self.initializers = {tensor.name: tensor for tensor in graph.initializer}
        self.reads = [[*node.input, *(n for body in _bodies(node) for n in Names(body).free)] for node in graph.node]
        self.writes = [list(node.output) for node in graph.node]
        self.read = {name for names in self.reads for name in names} | {value.name for value in graph.output}
        counts = Counter(tensor.name for tensor in graph.initializer)
        counts.update(value.name for value in graph.input if value.name not in self.initializers)
        counts.update(name for names in self.writes for name in names if name)
        if twice := [name for name, count in counts.items() if count > 1]:
            raise FormatError(f"it defines {listed(twice)} more than once")
        self.defined = set(counts)
        self.free: list[str] = sorted(self.read - {"", *self.defined})


@dataclass
class Model:
    """What all the graphs of a model share."""

    source: str
    file: Path | None
    opset: int
    values: Values
    replacements: dict[str, Any] = field(default_factory=dict)  # from params=, for the weights that nodes make

    def __post_init__(self) -> None:
        self._checker = onnx.checker.C.CheckerContext()
        self._checker.ir_version, self._checker.opset_imports = onnx.IR_VERSION, {"": self.opset}

    def check(self, proto: onnx.NodeProto) -> None:
        if proto.domain or proto.op_type == "Constant" or _bodies(proto):
            # The checker knows one spelling of the domain, would look for a constant's external data itself, and
            # cannot see the names around a body.
            given = () if proto.op_type == "Constant" else proto.attribute
            empty = onnx.GraphProto(name="body")
            kept = [onnx.AttributeProto(name=a.name, type=a.type, g=empty) if a.type == a.GRAPH else a for a in given]
            proto = onnx.NodeProto(op_type=proto.op_type, input=proto.input, output=proto.output, attribute=kept)
        try:
            onnx.checker.check_node(proto, self._checker)
        except onnx.checker.ValidationError as error:
            problem = str(error).partition("\n")[0]
            raise FormatError(f"it is not a valid {proto.op_type} of opset {self.opset}: {problem!r:.300}") from None


class Scope:
    """One reading of a graph. Only the model's own graph names its blobs, since the names of bodies may repeat."""

    def __init__(
        self, model: Model, graph: onnx.GraphProto, outer: Mapping[str, Blob] | None = None, place: str = ""
    ) -> None:
        self.model, self.graph, self.names, self.net = model, graph, Names(graph), model.values.net
        self.blobs: ChainMap[str, Blob] = ChainMap({}, outer or {})  # type: ignore[arg-type]
        self._place, self._is_body = place, outer is not None

    def add_weight(self, name: str, cell: Param) -> None:
        is_taken = self._is_body and (name in self.net._reserved or name in self.net._blobs)
        own = self.net._fresh_name(name) if is_taken else name
        if cell.type.ndim == 0:  # exporters store the literals of a formula as initializers too
            blob = self.net._constant(cell.type, cell.stored, own)
        else:
            blob = building.add_weight(self.net, own, cell)
        self.blobs[name] = self.model.values.source(blob)

    def add_nodes(self) -> list[Blob]:
        """Gives the graph's outputs."""
        for index in building.dependency_order(self.names.reads, self.names.writes):
            proto = self.graph.node[index]
            place = self._place + (f", node {proto.name!r}" if proto.name else f", node {index}")
            with blamed_on(self.model.source, place), self.net._added_at(self.model.source + place):
                self._add_node(proto, self.names.writes[index], place)
        return [self.blobs[value.name] for value in self.graph.output]

    def _add_node(self, proto: onnx.NodeProto, writes: list[str], place: str) -> None:
        model, first = self.model, len(self.net._ops)
        attrs = {attribute.name: self._attribute_value(attribute, place) for attribute in proto.attribute}
        wanted = [bool(name) and name in self.names.read for name in writes]
        inputs = [self.blobs[name] if name else None for name in proto.input]
        if building.is_plugin_op(proto.op_type):
            while inputs and inputs[-1] is None:  # the plugin need not declare what the node leaves out
                inputs.pop()
            result = self.net.add(proto.op_type, inputs, **attrs)
        else:
            model.check(proto)
            reads_initializer = bool(inputs) and proto.input[0] in self.names.initializers
            node = Node(proto.op_type, model.opset, attrs, model.values, writes, wanted, reads_initializer)
            result = CONVERTERS[proto.op_type](node, *inputs)
        outputs = as_tuple(result)
        if any(wanted[len(outputs) :]):
            raise FormatError(f"{proto.op_type} gives {len(outputs)} outputs here, but the node has {len(writes)}")
        for name, output in zip(writes, outputs):
            if isinstance(output, Blob) and name:
                self.blobs[name] = output if self._is_body else building.named(output, name, self.names.defined)
            elif name in model.replacements and not self._is_body:
                self.add_weight(name, building.given_weight(name, model.replacements.pop(name), output.type))
            elif name:
                self.add_weight(name, output)
        model.values.fold_from(first)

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
        def append(operands: Sequence[Blob]) -> list[Blob]:
            body = Scope(self.model, graph, self.blobs, place)
            weights, names = body.names.initializers, [value.name for value in graph.input]
            if len(operands) > len(names) or not weights.keys() >= set(names[len(operands) :]):
                raise FormatError(f"its body takes {len(names)} inputs, but is given {len(operands)}")
            body.blobs.update(zip(names, operands))
            for name, proto in weights.items():
                if name in body.names.read and name not in names[: len(operands)]:
                    body.add_weight(name, building.weight(array_of(proto, self.model.file)))
            return body.add_nodes()

        return append
