"""Getting the loop of one call of an op, by tracing the op's pointwise or indexed rule. The traces are cached."""

import dataclasses
import functools
import os
from collections.abc import Callable, Sequence

from opframe.errors import SchemaError, ShapeError
from opframe.loops import nodes, rewriting
from opframe.loops.loop import BoundLoop, Formula, Loop
from opframe.loops.nodes import Node
from opframe.loops.tensors import Tensor, traced_size
from opframe.loops.tracing import own_float, refuse_oversized, trace, tracing
from opframe.loops.values import Trace, Value
from opframe.schema.declaration import OpSchema, as_tuple
from opframe.schema.inference import Typed, generic_call
from opframe.schema.keywords import call_rule, sees_channels_first
from opframe.schema.size import Dim, Size, at_least, names_in, substitute, symbol
from opframe.schema.tensor import (
    DType,
    Shape,
    TensorType,
    broadcast_shapes,
    channels_first_axes,
    channels_last_axes,
    shapes_differ,
)

_AttrItems = tuple[tuple[str, object], ...]  # the attributes of a call, as a key of a cache


def loop_of(schema: OpSchema, typed: Typed) -> BoundLoop:
    """The loop that computes this call, whichever kind of rule the op has."""
    if schema.rules.loop:
        bound: BoundLoop = schema.rules.loop(schema, typed)
        return bound
    shapes = [tensor.shape if tensor else None for tensor in typed.inputs]
    return broadcast(formula_of(schema, typed), shapes, typed.outputs[0].shape if typed.outputs else None)


def formula_of(schema: OpSchema, typed: Typed) -> Formula:
    """What a pointwise op computes from those of its inputs that are present."""
    if schema.rules.formula:
        formula: Formula = schema.rules.formula(schema, typed)
        return formula
    dtypes = tuple(tensor and tensor.dtype for tensor in typed.inputs)
    attrs = tuple(typed.attrs.items())
    return _formula(schema, schema.rules.pointwise, dtypes, tuple(y.dtype for y in typed.outputs), attrs, repr(attrs))


# The last argument of these caches tells apart attributes that compare equal, such as 0.0 and -0.0.
@functools.lru_cache(maxsize=4096)
def _formula(
    schema: OpSchema,
    rule: Callable[..., object],
    dtypes: tuple[DType | None, ...],
    results: tuple[DType, ...],
    attrs: _AttrItems,
    _spelling: str,
) -> Formula:
    def on_present(*values: Value) -> object:
        given = iter(values)
        return call_rule(rule, schema, [None if dtype is None else next(given) for dtype in dtypes], dict(attrs))

    return trace(on_present, [dtype for dtype in dtypes if dtype is not None], *results, op=schema.name)


def broadcast(formula: Formula, shapes: Sequence[Shape | None], whole: Shape | None = None) -> BoundLoop:
    """The loop that applies a formula to operands that broadcast together, or to the shape `whole`.

    `shapes` has `None` for each absent input. For `a + b` on the shapes (8, 5) and (5,), the loop is
    `(A[i, j] + B[j]).tensor(i, j)`, with the sizes `{"axis 0": 8, "axis 1": 5}`.
    """
    whole = broadcast_shapes(*(shape for shape in shapes if shape is not None)) if whole is None else whole

    def varying(shape: Shape) -> tuple[bool, ...]:
        # A first axis of size 1 counts as varying, so that a batch of one needs no code of its own.
        return tuple(size != 1 or (axis == 0 and shape == whole) for axis, size in enumerate(shape))

    loop = _broadcast(formula, tuple(None if shape is None else varying(shape) for shape in shapes), varying(whole))
    return BoundLoop(loop, {f"axis {axis}": size for axis, size in enumerate(whole)})


