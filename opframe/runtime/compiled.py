"""A compiled net: a function of its feeds, with one plan for each set of input shapes."""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opframe.errors import GraphError, ShapeError
from opframe.graph.binding import bound_copier, check_input_names, unbound_names
from opframe.graph.net import Net
from opframe.graph.nodes import Blob, data_inputs
from opframe.graph.rewriting import needed_ops
from opframe.graph.state import Param, Stored, host_array
from opframe.runtime.derived import SharedArrays
from opframe.runtime.description import describe
from opframe.runtime.devices import get_device, is_cuda_array
from opframe.runtime.direct import contiguous
from opframe.runtime.memory import Arenas
from opframe.runtime.plan import Plan
from opframe.runtime.progress import showing_compilations
from opframe.schema import catalog
from opframe.schema.size import names_in

MOST_PLANS = 16
_PLAIN = 0x101  # NumPy's flags for C order and for alignment

_everyone: "weakref.WeakSet[Compiled]" = weakref.WeakSet()


def _forget_plans() -> None:
    for compiled in list(_everyone):
        compiled._plans, compiled._steady = {}, {}
        compiled._shared = SharedArrays()


catalog.change_listeners.append(_forget_plans)


def _signature(feeds: dict[str, Any]) -> Any:
    return tuple(
        [
            (name, x.shape, x.dtype, x.flags.num & _PLAIN) if type(x) is np.ndarray else object()
            for name, x in feeds.items()
        ]
    )


