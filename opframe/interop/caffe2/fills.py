"""The fill ops, with which an init net gives weights their values."""

import math
import zlib
from typing import Any

import numpy as np

from opframe.errors import FormatError
from opframe.graph.state import Param
from opframe.interop.building import filled_weight, weight
from opframe.schema.attributes import Attrs
from opframe.schema.tensor import Array, TensorType

_GIVEN = {
    "GivenTensorFill": "float32",
    "GivenTensorDoubleFill": "float64",
    "GivenTensorIntFill": "int32",
    "GivenTensorInt64Fill": "int64",
    "GivenTensorBoolFill": "bool",
}
_DTYPES = {1: "float32", 2: "int32", 10: "int64", 13: "float64"}
FILLS = {*_GIVEN, "ConstantFill", "XavierFill", "MSRAFill", "GaussianFill", "UniformFill"}


def filled(op: Any, args: Attrs) -> Param:
    if op.input or len(op.output) != 1:
        raise FormatError(f"{op.type} is supported with a `shape` argument, no inputs and one output")
    if "dtype" in args and args["dtype"] not in _DTYPES:
        raise FormatError(f"{op.type} has dtype = {args['dtype']!r}; the supported ones are {_DTYPES}")
    dtype = _DTYPES[args["dtype"]] if "dtype" in args else _GIVEN.get(op.type, "float32")
    tensor = TensorType(args.get("shape", ()), dtype)
    shape: Any = tensor.shape
    if op.type in _GIVEN:
        values = args.get("values", ())
        if len(values) != math.prod(shape):
            raise FormatError(f"the weight {op.output[0]!r} is {tensor}, but has {len(values)} values")
        return weight(np.array(values, dtype).reshape(shape))
    if op.type == "ConstantFill":
        value = np.array(args.get("value", 0), dtype).reshape(())
        return filled_weight(tensor, lambda shape: np.full(shape, value))
    return _random(op.type, op.output[0], tensor, args)


def _random(kind: str, name: str, tensor: TensorType, args: Attrs) -> Param:
    """Makes a random weight. Its name is the seed, so that a file always loads as the same net."""
    shape: Any = tensor.shape
    if kind == "XavierFill":
        bound = math.sqrt(3 / max(math.prod(shape[1:]), 1))
        offset, gain = -bound, 2 * bound
    elif kind == "MSRAFill":
        offset, gain = 0, math.sqrt(2 / max(math.prod(shape[:1] + shape[2:]), 1))
    elif kind == "GaussianFill":
        offset, gain = float(args.get("mean", 0)), float(args.get("std", 1))
    else:
        offset, gain = float(args.get("min", 0)), float(args.get("max", 1) - args.get("min", 0))
    seed = zlib.crc32(name.encode())

    def draw(shape: tuple[int, ...]) -> Array:
        rng: Any = np.random.default_rng(seed)
        values = (rng.standard_normal if kind in ("MSRAFill", "GaussianFill") else rng.random)(shape, np.float32)
        return np.asarray(values * gain + offset, tensor.dtype)

    return filled_weight(tensor, draw)
