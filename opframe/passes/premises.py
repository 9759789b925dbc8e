"""Premises: what the passes assume about a net's sizes and weights. torch.compile calls these guards.

Some rewrites are right only if a size is above 1, or if no weight is huge. Both can change after the passes have run,
so each such question is kept with its answer. When an answer changes, the passes run again.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

import numpy as np

from opframe.errors import ShapeError
from opframe.graph.nodes import Blob, Op, data_inputs
from opframe.graph.queries import checked_inputs
from opframe.graph.state import Param, Stored
from opframe.runtime.reference import has_reference, run_reference
from opframe.schema.size import Dim, Size, names_in, substitute
from opframe.schema.tensor import Array
from opframe.schema.values import value_range

T = TypeVar("T")


class NeedsSizes(Exception):
    """A pass needs these symbolic sizes as numbers. If `is_lasting` it always will, and else only at their present
    values.
    """

    def __init__(self, names: Iterable[str], is_lasting: bool = True) -> None:
        self.names, self.is_lasting = set(names), is_lasting


class Premises:
    """What the passes have assumed. `sizes` are those of the run for which they are working."""

    def __init__(self, sizes: Mapping[str, int]) -> None:
        self._sizes = sizes
        self._fixed: dict[str, int] = {}
        self._classes: dict[Size, int] = {}
        self.about_params: list[Callable[[], bool]] = []
        self._answer = Param.writes, True

    def class_of(self, dim: Dim) -> int:
        """Gives -1 for a negative size, 0, 1, or 2 for any larger one, and assumes that this will not change."""
        found = _class_of(substitute(dim, self._sizes))
        return self._classes.setdefault(dim, found) if isinstance(dim, Size) else found

    def require_large(self, dims: Iterable[Dim]) -> None:
        """Assumes that these sizes stay at 2 or more, as passes and schedules do of each symbolic size of a tensor."""
        if small := tuple(dim for dim in dims if isinstance(dim, Size) and self.class_of(dim) < 2):
            raise NeedsSizes(names_in(small), is_lasting=False)

    def fix(self, names: Iterable[str]) -> None:
        """Assumes that these sizes keep their present values."""
        self._fixed.update((name, self._sizes[name]) for name in names)

    def hold(self, sizes: Mapping[str, int]) -> bool:
        if any(sizes[name] != size for name, size in self._fixed.items()):
            return False
        try:
            are_alike = all([_class_of(substitute(dim, sizes)) == kind for dim, kind in self._classes.items()])
        except ShapeError:  # a division by 0, say, which the passes then report with its op
            return False
        return are_alike and self.params_hold()

    def params_hold(self) -> bool:
        checked, answer = self._answer
        if (writes := Param.writes) != checked:
            self._answer = writes, (answer := all(holds() for holds in self.about_params))
        return answer


def _class_of(size: int) -> int:
    return max(min(size, 2), -1)


class _Unknown(Exception):
    """The value cannot be had while planning."""


class Evaluator:
    """Computes constant blobs with NumPy, and notes the params that it reads. Call it with a blob."""

    def __init__(self) -> None:
        self.serials: dict[Param, int] = {}
        self._arrays: dict[Blob, Array] = {}

    def __call__(self, wanted: Blob) -> Array:
        waiting = [wanted]
        while waiting:
            blob = waiting[-1]
            if blob in self._arrays:
                waiting.pop()
            elif blob._op is None:
                self._arrays[blob] = self._held(blob)
            elif missing := [source for source in data_inputs(blob._op) if source not in self._arrays]:
                waiting += missing
            else:
                self._run(blob._op)
        return self._arrays[wanted]

    def _held(self, blob: Blob) -> Array:
        held = blob._held
        if isinstance(held, Param) and blob not in blob.net._updates:
            stored = held.stored
            self.serials[held] = stored.serial
            return stored.on_host()
        if isinstance(held, Stored):
            return held.on_host()
        raise _Unknown

    def _run(self, op: Op) -> None:
        schema = op._schema
        if not schema.is_built_in or not has_reference(schema) or schema.collective:
            raise _Unknown
        try:
            for position in checked_inputs(op):
                value_range(op.type, schema.input_at(position), op._typed.known).check(self(op.inputs[position]))
        except ShapeError:  # the run reports it, with the op's origin
            raise _Unknown from None
        inputs = [self._arrays.get(blob) for blob in op.inputs]
        self._arrays.update(zip(op.outputs, run_reference(schema, op._typed, inputs)))


def decide(question: Callable[[Evaluator], T], premises: Premises) -> T | None:
    """Asks a question about the params' present values, and assumes that its answer stays the same.

    Gives `None` if the question needs a value that only a run has.
    """

    def ask() -> tuple[T | None, dict[Param, int]]:
        values = Evaluator()
        try:
            with np.errstate(all="ignore"):
                return question(values), values.serials
        except _Unknown:
            return None, values.serials

    answer, serials = ask()

    def holds() -> bool:
        nonlocal serials
        if all(param.stored.serial == serial for param, serial in serials.items()):
            return True
        now, read = ask()
        if now == answer:
            serials = read
        return now == answer

    if serials:
        premises.about_params.append(holds)
    return answer
