"""Train a small ShuffleNet (half width, 64 x 64 images), beside the same net in PyTorch from the same weights."""

import argparse

import numpy as np

import opframe as of
from opframe import ops

SIDE, CLASSES, GROUPS = 64, 10, 3
STEM, STAGES = 12, ((120, 4), (240, 8), (480, 4))  # a stage's channels and units
RATE, MOMENTUM = 0.002, 0.9


def shufflenet(layers, x):
    """The architecture, written once for opframe and for PyTorch."""
    x = layers.max_pool(layers.relu(layers.conv_bn("stem", x, STEM, kernel=3, stride=2)))
    for stage, (channels, units) in enumerate(STAGES):
        for unit in range(units):
            name, inner, shrinks = f"stage{stage}.{unit}", channels // 4, unit == 0
            y = layers.conv_bn(f"{name}.reduce", x, inner, group=1 if stage == unit == 0 else GROUPS)
            y = layers.shuffle(layers.relu(y))
            y = layers.conv_bn(f"{name}.depthwise", y, inner, kernel=3, stride=1 + shrinks, group=inner)
            y = layers.conv_bn(f"{name}.expand", y, channels - x.shape[1] * shrinks, group=GROUPS)
            x = layers.relu(layers.beside_pooled(y, x) if shrinks else y + x)
    return layers.classifier(x)


class Layers:
    def __init__(self, net, rng, dtype):
        self.net, self.rng, self.dtype = net, rng, dtype

    def param(self, name, value, trainable=True):
        return self.net.param(name, value.astype(self.dtype), trainable)

    def conv_bn(self, name, x, channels, kernel=1, stride=1, group=1):
        shape = (channels, x.shape[1] // group, kernel, kernel)
        weights = self.param(f"{name}.weights", self.rng.normal(0, np.sqrt(2 / np.prod(shape[1:])), shape))
        scale, bias = self.param(f"{name}.scale", np.ones(channels)), self.param(f"{name}.bias", np.zeros(channels))
        mean = self.param(f"{name}.mean", np.zeros(channels), trainable=False)
        var = self.param(f"{name}.var", np.ones(channels), trainable=False)
        x = ops.Conv(x, weights, stride=stride, pad=kernel // 2, group=group)
        x, new_mean, new_var = ops.SpatialBNTrain(x, scale, bias, mean, var)
        self.net.update(mean, new_mean)
        self.net.update(var, new_var)
        return x

    def relu(self, x):
        return ops.Relu(x)

    def max_pool(self, x):
        return ops.MaxPool(x, kernel=3, stride=2, pad=1)

    def shuffle(self, x):
        return ops.ChannelShuffle(x, group=GROUPS)

    def beside_pooled(self, y, x):
        return ops.Concat(y, ops.AveragePool(x, kernel=3, stride=2, pad=1, count_include_pad=True), axis=1)

    def classifier(self, x):
        weights = self.param("head.weights", self.rng.normal(0, 0.01, (CLASSES, x.shape[1])))
        features = ops.ReduceMean(x, axes=(2, 3), keepdims=False)
        return ops.FC(features, weights, self.param("head.bias", np.zeros(CLASSES)), name="logits")


def build(batch="N", seed=0, dtype="float32"):
    """The training net: it takes "images" and "labels", gives "loss", and updates its params."""
    net = of.Net("shufflenet")
    images = net.input("images", (batch, 3, SIDE, SIDE), dtype)
    logits = shufflenet(Layers(net, np.random.default_rng(seed), dtype), images)
    loss = net.output("loss", ops.SoftmaxWithLoss(logits, net.input("labels", (batch,), "int64"))[1])
    of.optim.sgd(loss, lr=RATE, momentum=MOMENTUM)
    return net


def pytorch_step(params, channels_last=False):
    """A function that does one training step in PyTorch, starting from a copy of `params`."""
    import torch
    import torch.nn.functional as F

    memory_format = torch.channels_last if channels_last else torch.contiguous_format
    tensors = {name: torch.tensor(value) for name, value in params.items() if not name.endswith(".velocity")}
    tensors = {name: t.to(memory_format=memory_format) if t.ndim == 4 else t for name, t in tensors.items()}
    trained = [t.requires_grad_() for name, t in tensors.items() if not name.endswith((".mean", ".var"))]
    optimizer = torch.optim.SGD(trained, lr=RATE, momentum=MOMENTUM)

    class TorchLayers:
        def conv_bn(self, name, x, channels, kernel=1, stride=1, group=1):
            x = F.conv2d(x, tensors[f"{name}.weights"], None, stride, kernel // 2, 1, group)
            return F.batch_norm(x, *(tensors[f"{name}.{part}"] for part in ("mean", "var", "scale", "bias")), True)

        def relu(self, x):
            return F.relu(x, inplace=True)

        def max_pool(self, x):
            return F.max_pool2d(x, 3, 2, 1)

        def shuffle(self, x):
            return F.channel_shuffle(x, GROUPS)

        def beside_pooled(self, y, x):
            return torch.cat([y, F.avg_pool2d(x, 3, 2, 1)], 1)

        def classifier(self, x):
            return F.linear(x.mean((2, 3)), tensors["head.weights"], tensors["head.bias"])

    def step(feeds):
        optimizer.zero_grad()
        logits = shufflenet(TorchLayers(), torch.from_numpy(feeds["images"]).to(memory_format=memory_format))
        loss = F.cross_entropy(logits, torch.from_numpy(feeds["labels"]))
        loss.backward()
        optimizer.step()
        return {"loss": loss.item()}

    return step


def batches(size, seed=0, dtype="float32"):
    """Noisy images whose class is their stripes' frequency."""
    rng = np.random.default_rng(seed)
    while True:
        labels = rng.integers(0, CLASSES, size)
        stripes = np.sin(np.arange(SIDE) * (labels[:, None, None, None] + 1) / 4)
        yield {"images": (stripes + rng.normal(0, 1, (size, 3, SIDE, SIDE))).astype(dtype), "labels": labels}


def main(steps, dtype):
    net = build(dtype=dtype)
    ours, theirs = of.compile(net), pytorch_step(net.params)
    losses = []
    print("step   opframe   PyTorch")
    for step, feeds in zip(range(steps), batches(32, dtype=dtype)):
        losses.append((float(ours(feeds)["loss"]), theirs(feeds)["loss"]))
        print(f"{step:4}  {losses[-1][0]:8.5f}  {losses[-1][1]:8.5f}")
    return losses


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--dtype", default="float32", choices=["float32", "float64"], help="float32 drifts in time")
    main(**vars(parser.parse_args()))
