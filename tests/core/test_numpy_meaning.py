"""Indexing and NumPy's functions on blobs give what NumPy gives on arrays: values, shapes, dtypes and refusals."""

import operator
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from references import by_references

import opframe as of
from opframe.graph.protocols import FUNCTIONS

DTYPES = ["float32", "float64", "float16", "int64", "int32", "int8", "uint8", "uint64", "bool"]
UFUNCS = sorted((f for f in FUNCTIONS if isinstance(f, np.ufunc) and not f.signature), key=lambda f: f.__name__)


def values(shape, dtype, seed=0):
    numbers = np.random.default_rng(seed).integers(-12, 13, shape)
    kind = np.dtype(dtype).kind
    return np.asarray(numbers / 4 if kind == "f" else numbers > 0 if kind == "b" else numbers).astype(dtype)


def extremes(dtype):
    if np.dtype(dtype).kind == "f":
        big = float(np.finfo(dtype).max) / 2
        return np.array([0, -0.0, 1, -1, 0.1, -2.5, 3, 8, big, np.inf, -np.inf, np.nan], dtype)
    if dtype == "bool":
        return np.array([False, True])
    limits = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], dtype)
    return np.append(np.array([0, 1, 2, 3, 7, -1, -3]).astype(dtype), limits)


def assert_as_numpy(function, *arrays, symbolic=False):
    """Both give the same, or both refuse. It tells which."""
    with warnings.catch_warnings(action="ignore"):
        try:
            expected = function(*arrays)
        except (TypeError, ValueError, IndexError, OverflowError):
            # An index outside a symbolic size is found by the run, which here is the reference of Gather.
            with pytest.raises((of.Error, IndexError) if symbolic else of.Error):
                by_references(function, *arrays, symbolic=symbolic)
            return False
        expected = [np.asarray(y) for y in (expected if isinstance(expected, list | tuple) else [expected])]
        results = by_references(function, *arrays, symbolic=symbolic)
        assert [(y.shape, y.dtype) for y in results] == [(y.shape, y.dtype) for y in expected]
        for actual, wanted in zip(results, expected):
            if wanted.dtype.kind == "f":
                tolerance = 8 * float(np.finfo(wanted.dtype).eps)
                np.testing.assert_allclose(actual, wanted, tolerance, tolerance)
            else:
                np.testing.assert_array_equal(actual, wanted)
    return True


@st.composite
def indexed_arrays(draw):
    shape = draw(hnp.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=4))
    bounds, key, axis = st.none() | st.integers(-6, 6), [], 0
    picked = draw(st.sampled_from([(2,), (2, 1), (1, 3)]))
    for kind in draw(st.lists(st.sampled_from("iissaaamn."), max_size=5)):
        size = shape[axis] if axis < len(shape) else 0
        if kind == "n":
            key.append(draw(st.sampled_from([None, None, True, False])))
        elif kind == ".":
            axis += 0 if any(item is ... for item in key) else draw(st.integers(0, 1))
            key.append(...)
        elif kind == "m":
            mask = draw(hnp.arrays(bool, shape[axis : axis + draw(st.integers(1, 2))]))
            key.append(mask)
            axis += mask.ndim
        elif kind == "s" or not size:
            key.append(slice(draw(bounds), draw(bounds), draw(st.sampled_from([None, 1, 2, -1, -1, -3]))))
            axis += 1
        else:
            places = st.integers(-size, size - 1)
            own = draw(st.sampled_from([picked, picked[-1:], ()]))
            key.append(draw(places if kind == "i" else hnp.arrays(st.sampled_from(["i8", "i1"]), own, elements=places)))
            axis += 1
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape), key


@settings(max_examples=500)
@given(indexed_arrays(), st.booleans(), st.booleans())
def test_indexing(case, symbolic, as_blobs):
    x, key = case
    fed = [k for k, item in enumerate(key) if as_blobs and isinstance(item, np.ndarray)]

    def index(x, *given):
        return x[tuple(dict(zip(fed, given)).get(k, item) for k, item in enumerate(key))]

    try:
        is_empty = index(x).size == 0
    except IndexError:
        is_empty = False
    if is_empty and any(item is ... for item in key):
        return  # NumPy does not check the indices of an empty result, and after ... they may be on other axes
    assert_as_numpy(index, x, *(key[k] for k in fed), symbolic=symbolic or bool(fed))


