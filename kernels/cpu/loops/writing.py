"""Writing one nest as LLVM IR.

A value is a list of LLVM values: one for each step of the tile if it depends on the tiled index, and else just one.
Each is a vector if the value depends on the vector index, and else a scalar.
"""

import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
from llvmlite import ir

from opframe.loops import nodes, places
from opframe.loops.nodes import Node
from opframe.loops.primitives import identity_of
from opframe.schema.size import Dim, Size, ceil_div, constant_term

from ...loops.costs import strides_of
from ...loops.loads import loads_in
from ...rules.lowering import OPERATIONS
from ...rules.values import IrValue, register_type, where
from . import functions
from .code import Code, Variable, lane_numbers
from .layouts import ROW_MULTIPLE
from .levels import Level, Levels
from .memory import Location, Memory, has_masked_access
from .nests import Nest, in_loop_order, reduction_groups

T = TypeVar("T")


class Frame(NamedTuple):
    """What a nest gets from the function around it."""

    code: Code
    memory: Memory
    argument: Callable[[Node], IrValue | None]  # a Size, or a Constant if it is not compiled in
    pointer: Callable[[Node], ir.Value]  # to where an array's element at position 0 would be
    ranges: Mapping[Node, tuple[IrValue, IrValue]]  # of the indices that are divided into blocks
    streams: Callable[[Node], bool] = lambda array: False
    # A float32 sum moves into a float64 one after so many terms a lane, so its error does not grow with its length.
    terms: int = 8


class _Sum(NamedTuple):
    combine: str
    value: Node
    is_fused: bool = True  # whether a product may be added with one rounding

    @property
    def may_spill(self) -> bool:
        return self.is_fused and self.combine == "Add" and self.value.dtype == np.float32


def _pick(values: Sequence[T], copy: int) -> T:
    return values[copy if len(values) > 1 else 0]


def _both(first: IrValue | None, second: IrValue | None) -> IrValue | None:
    if first is None or second is None:
        return second if first is None else first
    return first & second


