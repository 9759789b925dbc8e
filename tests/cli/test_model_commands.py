import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import opframe as of
from opframe import ops
from opframe.cli.inputs import parse_inputs
from opframe.cli.plugins import load_plugins

MODEL = "my model.safetensors"


@pytest.fixture
def weights(tmp_path, rng):
    """Saves a classifier that fits only images of 8 pixels."""
    w = rng.standard_normal((3, 16)).astype(np.float32)
    net = of.Net("tiny")
    x = ops.Relu(net.input("data", ("N", 2, "H", "W")), name="act")
    flat = ops.Reshape(x, shape=("N", "2*H*W"), name="flat")
    net.output("file", ops.FC(flat, net.param("w", w), name="logits"))
    net.save(tmp_path / MODEL)
    return w


def test_shapes_prints_the_table_at_the_given_sizes(opframe, weights):
    assert "float32[N, 3]" in opframe("shapes", MODEL)
    text = opframe("shapes", MODEL, "--input", "data=5x2x2x4")
    assert "float32[5, 16]" in text and text.endswith("tiny: 3 ops, 48 parameters, 560 FLOPs\n")


def test_shapes_as_json(opframe, weights):
    summary = json.loads(opframe("shapes", MODEL, "--input", "data=Bx2x2x4", "--json"))
    assert summary["ops"][-1] == {
        "type": "FC",
        "inputs": ["flat", "w", None],
        "outputs": [{"name": "logits", "dtype": "float32", "shape": ["B", 3]}],
        "parameters": 48,
        "flops": "96*B",
    }
    assert (summary["parameters"], summary["flops"]) == (48, "112*B")


def test_shapes_fails_at_the_op_that_does_not_fit(opframe, weights):
    text = opframe("shapes", MODEL, "--input", "data=1x2x3x3", status=1)
    assert text.startswith("ShapeError: FC needs") and "float32[1, 18]" in text and "test_model_commands.py:" in text
    assert "did you mean 'data'" in opframe("shapes", MODEL, "--input", "date=1x2x2x4", status=1)


def test_shapes_never_imports_numba(weights, fresh_python):
    done = fresh_python("-X", "importtime", "-m", "opframe", "shapes", MODEL)
    assert "48 parameters" in done.stdout
    imported = set(done.stderr.split())
    assert "typer" in imported and "numba" not in imported


@pytest.mark.parametrize(
    ("text", "name", "shape"),
    [
        ("x=1x3x8", "x", (1, 3, 8)),
        ("x=1X3X8", "x", (1, 3, 8)),
        ("x=1 × 3", "x", (1, 3)),
        ("x=(1, 3, 8)", "x", (1, 3, 8)),
        ("x=Nx3", "x", (of.Size("N"), 3)),
        ("x=max_len,", "x", (of.Size("max_len"),)),
        ("gpu_0/a=b:0=7", "gpu_0/a=b:0", (7,)),
        ("lr=", "lr", ()),
    ],
)
def test_shapes_as_people_type_them(text, name, shape):
    assert parse_inputs([text]) == {name: shape}


@pytest.mark.parametrize("text", ["1x3", "data=1xx3", "data=-1x3", "data=1xmax_len", "data=2:float128", "data=no.npy"])
def test_a_malformed_input_is_a_wrong_call(opframe, weights, text):
    assert "--input" in opframe("shapes", MODEL, "--input", text, status=2)


def test_draw(opframe, weights):
    assert opframe("draw", MODEL) == of.load(MODEL).to_dot()
    assert ".svg or .dot" in opframe("draw", MODEL, "-o", "net.png", status=2)
    if shutil.which("dot"):
        opframe("draw", MODEL, "-o", "net.SVG", "--input", "data=7x2x2x4")
        assert "float32[7, 16]" in Path("net.SVG").read_text()


@pytest.mark.parametrize("given", ["x.npy", "data=x.npy", "all.npz", "data=all.npz", "swapped.npy"])
def test_run_reads_npy_and_npz(opframe, weights, rng, given):
    x = rng.standard_normal((5, 2, 2, 4)).astype(np.float32)
    np.save("x.npy", x)
    np.save("swapped.npy", np.asfortranarray(x.astype(">f4")))
    np.savez_compressed("all.npz", data=x)
    expected = np.maximum(x, 0).reshape(5, 16) @ weights.T
    assert f"{expected.max():.6g}"[:4] in opframe("run", MODEL, "--input", given, "-o", "out.npz")
    opframe("run", MODEL, "--input", given, "-o", "out.npy")
    with np.load("out.npz") as archive:
        np.testing.assert_allclose([archive["file"], np.load("out.npy")], [expected] * 2, atol=1e-5)


def test_run_refuses_bad_inputs(opframe, weights):
    np.save("objects.npy", np.array([{}], object))
    np.savez("objects.npz", data=np.array([{}], object))
    np.save("wide.npy", np.zeros((1, 2, 2, 4)))
    Path("short.npy").write_bytes(Path("wide.npy").read_bytes()[:-8])
    Path("short.npz").write_bytes(Path("objects.npz").read_bytes()[:-8])
    Path("empty.npy").touch()
    for file in ("objects.npy", "objects.npz", "short.npy", "short.npz", "empty.npy"):
        assert opframe("run", MODEL, "--input", file, status=1).startswith(f"FormatError: cannot read {file}")
    assert "float64" in opframe("run", MODEL, "--input", "wide.npy", status=1)
    assert "not fed its input 'data'" in opframe("run", MODEL, status=1)
    assert "needs numbers" in opframe("run", MODEL, "--input", "data=Nx2x2x4", status=2)
    assert "float32[5, 3]" in opframe("run", MODEL, "--input", "data=5x2x2x4")


