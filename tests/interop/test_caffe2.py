"""Caffe2 nets against what real Caffe2 computes, and the oddities of its format."""

import json
import math
import random
import zlib

import numpy as np
import pytest
from declaring import declared
from google.protobuf import text_format

import opframe as of
from opframe.interop.caffe2.messages import NetDef

PUBLIC_NETS = ["bvlc_alexnet", "densenet121", "inception_v1", "inception_v2", "resnet50", "shufflenet", "squeezenet"]


def op(kind, inputs, outputs, **args):
    """One op of a text NetDef."""
    fields = [f'input: "{name}"' for name in inputs.split()] + [f'output: "{name}"' for name in outputs.split()]
    for name, value in args.items():
        items = value if isinstance(value, list) else [value]
        field = {float: "f", str: "s", int: "i"}[type(items[0])]
        field = {"f": "floats", "i": "ints"}[field] if isinstance(value, list) else field
        fields.append(f'arg {{ name: "{name}" ' + " ".join(f"{field}: {json.dumps(item)}" for item in items) + " }")
    return f'op {{ type: "{kind}" {" ".join(fields)} }}\n'


@pytest.fixture
def load(tmp_path):
    def load(text, init=None, **keywords):
        (tmp_path / "net.pbtxt").write_text(text)
        if init is not None:
            (tmp_path / "init.pb").write_bytes(text_format.Parse(init, NetDef()).SerializeToString())
        return of.load(tmp_path / "net.pbtxt", init=init and tmp_path / "init.pb", **keywords)

    return load


def check_op_case(path, load):
    case = np.load(path)
    feeds = {key: case[key] for key in case.files if key.startswith("in")}
    net = load(str(case["netdef"]), inputs={name: of.TensorType(a.shape, a.dtype) for name, a in feeds.items()})
    wanted = [key for key in case.files if key.startswith("din")]
    for key in wanted:
        feeds[f"seed_{key}"] = case["dout0"]
        seed = net.input(f"seed_{key}", case["dout0"].shape, case["dout0"].dtype)
        net.output(key, *of.grad(net.outputs["out0"], [net.inputs[key[1:]]], seed=seed))
    results = of.compile(net)(feeds)
    for key in ["out0", *wanted]:
        np.testing.assert_allclose(results[key], case[key], 2e-5, 2e-5, err_msg=f"{path.stem} {key}", strict=True)


def test_a_sample_of_the_op_cases(shared, load):
    for path in random.Random(0).sample(sorted(shared.glob("caffe2/ops/*.npz")), 8):
        check_op_case(path, load)


@pytest.mark.slow
def test_every_op_case(shared, load):
    paths = sorted(shared.glob("caffe2/ops/*.npz"))
    assert len(paths) == 88
    for path in paths:
        check_op_case(path, load)


def seeded(name, shape, low=-1, high=1):
    return np.random.RandomState(zlib.crc32(name.encode())).uniform(low, high, shape).astype("float32")


@pytest.mark.parametrize(
    "name", ["lenet_nhwc", "shufflenet_small", *(pytest.param(name, marks=pytest.mark.slow) for name in PUBLIC_NETS)]
)
def test_nets_match_caffe2(shared, name):
    folder = shared / "caffe2" / "nets" / name
    facts, expected = json.loads((folder / "inputs.json").read_text()), dict(np.load(folder / "expected.npz"))
    params = {key: seeded(key, p["shape"], *p["fill"]) for key, p in facts.get("params", {}).items()}
    feeds = {key: seeded(key, shape) if params else expected.pop(key) for key, shape in facts["inputs"].items()}
    init = None if params else folder / "init_net.pb"
    net = of.load(folder / "predict_net.pb", init=init, inputs=facts["inputs"], params=params)
    assert list(net.inputs) == list(feeds) and facts["output"] in net.outputs
    assert not params or set(net.params) == set(params)
    results = of.compile(net)(feeds, fetch=[key for key in expected if key not in net.outputs])
    for key, value in expected.items():
        np.testing.assert_allclose(results[key], value, 0, 3e-5 * abs(value).max(), err_msg=key, strict=True)


def test_the_placeholder_of_an_init_net_is_not_a_weight(shared):
    folder = shared / "caffe2" / "nets" / "lenet_nhwc"
    with pytest.raises(of.FormatError, match=r"'data', which nothing gives.*inputs="):
        of.load(folder / "predict_net.pb", init=folder / "init_net.pb")
    net = of.load(folder / "predict_net.pb", init=folder / "init_net.pb", inputs={"data": ("N", 28, 28, 1)})
    assert "data" not in net.params and net.outputs["prob"].shape == (of.Size("N"), 10)


