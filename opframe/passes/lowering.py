"""The last pass. It finds a kernel for each op, and decomposes those that no kernel takes."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from opframe.errors import DeviceError
from opframe.graph.expansion import DEEPEST_COMPOSITION, OTHER_ORDER, in_float32, in_other_order
from opframe.graph.net import Net
from opframe.graph.nodes import Blob, Op
from opframe.graph.queries import constant_blobs
from opframe.graph.rewriting import users_of
from opframe.passes.decomposition import Decomposition, as_composition, decompose, nested_too_deep, widen_halves
from opframe.passes.queries import Users
from opframe.runtime.call import Placement, Round
from opframe.runtime.fused import host_of
from opframe.runtime.reference import has_reference
from opframe.runtime.registry import Kernel
from opframe.runtime.schedule import Lowered
from opframe.runtime.selection import Planned, Request, plan_request
from opframe.schema.inference import infer
from opframe.schema.tensor import channels_first_axes, channels_last_axes, permuted
from opframe.schema.widening import widened_positions


class Lowering:
    """Asks the planners at the sizes of the first run, since a planner may decline a call for its sizes.

    With `folds`, whatever is computed from params alone counts as constant. `strides` has those of the inputs that are
    not contiguous, by name. If `kernels` is given, no others are asked.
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
                lowered = Lowered(
                    net=net,
                    requests=[request._replace(round=Round.LATER) for request, _ in asked],
                    numbers={op: used[number] for op, number in numbers.items()},
                    placed=placed,
                    constant=constant,
                    users=users,
                    strides=self.strides,
                    threads=self.threads,
                )
                return lowered, [planned for _, planned in asked]
            net = decompose(net, {op: way for op, way in declined.items() if way})
        raise nested_too_deep(declined)

    def _requests(self, net: Net, constant: set[Blob], users: Users) -> dict[Op, Request]:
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
        """How to replace an op that no kernel takes. `None` means that its NumPy reference runs it."""
        schema = op._schema
        is_movable = schema.ordered and not schema.order_changes_meaning and host_of(schema) is schema
        if is_movable and self._ask(_in_other_order(request)) is not None:
            return in_other_order
        if widened_positions(schema, op._typed.inputs):
            return in_float32
        if schema.rules.composition:
            return as_composition
        if self.device == "cpu" and has_reference(schema):
            return None
        types = ", ".join(str(tensor) for tensor in op._typed.bound(self.sizes).inputs if tensor)
        lacks = "kernel, composition or reference" if self.device == "cpu" else "kernel or composition"
        raise DeviceError(f"{op.type} has no {lacks} for the device {self.device!r} at {types}\n  added at {op.origin}")

    def _place_concat_inputs(
        self, numbers: dict[Op, int | None], requests: Mapping[Op, Request], users: Users, constant: set[Blob]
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
