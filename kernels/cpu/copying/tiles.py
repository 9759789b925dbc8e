"""Register tiles: the few shuffles from which every strided copy is made.

A tile moves `across` x `down` elements. It is called as `move(source, target, from_stride, to_stride)` with
byte pointers; what the two strides step over is said by each kind.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types

from ..native.simd import I64, Emitter, indices, primitive

LANE_BYTES = 16  # x86 shuffles are cheap only within such a part of a register


class CopyTile(NamedTuple):
    emit: Callable[..., None]
    width: int
    across: int
    down: int
    step: int = 1
    downward: bool = False  # whether the next tile is the one below


class _Memory:
    """Unaligned vectors of integers that are `width` bytes wide."""

    def __init__(self, builder: ir.IRBuilder, width: int) -> None:
        self.builder, self.width = builder, width

    def _address(self, pointer: Any, lanes: int, element: int, row: int, row_stride: Any) -> Any:
        offset = self.builder.add(
            I64(element * self.width), self.builder.mul(I64(row), I64(0) if row_stride is None else row_stride)
        )
        kind = ir.VectorType(ir.IntType(8 * self.width), lanes)
        return self.builder.bitcast(self.builder.gep(pointer, [offset]), kind.as_pointer())

    def load(self, pointer: Any, lanes: int, element: int = 0, row: int = 0, row_stride: Any = None) -> Any:
        return self.builder.load(self._address(pointer, lanes, element, row, row_stride), align=1)

    def store(self, vector: Any, pointer: Any, row: int = 0, row_stride: Any = None) -> None:
        self.builder.store(vector, self._address(pointer, vector.type.count, 0, row, row_stride), align=1)

    def pick(self, first: Any, second: Any, order: Sequence[int]) -> Any:
        return self.builder.shuffle_vector(first, second, indices(order))

    def joined(self, vectors: Sequence[Any]) -> Any:
        """The vectors end to end, and then spare lanes up to a power of two."""
        while len(vectors) > 1:
            pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]])
            vectors = [self.pick(first, second, range(2 * first.type.count)) for first, second in pairs]
        return vectors[0]


def transpose(tile: CopyTile, memory: _Memory, source: Any, target: Any, from_stride: Any, to_stride: Any) -> None:
    """`down` source rows of `across` elements become `across` target rows.

    The loads put a square into each part of the registers, so no shuffle has to cross parts.
    """
    side, lanes = min(tile.across, LANE_BYTES // tile.width), tile.down
    low = [part + i // 2 + i % 2 * lanes for part in range(0, lanes, side) for i in range(side)]
    zips = low, [lane + side // 2 for lane in low]
    for column in range(0, tile.across, side):
        rows = [
            memory.joined([memory.load(source, side, column, row, from_stride) for row in range(first, lanes, side)])
            for first in range(side)
        ]
        for _ in range(side.bit_length() - 1):
            rows = [memory.pick(a, b, order) for a, b in zip(rows, rows[side // 2 :]) for order in zips]
        for row, vector in enumerate(rows):
            memory.store(vector, target, column + row, to_stride)


def interleave(tile: CopyTile, memory: _Memory, source: Any, target: Any, from_stride: Any, _: Any) -> None:
    """A transpose whose few target columns lie end to end."""
    rows = memory.joined([memory.load(source, tile.across, 0, row, from_stride) for row in range(tile.down)])
    order = [row * tile.across + column for column in range(tile.across) for row in range(tile.down)]
    memory.store(memory.pick(rows, rows, order), target)


def deinterleave(tile: CopyTile, memory: _Memory, source: Any, target: Any, _: Any, to_stride: Any) -> None:
    """A transpose whose short source rows lie end to end."""
    count = tile.across * tile.down
    rows = memory.load(source, count)
    for column in range(tile.across):
        memory.store(memory.pick(rows, rows, range(column, count, tile.across)), target, column, to_stride)


def gather(tile: CopyTile, memory: _Memory, source: Any, target: Any, *_: Any) -> None:
    """One target row from source elements `step` apart, for a step of -1 to 2."""
    lanes = tile.across
    if tile.step == 2:  # the second load overlaps the first, to end on the last element wanted
        order = [2 * lane + (2 * lane >= lanes) for lane in range(lanes)]
        vector = memory.pick(memory.load(source, lanes), memory.load(source, lanes, lanes - 1), order)
    else:
        first = min(tile.step, 0) * (lanes - 1)
        vector = memory.load(source, lanes if tile.step else 1, first)
        vector = memory.pick(vector, vector, [lane * tile.step - first for lane in range(lanes)])
    memory.store(vector, target)


def mover(tile: CopyTile) -> Callable[..., None]:
    @primitive
    def move(source: Any, target: Any, from_stride: Any, to_stride: Any) -> tuple[Any, Emitter]:
        return types.void, lambda e, *values: tile.emit(tile, _Memory(e.builder, tile.width), *values)

    return move
