"""What the framework itself costs: calls, import, the first result, and large nets."""

import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from harness import machine, print_table

import opframe as of
from opframe import ops
from opframe.compiler.profiling import best_seconds

FIRST_RESULT = (
    "import numpy as np; from opframe import ops; "
    "assert ops.ChannelShuffle(np.arange(6.0).reshape(1, 6, 1), group=2)[0, 1, 0] == 3"
)
IMPORT = "import time; t = time.perf_counter(); import opframe; print(time.perf_counter() - t)"


def python(code, **environment):
    start = time.perf_counter()
    done = subprocess.run([sys.executable, "-c", code], env=os.environ | environment, check=True, capture_output=True)
    return time.perf_counter() - start, done.stdout


def chain(count):
    net = of.Net()
    x = y = net.input("x", ("N", 4, 2))
    for index in range(count):
        y = ops.Add(y, x) if index % 2 else ops.ChannelShuffle(y, group=2)
    net.output("y", y)
    return net, x, y


def seconds_of(function):
    start = time.perf_counter()
    return function(), time.perf_counter() - start


def large_net(count):
    def build():
        net, x, y = chain(count)
        net.output("dx", of.grad(ops.ReduceSum(y), x))
        return net

    net, building = seconds_of(build)
    _, running = seconds_of(lambda: of.compile(net)({"x": np.ones((1, 4, 2), "float32")}))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "net.safetensors")
        _, saving = seconds_of(lambda: net.save(path))
        loaded, loading = seconds_of(lambda: of.load(path))
    assert len(loaded.ops) == len(net.ops)
    return [
        (f"{count:,} ops: build and differentiate", building, "s"),
        ("  then plan and run", running, "s"),
        ("  the process's peak memory so far", peak, "MB"),
        ("  save", saving, "s"),
        ("  load", loading, "s"),
    ]


def main():
    x = np.ones((1, 4, 2), "float32")
    out, run = np.empty_like(x), of.compile(chain(100)[0], optimize=False)
    assert run({"x": x})["y"][0, 0, 0] == 51
    calls = {
        "eager Relu": lambda: ops.Relu(x),
        "eager Transpose": lambda: ops.Transpose(x, axes=(0, 2, 1)),
        "eager ChannelShuffle, out=": lambda: ops.ChannelShuffle(x, group=2, out=out),
        "eager Im2Col": lambda: ops.Im2Col(x, kernel=2, pad=1),
        "eager Mul by a number": lambda: ops.Mul(x, 2),
        "eager Reshape": lambda: ops.Reshape(x, shape=(-1,)),
        "compiled net of 100 ops": lambda: run({"x": x}),
    }
    rows = [(name, 1e6 * seconds, "µs") for name, seconds in best_seconds(calls).items()]
    rows.append(("import opframe", min(float(python(IMPORT)[1]) for _ in range(5)), "s"))
    with tempfile.TemporaryDirectory() as cache:
        for state in ("empty", "warm"):
            rows.append((f"first result, {state} cache", python(FIRST_RESULT, OPFRAME_CACHE_DIR=cache)[0], "s"))
    for count in map(int, sys.argv[1:] or (10_000, 100_000)):
        rows += large_net(count)
    print(machine(of.get_num_threads()))
    print_table(["What", "Time", "Unit"], rows)


if __name__ == "__main__":
    main()
