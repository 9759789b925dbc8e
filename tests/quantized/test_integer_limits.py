"""A layer becomes an integer one only where that keeps its result."""

import numpy as np
import pytest

import opframe as of
from opframe import ops

NEAR_A_HALF = 2147493648 * 5e-10 / 53.5  # a result's scale at which the sums just past int32 round up


def quantized_layer(layer, weights, bias, scales=(0.5, 1e-9, 0.02)):
    """For x, the weights and the result. Layers get x as one row, and the weights as one filter."""
    net, (x_scale, w_scale, y_scale) = of.Net(), np.float32(scales)
    x = ops.DequantizeLinear(net.input("x", (1, len(weights)), "uint8"), x_scale)
    w = ops.DequantizeLinear(net.param("w", np.int8([weights])), w_scale)
    b = None if bias is None else ops.DequantizeLinear(net.param("b", np.int32([bias])), x_scale * w_scale)
    net.output("y", ops.QuantizeLinear(layer(x, w, b), y_scale, np.int8(0)))
    return net


def conv(x, w, b):
    as_images = [ops.DequantizeLinear(ops.Reshape(t._op.inputs[0], shape=(1, -1, 1)), t._op.inputs[1]) for t in (x, w)]
    return ops.Conv(*as_images, b)


def product(x, w, b):
    y = ops.MatMul(x, w, transpose_b=True)
    return y if b is None else y + b


def result(run, x):
    """And whether it came from an integer layer."""
    return run({"x": np.uint8([x])})["y"].item(), "QLinear" in str(run)


@pytest.mark.parametrize("layer", [conv, ops.FC, product])
@pytest.mark.parametrize("sign", [1, -1])
def test_a_bias_near_the_limit(layer, sign):
    """A channel that gives the same for every input stays an integer one, with a smaller bias."""
    for y_scale, bias, expected, is_integer in [
        (0.02, 2147453648, [54, 54], True),
        (NEAR_A_HALF, 2147453648, [53, 54], False),
        (NEAR_A_HALF, 2**31 - 1 - 200 * 255, [53, 53], True),
    ]:
        run = of.compile(quantized_layer(layer, [100 * sign] * 2, sign * bias, (0.5, 1e-9, y_scale)))
        assert [result(run, [x, x]) for x in (0, 255)] == [(sign * y, is_integer) for y in expected]


def test_a_bias_that_is_assigned_after_compiling():
    net = quantized_layer(conv, [100, 100], 0)
    run = of.compile(net)
    assert result(run, [200, 200]) == (0, True)
    net.params["b"] = [2147453648]
    assert result(run, [200, 200]) == (54, True)


@pytest.mark.parametrize(("weight", "expected"), [(127, (57, False)), (100, (45, True))])
def test_a_long_sum(weight, expected):
    net = quantized_layer(product, [weight] * 70_000, None)
    assert result(of.compile(net), [255] * 70_000) == expected


@pytest.mark.parametrize("scales", [(1e30, 1e30, 1e38), (3e38, 1e-30, 1e10), (1e-23, 1e-23, 1e-44)])
def test_scales_near_the_limits(scales):
    net = quantized_layer(ops.FC, [100, -3], None, scales)
    assert result(of.compile(net), [20, 9]) == result(of.compile(net, optimize=False), [20, 9])


def test_a_long_chain_needs_no_recursion():
    net, x = of.Net(), np.arange(6, dtype="uint8").reshape(2, 3)
    real = ops.DequantizeLinear(net.input("x", x.shape, x.dtype), 0.5)
    for _ in range(1201):
        real = ops.Transpose(real)
    net.output("y", ops.QuantizeLinear(real, 0.5))
    assert np.array_equal(of.compile(net)({"x": x})["y"], x.T)
