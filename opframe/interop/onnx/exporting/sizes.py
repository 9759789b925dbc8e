"""Writes symbolic sizes as int64 values of the file, and the nodes that take sizes."""

import functools
import itertools
import operator
from collections.abc import Mapping, Sequence

import numpy as np

from opframe.errors import FormatError
from opframe.interop.onnx.exporting.builder import Builder, OnnxValue
from opframe.loops.primitives import INT64
from opframe.schema.size import Dim, Size, _Atom, _from_atom, at_least, names_in, substitute, symbol
from opframe.schema.tensor import DType, Shape


class SizeValues:
    """The sizes of one graph. Each is read off a tensor that has it as an axis, or is computed from its parts.

    In a body, `given` says what some names stand for in the `outer` graph.
    """

    def __init__(
        self, builder: Builder, outer: "SizeValues | None" = None, given: Mapping[str, Dim] | None = None
    ) -> None:
        self.builder, self._graph, self._outer, self._given = builder, builder.graph, outer, given or {}
        self._axes: dict[Size, tuple[OnnxValue, int]] = {}
        self._values: dict[Dim, OnnxValue] = {}

    def note(self, tensor: OnnxValue, shape: Shape) -> None:
        """Records a tensor from whose shape sizes can be read."""
        for axis, size in enumerate(shape):
            if isinstance(size, Size):
                self._axes.setdefault(size, (tensor, axis))

    def define(self, size: Dim, value: OnnxValue) -> None:
        self._values[size] = value

    def one(self, size: Dim) -> OnnxValue:
        """Gives the size as a vector of one int64."""
        if not isinstance(size, Size):
            return self.builder.ints([size])
        if self._outer and set(names_in(size)) <= self._given.keys():
            with self.builder.inside(self._outer._graph):
                return self._outer.one(substitute(size, self._given))
        if size not in self._values:
            with self.builder.inside(self._graph):
                self._values[size] = self._read(size) if size in self._axes else self._computed(size)
        return self._values[size]

    def scalar(self, size: Dim) -> OnnxValue:
        if isinstance(size, Size):
            return self.builder.op("Squeeze", self.one(size), self.builder.ints([0]))
        return self.builder.constant(size, INT64)

    def vector(self, sizes: Sequence[Dim]) -> OnnxValue:
        parts: list[OnnxValue] = []
        for is_fixed, run in itertools.groupby(sizes, lambda size: not isinstance(size, Size)):
            items = list(run)
            parts += [self.builder.constant(np.array(items), INT64)] if is_fixed else map(self.one, items)
        if len(parts) > 1:
            return self.builder.op("Concat", *parts, axis=0)
        return parts[0] if parts else self.builder.ints([])

    def reshape(self, x: OnnxValue, shape: Sequence[Dim], old: Shape = ()) -> OnnxValue:
        """Where it can, it writes the shape as a constant, with a -1 or with the 0s that copy sizes of `old`."""
        builder = self.builder
        if 0 not in shape:
            copying = [0 if isinstance(n, Size) and old[k : k + 1] == (n,) else n for k, n in enumerate(shape)]
            for written in (copying, [-1 if isinstance(n, Size) else n for n in shape]):
                if not any(names_in(tuple(written))) and written.count(-1) < 2:
                    return builder.op("Reshape", x, self.vector(written))
        return builder.op("Reshape", x, self.vector(shape), allowzero=1)

    def expand(self, x: OnnxValue, shape: Sequence[Dim]) -> OnnxValue:
        if 0 in shape:  # ONNX Runtime drops an Expand from 1 to 0
            return self.full(shape, 0, x.dtype)
        return self.builder.op("Expand", x, self.vector(shape))

    def full(self, shape: Sequence[Dim], number: float, dtype: DType) -> OnnxValue:
        return self.builder.node("ConstantOfShape", [self.vector(shape)], [dtype], value=np.full(1, number, dtype))[0]

    def arange(self, length: Dim) -> OnnxValue:
        return self.builder.op("Range", 0, self.scalar(length), 1)

    def _read(self, size: Size) -> OnnxValue:
        tensor, axis = self._axes[size]
        return self.builder.node("Shape", [tensor], [INT64], start=axis, end=axis + 1)[0]

    def _computed(self, size: Size) -> OnnxValue:
        terms = []
        for atoms, coefficient in size._terms.items():
            if _is_lone(size, atoms):
                return self._atom(atoms[0])
            factors = [*map(_from_atom, atoms), *([coefficient] if coefficient != 1 or not atoms else [])]
            terms.append(functools.reduce(operator.mul, map(self.one, factors)))
        return functools.reduce(operator.add, terms)

    def _atom(self, atom: _Atom) -> OnnxValue:
        if atom.kind == "name":
            return self._solved(atom.text)
        builder, operands = self.builder, [self.one(operand) for operand in atom.operands]
        if atom.kind == "broadcast":
            return functools.reduce(lambda a, b: builder.where(a.equals(1), b, a), operands)
        if atom.kind != "//":
            return builder.op(atom.kind.title(), *operands)
        (dividend, divisor), (top, bottom) = atom.operands, operands
        if not at_least(divisor, 1):  # a branch that is not taken may divide by 0
            bottom = (
                builder.op("Max", bottom, 1) if at_least(divisor, 0) else builder.where(bottom.equals(0), 1, bottom)
            )
        is_truncation = at_least(dividend, 0) and at_least(divisor, 0)
        return (top if is_truncation else top - builder.op("Mod", top, bottom)) / bottom

    def _solved(self, name: str) -> OnnxValue:
        """Computes a name that is no tensor's axis, from an axis such as `2*H + 1`."""
        for size in [size for size in self._axes if name in names_in(size)]:
            offset = substitute(size, {name: 0})
            slope = substitute(size, {name: 1}) - offset
            if size == offset + slope * symbol(name):
                whole = self._read(size)
                axis = self._axes.pop(size)  # the other names must not be solved from it in turn
                try:
                    return (whole - self.one(offset)) / self.one(slope)
                finally:
                    self._axes[size] = axis
        raise FormatError(f"no input's shape gives the size {name} a value")


def _is_lone(size: Size, atoms: tuple[_Atom, ...]) -> bool:
    return len(atoms) == 1 and size == atoms[0].text
