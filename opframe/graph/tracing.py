"""Appending If, Scan and Loop, whose bodies are Python functions of blobs.

Such a function runs while the net is built, and appends its ops to the net like any other code. Those ops are then
moved into a net of their own.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from opframe.errors import GraphError, ShapeError
from opframe.graph.binding import unbound_names
from opframe.graph.control import COUNT, DEEPEST_NESTING, SCHEMAS, Body, output_types
from opframe.graph.net import Net
from opframe.graph.nodes import Blob, Comparison, Op, caller_location, names_of
from opframe.graph.rewriting import Copier, Inliner, needed_ops
from opframe.schema.inference import call_error
from opframe.schema.size import Dim, symbol
from opframe.schema.tensor import TensorType

BodyFunction = Callable[..., Sequence[Blob]]


class _TracedBody(NamedTuple):
    operands: list[Blob]
    ops: list[Op]
    results: list[Blob]


def _traced(net: Net, types: Sequence[TensorType], function: BodyFunction) -> _TracedBody:
    """Call the function on new blobs of these types, and take what it has appended out of the net again."""
    gradient_count = len(net._gradients)
    first, lengths = len(net._ops), (len(net._updates), len(net._outputs), len(net._inputs))
    operands = [net._new_blob(net._fresh_name("operand"), tensor) for tensor in types]
    results = [net._check_own(blob, "the result of a body") for blob in function(*operands)]
    if lengths != (len(net._updates), len(net._outputs), len(net._inputs)):
        raise GraphError(
            "a body cannot add an input, an output or an update to the net. Return the value instead, and give a "
            "random op its key as an input"
        )
    ops, net._ops[first:] = net._ops[first:], []
    made = [blob for op in ops for blob in op.outputs]
    for blob in (*operands, *made):
        del net._blobs[blob.name]
    # An `==` that was written outside the body, but first used inside it, must still be of use outside.
    plain: dict[Blob, Blob] = {blob: blob._take_back() for blob in made if isinstance(blob, Comparison)}
    for op in ops:
        op.inputs = tuple(plain.get(blob, blob) for blob in op.inputs)
    results = [plain.get(blob, blob) for blob in results]
    while len(net._gradients) > gradient_count:  # those that of.grad has made in the body leave with it
        net._gradients.popitem()
    return _TracedBody(operands, needed_ops(ops, results), results)


def _as_net(net: Net, name: str, trace: _TracedBody, captured: Sequence[Blob]) -> Net:
    copier = Copier(net)
    body = copier.target
    body.name, body.metadata = name, {}
    copier.counterparts.update({x: body.input(x.name, x.shape, x.dtype) for x in (*trace.operands, *captured)})
    for op in trace.ops:
        copier.copy(op)
    body._outputs.update({f"result_{k}": copier[blob] for k, blob in enumerate(trace.results)})
    body._reserved = ()
    return body


def _append(
    net: Net,
    op: str,
    inputs: Sequence[Blob],
    traces: Mapping[str, _TracedBody],
    own_names: Sequence[str] = (),
    **attrs: Any,
) -> tuple[Blob, ...]:
    """Append a control-flow op with a body for each trace. `own_names` are the sizes that change from step to step."""
    read = [blob for one in traces.values() for blob in (*(x for op in one.ops for x in op.inputs), *one.results)]
    outer: list[Blob] = [x for x in dict.fromkeys(read) if isinstance(x, Blob) and net._blobs.get(x.name) is x]
    # A constant that holds sizes is copied into the body and not captured, since some of them may be the body's own.
    size_constants = [blob for blob in outer if isinstance(blob._held, tuple)]
    captured = [blob for blob in outer if not isinstance(blob._held, tuple)]
    nets = {role: _as_net(net, role, trace, captured) for role, trace in traces.items()}
    names = tuple(sorted(set[str]().union(*map(unbound_names, nets.values())).difference(own_names)))
    attrs |= {role: Body(body, names) for role, body in nets.items()} | {"sizes": tuple(map(symbol, names))}
    for blob in size_constants:
        if not set(names_of(blob)).issubset(names):
            del net._blobs[blob.name]
    inputs, decided = [*inputs, *captured], list[Dim]()
    if any(attrs[role].depth > DEEPEST_NESTING for role in nets):
        raise GraphError(f"{op}: bodies are nested past the limit of {DEEPEST_NESTING} levels")

    def fresh() -> Dim:
        decided.append(net._fresh_size("K"))
        return decided[-1]

    try:
        if not output_types(op, [blob.type for blob in inputs], attrs, fresh):
            raise ShapeError("needs a body that gives some result")
    except ShapeError as error:
        raise call_error(SCHEMAS[op], str(error), (), {}, origin=net._origin or caller_location()) from None
    outputs: tuple[Blob, ...] = net._add(op, inputs, decided=decided, **attrs)
    return outputs


def append_if(condition: Blob, then: BodyFunction, otherwise: BodyFunction) -> tuple[Blob, ...]:
    with (net := condition.net)._all_or_nothing():
        traces = {"then": _traced(net, (), then), "otherwise": _traced(net, (), otherwise)}
        return _append(net, "If", [condition], traces)


class _StateChanges(Exception):
    """Raised to take back a trace in which some size of a state differs from step to step."""


def _traced_step(net: Net, types: list[TensorType], states: slice, step: BodyFunction) -> tuple[_TracedBody, list[str]]:
    """Trace a loop's step, and give the names of the sizes that change from step to step.

    If a state goes in as `[3]` and comes out as `[4]`, it gets the shape `[S_1]`, and the step is traced again.
    """
    own: list[str] = []
    while True:
        try:
            with net._all_or_nothing():
                trace, count = _traced(net, types, step), len(own)
                for position, new in zip(range(len(types))[states], trace.results[states]):
                    shape = list(types[position].shape)
                    for axis, size in enumerate(new.shape if new.ndim == len(shape) else ()):
                        if size != shape[axis] and shape[axis] not in own:
                            shape[axis] = net._fresh_size("S")
                            own.append(str(shape[axis]))
                    types[position] = TensorType(shape, types[position].dtype)
                if len(own) > count:
                    raise _StateChanges
                return trace, own
        except _StateChanges:
            continue


def append_scan(
    net: Net, step: BodyFunction, states: Sequence[Blob], sequences: Sequence[Blob], length: Dim, reverse: bool = False
) -> tuple[Blob, ...]:
    """Append a Scan. `step(*states, *rows)` gives the next states, and then the rows to stack."""
    types = [*(x.type for x in states), *(TensorType(x.shape[1:], x.dtype) for x in sequences)]
    counts = {"states": len(states), "sequences": len(sequences), "length": length, "reverse": reverse}
    with net._all_or_nothing():
        trace, own = _traced_step(net, types, slice(len(states)), step)
        return _append(net, "Scan", [*states, *sequences], {"body": trace}, own, **counts)


def append_loop(step: BodyFunction, count: Blob, condition: Blob, states: Sequence[Blob]) -> tuple[Blob, ...]:
    """Append a Loop. `step(number, *states)` gives the next condition, the next states, and then the rows to stack."""
    with (net := count.net)._all_or_nothing():
        trace, own = _traced_step(net, [COUNT, *(x.type for x in states)], slice(1, 1 + len(states)), step)
        return _append(net, "Loop", [count, condition, *states], {"body": trace}, own, states=len(states))


def inlined(op: Op, body: Body, operands: Sequence[Blob]) -> list[Blob]:
    """Append the ops of one of `op`'s bodies to its net, and give their results."""
    inliner = Inliner(body.net, dict(zip(body.names, op.attrs["sizes"])), op.outputs[0].net)
    inliner.counterparts.update(zip(body.net._inputs.values(), operands))
    for inner in body.net._ops:
        inliner.copy(inner)
    return [inliner[blob] for blob in body.net._outputs.values()]
