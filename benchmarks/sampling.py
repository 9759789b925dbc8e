"""GridSample in float32 on random affine maps, beside the faster of PyTorch's two memory formats.

Both sides make eager calls that allocate their results. Backward gives both gradients, without the
forward pass. opframe runs in each order, and each is a row.
"""

import argparse
from collections.abc import Callable
from statistics import geometric_mean
from typing import Any

import numpy as np
import torch
from harness import machine, print_table

import opframe as of
from opframe import ops
from opframe.compiler.profiling import best_seconds

SHAPES = [(8, 64, 56, 56), (8, 3, 224, 224)]
OTHERS = [
    ("linear", (1, 64, 56, 56)),
    ("linear", (1, 3, 224, 224)),
    ("nearest", (8, 16, 56, 56)),
    ("cubic", (8, 16, 56, 56)),
    ("linear", (2, 8, 32, 32, 32)),
]
MODES = {"linear": 0, "nearest": 1, "cubic": 2}
ORDERS = ("NCHW", "NHWC")
DIRECTIONS = ("forward", "backward")
Results = Callable[[], Any]


def operands(shape: tuple[int, ...]) -> tuple[Any, Any, Any]:
    """Each image has its own rotation, scale, shear and shift."""
    rng, rank = np.random.default_rng(0), len(shape) - 2
    theta = np.eye(rank, rank + 1) + 0.25 * rng.standard_normal((shape[0], rank, rank + 1))
    grid = torch.nn.functional.affine_grid(torch.tensor(theta).float(), list(shape), align_corners=False)
    x, dy = rng.standard_normal((2, *shape), np.float32)
    return x, grid.contiguous().numpy(), dy


def with_opframe(direction: str, mode: str, arrays: tuple[Any, Any, Any], order: str) -> Results:
    x, grid, dy = arrays
    if order == "NHWC":
        x, dy = (np.ascontiguousarray(np.moveaxis(array, 1, -1)) for array in (x, dy))
    if direction == "forward":
        return lambda: [ops.GridSample(x, grid, mode=mode, order=order)]
    return lambda: ops.GridSampleGradient(dy, x, grid, mode=mode, order=order)


def with_torch(direction: str, mode: str, arrays: tuple[Any, Any, Any], order: str) -> Results:
    x, grid, dy = map(torch.from_numpy, arrays)
    if order == "NHWC":
        x, dy = (tensor.movedim(1, -1).contiguous().movedim(-1, 1) for tensor in (x, dy))
    options = (MODES[mode], 0, False)
    if direction == "forward":
        return lambda: [torch.grid_sampler(x, grid, *options)]
    backward = getattr(torch.ops.aten, f"grid_sampler_{x.ndim - 2}d_backward")
    return lambda: backward(dy, x, grid, *options, [True, True])


def check(results: Any, expected: Any, order: str) -> None:
    """A point within rounding of a pixel's edge may fall on either side, so a few values may differ."""
    results = [np.moveaxis(results[0], -1, 1) if order == "NHWC" else results[0], *results[1:]]
    for got, want in zip(results, expected, strict=True):
        close = np.isclose(got, want, rtol=0, atol=1e-4 * float(want.abs().max()))
        assert close.mean() > 0.9999, f"{1 - close.mean():.2%} of the values differ from PyTorch's"


def measure(direction: str, mode: str, shape: tuple[int, ...]) -> list[list[Any]]:
    arrays = operands(shape)
    ours = {order: with_opframe(direction, mode, arrays, order) for order in ORDERS}
    peers = {f"torch {order}": with_torch(direction, mode, arrays, order) for order in ORDERS}
    for order in ORDERS:
        check(ours[order](), peers["torch NCHW"](), order)
    seconds = best_seconds(ours | peers, rounds=4, burst_seconds=0.05)
    peer, label = min(seconds[name] for name in peers), " x ".join(map(str, shape))
    return [[label, mode, direction, o, 1e3 * seconds[o], 1e3 * peer, peer / seconds[o]] for o in ORDERS]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--all", action="store_true", help="also batch 1, the other modes and volumes")
    arguments, threads = parser.parse_args(), of.get_num_threads()
    torch.set_num_threads(threads)
    header = ["Shape", "Mode", "Direction", "Order", "opframe ms", "PyTorch ms", "Speedup"]
    print(f"GridSample on {machine(threads)}\n")
    rows = [row for shape in SHAPES for way in DIRECTIONS for row in measure(way, "linear", shape)]
    print_table(header, rows)
    means = (f"{order} {geometric_mean(row[-1] for row in rows if order in row):.2f}x" for order in ORDERS)
    print(f"\nGeometric mean: {', '.join(means)}\n")
    if arguments.all:
        print_table(header, (row for case in OTHERS for way in DIRECTIONS for row in measure(way, *case)))


if __name__ == "__main__":
    main()
