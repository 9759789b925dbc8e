"""Does a ChannelShuffle in the store of the depthwise layer that follows it.

A depthwise layer gives the same result if the shuffle comes after it, with its weights in the order of the unshuffled
channels. So it sums a few pixels into scratch, and interleaves their groups as it stores them.
"""

import functools
from collections.abc import Callable

from llvmlite import ir
from numba import types

from ..native.frontend import inlined
from ..native.simd import Emit, Emitter, VectorType, indices, load, local, pointer_to, primitive, store, zeros
from ..native.values import Pointer, Vector

MOST_GROUPS = 8  # a vector of each group must fit in the registers


@functools.cache
def interleaver(
    groups: int, lanes: int, bias_at: Callable[..., Vector], put: Callable[..., None]
) -> Callable[..., None]:
    """Returns `interleave(sums, channels, start, stop, data)`, which stores the output between two offsets.

    With 2 groups, the sums `a0 a1 a2 b0 b1 b2` of a pixel go to `put` as `a0 b0 a1 b1 a2 b2`, each plus its bias.
    """

    @primitive
    def shuffled(pixel: types.CPointer, width: types.Integer) -> tuple[VectorType, Emitter]:
        """Loads a vector from each group of `width` channels, and interleaves their lanes in one long vector."""

        def emit(e: Emit, p: ir.Value, w: ir.Value) -> ir.Value:
            starts = [e.builder.gep(p, [e.builder.mul(w, w.type(group))]) for group in range(groups)]
            parts = [e.builder.load(e.address(start, VectorType(pixel.dtype, lanes)), align=1) for start in starts]
            parts += parts[: (1 << (groups - 1).bit_length()) - groups]
            while len(parts) > 2:
                order = indices(range(2 * parts[0].type.count))
                parts = [e.builder.shuffle_vector(a, b, order) for a, b in zip(parts[::2], parts[1::2])]
            return e.builder.shuffle_vector(
                *parts, indices([g * lanes + i for i in range(lanes) for g in range(groups)])
            )

        return VectorType(pixel.dtype, groups * lanes), emit

    @inlined
    def interleave(sums: Pointer, channels: int, start: int, stop: int, data: object) -> None:
        width, vectors = channels // groups, pointer_to(local(zeros(sums, lanes), groups), sums)
        for pixel in range(start, stop, channels):
            for slot in range(0, width, lanes):
                at = min(slot, width - lanes)
                store(vectors, shuffled(sums + at, width))
                for v in range(groups):
                    channel = at * groups + v * lanes
                    put(load(vectors + v * lanes, lanes) + bias_at(data, channel), data, pixel + channel)
            sums += channels

    return interleave
