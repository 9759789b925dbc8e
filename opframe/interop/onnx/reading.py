"""An ONNX model into a net: its ops, inputs, weights and outputs."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from opframe.errors import FormatError, GraphError, ShapeError, suggestion
from opframe.graph.binding import check_input_names, given_type
from opframe.graph.net import Net
from opframe.interop import building
from opframe.interop.building import blamed_on, listed
from opframe.interop.onnx import arithmetic, control, layers, quantized, sampling, selection, shapes, slicing, windows  # noqa: F401 (converters)
from opframe.interop.onnx.conversion import CONVERTERS, Values
from opframe.interop.onnx.graphs import Model, Scope, all_nodes
from opframe.interop.onnx.tensors import SizeNames, array_of, dtype_of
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
    for node in {(node.domain, node.op_type): node for node in all_nodes(model.graph)}.values():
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
        self.graph, self.source, self.file = model.graph, source, file
        self.net = Net(model.graph.name or source)
        self.values = Values(self.net)
        self.scope = Scope(Model(source, file, _opset(model), self.values), self.graph)
        self.initializers = self.scope.names.initializers
        self.net._reserved = self.scope.names.defined
        if missing := self.scope.names.free:
            raise FormatError(f"it reads {listed(missing)}, which no input, weight or node gives")

    def add_sources(self, inputs: Mapping[str, Any], params: Mapping[str, Any], fixed: Mapping[str, Array]) -> None:
        declared = {value.name: value for value in self.graph.input}
        check_input_names(declared, inputs)
        fills = [n.output[0] for n in self.graph.node if n.op_type == "ConstantOfShape" and n.output]
        weights = dict.fromkeys([*self.initializers, *declared, *fills])
        for name in params:
            if name not in weights:
                raise GraphError(f"{self.source} has no weight {name!r}{suggestion(name, map(str, weights))}")
        self.scope.model.replacements = {name: params[name] for name in fills if name in params}
        fed = [value for name, value in declared.items() if name in inputs or name not in self.initializers]
        for name, tensor in self._input_types(fed, {**params, **inputs}, inputs).items():
            if name in fixed:
                self.scope.blobs[name] = building.named(self.values.constant(fixed[name], tensor), name, ())
            elif name in params:
                self.scope.add_weight(name, building.given_weight(name, params[name], tensor))
            else:
                self.scope.blobs[name] = self.values.source(self.net.input(name, tensor.shape, tensor.dtype))
        for name, proto in self.initializers.items():
            if name in self.net.blobs or name not in self.scope.names.read:
                continue
            if name in params:
                tensor = TensorType(proto.dims, dtype_of(proto.data_type))
                self.scope.add_weight(name, building.given_weight(name, params[name], tensor))
            else:
                self.scope.add_weight(name, building.weight(array_of(proto, self.file)))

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

    def add_nodes(self) -> Net:
        outputs = dict(zip((value.name for value in self.graph.output), self.scope.add_nodes()))
        if unused := self.scope.model.replacements:
            raise GraphError(f"{self.source}: {listed(unused)} is computed by a node, and is not a weight")
        for name, blob in outputs.items():
            self.net.output(name, blob)
        building.drop_unread(self.net)
        return self.net
