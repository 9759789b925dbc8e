"""Work whose shapes never repeat, in total time beside a peer, and the cost of a step of a loop.

Each side first runs at a few shapes. Then every shape is new to both, and they take turns on it. Each round starts
from new compiled nets and sessions, and the best round's total counts.
"""

import itertools
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import torch
from harness import machine, print_table
from models import model_file
from torch import nn
from torch.nn import functional

import opframe as of
from opframe import ops
from opframe.compiler.profiling import best_seconds
from opframe_kernels.cpu.native import cache

THREADS, ROUNDS = of.get_num_threads(), 3
rng = np.random.default_rng(0)


def onnx_runtime(path):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = THREADS, 3
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(path, options)
    return lambda feeds: session.run(None, feeds)


def compiled(net):
    run = of.compile(net)
    return lambda feeds: list(run(feeds).values())


def imported(path):
    net = of.load(path)
    return lambda: compiled(net), lambda: onnx_runtime(path)


def tokens(length):
    ids = rng.integers(1000, 30000, (1, length))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


def minilm(path):
    return *imported(path), [*map(tokens, (128, 3, 110))], [*map(tokens, rng.permutation(np.arange(4, 101)))]


class Detector(nn.Module):
    """A residual backbone, a feature pyramid, and heads for scores and boxes on each of its levels."""

    def __init__(self, widths=(32, 64, 128, 256), features=64):
        super().__init__()

        def layer(inputs, outputs, stride=1):
            return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1), nn.ReLU())

        self.stem = nn.Sequential(layer(3, widths[0], 2), nn.MaxPool2d(3, 2, 1))
        self.downs = nn.ModuleList(layer(a, b, 2) for a, b in itertools.pairwise(widths))
        self.blocks = nn.ModuleList(nn.Sequential(layer(n, n), nn.Conv2d(n, n, 3, 1, 1)) for n in widths[1:])
        self.sides = nn.ModuleList(nn.Conv2d(n, features, 1) for n in widths[1:])
        self.head = nn.Sequential(layer(features, features), nn.Conv2d(features, 24, 3, 1, 1))

    def forward(self, image):
        x, levels = self.stem(image), []
        for down, block, side in zip(self.downs, self.blocks, self.sides):
            x = down(x)
            levels.append(side(x := (x + block(x)).relu()))
        for k in (1, 0):
            levels[k] = levels[k] + functional.interpolate(levels[k + 1], scale_factor=2)
        found = torch.cat([self.head(level).flatten(2) for level in levels], 2).transpose(1, 2)
        return found[..., :4], found[..., 4:].sigmoid()


def detector(folder):
    torch.manual_seed(0)
    path, axes = Path(folder, "detector.onnx"), {"image": {2: "H", 3: "W"}}
    with warnings.catch_warnings(action="ignore"):
        example = (torch.zeros(1, 3, 64, 64),)
        torch.onnx.export(Detector().eval(), example, path, input_names=["image"], dynamic_axes=axes, dynamo=False)
    sizes = rng.permutation([(h, w) for h in range(256, 641, 64) for w in range(256, 641, 64)])
    images = [{"image": rng.standard_normal((1, 3, *size), np.float32)} for size in sizes]
    return *imported(path), images[:3], images[3:]


def training(width=256, batch=8, rate=0.01):
    """A step of SGD on one block of self-attention and a two-layer perceptron."""
    shapes = [(width, width)] * 3 + [(width, 4 * width), (4 * width, width)]
    start = [rng.standard_normal(shape, np.float32) / shape[0] ** 0.5 for shape in shapes]

    def ours():
        net = of.Net()
        x = net.input("x", (batch, "L", width))
        q, k, v, up, down = (net.param(f"w{k}", weights) for k, weights in enumerate(start))
        h = x + ops.Softmax(ops.MatMul(x @ q, x @ k, transpose_b=True) / width**0.5, axis=-1) @ (x @ v)
        of.optim.sgd(net.output("loss", ops.ReduceMean((ops.Gelu(h @ up) @ down - x) ** 2, keepdims=False)), lr=rate)
        return compiled(net)

    def theirs():
        q, k, v, up, down = params = [torch.tensor(weights, requires_grad=True) for weights in start]
        optimizer = torch.optim.SGD(params, rate)

        def step(feeds):
            x = torch.from_numpy(feeds["x"])
            h = x + torch.softmax((x @ q) @ (x @ k).mT / width**0.5, -1) @ (x @ v)
            optimizer.zero_grad()
            (loss := functional.mse_loss(functional.gelu(h @ up) @ down, x)).backward()
            optimizer.step()
            return [loss.detach().numpy()]

        return step

    feeds = [{"x": rng.standard_normal((batch, length, width), np.float32)} for length in rng.permutation(97) + 4]
    return ours, theirs, feeds[:3], feeds[3:]


def compare(label, peer, make_ours, make_theirs, warm, fresh):
    totals, loaded = [], 0
    for _ in range(ROUNDS):
        sides, seconds = (make_ours(), make_theirs()), np.zeros((len(fresh), 2))
        for feeds in warm:
            for run in sides:
                run(feeds)
        before = len(cache._addresses)
        for row, feeds in zip(seconds, fresh):
            results = []
            for k, run in enumerate(sides):
                time.sleep(0.01)  # the other side's threads stop spinning
                begin = time.perf_counter()
                results.append(run(feeds))
                row[k] = time.perf_counter() - begin
            for ours, theirs in zip(*results, strict=True):
                assert np.linalg.norm(ours - theirs) <= 1e-3 * np.linalg.norm(theirs), f"{label} differs"
        totals.append(seconds.mean(0) * 1e3)
        loaded += len(cache._addresses) - before
    ours, theirs = np.min(totals, 0)
    return label, len(fresh), ours, peer, theirs, theirs / ours, loaded


def loop_steps():
    net = of.Net()
    xs, weights = net.input("xs", ("L", 1, 16)), net.param("W", rng.standard_normal((16, 16), np.float32) / 4)
    net.output("h", ops.Scan(lambda h, x: (ops.Tanh(h @ weights + x), h), np.zeros((1, 16), "float32"), xs)[1])
    run = of.compile(net)
    for length in (100, 10_000):
        feeds = {"xs": rng.standard_normal((length, 1, 16), np.float32)}
        yield length, best_seconds({"scan": lambda feeds=feeds: run(feeds)})["scan"] / length * 1e6


def main():
    torch.set_num_threads(THREADS)
    print(f"## Changing shapes on {machine(THREADS)}\n")
    with tempfile.TemporaryDirectory() as folder:
        rows = [
            compare("MiniLM, lengths 4 to 100", "ONNX Runtime", *minilm(model_file("minilm"))),
            compare("A detector, 256 to 640 pixels a side", "ONNX Runtime", *detector(folder)),
            compare("A training step, lengths 4 to 100", "PyTorch", *training()),
        ]
    print_table(["work", "shapes", "ms a run", "peer", "its ms", "speed-up", "kernels first needed"], rows)
    print()
    print_table(["steps of a small RNN", "µs a step"], loop_steps())


if __name__ == "__main__":
    main()
