"""Ops on arrays, run at once. Each is a net of one op, and a repeated call looks its plan up and does no shape work."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from opframe.compiler.prepared import Prepared, element_strides
from opframe.errors import DeviceError, ShapeError
from opframe.graph.operands import expected_dtype
from opframe.graph.state import host_array
from opframe.runtime.caching import PlanCache
from opframe.runtime.devices import Device, get_device, is_cuda_array
from opframe.schema import catalog
from opframe.schema.attributes import Attrs
from opframe.schema.declaration import OpSchema
from opframe.schema.inference import call_error
from opframe.schema.tensor import DType, is_float

MOST_CALLS = 512


_PlannedCall = Callable[[tuple[Any, ...], Any], Any]  # (inputs, out) -> results

plans: PlanCache[_PlannedCall] = PlanCache(MOST_CALLS)
_numbers: PlanCache[list[Any]] = PlanCache(MOST_CALLS)


def _hashable(value: object) -> Hashable:
    """A key for an attribute's value. It has the type too, since 1, 1.0 and True are equal but not equally valid."""
    if isinstance(value, np.ndarray):
        value = value.tolist()
    return (*value, *map(type, value)) if isinstance(value, list | tuple) else (value or repr(value), type(value))


def plan_key(op: str, inputs: Sequence[object], attrs: Attrs) -> tuple[object, ...] | None:
    """The key of a call in `plans`. It is `None` unless each input is an aligned NumPy array or a Python number."""
    key: list[object] = [op]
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


def run(op_key: str, inputs: tuple[Any, ...], attrs: Attrs, out: Any, stream: object) -> Any:
    """Runs a call that is not in `plans`: converts its inputs, picks the device, and plans it if need be."""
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
    """Copies the inputs that are on the host to the device, and gives `None` for the others.

    Copies of Python numbers are kept for the next call, but only on the default stream, since they keep their stream
    alive.
    """

    def upload() -> list[Any]:
        host = zip(_on_host(schema, inputs, on_cuda), on_cuda)
        return [None if there or x is None else device.adopt(x, f"an input of {schema.name}") for x, there in host]

    if device.queue() or not all(there or x is None or type(x) in (int, float) for x, there in zip(inputs, on_cuda)):
        return upload()
    key = schema.key, *(x.dtype if there else _hashable(x) for x, there in zip(inputs, on_cuda))
    return _numbers.get_or_build(key, upload)


def _remember_numbers(schema: OpSchema, attrs: Attrs, given: tuple[Any, ...], converted: list[Any]) -> None:
    """Puts a call such as `Mul(x, 2)` in `plans`. With integers the number's range must be checked each time."""
    dtypes = {i: converted[i].dtype for i, x in enumerate(given) if type(x) in (int, float)}
    unchanged = all(x is y or i in dtypes for i, (x, y) in enumerate(zip(given, converted)))
    if len(given) < len(converted) or not (dtypes and unchanged) or any(not is_float(d) for d in dtypes.values()):
        return

    def converting() -> _PlannedCall:
        prepared = _plan(schema, converted, attrs, "cpu")  # asked again, as the caller's may be outdated by now
        return lambda inputs, out: prepared(
            tuple([np.array(x, dtypes[i]) if i in dtypes else x for i, x in enumerate(inputs)]), out
        )

    if (key := plan_key(schema.key, given, attrs)) is not None:
        plans.get_or_build(key, converting)


def _on_host(schema: OpSchema, inputs: list[Any], skipped: list[bool]) -> list[Any]:
    """The inputs as NumPy arrays, except those that are `skipped`."""

    def converted(position: int, dtype: DType | None) -> Any:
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


def _plan(schema: OpSchema, inputs: list[Any], attrs: Attrs, device: str) -> _PlannedCall:
    key = plan_key(schema.key, inputs if device == "cpu" else (), attrs)
    if key and device != "cpu":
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
