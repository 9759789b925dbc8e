"""Sizes that an op's data decide, and sizes that are the values of tensors."""

import numpy as np
import pytest
from declaring import declared

import opframe as of
from opframe import ops

POSITIVE = """
Positive:
  types: {T: float}
  inputs: {X: "T[R]"}
  outputs: {Y: "T[K]", keep: "int64[K]"}
  require: K <= R
  gradient: none
"""
VALUES = np.float32([3, -1, 4, -1, 5])


def reference(X):
    return X[X > 0], np.flatnonzero(X > 0)


def kernel(X, Y, keep):
    count = int((X > 0).sum())
    Y[:count], keep[:count] = reference(X)
    return count


@pytest.fixture(params=[(of.reference, reference), (of.kernel, kernel)], ids=["reference", "kernel"])
def positive(request):
    register, function = request.param
    with declared(POSITIVE):
        register("Positive")(function)
        yield


def test_an_eager_call_gives_the_true_size(positive):
    for values in (VALUES, VALUES[::-2], -abs(VALUES), VALUES[:0]):
        for result, expected in zip(ops.Positive(values), reference(values), strict=True):
            np.testing.assert_array_equal(result, expected, strict=True)
    with pytest.raises(of.ShapeError, match="takes no out="):
        ops.Positive(VALUES, out=(VALUES, VALUES))


def test_it_is_a_new_size_to_all_that_follows(positive, tmp_path):
    net = of.Net()
    x = net.input("x", ("N",))
    _, keep = ops.Positive(x, K="kept")
    _, again = ops.Positive(x - 3)
    assert keep.shape == ("kept",) and again.shape != keep.shape
    net.output("count", ops.Expand(net.param("one", np.int64(1)), shape=again.shape))  # which uses the size alone
    net.output("slope", of.grad(ops.ReduceMean(ops.Gather(x, keep) ** 2), x))
    net.save(tmp_path / "net.safetensors")
    for run in map(of.compile, (net, of.load(tmp_path / "net.safetensors"))):
        for values in (VALUES, VALUES[:2], np.tile(VALUES, 3)):
            results = run({"x": values})
            assert results["count"].shape == ((values > 3).sum(),)
            np.testing.assert_allclose(results["slope"], 2 * np.maximum(values, 0) / (values > 0).sum(), 1e-6)
    for taken in ("kept", "N", 3):
        with pytest.raises(of.ShapeError, match=r"new name|decides K itself"):
            ops.Positive(x, K=taken)
    with pytest.raises(of.ShapeError, match="which an op decides"):
        net.input("z", ("kept",))


@pytest.mark.parametrize("count", [None, -1, 6, 2.0, (1, 1)])
def test_a_kernel_must_return_a_size_within_the_bound(count):
    with declared(POSITIVE):
        of.kernel("Positive")(lambda X, Y, keep: count)
        with pytest.raises(of.SchemaError, match="must return K, from 0 to 5"):
            ops.Positive(VALUES)


def test_a_composition_may_decide_its_size_or_use_one_inside(positive):
    text = """
    Roots: {inputs: {X: "float32[R]"}, outputs: {Y: "float32[K]"}, require: K <= R}
    MeanRoot: {inputs: {X: "float32[R]"}, outputs: {Y: "float32[]"}}
    """
    with declared(text):
        of.composition("Roots")(lambda X: ops.Sqrt(ops.Gather(X, ops.Positive(X)[1])))
        of.composition("MeanRoot")(lambda X: ops.ReduceMean(ops.Roots(X), keepdims=False))
        np.testing.assert_allclose(ops.Roots(VALUES), np.sqrt([3, 4, 5]), 1e-6)
        np.testing.assert_allclose(ops.MeanRoot(VALUES[::-1]), np.sqrt([3, 4, 5]).mean(), 1e-6)
        net = of.Net()
        x = net.input("x", ("N",))
        net.output("slope", of.grad(ops.MeanRoot(x), x))
        np.testing.assert_allclose(of.compile(net)({"x": [4, -1, 1]})["slope"], [0.125, 0, 0.25], 1e-6)


def test_a_value_becomes_a_size():
    net = of.Net()
    x, shape = net.input("x", ("N",)), net.input("shape", (2,), "int64")
    net.output("y", ops.Reshape(x, shape=of.as_size(shape)))
    run = of.compile(net)
    for wanted in [(2, 3), (6, 1), (3, 2), (0, 7)]:
        values = np.arange(np.prod(wanted), dtype="float32")
        np.testing.assert_array_equal(run({"x": values, "shape": wanted})["y"], values.reshape(wanted), strict=True)
    with pytest.raises(of.ShapeError, match=r"(?s)Reshape.*\(4, 2\).*test_decided_sizes.py"):
        run({"x": VALUES, "shape": [4, 2]})
    with pytest.raises(of.ShapeError, match=r"(?s)-2.*test_decided_sizes.py"):
        run({"x": VALUES, "shape": [-2, 2]})


def test_the_caller_owns_each_result(positive):
    net = of.Net()
    x = net.input("x", ("N",))
    for name, blob in zip("abcd", [x, y := ops.Positive(x)[0], y, net.param("p", VALUES)]):
        net.output(name, blob)
    arrays = [VALUES, net.params["p"], *of.compile(net)({"x": VALUES}).values()]
    assert not any(np.shares_memory(a, b) for k, a in enumerate(arrays) for b in arrays[:k])


def test_an_op_cannot_decide_a_size_that_an_earlier_op_has_used():
    net = of.Net()
    x = net.input("x", ("N",))
    ops.Expand(x.sum(), shape=("kept",))
    with pytest.raises(of.ShapeError, match="needs a new name for the size that it decides, but is given kept"):
        ops.Compress(x, x > 0, K="kept")
