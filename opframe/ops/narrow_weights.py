"""MatMulNBits, a layer whose weights are stored in 4 or 8 bits. This is also known as weight-only quantization."""

import numpy as np

from opframe.loops.tensors import Tensor, indices
from opframe.ops.definitions import cases, indexed, reference
from opframe.ops.random_shapes import RandomCall, random_shape
from opframe.ops.shorthands import where
from opframe.schema.size import ceil_div
from opframe.schema.tensor import Array


def split_nibbles(pairs: Array) -> Array:
    """Split each byte along the last axis into its two halves, the low one first."""
    return np.stack([pairs & 15, pairs >> 4], -1).reshape(*pairs.shape[:-1], 2 * pairs.shape[-1])


@reference("MatMulNBits")
def matmul_nbits(
    A: Array, B: Array, scales: Array, zero_points: Array | None, bias: Array | None, *, bits: int, block_size: int
) -> Array:
    block, place = np.divmod(np.arange(A.shape[-1]), block_size)
    codes = (split_nibbles(B) if bits == 4 else B)[:, block, place].astype(np.float64)
    W = (codes - (2 ** (bits - 1) if zero_points is None else zero_points[:, block])) * scales[:, block]
    return (A @ W.T + (0 if bias is None else bias)).astype(A.dtype)


@indexed("MatMulNBits")
def matmul_nbits_rule(
    A: Tensor, B: Tensor, scales: Tensor, zero_points: Tensor | None, bias: Tensor | None, *, bits: int, block_size: int
) -> Tensor:
    *row, k, n = indices(*A.shape, B.shape[0])
    block, place = k // block_size, k % block_size
    code = B[n, block, place * bits // 8].astype(np.int32)
    code = where(place % 2 == 0, code % 16, code // 16) if bits == 4 else code
    zero = 2 ** (bits - 1) if zero_points is None else zero_points[n, block].astype(A.dtype)
    Y = (A[(*row, k)] * ((code.astype(A.dtype) - zero) * scales[n, block])).sum(k)
    return (Y if bias is None else Y + bias[n]).tensor(*row, n)


@cases("MatMulNBits")
def matmul_nbits_case(rng: np.random.Generator) -> RandomCall:
    bits, block_size = int(rng.choice([4, 8])), int(rng.choice([3, 8, 16, 32]))
    k, columns = int(rng.choice([0, 1, 7, 16, 32, 37])), int(rng.choice([1, 3, 8, 25]))
    blocks = [columns, ceil_div(k, block_size)]
    B = rng.integers(0, 256, (*blocks, ceil_div(block_size * bits, 8)), np.uint8)
    zero_points = [None, rng.integers(0, 2**bits, blocks, np.uint8), blocks][rng.integers(3)]
    inputs = [[*random_shape(rng, 0, 2), k], B, blocks, zero_points, [columns] if rng.random() < 0.5 else None]
    return inputs, {"bits": bits, "block_size": block_size}
