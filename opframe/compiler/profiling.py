"""Timing: of contenders against each other, and of the steps of a plan."""

import math
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from opframe.compiler.compiled import Compiled
from opframe.errors import GraphError
from opframe.runtime.description import step_label
from opframe.runtime.plan import Plan
from opframe.schema.inference import flops
from opframe.schema.tensor import Array

# Long enough for one contender's spinning threads to go to sleep before the next is timed.
SETTLE_SECONDS = 0.025


def best_seconds(
    contenders: Mapping[str, Callable[[], object]], rounds: int = 3, burst_seconds: float = 0.03
) -> dict[str, float]:
    """Each contender's best time for one call. They take turns, so a noisy moment hits them alike."""
    for run in contenders.values():
        run()
    best = dict.fromkeys(contenders, math.inf)
    for _ in range(rounds):
        for name, run in contenders.items():
            time.sleep(SETTLE_SECONDS)
            deadline = time.perf_counter() + burst_seconds
            while (start := time.perf_counter()) < deadline:
                run()
                best[name] = min(best[name], time.perf_counter() - start)
    return best


class StepTime(NamedTuple):
    label: str
    output: str
    shapes: str
    seconds: float
    flops: int


def profile(compiled: Compiled, feeds: Mapping[str, Array], runs: int = 10) -> list[StepTime]:
    """Each step's best time on the CPU, with about a microsecond for the call. No update is applied.

    Steps are timed within whole runs, so that the caches are as they really are.
    """
    arrays = {name: np.array(array, order="C") for name, array in compiled._arrays(feeds).items()}
    plan = compiled._plan_for({name: array.shape for name, array in arrays.items()})
    if not isinstance(plan, Plan):
        raise GraphError("a net with control flow, or with sizes that depend on data, has no fixed steps to profile")
    best = [math.inf] * len(plan.launches)

    def timed(arrays: list[object]) -> None:
        calls = [(launch, [arrays[slot] for slot in slots]) for launch, slots in plan.launches]
        for index, (launch, own) in enumerate(calls):
            start = time.perf_counter()
            launch(*own)
            best[index] = min(best[index], time.perf_counter() - start)

    for _ in range(runs):
        plan.run([arrays[name] for name in plan.feed_names], runner=timed)
    return [
        StepTime(
            step_label(step),
            step.op.outputs[0].name,
            ", ".join(
                "x".join(map(str, tensor.shape))
                for tensor in step.op._typed.bound(plan.sizes).inputs[:2]
                if tensor and tensor.shape
            ),
            seconds,
            flops(step.op._schema, step.op._typed.bound(plan.sizes, exactly=True)) if step.role == "kernel" else 0,
        )
        for step, seconds in zip(plan.schedule.steps, best)
    ]
