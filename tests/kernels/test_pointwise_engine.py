import ctypes
import itertools

import numpy as np
import pytest
from launching import launch, make_call

from opframe.loops.rules import broadcast
from opframe.loops.tracing import trace
from opframe.schema.tensor import ArrayType
from opframe_kernels.cpu.loops import planning
from opframe_kernels.cpu.loops.epilogues import block_routine
from opframe_kernels.cpu.loops.planning import plan_loop
from opframe_kernels.cpu.native import cache
from opframe_kernels.cpu.random import plan_random_uniform

BLOCK_ELEMENTS = 4096


def scale_and_shift(x, scale, shift):
    return x * scale + shift


def randoms(shapes, dtype="float32"):
    rng = np.random.default_rng(0)
    return [np.asarray(rng.uniform(-9, 9, shape)).astype(dtype) for shape in shapes]


def check(rule, inputs, rtol=0):
    expected = np.asarray(rule(*inputs))
    formula, types = trace(rule, [x.dtype for x in inputs]), [ArrayType(expected.shape, expected.dtype)]
    actual = launch(plan_loop, inputs, types, loop=broadcast(formula, [x.shape for x in inputs]))
    np.testing.assert_allclose(actual, expected, rtol=rtol, strict=True)
    if (inputs[0].shape, inputs[0].dtype) == types[0]:
        shared = inputs[0].copy()
        program = plan_loop(call := make_call(inputs, types, loop=broadcast(formula, [x.shape for x in inputs])))
        program(shared, *inputs[1:], shared, *(np.empty(*extra.type) for extra in call._extras))
        np.testing.assert_array_equal(shared, actual)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int8"])
def test_every_row_length_in_both_orders_and_in_place(dtype):
    for size in range(1, 140):
        check(scale_and_shift, randoms([(3, size), (size,), (size,)], dtype))
        check(scale_and_shift, randoms([(2, 3, size), (3, 1), (3, 1)], dtype))


def test_every_length_of_a_polynomial():
    for size in range(1, 140):
        check(np.tanh, randoms([size]), rtol=1e-6)


def test_every_remainder_of_a_block():
    for size in itertools.chain(range(BLOCK_ELEMENTS - 2, BLOCK_ELEMENTS + 3), range(270_000, 275_000, 97)):
        check(np.negative, randoms([size]))
    check(scale_and_shift, randoms([(1001, 13), (13,), (13,)]))
    check(scale_and_shift, randoms([(3, 2 * BLOCK_ELEMENTS + 1), (3, 1), (3, 1)]))


@pytest.mark.parametrize("dtype", ["float32", "float64", "int8"])
def test_streamed_results_at_every_alignment(dtype, monkeypatch):
    monkeypatch.setattr(planning, "STREAM_BYTES", 0)
    monkeypatch.setattr(planning, "_HEAVY_CYCLES", 0)
    for size in range(8192, 8192 + 66):
        check(scale_and_shift, randoms([(9, size), (9, 1), (size,)], dtype))
        check(np.tanh if dtype == "float32" else np.abs, randoms([size], dtype), rtol=1e-6)


def test_every_broadcast_of_two_operands():
    shape = (2, 3, 5, 17)
    shapes = [tuple(np.where(kept, shape, 1)) for kept in itertools.product([False, True], repeat=4)]
    for first, second in itertools.product(shapes, [*shapes, (), (17,), (5, 1)]):
        check(np.subtract, randoms([first, second]))
    check(np.subtract, randoms([(2, 1) * 5, (1, 2) * 5]))
    check(np.subtract, randoms([(), ()]))
    check(np.subtract, randoms([(0, 3), (3,)]))


def test_many_operands_of_mixed_dtypes():
    check(lambda *xs: sum(xs), randoms([(3, 21)] * 70))
    x, y = randoms([(5, 37), (5, 1)])
    check(lambda x, keep, y: np.where(keep, x.astype("float64"), y.astype("float64")), [x, x > 0, y.astype("int16")])


def test_new_sizes_compile_nothing():
    check(scale_and_shift, randoms([(3, 64), (64,), (64,)]))
    known = len(cache._addresses)
    check(scale_and_shift, randoms([(7, 9, 333), (333,), (333,)]))
    assert len(cache._addresses) == known


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_block_routine_touches_only_its_block(dtype):
    address = block_routine(trace(lambda x: np.exp(x) + 1, [dtype]))
    routine = ctypes.CFUNCTYPE(None, ctypes.c_void_p, *[ctypes.c_int64] * 3)(address)
    cache.will_call(test_block_routine_touches_only_its_block, [[address]])
    cache.compile_waiting()
    for rows, columns in itertools.product((0, 1, 3), range(90)):
        (x,) = randoms([(5, 95)], dtype)
        expected = x.copy()
        expected[1 : 1 + rows, 2 : 2 + columns] = np.exp(x[1 : 1 + rows, 2 : 2 + columns]) + 1
        routine(x[1:, 2:].ctypes.data, rows, columns, 95)
        np.testing.assert_allclose(x, expected, rtol=1e-6)


def mix(z):
    z = (z ^ z >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ z >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return z ^ z >> np.uint64(31)


@pytest.mark.parametrize(("seed", "key"), [(0, 0), (7, -3), (-1, 2**62)])
def test_random_uniform_is_the_stated_hash(seed, key):
    golden = np.uint64(0x9E3779B97F4A7C15)
    stream = mix(mix(np.array([seed]).view(np.uint64) + golden) + np.array([key]).view(np.uint64) * golden)
    for size in (*range(1, 35), 100_003):
        expected = (mix(stream + np.arange(1, size + 1, dtype=np.uint64) * golden) >> np.uint64(40)) * 2.0**-24
        y = launch(plan_random_uniform, [np.int64(key)], [ArrayType((size,), np.dtype("float32"))], seed=seed)
        np.testing.assert_array_equal(y, expected)
