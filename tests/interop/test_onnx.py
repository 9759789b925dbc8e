"""What the importer makes of ONNX's oddities, and of bad files."""

import random

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper
from onnx_text import model

import opframe as of
from opframe import Size
from opframe.interop.onnx import Backend
from opframe.schema import catalog


def floats(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape, np.float32)


@pytest.fixture
def load(tmp_path):
    def load(proto, **keywords):
        (tmp_path / "m.onnx").write_bytes(proto if isinstance(proto, bytes) else proto.SerializeToString())
        return of.load(tmp_path / "m.onnx", **keywords)

    return load


SHUFFLE = """(float[N, 6, H, W] x) => (float y)
    <int64[1] zero = {0}, int64[1] two = {2}, int64[1] one = {1}, int64[1] rest = {-1}, int64[1] end = {4}> {
    s = Shape(x)
    n = Gather(s, zero)
    c = Slice(s, one, two)
    half = Div(c, two)
    hw = Slice(s, two, end)
    area = ReduceProd(hw)
    to = Concat<axis = 0>(n, two, half, area)
    open = Equal(to, rest)
    sizes = Where(open, one, to)
    y = Reshape(x, sizes)
}"""


def test_arithmetic_on_shapes_becomes_sizes(load):
    net = load(model(SHUFFLE))
    assert [op.type for op in net.ops] == ["Reshape"] and list(net.blobs) == ["x", "y"]
    assert net.outputs["y"].shape == (Size("N"), 2, 3, Size("H*W"))
    assert of.compile(net)({"x": floats(0, 6, 2, 5)})["y"].shape == (0, 2, 3, 10)


AGAINST_ONNX_RUNTIME = {
    "sizes as data": model("""(float[N, C, H, W] x) => (float y, int64 q) <int64 k = {5}, int64 d = {2}> {
        s = Shape(x)  less = Sub(s, k)  q = Div(less, d)  f = Cast<to = 1>(s)  r = Sqrt(f)  y = ReduceSum(r) }"""),
    "a size scaled in floats": model(
        """(float[N, 3, H, W] x) => (float y) { s = Shape(x)  f = Cast<to = 1>(s)  m = Mul(f, by)  r = Floor(m)
        i = Cast<to = 7>(r)  y = Resize<mode = "linear">(x, , , i) }""",
        by=np.float32([1, 1, 0.7, 1.5]),
    ),
    "a bound of minus a size": model("""(float[N, C, H, W] x) => (float y) <int64[1] end = {99}, int64[1] axis = {3}> {
        n = Shape<end = 1>(x)  m = Neg(n)  t = Slice(x, m, end, axis)  s = Shape(t)  y = Reshape(t, s) }"""),
    "opset 9": model(
        """(float[N, 3, H, W] x) => (float y) { a = Pad<pads = [0, 0, 1, 0, 0, 0, 0, 2], value = 2.0>(x)
        b = Clip<min = -1.0>(a)  c = Upsample<mode = "linear">(b, by)
        d = Slice<starts = [1], ends = [-1], axes = [2]>(c)
        e, f = Split<axis = 1, split = [1, 2]>(d)  g = Unsqueeze<axes = [1]>(f)  h = Softmax<axis = 2>(g)
        y = Squeeze<axes = [1]>(h) }""",
        opset=9,
        by=np.float32([1, 1, 2, 1.5]),
    ),
    "Resize of opset 10": model(
        "(float[N, 3, H, W] x) => (float y) { y = Resize(x, by) }", opset=10, by=np.float32([1, 1, 0.6, 0.4])
    ),
    "Resize, channels last": model(
        "(float[N, 3, H, W] x) => (float y) { y = Resize(x, , by) }", by=np.float32([1, 2, 3, 1])
    ),
    "indices of a batch": model("""(float[2, 3, 10, 5] x) => (float y, int64 i, int64 j) {
        r = Relu(x)
        y, i = MaxPool<kernel_shape = [3, 2], strides = [2, 2], pads = [1, 0, 1, 0], ceil_mode = 1>(r)
        z, j = MaxPool<kernel_shape = [2, 2], dilations = [2, 1], storage_order = 1>(r) }"""),
    "ConvTranspose, SAME": model(
        '(float[N, 3, H, W] x) => (float y) { y = ConvTranspose<auto_pad = "SAME_LOWER", strides = [2, 2]>(x, w, b) }',
        w=floats(3, 2, 3, 4),
        b=floats(2),
    ),
    "nodes out of order": model("(float[N, C, H, W] x) => (float y) { y = Add(a, b)  b = Neg(a)  a = Relu(x) }"),
    "outputs that are sources": model(
        "(float[N, C, H, W] x) => (float[N, C, H, W] x, float[2] w, float y) { y = Dropout(x) }", w=floats(2)
    ),
}


