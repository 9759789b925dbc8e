"""Models in QDQ form: what the passes make of them, and that they agree with ONNX Runtime."""

import numpy as np
import onnx
import pytest

import opframe as of
from benchmarks.models import model_file
from benchmarks.quantizing import photographs, quantize, session
from opframe import ops

STEP = 0.04  # of the nets' outputs


def plan_of(run):
    """The ops of the kernels that run each time."""
    plan = run._latest
    return [step.op for step in plan.schedule.steps if step.role == "kernel"]


def floats_in(run):
    return [op.type for op in plan_of(run) if op.outputs[0].dtype.kind == "f"]


def rounded(x, scale=STEP, zero_point=120):
    return ops.DequantizeLinear(ops.QuantizeLinear(x, scale, zero_point), scale, zero_point)


def weights(x, shape, axis=0, bias_scale=STEP):
    """With a scale for each index of `axis`, and a bias to go with them."""
    rng = np.random.default_rng(shape)
    scales = (rng.uniform(0.5, 1, shape[axis]) / 100 / np.sqrt(np.prod(shape) / shape[axis])).astype("float32")
    w = x.net.add("DequantizeLinear", [rng.integers(-127, 128, shape, "int8"), scales], axis=axis)
    b = rng.integers(-3000, 3000, shape[axis], "int32")
    return w, x.net.add("DequantizeLinear", [b, scales * np.float32(bias_scale)], axis=0)


