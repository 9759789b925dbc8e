"""The ops that are strided copies."""

from collections.abc import Sequence

import numpy as np

from opframe.runtime.call import Call
from opframe.runtime.registry import planner
from opframe.schema.indexing import sliced_view
from opframe.schema.tensor import c_strides

from ..rules.views import VIEWS
from .copying import bits, clear_step, copy_step, strided
from .indexing import Addressing, Limit, divisor
from .launch import GridProgram, GridStep


def _copy_into_output(call: Call, shape: Sequence[int], source: Addressing, filler: bytes = b"") -> GridProgram:
    target = strided(len(call.inputs), call.outputs[0].dtype, c_strides(shape))
    return GridProgram(lambda alignment: [copy_step(dict(enumerate(shape)), source, target, alignment, filler)])


def plan_view(call: Call) -> GridProgram:
    shape, strides, offset = VIEWS[call.op](call)
    return _copy_into_output(call, shape, strided(0, call.inputs[0].dtype, strides, offset))


for _op in VIEWS:
    planner(_op, device="cuda", strides=True)(plan_view)


@planner("Concat", device="cuda", strides=True)
def plan_concat(call: Call) -> GridProgram:
    axis, (y,) = call.attrs["axis"], call.outputs
    layout = c_strides(y.shape)

    def steps(alignment: int) -> list[GridStep]:
        copies, start = [], 0
        for slot, (x, strides) in enumerate(zip(call.inputs, call.strides)):
            target = strided(len(call.inputs), y.dtype, layout, start * layout[axis])
            copies.append(copy_step(dict(enumerate(x.shape)), strided(slot, x.dtype, strides), target, alignment))
            start += x.shape[axis]
        return copies

    return GridProgram(steps)


@planner("SliceGradient", device="cuda", strides=True)
def plan_slice_gradient(call: Call) -> GridProgram:
    dy, (dx,) = call.inputs[0], call.outputs
    source = strided(0, dy.dtype, call.strides[0])
    target = strided(2, dx.dtype, *sliced_view(call.attrs, dx.shape, c_strides(dx.shape)))
    return GridProgram(
        lambda alignment: [
            clear_step(2, dx.dtype, dx.size * (dy.size < dx.size), alignment),
            copy_step(dict(enumerate(dy.shape)), source, target, alignment),
        ]
    )


@planner("Pad", device="cuda", strides=True)
def plan_pad(call: Call) -> GridProgram:
    (x,), (y,), pads, mode = call.inputs, call.outputs, call.attrs["pads"], call.attrs["mode"]
    strides, limits, offset = {}, [], 0
    for axis, (size, stride, begin, end) in enumerate(zip(x.shape, call.strides[0], pads, pads[x.ndim :])):
        kept, origin = size + min(begin, 0) + min(end, 0), -max(begin, 0)
        offset -= min(begin, 0) * stride
        if kept == y.shape[axis]:
            strides[axis] = stride
            continue
        period = max({"wrap": kept, "reflect": 2 * kept - 2}.get(mode, 1), 1)
        origin = origin % period if mode in ("wrap", "reflect") else origin
        limits.append(({axis: 1}, Limit(origin, kept, stride, divisor(period), mode)))
    with np.errstate(over="ignore"):
        filler = x.dtype.type(call.attrs["value"]).tobytes()
    return _copy_into_output(call, y.shape, Addressing(bits(0, x.dtype, offset), strides, limits), filler)
