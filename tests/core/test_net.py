import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest

import opframe as of
from opframe import ops


def test_the_design_example(rng):
    net = of.Net("block")
    x = net.input("x", ("N", 24, "H", "W"), "float32")
    y = ops.Im2Col(ops.ChannelShuffle(x, group=3), kernel=3, stride=2, pad=1)
    assert str(y.shape) == "(N, 216, (H - 1)//2 + 1, (W - 1)//2 + 1)"
    net.output("y", y)
    (dx,) = of.grad(y, [x], seed=net.input("dy", y.shape, y.dtype))
    net.output("dx", dx)
    assert [op.type for op in net.ops] == ["ChannelShuffle", "Im2Col", "Col2Im", "ChannelShuffleGradient"]
    assert net.infer_shapes({"x": (8, 24, 56, 56)})["y"] == of.TensorType((8, 216, 28, 28), "float32")
    batch, upstream = rng.random((2, 24, 7, 6), "float32"), rng.random((2, 216, 4, 3), "float32")
    results = of.compile(net)({"x": batch, "dy": upstream})
    assert np.vdot(results["y"], upstream) == pytest.approx(np.vdot(batch, results["dx"]), rel=1e-4)


def test_an_error_gives_the_relation_the_inputs_and_the_line():
    net = of.Net()
    x = net.input("conv2", ("N", 10, 28, 28))
    with pytest.raises(of.ShapeError) as caught:
        ops.ChannelShuffle(x, group=3)
    assert str(caught.value).splitlines() == [
        "ChannelShuffle needs C % group == 0, but C = 10 and group = 3",
        '  X = "conv2" float32[N, 10, 28, 28], order = NCHW',
        f"  added at test_net.py:{caught.tb.tb_lineno}",
    ]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ops.ChannelShuffle(x, groups=2), "no attribute 'groups'; did you mean 'group'"),
        (lambda x: ops.ChannelShuffle(x, 2), "attributes are keywords"),
        (lambda x: ops.ChannelShuffle(x, group=2.0), "needs group to be a 64-bit integer"),
        (lambda x: ops.ChannelShuffle(x, order="nhwc"), "did you mean 'NHWC'"),
        (lambda x: ops.Add(x, np.ones(5, "float32")), "needs shapes that broadcast"),
        (lambda x: ops.Add(x, np.ones(4)), "one dtype, but they are float32 and float64"),
        (lambda x: ops.Add(x, "a"), "cannot be read as an array"),
        (lambda x: ops.Add(x, of.Net("other").input("x", ())), "belongs to the net 'other'"),
        (lambda x: ops.Mul(x, 2, name="x"), "already has a blob named 'x'"),
        (lambda x: ops.Im2Col(x, kernel=2, kernel_h=2, kernel_w=2), "is given kernel twice"),
        (lambda x: ops.Im2Col(x, kernel=(2, 2, 2)), "needs 1 or 2 values in kernel"),
        (lambda x: ops.Col2Im(x, kernel=2), "needs like or size"),
        (lambda x: ops.Conv(x, np.ones((2, 3, 1, 1), "float32")), "needs W to have a size of 4 .*but it has 3"),
        (lambda x: ops.Transpose(x, axes=(0, 1, 1, 2)), r"axes = \(0, 1, 1, 2\)"),
        (lambda x: ops.Concat([x, x], axis=0), "one by one"),
        (lambda x: ops.Rellu(x), "did you mean 'Relu'"),
        (lambda x: of.grad(x, [x]), "needs a seed"),
        (lambda x: of.optim.sgd(x, 0.1), "scalar blob"),
    ],
)
def test_a_bad_call_names_its_cause_and_leaves_the_net_alone(call, message):
    x = of.Net().input("x", ("N", 4, 4, 4))
    with pytest.raises(of.Error, match=message):
        call(x)
    assert list(x.net.blobs) == ["x"] and not x.net.ops


