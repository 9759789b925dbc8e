import numba
import numpy as np
import pytest
from declaring import declared

import opframe as of
from opframe import ops

TWICE = """
Twice:
  types: {T: float}
  inputs: {X: "T[N, C, *S]"}
  outputs: {Y: "T[N, C, *S]"}
  ordered: [X, Y]
  attrs:
    shift: {type: int, default: 0}
"""


def test_a_kernel_gets_contiguous_arrays_in_its_own_order():
    seen = []
    with declared(TWICE):

        @of.kernel("Twice", order="NHWC", dtypes=["float64"])
        def twice(X, Y, *, shift, ctx):
            seen.append((X.shape, X.flags.c_contiguous, ctx.scratch(3, "int8").shape, ctx.stream))
            Y[...] = 2 * X + shift

        x = np.arange(24.0).reshape(2, 3, 4)[:, ::-1]
        np.testing.assert_array_equal(ops.Twice(x, shift=1), 2 * x + 1)
        assert seen == [((2, 4, 3), True, (3,), None)]
        ops.Twice(x[:0])
        assert len(seen) == 1
        with pytest.raises(of.DeviceError, match=r"Twice has no kernel.*float32"):
            ops.Twice(x.astype("float32"))


def test_a_numba_function_is_a_kernel():
    with declared(TWICE):

        @of.kernel("Twice")
        @numba.njit
        def twice(X, Y, *, shift):
            for c in range(X.shape[1]):
                Y[0, c] = 2 * X[0, c] + shift

        assert ops.Twice(np.ones((1, 2)), shift=3).tolist() == [[5, 5]]


def test_a_planner_plans_once_and_packs_once_for_each_value_of_a_param():
    events = []
    with declared(TWICE):

        @of.planner("Twice")
        def plan(call):
            def pack(X, packed):
                events.append("pack")
                packed[...] = 2 * X

            events.append("plan")
            place = call.packed([0], call.inputs[0].shape, "float64", pack)
            return lambda *arrays: np.copyto(arrays[1], arrays[place])

        net = of.Net()
        net.output("y", ops.Twice(net.param("w", [[1.0]])) + net.input("x", ("N",), "float64"))
        run = of.compile(net, optimize=False)
        assert [run({"x": [0.0] * size})["y"][0, 0] for size in (1, 1, 2)] == [2, 2, 2]
        net.params["w"] = [[5.0]]
        assert run({"x": [0.0]})["y"] == 10
        assert events == ["plan", "pack", "plan", "pack"]


@pytest.mark.parametrize("optimize", [False, True])
def test_the_caller_owns_every_result(optimize):
    net = of.Net()
    x, w = net.input("x", (2,)), net.param("w", np.ones(2, "float32"))
    y = x + w
    for name, blob in {
        "x": x,
        "w": w,
        "y": y,
        "again": y,
        "view": ops.Reshape(y, shape=(2, 1)),
        "folded": w * 2,
    }.items():
        net.output(name, blob)
    net.update(w, y)
    run, fed = of.compile(net, optimize=optimize), np.ones(2, "float32")
    first = run({"x": fed})
    for index, array in enumerate(first.values()):
        array[...] = index
    assert [array.flat[0] for array in first.values()] == list(range(6))
    assert fed.tolist() == [1, 1] and run({"x": fed})["y"].tolist() == [3, 3]


def test_updates_apply_together_and_only_after_a_good_run():
    net = of.Net()
    a, b = net.param("a", np.float32([[1]])), net.param("b", np.float32([[2]]))
    net.update(a, b)
    net.update(b, a)
    net.output("loss", ops.SoftmaxWithLoss(a, net.input("labels", (1,), "int32"))[1])
    step = of.compile(net)
    with pytest.raises(of.ShapeError, match=r"needs labels < 1, but labels\[0\] = 7"):
        step({"labels": [7]})
    step({"labels": [0]})
    assert (net.params["a"], net.params["b"]) == (2, 1)


def test_a_plan_skips_what_nothing_needs_and_fetches_the_rest():
    net = of.Net()
    hidden = ops.Neg(net.input("x", ()), name="hidden")
    ops.Mul(hidden, net.input("other", ()), name="idle")
    net.output("y", hidden * 2)
    run = of.compile(net)
    assert run({"x": 1}) == {"y": -2}
    assert run({"x": 1, "other": 3}, fetch=["hidden", "idle"]) == {"y": -2, "hidden": -1, "idle": -3}
    for feeds, options, message in [
        ({"x": 1}, {"fetch": ["idle"]}, "not fed its input 'other'"),
        ({"x": 1}, {"fetch": ["hiden"]}, "did you mean 'hidden'"),
        ({"X": 1}, {}, "did you mean 'x'"),
        ({"x": np.array(1.0)}, {}, r"float32\[\], but is fed float64"),
        ({"x": [1, 2]}, {}, r"its shape is \(2,\)"),
    ]:
        with pytest.raises(of.Error, match=message):
            run(feeds, **options)


