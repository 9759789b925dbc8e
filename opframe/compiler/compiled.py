"""`of.compile`: a net as a function of its feeds."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, cast

import numpy as np

from opframe.compiler.eager import contiguous
from opframe.compiler.function import MOST_PLANS, Function, Options
from opframe.compiler.segments import SegmentedPlan
from opframe.errors import GraphError, ShapeError
from opframe.graph.binding import bind_sizes, bound_copier, check_input_names, unbound_names
from opframe.graph.net import Net
from opframe.graph.nodes import Blob, data_inputs
from opframe.graph.rewriting import Copier, needed_ops
from opframe.graph.state import Param, Stored, host_array
from opframe.runtime.caching import PlanCache
from opframe.runtime.call import DeviceArray
from opframe.runtime.devices import get_device, is_cuda_array
from opframe.runtime.memory import Arenas
from opframe.runtime.plan import Plan
from opframe.runtime.progress import showing_compilations
from opframe.runtime.schedule import Sizes
from opframe.runtime.weights import Updates, WeightCache
from opframe.schema.size import names_in

MOST_FUNCTIONS = 16
_PLAIN = 0x101  # NumPy's flags for C order and for alignment


def compile(
    net: Net, device: str = "cpu", *, optimize: bool = True, check_finite: bool = False, precision: str = "float32"
) -> "Compiled":
    """A function `run(feeds, fetch=(), stream=None)` that gives the net's outputs and applies its updates.

    `optimize=False` runs the ops exactly as they were written. So does `check_finite`, which also raises
    `NonFiniteError` at the first op that gives a NaN or an infinity. `precision="bfloat16"` rounds the float32
    operands of products and convolutions to bfloat16; they still sum in float32.
    """
    return Compiled(net, device, optimize, check_finite, precision)


def _signature(feeds: dict[str, object]) -> Hashable:
    """A key for the types and layouts of the feeds. It equals no other key unless all are NumPy arrays."""
    return tuple(
        [
            (name, x.shape, x.dtype, x.flags.num & _PLAIN) if type(x) is np.ndarray else object()
            for name, x in feeds.items()
        ]
    )


class Compiled:
    """What `of.compile` gives. It runs the net as it was then, with the params as they are now."""

    def __init__(self, net: Net, device: str, optimize: bool, check_finite: bool, precision: str = "float32") -> None:
        if not isinstance(net, Net):
            raise GraphError(f"of.compile needs a Net, but is given {net!r:.80}")
        if precision not in ("float32", "bfloat16"):
            raise GraphError(f"the precision is 'float32' or 'bfloat16', but is given as {precision!r:.80}")
        self._net = frozen = Net()
        vars(frozen).update(vars(net))
        frozen._ops, frozen._inputs = list(net._ops), dict(net._inputs)
        frozen._outputs, frozen._updates = dict(net._outputs), dict(net._updates)
        self._device = get_device(device)
        # A NaN can be traced to its op only while the ops are as they were written.
        self._options = Options(
            self._device, optimize and not check_finite, check_finite, bfloat16=precision == "bfloat16"
        )
        self._functions: PlanCache[Function] = PlanCache(MOST_FUNCTIONS)  # by what is fed and what is fetched
        self._by_signature: PlanCache[Plan | SegmentedPlan] = PlanCache(MOST_PLANS)  # for feeds that need no conversion
        self._latest: Plan | SegmentedPlan | None = None
        self._arenas, self._weights, self._updates = Arenas(), WeightCache(), Updates()
        self._turn = net.params._turn

    def __call__(
        self, feeds: Mapping[str, Any] | None = None, *, fetch: Sequence[Blob | str] = (), stream: Any = None
    ) -> dict[str, Any]:
        """Run once, and give the outputs and the blobs of `fetch` by name. The caller owns them."""
        device, key = self._device, None
        fetch = (fetch,) if isinstance(fetch, Blob | str) else fetch
        if type(feeds) is dict and not fetch and stream is None and device.name == "cpu":
            key = _signature(feeds)
            if (plan := self._by_signature.get(key)) and plan.is_current():
                return self._run(plan, [feeds[name] for name in plan.feed_names])
            self._by_signature.pop(key, None)
        with device.using(stream):
            arrays = self._arrays({} if feeds is None else feeds)
            fed = {name: contiguous(device, array) for name, array in arrays.items()}
            is_plain = feeds and all(array is feeds[name] for name, array in fed.items())
            shapes = {name: array.shape for name, array in arrays.items()}
            plan = self._by_signature.get_or_build(key if is_plain else None, lambda: self._plan_for(shapes, fetch))
            return self._run(plan, [fed[name] for name in plan.feed_names])

    def __str__(self) -> str:
        """The plan of the latest run: its steps, what was fused, and its memory."""
        shapes = {name: blob.shape for name, blob in self._net._inputs.items()}
        if not self._latest and any(names_in(tuple(shapes.values()))):
            return f"The net {self._net.name!r} has symbolic sizes, so it has no plan until it has run."
        return str(self._latest or self._plan_for(shapes))  # type: ignore[arg-type]

    def _run(self, plan: Plan | SegmentedPlan, fed: list[DeviceArray]) -> dict[str, Any]:
        self._latest, names, updated = plan, plan.output_names, plan.updated
        if not updated:
            return dict(zip(names, plan.run(fed)))
        turn, device, download = self._turn, self._device.name, self._device.to_host
        with turn.lock:
            if turn.is_in_run:  # this thread was interrupted in a run, whose update would overwrite this one
                raise GraphError(
                    f"the net {self._net.name!r} cannot update its params from a signal handler or a kernel "
                    "inside another run that updates them"
                )
            try:
                turn.is_in_run = True
                # On CUDA, a stream may still be reading an array that nothing holds.
                if isinstance(plan, Plan) and device == "cpu":
                    results = plan.run(fed, updates=self._updates)
                    self._updates.apply()
                else:
                    results = plan.run(fed)
                    Param.write({p: Stored(v, device, download) for p, v in zip(updated, results[len(names) :])})
            finally:
                turn.is_in_run = False
        return dict(zip(names, results))

    def _arrays(self, feeds: Mapping[str, object]) -> dict[str, DeviceArray]:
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

    def _plan_for(
        self, shapes: Mapping[str, tuple[int, ...]], fetch: Sequence[Blob | str] = ()
    ) -> Plan | SegmentedPlan:
        inputs = self._net._inputs
        sizes = cast(Sizes, bind_sizes(inputs, shapes))  # plain shapes give plain sizes
        # A shape such as (H*W,) gives no value to its names, so such feeds get a function of their own.
        is_solved = all(name in sizes for fed in shapes for name in names_in(inputs[fed].shape))
        key = (
            *(shapes if is_solved else shapes.items()),
            None,
            *(x if isinstance(x, str | Blob) else repr(x) for x in fetch),
        )
        with showing_compilations():
            function = self._functions.get_or_build(key, lambda: self._function(shapes, sizes, fetch, is_solved))
            return function.plan(sizes if is_solved else {})

    def _function(
        self,
        shapes: Mapping[str, tuple[int, ...]],
        sizes: Mapping[str, int],
        fetch: Sequence[Blob | str],
        is_solved: bool,
    ) -> Function:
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
            copier = Copier(net) if is_solved else bound_copier(net, shapes, ops)
            for op in ops if is_solved else ():
                copier.copy(op)
            copier.target._outputs.update({name: copier[blob] for name, blob in outputs.items()})
            for param, value in net._updates.items():
                copier.target.update(copier[param], copier[value])
            if not (unbound := unbound_names(copier.target) - set(sizes)):
                return Function(copier.target, self._options, self._arenas, self._weights)
            missing = [n for n, b in net._inputs.items() if n not in shapes and unbound & set(names_in(b.shape))]
            if not missing:
                raise ShapeError(f"no input's shape gives a value to the size {min(unbound)}")
        listed = ", ".join(f"{name!r} {net.inputs[name].type}" for name in missing)
        raise GraphError(f"the net {net.name!r} is not fed its input{'s' * (len(missing) > 1)} {listed}")
