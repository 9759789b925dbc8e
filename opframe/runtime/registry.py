"""The kernel registry: planners by op, device, storage order and dtype."""

import functools
import inspect
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy.typing as npt

from opframe.errors import SchemaError
from opframe.runtime.call import Access, Call, Launch
from opframe.runtime.context import Context
from opframe.runtime.devices import KERNEL_PACKAGE, check_device, load_kernels
from opframe.schema import catalog
from opframe.schema.inference import Typed
from opframe.schema.keywords import keywords_of
from opframe.schema.tensor import DTYPE_GROUPS, DType, as_dtype

F = TypeVar("F", bound=Callable[..., Any])

# The planners that compile any pointwise rule, or any indexed one, are registered under these names.
POINTWISE, INDEXED = GENERIC = "<pointwise>", "<indexed>"

TakesAccess = Callable[[Typed, int, Access], bool]  # whether a kernel can do this access on the array at this slot


@dataclass(frozen=True)
class Kernel:
    """A registered planner, with the options of `of.planner`. A generic one compiles the rule of any op."""

    name: str
    plan: Callable[[Call], Launch | None]
    device: str
    order: str | None = None
    dtypes: tuple[DType, ...] | None = None
    priority: int = 0
    strides: bool = False
    epilogue: bool = False
    in_place: bool = False
    is_generic: bool = False

    @property
    def is_built_in(self) -> bool:
        return self.name.startswith(f"{KERNEL_PACKAGE}.")

    @property
    def takes_placement(self) -> bool:
        return getattr(self.plan, "takes_placement", False)

    @property
    def takes_access(self) -> TakesAccess | None:
        return getattr(self.plan, "takes_access", None)

    def serves(self, order: str | None, dtype: DType) -> bool:
        return self.order in (None, order) and (self.dtypes is None or dtype in self.dtypes)


_kernels: dict[tuple[str, str], list[Kernel]] = {}


def kernels_for(op: str, device: str) -> list[Kernel]:
    """The kernels of the op with this key, in the order to ask them: users' first, then by priority, then newest."""
    load_kernels(device)
    found = registered(op, device)
    if op in GENERIC or not (schema := catalog.by_key(op)).has_loop:
        return found
    return found + registered(INDEXED if schema.rules.loop else POINTWISE, device)


def registered(op: str, device: str) -> list[Kernel]:
    """The kernels that are registered so far. This does not load the device's built-in ones."""
    return _kernels.get((op, device), [])


def unregister(op: str, device: str, kernels: Container[Kernel]) -> None:
    _kernels[op, device] = [kernel for kernel in registered(op, device) if kernel not in kernels]


def _key_for(op: str, function: Callable[..., object]) -> str:
    """A built-in kernel means the built-in op, even if a plugin has taken that name before the kernel is loaded."""
    return op if getattr(function, "__module__", "").startswith(f"{KERNEL_PACKAGE}.") else catalog.get(op).key


def _register(
    op: str, function: Callable[..., object], plan: Callable[[Call], Launch | None], device: str, **options: Any
) -> None:
    order, dtypes = options["order"], options["dtypes"]
    if op not in GENERIC and order is not None:
        schema = catalog.by_key(op)
        if order not in ("NCHW", "NHWC"):
            raise SchemaError(f"{schema.name}: a kernel's order is NCHW or NHWC, but is {order!r}")
        if not schema.ordered:
            raise SchemaError(f"{schema.name}: a kernel is registered for order {order}, but it has no `ordered`")
    if dtypes is not None:
        listed = [dtypes] if isinstance(dtypes, str | type) or not isinstance(dtypes, Iterable) else dtypes
        options["dtypes"] = tuple(d for item in listed for d in DTYPE_GROUPS.get(str(item)) or [as_dtype(item)])
    name = f"{function.__module__}.{getattr(function, '__qualname__', type(function).__name__)}"
    new = Kernel(name, plan, check_device(device), **options, is_generic=op in GENERIC)
    # Running a notebook cell again replaces its kernel.
    kept = [k for k in registered(op, device) if (k.name, k.order, k.dtypes) != (name, order, new.dtypes)]
    _kernels[op, device] = sorted([new, *kept], key=lambda k: (k.is_built_in, -k.priority))
    if not new.is_built_in:
        catalog.changed()


def planner(
    op: str,
    *,
    device: str = "cpu",
    order: str | None = None,
    dtypes: Iterable[npt.DTypeLike] | str | None = None,
    strides: bool = False,
    priority: int = 0,
    epilogue: bool = False,
    in_place: bool = False,
) -> Callable[[F], F]:
    """Register `plan(call)`, which runs once for given types and returns `launch(*arrays)`, or `None` to decline.

    `dtypes` are those of the first input. `strides` takes inputs as they lie in memory. `epilogue` accepts
    `call.epilogue`. With `in_place`, the output may be the very memory of an input of its shape.
    A planner `plan(call, *, ctx)` also gets a kernel's `ctx`, for its launch to use.
    """
    if op not in GENERIC:
        catalog.get(op)
    options = {"order": order, "dtypes": dtypes, "strides": strides, "priority": priority}

    def register(plan: F) -> F:
        _register(
            _key_for(op, plan), plan, _with_context(plan), device, **options, epilogue=epilogue, in_place=in_place
        )
        return plan

    return register


def _with_context(plan: Callable[..., Launch | None]) -> Callable[[Call], Launch | None]:
    try:
        names = list(inspect.signature(plan).parameters)
    except (TypeError, ValueError):  # not every callable has a signature
        return plan
    return (lambda call: plan(call, ctx=Context(call.device))) if "ctx" in names[1:] else plan


def takes_placement(plan: F) -> F:
    """Marks a built-in planner that honours `call._placement` or, for Concat, `call._already_placed`."""
    plan.takes_placement = True  # type: ignore[attr-defined]
    return plan


def takes_accesses(takes: TakesAccess) -> Callable[[F], F]:
    """Marks a built-in planner that honours `call._accesses`. `takes(typed, slot, access)` says which it can."""

    def mark(plan: F) -> F:
        plan.takes_access = takes  # type: ignore[attr-defined]
        return plan

    return mark


def kernel(
    op: str,
    *,
    device: str = "cpu",
    order: str | None = None,
    dtypes: Iterable[npt.DTypeLike] | str | None = None,
    strides: bool = False,
) -> Callable[[F], F]:
    """Register `f(*inputs, *outputs, **the attributes that it names)`, which fills the outputs.

    It may also name `ctx`, and `window` in a window op. In an op with a storage order, a kernel
    that neither gives `order` here nor names it sees channels first.
    """
    catalog.get(op)

    def register(function: F) -> F:
        schema = catalog.by_key(_key_for(op, function))
        arrays = None if schema.is_variadic else len(schema.inputs) + len(schema.outputs)
        wanted = keywords_of(function, schema, "kernel", arrays, extra=("ctx",))

        def plan(call: Call) -> Launch:
            offered = {**call.attrs, "window": call.window, "ctx": Context(call.device)}
            keywords = {name: offered[name] for name in wanted}
            return functools.partial(function, **keywords)

        served = "NCHW" if schema.ordered and order is None and "order" not in wanted else order
        _register(schema.key, function, plan, device, order=served, dtypes=dtypes, strides=strides)
        return function

    return register
