"""A spatial transformer learns to undo random shifts and rotations of handwritten digits.

It trains the same small classifier with and without one, and writes a picture: digits as they arrive,
above what the transformer makes of them.
"""

import argparse

import numpy as np
from PIL import Image
from rich.progress import track
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import opframe as of
from opframe import ops

SIDE, BATCH = 20, 64
MOST_ANGLE, MOST_SHIFT = 0.8, 0.6  # in radians, and in halves of a digit


def distorted(digits, rng):
    angle, count = rng.uniform(-MOST_ANGLE, MOST_ANGLE, len(digits)), len(digits)
    shift = rng.uniform(-MOST_SHIFT, MOST_SHIFT, (2, count))
    cos, sin = 1.7 * np.cos(angle), 1.7 * np.sin(angle)
    theta = np.stack([cos, -sin, shift[0], sin, cos, shift[1]], 1).reshape(count, 2, 3).astype("float32")
    return ops.GridSample(digits, ops.AffineGrid(theta, size=(count, 1, SIDE, SIDE)))


def build(with_transformer, rng):
    net = of.Net()

    def weights(name, *shape, scale=1.0):
        return net.param(name, rng.normal(0, scale * np.sqrt(2 / np.prod(shape[1:])), shape).astype("float32"))

    def dense(name, x, outputs, scale=1.0, bias=None):
        start = np.zeros(outputs) if bias is None else np.array(bias)
        x = ops.Reshape(x, shape=(0, -1))
        return ops.FC(
            x, weights(name, outputs, x.shape[1], scale=scale), net.param(f"{name}.b", start.astype("float32"))
        )

    x = net.input("images", ("N", 1, SIDE, SIDE))
    if with_transformer:
        h = ops.MaxPool(ops.Relu(ops.Conv(x, weights("conv1", 16, 1, 5, 5))), kernel=2, stride=2)
        h = ops.MaxPool(ops.Relu(ops.Conv(h, weights("conv2", 32, 16, 3, 3))), kernel=2, stride=2)
        theta = dense("theta", ops.Relu(dense("locate", h, 48)), 6, scale=0, bias=[0.8, 0, 0, 0, 0.8, 0])
        grid = ops.AffineGrid(ops.Reshape(theta, shape=(0, 2, 3)), size=("N", 1, SIDE, SIDE))
        x = net.output("straightened", ops.GridSample(x, grid))
    logits = net.output("logits", dense("classes", ops.Relu(dense("hidden", x, 32)), 10))
    _, loss = ops.SoftmaxWithLoss(logits, net.input("labels", ("N",), "int64"))
    of.optim.adam(loss, lr=net.input("lr", ()))
    return net


def main(steps, picture):
    digits = load_digits()
    images = (digits.images[:, None] / 16).astype("float32")
    train_x, test_x, train_y, test_y = train_test_split(images, digits.target, test_size=0.2, random_state=0)
    test_x, accuracy = distorted(test_x, np.random.default_rng(1)), {}
    for name in ("plain", "transformer"):
        rng = np.random.default_rng(0)
        net = build(name == "transformer", rng)
        step = of.compile(net)
        for count in track(range(steps), description=f"{name:12}"):
            rows = rng.integers(0, len(train_x), BATCH)
            step({"images": distorted(train_x[rows], rng), "labels": train_y[rows], "lr": 0.003 * (1 - count / steps)})
        results = of.compile(net.for_inference())({"images": test_x})
        accuracy[name] = np.mean(results["logits"].argmax(1) == test_y)
        print(f"{name}: {accuracy[name]:.1%} of held-out digits")

    shown = np.concatenate([np.flatnonzero(test_y == digit)[:3] for digit in (2, 3, 4, 5, 7)])
    sheet = np.block([list(row[shown, 0]) for row in (test_x, results["straightened"])])
    Image.fromarray((255 - 255 * sheet.clip(0, 1)).astype("uint8").repeat(4, 0).repeat(4, 1)).save(picture)
    print("Wrote", picture)
    return accuracy


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--picture", default="spatial_transformer.png")
    main(**vars(parser.parse_args()))
