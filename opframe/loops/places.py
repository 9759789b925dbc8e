"""What can be known about an integer value before a rule runs: its linear form, and its bounds."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from opframe.loops import nodes
from opframe.loops.nodes import Node
from opframe.loops.primitives import INT64
from opframe.schema.size import Dim, at_least, substitute

Interval = tuple[int, int]


class Linear(NamedTuple):
    """A sum of values times sizes, plus a size. `2 * y + ids[k] - 1` has the terms `{y: 2, ids[k]: 1}`."""

    terms: Mapping[Node, Dim]
    offset: Dim

    @property
    def is_affine(self) -> bool:
        """Whether every term is an index."""
        return all(term.op == "Index" for term in self.terms)

    def plus(self, other: "Linear", factor: Dim = 1) -> "Linear":
        """The form `self + other * factor`."""
        terms = dict(self.terms)
        for term, coefficient in other.terms.items():
            terms[term] = terms.get(term, 0) + coefficient * factor
        return Linear({term: c for term, c in terms.items() if c != 0}, self.offset + other.offset * factor)

    def value(self) -> Node:
        """The form as a node again."""
        products = [nodes.apply("Mul", term, nodes.size(coefficient)) for term, coefficient in self.terms.items()]
        return nodes.folded("Add", [*products, nodes.size(self.offset)])


NOTHING = Linear({}, 0)


def _is_linear_step(value: Node) -> bool:
    if value.op == "Mul":
        return any(nodes.dim_of(factor) is not None for factor in value.args)
    return value.op in ("Add", "Sub", "Neg") and value.dtype == INT64


@functools.lru_cache(maxsize=4096)
def linear(value: Node) -> Linear:
    """An integer value as a linear form. Whatever is not a sum, or a product with a size, becomes one term."""
    forms: dict[Node, Linear] = {}
    for step in nodes.walk([value], lambda candidate: not _is_linear_step(candidate)):
        if (dim := nodes.dim_of(step)) is not None:
            forms[step] = Linear({}, dim)
        elif not _is_linear_step(step):
            forms[step] = Linear({step: 1}, 0)
        elif step.op == "Mul":
            factor, scaled = sorted((forms[arg] for arg in step.args), key=lambda form: bool(form.terms))
            forms[step] = NOTHING.plus(scaled, factor.offset)
        else:
            left = NOTHING if step.op == "Neg" else forms[step.args[0]]
            forms[step] = left.plus(forms[step.args[-1]], 1 if step.op == "Add" else -1)
    return forms[value]


def reach(form: Linear, resolve: Callable[[Dim], Dim] = lambda dim: dim) -> tuple[Dim, Dim] | None:
    """The lowest and the highest value of an affine form, or `None` if the sign of a coefficient is unknown.

    `2 * i - j`, with `i` in range(N) and `j` in range(3), reaches from -2 to `2 * N - 2`. No index may be empty.
    """
    low = high = resolve(form.offset)
    for index, coefficient in form.terms.items():
        step = resolve(coefficient)
        if at_least(step, 0):
            high += step * (resolve(index.extent) - 1)
        elif at_least(0, step):
            low += step * (resolve(index.extent) - 1)
        else:
            return None
    return low, high


def is_surely_inside(place: Node, size: Dim) -> bool:
    """Whether the place lies in `range(size)`, whatever the sizes and the data are."""
    if place.op == "Index" and place.extent == size:
        return True
    ends = reach(form) if (form := linear(place)).is_affine else None
    return ends is not None and bool(at_least(ends[0], 0) and at_least(size - 1, ends[1]))


def mixed_radix(form: Linear, size: Dim) -> Sequence[Node] | None:
    """The indices of which this form is the row-major position, if it meets each element of `range(size)` once.

    With `i` in range(N) and `j` in range(3), `3 * i + j` and the size `3 * N` give `[i, j]`. `4 * i + j` gives `None`.
    """
    left, found = dict(form.terms), []
    stride: Dim = 1
    while digit := next((term for term, step in left.items() if step == stride and term.op == "Index"), None):
        found.append(digit)
        stride = left.pop(digit) * digit.extent
    return found[::-1] if found and not left and form.offset == 0 and stride == size else None


def bounds(value: Node, sizes: Mapping[str, int]) -> Interval:
    """An interval that holds every value that an integer can take at these sizes, whatever the data.

    This is interval arithmetic: `np.clip(ids[k], 0, 9)` gives (0, 9), and `ids[k]` gives the limits of its dtype.
    """
    known: dict[Node, Interval] = {}
    for step in nodes.walk([value], lambda candidate: candidate.dtype.kind != "i" or candidate.op == "Read"):
        if step.dtype.kind in "iub":
            widest = (0, 1) if step.dtype.kind == "b" else (np.iinfo(step.dtype).min, np.iinfo(step.dtype).max)
            found = _interval(step, [known.get(arg) for arg in step.args], sizes) if step.dtype.kind == "i" else None
            known[step] = found if found and widest[0] <= found[0] <= found[1] <= widest[1] else widest
    return known[value]


def _interval(step: Node, operands: Sequence[Interval | None], sizes: Mapping[str, int]) -> Interval | None:
    """The interval of one step from those of its operands, or `None` if nothing is known. It ignores overflow."""
    if step.op in ("Constant", "Size"):
        exact = int(step.number) if step.op == "Constant" else substitute(step.attr, sizes)
        return exact, exact
    if step.op == "Index":
        return 0, max(substitute(step.extent, sizes) - 1, 0)
    if step.op == "Reduce":
        is_empty = substitute(nodes.count_of(step.bound), sizes) == 0
        return operands[0] if step.combine in ("Max", "Min") and not is_empty else None
    match step.op, operands:
        case "Cast", [interval]:
            return interval
        case "Neg", [(a, b)]:
            return -b, -a
        case "Abs", [(a, b)]:
            return max(a, -b, 0), max(-a, b)
        case "Add", [(a, b), (c, d)]:
            return a + c, b + d
        case "Sub", [(a, b), (c, d)]:
            return a - d, b - c
        case "Mul", [(a, b), (c, d)]:
            return min(a * c, a * d, b * c, b * d), max(a * c, a * d, b * c, b * d)
        case "Max", [(a, b), (c, d)]:
            return max(a, c), max(b, d)
        case "Min", [(a, b), (c, d)]:
            return min(a, c), min(b, d)
        case "Where", [_, (a, b), (c, d)]:
            return min(a, c), max(b, d)
        case "FloorDiv", [(a, b), (c, d)] if c > 0:
            return min(a // c, a // d), max(b // c, b // d)
        case "Mod", [_, (c, d)] if c > 0:
            return 0, d - 1
    return None