class NestWriter:
    def __init__(self, frame: Frame, nest: Nest) -> None:
        self.frame, self.nest, self.code, self.builder = frame, nest, frame.code, frame.code.builder
        self.levels, self.groups = Levels(frame.code), reduction_groups(nest.roots)
        moving = [access for access in loads_in(nest.roots) if nest.vector in access.free]
        can_mask = all(has_masked_access(access.dtype) or self._may_overrun(access) for access in moving)
        self.last_lanes = nest.lanes if can_mask else 1
        # Where masks cost nothing, a loop of single vectors needs only its masked version.
        is_maskless = all(self._may_overrun(access) for access in moving) and nest.vector in nest.loops
        self.wide = 0 if nest.width == 1 and nest.lanes > 1 and is_maskless else nest.lanes * nest.width
        self.depth = 0  # of the reductions that are being written

    def _may_overrun(self, access: Node) -> bool:
        is_along_rows = self.nest.vector is not None and strides_of(access).terms.get(self.nest.vector) == 1
        return bool(access.attr.has_slack and is_along_rows and self.nest.lanes <= ROW_MULTIPLE)

    def write(self) -> None:
        nest, statements = self.nest, self.nest.statements
        for level in self.loops(nest.loops, is_outer=True):
            if nest.folded:
                sums = [_Sum(str(statement.combine), statement.value) for statement in statements]
                results = self.fold(sums, nest.folded, nest.loops, is_blocked=True)
            else:
                results = [self.spread(s.value, level.lanes_of(s.target.free)) for s in statements]
            # Every value and place is computed before the first store, since a result may replace an operand.
            targets = [self.places(statement.target, is_combined=bool(statement.combine)) for statement in statements]
            for (target, _, combine), values, found in zip(statements, results, targets):
                for copy, place in enumerate(found):
                    value = functions.cast(_pick(values, copy), target.dtype)
                    streams = not combine and self.frame.streams(target.attr.array)
                    self.frame.memory.store(place, value, OPERATIONS[combine] if combine else None, streams)

    def size(self, dim: Dim) -> IrValue:
        return self.values(nodes.size(dim))[0]

    def range_of(self, index: Node, is_blocked: bool) -> tuple[IrValue, IrValue]:
        return (is_blocked and self.frame.ranges.get(index)) or (self.size(0), self.size(index.extent))

    def loops(self, indices: Sequence[Node], is_outer: bool = False, is_blocked: bool = True) -> Iterator[Level]:
        """Gives the innermost level, once for each version of it that must be written."""
        if not indices:
            yield self.levels.current
            return
        for _ in self.loop(indices[0], *self.range_of(indices[0], is_blocked), is_outer):
            yield from self.loops(indices[1:], is_outer, is_blocked)

    def loop(self, index: Node, start: IrValue, stop: IrValue, is_outer: bool = False) -> Iterator[Level]:
        nest = self.nest
        if index is nest.vector:
            yield from self.levels.vectors(index, start, stop, self.wide, self.last_lanes)
        elif index is nest.tiled and is_outer:
            yield from self.levels.tiles(index, start, stop, nest.tile)
        else:
            with self.levels.loop(index, start, stop) as level:
                if index is nest.backwards and is_outer:
                    level.values = [start + stop - 1 - level.values[0]]
                yield level

    def values(self, root: Node) -> list[IrValue]:
        level = self.levels.current

        def is_settled(step: Node) -> bool:
            return step.op in ("Load", "Reduce", "Inside") or step in level.home(step.free).known

        for step in nodes.walk([root], is_settled):
            if step not in (home := level.home(step.free)).known:
                with self.levels.at(home):
                    home.known[step] = self._compute(step, home)
        return level.home(root.free).known[root]

    def spread(self, value: Node, lanes: int) -> list[IrValue]:
        """The value with this many lanes, even if it is the same in all of them."""
        home = self.levels.current.home(value.free)
        found = home.known.get(value) or self.values(value)
        if found[0].lanes != lanes and (value, lanes) not in home.known:
            with self.levels.at(home):
                home.known[value, lanes] = [one.splat(lanes) for one in found]
        return found if found[0].lanes == lanes else home.known[value, lanes]

    def _compute(self, step: Node, level: Level) -> list[IrValue]:
        lanes, copies = level.lanes_of(step.free), level.copies_of(step.free)
        if step.op in ("Constant", "Size"):
            given = self.frame.argument(step)
            return [IrValue.constant(self.builder, step.number, step.dtype) if given is None else given]
        if step.op == "Index":
            if lanes == 1:
                return level.values
            return [level.values[0].splat(lanes) + lane_numbers(self.builder, lanes, np.int64)]
        if step.op == "Load":
            return [self.frame.memory.load(place) for place in self.places(step)]
        if step.op == "Reduce":
            group = self.groups[step]
            sums = [_Sum(member.combine, member.args[0], not member.attr.in_order) for member in group]
            level.known.update(zip(group, self.fold(sums, step.bound, step.free, is_blocked=False)))
            return level.known[step]
        if step.op == "Inside" and lanes > 1 and (found := self._inside_row(step, lanes)):
            return found
        operands = [self.spread(arg, lanes) for arg in step.args]
        return [functions.emit(step, *(_pick(values, copy) for values in operands)) for copy in range(copies)]

    def _inside_row(self, step: Node, lanes: int) -> list[IrValue] | None:
        """For a place that counts up along the lanes, the test is on 32-bit lane numbers, and not on 64-bit places."""
        form, vector = places.linear(step.args[0]), self.nest.vector
        others = {term: stride for term, stride in form.terms.items() if term is not vector}
        if vector is None or form.terms.get(vector) != 1 or any(vector in term.free for term in others):
            return None
        first, (size,) = self.levels.current.bindings[vector].values[0], self.values(step.args[1])
        numbers, found = lane_numbers(self.builder, lanes, np.int32), []
        for rest in self.values(places.Linear(others, form.offset).value()):
            start = (first + rest).at_least(-lanes).at_most(size)
            low, high = (
                end.at_most(lanes).at_least(0).convert(np.int32).splat(lanes) for end in (-start, size - start)
            )
            found.append((numbers >= low) & (numbers < high))
        return found

    def places(self, access: Node, is_combined: bool = False) -> list[Location]:
        """What a Load touches at the current point, for each step of the tile."""
        level, vector, itemsize = self.levels.current, self.nest.vector, access.dtype.itemsize
        position, lanes = strides_of(access), level.lanes_of(access.free)
        varying = {t: s for t, s in position.terms.items() if lanes > 1 and t is not vector and vector in t.free}
        shift = constant_term(position.offset)
        # Sums of the outer terms are shared by many accesses, and a number at the end costs no instruction.
        scalars = sorted((t for t in position.terms if t not in varying), key=lambda term: level.home(term.free).depth)
        pointers = self._pointers(access.attr.array, position.offset - shift, [(t, position.terms[t]) for t in scalars])
        steps = [self.size(0)]
        if self.nest.tiled and self.nest.tiled in position.terms:
            steps = self._tile_steps(level.bindings[self.nest.tiled], position.terms[self.nest.tiled], itemsize)
        offsets = self.values(nodes.folded("Add", varying)) if varying else [None]  # each has a stride of 1
        stride = None
        if lanes > 1 and vector and (vector in position.terms or not varying):  # it is 0 if only the guard varies
            stride = self.size(position.terms.get(vector, 0))
        tests = [None] if access.args[0] is nodes.TRUE else self.values(access.args[0])
        row = level.bindings[vector] if lanes > 1 and vector else Level()
        end = None if self._may_overrun(access) and not varying else row.mask
        exists = level.bindings[self.nest.tiled].exists if is_combined and self.nest.tiled else [None]
        found = []
        for copy in range(level.copies_of(access.free)):
            pointer = self.code.at(self.code.at(_pick(pointers, copy), _pick(steps, copy)), shift * itemsize)
            test = _pick(tests, copy)
            condition, mask = (test, None) if test is None or test.lanes == 1 else (None, test)
            is_full = row.left.equals(lanes) if row.left is not None and mask is None else None
            condition = _both(condition, _pick(exists, copy))
            found.append(
                Location(
                    pointer, access.dtype, lanes, stride, _pick(offsets, copy), condition, _both(mask, end), is_full
                )
            )
        return found

    def _tile_steps(self, level: Level, stride: Dim, itemsize: int) -> list[IrValue]:
        if ("steps", stride, itemsize) not in level.known:
            with self.levels.at(level):
                level.known["steps", stride, itemsize] = [step * self.size(stride) * itemsize for step in level.steps]
        return level.known["steps", stride, itemsize]

    def _pointers(self, array: Node, offset: Dim, terms: Sequence[tuple[Node, Dim]]) -> list[ir.Value]:
        """The address that these terms give, each partial sum in its outermost loop. An index is at its first value."""
        level, key = self.levels.current, (array, offset, *terms)
        home = level.home(terms[-1][0].free) if terms else level.root
        if key not in home.known:
            with self.levels.at(home):
                if terms:
                    (term, stride), before = terms[-1], self._pointers(array, offset, terms[:-1])
                    counts = level.bindings[term].values[:1] if term.op == "Index" else self.values(term)
                    moves = [count * self.size(stride) * array.dtype.itemsize for count in counts]
                else:
                    before, moves = [self.frame.pointer(array)], [self.size(offset) * array.dtype.itemsize]
                home.known[key] = [
                    self.code.at(_pick(before, k), _pick(moves, k)) for k in range(max(len(before), len(moves)))
                ]
        return home.known[key]

    def fold(
        self, sums: Sequence[_Sum], indices: Sequence[Node], free: Collection[Node], is_blocked: bool
    ) -> list[list[IrValue]]:
        """Several reductions in one loop over `indices`. `free` are the indices that their results depend on."""
        level, vector = self.levels.current, self.nest.vector
        is_across = vector in indices  # then each lane has its own total, and those are combined at the end
        widths = {self.wide or self.last_lanes, self.last_lanes} if is_across else {level.lanes_of(free)}
        copies = level.copies_of(free)
        totals = {
            lanes: [[Variable(self._identity(one, lanes)) for _ in range(copies)] for one in sums]
            for lanes in sorted(widths)
        }
        count = nodes.count_of(indices)
        is_long = self.depth == 0 and (isinstance(count, Size) or count > self.frame.terms)
        precise = [k for k, one in enumerate(sums) if is_long and one.may_spill]
        spilled = [total for lanes in totals for k in precise for total in totals[lanes][k]]
        spill = _Spill(self.code, spilled, self.frame.terms)
        *outer, last = in_loop_order(indices, vector)
        self.depth += 1
        for _ in self.loops(outer, is_blocked=is_blocked):
            for start, stop in self._stretches(last, is_blocked, spill):
                for inner in self.loop(last, start, stop):
                    lanes = inner.lanes if is_across else level.lanes_of(free)
                    self._accumulate(sums, totals[lanes], lanes, inner.mask if is_across else None)
        self.depth -= 1
        spill.restore()
        if not is_across:
            return [[total.get() for total in row] for row in totals[level.lanes_of(free)]]
        results = []
        for one, *rows in zip(sums, *totals.values()):  # a row for each width, with a total for each step of the tile
            combine = OPERATIONS[one.combine]
            results.append([_across_lanes(combine, [total.get() for total in by_width]) for by_width in zip(*rows)])
        return results

    def _identity(self, one: _Sum, lanes: int) -> IrValue:
        return IrValue.constant(self.builder, identity_of(one.combine, one.value.dtype), one.value.dtype, lanes)

    def _stretches(self, index: Node, is_blocked: bool, spill: "_Spill") -> Iterator[tuple[IrValue, IrValue]]:
        start, stop = self.range_of(index, is_blocked)
        if not spill.totals:
            yield start, stop
            return
        step = (self.wide or self.last_lanes) if index is self.nest.vector else 1
        if isinstance(index.extent, int) and index.extent <= spill.most * step:
            yield start, stop
            spill.after(self.size(ceil_div(index.extent, step)))
            return
        with self.levels.loop(None, start, stop, spill.most * step) as level:
            end = (level.values[0] + spill.most * step).at_most(stop)
            yield level.values[0], end
            spill.after((end - level.values[0] + (step - 1)) >> (step.bit_length() - 1))

    def _accumulate(
        self, sums: Sequence[_Sum], totals: Sequence[Sequence[Variable]], lanes: int, mask: IrValue | None
    ) -> None:
        for one, row in zip(sums, totals):
            is_product = one.is_fused and one.combine == "Add" and one.value.op == "Mul" and one.value.dtype.kind == "f"
            operands = [self.spread(part, lanes) for part in (one.value.args if is_product else [one.value])]
            for copy, total in enumerate(row):
                first, *second = (_pick(values, copy) for values in operands)
                new = first.fma(second[0], total.get()) if is_product else OPERATIONS[one.combine](total.get(), first)
                total.set(new if mask is None else where(mask, new, total.get()))


