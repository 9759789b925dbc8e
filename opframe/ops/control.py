"""The control-flow ops If, Scan and Loop as users call them, and sizes that come from the values of tensors."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from opframe.errors import GraphError, ShapeError
from opframe.grad.control import if_gradients, loop_gradients, scan_gradients
from opframe.graph.control import SCHEMAS
from opframe.graph.net import Net
from opframe.graph.nodes import Blob, caller_location
from opframe.graph.tracing import append_if, append_loop, append_scan
from opframe.loops.tensors import Tensor, indices
from opframe.ops.definitions import indexed, reference
from opframe.ops.shorthands import arange
from opframe.schema.declaration import as_tuple
from opframe.schema.size import Dim
from opframe.schema.tensor import Array

SCHEMAS["If"].rules.backward = if_gradients
SCHEMAS["Scan"].rules.backward = scan_gradients
SCHEMAS["Loop"].rules.backward = loop_gradients


@reference("Range")
def _range(start: Array, step: Array, *, length: int) -> Array:
    return start + np.arange(length).astype(start.dtype) * step


@indexed("Range")
def _range_rule(start: Tensor, step: Tensor, *, length: Dim) -> Tensor:
    (i,) = indices(length)
    return (start[()] + i.astype(start.dtype) * step[()]).tensor(i)


@reference("AsSize")
def _as_size(X: Array) -> Array:
    return np.empty((0, int(X)), bool)


def as_size(value: Blob) -> Any:
    """Turn the value of an integer scalar into a symbolic size, or the values of a vector into a tuple of sizes.

    The result can be used like any other size, as in `ops.Reshape(x, shape=of.as_size(shape))`. A run refuses a
    negative value.
    """
    if not isinstance(value, Blob) or value.ndim > 1 or not all(isinstance(size, int) for size in value.shape):
        raise ShapeError(
            f"of.as_size takes a blob that is a scalar, or a vector of a fixed length, but is given {value!r:.80}"
        )
    with (net := value.net)._all_or_nothing():
        if value.ndim:
            return tuple(as_size(net._add("Gather", [value, k])) for k in range(value.shape[0]))  # type: ignore[arg-type]
        return net._add("AsSize", [value]).shape[1]


def _parts(value: object) -> Sequence[object]:
    """Flatten what a user gave as `None`, one value or a tuple of values."""
    return () if value is None else as_tuple(value)


def _like(example: object, parts: Sequence[Blob]) -> Any:
    """Undo `_parts`: give the parts in the form that `example` has."""
    return None if example is None else tuple(parts) if isinstance(example, list | tuple) else parts[0]


def _net_of(op: str, values: Iterable[object], *functions: object) -> Net:
    if not all(map(callable, functions)):
        raise GraphError(f"{op} takes functions, but is given {next(f for f in functions if not callable(f))!r:.80}")
    for value in values:
        if isinstance(value, Blob):
            return value.net
    raise GraphError(f"{op} appends to a net, and needs a blob to tell which; on arrays, use Python's if and for")


def _as_scalar(net: Net, value: object, what: str, dtype: str) -> Blob:
    blob = net._as_blob(value, what, np.dtype(dtype))
    if blob.dtype != dtype or any(size != 1 for size in blob.shape):
        raise ShapeError(
            f"{what} must be one {dtype}, but is {blob.type}\n  added at {net._origin or caller_location()}"
        )
    return net._add("Reshape", [blob], shape=()) if blob.ndim else blob


def If(condition: Blob, then: Callable[[], object], otherwise: Callable[[], object]) -> Any:
    """Give the result of `then()` if the condition holds, and else that of `otherwise()`. Only that branch runs.

    Each function returns a blob or a tuple of them, and may use any blob of the net. Where the sizes of the two
    results differ, the result has a new symbolic size.
    """
    net = _net_of("If", [condition], then, otherwise)
    results: list[object] = []

    def branch(function: Callable[[], object]) -> Callable[[], list[Blob]]:
        def run() -> list[Blob]:
            results.append(function())
            return [net._as_blob(part, "the result of a branch") for part in _parts(results[-1])]

        return run

    with net._all_or_nothing():
        outputs = append_if(_as_scalar(net, condition, "If's condition", "bool"), branch(then), branch(otherwise))
    return _like(results[0], outputs)


class _Stepper:
    """This converts between a loop's flat lists of blobs and the `(state, y)` pairs of the user's step function."""

    def __init__(self, op: str, net: Net, initial: object) -> None:
        self._op, self._net, self._initial, self._elements = op, net, initial, None
        self.states = [net._as_blob(part, f"{op}'s initial state") for part in _parts(initial)]

    def state(self, parts: Sequence[Blob]) -> Any:
        return _like(self._initial, parts[: len(self.states)])

    def flat(self, result: object) -> list[Blob]:
        if not isinstance(result, list | tuple) or len(result) != 2 or len(_parts(result[0])) != len(self.states):
            raise GraphError(
                f"{self._op}'s step must give a pair: a state of {len(self.states)} blobs, as the initial one is, and "
                f"what to stack or None; but it gives {result!r:.200}"
            )
        state, self._elements = result
        states = [self._net._as_blob(new, "a state", old.dtype) for new, old in zip(_parts(state), self.states)]
        return [*states, *(self._net._as_blob(part, "the result of a step") for part in _parts(self._elements))]

    def results(self, outputs: Sequence[Blob]) -> tuple[Any, Any]:
        return self.state(outputs), _like(self._elements, outputs[len(self.states) :])


def Scan(
    step: Callable[[Any, Any], object], initial: object, sequences: object, *, reverse: bool = False
) -> tuple[Any, Any]:
    """Run `state, y = step(state, x)` for each `x` along the first axis. Give the last state and the `y`s, stacked.

    A state, `sequences` and `y` are each a blob, a tuple of them or `None`. With `reverse`, the steps run from the end,
    and each `y` still has the position of its `x`.
    """
    net = _net_of("Scan", [*_parts(sequences), *_parts(initial)], step)
    with net._all_or_nothing():
        stepper, stacked = _Stepper("Scan", net, initial), [net._as_blob(x, "a sequence") for x in _parts(sequences)]
        if not stacked or not all(x.ndim for x in stacked):
            raise ShapeError(f"Scan needs sequences with an axis to step along, but is given {sequences!r:.200}")

        def body(*operands: Blob) -> list[Blob]:
            return stepper.flat(step(stepper.state(operands), _like(sequences, operands[len(stepper.states) :])))

        return stepper.results(append_scan(net, body, stepper.states, stacked, stacked[0].shape[0], reverse))


def Loop(
    step: Callable[[Blob, Any], object],
    initial: object,
    *,
    count: Any = None,
    condition: Callable[[Any], object] | None = None,
) -> tuple[Any, Any]:
    """Run `state, y = step(i, state)` for `i` from 0. Give the last state and the `y`s, stacked.

    It stops after `count` steps, which is a number, a size or a blob, or before a step if `condition(state)` is false.
    Without a condition it is a Scan, and has a gradient.
    """
    net = _net_of("Loop", [*_parts(initial), count], step, step if condition is None else condition)
    if count is None and condition is None:
        raise GraphError("Loop needs a count, a condition or both")
    with net._all_or_nothing():
        stepper = _Stepper("Loop", net, initial)
        if condition is None:
            if isinstance(count, Blob):
                count = as_size(net._add("Max", [_as_scalar(net, count, "Loop's count", "int64"), 0]))
            numbers = arange(net, count)

            def counted(*operands: Blob) -> list[Blob]:
                return stepper.flat(step(operands[-1], stepper.state(operands)))

            return stepper.results(append_scan(net, counted, stepper.states, [numbers], numbers.shape[0]))

        def goes_on(states: Sequence[Blob]) -> Blob:
            return _as_scalar(net, condition(stepper.state(states)), "Loop's condition", "bool")

        def body(number: Blob, *states: Blob) -> list[Blob]:
            results = stepper.flat(step(number, stepper.state(states)))
            return [goes_on(results), *results]

        most = _as_scalar(net, np.iinfo(np.int64).max if count is None else count, "Loop's count", "int64")
        return stepper.results(append_loop(body, most, goes_on(stepper.states), stepper.states))
