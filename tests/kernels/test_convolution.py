import itertools
import math

import numpy as np
import pytest
from convolutions import all_three, compare, from_torch, operands
from launching import launch, make_call, window_of
from products import REGISTER_FILES, assert_close, check_epilogue

from opframe.runtime.call import Epilogue
from opframe_kernels.cpu.convolution import direct, winograd
from opframe_kernels.cpu.convolution.direct import plan_conv
from opframe_kernels.cpu.convolution.gradients import plan_input_gradient, plan_weight_gradient
from opframe_kernels.cpu.product import microkernel

DIRECT = (plan_conv, plan_input_gradient, plan_weight_gradient)
WINOGRAD = (winograd.plan_conv, winograd.plan_input_gradient, winograd.plan_weight_gradient)


def compare_random_layers(rank, dtype, count):
    rng = np.random.default_rng(rank)
    for index in range(count):
        kernel, stride, dilation = (rng.integers(1, most + 1, rank) for most in (4, 4, 3))
        pad = rng.integers(0, 4, 2 * rank) * (index % 3 > 0)
        size = np.maximum((kernel - 1) * dilation + 1 - pad[:rank] - pad[rank:], 1) + rng.integers(
            0, 24 // rank**2 + 2, rank
        )
        window = window_of(size.tolist(), kernel, stride, dilation, pad)
        channels, filters = rng.choice([1, 1, 2, 3, 8, 17, 34], 2).tolist()
        compare(DIRECT, window, 1 + index % 3, channels, filters, int(rng.integers(1, 4)), dtype, index % 2 == 0)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_random_layers_match_pytorch(rank, dtype):
    compare_random_layers(rank, dtype, 40)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_borders_apart_from_the_unpadded_middle(rank, monkeypatch):
    monkeypatch.setattr(direct, "LEAST_BYTES_A_BORDER", 0)
    monkeypatch.setattr(direct, "LEAST_MIDDLE", 0)
    rng = np.random.default_rng(rank)
    for index in range(20):
        kernel, stride, dilation = (rng.integers(least, 4, rank) for least in (2, 1, 1))
        window = window_of(rng.integers(9, 14, rank).tolist(), kernel, stride, dilation, rng.integers(0, 3, 2 * rank))
        x, w, b, dy = operands(window, 1 + index % 2, 3, 9, 2)
        options = {"window": window, "group": 2, "constant": True, "epilogue": Epilogue(4, low=0)}
        expected = np.maximum(from_torch(window, x, w, b, dy, 2)[0] + dy, 0)
        assert_close(launch(plan_conv, [x, w, b], [dy.shape], addend=dy, **options), expected, window)


def test_large_images_get_no_padded_copy_and_their_weights_are_packed_once():
    window = window_of((128, 128), 3, 2, pad=1)
    x, w, b, dy = operands(window, 1, 16, 8)
    plan_conv(call := make_call([x, w, b], [dy.shape], window=window, group=1, constant=True))
    assert sum(extra.type.nbytes for extra in call._extras) < x.nbytes / 10
    assert sum(extra.packing is not None for extra in call._extras) == 1


