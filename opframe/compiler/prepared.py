"""One op planned for arrays of given shapes, dtypes and strides."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opframe.compiler.function import Function, Options
from opframe.compiler.single_op import net_of_one_op
from opframe.errors import DeviceError, ShapeError
from opframe.graph.nodes import caller_location
from opframe.runtime.call import DeviceArray
from opframe.runtime.devices import get_device, is_cuda_array
from opframe.runtime.memory import EAGER_ARENAS
from opframe.runtime.plan import Plan
from opframe.runtime.registry import Kernel
from opframe.runtime.selection import candidates
from opframe.schema.attributes import Attrs
from opframe.schema.declaration import OpSchema, as_tuple
from opframe.schema.inference import infer
from opframe.schema.size import names_in
from opframe.schema.tensor import TensorType, c_strides


def element_strides(array: DeviceArray) -> tuple[int, ...] | None:
    """The array's strides in elements, or `None` if it is in C order. An axis of size 1 counts as being in C order."""
    plain = c_strides(array.shape)
    own = zip(array.shape, array.strides, plain)
    strides = tuple(stride // array.dtype.itemsize if size > 1 else c for size, stride, c in own)
    return None if strides == plain or 0 in array.shape else strides


class Prepared:
    """Call it with `(inputs, out)`, where the inputs are laid out as those that it was made for.

    If `kernels` is given, no other kernel is asked.
    """

    def __init__(
        self,
        schema: OpSchema,
        inputs: Sequence[DeviceArray | None],
        attrs: Attrs,
        device_name: str,
        kernels: Sequence[Kernel] | None = None,
    ) -> None:
        types = [None if array is None else TensorType(array.shape, array.dtype) for array in inputs]
        origin = caller_location()
        self.schema, self.typed = schema, infer(schema, types, attrs, origin=origin)
        if given := [name for name in schema.decides if attrs.get(name) is not None]:
            raise ShapeError(f"{schema.name} decides {given[0]} itself, but is given {given[0]} = {attrs[given[0]]}")
        if names := sorted(set(names_in(tuple(self.typed.attrs.values()))).difference(schema.decides)):
            raise ShapeError(f"{schema.name} on arrays needs plain sizes, but is given the symbolic size {names[0]}")
        self.device, net = get_device(device_name), net_of_one_op(schema, self.typed, origin)
        strides = {str(k): found for k, x in enumerate(inputs) if x is not None and (found := element_strides(x))}
        # An op that runs as one kernel leaves the passes nothing to do.
        is_composed = not schema.view and not candidates(schema, self.typed, device_name)
        options = Options(self.device, optimize=is_composed, strides=strides, kernels=kernels)
        self.plan = Function(net, options, EAGER_ARENAS).plan({})
        self._fed = [int(name) for name in self.plan.feed_names]
        self._returns_tuple = schema.returns_tuple
        # A check that fails midway must leave the arrays of `out=` as they were.
        self._filling = self.plan if isinstance(self.plan, Plan) and not self.plan.may_refuse else None
        is_plain = not self._returns_tuple and self._fed == [*range(len(inputs))]
        self._shortcut = self.plan.shortcut() if is_plain and isinstance(self.plan, Plan) else None

    def __call__(self, inputs: Sequence[Any], out: Any = None) -> Any:
        if out is None and self._shortcut:
            return self._shortcut(inputs)
        feeds = [inputs[position] for position in self._fed]
        if out is None:
            results = self.plan.run(feeds)
            return tuple(results) if self._returns_tuple else results[0]
        if self.schema.decides:
            raise ShapeError(f"{self.schema.name} takes no out=, since its data decide the sizes of its results")
        given = as_tuple(out)
        outs, device = self._checked(given), self.device
        if self._filling and all(device.can_fill(array, (*inputs, *outs[:index])) for index, array in enumerate(outs)):
            self._filling.run(feeds, outs)
        else:
            for array, result in zip(outs, self.plan.run(feeds)):
                device.assign(array, result)
        return given if self._returns_tuple else given[0]

    def _checked(self, outs: tuple[Any, ...]) -> list[Any]:
        name, types, on_cpu = self.schema.name, self.typed.outputs, self.device.name == "cpu"
        if len(outs) != len(types):
            raise ShapeError(f"{name} has {len(types)} outputs, but out= has {len(outs)}")
        arrays = []
        for out, tensor in zip(outs, types):
            if not (isinstance(out, np.ndarray) if on_cpu else is_cuda_array(out)):
                kind = "a NumPy array" if on_cpu else "a CUDA array"
                raise DeviceError(
                    f"{name} needs out= to be {kind}, as its inputs are, but it is a {type(out).__name__}"
                )
            array = out if on_cpu else self.device.adopt(out, "out=")
            if array.shape != tensor.shape or array.dtype != tensor.dtype:
                raise ShapeError(f"{name} gives {tensor}, but out= is {array.dtype}{list(array.shape)}")
            if not self.device.is_writable(array):
                raise ShapeError(f"{name} cannot write out=, which is read-only")
            if (
                0 in array.strides
                and any(s == 0 and n > 1 for s, n in zip(array.strides, array.shape))
                and 0 not in array.shape
            ):
                raise ShapeError(f"{name} cannot write out=, a broadcast view whose elements share memory")
            arrays.append(array)
        return arrays
