"""The device, as its users meet it."""

import numpy as np
import pytest
from calls import data, expected
from numba import cuda

import opframe as of
from opframe import ops
from opframe.runtime.devices import get_device
from opframe.schema.tensor import ArrayType
from opframe_kernels.cuda import compat, staging


def classifier(weights, head):
    net = of.Net("classifier")
    x, labels = net.input("x", ("N", 2, 4, 4), "float32"), net.input("labels", ("N",), "int64")
    hidden = ops.Relu(ops.Conv(x, net.param("w", weights), kernel=2, stride=2))
    logits = ops.FC(ops.Reshape(hidden, shape=(0, -1)), net.param("head", head))
    _, loss = ops.SoftmaxWithLoss(logits, labels)
    net.output("loss", loss)
    of.optim.sgd(loss, lr=0.1)
    return net


@pytest.fixture
def training():
    return classifier(data(2, 2, 2, 2) / 2, data(3, 8) / 2), {"x": data(2, 2, 4, 4), "labels": np.array([2, 0])}


def test_a_training_step_follows_the_gradient(training):
    net, feeds = training
    before = {name: net.params[name].astype(float) for name in ("w", "head")}

    def loss(w, head):
        (hidden,) = expected("Conv", [feeds["x"].astype(float), w], {"stride": 2})
        return expected("SoftmaxWithLoss", [np.maximum(hidden, 0).reshape(2, -1) @ head.T, feeds["labels"]], {})[1]

    found = of.compile(net, device="cuda")(feeds)["loss"].copy_to_host()
    np.testing.assert_allclose(found, loss(**before), 1e-5)
    for name, value in before.items():
        nudges = 1e-6 * np.eye(value.size).reshape(-1, *value.shape)
        slopes = [(loss(**before | {name: value + d}) - loss(**before | {name: value - d})) / 2e-6 for d in nudges]
        np.testing.assert_allclose(net.params[name], value - 0.1 * np.reshape(slopes, value.shape), 1e-4, 1e-6)


def test_a_repeated_step_moves_only_its_feeds_and_allocates_nothing(training, monkeypatch):
    net, feeds = training
    step, events = of.compile(net, device="cuda"), []
    losses = [float(step(feeds)["loss"].copy_to_host()) for _ in range(2)]

    def watch(module, name):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *arguments: (events.append(name), real(*arguments))[1])

    for module, name in ((staging, "upload"), (compat, "download"), (compat, "allocate")):
        watch(module, name)
    last = step(feeds)["loss"]
    assert events == ["upload", "upload"]
    assert last.copy_to_host() < losses[1] < losses[0]


def test_results_stay_the_callers(training):
    net, feeds = training
    step = of.compile(net, device="cuda")
    first = step({name: cuda.to_device(x) for name, x in feeds.items()})["loss"].reshape(1)
    value = first.copy_to_host()
    step(feeds, stream=cuda.stream())
    step(feeds)
    assert first.copy_to_host() == value


def test_memory_is_reused_only_on_its_own_stream():
    device, tensor = get_device("cuda"), ArrayType((12345,), np.dtype("float32"))
    address = compat.address_of(device.empty(tensor))
    with device.using(cuda.stream()):
        assert compat.address_of(device.empty(tensor)) != address
    assert compat.address_of(device.empty(tensor)) == address


def test_empty_and_scalar_arrays():
    empty = ops.ChannelShuffle(cuda.device_array((0, 6, 2, 2), np.float32), group=2)
    assert empty.copy_to_host().shape == (0, 6, 2, 2)
    assert ops.Add(ops.ReduceSum(empty, keepdims=False), 2).copy_to_host() == np.array(2, np.float32)


def test_out_may_overlap_or_be_strided():
    x = np.arange(9, dtype=np.float32).reshape(3, 3)
    square = cuda.to_device(x)
    assert ops.Transpose(square, out=square) is square
    np.testing.assert_array_equal(square.copy_to_host(), x.T)
    wide = cuda.to_device(np.zeros((3, 6), np.float32))
    ops.Neg(square, out=wide[:, 1::2])
    np.testing.assert_array_equal(wide.copy_to_host(), np.kron(-x.T, [0, 1]))


def test_an_index_out_of_range_is_refused(training):
    net, feeds = training
    step, before = of.compile(net, device="cuda"), net.params["w"]
    for labels in (np.array([0, 3]), cuda.to_device(np.array([0, 3]))):
        with pytest.raises(of.ShapeError, match=r"labels\[1\] = 3"):
            step(feeds | {"labels": labels})
    np.testing.assert_array_equal(net.params["w"], before)


