"""Appends the nodes of an ONNX graph to a net, and with them the bodies and functions that they use."""

import functools
import itertools
from collections import ChainMap, Counter
from collections.abc import MutableMapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx
from numpy.typing import ArrayLike

from opframe.errors import FormatError
from opframe.graph.nodes import Blob
from opframe.graph.state import Param
from opframe.interop import building
from opframe.interop.building import blamed_on, listed
from opframe.interop.onnx.conversion import (
    CONVERTERS,
    TAKE_SEQUENCES,
    VENDOR_OPS,
    Converted,
    KnownValues,
    NodeContext,
    Operand,
    Subgraph,
    TensorList,
)
from opframe.interop.onnx.converters.halves import SUMMING_FUNCTIONS, in_float32
from opframe.interop.onnx.functions import FunctionInstance, LocalFunctions, bodies_in, instantiate, standard_function
from opframe.interop.onnx.limits import ExpansionBudget, check_count
from opframe.interop.onnx.refusals import Refusals
from opframe.interop.onnx.tensors import array_of
from opframe.schema.declaration import as_tuple


class GraphNames:
    """The names that a graph defines and reads. A node also reads whatever its bodies take from around them."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        if graph.sparse_initializer:
            raise FormatError("sparse initializers are not supported")
        self.initializers = {tensor.name: tensor for tensor in graph.initializer}
        self.reads = [
            [*node.input, *(n for body in bodies_in(node) for n in GraphNames(body).free)] for node in graph.node
        ]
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
def _checker_for(opset: int) -> onnx.checker.C.CheckerContext:
    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = onnx.IR_VERSION, {"": opset}
    return context


def _check(proto: onnx.NodeProto, opset: int, inputs: Sequence[Operand | None]) -> None:
    """Checks a node against ONNX's schema of its op."""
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
    # The checker allows an empty name in a list of inputs, and cannot know which inputs a function's caller leaves out.
    for position in [position for position, given in enumerate(inputs) if given is None]:
        schema = onnx.defs.get_schema(proto.op_type, opset)
        if (formal := schema.inputs[: position + 1][-1]).option != schema.FormalParameterOption.Optional:
            raise FormatError(f"an input of {proto.op_type} has no name or no value, but {formal.name!r} is required")


@dataclass
class ModelContext:
    """What all the graphs of a model share."""

    source: str  # the model's name in errors
    file: Path | None
    values: KnownValues
    functions: LocalFunctions
    replacements: dict[str, ArrayLike] = field(default_factory=dict)  # from params=, for the weights that nodes make
    budget: ExpansionBudget = field(default_factory=ExpansionBudget)


