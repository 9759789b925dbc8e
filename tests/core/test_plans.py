"""What a plan is made from, and what it does once: its threads, its packed weights, its tables."""

import numpy as np
import pytest
from declaring import declared

import opframe as of
from opframe import ops
from opframe_kernels.cpu.native import cache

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


def unrolled(layer, x, w, steps):
    net = of.Net()
    h, weights = net.input("x", x.shape), net.param("w", w)
    for _ in range(steps):
        h = ops.Tanh(layer(h, weights))
    net.output("h", h)
    return net, h, weights


LAYERS = {
    "FC": (ops.FC, (20, 48), (48, 48)),
    "MatMul": (ops.MatMul, (20, 48), (48, 48)),
    "scaled": (lambda h, w: ops.FC(h, w) * 0.75, (20, 48), (48, 48)),
    "Conv": (lambda h, w: ops.Conv(h, w, pad=1), (2, 32, 12, 12), (32, 32, 3, 3)),
}


@pytest.mark.parametrize("updated", [False, True], ids=["constant", "updated"])
@pytest.mark.parametrize("name", LAYERS)
def test_a_weight_is_packed_once_however_often_it_is_used(rng, name, updated):
    layer, *shapes = LAYERS[name]
    x, w = (rng.standard_normal(shape, "float32") / 16 for shape in shapes)
    packs = []
    for steps in (3, 6):
        net, h, weights = unrolled(layer, x, w, steps)
        net.output("dx", of.grad(ops.ReduceSum(h * h), net.inputs["x"]))
        if updated:
            net.update(weights, weights * 0.5)
        run = of.compile(net)
        for _ in range(2):
            expected = x
            for _ in range(steps):
                expected = ops.Tanh(layer(expected, net.params["w"]))
            np.testing.assert_allclose(run({"x": x})["h"], expected, atol=1e-3 * np.abs(expected).max())
        schedule = run._plan_for({"x": x.shape}).schedule
        packs.append(sum(step.role == "pack" for step in (schedule.steps if updated else schedule.folding)))
    assert packs[0] == packs[1] >= 2  # forward and backward


def test_a_table_too_large_for_memory_is_an_error_of_ours():
    with declared(SAME):

        @of.reference("Same")
        def same(X):
            return np.empty(2**56)

        with pytest.raises(of.DeviceError, match=r"no memory for the reference of Same from float64\[3\]"):
            ops.Same(np.ones(3))

        @of.planner("Same")
        def plan(call):
            np.empty(2**56)

        with pytest.raises(of.DeviceError, match=r"no memory to plan Same from float64\[3\].*Unable to allocate"):
            ops.Same(np.ones(3))


def scaled(value):
    """Nets with `value` in a pointwise loop, under a reduction and in an epilogue, and what they give for ones."""
    net = of.Net()
    x = net.input("x", (4, 4))
    net.output("attribute", ops.LeakyRelu(-x, alpha=value))
    net.output("reduced", -ops.ReduceMax(ops.Abs(x) * value))
    net.output("epilogue", ops.LeakyRelu(ops.MatMul(x, x / -4), alpha=value))
    return of.compile(net)({"x": np.ones((4, 4), "float32")})


def test_a_new_number_needs_no_new_kernel():
    scaled(0.3)
    loaded = len(cache._addresses)
    for value in (0.7, 12345.0):
        assert all((result == -np.float32(value)).all() for result in scaled(value).values())
    assert len(cache._addresses) == loaded
