"""Weights in 4 or 8 bits, and scales by row or in blocks: the kernel, and files beside ONNX Runtime."""

import itertools

import ml_dtypes
import numpy as np
import onnx
import pytest
from launching import launch
from onnx import helper, numpy_helper

import opframe as of
from benchmarks.quantizing import session
from opframe import ops
from opframe.ops.narrow_weights import matmul_nbits
from opframe.ops.quantized import qlinear_matmul
from opframe_kernels.cpu.quantized.narrow_weights import FEW_ROWS, MOST_ROWS, NR, plan_narrow_product


def layer(rng, k, columns, bits, block_size):
    blocks = (columns, -(-k // block_size))
    codes = rng.integers(0, 256, (*blocks, -(-block_size * bits // 8)), "uint8")
    return codes, rng.normal(size=blocks).astype("float32")


def assert_close(actual, expected, tolerance=2e-5):
    np.testing.assert_allclose(actual, expected, atol=tolerance * np.abs(expected).max(), strict=True)


def steps_of(run):
    steps = [step for step in run._latest.schedule.steps if step.role == "kernel"]
    assert "reference" not in str(run)
    return [step.op.type for step in steps]


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(("k", "block_size"), [(0, 16), (5, 64), (37, 3), (96, 32), (450, 200), (700, 16)])
def test_the_kernel_with_every_remainder(rng, bits, k, block_size):
    attrs = {"bits": bits, "block_size": block_size}
    for rows, columns in itertools.product((1, FEW_ROWS, FEW_ROWS + 1, MOST_ROWS + 3), (1, 2 * NR + 5)):
        A, (B, scales) = rng.normal(size=(rows, k)).astype("float32"), layer(rng, k, columns, **attrs)
        bias = rng.normal(size=columns).astype("float32")
        for terms in ((None, None), (rng.integers(0, 2**bits, scales.shape, "uint8"), bias), (scales * 3, bias)):
            inputs = [A, B, scales, *terms]
            actual = launch(plan_narrow_product, inputs, [(rows, columns)], **attrs)
            assert_close(actual, matmul_nbits(*inputs, **attrs), 2e-4 if columns == 1 else 2e-5)


def test_an_infinity_keeps_its_sign():
    A, B = np.float32([[np.inf, 1]]), np.uint8([[[0x19]], [[0x17]]])
    assert ops.MatMulNBits(A, B, np.ones((2, 1), "float32"), block_size=2).tolist() == [[np.inf, -np.inf]]


def test_an_addend_and_an_activation_are_fused_at_any_number_of_rows(rng):
    net, weights = of.Net("layer"), layer(rng, 40, 40, 4, 16)
    x = net.input("x", ("rows", 40))
    net.output("y", ops.Tanh(ops.Relu(ops.MatMulNBits(x, *weights, block_size=16) + x)))
    run = of.compile(net)
    for rows in (1, 2, 9):
        A = rng.normal(0, 0.02, (rows, 40)).astype("float32")
        expected = np.tanh(np.maximum(matmul_nbits(A, *weights, None, None, bits=4, block_size=16) + A, 0))
        assert_close(run({"x": A})["y"], expected)
        assert len(steps_of(run)) == 1


def file_of(folder, nodes, k, outputs=("y",), **weights):
    values = [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in outputs]
    x = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["rows", k])
    graph = helper.make_graph(nodes, "g", [x], values, [numpy_helper.from_array(a, n) for n, a in weights.items()])
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), folder / "model.onnx")
    return folder / "model.onnx"


def nbits_node(*inputs, **attrs):
    return helper.make_node("MatMulNBits", ["x", "B", "scales", *inputs], ["y"], domain="com.microsoft", **attrs)


@pytest.mark.parametrize(("bits", "zero_points"), [(4, None), (4, "packed"), (4, "float"), (8, None), (8, "packed")])
def test_matmul_nbits_agrees_with_onnx_runtime(rng, tmp_path, bits, zero_points):
    (B, scales), bias = layer(rng, 75, 9, bits, 32), rng.normal(size=9).astype("float32")
    choices = {"packed": rng.integers(0, 256, 9 * -(-3 * bits // 8), "uint8"), "float": scales.ravel() + 7}
    given = {"z": choices[zero_points]} if zero_points else {}
    node = nbits_node("z" if zero_points else "", "", "bias", K=75, N=9, bits=bits, block_size=32)
    path = file_of(tmp_path, [node], 75, B=B, scales=scales.ravel(), bias=bias, **given)
    run, feeds = of.compile(of.load(path)), {"x": rng.normal(size=(5, 75)).astype("float32")}
    assert_close(run(feeds)["y"], session(path).run(None, feeds)[0])
    assert steps_of(run) == ["MatMulNBits"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"bits": 3}, "bits of 4 or 8"), ({"N": 8}, r"B to hold \[8, 2, 8\]"), ({"K": 30}, "K = 30"), ({"K": None}, "K")],
)
def test_a_bad_matmul_nbits_is_refused(rng, tmp_path, changes, message):
    B, scales = layer(rng, 32, 9, 4, 16)
    node = nbits_node(**{"K": 32, "N": 9, "block_size": 16} | changes)
    with pytest.raises(of.Error, match=message):
        of.load(file_of(tmp_path, [node], 32, B=B, scales=scales))


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4, np.int8, np.uint8])
@pytest.mark.parametrize(("op", "has_zero_points", "block_size"), [("MatMul", False, 32), ("Gemm", True, 15)])
def test_blocked_weights_of_a_product_stay_narrow(rng, tmp_path, dtype, op, has_zero_points, block_size):
    limits, axis, k = ml_dtypes.iinfo(dtype), int(op == "Gemm"), 203
    w, z = (rng.integers(limits.min, limits.max + 1, (size, 33)) for size in (k, -(-k // block_size)))
    scales, z = rng.normal(size=z.shape).astype("float32"), z * has_zero_points
    floats = ((w - z.repeat(block_size, 0)[:k]) * scales.repeat(block_size, 0)[:k]).astype("float32")
    arrays = {"w": w.astype(dtype), "scales": scales} | ({"z": z.astype(dtype)} if has_zero_points else {})
    arrays = {name: array.T if axis else array for name, array in arrays.items()}
    nodes = [
        helper.make_node("DequantizeLinear", list(arrays), ["floats"], axis=axis, block_size=block_size),
        helper.make_node(op, ["x", "floats"], ["y"], **({"transB": 1} if axis else {})),
    ]
    net, feeds = of.load(file_of(tmp_path, nodes, k, **arrays)), {"x": rng.normal(size=(5, k)).astype("float32")}
    (product,) = net.ops
    assert (product.type, product.attrs["bits"]) == ("MatMulNBits", limits.bits)
    assert_close(of.compile(net)(feeds)["y"], feeds["x"] @ floats)
    also_read = of.compile(of.load(file_of(tmp_path, nodes, k, ("y", "floats"), **arrays)))
    np.testing.assert_array_equal(also_read(feeds)["floats"], floats.T if axis else floats)


def test_quantizing_to_four_bits_is_refused(tmp_path):
    nodes = [helper.make_node("QuantizeLinear", ["x", "s", "z"], ["q"])]
    nodes += [helper.make_node("DequantizeLinear", ["q", "s", "z"], ["y"])]
    with pytest.raises(of.FormatError, match="INT4 is not supported"):
        of.load(file_of(tmp_path, nodes, 3, s=np.ones((), "float32"), z=np.zeros((), ml_dtypes.int4)))


def test_scales_by_row_and_along_the_batch_run_on_kernels(rng):
    a, b = rng.integers(0, 256, (2, 5, 9), "uint8"), rng.integers(-128, 128, (2, 9, 4), "int8")
    a_terms = rng.uniform(1, 2, 5).astype("float32"), rng.integers(0, 256, (2, 5, 1), "uint8")
    b_terms = rng.uniform(1, 2, (2, 1, 4)).astype("float32"), rng.integers(-128, 128, 4, "int8")
    rest, net = [*a_terms, b, *b_terms, np.array(900, "float32"), np.array(3, "int8")], of.Net("by row")
    net.output("y", ops.QLinearMatMul(net.input("a", a.shape, a.dtype), *rest))
    run = of.compile(net)
    np.testing.assert_array_equal(run({"a": a})["y"], qlinear_matmul(a, *rest), strict=True)
    assert "MatMulInteger" in steps_of(run)
