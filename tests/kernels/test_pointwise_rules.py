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
MOST_ULPS |= {
    np.log2: 2, np.log10: 2.5, np.exp2: 1.5, np.cbrt: 1.5, np.tan: 2.5, np.arcsin: 4, np.arccos: 4, np.arctan: 2.5,
    np.sinh: 4, np.cosh: 4, np.arcsinh: 3, np.arccosh: 4, np.arctanh: 2.5, np.deg2rad: 1.5, np.rad2deg: 1.5,
}  # fmt: skip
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
@pytest.mark.parametrize("half", ["float16", "bfloat16"])
def test_every_16_bit_float_and_every_tie_between_two(half, dtype):
    halves = np.arange(2**16, dtype=np.uint16).view(half)
    wide = halves.astype(dtype)
    assert_identical(apply(lambda x: x.astype(dtype), halves), wide)
    ties = np.append(wide[:-1] / 2 + wide[1:] / 2, np.array([65520], dtype))
    x = np.concatenate([wide, ties, np.nextafter(ties, 0), np.nextafter(ties, ties * 2)])
    assert_identical(apply(lambda x: x.astype(half), x).astype(dtype), x.astype(half).astype(dtype))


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
    near_one = 1 + rng.choice([-1, 1], 10_000) * 2 ** rng.uniform(-24, 0, 10_000)
    ordinary = [rng.uniform(-5, 5, 200_000), rng.uniform(-105, 90, 50_000), near_one]
    x = np.concatenate([SPECIAL, anywhere, *ordinary]).astype("f")
    assert_within_ulps(apply(rule, x), exactly(rule, x), MOST_ULPS[rule])
    limits = [5e-324, 1e-300, 1e-9, 1 - 2**-53, 1 + 2**-52, 710.4, 711, 1023.5, 1074, 2**49, 2**51, 1e200, 1.7e308]
    x = np.concatenate([SPECIAL, limits, np.negative(limits), x[::100]])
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


@pytest.mark.parametrize("rule", [np.sin, np.cos])
def test_sines_keep_their_digits_at_their_zeros_and_ignore_a_large_neighbour(rule):
    x = (np.random.default_rng(0).integers(1, 2**24, 200_000) * (np.pi / 2)).astype("f")
    assert_within_ulps(apply(rule, x), exactly(rule, x), 1)
    small = np.random.default_rng(1).uniform(-9, 9, 4096).astype("f")
    assert_identical(apply(rule, np.where(np.arange(4096) % 2, 1e30, small))[::2], apply(rule, small)[::2])
    assert_within_ulps(apply(rule, x[:1] * 1e20), exactly(rule, x[:1] * 1e20), 1)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_whole_results_are_exact(dtype):
    info = np.finfo(dtype)
    n = np.arange(info.minexp - info.nmant, info.maxexp)
    powers, whole = np.ldexp(1.0, n).astype(dtype), np.arange(-200, 201, dtype=dtype)
    assert_identical(apply(np.log2, powers), n.astype(dtype))
    assert_identical(apply(np.exp2, n.astype(dtype)), powers)
    assert_identical(apply(np.log10, np.array([f"1e{k}" for k in range(-37, 39)], dtype)), whole[163:239])
    assert_identical(apply(np.cbrt, whole * whole * whole), whole)
    assert_identical(apply(np.logaddexp2, whole, whole), whole + 1)
    assert_identical(apply(np.hypot, 5 * whole, 12 * whole), 13 * abs(whole))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("rule", [np.arctan2, np.hypot, np.logaddexp, np.logaddexp2], ids=lambda rule: rule.__name__)
def test_functions_of_two_floats_are_accurate(rule, dtype):
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    anywhere = rng.choice([-1, 1], (2, 20_000)) * 2 ** rng.uniform(info.minexp - 20, info.maxexp, (2, 20_000))
    a, b = np.concatenate([pairs(dtype), anywhere, rng.uniform(-9, 9, (2, 50_000))], 1).astype(dtype)
    actual, exact = apply(rule, a, b), rule(a, b, dtype=np.float64)
    if rule in (np.logaddexp, np.logaddexp2):  # near 0 the two terms cancel, in NumPy too
        cancels = abs(exact) < 1
        np.testing.assert_allclose(actual[cancels], exact[cancels], 0, 2 * info.eps)
        actual, exact = actual[~cancels], exact[~cancels]
    assert_within_ulps(actual, exact, 2.5)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_sinc_follows_numpy(dtype):
    x = np.concatenate([SPECIAL, np.random.default_rng(0).uniform(-3, 3, 10_000)]).astype(dtype)
    np.testing.assert_allclose(apply(np.sinc, x), np.sinc(x), 4 * np.finfo(dtype).eps, strict=True)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int8", "uint64"])
def test_functions_that_only_pick_or_round_are_exact(dtype):
    a, b = pairs(dtype)
    unary = [np.trunc, np.round, np.isinf, np.isposinf, np.isneginf, np.isfinite, np.signbit, np.nan_to_num]
    binary = [np.fmod, np.remainder, np.isclose, lambda a, b: np.select([a > b, a > 1], [a, b], 7)]
    if a.dtype.kind == "f":
        unary += [np.fabs, lambda x: np.round(x, 2), lambda x: np.nan_to_num(x, nan=1, posinf=2, neginf=3)]
        binary += [np.copysign, np.heaviside, np.floor_divide]
    for rule in unary:
        assert_identical(apply(rule, a), rule(a))
    for rule in binary:
        assert_identical(apply(rule, a, b), rule(a, b))
    for rule in (np.fmax, np.fmin):  # NumPy leaves open which of two zeros these pick
        np.testing.assert_array_equal(apply(rule, a, b), rule(a, b), strict=True)
    assert_identical(apply(lambda x: np.round(x, -1), a // 2), np.round(a // 2, -1))
    np.testing.assert_allclose(apply(np.float_power, a, b), np.float_power(a, b), 1e-15, strict=True)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_shifts_by_any_count(dtype):
    a, b = (grid.ravel() for grid in np.meshgrid(awkward(dtype), np.arange(-3, 70).astype(dtype)))
    for rule in (np.left_shift, np.right_shift):
        assert_identical(apply(rule, a, b), rule(a, b))
    assert_identical(apply(lambda a: (a << 3) ^ (a >> 2) ^ (a >> 63), a), (a << 3) ^ (a >> 2) ^ (a >> 63))
