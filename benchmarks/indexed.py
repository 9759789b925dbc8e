"""Indexed rules beside the faster of PyTorch's eager mode and torch.compile, forward and with the backward pass.

Both sides allocate their results. opframe runs forward as an eager call, and with the backward pass as a compiled
net that gives the result and the gradient of every float input. Arguments name the ops to run; the default is all.

    --first-call    the time of a new rule's first call, with its gradient, in a process with no code for it
    --halide        the forward pass beside the better of two of Halide's autoschedulers (pip install halide)
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import further_rules
import numpy as np
import torch
from harness import machine, print_table

import opframe as of
from opframe import ops
from opframe.compiler.profiling import best_seconds

sys.path.append(os.environ.get("SHARED") or str(Path(__file__).parents[2] / "shared"))
import indexed_peers

THREADS = of.get_num_threads()
FAMILIES = {"The eight": indexed_peers.CASES, "Further ops": further_rules.CASES}
CASES = {op: case for family in FAMILIES.values() for op, case in family.items()}
UNROLLED = ("SelectiveScan", "GatedAverage")  # torch.compile spells out their 256 steps, which takes it many minutes


def with_backward(op, arrays, attrs):
    """A function of the seed that gives the result and the gradients."""
    net, feeds = of.Net(op), {f"x{k}": x for k, x in enumerate(arrays)}
    inputs = [net.input(name, x.shape, x.dtype) for name, x in feeds.items()]
    y = net.output("y", getattr(ops, op)(*inputs, **attrs))
    for k, gradient in enumerate(of.grad(y, [x for x in inputs if x.dtype.kind == "f"], seed=net.input("dy", y.shape))):
        net.output(f"dx{k}", gradient)
    run = of.compile(net)
    return lambda seed: list(run({**feeds, "dy": seed}).values())


def torch_backward(function, tensors, seed):
    y = function(*tensors)
    return [y, *torch.autograd.grad(y, [x for x in tensors if x.requires_grad], seed)]


def check(op, results, expected):
    """A sample within a rounding error of a pixel's edge has either slope, so a few gradients may differ."""
    for result, tensor in zip(results, expected, strict=True):
        wanted = tensor.detach().numpy()
        wrong = ~(np.abs(result - wanted) <= 1e-3 * np.abs(wanted).max())
        assert result.shape == wanted.shape and wrong.mean() <= 1e-4, f"{op} differs in {wrong.sum()} elements"


def against_torch(op):
    function, make, attrs = CASES[op]
    arrays, function = make(np.random.default_rng(0)), partial(function, **attrs)
    plain, tracked = (
        [torch.from_numpy(x).requires_grad_(on and x.dtype.kind == "f") for x in arrays] for on in (False, True)
    )
    peers = {"eager": function} | ({} if op in UNROLLED else {"compiled": torch.compile(function, dynamic=False)})
    forward, both = partial(getattr(ops, op), *arrays, **attrs), with_backward(op, arrays, attrs)
    seed = torch.randn(forward().shape, generator=torch.Generator().manual_seed(0))
    expected = torch_backward(function, tracked, seed)
    check(op, [forward(), *both(seed.numpy())], [expected[0], *expected])
    row = [op]
    for ours, theirs in (
        (forward, {name: partial(peer, *plain) for name, peer in peers.items()}),
        (
            partial(both, seed.numpy()),
            {name: partial(torch_backward, peer, tracked, seed) for name, peer in peers.items()},
        ),
    ):
        own, *others = best_seconds({"opframe": ours, **theirs}, rounds=5, burst_seconds=0.1).values()
        row += [own * 1e3, " / ".join(f"{seconds * 1e3:.1f}" for seconds in others), min(others) / own]
    torch.compiler.reset()
    return row


def against_halide(op):
    import halide_peer

    os.environ["HL_NUM_THREADS"] = str(THREADS)
    _, make, attrs = CASES[op]
    arrays = make(np.random.default_rng(0))
    contenders = {"opframe": partial(getattr(ops, op), *arrays, **attrs)}
    for name in halide_peer.AUTOSCHEDULERS:
        try:
            contenders[name] = halide_peer.compiled(op, arrays, attrs, name, THREADS)
        except halide_peer.hl.HalideError as error:
            print(f"{name} cannot schedule {op}: {str(error).strip()[:200]}", file=sys.stderr)
            continue
        check(op, [contenders[name]()], [torch.from_numpy(contenders["opframe"]())])
    own, *others = best_seconds(contenders, rounds=5, burst_seconds=0.1).values()
    return [op, own * 1e3, *((min(others) * 1e3, min(others) / own) if others else ("", ""))]


def time_first_call(op):
    """A built-in op runs first, so that what is timed is the rule and not the start of Numba and the thread pool."""
    _, make, attrs = CASES[op]
    arrays = make(np.random.default_rng(0))
    ops.Neg(np.zeros(1))
    start = time.perf_counter()
    with_backward(op, arrays, attrs)(getattr(ops, op)(*arrays, **attrs))
    print(time.perf_counter() - start)


def first_call(op):
    cache = tempfile.mkdtemp()
    command, environment = (
        [sys.executable, __file__, "--in-this-process", op],
        os.environ | {"OPFRAME_CACHE_DIR": cache},
    )
    seconds = [float(subprocess.check_output(command, env=environment)) for _ in range(2)]
    shutil.rmtree(cache)
    return [op, *seconds]


def report(title, header, measure, chosen, ratios):
    for family, cases in FAMILIES.items():
        if rows := [measure(op) for op in cases if op in chosen]:
            means = [
                geometric_mean(row[k] for row in rows if row[k]) if k in ratios else "" for k in range(1, len(header))
            ]
            print(f"\n### {family}: {title}\n")
            print_table(header, [*rows, ["geometric mean", *means]])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("ops", nargs="*", default=CASES)
    for flag in ("--first-call", "--halide", "--in-this-process"):
        parser.add_argument(flag, action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.in_this_process:
        return time_first_call(*options.ops)
    torch.set_num_threads(THREADS)
    print(f"## Indexed rules on {machine(THREADS)}")
    if options.first_call:
        report(
            "first call, with the gradient", ["op", "empty cache, s", "warm cache, s"], first_call, options.ops, (1, 2)
        )
    elif options.halide:
        report("forward", ["op", "opframe, ms", "Halide, ms", "speed-up"], against_halide, options.ops, (3,))
    else:
        columns = ["PyTorch, eager / compiled", "speed-up"]
        header = ["op", "forward, ms", *columns, "with backward, ms", *columns]
        report("against PyTorch", header, against_torch, options.ops, (3, 6))


if __name__ == "__main__":
    main()
