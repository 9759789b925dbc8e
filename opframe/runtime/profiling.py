"""The time of each step of a plan, measured within whole runs so that the caches are as they really are."""

import math
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from opframe.runtime.compiled import Compiled
from opframe.runtime.description import step_label
from opframe.schema.inference import flops


class StepTime(NamedTuple):
    label: str
    output: str
    shapes: str
    seconds: float
    flops: int


def profile(compiled: Compiled, feeds: Mapping[str, Any], runs: int = 10) -> list[StepTime]:
    """Each step's best time on the CPU, with about a microsecond for the call. No update is applied."""
    arrays = {name: array.copy() for name, array in compiled._arrays(feeds).items()}
    plan = compiled._plan_for({name: array.shape for name, array in arrays.items()})
    best = [math.inf] * len(plan.launches)

    def timed(arrays: list[Any]) -> None:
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
                "x".join(map(str, tensor.shape)) for tensor in step.op._typed.inputs[:2] if tensor and tensor.shape
            ),
            seconds,
            flops(step.op._schema, step.op._typed) if step.role == "kernel" else 0,
        )
        for step, seconds in zip(plan.schedule.steps, best)
    ]
