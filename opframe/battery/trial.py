"""A case with its data and its right results, and the ways in which a property can end."""

import contextlib
import functools
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from opframe.battery.case import Case
from opframe.battery.data import RANGES, inputs_of, limits
from opframe.battery.generation import sketcher
from opframe.battery.loops import computes_with_places, is_indexed, refusal
from opframe.battery.oracle import Arrays, Oracle, is_inexact_array
from opframe.compiler import eager
from opframe.runtime.devices import Device, get_device
from opframe.runtime.reference import has_reference, run_interpreter, run_reference
from opframe.runtime.selection import array_type
from opframe.schema.attributes import LIST_KINDS
from opframe.schema.declaration import OpSchema, as_tuple
from opframe.schema.inference import at_bounds
from opframe.schema.size import substitute
from opframe.schema.tensor import Array, ArrayType, TensorType

INTERPRETED = "its rule, run in NumPy"
_HUGE = np.float64(1e8)  # a plain number would be rounded to the dtype beside it


class Fault(Exception):
    """The property does not hold."""


class Unchecked(Exception):
    """The property, or a part of it, could not be checked. It is reported, whatever other cases find."""


class Remark(Exception):
    """The property holds, and there is something to say beside it."""


class Undefined(Exception):
    """The op has no right answer in this case. It is reported only if no case has one."""


class Refused(Undefined):
    """The op's indexed rule does not take these values."""


class NotApplicable(Exception):
    """The property says nothing about this case."""


@contextlib.contextmanager
def blamed(who: str) -> Iterator[None]:
    """Whatever the block raises is a fault of `who`."""
    try:
        yield
    except (Fault, Unchecked, Undefined, NotApplicable):
        raise
    except Exception as error:
        raise Fault(f"{who} raised {type(error).__name__}: {str(error).strip()[:800]}") from error


@contextlib.contextmanager
def poisoning(device: Device) -> Iterator[None]:
    """Within this, fresh host memory is full of NaN, so that reading it first shows."""
    allocate = device.empty

    def empty(tensor: ArrayType, aligned: bool = False) -> object:
        array: Any = allocate(tensor, aligned)
        if device.name == "cpu":
            array.reshape(-1).view(np.uint8)[:] = 0xFF
        return array

    vars(device)["empty"] = empty
    try:
        yield
    finally:
        vars(device).pop("empty", None)


def speaks_of_nan(schema: OpSchema) -> bool:
    """Whether NaN and infinity are part of the op's meaning, and not an accident of how its reference is written."""
    return bool(schema.is_pointwise) or "NaN" in schema.doc