def test_a_reader_gets_the_latest_write_and_the_last_write_gets_the_name(load):
    text = op("Relu", "x", "x") + op("Add", "x x", "y") + op("Mul", "y x", "z") + op("Add", "y z", "y")
    net = load(text + 'external_output: "y" external_output: "x"', inputs={"x": (2,)})
    results = of.compile(net)({"x": [-1, 3]})
    assert results["y"].tolist() == [0, 24] and results["x"].tolist() == [0, 3]
    assert net.blobs["y"] is net.outputs["y"] and net.blobs["x"] is net.inputs["x"]


@pytest.mark.parametrize("kernel", [1, 2, 3, 5])
def test_caffe_pooling_has_caffes_sizes(load, kernel):
    for stride in (1, 2, 3, 4):
        for pad in range(kernel):
            text = op("MaxPool", "x", "y", kernel=kernel, stride=stride, pad=pad, legacy_pad=3)
            symbolic = load(text, inputs={"x": (1, 1, "W")})
            for size in range(kernel, kernel + 5):
                count = math.ceil((size + 2 * pad - kernel) / stride) + 1
                count -= pad > 0 and (count - 1) * stride >= size + pad
                assert load(text, inputs={"x": (1, 1, size)}).outputs["y"].shape == (1, 1, count)
                assert symbolic.infer_shapes({"x": (1, 1, size)})["y"].shape == (1, 1, count)


def test_counting_the_padding_counts_the_overhang_too(load):
    net = load(
        op("AveragePool", "x", "y", kernel=3, stride=2, legacy_pad=3, count_include_pad=1), inputs={"x": (1, 1, 4)}
    )
    np.testing.assert_allclose(of.compile(net)({"x": [[[3, 3, 3, 3]]]})["y"], [[[3, 2]]])


def test_second_outputs(load):
    text = (
        op("Concat", "x x", "c sizes") + op("Reshape", "c", "r old", shape=[0, -1]) + op("Reshape", "r old", "back _")
    )
    text += op("LRN", "x", "l base", size=3, alpha=3.0, beta=1.0) + op("Dropout", "x", "d mask", ratio=0.5)
    text += "".join(f'external_output: "{name}"' for name in ["sizes", "old", "back", "l", "base", "d", "mask"])
    x = np.arange(1, 4, dtype="float32").reshape(1, 3, 1)
    results = of.compile(load(text, inputs={"x": ("N", 3, 1)}))({"x": x})
    assert results["sizes"].tolist() == [3, 3] and results["sizes"].dtype == "int32"
    assert results["old"].tolist() == list(results["back"].shape) == [1, 6, 1]
    np.testing.assert_allclose(results["base"].ravel(), [6, 15, 14], 1e-6)
    np.testing.assert_allclose(results["l"], x / results["base"], 1e-6)
    np.testing.assert_array_equal(results["d"], 2 * x * results["mask"])


def test_fills(load):
    init = op("GivenTensorFill", "", "given", shape=[2], values=[1.0, 2.0])
    init += op("ConstantFill", "", "constant", shape=[2], value=3.0) + op("XavierFill", "", "xavier", shape=[50, 300])
    init += op("MSRAFill", "", "msra", shape=[50, 300]) + op("GaussianFill", "", "normal", shape=[50, 300], mean=5.0)
    init += op("UniformFill", "", "uniform", shape=[50, 300], min=2.0, max=4.0)
    init += op("GivenTensorInt64Fill", "", "shape", shape=[2], values=[2, 1])
    text = (
        op("Sum", "x given constant", "s")
        + op("Reshape", "s shape", "y _")
        + op("Sum", "xavier msra normal uniform", "z")
    )
    params = (net := load(text, init, inputs={"x": (2,)})).params
    assert params["given"].tolist() == [1, 2] and params["constant"].tolist() == [3, 3]
    assert net.outputs["y"].shape == (2, 1) and "shape" not in params
    measured = [(params[name].mean(), params[name].std()) for name in ("xavier", "msra", "normal", "uniform")]
    np.testing.assert_allclose(measured, [(0, 300**-0.5), (0, 0.2), (5, 1), (3, 3**-0.5)], 0.03, 0.005)
    assert load(text, init, inputs={"x": (2,)}, params={"given": [7, 8]}).params["given"].tolist() == [7, 8]


def test_statistics_are_not_trained(load):
    ones = np.ones(2, "float32")
    net = load(op("SpatialBN", "x s b m v", "y", is_test=1), inputs={"x": (3, 2)}, params=dict.fromkeys("sbmv", ones))
    of.optim.sgd(of.ops.ReduceSum(net.outputs["y"], keepdims=False), lr=0.1)
    of.compile(net)({"x": np.zeros((3, 2), "float32")})
    assert [name for name in "sbmv" if not np.array_equal(net.params[name], ones)] == ["s", "b"]


