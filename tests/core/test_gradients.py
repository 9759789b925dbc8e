import numpy as np
import pytest
from declaring import declared

import opframe as of
from opframe import ops


def evaluate(blobs, **feeds):
    values = of.compile(blobs[0].net)(feeds, fetch=blobs)
    return [values[blob.name].tolist() for blob in blobs]


def test_fan_out_is_summed_and_broadcasts_are_undone():
    net = of.Net()
    x, b = net.input("x", ("N", 3)), net.input("b", (3,))
    gradients = of.grad(x * x + x + b, [x, b], seed=net.input("dy", x.shape))
    assert evaluate(gradients, x=[[1, 2, 3]] * 2, dy=[[1, 10, 100]] * 2) == [[[3, 50, 700]] * 2, [2, 20, 200]]


def test_sizes_that_turn_out_to_broadcast():
    net = of.Net()
    a, b = net.input("a", ("N",)), net.input("b", ("M",))
    assert evaluate(of.grad(ops.ReduceSum(a * b), [a, b]), a=[2], b=[1, 2, 3]) == [[6], [2, 2, 2]]


def test_an_input_that_does_not_matter_gets_zeros():
    net = of.Net()
    x, idle = net.input("x", ()), net.input("idle", ("N",))
    assert evaluate(of.grad(ops.Floor(x) + 1, [x, idle]), x=1.5, idle=[1, 2]) == [0, [0, 0]]


def test_nothing_is_built_for_a_gradient_that_nobody_asked_for():
    net = of.Net()
    x, w, b = net.input("x", (2, 3, 5)), net.input("w", (4, 3, 2)), net.input("b", (4,))
    y = ops.FC(ops.Conv(x, w, b), net.input("v", (6, 4)))
    of.grad(y, [w], seed=net.input("dy", y.shape))
    assert [op.type for op in net.ops[2:]] == ["MatMul", "ConvWeightGradient"]


def test_higher_derivatives():
    x = of.Net().input("x", (), "float64")
    derivatives = [ops.Elu(x, alpha=2) * x]
    for _ in range(3):
        derivatives.append(of.grad(derivatives[-1], x))
    assert evaluate(derivatives[1:], x=-1.0) == pytest.approx([-2, 2 / np.e, 4 / np.e])


def test_a_branch_that_is_not_taken_adds_nothing_to_a_gradient():
    def rule(X, gain):
        root = np.sqrt(X)  # before the conditions, and read in both of the inner branches
        return np.where(X > 0, np.where(X < 2, gain * np.log(2 - X) * root, root), gain * np.exp(X))

    with declared("Branches: {types: {T: float}, inputs: {X: T, gain: T}, outputs: {Y: T}}"):
        of.elementwise("Branches")(rule)
        net = of.Net()
        x, gain = net.input("x", (6,)), net.input("gain", ())
        gradients = of.grad(ops.ReduceSum(ops.Branches(x, gain)), [x, gain])
        dx, dgain = evaluate(gradients, x=[-np.inf, 0, 1, 2, 4, np.inf], gain=3)
    assert dx == pytest.approx([0, 3, -3, 8**-0.5, 0.25, 0]) and dgain == 1


def test_what_loses_a_maximum_gets_nothing_of_an_infinite_gradient():
    x = of.Net().input("x", (2, 2))
    (dx,) = evaluate([of.grad(ops.ReduceMax(x, axes=1), x, seed=[[np.inf], [1]])], x=[[1, 2], [np.nan, 0]])
    np.testing.assert_array_equal(dx, [[0, np.inf], [np.nan, np.nan]])


def test_the_mixed_derivative_of_a_power_at_an_exponent_of_0():
    net = of.Net()
    a, b = net.input("a", ()), net.input("b", ())
    assert evaluate([of.grad(of.grad(a**b, a), b)], a=4, b=0) == [0.25]


def test_max_pool_has_a_second_gradient():
    net = of.Net()
    x = net.input("x", (1, 1, 4))
    dx = of.grad(ops.ReduceSum(ops.MaxPool(x, kernel=2, stride=1) ** 2), x)
    ddx = of.grad(ops.ReduceSum(dx), x)
    assert evaluate([dx, ddx], x=[[[1, 3, 2, 2]]]) == [[[[0, 12, 4, 0]]], [[[0, 4, 2, 0]]]]


