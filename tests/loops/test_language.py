"""Each spelling of an indexed rule, with a value that was worked out by hand."""

import math

import numpy as np
import pytest
from loops.defining import defined, gradients, in_a_net

import opframe as of
from opframe import ops
from opframe.runtime.reference import run_interpreter
from opframe.schema import catalog
from opframe.schema.inference import infer

nan, inf = math.nan, math.inf
X4, IDS = np.float32([1, 4, 4, -2]), np.int64([2, 0, 2, 3])
X23 = np.float32([[1, 2, 3], [6, 5, 4]])


def assert_gives(rule, arrays, expected, attrs=None, **declaration):
    """From the kernel and from the interpreter."""
    with defined(rule, **declaration) as op:
        schema = catalog.get("Rule")
        typed = infer(schema, [x if x is None else of.TensorType(x.shape, x.dtype) for x in arrays], attrs or {})
        for found in (op(*arrays, **attrs or {}), *run_interpreter(schema, typed, arrays)):
            assert found.shape == np.shape(expected)
            np.testing.assert_allclose(found, expected, 1e-6)


def along(element):
    """The rule whose result at `i` is `element(X, ids, i)`."""

    def rule(X, ids):
        (i,) = of.indices(X.shape[0])
        return element(X, ids, i).tensor(i)

    return rule


def with_options_of_ufuncs(X, ids, i):
    quotient = np.zeros_like(X[i])
    np.divide(X[i], ids[i], out=quotient, where=ids[i] != 0)
    return quotient + np.multiply(i.astype("int8"), 100, dtype=np.int64)


def with_an_alias(X, ids, i):
    total = first = X[i]
    total += 1
    return total * first


