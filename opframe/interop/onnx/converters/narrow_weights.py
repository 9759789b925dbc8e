"""Converters for products with weights of 4 or 8 bits that have a scale for each block.

Files hold these as ONNX Runtime's MatMulNBits, or as a DequantizeLinear with blocks before a MatMul or a Gemm.
"""

import math

import numpy as np

from opframe.errors import FormatError, ShapeError
from opframe.graph.nodes import Blob
from opframe.graph.rewriting import needed_ops, results_of
from opframe.graph.state import Stored
from opframe.interop.onnx.conversion import BlockedMatrix, KnownValues, NodeContext, converts
from opframe.ops import built_in as ops
from opframe.ops.shorthands import cast, reshaped, sliced, with_axes
from opframe.schema.size import ceil_div, differ
from opframe.schema.tensor import Array


def _product(node: NodeContext, A: Blob, *others: Blob | None, **attrs: int) -> Blob:
    widened = [x if x is None or x.dtype == np.uint8 else cast(x, np.float32) for x in (A, *others)]
    return cast(node.add("MatMulNBits", *widened, **attrs), A.dtype)


def _shaped(blob: Blob, name: str, *shape: int) -> Blob:
    """Reshapes an input of MatMulNBits, which a file may hold flat or with an axis for the columns."""
    if math.prod(blob.shape) != math.prod(shape):
        raise ShapeError(f"MatMulNBits needs {name} to hold {list(shape)} for its attributes, but it is {blob.type}")
    return reshaped(blob, shape)


@converts("MatMulNBits")
def matmul_nbits(
    node: NodeContext,
    A: Blob,
    B: Blob,
    scales: Blob,
    zero_points: Blob | None = None,
    g_idx: Blob | None = None,
    bias: Blob | None = None,
) -> Blob:
    """Its `accuracy_level` permits rounding A, and the op keeps A in float32 at every level."""
    if any(given is None for given in (A, B, scales)):
        raise FormatError("MatMulNBits needs the inputs A, B and scales")
    if missing := [name for name in ("K", "N", "block_size") if not isinstance(node.attrs.get(name), int)]:
        raise FormatError(f"MatMulNBits needs the integer attribute {missing[0]}")
    k, columns, block_size, bits = *(node.attrs[name] for name in ("K", "N", "block_size")), node.attrs.get("bits", 4)
    if bits not in (4, 8) or block_size < 1:
        raise FormatError(
            f"MatMulNBits needs bits of 4 or 8 and a positive block_size, but has {bits} and {block_size}"
        )
    if node.attrs.get("weight_prepacked"):
        raise FormatError("MatMulNBits is not supported with weight_prepacked, which is a layout for one device")
    if g_idx is not None and not np.array_equal(node.values.needed(g_idx)[:k], np.arange(k) // block_size):
        raise FormatError("MatMulNBits is not supported with a g_idx that reorders the blocks")
    blocks = ceil_div(k, block_size)
    if zero_points is not None:
        node.values.freeze(zero_points)
    if zero_points is not None and zero_points.dtype == np.uint8 and bits == 4:
        pairs = with_axes(_shaped(zero_points, "zero_points", columns, ceil_div(blocks, 2)), after=1)
        halves = ops.Concat(ops.BitwiseAnd(pairs, 15), pairs / 16, axis=2)
        zero_points = sliced(reshaped(halves, (columns, 2 * pairs.shape[1])), 1, 0, blocks)
    elif zero_points is not None:
        zero_points = _shaped(zero_points, "zero_points", columns, blocks)
    node.values.freeze(scales)
    if A.ndim and differ(A.shape[-1], k):
        raise ShapeError(f"MatMulNBits needs rows of K = {k} elements, but is given {A}")
    B, scales = (
        _shaped(B, "B", columns, blocks, ceil_div(block_size * bits, 8)),
        _shaped(scales, "scales", columns, blocks),
    )
    return _product(node, A, B, scales, zero_points, bias, bits=bits, block_size=block_size)


def _as_blocks(codes: Array, block_size: int, bits: int) -> Array:
    blocks = np.pad(codes, [(0, 0), (0, -codes.shape[1] % block_size)]).reshape(len(codes), -1, block_size)
    if bits == 8:
        return blocks
    blocks = np.pad(blocks, [(0, 0), (0, 0), (0, block_size % 2)])
    return blocks[..., ::2] | blocks[..., 1::2] << 4


def note_blocked_matrix(node: NodeContext, y: Blob, codes: Blob, scales: Blob, zero_points: Blob | None) -> None:
    """Records that `y` is a DequantizeLinear with blocks of the other blobs, for `narrow_product` to find."""
    held = [blob._held for blob in (codes, scales, zero_points) if blob is not None]
    is_matrix = y.ndim == 2 and 0 not in y.shape and y.dtype.itemsize <= 4 and codes.dtype.itemsize == 1
    if is_matrix and all(isinstance(stored, Stored) for stored in held):
        arrays = [stored.on_host() for stored in held if isinstance(stored, Stored)]
        node.values.blocked[y] = BlockedMatrix(node.attrs.get("axis", 1) % 2, node.attrs["block_size"], *arrays)


def narrow_product(node: NodeContext, A: Blob, B: Blob, k_axis: int) -> Blob | None:
    """Appends MatMulNBits if B was dequantized in blocks along its summed axis `k_axis`. Otherwise it gives `None`."""
    if (matrix := node.values.blocked.get(B)) is None or matrix.axis != k_axis or A.dtype != B.dtype:
        return None
    zero_points = np.zeros(matrix.scales.shape, np.uint8) if matrix.zero_points is None else matrix.zero_points
    codes, scales, zero_points = (np.moveaxis(x, k_axis, 1) for x in (matrix.codes, matrix.scales, zero_points))
    low, high = min(int(codes.min()), int(zero_points.min())), max(int(codes.max()), int(zero_points.max()))
    offset = 0 if codes.dtype == np.uint8 else 8 if low >= -8 and high < 8 else 128
    bits, block_size = 4 if high + offset < 16 and offset < 128 else 8, min(matrix.block_size, codes.shape[1])
    codes, zero_points = (x.view(np.uint8) + np.uint8(offset) for x in (codes, zero_points))
    is_usual = (zero_points == 2 ** (bits - 1)).all()
    arrays = _as_blocks(codes, block_size, bits), scales, None if is_usual else zero_points
    terms = [x if x is None else node.constant(np.ascontiguousarray(x), x.dtype) for x in arrays]
    return _product(node, A, *terms, bits=bits, block_size=block_size)


def drop_unread_matrices(values: KnownValues) -> None:
    """Drops the ops that dequantize a matrix, if every product with it reads its narrow weights instead."""
    net = values.net
    own = set(needed_ops(net._ops, values.blocked))
    read = [blob for op in net._ops if op not in own for blob in op.inputs if blob is not None]
    unread = own.difference(needed_ops(net._ops, [*read, *results_of(net)]))
    net._ops[:] = [op for op in net._ops if op not in unread]
    for op in unread:
        for blob in op.outputs:
            del net._blobs[blob.name]


@converts("MatMul")
def matmul(node: NodeContext, A: Blob, B: Blob) -> Blob:
    return narrow if (narrow := narrow_product(node, A, B, 0)) is not None else node.add("MatMul", A, B)
