"""Rewriting a net of concrete types until a device has a kernel for every op."""

import functools
from collections import Counter
from collections.abc import Callable
from typing import Any

from opframe.errors import DeviceError, SchemaError
from opframe.graph.expansion import DEEPEST_COMPOSITION, OTHER_ORDER, compose, in_other_order
from opframe.graph.net import Net
from opframe.graph.nodes import Blob, Op, data_inputs
from opframe.graph.rewriting import Copier, rewrite, users_of
from opframe.runtime.fused import host_of
from opframe.runtime.placement import place_concat_inputs
from opframe.runtime.reference import has_reference, reference_launch
from opframe.runtime.selection import Planned, Request, candidates, select
from opframe.schema.inference import infer
from opframe.schema.tensor import channels_first_axes, channels_last_axes, permuted

Expansion = Callable[..., Any]  # (net, op, *inputs) -> outputs


def steady_blobs(net: Net, through_ops: bool) -> set[Blob]:
    """Those that keep their value from run to run, unless somebody assigns a param."""
    steady = {blob for blob in net._blobs.values() if blob._held is not None and blob not in net._updates}
    for op in net._ops:
        if (through_ops or op._schema.view) and not op._schema.collective and steady.issuperset(data_inputs(op)):
            steady.update(op.outputs)
    return steady


def checked_inputs(op: Op) -> list[int]:
    """The positions of the inputs whose values must keep bounds."""
    return [
        i for i, (operand, blob) in enumerate(op._schema.by_input(op.inputs)) if blob is not None and operand.values
    ]


def orders_on_offer(op: Op, device: str) -> list[str]:
    return [order for order in OTHER_ORDER if candidates(op._schema, op._typed, device, order)]


def _as_composition(net: Net, op: Op, *inputs: Blob) -> Any:
    return compose(op._schema, op._typed, *inputs)


def _expanded(net: Net, expansions: dict[Op, Expansion]) -> Net:
    def visit(copier: Copier, op: Op) -> bool:
        if op in expansions:
            copier.replace(op, functools.partial(expansions[op], copier.target, op))
            if expansions[op] is _as_composition:  # the bounds on its inputs' values outlive it
                copier.target._checks += [(copier[op.inputs[i]], op, i) for i in checked_inputs(op)]
        return op in expansions

    return rewrite(net, visit)


def _endless(ops: Any) -> SchemaError:
    return SchemaError(f"{next(iter(ops)).type}: compositions nest past the limit of {DEEPEST_COMPOSITION} levels")


def expand_compositions(net: Net, device: str) -> Net:
    """Spell out the composed ops for which the device has no kernel in either order."""
    for _ in range(DEEPEST_COMPOSITION):
        composed = [op for op in net._ops if op._schema.rules.composition]
        expansions: dict[Op, Expansion] = {op: _as_composition for op in composed if not orders_on_offer(op, device)}
        if not expansions:
            return net
        net = _expanded(net, expansions)
    raise _endless(expansions)


def lower(net: Net, device: str, folds: bool, threads: int) -> tuple[Net, dict[Op, Planned]]:
    """With `folds`, whatever derives from steady params counts as constant."""
    planned_before: dict[Any, Planned | None] = {}

    def planned(request: Request) -> Planned | None:
        key = (request.schema, request.typed.inputs, repr(request.typed.attrs), request[2:])
        if key not in planned_before:
            planned_before[key] = select(request)
        return planned_before[key]

    for _ in range(DEEPEST_COMPOSITION):
        steady, users = steady_blobs(net, folds), users_of(net)
        request_of = functools.partial(_request, device, threads, steady, users, _reused_inputs(net))
        kernels: dict[Op, Planned] = {}
        expansions: dict[Op, Expansion] = {}
        for op in net._ops:
            schema = op._schema
            if schema.view:
                continue
            request = request_of(op)
            if found := planned(request):
                kernels[op] = found
            elif host_of(schema) is not schema:
                expansions[op] = _as_composition
            elif schema.ordered and not schema.order_changes_meaning and planned(_in_other_order(request)):
                expansions[op] = in_other_order
            elif schema.rules.composition:
                expansions[op] = _as_composition
            elif device == "cpu" and has_reference(schema):
                kernels[op] = Planned(reference_launch(schema, op._typed))
            else:
                types = ", ".join(str(tensor) for tensor in op._typed.inputs if tensor)
                lacks = "kernel, composition or reference" if device == "cpu" else "kernel or composition"
                raise DeviceError(
                    f"{op.type} has no {lacks} for the device {device!r} at {types}\n  added at {op.origin}"
                )
        if not expansions:
            if folds:
                place_concat_inputs(kernels, request_of, users, steady)
            return net, kernels
        net = _expanded(net, expansions)
    raise _endless(expansions)


def _reused_inputs(net: Net) -> dict[Op, tuple[bool, ...]]:
    """For each input, whether another op of the same kind has it in the same place, and so would pack it alike."""
    roles = {op: [(op._key, repr(op.attrs), *place) for place in enumerate(op.inputs)] for op in net._ops}
    counts = Counter(role for listed in roles.values() for role in listed)
    return {op: tuple(counts[role] > 1 for role in listed) for op, listed in roles.items()}


def _request(
    device: str,
    threads: int,
    steady: set[Blob],
    users: dict[Blob, list[Op | None]],
    reused: dict[Op, tuple[bool, ...]],
    op: Op,
) -> Request:
    wanted = tuple(not operand.optional or bool(users[blob]) for operand, blob in op._schema.by_output(op.outputs))
    constant = tuple(blob in steady for blob in op.inputs)
    return Request(op._schema, op._typed, device, wanted, constant, reused=reused[op], threads=threads)


def _in_other_order(request: Request) -> Request:
    schema, order = request.schema, OTHER_ORDER[request.typed.attrs["order"]]
    axes = channels_last_axes if order == "NHWC" else channels_first_axes
    inputs = [
        permuted(tensor, axes(tensor.ndim)) if tensor and operand.name in schema.ordered else tensor
        for operand, tensor in schema.by_input(request.typed.inputs)
    ]
    return request._replace(typed=infer(schema, inputs, {**request.typed.attrs, "order": order}))