@pytest.mark.parametrize("name", AGAINST_ONNX_RUNTIME)
def test_against_onnx_runtime(load, name):
    proto, feeds = AGAINST_ONNX_RUNTIME[name], {"x": floats(2, 3, 10, 5)}
    for output in proto.graph.output:
        output.type.tensor_type.ClearField("shape")
    net, oracle = load(proto), onnxruntime.InferenceSession(proto.SerializeToString())
    types = net.infer_shapes(feeds)
    for (key, result), expected in zip(of.compile(net)(feeds).items(), oracle.run(None, feeds), strict=True):
        np.testing.assert_allclose(result, expected, 1e-5, 1e-5, strict=True)
        assert types[key].shape == expected.shape


def test_integers_stay_exact():
    x, big = np.array([[2**60 + 1, 2]]), np.array(2**62 + 1)
    (padded,) = Backend.run_node(helper.make_node("Pad", ["x", "p", "v"], ["y"]), [x, np.array([0, 1, 0, 0]), big])
    assert padded.tolist() == [[2**62 + 1, 2**60 + 1, 2]]
    (mean,) = Backend.run_node(helper.make_node("ReduceMean", ["x"], ["y"]), [np.int32([2**31 - 1, 2**31 - 3])])
    assert mean.tolist() == [2**31 - 2] and mean.dtype == "int32"


@pytest.mark.parametrize(("shape", "axis"), [((1, 21), 1), ((21, 2), 0)])
def test_log_softmax_keeps_the_digits_of_a_near_certainty(shape, axis):
    x = np.full(shape, -20, "float32")
    np.moveaxis(x, axis, 0)[17] = 0
    (y,) = Backend.run_node(helper.make_node("LogSoftmax", ["x"], ["y"], axis=axis), [x])
    np.testing.assert_allclose(y, x - 20 * np.exp(-20), 1e-5)


def test_dropout_in_training_gives_the_mask_that_it_used():
    x, node = floats(4000), helper.make_node("Dropout", ["x", "ratio", "training"], ["y", "mask"])
    y, mask = Backend.run_node(node, [x, np.float32(0.75), np.True_])
    assert mask.dtype == bool and 0.22 < mask.mean() < 0.28 and np.array_equal(y, 4 * x * mask)


def test_any_text_can_name_a_size(load):
    names = ["batch size", "batch-size", "batch size", "2*n", "in", "max", "größe", "", "?", "?", -1, 0]
    proto = model("(float[1] x) => (float y) { y = Relu(x) }")
    proto.graph.input[0].CopyFrom(helper.make_tensor_value_info("x", 1, names))
    *sizes, empty = load(proto).inputs["x"].shape
    assert empty == 0 and sizes[0] == sizes[2] == Size("batch_size") and len(set(sizes)) == len(sizes) - 1
    assert all(Size(str(size)) == size and str(size).isidentifier() for size in sizes)


CLASSIFIER = model(
    """(float[N, 2, 4, 4] x) => (float y) {
    conv = Conv<pads = [1, 1, 1, 1]>(x, w)  v = Identity(var)  bn = BatchNormalization(conv, scale, bias, mean, v)
    up = Resize<mode = "cubic">(bn, , by)  act = Clip(up, low, high)  halved = Mul(act, half)
    pool = GlobalAveragePool(halved)  features = Flatten(pool)  y = Gemm<transB = 1>(features, fc, fc_b) }""",
    **{"w": floats(3, 2, 3, 3), "fc": floats(5, 3), "fc_b": floats(5), "by": np.float32([1, 1, 2, 2])},
    **{name: np.float32([1, 2, 3]) for name in ("scale", "bias", "mean", "var")},
    **{"low": np.float32(-1), "high": np.float32(6), "half": np.float32(0.5)},
)


