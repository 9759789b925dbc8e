"""Holding the kernels of a rule to its interpreter, under guard pages."""

import contextlib
import random
from unittest import mock

import numpy as np
from launching import launch_planned

import opframe as of
from opframe.loops.gradients import Derivative, gradient_schema
from opframe.runtime.reference import run_interpreter
from opframe.runtime.selection import Request, select
from opframe.schema.inference import infer
from opframe_kernels.cpu.loops import blocks, layouts, nests, planning, scheduling


@contextlib.contextmanager
def any_schedule(seed):
    """Small calls are planned as if they were heavy, and noise in the costs lets every kind of schedule win."""
    noise, cycles, elapsed = random.Random(seed), nests.NestCostModel._cycles, scheduling.elapsed
    changes = {
        planning: {"_HEAVY_CYCLES": 0, "_is_quick_enough": lambda *_: False},
        blocks: {"_BLOCK_CYCLES": 20, "_LONG_RUN": 1, "_SHORTEST_FOLD": 2, "TABLE_BYTES": 512},
        layouts: {"_WORTH_MOVING": 0.5, "_WORTH_PADDING": 1},
        scheduling: {"_STEP_CYCLES": 1, "elapsed": lambda kernels: elapsed(kernels) * noise.lognormvariate(0, 1)},
        nests.NestCostModel: {"_cycles": lambda *args: cycles(*args) * noise.lognormvariate(0, 0.7)},
    }
    with contextlib.ExitStack() as stack:
        stack.callback(planning._tasks.cache_clear)
        for owner, values in changes.items():
            stack.enter_context(mock.patch.multiple(owner, **values))
        yield


def typed_call(schema, inputs, attrs):
    return infer(schema, [of.TensorType(x.shape, x.dtype) for x in inputs], attrs)


def interpreted(schema, inputs, attrs):
    return run_interpreter(schema, typed_call(schema, inputs, attrs), inputs)


def compiled(schema, inputs, attrs, threads=2):
    typed = typed_call(schema, inputs, attrs)
    planned = select(Request(schema, typed, "cpu", threads=threads))
    found = launch_planned(planned.launch, inputs, typed.outputs, planned.extras)
    return found if isinstance(found, list) else [found]


def backward(schema, inputs, attrs, rng):
    """The op that gives all the gradients of another, and its inputs."""
    outputs = typed_call(schema, inputs, attrs).outputs
    seeded, wanted = (tuple(k for k, x in enumerate(listed) if x.dtype.kind == "f") for listed in (outputs, inputs))
    given = [rng.standard_normal(outputs[k].shape).astype(outputs[k].dtype) for k in seeded]
    return gradient_schema(schema, Derivative(len(inputs), seeded, wanted)), [*inputs, *given]


def assert_like_the_interpreter(schema, inputs, attrs):
    found = compiled(schema, inputs, attrs)
    for ours, expected in zip(found, interpreted(schema, inputs, attrs), strict=True):
        assert (ours.shape, ours.dtype) == (expected.shape, expected.dtype)
        if ours.dtype.kind == "f":
            scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
            np.testing.assert_allclose(ours, expected, 0, scale * (2e-4 if ours.dtype == np.float32 else 1e-10))
        else:
            np.testing.assert_array_equal(ours, expected)
    for ours, alone in zip(found, compiled(schema, inputs, attrs, threads=1)):
        assert ours.tobytes() == alone.tobytes()
