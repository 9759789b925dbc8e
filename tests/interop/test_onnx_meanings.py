"""Nodes whose meaning is easy to get slightly wrong: sizes, old opsets, absent names and mixed types."""

import numpy as np
import onnxruntime
import pytest
from declaring import declared
from onnx import helper
from onnx_text import model

import opframe as of
from opframe.interop.onnx import Backend
from opframe.interop.onnx.scaling import scaled_size
from opframe.schema.size import substitute


@pytest.fixture
def load(tmp_path):
    def load(proto, **keywords):
        (tmp_path / "m.onnx").write_bytes(proto.SerializeToString())
        return of.load(tmp_path / "m.onnx", **keywords)

    return load


def run(op_type, inputs, opset=18, outputs=("y",), **attrs):
    names = ["" if value is None else f"x{i}" for i, value in enumerate(inputs)]
    node = helper.make_node(op_type, names, outputs, **attrs)
    return Backend.run_node(node, [value for value in inputs if value is not None], opset_version=opset)[0]


@pytest.mark.parametrize(("k", "mean"), [(4, 2.5), (7, 1), (6, np.nan), (20, 3.5)])
def test_a_slice_to_a_size_of_unknown_sign(load, k, mean):
    proto = model("""(float[L] x, float[K] like) => (float y) <int64[1] zero = {0}> {
        l = Shape(x)  k = Shape(like)  end = Sub(k, l)  part = Slice(x, zero, end)
        total = ReduceSum(part)  count = Shape(part)  real = Cast<to = 1>(count)  y = Div(total, real) }""")
    feeds = {"x": np.arange(1, 7, dtype="float32"), "like": np.zeros(k, "float32")}
    np.testing.assert_array_equal(of.compile(load(proto))(feeds)["y"], [mean])


def test_minus_a_size_of_0_is_the_start(load):
    net = load(
        model("""(float[L] x, float[K] like) => (float y) <int64[1] end = {99}> {
        k = Shape(like)  start = Neg(k)  y = Slice(x, start, end) }""")
    )
    assert [net.infer_shapes({"x": (6,), "like": (k,)})["y"].shape for k in (0, 2, 9)] == [(6,), (2,), (6,)]


def test_a_crop_may_reach_into_the_padding_of_a_symbolic_axis(load):
    net = load(model("(float[L] x) => (float y) <int64[2] p = {-3, 4}> { y = Pad(x, p) }"))
    assert of.compile(net)({"x": [1, 2]})["y"].tolist() == [0, 0, 0]


def test_an_unsigned_size_wraps(load):
    proto = model("""(float[L] x) => (uint32 y) <uint32 k = {5}> {
        s = Shape(x)  u = Cast<to = 12>(s)  d = Sub(u, k)  y = Max(d, k) }""")
    assert of.compile(load(proto))({"x": [1, 2]})["y"] == 2**32 - 3


@pytest.mark.parametrize("rounding", ["r = Floor(m)  i = Cast<to = 7>(r)", "i = Cast<to = 7>(m)"])
def test_a_size_scaled_in_floats_is_rounded_as_the_file_does(load, tmp_path, rounding):
    proto = model(f"""(float[N] x) => (float y) <float by = {{1.3}}> {{
        s = Shape(x)  f = Cast<to = 1>(s)  m = Mul(f, by)  {rounding}  y = Expand(by, i) }}""")
    load(proto).save(tmp_path / "net.safetensors")
    for size, expected in [(90, 116), (10, 13), (0, 0)]:
        assert of.load(tmp_path / "net.safetensors").infer_shapes({"x": (size,)})["y"].shape == (expected,)
        assert load(proto, inputs={"x": (size,)}).outputs["y"].shape == (expected,)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("divides", [False, True])
@pytest.mark.parametrize("factor", [1.3, 0.7, 1.1, 1 / 3, 0.5, 3, 2.7182817])
def test_scaled_sizes_agree_with_floats(factor, divides, dtype):
    factor, dtype = np.dtype(dtype).type(factor), np.dtype(dtype)
    scaled = scaled_size(of.Size("N - 40"), float(factor), dtype, divides)
    sizes = np.arange(-40, 2**20)
    exact = sizes.astype(dtype) / factor if divides else sizes.astype(dtype) * factor
    close = np.flatnonzero(np.abs(exact - np.rint(exact)) < 0.02)
    for at in [*close[:12], *np.random.default_rng(0).choice(close, 12)]:
        assert substitute(scaled, {"N": int(at)}) == np.floor(exact[at]), sizes[at]


def test_a_common_factor_gives_a_short_size():
    scaled = [scaled_size(of.Size("N"), float(np.float32(factor)), np.dtype("float32")) for factor in (2, 0.5, 0.7)]
    assert scaled == [of.Size("2*N"), of.Size("N//2"), of.Size("7*N//10")]


