"""Inputs of the kinds that have broken other operator libraries, on arrays and in compiled nets."""

import numpy as np
import pytest
from numpy import inf, nan

import opframe as of
from opframe import ops


def row(*values):
    return np.float32(values).reshape(1, 1, -1)


def count(*shape):
    return np.arange(np.prod(shape), dtype="float32").reshape(shape)


def ones(*shape):
    return np.ones(shape, "float32")


def run(op, inputs, attrs, how):
    if how == "eager":
        return getattr(ops, op)(*inputs, **attrs)
    net = of.Net()
    blobs = [net.input(f"x{i}", [f"S{i}_{axis}" for axis in range(x.ndim)], x.dtype) for i, x in enumerate(inputs)]
    result = net.add(op, blobs, **attrs)
    net.output("y", result[0] if isinstance(result, tuple) else result)
    return of.compile(net)({blob.name: x for blob, x in zip(blobs, inputs)})["y"]


MISALIGNED = np.frombuffer(b"\0" + np.float32([-1, 2]).tobytes(), "float32", offset=1)
IMAGE, WILD = count(1, 1, 2, 2) + 1, np.float32([[[[0, 0], [1e30, 0]]]])
POOL, SAME = {"kernel": 3, "ceil_mode": True}, {"dilation": 3}
FOLD = {"kernel": 2, "pad": (1, 0)}

VALUES = [
    ("Transpose", [count(2, 3)[::-1, ::-2]], {"axes": (1, 0)}, [5, 2, 3, 0]),
    ("Add", [count(2, 3), np.broadcast_to(count(3), (2, 3))], {}, [0, 2, 4, 3, 5, 7]),
    ("Relu", [MISALIGNED], {}, [0, 2]),
    ("Relu", [np.array([-1, 2], ">f4")], {}, [0, 2]),
    ("Relu", [np.float32([nan])], {}, [nan]),
    ("ReduceSum", [ones(0, 3)], {"axes": (0,), "keepdims": False}, [0, 0, 0]),
    ("FC", [ones(2, 0), ones(1, 0), ones(1)], {}, [1, 1]),
    ("MaxPool", [row(1, 2, 3, 4, 5, 6)], {**POOL, "stride": 2}, [3, 5, 6]),
    ("MaxPool", [row(1, 2, 3, 4, 5, 6, 7)], {**POOL, "stride": 4, "pad": 1}, [2, 6]),
    ("Conv", [row(1, 2, 3, 4, 5, 6), row(1, 10)], {**SAME, "auto_pad": "SAME_UPPER"}, [30, 41, 52, 63, 4, 5]),
    ("Conv", [row(1, 2, 3, 4, 5, 6), row(1, 10)], {**SAME, "auto_pad": "SAME_LOWER"}, [20, 30, 41, 52, 63, 4]),
    ("ConvTranspose", [row(1, 2), row(1, 10, 100)], {"stride": 2, "auto_pad": "SAME_UPPER"}, [1, 10, 102, 20]),
    ("ConvTranspose", [row(1, 2), row(1, 10, 100)], {"stride": 2, "auto_pad": "SAME_LOWER"}, [10, 102, 20, 200]),
    ("ConvTranspose", [row(1, 2), row(3)], {"stride": 2, "auto_pad": "SAME_UPPER"}, [3, 0, 6, 0]),
    ("GridSample", [IMAGE, WILD], {}, [2.5, 0]),
    ("GridSample", [IMAGE, WILD], {"padding_mode": "border"}, [2.5, 3]),
    *(
        ("GridSample", [row(1, 2, 4)[None], row(0.5, 0.7)[None]], {"padding_mode": mode, "align_corners": True}, [3])
        for mode in ("zeros", "border", "reflection")
    ),
    ("AffineGrid", [np.eye(2, 3, dtype="f")[None]], {"size": (1, 1, 1, 3), "align_corners": True}, [-1, 0, 0, 0, 1, 0]),
    ("MaxPool", [row(1, nan, nan, 2, -inf, -inf)], {"kernel": 2, "stride": 2}, [nan, nan, -inf]),
    ("MaxPool", [row(-3, -2)], {"kernel": 2, "pad": 1}, [-3, -2, -2]),
    ("GlobalMaxPool", [np.float32([[[1, nan], [-inf, -inf]]])], {}, [nan, -inf]),
    ("SpatialBNTrain", [row(9999, 10001, 9999, 10001), ones(1), 0 * ones(1), ones(1), ones(1)], {}, [-1, 1, -1, 1]),
    ("SpatialBN", [row(3, 3), 2 * ones(1), ones(1), 3 * ones(1), 0 * ones(1)], {"epsilon": 1e-5}, [1, 1]),
    ("Softmax", [np.float32([1000, 1000, -inf])], {}, [0.5, 0.5, 0]),
    ("Im2Col", [row(1, 2, 3)], FOLD, [0, 1, 2, 1, 2, 3]),
    ("Col2Im", [np.float32([[[0, 1, 2], [1, 2, 3]]]), row(1, 2, 3)], FOLD, [2, 4, 3]),
    ("ChannelShuffle", [count(1, 1, 1, 6)], {"group": 2, "order": "NHWC"}, [0, 3, 1, 4, 2, 5]),
    ("ChannelShuffleGradient", [count(1, 1, 1, 6)], {"group": 2, "order": "NHWC"}, [0, 2, 4, 1, 3, 5]),
]
SHAPES = [
    ("ChannelShuffle", [ones(0, 6, 2, 2)], {"group": 2}, (0, 6, 2, 2)),
    ("Reshape", [ones(2, 3, 4)], {"shape": (0, -1)}, (2, 12)),
    ("Reshape", [ones(0, 6)], {"shape": (-1, 3)}, (0, 3)),
    ("Reshape", [ones(0, 6)], {"shape": (0, -1)}, (0, 6)),
    ("Transpose", [ones(2, 3, 4)], {"axes": (-1, 0, -2)}, (4, 2, 3)),
    ("Transpose", [ones()], {}, ()),
]
REFUSED = [
    ("Reshape", [ones(2, 3, 4)], {"shape": (-1, -1)}),
    ("Reshape", [ones(2, 3, 4)], {"shape": (5, -1)}),
    ("MaxPool", [row(1, 2, 3)], {"kernel": 2**32 + 2, "stride": 1}),
    ("Conv", [ones(1, 1, 6), ones(1, 1, 2)], {"dilation": 6, "stride": 3}),
    ("Col2Im", [ones(1, 4, 2, 2), ones(1, 1, 3, 3)], {"kernel": 2, "dilation": 5}),
    ("Transpose", [ones(2, 3, 4)], {"axes": (0, 2, -1)}),
    ("Transpose", [ones(2, 3, 4)], {"axes": (0, 1, -4)}),
    ("Gather", [ones(3), np.array([3])], {}),
    *(("ChannelShuffle", [count(1, 1, 1, 6)], {"group": group, "order": "NHWC"}) for group in (0, 4, 12)),
]
both_ways = pytest.mark.parametrize("how", ["eager", "compiled"])