@pytest.mark.parametrize("ufunc", UFUNCS, ids=lambda ufunc: ufunc.__name__)
def test_ufuncs_on_extreme_values(ufunc):
    accepted = 0
    for dtype in ("float32", "float16", "int8", "uint64", "bool"):
        x = extremes(dtype)
        arrays = [x] if ufunc.nin == 1 else [x[:, None], x]
        if ufunc is np.power and dtype == "int8":
            arrays[1] = x[x >= 0]
        if ufunc is np.reciprocal and x.dtype.kind != "f":
            arrays = [x[x != 0]]
        accepted += assert_as_numpy(ufunc, *arrays, symbolic=dtype == "float32")
    assert accepted >= 3


@settings(max_examples=400)
@given(
    st.sampled_from([f for f in UFUNCS if f.nin == 2 and f is not np.power]),
    st.sampled_from(DTYPES),
    st.sampled_from([*DTYPES, 2, -3, 300, 0.5, True]),
    st.booleans(),
)
def test_promotion(ufunc, dtype, other, swap):
    arrays = [values((3, 1), dtype), *([values(4, other, 1)] if isinstance(other, str) else [])]
    assert_as_numpy(lambda x, y=other: ufunc(y, x) if swap else ufunc(x, y), *arrays)


@pytest.mark.parametrize(
    "name",
    [
        "add",
        "sub",
        "mul",
        "truediv",
        "floordiv",
        "mod",
        "and_",
        "or_",
        "xor",
        "lshift",
        "rshift",
        "lt",
        "ge",
        "eq",
        "ne",
    ],
)
def test_operators_promote_what_their_op_refuses(name):
    apply = getattr(operator, name)
    for first, second in [("float32", "bool"), ("int8", "uint8"), ("int64", "float32"), ("bool", "bool")]:
        x, y = values((3, 1), first), values(4, second, 1)
        assert_as_numpy(apply, x, y)
        assert_as_numpy(lambda y, x=x: apply(x, y), y)
    assert_as_numpy(lambda x: (apply(x, 0.5), apply(0.5, x)), values(4, "int32"))


def arange(length, like):
    return np.arange(length, like=like)


