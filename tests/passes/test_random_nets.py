"""`optimize=False` is the oracle: seeded random nets, forward and backward, give the same either way."""

import numpy as np
import pytest

import opframe as of
from opframe import ops


class RandomNet:
    def __init__(self, seed):
        self.rng = rng = np.random.default_rng(seed)
        self.net, self.order = of.Net(), self.pick("NCHW", "NCHW", "NHWC")
        self.axis = 1 if self.order == "NCHW" else 3
        self.shape = self.stored(rng.integers(1, 4), self.pick(4, 6, 12), *rng.integers(3, 8, 2))
        self.x = self.net.input("x", ("N", *self.shape[1:]), "float64")
        self.blobs = [self.x]
        makers = [getattr(self, name) for name in dir(self) if name.startswith("make_")] + [self.make_conv] * 4
        for _ in range(14):
            self.blobs.append(self.pick(*makers)(self.blobs[-1] if rng.random() < 0.85 else self.pick(*self.blobs)))

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def stored(self, n, c, h, w):
        return tuple(map(int, (n, c, h, w) if self.order == "NCHW" else (n, h, w, c)))

    def param(self, *shape, low=-0.5):
        return self.net.param(f"p{len(self.net.params)}", self.rng.uniform(low, low + 1, shape))

    def make_conv(self, x):
        channels, kernel = x.shape[self.axis], self.pick(1, 1, 3)
        group, filters = self.pick((1, self.pick(4, 6)), (1, channels), (2, channels), (channels, channels))
        weights = self.param(*self.stored(filters, channels // group, kernel, kernel))
        bias = self.pick(None, self.param(filters))
        return ops.Conv(x, weights, bias, pad=kernel // 2, group=group, order=self.order)

    def make_batch_norm(self, x):
        vectors = [self.param(x.shape[self.axis], low=0.5) for _ in range(4)]
        if self.rng.random() < 0.7:
            return ops.SpatialBN(x, *vectors, order=self.order)
        return ops.SpatialBNTrain(x, *vectors, order=self.order)[0]

    def make_scale(self, x):
        shape = self.pick((), (x.shape[3],), self.stored(1, x.shape[self.axis], 1, 1), x.shape[1:])
        operands = [x, self.param(*shape, low=0.5)]
        return self.pick(ops.Mul(*operands), ops.Div(*operands), ops.Add(*operands[::-1]), ops.Sub(*operands[::-1]))

    def make_activation(self, x):
        return self.pick(ops.Relu, ops.Gelu, lambda x: ops.Clip(x, -0.3, 0.6), lambda x: x * ops.Sigmoid(x))(x)

    def make_residual(self, x):
        return self.pick(ops.Add, ops.Sum, ops.Sub)(x, self.pick(*(b for b in self.blobs if b.shape == x.shape)))

    def make_shuffle(self, x):
        if self.order == "NHWC" or self.rng.random() < 0.5:
            return self.pick(ops.ChannelShuffle, ops.ChannelShuffleGradient)(x, group=2, order=self.order)
        grouped = ops.Reshape(x, shape=(0, 2, x.shape[1] // 2, *x.shape[2:]))
        return ops.Reshape(ops.Transpose(grouped, axes=(0, 2, 1, 3, 4)), shape=x.shape)

    def make_branches(self, x):
        parts = [ops.Relu(self.make_conv(x)), self.pick(self.make_conv, self.make_pool, ops.Identity)(x)]
        return ops.Concat(*parts[:: self.pick(1, -1)], axis=self.axis) if x.shape[self.axis] < 20 else parts[0]

    def make_pool(self, x):
        return self.pick(ops.MaxPool, ops.AveragePool)(x, kernel=3, pad=1, order=self.order)

    def make_reduction(self, x):
        axes = self.pick((1,), (2,), (2, 3), (1, 3))
        reduced = self.pick(ops.ReduceMean, ops.ReduceSum)(x, axes=axes, keepdims=False)
        kept = ops.Reshape(reduced, shape=[1 if axis in axes else size for axis, size in enumerate(x.shape)])
        return self.pick(x - kept, x * ops.GlobalAveragePool(x, order=self.order), ops.Softmax(x, axis=axes[0]))

    def make_shift(self, x):
        padded = ops.Pad(x, pads=(0, 1, 0, 2, 0, 0, 1, 0), mode=self.pick("constant", "edge"))
        return ops.Slice(padded, starts=(0, 1, 2), ends=(-1, 99, 99), axes=(1, 2, 3))

    def make_product(self, x):
        size = x.shape[3]
        return ops.MatMul(x, self.param(size, size), transpose_b=self.pick(False, True)) + self.param(size)


@pytest.mark.parametrize("seed", [*range(12), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(12, 60))])
def test_a_random_net_is_the_same_optimised(seed):
    made = RandomNet(seed)
    net, feeds = made.net, {"x": made.rng.standard_normal(made.shape)}
    y = net.output("y", made.blobs[-1])
    runs = [(of.compile(net), of.compile(net, optimize=False))]
    wanted = [made.x, *(net.blobs[name] for name in list(net.params)[::2])]
    for index, blob in enumerate(of.grad(y, wanted, seed=ops.Cos(y))):
        net.output(f"gradient {index}", blob)
    runs.append((of.compile(net), of.compile(net, optimize=False)))
    for _ in range(2):
        for optimised, plain in runs:
            results = optimised(feeds)
            for name, expected in plain(feeds).items():
                np.testing.assert_allclose(
                    results[name], expected, 1e-7, 1e-8 * (1 + np.abs(expected).max()), err_msg=name
                )
        feeds = {"x": made.rng.standard_normal((made.shape[0] + 1, *made.shape[1:]))}
        for name in list(net.params)[::3]:  # what was folded and packed must follow
            net.params[name] = net.params[name] * 1.25
