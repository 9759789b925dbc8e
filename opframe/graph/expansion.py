"""Decomposing an op into others: its composition, or itself in the other order."""

from collections.abc import Callable, Sequence
from typing import Any

from opframe.errors import SchemaError
from opframe.graph.net import Net
from opframe.graph.nodes import Blob, Op
from opframe.schema.declaration import Operand, OpSchema, as_tuple
from opframe.schema.inference import Typed
from opframe.schema.keywords import call_rule, sees_channels_first
from opframe.schema.tensor import channels_first_axes, channels_last_axes

DEEPEST_COMPOSITION = 32
OTHER_ORDER = {"NCHW": "NHWC", "NHWC": "NCHW"}


def as_outputs(schema: OpSchema, result: Any, role: str) -> tuple[Any, ...]:
    outputs = as_tuple(result)
    if len(outputs) != len(schema.outputs) and not schema.outputs[-1].variadic:
        raise SchemaError(f"{schema.name}: its {role} gives {len(outputs)} results, for {len(schema.outputs)} outputs")
    return outputs


def through_order(
    schema: OpSchema, order: str, inputs: Sequence[Any], run: Callable[..., Any], transpose: Callable[[Any, Any], Any]
) -> tuple[Any, ...]:
    """`run` on the inputs moved to `order`, with its results moved back."""
    there, back = (channels_last_axes, channels_first_axes)[:: 1 if order == "NHWC" else -1]

    def moved(pairs: list[tuple[Operand, Any]], axes: Callable[[int], Any]) -> tuple[Any, ...]:
        return tuple(
            transpose(value, axes(value.ndim))
            if value is not None and o.name in schema.ordered and value.ndim > 2
            else value
            for o, value in pairs
        )

    return moved(schema.by_output(as_outputs(schema, run(*moved(schema.by_input(inputs), there)), "rule")), back)


def transpose_blob(blob: Blob, axes: Sequence[int]) -> Any:
    return blob.net._add("Transpose", [blob], axes=axes)


def in_other_order(net: Net, op: Op, *inputs: Blob | None) -> tuple[Blob, ...]:
    order = OTHER_ORDER[op.attrs["order"]]

    def run(*moved: Blob) -> Any:
        return net._add(op._key, moved, **{**op.attrs, "order": order})

    return through_order(op._schema, order, inputs, run, transpose_blob)


def compose(schema: OpSchema, typed: Typed, *inputs: Blob | None) -> tuple[Blob, ...]:
    rule = schema.rules.composition
    assert rule is not None

    def run(*blobs: Blob | None) -> Any:
        params = next(blob for blob in blobs if blob is not None).net.params
        count = len(params)
        result = call_rule(rule, schema, blobs, typed.keywords)
        if len(params) != count:  # each expansion would get its own, and backward would not match forward
            raise SchemaError(f"{schema.name}: its composition adds a param or a random key; take it as an input")
        return result

    if sees_channels_first(rule, schema, typed.attrs):
        return through_order(schema, "NCHW", inputs, run, transpose_blob)
    return as_outputs(schema, run(*inputs), "composition")
