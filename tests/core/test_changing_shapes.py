"""A net is optimised once for its symbolic sizes, and must then be right at all of them."""

import itertools

import numpy as np
import pytest
from declaring import declared

import opframe as of
from opframe import ops
from opframe.compiler import function
from opframe_kernels.cpu.native import cache


@pytest.fixture
def optimisations(monkeypatch):
    """The nets that the passes have run on."""
    seen, optimize = [], function.optimize
    monkeypatch.setattr(function, "optimize", lambda net, *rest: optimize(seen.append(net) or net, *rest))
    return seen


def attention(x, weights):
    heads = ops.Transpose(ops.Reshape(x @ weights, shape=(0, 0, 2, 8)), axes=(0, 2, 1, 3))
    mixed = ops.Softmax(heads @ ops.Transpose(heads, axes=(0, 1, 3, 2)) / 4, axis=-1) @ heads
    y = ops.Reshape(ops.Transpose(mixed, axes=(0, 2, 1, 3)), shape=(0, 0, 16)) + x
    return y - ops.ReduceMean(y, axes=1)


def test_new_lengths_need_no_passes_and_no_code_and_memory_stays_bounded(rng, optimisations):
    net, weights = of.Net(), rng.standard_normal((16, 16), "float32")
    net.output("y", attention(net.input("x", ("N", "L", 16)), net.param("W", weights)))
    run, inputs = of.compile(net), [rng.standard_normal((2, n, 16), "float32") for n in (20, *range(2, 90))]
    run({"x": inputs[0]})
    loaded, results = len(cache._addresses), [run({"x": x})["y"] for x in inputs]
    assert len(optimisations) == 1 and len(cache._addresses) == loaded
    assert len(run._by_signature) == function.MOST_PLANS
    for x, y in [*zip(inputs, results)][::8]:
        np.testing.assert_allclose(y, attention(x, weights), atol=1e-3)


def test_the_last_row_of_a_growing_cache_needs_no_passes(optimisations):
    net = of.Net()
    cache = net.input("cache", ("total", 3))
    net.output("y", ops.Slice(ops.CumSum(cache, axis=0), starts=-1, ends=2**62, axes=0) + cache)
    run = of.compile(net)
    for total in (5, 6, 40, 9, 2, 1, 0):
        np.testing.assert_array_equal(
            run({"cache": np.ones((total, 3), "float32")})["y"], np.full((total, 3), total + 1)
        )
        assert len(optimisations) == 1 or total <= 2


def test_a_cache_grows_by_concatenation():
    net = of.Net()
    net.output("y", ops.Concat(net.input("past", ("N", 2, "P", 9)), net.input("new", ("N", 2, "L", 9)), axis=2))
    run, cache = of.compile(net), np.zeros((3, 2, 0, 9), "float32")
    for length in (2, 2, 3, 3, 2, 1, 1, 1, 8000, 2):
        new = np.arange(54 * length, dtype="float32").reshape(3, 2, length, 9)
        expected, cache = np.concatenate([cache, new], 2), run({"past": cache, "new": new})["y"]
        np.testing.assert_array_equal(cache, expected, strict=True)


@pytest.mark.parametrize("step", [10**30, -(10**30)])
def test_a_huge_step_on_a_symbolic_size(step):
    net, x = of.Net(), np.arange(200, dtype="float32").reshape(5, 40)
    net.output("y", net.input("x", ("N", 40))[::step])
    np.testing.assert_array_equal(of.compile(net)({"x": x})["y"], x[::step])


def test_sizes_of_0_and_1_broadcast_as_they_do_in_numpy():
    net = of.Net()
    a, b = net.input("a", ("N", "C"), "float64"), net.input("b", ("M", "C"), "float64")
    for name, gradient in zip("ab", of.grad(ops.ReduceSum(ops.Relu(a * b)), [a, b])):
        net.output(name, gradient)
    run = of.compile(net)
    for n, m, c in [(3, 3, 2), (1, 3, 2), (3, 1, 1), (0, 1, 2), (4, 4, 0), (1, 1, 1), (5, 5, 3)]:
        results, rows = run({"a": np.full((n, c), 2.0), "b": np.full((m, c), 3.0)}), np.broadcast_shapes(n, m)[0]
        np.testing.assert_array_equal(results["a"], np.full((n, c), 3.0 * (rows if n == 1 else 1)), strict=True)
        np.testing.assert_array_equal(results["b"], np.full((m, c), 2.0 * (rows if m == 1 else 1)), strict=True)
    with pytest.raises(of.ShapeError, match=r"(?s)Mul.*\[2, 2\].*\[3, 2\].*test_changing_shapes.py"):
        run({"a": np.ones((2, 2)), "b": np.ones((3, 2))})


def test_a_plugin_sees_plain_integers():
    seen = []
    with declared('Twice: {inputs: {X: "float32[N]"}, outputs: {Y: "float32[N]"}}'):
        of.composition("Twice")(lambda X: seen.append(X.shape) or X + X)
        net = of.Net()
        net.output("y", ops.Twice(net.input("x", ("L",))))
        run = of.compile(net)
        assert [run({"x": np.ones(n, "float32")})["y"].sum() for n in (3, 4)] == [6, 8]
        of.planner("Twice")(lambda call: seen.append(call.inputs[0].shape) or (lambda X, Y: np.add(X, X, Y)))
        assert [run({"x": np.ones(n, "float32")})["y"].sum() for n in (5, 6)] == [10, 12]
    assert seen == [(3,), (4,), (5,), (6,)]


FORMS = ["asymmetric", "align_corners", "half_pixel", "pytorch_half_pixel"]
MODES = [("linear", "floor"), *(("nearest", r) for r in ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil"))]


@pytest.mark.parametrize(("form", "mode"), [*itertools.product(FORMS, MODES[:2]), *zip(FORMS, MODES[2:])])
def test_resize_and_its_gradient_serve_every_size(rng, optimisations, form, mode):
    attrs = {"coordinate_transformation_mode": form, "mode": mode[0], "nearest_mode": mode[1]}
    net = of.Net()
    x = net.input("x", (1, 2, "H", "W"), "float64")
    y = net.output("y", ops.Resize(x, scales=(2, 0.7), **attrs))
    net.output("z", ops.Resize(x, sizes=(x.shape[3], 1), **attrs))
    net.output("dx", of.grad(y, x, seed=y))
    run, images = of.compile(net), [rng.standard_normal((1, 2, *size)) for size in [(4, 10), (7, 3), (6, 6)]]
    results = [run({"x": image}) for image in images]
    assert len(optimisations) == 1
    for image, found in zip(images, results):
        np.testing.assert_allclose(found["y"], y := ops.Resize(image, scales=(2, 0.7), **attrs), atol=1e-12)
        np.testing.assert_allclose(found["z"], ops.Resize(image, sizes=(image.shape[3], 1), **attrs), atol=1e-12)
        np.testing.assert_allclose(found["dx"], ops.ResizeGradient(y, image, scales=(2, 0.7), **attrs), atol=1e-12)


def test_a_step_on_a_numpy_reference_says_so():
    with declared('Twice: {inputs: {X: "float32[N]"}, outputs: {Y: "float32[N]"}}'):
        of.reference("Twice")(lambda X: X + X)
        net = of.Net()
        net.output("y", ops.Relu(ops.Twice(net.input("x", (3,)))))
        assert [("Twice" in line) for line in str(of.compile(net)).splitlines() if "NumPy reference" in line] == [True]
