"""The property that large inputs give the right result, wherever that result is far from overflowing itself."""

import contextlib
import dataclasses
from collections.abc import Callable

import numpy as np
from ml_dtypes import finfo

from opframe.battery import forward
from opframe.battery.data import magnified
from opframe.battery.loops import exponential_leaves_the_range, is_indexed, refusal
from opframe.battery.oracle import Arrays, is_inexact_array, widened
from opframe.battery.trial import Fault, NotApplicable, Trial, Unchecked, blamed
from opframe.runtime.reference import has_reference, run_reference

_Magnified = Callable[[float], Arrays]  # gives the inputs times a factor

FACTOR = 1000.0  # exp overflows at 89 in float32, and at 710 in float64
_HALVINGS = 10


def _is_finite(results: Arrays) -> bool:
    return all(np.isfinite(y).all() for y in results if is_inexact_array(y))


def _is_ordinary(results: Arrays) -> bool:
    """Whether the results are so far from overflowing that their squares would not."""
    return all((np.abs(y) < np.sqrt(finfo(y.dtype).max)).all() for y in results if is_inexact_array(y))


def _results(trial: Trial, arrays: Arrays) -> Arrays:
    if refused := refusal(trial.schema, trial.typed, arrays):
        raise NotApplicable(f"large values are refused: {refused}")
    try:
        return trial.oracle.function(arrays)
    except Exception as error:  # a reference may refuse such values, and so may an op that has none
        raise NotApplicable(f"large values are refused: {error!r}") from None


def _edge(trial: Trial, inputs_at: _Magnified) -> tuple[float, float]:
    """Two close factors, between which the results stop being finite."""
    low, high = 1.0, FACTOR
    for _ in range(_HALVINGS):
        middle = (low * high) ** 0.5
        low, high = (middle, high) if _is_finite(_results(trial, inputs_at(middle))) else (low, middle)
    return low, high


def _leaves_the_range(trial: Trial, arrays: Arrays) -> bool:
    """Whether a step of the reference overflows or underflows, as opposed to leaving a function's domain."""
    rules = trial.schema.rules
    if (rule := rules.reference or rules.pointwise) is None:
        return is_indexed(trial.schema) and exponential_leaves_the_range(trial.schema, trial.typed, arrays)
    strict = dataclasses.replace(rules, reference=np.errstate(over="raise", under="raise")(rule))
    try:
        run_reference(
            dataclasses.replace(trial.schema, rules=strict), trial.typed, [x if x is None else x.copy() for x in arrays]
        )
    except FloatingPointError:
        return True
    return False


def _explain(trial: Trial, inputs_at: _Magnified) -> None:
    """The oracle itself is not finite. That is right for `exp(x)` and `arcsin(x)`, and wrong for a naive softmax.

    A result that truly overflows is huge just before it does. One that leaves its domain does so at any precision,
    and with no step out of range.
    """
    low, high = _edge(trial, inputs_at)
    if not _is_ordinary(_results(trial, inputs_at(low))):
        raise NotApplicable("the result itself is out of range")
    arrays = inputs_at(FACTOR)
    if not _leaves_the_range(trial, arrays):
        edge = inputs_at(high)
        # Without a reference the op is its own oracle, and it has no flags to read.
        if has_reference(trial.schema) or not _is_finite(_results(trial, widened(edge))):
            raise NotApplicable("large values are outside the op's domain")
    size = max(float(np.abs(x).max(initial=0)) for x in inputs_at(high) if is_inexact_array(x))
    finding = f"overflows or underflows on the way to an ordinary result: inputs up to {size:.3g} give NaN or infinity"
    with blamed("a call on large values"):
        if _is_finite(trial.eager(arrays)):
            raise Unchecked(f"the op stays finite, but its reference {finding}")
    who = "the op, like its reference," if has_reference(trial.schema) else "the op"
    who = "its rule" if is_indexed(trial.schema) and not trial.schema.rules.reference else who
    raise Fault(
        f"{who} {finding}\nRearrange it, as by subtracting the maximum before exp, or give the inputs a `domain`."
    )


def _check(trial: Trial, negative: bool) -> None:
    def inputs_at(factor: float) -> Arrays:
        return magnified(trial.schema, trial.case, trial.typed, trial.arrays, factor, negative)

    arrays = inputs_at(FACTOR)
    if all(x is None or np.array_equal(x, y) for x, y in zip(arrays, trial.oracle.inputs)):
        raise NotApplicable("no float input is free to be large")
    results = _results(trial, inputs_at(FACTOR))
    if not _is_finite(results):
        _explain(trial, inputs_at)
    if not _is_ordinary(results):
        raise NotApplicable("the result itself is nearly out of range")
    large = trial.on(arrays)
    # Compiling nets is most of the cost, so they get only the inputs of both signs.
    for test in (forward.kernels, forward.on_arrays if negative else forward.calls):
        try:
            with contextlib.suppress(NotApplicable, Unchecked):
                test(large)
        except Fault as fault:
            values = f"{'negative ' * negative}inputs of about {FACTOR:g}"
            raise Fault(f"on {values}, where a step may overflow or underflow, {fault}") from fault.__cause__


def overflow(trial: Trial) -> None:
    """Inputs that are all negative catch a maximum that starts at 0, and a sum that underflows."""
    reasons = []
    for negative in (False, True):
        try:
            _check(trial, negative)
        except NotApplicable as reason:
            reasons.append(reason)
    if len(reasons) == 2:
        raise reasons[0]
