"""Whole models beside ONNX Runtime with all of its optimisations, from an NCHW array in to an array out."""

import argparse
import os
import subprocess
import sys
import tempfile
import time

import numpy as np
import onnxruntime
from harness import machine, print_table
from models import MODELS, model_file, random_feeds

import opframe as of
from opframe.compiler.profiling import best_seconds

FIRST_RESULT = """
import sys, numpy as np, opframe as of
net = of.load(sys.argv[1])
of.compile(net)(dict(np.load(sys.argv[2])))
"""
WIN, LOSS = "#2a78b5", "#d1603d"


def measure(name, batch, rounds):
    path = model_file(name, batch)
    feeds = random_feeds(path, batch, 128)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = of.get_num_threads(), 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    # Its threads spin within a run, as ours do, and stop at its end so as not to slow the other contender.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session, run = onnxruntime.InferenceSession(path, options), of.compile(of.load(path))
    for ours, theirs in zip(run(feeds).values(), session.run(None, feeds), strict=True):
        assert np.linalg.norm(ours - theirs) <= 1e-3 * np.linalg.norm(theirs), f"{name} gives other results"
    seconds = best_seconds({"ours": lambda: run(feeds), "theirs": lambda: session.run(None, feeds)}, rounds, 0.12)
    layout = run._latest.layout
    ours, theirs = 1e3 * seconds["ours"], 1e3 * seconds["theirs"]
    return name, batch, ours, theirs, theirs / ours, layout.size / 2**20, layout.size / layout.most_alive


def first_results(name):
    path = model_file(name, 1)
    with tempfile.TemporaryDirectory() as folder:
        feeds = os.path.join(folder, "feeds.npz")
        np.savez(feeds, **random_feeds(path, 1, 128))
        environment = os.environ | {"OPFRAME_CACHE_DIR": os.path.join(folder, "cache")}
        for state in ("an empty", "a warm"):
            start = time.perf_counter()
            subprocess.run([sys.executable, "-c", FIRST_RESULT, path, feeds], env=environment, check=True)
            print(f"{name}: process start to the first result, with {state} cache: {time.perf_counter() - start:.1f} s")


def draw(rows, path):
    import matplotlib.pyplot as plt

    batches = sorted({row[1] for row in rows})
    names = [row[0] for row in sorted((row for row in rows if row[1] == batches[0]), key=lambda row: row[4])]
    figure, panels = plt.subplots(1, len(batches), figsize=(8, 0.3 * len(names) + 1.1), sharex=True, sharey=True)
    for panel, batch in zip(np.atleast_1d(panels), batches):
        ratios = [next(row[4] for row in rows if row[:2] == (name, batch)) for name in names]
        bars = panel.barh(names, np.subtract(ratios, 1), left=1, color=[WIN if r >= 1 else LOSS for r in ratios])
        panel.bar_label(bars, [f"{ratio:.2f}×" for ratio in ratios], padding=3, fontsize=9)
        panel.axvline(1, color="black", linewidth=0.8)
        panel.set(title=f"Batch {batch}", xlim=(min(r[4] for r in rows) - 0.45, max(r[4] for r in rows) + 0.45))
        panel.spines[["top", "right", "left"]].set_visible(False)
        panel.tick_params(left=False)
    figure.supxlabel(f"Speed as a multiple of ONNX Runtime's, float32; {machine(of.get_num_threads())}", fontsize=10)
    figure.tight_layout()
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS, help=", ".join(MODELS))
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--chart", help="write a picture of the ratios here")
    parser.add_argument("--first-result", action="store_true", help="time only the start of a new process")
    arguments = parser.parse_args()
    if arguments.first_result:
        for name in arguments.models:
            first_results(name)
        return
    print(f"{machine(of.get_num_threads())}; ONNX Runtime {onnxruntime.__version__}")
    rows = [measure(name, batch, arguments.rounds) for name in arguments.models for batch in arguments.batch]
    print_table(["Model", "Batch", "opframe, ms", "ONNX Runtime, ms", "Ratio", "Arena, MB", "Arena / most alive"], rows)
    if arguments.chart:
        draw(rows, arguments.chart)


if __name__ == "__main__":
    main()
