"""Every rewrite keeps the result on inf, NaN, -0 and values near the limits. `optimize=False` is the oracle."""

import itertools

import numpy as np
import pytest

import opframe as of
from opframe import ops
from opframe.passes import pipeline

LIMITS = np.finfo("float32")
EXTREMES = np.float32([np.inf, -np.inf, np.nan, -0.0, 0, LIMITS.max, -LIMITS.max, LIMITS.tiny, 1e-45, 1e30, -1e-30])
# A sum of products may overflow in one order and not in another, so what is fed to one stays a little lower.
SUMMABLE = np.float32([np.inf, -np.inf, np.nan, -0.0, 0, 1e22, -1e22, LIMITS.tiny, 1e-10])
MODEST = np.float32([np.inf, -np.inf, np.nan, 0, 1e10, LIMITS.tiny])  # for products of two inputs
SHAPE = (4, 3, 3)


def assert_same(actual, expected, context=""):
    np.testing.assert_allclose(actual, expected, 1e-5, 1e-36, err_msg=context, strict=True)
    zeros = (actual == 0) & (expected == 0)
    np.testing.assert_array_equal(np.signbit(actual[zeros]), np.signbit(expected[zeros]), context)


def images(values):
    """For each value: one image full of it, and one that has it among ordinary numbers."""
    x = np.random.default_rng(0).uniform(1, 2, (2, len(values), *SHAPE)).astype("float32")
    x[0] = values[:, None, None, None]
    x[1, :, 1, 1, 1] = values
    return x.reshape(-1, *SHAPE)


def param(x, *shape):
    """Positive, so that no sum cancels and the tolerance can be relative."""
    name = f"p{len(x.net.params)}"
    return x.net.param(name, np.random.default_rng(len(x.net.params)).uniform(0.5, 1, shape).astype("float32"))


