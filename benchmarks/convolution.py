"""The distinct convolutions of five nets in float32, beside the faster of PyTorch's two memory formats.

Forward is a compiled NHWC net with weights and bias as params. Backward gives the gradients for input and
weights, and the weights are fed anew on each run, as in training. Both sides allocate their results. The
share of the FMA peak counts the direct method's operations, so Winograd's can pass 1.
"""

import argparse
import re
from collections.abc import Callable
from statistics import geometric_mean
from typing import Any

import numpy as np
import torch
from harness import machine, print_table
from layers import NETS, layers

import opframe as of
from opframe import ops
from opframe.compiler.profiling import best_seconds
from opframe_kernels.cpu.peak import fma_peak

THREADS = of.get_num_threads()
FORMATS = {"first": torch.contiguous_format, "last": torch.channels_last}
DIRECTIONS = ("forward", "backward")
Results = Callable[[], list[Any]]


def operands(layer: of.ConvGeometry) -> dict[str, Any]:
    shapes = {
        "x": (layer.batch, *layer.size, layer.in_channels),
        "w": (layer.out_channels, *layer.kernel, layer.in_channels // layer.group),
        "b": (layer.out_channels,),
        "dy": (layer.batch, *layer.output_size, layer.out_channels),
    }
    rng = np.random.default_rng(0)
    return {name: rng.random(shape, np.float32) - 0.5 for name, shape in shapes.items()}


def with_opframe(direction: str, layer: of.ConvGeometry, arrays: dict[str, Any]) -> Results:
    net = of.Net(direction)
    feeds = {name: arrays[name] for name in (["x"] if direction == "forward" else ["x", "w", "dy"])}
    x, w, b, dy = (
        net.input(name, array.shape, array.dtype) if name in feeds else net.param(name, array)
        for name, array in arrays.items()
    )
    y = ops.Conv(x, w, b, stride=layer.stride, pad=layer.pad, group=layer.group, order="NHWC")
    results = {"y": y} if direction == "forward" else dict(zip(("dx", "dw"), of.grad(y, [x, w], seed=dy)))
    for name, blob in results.items():
        net.output(name, blob)
    run = of.compile(net)
    return lambda: list(run(feeds).values())


def with_torch(direction: str, layer: of.ConvGeometry, arrays: dict[str, Any], layout: torch.memory_format) -> Results:
    x, w, dy = (torch.from_numpy(arrays[name]).movedim(-1, 1).clone(memory_format=layout) for name in ("x", "w", "dy"))
    b, window = torch.from_numpy(arrays["b"]), (layer.stride, layer.pad[:2], layer.dilation)
    if direction == "forward":
        return lambda: [torch.conv2d(x, w, b, *window, layer.group)]
    backward = torch.ops.aten.convolution_backward.default
    return lambda: backward(dy, x, w, None, *window, False, [0, 0], layer.group, [True, True, False])[:2]


def measure(direction: str, layer: of.ConvGeometry, rounds: int) -> tuple[float, float]:
    """Seconds for opframe and for PyTorch."""
    arrays = operands(layer)
    ours = with_opframe(direction, layer, arrays)
    peers = {name: with_torch(direction, layer, arrays, layout) for name, layout in FORMATS.items()}
    for actual, peer in zip(ours(), peers["last"](), strict=True):
        expected = peer.movedim(1, -1).numpy()
        assert np.abs(actual - expected).max() < 1e-4 * np.abs(expected).max(), f"{direction} differs on {layer}"
    seconds = best_seconds({"opframe": ours, **peers}, rounds)
    return seconds.pop("opframe"), min(seconds.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--direction", nargs="+", choices=DIRECTIONS, default=DIRECTIONS)
    parser.add_argument("--net", nargs="+", choices=NETS, default=NETS)
    parser.add_argument("--batch", nargs="+", type=int, default=(1, 8))
    parser.add_argument("--match", default="", help="only the layers whose label has this regular expression")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    torch.set_num_threads(THREADS)
    peak = fma_peak(THREADS)
    print(f"{machine(THREADS)}, FMA peak {peak / 1e9:.0f} GFLOP/s")
    for direction in options.direction:
        rows = []
        for net in options.net:
            for layer in (layer for batch in options.batch for layer in layers(net, batch)):
                if re.search(options.match, str(layer)):
                    ours, peer = measure(direction, layer, options.rounds)
                    flops = layer.flops * (1 if direction == "forward" else 2)
                    rows.append(
                        (net, str(layer), round(ours * 1e6), round(peer * 1e6), peer / ours, flops / ours / peak)
                    )
        print(f"\n## {direction.capitalize()}\n")
        print_table(["net", "layer", "opframe µs", "PyTorch µs", "x PyTorch", "of peak"], rows)
        print()
        groups = {net: [row for row in rows if net in (row[0], "all")] for net in (*options.net, "all")}
        print_table(
            ["net", "x PyTorch, geometric mean", "lowest", "of peak, geometric mean"],
            [
                (net, geometric_mean(r[4] for r in own), min(r[4] for r in own), geometric_mean(r[5] for r in own))
                for net, own in groups.items()
                if own
            ],
        )


if __name__ == "__main__":
    main()
