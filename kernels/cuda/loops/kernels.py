"""The description of a generated kernel: what its threads do and which arguments it takes, with symbolic sizes."""

from collections.abc import Hashable
from typing import NamedTuple

from opframe.loops import nodes
from opframe.loops.loop import spelling
from opframe.loops.nodes import Node
from opframe.loops.primitives import INT64
from opframe.schema.size import Dim, Size, at_least

from ...loops.stages import Statement, role_of
from ...rules.numbers import lifted_numbers

DIVISIONS = ("FloorDiv", "Mod")
_LARGEST_INDEX_CONSTANT = 1 << 16  # a larger one is more likely part of a hash than of a place


class TeamNest(NamedTuple):
    """A loop nest that runs its statements at each point of its indices. A team's threads share out the points."""

    indices: tuple[Node, ...]
    statements: tuple[Statement, ...]
    along: Node | None = None  # of a scan: the index that the whole team steps along, outside the others
    reverse: bool = False


class SplitReduction(NamedTuple):
    """A reduction that is split among rows: the row at the index `part` takes only its own `length` terms."""

    reduction: Node
    part: Node
    length: Dim


def is_serial(reduction: Node) -> bool:
    """Whether its terms must be combined one by one, so that every kernel gets the same bits."""
    return bool(reduction.attr.in_order or (reduction.combine == "Mul" and reduction.dtype.kind == "f"))


class GridKernel:
    """A generated kernel. Each point of `outer` is a *row*, for which one *team* of threads runs the nests in turn.

    All nests but the last fill *tables*, which are the team's own scratch in global memory.
    Kernels with the same `repr` are compiled once.
    """

    def __init__(
        self, outer: tuple[Node, ...], nests: tuple[TeamNest, ...], split: SplitReduction | None = None
    ) -> None:
        self.outer, self.nests, self.split = outer, nests, split
        self.roots = [*outer, *(split[:2] if split else ())]
        for nest in nests:
            self.roots += [*nest.indices, *filter(None, [nest.along]), *(p for s in nest.statements for p in s[:2])]
        self.steps = steps = nodes.walk(self.roots)
        self.loads = [step for step in steps if step.op == "Load"]
        self.reductions = [step for step in steps if step.op == "Reduce"]
        self.arrays = list(dict.fromkeys(load.attr.array for load in self.loads))
        self.tables = [array for array in self.arrays if role_of(array) == "table"]
        self.numbers = lifted_numbers(steps)
        self.index_values = _index_values(steps)
        # The kernel divides by these sizes, to find a point from its number or as the rule asks. It uses reciprocals.
        walks = [*(nest.indices for nest in nests), *(reduction.bound for reduction in self.reductions)]
        divided = [step for step in steps if step.op in DIVISIONS and step in self.index_values]
        divisors = [index.extent for indices in walks for index in indices[1:]]
        self.divisors: list[Dim] = list(dict.fromkeys([*divisors, *(divisor_of(step) for step in divided)]))
        dims = [step.extent if step.op == "Index" else step.attr for step in steps if step.op in ("Index", "Size")]
        dims += [dim for load in self.loads for dim in (*load.attr.strides, load.attr.offset)]
        dims += [*(dim for table in self.tables for dim in table.shape), *(split[2:] if split else ())]
        self.dims: list[Dim] = list(dict.fromkeys(dims))
        self.sizes = [dim for dim in self.dims if isinstance(dim, Size)]
        layout = [(len(n.indices), [s.combine for s in n.statements], bool(n.along), n.reverse) for n in nests]
        shapes = [[*map(self._named, table.shape)] for table in self.tables]
        self._text = f"Kernel({spelling(self.roots, self._spelled)} {len(outer)} {layout} {shapes} {bool(split)})"

    @property
    def is_flat(self) -> bool:
        """Whether a row is a single point with no loop in it, which needs no team."""
        return len(self.nests) == 1 and not self.nests[0].indices and not self.reductions

    def _named(self, dim: Dim) -> Hashable:
        return f"size {self.sizes.index(dim)}" if isinstance(dim, Size) else dim

    def _spelled(self, step: Node) -> Hashable:
        if step.op == "Load":
            array, dims = step.attr.array, (*step.attr.strides, step.attr.offset)
            return self.arrays.index(array), array in self.tables, *map(self._named, dims)
        if step.op == "Size":
            return self._named(step.attr)
        return f"number {self.numbers.index(step)}" if step in self.numbers else step.attr

    def __repr__(self) -> str:
        return self._text


def divisor_of(division: Node) -> Dim:
    """Return the divisor if it is a size, and else -1."""
    dim = nodes.dim_of(division.args[1])
    return -1 if dim is None else dim


def _index_values(steps: list[Node]) -> set[Node]:
    """Find the int64 values that come from indices and sizes alone. They are computed in 32 bits if they all fit."""
    found: set[Node] = set()
    for step in steps:
        if step.op == "Constant":
            is_one = step.dtype == INT64 and abs(int(step.number)) < _LARGEST_INDEX_CONSTANT
        elif step.op in DIVISIONS:
            is_one = found.issuperset(step.args) and bool(at_least(divisor_of(step), 0))
        else:
            is_one = step.op in ("Index", "Size", "Add", "Sub", "Mul", "Neg", "Max", "Min")
            is_one = is_one and found.issuperset(step.args)
        if is_one:
            found.add(step)
    return found
