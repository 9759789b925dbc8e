"""Running a loop in NumPy, as it was written. This is the reference that the generated kernels are held to.

Each value becomes an array with an axis for each of its free indices, so it needs memory for all of their points.
"""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from opframe.loops import nodes
from opframe.loops.loop import Loop, Sizes
from opframe.loops.nodes import Node
from opframe.loops.primitives import compute, identity_of
from opframe.schema.size import substitute
from opframe.schema.tensor import Array, DType

_UFUNCS: dict[str, np.ufunc] = {"Add": np.add, "Mul": np.multiply, "Max": np.maximum, "Min": np.minimum}


def interpret(loop: Loop, sizes: Sizes, inputs: Sequence[Array | None]) -> list[Array]:
    run = _Run(sizes, inputs)
    with np.errstate(all="ignore"):
        for check in loop.open_checks(sizes):
            at = run.evaluate(check.place)
            check.require(int(at.min()), int(at.max()), sizes)
        return [run.evaluate(output) for output in loop.outputs]


def _aligned(values: Array, own: Sequence[Node], indices: Sequence[Node]) -> Array:
    """Transpose an array over the indices `own` to the order of `indices`, with an axis of 1 for each that it lacks."""
    moved = values.transpose([own.index(index) for index in indices if index in own])
    return moved[(*(slice(None) if index in own else None for index in indices), ...)]


def _total_dtype(combine: str, dtype: DType) -> DType:
    return np.dtype(np.float64) if dtype.kind == "f" and combine in ("Add", "Mul") else dtype


class _Run:
    def __init__(self, sizes: Sizes, inputs: Sequence[Array | None]) -> None:
        self.sizes, self.inputs = sizes, inputs
        self.known: dict[Node, Array] = {}
        self.histories: dict[Node, list[Array]] = {}

    def evaluate(self, root: Node) -> Array:
        for step in nodes.walk([root], self.known.__contains__):
            if step not in self.known and not step.open_scans and step.op != "Term":
                self.known[step] = self._compute(step, self.known.__getitem__, {})
        return self.known[root]

    def _shape(self, indices: Sequence[Node], narrowed: Mapping[Node, int]) -> list[int]:
        return [1 if index in narrowed else substitute(index.extent, self.sizes) for index in indices]

    def _compute(self, step: Node, value_of: Callable[[Node], Array], narrowed: Mapping[Node, int]) -> Array:
        """The array of one node, from those of its arguments. In a scan's step, `narrowed` holds the scan's index."""

        def over(value: Node, indices: Sequence[Node]) -> Array:
            aligned = _aligned(value_of(value), nodes.in_order(value.free), indices)
            return np.broadcast_to(aligned, self._shape(indices, narrowed))

        free, dtype = nodes.in_order(step.free), step.dtype
        match step.op:
            case "Constant":
                return np.asarray(step.number)
            case "Size":
                return np.asarray(nodes.size(substitute(step.attr, self.sizes)).number)
            case "Index":
                return np.arange(*self._shape([step], {}), dtype=dtype)
            case "Array":
                return np.asarray(self.inputs[step.attr[0]]).reshape(substitute(step.shape, self.sizes))
            case "Build":
                return over(step.args[0], step.bound).reshape(substitute(step.shape, self.sizes))
            case "Read":
                tensor, at = self.known[step.args[0]], [over(place, free) for place in step.places]
                result, ok = np.zeros(self._shape(free, narrowed), dtype), _inside(at, tensor.shape)
                result[ok] = tensor[tuple(place[ok] for place in at)]
                return result
            case "Reduce":
                combine, axes = step.combine, tuple(range(len(step.bound)))
                values, start = over(step.args[0], (*step.bound, *free)), identity_of(combine, dtype)
                total = _UFUNCS[combine].reduce(values, axes, _total_dtype(combine, dtype), initial=start)
                return np.asarray(total, dtype)
            case "Scatter":
                shape, combine = substitute(step.shape, self.sizes), step.combine
                result = np.full((1, *shape), identity_of(combine, dtype), _total_dtype(combine, dtype))
                for term in step.args:
                    values, *at = (over(value, term.bound) for value in (term.args[0], *term.places))
                    ok = np.broadcast_to(_inside(at, shape), values.shape)
                    _UFUNCS[combine].at(result, (np.zeros(ok.sum(), int), *(place[ok] for place in at)), values[ok])
                return result.reshape(shape).astype(dtype)
            case "Recurrence":
                self.histories[step] = self._history(step)
                return np.asarray(True)
            case "Scan":
                (recurrence,), (position, before) = step.args, step.attr
                history: Array = self.histories[recurrence][position]
                unused_row = -1 if before != recurrence.is_reverse else 0
                return np.delete(history, unused_row, free.index(recurrence.args[0]))
        return compute(step.op, [over(operand, free) for operand in step.args], dtype)

    def _history(self, recurrence: Node) -> list[Array]:
        """Each item of a scan's state at every `t`, with its start as a first row, or in reverse a last one."""
        t, (states, starts, steps) = recurrence.args[0], recurrence.scan_parts()
        free = nodes.in_order(recurrence.free)
        inner = [step for step in nodes.walk(steps, lambda found: not found.open_scans) if step.open_scans]
        values: dict[Node, Array] = {}

        def value_of(value: Node) -> Array:
            if value.open_scans:
                return values[value]
            whole = self.known[value]
            return whole.take([moment], nodes.in_order(value.free).index(t)) if t in value.free else whole

        def spread(parts: Sequence[Node]) -> list[Array]:
            shape = self._shape(free, {t: 0})
            return [np.broadcast_to(_aligned(value_of(p), nodes.in_order(p.free), free), shape) for p in parts]

        history = [spread(starts)]
        for moment in range(*self._shape([t], {}))[:: -1 if recurrence.is_reverse else 1]:
            values = dict(zip(states, history[-1]))
            for step in inner:
                if step.op != "State":
                    values[step] = self._compute(step, value_of, {t: moment})
            history.append(spread(steps))
        return [np.concatenate(part[:: -1 if recurrence.is_reverse else 1], free.index(t)) for part in zip(*history)]


def _inside(at: Sequence[Array], shape: Sequence[int]) -> Array:
    by_axis = [(place >= 0) & (place < size) for place, size in zip(at, shape)]
    return np.asarray(np.logical_and.reduce(by_axis, dtype=bool))
