"""What the battery must know of an indexed rule's loop: its cost, the values that it takes, and where it overflows."""

import functools
import math
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from opframe.errors import ShapeError
from opframe.loops import nodes
from opframe.loops.interpreter import interpret
from opframe.loops.loop import Loop, Sizes
from opframe.loops.rules import loop_of
from opframe.runtime.registry import kernels_for
from opframe.schema.declaration import OpSchema
from opframe.schema.inference import Typed, infer
from opframe.schema.size import Dim, substitute
from opframe.schema.tensor import Array
from opframe.schema.widening import widened_positions, widened_types

Inputs = Sequence[Array | None]


def is_indexed(schema: OpSchema) -> bool:
    return bool(schema.rules.loop)


def has_written_kernel(schema: OpSchema, device: str) -> bool:
    return any(not kernel.is_generic for kernel in kernels_for(schema.key, device))


def _bound(schema: OpSchema, typed: Typed) -> tuple[Loop, Sizes]:
    if widened_positions(schema, typed.inputs):
        typed = infer(schema, widened_types(schema, typed.inputs), typed.attrs)
    return loop_of(schema, typed)  # type: ignore[return-value]  # a case has no symbolic size


@functools.lru_cache(maxsize=256)
def _values_by_extents(loop: Loop) -> Counter[tuple[Dim, ...]]:
    return Counter(tuple(index.extent for index in nodes.in_order(step.free)) for step in nodes.walk(loop.outputs))


def interpreted_elements(schema: OpSchema, typed: Typed) -> int:
    """The interpreter makes an array for each value of the rule. These are the elements of them all."""
    loop, sizes = _bound(schema, typed)
    return sum(count * math.prod(substitute(extents, sizes)) for extents, count in _values_by_extents(loop).items())


def computes_with_places(schema: OpSchema, typed: Typed) -> bool:
    """Whether an indexed rule turns an index into a float, as in `flow[y] + y`. That sum rounds at the size of y."""
    if not is_indexed(schema):
        return False
    steps = nodes.walk(_bound(schema, typed)[0].outputs)
    casts = [step.args[0] for step in steps if step.op == "Cast" and step.dtype.kind + step.args[0].dtype.kind == "fi"]
    return any(
        step.op == "Index" for step in nodes.walk(casts, lambda step: step.op == "Read" or step.dtype.kind != "i")
    )


def _as_read(loop: Loop, arrays: Inputs) -> Inputs:
    return [x if x is None or not read else x.astype(read.dtype, copy=False) for x, read in zip(arrays, loop.inputs)]


def refusal(schema: OpSchema, typed: Typed, arrays: Inputs) -> ShapeError | None:
    """What the rule says to values that would take it outside a tensor."""
    if not is_indexed(schema):
        return None
    loop, sizes = _bound(schema, typed)
    try:
        if checks := loop.open_checks(sizes):
            interpret(Loop((), loop.inputs, tuple(checks)), sizes, _as_read(loop, arrays))
    except ShapeError as error:
        return error
    return None


def place_limits(schema: OpSchema, typed: Typed) -> Iterator[int]:
    """Numbers below which an integer input may be a valid place, from the largest to 1."""
    loop, sizes = _bound(schema, typed)
    axes = {substitute(nodes.dim_of(check.size), sizes) for check in loop.open_checks(sizes)}
    yield from sorted({max(limit, 1) for size in axes for limit in (size, size - 1, size // 2, 1)}, reverse=True)


def exponential_leaves_the_range(schema: OpSchema, typed: Typed, arrays: Inputs) -> bool:
    """Whether an `exp` of the rule gives infinity or 0. Those inside a scan are left out: its state may truly grow."""
    loop, sizes = _bound(schema, typed)
    found = [step for step in nodes.walk(loop.outputs, lambda step: step.op == "Scan") if step.op in ("Exp", "Expm1")]
    tensors = tuple(nodes.build(step, [(index,) for index in nodes.in_order(step.free)]) for step in found)
    results = interpret(Loop(tensors, loop.inputs), sizes, arrays)
    return any(np.isinf(y).any() or (step.op == "Exp" and (y == 0).any()) for step, y in zip(found, results))
