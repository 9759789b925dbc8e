"""The steps that run a loop at the sizes of one call, and the planner of every op that has a rule."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from opframe.errors import ShapeError
from opframe.loops import nodes
from opframe.loops.loop import BoundLoop, Formula, Loop, Sizes
from opframe.loops.nodes import Node
from opframe.loops.rules import broadcast
from opframe.runtime.call import Call, Launch, Round, planning_round, size_class
from opframe.runtime.registry import INDEXED, POINTWISE, planner
from opframe.schema.size import TYPICAL_SIZE, Dim, Size, ceil_div, substitute, symbol
from opframe.schema.tensor import LARGEST_SIZE, DType

from ...loops.checking import with_checks
from ...loops.costs import Estimates
from ...loops.stages import clearing, copying, role_of, temporary
from ..native import host
from ..native.tasks import Buffer, Step
from ..native.threads import Program
from .blocks import blocking
from .compiling import KernelTask
from .scheduling import Scheduled, at_sizes, elapsed, schedule, stage_kernels

# A result that no cache will keep is streamed past them, which saves reading it first.
STREAM_BYTES = max(host.L3_BYTES, 32 << 20)
_LONG_ROW = 512
_SPARE_BYTES = 16 << 20  # temporaries of this size are allowed however small the tensors are
_FLOPS_A_CYCLE = 16  # a step counts its cost in the flops of a matrix product


# A call gets a schedule for its own sizes only past so many cycles, and if that is so many times as quick.
_HEAVY_CYCLES, _GAIN = 5e5, 1.4
_WORTH_A_STALL = 3e7  # past so many cycles, even sizes that change from run to run are worth compiling for
# So many terms are summed in float32 before they move to a float64 total. A built-in reduction waits for memory, so
# it can afford to do that often.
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

    def estimates(self, sizes: Sizes | _SizeItems, true_sizes: Mapping[str, Dim] | None = None) -> Estimates:
        return Estimates(dict(sizes), [*filter(None, self.loop.inputs), *self.loop.outputs], true_sizes)


@functools.lru_cache(maxsize=1024)
def _tasks(job: _Job, sizes: _SizeItems, streams: bool) -> list[_Task]:
    estimate = job.estimates(sizes)
    kernels = schedule({position: job.loop.outputs[position] for position in job.wanted}, estimate)
    return [_Task.of(kernel, estimate, streams, job.is_users_rule) for kernel in kernels]


def _usual_sizes(job: _Job, sizes: Sizes) -> _SizeItems:
    """The sizes that the first schedule is tuned for, which are typical ones.

    Only opframe's own loops get versions for short rows. They compile quickly, and a user's rule can take a second.
    """
    tensors = () if job.is_users_rule else (*job.loop.inputs, *job.loop.outputs)
    rows = [tensor.shape[-1] for tensor in tensors if tensor and len(tensor.shape) > 1]
    return tuple(
        (name, (size if size <= 4 else 8 if size <= 8 else 16) if name in rows and size <= 16 else TYPICAL_SIZE)
        for name, size in sizes.items()
    )


def _rounded(size: int) -> int:
    """Round to one of 1 to 16, 24, 32, 48, 64, 96 and so on, so that a few schedules serve all sizes."""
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
    """Take the schedule for typical sizes, unless one for these sizes is much quicker or leaner.

    The choice depends on the sizes alone, and so the bits of the result do too.
    """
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


def _settled_tasks(job: _Job, estimate: Estimates, in_net: Mapping[str, Dim]) -> list[_Task] | None:
    """Sizes that change from run to run count as typical ones, so that a new shape needs no new code."""
    typical = [(k, TYPICAL_SIZE if isinstance(in_net.get(k), Size) else size) for k, size in estimate.sizes.items()]
    tasks = _settled(job, tuple(typical))
    return tasks if sum([task.cycles(estimate) for task in tasks]) < _WORTH_A_STALL else None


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
        self.limits: dict[Dim, int] = {}  # the most that some true sizes may be, for the steps to serve them

    def _note_limits(self, dims: Iterable[Dim], estimate: Estimates) -> None:
        for dim in dims if estimate.true_sizes else ():
            true = estimate.true(dim)
            self.limits[true] = min(estimate(dim), self.limits.get(true, LARGEST_SIZE))

    def _slot(self, array: Node, estimate: Estimates) -> int:
        if (role := role_of(array)) != "temporary":
            return self.inputs[array.attr[0]] if role == "input" else self.outputs[array.attr[0].number]
        if array not in self.temporaries:
            self.temporaries[array] = self.call.workspace(estimate.elements(array), array.dtype)
        return self.temporaries[array]

    def _tables(self, arrays: Sequence[Node], estimate: Estimates) -> dict[Node, Buffer]:
        # An odd number of cache lines, so that equal tables fall in different sets of the caches.
        rooms = [
            (ceil_div(estimate.elements(a) * a.dtype.itemsize, host.CACHE_LINE) | 1) * host.CACHE_LINE for a in arrays
        ]
        if sum(rooms) > self.scratch[1]:
            self.scratch = self.call.workspace((self.call.threads, sum(rooms)), np.uint8), sum(rooms)
        slot, per_thread = self.scratch
        return {array: Buffer(slot, np.uint8, sum(rooms[:k]), per_thread) for k, array in enumerate(arrays)}

    def of(self, planned: _Task, estimate: Estimates, given: Mapping[Node, Buffer] = {}) -> list[Step]:
        kernel, task, cycles = planned.scheduled.kernel, planned.task, planned.cycles(estimate)
        self._note_limits([index.extent for index in kernel.indices], estimate)
        if any(estimate(index.extent) == 0 for index in kernel.indices):
            return []
        blocks = blocking(kernel, estimate, cycles)
        if kernel.tables:
            estimate = estimate.with_sizes(blocks.sizes(kernel))
        buffers = {**self._tables([array for array in task.arrays if role_of(array) == "table"], estimate), **given}
        buffers |= {a: Buffer(self._slot(a, estimate), a.dtype) for a in task.arrays if a not in buffers}
        self._note_limits([dim for array in task.arrays for dim in array.shape], estimate)
        part_bytes: dict[Node, Dim] = dict.fromkeys(kernel.accumulated, 0)
        before, after = [], []
        for array, combine in kernel.accumulated.items() if blocks.parts > 1 else ():
            (clear, join), names = _joining_tasks(array.dtype, combine)
            elements, true = math.prod(map(estimate, array.shape)), math.prod(map(estimate.true, array.shape))
            sizes = Estimates(
                {"parts": blocks.parts, "elements": elements}, (), {"parts": blocks.parts, "elements": true}
            )
            copies = Buffer(self.call.workspace((blocks.parts, elements), array.dtype), array.dtype)
            before += self.of(clear, sizes, {names[0]: copies})
            after += self.of(join, sizes, dict(zip(names, (copies, buffers[array]))))
            buffers[array], part_bytes[array] = copies, true * array.dtype.itemsize
        counts = {index: ceil_div(estimate.true(index.extent), block) for index, block in blocks.blocks.items()}
        items = blocks.parts * math.prod(count for index, count in counts.items() if index not in kernel.shared)
        arguments = [*(buffers[array] for array in task.arrays), *task.words(blocks, counts, estimate.true, part_bytes)]
        step = Step(task, items, *arguments, flops=cycles * _FLOPS_A_CYCLE, typical_count=blocks.items)
        return [*before, step, *after]

    def of_all(self, tasks: Sequence[_Task], estimate: Estimates) -> list[Step]:
        # These are needed at larger sizes, where the compiler should not be.
        for task in tasks if planning_round.get() is not Round.LATER else ():
            task.task.address(())
            for array, combine in task.scheduled.kernel.accumulated.items():
                for helper in _joining_tasks(array.dtype, combine)[0]:
                    helper.task.address(())
        return [step for task in tasks for step in self.of(task, estimate)]


def loop_steps(
    call: Call, bound: BoundLoop, inputs: Sequence[int], outputs: Mapping[int, int], is_users_rule: bool = False
) -> list[Step]:
    """`inputs` are the slots of the loop's inputs, and `outputs` those of the outputs that are wanted, by position."""
    job = _Job(bound.loop, tuple(outputs), is_users_rule)
    estimate = job.estimates(bound.known_sizes)
    tasks = (call._loop_sizes and _settled_tasks(job, estimate, call._loop_sizes)) or _choose(job, estimate)
    return _Steps(call, inputs, outputs).of_all(tasks, estimate)


