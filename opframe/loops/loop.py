"""What tracing gives: a `Loop` for an indexed rule, and a `Formula` for a pointwise one."""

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
    """A place that must lie in `range(size)`, or else the call is refused."""

    place: Node
    size: Node
    indices: tuple[Node, ...]  # the indices of the whole access, which never happens if one of them is empty
    access: str  # such as "reads axis 2 of X"
    location: str  # the file and line in the rule

    @property
    def roots(self) -> tuple[Node, ...]:
        return self.place, self.size, *self.indices

    def is_moot(self, sizes: Sizes) -> bool:
        """Whether the access never happens at these sizes."""
        return any(substitute(index.extent, sizes) == 0 for index in self.indices)

    def require(self, lowest: int, highest: int, sizes: Sizes) -> None:
        """Raise a ShapeError unless the lowest and the highest value of the place both lie on its axis."""
        size = substitute(nodes.dim_of(self.size), sizes)
        if lowest < 0 or highest >= size:
            raise ShapeError(
                f"its rule {self.access} at {lowest if lowest < 0 else highest}, but that axis has a size of {size}"
                f"\n  in the rule at {self.location}"
            )


class Loop:
    """The output tensors of a rule as nodes, with the checks that must pass before they are computed.

    `inputs` has an Array for each input of the op, or `None` for an absent one. The sizes are names such as
    `X.shape[0]`, so one loop serves every shape.
    """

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
        """The loop with other nodes. `change` gets the outputs and the checks' nodes in one list, and maps each."""
        listed = [root for check in self.checks for root in check.roots]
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
        """The checks that the sizes cannot settle, such as that of `X[ids[i]]`. Their places must be computed."""

        def may_fail(check: Check) -> bool:
            lowest, highest = places.bounds(check.place, sizes)
            return bool(lowest < 0 or highest >= substitute(nodes.dim_of(check.size), sizes))

        pairs = zip(self.checks, self._forms)
        return [check for check, form in pairs if not form.is_affine and not check.is_moot(sizes) and may_fail(check)]


class BoundLoop(NamedTuple):
    """A loop, and what its sizes are in one call. While a net is being built, those may be the net's symbolic sizes."""

    loop: Loop
    sizes: Mapping[str, Dim]

    @property
    def known_sizes(self) -> Sizes:
        """The sizes that are plain numbers. In a call that is being planned or run, all of them are."""
        return {name: size for name, size in self.sizes.items() if not isinstance(size, Size)}


@functools.lru_cache(maxsize=256)
def extremes_of(loop: Loop, checks: tuple[Check, ...]) -> Loop:
    """A loop that gives the lowest and the highest place of each check, in turn."""
    ends = [nodes.reduce(kind, c.place, nodes.in_order(c.place.free)) for c in checks for kind in ("Min", "Max")]
    return Loop(tuple(nodes.build(end, []) for end in ends), loop.inputs)


class Formula(NamedTuple):
    """What a pointwise rule computes: scalar results from scalar operands, with no indices.

    `rules.broadcast` turns it into a `Loop` for given shapes.
    """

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
        """Its results, with these nodes in the place of its operands."""
        return rewriting.replace(self.results, dict(zip(operands_of(self.operand_dtypes), operands)))

    def evaluate(self, operands: Sequence[T], apply: Callable[..., T]) -> list[T]:
        """Its results for operands of any type, such as arrays or LLVM values. `apply(step, *args)` does one step."""
        values = dict(zip(operands_of(self.operand_dtypes), operands))
        for step in self.steps:
            values[step] = apply(step, *(values[arg] for arg in step.args))
        return [values[result] for result in self.results]

    def __repr__(self) -> str:
        return f"Formula({spelling(self.results)}, {self.operand_dtypes})"


def _is_operand(step: Node) -> bool:
    return step.op == "Read"


def operands_of(dtypes: Sequence[DType]) -> list[Node]:
    """The nodes that stand for a formula's operands. Each is a Read of an Array with no axes."""
    return [nodes.read(nodes.array(position, (), dtype), ()) for position, dtype in enumerate(dtypes)]


def spelling(roots: Sequence[Node], spell: Callable[[Node], object] = lambda found: found.attr) -> str:
    """The graph as text, for the key of a cache. It is the same in every process for nodes of the same structure.

    `spell` gives what is written for a node's attribute, so a caller can leave out what its code does not depend on.
    """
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
