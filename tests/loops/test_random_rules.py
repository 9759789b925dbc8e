"""Random rules: their kernels against the interpreter, and their gradients against finite differences."""

import os
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
from declaring import declared
from loops.comparing import any_schedule, assert_like_the_interpreter, backward, interpreted
from loops.random_rules import FLOATS, SCHEMA, random_inputs, random_rule

import opframe as of
from opframe.schema import catalog
from opframe_kernels.cpu.loops import planning
from opframe_kernels.cpu.native import host

SIZES = [(2, 19, 5, 35), (3, 4, 33, 9), (17, 8, 3, 16), (1, 37, 6, 7), (2, 3, 4, 70)]


def seeds(quick, slow):
    return [*range(quick), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(quick, slow))]


@pytest.fixture(scope="module")
def schema():
    with declared(SCHEMA):
        of.indexed("RandomRule")(random_rule)
        yield catalog.get("RandomRule")


def setting(seed):
    rng = np.random.default_rng(seed)
    order, dtype = str(rng.choice(["NCHW", "NHWC"])), rng.choice([np.float32, np.float32, np.float64])
    return rng, dtype, order, {"seed": seed, "order": order}


def awkward_sizes(rng):
    """Each size is 0 once, and 1 once."""
    for axis in range(4):
        sizes = [1, 0, *rng.integers(1, 12, 2).tolist()]
        yield tuple(sizes[axis:] + sizes[:axis])


@pytest.mark.parametrize("seed", seeds(3, 60))
def test_one_kernel_is_right_at_all_sizes(schema, seed):
    rng, dtype, order, attrs = setting(seed)
    with mock.patch.object(planning, "_HEAVY_CYCLES", np.inf):
        for sizes in (*awkward_sizes(rng), SIZES[seed % len(SIZES)]):
            assert_like_the_interpreter(schema, random_inputs(rng, sizes, dtype, order), attrs)
        assert_like_the_interpreter(schema, random_inputs(rng, (2, 5, 6, 11), dtype, order, is_wild=True), attrs)


@pytest.mark.parametrize("seed", seeds(3, 60))
def test_every_schedule_is_right(schema, seed):
    rng, dtype, order, attrs = setting(1000 + seed)
    with any_schedule(seed):
        for is_wild in (False, True):
            inputs = random_inputs(rng, SIZES[seed % len(SIZES)], dtype, order, is_wild)
            assert_like_the_interpreter(schema, inputs, attrs)


@pytest.mark.parametrize("seed", seeds(2, 60))
def test_the_kernels_of_gradients_are_right(schema, seed):
    rng, dtype, order, attrs = setting(2000 + seed)
    with any_schedule(seed) if seed % 2 else mock.patch.object(planning, "_HEAVY_CYCLES", np.inf):
        for sizes in (SIZES[seed % len(SIZES)], *([] if seed % 2 else awkward_sizes(rng))):
            assert_like_the_interpreter(*backward(schema, random_inputs(rng, sizes, dtype, order), attrs, rng), attrs)


@pytest.mark.parametrize("seed", seeds(12, 200))
def test_gradients_of_two_orders_match_finite_differences(schema, seed):
    rng, _, order, attrs = setting(3000 + seed)
    inputs, step = random_inputs(rng, tuple(rng.permutation([2, 3, 4, 5]).tolist()), np.float64, order), 1e-7
    assert tuple(k for k, x in enumerate(inputs) if x.dtype.kind == "f") == FLOATS
    for _ in range(2):
        gradient, extended = backward(schema, inputs, attrs, rng)
        for position, found in zip(gradient.derivative.wanted, interpreted(gradient, extended, attrs)):
            direction, ends = rng.standard_normal(found.shape), []
            for sign in (1, -1):
                moved = [x + sign * step * direction if k == position else x for k, x in enumerate(inputs)]
                outputs = interpreted(schema, moved, attrs)
                ends.append(sum((y * dy).sum() for y, dy in zip(outputs, extended[len(inputs) :])))
            slope = (ends[0] - ends[1]) / (2 * step)
            assert (found * direction).sum() == pytest.approx(slope, rel=1e-4, abs=1e-5 * (1 + abs(ends[0])))
        schema, inputs = gradient, extended


@pytest.mark.slow
@pytest.mark.skipif(not host.IS_X86, reason="these are instruction sets of x86")
def test_the_kernels_are_right_with_only_sse2():
    environment = os.environ | {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": "+sse2"}
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", "is_right or are_right"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:]