ELEMENTS = {
    "an index is a value": (lambda X, ids, i: i, [0, 1, 2, 3]),
    "a number as a place": (lambda X, ids, i: X[0] + X[np.int64(3)], [-1] * 4),
    "a size in a place": (lambda X, ids, i: X[X.shape[0] - 1 - i], [-2, 4, 4, 1]),
    "data as a place": (lambda X, ids, i: X[ids[i]], [4, 1, 4, -2]),
    "a narrow place": (lambda X, ids, i: X[ids[i].astype(np.uint8)], [4, 1, 4, -2]),
    "a place that wraps": (lambda X, ids, i: X[(i - 1) % X.shape[0]], [-2, 1, 4, 4]),
    "a place that is clipped": (lambda X, ids, i: X[np.clip(2 * i - 1, 0, X.shape[0] - 1)], [1, 4, -2, -2]),
    "a place that cancels": (lambda X, ids, i: X.padded()[i - i], [1] * 4),
    "padding": (lambda X, ids, i: X.padded()[i - 1], [0, 1, 4, 4]),
    "padding by a number": (lambda X, ids, i: X.padded(value=-inf)[2 * i], [1, 4, -inf, -inf]),
    "padding by a value": (lambda X, ids, i: X.padded(X[i])[i + 2], [4, -2, 4, -2]),
    "a place from 1e30": (lambda X, ids, i: X.padded(7)[(X[i] * 1e30).astype(int)], [7] * 4),
    "a place from NaN": (lambda X, ids, i: X.padded(7)[(X[i] * nan).astype("int64") - 1], [7] * 4),
    "a padded mask": (lambda X, ids, i: ~(X[i] > 1).tensor(i).padded()[i + 1], [0, 0, 1, 1]),
    "floor division": (lambda X, ids, i: (i - 2) // 2 * 10 + (i - 2) % 3, [-9, -8, 0, 1]),
    "comparisons": (lambda X, ids, i: (ids[i] == 2) * 10 + (X[i] != 4), [11, 0, 10, 1]),
    "truncation": (lambda X, ids, i: (X[i] / 3).astype(int), [0, 1, 1, 0]),
    "division of integers": (lambda X, ids, i: i / 2, [0, 0.5, 1, 1.5]),
    "a number past a narrow dtype": (lambda X, ids, i: (i.astype("uint8") < 257) * (i.astype("uint8") > -1), [1] * 4),
    "a root of a size": (lambda X, ids, i: X[i] / np.sqrt(X.shape[0]), [0.5, 2, 2, -1]),
    "a power of a size": (lambda X, ids, i: X[i] * X.shape[0] ** -0.5, [0.5, 2, 2, -1]),
    "one over a size": (lambda X, ids, i: 1 / X.shape[0] + i, [0.25, 1.25, 2.25, 3.25]),
    "a number to an index": (lambda X, ids, i: 16 ** (-i / X.shape[0]) + 2**i, [2, 2.5, 4.25, 8.125]),
    "NumPy's numbers": (lambda X, ids, i: np.float32(2) * X[i] + np.float64(1) - np.int32(1), [2, 8, 8, -4]),
    "a pointwise op": (lambda X, ids, i: ops.Sigmoid(X[i] - X[i]) + ops.Relu(X[i]), [1.5, 4.5, 4.5, 0.5]),
    "a pointwise op's attribute": (lambda X, ids, i: ops.LeakyRelu(X[i], alpha=0.5), [1, 4, 4, -1]),
    "a pointwise op on a number": (lambda X, ids, i: ops.Add(X[i], 1), [2, 5, 5, -1]),
    "Python's functions": (lambda X, ids, i: sum(abs(X[k]) for k in range(4)) + round(X[i] / 3), [11, 12, 12, 10]),
    "rounding to decimals": (lambda X, ids, i: round(X[i] / 3, 1), [0.3, 1.3, 1.3, -0.7]),
    "an integer past 64 bits": (lambda X, ids, i: X[i] * 10**30, [1e30, 4e30, 4e30, -2e30]),
    "out, where and dtype": (with_options_of_ufuncs, [0.5, 100, 202, 300 - 2 / 3]),
    "+= changes no alias": (with_an_alias, [2, 20, 20, 2]),
    "sum": (lambda X, ids, i: X[i] - X[i].sum(i), [-6, -3, -3, -9]),
    "sum of what does not vary": (lambda X, ids, i: X[0].sum(i), [4] * 4),
    "sum of conditions": (lambda X, ids, i: (X[i] > 1).sum(i), [2] * 4),
    "mean": (lambda X, ids, i: X[i].mean(i) + ids[i].mean(i), [3.5] * 4),
    "max and min": (lambda X, ids, i: X[i].max(i) * 10 + X[i].min(i), [38] * 4),
    "max of NaN": (lambda X, ids, i: np.sqrt(X[i]).max(i), [nan] * 4),
    "prod": (lambda X, ids, i: X[i].prod(i), [-32] * 4),
    "the first of the largest": (lambda X, ids, i: X[i].argmax(i) * 10 + X[i].argmin(i), [13] * 4),
    "argmax as a place": (lambda X, ids, i: ids[X[i].argmax(i)] + i, [0, 1, 2, 3]),
    "argmax of NaN": (lambda X, ids, i: np.sqrt(X[i]).argmax(i), [3] * 4),
    "a tensor read again": (lambda X, ids, i: (2 * X[i]).tensor(i).padded(9)[i + 1], [8, 8, -4, 9]),
    "scatter": (lambda X, ids, i: of.scatter(X[i], (ids[i],), X.shape)[i], [4, 0, 5, -2]),
    "scatter at a list": (lambda X, ids, i: of.scatter(X[i], [ids[i]], [4], "max")[i], [4, 0, 4, -2]),
    "scatter at one value": (lambda X, ids, i: of.scatter(X[i], ids[i], 4, combine="min")[i], [4, 0, 1, -2]),
    "scatter of a number": (lambda X, ids, i: of.scatter(1, ids[i], 4)[i], [1, 0, 2, 1]),
    "scatter at a number": (lambda X, ids, i: of.scatter(X[i], 1, 4)[i], [0, 7, 0, 0]),
    "scatter that drops": (lambda X, ids, i: of.scatter(X[i], ids[i] - 1, 2, drop=True).padded()[i], [0, 5, 0, 0]),
    "scatter of -inf": (lambda X, ids, i: of.scatter(-inf, ids[i], 4, "max")[i], [-inf, 0, -inf, -inf]),
    "scan": (lambda X, ids, i: of.scan(lambda h: h + X[i], i), [1, 5, 9, 7]),
    "scan from a start": (lambda X, ids, i: of.scan(lambda h: h * X[i], i, initial=0.5), [0.5, 2, 8, -16]),
    "scan in reverse": (lambda X, ids, i: of.scan(lambda h: h + X[i], i, X[0], reverse=True), [8, 7, 3, -1]),
    "scan of a tuple": (lambda X, ids, i: of.scan(lambda h: (h[1], h[0] + h[1]), i, (0, 1))[1], [1, 2, 3, 5]),
    "scan of places": (lambda X, ids, i: X[of.scan(lambda h: ids[h], i, 1)], [1, 4, 4, 4]),
}


@pytest.mark.parametrize("name", ELEMENTS)
def test_an_element(name):
    element, expected = ELEMENTS[name]
    assert_gives(along(element), [X4, IDS], expected)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_nothing_widens_the_rules_own_float(dtype):
    def rule(X, ids):
        (i,), (size,) = of.indices(*X.shape), X.shape
        mixed = [X[i] + ids[i], X[i] * np.float64(2), X[i] * np.sqrt(2), i / 2, i * 0.5, np.sqrt(size), np.exp(i)]
        mixed += [size**-0.5, ids[i].mean(i), np.where(i > 0, 1.0, 0), ops.Sigmoid(X[i]), X.padded(-inf)[i + 1]]
        assert [value.dtype for value in mixed] == [dtype] * len(mixed)
        assert (i.dtype, (i // 2).dtype, X[i].argmax(i).dtype, (i == 0).dtype) == (np.int64,) * 3 + (bool,)
        assert X[i].astype("float64").dtype == np.float64
        return X

    assert_gives(rule, [X4.astype(dtype), IDS], X4)


def test_axes_are_ordered_and_flattened():
    def rule(X):
        i, j, k = of.indices(*X.shape, 2)
        return (X[i, j] * (k + 1)).tensor(k, (j, i))

    assert_gives(rule, [X23], [[1, 6, 2, 5, 3, 4], [2, 12, 4, 10, 6, 8]])


def test_a_result_may_have_no_axis():
    assert_gives(lambda X: X[(i := of.indices(*X.shape))].sum(*i).tensor(), [X23], 21)


def test_a_scatter_runs_over_the_indices_of_its_value_and_of_its_place():
    def rule(X):
        i, j, k = of.indices(*X.shape, 2)
        return of.scatter(X[i, j], j + k, X.shape[1] + 1)

    assert_gives(rule, [X23], [7, 14, 14, 7])


def test_a_step_may_reduce_its_state_over_a_short_fixed_axis():
    def rule(X):
        t, s = of.indices(*X.shape)
        return of.scan(lambda h: h.sum(s) + X[t, s], t, 1).tensor(t, s)

    assert_gives(rule, [X23], [[4, 5, 6], [21, 20, 19]], inputs="{X: 'T[L, 3]'}")


def test_an_absent_input_is_none():
    def rule(X, bias):
        (i,) = of.indices(*X.shape)
        return (X[i] if bias is None else X[i] + bias[i]).tensor(i)

    inputs = "{X: 'T[N]', bias: {type: 'T[N]', optional: true}}"
    assert_gives(rule, [X4, None], X4, inputs=inputs)
    assert_gives(rule, [X4, X4], 2 * X4, inputs=inputs)
    with defined(rule, inputs) as op:
        assert gradients(op, X4)[0].tolist() == [1] * 4


def test_variadic_inputs():
    def rule(*parts):
        (i,) = of.indices(sum(part.shape[0] for part in parts))
        starts = [sum(part.shape[0] for part in parts[:k]) for k in range(len(parts))]
        return sum(part.padded()[i - start] for part, start in zip(parts, starts)).tensor(i)

    inputs, arrays = "{parts: {type: T, variadic: true}}", [X4[:1], X4, X4[2:]]
    assert_gives(rule, arrays, [1, 1, 4, 4, -2, 4, -2], inputs=inputs)
    with defined(rule, inputs) as op:
        found = gradients(op, *arrays, seed=np.arange(7, dtype=np.float32))
        assert [g.tolist() for g in found] == [[0], [1, 2, 3, 4], [5, 6]]


def test_several_outputs_have_their_own_shapes_and_dtypes():
    def rule(X):
        i, j = of.indices(*X.shape)
        return X[i, j].max(j).tensor(i), X[i, j].argmin(i).tensor(j), (X[i, j] > 3).tensor(j, i)

    with defined(rule, outputs="{Y: T, at: int32, large: bool}") as op:
        y, at, large = op(X23)
        assert (y.tolist(), at.tolist(), large.tolist()) == ([3, 6], [0, 0, 0], [[False, True]] * 3)
        assert (y.dtype, at.dtype, large.dtype) == (np.float32, np.int32, bool)
        assert gradients(lambda x: op(x)[0], X23)[0].tolist() == [[0, 0, 1], [1, 0, 0]]


@pytest.mark.parametrize("order", ["NCHW", "NHWC"])
def test_a_rule_sees_channels_first_and_its_window(order):
    def rule(X, *, window):
        n, c, x, k = of.indices(*X.shape[:2], *window.output, *window.kernel)
        return ((c + 1) * X.padded()[n, c, x * window.stride[0] + k - window.pad_begin[0]]).sum(k).tensor(n, c, x)

    more = "ordered: [X, Y], window: {input: S, kernel: K, output: O}"
    x, expected = X23[None], np.float32([[[1, 5], [12, 18]]])
    if order == "NHWC":
        x, expected = x.transpose(0, 2, 1), expected.transpose(0, 2, 1)
    attrs = {"kernel": 2, "stride": 2, "pad": 1, "order": order}
    assert_gives(rule, [x], expected, attrs, inputs="{X: 'T[N, C, *S]'}", more=more)
    with defined(rule, "{X: 'T[N, C, *S]'}", "{Y: 'T[N, C, *O]'}", more) as op:
        assert in_a_net(op, x, **attrs).tolist() == expected.tolist()
        assert sorted(gradients(op, x, **attrs)[0].flat) == [1, 1, 1, 2, 2, 2]


def test_a_net_gets_symbolic_shapes_from_the_rule():
    def rule(X, *, count):
        i, j, k = of.indices((X.shape[0] + 1) // 2, X.shape[1] - 1, count)
        return (X[2 * i, j + 1] + k).tensor(i, (j, k))

    with defined(rule, more="attrs: {count: size}") as op:
        x = of.Net().input("x", ("H", "W"))
        assert op(x, count=x.shape[0]).shape == (of.Size("(H + 1) // 2"), of.Size("(W - 1) * H"))
        assert in_a_net(lambda x: op(x, count=x.shape[0]), X23).tolist() == [[2, 3, 3, 4]]


def test_a_place_that_nothing_wins_keeps_second_gradients_finite():
    def element(X, ids, i):
        return of.scatter(X[i] * X[i] * X[i], ids[i], 3, "max", drop=True).padded()[i]

    with defined(along(element)) as op:

        def first(x, ids):
            return of.grad(ops.ReduceSum(op(x, ids), keepdims=False), [x])[0]

        assert gradients(first, X4, IDS)[0].tolist() == [0, 24, 24, 0]


GRADIENTS = {
    "ties of max share": (lambda X, ids, i: X[i].max(i), [0, 2, 2, 0]),
    "ties of min share": (lambda X, ids, i: (-X[i]).min(i), [0, -2, -2, 0]),
    "ties of a scatter share": (lambda X, ids, i: of.scatter(X[i], 0, 4, "max")[i], [0, 0.5, 0.5, 0]),
    "a product with a 0": (lambda X, ids, i: (X[i] - 1).prod(i) / 4, [-27, 0, 0, 0]),
    "a read scatters": (lambda X, ids, i: X[ids[i]] * i, [1, 0, 2, 3]),
    "a scatter reads": (lambda X, ids, i: of.scatter(X[i], ids[i], 3, drop=True).padded()[i] * i, [2, 0, 2, 0]),
    "a scan runs back": (lambda X, ids, i: of.scan(lambda h: 2 * h + X[i], i, X[3]), [15, 7, 3, 31]),
    "an unused branch": (lambda X, ids, i: np.where(X[i] > 1, np.log(X[i] - 1), 0), [0, 1 / 3, 1 / 3, 0]),
    "an input that is not read": (lambda X, ids, i: ids[i], [0] * 4),
}


@pytest.mark.parametrize("name", GRADIENTS)
def test_the_gradient_of_the_sum(name):
    element, expected = GRADIENTS[name]
    with defined(along(element)) as op:
        np.testing.assert_allclose(gradients(op, X4, IDS)[0], expected, 1e-6)


def test_inverting_an_integer_flips_its_bits():
    def rule(ids):
        (i,) = of.indices(*ids.shape)
        return (~ids[i]).tensor(i)

    assert_gives(rule, [IDS], [-3, -1, -3, -4], outputs="{Y: int64}")
