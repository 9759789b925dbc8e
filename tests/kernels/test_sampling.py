import itertools

import numpy as np
import pytest
from launching import channels_last, launch

import opframe as of
from opframe import ops
from opframe_kernels.cpu.native import host
from opframe_kernels.cpu.sampling.planners import plan_grid_sample, plan_grid_sample_gradient

torch = pytest.importorskip("torch")
LANES = host.lanes("float32")
PADDINGS = ["zeros", "border", "reflection"]
ORDERS = ["NCHW", "NHWC"]
VARIANTS = [
    (2, "linear"),
    (2, "nearest"),
    (2, "cubic"),
    (3, "linear"),
    pytest.param(3, "nearest", marks=pytest.mark.slow),
]


def run(x, grid, dy, order="NCHW", wanted=(True, True), **attrs):
    """Y, dX and dgrid. Arguments and results are channels first."""
    attrs = {"mode": "linear", "padding_mode": "zeros", "align_corners": False, "order": order} | attrs
    if order == "NHWC":
        x, dy = channels_last(x), channels_last(dy)
    y = launch(plan_grid_sample, [x, grid], [dy.shape], **attrs)
    shapes = [array.shape if want else None for array, want in zip((x, grid), wanted)]
    dx, dgrid = launch(plan_grid_sample_gradient, [dy, x, grid], shapes, **attrs)
    return *(np.moveaxis(a, -1, 1) if order == "NHWC" and a is not None else a for a in (y, dx)), dgrid


def operands(channels, size, points, batch=2, dtype="float32"):
    rng = np.random.default_rng(channels)
    x, dy = (rng.standard_normal((batch, channels, *shape)).astype(dtype) for shape in (size, points))
    return x, (1.2 * rng.standard_normal((batch, *points, len(size)))).astype(dtype), dy


def compare(x, grid, dy, order, mode="linear", padding_mode="zeros", align_corners=False):
    tx, tgrid = (torch.tensor(a, requires_grad=True) for a in (x, grid))
    name = mode if mode == "nearest" else f"bi{mode}"
    y = torch.nn.functional.grid_sample(tx, tgrid, name, padding_mode, align_corners)
    expected = (y.detach(), *torch.autograd.grad(y, (tx, tgrid), torch.tensor(dy)))
    tolerance = 5e-4 if x.dtype == np.float32 else 1e-11
    attrs = {"mode": mode, "padding_mode": padding_mode, "align_corners": align_corners}
    for got, want in zip(run(x, grid, dy, order, **attrs), expected):
        np.testing.assert_allclose(got, want, tolerance, tolerance, err_msg=str(attrs))


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(("rank", "mode"), VARIANTS)
def test_against_pytorch(rank, mode, order):
    for channels, size in itertools.product([3, LANES + 3], [(5, 7, 4), (1, 2, 1)]):
        arrays = operands(channels, size[:rank], (13, 11, 2)[:rank])
        for padding, aligned in itertools.product(PADDINGS, [False, True]):
            compare(*arrays, order, mode, padding, aligned)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("mode", ["linear", "nearest", "cubic"])
def test_points_on_pixels_edges_and_halves(mode, order):
    grid = np.stack(np.meshgrid(*[np.arange(-28, 29, dtype="float32") / 8] * 2), -1)[None]
    for channels, padding, aligned in itertools.product([3, LANES], PADDINGS, [False, True]):
        x, _, dy = operands(channels, (4 + aligned, 4 + aligned), grid.shape[1:3], batch=1)
        compare(x, grid, dy, order, mode, padding, aligned)


@pytest.mark.parametrize("order", ["NCHW", pytest.param("NHWC", marks=pytest.mark.slow)])
def test_float64(order):
    for padding in PADDINGS:
        compare(*operands(7, (5, 6), (9, 7), dtype="float64"), order, padding_mode=padding)


@pytest.mark.parametrize("order", ORDERS)
def test_every_remainder_of_channels_and_points(order):
    for count in range(1, 5 * LANES + 2):
        compare(*operands(count, (4, 5), (1, count)), order)


