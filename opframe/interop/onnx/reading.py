"""An ONNX model, node by node, into a net."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from opframe.errors import FormatError, GraphError, ShapeError, suggestion
from opframe.graph.binding import check_input_names, given_type
from opframe.graph.net import Net
from opframe.graph.nodes import Blob
from opframe.graph.state import Param
from opframe.interop import building
from opframe.interop.building import blamed_on, listed
from opframe.interop.onnx import arithmetic, layers, quantized, sampling, shapes, windows  # noqa: F401 (converters)
from opframe.interop.onnx.conversion import CONVERTERS, Node, Values
from opframe.interop.onnx.tensors import SizeNames, array_of, dtype_of
from opframe.schema.declaration import as_tuple
from opframe.schema.size import Size, substitute
from opframe.schema.tensor import Array, TensorType

OLDEST_OPSET, NEWEST_OPSET = 9, 29
_STANDARD = ("", "ai.onnx")


def read_onnx(file: Path, inputs: Mapping[str, Any], params: Mapping[str, Any]) -> Net:
    try:
        model = onnx.ModelProto.FromString(building.read_bytes(file))
    except (DecodeError, UnicodeDecodeError):
        raise FormatError(f"{file}: it is not an ONNX model, or it is truncated") from None
    return import_model(model, inputs, params, file)


def import_model(
    model: onnx.ModelProto,
    inputs: Mapping[str, Any],
    params: Mapping[str, Any],
    file: Path | None = None,
    constants: Mapping[str, Array] | None = None,
) -> Net:
    """`constants` fixes inputs at those values for good."""
    source = file.name if file else "the ONNX model"
    with blamed_on(source):
        if not model.graph.output or not model.opset_import:
            lacks = "opset" if model.graph.output else "graph with outputs"
            raise FormatError(f"it has no {lacks}, so it is not an ONNX model, or it is truncated")
        building.refuse_unsupported(source, unsupported_ops(model))
        reader = _Reader(model, source, file)
        reader.add_sources(inputs, params, constants or {})
        return reader.add_nodes()


def _opset(model: onnx.ModelProto) -> int:
    return max((entry.version for entry in model.opset_import if entry.domain in _STANDARD), default=0)


def unsupported_ops(model: onnx.ModelProto) -> set[str]:
    opset, missing = _opset(model), set()
    for node in {(node.domain, node.op_type): node for node in model.graph.node}.values():
        if building.is_plugin_op(node.op_type):
            continue
        if node.domain not in _STANDARD or node.op_type not in CONVERTERS:
            missing.add(node.op_type if node.domain in _STANDARD else f"{node.op_type} ({node.domain})")
        elif not _has_known_meaning(node.op_type, opset):
            missing.add(f"{node.op_type} (at opset {opset}; opsets {OLDEST_OPSET} to {NEWEST_OPSET} are read)")
    return missing


def _has_known_meaning(op_type: str, opset: int) -> bool:
    """Outside the range of opsets, an op is still read if it has not changed since."""

    def version_at(wanted: int) -> int | None:
        return onnx.defs.get_schema(op_type, wanted).since_version if onnx.defs.has(op_type, wanted) else None

    if not 0 < opset <= onnx.defs.onnx_opset_version():
        return False
    return version_at(opset) == version_at(min(max(opset, OLDEST_OPSET), NEWEST_OPSET))


class _Reader:
    def __init__(self, model: onnx.ModelProto, source: str, file: Path | None) -> None:
        self.graph, self.source, self.file, self.opset = model.graph, source, file, _opset(model)
        self.net = Net(model.graph.name or source)
        self.values = Values(self.net)
        self.checker = onnx.checker.C.CheckerContext()
        self.checker.ir_version, self.checker.opset_imports = onnx.IR_VERSION, {"": self.opset}
        self.reads = [list(node.input) for node in self.graph.node]
        self.writes = [list(node.output) for node in self.graph.node]
        self.initializers = {tensor.name: tensor for tensor in self.graph.initializer}
        self.read = {name for names in self.reads for name in names} | {value.name for value in self.graph.output}
        self.names = self.net._reserved = self._defined_names()
        self.replacements: dict[str, Any] = {}  # from params=, for the weights that nodes make

    def _defined_names(self) -> set[str]:
        if self.graph.sparse_initializer:
            raise FormatError("sparse initializers are not supported")
        defined = Counter(tensor.name for tensor in self.graph.initializer)
        defined.update(value.name for value in self.graph.input if value.name not in self.initializers)
        defined.update(name for names in self.writes for name in names if name)
        if twice := [name for name, count in defined.items() if count > 1]:
            raise FormatError(f"it defines {listed(twice)} more than once")
        if missing := sorted(self.read - {"", *defined}):
            raise FormatError(f"it reads {listed(missing)}, which no input, weight or node gives")
        return set(defined)

    def add_sources(self, inputs: Mapping[str, Any], params: Mapping[str, Any], fixed: Mapping[str, Array]) -> None:
        declared = {value.name: value for value in self.graph.input}
        check_input_names(declared, inputs)
        fills = [n.output[0] for n in self.graph.node if n.op_type == "ConstantOfShape" and n.output]
        weights = dict.fromkeys([*self.initializers, *declared, *fills])
        for name in params:
            if name not in weights:
                raise GraphError(f"{self.source} has no weight {name!r}{suggestion(name, map(str, weights))}")
        self.replacements = {name: params[name] for name in fills if name in params}
        fed = [value for name, value in declared.items() if name in inputs or name not in self.initializers]
        for name, tensor in self._input_types(fed, {**params, **inputs}, inputs).items():
            if name in fixed:
                self.net._rename(self.values.constant(fixed[name], tensor), name)
            elif name in params:
                self._add_weight(name, building.given_weight(name, params[name], tensor))
            else:
                self.values.source(self.net.input(name, tensor.shape, tensor.dtype))
        for name, proto in self.initializers.items():
            if name in self.net.blobs or name not in self.read:
                continue
            if name in params:
                tensor = TensorType(proto.dims, dtype_of(proto.data_type))
                self._add_weight(name, building.given_weight(name, params[name], tensor))
            else:
                self._add_weight(name, building.weight(array_of(proto, self.file)))

    def _input_types(
        self, fed: list[Any], given: Mapping[str, Any], inputs: Mapping[str, Any]
    ) -> dict[str, TensorType]:
        names, types, bound = SizeNames(), {}, {}
        for value in fed:
            name = value.name
            if not value.type.HasField("tensor_type"):
                raise FormatError(
                    f"the input {name!r} is not a tensor; sequences, maps and optionals are not supported"
                )
            shape, dtype = names.shape_of(value), dtype_of(value.type.tensor_type.elem_type)
            if shape is None and name not in given:
                raise FormatError(f"the input {name!r} has no shape in the file; give it one in inputs=")
            if name not in inputs:
                types[name] = TensorType(np.shape(given[name]) if shape is None else shape, dtype)
                continue
            tensor = types[name] = given_type(name, inputs[name], dtype)
            if tensor.dtype != dtype or (shape is not None and len(shape) != tensor.ndim):
                expected = dtype if shape is None else TensorType(shape, dtype)
                raise ShapeError(f"the input {name!r} is {expected}, but is given as {tensor}")
            bound.update({str(old): new for old, new in zip(shape or (), tensor.shape) if isinstance(old, Size)})
        # A size that is given for one input holds for the others that share its name.
        return {n: t if n in inputs else TensorType(substitute(t.shape, bound), t.dtype) for n, t in types.items()}

    def _add_weight(self, name: str, cell: Param) -> None:
        if cell.type.ndim == 0:  # exporters store the literals of a formula as initializers too
            self.values.source(self.net._constant(cell.type, cell.stored, name))
        else:
            self.values.source(building.add_weight(self.net, name, cell))

    def add_nodes(self) -> Net:
        for index in building.dependency_order(self.reads, self.writes):
            proto = self.graph.node[index]
            place = f", node {proto.name!r}" if proto.name else f", node {index}"
            with blamed_on(self.source, place), self.net._added_at(self.source + place):
                self._add_node(proto, self.reads[index], self.writes[index])
        if self.replacements:
            raise GraphError(f"{self.source}: {listed(self.replacements)} is computed by a node, and is not a weight")
        for name in dict.fromkeys(value.name for value in self.graph.output):
            self.net.output(name, self.net.blobs[name])
        building.drop_unread(self.net)
        return self.net

    def _add_node(self, proto: onnx.NodeProto, reads: list[str], writes: list[str]) -> None:
        attrs = {attribute.name: self._attribute_value(attribute) for attribute in proto.attribute}
        wanted = [bool(name) and name in self.read for name in writes]
        inputs = [self.net.blobs[name] if name else None for name in reads]
        first = len(self.net._ops)
        if building.is_plugin_op(proto.op_type):
            while inputs and inputs[-1] is None:  # the plugin need not declare what the node leaves out
                inputs.pop()
            result = self.net.add(proto.op_type, inputs, **attrs)
        else:
            self._check(proto)
            reads_initializer = bool(reads) and reads[0] in self.initializers
            node = Node(proto.op_type, self.opset, attrs, self.values, writes, wanted, reads_initializer)
            result = CONVERTERS[proto.op_type](node, *inputs)
        outputs = as_tuple(result)
        if any(wanted[len(outputs) :]):
            raise FormatError(f"{proto.op_type} gives {len(outputs)} outputs here, but the node has {len(writes)}")
        for name, output in zip(writes, outputs):
            if isinstance(output, Blob) and name:
                building.named(output, name, self.names)
            elif name in self.replacements:
                self._add_weight(name, building.given_weight(name, self.replacements.pop(name), output.type))
            elif name:
                self._add_weight(name, output)
        self.values.fold_from(first)

    def _check(self, proto: onnx.NodeProto) -> None:
        if proto.domain or proto.op_type == "Constant":
            # The checker knows one spelling of the domain, and would look for a constant's external data itself.
            kept = () if proto.op_type == "Constant" else proto.attribute
            proto = onnx.NodeProto(op_type=proto.op_type, input=proto.input, output=proto.output, attribute=kept)
        try:
            onnx.checker.check_node(proto, self.checker)
        except onnx.checker.ValidationError as error:
            problem = str(error).partition("\n")[0]
            raise FormatError(f"it is not a valid {proto.op_type} of opset {self.opset}: {problem!r:.300}") from None

    def _attribute_value(self, attribute: onnx.AttributeProto) -> Any:
        if attribute.type == attribute.TENSOR:
            return array_of(attribute.t, self.file)
        value = onnx.helper.get_attribute_value(attribute)
        if attribute.type == attribute.STRINGS:
            return tuple(text.decode() for text in value)
        return value.decode() if isinstance(value, bytes) else tuple(value) if isinstance(value, list) else value
