"""Running an op whose data decide the sizes of its results, as those of NonZero do."""

import functools
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from opframe.compiler.interfaces import Compiler, Runnable
from opframe.compiler.single_op import net_of_one_op
from opframe.errors import SchemaError
from opframe.graph.nodes import Op, decided_names
from opframe.runtime.caching import PlanCache
from opframe.runtime.call import DeviceArray, Launch
from opframe.runtime.devices import Device
from opframe.runtime.plan import Plan
from opframe.runtime.schedule import Sizes
from opframe.schema.declaration import as_tuple
from opframe.schema.inference import at_bounds, infer
from opframe.schema.size import substitute
from opframe.schema.tensor import ArrayType
from opframe.schema.values import value_range

_MOST_SHAPES = 64


class SizeReader:
    """Runs AsSize, which computes nothing and so needs no plan."""

    def __init__(self, op: Op, device: Device) -> None:
        self._range, self._device = value_range(op.type, op._schema.inputs[0], {}, op.origin), device

    def __call__(self, arrays: Sequence[DeviceArray], sizes: Sizes) -> Sequence[DeviceArray]:
        value = self._device.to_host(arrays[0])
        if not self._range.bounds["min"] <= (size := int(value)) <= self._range.bounds["max"]:
            self._range.check(value)
        return [self._device.empty(ArrayType((0, size), np.dtype(bool)))]

    def plans(self) -> Mapping[str, object]:
        return {}


class _AtBounds(NamedTuple):
    plan: Runnable
    fed: list[int]  # the positions of the op's inputs that the plan reads
    bounds: list[int]  # the largest value of each decided size


class SizeDecider:
    """The op is planned for the largest sizes that it may decide, its *bounds*.

    Its kernel fills the start of each axis of its outputs and returns the true sizes. The results are then cut to
    those.
    """

    def __init__(self, op: Op, device: Device, compiler: Compiler) -> None:
        self._op, self._device, self._compiler = op, device, compiler
        self._names = sorted(op._typed.names.difference(decided_names(op)))
        self._plans: PlanCache[_AtBounds] = PlanCache(_MOST_SHAPES)

    def _plan(self, sizes: Sizes) -> _AtBounds:
        op, bound = self._op, self._op._typed.bound(sizes, exactly=True)
        labels = [None if blob is None else blob.name for blob in op.inputs]
        typed = at_bounds(op._schema, infer(op._schema, bound.inputs, bound.attrs, labels, op.origin))
        plan = self._compiler(net_of_one_op(op._schema, typed, op.origin), {})({})
        return _AtBounds(plan, [*map(int, plan.feed_names)], [typed.attrs[name] for name in op._schema.decides])

    def plans(self) -> Mapping[str, object]:
        built = list(self._plans.values())
        return {"at its bounds": built[-1].plan} if built else {}

    def __call__(self, arrays: Sequence[DeviceArray], sizes: Sizes) -> Sequence[DeviceArray]:
        op, returned = self._op, list[Any]()
        key = tuple(sizes[name] for name in self._names)
        plan, fed, bounds = self._plans.get_or_build(key, lambda: self._plan(dict(zip(self._names, key))))
        feeds = [arrays[position] for position in fed]
        if not isinstance(plan, Plan):  # a composition, whose own ops have cut its results to size
            return list(plan.run(feeds))

        def watched(decides: bool, launch: Launch, *own: DeviceArray) -> None:
            result = launch(*own)
            returned.extend(as_tuple(result) if decides else ())

        deciding = [step.role == "kernel" and step.op._key == op._key for step in plan.schedule.steps]
        launches = [functools.partial(watched, flag, launch) for flag, (launch, _) in zip(deciding, plan.launches)]
        order = [(number, slots) for number, (_, slots) in enumerate(plan.launches)]
        results = plan.run(feeds, runner=self._device.sequence(order, [False] * len(order))(launches))
        if not any(deciding):  # a composition of plain ops
            return results
        are_counts = len(returned) == len(bounds) and all(isinstance(one, numbers.Integral) for one in returned)
        if not are_counts or not all(0 <= count <= bound for count, bound in zip(returned, bounds)):
            wanted = " and ".join(f"{name}, from 0 to {bound}" for name, bound in zip(op._schema.decides, bounds))
            raise SchemaError(f"{op.type}: its kernel must return {wanted}, but returned {returned!r:.200}")
        known = {**sizes, **dict(zip(decided_names(op), map(int, returned)))}
        shapes = [substitute(blob.shape, known) for blob in op.outputs]
        return [y if y.shape == shape else self._device.corner(y, shape) for y, shape in zip(results, shapes)]
