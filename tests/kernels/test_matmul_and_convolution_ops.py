"""The tuned products as users reach them: eager calls and compiled nets."""

import subprocess
import sys

import numpy as np
import pytest
from products import assert_close, randoms

import opframe as of
from opframe import ops

# In a fresh process, where no other test has loaded the code.
OTHER_SIZES = """
import numpy as np
from opframe import ops
from opframe_kernels.cpu.native import cache

def run(batch):
    x, w = np.ones((batch, 3, 3, 64), "f"), np.ones((64, 3, 3, 64), "f")
    y = ops.Conv(x, w, pad=1, order="NHWC")
    ops.ConvInputGradient(y, w, size=(3, 3), pad=1, order="NHWC")
    ops.ConvWeightGradient(y, x, kernel=3, pad=1, order="NHWC")
    x = x.reshape(batch, -1)
    ops.MatMul(x, ops.FC(x, w.reshape(64, -1)), transpose_a=True)
    ops.MatMul(x, x, transpose_b=True)
    return len(cache._addresses)

print(*(run(batch) for batch in (1, 2, 7, 34, 1100)))
"""


def test_another_batch_size_needs_no_new_machine_code():
    printed = subprocess.run([sys.executable, "-c", OTHER_SIZES], capture_output=True, text=True, check=True)
    first, *others = printed.stdout.split()
    assert int(first) > 0 and others == [first] * 4


def test_packed_weights_follow_their_param_at_every_batch_size():
    w, v = randoms((32, 3, 3, 32), (10, 32 * 8 * 8))
    net = of.Net("packed")
    hidden = ops.Conv(net.input("x", ("N", 8, 8, 32), "float32"), net.param("w", w), pad=1, order="NHWC")
    net.output("y", ops.FC(ops.Reshape(hidden, shape=(0, -1)), net.param("v", v)))
    run = of.compile(net)
    for batch in (1, 9, 0, 1, 3):
        (x,) = randoms((batch, 8, 8, 32))
        hidden = ops.Conv(x.astype(float), w.astype(float), pad=1, order="NHWC")
        assert_close(run({"x": x})["y"], hidden.reshape(batch, v.shape[1]) @ v.T)
        net.params["w"], net.params["v"] = w, v = w[::-1].copy(), -v


@pytest.mark.parametrize(
    ("auto_pad", "expected"), [("SAME_UPPER", [30, 41, 52, 63, 4, 5]), ("SAME_LOWER", [20, 30, 41, 52, 63, 4])]
)
def test_same_padding_with_dilation(auto_pad, expected):
    x, w = np.arange(1, 7, dtype="f").reshape(1, 1, 6), np.array([[[1, 10]]], "f")
    assert ops.Conv(x, w, dilation=3, auto_pad=auto_pad).ravel().tolist() == expected


@pytest.mark.parametrize("order", ["NCHW", "NHWC"])
def test_gradients_of_a_grouped_strided_convolution(order):
    x, w = randoms((2, 4, 5, 6), (6, 2, 3, 2), dtype="float64")
    arrays = (x, w) if order == "NCHW" else (np.moveaxis(x, 1, -1), np.moveaxis(w, 1, -1))
    of.gradcheck(lambda x, w: ops.Conv(x, w, group=2, stride=(2, 3), pad=(1, 0, 2, 1), order=order), *arrays)


def test_a_product_may_overwrite_its_operand():
    a, b = randoms((70, 70), (70, 70))
    expected = a.T.astype(float) @ b[::-1]
    assert_close(ops.MatMul(a.T, b[::-1], out=a), expected)


def test_padding_beyond_any_memory_is_never_made():
    x, w = randoms((1, 2, 5, 5), (3, 2, 3, 3))
    assert ops.Conv(x, w, stride=2**31 - 1).shape == (1, 3, 1, 1)
    for huge in (10**8, 2**31 - 1):
        expected = np.zeros((1, 3, 3, 3), "float32")
        expected[..., 1, 1] = (x[:, :, :3, :3] * w).sum((1, 2, 3))
        assert_close(ops.Conv(x, w, pad=huge, stride=huge), expected)
