import importlib.util
import itertools
import math
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from declaring import forgetting_new_ops

import opframe as of
from opframe import ops

EXAMPLES = Path(__file__).parents[1] / "examples"
NAMES = ("temporal_shift", "roi_align", "learnable_activation")


@pytest.fixture(scope="module")
def examples():
    modules = {}
    with forgetting_new_ops():
        for name in NAMES:
            spec = importlib.util.spec_from_file_location(name, EXAMPLES / f"{name}.py")
            modules[name] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(modules[name])
        yield modules


@pytest.mark.parametrize("name", NAMES)
def test_an_example_uses_only_public_names(name):
    source = (EXAMPLES / f"{name}.py").read_text()
    assert set(re.findall(r"\bof\.(\w+)", source)) <= set(of.__all__)
    assert not re.search(r"\._[a-z]|opframe\.|opframe_kernels", source)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.slow
def test_an_example_passes_the_battery(name):
    command = [sys.executable, "-m", "opframe", "check", "--plugin", EXAMPLES / f"{name}.py", "--cases", "12"]
    done = subprocess.run([*command, "--device", "cpu", "--strict"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def bilinear(image, y, x):
    height, width = image.shape[1:]
    if not (-1 <= y <= height and -1 <= x <= width):
        return 0
    y, x = min(max(y, 0), height - 1), min(max(x, 0), width - 1)
    pixels = itertools.product(range(height), range(width))
    return sum(max(1 - abs(y - i), 0) * max(1 - abs(x - j), 0) * image[:, i, j] for i, j in pixels)


def test_roi_align_matches_a_direct_computation(examples, rng):
    X, boxes, images = rng.standard_normal((2, 3, 5, 6)), rng.uniform(-4, 16, (6, 4)), rng.integers(0, 2, 6)
    expected = np.zeros((6, 3, 2, 3))
    for r, i, j, a, b in np.ndindex(6, 2, 3, 2, 2):
        left, top, right, bottom = boxes[r] * 0.5 - 0.5
        y, x = top + (bottom - top) / 2 * (i + (a + 0.5) / 2), left + (right - left) / 3 * (j + (b + 0.5) / 2)
        expected[r, :, i, j] += bilinear(X[images[r]], y, x) / 4
    np.testing.assert_allclose(ops.RoIAlign(X, boxes, images, height=2, width=3, scale=0.5), expected, atol=1e-12)


@pytest.mark.parametrize("order", ["NCHW", "NHWC"])
def test_roi_align_with_no_boxes_has_a_zero_gradient(examples, order):
    net = of.Net()
    x = net.input("x", (2, 3, 3, 3), "float64")
    y = ops.RoIAlign(x, net.input("boxes", ("R", 4), "float64"), net.input("images", ("R",), "int64"), order=order)
    net.output("y", y)
    net.output("dx", of.grad(ops.ReduceSum(y), x))
    results = of.compile(net)({"x": np.ones(x.shape), "boxes": np.ones((0, 4)), "images": np.ones(0, np.int64)})
    assert len(results["y"]) == 0
    np.testing.assert_array_equal(results["dx"], np.zeros(x.shape))


def test_roi_align_never_reads_outside_the_images(examples):
    X = np.ones((2, 1, 4, 4))
    wild = np.array([[math.nan, 0, 1, 1], [-math.inf, 0, math.inf, 1], [1e300, 1e300, 2e300, 2e300]])
    assert not ops.RoIAlign(X, wild, np.zeros(3, np.int64)).any()
    with pytest.raises(of.ShapeError, match=r"images < 2, but images\[0\] = 2"):
        ops.RoIAlign(X, np.ones((1, 4)), np.array([2]))


def test_the_activation_learns_its_parameter(examples):
    example = examples["learnable_activation"]
    np.testing.assert_allclose(example.train(), example.HIDDEN_ALPHA, atol=0.01)
