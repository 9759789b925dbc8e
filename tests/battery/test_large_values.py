"""The battery catches overflow and a fault along a long axis, and says how large its cases were."""

import re

import numpy as np
import pytest
from declaring import declared

import opframe as of
from opframe import ops
from opframe.battery import checking, worker

ROWS = """
{name}:
  types: {{T: float}}
  inputs: {{X: "T[*S]"}}
  outputs: {{Y: "T[*S]"}}
  attrs: {{axis: {{type: axis, default: -1}}}}
  gradient: none
"""


@pytest.fixture(autouse=True)
def without_forks(monkeypatch):
    monkeypatch.setattr(checking, "Worker", lambda apart: worker.Worker(apart=False))


def outcomes(op, cases=8):
    try:
        report = of.check(op, device="cpu", cases=cases)
    except of.Error as error:
        report = error.report
    return {outcome.property: outcome for outcome in report.outcomes}


def failed(found):
    return [name for name, outcome in found.items() if outcome.status == "FAILED"]


def naive(X, *, axis):
    return np.exp(X) / np.exp(X).sum(axis, keepdims=True)


def stable(X, *, axis):
    return naive(X - X.max(axis, keepdims=True, initial=-np.inf), axis=axis)


def naive_in_float64(X, *, axis):
    return naive(X.astype(np.float64), axis=axis).astype(X.dtype)


def maximum_from_zero(X, *, axis):
    return naive(X - X.max(axis, keepdims=True, initial=0), axis=axis)


def clipped(X, *, axis):
    return naive(np.clip(X, -80, 80), axis=axis)


def naive_ops(X, *, axis):
    return ops.Exp(X) / ops.ReduceSum(ops.Exp(X), axes=axis)


def define(name, reference=None, kernel=None, composition=None):
    if reference:
        of.reference(name)(reference)
    if kernel:
        of.kernel(name)(lambda X, Y, *, axis: np.copyto(Y, kernel(X, axis=axis)))
    if composition:
        of.composition(name)(composition)


@pytest.mark.parametrize(
    "rules",
    [
        {"reference": stable, "kernel": naive},
        {"reference": stable, "kernel": naive_in_float64},
        {"reference": stable, "kernel": maximum_from_zero},
        {"reference": stable, "kernel": clipped},
        {"reference": stable, "kernel": stable, "composition": naive_ops},
        {"reference": naive},
        {"reference": naive, "kernel": naive},
        {"reference": naive_in_float64, "kernel": naive_in_float64},
        {"reference": maximum_from_zero},
        {"composition": naive_ops},
        {"kernel": naive},
    ],
    ids=lambda rules: " ".join(f"{role}={rule.__name__}" for role, rule in rules.items()),
)
def test_a_softmax_that_overflows_is_caught_whichever_rule_it_is_in(rules):
    with declared(ROWS.format(name="Rows")):
        define("Rows", **rules)
        found = outcomes("Rows", 3)
        assert failed(found) == ["overflow"]
        with pytest.raises(of.Error, match=r"overflow +FAILED"):
            exec(found["overflow"].snippet, {})


def test_a_reference_that_overflows_cannot_vouch_for_a_kernel_that_does_not():
    with declared(ROWS.format(name="Rows")):
        define("Rows", naive, stable)
        found = outcomes("Rows", 3)
    assert not failed(found)
    assert found["overflow"].status == "not checked" and "its reference overflows" in found["overflow"].detail


@pytest.mark.parametrize(
    "function",
    [
        lambda X: np.exp(X),
        lambda X: np.exp(X * X / 16),
        lambda X: np.exp(X) - np.exp(X[::-1] / 2),
        lambda X: np.sqrt(90 - np.abs(X)),
        lambda X: np.log(X),
        lambda X: 1 / (1 + np.exp(-X)),
    ],
    ids=["exp", "steep", "inf - inf", "domain", "positive", "harmless overflow"],
)
def test_a_result_that_is_truly_out_of_range_or_undefined_is_no_fault(function):
    with declared(ROWS.format(name="Rows")):
        define("Rows", *[lambda X, *, axis: function(X)] * 2)
        found = outcomes("Rows")
    assert not failed(found) and found["overflow"].status != "not checked"


def running_sum(block):
    def kernel(X, *, axis):
        blocks = np.split(X, range(block, X.shape[axis], block), axis)
        return np.concatenate([part.cumsum(axis) for part in blocks], axis)

    return kernel


@pytest.mark.parametrize("axis", range(3))
@pytest.mark.parametrize("block", [2048, 4096])
def test_a_carry_that_is_dropped_along_any_axis_is_caught_in_the_shortest_run(block, axis):
    with declared(ROWS.format(name="Rows").replace("*S", "A, B, C").replace("-1", str(axis))):
        define("Rows", lambda X, *, axis: X.cumsum(axis), running_sum(block))
        found = outcomes("Rows", 1)
    assert failed(found) == ["kernels"]
    assert int(max(re.findall(r"\d{4,}", found["kernels"].call))) > block


def test_a_full_run_goes_past_16_bits_and_says_so(monkeypatch):
    monkeypatch.setattr("opframe.battery.run._QUICK_JOB", np.inf)
    with declared(ROWS.format(name="Rows").replace("*S", "A, B, C, D")):
        define("Rows", lambda X, *, axis: X.cumsum(axis), running_sum(2**16))
        found = outcomes("Rows", 30)
    assert failed(found) == ["kernels"]
    assert re.fullmatch(r"\d+ cases; inputs up to size [\d,]+, axes up to 65,539", found["shapes"].detail)


@pytest.mark.parametrize("name", ["Softmax", "Transpose", "Mul", "ReduceSum"])
def test_a_plugin_with_a_built_in_name_is_the_one_that_is_checked(name):
    """The battery's own nets, and the gradient here, are made of the built-in ops of these names."""
    text = ROWS.format(name=name).replace("*S", "N, C, L").replace("none", "{X: dY * 3}\n  any_axis_order: true")
    with declared(text):
        define(name, *[lambda X, *, axis: 3 * X] * 2)
        found = outcomes(name, 3)
        assert {found[key].status for key in ("kernels", "calls", "facts", "refusals", "gradient")} == {"passed"}
        assert not failed(found)
        define(name, kernel=lambda X, *, axis: 2 * X)
        assert failed(outcomes(name, 3)) == ["kernels"]
        assert not checking.examine(checking.catalog.built_in[name], "cpu", cases=1).failures