def conv(x, bias=True, group=1):
    return ops.Conv(x, param(x, 4, 4 // group, 1, 1), param(x, 4) if bias else None, group=group)


def spelled_out_shuffle(x):
    return ops.Reshape(ops.Transpose(ops.Reshape(x, shape=(0, 2, 2, 3, 3)), axes=(0, 2, 1, 3, 4)), shape=x.shape)


def rounded(x):
    return ops.DequantizeLinear(ops.QuantizeLinear(x, 0.25, np.uint8(100)), 0.25, np.uint8(100))


def integer_conv(x):
    weights = x.net.add("DequantizeLinear", [np.arange(-8, 8, dtype="int8").reshape(4, 4, 1, 1), 0.125])
    return ops.Conv(rounded(x), weights)


REWRITES = [  # the pass that must act, the net, and what it is fed
    ("merge_duplicates", lambda x: ops.Concat(x * 0.0, x * -0.0, ops.Identity(x) * 0.0, axis=1), EXTREMES),
    ("use_integer_layers", lambda x: rounded(ops.MaxPool(ops.Relu(rounded(x)), kernel=2)), EXTREMES),
    ("decompose_conversions", rounded, EXTREMES),
    ("recognise_shuffles", spelled_out_shuffle, EXTREMES),
    ("choose_order", lambda x: ops.MaxPool(ops.Abs(x), kernel=2) * param(x, 4, 1, 1), EXTREMES),
    ("decompose_compositions", lambda x: ops.Sum(x, x, -x), EXTREMES),
    ("merge_transposes", lambda x: ops.Transpose(ops.NCHW2NHWC(x), axes=(0, 2, 1, 3)), EXTREMES),
    ("products_to_layers", lambda x: x @ param(x, 3, 5), SUMMABLE),
    ("fold_affine", lambda x: conv(x) * param(x, 4, 1, 1) + param(x, 4, 1, 1), SUMMABLE),
    ("fold_affine", lambda x: conv(x, bias=False) / param(x, 4, 1, 1), SUMMABLE),
    ("fold_affine", lambda x: x @ param(x, 3, 5) + param(x, 5), SUMMABLE),
    ("fold_affine", lambda x: ops.SpatialBN(conv(x), param(x, 4), param(x, 4), -param(x, 4), param(x, 4)), SUMMABLE),
    ("absorb_shuffles", lambda x: ops.ChannelShuffle(conv(x), group=2), SUMMABLE),
    ("absorb_shuffles", lambda x: conv(ops.ChannelShuffle(conv(x, group=2), group=2)), SUMMABLE),
    ("fuse_clamps", lambda x: rounded(ops.Clip(integer_conv(x), -1, 6)), EXTREMES),
    ("fuse_loops", lambda x: ops.Min(1 / (x * param(x, 3) + -0.0), param(x, 3)), EXTREMES),
    ("fuse_loops", lambda x: (-x) ** 0.5, EXTREMES),
    ("fuse_loops", lambda x: (-x) ** 2 - x**3, EXTREMES),
    ("fuse_loops", lambda x: ops.ReduceMax(-x * x, axes=1), EXTREMES),
    ("fuse_loops", lambda x: -ops.Concat(ops.Slice(x, starts=1, ends=3, axes=1), x * 2, axis=1), EXTREMES),
    ("fuse_loops", lambda x: 1 / ops.Gather(ops.Transpose(x, axes=(0, 1, 3, 2)), np.array([-1, 0]), axis=1), EXTREMES),
    ("fuse_rows", lambda x: x - ops.ReduceMax(x, axes=(1, 2, 3)), EXTREMES),
    ("recognise_attention", lambda x: ops.Softmax(ops.MatMul(x, x, transpose_b=True) / 2, axis=-1) @ x, MODEST),
    ("merge_layers", lambda x: ops.Concat(x @ param(x, 3, 5), x @ param(x, 3, 2), axis=-1), SUMMABLE),
    ("absorb_accesses", lambda x: ops.Transpose(x, axes=(0, 1, 3, 2)) @ ops.Sign(abs(x)), SUMMABLE),
    ("merge_loops", lambda x: ops.Concat(-x, 1 / x, axis=1), EXTREMES),
    ("fuse_epilogues", lambda x: ops.Relu(conv(x, bias=False) + x), SUMMABLE),
    ("fuse_epilogues", lambda x: ops.Clip(conv(x, bias=False, group=4), -1, 6), SUMMABLE),
    ("fuse_epilogues", lambda x: ops.Min(conv(x, bias=False), -0.0), SUMMABLE),
    ("fuse_epilogues", lambda x: ops.Max(-0.0, conv(x, bias=False)), SUMMABLE),
    ("fuse_epilogues", lambda x: -ops.FC(x, param(x, 5, 3)), SUMMABLE),
]


def test_every_pass_has_a_case():
    passes = {
        name for name, value in vars(pipeline).items() if getattr(value, "__module__", "").startswith("opframe.passes.")
    }
    assert passes - {"optimize", "Premises", "round_operands", "widen_halves"} == {name for name, _, _ in REWRITES}


@pytest.mark.parametrize(("name", "body", "values"), REWRITES, ids=[name for name, _, _ in REWRITES])
def test_a_rewrite_keeps_extreme_values(name, body, values, monkeypatch):
    rewrite, acted = getattr(pipeline, name), []

    def watched(net, device, **premises):
        result = rewrite(net, device, **premises)
        acted.append(list(map(repr, result.ops)) != list(map(repr, net.ops)))
        return result

    monkeypatch.setattr(pipeline, name, watched)
    net, feeds = of.Net(), {"x": images(values)}
    net.output("y", body(net.input("x", ("N", *SHAPE))))
    run, plain = of.compile(net), of.compile(net, optimize=False)
    assert_same(run(feeds)["y"], plain(feeds)["y"])
    assert any(acted)
    for key, value in itertools.product(net.params, EXTREMES):
        ordinary = net.params[key]
        net.params[key] = np.where(np.arange(ordinary.size).reshape(ordinary.shape) == 1, value, ordinary)
        assert_same(run(feeds)["y"], plain(feeds)["y"], f"with {value} in {key}")
        net.params[key] = ordinary


def scaled_layer(weights, scale):
    net = of.Net()
    layer = ops.FC(net.input("x", (1, 2)), net.param("w", np.float32(weights)))
    net.output("y", layer * net.param("scale", np.float32(scale)))
    return net


SCALED_LAYERS = [
    ([[2e10, -1e10]], 1e30, [1e-10, 1e-10], [1e30]),
    ([[-2, -1], [2, -1]], np.inf, [1, 1], [-np.inf, np.inf]),
    ([[1e-30, 0]], 1e-20, [np.inf, 1], [np.inf]),
    ([[1e30, 0]], 1e-20, [1e10, 1], [np.inf]),
    ([[1, -1]], -2, [3, 3], [-0.0]),
]


@pytest.mark.parametrize(("weights", "scale", "x", "expected"), SCALED_LAYERS)
def test_a_scale_that_folding_would_spoil_stays_apart(weights, scale, x, expected):
    assert_same(of.compile(scaled_layer(weights, scale))({"x": np.float32([x])})["y"], np.float32([expected]))


def test_a_net_is_planned_again_only_if_an_assignment_changes_what_folds():
    net, feeds = scaled_layer([[-2, -1], [2, -1]], 2), {"x": np.float32([[1, 1]])}
    run, plans = of.compile(net), []
    for scale in (2, 3, np.inf, 1e30, 4):
        net.params["scale"] = scale
        assert_same(run(feeds)["y"], np.float32([[-3 * scale, scale]]))
        assert ("\nMul" in str(run)) == (scale > 4)
        plans.append(run._latest)
    assert [plans.index(plan) for plan in plans] == [0, 0, 2, 2, 4]


def test_adding_and_subtracting_a_large_number_still_rounds():
    net = of.Net()
    net.output("y", ops.FC(net.input("x", (1, 2)), np.float32([[1, 1]])) + 1.5 * 2**23 - 1.5 * 2**23)
    assert of.compile(net)({"x": np.float32([[2, 0.75]])})["y"] == 3


def test_batch_norm_folds_with_gains_that_are_negative_tiny_or_0():
    net = of.Net()
    x = net.input("x", (1, *SHAPE))
    vectors = np.float32([[-2, 1e-9, 0, 300], [0, 1, -1, 0], [500, 0, 0, -3], [1e4, 0, 1, 1e-14]])
    net.output("y", ops.Relu(ops.SpatialBN(conv(x), *vectors)))
    assert "Conv + Relu" in str(of.compile(net))
