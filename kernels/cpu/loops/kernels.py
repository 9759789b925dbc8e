"""One stage as a kernel: a nest of loops for each group of its local tables, and one for its own statements.

The nests are scheduled from the last to the first, and each settles the layout of the tables that it reads.
"""

import itertools
from collections.abc import Sequence

from opframe.loops import nodes, rewriting
from opframe.loops.nodes import Node
from opframe.schema.size import symbol

from ...loops.costs import Estimates, memory_order
from ...loops.loads import as_loads, loads_in, stride_along
from ...loops.stages import Stage, Statement, role_of, roots_of, temporary, with_roots
from ...loops.tables import Tables
from ..native import host
from .blocks import LoopKernel, Table
from .layouts import with_slack
from .nests import SHUFFLED_STRIDES, Nest, NestCostModel, transposition, transposition_cycles, vector_candidates


class _Option:
    """One way to run some statements, with the tables that it would lay out, and the copies that it would need."""

    def __init__(self) -> None:
        self.layouts: dict[Node, Table] = {}
        self.nests: list[Nest] = []
        self.cycles = 0.0


class KernelBuilder:
    def __init__(self, stage: Stage, tables: Tables, estimate: Estimates) -> None:
        self.stage, self.groups = stage, tables.groups
        blockable = [index for index in stage.indices if index not in tables.whole]
        self.block_names = {index: f"block {position}" for position, index in enumerate(blockable)}
        self.estimate = estimate.with_sizes({name: estimate.extent(index) for index, name in self.block_names.items()})
        # Until its layout is settled, a table is an array with an axis for each of its indices, in their own order.
        self.unsettled: dict[Node, Node] = {}  # to the value that it holds
        self.reads: dict[Node, Node] = {}
        self.arrays: dict[tuple[Node, int], Node] = {}
        self.layouts: dict[Node, Table] = {}
        for value in itertools.chain(*tables.groups):
            self.reads[value] = self._scan_read(value.args[0], *value.attr) if value.op == "Scan" else self._read(value)

    def _read(self, value: Node) -> Node:
        indices = nodes.in_order(value.free)
        array = temporary([index.extent for index in indices], value.dtype, "table")
        self.unsettled[array] = value
        return nodes.read(array, indices)

    def _scan_read(self, recurrence: Node, position: int, before: bool, at: Node | None = None) -> Node:
        """A scan's table has one more row than it has steps, for the start. `at` picks a row by its number."""
        t, indices = recurrence.args[0], nodes.in_order(recurrence.free)
        if (recurrence, position) not in self.arrays:
            self.arrays[recurrence, position] = self._read(nodes.scan(recurrence, position)).args[0]
        row = at or (t if before != recurrence.attr else nodes.apply("Add", t, nodes.size(1)))
        return nodes.read(self.arrays[recurrence, position], [row if index is t else index for index in indices])

    def build(self) -> tuple[LoopKernel, float]:
        """The kernel, and the cycles that it takes."""
        options = [self._schedule(self.stage.indices, self._reading_tables(self.stage.statements, ()))]
        for group in reversed(self.groups):
            if group[0].op == "Scan":
                options += self._schedule_scan(group[0].args[0])
            else:
                statements = [Statement(self.reads[value], value) for value in group]
                options.append(self._schedule(nodes.in_order(group[0].free), self._reading_tables(statements, group)))
        nests = tuple(nest for option in reversed(options) for nest in option.nests)
        tables = tuple(self.layouts.values())
        heaviest = max(options, key=lambda option: option.cycles).nests
        main = next((nest for nest in heaviest if not nest.is_transpose), heaviest[0])
        order = (
            [*memory_order(main.roots, self.stage.indices, self.estimate)]
            if main.folded
            else [*main.loops, *self.stage.indices]
        )
        indices = sorted(
            (index for index in dict.fromkeys(order) if index in self.block_names),
            key=lambda index: (sum(index not in table.indices for table in tables), index is main.vector),
        )
        kernel = LoopKernel(tuple(indices), self.stage.shared, nests, tables, self.block_names)
        return kernel, sum(option.cycles for option in options)

    def _reading_tables(self, statements: Sequence[Statement], computed_here: Sequence[Node]) -> list[Statement]:
        reads = {value: read for value, read in self.reads.items() if value not in computed_here}
        return with_roots(statements, rewriting.replace(roots_of(statements), reads))

    def _schedule_scan(self, recurrence: Node) -> list[_Option]:
        t, (states, starts, steps) = recurrence.args[0], recurrence.scan_parts()
        indices, parts = nodes.in_order(recurrence.free), range(len(states))
        earlier = {state: self._scan_read(recurrence, k, before=True) for k, state in enumerate(states)}
        stepping = [Statement(self._scan_read(recurrence, k, False), steps[k]) for k in parts]
        stepping = [
            s._replace(value=rewriting.replace([s.value], earlier)[0]) for s in self._reading_tables(stepping, ())
        ]
        first_row = nodes.size(t.extent if recurrence.attr else 0)
        starting = [Statement(self._scan_read(recurrence, k, True, first_row), starts[k]) for k in parts]
        option = self._schedule(indices, stepping, carried=t, is_backwards=recurrence.attr)
        return [option, self._schedule([i for i in indices if i is not t], self._reading_tables(starting, ()))]

    def _schedule(
        self,
        indices: Sequence[Node],
        statements: Sequence[Statement],
        carried: Node | None = None,
        is_backwards: bool = False,
    ) -> _Option:
        roots = roots_of(statements)
        vectors = [index for index in vector_candidates(indices, roots, self.estimate) if index is not carried]
        options = [self._option(indices, statements, vector, carried) for vector in (*reversed(vectors), None)]
        best = min(options, key=lambda option: option.cycles)
        for array, table in best.layouts.items():
            self.layouts[array] = table
        if is_backwards:
            best.nests = [nest._replace(backwards=carried) if nest is best.nests[-1] else nest for nest in best.nests]
        return best

    def _table(self, indices: Sequence[Node], like: Node, longer: Node | None = None) -> Table:
        sizes = [symbol(self.block_names[i]) if i in self.block_names else i.extent + (i is longer) for i in indices]
        return Table(temporary(with_slack(sizes), like.dtype, "table"), tuple(indices))

    def _layout(self, array: Node, vector: Node | None) -> Table:
        """Lay a table out. Its last axis is the one that its reader has vectors along, or else a long one."""
        value = self.unsettled[array]
        t = value.args[0].args[0] if value.op == "Scan" else None
        order = memory_order([value], value.free, self.estimate)
        long = [index for index in order if index is not t and self.estimate.extent(index) >= 4]
        last = vector if vector in order and vector is not t else (long or order)[-1]
        return self._table([*(index for index in order if index is not last), last], value, t)

    def _option(
        self, indices: Sequence[Node], statements: Sequence[Statement], vector: Node | None, carried: Node | None
    ) -> _Option:
        option, roots = _Option(), roots_of(statements)
        moves = {}
        for array in (step for step in nodes.walk(roots) if step in self.unsettled):
            table = self.layouts.get(array) or option.layouts.setdefault(array, self._layout(array, vector))
            moves[array] = table.array, [nodes.in_order(table.indices).index(index) for index in table.indices]
        if moves:
            roots = as_loads(rewriting.rearranged(roots, moves), [array for array, _ in moves.values()])
        statements = with_roots(statements, roots)
        if not carried and (copy := transposition(indices, statements, self.estimate)):
            option.nests, option.cycles = [copy], transposition_cycles(copy, self.estimate)
            return option
        after = []
        if vector:
            written = {statement.target.attr.array for statement in statements}
            sources = [a for a in loads_in([s.value for s in statements]) if a.attr.array not in written]
            targets = [s.target for s in statements if not s.combine and not carried]
            staged = self._stage(option, sources, vector, indices, is_target=False)
            before, option.nests = option.nests, []
            staged |= self._stage(option, targets, vector, indices, is_target=True)
            option.nests, after = before, option.nests
            statements = with_roots(statements, rewriting.replace(roots, staged))
        cycles, nest = NestCostModel(indices, statements, vector, self.estimate, carried).best()
        option.nests += [nest, *after]
        option.cycles += cycles
        return option

    def _stage(
        self, option: _Option, accesses: Sequence[Node], vector: Node, indices: Sequence[Node], is_target: bool
    ) -> dict[Node, Node]:
        """An access that is strided along the vectors goes through a table, by way of a transposing copy."""
        staged = {}
        for access in accesses:
            stride, own = stride_along(access, vector), memory_order([access], access.free, self.estimate)
            if stride in (0, 1, None) or (stride in SHUFFLED_STRIDES and not is_target and own[-1] is vector):
                continue
            table = self._table([*(index for index in own if index is not vector), vector], access)
            (element,) = as_loads([nodes.read(table.array, table.indices)], [table.array])
            copying = Statement(access, element) if is_target else Statement(element, access)
            copy, array = transposition(own, [copying], self.estimate), access.attr.array
            fixed = self.estimate.points(index for index in own if index not in self.block_names)
            is_repeated = not access.free.issuperset(indices)
            is_long = copy and min(map(self.estimate.extent, copy.loops[-2:])) >= 4
            # One element of a sliding window would be copied for each window that has it.
            overlaps = role_of(array) != "table" and self.estimate.points(own) > self.estimate.elements(array)
            if copy and (is_long or is_repeated) and not overlaps and fixed * 64 <= host.L2_BYTES:
                staged[access] = element
                option.layouts[table.array] = table
                option.nests.append(copy)
                option.cycles += transposition_cycles(copy, self.estimate)
        return staged
