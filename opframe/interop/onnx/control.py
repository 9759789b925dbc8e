"""Converters for If, Loop and Scan."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opframe.errors import FormatError, ShapeError
from opframe.graph.nodes import Blob
from opframe.graph.state import Stored
from opframe.graph.tracing import append_if, append_loop, append_scan
from opframe.interop.onnx.conversion import Node, converts
from opframe.interop.onnx.shapes import resolved_axes
from opframe.interop.onnx.sizes import as_sizes, element, one_value
from opframe.schema.size import maximum

_ENDLESS = np.iinfo(np.int64).max


def _truth(condition: Blob) -> bool | None:
    """Of a condition that the file fixes."""
    return bool(condition._held.on_host().all()) if isinstance(condition._held, Stored) else None


def _condition(node: Node, blob: Blob) -> Any:
    if blob.dtype != bool:
        raise ShapeError(f"{node.type} needs a condition of bool, but is given {blob}")
    return one_value(node, blob)


def _results(node: Node, role: str, operands: Sequence[Blob], least: int) -> list[Blob]:
    results: list[Blob] = node.attrs[role](operands)
    if len(results) < least:
        raise FormatError(f"{node.type} needs {least} results of its {role}, but it gives {len(results)}")
    return results


def _named_inputs(node: Node, inputs: Sequence[Blob]) -> None:
    if None in inputs:
        raise FormatError(f"a state or a sequence of {node.type} has no name")


@converts("If")
def branch(node: Node, condition: Blob) -> Any:
    def results(role: str) -> list[Blob]:
        return _results(node, role, (), len(node.outputs))

    flag = _condition(node, condition)
    if (truth := _truth(condition)) is not None:  # the other branch need not even fit the shapes
        return tuple(node.add("Identity", blob) for blob in results("then_branch" if truth else "else_branch"))
    return append_if(flag, lambda: results("then_branch"), lambda: results("else_branch"))


class _NeverStops(Exception):
    """The body always asks for another step."""


@converts("Loop")
def loop(node: Node, count: Any = None, condition: Any = None, *states: Blob) -> Any:
    _named_inputs(node, states)
    # A step runs only while the condition holds, so its body sees a constant.
    holds = node.constant(np.ones([1] * (condition.ndim if condition is not None else 0), bool), bool)
    starts = _condition(node, holds if condition is None else condition)

    def results(number: Blob, current: Sequence[Blob]) -> list[Blob]:
        return _results(node, "body", (number, holds, *current), 1 + len(states))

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
    numbers = node.add("Range", np.int64(0), np.int64(1), length=length)
    return append_scan(node.values.net, counted_step, states, [numbers], length)


def _moved(node: Node, X: Blob, source: int, target: int) -> Any:
    axes = list(range(X.ndim))
    (source,), (target,) = resolved_axes([source], X.ndim), resolved_axes([target], X.ndim)
    axes.insert(target, axes.pop(source))
    return X if source == target else node.add("Transpose", X, axes=axes)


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
        _flipped(node, _moved(node, X, axis, 0), backwards != reverse)
        for X, (axis, backwards) in zip(inputs[count:], layouts)
    ]

    def step(*operands: Blob) -> list[Blob]:
        return _results(node, "body", operands, count)

    outputs = append_scan(node.values.net, step, inputs[:count], sequences, sequences[0].shape[0], reverse)
    stacked = zip(outputs[count:], _layouts(node, "output", len(outputs) - count))
    return *outputs[:count], *(_moved(node, _flipped(node, Y, back != reverse), 0, axis) for Y, (axis, back) in stacked)
