"""MatMul and FC in float32, eager and into `out=`, beside NumPy's BLAS and PyTorch."""

import os
import sys
from collections.abc import Callable
from statistics import geometric_mean
from typing import Any

import numpy as np
import torch
from harness import machine, print_table

import opframe as of
from opframe import ops
from opframe.compiler.profiling import best_seconds
from opframe_kernels.cpu.peak import fma_peak

THREADS = of.get_num_threads()

# (batch, rows, depth, columns, transpose_b)
Case = tuple[tuple[int, ...], int, int, int, bool]
CASES: dict[str, list[Case]] = {
    "Square": [((), n, n, n, False) for n in (256, 384, 512, 768, 1024, 1536, 2048)],
    "Transformer": [
        ((), 128, 384, 384, False),
        ((), 128, 384, 1536, False),
        ((), 128, 1536, 384, False),
        ((12,), 128, 32, 128, True),
        ((12,), 128, 128, 32, False),
    ],
    "FC": [((), rows, *sizes, True) for sizes in ((2048, 1000), (4096, 4096)) for rows in (1, 4, 8, 64)],
}


def contenders(family: str, case: Case) -> dict[str, Callable[[], Any]]:
    batch, rows, depth, columns, transpose_b = case
    rng = np.random.default_rng(0)
    a = rng.standard_normal((*batch, rows, depth), np.float32)
    stored = rng.standard_normal((*batch, columns, depth) if transpose_b else (*batch, depth, columns), np.float32)
    b, out = stored.swapaxes(-1, -2) if transpose_b else stored, np.empty((*batch, rows, columns), np.float32)
    torch_a, torch_b, torch_out = map(torch.from_numpy, (a, b, out))

    def ours() -> Any:
        return ops.FC(a, stored, out=out) if family == "FC" else ops.MatMul(a, stored, transpose_b=transpose_b, out=out)

    np.testing.assert_allclose(ours(), a @ b, atol=1e-4 * depth**0.5)
    return {
        "opframe": ours,
        "numpy": lambda: np.matmul(a, b, out=out),
        "torch": lambda: torch.matmul(torch_a, torch_b, out=torch_out),
    }


def main() -> None:
    torch.set_num_threads(THREADS)
    peak = fma_peak(THREADS)
    print(f"{machine(THREADS)}, FMA peak {peak / 1e9:.0f} GFLOP/s")
    for family, cases in CASES.items():
        rows = []
        for case in cases:
            seconds = best_seconds(contenders(family, case))
            sizes = (*case[0], *case[1:4])
            rate = 2 * float(np.prod(sizes)) / seconds["opframe"]
            name = " x ".join(map(str, sizes)) + ", transposed B" * case[4]
            rows.append(
                (name, rate / 1e9, rate / peak, *(seconds[peer] / seconds["opframe"] for peer in ("numpy", "torch")))
            )
        print(f"\n## {family}\n")
        means = [geometric_mean(column) for column in list(zip(*rows))[1:]]
        print_table(
            ["rows x depth x columns", "GFLOP/s", "of peak", "x NumPy", "x PyTorch"],
            [*rows, ("geometric mean", *means)],
        )


if __name__ == "__main__":
    # OpenBLAS's threads otherwise spin for a tenth of a second, into the next contender's turn.
    if "OPENBLAS_THREAD_TIMEOUT" not in os.environ:
        os.execve(sys.executable, sys.orig_argv, os.environ | {"OPENBLAS_THREAD_TIMEOUT": "22"})
    main()
