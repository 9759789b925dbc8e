"""Transpose, ChannelShuffle, Im2Col and Col2Im in float32 on a GPU, beside a plain copy, PyTorch and CuPy.

Each figure is a speed, as a share of that of the driver's device-to-device copy of as many bytes, read plus written.
Under the simulator the cases shrink, results are checked, and nothing is timed.
"""

import argparse
import importlib
import itertools
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from statistics import geometric_mean
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from harness import print_table

from opframe import Error, ops
from opframe.runtime.devices import get_device
from opframe.runtime.reference import run_reference
from opframe.schema import catalog
from opframe.schema.attributes import Attrs
from opframe.schema.inference import infer
from opframe.schema.size import ceil_div
from opframe.schema.tensor import TensorType
from opframe_kernels.cuda import compat

LARGE_BYTES = 200 << 20
ROUNDS, CALLS = 3, 10
# (channels, side, group) in ShuffleNet v1 with 3, 4 and 8 groups, and in v2.
SHUFFLES = [(60, 56, 3), (240, 28, 3), (960, 7, 3), (544, 14, 4), (384, 28, 8), (116, 28, 2), (464, 7, 2)]
# (channels, side, kernel, stride)
WINDOWS = [(c, side, k, s) for (c, side), k, s in itertools.product([(64, 56), (256, 28)], (3, 5), (1, 2))]


class Case(NamedTuple):
    """`torch` and `cupy` are functions of the library, the input and an array of the result's shape."""

    op: str
    shape: tuple[int, ...]
    attrs: Attrs
    torch: Callable[..., Any]
    cupy: Callable[..., Any] | None = None


def permutation(op: str, shape: Sequence[int], attrs: Attrs, split: Sequence[int], axes: Sequence[int]) -> Case:
    moved = [split[axis] for axis in axes]
    return Case(
        op,
        tuple(shape),
        attrs,
        lambda torch, x, out: out.view(moved).copy_(x.view(split).permute(axes)),
        lambda cupy, x, out: cupy.copyto(out.reshape(moved), x.reshape(split).transpose(axes)),
    )


def transposes() -> Iterator[Case]:
    """Seeded orders of 2 to 6 axes, of which no two stay neighbours. The sizes are equal, or one is 8 times longer."""
    rng = np.random.default_rng(0)
    for rank in range(2, 7):
        orders = [axes for axes in itertools.permutations(range(rank)) if 1 not in np.diff(axes)]
        for axes, length in itertools.product(rng.permutation(orders)[:6].tolist(), (1, 8)):
            shape = [math.ceil((LARGE_BYTES / 4 / length) ** (1 / rank) / 4) * 4] * rank
            shape[rng.integers(rank)] *= length
            shape = [2 + k % 2 for k in range(rank)] if compat.SIMULATED else shape
            yield permutation("Transpose", shape, {"axes": tuple(axes)}, shape, axes)


def image(batch: int, channels: int, side: int, order: str) -> tuple[int, ...]:
    return (batch, channels, side, side) if order == "NCHW" else (batch, side, side, channels)


def batch_for(elements: int) -> int:
    return 1 if compat.SIMULATED else ceil_div(LARGE_BYTES, 4 * elements)


