"""What a plan is made from, and what it does once: its threads, its packed weights, its tables."""

import numpy as np
import pytest
from declaring import declared

import opframe as of
from opframe import ops

SAME = """
Same:
  types: {T: float}
  inputs: {X: "T[*S]"}
  outputs: {Y: "T[*S]"}
"""


@pytest.fixture
def interrupted_planner():
    """The op Same, which gives its `call.threads`. While it is planned, the count goes from 1 to 3."""
    before = of.get_num_threads()
    with declared(SAME):

        @of.planner("Same")
        def plan(call):
            of.set_num_threads(3)  # as another thread might
            return lambda X, Y: Y.fill(call.threads)

        of.set_num_threads(1)
        yield
    of.set_num_threads(before)


def test_a_plan_has_one_number_of_threads(interrupted_planner):
    net = of.Net()
    for size in (1, 2):
        net.output(f"y{size}", ops.Same(net.input(f"x{size}", (size,))))
    results = of.compile(net)({"x1": [0.0], "x2": [0.0, 0.0]})
    assert [result[0] for result in results.values()] == [1, 1]


@pytest.mark.parametrize("x", [np.zeros(()), 0.0], ids=["array", "number"])
def test_a_plan_that_was_outdated_while_it_was_made_is_not_kept(interrupted_planner, x):
    assert [ops.Same(x) for _ in range(3)] == [1, 3, 3]
