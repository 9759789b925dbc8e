"""Ops that are defined by other ops: the function bodies of ONNX's own schemas, and a file's local functions."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import onnx

from opframe.errors import FormatError
from opframe.graph.nodes import Blob
from opframe.interop.onnx.conversion import TensorList
from opframe.interop.onnx.limits import MOST_COPIED_BYTES, PastLimit, check_count, check_depth

STANDARD = ("", "ai.onnx")  # the two spellings of the default domain


def opset_of(imports: Iterable[onnx.OperatorSetIdProto], default: int = 0) -> int:
    return max((entry.version for entry in imports if entry.domain in STANDARD), default=default)


def bodies_in(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.type == attribute.GRAPH]


def all_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """Yields the nodes, and those in their bodies at any depth."""
    for node in nodes:
        yield node
        for body in bodies_in(node):
            yield from all_nodes(body.node)


class LocalFunctions:
    """The functions that a model defines. Their expansion is counted first, so that a huge one is refused at once."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._by_key = {(one.domain, one.name, one.overload): one for one in model.functions}
        self._sizes: dict[int, int] = {}
        self.in_use: list[onnx.FunctionProto] = []
        if self._by_key:
            check_count(self._size_of(model.graph.node, ()) - len(model.graph.node))

    def called_by(self, node: onnx.NodeProto) -> onnx.FunctionProto | None:
        return self._by_key.get((node.domain, node.op_type, node.overload))

    def _size_of(self, nodes: Iterable[onnx.NodeProto], callers: tuple[int, ...]) -> int:
        """Gives the number of nodes once all calls are expanded. `callers` has the id of each function around them."""
        check_depth(len(callers))
        total = 0
        for function in map(self.called_by, all_nodes(nodes)):
            if function is not None and id(function) not in self._sizes:
                if id(function) in callers:
                    raise FormatError(f"its functions call themselves, through {function.name!r:.120}")
                self._sizes[id(function)] = self._size_of(function.node, (*callers, id(function)))
                self.in_use.append(function)
            total += 1 + self._sizes.get(id(function), 0)
        return total


def has_standard_function(op_type: str, opset: int) -> bool:
    schema = onnx.defs.get_schema(op_type, opset) if onnx.defs.has(op_type, opset) else None
    return schema is not None and (schema.has_function or schema.has_context_dependent_function)  # type: ignore[attr-defined]


def _type_of(operand: Blob | TensorList | None) -> onnx.TypeProto:
    if isinstance(operand, TensorList):
        return onnx.helper.make_sequence_type_proto(_type_of(operand.items[0] if operand.items else None))
    if operand is None:
        return onnx.TypeProto()
    sizes = [size if isinstance(size, int) else str(size) for size in operand.shape]
    return onnx.helper.make_tensor_type_proto(onnx.helper.np_dtype_to_tensor_dtype(operand.dtype), sizes)


def standard_function(
    node: onnx.NodeProto, opset: int, inputs: Sequence[Blob | TensorList | None]
) -> tuple[onnx.FunctionProto, list[onnx.AttributeProto]]:
    """Gives ONNX's function for this node at the types of its inputs, and the defaults of its attributes."""
    schema: Any = onnx.defs.get_schema(node.op_type, opset)
    if schema.has_context_dependent_function:
        version, types = min(schema.context_dependent_function_opset_versions), map(_type_of, inputs)
        arguments = node.SerializeToString(), [kind.SerializeToString() for kind in types]
        try:
            body = schema.get_context_dependent_function_with_opset_version(version, *arguments)
        except (RuntimeError, onnx.defs.SchemaError, onnx.shape_inference.InferenceError) as error:
            raise FormatError(f"it is not a valid {node.op_type}: {str(error)!r:.300}") from None
    else:
        body = schema.get_function_with_opset_version(min(schema.function_opset_versions))
    if not (function := onnx.FunctionProto.FromString(body)).node:
        given = ", ".join(str(x.type) for x in inputs if isinstance(x, Blob))
        raise FormatError(f"ONNX does not define {node.op_type} for these attributes and the inputs {given}")
    return function, [one.default_value for one in schema.attributes.values() if one.default_value.type]


def _resolve(nodes: Iterable[onnx.NodeProto], given: Mapping[str, onnx.AttributeProto]) -> None:
    """Replaces each attribute that refers to one of the function's attributes by the value given for that."""
    for node in nodes:
        for position in reversed(range(len(node.attribute))):
            attribute = node.attribute[position]
            if not attribute.ref_attr_name:
                _resolve(attribute.g.node if attribute.type == attribute.GRAPH else (), given)
            elif attribute.ref_attr_name in given:
                name = attribute.name
                attribute.CopyFrom(given[attribute.ref_attr_name])
                attribute.name = name
            else:
                del node.attribute[position]


class FunctionInstance(NamedTuple):
    """A function's body as one call sees it."""

    graph: onnx.GraphProto  # with the call's attributes, and only the nodes and outputs that are wanted
    opset: int
    has_output: list[bool]  # for each output of the call, whether `graph` gives it


def instantiate(
    function: onnx.FunctionProto,
    call: onnx.NodeProto,
    defaults: Iterable[onnx.AttributeProto],
    wanted: Sequence[bool],
    opset: int,
) -> FunctionInstance:
    if len(call.input) > len(function.input):
        raise FormatError(f"{call.op_type} takes {len(function.input)} inputs, but is given {len(call.input)}")
    given = [is_wanted for is_wanted, _ in zip(wanted, function.output)]
    outputs = [name for name, is_wanted in zip(function.output, given) if is_wanted]
    needed, kept = set(outputs), []
    for node in reversed(function.node):
        if not needed.isdisjoint(node.output):
            kept.append(node)
            needed.update(name for inner in all_nodes([node]) for name in inner.input)
            needed.update(y.name for inner in all_nodes([node]) for body in bodies_in(inner) for y in body.output)
    inputs = [onnx.ValueInfoProto(name=name) for name in function.input]
    graph = onnx.GraphProto(node=kept[::-1], input=inputs, output=[onnx.ValueInfoProto(name=y) for y in outputs])
    arguments = {attribute.name: attribute for attribute in (*defaults, *call.attribute)}
    # A graph that each function uses twice in the graph that it hands on would double with each call.
    uses = Counter(attribute.ref_attr_name for node in all_nodes(kept) for attribute in node.attribute)
    if sum(max(uses[name] - 1, 0) * one.g.ByteSize() for name, one in arguments.items()) > MOST_COPIED_BYTES:
        raise PastLimit(f"{call.op_type} repeats the graphs among its attributes past {MOST_COPIED_BYTES:,} bytes")
    _resolve(graph.node, arguments)
    return FunctionInstance(graph, opset_of(function.opset_import, opset), given)