class GraphReader:
    """Reads one graph once: the main graph, a body, or a function's body for one call.

    `outer` has the values that a body sees around it, and is `None` for the main graph. Only the main graph gives
    its names to blobs, since different bodies may use the same names. `location` says in errors where the graph is.
    """

    def __init__(
        self,
        model: ModelContext,
        graph: onnx.GraphProto,
        opset: int,
        outer: MutableMapping[str, Operand | None] | None = None,
        location: str = "",
    ) -> None:
        self.model, self.graph, self.names, self.net = model, graph, GraphNames(graph), model.values.net
        self.blobs: ChainMap[str, Operand | None] = ChainMap({}, outer or {})
        self._opset, self._location, self._is_body = opset, location, outer is not None

    def add_weight(self, name: str, cell: Param) -> Blob:
        is_taken = self._is_body and (name in self.net._reserved or name in self.net._blobs)
        own = self.net._fresh_name(name) if is_taken else name
        if cell.type.ndim == 0:  # exporters store the literals of a formula as initializers too
            blob = self.net._constant(cell.type, cell.stored, own)
        else:
            blob = building.add_weight(self.net, own, cell)
        self.blobs[name] = self.model.values.source(blob)
        return blob

    def add_nodes(self, refusals: Refusals | None = None) -> list[Operand]:
        """Gives the graph's outputs. With `refusals` it goes on past a node that fails, to find every reason."""
        for index in building.dependency_order(self.names.reads, self.names.writes):
            proto, reads, writes = self.graph.node[index], self.names.reads[index], self.names.writes[index]
            location = self._location + (f", node {proto.name!r}" if proto.name else f", node {index}")
            if refusals is None:
                self._add_node(proto, writes, location)
                continue
            if not refusals.would_fail(proto) and all(name in self.blobs for name in reads if name):
                with refusals.noting(is_guess=any(name in refusals.guessed for name in reads)):
                    self._add_node(proto, writes, location)
            refusals.stand_in(reads, writes, self.blobs, self.model.values)
        if refusals is not None:
            refusals.raise_any()
        outputs = [self.blobs[value.name] for value in self.graph.output]
        if len(present := [output for output in outputs if output is not None]) < len(outputs):
            raise FormatError("an output of its body is an input that the call leaves out")
        return present

    def _add_node(self, proto: onnx.NodeProto, writes: list[str], location: str) -> None:
        model, first = self.model, len(self.net._ops)
        with blamed_on(model.source, location), self.net._added_at(model.source + location):
            wanted = [bool(name) and name in self.names.read for name in writes]
            outputs = as_tuple(self._convert(proto, wanted, location))
            check_count(len(self.net._blobs), "tensors")
            if any(wanted[len(outputs) :]):
                raise FormatError(f"{proto.op_type} gives {len(outputs)} outputs here, but the node has {len(writes)}")
            if not self._is_body:  # a size that a body names would change from step to step
                outputs = tuple(model.values.with_short_sizes(y) if isinstance(y, Blob) else y for y in outputs)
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

    def _convert(self, proto: onnx.NodeProto, wanted: list[bool], location: str) -> Converted:
        """Appends a node by the first that applies: a plugin, a local function, a converter, ONNX's function."""
        inputs, op = [self.blobs[name] if name else None for name in proto.input], proto.op_type
        is_plugin = building.is_plugin_op(op)
        if not is_plugin and (local := self.model.functions.called_by(proto)):
            instance = instantiate(local, proto, local.attribute_proto, wanted, self._opset)
            return self._call(instance, inputs, f"{location}, {op}")
        if not is_plugin and (proto.domain, op) not in VENDOR_OPS:
            _check(proto, self._opset, inputs)
            if op not in CONVERTERS:
                expand = functools.partial(self._call_standard_function, proto, wanted, f"{location}, {op}")
                return in_float32(expand, inputs) if op in SUMMING_FUNCTIONS else expand(*inputs)
        if (is_plugin or op not in TAKE_SEQUENCES) and any(isinstance(given, TensorList) for given in inputs):
            raise FormatError(f"{op} takes tensors, but is given a sequence")
        attrs = {attribute.name: self._attribute_value(attribute, location) for attribute in proto.attribute}
        if is_plugin:
            while inputs and inputs[-1] is None:  # the plugin need not declare what the node leaves out
                inputs.pop()
            return self.net.add(op, inputs, **attrs)
        reads_initializer = bool(inputs) and proto.input[0] in self.names.initializers
        node = NodeContext(op, self._opset, attrs, self.model.values, list(proto.output), wanted, reads_initializer)
        return CONVERTERS[op](node, *inputs)

    def _call_standard_function(
        self, proto: onnx.NodeProto, wanted: list[bool], location: str, *inputs: Operand | None
    ) -> Converted:
        function, defaults = standard_function(proto, self._opset, inputs)
        return self._call(instantiate(function, proto, defaults, wanted, self._opset), inputs, location)

    def _call(self, function: FunctionInstance, inputs: Sequence[Operand | None], location: str) -> Converted:
        graph = function.graph
        with self.model.budget.reading(location, len(graph.node)):
            body = GraphReader(self.model, graph, function.opset, {}, location)
            body.blobs.update(itertools.zip_longest([value.name for value in graph.input], inputs))
            results = iter(body.add_nodes())
        return tuple(next(results) if is_given else None for is_given in function.has_output)

    def _attribute_value(self, attribute: onnx.AttributeProto, location: str) -> Any:
        if attribute.type == attribute.TENSOR:
            return array_of(attribute.t, self.model.file)
        if attribute.type == attribute.GRAPH:
            return self._subgraph(attribute.g, f"{location}, {attribute.name}")
        value = onnx.helper.get_attribute_value(attribute)
        if attribute.type == attribute.STRINGS:
            return tuple(text.decode() for text in value)
        return value.decode() if isinstance(value, bytes) else tuple(value) if isinstance(value, list) else value

    def _subgraph(self, graph: onnx.GraphProto, location: str) -> Subgraph:
        self.model.budget.check_rereading(location)
        weights: dict[str, Blob] = {}  # all the steps of an unrolled loop share them, so they train as one

        def append(operands: Sequence[Operand]) -> list[Operand]:
            with self.model.budget.reading(location, len(graph.node)):
                body = GraphReader(self.model, graph, self._opset, self.blobs, location)
                initializers, names = body.names.initializers, [value.name for value in graph.input]
                if len(operands) > len(names) or not initializers.keys() >= set(names[len(operands) :]):
                    raise FormatError(f"its body takes {len(names)} inputs, but is given {len(operands)}")
                body.blobs.update(zip(names, operands))
                for name, proto in initializers.items():
                    if name not in body.names.read or name in names[: len(operands)]:
                        continue
                    # A reading that failed, or had to be repeated, has taken its weights back.
                    if name not in weights or self.net._blobs.get(weights[name].name) is not weights[name]:
                        weights[name] = body.add_weight(name, building.weight(array_of(proto, self.model.file)))
                    body.blobs[name] = weights[name]
                return body.add_nodes()

        return append