@functools.lru_cache(maxsize=4096)
def _broadcast(formula: Formula, varies: tuple[tuple[bool, ...] | None, ...], is_long: tuple[bool, ...]) -> Loop:
    """`varies` says for each axis of each operand whether it has an index, and `is_long` says so for the result."""
    axes = [(nodes.index(symbol(f"axis {axis}")),) if long else () for axis, long in enumerate(is_long)]
    present = [(position, flags) for position, flags in enumerate(varies) if flags is not None]
    operands, arrays = [], {}
    for (position, flags), dtype in zip(present, formula.operand_dtypes):
        own = [axis if flag else () for axis, flag in zip(axes[len(axes) - len(flags) :], flags)]
        arrays[position] = nodes.array(position, map(nodes.count_of, own), dtype)
        operands.append(nodes.read(arrays[position], [*map(nodes.flattened, own)]))
    outputs = tuple(nodes.build(result, axes) for result in formula.on(operands))
    return Loop(outputs, tuple(map(arrays.get, range(len(varies)))))


def indexed_loop(schema: OpSchema, typed: Typed) -> BoundLoop:
    """The loop of a call of an op with an indexed rule.

    Every size of the call is replaced by a name, such as `X.shape[1]`, so the rule is traced only once for its dtypes,
    ranks and other attributes.
    """
    assert schema.rules.indexed is not None
    is_moved = sees_channels_first(schema.rules.indexed, schema, typed.attrs)
    sizes: dict[str, Dim] = {}

    def named(name: str, size: Dim) -> Dim:
        sizes[name] = size
        return symbol(name)

    types: list[TensorType | None] = []
    for position, (operand, tensor) in enumerate(schema.by_input(typed.inputs)):
        name = f"{operand.name}[{position - len(schema.inputs) + 1}]" if operand.variadic else operand.name
        if tensor is not None:
            axes = (
                channels_first_axes(tensor.ndim) if is_moved and operand.name in schema.ordered else range(tensor.ndim)
            )
            shape = [named(f"{name}.shape[{k}]", tensor.shape[axis]) for k, axis in enumerate(axes)]
            tensor = TensorType(shape, tensor.dtype)
        types.append(tensor)
    attrs = dict(typed.attrs)
    for name, value in typed.attrs.items():
        # A symbolic size is taken to be 0 or more, so a negative attribute stays a number.
        if schema.attrs[name].kind == "size" and value is not None and at_least(value, 0) is not False:
            attrs[name] = named(name, value)
        elif schema.attrs[name].kind == "sizes" and value is not None:
            attrs[name] = tuple(n if at_least(n, 0) is False else named(f"{name}[{k}]", n) for k, n in enumerate(value))
    listed = tuple(attrs.items())
    return BoundLoop(_indexed(schema, schema.rules.indexed, tuple(types), is_moved, listed, repr(listed)), sizes)


def _as_seen(value: object) -> object:
    """An attribute or a window as the rule sees it, with its symbolic sizes as traced values."""
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(map(_as_seen, value))  # a named tuple keeps its class
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        seen = {field.name: _as_seen(getattr(value, field.name)) for field in dataclasses.fields(value)}
        return dataclasses.replace(value, **seen)
    return traced_size(value) if isinstance(value, Size) else value


@functools.lru_cache(maxsize=4096)
def _indexed(
    schema: OpSchema,
    rule: Callable[..., object],
    types: tuple[TensorType | None, ...],
    is_moved: bool,
    attrs: _AttrItems,
    _spelling: str,
) -> Loop:
    """Trace an indexed rule. `is_moved` says that the call is NHWC and the rule sees its tensors as NCHW."""
    if is_moved and schema.order_changes_meaning:
        raise SchemaError(f"{schema.name}: the order changes its meaning, so its indexed rule must take `order`")
    typed, dtypes = generic_call(schema, types, dict(attrs) | ({"order": "NCHW"} if is_moved else {}))
    arrays = [nodes.array(k, x.shape, x.dtype) if x else None for k, x in enumerate(typed.inputs)]
    tensors = [array and Tensor(array, o.name, has_data=not o.shape_only) for o, array in schema.by_input(arrays)]
    given = [array.dtype for array in arrays if array]
    state = Trace(own_float(given if any(dtype.kind == "f" for dtype in given) else dtypes), is_indexed=True)
    with tracing(state, schema.name):
        results = as_tuple(call_rule(rule, schema, tensors, {k: _as_seen(v) for k, v in typed.keywords.items()}))
        if len(results) != len(schema.outputs) and not (schema.outputs[-1].variadic and results):
            raise SchemaError(f"its rule gives {len(results)} results, for {len(schema.outputs)} outputs")
        outputs = [_as_output(result, dtypes[min(k, len(dtypes) - 1)], rule) for k, result in enumerate(results)]
        refuse_oversized(outputs)
        loop = Loop(tuple(outputs), tuple(arrays), tuple(dict.fromkeys(state.checks)))
        given_sizes = (*(x.shape for x in types if x), *(value for _, value in attrs))
        _refuse_foreign_parts(loop, set(names_in(given_sizes)))
    return _channels_last(loop, schema) if is_moved else loop


