"""What each instruction of a formula means, at every dtype."""

import itertools
import math

import numpy as np
import pytest
from launching import launch

from opframe.loops.functions import erf, truncated_quotient
from opframe.loops.rules import broadcast
from opframe.loops.tracing import trace
from opframe.schema.tensor import ArrayType
from opframe_kernels.cpu.loops.planning import plan_loop

INTEGERS = ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
DTYPES = ["bool", *INTEGERS, "float32", "float64"]
SPECIAL = [0.0, 1e-45, 1e-40, 1e-38, 1e-20, 0.25, 0.5, 1, 1.5, 2, 2.5, 3, 88.7, 103, 2**24 - 1, 3e38, math.inf]
SPECIAL = [*SPECIAL, *(-x for x in SPECIAL), math.nan]
MOST_ULPS = {np.exp: 1.5, np.expm1: 2, np.log: 1.5, np.log1p: 2, np.tanh: 3, erf: 3, np.sin: 1, np.cos: 1}
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def apply(rule, *inputs):
    formula = trace(rule, [x.dtype for x in inputs])
    shape = np.broadcast_shapes(*(x.shape for x in inputs))
    return launch(
        plan_loop, inputs, [ArrayType(shape, formula.dtype)], loop=broadcast(formula, [x.shape for x in inputs])
    )


def awkward(dtype):
    if dtype == "bool":
        return np.array([False, True] * 32)
    if dtype in INTEGERS:
        info = np.iinfo(dtype)
        values = [0, 1, 2, 3, 7, 100, -1, -2, -3, -7, info.min, info.min + 1, info.max - 1, info.max, 2049, 65520]
        return np.resize(np.array([v for v in values if info.min <= v <= info.max], dtype), 64)
    edges = [
        sign * (2.0**bits + step) for bits in (7, 8, 15, 16, 31, 32, 63, 64) for step in (-1, 0) for sign in (1, -1)
    ]
    return np.array(SPECIAL + edges).astype(dtype)


def pairs(dtype):
    return [grid.ravel() for grid in np.meshgrid(awkward(dtype), awkward(dtype))]


def assert_identical(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)
    if expected.dtype.kind == "f":
        assert (np.signbit(actual) == np.signbit(expected))[~np.isnan(expected)].all()


def assert_within_ulps(actual, exact, most):
    rounded = exact.astype(actual.dtype)
    special = ~np.isfinite(rounded) | (exact == 0)
    assert_identical(actual[special], rounded[special])
    unit = np.spacing(np.minimum(abs(rounded), np.finfo(actual.dtype).max * 0.75))
    assert (abs(actual - exact) / unit)[~special].max() <= most


@pytest.mark.parametrize("dtype", DTYPES)
def test_arithmetic_and_comparisons(dtype):
    a, b = pairs(dtype)
    for rule in (np.add, np.multiply, np.maximum, np.minimum, np.less, np.less_equal, np.equal, np.logical_and):
        np.testing.assert_array_equal(apply(rule, a, b), rule(a, b), strict=True)
    assert_identical(
        apply(lambda a, b: np.where(~(a != 0) | (a > b), abs(a), b), a, b), np.where((a == 0) | (a > b), abs(a), b)
    )
    if dtype != "bool":
        assert_identical(apply(lambda a, b: -(a - b), a, b), -(a - b))


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_division_and_power_never_trap(dtype):
    a, b = pairs(dtype)

    def wrapped(rule):
        return np.array([rule(int(x), int(y)) % 2**64 for x, y in zip(a, b)], np.uint64).astype(dtype)

    quotients = wrapped(lambda x, y: 0 if y == 0 else abs(x) // abs(y) * (1 if (x < 0) == (y < 0) else -1))
    assert_identical(apply(truncated_quotient, a, b), quotients)
    assert_identical(apply(np.floor_divide, a, b), a // b)
    assert_identical(apply(np.remainder, a, b), a % b)
    assert_identical(apply(np.power, a, b), wrapped(lambda x, y: pow(x, abs(y), 2**64) * (y >= 0 or abs(x) == 1)))
    assert apply(np.power, np.array(3, dtype), np.array(4, dtype)) == 81


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_exactly_rounded_functions(dtype):
    for rule in (np.sqrt, np.floor, np.rint, np.ceil, np.reciprocal):
        assert_identical(apply(rule, awkward(dtype)), rule(awkward(dtype)))


@pytest.mark.parametrize("source", [*DTYPES, "float16"])
def test_casts(source):
    x = awkward(source)
    for target in [*DTYPES, "float16"]:
        expected = x.astype(target)
        if x.dtype.kind == "f" and target in INTEGERS:
            info = np.iinfo(target)
            expected = np.array([0 if v != v else int(min(max(v, info.min), info.max)) for v in x.tolist()], target)
        assert_identical(apply(lambda x, target=target: x.astype(target), x), expected)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_every_float16_and_every_tie_between_two(dtype):
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    wide = halves.astype(dtype)
    assert_identical(apply(lambda x: x.astype(dtype), halves), wide)
    ties = np.append((wide[:-1] + wide[1:]) / 2, np.array([65520], dtype))
    x = np.concatenate([wide, ties, np.nextafter(ties, 0), np.nextafter(ties, ties * 2)])
    assert_identical(apply(lambda x: x.astype("float16"), x), x.astype("float16"))


def test_any_nonzero_byte_is_true():
    x = np.arange(256, dtype=np.uint8)
    assert_identical(apply(lambda x: x.astype("int32"), x.view(bool)), (x != 0).astype("int32"))


def exactly(rule, x):
    x = x.astype(np.float64)
    return np.array([math.erf(v) for v in x.tolist()]) if rule is erf else rule(x)


@pytest.mark.parametrize("rule", MOST_ULPS, ids=lambda rule: rule.__name__)
def test_functions_are_accurate_over_all_floats(rule):
    rng = np.random.default_rng(0)
    anywhere = rng.integers(0, 2**32, 100_000, np.uint32).view(np.float32)
    x = np.concatenate([SPECIAL, anywhere, rng.uniform(-5, 5, 200_000), rng.uniform(-105, 90, 50_000)]).astype("f")
    assert_within_ulps(apply(rule, x), exactly(rule, x), MOST_ULPS[rule])
    x = x[::100].astype(np.float64)
    assert_within_ulps(apply(rule, x), exactly(rule, x), 4)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_power_is_accurate_and_follows_c(dtype):
    rng = np.random.default_rng(0)
    bases = np.concatenate([2 ** rng.uniform(-149, 128, 50_000), rng.uniform(0.5, 2, 50_000)]).astype(dtype)
    exponents = (rng.uniform(-104, 88, bases.size) / np.log(bases)).astype(dtype)
    special = np.array(list(itertools.product(SPECIAL, repeat=2)), dtype)
    a, b = np.append(bases, special[:, 0]), np.append(exponents, special[:, 1])
    assert_within_ulps(apply(np.power, a, b), np.power(a, b, dtype=np.float64), 2)


@pytest.mark.parametrize("exponent", [0.75, -0.75, -0.5, -1, 5, 0])
def test_power_with_a_constant_exponent(exponent):
    x = np.concatenate([SPECIAL, 2 ** np.random.default_rng(0).uniform(-149, 128, 50_000)]).astype("f")
    exact = np.power(x.astype(np.float64), np.full(x.shape, exponent, np.float64))
    assert_within_ulps(apply(lambda x: x**exponent, x), exact, 3)