@pytest.mark.parametrize("size", [10, 90])
def test_resize_scales_a_size_in_float32(load, size):
    proto = model("(float[1, 1, W] x) => (float[1, 1, V] y) <float[3] s = {1, 1, 1.3}> { y = Resize(x, , s) }")
    feeds = {"x": np.ones((1, 1, size), "float32")}
    (expected,) = onnxruntime.InferenceSession(proto.SerializeToString()).run(None, feeds)
    assert of.compile(load(proto))(feeds)["y"].shape == expected.shape


@pytest.mark.parametrize(
    ("base", "exponent", "expected"),
    [
        (np.float32(-1), np.int64(2**24 + 1), -1),
        (np.float32(-1), np.int32(2**24 + 1), -1),
        (np.float64(-1), np.int64(2**53 + 1), -1),
        (np.float32(-0.0), np.int64(-3), -np.inf),
        (np.float32(-2), np.float64(1 + 1e-12), np.nan),
        (np.int32(0), np.int64(2**32), 0),
        (np.int32(9), np.float32(0.5), 3),
    ],
)
def test_pow_does_not_narrow_its_exponent(load, base, exponent, expected):
    np.testing.assert_array_equal(run("Pow", [base, exponent]), base.dtype.type(expected), strict=True)
    kind = {"float32": "float", "float64": "double"}.get(base.dtype.name, base.dtype.name)
    net = load(model(f"({kind} x) => ({kind} y) {{ y = Pow(x, e) }}", e=exponent))
    np.testing.assert_array_equal(of.compile(net)({"x": base})["y"], base.dtype.type(expected), strict=True)


def test_an_exponent_that_fits_stays_in_float32(load):
    net = load(model("(float[2] x) => (float y) { y = Pow(x, e) }", e=np.int64(2)))
    assert [(op.type, op.outputs[0].dtype) for op in net.ops] == [("Pow", "float32")]


def test_params_are_not_narrowed(load):
    with pytest.raises(of.ShapeError, match="200 does not fit int8"):
        load(model("(int8[1] x) => (int8 y) { y = Add(x, w) }", w=np.int8([1])), params={"w": np.array([200])})


@pytest.mark.parametrize("shape", [(2, 1), (2,)])
def test_batch_normalization_with_absent_outputs_is_not_training(shape):
    inputs = [np.float32([5, 9]).reshape(shape), *np.float32([[1], [0], [1], [4]])]
    y = run("BatchNormalization", inputs, 13, ["y", "", "", "", ""], epsilon=0.0)
    np.testing.assert_array_equal(y, np.float32([2, 4]).reshape(shape), strict=True)
    y = run("BatchNormalization", inputs, 15, ["y", "mean", "var"], epsilon=0.0, training_mode=1)
    np.testing.assert_array_equal(y, np.float32([-1, 1]).reshape(shape), strict=True)


def test_resize_10_rounds_by_axis():
    y = run("Resize", [np.arange(1, 9, dtype="float32").reshape(2, 4), np.float32([0.5, 2])], 10)
    assert y.tolist() == [[1, 1, 2, 2, 3, 3, 4, 4]]


def test_clip_6_has_finite_bounds():
    largest = np.finfo("float32").max
    assert run("Clip", [np.float32([np.inf, -np.inf])], 10).tolist() == [largest, -largest]


def test_linear_resize_of_bytes():
    y = run("Resize", [np.uint8([[[0, 255]]]), None, np.float32([1, 1, 2])], mode="linear")
    np.testing.assert_array_equal(y, np.uint8([[[0, 64, 191, 255]]]), strict=True)


def test_a_scale_of_0(load):
    x, scales = np.int8([[2, -4], [3, 0]]), np.float32([0.5, 0])
    assert run("DequantizeLinear", [x, scales], axis=0).tolist() == [[1, -2], [0, 0]]
    net = load(model("(int8[2, 2] x) => (float y) { y = DequantizeLinear<axis = -1>(x, s) }", s=-scales))
    assert of.compile(net)({"x": x})["y"].tolist() == [[-1, 0], [-1.5, 0]]
    text = (
        "(int8[2, 2] x) => (int8 y) <float one = {1}, int8 z = {0}> { y = QLinearMatMul(x, one, z, x, s, z, one, z) }"
    )
    assert of.compile(load(model(text, s=scales)))({"x": x})["y"].tolist() == [[-4, 0], [3, 0]]


def test_a_plugin_answers_for_its_nodes_and_for_no_others(load):
    proto = model("""(float[2] x) => (float a, float b, float c, bool d) {
        a = Less(x, "")  b = my.Less(x)  c = Div(x)  r = Reciprocal(x)  d = Greater(x, r) }""")
    unary = "{types: {T: float}, inputs: {X: T}, outputs: {Y: T}}"
    with declared(f"Less: {unary}\nDiv: {unary}"):
        of.elementwise("Less")(lambda X: X - 1)
        of.elementwise("Div")(lambda X: X / 4)
        results = of.compile(load(proto))({"x": [0.5, 2]})
    assert [value.tolist() for value in results.values()] == [[-0.5, 1], [-0.5, 1], [0.125, 0.5], [False, True]]
