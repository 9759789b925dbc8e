import itertools
from types import SimpleNamespace

import numpy as np
import pytest
from launching import launch
from products import REGISTER_FILES, assert_close, check_epilogue, randoms

from opframe.runtime.call import Epilogue
from opframe_kernels.cpu import peak
from opframe_kernels.cpu.matmul import LEAST_DOT_K, MOST_DOT_ROWS, plan_fc, plan_integer_matmul, plan_matmul
from opframe_kernels.cpu.product import macrokernel, microkernel
from opframe_kernels.cpu.product.panels import MOST_KC

BOTH = (False, True)
DEEP = 2 * MOST_KC + 3  # several blocks on any host


def multiply(a, b, transpose_a=False, transpose_b=False, planner=plan_matmul, **options):
    shape = (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    stored = [x.swapaxes(-1, -2) if transposed else x for x, transposed in ((a, transpose_a), (b, transpose_b))]
    return launch(planner, stored, [shape], transpose_a=transpose_a, transpose_b=transpose_b, **options)


def check(rows, depth, columns, *transposes, dtype="float32", **options):
    a, b = randoms((rows, depth), (depth, columns), dtype=dtype)
    assert_close(
        multiply(a, b, *transposes, **options), a.astype(float) @ b, (rows, depth, columns, transposes, options)
    )


def check_remainders(dtype):
    registers = microkernel.REGISTERS
    lanes = registers.lanes(np.dtype(dtype))
    layouts = itertools.cycle(itertools.product(BOTH, repeat=3))
    depths = itertools.cycle(range(1, 2 * microkernel.UNROLL + 4))
    every_width = range(1, (2 * registers.most_vectors + 1) * lanes + 1)
    widths = [1, *range(lanes, (registers.most_vectors + 1) * lanes, lanes)]
    heights = range(1, 4 * microkernel.MOST_MR)
    for rows, columns in [*itertools.product((3, 13, 14), every_width), *itertools.product(heights, widths)]:
        *transposes, constant = next(layouts)
        check(rows, next(depths), columns, *transposes, dtype=dtype, constant=constant, threads=1)
    for rows, extra in itertools.product(range(1, 8), (0, 1, lanes - 1)):
        check(rows, LEAST_DOT_K + extra, rows + extra, False, True, dtype=dtype)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_every_remainder_of_the_tile(dtype):
    check_remainders(dtype)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", REGISTER_FILES)
def test_the_tiles_of_other_hosts(name, dtype, monkeypatch):
    monkeypatch.setattr(microkernel, "REGISTERS", REGISTER_FILES[name])
    check_remainders(dtype)
    for transposes in itertools.product(BOTH, BOTH):
        check(101, DEEP, 150, *transposes, dtype=dtype)


@pytest.mark.parametrize(
    "sizes", [(50, DEEP, 70), (3 * macrokernel.MOST_MC + 1, 70, 41), (19, 33, 3001), (530, 600, 500)]
)
def test_many_blocks_give_the_same_bits_on_any_threads(sizes):
    a, b = randoms(sizes[:2], sizes[1:])
    for *transposes, constant in itertools.product(BOTH, repeat=3):
        first, *others = (multiply(a, b, *transposes, constant=constant, threads=n) for n in (1, 2, 7))
        assert_close(first, a.astype(float) @ b)
        assert all(np.array_equal(first, other) for other in others)


@pytest.mark.parametrize(
    "batches", [((3,), ()), ((), (3,)), ((2, 1, 3), (4, 1)), ((2, 3), (2, 1)), ((1,), (1, 1)), ((90,), (1,))]
)
def test_batches_broadcast(batches):
    for (rows, depth), (*transposes, constant) in itertools.product(
        ((2, 70), (21, 5)), itertools.product(BOTH, repeat=3)
    ):
        a, b = randoms((*batches[0], rows, depth), (*batches[1], depth, 27))
        assert_close(multiply(a, b, *transposes, constant=constant), a @ b)


def test_no_depth_gives_zeros_or_the_bias():
    for *transposes, constant in itertools.product(BOTH, repeat=3):
        assert not multiply(*randoms((5, 0), (0, 19)), *transposes, constant=constant).any()
    x, w, b = randoms((5, 0), (19, 0), (19,))
    assert (launch(plan_fc, [x, w, b], [(5, 19)]) == b).all()


@pytest.mark.parametrize("rows", [(), (2,), (2, 3), (MOST_DOT_ROWS + 1,), (7, 30)])
def test_fc_with_bias_and_epilogue(rows):
    for (depth, columns), constant in itertools.product(((9, 3), (70, 34), (DEEP, 45)), BOTH):
        x, w, b = randoms((*rows, depth), (columns, depth), (columns,))
        plain = x.astype(float) @ w.T
        assert_close(launch(plan_fc, [x, w, None], [plain.shape], constant=constant), plain)
        check_epilogue(plan_fc, [x, w, b], plain + b, constant=constant)


def test_batched_matmul_with_epilogue():
    for rows in (2, 30):
        a, b = randoms((3, rows, 80), (3, 21, 80))
        check_epilogue(plan_matmul, [a, b], a @ b.swapaxes(1, 2), transpose_a=False, transpose_b=True)


@pytest.mark.parametrize("rows", [2, 30])
def test_nan_stays_in_its_row_and_survives_the_bounds(rows):
    x, w = randoms((rows, 80), (21, 80))
    x[1, 3] = np.nan
    y = launch(plan_fc, [x, w, None], [(rows, 21)], epilogue=Epilogue(low=0, high=6))
    np.testing.assert_array_equal(np.isnan(y), np.isnan(x @ w.T))


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_integers_are_exact_and_wrap_as_numpy_does(dtype):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-(2**31), 2**31, shape).astype(dtype) for shape in ((2, 1, 5, 7), (3, 7, 4)))
    for transposes in itertools.product(BOTH, BOTH):
        np.testing.assert_array_equal(multiply(a, b, *transposes, plan_integer_matmul), a @ b, strict=True)
    assert not multiply(a[..., :0], b[:, :0], planner=plan_integer_matmul).any()


def test_the_peak_is_the_multiply_adds_that_were_done_over_the_best_time(monkeypatch):
    """The clock is a mock, on which the second trial is the best."""
    seconds, now, sums = itertools.chain([4, 0.5], itertools.repeat(2)), [0.0], []
    make_program = peak.Program

    def program(steps, threads):
        def run(values):
            values[...] = 0
            make_program(steps, threads)(values)
            sums.append(values.copy())
            now[0] += next(seconds)

        return run

    monkeypatch.setattr(peak, "Program", program)
    monkeypatch.setattr(peak, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    rate = peak.fma_peak(1)
    assert (sums[0] == 1).all()  # every lane of every chain has reached the fixed point of x / 2 + 1 / 2
    assert rate == 2 * sums[0].size * peak.ROUNDS * peak.ITEMS_A_THREAD / 0.5
