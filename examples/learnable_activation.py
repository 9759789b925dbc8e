"""A pointwise activation with a learnable parameter, and a short training run that finds the parameter.

One scalar rule is the op's reference, its kernel, its part in fused loops and its gradient.
Check it with `opframe check --plugin examples/learnable_activation.py`.
"""

from pathlib import Path

import numpy as np

import opframe as of
from opframe import ops

of.load_ops(Path(__file__).with_name("learnable_activation.yaml"))

HIDDEN_ALPHA = np.array([0.6, 1.2, 1.5], np.float32)


@of.elementwise("Snake")
def snake(X, alpha):
    return X + np.sin(alpha * X) ** 2 / alpha


def train(steps=300):
    """Learn one alpha for each channel from examples of the activation."""
    net = of.Net("snake")
    x, target = net.input("x", ("N", 3)), net.input("target", ("N", 3))
    error = ops.Snake(x, net.param("alpha", np.ones(3, np.float32))) - target
    loss = net.output("loss", ops.ReduceMean(error * error, keepdims=False))
    of.optim.adam(loss, lr=0.03)

    step, rng = of.compile(net), np.random.default_rng(0)
    for _ in range(steps):
        batch = rng.uniform(-1, 1, (64, 3)).astype(np.float32)
        step({"x": batch, "target": snake(batch, HIDDEN_ALPHA)})
    return net.params["alpha"]


if __name__ == "__main__":
    print("hidden alpha:", HIDDEN_ALPHA)
    print("learnt alpha:", train().round(3))
