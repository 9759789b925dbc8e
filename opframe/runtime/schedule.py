"""A lowered net as a list of instructions on allocations. Its sizes may be symbolic, so it serves many plans."""

import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from opframe.errors import NonFiniteError
from opframe.graph.net import Net
from opframe.graph.nodes import Blob, Op, data_inputs
from opframe.graph.queries import checked_inputs
from opframe.graph.state import Param, Stored
from opframe.runtime.call import DeviceArray, Launch
from opframe.runtime.devices import Device
from opframe.runtime.fused import host_of
from opframe.runtime.selection import Planned, Request, array_type, plan_request
from opframe.schema import catalog
from opframe.schema.inference import infer
from opframe.schema.size import substitute
from opframe.schema.tensor import Array, ArrayType, is_inexact
from opframe.schema.values import value_range

Sizes = Mapping[str, int]
Kind = Literal["feed", "sizes", "held", "folded", "result", "temporary", "workspace"]
_SMALL_BYTES = 64


class Lowered(NamedTuple):
    """A net in which a kernel takes every op that is not a view."""

    net: Net
    requests: list[Request]  # equal ops share one request
    numbers: dict[Op, int]  # the position of each op's request
    placed: dict[Op, Blob]  # the ops that write straight into a Concat, each with its result
    constant: set[Blob]
    users: Mapping[Blob, list[Op | None]]
    strides: Mapping[str, tuple[int, ...]]  # of the inputs that are not contiguous
    threads: int


@dataclass(eq=False, slots=True)
class Allocation:
    """The memory of one tensor, which views may read under other shapes. Its `kind` is one of these:

    feed       an input of the net; `source` is its blob
    sizes      a constant whose elements are symbolic sizes; `source` is its blob
    held       a param or a constant, which is `source`
    folded     computed from held tensors, once for each value of theirs
    result     given to the caller
    temporary  placed in the arena
    workspace  all the scratch memory of a kernel, in the arena; `source` is the number of its request
    """

    type: ArrayType
    kind: Kind
    source: Any = None


class View(NamedTuple):
    allocation: Allocation
    type: ArrayType


@dataclass(eq=False, slots=True)
class Instruction:
    """One launch of a plan. `launch_at(sizes, kernels)` gives that launch at the sizes of a run."""

    launch_at: Callable[[Sizes, Sequence[Planned]], Launch]  # equal for steps that share their launch
    arrays: list[View | None]  # a kernel's inputs, outputs and packed arrays
    writes: list[Allocation]
    op: Op
    role: Literal["kernel", "pack", "check", "copy"]
    identity: object = None  # equal for steps that compute the same function of their arrays
    request: int | None = None  # the number of a kernel's request
    in_place: bool = False
    is_placed: bool = False
    by_reference: bool = False


def _whole(tensor: ArrayType, kind: Kind, source: object = None) -> View:
    return View(Allocation(tensor, kind, source), tensor)


def goes_by_value(held: object, tensor: ArrayType) -> bool:
    """Whether equal contents make two constants the same. Passes make small ones anew for each op and each plan."""
    return isinstance(held, Stored) and tensor.nbytes <= _SMALL_BYTES


def packings_of(kernels: Sequence[Planned]) -> Hashable:
    """A key for all that a schedule takes from its kernels. A schedule serves any kernels with an equal key."""
    return tuple(
        (planned.kernel, *[(x.type, x.packing.sources, x.packing.layout) for x in planned.extras if x.packing])
        for planned in kernels
    )


