"""Im2Col, which is a strided copy with padding, and Col2Im, which sums over a window for each pixel."""

import math

from opframe.runtime.call import Call
from opframe.runtime.registry import planner

from .copying import COALESCED_BYTES, bits, copy_step
from .launch import ArraySlot, GridProgram
from .window_sums import window_sum_step
from .windows import WindowAxes


def _axes_of(call: Call, image_shape: tuple[int, ...]) -> WindowAxes:
    return WindowAxes(call, image_shape[0], c=image_shape[1 if call.attrs["order"] == "NCHW" else -1])


@planner("Im2Col", device="cuda")
def plan_im2col(call: Call) -> GridProgram:
    (x,) = call.inputs
    at = _axes_of(call, x.shape)
    axes = at.image(at.inner(["c"], at.taps), at.windows)
    source, target = at.under_taps(bits(0, x.dtype), at.image(["c"], at.pixels)), at.plain(bits(1, x.dtype), axes)
    # A thread that writes every tap locates its window only once. That pays if neighbouring threads fill cache lines.
    between_taps = math.prod(call.window.output) if at.channels_first else at.sizes["c"]
    repeated = at.taps if between_taps * x.dtype.itemsize >= COALESCED_BYTES else []
    sizes = {axis: at.sizes[axis] for axis in axes}
    return GridProgram(lambda alignment: [copy_step(sizes, source, target, alignment, repeated=repeated)])


@planner("Col2Im", device="cuda")
def plan_col2im(call: Call) -> GridProgram:
    (x,) = call.outputs
    at = _axes_of(call, x.shape)
    kept = at.image(["c"], at.pixels)
    source = at.over_pixels(ArraySlot(0, x.dtype), at.image(at.inner(["c"], at.taps), at.windows))
    target = at.plain(ArraySlot(2, x.dtype), kept)
    return GridProgram(lambda alignment: [window_sum_step(at.sizes, kept, at.taps, source, target, alignment)])
