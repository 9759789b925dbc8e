"""The steps that run a loop at the sizes of one call, and the planner of every op that has a rule."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from opframe.loops import nodes
from opframe.loops.loop import BoundLoop, Formula, Loop, Sizes
from opframe.loops.nodes import Node
from opframe.loops.rules import broadcast
from opframe.runtime.call import Call, Launch, Round, planning_round
from opframe.runtime.registry import INDEXED, POINTWISE, planner
from opframe.schema.size import symbol
from opframe.schema.tensor import DType

from ...loops.checking import with_checks
from ...loops.costs import Estimates
from ...loops.stages import clearing, copying, role_of, temporary
from ..native import host
from ..native.tasks import Buffer, Step
from ..native.threads import Program
from .blocks import blocking
from .compiling import KernelTask
from .scheduling import Scheduled, at_sizes, elapsed, schedule, stage_kernels

_TYPICAL_SIZE = 96  # what the usual schedule takes every symbolic size to be
# A result that no cache will keep is streamed past them, which saves reading it first.
STREAM_BYTES = max(host.L3_BYTES, 32 << 20)
_LONG_ROW = 512
_SPARE_BYTES = 16 << 20  # of temporaries, which are too few to matter
_FLOPS_A_CYCLE = 16  # a step counts its cost in the flops of a matrix product


# A call gets a schedule for its own sizes only past so many cycles, and if that is so many times as quick.
_HEAVY_CYCLES, _GAIN = 5e5, 1.4
_WORTH_A_STALL = 3e7  # cycles, past which that is so even for sizes that change from run to run
# Terms that are summed in float32 at a time. A built-in reduction waits for memory anyway, and a rule may not.
_TERMS, _TERMS_OF_A_RULE = 8, 256

_SizeItems = tuple[tuple[str, int], ...]


class _Task(NamedTuple):
    scheduled: Scheduled
    task: KernelTask
    work: dict[frozenset[Node], float]  # cycles for each point of some indices

    @staticmethod
    def of(scheduled: Scheduled, estimate: Estimates, streams: bool = False, is_users_rule: bool = False) -> "_Task":
        targets = [statement.target.attr.array for nest in scheduled.kernel.nests for statement in nest.statements]
        streamed = frozenset(array for array in targets if streams and role_of(array) == "output")
        task = KernelTask(scheduled.kernel, streamed, _TERMS_OF_A_RULE if is_users_rule else _TERMS)
        work = estimate.work_by_indices(task.roots)
        scale = scheduled.cycles / sum(cost * estimate.points(indices) for indices, cost in work.items())
        return _Task(scheduled, task, {indices: cost * scale for indices, cost in work.items()})

    def cycles(self, estimate: Estimates) -> float:
        return sum(cost * estimate.points(indices) for indices, cost in self.work.items())


class _Job(NamedTuple):
    loop: Loop
    wanted: tuple[int, ...]  # the positions of the outputs to compute
    is_users_rule: bool

    def estimates(self, sizes: Sizes | _SizeItems) -> Estimates:
        return Estimates(dict(sizes), [*filter(None, self.loop.inputs), *self.loop.outputs])


@functools.lru_cache(maxsize=1024)
def _tasks(job: _Job, sizes: _SizeItems, streams: bool) -> list[_Task]:
    estimate = job.estimates(sizes)
    kernels = schedule({position: job.loop.outputs[position] for position in job.wanted}, estimate)
    return [_Task.of(kernel, estimate, streams, job.is_users_rule) for kernel in kernels]


def _usual_sizes(job: _Job, sizes: Sizes) -> _SizeItems:
    """A user's rule can take a second to compile. opframe's own loops are short, and have versions for short rows."""
    tensors = () if job.is_users_rule else (*job.loop.inputs, *job.loop.outputs)
    rows = [tensor.shape[-1] for tensor in tensors if tensor and len(tensor.shape) > 1]
    return tuple(
        (name, (size if size <= 4 else 8 if size <= 8 else 16) if name in rows and size <= 16 else _TYPICAL_SIZE)
        for name, size in sizes.items()
    )


def _rounded(size: int) -> int:
    """To one of 1 to 16, 24, 32, 48, 64, 96 and so on, so that a few schedules serve all sizes."""
    unit = 1 << max(size.bit_length() - 2, 0)
    return size if size <= 16 else (size + unit // 2) // unit * unit


def _temporary_bytes(tasks: Sequence[_Task], estimate: Estimates) -> int:
    arrays = {array for task in tasks for array in task.task.arrays if role_of(array) == "temporary"}
    kernels = [task.scheduled.kernel for task in tasks if task.scheduled.kernel.tables]
    tables = max((blocking(kernel, estimate, 0).table_bytes for kernel in kernels), default=0)
    return sum(estimate.elements(array) * array.dtype.itemsize for array in arrays) + tables


@functools.lru_cache(maxsize=1024)
def _is_quick_enough(job: _Job, usual: _SizeItems, rounded: _SizeItems) -> bool:
    estimate = job.estimates(rounded)
    theirs = elapsed([at_sizes(task.scheduled.kernel, estimate) for task in _tasks(job, usual, False)])
    return theirs <= _GAIN * elapsed([task.scheduled for task in _tasks(job, rounded, False)])


def _choose(job: _Job, estimate: Estimates, may_stream: bool = True) -> list[_Task]:
    """The choice depends on the sizes alone, and so do the bits of the result."""
    usual = _usual_sizes(job, estimate.sizes)
    tasks = _tasks(job, usual, False)
    if sum(task.cycles(estimate) for task in tasks) < _HEAVY_CYCLES:
        return tasks
    rounded = tuple((name, _rounded(size)) for name, size in estimate.sizes.items())
    is_lean = _temporary_bytes(tasks, estimate) <= _SPARE_BYTES + 8 * estimate.most_elements
    largest = max(estimate.elements(job.loop.outputs[k]) * job.loop.outputs[k].dtype.itemsize for k in job.wanted)
    sizes = usual if is_lean and _is_quick_enough(job, usual, rounded) else rounded
    # Streaming a part of a cache line is slow, and short rows have many such ends.
    rows = [task.scheduled.kernel.nests[-1].vector for task in _tasks(job, sizes, False)]
    has_long_rows = all(row and estimate.extent(row) >= _LONG_ROW for row in rows)
    return _tasks(job, sizes, may_stream and largest >= STREAM_BYTES and has_long_rows and not job.is_users_rule)


@functools.lru_cache(maxsize=1024)
def _settled(job: _Job, sizes: _SizeItems) -> list[_Task]:
    return _choose(job, job.estimates(sizes), may_stream=False)


def _tasks_for(job: _Job, estimate: Estimates, varying: frozenset[str]) -> list[_Task]:
    """Sizes that change from run to run count as typical ones, so that a new shape needs no new code."""
    if varying:
        tasks = _settled(
            job, tuple([(k, _TYPICAL_SIZE if k in varying else size) for k, size in estimate.sizes.items()])
        )
        if sum([task.cycles(estimate) for task in tasks]) < _WORTH_A_STALL:
            return tasks
    return _choose(job, estimate)


@functools.cache
def _joining_tasks(dtype: DType, combine: str) -> tuple[list[_Task], list[Node]]:
    """What clears the parts' copies of an array, and what adds them to it. Both take those two arrays."""
    part, element = nodes.index(symbol("parts")), nodes.index(symbol("elements"))
    copies, target = temporary([part.extent, element.extent], dtype), temporary([element.extent], dtype)
    joined = nodes.reduce(combine, nodes.read(copies, [part, element]), [part], in_order=True)
    total = nodes.apply(combine, nodes.read(target, [element]), joined)
    estimate = Estimates({"parts": 4, "elements": 4096})
    stages = [clearing(copies, combine), copying(target, nodes.build(total, [(element,)]))]
    tasks = [_Task.of(kernel, estimate) for stage in stages for kernel in stage_kernels(stage, estimate)]
    return tasks, [copies, target]