CLEAN = 'name: "n"\n' + op("LRN", "x", "y", size=3, alpha=1e-5, use_cudnn=1).replace(" arg", "\n  arg")


@pytest.mark.parametrize(
    "data",
    [
        b"\xef\xbb\xbf" + CLEAN.encode(),
        CLEAN.replace("\n", "\r\n").encode(),
        ("# modèle\n\n" + CLEAN.replace("\n", "  # why\n\t")).encode(),
        CLEAN.replace("\n", "  # why\r").encode(),
    ],
    ids=["byte-order mark", "CRLF", "comments", "CR"],
)
def test_text_as_people_save_it(tmp_path, load, data):
    (tmp_path / "mon réseau.PBTXT").write_bytes(data)
    nets = [of.load(tmp_path / "mon réseau.PBTXT", inputs={"x": (1, 4, 2)}), load(CLEAN, inputs={"x": (1, 4, 2)})]
    first, second = ([(repr(o), o.attrs) for o in net.ops] for net in nets)
    assert first == second and first[0][1]["alpha"] == pytest.approx(1e-5)


@pytest.mark.parametrize(
    ("text", "init", "message"),
    [
        (
            op("Foo", "x", "a") + op("Bar", "a", "y"),
            op("Load", "", "w"),
            r"Bar, Foo, Load \(in the init net\)\n.*plugin",
        ),
        (op("Add", "x b", "a") + op("Relu", "a", "b"), None, "'b' before writing it: the ops have a cycle"),
        (op("FC", "x w b", "y"), op("ConstantFill", "", "w", shape=[2, 2]), "reads 'b', which nothing gives"),
        (op("Add", "x w", "y"), op("GivenTensorFill", "", "w", shape=[2**40], values=[1.0]), "init.pb.* has 1 values"),
        (op("Add", "x w", "y"), op("ConstantFill", "", "w", shape=[2**40]), "past the limit"),
        (op("Relu", "x", "y")[:-9], None, "truncated"),
        ('op {\n  tipe: "Relu"\n}', None, r"net.pbtxt.*2:3.*tipe"),
        ('op { type: "Relu" type: "Tanh" }', None, "multiple"),
        ("op { arg { n { " * 2000, None, "nest too deeply"),
        ("# nothing\n", None, "no ops"),
        (op("ConstantFill", "", "x", shape=[1]), None, "pass it as init="),
        (op("Relu", "x x", "y"), None, r"op 0 \('y'\): Relu does not take 2 inputs"),
        (op("SpatialBN", "x x x x x", "y", is_test=0), None, "is_test = 1"),
        (op("ChannelShuffle", "x", "y", group=5), None, r"C % group == 0(?s:.*)added at net.pbtxt, op 0 \('y'\)"),
        (op("Sum", "x w", "y"), op("ConstantFill", "", "w", shape=[2]), "Sum needs inputs of one shape"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_refusals_name_the_cause(load, text, init, message):
    with pytest.raises(of.Error, match=message):
        load(text, init, inputs={"x": (1, 2)})


def test_damaged_files_give_only_errors(tmp_path):
    text = op("Conv", "x w b", "c", kernel=3, pads=[1, 1, 1, 1], order="NCHW") + op("Relu", "c", "c")
    text += op("MaxPool", "c", "p", kernel=2, stride=2, legacy_pad=3) + op("Concat", "p p", "q s", axis=1)
    text += (
        op("Mul", "p b", "m", broadcast=1, axis=1) + op("Reshape", "q", "r o", shape=[0, -1]) + op("Softmax", "r", "y")
    )
    init = op("XavierFill", "", "w", shape=[2, 2, 3, 3]) + op("GivenTensorFill", "", "b", shape=[2], values=[1.0, 2.0])
    files = {n: text_format.Parse(t, NetDef()).SerializeToString() for n, t in (("net.pb", text), ("init.pb", init))}
    files["net.pbtxt"] = text.encode()
    rng, loaded = random.Random(0), 0
    for _ in range(300):
        victim = rng.choice(list(files))
        for name, clean in files.items():
            data = bytearray(clean)
            if name == victim:
                at = rng.randrange(len(data))
                data[at : rng.choice([at + 1, at + 1, at + 1, at, None])] = [rng.choice([rng.randrange(256), 0, 1, 57])]
            (tmp_path / name).write_bytes(data)
        try:
            of.load(tmp_path / victim.replace("init", "net"), init=tmp_path / "init.pb", inputs={"x": ("N", 2, 5, 5)})
            loaded += 1
        except of.Error:
            pass
    assert 5 < loaded < 150


@pytest.mark.parametrize(
    ("kind", "args", "expected"),
    [
        ("LeakyRelu", {}, [-0.02, 0.5, 4]),
        ("LeakyRelu", {"alpha": 0.5, "beta": 9.0}, [-1, 0.5, 4]),
        ("Elu", {"alpha": 2.0}, [2 * math.expm1(-2), 0.5, 4]),
        ("HardSigmoid", {}, [0.1, 0.6, 1]),
        ("HardSigmoid", {"alpha": 0.5, "beta": 0.0}, [0, 0.25, 1]),
        ("Clip", {"min": 0.0, "max": 3.0}, [0, 0.5, 3]),
        ("Clip", {"max": 3.0}, [-2, 0.5, 3]),
        ("Swish", {"alpha": 9.0}, [x / (1 + math.exp(-x)) for x in (-2, 0.5, 4)]),
    ],
)
def test_activations(load, kind, args, expected):
    net = load(op(kind, "x", "y", **args), inputs={"x": (3,)})
    np.testing.assert_allclose(of.compile(net)({"x": [-2, 0.5, 4]})["y"], expected, 1e-6)


def test_a_plugin_answers_for_its_ops_and_for_no_others(load):
    text = op("Slice", "x", "a", starts=[1]) + op("Reshape", "a", "b") + op("Softmax", "b", "y", axis=0)
    with pytest.raises(of.FormatError, match=r"support: Slice\n.*plugin"):
        load(text, inputs={"x": (2, 2)})
    unary = "types: {T: float}, inputs: {X: T}, outputs: {Y: T}"
    with declared(f"Slice: {{{unary}, attrs: {{starts: {{type: ints}}}}}}\nReshape: {{{unary}}}"):
        of.elementwise("Slice")(lambda X, *, starts: X + starts[0])
        of.elementwise("Reshape")(lambda X: X * 2)
        results = of.compile(load(text, inputs={"x": (2, 2)}))({"x": np.ones((2, 2), "float32")}, fetch=["b"])
    assert results["b"].tolist() == [[4, 4]] * 2 and results["y"].tolist() == [[0.25, 0.25]] * 2


OPERANDS = {"x": seeded("x", (1, 2, 5, 2)), "w": seeded("w", (2, 2, 2, 2)), "b": seeded("b", (2,))}


def run_op(load, kind, inputs, **args):
    feeds = {name: OPERANDS[name] for name in inputs.split()}
    return of.compile(load(op(kind, inputs, "y", **args), inputs=feeds))(feeds)["y"]


@pytest.mark.parametrize(
    ("kind", "inputs", "args", "meant"),
    [
        ("ConvTranspose", "x w", {"dilation": 2}, {}),
        ("ConvTranspose", "x w", {"stride": 2, "adj_h": 1}, {"stride": 2}),
        ("ConvTranspose", "x w", {"legacy_pad": 2}, {}),
        ("Im2Col", "x", {"pad_t": 1, "pad_l": 1, "pad_b": 1, "pad_r": 1, "strides": [2, 2]}, {}),
        ("Im2Col", "x", {"kernel_w": 1, "stride": 2, "stride_w": 1}, {"kernel_w": 1, "stride_h": 2}),
        ("Conv", "x w", {"stride_w": 2, "pad_t": 1, "kernel_shape": [3, 3]}, {}),
        ("Conv", "x w", {"kernel_h": 1, "kernel_w": 1}, {}),
        ("MaxPool", "x", {"stride": 2, "strides": [1, 1]}, {}),
        ("Conv", "x w", {"legacy_pad": 3, "stride": 2}, {"stride": 2, "pads": [0, 0, 1, 0]}),
        ("Conv", "x w", {"legacy_pad": 3, "stride": 3, "pad": 2}, {"stride": 3, "pad": 2}),
        ("Concat", "x x", {"add_axis": 1}, {}),
    ],
)
def test_which_arguments_count(load, kind, inputs, args, meant):
    given, expected = (run_op(load, kind, inputs, kernel=2, **each) for each in (args, meant))
    np.testing.assert_array_equal(given, expected, strict=True)


@pytest.mark.parametrize("order", ["NCHW", "NHWC"])
@pytest.mark.parametrize("pad", [0, 2])
def test_adj_may_equal_the_stride(load, order, pad):
    """It lengthens the output by two positions that get only the bias, which the end padding then crops."""
    whole = run_op(load, "ConvTranspose", "x w b", kernel=2, stride=2, order=order)
    y = run_op(load, "ConvTranspose", "x w b", kernel=2, stride=2, order=order, adj=2, pads=[0, 0, pad, 0])
    whole, y = (np.moveaxis(array, 1, -1) if order == "NCHW" else array for array in (whole, y))
    _, height, width, _ = whole.shape
    expected = np.tile(OPERANDS["b"], (1, height + 2 - pad, width + 2, 1))
    expected[:, :height, :width] = whole
    np.testing.assert_allclose(y, expected, 1e-5, 1e-6, strict=True)
