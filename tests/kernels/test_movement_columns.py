import functools
import itertools

import numpy as np
import pytest

import opframe as of
from opframe import ops
from opframe_kernels.cpu import columns
from opframe_kernels.cpu.copying import runs
from opframe_kernels.cpu.native import host

GUARD = 80


def sample_indices(shape, order, kernel, stride, dilation, pad):
    """For each element of the columns, its flat index in the image, or -1 for padding."""
    index = np.arange(np.prod(shape)).reshape(shape)
    index = index if order == "NCHW" else np.moveaxis(index, -1, 1)
    rank = len(kernel)
    index = np.pad(index, [(0, 0), (0, 0), *zip(pad[:rank], pad[rank:])], constant_values=-1)
    outputs = [(n - (k - 1) * d - 1) // s + 1 for n, k, d, s in zip(index.shape[2:], kernel, dilation, stride)]
    taps = [
        index[(..., *(slice(t * d, t * d + (o - 1) * s + 1, s) for t, d, o, s in zip(tap, dilation, outputs, stride)))]
        for tap in np.ndindex(*kernel)
    ]
    if order == "NCHW":
        return np.stack(taps, 2).reshape(shape[0], -1, *outputs)
    return np.moveaxis(np.concatenate(taps, 1), 1, -1)


def run_guarded(op, inputs, expected, skew, **attrs):
    memory = np.full(expected.size + 2 * GUARD + skew, 99, expected.dtype)
    out = memory[GUARD + skew : -GUARD].reshape(expected.shape)
    op(*inputs, out=out, **attrs)
    assert np.array_equal(out, expected), (inputs[0].shape, attrs)
    assert (memory[: GUARD + skew] == 99).all() and (memory[-GUARD:] == 99).all(), (inputs[0].shape, attrs)


def check(batch, channels, size, order, dtype, **window):
    shape = (batch, channels, *size) if order == "NCHW" else (batch, *size, channels)
    rng = np.random.default_rng(0)
    index = sample_indices(shape, order, **window)
    x = rng.integers(1, 90, shape).astype(dtype)
    skew = sum(shape) % 16
    run_guarded(ops.Im2Col, [x], np.append(x, np.zeros(1, dtype))[index], skew, order=order, **window)
    if dtype in ("float32", "float64"):
        col = rng.integers(1, 90, index.shape).astype(dtype)
        col[index < 0] = np.nan  # padding is dropped, not multiplied by zero
        sums = np.bincount(index.ravel() + 1, col.ravel(), x.size + 1)[1:].astype(dtype).reshape(shape)
        run_guarded(ops.Col2Im, [col, x], sums, skew, order=order, **window)


@pytest.fixture(params=[False, True], ids=["cached", "streamed"])
def batch(request, monkeypatch):
    """Plans are cached by shape, so each path has a batch size of its own."""
    if request.param:
        monkeypatch.setattr(runs, "STREAM_BYTES", 0)
    return 3 if request.param else 2


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32", "float64", "complex128"])
@pytest.mark.parametrize("stride", [1, 2, 3])
def test_every_row_length(batch, dtype, stride):
    for outputs in range(1, 2 * host.lanes(dtype) + 3):
        window = {"kernel": (2, 3), "stride": (1, stride), "dilation": (1, 1), "pad": (1, 1, 0, 1)}
        check(batch, 2, (3, outputs * stride), "NCHW", dtype, **window)


@pytest.mark.parametrize("dtype", ["uint8", "float32", "float64"])
@pytest.mark.parametrize("dilation", [1, 2])
def test_every_channel_count(batch, dtype, dilation):
    for channels in range(1, 2 * host.lanes("float32") + 3):
        window = {"kernel": (2, 3), "stride": (1, 2), "dilation": (1, dilation), "pad": (0, 2, 1, 1)}
        check(batch, channels, (4, 7), "NHWC", dtype, **window)


@pytest.mark.parametrize(("order", "rank"), list(itertools.product(["NCHW", "NHWC"], [1, 2, 3, 4])))
def test_random_windows(batch, order, rank):
    rng = np.random.default_rng(rank)
    for _ in range(25):
        kernel, stride, dilation = (tuple(rng.integers(1, 4, rank).tolist()) for _ in range(3))
        pad = tuple(rng.integers(0, 5, 2 * rank).tolist())
        least = (np.array(kernel) - 1) * dilation + 1 - pad[:rank] - pad[rank:]
        size = (np.maximum(least, 1) + rng.integers(0, 40 // rank**2, rank)).tolist()
        window = {"kernel": kernel, "stride": stride, "dilation": dilation, "pad": pad}
        check(batch, int(rng.integers(1, 4)), size, order, "float32", **window)


@pytest.mark.parametrize("order", ["NCHW", "NHWC"])
def test_images_of_many_bands_and_rows_longer_than_the_stage(batch, order):
    check(batch, 5, (150, 130), order, "float32", kernel=(3, 3), stride=(2, 1), dilation=(2, 1), pad=(1, 2, 3, 0))
    for length in columns.STAGE_BYTES // 4, columns.STAGE_BYTES // 4 + 1:
        check(batch, 1, (length,), order, "float32", kernel=(3,), stride=(1,), dilation=(1,), pad=(1, 1))


@pytest.mark.parametrize("order", ["NCHW", "NHWC"])
def test_an_empty_image_gives_columns_of_padding(order):
    for size in (0, 3), (3, 0):
        check(2, 2, size, order, "int32", kernel=(2, 2), stride=(1, 1), dilation=(1, 1), pad=(1, 1, 1, 1))


@pytest.mark.parametrize("order", ["NCHW", "NHWC"])
def test_col2im_gives_the_same_bits_on_any_number_of_threads(order, request):
    request.addfinalizer(functools.partial(of.set_num_threads, of.get_num_threads()))
    like = np.empty((1, 3, 90, 70) if order == "NCHW" else (1, 90, 70, 3), np.float32)
    window = {"kernel": 5, "pad": 2, "order": order}
    col = np.random.default_rng(0).standard_normal(ops.Im2Col(like, **window).shape, np.float32)
    results = []
    for threads in 1, 2, 5:
        of.set_num_threads(threads)
        results.append(ops.Col2Im(col, like, **window).tobytes())
    assert len(set(results)) == 1
