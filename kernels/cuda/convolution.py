"""Conv and its gradients, as matrix products.

The axis "g" is the group, "c" an input channel within it, and "m" an output channel within it. A depthwise layer
would leave a product's tiles almost empty, so it is a plain sum instead.
"""

from collections.abc import Hashable

from opframe.loops import nodes
from opframe.loops.nodes import Node
from opframe.loops.places import Linear
from opframe.runtime.call import Call
from opframe.runtime.registry import planner
from opframe.schema.tensor import ArrayType

from .launch import ArraySlot, GridProgram
from .loops.named_axes import NamedLoop
from .loops.planning import loop_program
from .product import TiledProduct
from .window_sums import window_sum_step
from .windows import WindowAxes


class ConvolutionAxes(WindowAxes):
    """The axes of a convolution. Those of the input, the weights and the output are listed as they lie in memory."""

    def __init__(self, call: Call, batch: int, weights: ArrayType) -> None:
        group, channels = call.attrs["group"], weights.shape[1 if call.attrs["order"] == "NCHW" else -1]
        super().__init__(call, batch, g=group, c=channels, m=weights.shape[0] // group)
        self.x_axes, self.y_axes = self.image(["g", "c"], self.pixels), self.image(["g", "m"], self.windows)
        self.w_axes = ["g", "m", *self.inner(["c"], self.taps)]
        self.is_depthwise = channels == 1 and self.sizes["m"] <= 2

    def pixels_under_taps(self, loop: NamedLoop) -> dict[Hashable, Node]:
        """Return, for each spatial axis of the input, the pixel that the loop's window and tap read."""
        return {
            pixel: Linear({loop.index[window]: stride, loop.index[tap]: dilation}, -pad).value()
            for pixel, window, tap, stride, dilation, pad in self.spatial_axes()
        }


@planner("Conv", device="cuda")
def plan_conv(call: Call) -> GridProgram:
    x, w, b = call.inputs
    at = ConvolutionAxes(call, x.shape[0], w)
    left, right = at.under_taps(ArraySlot(0, x.dtype), at.x_axes), at.plain(ArraySlot(1, x.dtype), at.w_axes)
    y, bias = at.plain(ArraySlot(3, x.dtype), at.y_axes), b and at.plain(ArraySlot(2, x.dtype), ["g", "m"])
    if at.is_depthwise:
        return GridProgram(
            lambda alignment: [window_sum_step(at.sizes, at.y_axes, at.taps, left, y, alignment, right, bias)]
        )
    return GridProgram(
        TiledProduct(at.sizes, ["g"], ["n", *at.windows], ["m"], at.w_axes[2:], left, right).steps(call, y, bias)
    )


@planner("ConvInputGradient", device="cuda")
def plan_conv_input_gradient(call: Call) -> GridProgram:
    (batch, *_), dtype = call.inputs[0]
    at = ConvolutionAxes(call, batch, call.inputs[1])
    dy, w = at.over_pixels(ArraySlot(0, dtype), at.y_axes), at.plain(ArraySlot(1, dtype), at.w_axes)
    dx, summed = at.plain(ArraySlot(2, dtype), at.x_axes), at.inner(["m"], at.taps)
    if at.is_depthwise:
        return GridProgram(lambda alignment: [window_sum_step(at.sizes, at.x_axes, summed, dy, dx, alignment, w)])
    return GridProgram(TiledProduct(at.sizes, ["g"], ["n", *at.pixels], ["c"], summed, dy, w).steps(call, dx))


@planner("ConvWeightGradient", device="cuda")
def plan_conv_weight_gradient(call: Call) -> GridProgram:
    (batch, *_), dtype = call.inputs[0]
    at = ConvolutionAxes(call, batch, call.outputs[0])
    summed = ["n", *at.windows]
    if at.is_depthwise:
        loop = NamedLoop(at.sizes)
        factors = loop.read(0, dtype, at.y_axes), loop.read(1, dtype, at.x_axes, at.pixels_under_taps(loop))
        return loop_program(call, loop.giving(loop.sum(nodes.apply("Mul", *factors), summed), at.w_axes))
    dy, x = at.plain(ArraySlot(0, dtype), at.y_axes), at.under_taps(ArraySlot(1, dtype), at.x_axes)
    dw = at.plain(ArraySlot(2, dtype), at.w_axes)
    return GridProgram(TiledProduct(at.sizes, ["g"], ["m"], at.w_axes[2:], summed, dy, x).steps(call, dw))