class _Spill:
    """Float64 totals on the stack, which take over from float32 ones that have had many terms."""

    def __init__(self, code: Code, totals: Sequence[Variable], most: int) -> None:
        self.code, self.totals, self.most = code, totals, most
        if totals:
            self.terms, self.is_used = Variable(code.integer(0)), Variable(IrValue.constant(code.builder, False, bool))
            self.slots = [code.stack(register_type(np.float64, total.lanes), 1) for total in totals]

    def _with_slot(self, total: Variable, slot: ir.Value) -> tuple[IrValue, IrValue]:
        earlier = self.code.builder.load(self.code.disguised(slot))
        return total.get().convert(np.float64), IrValue(self.code.builder, earlier, np.float64)

    def after(self, terms: IrValue) -> None:
        builder, count = self.code.builder, self.terms.get() + terms
        self.terms.set(count)
        with builder.if_then((count >= self.most).ir, likely=False):
            with builder.if_then((~self.is_used.get()).ir):
                for total, slot in zip(self.totals, self.slots):
                    builder.store(IrValue.constant(builder, 0, np.float64, total.lanes).ir, slot)
            for total, slot in zip(self.totals, self.slots):
                recent, earlier = self._with_slot(total, slot)
                builder.store((recent + earlier).ir, slot)
                total.set(total.get().like(0))
            self.terms.set(count.like(0))
            self.is_used.set(self.is_used.get().like(True))

    def restore(self) -> None:
        if self.totals:
            with self.code.builder.if_then(self.is_used.get().ir, likely=False):
                for total, slot in zip(self.totals, self.slots):
                    recent, earlier = self._with_slot(total, slot)
                    total.set((recent + earlier).convert(np.float32))


def _across_lanes(combine: Callable[[IrValue, IrValue], IrValue], totals: Sequence[IrValue]) -> IrValue:
    """`totals` are from the narrowest to the widest."""

    def halved(total: IrValue, lanes: int) -> IrValue:
        while (half := total.lanes // 2) >= lanes:
            total = combine(total.pick(range(half)), total.pick(range(half, 2 * half)))
        return total

    return halved(functools.reduce(combine, [halved(total, totals[0].lanes) for total in totals]), 1)
