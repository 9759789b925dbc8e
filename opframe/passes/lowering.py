"""The last pass: decomposing ops until the device has a kernel for each, and saying what each kernel is asked."""

import functools
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

from opframe.errors import DeviceError, SchemaError, ShapeError
from opframe.graph.expansion import DEEPEST_COMPOSITION, OTHER_ORDER, compose, in_float32, in_other_order
from opframe.graph.net import Net
from opframe.graph.nodes import Blob, Op
from opframe.graph.queries import checked_inputs, constant_blobs, is_dynamic
from opframe.graph.rewriting import Copier, pruned, rewrite, users_of
from opframe.passes.premises import NeedsSizes
from opframe.runtime.call import Placement, Round
from opframe.runtime.fused import host_of
from opframe.runtime.reference import has_reference
from opframe.runtime.registry import Kernel
from opframe.runtime.schedule import Lowered
from opframe.runtime.selection import Planned, Request, candidates, plan_request
from opframe.schema.inference import infer
from opframe.schema.tensor import channels_first_axes, channels_last_axes, permuted
from opframe.schema.widening import widened_positions

Decomposition = Callable[..., Any]  # (net, op, *inputs) -> outputs


class NeedsSegments(Exception):
    """A composition has brought in control flow, or an op that decides a size, so no one plan can run `net`."""

    def __init__(self, net: Net) -> None:
        self.net = net


def orders_on_offer(op: Op, device: str) -> list[str]:
    return [order for order in OTHER_ORDER if candidates(op._schema, op._typed, device, order)]


def _as_composition(net: Net, op: Op, *inputs: Blob) -> Any:
    """A plugin's composition sees plain integers. So does a built-in one that turns out to need them."""
    if op._typed.names and not host_of(op._schema).is_built_in:
        raise NeedsSizes(op._typed.names)
    try:
        return compose(op._schema, op._typed, *inputs)
    except (TypeError, ShapeError):
        if op._typed.names:
            raise NeedsSizes(op._typed.names) from None
        raise


def _decomposed(net: Net, decompositions: Mapping[Op, Decomposition]) -> Net:
    def visit(copier: Copier, op: Op) -> bool:
        if op in decompositions:
            copier.replace(op, functools.partial(decompositions[op], copier.target, op))
            if decompositions[op] is _as_composition:  # the bounds on its inputs' values outlive it
                copier.target._checks += [(copier[op.inputs[i]], op, i) for i in checked_inputs(op)]
        return op in decompositions

    decomposed = rewrite(net, visit)
    if in_float32 in decompositions.values():  # the cast of an input that lends only its shape is dead
        decomposed = pruned(decomposed)
    if any(map(is_dynamic, decomposed._ops)):
        raise NeedsSegments(decomposed)
    return decomposed


def _endless(ops: Iterable[Op]) -> SchemaError:
    return SchemaError(f"{next(iter(ops)).type}: compositions nest past the limit of {DEEPEST_COMPOSITION} levels")


def widen_halves(net: Net, device: str) -> Net:
    """Put casts around each op that computes on 16-bit floats, unless a kernel is registered for that very dtype."""
    narrow = [
        op for op in net._ops if widened_positions(op._schema, op._typed.inputs) and not orders_on_offer(op, device)
    ]
    return _decomposed(net, dict.fromkeys(narrow, in_float32)) if narrow else net


def decompose_compositions(net: Net, device: str) -> Net:
    """Decompose the composed ops for which the device has no kernel in either order."""
    for _ in range(DEEPEST_COMPOSITION):
        net = widen_halves(net, device)
        composed = [op for op in net._ops if op._schema.rules.composition and not orders_on_offer(op, device)]
        if not composed:
            return net
        net = _decomposed(net, dict.fromkeys(composed, _as_composition))
    raise _endless(composed)


