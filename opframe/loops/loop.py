"""A loop: the tensors that a rule gives, and the places that must be checked before it runs."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from opframe.errors import ShapeError
from opframe.loops import nodes, places, rewriting
from opframe.loops.nodes import Node
from opframe.schema.size import Dim, Size, substitute
from opframe.schema.tensor import DType

T = TypeVar("T")
Sizes = Mapping[str, int]  # the values of a loop's symbolic sizes


class Check(NamedTuple):
    """A place that must lie on its axis."""

    place: Node
    size: Node
    indices: tuple[Node, ...]  # those of the whole access: if one of them is empty, it never happens
    access: str  # such as "reads axis 2 of X"
    location: str

    def is_moot(self, sizes: Sizes) -> bool:
        return any(substitute(index.extent, sizes) == 0 for index in self.indices)

    def require(self, lowest: int, highest: int, sizes: Sizes) -> None:
        size = substitute(nodes.dim_of(self.size), sizes)
        if lowest < 0 or highest >= size:
            raise ShapeError(
                f"its rule {self.access} at {lowest if lowest < 0 else highest}, but that axis has a size of {size}"
                f"\n  in the rule at {self.location}"
            )


class Loop:
    """`inputs` are Arrays, each named by its position. The sizes may be symbolic."""

    def __init__(
        self, outputs: tuple[Node, ...], inputs: tuple[Node | None, ...], checks: tuple[Check, ...] = ()
    ) -> None:
        self.outputs, self.inputs, self.checks = outputs, inputs, checks
        steps = nodes.walk([*outputs, *filter(None, inputs)])
        shapes = [dim for step in steps if step.op in ("Array", "Scatter") for dim in step.shape]
        self._extents = dict.fromkeys([*shapes, *(step.extent for step in steps if step.op == "Index")])
        used = [*self._extents, *(step.attr for step in steps if step.op == "Size")]
        self.dims = [dim for dim in dict.fromkeys(used) if isinstance(dim, Size)]  # all the symbolic sizes
        self._forms = [places.linear(check.place) for check in checks]

    def rewritten(self, change: Callable[[list[Node]], list[Node]]) -> "Loop":
        """`change` gets all the roots at once, and gives what replaces each."""
        listed = [root for check in self.checks for root in (check.place, check.size, *check.indices)]
        roots = iter(change([*self.outputs, *listed]))
        outputs = tuple(next(roots) for _ in self.outputs)
        checks = [
            Check(next(roots), next(roots), tuple(next(roots) for _ in check.indices), check.access, check.location)
            for check in self.checks
        ]
        return Loop(outputs, self.inputs, tuple(checks))

    def check_sizes(self, sizes: Sizes) -> None:
        """Refuse sizes at which an affine place leaves its tensor. The kernels rely on this, and never test one."""
        for extent in self._extents:
            if (value := substitute(extent, sizes)) < 0:
                raise ShapeError(f"its rule needs the size {extent} to be 0 or more, but it is {value}")
        for check, form in zip(self.checks, self._forms):
            if form.is_affine and not check.is_moot(sizes):
                lowest, highest = substitute(places.reach(form, lambda dim: substitute(dim, sizes)), sizes)
                check.require(lowest, highest, sizes)

    def open_checks(self, sizes: Sizes) -> list[Check]:
        """Those that only computing the places can settle."""

        def may_fail(check: Check) -> bool:
            lowest, highest = places.bounds(check.place, sizes)
            return bool(lowest < 0 or highest >= substitute(nodes.dim_of(check.size), sizes))

        pairs = zip(self.checks, self._forms)
        return [check for check, form in pairs if not form.is_affine and not check.is_moot(sizes) and may_fail(check)]


class BoundLoop(NamedTuple):
    """A loop with the sizes of one call. Those are symbolic too while a net is being built."""

    loop: Loop
    sizes: Mapping[str, Dim]

    @property
    def known_sizes(self) -> Sizes:
        """Those that are numbers, as all are in a call that is being planned or run."""
        return {name: size for name, size in self.sizes.items() if not isinstance(size, Size)}


@functools.lru_cache(maxsize=256)
def extremes_of(loop: Loop, checks: tuple[Check, ...]) -> Loop:
    """A loop that gives the lowest and the highest place of each check, in turn."""
    ends = [nodes.reduce(kind, c.place, nodes.in_order(c.place.free)) for c in checks for kind in ("Min", "Max")]
    return Loop(tuple(nodes.build(end, []) for end in ends), loop.inputs)


class Formula(NamedTuple):
    """The simplest kind of loop: values with no index, of operands with no axis. It is what a pointwise rule gives."""

    results: tuple[Node, ...]
    operand_dtypes: tuple[DType, ...]

    @property
    def dtype(self) -> DType:
        return self.results[0].dtype

    @property
    def steps(self) -> list[Node]:
        """Its constants and primitives, each after its operands."""
        return [step for step in nodes.walk(self.results, _is_operand) if not _is_operand(step)]

    def on(self, operands: Sequence[Node]) -> list[Node]:
        """Its results for other values."""
        return rewriting.replace(self.results, dict(zip(operands_of(self.operand_dtypes), operands)))

    def evaluate(self, operands: Sequence[T], apply: Callable[..., T]) -> list[T]:
        """Its results for values of any kind: `apply(step, *its operands)` does each of the steps."""
        values = dict(zip(operands_of(self.operand_dtypes), operands))
        for step in self.steps:
            values[step] = apply(step, *(values[arg] for arg in step.args))
        return [values[result] for result in self.results]

    def __repr__(self) -> str:
        return f"Formula({spelling(self.results)}, {self.operand_dtypes})"


def _is_operand(step: Node) -> bool:
    return step.op == "Read"


def operands_of(dtypes: Sequence[DType]) -> list[Node]:
    return [nodes.read(nodes.array(position, (), dtype), ()) for position, dtype in enumerate(dtypes)]


def spelling(roots: Sequence[Node], spell: Callable[[Node], object] = lambda found: found.attr) -> str:
    """Text that is the same for nodes that compute the same in the same way, in any process."""
    numbers: dict[Node, int] = {}
    lines = []
    for found in nodes.walk(roots):
        numbers[found] = len(numbers)
        if found.op == "Index":  # serial numbers differ from process to process, so they are left out
            attr = spell(nodes.size(found.extent))
        else:
            attr = found.attr[1] if found.op == "State" else spell(found)
        lines.append(f"{found.op}:{found.dtype.name}{[numbers[arg] for arg in found.args]}{attr!r}")
    return f"{' '.join(lines)} -> {[numbers[root] for root in roots]}"