def _for_class(call: Call, outputs: Mapping[int, int]) -> Launch | None:
    """Plan once for the call's whole class of sizes, if that is possible.

    Blocks and scratch are made for the largest sizes of the class, and the steps take the true sizes as arguments.
    """
    (loop, own), in_net = call._loop, call._loop_sizes
    if not in_net or in_net.keys() != own.keys():
        return None
    job, trial = _Job(loop, tuple(outputs), call._is_users_rule), dataclasses.replace(call, _extras=[])
    largest = {
        k: size_class(size) if isinstance(in_net[k], Size) else size for k, size in call._loop.known_sizes.items()
    }
    estimate, steps = job.estimates(largest, in_net), _Steps(trial, range(len(call.inputs)), outputs)
    if not (tasks := _settled_tasks(job, estimate, in_net)):
        return None
    try:
        program = Program(steps.of_all(tasks, estimate), call.threads)
    except ShapeError:  # an expression has grown too long
        return None
    limits = [(dim, most) for dim, most in steps.limits.items() if isinstance(dim, Size) or dim != most]

    def at(sizes: Sizes) -> Launch | None:
        try:
            loop.check_sizes(known := dict(zip(in_net, substitute(tuple(in_net.values()), sizes))))
            fits = all([0 < substitute(dim, sizes) <= most for dim, most in limits]) and not loop.open_checks(known)
        except ShapeError:  # planning for these very sizes reports it
            return None
        return program.at(sizes) if fits else None

    if at(call._sizes) is None:
        return None
    call._extras += trial._extras
    return call._serving_class(at)


class LoopOperand(NamedTuple):
    """One of a launch's arrays, under any shape."""

    slot: int
    shape: tuple[int, ...]


def formula_steps(call: Call, formula: Formula, operands: Sequence[LoopOperand], slot: int) -> list[Step]:
    """Fill the array at `slot` from operands that broadcast. It may be the very memory of one of its shape."""
    return loop_steps(call, broadcast(formula, [x.shape for x in operands]), [x.slot for x in operands], {0: slot})


@planner(POINTWISE, device="cpu", in_place=True)
@planner(INDEXED, device="cpu")
def plan_loop(call: Call) -> Launch | None:
    def program(own: Call, bound: BoundLoop) -> Launch:
        count = len(own.inputs)
        outputs = {k: count + k for k, tensor in enumerate(own.outputs) if tensor and tensor.size}
        if own is call and (launch := _for_class(call, outputs)):
            return launch
        return Program(loop_steps(own, bound, range(count), outputs, call._is_users_rule), own.threads)

    return with_checks(call, program)
