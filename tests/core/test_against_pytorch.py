"""Whole ops, forward and backward in both orders, and the optimizers, against PyTorch."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import opframe as of
from opframe import ops

IMAGE, VECTOR = (3, 6, 7, 5), (6,)


def batch_norm(x, scale, bias, mean, var):
    return (x - mean[:, None, None]) / (var.abs()[:, None, None] + 1e-5).sqrt() * scale[:, None, None] + bias[
        :, None, None
    ]


# The op, PyTorch's, and the inputs' shapes. Inputs and results of rank 3 or more follow the order.
ORDERED = {
    "Conv": (
        lambda x, w, b, **o: ops.Conv(x, w, b, stride=(2, 1), dilation=(1, 2), pad=(1, 0, 2, 1), group=2, **o),
        lambda x, w, b: F.conv2d(F.pad(x, (0, 1, 1, 2)), w, b, (2, 1), 0, (1, 2), 2),
        [IMAGE, (4, 3, 3, 2), (4,)],
    ),
    "ConvTranspose": (
        lambda x, w, b, **o: ops.ConvTranspose(
            x, w, b, stride=(2, 1), dilation=(1, 3), pad=1, output_padding=(1, 2), group=2, **o
        ),
        lambda x, w, b: F.conv_transpose2d(x, w, b, (2, 1), 1, (1, 2), 2, (1, 3)),
        [IMAGE, (6, 2, 3, 2), (4,)],
    ),
    "ConvTranspose 3-d": (
        lambda x, w, **o: ops.ConvTranspose(x, w, stride=2, **o),
        lambda x, w: F.conv_transpose3d(x, w, stride=2),
        [(2, 3, 2, 3, 4), (3, 2, 2, 3, 1)],
    ),
    "MaxPool": (
        lambda x, **o: ops.MaxPool(x, kernel=3, stride=2, pad=1, ceil_mode=True, **o),
        lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True),
        [IMAGE],
    ),
    "AveragePool": (
        lambda x, **o: ops.AveragePool(x, kernel=(2, 3), stride=2, pad=1, ceil_mode=True, count_include_pad=True, **o),
        lambda x: F.avg_pool2d(x, (2, 3), 2, 1, ceil_mode=True),
        [IMAGE],
    ),
    "GlobalAveragePool": (ops.GlobalAveragePool, lambda x: F.adaptive_avg_pool2d(x, 1), [IMAGE]),
    "GlobalMaxPool": (ops.GlobalMaxPool, lambda x: F.adaptive_max_pool2d(x, 1), [IMAGE]),
    "SpatialBN": (lambda *a, **o: ops.SpatialBN(*a[:4], abs(a[4]), **o), batch_norm, [IMAGE, *[VECTOR] * 4]),
    "SpatialBNTrain": (
        lambda x, s, b, **o: ops.SpatialBNTrain(x, s, b, s, s, **o)[0],
        lambda x, s, b: F.batch_norm(x, None, None, s, b, training=True),
        [IMAGE, VECTOR, VECTOR],
    ),
    "LRN": (
        lambda x, **o: ops.LRN(x, size=3, alpha=0.5, bias=2, **o),
        lambda x: F.local_response_norm(x, 3, 0.5, k=2),
        [IMAGE],
    ),
    "spatial transformer": (
        lambda x, t, **o: ops.GridSample(x, ops.AffineGrid(ops.Reshape(t, shape=(0, 2, 3)), size=(3, 6, 4, 9)), **o),
        lambda x, t: F.grid_sample(x, F.affine_grid(t.view(3, 2, 3), (3, 6, 4, 9), False), align_corners=False),
        [IMAGE, (3, 6)],
    ),
}
PLAIN = {
    **{
        name: (getattr(ops, name), theirs, [IMAGE])
        for name, theirs in {
            "Sigmoid": torch.sigmoid, "Tanh": torch.tanh, "Gelu": F.gelu, "Elu": F.elu, "Swish": F.silu,
            "LeakyRelu": F.leaky_relu, "HardSwish": F.hardswish, "Softplus": F.softplus,
        }.items()
    },
    "PRelu": (ops.PRelu, F.prelu, [(4, 6), VECTOR]),
    "Clip": (lambda x: ops.Clip(x, -0.5, 1), lambda x: x.clamp(-0.5, 1), [IMAGE]),
    "MatMul": (ops.MatMul, torch.matmul, [(2, 1, 3, 4), (5, 4, 6)]),
    "MatMul by a vector": (ops.MatMul, torch.matmul, [(2, 3, 4), (4,)]),
    "Split": (lambda x: ops.Split(x, axis=2, num_outputs=3)[1], lambda x: x.chunk(3, 2)[1], [IMAGE]),
    "Slice": (lambda x: ops.Slice(x, starts=-2, ends=-99, axes=2, steps=-2), lambda x: x.flip(2)[:, :, 1::2], [IMAGE]),
    **{
        f"Pad {mode}": (
            lambda x, mode=mode: ops.Pad(x, pads=(0, 0, 2, 1, 0, 0, 0, 3), mode=mode),
            lambda x, theirs=theirs: F.pad(x, (1, 3, 2, 0), theirs),
            [IMAGE],
        )
        for mode, theirs in {
            "constant": "constant", "reflect": "reflect", "edge": "replicate", "wrap": "circular",
        }.items()
    },
    "SoftmaxWithLoss": (
        lambda x: ops.SoftmaxWithLoss(x, [2, 0, 5])[1],
        lambda x: F.cross_entropy(x, torch.tensor([2, 0, 5])),
        [(3, 6)],
    ),
}  # fmt: skip


def compare(ours, theirs, shapes, dtype, rng, stored=lambda x: x):
    tensors = [torch.tensor(rng.standard_normal(shape).astype(dtype), requires_grad=True) for shape in shapes]
    expected = theirs(*tensors)
    upstream = rng.standard_normal(expected.shape).astype(dtype)
    expected.backward(torch.tensor(upstream))
    net = of.Net()
    feeds = {f"x{i}": stored(tensor.detach().numpy()) for i, tensor in enumerate(tensors)}
    blobs = [net.input(name, x.shape, dtype) for name, x in feeds.items()]
    y = ours(*blobs)
    for i, blob in enumerate([y, *of.grad(y, blobs, seed=stored(upstream))]):
        net.output(f"y{i}", blob)
    tolerance = 1e-4 if dtype == "float32" else 1e-10
    for result, tensor in zip(of.compile(net)(feeds).values(), [expected.detach(), *(t.grad for t in tensors)]):
        np.testing.assert_allclose(result, stored(tensor.numpy()), tolerance, tolerance, strict=True)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("order", ["NCHW", "NHWC"])
@pytest.mark.parametrize("name", ORDERED)
def test_ops_with_an_order(name, order, dtype, rng):
    ours, theirs, shapes = ORDERED[name]

    def stored(x):
        return np.moveaxis(x, 1, -1) if order == "NHWC" and x.ndim > 2 else x

    compare(lambda *blobs: ours(*blobs, order=order), theirs, shapes, dtype, rng, stored)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", PLAIN)
def test_other_ops(name, dtype, rng):
    compare(*PLAIN[name], dtype, rng)


EDGES = [-np.inf, -3, -1, -0.5, 0, 0.5, 1, 3, np.inf]
AT_EDGES = {
    **{
        name: (getattr(ops, name), theirs, 1)
        for name, theirs in {
            "Abs": torch.abs, "Sqrt": torch.sqrt, "Exp": torch.exp, "Log": torch.log, "Erf": torch.erf,
            "Relu": F.relu, "LeakyRelu": F.leaky_relu, "Elu": F.elu, "HardSwish": F.hardswish,
            "Sigmoid": torch.sigmoid, "Tanh": torch.tanh, "Softplus": F.softplus, "Swish": F.silu, "Gelu": F.gelu,
        }.items()
    },
    "HardSigmoid": (lambda x: ops.HardSigmoid(x, alpha=1 / 6), F.hardsigmoid, 1),
    "HardSigmoid, falling": (lambda x: ops.HardSigmoid(x, alpha=-1 / 6), lambda x: F.hardsigmoid(-x), 1),
    "Clip": (lambda x: ops.Clip(x, -0.5, 1), lambda x: x.clamp(-0.5, 1), 1),
    "PRelu": (ops.PRelu, lambda x, slope: F.prelu(x[None], slope), 2),
    "Div": (ops.Div, torch.div, 2),
    "Pow": (ops.Pow, torch.pow, 2),
}  # fmt: skip


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", AT_EDGES)
def test_gradients_at_kinks_and_infinities_wherever_pytorch_has_a_number(name, dtype):
    ours, theirs, count = AT_EDGES[name]
    feeds = {f"x{i}": x for i, x in enumerate(np.array(list(itertools.product(EDGES, repeat=count)), dtype).T)}
    tensors = [torch.tensor(x, requires_grad=True) for x in feeds.values()]
    theirs(*tensors).sum().backward()
    net = of.Net()
    blobs = [net.input(name, x.shape, dtype) for name, x in feeds.items()]
    for i, blob in enumerate(of.grad(ops.ReduceSum(ours(*blobs)), blobs)):
        net.output(f"dx{i}", blob)
    for result, tensor in zip(of.compile(net)(feeds).values(), tensors):
        known = ~tensor.grad.isnan().numpy()
        np.testing.assert_allclose(result[known], tensor.grad.numpy()[known], 1e-5, 1e-6)


def test_dropout_by_its_statistics():
    net = of.Net()
    x = net.input("x", (200, 500))
    y, other = ops.Dropout(x, ratio=0.3, seed=1), ops.Dropout(x, ratio=0.3, seed=1)
    for name, blob in {"y": y, "other": other, "dx": of.grad(y, x, seed=x)}.items():
        net.output(name, blob)
    run, feeds = of.compile(net), {"x": np.ones((200, 500), "float32")}
    first, second = run(feeds), run(feeds)
    np.testing.assert_array_equal(first["y"], first["dx"])
    assert np.unique(first["y"]) == pytest.approx([0, 1 / 0.7])
    for independent in (second["y"], first["other"], np.roll(first["y"], 1)):
        assert np.mean((first["y"] == 0) & (independent == 0)) == pytest.approx(0.09, abs=0.005)


@pytest.mark.parametrize(
    ("ours", "theirs", "options"),
    [
        (of.optim.sgd, torch.optim.SGD, {}),
        (of.optim.sgd, torch.optim.SGD, {"momentum": 0.9, "weight_decay": 0.1}),
        (of.optim.adam, torch.optim.Adam, {"betas": (0.8, 0.99), "weight_decay": 0.1}),
        (of.optim.adamw, torch.optim.AdamW, {}),
        (of.optim.adamw, torch.optim.AdamW, {"betas": (0.8, 0.99), "weight_decay": 0.5}),
    ],
)
def test_optimizers_step_for_step(ours, theirs, options, rng):
    start = rng.standard_normal(5)
    net, tensor = of.Net(), torch.tensor(start, requires_grad=True)
    frozen = net.param("frozen", 2.0, trainable=False)
    ours(ops.ReduceSum(ops.Sin(net.param("w", start) * frozen)), lr=net.input("lr", ()), **options)
    step, optimizer = of.compile(net), theirs([tensor], lr=1, **options)
    for rate in (0.125, 0.25, 0.0625, 0.125):
        step({"lr": rate})
        optimizer.param_groups[0]["lr"] = rate
        optimizer.zero_grad()
        (tensor * 2).sin().sum().backward()
        optimizer.step()
        np.testing.assert_allclose(net.params["w"], tensor.detach(), rtol=1e-9)
    assert net.params["frozen"] == 2


@pytest.mark.parametrize("limit", [0.5, 100])
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [(of.optim.sgd, torch.optim.SGD), (of.optim.adam, torch.optim.Adam), (of.optim.adamw, torch.optim.AdamW)],
)
def test_gradients_are_clipped_together_and_before_weight_decay(ours, theirs, limit, rng):
    starts = {"w": rng.standard_normal(5), "scalar": np.array(1.5), "narrow": rng.standard_normal(5, "float32")}
    net, tensors = of.Net(), [torch.tensor(start, requires_grad=True) for start in starts.values()]
    w, scalar, narrow = (net.param(*item) for item in starts.items())
    ours(ops.ReduceSum(ops.Sin(w * scalar) * ops.Cast(narrow, to="float64")), 0.1, weight_decay=0.1, clip_norm=limit)
    step, optimizer = of.compile(net), theirs(tensors, lr=0.1, weight_decay=0.1)
    for _ in range(4):
        step()
        optimizer.zero_grad()
        ((tensors[0] * tensors[1]).sin() * tensors[2]).sum().backward()
        torch.nn.utils.clip_grad_norm_(tensors, limit)
        optimizer.step()
    for name, tensor in zip(starts, tensors):
        np.testing.assert_allclose(net.params[name], tensor.detach(), rtol=1e-5, atol=1e-6)
