"""The models of exported.py beside ONNX Runtime, at sizes that people use and with their axes left dynamic."""

import argparse
from collections import Counter

import numpy as np
import onnxruntime
from exported import BUILT, EXPORTERS, PUBLISHED, Scale, exported
from harness import machine, print_table

import opframe as of
from opframe.compiler.profiling import best_seconds, profile

THREADS = of.get_num_threads()
USUAL = Scale(width=512, layers=4, heads=8, words=8000, batch=1, length=64)
SCALES = {
    "detr": USUAL._replace(width=128, layers=2, length=24),
    "detector": USUAL._replace(width=64),
    "lstm_tagger": USUAL._replace(width=256, layers=2),
}


def session_of(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = THREADS, 3
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(path, options)


def measure(name, exporter, shows_steps):
    path, (first, second) = exported(name, exporter, SCALES.get(name, USUAL))
    session, run = session_of(path), of.compile(of.load(path))
    works = {f"{name}, a prompt": first, f"{name}, a token": second} if "past.0" in first else {name: first}
    for label, feeds in works.items():
        for ours, theirs in zip(run(feeds).values(), session.run(None, feeds), strict=True):
            assert np.linalg.norm(ours - theirs) <= 1e-3 * np.linalg.norm(theirs), f"{label} gives other results"
        contenders = {"ours": lambda feeds=feeds: run(feeds), "theirs": lambda feeds=feeds: session.run(None, feeds)}
        ours, theirs = best_seconds(contenders, 5, 0.1).values()
        if shows_steps:
            show_steps(run, feeds)
        yield label, 1e3 * ours, 1e3 * theirs, theirs / ours, str(run).count("NumPy reference")


def show_steps(run, feeds):
    try:
        steps = profile(run, feeds)
    except of.GraphError:  # it has segments
        return print(run)
    seconds, counts = Counter(), Counter()
    for step in steps:
        seconds[step.label, step.shapes] += step.seconds
        counts[step.label, step.shapes] += 1
    for key, total in seconds.most_common(24):
        print(f"    {1e3 * total:7.3f} ms  {counts[key]:3} x {key[0][:70]}  {key[1]}")
    print(f"    {1e3 * seconds.total():7.3f} ms in {len(steps)} steps")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[*BUILT, *PUBLISHED], help=", ".join([*BUILT, *PUBLISHED]))
    parser.add_argument("--exporter", choices=EXPORTERS, default="torchscript")
    parser.add_argument("--steps", action="store_true", help="also print the slowest steps")
    arguments = parser.parse_args()
    print(f"## Exported models on {machine(THREADS)}\n")
    rows = (row for name in arguments.models for row in measure(name, arguments.exporter, arguments.steps))
    print_table(["model", "ms", "ONNX Runtime's ms", "speed-up", "steps on a reference"], rows)


if __name__ == "__main__":
    main()
