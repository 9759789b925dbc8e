"""Im2Col, which is a copy, and Col2Im, which gathers."""

import math

from opframe.runtime.call import Call
from opframe.runtime.registry import planner

from .copying import COALESCED_BYTES, bits, copy_step
from .folding import fold_step
from .launch import Buffer, Program
from .windows import Geometry


def _geometry(call: Call, image_shape: tuple[int, ...]) -> Geometry:
    return Geometry(call, image_shape[0], c=image_shape[1 if call.attrs["order"] == "NCHW" else -1])


@planner("Im2Col", device="cuda")
def plan_im2col(call: Call) -> Program:
    (x,) = call.inputs
    at = _geometry(call, x.shape)
    axes = at.image(at.inner(["c"], at.taps), at.windows)
    source, target = at.under_taps(bits(0, x.dtype), at.image(["c"], at.pixels)), at.plain(bits(1, x.dtype), axes)
    # A thread that writes every tap finds its window once, but then its neighbours must fill the cache lines.
    between_taps = math.prod(call.window.output) if at.channels_first else at.sizes["c"]
    repeated = at.taps if between_taps * x.dtype.itemsize >= COALESCED_BYTES else []
    sizes = {axis: at.sizes[axis] for axis in axes}
    return Program(lambda alignment: [copy_step(sizes, source, target, alignment, repeated=repeated)])


@planner("Col2Im", device="cuda")
def plan_col2im(call: Call) -> Program:
    (x,) = call.outputs
    at = _geometry(call, x.shape)
    kept = at.image(["c"], at.pixels)
    source = at.over_pixels(Buffer(0, x.dtype), at.image(at.inner(["c"], at.taps), at.windows))
    target = at.plain(Buffer(2, x.dtype), kept)
    return Program(lambda alignment: [fold_step(at.sizes, kept, at.taps, source, target, alignment)])
