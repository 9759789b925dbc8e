"""`precision="bfloat16"`: its error, its speed and its weights beside float32, and OpenVINO if that is installed."""

import importlib.util
import sys

import numpy as np
from harness import machine, print_table
from models import model_file, random_feeds

import opframe as of
from opframe.compiler.profiling import best_seconds


def openvino_run(path):
    import openvino

    return openvino.compile_model(path, "CPU", {"INFERENCE_NUM_THREADS": of.get_num_threads()})


def measure(name):
    feeds = random_feeds(path := model_file(name, 1), 1, 128)
    runs = {precision: of.compile(of.load(path), precision=precision) for precision in ("float32", "bfloat16")}
    exact, rough = (next(iter(run(feeds).values())) for run in runs.values())
    error = np.linalg.norm(rough - exact) / np.linalg.norm(exact)
    assert error < 0.05, f"{name} gives other results"
    wide, narrow = (run._latest.template.constants.folded_bytes / 2**20 for run in runs.values())
    runs |= {"OpenVINO": openvino_run(path)} if importlib.util.find_spec("openvino") else {}
    seconds = best_seconds({key: lambda run=run: run(feeds) for key, run in runs.items()}, 5, 0.12)
    ours = seconds["bfloat16"]
    peer = seconds["OpenVINO"] / ours if "OpenVINO" in seconds else ""
    return name, f"{error:.1e}", 1e3 * ours, seconds["float32"] / ours, peer, narrow, wide


if __name__ == "__main__":
    print(machine(of.get_num_threads()))
    header = ["Model", "Relative error", "ms", "Against float32", "Against OpenVINO", "Packed MB", "in float32"]
    print_table(header, [measure(name) for name in sys.argv[1:] or ["resnet50", "minilm"]])
