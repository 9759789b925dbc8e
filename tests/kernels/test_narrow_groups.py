import numpy as np
import pytest
from convolutions import all_three, compare, from_torch, operands
from launching import launch, make_call, window_of
from products import REGISTER_FILES, assert_close, check_epilogue

import opframe as of
from opframe import ops
from opframe_kernels.cpu.convolution import narrow
from opframe_kernels.cpu.convolution.direct import plan_conv
from opframe_kernels.cpu.convolution.gradients import plan_input_gradient
from opframe_kernels.cpu.product import microkernel

NARROW = (narrow.plan_conv, narrow.plan_input_gradient, narrow.plan_weight_gradient)


def random_windows(count):
    rng = np.random.default_rng(count)
    for index in range(count):
        kernel, stride, dilation = (rng.integers(1, most + 1, 2) for most in (4, 3, 2))
        pad = rng.integers(0, 4, 4) * (index % 3 > 0)
        size = np.maximum((kernel - 1) * dilation + 1 - pad[:2] - pad[2:], 1) + rng.integers(0, 14, 2)
        yield index, window_of(size.tolist(), kernel, stride, dilation, pad)


def compare_groups(width):
    for index, window in random_windows(24):
        compare(NARROW, window, 1 + index % 3, width, width, (4, 5, 7, 13)[index % 4], constant=index % 2 == 0)


def compare_first_layers(filters):
    for index, window in random_windows(32):
        x, w, b, dy = operands(window, 1 + index % 3, 1 + index % 4, filters)
        dx = launch(narrow.plan_input_gradient, [dy, w], [x.shape], window=window, group=1)
        _, expected_dx, expected_dw = from_torch(window, x, w, b, dy)
        assert_close(dx, expected_dx, window)
        if window.dilation[1] == 1 and window.kernel[1] * x.shape[-1] >= 4:
            dw = launch(narrow.plan_weight_gradient, [dy, x], [w.shape], window=window, group=1)
            assert_close(dw, expected_dw, window)


@pytest.mark.parametrize("width", [4, *(pytest.param(width, marks=pytest.mark.slow) for width in (8, 16))])
def test_random_layers_match_pytorch(width):
    compare_groups(width)


def test_the_gradients_of_a_first_layer():
    compare_first_layers(48)
    compare_first_layers(12)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "width", "filters"), [("sse", 8, 12), ("avx512", 4, 24), ("avx512", 8, 32)])
def test_the_vectors_of_other_hosts(name, width, filters, monkeypatch):
    """A group may be wider than a vector, or a vector may hold several."""
    monkeypatch.setattr(microkernel, "REGISTERS", REGISTER_FILES[name])
    compare_groups(width)
    compare(NARROW, window_of((5, 6), 3), 2, 4, 4, 3)  # fewer channels than some vectors have
    compare_first_layers(filters)


@pytest.mark.slow
def test_the_weight_gradient_of_wider_groups():
    compare((plan_conv, plan_input_gradient, narrow.plan_weight_gradient), window_of((9, 8), 3, pad=1), 4, 32, 32, 3)


def test_many_blocks_give_the_same_bits_on_any_threads():
    window = window_of((31, 29), 3, (1, 2), pad=1)
    arrays = operands(window, 2, 4, 4, 11)
    results = [all_three(NARROW, window, *arrays, 11, threads=n) for n in (1, 2, 7)]
    for expected, first, *others in zip(from_torch(window, *arrays, 11), *results):
        assert_close(first, expected)
        assert all(np.array_equal(first, other) for other in others)


def test_epilogue():
    window = window_of((9, 14), 3, (1, 2), pad=1)
    x, w, b, dy = operands(window, 2, 4, 4, 11)
    y = from_torch(window, x, w, b, dy, 11)[0]
    check_epilogue(narrow.plan_conv, [x, w, b], y, window=window, group=11)
    assert_close(launch(narrow.plan_conv, [x, w, None], [y.shape], window=window, group=11), y - b)


def test_an_infinity_stays_in_its_group_and_its_windows():
    window = window_of((9, 9), 3, 2, pad=1)
    x, w, b, dy = operands(window, 1, 4, 4, 6)
    x[0, 4, 5, 9] = dy[0, 2, 2, 14] = np.inf
    for actual, expected in zip(all_three(NARROW, window, x, w, b, dy, 6), from_torch(window, x, w, b, dy, 6)):
        np.testing.assert_array_equal(np.isfinite(actual), np.isfinite(expected))


def test_a_layer_writes_into_its_concat():
    window = window_of((6, 7), 3, pad=1)
    x, w, b, dy = operands(window, 2, 4, 4, 5)
    net = of.Net()
    features = net.input("x", x.shape)
    y = ops.Tanh(ops.Conv(features, net.param("w", w), net.param("b", b), pad=1, group=5, order="NHWC"))
    net.output("y", ops.Concat(features, y, axis=3))
    run, expected = of.compile(net), np.tanh(from_torch(window, x, w, b, dy, 5)[0])
    assert_close(run({"x": x})["y"], np.concatenate([x, expected], 3))
    assert "into its Concat" in str(run)


@pytest.mark.parametrize(
    ("window", "batch", "channels", "filters", "group"),
    [
        (window_of((9, 9), 3), 1, 8, 8, 1),
        (window_of((9, 9), 3), 1, 6, 6, 4),
        (window_of((9, 9), 3), 1, 4, 8, 4),
        (window_of((9, 9), 3), 1, 3, 2, 1),
        (window_of((9, 9), 3), 0, 4, 4, 4),
        (window_of((9,), 3), 1, 4, 4, 4),
        (window_of((13, 13), 12), 1, 4, 4, 4),
    ],
)
def test_other_layers_are_declined(window, batch, channels, filters, group):
    x, w, b, dy = operands(window, batch, channels, filters, group)
    for planner, inputs, output in zip(NARROW, ([x, w, b], [dy, w], [dy, x]), (dy, x, w)):
        assert planner(make_call(inputs, [output.shape], window=window, group=group)) is None
