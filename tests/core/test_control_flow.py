"""If, Scan and Loop, against the same programs in Python."""

import pickle
import sys

import numpy as np
import pytest

import opframe as of
from opframe import ops
from opframe.graph.control import DEEPEST_NESTING

rng = np.random.default_rng(0)


def normal(*shape):
    return rng.standard_normal(shape)


def rnn():
    net = of.Net("rnn")
    xs, weights = net.input("xs", ("L", "N", 3), "float64"), net.param("W", normal(3, 3))
    start = ops.Expand(net.param("h0", normal(3)), shape=xs.shape[1:])

    def step(h, x):
        h = ops.Tanh(h @ weights + x)
        return h, h * 2

    for name, blob in zip(("last", "ys"), ops.Scan(step, start, xs)):
        net.output(name, blob)
    return net


def python_rnn(net, xs):
    h, ys = np.broadcast_to(net.params["h0"], xs.shape[1:]), np.empty(xs.shape)
    for t, x in enumerate(xs):
        h = np.tanh(h @ net.params["W"] + x)
        ys[t] = 2 * h
    return {"last": h, "ys": ys}


def assert_same(results, expected):
    assert results.keys() == expected.keys()
    for name, result in results.items():
        np.testing.assert_allclose(result, expected[name], 1e-10, strict=True)


def test_a_scan_runs_at_any_length_and_sees_a_new_param():
    net = rnn()
    run = of.compile(net)
    assert net.outputs["ys"].shape == ("L", "N", 3)
    assert net.infer_shapes({"xs": (7, 2, 3)})["ys"].shape == (7, 2, 3)
    for shape in [(5, 2, 3), (0, 2, 3), (1, 1, 3), (4, 0, 3), (9, 4, 3)]:
        net.params["W"], xs = normal(3, 3), normal(*shape)
        assert_same(run({"xs": xs}), python_rnn(net, xs))


def test_a_scan_is_saved_pickled_printed_and_drawn(tmp_path):
    net, xs, path = rnn(), normal(4, 2, 3), tmp_path / "rnn.safetensors"
    net.output("dW", of.grad(ops.ReduceSum(net.outputs["ys"]), net.blobs["W"]))
    net.save(path)
    for again in (of.load(path), pickle.loads(pickle.dumps(net)), net.extract(list(net.outputs))):
        assert_same(of.compile(again)({"xs": xs}), of.compile(net)({"xs": xs}))
    assert "\n  body:" in str(net) and "\n    Tanh " in str(net)
    assert "subgraph cluster" in net.to_dot() and "Tanh" in net.to_dot()


@pytest.mark.parametrize("reverse", [False, True])
def test_the_first_and_second_gradients_of_a_scan(reverse):
    def scanned(xs, start, weights):
        doubled = weights * 2  # a captured blob that is computed from another

        def step(state, x):
            h, number = state
            h = ops.Tanh(h * doubled + x * weights)
            return (h, number + 1), h * ops.Cast(number, to="float64")

        (last, _), ys = ops.Scan(step, (start, 1), xs, reverse=reverse)
        return ys * last

    def slopes(*inputs):
        return of.grad(ops.ReduceSum(scanned(*inputs)), inputs)

    for function in (scanned, slopes):
        assert of.gradcheck(function, normal(3, 2), normal(2), normal(2)).elements == 10


@pytest.mark.parametrize("sign", [1, -1])
def test_the_gradient_of_an_if_comes_from_the_branch_that_ran(sign):
    def chosen(x, y):
        return ops.If(ops.ReduceSum(x) > 0, lambda: ops.Sqrt(x) * y, lambda: x * x)

    assert of.gradcheck(chosen, sign * rng.uniform(1, 2, 3), normal(3)).elements == 6


def test_only_the_chosen_branch_runs_and_sizes_that_differ_get_a_name():
    net = of.Net()
    x, place = net.input("x", ("N",)), net.input("place", (2,), "int64")
    y = ops.If(ops.ReduceMax(place) < x.shape[0], lambda: ops.Gather(x, place), lambda: x)
    net.output("y", ops.Concat(y, y, axis=0))
    run, values = of.compile(net), np.float32([5, 6, 7])
    assert str(y.shape[0]).isidentifier() and y.shape != x.shape
    assert run({"x": values, "place": [2, 0]})["y"].tolist() == [7, 5, 7, 5]
    assert run({"x": values, "place": [9, 0]})["y"].tolist() == [5, 6, 7, 5, 6, 7]