def test_what_cannot_be_proved_is_checked_when_sizes_are_bound():
    net = of.Net()
    net.output("y", ops.ChannelShuffle(net.input("x", ("N", "C")), group=3))
    net.input("twice", ("2*N",))
    with pytest.raises(of.ShapeError, match="C = 4 and group = 3"):
        net.infer_shapes({"x": (1, 4)})
    with pytest.raises(of.ShapeError, match="C = 4 and group = 3"):
        of.compile(net)({"x": np.ones((1, 4), "float32")})
    with pytest.raises(of.ShapeError, match=r"'x' gives N = 1, but its shape is \(3,\)"):
        net.infer_shapes({"x": (1, 3), "twice": (3,)})
    assert net.infer_shapes({"twice": (8,)})["y"].shape == (4, of.Size("C"))


def test_caffe2_spellings_of_a_window():
    x = of.Net().input("x", (1, 1, 9, 9))
    plain = ops.MaxPool(x, kernel=(2, 3), stride=2, pad=(1, 0, 0, 2))
    spelt = ops.MaxPool(x, kernel_h=2, kernel_w=3, strides=[2, 2], pad_t=1, pad_r=2)
    assert plain.shape == spelt.shape == (1, 1, 5, 5)
    assert x.net.ops[0].attrs == x.net.ops[1].attrs


def test_operators_and_sizes_as_values():
    net = of.Net()
    x = net.input("x", ("N",))
    net.output("y", np.array([1, 2], "float32") + (1 - -x * 2) ** 2 / x.shape[0])
    assert of.compile(net)({"x": [1, 2]})["y"].tolist() == [5.5, 14.5]


def test_a_symbolic_size_of_zero_is_a_size():
    net = of.Net()
    x = net.input("x", (3, "N"))
    net.output("y", ops.Reshape(x, shape=("N", 3)))
    assert of.compile(net)({"x": np.ones((3, 0), "float32")})["y"].shape == (0, 3)


def test_extract_copies_params_and_for_inference_shares_them():
    net = of.Net()
    hidden = ops.Dropout(net.input("x", (4,)) * net.param("w", np.float32(2)), name="hidden")
    net.output("y", hidden + net.input("unused", ()) * net.param("v", np.float32(1)))
    body, inference = net.extract(["hidden"]), net.for_inference(["hidden"])
    net.params["w"] = 3
    assert list(body.inputs) == ["x"] and list(body.params) == ["w", "hidden.key"] and body.params["w"] == 2
    assert of.compile(inference)({"x": [1, 1, 1, 1]})["hidden"].tolist() == [3] * 4
    body.output("z", body.blobs["hidden"] + 1)
    run = of.compile(body)
    assert len({run({"x": [1, 1, 1, 1]})["z"].tobytes() for _ in range(8)}) > 1


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda net: pickle.loads(pickle.dumps(net))])
def test_a_net_can_be_copied_and_pickled(duplicate):
    net = of.Net()
    net.output("y", net.input("x", ("N",)) * net.param("w", np.float32(2)))
    net.metadata["epochs"] = [3]
    twin = duplicate(net)
    net.params["w"], net.metadata["epochs"][0] = 5, 4
    assert of.compile(twin)({"x": [1, 2]})["y"].tolist() == [2, 4] and twin.metadata == {"epochs": [3]}


def test_params_are_owned():
    net, value = of.Net(), np.ones(2, "float32")
    net.param("w", value)
    value[0] = 5
    assert net.params["w"].tolist() == [1, 1] and not net.params["w"].flags.writeable
    with pytest.raises(of.ShapeError, match=r"float32\[2\], but is given float32\[3\]"):
        net.params["w"] = np.ones(3, "float32")
    with pytest.raises(of.Error, match="no param 'W'; did you mean 'w'"):
        net.params["W"]


def test_building_and_inferring_import_no_numba():
    code = (
        "import sys, opframe as of; net = of.Net(); x = net.input('x', ('N', 4, 8));"
        "of.grad(of.ops.ReduceSum(of.ops.Gelu(of.ops.MaxPool(x, kernel=2))), [x]); net.infer_shapes({'x': (2, 4, 8)});"
        "print(sorted({'numba', 'rich', 'typer'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "[]\n"