def test_errors_name_their_cause(training):
    x = cuda.to_device(data(3))
    with pytest.raises(of.DeviceError, match="B is on the CPU"):
        ops.Add(x, data(3))
    with pytest.raises(of.DeviceError, match="'fast' is not"):
        ops.Neg(x, stream="fast")
    with pytest.raises(of.DeviceError, match=r"no memory for float32\[1125899906842624, 3\]"):
        ops.Expand(x, shape=(2**50, 3))
    with pytest.raises(of.DeviceError, match="out= to be a CUDA array"):
        ops.Neg(x, out=data(3))
    np.testing.assert_array_equal(ops.Neg(ops.Neg(x)).copy_to_host(), x.copy_to_host())


@cuda.jit
def _reverse_rows(x, y):
    for row in range(cuda.grid(1), x.shape[0], cuda.gridsize(1)):
        for column in range(x.shape[1]):
            y[row, column] = x[x.shape[0] - 1 - row, column]


@pytest.mark.filterwarnings("ignore:(?s).*Grid size")
def test_a_users_kernel_gets_device_arrays_a_stream_and_scratch(tmp_path, request):
    if request.config.getoption("--stand-in"):
        pytest.skip("the stand-in runs only kernels that need nothing of numba-cuda's library")
    schema = '{doc: Reverse., types: {T: float}, inputs: {X: "T[R, C]"}, outputs: {Y: "T[R, C]"}}'
    (tmp_path / "ops.yaml").write_text(f"ReverseRows: {schema}\nOnlyOnCpu: {schema}\n")
    of.load_ops(tmp_path / "ops.yaml")
    of.reference("OnlyOnCpu")(lambda X: X)
    stream, seen = cuda.stream(), []

    @of.kernel("ReverseRows", device="cuda")
    def reverse_rows(X, Y, *, ctx):
        seen.append(compat.handle_of(ctx.stream))
        scratch = ctx.scratch(X.shape, X.dtype)
        _reverse_rows[2, 2, ctx.stream](X, scratch)
        ops.Identity(scratch, out=Y)

    net, x = of.Net("user"), data(5, 3)
    net.output("y", ops.Neg(ops.ReverseRows(ops.Abs(net.input("x", x.shape, x.dtype)))))
    result = of.compile(net, device="cuda")({"x": x}, stream=stream)["y"]
    np.testing.assert_array_equal(result.copy_to_host(), -abs(x)[::-1])
    assert seen == [compat.handle_of(stream)]
    with pytest.raises(of.DeviceError, match="OnlyOnCpu has no kernel or composition for the device 'cuda'"):
        ops.OnlyOnCpu(result)


def test_an_eager_call_gives_the_size_that_the_data_decide():
    x = cuda.to_device(np.float32([[0, 9, 2, 9], [3, 9, 0, 9]]))
    assert ops.NonZero(x[:, ::2]).copy_to_host().tolist() == [[0, 1], [1, 0]]
    assert ops.NonZero(ops.Sub(x, x)).shape == (2, 0)
    with pytest.raises(of.ShapeError, match="takes no out="):
        ops.NonZero(x, out=cuda.to_device(np.zeros((2, 8), np.int64)))


def test_control_flow_and_decided_sizes_are_as_on_the_cpu():
    net = of.Net()
    x, keep, w = net.input("x", ("N", 2)), net.input("keep", ("N",), "bool"), net.param("w", data(2))

    def step(state, row):
        state = ops.If(ops.Less(ops.Gather(row, 0), 0.0), lambda: state - row, lambda: state * w + row)
        return state, state * state

    last, squares = ops.Scan(step, w, ops.Compress(x, keep, axis=0))
    net.output("squares", squares)
    net.output("slope", of.grad(ops.ReduceSum(last), x))
    net.output(
        "doubled",
        ops.Loop(lambda i, s: (s + s, None), w * w + 1, condition=lambda s: ops.Less(ops.ReduceSum(s), 20.0))[0],
    )
    on_cpu, on_gpu = of.compile(net), of.compile(net, device="cuda")
    for chosen in ([1, 0, 1, 1], [0, 0, 0, 0]):
        feeds = {"x": np.float32([[1, 2], [3, 4], [-5, 6], [7, 8]]), "keep": np.array(chosen, bool)}
        found = on_gpu(feeds)
        for name, wanted in on_cpu(feeds).items():
            np.testing.assert_allclose(found[name].copy_to_host(), wanted, 1e-5, strict=True)