class Lowering:
    """A planner may turn a call down, so the kernels are asked at the sizes of the first run.

    With `folds`, whatever derives from params counts as constant. `strides` are those of inputs that are not
    contiguous, by name, and `kernels` the only ones to ask.
    """

    def __init__(
        self,
        device: str,
        threads: int,
        sizes: Mapping[str, int],
        folds: bool,
        strides: Mapping[str, tuple[int, ...]],
        kernels: Sequence[Kernel] | None = None,
    ) -> None:
        self.device, self.threads, self.sizes, self.folds = device, threads, sizes, folds
        self.strides, self.kernels = strides, kernels
        self._numbers: dict[Hashable, int] = {}
        self._asked: list[tuple[Request, Planned | None]] = []

    def _ask(self, request: Request) -> int | None:
        """The number of the request, if a kernel takes it. Equal requests are planned once."""
        key = (request.schema, request.typed.inputs, repr(request.typed.attrs), request[2:])
        if key not in self._numbers:
            self._numbers[key] = len(self._asked)
            self._asked.append((request, plan_request(request, self.sizes, self.kernels)))
        return self._numbers[key] if self._asked[self._numbers[key]][1] else None

    def lower(self, net: Net) -> tuple[Lowered, list[Planned]]:
        for _ in range(DEEPEST_COMPOSITION):
            net = widen_halves(net, self.device)
            constant, users = constant_blobs(net, self.folds), users_of(net)
            requests = self._requests(net, constant, users)
            numbers = {op: self._ask(request) for op, request in requests.items()}
            declined = {op: self._decomposition(op, requests[op]) for op, number in numbers.items() if number is None}
            if not any(declined.values()):
                numbers |= {op: self._ask(requests[op]._replace(by_reference=True)) for op in declined}
                placed = self._place_concat_inputs(numbers, requests, users, constant) if self.folds else {}
                used = {number: k for k, number in enumerate(dict.fromkeys(numbers.values()))}
                asked: list[Any] = [self._asked[number] for number in used]  # type: ignore[index]
                by_op = {op: used[number] for op, number in numbers.items()}
                lowered = Lowered(
                    net,
                    [request._replace(round=Round.LATER) for request, _ in asked],
                    by_op,
                    placed,
                    constant,
                    users,
                    self.strides,
                    self.threads,
                )
                return lowered, [planned for _, planned in asked]
            net = _decomposed(net, {op: way for op, way in declined.items() if way})
        raise _endless(declined)

    def _requests(self, net: Net, constant: set[Blob], users: Mapping[Blob, list[Op | None]]) -> dict[Op, Request]:
        # An input is reused if another op of the same kind has it in the same place, and so would pack it alike.
        ops = [op for op in net._ops if not op._schema.view]
        roles = {op: [(op._key, repr(op.attrs), *place) for place in enumerate(op.inputs)] for op in ops}
        counts = Counter(role for listed in roles.values() for role in listed)
        return {
            op: Request(
                op._schema,
                op._typed,
                self.device,
                wanted=tuple(not y.optional or bool(users[blob]) for y, blob in op._schema.by_output(op.outputs)),
                constant=tuple(blob in constant for blob in op.inputs),
                strides=tuple(None if blob is None else self.strides.get(blob.name) for blob in op.inputs),
                reused=tuple(counts[role] > 1 for role in roles[op]),
                threads=self.threads,
            )
            for op in ops
        }

    def _decomposition(self, op: Op, request: Request) -> Decomposition | None:
        """For an op that no kernel takes. `None` leaves it to its reference."""
        schema = op._schema
        is_movable = schema.ordered and not schema.order_changes_meaning and host_of(schema) is schema
        if is_movable and self._ask(_in_other_order(request)) is not None:
            return in_other_order
        if widened_positions(schema, op._typed.inputs):
            return in_float32
        if schema.rules.composition:
            return _as_composition
        if self.device == "cpu" and has_reference(schema):
            return None
        types = ", ".join(str(tensor) for tensor in op._typed.bound(self.sizes).inputs if tensor)
        lacks = "kernel, composition or reference" if self.device == "cpu" else "kernel or composition"
        raise DeviceError(f"{op.type} has no {lacks} for the device {self.device!r} at {types}\n  added at {op.origin}")

    def _place_concat_inputs(
        self,
        numbers: dict[Op, int | None],
        requests: Mapping[Op, Request],
        users: Mapping[Blob, list[Op | None]],
        constant: set[Blob],
    ) -> dict[Op, Blob]:
        """Have the kernels before a Concat write straight into it. Gives those ops, each with the Concat's result."""

        def placing(op: Op, **changes: Any) -> int | None:
            planned = self._asked[numbers[op]][1]  # type: ignore[index]
            can = planned and planned.kernel and planned.kernel.takes_placement and not planned.trailing
            return self._ask(requests[op]._replace(**changes)) if can else None

        placed = {}
        for concat in [op for op in numbers if op._key == "Concat"]:
            (whole,), offset, writers = concat.outputs, 0, {}
            if concat.attrs["axis"] != whole.ndim - 1 or not isinstance(row_stride := whole.shape[-1], int):
                continue
            for part in concat.inputs:
                maker, placement = part._op, Placement(offset, row_stride)
                offset += part.shape[-1]
                is_alone = maker in numbers and len(maker.outputs) == len(users[part]) == 1 and part not in constant
                if is_alone and maker._key != "Concat" and (number := placing(maker, placement=placement)) is not None:
                    writers[maker] = number
            already = tuple(blob._op in writers for blob in concat.inputs)
            if writers and (rest := placing(concat, already_placed=already)) is not None:
                numbers.update({**writers, concat: rest})
                placed.update(dict.fromkeys(writers, whole))
        return placed


def _in_other_order(request: Request) -> Request:
    schema, order = request.schema, OTHER_ORDER[request.typed.attrs["order"]]
    axes = channels_last_axes if order == "NHWC" else channels_first_axes
    inputs = [
        permuted(tensor, axes(tensor.ndim)) if tensor and operand.name in schema.ordered else tensor
        for operand, tensor in schema.by_input(request.typed.inputs)
    ]
    return request._replace(typed=infer(schema, inputs, {**request.typed.attrs, "order": order}), strides=())
