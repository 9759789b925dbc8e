"""Rules with much reuse, which get the tiles, tables and copies that random rules seldom do."""

import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from loops.comparing import any_schedule, assert_like_the_interpreter, backward
from loops.defining import defined
from numba.core.compiler_lock import global_compiler_lock

import opframe as of
from opframe.schema import catalog
from opframe_kernels.cpu.loops import compiling
from opframe_kernels.cpu.native import cache, host


def convolution(X, W):
    n, c, y, x, m, i, j = of.indices(*X.shape, W.shape[0], 3, 3)
    return (X.padded()[n, c, y + i - 1, x + j - 1] * W[m, c, i, j]).sum(c, i, j).tensor(n, m, y, x)


def correlation(X, W):
    n, c, y, x, i = of.indices(*X.shape, 7)
    return (X[n, c, y, x] * np.tanh(X.padded()[n, c, y, x + i - 3] + W[0, c, 0, 0])).mean(c).tensor(n, (y, i), x)


def strided_peak(X, W):
    n, c, y, x, i, j = of.indices(*X.shape[:2], (X.shape[2] + 1) // 2, (X.shape[3] + 1) // 2, 3, 3)
    return (X.padded(-9)[n, c, 2 * y + i - 1, 2 * x + j - 1] + W[0, c, i, j]).max(i, j).tensor(n, c, y, x)


def warp(X, W):
    n, c, y, x = of.indices(*X.shape)
    low = np.floor(position := x + 3 * X[n, 0, y, x])
    left, right = (X.padded()[n, c, y, low.astype(int) + k] for k in (0, 1))
    return (left + (right - left) * (position - low)).tensor(n, c, y, x)


def splat_into_more_channels(X, W):
    n, c, y, x = of.indices(*X.shape)
    row, shape = (4 * X[n, 0, y, x]).astype(int), (X.shape[0], X.shape[1] + 3, 5)
    return of.scatter(np.exp(X[n, c, y, x]), (n, c, row), shape, drop=True)


def attention(X, W):
    n, c, y, x, m = of.indices(*X.shape, W.shape[0])
    scores = (X[n, c, y, x] * W[m, c, 0, 0]).sum(c)
    weights = np.exp(scores - scores.max(m))
    return ((weights / weights.sum(m)) * W[m, c, 1, 1]).sum(m).tensor(n, c, y, x)


def normalization(X, W):
    n, c, y, x = of.indices(*X.shape)
    centred = X[n, c, y, x] - X[n, c, y, x].mean(n, y, x)
    return (centred / np.sqrt((centred**2).mean(n, y, x)) * W[0, c, 0, 0]).tensor(n, c, y, x)


def selective_scan(X, W):
    n, c, t, x, m = of.indices(*X.shape, W.shape[0])
    state = of.scan(lambda h: np.tanh(W[m, c, 0, 0] * X[n, c, t, x]) * h + X[n, 0, t, x], t, reverse=True)
    return (state * W[m, c, 1, 1]).sum(m).tensor(n, c, t, x)


def peak_of_a_scatter(X, W):
    n, c, y, x, m = of.indices(*X.shape, W.shape[0])
    summed = of.scatter(X[n, c, y, x] * W[m, c, 0, 0], (n, m, y, x), (X.shape[0], W.shape[0], *X.shape[2:]))
    return summed[n, m, y, x].max(m).tensor(n, y, x)


def bytes_beside_int64(X, W):
    n, c, y, x = of.indices(*X.shape)
    small, wide = ((9 * X[n, c, y, x]).astype(dtype).tensor(n, c, y, x) for dtype in ("int8", "int64"))
    counts = of.scatter(small[n, c, y, x], (c, wide[n, 0, y, 0], x), X.shape[1:], "max", drop=True)
    return (counts.padded()[c, y - 1, x] * X[n, c, y, x]).tensor(n, c, y, x)


RULES = [
    convolution, correlation, strided_peak, warp, splat_into_more_channels, attention, normalization, selective_scan,
    peak_of_a_scatter, bytes_beside_int64,
]  # fmt: skip
INPUTS = "{X: 'T[N, C, H, W]', W: 'T[M, C, 3, 3]'}"


def compare(rule, seed, with_gradient=True):
    rng = np.random.default_rng(seed)
    n, c, h, w, m = (int(rng.choice(sizes)) for sizes in ([1, 3], [3, 8, 19], [2, 9, 17], [5, 16, 37], [1, 6, 13]))
    attrs, dtype = {"order": "NHWC" if seed % 2 else "NCHW"}, np.float64 if seed % 5 == 4 else np.float32
    shapes = [(n, h, w, c) if seed % 2 else (n, c, h, w), (m, c, 3, 3)]
    inputs = [rng.standard_normal(shape).astype(dtype) for shape in shapes]
    with defined(rule, INPUTS, more="ordered: [X]"), any_schedule(seed):
        assert_like_the_interpreter(catalog.get("Rule"), inputs, attrs)
        if with_gradient:
            assert_like_the_interpreter(*backward(catalog.get("Rule"), inputs, attrs, rng), attrs)


@pytest.mark.parametrize("rule", [warp, splat_into_more_channels, attention, selective_scan, peak_of_a_scatter])
def test_a_rule_is_right_under_some_schedule(rule):
    compare(rule, 0, with_gradient=rule is peak_of_a_scatter)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("rule", RULES)
def test_a_rule_and_its_gradient_are_right_under_any_schedule(rule, seed):
    compare(rule, seed)


@pytest.mark.slow
def test_kernels_that_share_a_key_have_the_same_code():
    texts, entry_point = {}, cache.entry_point

    def checked(name, key, build):
        with global_compiler_lock:
            text = str(build()).partition("\n")[2]  # the first line names the module
        assert texts.setdefault(key, text) == text
        return entry_point(name, key, build)

    with mock.patch.object(compiling.cache, "entry_point", checked):
        for rule in RULES:
            for seed in (0, 1, 2):
                compare(rule, seed, with_gradient=False)


PLANNING_ONLY = """
from loops import test_schedules as tests
from loops.comparing import Request, select, typed_call

tests.assert_like_the_interpreter = lambda schema, *call: select(Request(schema, typed_call(schema, *call), "cpu"))
assert tests.host.VECTOR_BYTES == 64
for seed, rule in enumerate(tests.RULES):
    tests.compare(rule, seed)
"""


@pytest.mark.slow
@pytest.mark.skipif(not host.IS_X86, reason="AVX-512 is an instruction set of x86")
def test_the_kernels_compile_for_avx512():
    features = "+avx,+avx2,+fma,+f16c,+bmi2,+avx512f,+avx512vl,+avx512bw,+avx512dq,+avx512vnni"
    environment = {
        "NUMBA_CPU_NAME": "znver4",
        "NUMBA_CPU_FEATURES": features,
        "PYTHONPATH": str(Path(__file__).parents[1]),
    }
    done = subprocess.run(
        [sys.executable, "-c", PLANNING_ONLY], env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-4000:]
