"""Turns ONNX's tensors into arrays, and its data types and dimensions into dtypes and sizes."""

import keyword
import math
import re
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from opframe.errors import FormatError
from opframe.ops.narrow_weights import split_nibbles
from opframe.schema.size import Dim, ceil_div, symbol
from opframe.schema.tensor import DTYPES, Array, DType, TensorType

_DTYPES: dict[int, DType] = {onnx.helper.np_dtype_to_tensor_dtype(dtype): dtype for dtype in DTYPES.values()}
_NOT_NAMES = {*keyword.kwlist, "min", "max", "len", "prod"}  # in a size expression


def dtype_of(code: int) -> DType:
    if code not in _DTYPES:
        names = onnx.TensorProto.DataType
        raise FormatError(f"the data type {names.Name(code) if code in names.values() else code} is not supported")
    return _DTYPES[code]


def array_of(tensor: onnx.TensorProto, file: Path | None) -> Array:
    """Gives a tensor's values. `file` is the model's path, beside which external data must lie."""
    declared = TensorType(tensor.dims, dtype_of(tensor.data_type))
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        return _external_array(tensor, declared, file)
    try:
        return numpy_helper.to_array(tensor)
    except ValueError as error:
        raise FormatError(f"the weight {tensor.name!r} is {declared}, but its data does not fit: {error}") from None


def widened_array(tensor: onnx.TensorProto, file: Path | None) -> Array:
    """Does as `array_of`, but gives integers of 4 bits as bytes of the same values."""
    if tensor.data_type not in (tensor.INT4, tensor.UINT4):
        return array_of(tensor, file)
    pairs, count = onnx.TensorProto(), math.prod(tensor.dims)
    pairs.CopyFrom(tensor)
    pairs.data_type, pairs.dims[:] = tensor.UINT8, [ceil_div(count, 2)]
    codes = split_nibbles(array_of(pairs, file))[:count].reshape(tensor.dims)
    return codes if tensor.data_type == tensor.UINT4 else (codes ^ 8).view(np.int8) - 8


def _external_array(tensor: onnx.TensorProto, declared: TensorType, file: Path | None) -> Array:
    fields = {entry.key: entry.value for entry in tensor.external_data}
    what = f"the external data of {tensor.name!r}, {fields.get('location', '')!r},"
    if file is None:
        raise FormatError(f"{what} is not loaded; onnx.load does that")
    count, offset = math.prod(tensor.dims), int(fields.get("offset") or 0)
    length = count * declared.dtype.itemsize
    try:
        data = file.parent / fields.get("location", "")
        if data.drive != file.drive:  # on Windows, resolving it could reach another machine
            raise FormatError(f"{what} is outside the model's folder")
        data = data.resolve()
        # A download cache links both the model and its data into one other folder.
        if not any(data.is_relative_to(folder) for folder in (file.parent.resolve(), file.resolve().parent)):
            raise FormatError(f"{what} is outside the model's folder")
        if not data.is_file():
            raise FormatError(f"{what} is missing")
        if int(fields.get("length") or length) != length:
            raise FormatError(f"{what} has a length of {fields['length']!r}, but {declared} takes {length} bytes")
        if offset + length > (size := data.stat().st_size) or offset < 0:
            raise FormatError(f"{what} is truncated: it has {size} bytes, and {length} are needed from {offset} on")
        array = np.fromfile(data, declared.dtype.newbyteorder("<"), count, offset=offset)
    except (OSError, RuntimeError) as error:  # the latter for a loop of links
        raise FormatError(f"{what} cannot be read: {error}") from None
    return array.astype(declared.dtype, copy=False).reshape(tensor.dims)


class SizeNames:
    """Gives each dynamic size an identifier of its own. ONNX names such a size with any text, or not at all."""

    def __init__(self) -> None:
        self._symbols: dict[str | tuple[str, int], Dim] = {}
        self._taken: dict[str, int] = dict.fromkeys(_NOT_NAMES, 1)

    def shape_of(self, value: onnx.ValueInfoProto) -> tuple[Dim, ...] | None:
        if not value.type.tensor_type.HasField("shape"):
            return None
        return tuple(self._size(value.name, *pair) for pair in enumerate(value.type.tensor_type.shape.dim))

    def _size(self, owner: str, axis: int, dimension: onnx.TensorShapeProto.Dimension) -> Dim:
        if dimension.HasField("dim_value") and dimension.dim_value >= 0:
            return int(dimension.dim_value)
        anonymous = dimension.dim_param in ("", "?", "None", "-1")
        key = (owner, axis) if anonymous else dimension.dim_param
        if key not in self._symbols:
            words = re.findall(r"\w+", f"{owner}_{axis}" if anonymous else dimension.dim_param, re.ASCII)
            name = stem = re.sub(r"^(?=\d|$)", "size_", "_".join(words)[:100])
            while name in self._taken:
                self._taken[stem] += 1
                name = f"{stem}_{self._taken[stem]}"
            self._taken[name] = 1
            self._symbols[key] = symbol(name)
        return self._symbols[key]
