"""Conv and its gradients, as products. "g" is the group, "c" an input channel in it and "m" an output channel.

Depthwise layers would leave the tiles almost empty, so they are plain sums.
"""

from opframe.loops import nodes
from opframe.loops.loop import BoundLoop, Loop
from opframe.loops.places import Linear
from opframe.runtime.call import Call
from opframe.runtime.registry import planner
from opframe.schema.size import symbol
from opframe.schema.tensor import ArrayType, DType

from .folding import fold_step
from .launch import Buffer, Program
from .loops.planning import loop_program
from .product import Product
from .windows import Geometry


class Convolution(Geometry):
    """With the axes of the input, the weights and the output, as they lie in memory."""

    def __init__(self, call: Call, batch: int, weights: ArrayType) -> None:
        group, channels = call.attrs["group"], weights.shape[1 if call.attrs["order"] == "NCHW" else -1]
        super().__init__(call, batch, g=group, c=channels, m=weights.shape[0] // group)
        self.x_axes, self.y_axes = self.image(["g", "c"], self.pixels), self.image(["g", "m"], self.windows)
        self.w_axes = ["g", "m", *self.inner(["c"], self.taps)]
        self.is_depthwise = channels == 1 and self.sizes["m"] <= 2

    def forward(self, x: Buffer, w: Buffer) -> Product:
        left, right = self.under_taps(x, self.x_axes), self.plain(w, self.w_axes)
        return Product(self.sizes, ["g"], ["n", *self.windows], ["m"], self.w_axes[2:], left, right)

    def weight_gradient(self, dtype: DType) -> BoundLoop:
        """As a plain sum over the batch and the windows, of dY and X."""
        index = {axis: nodes.index(symbol(str(axis))) for axis in self.sizes}
        place = dict(index)
        for pixel, window, tap, stride, dilation, pad in self.spatial_axes():
            place[pixel] = Linear({index[window]: stride, index[tap]: dilation}, -pad).value()
        dy = nodes.array(0, [index[axis].extent for axis in self.y_axes], dtype)
        x = nodes.array(1, [index[axis].extent for axis in self.x_axes], dtype)
        under_tap = nodes.read(x, [place[axis] for axis in self.x_axes], [axis in self.pixels for axis in self.x_axes])
        product = nodes.apply("Mul", nodes.read(dy, [index[axis] for axis in self.y_axes]), under_tap)
        total = nodes.reduce("Add", product, [index[axis] for axis in ("n", *self.windows)])
        loop = Loop((nodes.build(total, [(index[axis],) for axis in self.w_axes]),), (dy, x))
        return BoundLoop(loop, {str(axis): size for axis, size in self.sizes.items()})


@planner("Conv", device="cuda")
def plan_conv(call: Call) -> Program:
    x, w, b = call.inputs
    at = Convolution(call, x.shape[0], w)
    product = at.forward(Buffer(0, x.dtype), Buffer(1, x.dtype))
    y, bias = at.plain(Buffer(3, x.dtype), at.y_axes), b and at.plain(Buffer(2, x.dtype), ["g", "m"])
    if at.is_depthwise:
        return Program(
            lambda alignment: [fold_step(at.sizes, at.y_axes, at.taps, product.left, y, alignment, product.right, bias)]
        )
    return Program(product.steps(call, y, bias))


@planner("ConvInputGradient", device="cuda")
def plan_conv_input_gradient(call: Call) -> Program:
    (batch, *_), dtype = call.inputs[0]
    at = Convolution(call, batch, call.inputs[1])
    dy, w = at.over_pixels(Buffer(0, dtype), at.y_axes), at.plain(Buffer(1, dtype), at.w_axes)
    dx, depth = at.plain(Buffer(2, dtype), at.x_axes), at.inner(["m"], at.taps)
    if at.is_depthwise:
        return Program(lambda alignment: [fold_step(at.sizes, at.x_axes, depth, dy, dx, alignment, w)])
    return Program(Product(at.sizes, ["g"], ["n", *at.pixels], ["c"], depth, dy, w).steps(call, dx))


@planner("ConvWeightGradient", device="cuda")
def plan_conv_weight_gradient(call: Call) -> Program:
    (batch, *_), dtype = call.inputs[0]
    at = Convolution(call, batch, call.outputs[0])
    dy, x = at.plain(Buffer(0, dtype), at.y_axes), at.under_taps(Buffer(1, dtype), at.x_axes)
    dw, depth = at.plain(Buffer(2, dtype), at.w_axes), ["n", *at.windows]
    if at.is_depthwise:
        return loop_program(call, at.weight_gradient(dtype))
    return Program(Product(at.sizes, ["g"], ["m"], at.w_axes[2:], depth, dy, x).steps(call, dw))
