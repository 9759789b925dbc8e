"""Writes a net as an ONNX file, with its weights in a second file if they do not fit inside."""

import contextlib
import json
import os
import re
import secrets
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx
from onnx import helper, numpy_helper

import opframe
from opframe.errors import FormatError
from opframe.graph.core import NetCore
from opframe.graph.saving import replacing
from opframe.graph.state import Param
from opframe.graph.subnets import for_inference
from opframe.interop.onnx.exporting import arithmetic, control, images, movement, quantized  # noqa: F401
from opframe.interop.onnx.exporting.builder import OnnxValue
from opframe.interop.onnx.exporting.protos import Protos, prune
from opframe.interop.onnx.exporting.sizes import SizeValues
from opframe.interop.onnx.exporting.translation import Translation
from opframe.interop.onnx.origins import TRAINABLE
from opframe.schema.tensor import Array

MOST_INLINE_BYTES = 2**31 - 2**26  # a message holds 2 GiB, of which the graph needs some
_LEAST_EXTERNAL_BYTES = 1024  # shape inference reads small tensors
_ALIGNMENT = 4096  # so that a runtime can map the weights into memory


class Export:
    """A net in ONNX's ops, with the values that its params have at one step."""

    def __init__(self, net: NetCore) -> None:
        if not net._outputs:
            raise FormatError("an ONNX model needs an output, but the net has none")
        updated = {param.name for param in net._updates}
        self._net = net = for_inference(net, list(net._outputs)) if updated else net
        translation = Translation()
        self._builder = builder = translation.builder
        sizes, stored = SizeValues(builder), Param.read(net.params._cells.values())
        given = {blob: builder.input(name, blob.shape, blob.dtype) for name, blob in net._inputs.items()}
        for blob, value in given.items():
            sizes.note(value, blob.shape)
        params = {}
        for name, cell in net.params._cells.items():
            given[net._blobs[name]] = value = OnnxValue(builder, cell.type.dtype, name, stored[cell].on_host())
            params[value] = stored[cell].on_host()
            translation.advancing_keys.update([value] if name in updated else [])
        results = list(net._outputs.values())
        builder.graph.outputs += zip(translation.write(net, given, results, sizes), (y.shape for y in results))
        if refused := translation.refused:
            raise FormatError("; ".join(f"these ops have {why}: {', '.join(names)}" for why, names in refused.items()))
        live = prune(builder.graph)
        self._params = {value: array for value, array in params.items() if value in live}
        self.weight_bytes = sum(value.array.nbytes for value in live if value.array is not None)

    def model(self, store: Callable[[Array], onnx.TensorProto] = numpy_helper.from_array) -> onnx.ModelProto:
        graph = Protos(store).main(self._builder.graph, str(self._net.name), list(self._net._outputs), self._params)
        for tensor in graph.initializer:
            if cell := self._net.params._cells.get(tensor.name):
                tensor.metadata_props.add(key=TRAINABLE, value=json.dumps(cell.trainable))
        opsets = [helper.make_opsetid("", self._builder.opset)]
        producer = {"producer_name": "opframe", "producer_version": opframe.__version__}
        return helper.make_model(
            graph, opset_imports=opsets, ir_version=helper.find_min_ir_version_for(opsets), **producer
        )


def write_onnx(net: NetCore, file: Path, metadata: Mapping[str, object]) -> None:
    """Saves atomically. External data get a name that no earlier save had, so replacing the model switches both."""
    export, target = Export(net), Path(os.path.realpath(file))
    data, stale = target.with_name(f"{target.name}.{secrets.token_hex(4)}.data"), _data_files_of(target)
    try:
        with replacing(file) as draft:
            if export.weight_bytes <= MOST_INLINE_BYTES:
                model = export.model()
            else:
                with replacing(data) as data_draft, data_draft.open("wb") as opened:
                    model = export.model(lambda array: _external(array, opened, data.name))
            helper.set_model_props(model, {k: v if isinstance(v, str) else json.dumps(v) for k, v in metadata.items()})
            draft.write_bytes(model.SerializeToString())
    except BaseException:
        if data not in _data_files_of(target):  # an interrupt may come just after the switch
            _remove([data])
        raise
    _remove(stale)


def _remove(paths: list[Path]) -> None:
    for path in paths:
        with contextlib.suppress(OSError):
            path.unlink()


def _external(array: Array, opened: BinaryIO, location: str) -> onnx.TensorProto:
    if array.nbytes < _LEAST_EXTERNAL_BYTES:
        return numpy_helper.from_array(array)
    opened.write(bytes(-opened.tell() % _ALIGNMENT))
    dtype = helper.np_dtype_to_tensor_dtype(array.dtype)
    tensor = onnx.TensorProto(dims=array.shape, data_type=dtype, data_location=onnx.TensorProto.EXTERNAL)
    for key, value in {"location": location, "offset": opened.tell(), "length": array.nbytes}.items():
        tensor.external_data.add(key=key, value=str(value))
    opened.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return tensor


def _data_files_of(model: Path) -> list[Path]:
    """Finds the data files that a save under this name wrote, and that the model still refers to."""
    pattern = re.compile(re.escape(model.name) + r"\.[0-9a-f]{8}\.data")
    try:
        found = [path for path in model.parent.iterdir() if pattern.fullmatch(path.name)]
        content = model.read_bytes() if found and model.is_file() else b""
    except OSError:
        return []
    return [path for path in found if os.fsencode(path.name) in content]
