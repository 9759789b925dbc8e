"""The collective ops, which span the processes (*ranks*) of an MPI job."""

import numpy as np

from opframe.ops.definitions import cases, reference
from opframe.ops.random_shapes import RandomCall
from opframe.runtime.ranks import communicator
from opframe.schema.tensor import Array


@reference("Allreduce")
def allreduce(X: Array, *, comm: str) -> Array:
    return np.sum(communicator(comm).gather(X), axis=0, dtype=X.dtype)


@reference("Broadcast")
def broadcast(X: Array, *, root: int, comm: str) -> Array:
    ranks = communicator(comm)
    ranks.check_root(root)
    return ranks.gather(X)[root].copy()


@reference("RankLike")
def rank_like(like: Array, *, comm: str) -> Array:
    return np.full(like.shape, communicator(comm).rank, like.dtype)


@cases("Allreduce")
@cases("Broadcast")
@cases("RankLike")
def on_any_number_of_ranks(rng: np.random.Generator) -> RandomCall:
    """Leave the attributes at their defaults, since only that root and that communicator are sure to exist."""
    return [tuple(rng.integers(1, 7, rng.integers(0, 4)).tolist())], {}
