"""The planner of every op that has a rule. It makes the steps that run a loop at the sizes of one call."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from opframe.loops import nodes, places
from opframe.loops.loop import BoundLoop, Loop, Sizes
from opframe.loops.nodes import Node
from opframe.runtime.call import Call, Launch
from opframe.runtime.registry import INDEXED, POINTWISE, planner
from opframe.schema.size import TYPICAL_SIZE, Dim, ceil_div, names_in, symbol
from opframe.schema.tensor import c_strides

from ...loops.checking import with_checks
from ...loops.costs import Estimates
from ...loops.stages import Stage, role_of
from ..language import BUSY_BLOCKS, IN_FLIGHT, MOST_BLOCKS, THREADS, blocks_for
from ..launch import WIDEST, ArraySlot, DynamicIndex, GridProgram, GridStep, IndexBound
from .kernels import GridKernel, is_serial
from .lowering import lowered
from .running import run_points, run_rows
from .scheduling import StageKernel, in_parts, moved_out, schedule
from .scopes import LoopArguments, any_divisor
from .teams import SHORTEST_SHARE, Team, team_for
from .vectors import vectors_of

SPARE_BYTES = 32 << 20  # that temporaries and tables may take however small the tensors are
_FEWEST_PARTS = 2  # that make it worth splitting a reduction among blocks
# Splitting a reduction that a whole row uses, as in Softmax, costs another pass over the row. So it must give more
# parts, and the card must be mostly idle without it.
_FEWEST_PARTS_OF_A_ROW, _MOST_BLOCKS_OF_ROWS = max(BUSY_BLOCKS // 256, 2), max(BUSY_BLOCKS // 16, 1)
_FEW_BLOCKS = max(BUSY_BLOCKS // 8, 2)
_LONGEST_UNROLLED = 100  # nodes


class _ScheduleKey(NamedTuple):
    """All that a schedule depends on."""

    loop: Loop
    wanted: tuple[int, ...]  # the positions of the outputs to compute
    strides: tuple[tuple[Node, tuple[Dim, ...]], ...]
    sizes: tuple[tuple[str, int], ...]  # those that it is tuned for; it is right for all others too

    def estimates(self, sizes: Sizes | None = None) -> Estimates:
        return Estimates(sizes or dict(self.sizes), [*filter(None, self.loop.inputs), *self.loop.outputs])


@functools.lru_cache(maxsize=1024)
def _scheduled(key: _ScheduleKey) -> list[StageKernel]:
    estimate = key.estimates()
    stages = lowered({k: key.loop.outputs[k] for k in key.wanted}, dict(key.strides), estimate)
    return [found for stage in stages for found in schedule(stage, estimate)]


def _bytes(array: Node, estimate: Estimates) -> int:
    return estimate.elements(array) * array.dtype.itemsize


def _least_memory(key: _ScheduleKey, estimate: Estimates) -> int:
    arrays = {array for _, kernel in _scheduled(key) for array in kernel.arrays}
    return sum(_bytes(array, estimate) for array in arrays if role_of(array) in ("temporary", "table"))


class _SizedKernel(NamedTuple):
    """A kernel with its team and its grid, at the sizes of one call."""

    kernel: GridKernel
    estimate: Estimates
    team_size: int = 1
    is_adjacent: bool = False
    blocks: int = 0

    @staticmethod
    def of(kernel: GridKernel, estimate: Estimates, room: int) -> "_SizedKernel":
        """Only as many blocks run as have `room` for their tables, and each then takes several turns."""
        if kernel.is_flat:
            return _SizedKernel(kernel, estimate)
        table_bytes = sum(_bytes(table, estimate) for table in kernel.tables)
        most_teams = max(room // table_bytes, 1) if table_bytes else MOST_BLOCKS * THREADS
        size, is_adjacent = team_for(kernel, estimate, most_teams)
        blocks = min(blocks_for(estimate.points(kernel.outer) * size), max(most_teams * size // THREADS, 1))
        return _SizedKernel(kernel, estimate, size, is_adjacent, min(blocks, MOST_BLOCKS))

    def table_starts(self) -> list[int]:
        """Return the offset in bytes of each table in the workspace, and then the size of the workspace."""
        teams, starts = self.blocks * THREADS // self.team_size, [0]
        for table in self.kernel.tables:
            starts.append(starts[-1] + ceil_div(teams * _bytes(table, self.estimate), WIDEST) * WIDEST)
        return starts


def _launches(key: _ScheduleKey, scheduled: StageKernel, estimate: Estimates, room: int) -> Iterator[_SizedKernel]:
    """Yield the launches of a stage, which is usually one.

    With too few rows to fill the card, reductions get kernels of their own, and long ones are split into parts.
    """
    stage, kernel = scheduled
    if any(estimate(index.extent) == 0 for index in stage.indices):
        return
    launch = _SizedKernel.of(kernel, estimate, room)
    reduction, parts = _worth_splitting(launch)
    if nested := _worth_moving(launch, key.estimates(estimate.sizes)):
        rest = _apart(key, stage, nested)
    elif reduction is None:
        yield launch
        return
    elif reduction.free == frozenset(stage.indices):
        name, terms = f"parts {len(estimate.sizes)}", estimate.points(reduction.bound)
        estimate = estimate.with_sizes({name: parts, f"terms of {name}": ceil_div(terms, parts)})
        first, rest = _split(key, scheduled, reduction, name)
        yield launch._replace(kernel=first, estimate=estimate, blocks=launch.blocks * parts)
    else:
        rest = _apart(key, stage, (reduction,))
    for found in rest:
        yield from _launches(key, found, estimate, room)


def _worth_splitting(launch: _SizedKernel) -> tuple[Node | None, int]:
    """Return a reduction that each row computes once and that is worth splitting, and its number of parts."""
    kernel, fewest = launch.kernel, _FEWEST_PARTS_OF_A_ROW if launch.kernel.nests[-1].indices else _FEWEST_PARTS
    if kernel.nests[-1].indices and launch.blocks > _MOST_BLOCKS_OF_ROWS:
        return None, 1
    once = set(kernel.outer).difference(*(reduction.bound for reduction in kernel.reductions))
    for reduction in () if kernel.tables else kernel.reductions:
        share = launch.estimate.points(reduction.bound) // launch.team_size
        parts = min(BUSY_BLOCKS // launch.blocks, share // SHORTEST_SHARE)
        if parts >= fewest and reduction.free <= once and not is_serial(reduction):
            return reduction, parts
    return None, 1


def _worth_moving(launch: _SizedKernel, estimate: Estimates) -> tuple[Node, ...]:
    """Return the reductions inside a row's loop that would have many more rows in a kernel of their own.

    A mean loss is one row, for example, but it loops over a sum for each sample.
    """
    kernel = launch.kernel
    if kernel.tables or launch.blocks >= _FEW_BLOCKS:
        return ()
    nested = [
        reduction
        for reduction in kernel.reductions
        if reduction.free > set(kernel.outer) and reduction.free != {*kernel.outer, *kernel.nests[-1].indices}
        if estimate.points(reduction.bound) >= SHORTEST_SHARE and estimate.is_small(reduction.free)
        if estimate.points(reduction.free.union(reduction.bound)) >= BUSY_BLOCKS * THREADS
    ]
    return tuple(reduction for reduction in nested if reduction.free == nested[-1].free)


@functools.lru_cache(maxsize=1024)
def _split(
    key: _ScheduleKey, scheduled: StageKernel, reduction: Node, name: str
) -> tuple[GridKernel, list[StageKernel]]:
    first, rest = in_parts(scheduled, reduction, name)
    return first, schedule(rest, _with_parts(key, rest))


@functools.lru_cache(maxsize=1024)
def _apart(key: _ScheduleKey, stage: Stage, reductions: tuple[Node, ...]) -> list[StageKernel]:
    estimate = _with_parts(key, stage)
    return [found for part in moved_out(stage, reductions, estimate) for found in schedule(part, estimate)]


def _with_parts(key: _ScheduleKey, stage: Stage) -> Estimates:
    """Return the key's estimates, with a typical size for each number of parts that splitting has added."""
    extents = [step.extent for step in nodes.walk(stage.roots) if step.op == "Index"]
    return key.estimates(dict.fromkeys(names_in(tuple(extents)), TYPICAL_SIZE) | dict(key.sizes))


