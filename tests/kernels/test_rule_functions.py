"""NumPy's functions in the rules of declared ops: their gradients, and rules with several outputs."""

import math

import numpy as np
import pytest
from declaring import declared

import opframe as of
from opframe import ops

UNARY = "Probe: {types: {T: float}, inputs: {X: T}, outputs: {Y: T}}"
BINARY = "Probe: {types: {T: float}, inputs: {A: T, B: T}, outputs: {Y: T}}"
POLAR = "Polar: {types: {T: float}, inputs: {X: T, Y: T}, outputs: {length: T, angle: T, is_left: bool}}"
PI = math.pi


def derivatives(x, orders):
    """Of the op Probe, from the first on."""
    net = of.Net()
    source = net.input("x", x.shape, x.dtype)
    blob = ops.Probe(source)
    for order in range(orders):
        (blob,) = of.grad([blob], [source], seed=[np.ones_like(x)])
        net.output(f"d{order}", blob)
    return list(of.compile(net)({"x": x}).values())


def slopes(a, b):
    net = of.Net()
    blobs = [net.input(name, x.shape, x.dtype) for name, x in (("a", a), ("b", b))]
    for name, blob in zip(("da", "db"), of.grad([ops.Probe(*blobs)], blobs, seed=[np.ones_like(a)])):
        net.output(name, blob)
    return [y.tolist() for y in of.compile(net)({"a": a, "b": b}).values()]


def cauchy(function, x, order, radius=0.05):
    """A derivative from the function's complex values on a circle, which loses few digits."""
    turns = np.exp(2j * PI * np.arange(32) / 32)
    return (function(x[:, None] + radius * turns) / turns**order).mean(1).real * math.factorial(order) / radius**order


AROUND_ZERO, POSITIVE = [-0.7, -1e-9, -0.0, 0.0, 0.31, 0.33, 0.8], [1.2, 2, 30]
SMOOTH = {
    **{f.__name__: (f, f, AROUND_ZERO) for f in (np.tan, np.arcsin, np.arccos, np.arctan, np.arctanh)},
    **{f.__name__: (f, f, AROUND_ZERO) for f in (np.exp2, np.sinc)},
    **{f.__name__: (f, f, [*AROUND_ZERO, -85, 79]) for f in (np.sinh, np.cosh, np.arcsinh)},
    **{f.__name__: (f, f, POSITIVE) for f in (np.arccosh, np.log2, np.log10)},
    "cbrt": (lambda x: np.cbrt(-x), lambda z: -(z ** (1 / 3)), POSITIVE),
    "hypot": (lambda x: np.hypot(x, x + 1), lambda z: np.sqrt(z * z + (z + 1) ** 2), AROUND_ZERO),
    "arctan2": (lambda x: np.arctan2(x + 2, x), lambda z: PI / 2 - np.arctan(z / (z + 2)), AROUND_ZERO),
    "logaddexp": (lambda x: np.logaddexp(x, -2 * x), lambda z: np.log(np.exp(z) + np.exp(-2 * z)), AROUND_ZERO),
    "logaddexp2": (lambda x: np.logaddexp2(x, -2 * x), lambda z: np.log2(2**z + 4**-z), AROUND_ZERO),
    "copysign": (lambda x: np.copysign(np.exp(x), -x), lambda z: -np.exp(z), POSITIVE),
}  # fmt: skip


@pytest.mark.parametrize("name", SMOOTH)
def test_three_derivatives_also_where_the_formula_changes(name):
    rule, analytic, points = SMOOTH[name]
    x = np.array(points, np.float64)
    with declared(UNARY):
        of.elementwise("Probe")(lambda x: rule(x))
        for order, found in enumerate(derivatives(x, 3), 1):
            np.testing.assert_allclose(found, cauchy(analytic, x, order), 1e-8, 1e-9)


