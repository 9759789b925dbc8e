"""Register tiles: the few patterns of loads, shuffles and stores from which every strided copy is made.

A tile moves `down` source rows of `across` elements each. `mover` turns it into a function for tasks,
`move(source, target, source_stride, target_stride)`. Its pointers are to bytes, and its strides are the bytes between
two rows of the source and between two rows of the target.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from llvmlite import ir
from numba import types

from ..native.simd import I64, Definition, indices, primitive

SHUFFLE_BYTES = 16  # x86 shuffles are cheap only within a part of a register that is this wide


class CopyTile(NamedTuple):
    emit: Callable[..., None]  # `transpose`, `interleave`, `deinterleave` or `gather`
    width: int  # of an element, in bytes
    across: int
    down: int
    stride: int = 1  # between the source elements of a `gather`
    downward: bool = False  # whether the inner loop over tiles goes down a plane, and not across it


class _TileMemory:
    """Emits the IR to load, shuffle and store unaligned vectors of integers that are `width` bytes wide."""

    def __init__(self, builder: ir.IRBuilder, width: int) -> None:
        self.builder, self.width = builder, width

    def _address(self, pointer: ir.Value, lanes: int, element: int, row: int, row_stride: ir.Value) -> ir.Value:
        offset = self.builder.add(
            I64(element * self.width), self.builder.mul(I64(row), I64(0) if row_stride is None else row_stride)
        )
        kind = ir.VectorType(ir.IntType(8 * self.width), lanes)
        return self.builder.bitcast(self.builder.gep(pointer, [offset]), kind.as_pointer())

    def load(
        self, pointer: ir.Value, lanes: int, element: int = 0, row: int = 0, row_stride: ir.Value = None
    ) -> ir.Value:
        return self.builder.load(self._address(pointer, lanes, element, row, row_stride), align=1)

    def store(self, vector: ir.Value, pointer: ir.Value, row: int = 0, row_stride: ir.Value = None) -> None:
        self.builder.store(vector, self._address(pointer, vector.type.count, 0, row, row_stride), align=1)

    def pick(self, first: ir.Value, second: ir.Value, order: Sequence[int]) -> ir.Value:
        return self.builder.shuffle_vector(first, second, indices(order))

    def joined(self, vectors: Sequence[ir.Value]) -> ir.Value:
        """Concatenate the vectors. If their number is no power of two, the result has unused lanes at its end."""
        while len(vectors) > 1:
            pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]])
            vectors = [self.pick(first, second, range(2 * first.type.count)) for first, second in pairs]
        return vectors[0]


def transpose(
    tile: CopyTile,
    memory: _TileMemory,
    source: ir.Value,
    target: ir.Value,
    source_stride: ir.Value,
    target_stride: ir.Value,
) -> None:
    """`down` source rows of `across` elements become `across` target rows.

    The loads put a square into each part of the registers, so no shuffle has to cross parts.
    """
    side, lanes = min(tile.across, SHUFFLE_BYTES // tile.width), tile.down
    low = [part + i // 2 + i % 2 * lanes for part in range(0, lanes, side) for i in range(side)]
    zips = low, [lane + side // 2 for lane in low]
    for column in range(0, tile.across, side):
        rows = [
            memory.joined([memory.load(source, side, column, row, source_stride) for row in range(first, lanes, side)])
            for first in range(side)
        ]
        for _ in range(side.bit_length() - 1):
            rows = [memory.pick(a, b, order) for a, b in zip(rows, rows[side // 2 :]) for order in zips]
        for row, vector in enumerate(rows):
            memory.store(vector, target, column + row, target_stride)


def interleave(
    tile: CopyTile, memory: _TileMemory, source: ir.Value, target: ir.Value, source_stride: ir.Value, _: ir.Value
) -> None:
    """Transpose a few rows into a contiguous target: the rows `aaaa` and `bbbb` become `abababab`."""
    rows = memory.joined([memory.load(source, tile.across, 0, row, source_stride) for row in range(tile.down)])
    order = [row * tile.across + column for column in range(tile.across) for row in range(tile.down)]
    memory.store(memory.pick(rows, rows, order), target)


def deinterleave(
    tile: CopyTile, memory: _TileMemory, source: ir.Value, target: ir.Value, _: ir.Value, target_stride: ir.Value
) -> None:
    """Transpose a contiguous source of short rows: `abababab` becomes the rows `aaaa` and `bbbb`."""
    count = tile.across * tile.down
    rows = memory.load(source, count)
    for column in range(tile.across):
        memory.store(memory.pick(rows, rows, range(column, count, tile.across)), target, column, target_stride)


def gather(tile: CopyTile, memory: _TileMemory, source: ir.Value, target: ir.Value, *_: ir.Value) -> None:
    """Fill one target row from source elements that are `stride` apart: -1 reverses, 0 repeats and 2 skips."""
    lanes = tile.across
    if tile.stride == 2:  # the second load overlaps the first, to end on the last element wanted
        order = [2 * lane + (2 * lane >= lanes) for lane in range(lanes)]
        vector = memory.pick(memory.load(source, lanes), memory.load(source, lanes, lanes - 1), order)
    else:
        first = min(tile.stride, 0) * (lanes - 1)
        vector = memory.load(source, lanes if tile.stride else 1, first)
        vector = memory.pick(vector, vector, [lane * tile.stride - first for lane in range(lanes)])
    memory.store(vector, target)


def mover(tile: CopyTile) -> Callable[..., None]:
    @primitive
    def move(*argument_types: types.Type) -> Definition:
        return types.void, lambda e, *values: tile.emit(tile, _TileMemory(e.builder, tile.width), *values)

    return move
