"""Limits on what the bodies and functions of an ONNX model may expand to, since a tiny file can ask for a huge net."""

import contextlib
from collections import Counter
from collections.abc import Iterator

from opframe.errors import FormatError

DEEPEST = 48  # bodies and function calls inside one another, which Python's stack must hold
MOST_NODES = 1_000_000  # read in all the bodies and function calls of a model; the limit on its tensors too
MOST_READINGS = 4096  # of one body that lies inside another
MOST_COPIED_BYTES = 2**20  # of the graphs that one call passes to its function, not counting the first use of each


class PastLimit(FormatError):
    """The model expands too far. Reading stops at once, and does not look for other faults."""


def check_depth(depth: int) -> None:
    if depth > DEEPEST:
        raise PastLimit(f"its bodies and functions nest past the limit of {DEEPEST} levels")


def check_count(count: int, what: str = "nodes") -> None:
    if count > MOST_NODES:
        raise PastLimit(f"it expands past the limit of {MOST_NODES:,} {what}")


class ExpansionBudget:
    """Counts the work that the bodies and functions of one model have caused so far."""

    def __init__(self) -> None:
        self._depth = self._nodes = 0
        self._readings: Counter[str] = Counter()  # by the location of a body in the file

    @contextlib.contextmanager
    def reading(self, location: str, nodes: int) -> Iterator[None]:
        """Counts one reading of a body or a function that has so many nodes."""
        self._nodes += nodes
        self._readings[location] += 1
        check_count(self._nodes)
        check_depth(self._depth + 1)
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1

    def check_rereading(self, location: str) -> None:
        """Is called before a node starts on its body, which has been read before only if the node is in a body too.

        A Loop reads its body again when it finds that a state changes its size, and once for each step if it is
        unrolled. These counts multiply with each level of nesting.
        """
        if self._readings[location] >= MOST_READINGS:
            raise PastLimit(f"the bodies around it have its body read more than the limit of {MOST_READINGS:,} times")