def test_fine_tuning_moves_the_weights_and_nothing_else(load):
    net = load(CLASSIFIER)
    assert set(net.params) == {"w", "fc", "fc_b", "scale", "bias", "mean", "var"} and net.ops[-1].type == "FC"
    body = net.extract(["features"])
    before, features = dict(body.params), body.outputs["features"]
    of.optim.sgd(body.output("loss", of.ops.ReduceMean(features * features, keepdims=False)), lr=0.1)
    step = of.compile(body)
    losses = [step({"x": floats(3, 2, 4, 4)})["loss"] for _ in range(3)]
    assert losses[0] > losses[1] > losses[2]
    assert {name for name in before if not np.array_equal(before[name], body.params[name])} == {"w", "scale", "bias"}


def test_inputs_and_params(load):
    proto = model("(float[N, 2] a, float[N, 2] b, float[2] w) => (float y) { y = Sum(a, b, w) }")
    net = load(proto, inputs={"a": (7, 2)}, params={"w": [1, 2]})
    assert {name: blob.shape for name, blob in net.inputs.items()} == {"a": (7, 2), "b": (7, 2)}
    assert net.params["w"].dtype == "float32" and net.params["w"].tolist() == [1, 2]
    for keywords, message in [
        ({"inputs": {"aa": (1, 2)}}, "no input 'aa'; did you mean 'a'"),
        ({"inputs": {"a": (1,)}}, r"'a' is float32\[N, 2\], but is given as float32\[1\]"),
        ({"params": {"ww": [1]}}, "no weight 'ww'; did you mean 'w'"),
        ({"params": {"w": [1]}}, r"'w' is float32\[2\], but is given float32\[1\]"),
    ]:
        with pytest.raises(of.Error, match=message):
            load(proto, **keywords)
    with pytest.raises(of.ShapeError, match=r"added at m\.onnx, node 0"):
        load(CLASSIFIER, inputs={"x": (1, 5, 4, 4)})


def test_only_the_backend_takes_an_attribute_from_a_feed(load):
    proto = model("(float[N, 4, 1] x, int64 s) => (float y) { t = Abs(s)  y = DFT<onesided = 1>(x, , t) }", 20)
    with pytest.raises(of.FormatError, match=r"comes from the input 's'.*params="):
        load(proto)
    assert load(proto, params={"s": 1}).outputs["y"].shape == (of.Size("N"), 3, 2)
    prepared = Backend.prepare(proto)
    for rows, axis, shape in [(6, 0, (4, 4, 2)), (2, 1, (2, 3, 2)), (2, 1, (2, 3, 2)), (4, 1, (4, 3, 2))]:
        assert prepared.run([floats(rows, 4, 1), np.array(axis)])["y"].shape == shape
    with pytest.raises(of.GraphError, match="needs the input 's'"):
        prepared.run({"x": floats(6)})
    assert Backend.supports_device("CPU") and not Backend.supports_device("TPU")


def test_missing_ops_are_listed_at_once_and_a_plugin_supplies_one(load, tmp_path, monkeypatch):
    proto = model("(float[2] x) => (float y) { a = StringConcat(x, x)  b = my.Relu(a)  y = my.Times<by = 3.0>(b) }")
    with pytest.raises(of.FormatError, match=r"Relu \(my\), StringConcat, Times \(my\)\n.*plugin"):
        load(proto)
    monkeypatch.setattr(catalog, "schemas", dict(catalog.schemas))
    (tmp_path / "times.yaml").write_text(
        "Times: {doc: Scale., types: {T: float}, inputs: {X: T}, outputs: {Y: T}, attrs: {by: {type: float}}}"
    )
    of.load_ops(tmp_path / "times.yaml")
    of.elementwise("Times")(lambda X, *, by: X * by)
    net = load(model("(float[2] x) => (float y) { y = my.Times<by = 3.0>(x) }"))
    assert of.compile(net)({"x": [1, 2]})["y"].tolist() == [3, 6]


def with_external_data(location, **fields):
    proto = model("(float[4] x) => (float y) { y = Add(x, w) }")
    weight = proto.graph.initializer.add(name="w", data_type=1, dims=[4], data_location=onnx.TensorProto.EXTERNAL)
    for key, value in {"location": location, **fields}.items():
        weight.external_data.add(key=key, value=str(value))
    return proto.SerializeToString()


