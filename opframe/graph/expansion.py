"""Decomposing an op: into its composition, or into itself between transposes or between casts."""

from collections.abc import Callable, Sequence
from typing import Any

from opframe.errors import SchemaError
from opframe.graph.net import Net
from opframe.graph.nodes import Blob, Op
from opframe.graph.state import Stored
from opframe.schema.declaration import Operand, OpSchema, as_tuple
from opframe.schema.inference import Typed, infer
from opframe.schema.keywords import call_rule, sees_channels_first
from opframe.schema.tensor import TensorType, channels_first_axes, channels_last_axes
from opframe.schema.widening import FLOAT32, widened_positions, widened_types

DEEPEST_COMPOSITION = 32
OTHER_ORDER = {"NCHW": "NHWC", "NHWC": "NCHW"}


def as_outputs(schema: OpSchema, result: object, role: str) -> tuple[Any, ...]:
    """Make a tuple of what an op's rule has given, and check its length. `role` names the rule in the error."""
    outputs = as_tuple(result)
    if len(outputs) != len(schema.outputs) and not schema.outputs[-1].variadic:
        raise SchemaError(f"{schema.name}: its {role} gives {len(outputs)} results, for {len(schema.outputs)} outputs")
    return outputs


def through_order(
    schema: OpSchema,
    order: str,
    inputs: Sequence[Any],
    run: Callable[..., object],
    transpose: Callable[[Any, tuple[int, ...]], object],
) -> tuple[Any, ...]:
    """Transpose arrays or blobs to `order`, call `run` on them, and transpose its results back."""
    there, back = (channels_last_axes, channels_first_axes)[:: 1 if order == "NHWC" else -1]

    def moved(pairs: list[tuple[Operand, Any]], axes: Callable[[int], tuple[int, ...]]) -> tuple[object, ...]:
        return tuple(
            transpose(value, axes(value.ndim))
            if value is not None and o.name in schema.ordered and value.ndim > 2
            else value
            for o, value in pairs
        )

    return moved(schema.by_output(as_outputs(schema, run(*moved(schema.by_input(inputs), there)), "rule")), back)


def _transpose_blob(blob: Blob, axes: Sequence[int]) -> object:
    return blob.net._add("Transpose", [blob], axes=axes)


def in_other_order(net: Net, op: Op, *inputs: Blob | None) -> tuple[Blob, ...]:
    """Append the op in the other storage order, between transposes."""
    order = OTHER_ORDER[op.attrs["order"]]

    def run(*moved: Blob) -> object:
        return net._add(op._key, moved, **{**op.attrs, "order": order})

    return through_order(op._schema, order, inputs, run, _transpose_blob)


def in_float32(net: Net, op: Op, *inputs: Blob | None) -> tuple[Blob, ...]:
    """Append the op with its 16-bit floats cast to float32, and cast each result back."""

    def widened(blob: Blob) -> Blob:
        # A number stays a constant, which passes can read.
        if type(blob._held) is Stored and set(blob.shape) <= {1}:
            return net._constant(TensorType(blob.shape, FLOAT32), Stored(blob._held.on_host().astype(FLOAT32)))
        wide: Blob = net._add("Cast", [blob], to=FLOAT32)
        return wide

    positions = widened_positions(op._schema, op._typed.inputs)
    wide = [widened(blob) if blob is not None and k in positions else blob for k, blob in enumerate(inputs)]
    # A composition gives the size that it decides a new name, so it is decomposed before the casts take that shape.
    if op._schema.decides and op._schema.rules.composition:
        results = compose(op._schema, infer(op._schema, widened_types(op._schema, op._typed.inputs), op.attrs), *wide)
    else:
        results = as_tuple(net._add(op._key, wide, **op.attrs))
    return tuple(
        y if y.dtype == own.dtype else net._add("Cast", [y], to=own.dtype) for y, own in zip(results, op.outputs)
    )


def compose(schema: OpSchema, typed: Typed, *inputs: Blob | None) -> tuple[Blob, ...]:
    """Append the ops of the schema's composition."""
    rule = schema.rules.composition
    assert rule is not None

    def run(*blobs: Blob | None) -> object:
        params = next(blob for blob in blobs if blob is not None).net.params
        count = len(params)
        result = call_rule(rule, schema, blobs, typed.keywords)
        if len(params) != count:  # the gradient decomposes the op again, and would get a different param
            raise SchemaError(f"{schema.name}: its composition adds a param or a random key; take it as an input")
        return result

    if sees_channels_first(rule, schema, typed.attrs):
        return through_order(schema, "NCHW", inputs, run, _transpose_blob)
    return as_outputs(schema, run(*inputs), "composition")
