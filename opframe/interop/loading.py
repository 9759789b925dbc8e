"""`of.load`, which picks the reader for a model file."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from opframe.errors import FormatError, GraphError, missing_extra
from opframe.graph.binding import with_input_shapes
from opframe.graph.file_kinds import CAFFE2_EXTENSIONS, FOREIGN_EXTENSIONS, ONNX_EXTENSION, is_safetensors
from opframe.graph.net import Net


def load(
    path: str | os.PathLike[str],
    *,
    init: str | os.PathLike[str] | None = None,
    inputs: Mapping[str, Any] | None = None,
    params: Mapping[str, Any] | None = None,
) -> Net:
    """Read a saved net (.safetensors), an ONNX model (.onnx) or a Caffe2 net (.pb, .pbtxt) with its `init` net.

    `inputs` gives inputs a shape or an `of.TensorType`, and `params` supplies or replaces weights, both by name.
    """
    for keyword, given in (("inputs", inputs), ("params", params)):
        if given is not None and not isinstance(given, Mapping):
            raise GraphError(f"of.load takes {keyword} as a dict by name, but is given {given!r:.80}")
    file, inputs, params = _model_file(path), inputs or {}, params or {}
    extension = ".safetensors" if is_safetensors(file) else file.suffix.lower()  # a net is saved under any name
    if extension in CAFFE2_EXTENSIONS:
        try:
            from opframe.interop.caffe2.reading import read_caffe2
        except ModuleNotFoundError as error:
            raise missing_extra("reading Caffe2 nets", "caffe2") from error
        return read_caffe2(file, None if init is None else _model_file(init), inputs, params)
    if extension not in (ONNX_EXTENSION, ".safetensors"):
        known = ", ".join((".safetensors", *FOREIGN_EXTENSIONS))
        raise FormatError(f"{file}: the extension {file.suffix!r} names no format; the known ones are {known}")
    if init is not None:
        raise FormatError(f"{file}: init is for Caffe2 nets; this format holds its own weights")
    if extension == ONNX_EXTENSION:
        from opframe.interop.onnx.reading import read_onnx

        return read_onnx(file, inputs, params)
    from opframe.graph.saving import read_into

    net = read_into(Net(), file)
    for name, value in params.items():
        net.params[name] = value
    return with_input_shapes(net, inputs) if inputs else net


def _model_file(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise FormatError(f"of.load needs the path of a file, but is given {path!r:.80}")
    if not os.path.isfile(path):
        raise FormatError(f"{path}: {'this is not a file' if os.path.exists(path) else 'there is no such file'}")
    if os.path.getsize(path) == 0:
        raise FormatError(f"{path}: the file is empty")
    return Path(path)
