"""The quantized ops as a user calls them: rounding, refusals and gradients."""

import numpy as np
import pytest
import torch

import opframe as of
from opframe import ops

X, W = np.ones((1, 2, 3, 3), "uint8"), np.ones((4, 2, 2, 2), "int8")
CALLS = {
    "QuantizeLinear": {"x": X.astype("float32"), "y_scale": 1.0, "y_zero_point": 0},
    "DequantizeLinear": {"x": X, "x_scale": 1.0, "x_zero_point": 0},
    "ConvInteger": {"x": X, "w": W, "x_zero_point": 0, "w_zero_point": 0},
    "MatMulInteger": {"a": X, "b": X, "a_zero_point": 0, "b_zero_point": 0},
    "QLinearConv": {"x": X, "x_scale": 1.0, "x_zero_point": 0, "w": W, "w_scale": 1.0, "w_zero_point": 0},
    "QLinearMatMul": {"a": X, "a_scale": 1.0, "a_zero_point": 0, "b": X, "b_scale": 1.0, "b_zero_point": 0},
}
for _op in ("QLinearConv", "QLinearMatMul"):
    CALLS[_op] |= {"y_scale": 1.0, "y_zero_point": 0}


def inputs_named(suffix):
    return [(op, name) for op, inputs in CALLS.items() for name in inputs if name.endswith(suffix)]


def eagerly(op, inputs):
    return getattr(ops, op)(*inputs)


def in_a_net(op, inputs):
    net, (first, *rest) = of.Net(), inputs
    net.output("y", net.add(op, [net.input("x", first.shape, first.dtype), *rest]))
    return of.compile(net)({"x": first})["y"]


@pytest.mark.parametrize("call", [eagerly, in_a_net])
@pytest.mark.parametrize(("op", "name"), inputs_named("scale"))
def test_a_scale_must_be_positive_and_finite(call, op, name):
    for scale in (0.0, -1.0, np.nan, np.inf):
        with pytest.raises(of.ShapeError, match=f"{op} needs {name} [<>]"):
            call(op, (CALLS[op] | {name: scale}).values())


@pytest.mark.parametrize("call", [eagerly, in_a_net])
@pytest.mark.parametrize(("op", "name"), inputs_named("zero_point"))
def test_a_zero_point_must_fit(call, op, name):
    call(op, CALLS[op].values())
    for zero_point in (256, -129, 0.5):
        with pytest.raises(of.ShapeError, match=name):
            call(op, (CALLS[op] | {name: zero_point}).values())


@pytest.mark.parametrize(("op", "name"), inputs_named(("scale", "zero_point")))
def test_a_wrong_count_is_refused(op, name):
    for values in ([1] * 5, [], [[1], [1]]):
        with pytest.raises(of.ShapeError, match=f"{op} needs {name} to be one value"):
            eagerly(op, (CALLS[op] | {name: values}).values())


def test_an_axis_matters_only_with_several_scales():
    assert ops.QuantizeLinear(np.float32([2, 4]), 2.0).tolist() == [1, 2]
    with pytest.raises(of.ShapeError, match="axis = 1"):
        ops.QuantizeLinear(np.float32([2, 4]), [1.0, 2.0])


@pytest.mark.parametrize("call", [eagerly, in_a_net])
def test_halves_go_to_even_before_the_zero_point_is_added(call):
    sums = np.arange(-7, 8, 2, dtype="int8")
    wanted = [-3, -1, -1, 1, 1, 3, 3, 5]
    one, zero = np.int8(1), np.int8(0)
    assert call("QuantizeLinear", [sums.astype("float32"), 2.0, one]).tolist() == wanted
    terms = [1.0, zero, np.ones((1, 1, 1), "int8"), 1.0, zero, 2.0, one]
    assert call("QLinearConv", [sums.reshape(1, 1, -1), *terms]).ravel().tolist() == wanted
    assert call("QLinearMatMul", [sums.reshape(-1, 1), *terms]).ravel().tolist() == wanted


@pytest.mark.parametrize("call", [eagerly, in_a_net])
def test_results_saturate(call):
    x = np.float32([-np.inf, -1e30, 1e30, np.inf, np.nan])
    assert call("QuantizeLinear", [x, 0.5, np.int8(3)]).tolist() == [-128, -128, 127, 127, 0]
    huge = [np.int8([[-1], [0], [1]]), 1e30, 0, np.int8([[1]]), 1e30, 0, 1e-30, 9]
    assert call("QLinearMatMul", huge).ravel().tolist() == [0, 9, 255]


