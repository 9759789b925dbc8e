"""Converters for If, Loop and Scan."""

from collections.abc import Sequence

import numpy as np

from opframe.errors import FormatError, ShapeError
from opframe.graph.nodes import Blob
from opframe.graph.state import Stored
from opframe.graph.tracing import append_if, append_loop, append_scan
from opframe.interop.onnx.conversion import Converted, NeedsValues, NodeContext, Operand, TensorList, converts
from opframe.interop.onnx.converters.axes import resolved_axes
from opframe.interop.onnx.converters.sizes import as_sizes, element, one_value
from opframe.ops.shorthands import cast, moved, with_axes
from opframe.schema.size import maximum

MOST_UNROLLED = 4096  # steps of a Loop that carries a sequence
_ENDLESS = np.iinfo(np.int64).max


def _truth(condition: Blob) -> bool | None:
    """Gives the value of a condition that is a constant, and `None` for any other."""
    return bool(condition._held.on_host().all()) if isinstance(condition._held, Stored) else None


def _condition(node: NodeContext, blob: Blob) -> Blob:
    if blob.dtype != bool:
        raise ShapeError(f"{node.type} needs a condition of bool, but is given {blob}")
    return one_value(node, blob)


def _results(node: NodeContext, role: str, operands: Sequence[Operand], least: int) -> list[Operand]:
    results: list[Operand] = node.attrs[role](operands)
    if len(results) < least:
        raise FormatError(f"{node.type} needs {least} results of its {role}, but it gives {len(results)}")
    return results


def _flattened(operands: Sequence[Operand]) -> list[Blob]:
    """Gives the tensors of the operands, with each sequence replaced by its items."""
    return [blob for operand in operands for blob in (operand.items if isinstance(operand, TensorList) else [operand])]


def _shaped_as(example: Sequence[Operand], blobs: Sequence[Blob]) -> tuple[Operand, ...]:
    """Undoes `_flattened`, with the lengths of the sequences in `example`."""
    rest = iter(blobs)
    return tuple(
        TensorList(tuple(next(rest) for _ in x.items)) if isinstance(x, TensorList) else next(rest) for x in example
    )


@converts("If")
def branch(node: NodeContext, condition: Blob) -> Converted:
    """Reads both branches if it can. If only one can be read, an Assert refuses a run that would take the other."""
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
    """The body's condition is always true, so the trip count alone ends the Loop."""


def _true_like(node: NodeContext, condition: Blob | None) -> Blob:
    """Gives the condition as a Loop's body sees it: a constant, since a step runs only while the condition holds."""
    return node.constant(np.ones([1] * (condition.ndim if condition is not None else 0), bool), bool)


def _unrolled(node: NodeContext, count: Blob | None, condition: Blob | None, states: Sequence[Operand]) -> Converted:
    """Reads a Loop that carries a sequence, by appending its body to the net once for each step."""
    most, steps = _ENDLESS if count is None else node.scalar(count, 0), list[list[Blob]]()
    holds = _true_like(node, condition)
    while len(steps) < most and node.scalar(condition, True):
        if len(steps) == MOST_UNROLLED:
            raise FormatError(f"a Loop that carries a sequence runs past the limit of {MOST_UNROLLED} steps")
        goes_on, *rest = _results(node, "body", (node.constant(len(steps)), holds, *states), 1 + len(states))
        states, (condition, *stacked) = rest[: len(states)], _tensors(node, [goes_on, *rest[len(states) :]])
        steps.append([with_axes(blob, before=1) for blob in stacked])
    if not steps and len(node.outputs) > len(states):
        raise NeedsValues("a Loop that carries a sequence and runs no step gives no shapes for what it stacks")
    return *states, *(node.add("Concat", *rows, axis=0) for rows in zip(*steps))


def _tensors(node: NodeContext, operands: Sequence[Operand]) -> list[Blob]:
    if len(tensors := [operand for operand in operands if isinstance(operand, Blob)]) < len(operands):
        raise FormatError(f"{node.type} has a sequence where it needs a tensor")
    return tensors


@converts("Loop", sequences=True)
def loop(node: NodeContext, count: Blob | None = None, condition: Blob | None = None, *states: Operand) -> Converted:
    _tensors(node, [given for given in (count, condition) if given is not None])
    if any(isinstance(state, TensorList) for state in states):
        return _unrolled(node, count, condition, states)
    holds = _true_like(node, condition)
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

    most = node.constant(_ENDLESS) if count is None else cast(one_value(node, count), np.int64)
    try:
        return append_loop(step, most, starts, _tensors(node, states))
    except _NeverStops:  # it is a Scan then, which has a gradient
        assert count is not None
        steps = element(node, count) if condition is None or _truth(condition) else node.add("Where", starts, most, 0)
    (length,) = as_sizes(node, [node.add("Max", steps, 0) if isinstance(steps, Blob) else maximum(steps, 0)])
    numbers = node.arange(length)
    return append_scan(node.values.net, counted_step, _tensors(node, states), [numbers], length)


def _moved(X: Blob, source: int, target: int) -> Blob:
    return moved(X, *resolved_axes([source], X.ndim), *resolved_axes([target], X.ndim))


def _flipped(node: NodeContext, X: Blob, flips: bool) -> Blob:
    return node.add("Slice", X, starts=[-1], ends=[-_ENDLESS], steps=[-1]) if flips else X


def _layouts(node: NodeContext, side: str, count: int) -> list[tuple[int, bool]]:
    """Gives the axis of each scanned input or output, and whether it runs backwards."""
    axes, directions = (node.attrs.get(f"scan_{side}_{name}", (0,) * count) for name in ("axes", "directions"))
    if not len(axes) == len(directions) == count:
        raise FormatError(f"Scan needs an axis and a direction for {count} {side}s, but has {axes} and {directions}")
    return list(zip(axes, map(bool, directions)))


@converts("Scan")
def scan(node: NodeContext, *inputs: Blob) -> Converted:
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