class Compiled:
    """What `of.compile` gives. It runs the net as it was then, with the params as they are now."""

    def __init__(self, net: Net, device: str, optimize: bool, check_finite: bool) -> None:
        if not isinstance(net, Net):
            raise GraphError(f"of.compile needs a Net, but is given {net!r:.80}")
        self._net = frozen = Net()
        vars(frozen).update(vars(net))
        frozen._ops, frozen._inputs = list(net._ops), dict(net._inputs)
        frozen._outputs, frozen._updates = dict(net._outputs), dict(net._updates)
        self._device = get_device(device)
        # A NaN can be traced to its op only while the ops are as they were written.
        self._optimize, self._check_finite = optimize and not check_finite, check_finite
        self._plans: dict[Any, Plan] = {}
        self._steady: dict[Any, Plan] = {}  # the latest plan, if its feeds needed no conversion
        self._arenas, self._shared = Arenas(), SharedArrays()
        self._turn = net.params._turn
        _everyone.add(self)

    def __call__(
        self, feeds: Mapping[str, Any] | None = None, *, fetch: Sequence[Blob | str] = (), stream: Any = None
    ) -> dict[str, Any]:
        """Run once, and give the outputs and the blobs of `fetch` by name. The caller owns them."""
        device, key, steady = self._device, None, self._steady  # a change replaces that dict, and so drops this plan
        fetch = (fetch,) if isinstance(fetch, Blob) else fetch
        if type(feeds) is dict and not fetch and stream is None and device.name == "cpu":
            key = _signature(feeds)
            if (plan := steady.get(key)) and plan.is_current():
                return self._run(plan, [feeds[name] for name in plan.feed_names])
        with device.using(stream):
            arrays = self._arrays({} if feeds is None else feeds)
            plan = self._plan_for({name: array.shape for name, array in arrays.items()}, fetch)
            fed = [contiguous(device, arrays[name]) for name in plan.feed_names]
            if key and feeds and all(array is feeds[name] for name, array in zip(plan.feed_names, fed)):
                steady.clear()
                steady[key] = plan
            return self._run(plan, fed)

    def __str__(self) -> str:
        """The plan of the latest run: its steps, what was fused, and its memory."""
        shapes = {name: blob.shape for name, blob in self._net._inputs.items()}
        if not self._plans and any(names_in(tuple(shapes.values()))):
            return f"The net {self._net.name!r} has symbolic sizes, so it has no plan until it has run."
        return describe(next(reversed(self._plans.values())) if self._plans else self._plan_for(shapes))  # type: ignore[arg-type]

    def _run(self, plan: Plan, fed: list[Any]) -> dict[str, Any]:
        if not plan.updated:
            return dict(zip(plan.output_names, plan.run(fed)))
        turn, device, download = self._turn, self._device.name, self._device.to_host
        with turn.lock:
            if turn.is_in_run:  # of this very thread, whose update would then replace this one
                raise GraphError(
                    f"the net {self._net.name!r} cannot update its params from a signal handler or a kernel "
                    "inside another run that updates them"
                )
            try:
                turn.is_in_run = True
                results = plan.run(fed)
                values = results[len(plan.output_names) :]
                Param.write({p: Stored(v, device, download) for p, v in zip(plan.updated, values)})
            finally:
                turn.is_in_run = False
        return dict(zip(plan.output_names, results))

    def _arrays(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        if not isinstance(feeds, Mapping):
            raise GraphError(f"feeds are a dict of arrays by name, with the keys {list(self._net._inputs)}")
        arrays, inputs = {}, self._net._inputs
        for name, value in feeds.items():
            if name not in inputs:
                check_input_names(inputs, [name])
            declared, what = inputs[name].type, f"the input {name!r}"
            if not (type(value) is np.ndarray and value.dtype == declared.dtype) and not is_cuda_array(value):
                value = host_array(value, what, declared.dtype)
            arrays[name] = array = self._device.adopt(value, what)
            if array.dtype != declared.dtype:
                raise ShapeError(f"{what} is {declared}, but is fed {array.dtype}{list(array.shape)}")
        return arrays

    def _plan_for(self, shapes: Mapping[str, tuple[int, ...]], fetch: Sequence[Blob | str] = ()) -> Plan:
        fetched = (fetch,) if isinstance(fetch, str) else tuple(fetch)
        key = (*shapes.items(), *(item if isinstance(item, str | Blob) else repr(item) for item in fetched))
        plans = self._plans
        if (plan := plans.pop(key, None)) is None or not plan.is_current():
            with showing_compilations():
                plan = self._build(shapes, fetched)
        plans[key] = plan  # the most recently used comes last
        if len(plans) > MOST_PLANS:
            plans.pop(next(iter(list(plans))), None)
        return plan

    def _build(self, shapes: Mapping[str, tuple[int, ...]], fetch: Sequence[Blob | str]) -> Plan:
        net = self._net
        outputs = net._by_name([*net._outputs, *fetch])
        results = [*outputs.values(), *net._updates.values()]
        if not results:
            raise GraphError(f"the net {net.name!r} has no outputs and no updates; call net.output before of.compile")
        # A blob may be fetched that was added after compiling, so this walks the live net's ops.
        ops = needed_ops(results[0].net._ops, results)
        read = {*results, *(blob for op in needed_ops(ops, results, data_only=True) for blob in data_inputs(op))}
        missing = [name for name, blob in results[0].net._inputs.items() if blob in read and name not in shapes]
        if not missing:
            copier = bound_copier(net, shapes, ops)
            copier.target._outputs.update({name: copier[blob] for name, blob in outputs.items()})
            for param, value in net._updates.items():
                copier.target.update(copier[param], copier[value])
            if not (unbound := unbound_names(copier.target)):
                return Plan(copier.target, self._device, self._arenas, self._shared, self._optimize, self._check_finite)
            missing = [n for n, b in net._inputs.items() if n not in shapes and unbound & set(names_in(b.shape))]
            if not missing:
                raise ShapeError(f"no input's shape gives a value to the size {min(unbound)}")
        listed = ", ".join(f"{name!r} {net.inputs[name].type}" for name in missing)
        raise GraphError(f"the net {net.name!r} is not fed its input{'s' * (len(missing) > 1)} {listed}")
