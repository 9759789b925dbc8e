"""Pointwise ops, reductions and softmax in float32, beside the memory's limit and PyTorch.

Large tensors go into `out=`, and their figure is a share of the limit: `np.copyto` moving as many bytes,
read plus written, on as many threads. At the sizes of real layers both sides allocate their result, opframe
runs a compiled net, and the figure is a speed-up over PyTorch's own op for that job.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import geometric_mean
from typing import Any, NamedTuple

import numpy as np
import torch
from harness import machine, print_table
from torch.nn import functional

import opframe as of
from opframe import ops
from opframe.compiler.profiling import best_seconds

THREADS = of.get_num_threads()

_noise = np.random.default_rng(0).uniform(0.1, 3, 1_000_003).astype(np.float32)


class Case(NamedTuple):
    name: str
    shapes: Sequence[tuple[int, ...]]
    opframe: Callable[..., Any]
    torch: Callable[..., Any]

    @property
    def label(self) -> str:
        return f"{self.name}, {' and '.join(' x '.join(map(str, shape)) for shape in self.shapes[:2])}"

    def inputs(self) -> list[Any]:
        return [np.resize(_noise[i:], shape) for i, shape in enumerate(self.shapes)]

    def check(self, results: Sequence[Any], tensors: Sequence[torch.Tensor]) -> None:
        expected = self.torch(*tensors)
        expected = expected if isinstance(expected, list) else [expected]
        torch.testing.assert_close([*map(torch.from_numpy, results)], expected, rtol=1e-4, atol=1e-5)


def mean(shape: tuple[int, ...], *axes: int) -> Case:
    ours = partial(ops.ReduceMean, axes=axes, keepdims=False)
    return Case(f"ReduceMean over {axes}", [shape], ours, partial(torch.mean, dim=axes))


def softmax(shape: tuple[int, ...], axis: int) -> Case:
    return Case(f"Softmax on {axis}", [shape], partial(ops.Softmax, axis=axis), partial(torch.softmax, dim=axis))


def large_cases() -> Iterator[Case]:
    square = (8192, 4096)
    yield Case("Relu", [square], ops.Relu, partial(torch.clamp_min, min=0))
    yield Case("Sigmoid", [square], ops.Sigmoid, torch.sigmoid)
    yield Case("Add", [square, square], ops.Add, torch.add)
    yield Case("Mul", [(1_400_000, 24), (24,)], ops.Mul, torch.mul)
    yield Case("Mul", [(1300, 512, 49), (512, 1)], ops.Mul, torch.mul)
    yield from (mean(square, 0), mean(square, 1), mean((1_400_000, 24), 0), mean((1300, 512, 49), 0, 2))
    yield softmax(square, 1)


def layer_cases() -> Iterator[Case]:
    tokens = (128, 1536)
    for name in ("Relu", "Exp", "Log", "Tanh", "Erf", "Sigmoid"):
        yield Case(name, [tokens], getattr(ops, name), getattr(torch, name.lower()))
    yield Case("Gelu", [tokens], ops.Gelu, functional.gelu)
    yield Case("Pow", [tokens, tokens], ops.Pow, torch.pow)
    for shape in ((32, 16, 16, 12), (32, 16, 16, 24), (32, 4, 4, 240)):
        yield Case("Mul", [shape, shape[-1:]], ops.Mul, torch.mul)
        yield mean(shape, 0, 1, 2)
    for shape in ((32, 480, 2, 2), (32, 240, 4, 4), (8, 512, 7, 7)):
        yield Case("Mul", [shape, (shape[1], 1, 1)], ops.Mul, torch.mul)
        yield mean(shape, 0, 2, 3)
    yield from (mean((128, 384), 1), mean((8, 1024, 7, 7), 2, 3))
    yield from (softmax((4096, 10), 1), softmax((12, 128, 128), 2), softmax((64, 1000), 1))
    yield softmax((4, 21, 64, 64), 1)


def rotary(x: Any, cos: Any, sin: Any) -> Any:
    half = x.shape[-1] // 2
    low, high = (ops.Slice(x, starts=start, ends=start + half, axes=-1) for start in (0, half))
    return x * cos + ops.Concat(-high, low, axis=-1) * sin


def torch_rotary(x: Any, cos: Any, sin: Any) -> Any:
    low, high = x.chunk(2, -1)
    return x * cos + torch.cat([-high, low], -1) * sin


def swiglu_backward(gate: Any, up: Any, dy: Any) -> Any:
    return of.grad(ops.Swish(gate) * up, [gate, up], seed=dy)


def torch_swiglu_backward(gate: Any, up: Any, dy: Any) -> Any:
    return [torch.ops.aten.silu_backward(dy * up, gate), dy * functional.silu(gate)]


def fused_cases() -> Iterator[Case]:
    yield Case("Rotary embedding", [(4, 12, 512, 64), (512, 64), (512, 64)], rotary, torch.compile(torch_rotary))
    yield Case("SwiGLU's backward", [(512, 1536)] * 3, swiglu_backward, torch.compile(torch_swiglu_backward))


def against_limit(case: Case, pool: ThreadPoolExecutor) -> list[Any]:
    inputs = case.inputs()
    tensors, out = [torch.from_numpy(x) for x in inputs], case.opframe(*inputs)
    case.check([out], tensors)
    moved = sum(array.nbytes for array in (*inputs, out))
    sources, targets = (np.array_split(np.ones(moved // 8, np.float32), THREADS) for _ in range(2))
    seconds = best_seconds(
        {
            "limit": lambda: list(pool.map(np.copyto, targets, sources)),
            "opframe": partial(case.opframe, *inputs, out=out),
            "PyTorch": partial(case.torch, *tensors, out=torch.from_numpy(out)),
        }
    )
    limit = seconds.pop("limit")
    return [case.label, moved / limit / 1e9, *(limit / taken for taken in seconds.values())]


def against_torch(case: Case) -> list[Any]:
    feeds = {f"x{i}": x for i, x in enumerate(case.inputs())}
    net = of.Net(case.name)
    results = case.opframe(*(net.input(name, x.shape, x.dtype) for name, x in feeds.items()))
    for k, y in enumerate([results] if isinstance(results, of.Blob) else results):
        net.output(f"y{k}", y)
    run, tensors = of.compile(net), [torch.from_numpy(x) for x in feeds.values()]
    case.check(list(run(feeds).values()), tensors)
    ours, theirs = best_seconds({"opframe": partial(run, feeds), "PyTorch": partial(case.torch, *tensors)}).values()
    return [case.label, ours * 1e6, theirs * 1e6, theirs / ours]


def main() -> None:
    torch.set_num_threads(THREADS)
    print(f"## Pointwise ops and reductions on {machine(THREADS)}\n\n### Large tensors: share of the limit\n")
    with ThreadPoolExecutor(THREADS) as pool:
        rows = [against_limit(case, pool) for case in large_cases()]
    rows.append(["geometric mean", "", *(geometric_mean(row[i] for row in rows) for i in (2, 3))])
    print_table(["case", "limit, GB/s", "opframe", "PyTorch"], rows)
    print("\n### At the sizes of layers\n")
    rows = [against_torch(case) for case in layer_cases()]
    rows.append(["geometric mean", "", "", geometric_mean(row[3] for row in rows)])
    print_table(["case", "opframe, µs", "PyTorch, µs", "speed-up"], rows)
    print("\n### Fused loops\n")
    print_table(["case", "opframe, µs", "torch.compile, µs", "speed-up"], [*map(against_torch, fused_cases())])


if __name__ == "__main__":
    main()
