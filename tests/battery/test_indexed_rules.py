"""The battery on ops with an indexed rule: what it draws, and whom it blames."""

import itertools

import numpy as np
import pytest
from declaring import declared

import opframe as of
from opframe.battery.case import Case, work_of
from opframe.battery.checking import examine
from opframe.battery.data import inputs_of
from opframe.battery.generation import generate
from opframe.battery.variants import variant_of
from opframe.loops import derivatives
from opframe.schema import catalog
from opframe_kernels.cpu.loops import functions
from opframe_kernels.cpu.native import cache

SHIFT = """
Probe:
  types: {T: [float64]}
  inputs: {X: "T[N]"}
  outputs: {Y: T}
  attrs: {by: {type: int, default: 1, min: 1}}
"""
PLAIN = 'Probe: {types: {T: [float64]}, inputs: {X: "T[N]"}, outputs: {Y: T}}'
LOOKUP = 'Probe: {types: {T: [float64]}, inputs: {X: "T[V]", ids: "int64[N]"}, outputs: {Y: T}}'


def shift(X, *, by):
    (i,) = of.indices(*X.shape)
    return np.tanh(X.padded()[i - by]).tensor(i)


def shifted(X, *, by):
    return np.tanh(np.pad(X, (by, 0))[: len(X)])


def lookup(X, ids):
    (i,) = of.indices(*ids.shape)
    return X[ids[i]].tensor(i)


def outcomes(cases=3):
    return {outcome.property: outcome for outcome in examine(catalog.get("Probe"), "cpu", 0, cases).outcomes}


def failure():
    (found,) = [outcome for outcome in outcomes().values() if outcome.status == "FAILED"]
    return f"{found.property}: {found.detail}"


