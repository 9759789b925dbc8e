"""Finished graphs as ONNX's messages: without dead nodes, and with a name of its own for each value."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping

import numpy as np
import onnx
from onnx import helper

from opframe.graph.printing import printable
from opframe.interop.onnx.exporting.builder import Graph, Node, Value
from opframe.schema.size import Size
from opframe.schema.tensor import Array, Shape


def prune(graph: Graph) -> set[Value]:
    """Drop the nodes that no output needs. Gives every value that is read, in its bodies too."""
    live, kept = {value for value, _ in graph.outputs}, []
    for node in reversed(graph.nodes):
        if not live.isdisjoint(node.outputs):
            kept.append(node)
            live.update(filter(None, node.inputs), *map(prune, _bodies(node)))
    graph.nodes = kept[::-1]
    return live


def _bodies(node: Node) -> Iterator[Graph]:
    return (attribute for attribute in node.attrs.values() if isinstance(attribute, Graph))


class Protos:
    """`store` makes the message for an array."""

    def __init__(self, store: Callable[[Array], onnx.TensorProto]) -> None:
        self._store = store
        self._names: dict[Value, str] = {}
        self._taken: set[str] = set()
        self._clashes: Counter[str] = Counter()

    def name(self, value: Value) -> str:
        """The first value to ask for a name gets it."""
        if value not in self._names:
            name = stem = printable(value.name)
            while name in self._taken:
                self._clashes[stem] += 1
                name = f"{stem}_{self._clashes[stem]}"
            self._names[value] = name
            self._taken.add(name)
        return self._names[value]

    def main(self, graph: Graph, name: str, outputs: list[str], params: Mapping[Value, Array]) -> onnx.GraphProto:
        """Inputs, outputs and params are named in that order, but first those whose names can stay as they are."""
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

    def _graph(self, graph: Graph, name: str) -> onnx.GraphProto:
        def typed(value: Value, shape: Shape) -> onnx.ValueInfoProto:
            # A size in a body may differ from step to step, so it has no name.
            sizes = [(None if graph.outer else str(n)) if isinstance(n, Size) else n for n in shape]
            return helper.make_tensor_value_info(self.name(value), helper.np_dtype_to_tensor_dtype(value.dtype), sizes)

        inputs, outputs = ([typed(*pair) for pair in pairs] for pairs in (graph.inputs, graph.outputs))
        return helper.make_graph([self._node(node) for node in graph.nodes], name, inputs, outputs)

    def _node(self, node: Node) -> onnx.NodeProto:
        attrs = dict(node.attrs)
        for key, attribute in node.attrs.items():
            if isinstance(attribute, Graph):
                _own_outputs(attribute, ["result"] * len(attribute.outputs))
                attrs[key] = self._graph(attribute, key)
            elif isinstance(attribute, np.ndarray):
                attrs[key] = self._store(attribute)
        inputs = [self.name(value) if value else "" for value in node.inputs]
        while inputs and not inputs[-1]:
            inputs.pop()
        outputs = [*map(self.name, node.outputs)]
        return helper.make_node(node.op, inputs, outputs, outputs[0], **attrs)


def _own_outputs(graph: Graph, names: list[str]) -> None:
    """An output is a value of its own, which a node of this graph gives. An input may pass through under its name."""
    free = {value for node in graph.nodes if node.op != "Constant" for value in node.outputs}
    made = free | {value for node in graph.nodes for value in node.outputs}
    for position, ((value, shape), name) in enumerate(zip(graph.outputs, names)):
        if value in free:
            free.remove(value)
            value.name = name
        elif graph.outer or value in made or value.name != name:
            copy = Value(value.builder, value.dtype, name)
            graph.nodes.append(Node("Identity", [value], [copy], {}))
            graph.outputs[position] = copy, shape
