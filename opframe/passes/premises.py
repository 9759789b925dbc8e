"""Rewrites that are right only for some weights. A param can be assigned later, so the plan keeps the question."""

from collections.abc import Callable
from typing import TypeAlias, TypeVar

import numpy as np

from opframe.errors import ShapeError
from opframe.graph.nodes import Blob, Op, data_inputs
from opframe.graph.state import Param, Stored
from opframe.runtime.lowering import checked_inputs
from opframe.runtime.reference import has_reference, run_reference
from opframe.schema.tensor import Array
from opframe.schema.values import value_range

T = TypeVar("T")
Premises: TypeAlias = list[Callable[[], bool]]  # a plan is right while all of these give true


class _Unknown(Exception):
    """The value cannot be had while planning."""


class Evaluator:
    """Computes steady blobs with NumPy, and notes the params that it reads. Call it with a blob."""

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
    """The answer for the params as they are, or `None` if it needs a value that only a run has.

    That the answer stays the same becomes a premise.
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
        premises.append(holds)
    return answer
