"""Converters for If, Loop and Scan."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opframe.errors import FormatError, ShapeError
from opframe.graph.nodes import Blob
from opframe.graph.state import Stored
from opframe.graph.tracing import append_if, append_loop, append_scan
from opframe.interop.onnx.axes import resolved_axes
from opframe.interop.onnx.conversion import NeedsValues, Node, Operand, TensorList, converts
from opframe.interop.onnx.sizes import as_sizes, element, one_value
from opframe.ops.shorthands import moved, with_axes
from opframe.schema.size import maximum

MOST_UNROLLED = 4096
_ENDLESS = np.iinfo(np.int64).max


def _truth(condition: Blob) -> bool | None:
    """Of a condition that the file fixes."""
    return bool(condition._held.on_host().all()) if isinstance(condition._held, Stored) else None


def _condition(node: Node, blob: Blob) -> Any:
    if blob.dtype != bool:
        raise ShapeError(f"{node.type} needs a condition of bool, but is given {blob}")
    return one_value(node, blob)


def _results(node: Node, role: str, operands: Sequence[Operand], least: int) -> list[Any]:
    results: list[Operand] = node.attrs[role](operands)
    if len(results) < least:
        raise FormatError(f"{node.type} needs {least} results of its {role}, but it gives {len(results)}")
    return results


def _named_inputs(node: Node, inputs: Sequence[Blob]) -> None:
    if None in inputs:
        raise FormatError(f"a state or a sequence of {node.type} has no name")


def _flattened(operands: Sequence[Operand]) -> list[Blob]:
    return [blob for operand in operands for blob in (operand.items if isinstance(operand, TensorList) else [operand])]


def _shaped_as(example: Sequence[Operand], blobs: Sequence[Blob]) -> tuple[Operand, ...]:
    """The inverse of `_flattened`."""
    rest = iter(blobs)
    return tuple(
        TensorList(tuple(next(rest) for _ in x.items)) if isinstance(x, TensorList) else next(rest) for x in example
    )


@converts("If")
def branch(node: Node, condition: Blob) -> Any:
    given: dict[bool, list[Operand]] = {}
    unfit: dict[bool, ShapeError] = {}

    def results(truth: bool) -> list[Blob]:
        try:
            given[truth] = _results(node, "then_branch" if truth else "else_branch", (), len(node.outputs))
        except ShapeError as error:
            unfit[truth] = error
            raise
        return _flattened(given[truth])

    def layouts(truth: bool) -> list[object]:
        return [[x.ndim for x in y.items] if isinstance(y, TensorList) else y.ndim for y in given[truth]]

    flag = _condition(node, condition)
    if (truth := _truth(condition)) is not None:  # the other branch need not even fit the shapes
        copies = [node.add("Identity", blob) for blob in results(truth)]
        return _shaped_as(given[truth], copies)
    try:
        outputs = append_if(flag, lambda: results(True), lambda: results(False))
        if layouts(True) != layouts(False):
            raise FormatError("the branches of If give sequences of different lengths")
        return _shaped_as(given[True], outputs)
    except ShapeError as error:
        if unfit:
            truth, reason = True not in unfit, "its other branch does not fit the shapes"
        elif layouts(True) == layouts(False):
            raise
        elif not node.values.is_fed(condition):
            # This is how PyTorch writes a squeeze of a dynamic size, which its author expects to be 1.
            truth, reason = not (condition._op and condition._op._key == "Not"), "its branches give different ranks"
        else:
            raise NeedsValues(f"{error}\n  so its condition is needed at import; give its source in params=") from None
    net, blobs = node.values.net, results(truth)
    with net._added_at(f"{net._origin}, an If that is read only for the condition {truth}, since {reason}"):
        holds = flag if truth else node.add("Not", flag)
        return _shaped_as(given[truth], [node.add("Assert", blob, holds) for blob in blobs])


class _NeverStops(Exception):
    """The body always asks for another step."""


def _unrolled(node: Node, count: Blob | None, condition: Blob | None, states: Sequence[Operand]) -> Any:
    """A loop that carries a sequence. Each of its steps is read as a part of the net."""
    most, steps = _ENDLESS if count is None else node.scalar(count, 0), list[list[Blob]]()
    holds = node.constant(np.ones([1] * (condition.ndim if condition is not None else 0), bool), bool)
    while len(steps) < most and node.scalar(condition, True):
        if len(steps) == MOST_UNROLLED:
            raise FormatError(f"a Loop that carries a sequence runs past the limit of {MOST_UNROLLED} steps")
        condition, *rest = _results(node, "body", (node.constant(len(steps)), holds, *states), 1 + len(states))
        states, stacked = rest[: len(states)], rest[len(states) :]
        steps.append([with_axes(blob, before=1) for blob in _tensors(node, stacked)])
    if not steps and len(node.outputs) > len(states):
        raise NeedsValues("a Loop that carries a sequence and runs no step gives no shapes for what it stacks")
    return *states, *(node.add("Concat", *rows, axis=0) for rows in zip(*steps))


def _tensors(node: Node, operands: Sequence[Any]) -> list[Blob]:
    if any(isinstance(operand, TensorList) for operand in operands):
        raise FormatError(f"{node.type} has a sequence where it needs a tensor")
    return list(operands)


@converts("Loop", sequences=True)
def loop(node: Node, count: Any = None, condition: Any = None, *states: Any) -> Any:
    _named_inputs(node, states)
    _tensors(node, [count, condition])
    if any(isinstance(state, TensorList) for state in states):
        return _unrolled(node, count, condition, states)
    # A step runs only while the condition holds, so its body sees a constant.
    holds = node.constant(np.ones([1] * (condition.ndim if condition is not None else 0), bool), bool)
    starts = _condition(node, holds if condition is None else condition)

    def results(number: Blob, current: Sequence[Blob]) -> list[Blob]:
        return _tensors(node, _results(node, "body", (number, holds, *current), 1 + len(states)))

    def step(number: Blob, *current: Blob) -> list[Blob]:
        goes_on, *rest = results(number, current)
        if count is not None and _truth(goes_on):
            raise _NeverStops
        return [_condition(node, goes_on), *rest]

    def counted_step(*operands: Blob) -> list[Blob]:
        return results(operands[-1], operands[:-1])[1:]

    most = node.constant(_ENDLESS) if count is None else node.cast(one_value(node, count), np.int64)
    try:
        return append_loop(step, most, starts, states)
    except _NeverStops:  # it is a Scan then, which has a gradient
        steps = element(node, count) if condition is None or _truth(condition) else node.add("Where", starts, most, 0)
    (length,) = as_sizes(node, [node.add("Max", steps, 0) if isinstance(steps, Blob) else maximum(steps, 0)])
    numbers = node.arange(length)
    return append_scan(node.values.net, counted_step, states, [numbers], length)


def _moved(X: Blob, source: int, target: int) -> Any:
    return moved(X, *resolved_axes([source], X.ndim), *resolved_axes([target], X.ndim))


def _flipped(node: Node, X: Blob, flips: bool) -> Any:
    return node.add("Slice", X, starts=[-1], ends=[-_ENDLESS], steps=[-1]) if flips else X


def _layouts(node: Node, side: str, count: int) -> list[tuple[int, bool]]:
    """The axis of each sequence, and whether it runs backwards."""
    axes, directions = (node.attrs.get(f"scan_{side}_{name}", (0,) * count) for name in ("axes", "directions"))
    if not len(axes) == len(directions) == count:
        raise FormatError(f"Scan needs an axis and a direction for {count} {side}s, but has {axes} and {directions}")
    return list(zip(axes, map(bool, directions)))


@converts("Scan")
def scan(node: Node, *inputs: Blob) -> Any:
    _named_inputs(node, inputs)
    if not 0 < (scanned := node.attrs["num_scan_inputs"]) <= len(inputs):
        raise FormatError(f"Scan has {len(inputs)} inputs, but num_scan_inputs = {scanned}")
    count, layouts = len(inputs) - scanned, _layouts(node, "input", scanned)
    reverse = all(backwards for _, backwards in layouts)
    sequences = [
        _flipped(node, _moved(X, axis, 0), backwards != reverse)
        for X, (axis, backwards) in zip(inputs[count:], layouts)
    ]

    def step(*operands: Blob) -> list[Blob]:
        return _tensors(node, _results(node, "body", operands, count))

    outputs = append_scan(node.values.net, step, inputs[:count], sequences, sequences[0].shape[0], reverse)
    stacked = zip(outputs[count:], _layouts(node, "output", len(outputs) - count))
    return *outputs[:count], *(_moved(_flipped(node, Y, back != reverse), 0, axis) for Y, (axis, back) in stacked)
