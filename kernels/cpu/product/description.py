"""A product, described by the sizes of its axes and their strides in each array."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Literal, NamedTuple

import numpy as np

from opframe.schema.size import Dim
from opframe.schema.tensor import DType

from . import microkernel
from .grids import merged
from .microkernel import PLAIN, Registers, Update
from .panels import NR, panel_table


class Axis(NamedTuple):
    """An axis of a product, with its stride in each array. The stride is 0 in an array that lacks the axis."""

    size: int
    left: int = 0
    right: int = 0
    result: int = 0
    bias: int = 0


def along(axes: Sequence[Axis], array: Literal["left", "right", "result", "bias"]) -> list[tuple[int, int]]:
    """Returns the size of each axis, and its stride in one array."""
    return [(axis.size, getattr(axis, array)) for axis in axes]


def count(axes: Sequence[Axis]) -> int:
    total = 1
    for axis in axes:
        total *= axis.size
    return total


@lru_cache(maxsize=256)
def _widths(registers: Registers, dtype: DType, columns: int, update: Update) -> tuple[int, int]:
    """Returns the width of all the panels together, and that of the widest."""
    widths = panel_table(registers, dtype, columns, update)[:, NR].tolist()
    return sum(widths), max(widths, default=0)


@dataclass(frozen=True)
class Product:
    """The batch, the rows and K are each any number of axes, outermost first. Strides may be 0 or negative.

    The package's docstring says which strides must be 1. A row-major 5 x 3 matrix times a 3 x 7 one has

        rows=(Axis(5, left=3, result=7),), k=(Axis(3, left=1, right=7),), columns=Axis(7, right=1)
    """

    dtype: DType
    batch: tuple[Axis, ...]
    rows: tuple[Axis, ...]
    k: tuple[Axis, ...]
    columns: Axis
    true_rows: Dim | None = None  # the symbolic count, where `rows` has only the largest of a class of sizes
    registers: Registers = field(default_factory=lambda: microkernel.REGISTERS)
    update: Update = PLAIN

    @property
    def row_count(self) -> Dim:
        return count(self.rows) if self.true_rows is None else self.true_rows

    @property
    def panels(self) -> np.ndarray:
        return panel_table(self.registers, self.dtype, self.columns.size, self.update)

    @property
    def width(self) -> int:
        """The columns of all the panels, each of which is a whole number of vectors."""
        return _widths(self.registers, self.dtype, self.columns.size, self.update)[0]

    @property
    def widest_panel(self) -> int:
        return _widths(self.registers, self.dtype, self.columns.size, self.update)[1]

    @property
    def matrices(self) -> list[Axis]:
        """The batch axes that the right operand is not broadcast along."""
        return [axis for axis in self.batch if axis.right]

    @property
    def packed_size(self) -> int:
        return count(self.matrices) * count(self.k) * self.width

    @property
    def is_staged(self) -> bool:
        return k_runs(self)[2] != self.update.left_stride

    @property
    def is_empty(self) -> bool:
        return count([*self.batch, *self.rows, self.columns]) == 0


@lru_cache(maxsize=8)
def k_runs(product: Product) -> tuple[np.ndarray, int, int]:
    """Divides K, in a row of the left operand, into equal runs. Returns their starts, length and inner stride.

    For a 3 x 3 window on 8 channels of an image 10 pixels wide, it gives `([0, 80, 160], 24, 1)`. An inner stride
    that the microkernel does not take means that the left operand is transposed, and must be staged.
    """
    *outer, (length, inner) = merged(along(product.k, "left"))
    is_transposed = not outer and merged(along(product.rows, "left")) == [(count(product.rows), 1)]
    if length < 2:
        inner = product.update.left_stride
    elif inner != product.update.left_stride and not (is_transposed and product.update == PLAIN):
        outer, length, inner = [*outer, (length, inner)], 1, product.update.left_stride
    starts = np.zeros(1, np.int64)
    for size, stride in outer:
        starts = np.add.outer(starts, np.arange(size) * stride).ravel()
    return starts, length, inner
