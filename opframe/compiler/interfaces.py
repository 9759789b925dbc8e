"""What a segmented net and its dynamic ops know of each other. Plans are given to them, since plans contain them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from opframe.graph.net import Net
from opframe.runtime.call import DeviceArray
from opframe.runtime.schedule import Sizes


class Runnable(Protocol):
    """A `Plan` or a `SegmentedPlan`."""

    feed_names: list[str]

    def run(self, feeds: Sequence[DeviceArray]) -> list[DeviceArray]: ...


class Runner(Protocol):
    """Runs one dynamic op."""

    def __call__(self, arrays: Sequence[DeviceArray], sizes: Sizes) -> Sequence[DeviceArray]:
        """Gives the op's results, from the arrays of its inputs and the sizes that are known so far."""

    def plans(self) -> Mapping[str, object]:
        """The latest plans that it has run, each under a label for printing."""


# This takes a net and the strides of its inputs, and gives a function from the net's sizes to its plan.
Compiler = Callable[[Net, Mapping[str, tuple[int, ...]]], Callable[[Sizes], Runnable]]
