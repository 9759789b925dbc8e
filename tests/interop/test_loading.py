"""`of.load`, whatever the format."""

import subprocess
import sys

import numpy as np
import pytest

import opframe as of


@pytest.fixture
def saved(tmp_path):
    net = of.Net()
    a, b = net.input("a", ("N", 2)), net.input("b", ("N", 2))
    net.output("y", a * net.param("w", np.float32([1, 2])) + b)
    net.param("unread", np.float32(1))
    net.metadata["epoch"] = 3
    net.save(tmp_path / "un réseau.SAFETENSORS")
    return tmp_path / "un réseau.SAFETENSORS"


def test_inputs_and_params_apply_to_a_saved_net(saved):
    net = of.load(str(saved), inputs={"b": (1, 2)}, params={"w": [10, 20]})
    assert [(name, blob.shape) for name, blob in net.inputs.items()] == [("a", (1, 2)), ("b", (1, 2))]
    assert set(net.params) == {"w", "unread"} and net.metadata == {"epoch": 3}
    assert of.compile(net)({"a": [[1, 1]], "b": [[1, 2]]})["y"].tolist() == [[11, 22]]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"inputs": {"c": (1, 2)}}, "no input 'c'"),
        ({"inputs": {"a": (1, 3)}}, r"'a' is float32\[N, 2\]"),
        ({"inputs": {"a": of.TensorType((1, 2), "int64")}}, r"given as int64\[1, 2\]"),
        ({"inputs": [(1, 2)]}, "inputs as a dict"),
        ({"params": {"v": [1]}}, "no param 'v'"),
        ({"init": "init_net.pb"}, "init is for Caffe2"),
    ],
)
def test_wrong_arguments(saved, keywords, message):
    with pytest.raises(of.Error, match=message):
        of.load(saved, **keywords)


@pytest.mark.parametrize("extension", [".onnx", ".ONNX", ".pb", ".pbtxt", ".safetensors"])
def test_what_is_no_model(tmp_path, extension):
    path = tmp_path / f"model{extension}"
    with pytest.raises(of.FormatError, match="no such file"):
        of.load(path)
    for data, message in [(b"", "empty"), (b"PK\x03\x04" + bytes(range(256)), "is not|or not")]:
        path.write_bytes(data)
        with pytest.raises(of.FormatError, match=f"model{extension}.*({message})"):
            of.load(path)
    path.unlink()
    path.mkdir()
    with pytest.raises(of.FormatError, match="not a file"):
        of.load(path)


def test_an_unknown_extension(tmp_path):
    (tmp_path / "model.pt").write_bytes(b"PK")
    with pytest.raises(of.FormatError, match=r"'.pt' names no format.*\.onnx"):
        of.load(tmp_path / "model.pt")


def test_a_missing_extra_says_how_to_install_it(tmp_path):
    script = """
import sys, opframe as of
sys.modules["onnx"] = sys.modules["google.protobuf"] = None
for path in sys.argv[1:]:
    try:
        of.load(path)
    except of.Error as error:
        print(error)"""
    paths = [tmp_path / "m.onnx", tmp_path / "m.pb"]
    for path in paths:
        path.write_bytes(b"x")
    said = subprocess.run([sys.executable, "-c", script, *paths], capture_output=True, text=True, check=True).stdout
    assert "[onnx]" in said and "[caffe2]" in said
