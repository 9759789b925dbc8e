"""A plugin's op may be declared or defined again after a net has it. The net then runs the op as it is now."""

import functools

from opframe.errors import GraphError
from opframe.graph.net import Net
from opframe.graph.nodes import Blob, Op
from opframe.graph.rewriting import Build, replace_ops
from opframe.loops.gradients import gradient_schema, lineage
from opframe.schema import catalog
from opframe.schema.declaration import PLUGIN_PREFIX, OpSchema
from opframe.schema.inference import infer
from opframe.schema.tensor import shapes_differ


def _current(schema: OpSchema) -> OpSchema:
    declared, derivatives = lineage(schema)
    return functools.reduce(gradient_schema, derivatives, catalog.by_key(declared.key))


def _anew(op: Op) -> Build | None:
    """Builds the op by its present definition. Its result types must not change, since later ops rely on them."""
    schema, inputs = _current(op._schema), list[Blob | None](op.inputs)
    attrs = {name: value for name, value in op.attrs.items() if name in schema.attrs}
    while inputs and inputs[-1] is None:
        inputs.pop()
    now = infer(schema, [x if x is None else x.type for x in inputs], attrs, origin=op.origin).outputs
    before = op._typed.outputs
    if len(now) != len(before) or any(
        a.dtype != b.dtype or shapes_differ(a.shape, b.shape) for a, b in zip(now, before)
    ):
        raise GraphError(
            f"{op.type} has been defined again, and gives {list(now)} where it gave {list(before)}; build the net again"
            f"\n  added at {op.origin}"
        )
    if schema is op._schema:
        return None
    return lambda copier: copier.target._add(schema.key, [copier[x] for x in inputs], **attrs)


def with_current_definitions(net: Net) -> Net:
    builds = {op: build for op in net._ops if op._key.startswith(PLUGIN_PREFIX) and (build := _anew(op))}
    return replace_ops(net, builds) if builds else net
