"""One kernel called on its own, with no net around it."""

from collections.abc import Callable, Sequence
from typing import Any

from opframe.runtime.caching import PlanCache
from opframe.runtime.devices import Device
from opframe.runtime.memory import EAGER_ARENAS, side_by_side
from opframe.runtime.selection import Planned, Request, array_type, select
from opframe.schema import catalog
from opframe.schema.inference import infer
from opframe.schema.tensor import DType, TensorType, c_strides
from opframe.schema.values import value_range


def element_strides(shape: tuple[int, ...], dtype: Any, strides: tuple[int, ...]) -> tuple[int, ...]:
    """From strides in bytes, with C order's own for an axis whose stride is never used."""
    plain = c_strides(shape)
    if 0 in shape:
        return plain
    return tuple(stride // dtype.itemsize if size > 1 else c for size, stride, c in zip(shape, strides, plain))


class Direct:
    def __init__(self, request: Request, planned: Planned, device: Device) -> None:
        schema, typed = request.schema, request.typed
        self._device, self._launch, self._extras = device, planned.launch, planned.extras
        self._places, self._room = side_by_side([extra.type for extra in planned.extras])
        self._types = [array_type(tensor) for tensor in typed.outputs]
        self._allocators = [device.allocator(tensor) for tensor in self._types]
        self._is_empty = not any(tensor.size for tensor in self._types)
        takes_strides = bool(planned.kernel and planned.kernel.strides)
        present = [(i, o, array_type(t)) for i, (o, t) in enumerate(schema.by_input(typed.inputs)) if t is not None]
        self._unread = [i for i, operand, _ in present if operand.shape_only]
        self._scattered = [
            i
            for i, operand, tensor in present
            if request.strides and request.strides[i] != c_strides(tensor.shape)
            if not operand.shape_only and not takes_strides
        ]
        self._checks = [
            (i, device.range_check(value_range(schema.name, operand, typed.known), tensor))
            for i, operand, tensor in present
            if operand.values
        ]
        self._is_plain = not (self._unread or self._scattered or self._checks)

    def shortcut(self) -> Callable[[tuple[Any, ...]], Any] | None:
        """For the usual call, with one output and nothing to prepare: a function that gives that output."""
        if not self._is_plain or self._is_empty or self._extras or len(self._types) > 1:
            return None
        allocate, launch = self._allocators[0], self._launch

        def call(inputs: tuple[Any, ...]) -> Any:
            launch(*inputs, output := allocate())
            return output

        return call

    def run(self, inputs: Sequence[Any], outs: Sequence[Any] = ()) -> Sequence[Any]:
        """`inputs` has an item for each of the op's inputs. `outs` must be fit to be filled directly."""
        device = self._device
        if not self._is_plain:
            inputs = self._prepared(list(inputs))
        outputs = outs or [allocate() for allocate in self._allocators]
        if self._is_empty:
            return outputs
        if not self._extras:
            self._launch(*inputs, *outputs)
            return outputs
        arena = EAGER_ARENAS.take(device, self._room)
        extras = arena.views(self, self._places)
        for extra, array in zip(self._extras, extras):
            if extra.packing:
                extra.packing.launch(*(inputs[source] for source in extra.packing.sources), array)
        self._launch(*inputs, *outputs, *extras)
        EAGER_ARENAS.give_back(device, arena)
        return outputs

    def _prepared(self, inputs: list[Any]) -> list[Any]:
        for i in self._unread:
            inputs[i] = None
        for i in self._scattered:
            inputs[i] = contiguous(self._device, inputs[i])
        for i, check in self._checks:
            check(contiguous(self._device, inputs[i]))
        return inputs


_copiers: PlanCache[Callable[[Sequence[Any]], Sequence[Any]]] = PlanCache(128)


def _copier(
    device: Device, shape: tuple[int, ...], dtype: DType, strides: tuple[int, ...]
) -> Callable[[Sequence[Any]], Sequence[Any]]:
    if (steps := element_strides(shape, dtype, strides)) == c_strides(shape):
        return tuple  # which hands the array back as it is
    schema = catalog.by_key("Identity")
    request = Request(schema, infer(schema, [TensorType(shape, dtype)], {}), device.name, strides=(steps,))
    planned = select(request)
    assert planned is not None
    return Direct(request, planned, device).run


def contiguous(device: Device, array: Any) -> Any:
    key = device, array.shape, array.dtype, array.strides
    return (_copiers.get(key) or _copiers.get_or_build(key, lambda: _copier(*key)))([array])[0]
