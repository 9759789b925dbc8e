"""Transpose, ChannelShuffle, Im2Col and Col2Im in float32, beside the memory's limit, NumPy and PyTorch.

Large tensors go into `out=`. Their figure is a share of the limit: `np.copyto` moving as many bytes, read
plus written, on as many threads. At the sizes of real layers both sides allocate their result, and the
figure is a speed-up over PyTorch. The Transpose cases are read from $SHARED/transpose_cases.json.
"""

import argparse
import itertools
import json
import math
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import numpy as np
import torch
from harness import machine, print_table
from numpy.lib.stride_tricks import sliding_window_view
from torch.nn import functional

import opframe as of
from opframe import ops
from opframe.compiler.profiling import best_seconds

ORDERS = ("NCHW", "NHWC")
THREADS = of.get_num_threads()
LARGE_BYTES = 200 << 20
# (channels, side, group) in ShuffleNet v1 with 3, 4 and 8 groups, and in v2.
SHUFFLES = [(60, 56, 3), (240, 28, 3), (960, 7, 3), (544, 14, 4), (384, 28, 8), (116, 28, 2), (464, 7, 2)]
# (channels, side, kernel, stride)
WINDOWS = [(c, side, k, s) for (c, side), k, s in itertools.product([(64, 56), (256, 28)], (3, 5), (1, 2))]
RESNET_WINDOWS = [(3, 224, 7, 2), (64, 56, 3, 1), (128, 56, 3, 2), (256, 14, 3, 1), (512, 7, 3, 1)]
RESNET_MAPS = [(3, 224), (64, 56), (512, 28), (1024, 14), (2048, 7)]

_noise = np.random.default_rng(0).integers(-1000, 1000, 1_000_003).astype(np.float32)


@dataclass
class Case:
    """`numpy` fills its argument. `torch` fills its argument where PyTorch can, and allocates given none."""

    name: str
    source: Any
    shape: tuple[int, ...]
    opframe: Callable[..., Any]
    numpy: Callable[[Any], object]
    torch: Callable[..., Any]


def data(shape: Any) -> Any:
    """Whole numbers, so that sums are exact in any order."""
    return np.resize(_noise, shape)


def image_shape(batch: int, channels: int, side: int, order: str) -> tuple[int, ...]:
    return (batch, channels, side, side) if order == "NCHW" else (batch, side, side, channels)


def torch_copy(view: torch.Tensor, out: Any = None) -> torch.Tensor:
    return view.contiguous() if out is None else torch.from_numpy(out).view(view.shape).copy_(view)


def transpose(shape: Any, axes: Any) -> Case:
    x = data(shape)
    tensor = torch.from_numpy(x)
    return Case(
        f"{tuple(shape)} to {tuple(axes)}",
        x,
        x.transpose(axes).shape,
        partial(ops.Transpose, x, axes=tuple(axes)),
        lambda out: np.copyto(out, x.transpose(axes)),
        lambda out=None: torch_copy(tensor.permute(axes), out),
    )