# In each, x and y have one shape of rank 3, and j and k are two different axes.
CALLS = """
x.reshape(-1), x.reshape(x.shape[0], 1, x.shape[1] * x.shape[2]), np.reshape(x, x.shape[::-1]), x.flatten(), x.ravel()
x.T, x.mT, x.transpose(), x.transpose(1, -1, 0), x.transpose((2, 0, 1)), x.swapaxes(j, k), x.copy(), +x.astype("f4")
np.moveaxis(x, j, k), np.moveaxis(x, (j, k), (1, 0)), np.expand_dims(x, (j, 3)), np.expand_dims(x, j).squeeze(j)
x.squeeze(j)
np.broadcast_to(x[:1], (2, *x.shape)), *np.broadcast_arrays(x[:1], y[:, :1], 2), np.atleast_2d(x.sum())
np.broadcast_to(x, (2, 2, 2))
np.tile(x, 2), np.tile(x, (2, 1, 0, 3)), x.repeat(2), np.repeat(x, 3, j), np.repeat(x, y.shape[0], k)
np.repeat(x, [2, 0, 1], j)
x.astype(bool), x.astype("float16"), abs(x), np.zeros_like(x), np.ones_like(x, "int8"), np.full_like(x, 2.5, shape=3)
np.tril(x), np.triu(x, j), np.tril(x.ravel()[:3], k), np.eye(x.shape[0], x.shape[1], j, like=x), arange(x.size, x)
np.arange(x.shape[0], -2, -2, like=x), x[: x.shape[0] // 2], x[x.shape[1] - 3 :: -1], x[..., : -x.shape[0]]
np.concatenate([x, y], j), np.concatenate((x, y, [1]), None), np.stack([x, y], k), np.append(x, 1), np.hstack([x, y])
np.vstack([x.ravel(), y.ravel()]), np.column_stack([x.ravel(), y.ravel()]), np.add(x.sum(), [y.sum(), 1])
np.split(x, 2, j)
*np.array_split(x, 3, j), *np.split(x, [1, -1, 7], k)
np.diff(x), np.diff(x, 2, j), np.diff(x, axis=k, prepend=0, append=y)
np.roll(x, j), np.roll(x, 5, k), np.roll(x, (1, -2), (j, k)), np.flip(x), np.flip(x, (j, k)), np.fliplr(x)
np.pad(x, 1), np.pad(x, (2, 0), constant_values=2.5), np.pad(x, [(0, 1), (2, 0), (1, 1)], constant_values=(1, 2))
*(np.pad(x, (1, 5), mode) for mode in ("edge", "reflect", "wrap")), np.pad(x, (0, y.shape[0]))
np.take(x, [[0], [-1]], j), x.take(0), x[arange(x.shape[0], x), 0, [-1]], x[x.shape[0] - 1]
np.take_along_axis(x, y.argsort(j), j), np.take_along_axis(x[:1], y.argsort(1), 1)
x[y > 0], x[(y > 0).any(2), 1:], *np.nonzero(x), *np.where(y), np.argwhere(x), np.flatnonzero(y), x[[]]
np.diagonal(x, 1, j, k), np.diagonal(x, -1), np.trace(x, 0, j, k), np.diag(x.ravel(), j), np.diag(x.sum(0), k)
x.sum(), x.sum(j), np.sum(x, (j, k), keepdims=True), x.sum(()), x.prod(k), x.sum(j, "float64"), np.add.reduce(x)
x.any(), x.all(j), np.count_nonzero(x, k), np.logical_and.reduce(x, None), np.multiply.reduce(x, k, keepdims=True)
x.max(), x.min(j), np.amax(x, (j, k), keepdims=True), np.maximum.reduce(x), x.argmax(keepdims=True), x.argmin(k)
np.ptp(x, j)
x.mean(), x.mean(j, keepdims=True), x.var(), x.std(k), np.var(x, (j, k), ddof=1), np.std(x, j, ddof=2, keepdims=True)
x.cumsum(), np.cumsum(x, j), x.cumprod(k), np.add.accumulate(x), np.multiply.accumulate(x, k)
np.sort(x), np.sort(x, None), np.argsort(x, j, kind="stable"), x.argsort(None, stable=True)
np.linalg.norm(x), np.linalg.norm(x, axis=(j, k)), *(np.linalg.norm(x, p, j, True) for p in (None, 0, 1, 2, 3))
*(np.linalg.norm(x, p, axis) for p in (1, -1, np.inf, -np.inf) for axis in (j, (j, k))),
np.where(x, y, 2), np.where(x > 0, 1, 0.5), np.where(x == y, x, y), np.isclose(x, y, atol=0.3), np.nan_to_num(x)
x.clip(0, 1), np.clip(x, -300, y), x.clip(max=0.5), np.maximum.outer(x[:, :1], y), np.exp(x, dtype="float64")
np.round(x), x.astype("f8").round(1), np.round(x.astype("i4"), -1)
np.matmul(x, y.mT), x.dot(y.mT), np.dot(x.ravel(), y.ravel()), np.dot(x, 2), np.inner(x, y), np.outer(x, y)
np.tensordot(x, y, ([j, k], [j, k])), np.tensordot(x, y, 3), np.tensordot(x, y, 0), np.vecdot(x, y, axis=j)
np.tensordot(x, y, 2)
np.einsum("abc,abd->dc", x, y), np.einsum("...i,...i", x, y, optimize=True)
""".strip().splitlines()


@pytest.mark.parametrize("call", CALLS, ids=lambda call: call[:24])
@settings(max_examples=12)
@given(
    shape=st.tuples(*[st.sampled_from([2, 3, 1])] * 3),
    dtypes=st.tuples(*[st.sampled_from([dtype for dtype in DTYPES if dtype != "float16"])] * 2),
    axes=st.permutations([0, 1, -1]),
    symbolic=st.booleans(),
)
def test_functions(call, shape, dtypes, axes, symbolic):
    function = eval(f"lambda x, y: ({call})", {"np": np, "arange": arange, "j": axes[0], "k": axes[1]})
    assert_as_numpy(function, values(shape, dtypes[0]), values(shape, dtypes[1], 1), symbolic=symbolic)


@pytest.mark.parametrize("call", CALLS, ids=lambda call: call[:24])
def test_functions_on_a_full_batch_and_an_empty_one(call):
    function = eval(f"lambda x, y: ({call})", {"np": np, "arange": arange, "j": 1, "k": -1})
    full = [values(shape, "float32") for shape in ((2, 2, 2), (2, 3, 2), (2, 1, 2))]
    assert any(assert_as_numpy(function, x, x) for x in full), "NumPy refuses the line, which then tests no value"
    x = values((0, 3, 2), "float32")
    assert_as_numpy(function, x, x)
    if "max" not in call and "wrap" not in call:  # over a symbolic size of 0 they give the lowest value, and zeros
        assert_as_numpy(function, x, x, symbolic=True)