@both_ways
@pytest.mark.parametrize(("op", "inputs", "attrs", "expected"), VALUES)
def test_values(op, inputs, attrs, expected, how):
    before = [x.tobytes() for x in inputs]
    result = run(op, inputs, attrs, how)
    np.testing.assert_allclose((result[0] if isinstance(result, tuple) else result).ravel(), expected, atol=1e-4)
    assert [x.tobytes() for x in inputs] == before


@both_ways
@pytest.mark.parametrize(("op", "inputs", "attrs", "expected"), SHAPES)
def test_shapes(op, inputs, attrs, expected, how):
    assert run(op, inputs, attrs, how).shape == expected


@both_ways
@pytest.mark.parametrize(("op", "inputs", "attrs"), REFUSED)
def test_refusals(op, inputs, attrs, how):
    with pytest.raises(of.ShapeError, match=op):
        run(op, inputs, attrs, how)


@pytest.mark.parametrize("order", ["NCHW", "NHWC"])
def test_windows_far_apart_cost_only_their_sums(order):
    far, net = 2**31 - 1, of.Net()
    shape = (1, 2, 1) if order == "NCHW" else (1, 1, 2)
    x, w = net.input("x", shape), net.input("w", shape)
    y = ops.Conv(x, w, ones(1), pad=far, stride=far, order=order)
    blobs = [y, *of.grad(y, [x, w], seed=ones(*y.shape))]
    results = of.compile(net)({"x": count(*shape) + 1, "w": count(*shape) + 3}, fetch=blobs)
    assert [result.ravel().tolist() for result in results.values()] == [[1, 12, 1], [3, 4], [1, 2]]


def test_shapes_beyond_32_bits():
    net = of.Net()
    net.output("y", ops.Im2Col(net.input("x", ("N", 64, "H", "W")), kernel=3, pad=1))
    assert net.infer_shapes({"x": (1, 64, 4096, 4096)})["y"].shape == (1, 576, 4096, 4096)


@pytest.mark.parametrize("call", [ops.Transpose, lambda x, out: ops.NCHW2NHWC(x[None], out=out[None])[0]])
def test_out_that_overlaps_is_strided_or_is_unfit(call):
    s = count(3, 3)
    call(s, out=s)
    assert s.ravel().tolist() == [0, 3, 6, 1, 4, 7, 2, 5, 8]
    wide = np.zeros((3, 6), "float32")
    call(s, out=wide[:, ::-2])
    assert wide[0].tolist() == [0, 2, 0, 1, 0, 0]
    for unfit in (np.broadcast_to(ones(3), (3, 3)), ones(9, 1), np.ones((3, 3))):
        with pytest.raises(of.ShapeError, match="out="):
            call(s, out=unfit)
        assert (unfit == 1).all()


def test_the_gradient_of_negative_axes():
    net, dy = of.Net(), count(4, 2, 3)
    x = net.input("x", (2, 3, 4))
    net.output("dx", of.grad(ops.Transpose(x, axes=(-1, 0, -2)), x, seed=dy))
    np.testing.assert_array_equal(of.compile(net)({})["dx"], dy.transpose(1, 2, 0))
