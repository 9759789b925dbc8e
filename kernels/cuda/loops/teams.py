"""A team is the threads of a block that share one row. Its shape is an argument, so one kernel serves all sizes."""

from typing import NamedTuple

from ...loops.costs import Estimates, strides_of
from ..language import BUSY_BLOCKS, IN_FLIGHT, THREADS, Scalar, apply, barrier, index, loop, registers, shared, thread
from ..launch import DynamicIndex
from .kernels import GridKernel, is_serial

SHORTEST_SHARE = 4 * IN_FLIGHT  # of terms for a thread: fewer do not pay for combining the shares
_LEVELS = THREADS.bit_length() - 1


class Team(NamedTuple):
    """A team of `2**levels` threads, `2**shift` apart: either neighbours, or as far apart as the block allows.

    In a block of 8, teams of 2 neighbours are (0, 1), (2, 3) and so on; far apart they are (0, 4), (1, 5) and so on.
    """

    levels: Scalar
    shift: Scalar

    @staticmethod
    def of(size: int, is_adjacent: bool) -> "Team":
        levels = size.bit_length() - 1
        return Team(DynamicIndex(levels), DynamicIndex(0 if is_adjacent else _LEVELS - levels))

    def number(self) -> Scalar:
        """Return this team's number within its block."""
        return self.table_start(1)

    def table_start(self, room: Scalar) -> Scalar:
        """Return where this team's entries start in a table in which each team of the block has `room` of them.

        Teams of threads that are far apart interleave their entries, `2**shift` apart, so that accesses coalesce.
        """
        return (thread() & ((index(1) << self.shift) - 1)) + (thread() >> (self.shift + self.levels)) * room

    def rank(self) -> Scalar:
        """Return this thread's number within its team."""
        return (thread() >> self.shift) & ((index(1) << self.levels) - 1)

    def combined(self, op: str, value: Scalar) -> Scalar:
        """Combine the values of a team by `op`. Each thread of the block must call this, and gets its team's result."""
        partial, total = shared(f"partial_{value.dtype}", 2 * THREADS, value.dtype), registers([value])
        for level in loop(0, self.levels):
            half = (level & 1) * THREADS  # the other half may still be being read
            partial.store(half + thread(), total[0])
            barrier()
            total[0] = apply(op, total[0], partial.load(half + (thread() ^ (index(1) << (level + self.shift)))))
        for _ in loop(0, index(self.levels > 0)):  # once, if shared memory was used, since the next call overwrites it
            barrier()
        return total[0]


def _covering(count: int) -> int:
    """Round up to a power of 2, but not past the size of a block."""
    return min(1 << max(count - 1, 0).bit_length(), THREADS)


def team_for(kernel: GridKernel, estimate: Estimates, most_teams: int) -> tuple[int, bool]:
    """Choose a team's size, and whether its threads are neighbours. The tables of `most_teams` teams fit in memory."""
    outer, rows = frozenset(kernel.outer), estimate.points(kernel.outer)
    shared_out = [r.bound for r in kernel.reductions if r.free <= outer and not is_serial(r)]
    points = max(map(estimate.points, [*shared_out, *(nest.indices for nest in kernel.nests)]))
    if is_adjacent := _is_contiguous_in_a_row(kernel, estimate):
        size = _covering(points // IN_FLIGHT) if points >= SHORTEST_SHARE else 1
    else:
        across = min(_covering(rows), max(THREADS // 8, 2))  # a warp of neighbouring rows keeps the loads coalesced
        wanted = points if kernel.tables else points // SHORTEST_SHARE
        size = min(THREADS // across, _covering(wanted), _covering(BUSY_BLOCKS * THREADS // rows))
    # With few teams at a time, larger ones keep more of the card busy.
    return max(size, _covering(BUSY_BLOCKS * THREADS // 8 // most_teams) if most_teams < rows else 1), is_adjacent


def _is_contiguous_in_a_row(kernel: GridKernel, estimate: Estimates) -> bool:
    """Whether the largest access moves least along an index that a team's threads share out."""
    accesses = [load for load in kernel.loads if load.attr.array not in kernel.tables]
    largest = max(accesses, key=lambda load: (estimate.points(load.free), estimate.elements(load.attr.array)))
    strides = {term: abs(estimate(stride)) for term, stride in strides_of(largest).terms.items() if term.op == "Index"}
    moving = [term for term, stride in strides.items() if stride and estimate.extent(term) > 1]
    fastest = min(moving, key=strides.__getitem__, default=None)
    if fastest is None or (strides[fastest] > 1 and len(strides) < len(largest.args) - 1):
        # It moves least along a computed place, and neighbouring rows probably compute places that are close.
        return not kernel.outer
    return fastest not in kernel.outer and all(fastest is not nest.along for nest in kernel.nests)
