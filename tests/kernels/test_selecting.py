"""The ops that select, against known results and other libraries. The battery holds the kernels to the references."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import opframe as of
from opframe import ops

NAN = np.nan


def test_non_zero_counts_nan_and_not_a_negative_zero():
    assert ops.NonZero(np.float32([[NAN, -0.0], [0, 1e-45]])).tolist() == [[0, 1], [0, 1]]
    assert [ops.NonZero(np.array(x)).shape for x in (0, 5, [[]])] == [(0, 0), (0, 1), (2, 0)]


def test_compress_takes_a_short_condition_and_refuses_a_long_one():
    x = np.arange(6).reshape(3, 2)
    assert ops.Compress(x, np.array([False, True]), axis=0).tolist() == [[2, 3]]
    assert ops.Compress(x, np.array([False, True, False, False, True])).tolist() == [1, 4]
    net = of.Net()
    net.output("y", ops.Compress(net.input("x", ("N", 2), "int64"), net.input("keep", ("L",), "bool"), axis=0))
    for call in (lambda keep: ops.Compress(x, keep, axis=0), lambda keep: of.compile(net)({"x": x, "keep": keep})):
        with pytest.raises(of.ShapeError, match="at most 3 conditions"):
            call(np.zeros(4, bool))


@pytest.mark.parametrize("axis", [None, 0, 1, -1])
def test_unique_is_numpys(rng, axis):
    x = rng.integers(0, 2, (9, 2, 3))[:, :, [0, 1, 0, 2]]
    for found, wanted in zip(ops.Unique(x, axis=axis), np.unique(x, True, True, True, axis), strict=True):
        assert_array_equal(found.ravel(), wanted.ravel())


def test_unique_in_the_order_of_first_occurrence():
    y, *lists = ops.Unique(np.float32([2, NAN, -0.0, 2, 0, NAN, 2]), sorted=False)
    assert_array_equal(y, [2, NAN, 0])
    assert [part.tolist() for part in lists] == [[0, 1, 2], [0, 1, 2, 0, 2, 1, 0], [3, 2, 2]]


def test_top_k_with_ties_and_nan():
    x = np.float32([1, NAN, 3, np.inf, 3, NAN, 1])
    assert ops.TopK(x, k=7)[1].tolist() == [1, 5, 3, 2, 4, 0, 6]
    assert ops.TopK(x, k=6, largest=False)[1].tolist() == [0, 6, 2, 4, 3, 1]
    assert ops.TopK(np.uint64([2**63, 2**64 - 1, 2**64 - 2, 0]), k=2)[1].tolist() == [1, 2]


def test_top_k_takes_k_from_a_tensor():
    net = of.Net()
    x = net.input("x", ("N",))
    values, _ = ops.TopK(x, k=of.as_size(net.input("k", (), "int64")))
    net.output("slope", of.grad(ops.ReduceSum(values), x))
    run = of.compile(net)
    assert [run({"x": [1, 3, 2], "k": k})["slope"].tolist() for k in (0, 2)] == [[0, 0, 0], [0, 1, 1]]
    with pytest.raises(of.ShapeError, match="TopK needs k <="):
        run({"x": [1, 3, 2], "k": 4})


def test_gradcheck_takes_a_result_whose_size_the_data_decide():
    x = np.array([3.0, -1, 0, 4])  # a step from the 0 changes the size
    assert of.gradcheck(lambda x: ops.Compress(x * x, ops.Less(0.0, x)), x).elements == 4


@pytest.mark.parametrize("center_point_box", [False, True])
@pytest.mark.parametrize("count", [2, 3, 4, 5])
def test_suppression_is_onnx_runtimes(rng, center_point_box, count):
    onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    boxes, scores = rng.integers(0, 8, (2, 90, 4)).astype("float32"), rng.integers(0, 9, (2, 3, 90)).astype("float32")
    feeds = dict(zip("abcde", [boxes, scores, np.array(20), np.array(0.25, "f"), np.array(2, "f")][:count]))
    helper = onnx.helper
    node = helper.make_node("NonMaxSuppression", list(feeds), ["y"], center_point_box=int(center_point_box))
    inputs = [
        helper.make_tensor_value_info(k, helper.np_dtype_to_tensor_dtype(x.dtype), None) for k, x in feeds.items()
    ]
    graph = helper.make_graph([node], "nms", inputs, [helper.make_tensor_value_info("y", onnx.TensorProto.INT64, None)])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 11)], ir_version=8)
    (wanted,) = runtime.InferenceSession(model.SerializeToString()).run(None, feeds)
    assert_array_equal(ops.NonMaxSuppression(*feeds.values(), center_point_box=center_point_box), wanted, strict=True)