def _index_bound(kernel: GridKernel, estimate: Estimates, largest_offset: int) -> int:
    """Return a bound on the kernel's offsets, counts and `index_values`."""
    groups = [kernel.outer, *(nest.indices for nest in kernel.nests), *(step.bound for step in kernel.reductions)]
    # Sums and products may wrap on the way, so only the values that something else uses must fit.
    wraps = {step for step in kernel.index_values if step.op in ("Add", "Sub", "Mul", "Neg")}
    used = {*kernel.roots, *(arg for step in kernel.steps if step not in wraps for arg in step.args)}
    ends = [end for value in used & wraps for end in places.bounds(value, estimate.sizes)]
    counts = [largest_offset, *map(estimate.points, groups), *map(estimate.elements, kernel.arrays)]
    return max(map(abs, [*counts, *ends, *map(estimate, kernel.dims)]))


def _step(launch: _SizedKernel, buffers: Sequence[ArraySlot], largest_offset: int, alignment: int) -> GridStep:
    kernel, estimate = launch.kernel, launch.estimate
    sizes = [DynamicIndex(nodes.size(estimate(dim)).number) for dim in kernel.sizes]
    divisors = [any_divisor(estimate(dim)) for dim in kernel.divisors]
    arguments = LoopArguments(buffers, sizes, divisors, [number.number for number in kernel.numbers])
    extents = [estimate(index.extent) for index in kernel.outer]
    lanes, vectors = vectors_of(kernel, estimate, alignment) if kernel.is_flat else (1, ())
    extents[-1:] = [extent // lanes for extent in extents[-1:]]
    count, bound = (
        math.prod(extents),
        IndexBound(_index_bound(kernel, estimate, max(largest_offset, launch.table_starts()[-1]))),
    )
    common = arguments, DynamicIndex(count), [*map(any_divisor, extents[1:])], bound
    if not kernel.is_flat:
        return GridStep(run_rows, launch.blocks, *common, Team.of(launch.team_size, launch.is_adjacent), kernel=kernel)
    reads = len(kernel.loads) - len(kernel.nests[0].statements)
    each = max(IN_FLIGHT // max(lanes // 2, 1) // max(reads, 1), 1) if len(kernel.steps) < _LONGEST_UNROLLED else 1
    return GridStep(
        run_points, blocks_for(count, each), *common, kernel=kernel, each=each, lanes=lanes, vectors=vectors
    )


def loop_steps(
    call: Call,
    bound: BoundLoop,
    inputs: Sequence[int],
    outputs: Mapping[int, int],
    strides: Sequence[tuple[int, ...]] = (),
) -> Callable[[int], list[GridStep]]:
    """Return a function from the arrays' alignment in bytes to the steps that run the loop.

    `inputs` are the slots of the loop's inputs, and `outputs` those of the outputs that are wanted, by position.
    `strides` are those of the inputs, if any is not contiguous.
    """
    sizes = dict(bound.known_sizes)
    typical, strided, largest_offset = dict.fromkeys(sizes, TYPICAL_SIZE), [], 0
    for array, tensor, given in zip(bound.loop.inputs, call.inputs, strides):
        if array and any(n > 1 and a != b for n, a, b in zip(tensor.shape, given, c_strides(tensor.shape))):
            names = [f"stride {axis} of {array.attr[0]}" for axis in range(len(given))]
            strided.append((array, tuple(1 if stride == 1 else symbol(name) for name, stride in zip(names, given))))
            sizes |= zip(names, given)
            typical |= {name: TYPICAL_SIZE ** (len(given) - axis) for axis, name in enumerate(names)}
            largest_offset = max(largest_offset, sum(n * abs(stride) for n, stride in zip(tensor.shape, given)))
    key = _ScheduleKey(bound.loop, tuple(outputs), tuple(strided), tuple(typical.items()))
    estimate = key.estimates(sizes)
    room = SPARE_BYTES + sum(_bytes(x, estimate) for x in (*bound.loop.inputs, *bound.loop.outputs) if x)
    # A temporary that is small at typical sizes, such as a value for each pair of points, may be huge at these.
    if _least_memory(key, estimate) > 4 * room:
        key = key._replace(sizes=tuple(sizes.items()))
    launches = [launch for scheduled in _scheduled(key) for launch in _launches(key, scheduled, estimate, room)]
    table_bytes = max((launch.table_starts()[-1] for launch in launches), default=0)
    scratch = call.workspace(table_bytes, np.uint8) if table_bytes else 0
    buffers: dict[Node, ArraySlot] = {}
    for launch in launches:
        for table, start in zip(launch.kernel.tables, launch.table_starts()):
            buffers[table] = ArraySlot(scratch, table.dtype, start // table.dtype.itemsize)
        for array in (array for array in launch.kernel.arrays if array not in buffers):
            if (role := role_of(array)) == "temporary":
                slot = call.workspace(launch.estimate.elements(array), array.dtype)
            else:
                slot = inputs[array.attr[0]] if role == "input" else outputs[array.attr[0].number]
            buffers[array] = ArraySlot(slot, array.dtype)
    return lambda alignment: [
        _step(launch, [buffers[array] for array in launch.kernel.arrays], largest_offset, alignment)
        for launch in launches
    ]


def loop_program(call: Call, bound: BoundLoop, strides: Sequence[tuple[int, ...]] = ()) -> GridProgram:
    """Plan a loop whose inputs and outputs are those of the call."""
    count = len(call.inputs)
    outputs = {k: count + k for k, tensor in enumerate(call.outputs) if tensor and tensor.size}
    return GridProgram(loop_steps(call, bound, range(count), outputs, strides))


@planner(POINTWISE, device="cuda", strides=True, in_place=True)
@planner(INDEXED, device="cuda", strides=True)
def plan_loop(call: Call) -> Launch | None:
    return with_checks(call, functools.partial(loop_program, strides=call.strides))
