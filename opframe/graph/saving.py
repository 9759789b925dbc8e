"""Writing and reading a saved net, which is one safetensors file with the graph in its metadata."""

import contextlib
import importlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from opframe import system
from opframe.errors import Error, FormatError, missing_extra
from opframe.graph.core import NetCore, NetT
from opframe.graph.file_kinds import CAFFE2_EXTENSIONS, ONNX_EXTENSION
from opframe.graph.records import Record, from_records, to_records
from opframe.graph.versions import VERSION, migrations_from
from opframe.schema.tensor import Array

_VERSION_KEY, _GRAPH_KEY, _METADATA_KEY = "opframe.version", "opframe.graph", "opframe.metadata"
_STORED_DTYPES = {"BOOL", "F16", "BF16", "F32", "F64", *(f"{kind}{bits}" for kind in "IU" for bits in (8, 16, 32, 64))}


def save(net: NetCore, path: str | os.PathLike[str]) -> None:
    file = _as_path(path)
    try:
        if file.suffix.lower() in CAFFE2_EXTENSIONS:
            raise FormatError(
                f"a net is saved as safetensors or as ONNX, but {file.suffix} names a format that opframe only reads; "
                f"call the file {file.with_suffix('.safetensors').name}"
            )
        if not isinstance(net.metadata, dict):
            raise FormatError(f"net.metadata must be a dict, but is {net.metadata!r:.80}")
        metadata = _json_dict(net.metadata, "net.metadata")
        if file.suffix.lower() == ONNX_EXTENSION:
            return _write_onnx(net, file, metadata)
        graph, tensors = to_records(net)
        header = {
            _VERSION_KEY: str(VERSION),
            _GRAPH_KEY: json.dumps(graph, separators=(",", ":"), allow_nan=False),
            _METADATA_KEY: json.dumps(metadata),
        }
        with replacing(file) as draft:
            safetensors.numpy.save_file(tensors, draft, header)
    except RecursionError:
        raise FormatError(f"cannot save {file}: net.metadata holds itself, or is nested too deeply") from None
    except (Error, OSError, ValueError, safetensors.SafetensorError) as error:
        raise FormatError(f"cannot save {file}: {getattr(error, 'strerror', None) or error}") from None


def _write_onnx(net: NetCore, file: Path, metadata: Record) -> None:
    try:
        importlib.import_module("onnx")
    except ModuleNotFoundError as error:
        raise missing_extra("writing ONNX models", "onnx") from error
    # The exporter lies above this layer, since it builds on the ops.
    importlib.import_module("opframe.interop.onnx.exporting.writing").write_onnx(net, file, metadata)


def read_into(net: NetT, path: str | os.PathLike[str]) -> NetT:
    """Fill an empty net from a saved one. Whatever is wrong with the file is a `FormatError`."""
    file = _as_path(path)
    try:
        if not file.is_file():
            raise FormatError("it is not a file" if file.exists() else "there is no such file")
        with safetensors.safe_open(file, framework="numpy") as opened:
            header = opened.metadata() or {}
            graph = _current_graph(header)
            unread = set(opened.keys())

            def take(key: str) -> Array:
                if key not in unread:
                    raise FormatError(f"the tensor {key!r:.80} is missing, or is used twice")
                unread.remove(key)
                if (dtype := opened.get_slice(key).get_dtype()) not in _STORED_DTYPES:
                    raise FormatError(f"the tensor {key!r:.80} has the dtype {dtype}, which is not supported")
                try:
                    return np.asarray(opened.get_tensor(key))
                except (ValueError, OverflowError) as error:
                    raise FormatError(f"the tensor {key!r:.80} has a shape that NumPy refuses: {error}") from None

            from_records(net, graph, take)
        net.metadata = _json_object(header, _METADATA_KEY)
        return net
    except safetensors.SafetensorError as error:
        raise FormatError(f"cannot load {file}: it is cut short, damaged or not safetensors ({error})") from None
    except RecursionError:
        raise FormatError(f"cannot load {file}: some value in it is nested too deeply") from None
    except MemoryError:
        raise FormatError(f"cannot load {file}: it does not fit in memory") from None
    except (Error, OSError) as error:
        raise FormatError(f"cannot load {file}: {error}") from None


def _as_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise FormatError(f"a path is needed, but {path!r:.80} is not one")
    return Path(path)


def _current_graph(header: dict[str, str]) -> Record:
    if (version := header.get(_VERSION_KEY)) is None:
        raise FormatError("it holds tensors but no net; to give a model these weights, pass them as params=")
    migrations = migrations_from(version)
    graph = _json_object(header, _GRAPH_KEY)
    for migrate in migrations:
        migrate(graph)
    return graph


def _json_object(header: dict[str, str], key: str) -> Record:
    try:
        value = json.loads(header.get(key, "null"))
    except (ValueError, RecursionError) as error:
        raise FormatError(f"its {key} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise FormatError(f"its {key} is missing, or is not a JSON object")
    return value


def _json_dict(value: dict[str, object], where: str) -> Record:
    """A key that is not a string is refused, because JSON would quietly make it one."""
    if wrong := [key for key in value if not isinstance(key, str)]:
        raise FormatError(f"the keys of {where} must be strings, but one is {wrong[0]!r:.80}")
    return {key: _json_value(item, f"{where}[{key!r}]") for key, item in value.items()}


def _json_value(value: object, where: str) -> object:
    """Convert a piece of metadata to the types that JSON holds. `where` names it in an error."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, dict):
        return _json_dict(value, where)
    if isinstance(value, list | tuple):
        return [_json_value(item, f"{where}[{index}]") for index, item in enumerate(value)]
    if value is not None and not isinstance(value, str | int | float):
        raise FormatError(f"{where} is a {type(value).__name__}, which JSON cannot hold")
    return value


@contextlib.contextmanager
def replacing(file: Path) -> Iterator[Path]:
    """Give a path to write, which takes the place of `file` only once it is whole and on the disk."""
    target = Path(os.path.realpath(file))  # a link stays a link
    if target.exists() and not target.is_file():
        raise FormatError("it exists and is not a file")
    with tempfile.TemporaryDirectory(prefix=".opframe-saving-", dir=target.parent) as folder:
        draft, fresh = Path(folder, "draft"), Path(folder, "fresh")
        fresh.touch()  # has the permissions of any new file, whatever safetensors gives its own
        yield draft
        system.sync(draft)
        shutil.copymode(target if target.exists() else fresh, draft)
        draft.replace(target)
    with contextlib.suppress(OSError):  # not every file system can sync a folder
        system.sync(target.parent)