def test_check_finite_names_the_first_op_and_a_backward_op_its_forward_line():
    net = of.Net()
    x = net.input("x", (2,))
    root = ops.Sqrt(x, name="root")
    net.output("dx", of.grad(ops.ReduceSum(root * 2), x))
    run, origin = of.compile(net, check_finite=True), net.ops[0].origin
    with pytest.raises(of.NonFiniteError, match=f'Sqrt produced nan in "root" at \\[1\\]\n  added at {origin}'):
        run({"x": [1, -1]})
    with pytest.raises(of.NonFiniteError, match=f"Div produced inf .*\n  added at {origin}"):
        run({"x": [1, 0]})
    assert run({"x": [1, 4]})["dx"].tolist() == [1, 0.5]


def test_equal_looking_attributes_do_not_share_a_plan():
    x = np.ones((1, 2), "float32")
    ops.ChannelShuffle(x, group=1)
    for wrong in (True, 1.0, {}, [[1]]):
        with pytest.raises(of.ShapeError):
            ops.ChannelShuffle(x, group=wrong)


def test_numbers_take_the_dtype_of_the_arrays_beside_them():
    for factor in (2, 3, 0.5, 0.25):
        result = ops.Mul(np.ones(1, "float32"), factor)
        assert result.dtype == "float32" and result[0] == factor
    assert ops.Add(np.ones(1, "int8"), 2).dtype == "int8"
    for wrong in (0.5, 300):
        with pytest.raises(of.ShapeError, match="does not fit int8"):
            ops.Add(np.ones(1, "int8"), wrong)


def test_a_tensor_too_large_for_memory_is_refused():
    with pytest.raises(of.DeviceError, match="no memory"):
        ops.Expand(np.ones(1, "float32"), shape=(2**24, 2**24))
    with pytest.raises(of.DeviceError, match="no memory"):
        ops.AffineGrid(np.ones((1, 2, 3), "float32"), size=(1, 1, 2**24, 2**24))


def test_bounds_on_values_hold_for_a_composition_too():
    out = np.full((1, 2), 7, "float32")
    with pytest.raises(of.ShapeError, match=r"OneHotLike needs labels < 2, but labels\[0\] = 2"):
        ops.OneHotLike(out.copy(), np.array([2]), out=out)
    assert out.tolist() == [[7, 7]]


def test_a_pointwise_rule_says_what_it_cannot_do():
    with declared("Odd: {types: {T: float}, inputs: {X: T}, outputs: {Y: T}}"):
        for rule, message in [
            (lambda X: X if X > 0 else 0, "np.where"),
            (lambda X: np.nextafter(X, X), "np.nextafter"),
        ]:
            of.elementwise("Odd")(rule)
            with pytest.raises(of.SchemaError, match=message):
                ops.Odd(np.ones(1))
        of.elementwise("Odd")(lambda X: np.where(X > 0, ops.Erf(X), np.sqrt(2) * X))
        assert ops.Odd(np.float32([-1, 1])) == pytest.approx([-(2**0.5), 0.8427008])
        assert of.gradcheck(ops.Odd, np.array([-1, 0.5])).elements == 2


@pytest.mark.parametrize("register", ["kernel", "planner"])
@pytest.mark.parametrize("wrong", [lambda X, Y: 2 * X, lambda X, Y: (2 * X,), lambda X, Y: X])
def test_a_kernel_that_returns_its_result_is_refused(register, wrong):
    with declared(TWICE):
        getattr(of, register)("Twice")(wrong if register == "kernel" else lambda call: wrong)
        net = of.Net()
        net.output("y", ops.Twice(net.input("x", (1, 2))))
        for run in (ops.Twice, lambda x: of.compile(net)({"x": x})) * 2:
            with pytest.raises(of.SchemaError, match=r"Twice: the kernel .* leaves its output Y unfilled"):
                run(np.ones((1, 2), "float32"))


@pytest.mark.parametrize("value", [0.0, 0.5])
@pytest.mark.parametrize("returned", [lambda Y: Y, lambda Y: (Y,), np.ravel, np.copy, np.sum, lambda Y: 0])
def test_a_kernel_that_fills_its_output_may_return_anything(returned, value):
    with declared(TWICE):
        of.kernel("Twice")(lambda X, Y: returned(np.multiply(X, 2, out=Y)))
        assert ops.Twice(np.full((1, 2), value)).tolist() == [[2 * value] * 2]
