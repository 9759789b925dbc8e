"""The strided-copy engine on raw programs. Pages without access fence in both arrays."""

import itertools

import numpy as np
import pytest

from opframe.battery.guards import between_pages
from opframe_kernels.cpu.copying import planning, runs
from opframe_kernels.cpu.native import host
from opframe_kernels.cpu.native.tasks import Buffer
from opframe_kernels.cpu.native.threads import Program

DTYPES = ["uint8", "uint16", "float32", "float64", "complex128"]
ROOM = 4 << 20
NOISE = np.random.default_rng(0).integers(1, 120, ROOM, np.uint8)


SOURCE, TARGET = between_pages(ROOM), between_pages(ROOM)
SOURCE[:] = NOISE


def at_end(memory, shape, dtype, gap=0):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return memory[ROOM - gap - size : ROOM - gap].view(dtype).reshape(shape)


def strides(array):
    return [stride // array.itemsize for stride in array.strides]


def check_copy(x, steps=None):
    """Copies into every `steps`-th element of a block, and compares that and the bytes around it."""
    steps = steps or [1] * x.ndim
    shape = [size * abs(step) for size, step in zip(x.shape, steps)]
    gap = x.size % 5 * x.itemsize
    extent = min(int(np.prod(shape)) * x.itemsize + gap + 256, ROOM)
    view = (*(slice(None, None, step) for step in steps), ...)
    y = at_end(TARGET, shape, x.dtype, gap)[view]
    TARGET[-extent:] = 0
    y[...] = x
    expected = TARGET[-extent:].tobytes()
    TARGET[-extent:] = 0
    plan = planning.copy_steps(Buffer(0, x.dtype), Buffer(1, x.dtype), x.shape, strides(x), strides(y))
    Program(plan, 2)(x, y)
    assert TARGET[-extent:].tobytes() == expected, (x.shape, strides(x), steps)


@pytest.fixture(params=[False, True], ids=["cached", "streamed"])
def path(request, monkeypatch):
    if request.param:
        monkeypatch.setattr(runs, "STREAM_BYTES", 0)


def for_each_width(test):
    """Every width compiles its own tiles, so only float32 is quick."""
    marked = [pytest.param(dtype, marks=() if dtype == "float32" else pytest.mark.slow) for dtype in DTYPES]
    return pytest.mark.parametrize("dtype", marked)(test)


@for_each_width
def test_transposes_with_every_remainder(path, dtype):
    sizes = range(1, max(host.lanes(dtype), 8) * 2 + 2)
    for rows, columns in itertools.product(sizes, sizes):
        check_copy(at_end(SOURCE, (3, rows, columns), dtype).swapaxes(1, 2))


@pytest.mark.parametrize("dtype", DTYPES)
def test_transposes_of_many_boxes(path, dtype):
    for shape in (301, 259), (3, 9001), (9001, 3), (1024, 70), (70, 1024):
        check_copy(at_end(SOURCE, shape, dtype).T)


def test_runs_of_every_length(path):
    for length in [*range(1, 3 * host.CACHE_LINE), *range(runs.LONG_RUN - 1, runs.LONG_RUN + 66), 100_003]:
        check_copy(at_end(SOURCE, (3, 5, length), "uint8").swapaxes(0, 1))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("step", [-1, 0, 2, 3])
def test_stepped_rows_of_every_length(dtype, step):
    for length in range(1, 2 * host.lanes(dtype) + 2):
        span = (length - 1) * abs(step) + 1
        first = SOURCE[: 3 * span * np.dtype(dtype).itemsize].view(dtype).reshape(3, span)
        for rows in first, at_end(SOURCE, (3, span), dtype):
            check_copy(rows[:, ::step] if step else np.broadcast_to(rows, (3, length)))


@for_each_width
def test_random_views(path, dtype):
    rng = np.random.default_rng(1)
    checked = 0
    while checked < 150:
        shape = rng.choice([1, 2, 3, 8, 17, 40, 131], rng.integers(0, 7))
        steps = rng.choice([1] * 8 + [-1, 2], shape.size).tolist()
        if np.prod(shape * np.abs(steps)) * np.dtype(dtype).itemsize > ROOM // 4:
            continue
        view = (*(slice(None, None, rng.choice([1] * 5 + [-1, 2])) for _ in shape), ...)
        x = at_end(SOURCE, shape, dtype)[view]
        order = rng.permutation(shape.size)
        check_copy(x.transpose(order), [steps[axis] for axis in order])
        checked += 1


def test_rank_12(path):
    check_copy(at_end(SOURCE, (2, 3) * 6, "float32").T)


@pytest.mark.parametrize("dtype", ["bool", "float16", "float32", "int64", "complex128"])
def test_fill_sets_only_its_view(path, dtype):
    for columns in 1, 3, 67, 20_000:
        y, expected = np.zeros((2, 5, columns + 2), dtype)
        view = y[1:-1, 1:-1]
        expected[1:-1, 1:-1] = -3
        Program(planning.fill_steps(Buffer(0, dtype), view.shape, strides(view), -3), 2)(view)
        assert np.array_equal(y, expected)