def test_a_loop_stops_on_its_condition_or_its_count():
    net = of.Net()
    start, most = net.input("start", (), "int64"), net.input("most", (), "int64")

    def collatz(i, n):
        return ops.If(n / 2 * 2 == n, lambda: n / 2, lambda: 3 * n + 1), (n, i)

    last, stacked = ops.Loop(collatz, start, count=most, condition=lambda n: n != 1)
    for name, blob in zip(("last", "path", "numbers"), (last, *stacked)):
        net.output(name, blob)
    run = of.compile(net)
    assert [y.tolist() for y in run({"start": 6, "most": 3}).values()] == [5, [6, 3, 10], [0, 1, 2]]
    assert run({"start": 6, "most": 99})["path"].tolist() == [6, 3, 10, 5, 16, 8, 4, 2]
    assert run({"start": 1, "most": 99})["path"].shape == run({"start": 6, "most": -1})["path"].shape == (0,)


def test_a_state_may_grow_but_then_has_no_gradient():
    net = of.Net()
    x = net.input("x", (1,))
    grown, _ = ops.Loop(
        lambda i, s: (ops.Concat(s, s + s.shape[0], axis=0), None), x, count=net.input("count", (), "int64")
    )
    net.output("y", grown)
    assert of.compile(net)({"x": [0], "count": 2})["y"].tolist() == [0, 1, 2, 3]
    with pytest.raises(of.GradientError, match="state changes its shape"):
        of.grad(ops.ReduceSum(grown), x)


def test_a_counted_loop_has_a_gradient_and_one_with_a_condition_says_why_not():
    net = of.Net()
    x, count = net.input("x", ()), net.input("count", (), "int64")
    power, _ = ops.Loop(lambda i, p: (p * x, None), np.float32(1), count=count)
    net.output("slope", of.grad(power, x))
    assert [of.compile(net)({"x": 2, "count": n})["slope"] for n in (0, 1, 4)] == [0, 1, 32]
    with pytest.raises(of.GradientError, match="a Loop with a condition has no gradient"):
        of.grad(ops.Loop(lambda i, p: (p * x, None), x, condition=lambda p: p < 100)[0], x)


def test_training_through_a_scan_updates_its_weights():
    net, xs = rnn(), normal(6, 2, 3)
    of.optim.sgd(net.output("loss", ops.ReduceMean(net.outputs["ys"] ** 2)), lr=0.05)
    run = of.compile(net)
    losses = [run({"xs": xs})["loss"] for _ in range(20)]
    assert losses[-1] < losses[0]
    expected = python_rnn(net, xs)["ys"]
    np.testing.assert_allclose(run({"xs": xs})["ys"], expected, 1e-10)


def test_inference_forms_reach_into_bodies():
    net = of.Net()
    xs, key = net.input("xs", (2, 50)), net.input("key", (), "int64")
    net.output("ys", ops.Scan(lambda _, x: (None, ops.Dropout(x, key, ratio=0.5)), None, xs)[1])
    feeds = {"xs": np.ones((2, 50), "float32"), "key": 0}
    assert of.compile(net)(feeds)["ys"].min() == 0
    assert (of.compile(net.for_inference())(feeds)["ys"] == 1).all()


@pytest.mark.parametrize(
    "build, message",
    [
        (lambda x: ops.If(x > 0, lambda: x, lambda: x), r"condition must be one bool, but is bool\[3\]"),
        (lambda x: ops.If(ops.ReduceSum(x) > 0, lambda: x, lambda: x > 0), "same dtypes and ranks"),
        (lambda x: ops.If(ops.ReduceSum(x) > 0, x, x), "takes functions"),
        (lambda x: ops.Scan(lambda s, e: s, x, x), "must give a pair"),
        (lambda x: ops.Scan(lambda s, e: (s > 0, e), x, x), "keep its dtype and rank"),
        (lambda x: ops.Scan(lambda s, e: (s, e), x, (x, ops.Concat(x, x, axis=0))), "sequences of the length 3"),
        (lambda x: ops.Scan(lambda s, e: (ops.Dropout(s), None), x, x), "give a random op its key"),
        (lambda x: ops.Loop(lambda i, s: (s, None), x), "a count, a condition or both"),
        (lambda x: ops.Loop(lambda i, s: (s, None), np.ones(2), count=2), "on arrays, use Python's"),
    ],
)
def test_a_refused_call_says_why_and_leaves_the_net_as_it_was(build, message):
    net = of.Net()
    with pytest.raises(of.Error, match=message):
        build(net.input("x", (3,)))
    assert not net.params and all(op.type in ("Less", "ReduceSum", "Concat") for op in net.ops)


