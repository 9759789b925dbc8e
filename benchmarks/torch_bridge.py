"""Forward plus backward through `torch_op`, beside PyTorch's own; what a call adds; and the two sharing threads."""

import numpy as np
import torch
import torch.nn.functional as F
from harness import machine, print_table

import opframe as of
from opframe import ops
from opframe.compiler.profiling import best_seconds
from opframe.interop.torch import torch_op

N, C, H, W = SHAPE = 8, 64, 56, 56
CALLS = 100


def forward_and_backward():
    x = torch.randn(SHAPE)
    theta = torch.eye(2, 3) + 0.2 * torch.randn(N, 2, 3)
    grid = F.affine_grid(theta, SHAPE, align_corners=False)
    sample = torch_op("GridSample"), lambda x, grid: F.grid_sample(x, grid, align_corners=False)
    cases = {
        "GridSample": (*sample, x, grid),
        "GridSample, channels last": (*sample, x.contiguous(memory_format=torch.channels_last), grid),
        "Im2Col 3x3": (
            torch_op("Im2Col", kernel=3, pad=1),
            lambda x: F.unfold(x, 3, padding=1).view(N, 9 * C, H, W),
            x,
        ),
        "Col2Im 3x3": (
            torch_op("Col2Im", kernel=3, pad=1, size=(H, W)),
            lambda col: F.fold(col.flatten(2), (H, W), 3, padding=1),
            torch.randn(N, 9 * C, H, W),
        ),
    }
    for name, (ours, theirs, *tensors) in cases.items():
        inputs = [tensor.detach().requires_grad_() for tensor in tensors]
        seeds = {function: torch.empty_like(function(*inputs)) for function in (ours, theirs)}  # each in its layout
        seeds[ours].copy_(seeds[theirs].normal_())

        def step(function, inputs=inputs, seeds=seeds):
            y = function(*inputs)
            return y, *torch.autograd.grad(y, inputs, seeds[function])

        for found, expected in zip(step(ours), step(theirs)):
            # A point within rounding of a pixel's edge may take the slope of either side.
            assert ((found - expected).abs() > 1e-4 * expected.abs().max()).float().mean() < 1e-4, name
        best = best_seconds({"ours": lambda f=ours: step(f), "theirs": lambda f=theirs: step(f)}, 5, 0.08)
        yield name, best["ours"] * 1e3, best["theirs"] * 1e3, best["theirs"] / best["ours"]


class Trivial(torch.autograd.Function):
    """What PyTorch charges for any differentiable function that is written in Python."""

    @staticmethod
    def forward(ctx, *inputs):
        ctx.save_for_backward(*inputs)
        return torch.empty(1)


def repeated(function, *inputs, **attrs):
    def run():
        for _ in range(CALLS):
            function(*inputs, **attrs)

    return run


def overhead():
    x, grid = torch.randn(1, 4, 2, 2), torch.rand(1, 2, 2, 2)
    last = x.contiguous(memory_format=torch.channels_last)
    cases = [("ChannelShuffle", {"group": 2}, "", [x]), ("GridSample", {}, "", [x, grid])]
    for name, attrs, note, tensors in [*cases, ("GridSample", {}, ", channels last", [last, grid])]:
        op, plain = torch_op(name, **attrs), getattr(ops, name)
        arrays, leaves = [t.contiguous().numpy() for t in tensors], [t.detach().requires_grad_() for t in tensors]
        np.testing.assert_allclose(op(*tensors), plain(*arrays, **attrs), atol=1e-6)
        calls = {
            "arrays": repeated(plain, *arrays, **attrs),
            "tensors": repeated(op, *tensors),
            "recorded": repeated(op, *leaves),
            "trivial": repeated(Trivial.apply, *leaves),
        }
        base, bridged, recorded, trivial = (seconds / CALLS * 1e6 for seconds in best_seconds(calls, 6).values())
        yield name + note, base, bridged - base, recorded - base, trivial


def alternating():
    """If the thread pools fought, a model that takes turns would cost more than its parts."""
    tanh = torch_op("Tanh")
    for batch in (1, 8):
        x = torch.randn(batch, 64, 28, 28)
        parts = {
            "pytorch": [torch.sigmoid],
            "opframe": [tanh],
            "both": [torch.sigmoid, tanh],
            "own pool": [torch.sigmoid, lambda x: ops.Tanh(x.numpy())],
        }

        def model(layers, x=x):
            for layer in layers * CALLS:
                layer(x)

        best = best_seconds({name: lambda layers=layers: model(layers) for name, layers in parts.items()}, 5)
        pytorch, ours, both, own_pool = (seconds / CALLS * 1e6 for seconds in best.values())
        yield "x".join(map(str, x.shape)), pytorch, ours, both, both / (pytorch + ours), own_pool


def main():
    torch.manual_seed(0)
    torch.set_num_threads(of.get_num_threads())
    print(f"{machine(of.get_num_threads())}, PyTorch {torch.__version__}\n")
    print(f"Forward plus backward at {' x '.join(map(str, SHAPE))}, ms\n")
    print_table(["op", "opframe", "PyTorch", "speed-up"], forward_and_backward())
    print("\nA call on tiny inputs, µs\n")
    print_table(["op", "ops.X on arrays", "torch_op adds", "with autograd", "a trivial autograd.Function"], overhead())
    print("\nPyTorch's sigmoid and opframe's Tanh, µs\n")
    print_table(["shape", "sigmoid", "Tanh", "in turn", "over their sum", "in turn, by ops.Tanh"], alternating())


if __name__ == "__main__":
    main()
