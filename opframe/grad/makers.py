"""Appending the backward ops of one op.

They come from its *gradient maker*, which is a function registered with `of.gradient`; or else from the `gradient`
lines of its schema; or else from differentiating its pointwise or indexed rule.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from opframe.errors import GradientError, SchemaError, ShapeError
from opframe.graph.net import Net
from opframe.graph.nodes import Blob, Op
from opframe.graph.rewriting import follow_line, named_inputs
from opframe.loops.gradients import Derivative, gradient_schema
from opframe.schema import catalog
from opframe.schema.declaration import OpSchema, as_tuple
from opframe.schema.tensor import Shape, is_float, shapes_differ

F = TypeVar("F", bound=Callable[..., object])


def gradient(op: str) -> Callable[[F], F]:
    """Register `f(op, *dYs, wanted)`, which appends backward ops and gives `{input name: blob}`.

    `wanted` holds the names of the inputs whose gradient is asked for. An output that nothing
    differentiates has `None` for its `dY`. A variadic input takes a list, and `None` means zero.
    """
    schema = catalog.get(op)

    def register(maker: F) -> F:
        if not callable(maker):
            raise SchemaError(f"{op}: a gradient maker must be a function, but is {maker!r:.80}")
        schema.rules.gradient = maker
        catalog.changed()
        return maker

    return register


def zeros_like(blob: Blob, shape: Shape | None = None) -> Blob:
    zeros: Blob = blob.net._add("Expand", [blob.dtype.type(0)], shape=blob.shape if shape is None else shape)
    return zeros


def reshaped(blob: Blob, shape: Shape) -> Blob:
    return blob if blob.shape == shape else blob.net._add("Reshape", [blob], shape=shape, allowzero=True)


def carries_gradient(schema: OpSchema, position: int) -> bool:
    """Whether a gradient flows to this input. None does if only its shape is read, or if the schema says `none`."""
    operand = schema.input_at(position)
    lines = (schema.gradient or {}).items()
    return not operand.shape_only and not any(operand.name in names and line is None for names, line in lines)


def is_written(schema: OpSchema, wanted: set[str]) -> bool:
    """Whether the op's author has written the gradients of these inputs, in a maker or in the schema."""
    has_maker = bool(schema.rules.gradient or schema.rules.backward)
    return has_maker or wanted <= {name for names in schema.gradient or () for name in names}


def input_gradients(op: Op, upstream: Sequence[Blob | None], positions: Sequence[int]) -> list[Blob | None]:
    """Append the gradient of each input at `positions`. One that is written wins over one derived from the rule."""
    if op._schema.rules.backward:
        return list(op._schema.rules.backward(op, upstream, positions))
    written = [k for k in positions if is_written(op._schema, {op._schema.input_at(k).name})]
    found = dict(zip(written, _as_written(op, upstream, written))) if written else {}
    found |= _from_rule(op, upstream, [k for k in positions if k not in found])
    return [found[position] for position in positions]


def _from_rule(op: Op, upstream: Sequence[Blob | None], positions: Sequence[int]) -> dict[int, Blob]:
    """An indexed rule gets one op for all its gradients. A pointwise rule gets one for each, which fusion may join."""
    schema, net = op._schema, op.outputs[0].net
    seeds = {k: seed for k, seed in enumerate(upstream) if seed is not None}
    found: dict[int, Blob] = {}
    groups = [tuple(positions)] if schema.rules.loop and positions else [(position,) for position in positions]
    for wanted in groups:
        backward = gradient_schema(schema, Derivative(len(op.inputs), tuple(seeds), wanted))
        made = as_tuple(net._add(backward.key, [*op.inputs, *seeds.values()], **op.attrs))
        found |= {k: _fitted(op, schema.input_at(k).name, op.inputs[k], blob) for k, blob in zip(wanted, made)}
    return found


def _as_written(op: Op, upstream: Sequence[Blob | None], positions: Sequence[int]) -> list[Blob | None]:
    schema, net = op._schema, op.outputs[0].net
    wanted = frozenset(schema.input_at(position).name for position in positions)
    try:
        if schema.rules.gradient:
            made = schema.rules.gradient(op, *upstream, wanted=wanted)
        else:
            made = _follow_lines(net, op, upstream, wanted)
    except ShapeError as error:
        raise GradientError(f"the gradient of {op.type} is not a valid call: {error}") from None
    if not isinstance(made, Mapping) or not wanted <= set(made):
        raise GradientError(
            f"the gradient maker of {op.type} must give a dict with the keys {sorted(wanted)}, but gave {made!r}"
        )
    results = []
    for position in positions:
        operand = schema.input_at(position)
        value = made[operand.name]
        if operand.variadic and isinstance(value, list | tuple):
            value = value[position - len(schema.inputs) + 1]
        results.append(None if value is None else _fitted(op, operand.name, op.inputs[position], value))
    return results


def _follow_lines(net: Net, op: Op, upstream: Sequence[Blob | None], wanted: frozenset[str]) -> dict[str, object]:
    schema = op._schema
    tensors = {operand.name: blob for operand, blob in schema.by_output(op.outputs)} | named_inputs(op, op.inputs)
    for (operand, blob), given in zip(schema.by_output(op.outputs), upstream):
        if given is not None or is_float(blob.dtype):
            tensors[f"d{operand.name}"] = zeros_like(blob) if given is None else given
    made: dict[str, object] = {}
    for names, line in (schema.gradient or {}).items():
        if line is not None and not wanted.isdisjoint(names):
            result = follow_line(line, op, net, tensors)
            values = result if isinstance(result, tuple) and not schema.inputs[-1].variadic else (result,)
            if len(values) != len(names):
                raise SchemaError(f"{schema.source}: {op.type}: {line.text} gives {len(values)} results, for {names}")
            made.update(zip(names, values))
    return made


def _fitted(op: Op, name: str, blob: Blob, value: object) -> Blob:
    """Check a gradient against its input. That of a pointwise op is first summed over the broadcast axes."""
    if isinstance(value, Blob) and op._schema.is_pointwise and value.shape != blob.shape and value.dtype == blob.dtype:
        value = blob.net._add("SumTo", [value, blob])
    if not isinstance(value, Blob) or value.dtype != blob.dtype or shapes_differ(value.shape, blob.shape):
        raise GradientError(
            f"the gradient of {op.type} for {name} is {getattr(value, 'type', value)!r}, but {name} is {blob.type}"
            f"\n  added at {op.origin}"
        )
    return value
