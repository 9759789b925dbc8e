import numpy as np
import pytest
from launching import channels_last, launch, window_of
from products import check_epilogue

from opframe import ops
from opframe.loops.tracing import trace
from opframe.runtime.call import Access, Call, Epilogue
from opframe.schema.tensor import ArrayType
from opframe_kernels.cpu.convolution.depthwise import plan_depthwise, plan_depthwise_input_gradient
from opframe_kernels.cpu.convolution.depthwise_gradient import plan_depthwise_weight_gradient
from opframe_kernels.cpu.native import host

torch = pytest.importorskip("torch")
LANES = host.lanes("float32")


def all_three(x, w, b, dy, window, threads=2):
    options = {"window": window, "threads": threads, "group": x.shape[-1]}
    return (
        launch(plan_depthwise, [x, w, b], [dy.shape], **options),
        launch(plan_depthwise_input_gradient, [dy, w], [x.shape], **options),
        launch(plan_depthwise_weight_gradient, [dy, x], [w.shape], **options),
    )


def operands(window, channels, batch=2, dtype="float32"):
    rng = np.random.default_rng(channels)
    shapes = (
        (batch, *window.size, channels),
        (channels, *window.kernel, 1),
        channels,
        (batch, *window.output, channels),
    )
    return [rng.standard_normal(shape).astype(dtype) for shape in shapes]


def compare(window, channels, batch=2, dtype="float32"):
    x, w, b, dy = operands(window, channels, batch, dtype)
    tx, tw, tdy = (torch.tensor(np.moveaxis(a, -1, 1), dtype=torch.float64, requires_grad=True) for a in (x, w, dy))
    pads = [pad for pair in zip(window.pad_begin[::-1], window.pad_end[::-1]) for pad in pair]
    conv = getattr(torch.nn.functional, f"conv{len(window.size)}d")
    y = conv(
        torch.nn.functional.pad(tx, pads), tw, torch.tensor(b).double(), window.stride, 0, window.dilation, channels
    )
    tolerance = 1e-4 if dtype == "float32" else 1e-12
    for got, want in zip(all_three(x, w, b, dy, window), (y, *torch.autograd.grad(y, (tx, tw), tdy))):
        np.testing.assert_allclose(got, channels_last(want.detach()), tolerance, tolerance, err_msg=str(window))


