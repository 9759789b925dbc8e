"""Choosing and planning the kernel of one call."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from opframe.errors import SchemaError
from opframe.loops.rules import loop_of
from opframe.runtime.caching import PlanCache
from opframe.runtime.call import Call, Epilogue, Extra, Launch, Placement, Resize, Round, planning_round, size_class
from opframe.runtime.devices import needing_memory
from opframe.runtime.filling import must_fill
from opframe.runtime.fused import accesses_of, epilogue_of, host_of, taker_of
from opframe.runtime.reference import reference_launch
from opframe.runtime.registry import Kernel, kernels_for
from opframe.runtime.threads import get_num_threads
from opframe.schema.declaration import OpSchema
from opframe.schema.inference import Typed, summary
from opframe.schema.size import Size, substitute
from opframe.schema.tensor import HALVES, ArrayType, c_strides
from opframe.schema.widening import widened_positions

_MOST_CLASSES = 32


class Planned(NamedTuple):
    """A kernel that has taken a call, with its launch and the extra arrays that it asked for."""

    launch: Launch
    kernel: Kernel | None = None  # None for a reference
    extras: Sequence[Extra] = ()
    trailing: int = 0  # how many of the op's last inputs the launch takes after the outputs
    resize: Resize | None = None


class Request(NamedTuple):
    """An op at given types, with what a planner may know of the net around it."""

    schema: OpSchema
    typed: Typed
    device: str
    wanted: tuple[bool, ...] = ()  # whether each output is read; empty means all
    constant: tuple[bool, ...] = ()  # whether each input is the same in every run; empty means none
    strides: tuple[tuple[int, ...] | None, ...] = ()  # each input's, in elements; empty or `None` means C order
    placement: Placement | None = None
    already_placed: tuple[bool, ...] = ()
    reused: tuple[bool, ...] = ()  # whether other ops read each input in the same role; empty means none
    threads: int = 0  # 0 means the number that is set now
    by_reference: bool = False  # whether the reference may run the op if no kernel takes it
    round: Round = Round.FIRST
    symbolic: Typed | None = None  # what `typed` was before its sizes were bound
    sizes: Mapping[str, int] | None = None  # the values that they were bound to


def array_type(tensor: Any) -> Any:
    return None if tensor is None else ArrayType(tensor.shape, tensor.dtype)


def candidates(schema: OpSchema, typed: Typed, device: str, order: str | None = None) -> list[Kernel]:
    """The kernels registered for this call's dtype, and for its order or the given one."""
    # An access may widen an input, and then only the output has the dtype that the kernel computes in.
    inputs = () if accesses_of(schema) else typed.inputs
    dtype = next((tensor for tensor in inputs if tensor), typed.outputs[0]).dtype
    order = order or (typed.attrs["order"] if schema.ordered else None)
    kernels = kernels_for(host_of(schema).key, device)
    if widened_positions(schema, typed.inputs):  # it runs in float32, unless a kernel names its 16-bit dtype
        kernels = [kernel for kernel in kernels if dtype in HALVES and kernel.dtypes]
    own = [kernel for kernel in kernels if not kernel.is_generic and kernel.serves(kernel.order, dtype)]
    # A kernel that was written for the op wins over its rule, even where that takes transposes.
    if own and not schema.order_changes_meaning and not any(kernel.serves(order, dtype) for kernel in own):
        return []
    return [kernel for kernel in kernels if kernel.serves(order, dtype)]


def select(request: Request, kernels: Sequence[Kernel] | None = None) -> Planned | None:
    """The first kernel that takes the call."""
    kernels = candidates(request.schema, request.typed, request.device) if kernels is None else kernels
    for kernel in kernels:
        if (call := _call_for(kernel, request)) is None:
            continue
        # A launch with nothing to fill is skipped, so no planner need think of it.
        with needing_memory(lambda: f"to plan {summary(request.schema, request.typed)}"):
            has_work = request.schema.decides or any(tensor and tensor.size for tensor in call.outputs)
            launch = kernel.plan(call) if has_work else _nothing
        if launch is not None:
            if not callable(launch):
                raise SchemaError(f"{call.op}: the planner {kernel.name} must return a function or None")
            # The check runs the launch again, which a collective cannot do on one rank alone.
            if not kernel.is_built_in and not (request.schema.collective or request.schema.decides):
                launch = must_fill(launch, call, host_of(request.schema), kernel.name)
            if (request.placement or request.already_placed) and not kernel.takes_placement:
                return None
            # A plugin's planner is asked about every size.
            resize = call._resize if all(other.is_built_in for other in kernels) else None
            return Planned(launch, kernel, call._extras, len(request.typed.inputs) - len(call.inputs), resize)
    return None