def shuffles(order: str) -> Iterator[Case]:
    for channels, side, group in SHUFFLES:
        channels, side = (2 * group, 2) if compat.SIMULATED else (channels, side)
        batch, pixels = batch_for(channels * side**2), side**2
        outer, inner = (batch, pixels) if order == "NCHW" else (batch * pixels, 1)
        split, attrs = (outer, group, channels // group, inner), {"group": group, "order": order}
        yield permutation("ChannelShuffle", image(batch, channels, side, order), attrs, split, (0, 2, 1, 3))


def unfold(order: str, kernel: int, stride: int, torch: ModuleType, x: Any, out: Any) -> Any:
    pad = kernel // 2
    if order == "NCHW":
        return torch.nn.functional.unfold(x, kernel, padding=pad, stride=stride)
    padded = torch.nn.functional.pad(x, (0, 0, pad, pad, pad, pad))
    view = padded.unfold(1, kernel, stride).unfold(2, kernel, stride).permute(0, 1, 2, 4, 5, 3)
    return out.view(view.shape).copy_(view)


def fold(order: str, kernel: int, stride: int, torch: ModuleType, col: Any, out: Any) -> Any:
    pad, side, count = kernel // 2, out.shape[2], col.shape[2]
    if order == "NCHW":
        return torch.nn.functional.fold(col.flatten(2), side, kernel, padding=pad, stride=stride)
    # PyTorch has no channels-last fold; slices are its quickest way.
    padded = out.new_zeros(image(len(out), out.shape[3], side + 2 * pad, order))
    taps = col.view(len(col), count, count, kernel, kernel, -1)
    for i, j in np.ndindex(kernel, kernel):
        padded[:, i::stride, j::stride][:, :count, :count] += taps[:, :, :, i, j]
    return out.copy_(padded[:, pad : pad + side, pad : pad + side])


def columns(op: str, order: str) -> Iterator[Case]:
    for channels, side, kernel, stride in WINDOWS:
        channels, side = (2, 3) if compat.SIMULATED else (channels, side)
        rows, count = channels * kernel**2, (side - 1) // stride + 1
        batch = batch_for(rows * count**2)
        attrs = {"kernel": kernel, "stride": stride, "pad": kernel // 2, "order": order}
        if op == "Im2Col":
            yield Case(op, image(batch, channels, side, order), attrs, partial(unfold, order, kernel, stride))
        else:
            attrs["size"] = (side, side)
            yield Case(op, image(batch, rows, count, order), attrs, partial(fold, order, kernel, stride))


def peers() -> dict[str, ModuleType]:
    found = {}
    for name in ("torch",) if compat.SIMULATED else ("torch", "cupy"):
        try:
            library = importlib.import_module(name)
        except ImportError:
            continue
        if compat.SIMULATED or library.cuda.is_available():
            found[name] = library
    return found


def in_library(library: ModuleType, array: compat.CudaArray) -> Any:
    if compat.SIMULATED:
        return library.from_numpy(array.copy_to_host())
    return library.as_tensor(array, device="cuda") if library.__name__ == "torch" else library.asarray(array)


def best_milliseconds(cuda: ModuleType, run: Callable[[], object], copy: Callable[[], object]) -> float:
    best = math.inf
    for _ in range(ROUNDS):
        start, end = cuda.event(), cuda.event()
        for _ in range(4 * CALLS):  # the card is kept busy while the host queues the timed calls
            copy()
        start.record()
        for _ in range(CALLS):
            run()
        end.record()
        end.synchronize()
        best = min(best, start.elapsed_time(end) / CALLS)
    return best


def measure(cuda: ModuleType, case: Case, libraries: dict[str, ModuleType]) -> dict[str, float]:
    """Check each contender's result, and return its speed as a share of a copy's. Whole numbers make sums exact."""
    host = np.resize(np.random.default_rng(0).integers(-1000, 1000, 1_000_003).astype(np.float32), case.shape)
    schema = catalog.get(case.op)
    typed = infer(schema, [TensorType(case.shape)], case.attrs)
    expected = np.ascontiguousarray(run_reference(schema, typed, [host, None][: len(typed.inputs)])[0])
    x, out = cuda.to_device(host), cuda.to_device(np.full(expected.shape, np.nan, np.float32))
    contenders = {"opframe": partial(getattr(ops, case.op), x, out=out, **case.attrs)}
    assert np.array_equal(contenders["opframe"]().copy_to_host(), expected), case[:3]
    for name, library in libraries.items():
        if function := getattr(case, name):
            theirs = in_library(library, cuda.to_device(np.full(expected.shape, np.nan, np.float32)))
            contenders[name] = partial(function, library, in_library(library, x), theirs)
            result = contenders[name]()
            result = theirs.get() if name == "cupy" else result.cpu().numpy()
            assert np.array_equal(result.reshape(expected.shape), expected), (name, case[:3])
    if compat.SIMULATED:
        return {}
    source, target = (cuda.device_array((x.nbytes + out.nbytes) // 2, np.uint8) for _ in range(2))
    copy = partial(compat.submodule("cudadrv.driver").device_to_device, target, source, source.nbytes)
    limit = best_milliseconds(cuda, copy, copy)
    shares = {name: limit / best_milliseconds(cuda, run, copy) for name, run in contenders.items()}
    return {"copy, GB/s": 2 * source.nbytes / limit / 1e6, **shares}


def report(cuda: ModuleType, title: str, cases: Iterator[Case]) -> None:
    libraries = peers()
    results = {}
    try:
        for case in cases:
            results[f"{case.shape}, {case.attrs}"] = measure(cuda, case, libraries)
    finally:  # so that a failure or a time limit loses no figure
        if results:
            tabulate(title, results)


def tabulate(title: str, results: dict[str, dict[str, float]]) -> None:
    if compat.SIMULATED:
        print(f"{title}: {len(results)} small cases are right; the simulator times nothing")
        return
    print(f"\n{title}\n")
    figures = list(zip(*(result.values() for result in results.values())))
    rows = [[name, *result.values()] for name, result in results.items()]
    rows += [["geometric mean", *map(geometric_mean, figures)], ["worst", *map(min, figures)]]
    print_table(["case", *next(iter(results.values()))], rows)


def main() -> None:
    groups = {"shuffle": shuffles, "im2col": partial(columns, "Im2Col"), "col2im": partial(columns, "Col2Im")}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"transpose, {', '.join(groups)}; all by default")
    names = parser.parse_args().groups or ["transpose", *groups]
    if unknown := set(names) - {"transpose", *groups}:
        parser.error(f"there is no group {unknown.pop()!r}")
    try:
        get_device("cuda")
    except Error as error:
        sys.exit(str(error))
    cuda = compat.load()
    if not compat.SIMULATED:
        print(cuda.get_current_device())
    for name in names:
        if name == "transpose":
            report(cuda, name, transposes())
        for order in ("NCHW", "NHWC") if name in groups else ():
            report(cuda, f"{name}, {order}", groups[name](order))


if __name__ == "__main__":
    main()
