"""The loops of a nest while it is being written. Each value is computed in the outermost loop that has its indices."""

import contextlib
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from llvmlite import ir

from opframe.loops.nodes import Node

from ...rules.values import IrValue
from .code import Code, Variable, lane_numbers


@dataclass(eq=False)
class Level:
    """The body of one loop, or with no parent what comes before them all."""

    parent: "Level | None" = None
    index: Node | None = None
    # The index for each step of a tile. In a loop on vectors there is one, that of the first lane.
    values: list[IrValue] = field(default_factory=list)
    steps: list[IrValue] = field(default_factory=list)  # how far each of those is from the first
    exists: list[IrValue | None] = field(default_factory=lambda: [None])  # for each: false if it only repeats the last
    lanes: int = 1
    left: IrValue | None = None  # in the last vectors of a loop, how many elements there still are
    mask: IrValue | None = None  # and the lanes that have one
    known: dict[Hashable, Any] = field(default_factory=dict)
    block: ir.Block = None  # where its code goes on, while that of a loop inside it is being written

    def __post_init__(self) -> None:
        self.depth: int = self.parent.depth + 1 if self.parent else 0
        self.root: Level = self.parent.root if self.parent else self
        self.bindings: dict[Node, Level] = dict(self.parent.bindings) if self.parent else {}
        if self.index:
            self.bindings[self.index] = self

    def home(self, free: Iterable[Node]) -> "Level":
        return max((self.bindings[index] for index in free), key=lambda level: level.depth, default=self.root)

    def lanes_of(self, free: Iterable[Node]) -> int:
        return max((self.bindings[index].lanes for index in free), default=1)

    def copies_of(self, free: Iterable[Node]) -> int:
        return max((len(self.bindings[index].values) for index in free), default=1)


class Levels:
    """The jump into a loop is written last, so that code can still be added before the loop while it is open."""

    def __init__(self, code: Code) -> None:
        self.code, self.current = code, Level()

    @contextlib.contextmanager
    def at(self, level: Level) -> Iterator[None]:
        """Write into the current level or one around it."""
        inner, builder = self.current, self.code.builder
        if level is not inner:
            inner.block, self.current = builder.block, level
            builder.position_at_end(level.block)
        yield
        if level is not inner:
            level.block, self.current = builder.block, inner
            builder.position_at_end(inner.block)

    @contextlib.contextmanager
    def loop(self, index: Node | None, start: IrValue, stop: IrValue, step: int = 1) -> Iterator[Level]:
        outer, builder = self.current, self.code.builder
        counter = Variable(start)
        outer.block = builder.block
        builder.position_at_end(entry := builder.append_basic_block())
        with self.code.counting(counter, stop, step) as value:
            self.current = Level(outer, index, [value], [self.code.integer(0)])
            yield self.current
        self.current, done = outer, builder.block
        builder.position_at_end(outer.block)
        builder.branch(entry)
        builder.position_at_end(done)

    def tiles(self, index: Node, start: IrValue, stop: IrValue, tile: int) -> Iterator[Level]:
        """Steps past the end repeat the last one, so that they read what exists."""
        is_even = isinstance(index.extent, int) and index.extent % tile == 0
        with self.loop(index, start, stop, tile) as level:
            (first,), steps = level.values, [self.code.integer(step) for step in range(tile)]
            last = stop - 1 - first
            level.steps = steps if is_even else [steps[0], *(step.at_most(last) for step in steps[1:])]
            level.exists = [None if is_even or step is steps[0] else step <= last for step in steps]
            level.values = [first + step for step in level.steps]
            yield level

    def vectors(self, index: Node, start: IrValue, stop: IrValue, wide: int, last_lanes: int) -> Iterator[Level]:
        """The body is written twice: for `wide` lanes while those fit, and then for `last_lanes` under a mask."""
        count = stop - start
        middle = start + (count & -wide) if wide else start
        if wide and not (isinstance(index.extent, int) and index.extent < wide):
            with self.loop(index, start, middle, wide) as level:
                level.lanes = wide
                yield level
        if not (wide and isinstance(index.extent, int) and index.extent % wide == 0):
            with self.loop(index, middle, stop, last_lanes) as level:
                level.lanes = last_lanes
                if last_lanes > 1:
                    level.left = (stop - level.values[0]).at_most(last_lanes)
                    numbers = lane_numbers(self.code.builder, last_lanes, np.int32)
                    level.mask = numbers < level.left.convert(np.int32).splat(last_lanes)
                yield level
