"""The converter for DequantizePacked, in those of GGUF's formats that have blocks of 32 weights."""

import math

import numpy as np

from opframe.errors import FormatError, ShapeError
from opframe.graph.nodes import Blob
from opframe.interop.onnx.conversion import NodeContext, converts
from opframe.interop.onnx.tensors import dtype_of
from opframe.ops import built_in as ops
from opframe.ops.shorthands import cast, reshaped, sliced, with_axes
from opframe.schema.tensor import shapes_differ

_WEIGHTS = 32
_BYTES = {"q4_0": 18, "q4_1": 20, "q5_0": 22, "q5_1": 24, "q8_0": 34, "q8_1": 36, "iq4_nl": 18, "mxfp4": 17}
_LEVELS = {
    "iq4_nl": (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113),
    "mxfp4": (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12),
}


def _half_at(blocks: Blob, start: int) -> Blob:
    """Reads the float16 at byte `start` of each block, as a float32."""
    low, high = (cast(sliced(blocks, 1, k, k + 1), np.uint16) for k in (start, start + 1))
    return cast(ops.BitCast(low + high * 256, to=np.float16), np.float32)


def _codes(blocks: Blob, kind: str) -> Blob:
    """Gives the 32 integer codes of each block, which lie at its end.

    The low halves of 16 bytes hold the first 16 codes of 4 bits, and the high halves hold the rest. Codes of 5 bits
    have their top bits in the 4 bytes before those.
    """
    count, width = blocks.shape
    if kind.startswith("q8"):
        return ops.BitCast(sliced(blocks, 1, width - _WEIGHTS, width), to=np.int8)
    pairs = sliced(blocks, 1, width - 16, width)
    codes = ops.Concat(ops.BitwiseAnd(pairs, 15), pairs / 16, axis=1)
    if not kind.startswith("q5"):
        return codes
    bits = with_axes(sliced(blocks, 1, width - 20, width - 16), after=1)
    fifth = ops.BitwiseAnd(ops.BitShift(bits, np.arange(8, dtype=np.uint8), direction="RIGHT"), 1)
    return codes + 16 * reshaped(fifth, (count, _WEIGHTS))


@converts("DequantizePacked")
def dequantize_packed(node: NodeContext, x: Blob) -> Blob:
    name, shape = node.attrs["format"], node.attrs["shape"]
    if (kind := name.removeprefix("gguf:")) not in _BYTES:
        raise FormatError(f"DequantizePacked is read in GGUF's formats {', '.join(_BYTES)}, but not in {name!r}")
    count = math.prod(shape) // _WEIGHTS
    if x.dtype != np.uint8 or not shape or shape[-1] % _WEIGHTS or shapes_differ(x.shape, (count * _BYTES[kind],)):
        raise ShapeError(f"DequantizePacked needs {_BYTES[kind]} bytes for each 32 in a row of {shape}, but has {x}")
    blocks = reshaped(x, (count, _BYTES[kind]))
    codes = _codes(blocks, kind)
    if kind in _LEVELS:
        levels = ops.Gather(node.constant(_LEVELS[kind], np.float32), cast(codes, np.int32))
    else:
        levels = cast(codes, np.float32) - {"q4_0": 8, "q5_0": 16}.get(kind, 0)
    if kind == "mxfp4":
        scale = ops.Gather(np.exp2(np.arange(-128.0, 128)).astype(np.float32), cast(sliced(blocks, 1, 0, 1), np.int32))
    else:
        scale = _half_at(blocks, 0)
    Y = levels * scale + _half_at(blocks, 2) if kind in ("q4_1", "q5_1") else levels * scale
    return cast(reshaped(Y, shape), dtype_of(node.attrs.get("output_dtype", 1)))
