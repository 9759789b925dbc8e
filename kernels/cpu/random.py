"""RandomUniform: each element is splitmix64's hash of its index, in a stream that the seed and key choose."""

import math

import numpy as np

from opframe.runtime.call import Call, Launch
from opframe.runtime.registry import planner
from opframe.schema.size import ceil_div

from .native import host
from .native.frontend import inlined
from .native.simd import convert, iota, splat, store, store_first
from .native.tasks import Buffer, Step, task
from .native.threads import Program
from .native.values import Pointer, Scalar, Vector

LANES = host.lanes(np.float32)
GOLDEN = np.uint64(0x9E3779B97F4A7C15)
FIRST_FACTOR: Scalar = np.uint64(0xBF58476D1CE4E5B9)
SECOND_FACTOR: Scalar = np.uint64(0x94D049BB133111EB)


@inlined
def _mix(z: Vector) -> Vector:
    """The finaliser of splitmix64."""
    z = (z ^ (z >> 30)) * FIRST_FACTOR
    z = (z ^ (z >> 27)) * SECOND_FACTOR
    return z ^ (z >> 31)


@task
def _uniform(begin: int, end: int, key: Pointer, y: Pointer, seed: int, size: int) -> None:
    stream = _mix(_mix(splat(seed, LANES) + GOLDEN) + splat(key[0], LANES) * GOLDEN)
    state = stream + (convert(iota(LANES), np.uint64) + (begin * LANES + 1)) * GOLDEN
    for start in range(begin * LANES, end * LANES, LANES):
        values = convert(convert(_mix(state) >> 40, np.int32), np.float32) * 2.0**-24
        if start + LANES <= size:
            store(y + start, values)
        else:
            store_first(y + start, size - start, values)
        state += splat(GOLDEN, LANES) * LANES


@planner("RandomUniform")
def plan_random_uniform(call: Call) -> Launch:
    size, seed = math.prod(call.outputs[0].shape), np.uint64(call.attrs["seed"] % 2**64)
    arguments = Buffer(0, np.uint64), Buffer(1, np.float32), seed, size
    return Program([Step(_uniform, ceil_div(size, LANES), *arguments, flops=24 * size)], call.threads)
