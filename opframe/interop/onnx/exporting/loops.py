"""Writes a loop of the loop IR, such as an indexed rule gives, in ONNX's ops.

As in the interpreter, each value becomes a whole tensor, with an axis for each of its free indices.
"""

import copy
import functools
import math
import operator
from collections.abc import Sequence

from opframe.interop.onnx.exporting.builder import OnnxGraph, OnnxValue
from opframe.interop.onnx.exporting.primitives import only_nan, primitive, reduce
from opframe.interop.onnx.exporting.sizes import SizeValues
from opframe.loops import nodes, places
from opframe.loops.loop import BoundLoop
from opframe.loops.nodes import Node, in_order
from opframe.loops.primitives import BOOL, INT64, identity_of
from opframe.schema.size import Dim, at_least, substitute
from opframe.schema.tensor import Shape


def write_loop(bound: BoundLoop, inputs: Sequence[OnnxValue | None], sizes: SizeValues) -> list[OnnxValue]:
    writer = _LoopWriter(bound, inputs, sizes)
    for step in nodes.walk(bound.loop.outputs):
        if not step.open_scans and step.op != "Term":
            writer.write(step)
    return [writer.values[output] for output in bound.loop.outputs]


class _LoopWriter:
    def __init__(self, bound: BoundLoop, inputs: Sequence[OnnxValue | None], sizes: SizeValues) -> None:
        self.bound, self.inputs, self.sizes, self.builder = bound, inputs, sizes, sizes.builder
        self.values: dict[Node, OnnxValue] = {}
        self.histories: dict[Node, list[OnnxValue]] = {}
        self.narrowed: Node | None = None  # inside a scan's step, its index has one point

    def _dim(self, dim: Dim) -> Dim:
        resolved: Dim = substitute(dim, self.bound.sizes)
        return resolved

    def _shape(self, indices: Sequence[Node]) -> Shape:
        return tuple(1 if index is self.narrowed else self._dim(index.extent) for index in indices)

    def _moved(self, x: OnnxValue, own: Sequence[Node], indices: Sequence[Node]) -> OnnxValue:
        """Rearranges a tensor over the indices `own` to have the axes of `indices`. Those that it lacks get a size of
        1.
        """
        moved = self.builder.transpose(x, [own.index(index) for index in indices if index in own])
        return self.builder.unsqueeze(moved, [axis for axis, index in enumerate(indices) if index not in own])

    def _aligned(self, value: Node, indices: Sequence[Node]) -> OnnxValue:
        """Gives the value's tensor, with its axes arranged to broadcast over the indices."""
        return self._moved(self.values[value], in_order(value.free), indices) if value.free else self.values[value]

    def _over(self, value: Node, indices: Sequence[Node]) -> OnnxValue:
        """Gives the value's tensor, broadcast to an axis of full size for each of the indices."""
        aligned = self._aligned(value, indices)
        return aligned if value.free == set(indices) else self.sizes.expand(aligned, self._shape(indices))

    def write(self, step: Node) -> None:
        if step.op == "Recurrence":
            self.histories[step] = self._history(step)
        else:
            self.values[step] = self._value(step)

    def _value(self, step: Node) -> OnnxValue:
        free = in_order(step.free)
        match step.op:
            case "Constant":
                return self.builder.constant(step.number)
            case "Size":
                return self.sizes.scalar(self._dim(step.attr))
            case "Index":
                return self.sizes.arange(self._dim(step.extent))
            case "Array":
                given = self.inputs[int(step.attr[0])]
                assert given is not None
                return given
            case "Build":
                whole = self._over(step.args[0], step.bound)
                return whole if set(step.attr) <= {1} else self.sizes.reshape(whole, [*map(self._dim, step.shape)])
            case "Read":
                return self._read(step)
            case "Reduce":
                return self._product(step) or self._reduction(step)
            case "Scatter":
                return self._scatter(step)
            case "Scan":
                (recurrence,), (position, before) = step.args, step.attr
                return self.histories[recurrence][int(2 * position + before)]
        return primitive(step.op, [self._aligned(operand, free) for operand in step.args], step.dtype)

    def _is_inside(self, place: Node, size: Dim) -> bool:
        ends = places.reach(form, self._dim) if (form := places.linear(place)).is_affine else None
        return ends is not None and bool(at_least(ends[0], 0) and at_least(size - 1, ends[1]))

    def _position(self, at: Sequence[Node], shape: Sequence[Dim], indices: Sequence[Node]) -> tuple[OnnxValue, bool]:
        """Gives the positions of the elements `at` in the flattened tensor, and whether any may be outside it.

        Those that are outside get the position just past the end.
        """
        terms, tests = [], []
        for axis, (place, size) in enumerate(zip(at, shape)):
            own, stride = self._aligned(place, indices).cast(INT64), math.prod(shape[axis + 1 :])
            terms.append(own if stride == 1 else own * self.sizes.scalar(stride))
            if not self._is_inside(place, size):
                tests.append((own >= 0) & (own < self.sizes.scalar(size)))
        position = functools.reduce(operator.add, terms) if terms else self.sizes.scalar(0)
        if not tests:
            return position, False
        end = self.sizes.scalar(math.prod(shape))
        return self.builder.where(functools.reduce(operator.and_, tests), position, end), True

    def _read(self, step: Node) -> OnnxValue:
        """Writes a read of a tensor. An axis that one index runs through stays; the rest are flattened and gathered
        from.
        """
        tensor, at, shape = self.values[step.args[0]], step.places, [*map(self._dim, step.args[0].shape)]

        def is_whole(axis: int) -> bool:
            index = at[axis]
            is_alone = sum(index in place.free for place in at) == 1
            return (
                index.op == "Index"
                and index is not self.narrowed
                and is_alone
                and self._shape([index]) == (shape[axis],)
            )

        whole = [axis for axis in range(len(at)) if is_whole(axis)]
        picked, own = [axis for axis in range(len(at)) if axis not in whole], [at[axis] for axis in whole]
        if picked:
            indices, rest = in_order(step.free.difference(own)), [shape[axis] for axis in whole]
            sizes = [shape[axis] for axis in picked]
            position, may_miss = self._position([at[axis] for axis in picked], sizes, indices)
            rows = self.builder.transpose(tensor, picked + whole)
            rows = rows if len(picked) == 1 else self.sizes.reshape(rows, [math.prod(sizes), *rest])
            if may_miss:
                rows = self.builder.op("Concat", rows, self.sizes.full([1, *rest], 0, step.dtype), axis=0)
            tensor, own = self.builder.op("Gather", rows, position), [*indices, *own]
        return self._moved(tensor, own, in_order(step.free))

    def _reduction(self, step: Node) -> OnnxValue:
        indices = in_order({*step.free, *step.bound})
        return reduce(step.attr.combine, self._over(step.args[0], indices), sorted(map(indices.index, step.bound)))

    def _product(self, step: Node) -> OnnxValue | None:
        """Writes a sum of products as a MatMul, which never holds all its terms. For any other sum it gives `None`."""
        term, summed = step.args[0], step.bound
        if (step.attr.combine, term.op, step.dtype.kind) != ("Add", "Mul", "f"):
            return None
        left, right = term.args
        rows, columns = in_order(left.free - right.free), in_order(right.free - left.free)
        if not (rows and columns and set(summed) <= left.free & right.free):
            return None
        batch = in_order((left.free & right.free).difference(summed))

        def matrices(factor: Node, first: Sequence[Node], second: Sequence[Node]) -> OnnxValue:
            shape = [math.prod(self._shape(group)) for group in (batch, first, second)]
            return self.sizes.reshape(self._over(factor, [*batch, *first, *second]), shape)

        own = [*batch, *rows, *columns]
        product = self.builder.op("MatMul", matrices(left, rows, summed), matrices(right, summed, columns))
        return self._moved(self.sizes.reshape(product, self._shape(own)), own, in_order(step.free))

    def _scatter(self, step: Node) -> OnnxValue:
        builder, sizes, shape, combine = self.builder, self.sizes, [*map(self._dim, step.shape)], step.attr[1]
        count = math.prod(shape)
        result = sizes.full([count + 1], identity_of(combine, step.dtype), step.dtype)
        for term in step.args:
            position = sizes.expand(self._position(term.places, shape, term.bound)[0], self._shape(term.bound))
            at, values = (sizes.reshape(x, [-1]) for x in (position, self._over(term.args[0], term.bound)))
            result = builder.op("ScatterElements", result, at, values, reduction=combine.lower())
            if combine in ("Max", "Min") and step.dtype.kind == "f":  # a runtime may pass over a NaN
                result = builder.op("ScatterElements", result, at, only_nan(values), reduction="add")
        return sizes.reshape(builder.op("Slice", result, sizes.one(0), sizes.one(count)), shape)

    def _history(self, recurrence: Node) -> list[OnnxValue]:
        """Writes a scan as a Loop. For each part of the state, it gives the values after each step, and those before
        it.
        """
        builder, t, (states, starts, steps) = self.builder, recurrence.args[0], recurrence.scan_parts()
        free, length, is_reversed = in_order(recurrence.free), self._dim(t.extent), recurrence.attr
        inner = copy.copy(self)
        inner.narrowed, inner.values = t, dict(self.values)
        shape, count = inner._shape(free), self.sizes.scalar(length)
        initial = [inner._over(start, free) for start in starts]
        with builder.inside(OnnxGraph(builder.graph)) as body:
            number, goes_on = builder.input("step", (), INT64), builder.input("goes_on", (), BOOL)
            moment = builder.unsqueeze(count - 1 - number if is_reversed else number, [0])
            before = [builder.input("state", shape, state.dtype) for state in states]
            inner.values.update(zip(states, before))
            for step in nodes.walk(steps, lambda found: not found.open_scans):
                if step.open_scans and step.op != "State":
                    inner.write(step)
                elif not step.open_scans and t in step.free:
                    axis = in_order(step.free).index(t)
                    inner.values[step] = builder.op("Gather", self.values[step], moment, axis=axis)
            after = [inner._over(step, free) for step in steps]
            stacked = [x for pair in zip(after, before) for x in pair]
            body.outputs += [(goes_on, ()), *((x, shape) for x in (*after, *stacked))]
        dtypes = [x.dtype for x in (*after, *stacked)]
        results = builder.node("Loop", [count, builder.constant(True), *initial], dtypes, body=body)[len(states) :]
        own = [t, *(index for index in free if index is not t)]
        results = [self.sizes.reshape(x, self._shape(own)) for x in results]
        return [self._moved(builder.flip(x) if is_reversed else x, own, free) for x in results]
