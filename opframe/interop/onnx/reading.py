"""Reads an ONNX model into a net: its inputs, weights, nodes and outputs."""

import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from numpy.typing import ArrayLike

from opframe.errors import FormatError, GraphError, ShapeError, suggestion
from opframe.graph.binding import check_input_names, given_type
from opframe.graph.net import Net
from opframe.graph.nodes import Blob
from opframe.interop import building
from opframe.interop.building import blamed_on, listed
from opframe.interop.onnx.buffers import freeze_buffers
from opframe.interop.onnx.conversion import KnownValues, NeedsValues, TensorList
from opframe.interop.onnx.converters.narrow_weights import drop_unread_matrices
from opframe.interop.onnx.coverage import unsupported_ops
from opframe.interop.onnx.functions import LocalFunctions, opset_of
from opframe.interop.onnx.graphs import GraphReader, ModelContext
from opframe.interop.onnx.origins import Origins
from opframe.interop.onnx.refusals import Refusals
from opframe.interop.onnx.tensors import SizeNames, array_of, dtype_of, widened_array
from opframe.schema.size import Size, substitute
from opframe.schema.tensor import Array, TensorType


def read_onnx(file: Path, inputs: Mapping[str, object], params: Mapping[str, ArrayLike]) -> Net:
    try:
        model = onnx.ModelProto.FromString(building.read_bytes(file))
    except (DecodeError, UnicodeDecodeError):
        raise FormatError(f"{file}: it is not an ONNX model, or it is truncated") from None
    with blamed_on(file.name):
        (origins := Origins(model)).unmerge()
        trainable = origins.trainable()
    net = import_model(model, inputs, params, file)
    freeze_buffers(net, trainable)
    return net


def import_model(
    model: onnx.ModelProto,
    inputs: Mapping[str, object],
    params: Mapping[str, ArrayLike],
    file: Path | None = None,
    constants: Mapping[str, Array] | None = None,
) -> Net:
    """Makes the net. `inputs` and `params` are those of `of.load`, and `constants` replaces inputs by fixed values."""
    source = file.name if file else "the ONNX model"
    with blamed_on(source):
        if not model.graph.output or not model.opset_import:
            lacks = "opset" if model.graph.output else "graph with outputs"
            raise FormatError(f"it has no {lacks}, so it is not an ONNX model, or it is truncated")
        reader = _OnnxReader(model, source, file)
        reader.add_sources(inputs, params, constants or {})
        return reader.add_nodes()


def _items_of(sequence: onnx.ValueInfoProto, inputs: Mapping[str, object]) -> list[onnx.ValueInfoProto]:
    """Gives the inputs `x.0`, `x.1` and so on that stand for the sequence `x`, as many as `inputs` has shapes for."""
    names = itertools.takewhile(inputs.__contains__, (f"{sequence.name}.{k}" for k in itertools.count()))
    dtype = sequence.type.sequence_type.elem_type.tensor_type.elem_type
    return [onnx.helper.make_tensor_value_info(name, dtype, None) for name in names]


