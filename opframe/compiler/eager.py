"""Ops on arrays, run at once. Each is a net of one op, and a repeated call looks its plan up and does no shape work."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from opframe.compiler.function import Function, Options
from opframe.errors import DeviceError, ShapeError
from opframe.graph.net import Net
from opframe.graph.nodes import caller_location
from opframe.graph.operands import expected_dtype
from opframe.graph.state import host_array
from opframe.runtime.caching import PlanCache
from opframe.runtime.devices import Device, get_device, is_cuda_array
from opframe.runtime.memory import EAGER_ARENAS
from opframe.runtime.plan import Plan
from opframe.runtime.registry import Kernel
from opframe.runtime.selection import candidates
from opframe.schema import catalog
from opframe.schema.declaration import OpSchema, as_tuple
from opframe.schema.inference import call_error, infer
from opframe.schema.size import names_in
from opframe.schema.tensor import TensorType, c_strides, is_float

MOST_CALLS = 512


def element_strides(array: Any) -> tuple[int, ...] | None:
    """`None` for C order. An axis whose stride is never used gets C order's own."""
    plain = c_strides(array.shape)
    own = zip(array.shape, array.strides, plain)
    strides = tuple(stride // array.dtype.itemsize if size > 1 else c for size, stride, c in own)
    return None if strides == plain or 0 in array.shape else strides


class Prepared:
    """An op planned for inputs of given shapes, dtypes and strides. With `kernels`, no others are asked."""

    def __init__(
        self,
        schema: OpSchema,
        inputs: Sequence[Any],
        attrs: Mapping[str, Any],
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
        self.device, net = get_device(device_name), Net(schema.name)
        blobs = [net.input(str(k), x.shape, x.dtype) if x else None for k, x in enumerate(self.typed.inputs)]
        names = [net._fresh_name(schema.name) for _ in self.typed.outputs]
        net._outputs.update(zip(names, net._append(schema, self.typed, blobs, names, origin).outputs))
        strides = {str(k): found for k, x in enumerate(inputs) if x is not None and (found := element_strides(x))}
        # One kernel leaves the passes nothing to do.
        is_composed = not schema.view and not candidates(schema, self.typed, device_name)
        self.plan = Function(net, Options(self.device, is_composed, False, strides, kernels), EAGER_ARENAS).plan({})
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


Runner = Callable[[tuple[Any, ...], Any], Any]  # (inputs, out) -> results

plans: PlanCache[Runner] = PlanCache(MOST_CALLS)
_numbers: PlanCache[list[Any]] = PlanCache(MOST_CALLS)


def _hashable(value: Any) -> Any:
    """With its type, since 1, 1.0 and True are equal keys but not equally valid attributes."""
    if isinstance(value, np.ndarray):
        value = value.tolist()
    return (*value, *map(type, value)) if isinstance(value, list | tuple) else (value or repr(value), type(value))


def plan_key(op: str, inputs: Sequence[Any], attrs: Mapping[str, Any]) -> Any:
    """`None` unless every input is a plain, aligned NumPy array or a Python number."""
    key: list[Any] = [op]
    for x in inputs:
        if type(x) is np.ndarray and x.flags.aligned:
            key += x.shape, x.dtype, x.strides
        elif x is None or type(x) is float or (type(x) is int and abs(x) < 2**63):
            key.append(type(x))
        else:
            return None
    for name, value in attrs.items():
        key += name, (value if type(value) is str or (type(value) is int and value > 1) else _hashable(value))
    return tuple(key)


def run(op_key: str, inputs: tuple[Any, ...], attrs: Mapping[str, Any], out: Any, stream: Any) -> Any:
    """The general path: it converts the inputs, picks the device, and plans if it must."""
    schema = catalog.by_key(op_key)
    op = schema.name
    on_cuda = [is_cuda_array(x) for x in inputs]
    arrays = list(inputs)
    if schema.random and (*arrays, *[None] * len(schema.inputs))[key := schema.input_index(schema.random)] is None:
        arrays += [None] * (key + 1 - len(arrays))
        arrays[key] = 0
        on_cuda += [False] * (len(arrays) - len(on_cuda))
    if not any(on_cuda) and not is_cuda_array(out):
        if stream is not None:
            raise DeviceError(f"{op} is given stream=, but its inputs are on the CPU")
        converted = _on_host(schema, arrays, on_cuda)
        prepared = _plan(schema, converted, attrs, "cpu")
        _remember_numbers(schema, attrs, inputs, converted)
        return prepared(tuple(converted), out)
    is_mixed = not all(on_cuda)
    for (operand, x), there in zip(schema.by_input(arrays), on_cuda) if is_mixed else ():
        if not there and type(x) not in (int, float) and np.ndim(x) > 0 and not operand.shape_only:
            raise DeviceError(f"{op} is given CUDA arrays, but {operand.name} is on the CPU; move it to the device")
    device, what = get_device("cuda"), f"an input of {op}"
    with device.using(stream):
        arrays = [device.adopt(x, what) if there else x for x, there in zip(arrays, on_cuda)]
        if is_mixed:
            arrays = [x if own is None else own for x, own in zip(arrays, _uploaded(schema, arrays, on_cuda, device))]
        return _plan(schema, arrays, attrs, "cuda")(tuple(arrays), out)


def _uploaded(schema: OpSchema, inputs: list[Any], on_cuda: list[bool], device: Device) -> list[Any]:
    """The inputs that are on the host, on the device, and `None` for the others.

    Python's numbers stay there for the next call, but only on the default stream, so that no other is kept alive.
    """

    def upload() -> list[Any]:
        host = zip(_on_host(schema, inputs, on_cuda), on_cuda)
        return [None if there or x is None else device.adopt(x, f"an input of {schema.name}") for x, there in host]

    if device.queue() or not all(there or x is None or type(x) in (int, float) for x, there in zip(inputs, on_cuda)):
        return upload()
    key = schema.key, *(x.dtype if there else _hashable(x) for x, there in zip(inputs, on_cuda))
    return _numbers.get_or_build(key, upload)


def _remember_numbers(schema: OpSchema, attrs: Mapping[str, Any], given: tuple[Any, ...], converted: list[Any]) -> None:
    """Let a call such as `Mul(x, 2)` take the quick path next time. An integer would need its range checked."""
    dtypes = {i: converted[i].dtype for i, x in enumerate(given) if type(x) in (int, float)}
    unchanged = all(x is y or i in dtypes for i, (x, y) in enumerate(zip(given, converted)))
    if len(given) < len(converted) or not (dtypes and unchanged) or any(not is_float(d) for d in dtypes.values()):
        return

    def converting() -> Runner:
        prepared = _plan(schema, converted, attrs, "cpu")  # asked again, as the caller's may be outdated by now
        return lambda inputs, out: prepared(
            tuple([np.array(x, dtypes[i]) if i in dtypes else x for i, x in enumerate(inputs)]), out
        )

    if (key := plan_key(schema.key, given, attrs)) is not None:
        plans.get_or_build(key, converting)


def _on_host(schema: OpSchema, inputs: list[Any], skipped: list[bool]) -> list[Any]:
    def converted(position: int, dtype: Any) -> Any:
        try:
            array = host_array(
                inputs[position], f"its input {schema.input_at(position).name}", dtype, may_overflow=True
            )
        except ShapeError as error:
            raise call_error(schema, str(error), (), {}) from None
        return Device().adopt(array, "")

    present = [position for position, x in enumerate(inputs) if x is not None and not skipped[position]]
    for position in present:  # arrays first, since scalars and lists take their dtype
        if hasattr(inputs[position], "__dlpack__"):
            inputs[position] = converted(position, None)
    dtypes = {position: expected_dtype(schema, inputs, position) for position in present}
    return [converted(i, dtypes[i]) if i in dtypes and type(x) is not np.ndarray else x for i, x in enumerate(inputs)]


def _plan(schema: OpSchema, inputs: list[Any], attrs: Mapping[str, Any], device: str) -> Runner:
    key = plan_key(schema.key, inputs if device == "cpu" else (), attrs)
    if device != "cpu":
        key += (device, *(None if x is None else (x.shape, x.dtype, x.strides) for x in inputs))
    try:
        hash(key)
    except (TypeError, ValueError):  # an attribute that cannot be hashed is of no valid type, which inference reports
        key = None
    return plans.get_or_build(key, lambda: Prepared(schema, inputs, attrs, device))


def contiguous(device: Device, array: Any) -> Any:
    if type(array) is np.ndarray and array.flags.c_contiguous:
        return array
    is_plain = element_strides(array) is None
    return array if is_plain else _plan(catalog.by_key("Identity"), [array], {}, device.name)((array,), None)