def plan_request(request: Request, sizes: Mapping[str, int], kernels: Sequence[Kernel] | None = None) -> Planned | None:
    """Plans a request at the given values of its symbolic sizes, so that the planner sees plain integers."""
    token = planning_round.set(request.round if request.typed.names else Round.ONLY)
    if request.typed.names:
        request = request._replace(typed=request.typed.bound(sizes), symbolic=request.typed, sizes=sizes)
    try:
        planned = select(request, kernels)
    finally:
        planning_round.reset(token)
    return Planned(reference_launch(request.schema, request.typed)) if not planned and request.by_reference else planned


class Replanner:
    """Plans one request at each new shape. A planner that serves a whole class of sizes runs once for each class."""

    def __init__(self, request: Request, first: Planned, sizes: Mapping[str, int]) -> None:
        self._request, self._first = request, first
        shapes = [tensor.shape for tensor in (*request.typed.inputs, *request.typed.outputs) if tensor]
        shapes += [value if isinstance(value, tuple) else (value,) for value in request.typed.attrs.values()]
        self._dims = tuple({dim for shape in shapes for dim in shape if isinstance(dim, Size)})
        self._by_class: PlanCache[Planned] = PlanCache(_MOST_CLASSES)
        if first.resize:
            self._by_class[self._class_of(sizes)] = first

    def _class_of(self, sizes: Mapping[str, int]) -> tuple[int, ...]:
        return tuple(map(size_class, substitute(self._dims, sizes)))

    def at(self, sizes: Mapping[str, int]) -> Planned | None:
        if not self._dims:
            return self._first
        known = self._by_class.get(key := self._class_of(sizes))
        if known and known.resize and (launch := known.resize(sizes)):
            return Planned(launch, *known[1:])
        planned = plan_request(self._request, sizes)
        if planned and planned.resize:
            self._by_class.get_or_build(key, lambda: planned)
        return planned


def _nothing(*arrays: object) -> None:
    pass


def _call_for(kernel: Kernel, request: Request) -> Call | None:
    schema, typed = host_of(request.schema), request.typed
    epilogue, accesses = epilogue_of(request.schema), accesses_of(request.schema)
    if accesses and kernel.takes_access is not taker_of(request.schema):
        return None
    if (epilogue != Epilogue() and not kernel.epilogue) or (epilogue.rule and not kernel.is_built_in):
        return None
    inputs = [array_type(tensor) for tensor in typed.inputs[: None if epilogue.addend is None else -1]]
    wanted = request.wanted or [True] * len(typed.outputs)
    outputs = [array_type(tensor) if used else None for tensor, used in zip(typed.outputs, wanted)]
    call = Call(schema.name, inputs, outputs, typed.keywords, request.device, request.threads or get_num_threads())
    call.window = typed.window  # type: ignore[assignment]
    call._placement, call._already_placed = request.placement, request.already_placed
    call.constant = request.constant[: len(inputs)] or (False,) * len(inputs)
    call._accesses = accesses
    call._reused = request.reused[: len(inputs)]
    given = request.strides if kernel.strides and request.strides else [None] * len(inputs)
    call.strides = [strides or (c_strides(tensor.shape) if tensor else ()) for tensor, strides in zip(inputs, given)]
    call.epilogue, call._symbolic, call._sizes = epilogue, request.symbolic, request.sizes or {}
    if kernel.is_generic:
        call._loop, call._is_users_rule = loop_of(schema, typed), not (schema.is_built_in or schema.is_pointwise)
        call._loop_sizes = loop_of(schema, request.symbolic).sizes if request.symbolic else None
    return call
