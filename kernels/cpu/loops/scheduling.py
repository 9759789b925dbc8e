"""Choosing the kernels that run a loop. Each choice is built in full, and the one with the fewest cycles is kept."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from opframe.loops import nodes, rewriting
from opframe.loops.nodes import Node

from ...loops.costs import Estimates, memory_order
from ...loops.loads import as_loads, merge_indices, stored_in
from ...loops.stages import Stage, Statement, clearing, stages_of, temporary
from ...loops.tables import with_tables
from ..native import host
from .blocks import LoopKernel, blocking
from .kernels import KernelBuilder
from .layouts import layouts
from .nests import NestCostModel, reduction_groups, transposition_cycles

_CORES = 4  # that a schedule should keep busy; it must not depend on how many there are
_STEP_CYCLES = 300
_QUICK_ENOUGH = 1.5 * host.lanes(np.float32)  # operations a cycle, past which no other layout is tried


class Scheduled(NamedTuple):
    kernel: LoopKernel
    cycles: float  # on one core
    elapsed: float  # on several


def elapsed(kernels: Sequence[Scheduled]) -> float:
    return sum(kernel.elapsed for kernel in kernels)


def schedule(outputs: Mapping[int, Node], estimate: Estimates) -> list[Scheduled]:
    kernels: list[Scheduled] = []
    copied: set[Node] = set()
    for stage in stages_of(outputs, estimate):
        options = []
        for before, moved, after, slack in layouts(stage, estimate):
            fresh = [copy for copy in before if copy.statements[0].target.args[0] not in copied]
            found = [kernel for part in (*fresh, moved, *after) for kernel in stage_kernels(part, estimate, slack)]
            options.append((found, [copy.statements[0].target.args[0] for copy in fresh]))
            if elapsed(found) * _CORES * _QUICK_ENOUGH < estimate.work(stage.roots):
                break
        best, copies = min(options, key=lambda option: elapsed(option[0]))
        kernels += best
        copied.update(copies)
    return kernels


def stage_kernels(stage: Stage, estimate: Estimates, slack: frozenset[Node] = frozenset()) -> list[Scheduled]:
    return _flat_kernels(merge_indices(stage.rewritten(lambda roots: as_loads(roots, slack))), estimate)


def _flat_kernels(stage: Stage, estimate: Estimates, may_split: bool = True) -> list[Scheduled]:
    kernels = []
    cleared = {s.target.attr.array: s.combine for s in stage.statements if stage.clears and s.combine}
    for target, combine in cleared.items():
        kernels += stage_kernels(clearing(target, combine), estimate)
    before, main, tables = with_tables(stage, estimate, host.L2_BYTES // 2)
    direct = [kernel for earlier in before for kernel in _flat_kernels(earlier, estimate)]
    direct.append(timed(*KernelBuilder(main, tables, estimate).build(), estimate))
    options = [direct]
    if may_split and elapsed(direct) > 20 * _STEP_CYCLES:
        for summing, finishing in _split_reductions(stage, estimate):
            options.append([*_flat_kernels(summing, estimate, False), *_flat_kernels(finishing, estimate, False)])
    # More steps have costs that are not counted, so they must be clearly better.
    return kernels + min(options, key=lambda option: elapsed(option) * (1 if option is direct else 1.25))


def timed(kernel: LoopKernel, cycles: float, estimate: Estimates) -> Scheduled:
    blocks = blocking(kernel, estimate, cycles)
    copies = sum(map(estimate.elements, kernel.accumulated)) * blocks.parts * (blocks.parts > 1)
    spilled = 1 + 0.5 * math.log2(max(2 * blocks.table_bytes / host.L2_BYTES, 1))
    return Scheduled(kernel, cycles, _STEP_CYCLES + (cycles * spilled + copies) / min(blocks.items, _CORES))


def at_sizes(kernel: LoopKernel, estimate: Estimates) -> Scheduled:
    """How long a kernel takes at other sizes than it was made for."""
    estimate = estimate.with_sizes({name: estimate.extent(index) for index, name in kernel.block_names.items()})
    cycles = [
        transposition_cycles(nest, estimate)
        if nest.is_transpose
        else NestCostModel((*nest.loops, *nest.folded), nest.statements, nest.vector, estimate).cycles_like(nest)
        for nest in kernel.nests
    ]
    return timed(kernel, sum(cycles), estimate)


def _split_reductions(stage: Stage, estimate: Estimates) -> Iterator[tuple[Stage, Stage]]:
    """The stage with its largest reductions accumulated in memory first, so that their indices can be blocked too.

    That shares a long sum with few results among threads, and lets a table cover a part of the reduced indices.
    """
    domain = frozenset(stage.indices)
    outermost = [
        step for step in nodes.walk(stage.roots, lambda step: step.op in ("Reduce", "Scan")) if step.op == "Reduce"
    ]
    free = [r for r in outermost if r.free == domain and not r.attr.in_order and r.combine != "Mul"]
    if not free or stage.statements[0].combine:
        return
    largest = max(free, key=lambda reduced: estimate.work([reduced]))
    group = [reduced for reduced in reduction_groups(stage.roots)[largest] if reduced in free]
    order = memory_order(stage.roots, stage.indices, estimate)
    statements, totals = [], {}
    for reduced in group:
        is_wide = reduced.combine == "Add" and reduced.dtype.kind == "f"
        dtype = np.dtype(np.float64) if is_wide else reduced.dtype
        target = stored_in(temporary([index.extent for index in order], dtype), order)
        statements.append(Statement(target, reduced.args[0], reduced.combine))
        totals[reduced] = nodes.cast(target, reduced.dtype)
    summing = Stage((*order, *largest.bound), tuple(statements), frozenset(largest.bound), clears=True)
    yield summing, stage.rewritten(lambda roots: rewriting.replace(roots, totals))
