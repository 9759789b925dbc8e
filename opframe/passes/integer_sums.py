"""Whether the sums of an integer layer stay within int32, whatever its input."""

from typing import NamedTuple

import numpy as np

from opframe.graph.nodes import Blob
from opframe.passes.conversions import Conversion
from opframe.passes.premises import Evaluator

LARGEST_SUM = 2**31 - 1
# No sum of this many products of bytes overflows, so a symbolic number of terms only has to stay below it.
USUAL_DEPTH = 2**14


def reach(conversion: Conversion) -> int:
    """The largest distance of a quantized value from its zero point."""
    limits, zero_point = np.iinfo(conversion.source.dtype), conversion.zero_point.astype(np.int64)
    return int(np.maximum(zero_point - limits.min, limits.max - zero_point).max(initial=0))


class IntegerSums(NamedTuple):
    """The sums of a layer. Each adds `depth` products of `x` and `w` to a bias, and is then quantized as `y`."""

    x: Conversion
    w: Conversion
    y: Conversion
    axis: int  # that of the output channels in `w`
    depth: int
    bias: Blob | None

    def bias_offsets(self, values: Evaluator) -> tuple[int, ...] | None:
        """What to add to each channel's bias so that no sum overflows: `()` if nothing, `None` if nothing will do.

        ONNX Runtime gives a dead channel a bias next to the limit. Its result is the same for every input,
        and so a bias that is a little smaller gives it too.
        """
        x, w, y = self.x, self.w, self.y
        bias = np.zeros(1, np.int64) if self.bias is None else values(self.bias).astype(np.int64)
        if np.all(np.abs(bias) + self.depth * reach(x) * reach(w) <= LARGEST_SUM):
            return ()
        centred = np.moveaxis(values(w.source), self.axis, -1).astype(np.int16) - w.zero_point
        others = tuple(range(centred.ndim - 1))
        positive, negative = (part(centred, 0).sum(others, np.int64) for part in (np.maximum, np.minimum))
        limits = np.iinfo(x.source.dtype)
        low, high = limits.min - int(x.zero_point), limits.max - int(x.zero_point)
        ends = bias + np.stack([positive * low + negative * high, positive * high + negative * low])
        offsets = np.maximum(-LARGEST_SUM - ends[0], 0) - np.maximum(ends[1] - LARGEST_SUM, 0)
        if not offsets.any():
            return ()
        if self.bias is None or np.abs(ends + offsets).max() > LARGEST_SUM:
            return None
        steps = np.concatenate([ends, ends + offsets]) * (np.float64(x.scale) * w.scale / y.scale)
        limits = np.iinfo(y.zero_point.dtype)
        results = np.clip(np.rint(steps) + y.zero_point, limits.min, limits.max)
        return tuple(offsets.tolist()) if np.all((results == results[0]) | (offsets == 0)) else None
