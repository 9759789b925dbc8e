"""Rough sizes and costs, by which a loop's schedule is chosen. They never affect what it computes."""

import collections
import functools
import math
from collections.abc import Iterable, Mapping, Sequence

from opframe.errors import ShapeError
from opframe.loops import nodes, places
from opframe.loops.nodes import Node
from opframe.schema.size import Dim, names_in, substitute
from opframe.schema.tensor import c_strides

# In simple instructions, for float32. Whatever is not listed costs 1.
_WEIGHTS = {
    "Constant": 0, "Size": 0, "Index": 0, "State": 0, "Recurrence": 0, "Div": 8, "Sqrt": 10, "Max": 2, "Min": 2,
    "Exp": 18, "Expm1": 18, "Log": 28, "Log1p": 36, "Tanh": 28, "Erf": 28, "Pow": 80, "Sin": 30, "Cos": 30,
    "Log2": 30, "Log10": 30, "Hypot": 30, "Atan2": 35, "Fmod": 100, "FloorDiv": 20, "Mod": 20,
}  # fmt: skip
_LARGEST_SMALL_TENSOR = 4  # times all of a loop's inputs and outputs

Levels = tuple[frozenset[Node], ...]  # the indices of the loops around a value, outermost first


def levels_needed(levels: Levels, value: Node) -> Levels:
    """Drop the innermost loops that the value does not depend on, since it is computed outside them."""
    while len(levels) > 1 and levels[-1].isdisjoint(value.free):
        levels = levels[:-1]
    return levels


def weight(step: Node) -> float:
    return 0 if nodes.is_tensor(step) else _WEIGHTS.get(step.op, 1)


class Estimates:
    """The sizes that a schedule is tuned for, and the costs at those sizes. The schedule is right for all others too.

    When steps serve a whole class of sizes, `sizes` has the largest of the class, and `true_sizes` has each as an
    expression in the net's symbolic sizes.
    """

    def __init__(
        self, sizes: Mapping[str, int], tensors: Iterable[Node] = (), true_sizes: Mapping[str, Dim] | None = None
    ) -> None:
        self.sizes, self.true_sizes = sizes, true_sizes
        self._known: dict[Dim, int] = {}
        self._extents: dict[Node, int] = {}
        self._tensors = list(tensors)

    @functools.cached_property
    def most_elements(self) -> int:
        return _LARGEST_SMALL_TENSOR * sum(self.elements(tensor) for tensor in self._tensors)

    def __call__(self, dim: Dim) -> int:
        if dim not in self._known:
            try:
                self._known[dim] = substitute(dim, self.sizes)
            except ShapeError:  # typical sizes need not broadcast or divide, as those of a real call do
                self._known[dim] = max(self.sizes[name] for name in names_in(dim))
        return self._known[dim]

    def with_sizes(self, more: Mapping[str, int]) -> "Estimates":
        return Estimates({**self.sizes, **more}, true_sizes=self.true_sizes and {**self.true_sizes, **more})

    def true(self, dim: Dim) -> Dim:
        return substitute(dim, self.true_sizes) if self.true_sizes else self(dim)

    def extent(self, index: Node) -> int:
        return self._extents.get(index) or self._extents.setdefault(index, max(self(index.extent), 1))

    def points(self, indices: Iterable[Node]) -> int:
        return math.prod(map(self.extent, indices))

    def elements(self, tensor: Node) -> int:
        return math.prod(max(self(dim), 1) for dim in tensor.shape)

    def is_small(self, indices: Iterable[Node]) -> bool:
        """Whether a value over these indices may be kept whole in memory."""
        return self.points(indices) <= self.most_elements

    def costs(self, roots: Iterable[Node]) -> dict[Node, float]:
        """For each node, the cost of computing it at one point, with nothing kept but tensors."""
        found: dict[Node, float] = {}
        for step in nodes.walk(roots, nodes.is_tensor):
            below = 0 if nodes.is_tensor(step) else sum(found[arg] for arg in set(step.args))
            repeats = self.points(step.bound) if step.op == "Reduce" else 1
            found[step] = min(weight(step) + below, 1e12) * repeats
        return found

    @staticmethod
    def work_by_indices(roots: Iterable[Node]) -> dict[frozenset[Node], float]:
        """The cost at one point of all the nodes that run over each set of indices."""
        found: dict[frozenset[Node], float] = collections.defaultdict(float)
        for step in nodes.walk(roots, nodes.is_tensor):
            found[step.free.union(step.bound) if step.op == "Reduce" else step.free] += weight(step)
        return found

    def work(self, roots: Iterable[Node]) -> float:
        """The cost of computing each node once for each point of its own indices."""
        return sum(cost * self.points(indices) for indices, cost in self.work_by_indices(roots).items())


@functools.lru_cache(maxsize=4096)
def strides_of(access: Node) -> places.Linear:
    """The position in memory of what a Read or a Load touches."""
    if access.op == "Load":
        return places.Linear(dict(zip(access.args[1:], access.attr.strides)), access.attr.offset)
    position = places.NOTHING
    for place, stride in zip(access.places, c_strides(access.args[0].shape)):  # type: ignore[arg-type]
        position = position.plus(places.linear(place), stride)
    return position


def memory_order(roots: Sequence[Node], indices: Iterable[Node], estimate: Estimates) -> tuple[Node, ...]:
    """The indices from the slowest to the fastest, as the largest accesses that have them lie in memory."""
    accesses = [step for step in nodes.walk(roots, nodes.is_tensor) if step.op in ("Read", "Load")]
    forms = [strides_of(access) for access in accesses]
    forms.sort(key=lambda form: (not form.is_affine, -len(form.terms)))
    order: list[Node] = []
    for form in forms:
        own = sorted((term for term in form.terms if term.op == "Index"), key=lambda i: abs(estimate(form.terms[i])))
        for position, index in enumerate(own):  # a new one goes just outside the next faster one
            if index not in order:
                order.insert(order.index(own[position - 1]) if position else len(order), index)
    wanted = nodes.in_order(indices)
    return (*(index for index in wanted if index not in order), *(index for index in order if index in wanted))
