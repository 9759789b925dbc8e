"""Finding which accesses of a kernel can move several neighbouring elements at once."""

import math

from opframe.loops import places
from opframe.loops.nodes import Node

from ...loops.costs import Estimates
from ...loops.loads import stride_along
from .kernels import GridKernel

_MOST_LANES = 4


def vectors_of(kernel: GridKernel, estimate: Estimates, alignment: int) -> tuple[int, tuple[int, ...]]:
    """Return how many points along its fastest index a thread takes, and which of `kernel.loads` are vectors of those.

    The arrays are aligned to `alignment` bytes.
    """
    statements, fastest = kernel.nests[0].statements, kernel.outer[-1] if kernel.outer else None
    if fastest is None or any(statement.combine for statement in statements):
        return 1, ()
    runs = [load for load in kernel.loads if stride_along(load, fastest) == 1 and fastest not in load.args[0].free]
    if not all(statement.target in runs for statement in statements):
        return 1, ()
    widths = [max(alignment // load.dtype.itemsize, 1) for load in runs]
    lanes = math.gcd(_MOST_LANES, estimate(fastest.extent), *widths, *(_period(x, fastest, estimate) for x in runs))
    return lanes, tuple(map(kernel.loads.index, runs)) if lanes > 1 else ()


def _period(load: Node, fastest: Node, estimate: Estimates) -> int:
    """Return a number that divides the load's offset wherever the fastest index is 0."""
    start = places.Linear({}, load.attr.offset)
    for term, stride in zip(load.args[1:], load.attr.strides):
        start = start if term is fastest else start.plus(places.linear(term), stride)
    return math.gcd(*map(estimate, (start.offset, *start.terms.values())))