class _Steps:
    def __init__(self, call: Call, inputs: Sequence[int], outputs: Mapping[int, int]) -> None:
        self.call, self.inputs, self.outputs = call, inputs, outputs
        self.temporaries: dict[Node, int] = {}
        self.scratch: tuple[int, int] = 0, 0  # the slot of the tables, and the bytes that each thread has there

    def _slot(self, array: Node, estimate: Estimates) -> int:
        if (role := role_of(array)) != "temporary":
            return self.inputs[array.attr[0]] if role == "input" else self.outputs[array.attr[0].number]
        if array not in self.temporaries:
            self.temporaries[array] = self.call.workspace(estimate.elements(array), array.dtype)
        return self.temporaries[array]

    def _tables(self, arrays: Sequence[Node], estimate: Estimates) -> dict[Node, Buffer]:
        # An odd number of cache lines, so that equal tables fall in different sets of the caches.
        rooms = [(-(-estimate.elements(a) * a.dtype.itemsize // host.CACHE_LINE) | 1) * host.CACHE_LINE for a in arrays]
        if sum(rooms) > self.scratch[1]:
            self.scratch = self.call.workspace((self.call.threads, sum(rooms)), np.uint8), sum(rooms)
        slot, per_thread = self.scratch
        return {array: Buffer(slot, np.uint8, sum(rooms[:k]), per_thread) for k, array in enumerate(arrays)}

    def of(self, planned: _Task, estimate: Estimates, given: Mapping[Node, Buffer] = {}) -> list[Step]:
        kernel, task, cycles = planned.scheduled.kernel, planned.task, planned.cycles(estimate)
        if any(estimate(index.extent) == 0 for index in kernel.indices):
            return []
        blocks = blocking(kernel, estimate, cycles)
        if kernel.tables:
            estimate = estimate.with_sizes(blocks.sizes(kernel))
        buffers = {**self._tables([array for array in task.arrays if role_of(array) == "table"], estimate), **given}
        buffers |= {a: Buffer(self._slot(a, estimate), a.dtype) for a in task.arrays if a not in buffers}
        before, after, part_bytes = [], [], dict.fromkeys(kernel.accumulated, 0)
        for array, combine in kernel.accumulated.items() if blocks.parts > 1 else ():
            (clear, join), names = _joining_tasks(array.dtype, combine)
            elements = math.prod(map(estimate, array.shape))
            sizes = Estimates({"parts": blocks.parts, "elements": elements})
            copies = Buffer(self.call.workspace((blocks.parts, elements), array.dtype), array.dtype)
            before += self.of(clear, sizes, {names[0]: copies})
            after += self.of(join, sizes, dict(zip(names, (copies, buffers[array]))))
            buffers[array], part_bytes[array] = copies, elements * array.dtype.itemsize
        words = task.words(blocks, estimate, part_bytes)
        step = Step(
            task, blocks.items, *(buffers[array] for array in task.arrays), *words, flops=cycles * _FLOPS_A_CYCLE
        )
        return [*before, step, *after]


def loop_steps(
    call: Call, bound: BoundLoop, inputs: Sequence[int], outputs: Mapping[int, int], is_users_rule: bool = False
) -> list[Step]:
    """`inputs` are the slots of the loop's inputs, and `outputs` those of the outputs that are wanted, by position."""
    job = _Job(bound.loop, tuple(outputs), is_users_rule)
    estimate, steps = job.estimates(bound.known_sizes), _Steps(call, inputs, outputs)
    tasks = _tasks_for(job, estimate, call._varying)
    # These are needed at larger sizes, where the compiler should not be.
    for task in tasks if planning_round.get() is not Round.LATER else ():
        task.task.address(())
        for array, combine in task.scheduled.kernel.accumulated.items():
            for helper in _joining_tasks(array.dtype, combine)[0]:
                helper.task.address(())
    return [step for task in tasks for step in steps.of(task, estimate)]


class Operand(NamedTuple):
    """One of a launch's arrays, under any shape."""

    slot: int
    shape: tuple[int, ...]


def formula_steps(call: Call, formula: Formula, operands: Sequence[Operand], slot: int) -> list[Step]:
    """Fill the array at `slot` from operands that broadcast. It may be the very memory of one of its shape."""
    return loop_steps(call, broadcast(formula, [x.shape for x in operands]), [x.slot for x in operands], {0: slot})


@planner(POINTWISE, device="cpu", in_place=True)
@planner(INDEXED, device="cpu")
def plan_loop(call: Call) -> Launch | None:
    def program(own: Call, bound: BoundLoop) -> Launch:
        count = len(own.inputs)
        outputs = {k: count + k for k, tensor in enumerate(own.outputs) if tensor and tensor.size}
        return Program(loop_steps(own, bound, range(count), outputs, call._is_users_rule), own.threads)

    return with_checks(call, program)
