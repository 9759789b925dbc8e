"""Random numbers and Dropout. Each number is a hash of a seed, a key and its index."""

import math

import numpy as np

from opframe.graph.nodes import Blob
from opframe.loops.tensors import Tensor, indices
from opframe.loops.values import Value, as_node
from opframe.ops import built_in as ops
from opframe.ops.definitions import composition, indexed, reference
from opframe.schema.tensor import Array

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def _mix(z: Array) -> Array:
    """Scramble 64 bits with the finaliser of SplitMix64."""
    z = (z ^ z >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ z >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return z ^ z >> np.uint64(31)


@reference("RandomUniform")
def random_uniform(key: Array | None, *, shape: tuple[int, ...], seed: int) -> Array:
    seed_bits, key_bits = np.array([seed, 0 if key is None else key], np.int64).view(np.uint64)
    stream = _mix(_mix(seed_bits + _GOLDEN) + key_bits * _GOLDEN)
    bits = _mix(stream + np.arange(1, math.prod(shape) + 1, dtype=np.uint64) * _GOLDEN) >> np.uint64(40)
    return (bits * 2.0**-24).astype(np.float32).reshape(shape)


def _traced_mix(z: Value) -> Value:
    """Do what `_mix` does in an indexed rule, with a division for each shift."""
    for bits, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        z = (z ^ z // 2**bits) * factor
    return z


@indexed("RandomUniform")
def random_uniform_rule(key: Tensor | None, *, shape: tuple[int | Value, ...], seed: int) -> Tensor:
    at, number = indices(*shape), Value(as_node(0))
    for index, size in zip(at, shape):
        number = number * size + index
    start = _traced_mix(Value(as_node(seed % 2**64, np.dtype(np.uint64))) + _GOLDEN)
    stream = _traced_mix(start if key is None else start + key[()].astype(np.uint64) * _GOLDEN)
    bits = _traced_mix(stream + (number + 1).astype(np.uint64) * _GOLDEN) // 2**40
    return (bits.astype(np.int32).astype(np.float32) * 2.0**-24).tensor(*at)


@reference("Dropout")
def dropout(X: Array, key: Array | None, *, ratio: float, seed: int) -> Array:
    return np.where(random_uniform(key, shape=X.shape, seed=seed) < ratio, 0, X / (1 - ratio))


@composition("Dropout")
def dropout_ops(X: Blob, key: Blob, *, ratio: float, seed: int) -> Blob:
    return ops.Where(ops.RandomUniform(key, shape=X.shape, seed=seed) < ratio, 0, X * (1 / (1 - ratio)))
