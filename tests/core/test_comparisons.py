"""`==` and `!=` on blobs compute, while containers still find a blob by identity."""

import pickle

import numpy as np
import pytest

import opframe as of
from opframe import ops

X = np.array([0, 1, np.nan, -0.0], np.float32)


@pytest.mark.parametrize("other", [0, 1.0, np.nan, np.float32(1), [0, 2, 0, 0], X[::-1]], ids=str)
def test_equality_computes_as_numpy_does(other):
    net = of.Net()
    x = net.input("x", ("N",))
    comparisons = [lambda x: x == other, lambda x: other == x, lambda x: x != other, lambda x: other != x]
    comparisons += [lambda x: x != x, lambda x: (x == other) == (x == x)]
    for index, compare in enumerate(comparisons):
        net.output(str(index), compare(x))
    results = of.compile(pickle.loads(pickle.dumps(net)))({"x": X})
    assert [y.tolist() for y in results.values()] == [compare(X).tolist() for compare in comparisons]


def test_a_comparison_is_a_blob_like_any_other():
    net = of.Net()
    x = net.input("x", ("N",))
    is_zero = x == 0
    y = net.output("y", ops.Where(is_zero, 9.0, x) + ops.Where(is_zero, 1.0, x))
    net.output("dx", of.grad(y, [x], seed=x + 1)[0])
    assert [op.type for op in net.ops].count("Equal") == 1 and net.blobs[is_zero.name] is is_zero
    results = of.compile(net)({"x": [0, 2]}, fetch=[is_zero, x == x.shape[0]])
    assert [value.tolist() for value in results.values()] == [[10, 4], [0, 6], [True, False], [False, True]]
    with pytest.raises(of.GraphError, match="no value"):
        bool(is_zero)


def test_containers_find_a_blob_and_append_nothing():
    net = of.Net()
    x, y, foreign = net.input("x", (2,)), net.input("y", (3,), "int8"), of.Net().input("x", (2,))
    mixed = [None, "x", 0.5, (1, 2), np.ones(7), foreign, y, x]
    assert x in mixed and mixed.index(x) == 7 and mixed.count(y) == 1 and x not in mixed[:-1]
    assert (x, y) == (x, y) != (y, x) and None not in (x, y) and 0 not in [x]
    assert {x: 1, y: 2, (x, y): 3}[x, y] == 3 and len({x, y, x, foreign}) == 3
    assert x == x and x != y and not x == y and "==" in repr(x == y)  # noqa: SIM201
    assert not net.ops and list(net.blobs) == ["x", "y"]


def test_a_comparison_outlives_the_body_or_the_refused_call_that_first_uses_it():
    net = of.Net()
    x = net.input("x", ("N",))
    is_zero, is_other = x == 0, x != 0
    with pytest.raises(of.ShapeError, match="must be one bool"):
        ops.If(is_zero, lambda: x, lambda: x)
    net.output("y", ops.If(x.sum() > 0, lambda: ops.Where(is_zero, 9.0, x), lambda: ops.Where(is_zero, 7.0, x)))
    net.output("stacked", ops.Scan(lambda _, row: (None, is_other), None, x)[1])
    net.output("is_zero", is_zero)
    results = of.compile(pickle.loads(pickle.dumps(net)))({"x": [0, -2]})
    assert [y.tolist() for y in results.values()] == [[7, -2], [[False, True]] * 2, [True, False]]


def test_a_comparison_that_does_not_fit_is_refused_where_it_is_used():
    net = of.Net()
    with pytest.raises(of.ShapeError, match="Equal"):
        net.output("y", net.input("a", (2,)) != net.input("b", (3,)))
    assert not net.ops and not net.outputs