def _refuse_foreign_parts(loop: Loop, size_names: set[str]) -> None:
    """Refuse a tensor or a size that is not of this call, such as one that a cached helper kept from another trace."""
    for step in nodes.walk([*loop.outputs, *(root for check in loop.checks for root in check.roots)]):
        if step.op == "Array" and step not in loop.inputs:
            raise SchemaError("its rule uses a tensor or a value that was kept from another rule or another call")
        if unknown := set(names_in(step.attr)) - size_names:
            raise SchemaError(
                f"its rule uses the size {min(unknown)}, which comes from neither its inputs nor its attributes"
            )


def _as_output(result: object, dtype: DType, rule: Callable[..., object]) -> Node:
    """The node of a result of the rule, cast to the declared dtype. An input that is returned as it is gets copied."""
    if isinstance(result, Value) and not result.node.free:
        result = result.tensor()
    if not isinstance(result, Tensor):
        code = getattr(rule, "__code__", None)
        where = f"\n  in the rule at {os.path.basename(code.co_filename)}:{code.co_firstlineno}" if code else ""
        raise SchemaError(f"its rule must return tensors, as v.tensor(i, j) makes, but returns {result!r:.80}{where}")
    if result.dtype == dtype and result.traced_as.op != "Array":
        return result.traced_as
    built = nodes.whole(result.traced_as)
    return nodes.build(nodes.cast(built.args[0], dtype), built.axes)


def _channels_last(loop: Loop, schema: OpSchema) -> Loop:
    """The same loop for tensors that lie channels last. Nothing is transposed: `X[n, c, y]` becomes `X[n, y, c]`."""
    moves = {}
    for operand, array in schema.by_input(loop.inputs):
        if array and operand.name in schema.ordered:
            axes = channels_last_axes(len(array.shape))
            moves[array] = nodes.array(array.attr[0], [array.shape[axis] for axis in axes], array.dtype), axes
    loop = loop.rewritten(lambda roots: rewriting.rearranged(roots, moves))
    outputs = list(loop.outputs)
    for position, (operand, output) in enumerate(schema.by_output(loop.outputs)):
        if operand.name in schema.ordered:
            outputs[position] = rewriting.transposed(output, channels_last_axes(len(output.shape)))
    return Loop(tuple(outputs), tuple(moves[x][0] if x in moves else x for x in loop.inputs), loop.checks)


def _differ(first: TensorType, second: TensorType) -> bool:
    return first.dtype != second.dtype or shapes_differ(first.shape, second.shape)


def loop_types(schema: OpSchema, typed: Typed, declared: Sequence[TensorType | None]) -> tuple[TensorType, ...]:
    """The types of the outputs that the op's loop gives. They must agree with those that are `declared`."""
    loop, sizes = bound = loop_of(schema, typed)
    if len(known := bound.known_sizes) == len(sizes):
        loop.check_sizes(known)
    for (operand, given), array in zip(schema.by_input(typed.inputs), loop.inputs):
        if given and array and _differ(given, wanted := TensorType(substitute(array.shape, sizes), array.dtype)):
            raise ShapeError(f"needs {operand.name} to be {wanted}, but it is {given}")
    found = [TensorType(substitute(output.shape, sizes), output.dtype) for output in loop.outputs]
    for (operand, own), other in zip(schema.by_output(found), declared):
        if other is not None and _differ(own, other):
            raise SchemaError(f"{schema.name}: its rule gives {operand.name} as {own}, where the schema says {other}")
    return tuple(other or own for own, other in zip(found, [*declared, *[None] * len(found)]))
