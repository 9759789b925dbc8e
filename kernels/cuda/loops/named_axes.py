"""Loops that a planner writes itself, for the cases of an op that the code generator serves as well as any kernel."""

from collections.abc import Hashable, Iterable, Mapping, Sequence

from opframe.loops import nodes
from opframe.loops.loop import BoundLoop, Loop
from opframe.loops.nodes import Node
from opframe.schema.size import symbol
from opframe.schema.tensor import DType

from ..indexing import ByAxis


class NamedLoop:
    """A builder of a loop that has one index for each named axis. This sums the rows of the input at slot 0:

    loop = NamedLoop({"row": 2, "column": 3})
    loop.giving(loop.sum(loop.read(0, dtype, ["row", "column"]), ["column"]), ["row"])
    """

    def __init__(self, sizes: ByAxis) -> None:
        self.index = {axis: nodes.index(symbol(str(axis))) for axis in sizes}
        self._sizes = {str(axis): size for axis, size in sizes.items()}
        self._inputs: dict[int, Node] = {}

    def read(
        self, slot: int, dtype: DType, axes: Sequence[Hashable], places: Mapping[Hashable, Node] | None = None
    ) -> Node:
        """Read a contiguous input that has these axes. Along those in `places` it is read there, and is 0 outside."""
        places = places or {}
        self._inputs[slot] = array = nodes.array(slot, [self.index[axis].extent for axis in axes], dtype)
        return nodes.read(array, [places.get(axis, self.index[axis]) for axis in axes], [x in places for x in axes])

    def sum(self, term: Node, axes: Iterable[Hashable]) -> Node:
        return nodes.reduce("Add", term, [self.index[axis] for axis in axes])

    def giving(self, value: Node, axes: Iterable[Hashable]) -> BoundLoop:
        """Return the loop whose one output has these axes, and this value at each point."""
        output = nodes.build(value, [(self.index[axis],) for axis in axes])
        return BoundLoop(Loop((output,), tuple(map(self._inputs.get, range(max(self._inputs) + 1)))), self._sizes)