class _OnnxReader:
    def __init__(self, model: onnx.ModelProto, source: str, file: Path | None) -> None:
        self.graph, self.source, self.file = model.graph, source, file
        self.net = Net(model.graph.name or source)
        self.values = KnownValues(self.net)
        functions = LocalFunctions(model)
        self.refusals = Refusals(model, source, unsupported_ops(model))
        self.main = GraphReader(
            ModelContext(source, file, self.values, functions), self.graph, opset_of(model.opset_import)
        )
        self.initializers = self.main.names.initializers
        self.net._reserved = self.main.names.defined
        if missing := self.main.names.free:
            raise FormatError(f"it reads {listed(missing)}, which no input, weight or node gives")

    def add_sources(
        self, inputs: Mapping[str, object], params: Mapping[str, ArrayLike], fixed: Mapping[str, Array]
    ) -> None:
        lists = {v.name: _items_of(v, inputs) for v in self.graph.input if v.type.HasField("sequence_type")}
        declared = {item.name: item for value in self.graph.input for item in lists.get(value.name, [value])}
        check_input_names(declared, inputs)
        fills = [n.output[0] for n in self.graph.node if n.op_type == "ConstantOfShape" and n.output]
        weights = dict.fromkeys([*self.initializers, *declared, *fills])
        for name in params:
            if name not in weights:
                raise GraphError(f"{self.source} has no weight {name!r}{suggestion(name, map(str, weights))}")
        self.main.model.replacements = {name: params[name] for name in fills if name in params}
        fed = [value for name, value in declared.items() if name in inputs or name not in self.initializers]
        for name, tensor in self._input_types(fed, {**params, **inputs}, inputs).items():
            if name in fixed:
                self.main.blobs[name] = building.named(self.values.constant(fixed[name], tensor), name, ())
            elif name in params:
                self.main.add_weight(name, building.given_weight(name, params[name], tensor))
            else:
                self.main.blobs[name] = self.values.source(self.net.input(name, tensor.shape, tensor.dtype))
        for name, items in lists.items():
            if not items:
                advice = f"give its tensors in inputs=, as {name + '.0'!r}, {name + '.1'!r} and so on"
                self.refusals.add(NeedsValues(f"the input {name!r} is a sequence; {advice}"))
            elif all(isinstance(self.main.blobs.get(item.name), Blob) for item in items):  # else one was refused
                self.main.blobs[name] = TensorList(tuple(self.net._blobs[item.name] for item in items))
        self._add_initializers(params)

    def _add_initializers(self, params: Mapping[str, ArrayLike]) -> None:
        # Only DequantizeLinear gives the same whether its integers have 4 bits or 8.
        reads = [
            names for node, names in zip(self.graph.node, self.main.names.reads) if node.op_type != "DequantizeLinear"
        ]
        read_as_they_are = {*itertools.chain(*reads), *(value.name for value in self.graph.output)}
        for name, proto in self.initializers.items():
            if name in self.net.blobs or name not in self.main.names.read:
                continue
            if name in params:
                tensor = TensorType(proto.dims, dtype_of(proto.data_type))
                self.main.add_weight(name, building.given_weight(name, params[name], tensor))
                continue
            with self.refusals.noting():
                read = array_of if name in read_as_they_are else widened_array
                self.main.add_weight(name, building.weight(read(proto, self.file)))

    def _input_types(
        self, fed: list[onnx.ValueInfoProto], given: Mapping[str, Any], inputs: Mapping[str, object]
    ) -> dict[str, TensorType]:
        names, types, bound = SizeNames(), {}, {}
        for value in fed:
            name = value.name
            if not value.type.HasField("tensor_type"):
                self.refusals.add(FormatError(f"the input {name!r} is not a tensor; maps and optionals are not read"))
                continue
            try:
                shape, dtype = names.shape_of(value), dtype_of(value.type.tensor_type.elem_type)
            except FormatError as error:
                self.refusals.add(FormatError(f"the input {name!r}: {error}"))
                continue
            if shape is None and name not in given:
                self.refusals.add(NeedsValues(f"the input {name!r} has no shape in the file; give it one in inputs="))
                continue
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
        results, outputs = self.main.add_nodes(self.refusals), {}
        for value, result in zip(self.graph.output, results):
            if isinstance(result, TensorList):
                outputs.update({f"{value.name}.{k}": blob for k, blob in enumerate(result.items)})
            else:
                outputs[value.name] = result
        if unused := self.main.model.replacements:
            raise GraphError(f"{self.source}: {listed(unused)} is computed by a node, and is not a weight")
        for name, blob in outputs.items():
            self.net.output(name, blob)
        drop_unread_matrices(self.values)
        building.drop_unread(self.net)
        return self.net