def test_gradcheck_passes_a_right_model(opframe, weights):
    assert "2 tensors (80 elements) match" in opframe("gradcheck", MODEL, "--input", "data=Nx2x2x4")
    assert "give the shapes with --input" in opframe("gradcheck", MODEL, status=1)


@pytest.mark.parametrize("most_flops", [0, 1e10], ids=["all at once", "singly"])
def test_gradcheck_names_an_op_that_is_slightly_wrong(opframe, write_plugin, monkeypatch, most_flops):
    monkeypatch.setattr("opframe.cli.gradcheck._MOST_FLOPS_SINGLY", most_flops)
    plugin = write_plugin("Twice", gradient="2.002 * dY")
    load_plugins([plugin])
    net = of.Net()
    narrow = ops.Cast(ops.Cast(net.input("x", ("N", 3)), to="float16"), to="float32")
    net.output("y", ops.Dropout(narrow * ops.Twice(net.param("w", np.ones(3, np.float32))), ratio=0.1))
    net.save(MODEL)
    assert "Twice, input X" in opframe("gradcheck", MODEL, "--plugin", plugin, status=1)
    assert "match" in opframe("gradcheck", MODEL, "--plugin", write_plugin("Twice"))


def test_convert_an_onnx_model(opframe):
    onnx = pytest.importorskip("onnx")
    text = "<ir_version: 8, opset_import: ['': 17]> g (float[N, 2] x) => (float[N, 2] y) <float[2] w = {2, 3}>"
    onnx.save(onnx.parser.parse_model(text.replace("'", '"') + " { y = Mul(x, w) }"), "m.onnx")
    assert ".safetensors" in opframe("convert", "m.onnx", "m.pb", status=2)
    opframe("convert", "m.onnx", MODEL)
    assert of.compile(of.load(MODEL))({"x": np.ones((1, 2), np.float32)})["y"].tolist() == [[2, 3]]
    assert opframe("shapes", MODEL) == opframe("shapes", "m.onnx")
    opframe("convert", MODEL, "back.onnx")
    assert opframe("shapes", "back.onnx") == opframe("shapes", "m.onnx")


def test_errors_have_no_traceback(fresh_python, tmp_path):
    (tmp_path / MODEL).write_bytes(b"not a model")
    done = fresh_python("-m", "opframe", "shapes", MODEL)
    assert done.returncode == 1 and done.stderr.startswith("FormatError: ") and done.stderr.count("\n") == 1


def test_bench_gives_each_step_its_share_of_the_peak(opframe):
    net = of.Net()
    net.output("y", ops.Relu(ops.FC(net.input("x", ("N", 8)), net.param("w", np.ones((4, 8), np.float32)))))
    net.save(MODEL)
    printed = opframe("bench", MODEL, "--input", "x=3x8")
    assert all(part in printed for part in ("FC + Relu", "3x8, 4x8", "of peak", "Arena"))
    assert "no file" in opframe("bench", "absent.onnx", status=2)


def test_commands_print_to_an_ascii_terminal(fresh_python, tmp_path):
    net = of.Net()
    net.output("é", -net.input("日", (2,)))
    net.save(tmp_path / "net.safetensors")
    for command, shown in [("draw", "&#8594; Neg_1"), ("shapes", "\\u65e5")]:
        done = fresh_python("-m", "opframe", command, "net.safetensors", env=os.environ | {"PYTHONIOENCODING": "ascii"})
        assert shown in done.stdout, done.stderr


def test_outputs_unpack_inside_their_folder_and_none_is_lost(opframe):
    members = {"../../up": "..%2F..%2Fup", "/abs": "%2Fabs_", "%2Fabs": "%2Fabs", "..\\up": "..%5Cup", "C:/x": "C:%2Fx"}
    members |= {"gpu_0/y:0": "gpu_0/y:0", "a\nb": "a\\nb_", "a\\nb": "a\\nb"}
    net = of.Net()
    for index, name in enumerate(members):
        net.output(name, net.param(f"p{index}", index))
    net.save("net.safetensors")
    opframe("run", "net.safetensors", "-o", "x.npz")
    with np.load("x.npz") as written:
        assert dict(written) == {member: index for index, member in enumerate(members.values())}


def test_the_commands_take_control_flow_and_decided_sizes(opframe):
    net = of.Net("dynamic")
    xs, count = net.input("xs", ("L", 2)), net.input("count", (), "int64")
    total, _ = ops.Scan(lambda h, x: (h + x, None), np.zeros(2, "float32"), xs)
    net.output("y", ops.Expand(total, shape=(of.as_size(count), 2)))
    net.save(MODEL)
    np.savez("feeds.npz", xs=np.ones((5, 2), "float32"), count=3)
    text = opframe("shapes", MODEL, "--input", "xs=5x2")
    assert "body:" in text and f"float32[{net.outputs['y'].shape[0]}, 2]" in text
    assert "Scan" in [op["type"] for op in json.loads(opframe("shapes", MODEL, "--json"))["ops"]]
    assert "subgraph cluster" in opframe("draw", MODEL)
    opframe("run", MODEL, "--input", "feeds.npz", "-o", "y.npy")
    assert np.load("y.npy").tolist() == [[5, 5]] * 3
    for given in ([], ["--input", "feeds.npz"]):
        text = opframe("bench", MODEL, *given)
        assert "ms a run" in text and "only the whole run is timed" in text


def test_run_takes_a_shape(opframe, weights):
    assert "float32[5, 3]" in opframe("run", MODEL, "--input", "data=5x2x2x4")
    assert "needs numbers" in opframe("run", MODEL, "--input", "data=Nx2x2x4", status=2)
