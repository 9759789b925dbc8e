"""What must work on every system, in few kernels, as compiling under emulation is slow.

It needs only opframe's requirements, pytest and onnx. `-k` picks a part:

    python -m pytest --noconftest tests/platforms/check_platform.py -k "readme or saving"
"""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import opframe as of
from opframe import ops
from opframe.battery import worker

ROOT = Path(__file__).parents[2]
rng = np.random.default_rng(0)


def random(*shape):
    return rng.uniform(-1, 1, shape).astype("float32")


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)


def blocks_of(page, language):
    """Writes the blocks that have a title to their files, and gives the others that are in `language`."""
    blocks = re.findall(r"^```([^\n]*)\n(.*?)^```", (ROOT / page).read_text(encoding="utf-8"), re.M | re.S)
    for marks, code in blocks:
        if title := re.search(r'title="(.+?)"', marks):
            Path(title[1]).write_text(code, encoding="utf-8")
    return [code for marks, code in blocks if marks == language]


def test_readme():
    exec("\n".join(blocks_of("README.md", "python")), names := {})
    a, b = random(1, 64, 8, 8), random(1, 64, 8, 8)
    shifted = sliding_window_view(np.pad(b, [(0, 0), (0, 0), (4, 4), (4, 4)]), (9, 9), (2, 3))
    y = np.einsum("ncyx,ncyxij->nyxij", a, shifted) / 64
    expected = np.einsum("nyxij,ncyxij->ncyx", 2 * y, shifted) / 64
    np.testing.assert_allclose(of.compile(names["net"])({"a": a, "b": b})["da"], expected, atol=1e-5)


def test_tutorial_code():
    names = {}
    for code in blocks_of("docs/tutorial.md", "python"):
        if "import torch" not in code:
            exec(code, names)
    assert names["shifted"][0].tolist() == [4, 0, 3]
    exec("import median", {})
    x = random(7, 5)
    np.testing.assert_array_equal(ops.RowMedian(x), np.median(x, 1))


def test_tutorial_commands():
    commands = [line for code in blocks_of("docs/tutorial.md", "sh") for line in code.splitlines()]
    assert commands
    for command in commands:
        done = subprocess.run([sys.executable, "-m", *shlex.split(command)], capture_output=True, errors="replace")
        assert done.returncode == 0, command + done.stdout + done.stderr


def declare_doubling(name, fault):
    Path("op.yaml").write_text(
        f'{name}: {{types: {{T: [float32]}}, inputs: {{X: "T[N]"}}, outputs: {{Y: "T[N]"}}, gradient: none}}'
    )
    of.load_ops("op.yaml")
    of.reference(name)(lambda X: 2 * X)

    @of.kernel(name, device="cpu")
    def kernel(X, Y):
        while fault == "hang":
            pass
        if fault == "crash":
            np.lib.stride_tricks.as_strided(Y, (2,), (1 << 46,))[1] = 0
        np.add(X, X, out=Y)


def test_battery_passes_a_right_op():
    declare_doubling("RightDouble", None)
    assert not of.check("RightDouble", device="cpu", cases=3).failures


@pytest.mark.parametrize("fault", ["crash", "hang"])
def test_battery_survives(fault, monkeypatch):
    monkeypatch.setattr(worker, "CPU_SECONDS", 2.0)
    declare_doubling(name := f"{fault.title()}Double", fault)
    with pytest.raises(of.Error, match={"crash": "it crashed", "hang": "it hangs"}[fault]):
        of.check(name, device="cpu", cases=1)


def test_saving():
    net, weights, x = of.Net(), random(9, 37), random(13, 9)
    net.output("y", ops.MatMul(net.input("x", ("N", 9)), net.param("w", weights)))
    for _ in range(2):  # the second replaces a file that has been read
        net.save("net.safetensors")
        net = of.load("net.safetensors")
    np.testing.assert_allclose(of.compile(net)({"x": x})["y"], x @ weights, atol=1e-5)


def test_onnx():
    import onnx
    import onnx.parser

    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 18]>
        small (float[2, 3, 8, 8] x) => (float[2, 5] y) {
            convolved = Conv<pads = [1, 1, 1, 1]>(x, w, b)
            positive = Relu(convolved)
            pooled = GlobalAveragePool(positive)
            features = Flatten(pooled)
            y = MatMul(features, v)
        }""")
    x, w, b, v = random(2, 3, 8, 8), random(20, 3, 3, 3), random(20), random(20, 5)
    model.graph.initializer.extend(map(onnx.numpy_helper.from_array, (w, b, v), "wbv"))
    onnx.save(model, "small.onnx")
    windows = sliding_window_view(np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)]), (3, 3), (2, 3))
    expected = np.maximum(np.einsum("ncyxij,mcij->nyxm", windows, w) + b, 0).mean((1, 2)) @ v
    np.testing.assert_allclose(of.compile(of.load("small.onnx"))({"x": x})["y"], expected, atol=1e-4)


@pytest.mark.parametrize(("left", "right"), [("uint8", "int8"), ("int8", "uint8")])
def test_integers(left, right):
    a, b = (rng.integers(0, 256, shape, "uint8").view(dtype) for shape, dtype in (((15, 87), left), ((87, 31), right)))
    a_zero, b_zero = a[0, 0], b[0]
    expected = (a.astype(int) - a_zero) @ (b.astype(int) - b_zero)
    np.testing.assert_array_equal(ops.MatMulInteger(a, b, a_zero, b_zero), expected)


def test_quantized_depthwise():
    x, w = rng.integers(0, 256, (1, 5, 6, 19), "uint8"), rng.integers(-128, 128, (19, 3, 3, 1), "int8")
    expected = np.einsum("nyxcij,cij->nyxc", sliding_window_view(x.astype(int) - 7, (3, 3), (1, 2)), w[..., 0])
    np.testing.assert_array_equal(ops.ConvInteger(x, w, np.uint8(7), group=19, order="NHWC"), expected)


def test_threads():
    a, b, before = random(150, 70), random(70, 90), of.get_num_threads()
    of.set_num_threads(3)
    try:
        for _ in range(20):
            np.testing.assert_allclose(ops.MatMul(a, b), a @ b, atol=1e-4)
    finally:
        of.set_num_threads(before)