def test_external_data_must_lie_in_the_models_folder(tmp_path):
    folder = tmp_path / "model"
    (folder / "sub").mkdir(parents=True)
    for file in (tmp_path / "outside.bin", folder / "sub" / "w.bin"):
        np.arange(6, dtype="<f4").tofile(file)
    (folder / "link.bin").symlink_to(tmp_path / "outside.bin")
    (folder / "up").symlink_to(tmp_path)

    def load(*arguments, **fields):
        (folder / "m.onnx").write_bytes(with_external_data(*arguments, **fields))
        return of.load(folder / "m.onnx")

    assert load("sub/w.bin", offset=8, length=16).params["w"].tolist() == [2, 3, 4, 5]
    for location in ("../outside.bin", tmp_path / "outside.bin", "link.bin", "up/outside.bin", "sub/../../outside.bin"):
        with pytest.raises(of.FormatError, match="outside the model's folder"):
            load(location)
    for location, fields, message in [
        ("none.bin", {}, "'w', 'none.bin', is missing"),
        ("sub/w.bin", {"offset": 12}, "truncated"),
        ("sub/w.bin", {"offset": -4}, "truncated"),
        ("sub/w.bin", {"length": 2**50}, "takes 16 bytes"),
    ]:
        with pytest.raises(of.FormatError, match=message):
            load(location, **fields)


def test_a_download_cache_may_link_both_files_elsewhere(tmp_path):
    for folder in ("blobs", "snapshot"):
        (tmp_path / folder).mkdir()
    for name, data in {"m.onnx": with_external_data("w.bin"), "w.bin": np.ones(4, "<f4").tobytes()}.items():
        (tmp_path / "blobs" / name[0]).write_bytes(data)
        (tmp_path / "snapshot" / name).symlink_to(tmp_path / "blobs" / name[0])
    assert of.load(tmp_path / "snapshot" / "m.onnx").params["w"].tolist() == [1] * 4


def body(text, **keywords):
    return model(f"(float[2] x) => (float y) {{ {text} }}", **keywords)


def with_declared_shape(*dims):
    proto = body("y = Add(x, w)", w=floats(2))
    proto.graph.initializer[0].dims[:] = dims
    return proto


BAD = {
    "not an ONNX model": b"<!DOCTYPE html><title>Not found</title>",
    "truncated": CLASSIFIER.SerializeToString()[:200],
    "cycle, through '[ab]', '[ab]'": body("a = Add(x, b)  b = Relu(a)  y = Relu(b)"),
    "reads 'w', which no input, weight or node gives": body("y = Add(x, w)"),
    "defines 'y' more than once": body("y = Relu(x)  y = Neg(x)"),
    r"'w' is float32\[1099511627776\], but its data does not fit": with_declared_shape(2**40),
    "negative size": with_declared_shape(-1),
    "past the limit of 2..62": with_declared_shape(2**40, 2**40),
    "node 0: filling a weight .* past the limit": body("y = ConstantOfShape(s)", s=[2**20, 2**20]),
    r"Add \(at opset 6; opsets 9 to": body("y = Add(x, x)", opset=6),
    r"Relu \(at opset 999": body("y = Relu(x)", opset=999),
    "not a valid Relu.*alpha": body("y = Relu<alpha = 1.0>(x)"),
    "not a valid Concat.*axis": body("y = Concat(x, x)"),
    "an input of Max has no name": body('y = Max("")'),
    "FLOAT8E4M3FN is not supported": body("y = Cast<to = 17>(x)"),
    "'x' has no shape": model("(float[] x) => (float y) { y = Relu(x) }"),
    "no fixed rank": model("(float[N, 1] x) => (float y) { y = Squeeze(x) }"),
}


@pytest.mark.parametrize("message", BAD)
def test_refusals_name_the_cause(load, message):
    with pytest.raises(of.Error, match=f"m.onnx.*{message}"):
        load(BAD[message])


def test_a_long_chain_needs_no_recursion(load):
    proto = body("y = Relu(v3000)  v0 = Relu(x)")
    proto.graph.node.extend(helper.make_node("Neg", [f"v{i}"], [f"v{i + 1}"]) for i in reversed(range(3000)))
    assert len(load(proto).ops) == 3002


def test_damaged_files_give_only_errors(load):
    files = [proto.SerializeToString() for proto in (CLASSIFIER, model(SHUFFLE), *AGAINST_ONNX_RUNTIME.values())]
    rng, loaded = random.Random(0), 0
    for _ in range(1000):
        data = bytearray(rng.choice(files))
        at = rng.randrange(len(data))
        data[at : rng.choice([at + 1, at + 1, at + 1, at, None])] = [rng.choice([rng.randrange(256), 0, 1, 127])]
        try:
            load(bytes(data))
            loaded += 1
        except of.Error:
            pass
    assert 20 < loaded < 500