def test_a_batch_that_is_transposed_in_parts(monkeypatch):
    x, grid, dy = operands(LANES + 1, (6, 5), (4, 7), batch=11)
    monkeypatch.setattr(host, "L2_BYTES", 2 * (x[0].nbytes + dy[0].nbytes))
    compare(x, grid, dy, "NCHW")


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("channels", [3, 2 * LANES + 1])
def test_threads_and_unwanted_outputs_do_not_change_results(order, channels):
    arrays = operands(channels, (9, 11), (40, 41), batch=1)
    y, dx, dgrid = run(*arrays, order, threads=1)
    for threads in (2, 3):
        np.testing.assert_equal(run(*arrays, order, (True, False), threads=threads), (y, dx, None))
        np.testing.assert_equal(run(*arrays, order, (False, True), threads=threads), (y, None, dgrid))


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(("rank", "mode"), VARIANTS)
def test_wild_grid_values_stay_in_bounds(rank, mode, order):
    wild = [0, 3e9, -3e9, 1e19, 1e30, -1e30, 3.4e38, np.inf, -np.inf, np.nan]
    grid = np.stack(np.meshgrid(*[np.float32(wild)] * rank), -1)[None]
    for channels, padding, aligned in itertools.product([3, LANES], PADDINGS, [False, True]):
        x, _, dy = operands(channels, (3, 1, 2)[:rank], grid.shape[1:-1], batch=1)
        results = run(x, grid, dy, order, mode=mode, padding_mode=padding, align_corners=aligned)
        assert all(np.isfinite(result).all() for result in results)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("channels", [3, LANES])
def test_infinite_pixels_do_not_leak_outside(order, channels):
    x, grid, dy = operands(channels, (2, 2), (3, 3))
    for result in run(np.full_like(x, np.inf), np.abs(grid) + 2, dy, order):
        assert not result.any()


@pytest.mark.parametrize(("padding", "expected"), [("zeros", [2.5, 0]), ("border", [2.5, 3])])
def test_huge_coordinate(padding, expected):
    x, grid = np.float32([[[[1, 2], [3, 4]]]]), np.float32([[[[0, 0], [1e30, 0]]]])
    assert run(x, grid, np.ones((1, 1, 1, 2), "float32"), padding_mode=padding)[0].ravel().tolist() == expected


@pytest.mark.parametrize("order", ORDERS)
def test_a_cubic_point_beyond_the_border_has_a_gradient_of_exactly_zero(order):
    x, grid, dy = operands(3, (127, 9), (4, 5))
    grid[..., 1] = np.abs(grid[..., 1]) + 1.1
    dgrid = run(x, grid, dy, order, mode="cubic", padding_mode="border")[2]
    assert dgrid[..., 0].any() and not dgrid[..., 1].any()


@pytest.mark.parametrize("padding", PADDINGS)
def test_aligned_axis_of_one_pixel(padding):
    x, grid = np.float32([[[[1, 2, 4]]]]), np.float32([[[[0.5, 0.7]]]])
    assert run(x, grid, np.ones((1, 1, 1, 1), "float32"), padding_mode=padding, align_corners=True)[0] == 3


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(("channels", "points"), [(0, (2, 2)), (LANES, (0, 2))])
def test_empty_upstream_gives_zero_gradients(order, channels, points):
    _, dx, dgrid = run(*operands(channels, (3, 3), points), order)
    assert not dx.any()
    assert not dgrid.any()


@pytest.mark.parametrize("wanted", [0, 1])
def test_one_gradient_in_a_net_with_a_permuted_grid(wanted):
    x, grid, dy = operands(3, (5, 6), (4, 7))
    feeds = {"x": x, "grid": np.asfortranarray(grid), "dy": dy}
    net = of.Net("sample")
    *inputs, seed = (net.input(name, array.shape, "float32") for name, array in feeds.items())
    net.output("gradient", *of.grad(ops.GridSample(*inputs), [inputs[wanted]], seed=seed))
    np.testing.assert_array_equal(of.compile(net)(feeds)["gradient"], run(x, grid, dy)[1 + wanted])
