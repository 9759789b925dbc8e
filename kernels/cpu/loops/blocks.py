"""Dividing a kernel's indices into blocks, and sharing the blocks among threads.

This is done for each call's sizes or their class, and the code takes the result as arguments. Nothing here
knows the number of threads, so no sum's order depends on it.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

from opframe.loops.nodes import Node
from opframe.schema.size import ceil_div

from ...loops.costs import Estimates
from ..native import host
from .nests import Nest

TABLE_BYTES = host.L2_BYTES // 8  # a block's tables should leave most of the cache to the data that passes through
_BLOCK_CYCLES, _MOST_BLOCKS = 6000, 256
_FEW_BLOCKS = 8  # as many as are worth repeating work for, or keeping copies of a result
_LONG_RUN = 1024  # elements along the vectors, which keeps the prefetchers busy
_SHORTEST_FOLD = 16


class Table(NamedTuple):
    array: Node
    indices: tuple[Node, ...]


class LoopKernel(NamedTuple):
    """A kernel runs its nests in turn for each block of `indices`, each nest over its own indices within that block.

    Different blocks of a `shared` index may add to the same element. They are dealt out to a few *parts*, each of
    which runs on one thread and has its own copy of the targets.
    """

    indices: tuple[Node, ...]  # in the order in which they are divided
    shared: frozenset[Node]
    nests: tuple[Nest, ...]
    tables: tuple[Table, ...]
    block_names: Mapping[Node, str]  # the symbolic size that stands for each index's block in the tables' shapes

    @property
    def accumulated(self) -> dict[Node, str]:
        """The arrays that each part needs a copy of, each with the primitive that combines into it."""
        statements = [statement for nest in self.nests for statement in nest.statements]
        is_shared = not self.shared.isdisjoint(self.indices)
        return {target.attr.array: combine for target, _, combine in statements if combine and is_shared}


class LoopBlocking(NamedTuple):
    blocks: dict[Node, int]
    parts: int
    items: int  # what threads take: each block of the indices that are not shared, in each part
    table_bytes: int

    def sizes(self, kernel: LoopKernel) -> dict[str, int]:
        return {kernel.block_names[index]: block for index, block in self.blocks.items()}


def _granule(kernel: LoopKernel, index: Node) -> int:
    """Blocks are multiples of this, so that only the last one ends in the middle of a vector or a tile."""
    granule = 1
    for nest in kernel.nests:
        if nest.vector is index or (nest.is_transpose and index in nest.loops[-2:]):
            granule = math.lcm(granule, nest.lanes * nest.width, host.CACHE_LINE // 4)
        elif nest.tiled is index:
            granule = math.lcm(granule, nest.tile)
    return granule


def blocking(kernel: LoopKernel, estimate: Estimates, cycles: float) -> LoopBlocking:
    """Choose the blocks of a kernel that takes so many cycles.

    Indices are divided until a block's tables fit in the cache, and then until there are enough blocks for threads.
    For that, the indices that cost nothing to divide go first. The others make each block compute a table again.
    """
    extents = {index: estimate.extent(index) for index in kernel.indices}
    blocks = dict(extents)
    vectors = {nest.vector for nest in kernel.nests}
    folded = {index for nest in kernel.nests for index in nest.folded}
    copied = sum(estimate.elements(array) for array in kernel.accumulated)
    # Each copy is cleared, fetched into the cache again and added up, which should stay a small share of the work.
    most_parts = max(1, min(2 * _FEW_BLOCKS, int(cycles / (12 * copied + _BLOCK_CYCLES))))

    def count(index: Node) -> int:
        return ceil_div(extents[index], blocks[index])

    def table_bytes(having: Node | None = None) -> int:
        tables = [table for table in kernel.tables if having is None or having in table.indices]
        return sum(
            math.prod(blocks.get(i) or estimate.extent(i) for i in t.indices) * t.array.dtype.itemsize for t in tables
        )

    def share_out(wanted: float) -> tuple[int, int]:
        owned = math.prod(count(index) for index in kernel.indices if index not in kernel.shared)
        shared = math.prod(count(index) for index in kernel.indices if index in kernel.shared)
        parts = max(1, min(most_parts, shared, int(min(wanted, 2 * _FEW_BLOCKS) / owned)))
        return 1 << parts.bit_length() - 1, owned

    def divide(index: Node, factor: float, shortest: int = 1) -> None:
        if factor > 1:
            granule = _granule(kernel, index)
            longest = max(int(blocks[index] / factor), shortest, 1)
            even = ceil_div(extents[index], ceil_div(extents[index], longest))
            blocks[index] = min(ceil_div(even, granule) * granule, blocks[index])

    for index in kernel.indices:
        divide(index, table_bytes(index) / TABLE_BYTES)
    wanted = min(cycles / _BLOCK_CYCLES, _MOST_BLOCKS)
    for is_costly in (False, True):
        for index in kernel.indices:
            repeats = any(index not in table.indices for table in kernel.tables)
            parts, owned = share_out(wanted)
            if index in kernel.shared:
                shared = math.prod(count(other) for other in kernel.indices if other in kernel.shared)
                goal = min(most_parts, min(wanted, 2 * _FEW_BLOCKS) / owned)
                if goal >= 2 and (is_costly or not repeats):
                    divide(index, 4 * goal / shared, _SHORTEST_FOLD * (index in folded))
            elif is_costly:
                divide(index, min(wanted, _FEW_BLOCKS / (1 + 3 * repeats)) / (parts * owned))
            elif not repeats:
                divide(index, wanted / owned, _LONG_RUN * (index in vectors))
    for nest in kernel.nests:
        # Folding many rows for each vector would jump through memory, so a few rows go across the whole block.
        if nest.folded and nest.vector in nest.loops and blocks.get(nest.vector, 0) > nest.lanes * nest.width:
            for position, index in enumerate(nest.folded):
                if index in blocks:
                    inside = math.prod(blocks.get(i) or estimate.extent(i) for i in nest.folded[position + 1 :])
                    divide(index, blocks[index] * inside / (2 * _SHORTEST_FOLD))
    parts, owned = share_out(wanted)
    return LoopBlocking(blocks, parts, parts * owned, table_bytes())
