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


def plain_roi_align(X, boxes, images):
    """With 2 x 3 bins of 2 x 2 samples, at a scale of 0.5."""
    expected = np.zeros((len(boxes), X.shape[1], 2, 3))
    for r, i, j, a, b in np.ndindex(len(boxes), 2, 3, 2, 2):
        left, top, right, bottom = boxes[r] * 0.5 - 0.5
        y, x = top + (bottom - top) / 2 * (i + (a + 0.5) / 2), left + (right - left) / 3 * (j + (b + 0.5) / 2)
        expected[r, :, i, j] += bilinear(X[images[r]], y, x) / 4
    return expected


def test_roi_align_matches_a_direct_computation(examples, rng):
    X, boxes, images = rng.standard_normal((2, 3, 5, 6)), rng.uniform(-4, 16, (6, 4)), rng.integers(0, 2, 6)
    expected = plain_roi_align(X, boxes, images)
    np.testing.assert_allclose(ops.RoIAlign(X, boxes, images, height=2, width=3, scale=0.5), expected, atol=1e-12)


def test_roi_align_has_gradients_for_the_image_and_the_boxes(examples, rng):
    arrays = {"X": rng.standard_normal((2, 2, 4, 5)), "boxes": rng.uniform(-3, 12, (4, 4))}
    images, seed = np.array([1, 0, 1, 1]), rng.standard_normal((4, 2, 2, 3))
    net = of.Net()
    blobs = [net.input(name, array.shape, "float64") for name, array in arrays.items()]
    y = ops.RoIAlign(*blobs, images, height=2, width=3, scale=0.5)
    for name, gradient in zip(arrays, of.grad(y, blobs, seed=seed)):
        net.output(f"d{name}", gradient)
    found = of.compile(net)(arrays)
    for name, array in arrays.items():
        expected = np.zeros(array.shape)
        for place in np.ndindex(array.shape):
            step = np.zeros(array.shape)
            step[place] = 1e-6
            ahead, behind = (plain_roi_align(**arrays | {name: array + s}, images=images) for s in (step, -step))
            expected[place] = np.sum(seed * (ahead - behind)) / 2e-6
        assert expected.any()
        np.testing.assert_allclose(found[f"d{name}"], expected, atol=1e-7)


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


def test_the_temporal_shift_stays_within_each_clip(examples):
    shifted = ops.TemporalShift(np.arange(1.0, 13.0).reshape(4, 3), clip=2)
    assert shifted.tolist() == [[4, 0, 3], [0, 2, 6], [10, 0, 9], [0, 8, 12]]


def test_the_activation_learns_its_parameter(examples):
    example = examples["learnable_activation"]
    np.testing.assert_allclose(example.train(), example.HIDDEN_ALPHA, atol=0.01)
