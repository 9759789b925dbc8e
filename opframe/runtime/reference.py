"""Running an op's NumPy reference."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opframe.errors import SchemaError, ShapeError
from opframe.graph.expansion import as_outputs, through_order
from opframe.loops.interpreter import interpret
from opframe.loops.rules import loop_of
from opframe.runtime.call import Launch
from opframe.runtime.devices import needing_memory
from opframe.schema.declaration import OpSchema
from opframe.schema.inference import Typed, infer, sizes_in, summary
from opframe.schema.keywords import call_rule, sees_channels_first
from opframe.schema.size import substitute
from opframe.schema.tensor import Array
from opframe.schema.widening import FLOAT32, widened_positions, widened_types

_Runner = Callable[[OpSchema, Typed, Sequence[Array | None]], tuple[Any, ...]]


def has_reference(schema: OpSchema) -> bool:
    return bool(schema.rules.reference) or schema.has_loop


def _in_float32(run: _Runner, schema: OpSchema, typed: Typed, arrays: Sequence[Array | None]) -> tuple[Any, ...]:
    """Runs an op on 16-bit floats by widening its inputs and rounding its results."""
    positions = widened_positions(schema, typed.inputs)
    wide = [x.astype(FLOAT32) if x is not None and k in positions else x for k, x in enumerate(arrays)]
    call = infer(schema, widened_types(schema, typed.inputs), typed.attrs)
    results = list(run(schema, call, wide))
    for k, (y, own, other) in enumerate(zip(results, typed.outputs, call.outputs)):
        if y is not None and y.dtype.kind == "f" and own.dtype != other.dtype:
            with np.errstate(all="ignore"):
                results[k] = y.astype(own.dtype)
    return tuple(results)


def run_interpreter(schema: OpSchema, typed: Typed, arrays: Sequence[Array | None]) -> tuple[Array, ...]:
    """The op's loop, run in NumPy."""
    if widened_positions(schema, typed.inputs):
        return _in_float32(run_interpreter, schema, typed, arrays)
    loop, sizes = loop_of(schema, typed)
    try:
        return tuple(interpret(loop, sizes, arrays))  # type: ignore[arg-type]
    except ShapeError as error:
        raise ShapeError(f"{schema.name}: {error}") from None


def run_reference(schema: OpSchema, typed: Typed, arrays: Sequence[Array | None]) -> tuple[Any, ...]:
    """What the op's reference returns, unchecked. An op that has only a rule runs that in NumPy."""
    if widened_positions(schema, typed.inputs):
        return _in_float32(run_reference, schema, typed, arrays)
    if (rule := schema.rules.reference or schema.rules.pointwise) is None:
        return run_interpreter(schema, typed, arrays)
    inputs = [
        np.broadcast_to(np.zeros((), tensor.dtype), tensor.shape) if operand.shape_only and tensor else array  # type: ignore[arg-type]
        for (operand, array), tensor in zip(schema.by_input(arrays), typed.inputs)
    ]

    def run(*given: Array | None) -> tuple[Any, ...]:
        with np.errstate(all="ignore"):
            results = as_outputs(schema, call_rule(rule, schema, given, typed.keywords), "reference")
            if rule is schema.rules.pointwise:
                pairs = zip(results, typed.outputs)
                return tuple(np.broadcast_to(result, y.shape).astype(y.dtype) for result, y in pairs)  # type: ignore[arg-type]
        return tuple(None if result is None else np.asarray(result) for result in results)

    if not sees_channels_first(rule, schema, typed.attrs):
        return run(*inputs)
    if schema.order_changes_meaning:
        raise SchemaError(f"{schema.name}: the order changes its meaning, so its reference must take `order`")
    return through_order(schema, "NCHW", inputs, run, np.transpose)


def reference_launch(schema: OpSchema, typed: Typed) -> Launch:
    """A launch that runs the reference and copies its results into the outputs."""
    count = len(typed.inputs)

    # An op that decides sizes gets outputs of the largest possible shapes. It fills the start of each axis, and
    # returns the sizes.
    types = infer(schema, typed.inputs, typed.attrs | dict.fromkeys(schema.decides)).outputs if schema.decides else ()

    def launch(*arrays: Array | None) -> tuple[int | None, ...]:
        inputs = [None if array is None else _read_only(array) for array in arrays[:count]]
        with needing_memory(lambda: f"for the reference of {summary(schema, typed)}"):
            results = run_reference(schema, typed, inputs)
        sizes, outputs = sizes_in(types, [np.shape(result) for result in results], schema.decides), arrays[count:]
        if types:
            corners: list[Any] = [(*map(slice, substitute(tensor.shape, sizes)), ...) for tensor in types]
            outputs = tuple(None if output is None else output[corner] for output, corner in zip(outputs, corners))
        for (operand, result), output in zip(schema.by_output(results), outputs):
            if output is None:
                continue
            if (
                result is None
                or result.shape != output.shape
                or not np.can_cast(result.dtype, output.dtype, "same_kind")
            ):
                given = None if result is None else f"{result.dtype}{list(result.shape)}"
                raise SchemaError(
                    f"{schema.name}: its reference gives {operand.name} as {given}, "
                    f"where the schema says {output.dtype}{list(output.shape)}"
                )
            output[...] = result
        return tuple(sizes.get(name) for name in schema.decides)

    return launch


def _read_only(array: Array) -> Array:
    view = array.view()
    view.flags.writeable = False
    return view
