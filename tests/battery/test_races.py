"""The battery names a race as one without waiting for threads to collide, and lets right parallel kernels be."""

import functools
import itertools

import numba
import numpy as np
import pytest
from declaring import declared
from numba import njit, prange

import opframe as of
from opframe.battery import checking, forward, properties, worker
from opframe.battery.generation import generate
from opframe.schema import catalog

SCATTER = """
Scatter:
  types: {T: [float32]}
  inputs: {X: "T[E]", index: {type: "int64[E]", values: {min: 0, below: count}}}
  outputs: {Y: "T[count]"}
  attrs: {count: {type: int, min: 1}}
  gradient: none
"""


@njit(parallel=True)
def shared_element(x, index, y):
    y[:] = 0
    for e in prange(len(x)):
        y[index[e]] += x[e]


@njit
def behind_a_serial_function(x, index, y):
    shared_element(x, index, y)


@njit
def add_to(y, at, value):
    y[at] += value


@njit(parallel=True)
def in_a_helper(x, index, y):
    y[:] = 0
    for e in prange(len(x)):
        add_to(y, index[e], x[e])


@njit(parallel=True)
def through_a_view(x, index, y):
    y[:] = 0
    for e in prange(len(x)):
        part = y[index[e] : index[e] + 1]
        part += x[e]


@njit(parallel=True)
def shared_scratch(x, index, y):
    total = np.zeros(1)
    for k in prange(len(y)):
        total[0] = x[index == k].sum()
        y[k] = total[0]


@njit(parallel=True)
def reads_its_neighbour(x, index, y):
    below = np.zeros(len(y) + 1)
    for k in prange(len(y)):
        below[k + 1] = x[index <= k].sum()
        y[k] = below[k + 1] - below[k]


def only_when_long(x, index, y):
    (shared_element if len(x) > 3000 else shared_element.py_func)(x, index, y)


@njit(parallel=True)
def by_output(x, index, y):
    for k in prange(len(y)):
        y[k] = 0
        for e in prange(len(x)):  # Numba runs an inner loop serially
            y[k] += x[e] * (index[e] == k)


@njit(parallel=True)
def scalar_reduction(x, index, y):
    for k in range(len(y)):
        total = np.float32(0)
        for e in prange(len(x)):
            total += x[e] if index[e] == k else np.float32(0)
        y[k] = total


@njit(parallel=True)
def array_reduction(x, index, y):
    y[:] = 0
    total = y[:]
    for e in prange(len(x)):
        term = np.zeros_like(y)
        term[index[e]] = x[e]
        total += term


@njit(parallel=True)
def a_row_for_each_thread(x, index, y):
    rows = np.zeros((numba.get_num_threads(), len(y)))
    for e in prange(len(x)):
        rows[numba.get_thread_id(), index[e]] += x[e]
    y[:] = rows.sum(0)


@njit
def not_parallel(x, index, y):
    y[:] = 0
    for e in prange(len(x)):
        y[index[e]] += x[e]


@pytest.fixture
def scatter():
    with declared(SCATTER):
        of.reference("Scatter")(lambda X, index, *, count: np.bincount(index, X, count).astype(X.dtype))
        yield of.kernel("Scatter")


def race_verdicts(count=10):
    """Of this property alone, which compiles no parallel function. A fork keeps Numba's threads out of pytest."""
    schema, apart = catalog.get("Scatter"), worker.Worker()
    try:
        cases = itertools.islice(generate(schema, 0), count)
        return [apart.run(properties.judge, schema.key, "races", case, "cpu") for case in cases]
    finally:
        apart.close()


@pytest.mark.parametrize(
    ("kernel", "said"),
    [
        (shared_element, "both write y["),
        (behind_a_serial_function, "both write y["),
        (in_a_helper, "both write y["),
        (through_a_view, "both write y["),
        (shared_scratch, "both write total[0]"),
        (reads_its_neighbour, "right only if its iterations run in order"),
        (only_when_long, "both write y["),
    ],
)
def test_a_race_is_found_without_threads(scatter, kernel, said):
    scatter(kernel)
    faults = [verdict.message for verdict in race_verdicts() if verdict.kind == "fault"]
    assert faults and all("data race" in fault and said in fault and __file__ in fault for fault in faults), faults


@pytest.mark.parametrize("kernel", [by_output, scalar_reduction, array_reduction, a_row_for_each_thread])
def test_sums_that_only_change_their_order_are_no_race(scatter, kernel):
    scatter(kernel)
    assert {verdict.kind for verdict in race_verdicts(3)} == {"holds"}


def test_a_serial_prange_is_no_race(scatter):
    scatter(not_parallel)
    assert {verdict.kind for verdict in race_verdicts(2)} == {"not applicable"}


def test_a_race_is_the_one_failure_of_a_run_and_its_snippet_reproduces(scatter):
    scatter(shared_element)
    with pytest.raises(of.Error) as caught:
        of.check("Scatter", device="cpu")
    (failure,) = caught.value.report.failures
    assert failure.property == "races" and "float32[2]" in failure.call
    with pytest.raises(of.Error, match=r"races +FAILED .*data race"):
        exec(failure.snippet, {})


def test_a_result_that_is_right_only_on_one_thread_is_named_a_race(scatter, monkeypatch, request):
    """As for a race that the interpreter cannot follow. This kernel loses an update whenever it has threads."""
    request.addfinalizer(functools.partial(of.set_num_threads, of.get_num_threads()))
    of.set_num_threads(2)
    monkeypatch.setattr(checking, "Worker", lambda apart: worker.Worker(apart=False))
    monkeypatch.setattr(forward, "numba_threads", of.get_num_threads)
    monkeypatch.setattr(numba, "set_num_threads", lambda count: None)
    scatter(lambda x, index, y: np.copyto(y, np.bincount(index, x, len(y)) * (of.get_num_threads() == 1)))
    with pytest.raises(of.Error, match="probably a data race"):
        of.check("Scatter", device="cpu", cases=1)


@njit(nogil=True)
def by_edges(begin, end, x, index, y):
    for e in range(begin, end):
        y[index[e]] += x[e]


@njit(nogil=True)
def by_places(begin, end, x, index, y):
    for k in range(begin, end):
        y[k] = x[index == k].sum()


@njit(nogil=True)
def from_the_places_before(begin, end, x, index, y):
    for k in range(begin, end):
        y[k] = x[index <= k].sum() - y[:k].sum()


@pytest.mark.parametrize(
    ("task", "said"),
    [(by_edges, "both write y["), (from_the_places_before, "only if its iterations run in order"), (by_places, None)],
)
def test_the_chunks_of_ctx_parallel_are_watched_too(scatter, task, said):
    @scatter
    def kernel(X, index, Y, *, ctx):
        Y[:] = 0
        ctx.parallel(task, len(X if task is by_edges else Y), X, index, Y)

    verdicts = race_verdicts(4)
    faults = [verdict.message for verdict in verdicts if verdict.kind == "fault"]
    if said:
        assert faults and all(said in fault and f"the task {task.__name__} at {__file__}" in fault for fault in faults)
    else:
        assert {verdict.kind for verdict in verdicts} == {"holds"}
