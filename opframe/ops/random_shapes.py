"""Random shapes for the `cases` functions, which give the battery calls of ops that have a Python shape rule."""

import math
from typing import Any

import numpy as np

RandomCall = tuple[list[Any], dict[str, Any]]  # the inputs, as shapes or arrays, and the attributes

_SIZES = ((1, 2, 3, 4, 5), (2, 3, 4, 5, 7), (0, 1, 2, 3, 4), (1, 2, 3, 8, 9, 17, 33, 65), (1, 3, 16, 37, 64, 131, 257))
_MOST_ELEMENTS = 150_000


def random_shape(rng: np.random.Generator, least_rank: int = 0, most_rank: int = 4) -> list[int]:
    """Draw a shape. Its sizes are all from one set: small ones, some with a 0, or some just past a vector's width."""
    sizes, rank = _SIZES[rng.integers(len(_SIZES))], rng.integers(least_rank, most_rank + 1)
    while math.prod(shape := rng.choice(sizes, rank).tolist()) > _MOST_ELEMENTS:
        continue
    return list(shape)


def random_axis(rng: np.random.Generator, shape: list[int]) -> int:
    return int(rng.integers(-len(shape), len(shape)))


def narrowed(rng: np.random.Generator, shape: list[int]) -> list[int]:
    """Draw a shape that broadcasts to this one."""
    first = rng.integers(len(shape) + 1) if rng.random() < 0.4 else 0
    return [1 if rng.random() < 0.35 else size for size in shape[first:]]
