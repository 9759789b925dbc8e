import itertools

import numpy as np
import pytest
from launching import channels_last, launch, window_of

import opframe as of
from opframe import ops
from opframe_kernels.cpu import pooling
from opframe_kernels.cpu.native import host

torch = pytest.importorskip("torch")
LANES = host.lanes("float32")
nan, inf = np.nan, np.inf


def max_pool(x, window, threads=2):
    return launch(pooling.plan_max_pool, [x], [(len(x), *window.output, x.shape[-1])], window, threads)


def all_four(x, dy, window, count_include_pad, threads=2):
    options = {"window": window, "threads": threads, "count_include_pad": count_include_pad}
    return (
        max_pool(x, window, threads),
        launch(pooling.plan_max_pool_gradient, [dy, x], [x.shape], **options),
        launch(pooling.plan_average_pool, [x], [dy.shape], **options),
        launch(pooling.plan_average_pool_gradient, [dy], [x.shape], **options),
    )


def operands(window, channels, dtype="float32"):
    """Few distinct values, so that windows have ties."""
    rng = np.random.default_rng(channels)
    x = rng.integers(-9, 9, (2, *window.size, channels)).astype(dtype)
    return x, rng.standard_normal((2, *window.output, channels)).astype(dtype)


def by_definition(x, dy, w, count_include_pad):
    top, mean, top_gradient, mean_gradient = np.full_like(dy, -inf), *map(np.zeros_like, (dy, x, x))
    for output in np.ndindex(*w.output):
        axes = [
            o * s - p + d * np.arange(k) for o, s, p, d, k in zip(output, w.stride, w.pad_begin, w.dilation, w.kernel)
        ]
        inside = list(itertools.product(*(a[(a >= 0) & (a < size)] for a, size in zip(axes, w.size))))
        padded = np.prod([(a < size + end).sum() for a, size, end in zip(axes, w.size, w.pad_end)])
        if inside:
            values, at = np.stack([x[:, *pixel] for pixel in inside]), (slice(None), *output)
            divisor = padded if count_include_pad else len(inside)
            top[at], mean[at] = values.max(0), values.sum(0) / divisor
            for tap, pixel in enumerate(inside):
                top_gradient[:, *pixel] += dy[at] * (values.argmax(0) == tap)
                mean_gradient[:, *pixel] += dy[at] / divisor
    return top, top_gradient, mean, mean_gradient


def compare(window, channels, count_include_pad=False, dtype="float32"):
    arguments = (*operands(window, channels, dtype), window, count_include_pad)
    tolerance = 1e-5 if dtype == "float32" else 1e-13
    for got, want in zip(all_four(*arguments), by_definition(*arguments)):
        np.testing.assert_allclose(got, want, tolerance, tolerance, err_msg=str(window))


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("ceil_mode", [False, True])
@pytest.mark.parametrize(("kernel", "stride", "pad"), [(3, 2, 1), (3, 1, 1), (2, 2, 0), (7, 1, 0), (3, 4, 1)])
def test_against_pytorch(rank, ceil_mode, kernel, stride, pad):
    window = window_of((8, 11, 7)[:rank], kernel, stride, pad=pad, ceil_mode=ceil_mode)
    x, dy = operands(window, 5 * LANES + 3)
    tx, tdy = (torch.tensor(np.moveaxis(a, -1, 1), requires_grad=True) for a in (x, dy))
    top = getattr(torch.nn.functional, f"max_pool{rank}d")(tx, kernel, stride, pad, ceil_mode=ceil_mode)
    for include in (False, True):
        mean = getattr(torch.nn.functional, f"avg_pool{rank}d")(tx, kernel, stride, pad, ceil_mode, include)
        expected = [t for y in (top, mean) for t in (y, *torch.autograd.grad(y, tx, tdy, retain_graph=True))]
        for got, want in zip(all_four(x, dy, window, include), expected):
            np.testing.assert_allclose(got, channels_last(want.detach()), 1e-5, 1e-5)