class Schedule:
    def __init__(self, lowered: Lowered, kernels: Sequence[Planned], device: Device, check_finite: bool) -> None:
        self.steps: list[Instruction] = []
        self.folding: list[Instruction] = []  # these run again only when a param changes
        self._lowered, self._device, self._check_finite = lowered, device, check_finite
        self._views: dict[Blob, View] = {}
        self._small: dict[tuple[ArrayType, bytes], View] = {}
        # These are keyed by their sources, so that a weight is folded and packed once however often it is used.
        self._folded: dict[Hashable, list[View | None]] = {}
        self._packed: dict[Hashable, View] = {}
        self._copies: dict[Blob, View] = {}
        net = lowered.net
        checks_after: dict[Op | None, list[tuple[Blob, Op, int]]] = {}
        for check in net._checks:
            checks_after.setdefault(check[0]._op, []).append(check)
        for op in (None, *net._ops):
            if op and op._schema.view:
                self._views[op.outputs[0]] = View(self._contiguous(op.inputs[0]).allocation, array_type(op.outputs[0]))
            elif op:
                self._add(op, kernels[lowered.numbers[op]])
            for check in checks_after.get(op, ()):
                self._add_range_check(*check)
        self.results = [self._result(blob) for blob in (*net._outputs.values(), *net._updates.values())]

    def _view(self, blob: Blob) -> View:
        if blob not in self._views:
            held, tensor = blob._held, array_type(blob)
            if isinstance(held, Param | Stored):
                view = _whole(tensor, "held", held)
                if goes_by_value(held, tensor):
                    view = self._small.setdefault((tensor, held.on_host().tobytes()), view)  # type: ignore[union-attr]
            else:
                view = _whole(tensor, "feed" if held is None else "sizes", blob)
            self._views[blob] = view
        return self._views[blob]

    def _contiguous(self, blob: Blob) -> View:
        if blob.name in self._lowered.strides and blob not in self._copies:
            self._copies[blob] = self._copy(blob, "temporary")
        return self._copies.get(blob) or self._view(blob)

    def _add(self, op: Op, planned: Planned) -> None:
        lowered, number = self._lowered, self._lowered.numbers[op]
        is_folded = op.outputs[0] in lowered.constant
        steps = self.folding if is_folded else self.steps
        kind: Kind = "folded" if is_folded else "temporary"
        read = set(data_inputs(op))
        view_of = self._view if planned.kernel and planned.kernel.strides else self._contiguous
        inputs = [view_of(blob) if blob in read else None for blob in op.inputs]
        outputs: list[View | None] = []
        for operand, blob in op._schema.by_output(op.outputs):
            whole = lowered.placed.get(op, blob)
            self._views[blob] = self._views.setdefault(whole, _whole(array_type(whole), kind))
            outputs.append(self._views[blob] if lowered.users[blob] or not operand.optional else None)
        for position in checked_inputs(op):
            self._add_range_check(op.inputs[position], op, position)
        if all(0 in blob.shape for blob, view in zip(op.outputs, outputs) if view) and not op._schema.decides:
            return
        identity = (host_of(op._schema).key, op.attrs, planned.kernel and planned.kernel.name, lowered.threads)
        shapes = [blob.type for blob in op.inputs if blob is not None and blob not in read]  # no array stands for these
        computation = (identity, op._key, shapes)
        if is_folded and op not in lowered.placed:
            # Passes and lowering give each reader of a weight its own transposed or folded copy.
            key: Hashable = (repr(computation), *inputs, *(view and view.type for view in outputs))
            if (first := self._folded.setdefault(key, outputs)) is not outputs:
                self._views.update((blob, view) for blob, view in zip(op.outputs, first) if view)
                return
        writes, extras = [view.allocation for view in outputs if view], []
        turns = itertools.count()
        for extra in planned.extras:
            if extra.packing:
                extras.append(self._pack(op, number, planned, next(turns), inputs, identity))
            elif is_folded:  # folding runs outside the arena, so its workspaces are allocations of their own
                extras.append(_whole(extra.type, kind))
                writes.append(extras[-1].allocation)
        if not is_folded:
            writes.append(Allocation(ArrayType((), np.dtype(np.uint8)), "workspace", number))
        for packing in (extra.packing for extra in planned.extras):
            if packing and packing.replaces_sources:
                inputs = [None if slot in packing.sources else view for slot, view in enumerate(inputs)]
        own = len(inputs) - planned.trailing
        arrays = [*inputs[:own], *outputs, *inputs[own:], *extras]
        step = Instruction(_KernelLaunch(number), arrays, writes, op, "kernel", identity=computation, request=number)
        step.in_place = bool(planned.kernel and planned.kernel.in_place)
        step.is_placed, step.by_reference = op in lowered.placed, planned.kernel is None
        steps.append(step)
        if self._check_finite:
            self._add_finite_checks(op, outputs)

    def _pack(
        self, op: Op, number: int, planned: Planned, turn: int, inputs: Sequence[View | None], identity: object
    ) -> View:
        """The packed array that the kernel asks for at position `turn` among its packings."""
        tensor, packing = [(extra.type, extra.packing) for extra in planned.extras if extra.packing][turn]
        sources = [inputs[position] for position in packing.sources]
        key = (repr(identity), turn, packing.layout, *sources, tensor)
        if key not in self._packed:
            once = all(op.inputs[k] is None or op.inputs[k] in self._lowered.constant for k in packing.sources)
            view = self._packed[key] = _whole(tensor, "folded" if once else "temporary")
            launch_at = _PackingLaunch(number, turn)
            step = Instruction(
                launch_at, [*sources, view], [view.allocation], op, "pack", (identity, turn, packing.layout)
            )
            (self.folding if once else self.steps).append(step)
        return self._packed[key]

    def _add_range_check(self, blob: Blob, op: Op, position: int) -> None:
        operand, device = op._schema.input_at(position), self._device

        def launch_at(sizes: Sizes, _: object) -> Launch:
            known = {
                name: substitute(op._typed.known[name], sizes)
                for bound in operand.values.values()
                for name in bound.names
            }
            tensor = ArrayType(substitute(blob.shape, sizes), blob.dtype)
            return device.range_check(value_range(op.type, operand, known, op.origin), tensor)

        step = Instruction(launch_at, [self._contiguous(blob)], [], op, "check")
        (self.folding if blob in self._lowered.constant and not op._typed.names else self.steps).append(step)

    def _add_finite_checks(self, op: Op, outputs: list[View | None]) -> None:
        inputs, to_host = data_inputs(op), self._device.to_host
        watched = [(blob, view) for blob, view in zip(op.outputs, outputs) if view and is_inexact(blob.dtype)]

        def check(*arrays: DeviceArray) -> None:
            for (blob, _), array in zip(watched, arrays):
                if problem := _first_non_finite(blob, to_host(array)):
                    before = [_first_non_finite(b, to_host(a)) for b, a in zip(inputs, arrays[len(watched) :])]
                    causes = "".join(f"\n  its input already had {cause}" for cause in before if cause)
                    raise NonFiniteError(f"{op.type} produced {problem}{causes}\n  added at {op.origin}")

        arrays: list[View | None] = [*(view for _, view in watched), *map(self._view, inputs)]
        self.steps.append(Instruction(lambda *_: check, arrays, [], op, "check"))

    def _result(self, blob: Blob) -> View:
        """The caller owns each result, so a feed, a param or a repeated result is copied."""
        view = self._view(blob)
        if view.allocation.kind != "temporary":
            return self._copy(blob, "result")
        view.allocation.kind = "result"
        return view

    def _copy(self, blob: Blob, kind: Kind) -> View:
        source, schema, lowered = self._view(blob), catalog.by_key("Identity"), self._lowered
        copy, typed = _whole(source.type, kind), infer(schema, [blob.type], {})
        request = Request(
            schema, typed, self._device.name, strides=(lowered.strides.get(blob.name),), threads=lowered.threads
        )

        def launch_at(sizes: Sizes, _: object) -> Launch:
            planned = plan_request(request, sizes)
            assert planned is not None and not planned.extras
            return planned.launch

        if 0 not in blob.shape:
            op = Op(schema, typed, (blob,), (blob,), "")
            self.steps.append(Instruction(launch_at, [source, copy], [copy.allocation], op, "copy"))
        return copy


@dataclass(frozen=True)
class _KernelLaunch:
    request: int

    def __call__(self, _: Sizes, kernels: Sequence[Planned]) -> Launch:
        return kernels[self.request].launch


@dataclass(frozen=True)
class _PackingLaunch:
    request: int
    turn: int

    def __call__(self, _: Sizes, kernels: Sequence[Planned]) -> Launch:
        return [extra.packing.launch for extra in kernels[self.request].extras if extra.packing][self.turn]


def _first_non_finite(blob: Blob, array: Array) -> str | None:
    if not is_inexact(array.dtype) or (finite := np.isfinite(array)).all():
        return None
    index = [int(i) for i in np.unravel_index(np.argmin(finite), array.shape)]
    return f'{array[tuple(index)]} in "{blob.name}" at {index}'
