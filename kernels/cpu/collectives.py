"""The collective ops on the CPU, where MPI reads and writes the arrays without a copy."""

from opframe.runtime.call import Call, Launch
from opframe.runtime.ranks import communicator
from opframe.runtime.registry import planner


@planner("Allreduce", in_place=True)
def plan_allreduce(call: Call) -> Launch:
    name = call.attrs["comm"]
    return lambda X, Y: communicator(name).allreduce(X, Y)


@planner("Broadcast")
def plan_broadcast(call: Call) -> Launch:
    name, root = call.attrs["comm"], call.attrs["root"]
    return lambda X, Y: communicator(name).broadcast(X, Y, root)


@planner("RankLike")
def plan_rank_like(call: Call) -> Launch:
    name = call.attrs["comm"]
    return lambda like, Y: Y.fill(communicator(name).rank)
