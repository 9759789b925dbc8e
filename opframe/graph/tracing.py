"""Appending If, Scan and Loop, whose bodies are Python functions of blobs.

A function runs once, and appends its ops to the net like any other code. They are then cut out into a net of their own.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from opframe.errors import GraphError, ShapeError
from opframe.graph.binding import unbound_names
from opframe.graph.control import COUNT, DEEPEST_NESTING, SCHEMAS, Body, output_types
from opframe.graph.net import Net
from opframe.graph.nodes import Blob, Op, caller_location, names_of
from opframe.graph.rewriting import Copier, Inliner, needed_ops
from opframe.schema.inference import call_error
from opframe.schema.size import Dim, symbol
from opframe.schema.tensor import TensorType

Function = Callable[..., Sequence[Blob]]


class _Trace(NamedTuple):
    operands: list[Blob]
    ops: list[Op]
    results: list[Blob]


def _traced(net: Net, types: Sequence[TensorType], function: Function) -> _Trace:
    first, lengths = len(net._ops), (len(net._updates), len(net._outputs), len(net._inputs))
    operands = [net._new_blob(net._fresh_name("operand"), tensor) for tensor in types]
    results = [net._check_own(blob, "the result of a body") for blob in function(*operands)]
    if lengths != (len(net._updates), len(net._outputs), len(net._inputs)):
        raise GraphError(
            "a body cannot add an input, an output or an update to the net. Return the value instead, and give a "
            "random op its key as an input"
        )
    ops, net._ops[first:] = net._ops[first:], []
    for blob in (*operands, *(blob for op in ops for blob in op.outputs)):
        del net._blobs[blob.name]
    return _Trace(operands, needed_ops(ops, results), results)


def _append(
    net: Net, op: str, inputs: Sequence[Blob], traces: Mapping[str, _Trace], own_names: Sequence[str] = (), **attrs: Any
) -> tuple[Blob, ...]:
    read = [blob for one in traces.values() for blob in (*(x for op in one.ops for x in op.inputs), *one.results)]
    present = [blob for blob in read if isinstance(blob, Blob)]
    captured = [blob for blob in dict.fromkeys(present) if net._blobs.get(blob.name) is blob]
    # A constant that holds sizes is copied into the body, since some of them may be the body's own.
    sizes = [blob for blob in captured if isinstance(blob._held, tuple)]
    captured, nets = [blob for blob in captured if blob not in sizes], {}
    for role, trace in traces.items():
        copier = Copier(net)
        nets[role] = body = copier.target
        body.name, body.metadata = role, {}
        copier.counterparts.update({x: body.input(x.name, x.shape, x.dtype) for x in (*trace.operands, *captured)})
        for inner in trace.ops:
            copier.copy(inner)
        body._outputs.update({f"result_{k}": copier[blob] for k, blob in enumerate(trace.results)})
        body._reserved = ()
    names = tuple(sorted(set[str]().union(*map(unbound_names, nets.values())).difference(own_names)))
    attrs |= {role: Body(body, names) for role, body in nets.items()} | {"sizes": tuple(map(symbol, names))}
    for blob in sizes:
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


def append_if(condition: Blob, then: Function, otherwise: Function) -> tuple[Blob, ...]:
    with (net := condition.net)._all_or_nothing():
        traces = {"then": _traced(net, (), then), "otherwise": _traced(net, (), otherwise)}
        return _append(net, "If", [condition], traces)


class _StateChanges(Exception):
    """Some size of a state differs from step to step."""


def _traced_step(net: Net, types: list[TensorType], states: slice, step: Function) -> tuple[_Trace, list[str]]:
    """A size that a step changes gets a name of the body's own, and the step is traced again with that."""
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
    net: Net, step: Function, states: Sequence[Blob], sequences: Sequence[Blob], length: Dim, reverse: bool = False
) -> tuple[Blob, ...]:
    """`step(*states, *elements)` gives the next states and then its own elements."""
    types = [*(x.type for x in states), *(TensorType(x.shape[1:], x.dtype) for x in sequences)]
    counts = {"states": len(states), "sequences": len(sequences), "length": length, "reverse": reverse}
    with net._all_or_nothing():
        trace, own = _traced_step(net, types, slice(len(states)), step)
        return _append(net, "Scan", [*states, *sequences], {"body": trace}, own, **counts)


def append_loop(step: Function, count: Blob, condition: Blob, states: Sequence[Blob]) -> tuple[Blob, ...]:
    """`step(number, *states)` gives the next condition, the next states and then its elements."""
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
