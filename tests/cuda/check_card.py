"""What only a card can show. The simulator rehearses it at small sizes."""

import numpy as np
import pytest
from calls import data

import opframe as of
from opframe import ops
from opframe_kernels.cuda import compat

needs_card = pytest.mark.skipif(compat.SIMULATED, reason="the simulator cannot read other libraries' arrays")


def test_a_tensor_of_over_2_to_the_31_elements(cuda, rng):
    rows, columns = (37, 41) if compat.SIMULATED else (2**16 + 3, 2**15 + 5)
    down, across = rng.integers(0, 256, (rows, 1), np.uint8), rng.integers(0, 256, columns, np.uint8)
    flipped = ops.Transpose(ops.Add(cuda.to_device(down), cuda.to_device(across)))
    assert np.array_equal(flipped.copy_to_host(), across[:, None] + down.T)
    totals = ops.ReduceSum(flipped, axes=1, keepdims=False).copy_to_host()
    np.testing.assert_array_equal(totals, (across.astype(int) * rows + int(down.sum())) % 256)
    last = ops.Gather(flipped, cuda.to_device(np.array([-1])))
    np.testing.assert_array_equal(last.copy_to_host(), across[-1] + down.T)


def test_a_long_queue_is_handed_from_one_stream_to_another(cuda):
    size, turns = (8, 3) if compat.SIMULATED else (1 << 26, 100)
    first, second = cuda.stream(), cuda.stream()
    x = cuda.to_device(np.zeros(size, np.float32), first)
    for _ in range(turns):
        x = ops.Add(x, 1, stream=first)
    net = of.Net("extremes")
    blob = net.input("x", x.shape, x.dtype)
    net.output("spread", ops.Concat(ops.ReduceMax(blob), -ops.ReduceMax(-blob), axis=0))
    spread = of.compile(net, device="cuda")({"x": x}, stream=second)["spread"]
    assert spread.copy_to_host().tolist() == [turns, turns]


@needs_card
def test_pytorch_on_a_stream_that_is_still_busy():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    host, producer, consumer = data(300, 200), torch.cuda.Stream(), torch.cuda.Stream()
    x = torch.zeros(300, 200, device="cuda", requires_grad=True)
    ops.Neg(x.T)  # compiled now, so that the next call is early
    torch.cuda.synchronize()
    with torch.cuda.stream(producer), torch.no_grad():
        source = torch.from_numpy(host).cuda()
        torch.cuda._sleep(10**9)
        x.copy_(source)
        result = ops.Neg(x.T, stream=consumer)
        x.zero_()
    np.testing.assert_array_equal(torch.from_dlpack(result).cpu().numpy(), -host.T)


def test_a_difference_of_equal_squares_is_0(cuda):
    net = of.Net()
    x, y = net.input("x", (4,)), net.input("y", (4,))
    net.output("z", ops.Sqrt(x * x - y * y))
    tenths = np.full(4, 0.1, np.float32)
    assert of.compile(net, device="cuda")({"x": tenths, "y": tenths})["z"].copy_to_host().tolist() == [0] * 4


@needs_card
@pytest.mark.parametrize("is_default", [True, False])
def test_a_pinned_feed_may_be_overwritten_and_dlpack_waits_for_the_result(cuda, is_default):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    net, feed = of.Net(), cuda.pinned_array(1000, np.float32)
    net.output("y", -net.input("x", feed.shape))
    run, producer = of.compile(net, device="cuda"), torch.cuda.default_stream() if is_default else torch.cuda.Stream()
    feed[:] = 1
    run({"x": feed}, stream=producer)
    with torch.cuda.stream(producer):
        torch.cuda._sleep(10**9)
    feed[:] = 2
    result = run({"x": feed}, stream=producer)["y"]
    feed[:] = 3
    assert not producer.query(), "the host waited for the card"
    with torch.cuda.stream(torch.cuda.Stream()):
        assert torch.from_dlpack(result).cpu().tolist() == [-2] * 1000


@needs_card
def test_cupy_views_and_out():
    cupy = pytest.importorskip("cupy")
    host = data(300, 200)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        out = cupy.empty((100, 300), np.float32)
        ops.Transpose(cupy.asarray(host)[::-1, ::-2], out=out, stream=stream)
        np.testing.assert_array_equal(out.get(), host[::-1, ::-2].T)
        np.testing.assert_array_equal(cupy.asarray(ops.Neg(out)).get(), -host[::-1, ::-2].T)