@pytest.fixture
def miscompiled(monkeypatch, tmp_path):
    """The CPU's Tanh is wrong. That code must reach no cache that other tests use."""
    monkeypatch.setenv("OPFRAME_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cache, "_addresses", {})
    monkeypatch.setitem(functions._FUNCTIONS, "Tanh", functions._FUNCTIONS["Erf"])


def test_a_right_rule_with_a_reference_passes():
    with declared(SHIFT):
        of.indexed("Probe")(shift)
        of.reference("Probe")(shifted)
        statuses = {name: outcome.status for name, outcome in outcomes().items()}
    assert set(statuses.values()) == {"passed", "does not apply"}
    assert {statuses[name] for name in ("rule", "memory", "kernels", "gradient", "second gradient")} == {"passed"}


@pytest.mark.parametrize("has_kernel", [False, True])
def test_a_rule_that_differs_from_its_reference_fails_even_behind_a_right_kernel(has_kernel):
    with declared(SHIFT):
        of.indexed("Probe")(lambda X, *, by: shift(X, by=1))
        of.reference("Probe")(shifted)
        if has_kernel:
            of.kernel("Probe")(lambda X, Y, *, by: np.copyto(Y, shifted(X, by=by)))
        assert failure().startswith("rule: its rule, run in NumPy, differs from its reference: Y is")


def test_a_written_kernel_is_held_to_the_rule():
    with declared(SHIFT):
        of.indexed("Probe")(shift)
        of.kernel("Probe")(lambda X, Y, *, by: np.copyto(Y, -shifted(X, by=by)))
        assert "<lambda> differs from its rule, run in NumPy: Y is" in failure()


@pytest.mark.parametrize("has_kernel", [False, True])
def test_a_miscompiled_rule_fails_even_behind_a_right_kernel(miscompiled, has_kernel):
    with declared(SHIFT):
        of.indexed("Probe")(shift)
        of.reference("Probe")(shifted)
        if has_kernel:
            of.kernel("Probe")(lambda X, Y, *, by: np.copyto(Y, shifted(X, by=by)))
        assert failure().startswith("kernels: the kernel generated from its rule differs from its rule, run in NumPy")


@pytest.mark.parametrize(("primitive", "caught_by"), [("Sin", "gradient"), ("Cos", "second gradient")])
def test_a_wrongly_derived_gradient_fails(monkeypatch, primitive, caught_by):
    monkeypatch.setitem(derivatives.DERIVATIVES, primitive, lambda g, y, a: (g * y,))
    with declared(PLAIN):
        of.indexed("Probe")(lambda X: np.sin(X[(i := of.indices(*X.shape)[0])]).tensor(i))
        assert failure().startswith(f"{caught_by}: for X")


def test_a_softmax_that_overflows_fails():
    with declared(PLAIN):

        @of.indexed("Probe")
        def softmax(X):
            (i,) = of.indices(*X.shape)
            return (np.exp(X[i]) / np.exp(X[i]).sum(i)).tensor(i)

        assert failure().startswith("overflow: its rule overflows")


def test_an_index_with_no_bounds_gets_places_from_all_over_the_axis():
    with declared(LOOKUP):
        of.indexed("Probe")(lookup)
        schema, case = catalog.get("Probe"), Case((("float64", (30,)), ("int64", (999,))), {}, 0)
        assert set(inputs_of(schema, case, case.typed(schema))[1].tolist()) == set(range(30))
        assert {outcome.status for outcome in outcomes(5).values()} == {"passed", "does not apply"}


def test_places_that_are_made_of_floats_are_found_too():
    with declared(PLAIN):
        of.indexed("Probe")(lambda X: X[np.floor(X[(i := of.indices(*X.shape)[0])]).astype("int64")].tensor(i))
        assert outcomes()["kernels"].status == "passed"


@pytest.mark.parametrize(
    ("place", "said"), [(lambda i, ids: i + 1, "no valid call"), (lambda i, ids: -1 - abs(ids[i]), "no valid values")]
)
def test_a_rule_that_refuses_every_call_is_not_checked(place, said):
    with declared(LOOKUP):
        of.indexed("Probe")(lambda X, ids: ids[place(i := of.indices(*ids.shape)[0], ids)].tensor(i))
        found = outcomes()
    assert found["shapes"].status == found["kernels"].status == "not checked"
    assert said in found["shapes"].detail and "reads axis 0 of ids" in found["shapes"].detail


def test_cases_share_a_few_variants_and_differ_in_their_sizes():
    schema = """
    Probe:
      types: {T: float}
      inputs: {X: "T[*S]", b: {type: "T[]", optional: true}}
      outputs: {Y: T}
      attrs: {k: {type: int, default: 2}, flip: {type: bool, default: false}, n: {type: size, min: 1}}
    """
    with declared(schema):
        of.indexed("Probe")(lambda X, b: X)
        cases = list(itertools.islice(generate(catalog.get("Probe"), 0), 120))
        variants = [variant_of(catalog.get("Probe"), case) for case in cases]
    assert len(set(variants[:60])) == 3 < len(set(variants))
    for choice in (lambda c: c.attrs.get("k"), lambda c: len(c.inputs[0][1])):
        assert len(set(map(choice, cases[:60]))) == 3
    for choice in (lambda c: c.attrs.get("flip"), lambda c: c.inputs[1] is None):
        assert len(set(map(choice, cases[:60]))) == 2
    assert len({case.attrs["n"] for case in cases[:60]}) > 3


def test_the_work_of_a_case_counts_the_points_of_the_rule():
    with declared(PLAIN):

        @of.indexed("Probe")
        def all_pairs(X):
            i, j = of.indices(*X.shape, *X.shape)
            return abs(X[i] - X[j]).sum(j).tensor(i)

        schema = catalog.get("Probe")
        assert work_of(schema, Case((("float64", (65_539,)),), {}, 0).typed(schema)) > 10**8


def test_the_rounding_of_an_offset_at_a_far_place_is_no_fault():
    with declared(PLAIN.replace("[float64]", "float")):
        of.indexed("Probe")(lambda X: np.sin(X[(i := of.indices(*X.shape)[0])] + i).tensor(i))
        of.reference("Probe")(lambda X: np.sin(X + np.arange(len(X))).astype(X.dtype))
        of.check("Probe", device="cpu", case={"inputs": [("float32", (20_000,))], "attrs": {}, "seed": 0})
