"""A case: one call of an op, as plain data that can be printed, pasted and sent to another process."""

import math
from typing import Any, NamedTuple

from opframe.battery.loops import interpreted_elements, is_indexed
from opframe.schema.declaration import OpSchema
from opframe.schema.inference import Typed, at_bounds, flops, infer
from opframe.schema.tensor import TensorType

Input = tuple[str, tuple[int, ...]] | None  # a dtype and a shape

_FLOPS_PER_ELEMENT = 32  # about what a reference computes in the time that it takes to move an element
_INTERPRETED_PER_ELEMENT = 16  # the same for the interpreter, which also keeps all that it computes


class Case(NamedTuple):
    inputs: tuple[Input, ...]
    attrs: dict[str, Any]
    seed: int  # of the values, and of the op's `of.cases` function
    data: str = "normal"  # one of data.KINDS

    def typed(self, schema: OpSchema) -> Typed:
        return infer(schema, [item and TensorType(item[1], item[0]) for item in self.inputs], self.attrs)

    @property
    def is_empty(self) -> bool:
        return any(0 in item[1] for item in self.inputs if item)

    @property
    def longest_axis(self) -> int:
        return max((size for item in self.inputs if item for size in item[1]), default=1)

    @property
    def largest_input(self) -> int:
        return max((math.prod(item[1]) for item in self.inputs if item), default=0)

    def describe(self, schema: OpSchema) -> str:
        inputs = [f"{operand.name}: {item[0]}{list(item[1])}" for operand, item in schema.by_input(self.inputs) if item]
        return f"{schema.name}({', '.join([*inputs, *(f'{name}={value!r}' for name, value in self.attrs.items())])})"


def work_of(schema: OpSchema, typed: Typed) -> int:
    """About how much a call costs, in elements."""
    typed = at_bounds(schema, typed)
    elements: Any = sum(math.prod(tensor.shape) for tensor in (*typed.inputs, *typed.outputs) if tensor)
    taps = math.prod(typed.window.kernel) if typed.window else 1
    looped = interpreted_elements(schema, typed) // _INTERPRETED_PER_ELEMENT if is_indexed(schema) else 0
    return int(max(elements * (1 + taps // 9), flops(schema, typed) // _FLOPS_PER_ELEMENT, looped))