def test_four_spatial_axes():
    window = window_of((3, 4, 3, 5), (2, 1, 2, 3), pad=(1, 0, 0, 1, 0, 0, 1, 1))
    x, w, b, dy = operands(window, 2, 3, 5)
    y, dx, dw = all_three(DIRECT, window, x, w, np.zeros_like(b), dy)
    padded = np.pad(x, [(0, 0), *zip(window.pad_begin, window.pad_end), (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, window.kernel, (1, 2, 3, 4))
    assert_close(y, np.einsum("n...cijkl,mijklc->n...m", windows, w))
    np.testing.assert_allclose([np.vdot(dx, x), np.vdot(dw, w)], np.vdot(y, dy), rtol=1e-4)  # both are adjoints


LARGE_LAYERS = {
    "first": (DIRECT, window_of((61, 70), 7, 2, pad=3), 3, 3, 20),
    "long runs": (DIRECT, window_of((5, 6), 3, 2, pad=1), 1, 400, 50),
    "many runs": (DIRECT, window_of((12, 13), 5, dilation=2, pad=2), 2, 70, 40),
    "many filters": (DIRECT, window_of((7, 7), 1), 2, 300, 700),
    "winograd": (WINOGRAD, window_of((50, 47), 3, pad=1), 3, 40, 56),
    "winograd on few tiles": (WINOGRAD, window_of((13, 13), 3, pad=1), 1, 64, 130),
}


@pytest.fixture
def never_direct(monkeypatch):
    """Winograd's planners fall back on the direct method where it is cheaper, and would then go untested."""
    cost = winograd.Layer.cost
    monkeypatch.setattr(
        winograd.Layer, "cost", lambda layer, side, constant: cost(layer, side, constant) if side else math.inf
    )


@pytest.mark.usefixtures("never_direct")
@pytest.mark.parametrize("name", LARGE_LAYERS)
@pytest.mark.parametrize("constant", [False, True])
def test_many_blocks_give_the_same_bits_on_any_threads(name, constant):
    planners, window, *counts = LARGE_LAYERS[name]
    arrays = operands(window, *counts)
    results = [all_three(planners, window, *arrays, constant=constant, threads=n) for n in (1, 2, 7)]
    for expected, first, *others in zip(from_torch(window, *arrays), *results):
        assert_close(first, expected)
        assert all(np.array_equal(first, other) for other in others)


@pytest.mark.parametrize(("channels", "filters", "group"), [(5, 3, 1), (6, 34, 4), (1, 1, 5), (300, 30, 2)])
def test_epilogue(channels, filters, group):
    window = window_of((9, 14), 3, (1, 2), pad=1)
    x, w, b, dy = operands(window, 2, channels, filters, group)
    check_epilogue(plan_conv, [x, w, b], from_torch(window, x, w, b, dy, group)[0], window=window, group=group)


def test_an_empty_batch_has_a_zero_weight_gradient():
    window = window_of((5, 5), 3, pad=1)
    x, w, _, dy = operands(window, 0, 16, 16)
    dw = launch(plan_weight_gradient, [dy, x], [w.shape], window=window, group=1)
    np.testing.assert_array_equal(dw, np.zeros_like(w), strict=True)


@pytest.mark.parametrize("batch", [0, 1])
def test_winograd_leaves_only_an_empty_batch_to_the_direct_method(batch):
    window = window_of((5, 5), 3, pad=1)
    x, w, _, dy = operands(window, batch, 16, 16)
    program = winograd.plan_weight_gradient(make_call([dy, x], [w.shape], window=window, group=1))
    assert (program is None) == (batch == 0)


def test_no_channels_or_no_filters():
    window = window_of((5, 5), 3, 2, pad=1)
    x, w, b, dy = operands(window, 2, 0, 9)
    assert (launch(plan_conv, [x, w, b], [dy.shape], window=window, group=1) == b).all()
    x, w, b, dy = operands(window, 2, 9, 0)
    assert not launch(plan_input_gradient, [dy, w], [x.shape], window=window, group=1).any()


def test_an_infinity_reaches_only_the_inputs_under_its_window():
    window = window_of((9, 9), 3, 2, pad=1)
    x, w, b, dy = operands(window, 1, 4, 4)
    dy[0, 2, 2, 1] = np.inf
    dx = launch(plan_input_gradient, [dy, w], [x.shape], window=window, group=1)
    np.testing.assert_array_equal(np.isfinite(dx), np.isfinite(from_torch(window, x, w, b, dy)[1]))


def planned_calls(planners, window, batch, channels):
    x, w, b, dy = (
        np.broadcast_to(np.float32(0), (batch, *a.shape[1:]) if a.shape[0] == 1 else a.shape)
        for a in operands(window, 1, channels, channels)
    )
    for planner, inputs, output in zip(planners, ([x, w, b], [dy, w], [dy, x]), (dy, x, w)):
        call = make_call(inputs, [output.shape], window=window, group=1)
        assert planner(call) is not None
        yield call


@pytest.mark.usefixtures("never_direct")
@pytest.mark.parametrize(("planners", "share"), [(DIRECT, 1.2), (WINOGRAD, 0.5)])
def test_workspace_stays_far_under_a_column_buffer(planners, share):
    """That would be 9 times the input. The direct method needs one padded copy of it, and Winograd's no copy."""
    for call in planned_calls(planners, window_of((56, 56), 3, pad=1), 64, 64):
        assert 0 < sum(extra.type.nbytes for extra in call._extras) < share * call.inputs[0].nbytes


@pytest.fixture(params=winograd.SIDES)
def side(request, monkeypatch):
    """Makes Winograd's method the cheapest, with tiles of this side where there is a choice."""
    monkeypatch.setattr(
        winograd.Layer, "cost", lambda _, side, constant: abs(side - request.param) if side else math.inf
    )
    return request.param


def compare_winograd_remainders():
    counts = itertools.cycle([(16, 16), (17, 34), (40, 23), (33, 70), (24, 49)])
    pads = itertools.cycle([1, (2, 0, 0, 3), 2, (0, 1, 4, 1), (3, 3, 0, 0), 1, (1, 2, 1, 0)])
    for index, size in enumerate(itertools.product((1, 2, 3, 4, 9), (2, 3, 4, 5, 14))):
        compare(WINOGRAD, window_of(size, 3, pad=next(pads)), 1 + index % 3, *next(counts), constant=index % 2 == 0)


def test_winograd_with_every_remainder_of_its_tile(side):
    compare_winograd_remainders()


def test_winograd_with_epilogue(side):
    window = window_of((11, 9), 3)
    x, w, b, dy = operands(window, 2, 20, 43)
    y = from_torch(window, x, w, b, dy)[0]
    check_epilogue(winograd.plan_conv, [x, w, b], y, window=window, group=1)
    assert_close(launch(winograd.plan_conv, [x, w, None], [y.shape], window=window, group=1), y - b)


def test_winograd_sums_a_weight_gradient_over_chunks(side, monkeypatch):
    monkeypatch.setattr(winograd, "LEAST_CHUNK", 5)
    monkeypatch.setattr(winograd, "CHUNK_BYTES", 0)
    compare(WINOGRAD, window_of((9, 10), 3, pad=1), 2, 20, 27)


def test_winograd_stays_accurate_on_deep_positive_inputs(side):
    window = window_of((12, 12), 3, pad=1)
    x, w, b, dy = operands(window, 1, 512, 32)
    expected = from_torch(window, abs(x), w, b, dy)[0]
    actual = launch(winograd.plan_conv, [abs(x), w, b], [dy.shape], window=window, group=1)
    assert np.linalg.norm(actual - expected) < 3e-6 * np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("window", "channels", "group"),
    [
        (window_of((20, 20), 3, stride=2), 16, 1),
        (window_of((20, 20), 3, dilation=2), 16, 1),
        (window_of((20, 20), (3, 1)), 16, 1),
        (window_of((20,), 3), 16, 1),
        (window_of((20, 20), 3), 16, 2),
        (window_of((20, 20), 3), 15, 1),
    ],
)
def test_winograd_declines_other_layers(window, channels, group):
    x, w, b, dy = operands(window, 1, channels, 16, group)
    assert winograd.plan_conv(make_call([x, w, b], [dy.shape], window=window, group=group)) is None


@pytest.mark.slow
@pytest.mark.parametrize("name", REGISTER_FILES)
def test_the_tiles_of_other_hosts(name, side, monkeypatch):
    monkeypatch.setattr(microkernel, "REGISTERS", REGISTER_FILES[name])
    compare_random_layers(2, "float32", 20)
    compare_winograd_remainders()
    for planners, window, *counts in LARGE_LAYERS.values():
        compare(planners, window, *counts)
