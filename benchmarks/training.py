"""One training step of the small ShuffleNet, at batch 32, beside eager PyTorch: time, and peak memory."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from harness import machine, print_table

import opframe as of
from opframe.compiler.profiling import best_seconds

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import shufflenet

BATCH = 32
CONTENDERS = {
    "opframe": lambda net: of.compile(net),
    "PyTorch": lambda net: shufflenet.pytorch_step(net.params),
    "PyTorch, channels last": lambda net: shufflenet.pytorch_step(net.params, channels_last=True),
}


def megabytes(field):
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) / 1024


def added_memory(name):
    """How far steps at the full batch raise the peak of a process that has already done one on two images."""
    step = CONTENDERS[name](shufflenet.build())
    step(next(shufflenet.batches(2)))
    feeds = next(shufflenet.batches(BATCH))
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before = megabytes("VmRSS")
    for _ in range(3):
        step(feeds)
    return megabytes("VmHWM") - before


def main():
    torch.set_num_threads(of.get_num_threads())
    net, feeds = shufflenet.build(), next(shufflenet.batches(BATCH))
    steps = {name: make(net) for name, make in CONTENDERS.items()}
    for _ in range(2):
        losses = [float(step(feeds)["loss"]) for step in steps.values()]
        np.testing.assert_allclose(losses, losses[0], rtol=1e-3)
    seconds = best_seconds({name: lambda step=step: step(feeds) for name, step in steps.items()}, 5, 0.2)
    memory = {name: float(subprocess.check_output([sys.executable, __file__, name])) for name in steps}
    print(machine(of.get_num_threads()))
    print_table(
        ["", "Step, ms", "opframe is faster by", "Added peak memory, MB"],
        [(name, 1e3 * seconds[name], seconds[name] / seconds["opframe"], memory[name]) for name in steps],
    )


if __name__ == "__main__":
    print(added_memory(sys.argv[1])) if sys.argv[1:] else main()
