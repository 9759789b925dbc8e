"""ONNX ops that the importer writes with other ops: functions, sequences, transforms and regions."""

import numpy as np
import onnx.parser
import onnxruntime
import pytest
from onnx_text import model

import opframe as of
from opframe.interop.onnx import Backend, backend, limits

HEAD = '<ir_version: 10, opset_import: ["": 18, "my": 1]>'
LOCAL = '<domain: "my", opset_import: ["": 18, "my": 1]>'


@pytest.fixture
def load(tmp_path):
    def load(proto):
        onnx.save(proto, tmp_path / "m.onnx")
        return of.load(tmp_path / "m.onnx")

    return load


def with_functions(body, *functions):
    text = f"{HEAD} g (float[N] x) => (float[N] y) {{ {body} }}" + "".join(f"\n{LOCAL} {one}" for one in functions)
    return onnx.parser.parse_model(text)


def test_local_functions_nest_and_hand_on_their_attributes(load):
    leaky = "Leaky <slope: float = 0.5> (a) => (b) { b = LeakyRelu<alpha: float = @slope>(a) }"
    twice = "Twice <by> (a) => (b) { t = my.Leaky<slope: float = @by>(a) b = my.Leaky(t) }"
    run = of.compile(load(with_functions("y = my.Twice<by = 0.25>(x)", leaky, twice)))
    assert run({"x": [-8, 3]})["y"].tolist() == [-1, 3]


def test_functions_past_the_limits_are_refused_before_they_are_expanded(load):
    with pytest.raises(of.FormatError, match="call themselves"):
        load(with_functions("y = my.F(x)", "F (a) => (b) { b = my.F(a) }"))
    doubling = [f"F{k} (a) => (b) {{ t = my.F{k + 1}(a) b = my.F{k + 1}(t) }}" for k in range(25)]
    with pytest.raises(of.FormatError, match="limit of 1,000,000 nodes"):
        load(with_functions("y = my.F0(x)", *doubling, "F25 (a) => (b) { b = Neg(a) }"))
    chain = [f"F{k} (a) => (b) {{ b = my.F{k + 1}(a) }}" for k in range(49)]
    assert len(load(with_functions("y = my.F2(x)", *chain[2:], "F49 (a) => (b) { b = Neg(a) }")).ops) == 1
    with pytest.raises(of.FormatError, match="limit of 48 levels"):
        load(with_functions("y = my.F0(x)", *chain, "F49 (a) => (b) { b = Neg(a) }"))


def test_a_graph_that_doubles_with_each_call_is_refused(load):
    both = "If(c) <then_branch: graph = @g, else_branch: graph = @g>"
    functions = [
        f"F{k} <g> (c) => (b) {{ b = my.F{k + 1}<g = h () => (float[] t) {{ t = {both} }}>(c) }}" for k in range(40)
    ]
    body = "c = IsNaN(x) y = my.F0<g = h () => (float[] t) { t = Constant<value_float = 1.0>() }>(c)"
    with pytest.raises(of.FormatError, match="past 1,048,576 bytes"):
        load(with_functions(body, *functions, f"F40 <g> (c) => (b) {{ b = {both} }}"))


def test_nested_loops_that_read_a_body_again_and_again_are_refused(load, monkeypatch):
    def loop(level):
        inner = loop(level - 1) if level else f"t{level} = Concat<axis = 0>(s{level}, x)"
        signature = f"(int64 i{level}, bool on{level}, float[] s{level}) => (bool more{level}, float[] t{level})"
        body = f"b {signature} {{ more{level} = Identity(c) {inner} }}"
        return f"t{level + 1} = Loop(n, c, x) <body = {body}>"

    def nested(levels):
        return model(f"(float[2] x, int64 n, bool c) => (float[] t{levels}) {{ {loop(levels - 1)} }}")

    assert "Loop" in str(load(nested(3)))
    monkeypatch.setattr(limits, "MOST_READINGS", 64)
    with pytest.raises(of.FormatError, match="limit of 64 times"):
        load(nested(20))