def conv(x, **attrs):
    return ops.Conv(x, *weights(x, (16, 16 // attrs.get("group", 1), 3, 3)), pad=1, **attrs)


def biased_product(x):
    w, b = weights(x, (6, 5), axis=1)
    return b + x @ w


def shuffle(x):
    swapped = ops.Transpose(rounded(ops.Reshape(x, shape=(2, 4, 4, 6, 6))), axes=(0, 2, 1, 3, 4))
    return ops.Reshape(rounded(swapped), shape=x.shape)


IN_INTEGERS = {  # and an op that the plan must have
    "conv": (conv, "QLinearConv"),
    "depthwise": (lambda x: conv(x, group=16), "QLinearConv"),
    "relu": (lambda x: ops.Relu(conv(x)), "QLinearConv + Clip"),
    "relu apart": (lambda x: ops.Relu(rounded(conv(x))), "QLinearConv + Clip"),
    "clip": (lambda x: ops.Clip(conv(x), -0.5, 0.7), "QLinearConv + Clip"),
    "fc": (lambda x: ops.FC(x, *weights(x, (5, 6))), "QLinearConv"),
    "matmul": (lambda x: x @ weights(x, (6, 5), axis=1)[0], "QLinearMatMul"),
    "matmul with a bias": (biased_product, "QLinearConv"),
    "matmul of activations": (lambda x: ops.MatMul(x, x, transpose_b=True), "QLinearMatMul"),
    "max pool": (lambda x: ops.MaxPool(x, kernel=3, stride=2, pad=1), "MaxPool"),
    "average pool": (lambda x: ops.AveragePool(x, kernel=3, pad=1, count_include_pad=True), "QLinearConv"),
    "ragged average pool": (lambda x: ops.AveragePool(x, kernel=3, stride=2, pad=1, ceil_mode=True), "ConvInteger"),
    "add": (lambda x: ops.Relu(rounded(conv(x, group=2)) + rounded(conv(x), 0.03, np.int8(-5))), "Add"),
    "concat": (lambda x: ops.Concat(x, rounded(conv(x), 0.03), conv(x, group=2), axis=1), "Concat"),
    "shuffle": (lambda x: conv(rounded(shuffle(x)), group=4), "ChannelShuffle"),
}


def compiled(body):
    """Checked against the ops as they are written, which may round a few results the other way."""
    net, x = of.Net(), np.random.default_rng(0).integers(70, 170, (2, 16, 6, 6), "uint8")
    real = ops.DequantizeLinear(net.input("x", ("N", *x.shape[1:]), "uint8"), STEP, 120)
    net.output("y", ops.QuantizeLinear(body(real), STEP, 120))
    run = of.compile(net)
    actual, expected = run({"x": x})["y"], of.compile(net, optimize=False)({"x": x})["y"]
    assert expected.std() > 5
    assert np.abs(actual.astype(int) - expected).max() <= 1 and np.mean(actual != expected) < 0.1
    return run


@pytest.mark.parametrize("name", IN_INTEGERS)
def test_no_float_tensor_is_left(name):
    body, wanted = IN_INTEGERS[name]
    run = compiled(body)
    assert wanted in str(run)
    assert floats_in(run) == []


def scaled_by_a_param(x):
    scale = x.net.param("scale", np.float32(STEP), trainable=False)
    return conv(rounded(x, scale))


def also_an_output(x):
    x.net.output("real", y := conv(x))
    return y


IN_FLOATS = {
    "a bias of another scale": lambda x: ops.Conv(x, *weights(x, (4, 16, 1, 1), bias_scale=STEP / 3)),
    "a float bias": lambda x: ops.Conv(x, weights(x, (4, 16, 1, 1))[0], np.float32([0.01, 0.3, -1, 2])),
    "scales along the input channels": lambda x: ops.Conv(x, weights(x, (16, 16, 1, 1), axis=1)[0]),
    "a scale that may change": scaled_by_a_param,
    "a result that is also needed in floats": also_an_output,
}


@pytest.mark.parametrize("name", IN_FLOATS)
def test_what_has_no_integer_form_stays_in_floats(name):
    assert "Conv" in floats_in(compiled(IN_FLOATS[name]))


def test_a_bad_scale_is_not_optimised_away():
    net = of.Net()
    net.output("y", rounded(conv(rounded(net.input("x", (1, 16, 4, 4)), -1.0))))
    with pytest.raises(of.ShapeError, match="scale > 0"):
        of.compile(net)({"x": np.ones((1, 16, 4, 4), "float32")})


def small_model(rng):
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17]>
        small (float[N, 3, 24, 24] x) => (float[N, 10] y)
        <int64[5] split = {0, 4, 8, 6, 6}, int64[4] whole = {0, 32, 6, 6}> {
            stem = Conv <strides = [2, 2], pads = [1, 1, 1, 1]> (x, w1, b1)
            active = Relu (stem)
            pooled = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (active)
            branch = Conv <pads = [1, 1, 1, 1]> (pooled, w2, b2)
            sum = Add (branch, pooled)
            smooth = AveragePool <kernel_shape = [3, 3], pads = [1, 1, 1, 1]> (pooled)
            joined = Concat <axis = 1> (sum, smooth)
            groups = Reshape (joined, split)
            swapped = Transpose <perm = [0, 2, 1, 3, 4]> (groups)
            shuffled = Reshape (swapped, whole)
            deep = Conv <group = 32, strides = [2, 2]> (shuffled, w3)
            flat = Flatten (deep)
            hidden = Gemm <transB = 1> (flat, w4, b4)
            y = MatMul (hidden, w5)
        }""")
    shapes = {"w1": (16, 3, 3, 3), "w2": (16, 16, 3, 3), "w3": (32, 1, 3, 3), "w4": (20, 128), "w5": (20, 10)}
    for name, shape in (shapes | {"b1": (16,), "b2": (16,), "b4": (20,)}).items():
        values = rng.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))
        model.graph.initializer.append(onnx.numpy_helper.from_array(values.astype("float32"), name))
    return model


def relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize(("activations", "symmetric"), [("uint8", False), ("int8", False), ("int8", True)])
def test_what_onnx_runtime_quantizes(rng, tmp_path, activations, symmetric, per_channel):
    feeds = {"x": rng.standard_normal((4, 3, 24, 24), "float32")}
    options = {"reduce_range": True, "ActivationSymmetric": symmetric}
    path = quantize(small_model(rng), tmp_path / "small.onnx", [feeds], activations, per_channel, **options)
    of.load(path).save(tmp_path / "small.safetensors")
    net = of.load(tmp_path / "small.safetensors")
    run = of.compile(net)
    assert relative_error(run(feeds)["y"], session(path).run(None, feeds)[0]) < 0.01
    assert relative_error(run(feeds)["y"], of.compile(net, optimize=False)(feeds)["y"]) < 0.01
    assert len(floats_in(run)) == 1
    assert {op.attrs["order"] for op in plan_of(run) if "order" in op.attrs} == {"NHWC"}


@pytest.mark.slow
def test_the_trained_resnet18_gives_onnx_runtimes_top_class(tmp_path):
    feeds = [{"image": photo} for photo in photographs()]
    path = quantize(onnx.load(model_file("resnet18")), tmp_path / "resnet18.onnx", feeds)
    run, peer = of.compile(of.load(path)), session(path, exact=True)
    for feed in feeds:
        actual, (expected,) = run(feed)["logits"], peer.run(None, feed)
        assert actual.argmax() == expected.argmax()
        assert relative_error(actual, expected) < 0.01
    assert [op.type for op in plan_of(run)].count("QLinearConv") == 21


def test_a_product_over_a_changing_depth_is_optimised_once_and_never_overflows():
    net = of.Net()
    x = rounded(net.input("x", (2, "L")), np.float32(1), np.uint8(0))
    net.output("y", rounded(ops.MatMul(x, x, transpose_b=True), np.float32(2**24), np.uint8(0)))
    run, templates = of.compile(net), []
    for depth in (1000, 3000, 40_000):
        y = run({"x": np.full((2, depth), 255, "float32")})["y"]
        assert (y == round(depth * 255**2 / 2**24) * 2**24).all()
        assert ("QLinearMatMul" in str(run)) == (depth * 255**2 < 2**31)
        templates.append(run._latest.schedule)
    assert templates[0] is templates[1]