@pytest.mark.parametrize(
    ("side", "stride"),
    [(3, 1), (3, 2), (5, 2), *(pytest.param(*p, marks=pytest.mark.slow) for p in [(5, 1), (7, 1), (7, 2)])],
)
def test_usual_windows_with_any_pads(side, stride):
    rng = np.random.default_rng(side)
    for _ in range(12):
        size = rng.integers(side + 6, side + 12, 2).tolist()
        compare(
            window_of(size, side, (rng.integers(1, 4), stride), (1 + (side == 3), 1), rng.integers(0, side + 2, 4)),
            LANES + 3,
        )
        compare(window_of(size, side, stride, pad=rng.integers(0, side + 2, 4)), LANES + 3)
    for size in range(1, 9):
        compare(window_of((size, size), side, stride, pad=side // 2), 2 * LANES)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_random_windows(rank):
    rng = np.random.default_rng(rank)
    for _ in range(25):
        kernel, stride, dilation = rng.integers(1, 5, (3, rank))
        pad = rng.integers(0, 6, 2 * rank)
        size = np.maximum((kernel - 1) * dilation + 1 - pad[:rank] - pad[rank:], 1) + rng.integers(0, 7, rank)
        compare(window_of(size.tolist(), kernel, stride, dilation, pad), int(rng.integers(LANES, 6 * LANES)))


@pytest.mark.parametrize("window", [window_of((5, 6), 3, pad=1), window_of((5, 6), 2, 2, pad=1)])
def test_every_remainder_of_the_vector(window):
    for channels in range(LANES, 5 * LANES + 2):
        compare(window, channels)


@pytest.mark.parametrize("channels", [1, *(pytest.param(c, marks=pytest.mark.slow) for c in range(2, LANES))])
def test_fewer_channels_than_lanes(channels):
    compare(window_of((5, 6), 3, pad=1), channels)
    compare(window_of((5, 6), 2, 2), channels)


def test_float64():
    compare(window_of((9, 8), 3, 2, pad=1), 11, dtype="float64")


@pytest.mark.parametrize("window", [window_of((30, 29), 3, pad=1), window_of((30, 29), 2, 2, pad=1)])
def test_threads_do_not_change_results(window):
    arrays = operands(window, 5 * LANES + 1, batch=3)
    for alone, shared in zip(all_three(*arrays, window, threads=1), all_three(*arrays, window, threads=3)):
        np.testing.assert_array_equal(alone, shared)


@pytest.mark.parametrize("window", [window_of((20, 21), 3, pad=1), window_of((40, 41), 2, 2)])
def test_epilogue_runs_once_and_keeps_nan(window):
    x, w, _, addend = operands(window, 2 * LANES + 3)
    x[0, 2, 2, 1] = np.nan
    options = {"window": window, "group": x.shape[-1]}
    plain = launch(plan_depthwise, [x, w, None], [addend.shape], **options)
    epilogue = Epilogue(4, -1, 2, trace(lambda v: v * v + v, [x.dtype], x.dtype))
    fused = launch(plan_depthwise, [x, w, None], [addend.shape], epilogue=epilogue, addend=addend, **options)
    clipped = np.clip(plain + addend, -1, 2)
    assert np.isnan(plain).sum() == (9 if window.kernel == (3, 3) else 1)
    np.testing.assert_allclose(fused, clipped * clipped + clipped, 1e-5, 1e-5)


def test_empty_batch_gives_a_zero_weight_gradient():
    window = window_of((5, 5), 3)
    x, w, _, dy = operands(window, LANES, batch=0)
    assert not launch(plan_depthwise_weight_gradient, [dy, x], [w.shape], window, group=LANES).any()


def test_input_of_only_padding_gives_the_bias():
    window = window_of((0, 6), 3, pad=2)
    x, w, b, dy = operands(window, LANES)
    y, _, dw = all_three(x, w, b, dy, window)
    assert (y == b).all()
    assert not dw.any()


@pytest.mark.parametrize(
    ("auto_pad", "expected"), [("SAME_UPPER", [30, 41, 52, 63, 4, 5]), ("SAME_LOWER", [20, 30, 41, 52, 63, 4])]
)
def test_same_padding_with_dilation(auto_pad, expected):
    x, w = np.arange(1, 7, dtype="float32").reshape(1, 6, 1), np.float32([[[1], [10]]])
    window = window_of((6,), 2, dilation=3, auto_pad=auto_pad)
    assert launch(plan_depthwise, [x, w, None], [x.shape], window, group=1).ravel().tolist() == expected


@pytest.mark.parametrize(("weights", "channels"), [((8, 3, 1), 4), ((4, 3, 2), 8)])
def test_other_groupings_are_declined(weights, channels):
    x, w, y = (ArrayType(shape, np.dtype("float32")) for shape in [(1, 5, channels), weights, (1, 3, weights[0])])
    assert plan_depthwise(Call("Conv", [x, w, None], [y], {"group": 4}, "cpu", 1, window_of((5,), 3))) is None


def test_channels_first_through_the_ops():
    x, w, b, _ = (np.moveaxis(a, -1, min(a.ndim - 1, 1)) for a in operands(window_of((6, 7), 3), LANES))
    want = torch.nn.functional.conv2d(*map(torch.tensor, (x, w, b)), padding=1, groups=LANES)
    np.testing.assert_allclose(ops.Conv(x, w, b, pad=1, group=LANES), want, 1e-5, 1e-5)


@pytest.mark.parametrize(
    ("groups", "width", "window"),
    [
        (3, LANES + 3, window_of((23, 9), 3, pad=1)),
        pytest.param(8, 3, window_of((9, 11), 3, 2, pad=1), marks=pytest.mark.slow),
        pytest.param(2, LANES, window_of((300,), 4), marks=pytest.mark.slow),
    ],
)
def test_a_shuffle_of_the_input_goes_into_the_store(groups, width, window):
    def plan_shuffled(call):
        call._accesses = [Access(shuffled=groups)]
        return plan_depthwise(call)

    x, w, b, dy = operands(window, groups * width)
    options = {"window": window, "group": groups * width}
    shuffled = x.reshape(*x.shape[:-1], groups, width).swapaxes(-1, -2).reshape(x.shape)
    expected = launch(plan_depthwise, [shuffled, w, b], [dy.shape], **options)
    np.testing.assert_allclose(launch(plan_shuffled, [x, w, b], [dy.shape], **options), expected, atol=1e-5)
    check_epilogue(plan_shuffled, [x, w, b], expected, **options)