def test_a_model_is_refused_once_with_every_reason(load):
    text = """(float[2, 3] x) => (float[2, 3] a, float[2, 3] b, float[2, 3] c, float[2, 3] d) {
        a = my.Unheard(x) b = my.Unseen(x) c = Transpose<perm = [0, 0]>(x) d = Concat<axis = 7>(x, x) }"""
    with pytest.raises(of.FormatError, match=r"(?s)Unheard.*Unseen.*Transpose.*Concat"):
        load(model(text))


def test_a_sequence_becomes_numbered_tensors(load):
    text = """(float[3, N] x) => (seq(float[N]) y) {
        rows = SplitToSequence<keepdims = 0>(x) first = SequenceAt(rows, zero) rest = SequenceErase(rows, zero)
        negated = Neg(first) y = SequenceInsert(rest, negated) }"""
    results = of.compile(load(model(text, zero=0)))({"x": [[1, 2], [3, 4], [5, 6]]})
    assert {name: y.tolist() for name, y in results.items()} == {"y.0": [3, 4], "y.1": [5, 6], "y.2": [-1, -2]}
    with pytest.raises(of.ShapeError, match="position 3, in a sequence of 3"):
        load(model(text, zero=3))


def test_axes_that_are_fed_need_one_import(monkeypatch):
    imports, read = [], backend.import_model
    monkeypatch.setattr(backend, "import_model", lambda *given, **more: imports.append(1) or read(*given, **more))
    text = "(float[2, 3, 4] x, int64[2] axes) => (float[K] y) { y = ReduceSum<keepdims = 0>(x, axes) }"
    prepared, x = Backend.prepare(model(text)), np.arange(24, dtype="float32").reshape(2, 3, 4)
    for axes in [(0, 1), (-1, 0), (1, 2)]:
        np.testing.assert_array_equal(prepared.run([x, np.array(axes)])[0], x.sum(axes), strict=True)
    assert len(imports) == 1


def test_an_if_that_fits_one_way_refuses_a_run_that_goes_the_other(load):
    text = """(float[2, 3] x, bool c) => (float[2, 3] y) { y = If(c) <
        then_branch = a () => (float[2, 3] t) { t = Neg(x) },
        else_branch = b () => (float[2, 3] e) { e = MatMul(x, x) }> }"""
    run = of.compile(load(model(text)))
    assert (run({"x": np.ones((2, 3), "float32"), "c": True})["y"] == -1).all()
    with pytest.raises(of.ShapeError, match="read only for the condition True"):
        run({"x": np.ones((2, 3), "float32"), "c": False})


@pytest.mark.parametrize("length", [1031, 1200])  # a prime, and one that is split in two
def test_a_long_fourier_transform(load, rng, length):
    x = rng.standard_normal((2, length, 1))
    net = load(model(f"(double[2, {length}, 1] x) => (double[2, K, 2] y) {{ y = DFT<onesided = 1>(x) }}"))
    np.testing.assert_allclose(of.compile(net)({"x": x})["y"] @ [1, 1j], np.fft.rfft(x[..., 0]), atol=1e-9)


BOXES = np.float32([[1, 0.5, 6.2, 7], [-2, 3, 4, 12], [3, 3, 3.4, 3.2]])
REGIONS = {
    "RoiAlign<output_height = 2, output_width = 3>(x, boxes, images)": {"boxes": BOXES, "images": np.array([1, 0, 1])},
    "MaxRoiPool<pooled_shape = [2, 3]>(x, boxes)": {"boxes": np.c_[np.float32([1, 0, 1]), BOXES]},
    "Det(x)": {},
}


@pytest.mark.slow
@pytest.mark.parametrize("node", REGIONS)
def test_against_onnx_runtime(load, rng, node):
    proto = model(f"(float[2, 3, 8, 8] x) => (float[] y) {{ y = {node} }}", **REGIONS[node])
    feeds = {"x": rng.standard_normal((2, 3, 8, 8), "float32")}
    (expected,) = onnxruntime.InferenceSession(proto.SerializeToString()).run(None, feeds)
    np.testing.assert_allclose(of.compile(load(proto))(feeds)["y"], expected, 1e-4, 1e-5, strict=True)