def test_a_size_that_does_not_fit_inside_a_body_names_its_line_and_changes_nothing():
    net = of.Net()
    xs, steps = net.input("xs", (2, "N")), net.param("steps", 0)
    net.output("ys", ops.Scan(lambda _, x: (None, ops.Reshape(x, shape=(2, -1))), None, xs)[1])
    net.update(steps, steps + 1)
    with pytest.raises(of.ShapeError, match=r"(?s)Reshape.*\[5\].*test_control_flow.py"):
        of.compile(net)({"xs": np.ones((2, 5), "float32")})
    assert net.params["steps"] == 0


def test_a_blob_of_a_body_cannot_be_used_outside_it():
    x, inner = of.Net().input("x", ()), []
    ops.If(x > 0, lambda: inner.append(x * 2) or x, lambda: x)
    with pytest.raises(of.GraphError, match="made inside a body"):
        inner[0] + 1


@pytest.mark.parametrize("reverse", [False, True])
def test_states_that_swap_places_at_odd_and_even_lengths(reverse):
    net = of.Net()
    xs, start = net.input("xs", ("L", 3)), np.zeros(3, "float32")
    (a, b), ys = ops.Scan(
        lambda state, x: ((state[1] + x, -state[0]), state[0] * x), (start, start + 1), xs, reverse=reverse
    )
    for name, blob in {"a": a, "b": b, "ys": ys}.items():
        net.output(name, blob)
    run = of.compile(net)
    for length in (4, 5, 1, 0, 2, 3):
        xs = np.arange(3 * length, dtype="float32").reshape(length, 3)
        a, b, ys = start, start + 1, np.empty_like(xs)
        for k in range(length)[:: -1 if reverse else 1]:
            a, b, ys[k] = b + xs[k], -a, a * xs[k]
        np.testing.assert_equal(run({"xs": xs}), {"a": a, "b": b, "ys": ys})


def test_bodies_nest_to_the_limit_and_no_further(tmp_path):
    net = of.Net()
    x, flag = net.input("x", ("N",)), net.input("flag", (), "bool")

    def nested(levels):
        return ops.If(flag, lambda: nested(levels - 1), lambda: x) if levels else -x

    with pytest.raises(of.GraphError, match=f"past the limit of {DEEPEST_NESTING} levels"):
        nested(DEEPEST_NESTING + 1)
    assert not net.ops and DEEPEST_NESTING == 24  # as the docs say
    y = net.output("y", nested(DEEPEST_NESTING))
    net.output("dx", of.grad(y, x, seed=x))
    net.save(path := tmp_path / "deep.safetensors")
    loaded = of.load(path)
    assert str(loaded) == str(net) and loaded.to_dot() == net.to_dot()
    results = of.compile(loaded.for_inference())({"x": [1, 2], "flag": True})
    assert results["y"].tolist() == results["dx"].tolist() == [-1, -2]


def test_a_gradient_that_is_taken_inside_a_body_is_saved_with_it():
    net = of.Net()
    xs, w = net.input("xs", (3,)), net.param("w", np.float32(2))
    net.output("slopes", ops.Scan(lambda _, x: (None, of.grad(x * w * w, w)), None, xs)[1])
    assert of.compile(pickle.loads(pickle.dumps(net)))({"xs": [1, 2, 3]})["slopes"].tolist() == [4, 8, 12]


def test_the_gradient_of_each_if_walks_only_its_own_ops(monkeypatch):
    walked, module = [], sys.modules["opframe.grad.backward"]
    needed_ops = module.needed_ops
    monkeypatch.setattr(module, "needed_ops", lambda ops, blobs: walked.append(len(ops)) or needed_ops(ops, blobs))
    net = of.Net()
    y, flag = (x := net.input("x", ())), net.input("flag", (), "bool")
    for _ in range(50):
        y = ops.If(flag, lambda y=y: y * y, lambda y=y: -y)
    of.grad(y, x)
    assert sum(walked) < 20 * 50
