"""A channel shuffle in the store of a layer that treats each channel alone.

Such a layer gives the same result if the shuffle comes after it, with its weights in the order of the unshuffled
channels. So it sums a few pixels into scratch, and interleaves their groups as it stores them.
"""

import functools
from collections.abc import Callable
from typing import Any

from ..native.frontend import inlined
from ..native.simd import Emitter, VectorType, indices, load, local, pointer_to, primitive, store, zeros

MOST_GROUPS = 8  # a vector of each is in the registers


@functools.cache
def interleaver(groups: int, lanes: int, bias_at: Callable[..., Any], put: Callable[..., None]) -> Callable[..., None]:
    """`interleave(sums, channels, start, stop, data)`, which ends the output's pixels between two offsets."""

    @primitive
    def shuffled(pixel: Any, width: Any) -> tuple[Any, Emitter]:
        """A vector from each group of `width` channels, as one long vector with their lanes in turn."""

        def emit(e: Any, p: Any, w: Any) -> Any:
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
    def interleave(sums: Any, channels: int, start: int, stop: int, data: Any) -> None:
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