def shuffle(batch: int, channels: int, side: int, group: int, order: str) -> Case:
    x = data(image_shape(batch, channels, side, order))
    split = (batch if order == "NCHW" else batch * side * side, group, channels // group, -1)
    swapped, tensor = x.reshape(split).swapaxes(1, 2), torch.from_numpy(x)
    channels_first = tensor if order == "NCHW" else tensor.permute(0, 3, 1, 2)
    return Case(
        f"{x.shape}, group {group}",
        x,
        x.shape,
        partial(ops.ChannelShuffle, x, group=group, order=order),
        lambda out: np.copyto(out.reshape(swapped.shape), swapped),
        lambda out=None: (
            torch.channel_shuffle(channels_first, group) if out is None else torch_copy(torch.from_numpy(swapped), out)
        ),
    )


def windows_of(padded: Any, kernel: int, stride: int, order: str) -> Any:
    """A view with the columns' layout: (N, C, kh, kw, OH, OW) or (N, OH, OW, kh, kw, C)."""
    if order == "NCHW":
        view = sliding_window_view(padded, (kernel, kernel), (2, 3), writeable=True)  # type: ignore[call-overload]
        return view[:, :, ::stride, ::stride].transpose(0, 1, 4, 5, 2, 3)
    view = sliding_window_view(padded, (kernel, kernel), (1, 2), writeable=True)  # type: ignore[call-overload]
    return view[:, ::stride, ::stride].transpose(0, 1, 2, 4, 5, 3)


def im2col(batch: int, channels: int, side: int, kernel: int, stride: int, order: str) -> Case:
    x, pad = data(image_shape(batch, channels, side, order)), kernel // 2
    tensor = torch.from_numpy(x)

    def with_numpy(out: Any) -> None:
        padded = np.pad(x, [(size, size) for size in image_shape(0, 0, pad, order)])
        view = windows_of(padded, kernel, stride, order)
        np.copyto(out.reshape(view.shape), view)

    def with_torch(out: Any = None) -> torch.Tensor:
        if order == "NCHW":
            return functional.unfold(tensor, kernel, padding=pad, stride=stride)
        padded = functional.pad(tensor, (0, 0, pad, pad, pad, pad))
        return torch_copy(padded.unfold(1, kernel, stride).unfold(2, kernel, stride).permute(0, 1, 2, 4, 5, 3), out)

    return Case(
        f"{x.shape}, {kernel}x{kernel}, stride {stride}",
        x,
        image_shape(batch, channels * kernel**2, (side - 1) // stride + 1, order),
        partial(ops.Im2Col, x, kernel=kernel, stride=stride, pad=pad, order=order),
        with_numpy,
        with_torch,
    )


def col2im(batch: int, channels: int, side: int, kernel: int, stride: int, order: str) -> Case:
    like, pad = np.empty(image_shape(batch, channels, side, order), np.float32), kernel // 2
    outputs = (side - 1) // stride + 1
    col = data(image_shape(batch, channels * kernel**2, outputs, order))
    tensor, padded_shape = torch.from_numpy(col), image_shape(batch, channels, side + 2 * pad, order)

    def with_numpy(out: Any) -> None:
        padded = np.zeros(padded_shape, np.float32)
        view = windows_of(padded, kernel, stride, order)
        for tap in np.ndindex(kernel, kernel):
            at = (slice(None),) * (2 if order == "NCHW" else 3) + tap
            view[at] += col.reshape(view.shape)[at]
        inner = slice(pad, pad + side)
        np.copyto(out, padded[:, :, inner, inner] if order == "NCHW" else padded[:, inner, inner])

    def with_torch(out: Any = None) -> torch.Tensor:
        if order == "NCHW":
            return functional.fold(tensor.flatten(2), side, kernel, padding=pad, stride=stride)
        # PyTorch has no channels-last fold; slices are its quickest way.
        padded, taps = (torch.zeros(padded_shape), tensor.view(batch, outputs, outputs, kernel, kernel, channels))
        for i, j in np.ndindex(kernel, kernel):
            padded[:, i::stride, j::stride][:, :outputs, :outputs] += taps[:, :, :, i, j]
        return torch_copy(padded[:, pad : pad + side, pad : pad + side], out)

    return Case(
        f"{like.shape}, {kernel}x{kernel}, stride {stride}",
        col,
        like.shape,
        partial(ops.Col2Im, col, like, kernel=kernel, stride=stride, pad=pad, order=order),
        with_numpy,
        with_torch,
    )


def checked_output(case: Case) -> Any:
    out, expected = np.full(case.shape, np.nan, np.float32), np.empty(case.shape, np.float32)
    case.opframe(out=out)
    case.numpy(expected)
    assert np.array_equal(out, expected), case.name
    return out


def against_limit(title: str, cases: Iterator[Case], peers: bool) -> None:
    rows: list[list[Any]] = []
    with ThreadPoolExecutor(THREADS) as pool:
        for case in cases:
            out = checked_output(case)
            moved = case.source.nbytes + out.nbytes
            sources, targets = (np.array_split(np.ones(moved // 8, np.float32), THREADS) for _ in range(2))
            seconds = best_seconds(
                {
                    "limit": lambda s=sources, t=targets: list(pool.map(np.copyto, t, s)),  # type: ignore[misc]
                    "opframe": partial(case.opframe, out=out),
                }
            )
            if peers:
                seconds |= best_seconds({"NumPy": partial(case.numpy, out), "PyTorch": partial(case.torch, out)}, 1)
            limit = seconds.pop("limit")
            rows.append([case.name, moved / limit / 1e9, *(limit / taken for taken in seconds.values())])
    shares = list(zip(*rows))[2:]
    rows += [["geometric mean", "", *map(geometric_mean, shares)], ["worst", "", *map(min, shares)]]
    print(f"\n### {title}: share of the limit\n")
    print_table(["case", "limit, GB/s", *seconds], rows)


def against_torch(title: str, cases: Iterator[Case]) -> None:
    rows: list[list[Any]] = []
    for case in cases:
        checked_output(case)
        ours, theirs = best_seconds({"opframe": case.opframe, "PyTorch": case.torch}, 2, 0.015).values()
        rows.append([case.name, ours * 1e6, theirs * 1e6, theirs / ours])
    gains = [row[-1] for row in rows]
    rows += [["geometric mean", "", "", geometric_mean(gains)], ["worst", "", "", min(gains)]]
    print(f"\n### {title}: layer sizes\n")
    print_table(["case", "opframe, µs", "PyTorch, µs", "speed-up"], rows)


def large_batch(*sizes: int) -> int:
    return -(-LARGE_BYTES // (4 * math.prod(sizes)))


def main() -> None:
    parts = ("transpose", "shuffle", "im2col", "col2im", "layers")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts, help="the parts to run")
    parser.add_argument("--no-peers", action="store_true", help="do not time NumPy and PyTorch on large tensors")
    options = parser.parse_args()
    large = partial(against_limit, peers=not options.no_peers)
    listing = Path(os.environ.get("SHARED", "../shared"), "transpose_cases.json")
    if "transpose" in options.only and not listing.is_file():
        parser.error(f"{listing} is missing: set SHARED to its folder, or choose other parts with --only")
    torch.set_num_threads(THREADS)
    print(machine(THREADS))

    if "transpose" in options.only:
        cases = json.loads(listing.read_bytes())["cases"]
        large("Transpose", (transpose(case["shape"], case["axes"]) for case in cases))
    for order in ORDERS if "shuffle" in options.only else ():
        large(f"ChannelShuffle, {order}", (shuffle(large_batch(c, s, s), c, s, g, order) for c, s, g in SHUFFLES))
    for title, make in ("Im2Col", im2col), ("Col2Im", col2im):
        for order in ORDERS if title.lower() in options.only else ():
            sized = (make(large_batch(c, s // t, s // t, k, k), c, s, k, t, order) for c, s, k, t in WINDOWS)
            large(f"{title}, {order}", sized)
    for order, axes in zip(ORDERS, [(0, 2, 3, 1), (0, 3, 1, 2)]) if "layers" in options.only else ():
        for title, make_layer, layers in (
            ("Transpose", lambda n, c, s, o, axes=axes: transpose(image_shape(n, c, s, o), axes), RESNET_MAPS),
            ("ChannelShuffle", shuffle, SHUFFLES),
            ("Im2Col", im2col, RESNET_WINDOWS),
            ("Col2Im", col2im, RESNET_WINDOWS),
        ):
            against_torch(f"{title}, {order}", (make_layer(n, *layer, order) for n in (1, 8) for layer in layers))


if __name__ == "__main__":
    main()
