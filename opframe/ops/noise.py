"""Random numbers and Dropout. Each number is a hash of a seed, a key and its index."""

import math
from typing import Any

import numpy as np

from opframe.graph.nodes import Blob
from opframe.ops import built_in as ops
from opframe.ops.definitions import composition, reference
from opframe.schema.tensor import Array

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def _mix(z: Any) -> Any:
    """The finaliser of SplitMix64."""
    z = (z ^ z >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ z >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return z ^ z >> np.uint64(31)


@reference("RandomUniform")
def random_uniform(key: Array | None, *, shape: tuple[int, ...], seed: int) -> Any:
    seed_bits, key_bits = np.array([seed, 0 if key is None else key], np.int64).view(np.uint64)
    stream = _mix(_mix(seed_bits + _GOLDEN) + key_bits * _GOLDEN)
    bits = _mix(stream + np.arange(1, math.prod(shape) + 1, dtype=np.uint64) * _GOLDEN) >> np.uint64(40)
    return (bits * 2.0**-24).astype(np.float32).reshape(shape)


@reference("Dropout")
def dropout(X: Array, key: Array | None, *, ratio: float, seed: int) -> Any:
    return np.where(random_uniform(key, shape=X.shape, seed=seed) < ratio, 0, X / (1 - ratio))


@composition("Dropout")
def dropout_ops(X: Blob, key: Blob, *, ratio: float, seed: int) -> Any:
    return ops.Where(ops.RandomUniform(key, shape=X.shape, seed=seed) < ratio, 0, X * (1 / (1 - ratio)))
