"""Turns finished graphs into ONNX's messages, without dead nodes and with a unique name for each value."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping

import numpy as np
import onnx
from onnx import helper

from opframe.graph.printing import printable
from opframe.interop.onnx.exporting.builder import OnnxGraph, OnnxNode, OnnxValue
from opframe.schema.size import Size
from opframe.schema.tensor import Array, Shape


def prune(graph: OnnxGraph) -> set[OnnxValue]:
    """Drops the nodes that no output needs. It gives every value that is read, in the bodies too."""
    live, kept = {value for value, _ in graph.outputs}, []
    for node in reversed(graph.nodes):
        if not live.isdisjoint(node.outputs):
            kept.append(node)
            live.update(filter(None, node.inputs), *map(prune, _bodies(node)))
    graph.nodes = kept[::-1]
    return live


def _bodies(node: OnnxNode) -> Iterator[OnnxGraph]:
    return (attribute for attribute in node.attrs.values() if isinstance(attribute, OnnxGraph))


class Protos:
    """Makes the messages of one model. `store` makes the message for an array."""

    def __init__(self, store: Callable[[Array], onnx.TensorProto]) -> None:
        self._store = store
        self._names: dict[OnnxValue, str] = {}
        self._taken: set[str] = set()
        self._clashes: Counter[str] = Counter()

    def name(self, value: OnnxValue) -> str:
        """The first value to ask for a name gets it."""
        if value not in self._names:
            name = stem = printable(value.name)
            while name in self._taken:
                self._clashes[stem] += 1
                name = f"{stem}_{self._clashes[stem]}"
            self._names[value] = name
            self._taken.add(name)
        return self._names[value]

    def main(
        self, graph: OnnxGraph, name: str, outputs: list[str], params: Mapping[OnnxValue, Array]
    ) -> onnx.GraphProto:
        """Makes the main graph. Inputs, outputs and params get their names in that order.

        Those whose names need no escaping come before all others, so that an escaped name never displaces one.
        """
        _own_outputs(graph, outputs)
        public = [*(value for value, _ in (*graph.inputs, *graph.outputs)), *params]
        firsts = {value.name: value for value in reversed(public) if printable(value.name) == value.name}
        for value in (*firsts.values(), *public):
            self.name(value)
        proto = self._graph(graph, printable(name) or "net")
        for value, array in params.items():
            proto.initializer.append(self._store(array))
            proto.initializer[-1].name = self.name(value)
        return proto

    def _graph(self, graph: OnnxGraph, name: str) -> onnx.GraphProto:
        def typed(value: OnnxValue, shape: Shape) -> onnx.ValueInfoProto:
            # A size in a body may differ from step to step, so it has no name.
            sizes = [(None if graph.outer else str(n)) if isinstance(n, Size) else n for n in shape]
            return helper.make_tensor_value_info(self.name(value), helper.np_dtype_to_tensor_dtype(value.dtype), sizes)

        inputs, outputs = ([typed(*pair) for pair in pairs] for pairs in (graph.inputs, graph.outputs))
        return helper.make_graph([self._node(node) for node in graph.nodes], name, inputs, outputs)

    def _node(self, node: OnnxNode) -> onnx.NodeProto:
        attrs = dict(node.attrs)
        for key, attribute in node.attrs.items():
            if isinstance(attribute, OnnxGraph):
                _own_outputs(attribute, ["result"] * len(attribute.outputs))
                attrs[key] = self._graph(attribute, key)
            elif isinstance(attribute, np.ndarray):
                attrs[key] = self._store(attribute)
        inputs = [self.name(value) if value else "" for value in node.inputs]
        while inputs and not inputs[-1]:
            inputs.pop()
        outputs = [*map(self.name, node.outputs)]
        return helper.make_node(node.op, inputs, outputs, outputs[0], **attrs)


def _own_outputs(graph: OnnxGraph, names: list[str]) -> None:
    """Makes each output a distinct value that a node of this graph gives, adding an Identity where one is needed.

    An input of the main graph may also be an output, if it is under the same name.
    """
    free = {value for node in graph.nodes if node.op != "Constant" for value in node.outputs}
    made = free | {value for node in graph.nodes for value in node.outputs}
    for position, ((value, shape), name) in enumerate(zip(graph.outputs, names)):
        if value in free:
            free.remove(value)
            value.name = name
        elif graph.outer or value in made or value.name != name:
            copy = OnnxValue(value.builder, value.dtype, name)
            graph.nodes.append(OnnxNode("Identity", [value], [copy], {}))
            graph.outputs[position] = copy, shape