class Trial:
    def __init__(self, schema: OpSchema, case: Case, device: str) -> None:
        self.compiles_rule = True  # even where a kernel that was written by hand takes the call
        self.schema, self.case, self.device = schema, case, get_device(device)
        # A size that the op decides is a name in `declared`. In `typed`, which kernels see, it is at its bound.
        self.declared = case.typed(schema)
        self.typed = at_bounds(schema, self.declared)
        self.names = [operand.name for operand, _ in schema.by_output(self.typed.outputs)]
        self.gives_nothing = not schema.decides and all(0 in tensor.shape for tensor in self.typed.outputs)

    def outputs_at(self, decided: Mapping[str, Any], who: str) -> list[TensorType]:
        """The types of the outputs, if `who` has given each size that the op decides a value within its bound."""
        for name in self.schema.decides:
            size, bound = decided.get(name), self.typed.attrs[name]
            if not isinstance(size, numbers.Integral) or not 0 <= int(size) <= bound:
                raise Fault(f"{who} must give {name}, from 0 to {bound}, but gives {size!r:.80}")
        sizes = {name: int(decided[name]) for name in self.schema.decides}
        return [TensorType(substitute(tensor.shape, sizes), tensor.dtype) for tensor in self.declared.outputs]

    def varied(self, **changes: Any) -> "Trial":
        other = Trial(self.schema, self.case._replace(**changes), self.device.name)
        other.compiles_rule = self.compiles_rule
        return other

    def on(self, arrays: Arrays) -> "Trial":
        """The same call on these values, which may all be large."""
        other = self.varied()
        other._oracle = Oracle(self.oracle.function, arrays, largest=np.inf, last_places=self.last_places)
        return other

    @cached_property
    def last_places(self) -> int:
        """How many of an input's last places may be lost by adding it to an index."""
        return self.case.longest_axis if computes_with_places(self.schema, self.typed) else 0

    @property
    def _is_doubtful(self) -> bool:
        """Whether the schema allows the call only by saying nothing, so that the reference may turn it down."""
        for name, value in self.case.attrs.items():
            attribute = self.schema.attrs[name]
            kind, items = LIST_KINDS.get(attribute.kind, attribute.kind), np.atleast_1d(value)
            if kind in ("int", "size") and attribute.minimum is None and not attribute.choices and (items < 1).any():
                return True
            spoken_of = name in (*sketcher(self.schema).used_whole, *self.schema.binds, "kernel")
            of_any_length = attribute.kind in ("ints", "sizes", "floats") and not isinstance(attribute.default, tuple)
            if of_any_length and not spoken_of and not self.schema.rules.cases:
                return True
        return self.case.is_empty or self.gives_nothing or self.case.data == "special"

    def reference(self, arrays: Arrays) -> Arrays:
        results = run_reference(self.schema, self.typed, [None if x is None else x.copy() for x in arrays])
        # No call runs it when every output is empty, so one way to be empty is as good as another.
        if self.gives_nothing and not any(result is not None and result.size for result in results):
            return [np.empty(*array_type(tensor)) for tensor in self.typed.outputs]
        return results

    def eager(self, arrays: Arrays, **attrs: object) -> Arrays:
        """The op called as a user would, on arrays of the host or the device."""
        device = self.device
        given = [device.adopt(x, "an input") if isinstance(x, np.ndarray) else x for x in arrays]
        with poisoning(device):
            results = eager.run(self.schema.key, tuple(given), self.case.attrs | attrs, None, None)
        return [np.asarray(device.to_host(result)) for result in as_tuple(results)]

    def _oracle_at(self, data: str) -> Oracle:
        schema = self.schema
        arrays = inputs_of(schema, self.case._replace(data=data), self.typed)
        if refused := refusal(schema, self.typed, arrays):
            raise Refused(f"no valid values were found; give the inputs a `domain`, or use of.cases\n{refused}")
        for operand, x in schema.by_input(arrays):
            if x is not None and x.size and operand.values and np.greater(*limits(operand, self.typed.known, x.dtype)):
                raise NotApplicable(f"no value of {operand.name} is in range")
        exact = data in ("ties", "special") and (bool(schema.is_pointwise) or sum(map(is_inexact_array, arrays)) == 1)
        if not has_reference(schema):
            with blamed("the op"):
                return Oracle(lambda given: self.eager([x if x is None else x.copy() for x in given]), arrays, exact)
        try:
            with blamed("the reference" if schema.rules.reference or not is_indexed(schema) else INTERPRETED):
                return Oracle(self.reference, arrays, exact, last_places=self.last_places)
        except Fault as fault:
            if self._is_doubtful:
                raise Undefined(str(fault)) from None
            raise Fault(f"{fault}\nIf the call is not valid, the schema lacks a requirement.") from fault

    def _accepted(self, kinds: Sequence[str]) -> Iterator[Oracle]:
        for kind in kinds:
            with contextlib.suppress(Refused):
                yield self._oracle_at(kind)

    @cached_property
    def _oracle(self) -> Oracle | Exception:
        try:
            try:
                first = self._oracle_at(self.case.data)
            except Refused:  # the rule may make places of floats
                if self.case.data == "special" or (found := next(self._accepted([*RANGES]), None)) is None:
                    raise
                first = found
            if is_indexed(self.schema) and self.case.data != "special" and not _all(_is_moderate, first.expected):
                # A scan or a product may grow until its gradient overflows. Small values keep it tame.
                first = next((o for o in self._accepted(["narrow"]) if _all(_is_moderate, o.expected)), first)
            if self.case.data == "special" or _all(np.isfinite, first.expected):
                return first
            if self.case.data != "ties" or not speaks_of_nan(self.schema):
                for oracle in self._accepted([*RANGES]):
                    if _all(np.isfinite, oracle.expected):
                        return oracle
            if speaks_of_nan(self.schema) or _all(lambda y: ~np.isnan(y), first.expected):
                return first
            return Undefined("the result is NaN at every range of values tried; give the inputs a `domain`")
        except (Fault, Undefined, NotApplicable) as ending:
            return ending

    @property
    def oracle(self) -> Oracle:
        """The reference or, for an op that has none, the op itself."""
        if isinstance(self._oracle, Exception):
            raise self._oracle
        return self._oracle

    @cached_property
    def interpreter(self) -> Oracle:
        """The op's indexed rule, run in NumPy on the oracle's inputs."""
        oracle = self.oracle
        if not self.schema.rules.reference:
            return oracle
        with blamed(INTERPRETED):
            run = functools.partial(run_interpreter, self.schema, self.typed)
            return Oracle(run, oracle.inputs, oracle.exact_inputs, oracle.input_size, self.last_places)

    @property
    def arrays(self) -> list[Any]:
        """Fresh copies of the inputs."""
        return [None if x is None else x.copy() for x in self.oracle.inputs]

    def expect(self, results: Arrays, who: str, oracle: Oracle | None = None) -> None:
        for position, (name, result) in enumerate(zip(self.names, results)):
            if result is not None and (difference := (oracle or self.oracle).difference(position, result)):
                raise Fault(f"{who}: {name} {difference}")


def _is_moderate(result: Array) -> Array:
    return np.abs(result) < _HUGE


def _all(test: Callable[[Array], Array], arrays: Arrays) -> bool:
    return all(test(array).all() for array in arrays if is_inexact_array(array))
