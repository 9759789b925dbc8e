"""Timing a model on the CPU, step by step, against the machine's measured peak."""

import importlib
import timeit
from collections import defaultdict
from pathlib import Path

import numpy as np

import opframe as of
from opframe.cli.inputs import Given
from opframe.cli.opening import value_for, with_known_sizes
from opframe.cli.output import print_table, say
from opframe.compiler.profiling import profile
from opframe.runtime.devices import KERNEL_PACKAGE

_RUNS = 8


def bench_model(model: Path, init: Path | None, given: dict[str, Given]) -> None:
    net, rng = with_known_sizes(model, init, given, None), np.random.default_rng(0)
    feeds = {name: value_for(blob, given.get(name), rng).astype(blob.dtype) for name, blob in net.inputs.items()}
    run, threads = of.compile(net), of.get_num_threads()
    whole = min(timeit.repeat(lambda: run(feeds), number=1, repeat=_RUNS))
    try:
        steps = profile(run, feeds, _RUNS)
    except of.GraphError as error:  # it has run, so it only lacks fixed steps
        say(f"{whole * 1e3:.3f} ms a run on {threads} threads.")
        say(f"Here only the whole run is timed: {error}.")
        return
    peak = importlib.import_module(f"{KERNEL_PACKAGE}.cpu.peak").fma_peak(threads)
    total = sum(step.seconds for step in steps)

    def figures(seconds: float, flops: int) -> list[str]:
        rate = flops / seconds
        return [
            f"{seconds * 1e3:.3f}",
            f"{seconds / total:.1%}",
            *([f"{rate / 1e9:.1f}", f"{rate / peak:.0%}"] if flops else ["", ""]),
        ]

    columns = ("ms", "of time", "GFLOP/s", "of peak")
    rows = [(step.label, step.output, step.shapes, *figures(step.seconds, step.flops)) for step in steps]
    print_table(("op", "output", "inputs", *columns), rows, numeric=columns)
    kinds = defaultdict(list)
    for step in steps:
        kinds[step.label].append(step)
    sums = [(sum(s.seconds for s in alike), sum(s.flops for s in alike), label) for label, alike in kinds.items()]
    say()
    summary = [(label, len(kinds[label]), *figures(seconds, flops)) for seconds, flops, label in sorted(sums)[::-1]]
    print_table(("op", "steps", *columns), summary, numeric=("steps", *columns))
    say(f"\n{whole * 1e3:.3f} ms a run on {threads} threads, whose float32 peak is {peak / 1e9:.0f} GFLOP/s.")
    say("FLOPs are those of the direct method, so a Winograd convolution can pass 100%.")
    say("\n".join(str(run).splitlines()[-2:]))
