"""The collective ops. They pass through host memory, so they work with an MPI that knows nothing of GPUs."""

from collections.abc import Callable
from typing import Any

import numpy as np

from opframe.runtime.call import Call, Launch
from opframe.runtime.ranks import Ranks, communicator
from opframe.runtime.registry import planner
from opframe.schema.tensor import Array

from . import compat, staging
from .compat import CudaArray


def _through_host(call: Call, collective: Callable[[Ranks, Any, Array], None]) -> Launch:
    def launch(X: CudaArray | None, Y: CudaArray) -> None:
        result = np.empty(Y.shape, Y.dtype)
        collective(communicator(call.attrs["comm"]), None if X is None else compat.download(X), result)
        staging.upload(Y, result)

    return launch


@planner("Allreduce", device="cuda")
def plan_allreduce(call: Call) -> Launch:
    return _through_host(call, Ranks.allreduce)


@planner("Broadcast", device="cuda")
def plan_broadcast(call: Call) -> Launch:
    return _through_host(call, lambda ranks, X, Y: ranks.broadcast(X, Y, call.attrs["root"]))


@planner("RankLike", device="cuda")
def plan_rank_like(call: Call) -> Launch:
    return _through_host(call, lambda ranks, _, Y: Y.fill(ranks.rank))
