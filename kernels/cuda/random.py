"""RandomUniform: each element is splitmix64's hash of its index."""

from typing import Any

import numpy as np

from opframe.runtime.call import Call
from opframe.runtime.registry import planner

from .language import blocks_for, constant, convert, items
from .launch import Buffer, Program, Step

_GOLDEN = 0x9E3779B97F4A7C15


def _mix(z: Any) -> Any:
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB
    return z ^ (z >> 31)


def _uniform(key: Any, y: Any, size: Any, seed: Any) -> None:
    word = constant(0, np.uint64) if key is None else key.load(0)
    stream = _mix(_mix(seed + _GOLDEN) + word * _GOLDEN)
    for item in items(size):
        hashed = _mix(stream + convert(item + 1, np.uint64) * _GOLDEN)
        y.store(item, convert(convert(hashed >> 40, np.int32), np.float32) * 2.0**-24)


@planner("RandomUniform", device="cuda")
def plan_random_uniform(call: Call) -> Program:
    (y,), key = call.outputs, call.inputs[0] and Buffer(0, np.dtype(np.uint64))
    seed = np.uint64(call.attrs["seed"] % 2**64)
    return Program([Step(_uniform, blocks_for(y.size), key, Buffer(1, y.dtype), y.size, seed)])
