"""Indexed rules, convolutions and ResNet-18 in float32 on a GPU, beside PyTorch's eager mode.

Times are by the host's clock, with the card idle before and after, so they include each side's cost of launching.
PyTorch is timed in true float32, which is what opframe computes, and also with TF32 allowed.
"""

import argparse
import itertools
import math
import sys
import time
from functools import partial

import numpy as np
import torch
from harness import print_table
from torch.nn import functional

import opframe as of
from opframe import ops
from opframe.runtime.devices import get_device
from opframe_kernels.cuda import compat

ROUNDS, CALLS = 3, 10
# (batch, channels, side, filters, kernel, stride, group): three of ResNet-50's layers and two of MobileNet's.
LAYERS = [
    (64, 64, 56, 64, 3, 1, 1),
    (64, 256, 14, 1024, 1, 1, 1),
    (64, 3, 224, 64, 7, 2, 1),
    (64, 144, 56, 144, 3, 1, 144),
    (64, 96, 112, 96, 3, 2, 96),
]


def milliseconds(run):
    best = math.inf
    for _ in range(ROUNDS + 1):  # the first compiles, or lets cuDNN choose
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(CALLS):
            run()
        torch.cuda.synchronize()
        best = min(best, time.perf_counter() - start)
    return 1e3 * best / CALLS


def allow_tf32(is_allowed):
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = is_allowed


def on_card(array):
    return torch.from_numpy(array).cuda()


def differs(result, tensor):
    """A few elements may differ, since a sample within a rounding error of a pixel's edge can get either slope."""
    found, wanted = result.copy_to_host(), tensor.detach().cpu().numpy()
    return found.shape != wanted.shape or (~(abs(found - wanted) <= 1e-3 * abs(wanted).max())).mean() > 1e-4


def compare(name, ours, theirs, arrays, backward=False):
    """Check and time one case, and return its row of the table. `ours` takes blobs, and `theirs` takes tensors."""
    net, cuda = of.Net("timed"), compat.load()
    feeds = {f"x{k}": cuda.to_device(x) for k, x in enumerate(arrays)}
    blobs = [net.input(key, x.shape, x.dtype) for key, x in feeds.items()]
    y = net.output("y", ours(*blobs))
    tensors = [on_card(x).requires_grad_(backward and x.dtype.kind == "f") for x in arrays]
    if backward:
        dy = np.random.default_rng(0).standard_normal(y.shape, np.float32)
        feeds["dy"], seed = cuda.to_device(dy), on_card(dy)
        floats = [x for x in blobs if x.dtype.kind == "f"]
        for k, gradient in enumerate(of.grad(y, floats, seed=net.input("dy", y.shape))):
            net.output(f"dx{k}", gradient)

    def peer():
        y = theirs(*tensors)
        return [y, *(torch.autograd.grad(y, [x for x in tensors if x.requires_grad], seed) if backward else ())]

    run = partial(of.compile(net, device="cuda"), feeds)
    allow_tf32(False)
    is_wrong = any(itertools.starmap(differs, zip(run().values(), peer(), strict=True)))
    own, exact = milliseconds(run), milliseconds(peer)
    allow_tf32(True)
    times = [f"{value:.3f}" for value in (own, exact, milliseconds(peer))]
    return [name + ", with backward" * backward, *times, exact / own, "DIFFERS" if is_wrong else "agrees"]


def indexed():
    from further_rules import CASES

    for (op, (function, make, attrs)), backward in itertools.product(CASES.items(), (False, True)):
        ours, theirs = partial(getattr(ops, op), **attrs), partial(function, **attrs)
        yield compare(op, ours, theirs, make(np.random.default_rng(0)), backward)


def filters(rng, *shape):
    """Return random filters that keep the activations near 1."""
    return rng.standard_normal(shape, np.float32) * np.float32(math.prod(shape[1:]) ** -0.5)


def convolution():
    rng = np.random.default_rng(0)
    for (batch, channels, side, count, kernel, stride, group), backward in itertools.product(LAYERS, (False, True)):
        x = rng.standard_normal((batch, channels, side, side), np.float32)
        w, b = filters(rng, count, channels // group, kernel, kernel), filters(rng, count)
        ours = partial(ops.Conv, stride=stride, pad=kernel // 2, group=group)
        theirs = partial(functional.conv2d, stride=stride, padding=kernel // 2, groups=group)
        yield compare(f"{x.shape} by {w.shape}, stride {stride}", ours, theirs, [x, w, b], backward)


def resnet18(x, conv, relu, pool, head):
    """Apply ResNet-18, with each normalisation folded into its `conv(x, filters, kernel, stride)`."""
    x = pool(relu(conv(x, 64, 7, 2)))
    for width, stride in ((64, 1), (64, 1), (128, 2), (128, 1), (256, 2), (256, 1), (512, 2), (512, 1)):
        branch = conv(relu(conv(x, width, 3, stride)), width, 3, 1)
        x = relu(branch + (x if stride == 1 else conv(x, width, 1, stride)))
    return head(x)


def model():
    rng, weights = np.random.default_rng(0), []

    def params(x, *shape):
        own = filters(rng, *shape), filters(rng, shape[0]) / 10
        weights.append([*map(on_card, own)])
        return [x.net.param(f"{kind}{len(weights)}", array) for kind, array in zip("wb", own)]

    def ours(x):
        def conv(x, count, kernel, stride):
            return ops.Conv(x, *params(x, count, x.shape[1], kernel, kernel), stride=stride, pad=kernel // 2)

        def head(x):
            return ops.FC(ops.ReduceMean(x, axes=(2, 3), keepdims=False), *params(x, 1000, x.shape[1]))

        weights.clear()
        return resnet18(x, conv, ops.Relu, partial(ops.MaxPool, kernel=3, stride=2, pad=1), head)

    def theirs(x):
        layers = iter(weights)
        return resnet18(
            x,
            lambda x, count, kernel, stride: functional.conv2d(x, *next(layers), stride, kernel // 2),
            torch.relu_,
            lambda x: functional.max_pool2d(x, 3, 2, 1),
            lambda x: functional.linear(x.mean((2, 3)), *next(layers)),
        )

    for batch in (1, 64):
        yield compare(f"ResNet-18, batch {batch}", ours, theirs, [rng.standard_normal((batch, 3, 224, 224), "f")])


def main():
    groups = {group.__name__: group for group in (model, convolution, indexed)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("group", choices=groups)
    group = groups[parser.parse_args().group]
    if compat.SIMULATED or not torch.cuda.is_available():
        sys.exit("this needs a GPU, and a PyTorch that was built for CUDA")
    get_device("cuda")
    torch.backends.cudnn.benchmark = True
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}\n")
    rows, kept = itertools.tee(group())
    print_table(["case", "opframe, ms", "PyTorch, ms", "with TF32, ms", "speed-up in float32", "result"], rows)
    if wrong := [row[0] for row in kept if row[-1] != "agrees"]:
        sys.exit(f"the results differ from PyTorch's in: {'; '.join(wrong)}")


if __name__ == "__main__":
    main()
