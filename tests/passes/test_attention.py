"""Attention and normalisation are recognised as exporters spell them, and give what the spelling gives."""

import itertools
import tracemalloc

import numpy as np
import pytest

import opframe as of
from opframe import ops
from opframe.runtime.description import step_label

BATCH, HEADS, FEATURES = 2, 4, 8


def split_heads(x, heads=HEADS, axes=(0, 2, 1, 3)):
    return ops.Transpose(ops.Reshape(x, shape=(0, 0, heads, FEATURES)), axes=axes)


def join_heads(x):
    return ops.Reshape(ops.Transpose(x, axes=(0, 2, 1, 3)), shape=(0, 0, -1))


def bert(q, k, v, mask):
    return join_heads(ops.Softmax(split_heads(q) @ split_heads(k, axes=(0, 2, 3, 1)) / 3 + mask) @ split_heads(v))


def pytorch(q, k, v, mask):
    flat = ops.Transpose(ops.Reshape(split_heads(k), shape=(-1, k.shape[1], FEATURES)), axes=(0, 2, 1))
    keys = ops.Reshape(flat, shape=(BATCH, HEADS, FEATURES, k.shape[1]))
    weights = ops.Softmax((split_heads(q) * 0.5) @ (keys * 0.5) + mask)
    return join_heads(ops.Where(ops.IsNaN(weights), 0, weights) @ split_heads(v))


def grouped(q, k, v, mask):
    def repeated(x):
        shared = ops.Reshape(split_heads(ops.Slice(x, starts=0, ends=16, axes=2), 2), shape=(0, 0, 1, -1, FEATURES))
        return ops.Reshape(ops.Expand(shared, shape=(1, 1, 2, 1, 1)), shape=(0, HEADS, -1, FEATURES))

    weights = ops.Softmax(mask + ops.MatMul(split_heads(q), repeated(k), transpose_b=True))
    return ops.Where(ops.Equal(ops.ReduceMax(mask, axes=-1), -np.inf), 0, weights) @ repeated(v)


def labels(run):
    return [step_label(step) for step in run._latest.schedule.steps]


@pytest.mark.parametrize("spelling", [bert, pytorch, grouped])
def test_a_spelling_becomes_one_op_and_keeps_its_masked_and_undefined_rows(rng, spelling):
    net = of.Net()
    shapes = {"q": (BATCH, "L", 32), "k": (BATCH, "S", 32), "v": (BATCH, "S", 32), "mask": (BATCH, 1, "L", "S")}
    net.output("y", spelling(*itertools.starmap(net.input, shapes.items())))
    run, plain = of.compile(net), of.compile(net, optimize=False)
    for length, keys in [(30, 140), (29, 131), (3, 2)]:
        sizes = {"L": length, "S": keys}
        feeds = {
            name: rng.standard_normal([sizes.get(n, n) for n in shape], "float32") for name, shape in shapes.items()
        }
        feeds["mask"][0, 0, 0], feeds["mask"][1, 0, :, :-1], feeds["mask"][0, 0, 1] = -np.inf, -np.inf, -3e38
        feeds["q"][1, 2, 0] = np.nan
        np.testing.assert_allclose(run(feeds)["y"], plain(feeds)["y"], atol=2e-5)
    assert "Attention" in " ".join(labels(run)) and not {"Softmax", "MatMul", "Expand", "Transpose"} & set(labels(run))


def test_weights_that_something_else_reads_stay(rng):
    net = of.Net()
    x = net.input("x", (2, 5, 8))
    net.output("y", net.output("weights", ops.Softmax(ops.MatMul(x, x, transpose_b=True))) @ x)
    (run := of.compile(net))({"x": rng.standard_normal((2, 5, 8), "float32")})
    assert labels(run) == ["MatMul", "Softmax", "MatMul"]


@pytest.mark.slow
def test_memory_is_linear_in_the_length_forward_and_backward(rng):
    net, feeds = of.Net(), {"x": rng.standard_normal((1, 1, 8192, 8), "float32")}
    x = net.input("x", feeds["x"].shape)
    y = net.output("y", ops.Attention(x, x, x, is_causal=True))
    net.output("dx", of.grad(y, x, seed=y))
    str(run := of.compile(net))
    tracemalloc.start()
    first = run(feeds)["y"][0, 0, 0]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8192**2 / 4 and np.allclose(first, feeds["x"][0, 0, 0])


def spelled_layer_norm(x, scale):
    centred = x - ops.ReduceMean(x, axes=-1)
    return centred / ops.Sqrt(ops.ReduceMean(centred**2, axes=-1) + 1e-5) * scale


@pytest.mark.parametrize(
    ("normalise", "centres"),
    [(ops.LayerNormalization, True), (ops.RMSNormalization, False), (spelled_layer_norm, True)],
)
def test_a_normalisation_is_one_step(rng, normalise, centres):
    net, scale = of.Net(), rng.standard_normal(40, "float32")
    net.output("y", normalise(net.input("x", ("N", "L", 40)), net.param("scale", scale)))
    run = of.compile(net)
    for x in (rng.standard_normal((n, length, 40), "float32") + 100 for n, length in [(2, 7), (3, 8), (1, 1)]):
        wide = x - centres * x.mean(-1, float, keepdims=True)
        expected = wide / np.sqrt((wide**2).mean(-1, keepdims=True) + 1e-5) * scale
        np.testing.assert_allclose(run({"x": x})["y"], expected, atol=2e-4)
        assert len(labels(run)) == 1