@pytest.mark.parametrize("rank", [1, 2, 3, 4])
def test_random_windows(rank):
    rng = np.random.default_rng(rank)
    for turn in range(60 // rank**2):
        kernel, stride, dilation = rng.integers(1, 5, (3, rank))
        pad = rng.integers(0, 7 - rank, 2 * rank)
        size = np.maximum((kernel - 1) * dilation + 1 - pad[:rank] - pad[rank:], 1) + rng.integers(0, 7 - rank, rank)
        compare(window_of(size.tolist(), kernel, stride, dilation, pad, ceil_mode=turn & 1), LANES + 1, turn & 2)


def test_every_remainder_of_the_vector():
    for channels in [1, *range(LANES, 5 * LANES + 2)]:
        compare(window_of((4, 5), 3, 2, pad=1), channels)


@pytest.mark.slow
@pytest.mark.parametrize("channels", range(2, LANES))
def test_fewer_channels_than_lanes(channels):
    compare(window_of((4, 5), 3, 2, pad=1), channels)


def test_float64():
    compare(window_of((6, 5), 3, 2, pad=1, ceil_mode=True), 19, dtype="float64")


@pytest.mark.parametrize(("dtype", "channels"), [("int8", 4 * host.VECTOR_BYTES + 3), ("uint8", 3)])
def test_bytes_and_windows_of_only_padding(dtype, channels):
    window, limits = window_of((5, 6), 2, 2, pad=3), np.iinfo(dtype)
    x = np.random.default_rng(0).integers(limits.min, limits.max, (2, 5, 6, channels), dtype, endpoint=True)
    want = by_definition(x.astype(float), np.zeros((2, *window.output, channels)), window, False)[0]
    np.testing.assert_array_equal(max_pool(x, window), np.maximum(want, limits.min))


@pytest.mark.parametrize("channels", [1, LANES])
@pytest.mark.parametrize(
    ("values", "attrs", "largest", "winners"),
    [
        (range(1, 7), {"kernel": 3, "stride": 2, "ceil_mode": True}, [3, 5, 6], [2, 4, 5]),
        (range(1, 8), {"kernel": 3, "stride": 4, "pad": 1, "ceil_mode": True}, [2, 6], [1, 5]),
        ([1, nan, nan, 2, -inf, -inf], {"kernel": 2, "stride": 2}, [nan, nan, -inf], [1, 2, 4]),
        ([nan, nan, inf, -inf, inf, 3], {"kernel": 3, "stride": 3}, [nan, inf], [0, 4]),
        ([-3, -2], {"kernel": 2, "pad": 1}, [-3, -2, -2], [0, 1, 1]),
        ([5, 5, 1, 3], {"kernel": 2, "stride": 2}, [5, 3], [0, 3]),
    ],
)
def test_edge_cases_of_the_maximum(values, attrs, largest, winners, channels):
    x, window = np.float32(values)[None, :, None].repeat(channels, 2), window_of((len(values),), **attrs)
    y = max_pool(x, window)
    np.testing.assert_array_equal(y[0, :, -1], largest)
    dx = launch(pooling.plan_max_pool_gradient, [np.ones_like(y), x], [x.shape], window)
    np.testing.assert_array_equal(dx[0, :, -1], np.bincount(winners, minlength=len(values)))


def test_huge_kernel_and_pad():
    huge = 2**31 - 1
    window = window_of((3, 3, 3), huge, pad=huge // 2)
    x, dy = operands(window, LANES)
    top, top_gradient, mean, mean_gradient = all_four(x, dy, window, False)
    space = {"axis": (1, 2, 3), "keepdims": True}
    assert (top == x.max(**space)).all()
    np.testing.assert_allclose(mean - x.mean(**space), 0, atol=1e-5)
    np.testing.assert_allclose(top_gradient.sum(**space), dy.sum(**space), atol=1e-5)
    np.testing.assert_allclose(mean_gradient - dy.mean(**space), 0, atol=1e-5)


@pytest.mark.parametrize("attrs", [{"kernel": 3, "pad": 1}, {"kernel": 2, "stride": 3, "dilation": 2, "pad": 5}])
def test_tall_images(attrs):
    compare(window_of((50, 3), **attrs), LANES + 1)


def test_empty_image_with_padding():
    compare(window_of((0, 3), 2, pad=1), LANES)


def test_threads_do_not_change_results():
    window = window_of((61, 30), 3, 2, pad=1)
    arguments = (*operands(window, 5 * LANES + 1), window, False)
    for alone, shared in zip(all_four(*arguments, threads=1), all_four(*arguments, threads=3)):
        np.testing.assert_array_equal(alone, shared)


@pytest.mark.parametrize(("op", "first"), [("MaxPool", 0), ("AveragePool", 2)])
def test_channels_first_in_a_net(op, first):
    window = window_of((7, 6), 3, 2, pad=1)
    arrays = operands(window, 4 * LANES)
    feeds = {name: np.moveaxis(array, -1, 1) for name, array in zip(("x", "dy"), arrays)}
    net = of.Net("pool")
    x, dy = (net.input(name, array.shape, "float32") for name, array in feeds.items())
    y = getattr(ops, op)(x, kernel=3, stride=2, pad=1)
    net.output("y", y)
    net.output("dx", *of.grad(y, [x], seed=dy))
    for got, want in zip(of.compile(net)(feeds).values(), by_definition(*arrays, window, False)[first:]):
        np.testing.assert_allclose(channels_last(got), want, 1e-5, 1e-5)