@pytest.mark.parametrize(
    ("rule", "points", "expected"),
    [
        (np.arcsin, [-1, 1], [np.inf, np.inf]),
        (np.arctanh, [-1, 1], [np.inf, np.inf]),
        (np.arccosh, [1, 1e30], [np.inf, 1e-30]),
        (np.arcsinh, [-1e30, 1e14], [1e-30, 1e-14]),
        (np.arctan, [-np.inf, 1e15], [0, 1e-30]),
        (np.cbrt, [0, 1e30], [np.inf, 1e-20 / 3]),
        (np.cosh, [1e-20, 88], [1e-20, math.sinh(88)]),
        (np.sinc, [0, 1e-20], [0, -(PI**2) / 3 * 1e-20]),
        (np.nan_to_num, [np.nan, np.inf, 2], [0, 0, 1]),
        (lambda x: np.trunc(x) + np.round(x) + np.heaviside(x, 0.5) + x % -2, [-2, 0, 1.5], [1, 1, 1]),
    ],
)
def test_float32_slopes_at_the_limits(rule, points, expected):
    with declared(UNARY):
        of.elementwise("Probe")(lambda x: rule(x))
        np.testing.assert_allclose(derivatives(np.array(points, np.float32), 1)[0], expected, 1e-5)


@pytest.mark.parametrize(
    ("rule", "a", "b", "expected"),
    [
        (np.logaddexp, [3, -np.inf, 1e30], [3, 0, 0], [[0.5, 0, 1], [0.5, 1, 0]]),
        (np.hypot, [0, 3e37, 3e-37], [0, 4e37, -4e-37], [[0, 0.6, 0.6], [0, 0.8, -0.8]]),
        (np.arctan2, [0, 1e30, 0], [0, 1e30, -1e-30], [[0, 5e-31, -1e30], [0, -5e-31, 0]]),
        (np.fmax, [np.nan, 1, 1], [1, np.nan, 2], [[0, 1, 0], [1, 0, 1]]),
        (np.fmod, [7, -7], [2, 2], [[1, 1], [-3, 3]]),
    ],
)
def test_slopes_of_two_floats_at_ties_and_limits(rule, a, b, expected):
    with declared(BINARY):
        of.elementwise("Probe")(lambda a, b: rule(a, b))
        np.testing.assert_allclose(slopes(np.array(a, np.float32), np.array(b, np.float32)), expected, 1e-5)


def test_an_indexed_rule_has_the_functions_and_shifts_its_sizes():
    with declared(UNARY):

        @of.indexed("Probe")
        def rule(X):
            (i,) = of.indices(X.shape[0] >> 1)
            return (np.logaddexp(X[i << 1], X[(i << 1) + 1]) + np.log2(i + 1)).tensor(i)

        x = np.arange(9, dtype=np.float32)
        expected = np.logaddexp(x[:8:2], x[1::2]) + np.log2(x[1:5])
        np.testing.assert_allclose(ops.Probe(x), expected, 1e-6, strict=True)


def test_a_float_cannot_be_shifted():
    with declared(UNARY), pytest.raises(of.Error, match="take integers, but are given float32"):
        of.elementwise("Probe")(lambda x: x << 1)
        ops.Probe(np.ones(2, np.float32))


def polar(x, y):
    return np.hypot(x, y), np.arctan2(y, x), x < 0


@pytest.fixture
def points():
    with declared(POLAR):
        of.elementwise("Polar")(polar)
        rng = np.random.default_rng(0)
        yield rng.standard_normal((5, 37)), rng.standard_normal(37)


def test_several_outputs_on_arrays(points):
    for found, expected in zip(ops.Polar(*points), polar(*points), strict=True):
        np.testing.assert_allclose(found, expected, 1e-14, strict=True)


@pytest.mark.parametrize("optimize", [False, True])
@pytest.mark.parametrize("kept", [(0, 1, 2), (1,), (0, 2)])
def test_several_outputs_between_other_pointwise_ops(points, optimize, kept):
    """The input of Polar is a temporary, whose memory one of its outputs may take."""

    def outputs(function, where, x, y):
        length, angle, is_left = function(x * 2 + 1, y)
        return length + 1, angle * length, where(is_left, angle, length)

    net = of.Net()
    blobs = outputs(ops.Polar, ops.Where, *(net.input(n, x.shape, x.dtype) for n, x in zip("xy", points)))
    for k in kept:
        net.output(f"z{k}", blobs[k])
    results, expected = of.compile(net, optimize=optimize)(dict(zip("xy", points))), outputs(polar, np.where, *points)
    for k in kept:
        np.testing.assert_allclose(results[f"z{k}"], expected[k], 1e-13, strict=True)


def test_several_outputs_pass_the_battery(points):
    report = of.check("Polar", device="cpu", cases=6)
    assert {"kernels", "gradient", "second gradient"} <= {o.property for o in report.outcomes if o.status == "passed"}
