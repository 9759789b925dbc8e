"""This module makes an op's Python function, which runs on arrays, appends to a net, or is traced inside a rule."""

from collections.abc import Callable, Sequence
from typing import Any

from opframe.compiler import eager
from opframe.errors import GraphError, SchemaError, ShapeError
from opframe.graph.nodes import Blob
from opframe.loops.tensors import Tensor
from opframe.loops.values import Value, as_node
from opframe.ops.describing import docstring, signature
from opframe.schema import catalog
from opframe.schema.attributes import Attrs
from opframe.schema.declaration import OpSchema
from opframe.schema.inference import complete_attributes, complete_inputs
from opframe.schema.keywords import call_rule
from opframe.schema.size import Size


def op_function(schema: OpSchema) -> Callable[..., Any]:
    op, key, plans, plan_key = schema.name, schema.key, eager.plans, eager.plan_key

    def function(
        *inputs: object,
        out: object = None,
        name: str | Sequence[str] | None = None,
        stream: object = None,
        **attrs: object,
    ) -> object:
        try:
            prepared = plans.get(plan_key(key, inputs, attrs)) if stream is None else None
        except (TypeError, ValueError):  # an attribute that cannot be hashed; inference says what is wrong with it
            prepared = None
        if prepared is not None:
            return prepared(inputs, out)
        listed = inputs[-1] if schema.inputs[-1].variadic and len(inputs) == len(schema.inputs) else None
        if isinstance(listed, list | tuple) and any(hasattr(item, "shape") for item in listed):
            raise ShapeError(f"{op} takes its tensors one by one, not in a list: write {op}(*tensors)")
        for value in inputs:
            if isinstance(value, Blob):
                if out is not None or stream is not None:
                    raise GraphError(f"{op} takes out= and stream= only on arrays; on blobs it appends to their net")
                return value.net._add(key, inputs, name=name, **attrs)
            if isinstance(value, Value | Tensor):
                return _inside_rule(catalog.by_key(key), inputs, attrs)
        return eager.run(key, inputs, attrs, out, stream)

    function.__name__ = function.__qualname__ = op
    function.__module__ = __package__
    function.__doc__ = docstring(schema)
    function.__signature__ = signature(schema)  # type: ignore[attr-defined]
    return function


def _inside_rule(schema: OpSchema, inputs: tuple[object, ...], attrs: Attrs) -> object:
    """Trace a pointwise op that another op's rule calls, by calling its own rule on the traced values."""
    if schema.rules.pointwise is None:
        raise SchemaError(f"a rule can call only pointwise ops, and {schema.name} is not one")
    if whole := [x for x in inputs if isinstance(x, Tensor)]:
        whole[0].refuse()
    inputs = tuple(Value(as_node(x)) if isinstance(x, Size) else x for x in inputs)
    return call_rule(
        schema.rules.pointwise, schema, complete_inputs(schema, inputs), complete_attributes(schema, attrs)
    )