def test_a_missing_gradient_is_named_and_leaves_the_net_alone():
    net = of.Net()
    x = net.input("x", (4,))
    with declared('Opaque: {types: {T: float}, inputs: {X: "T[N]"}, outputs: {Y: "T[N]"}}'):
        total, before = ops.ReduceSum(ops.Opaque(x * x) ** 2), list(net.blobs)
        with pytest.raises(of.GradientError, match="Opaque has no gradient written"):
            of.grad(total, x)
    assert list(net.blobs) == before
    with pytest.raises(of.GradientError, match="only float tensors"):
        of.grad(ops.Cast(total, to="int32"), x)


def test_ten_thousand_ops_need_no_recursion():
    net = of.Net()
    x = y = net.input("x", (2,))
    for _ in range(10_000):
        y = y + x
    assert evaluate([of.grad(ops.ReduceSum(y), x)], x=[0, 0]) == [[10_001, 10_001]]


CUBE = """
Cube:
  types: {T: float}
  inputs: {X: "T[*S]"}
  outputs: {Y: "T[*S]"}
"""


def with_slope(slope):
    of.reference("Cube")(lambda X: X**3)
    of.gradient("Cube")(lambda op, dY, wanted: {"X": dY * slope(op.inputs[0])})


@pytest.mark.parametrize("size", [5, 3000])
def test_gradcheck_finds_one_wrong_element_and_names_the_op(rng, size):
    x, factor = rng.uniform(1, 2, size), np.ones(size)
    with declared(CUBE):
        with_slope(lambda x: 3 * x * x * factor)
        assert of.gradcheck(lambda x: ops.Relu(ops.Cube(x)) * 2, x).elements == size
        factor[3] = 1.02
        with pytest.raises(of.GradientError, match=r"Cube, input X: at index \(3,\) the gradient is .* give "):
            of.gradcheck(lambda x: ops.Relu(ops.Cube(x)) * 2, x)
        factor[3] = np.nan
        with pytest.raises(of.GradientError, match=r"Cube, input X: .*nan at index \(3,\)"):
            of.gradcheck(ops.Cube, x)


def test_gradcheck_sees_a_wrong_permutation_and_a_fault_behind_kinks():
    with declared(CUBE):
        of.reference("Cube")(lambda X: ops.ChannelShuffle(X, group=2))
        of.gradient("Cube")(lambda op, dY, wanted: {"X": ops.ChannelShuffle(dY, group=2)})
        with pytest.raises(of.GradientError):
            of.gradcheck(ops.Cube, np.ones((1, 6)))
        of.reference("Cube")(lambda X: np.abs(X))
        of.gradient("Cube")(lambda op, dY, wanted: {"X": dY * 0.9})
        with pytest.raises(of.GradientError):
            of.gradcheck(ops.Cube, np.zeros(1000))


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (ops.Relu, [-1.0, 0, 2]),
        (ops.Relu, np.zeros(1000)),
        (lambda x: ops.Relu(x) - ops.Relu(-x), [0.0]),
        (lambda x: ops.MaxPool(x, kernel=2, stride=2), [[[5.0, 5, 1, 3]]]),
        (ops.Floor, [1.0, 2.5]),
        (ops.ReduceMax, np.ones(400)),
    ],
)
def test_gradcheck_steps_around_kinks(function, x):
    assert of.gradcheck(function, np.asarray(x, "float32")).kinks


@pytest.mark.parametrize("scale", [1e-7, 1e6])
def test_gradcheck_at_other_scales(rng, scale):
    weights = rng.random((2, 3), "float32")
    assert not of.gradcheck(lambda x: ops.Log(ops.FC(x, weights)), scale * rng.uniform(1, 2, (4, 3))).kinks


@pytest.mark.parametrize("x", np.linspace(5, 19, 8))
def test_gradcheck_of_a_saturated_function(x):
    assert of.gradcheck(lambda x: 1 - ops.Tanh(x) ** 2, x).elements == 1


def test_gradcheck_sees_a_fault_in_a_small_gradient():
    with declared(CUBE):
        with_slope(lambda x: 3.06 * x * x)
        with pytest.raises(of.GradientError):
            of.gradcheck(lambda x: 1e-7 * ops.Cube(x), np.array([1.0, 2]))


@pytest.mark.parametrize("seed", [-1, 0.5, np.ones(2)], ids=str)
def test_gradcheck_refuses_a_seed_that_is_no_count(seed):
    with pytest.raises(of.GradientError, match="that of its random numbers"):
        of.gradcheck(ops.Exp, np.ones(2), seed=seed)


def test_an_optimizer_refuses_params_that_are_no_blobs():
    with pytest.raises(of.GraphError, match="must be a blob, but is 3"):
        of.optim.sgd(of.Net().param("w", 1.0) * 2, 0.1, params=3)