def test_conv_integer_pads_with_the_zero_point_as_pytorch_pads_with_zero(rng):
    x, w = rng.integers(0, 256, (2, 6, 9, 8), "uint8"), rng.integers(-128, 128, (4, 3, 3, 2), "int8")
    zero_points = np.int8([-128, 0, 5, 127])
    centred = torch.tensor(x - 200.0), torch.tensor(w - zero_points.reshape(4, 1, 1, 1).astype(float))
    expected = torch.conv2d(*centred, None, (2, 1), (1, 2), (1, 2), 2)
    actual = ops.ConvInteger(x, w, 200, zero_points, stride=(2, 1), pad=(1, 2), dilation=(1, 2), group=2)
    np.testing.assert_array_equal(actual, expected)


def test_packed_weights_follow_their_params(rng):
    net, x = of.Net(), rng.integers(0, 256, (3, 8), "uint8")
    names = {"w": np.int8(rng.integers(-9, 9, (8, 4))), "scale": np.float32(0.5), "zero": np.int8(0)}
    blobs = [net.param(name, value, trainable=False) for name, value in names.items()]
    net.output("y", ops.QLinearMatMul(net.input("x", x.shape, x.dtype), 1.0, 128, *blobs, 8.0, 128))
    run = of.compile(net)
    for name, value in {"w": names["w"][::-1], "scale": np.float32(0.25), "zero": np.int8(3)}.items():
        run({"x": x})
        net.params[name] = names[name] = value
        np.testing.assert_array_equal(run({"x": x})["y"], ops.QLinearMatMul(x, 1.0, 128, *names.values(), 8.0, 128))
    net.params["scale"] = np.float32(0)
    with pytest.raises(of.ShapeError, match="b_scale > 0"):
        run({"x": x})


THROUGH_INTEGERS = {
    "at once": lambda q: ops.DequantizeLinear(q, 0.1),
    "after moves": lambda q: ops.DequantizeLinear(ops.MaxPool(ops.Transpose(q), kernel=1), 0.1),
    "after a product": lambda q: ops.Cast(ops.MatMulInteger(q, q), to="float32"),
}


@pytest.mark.parametrize("name", THROUGH_INTEGERS)
def test_a_gradient_through_quantization_is_an_error(name):
    net = of.Net()
    x, gain = net.input("x", (2, 2, 2)), net.input("gain", ())
    loss = ops.ReduceSum(THROUGH_INTEGERS[name](ops.QuantizeLinear(x, 0.1)) * gain + x)
    count = len(net.ops)
    with pytest.raises(of.GradientError, match="QuantizeLinear gives integers and has no gradient"):
        of.grad(loss, [x])
    assert len(net.ops) == count
    assert of.grad(loss, gain).shape == ()


def test_scales_and_integers_have_no_gradient():
    net = of.Net()
    q, scale = net.input("q", (2, 2), "uint8"), net.input("scale", ())
    product = ops.QLinearMatMul(q, scale, 0, q, 1.0, 0, 1.0, 0)
    with pytest.raises(of.GradientError, match="QLinearMatMul"):
        of.grad(product, [scale], seed=q)
    with pytest.raises(of.GradientError, match="QLinearMatMul"):
        of.grad(ops.ReduceSum(ops.DequantizeLinear(product, 1.0)), [scale])
    with pytest.raises(of.GradientError, match="DequantizeLinear"):
        of.grad(ops.ReduceSum(ops.DequantizeLinear(q, scale)), [scale])


def test_a_cast_or_a_declared_none_still_ends_a_gradient_silently():
    net = of.Net()
    x = net.input("x", (3,))
    truncated = ops.Cast(ops.Cast(x, to="int32"), to="float32")
    masked = ops.Where(ops.QuantizeLinear(x, 1.0) > 1, x, 0.0)
    rounded = ops.Round(ops.DequantizeLinear(ops.QuantizeLinear(x, 0.1), 0.1))
    net.output("dx", of.grad(ops.ReduceSum(truncated + masked + rounded), x))
    assert of.compile(net)({"x": np.float32([1, 2, 3])})["dx"].tolist() == [0, 1, 1]
