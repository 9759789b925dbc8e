"""ONNX's own node tests of the quantized ops."""

import importlib
import re
import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.case import node as node_cases

import opframe as of
from opframe.interop.onnx import Backend

OPS = ("QuantizeLinear", "DequantizeLinear", "ConvInteger", "QLinearConv", "MatMulInteger", "QLinearMatMul")
UNSUPPORTED = re.compile("e4m3|e5m2|float4|int4|int2")


@pytest.mark.parametrize("op", OPS)
def test_a_node_test_passes_exactly_or_is_refused_by_name(op):
    with warnings.catch_warnings(action="ignore"):
        importlib.import_module(f"{node_cases.__name__}.{op.lower()}")
    cases = [case for case in node_cases._NodeTestCases if [node.op_type for node in case.model.graph.node] == [op]]
    assert any(not UNSUPPORTED.search(case.name) for case in cases)
    for case in cases:
        if UNSUPPORTED.search(case.name):
            with pytest.raises(of.FormatError, match="is not supported"):
                Backend.prepare(case.model)
            continue
        for inputs, outputs in case.data_sets:
            given = [*inputs, *outputs]
            *arrays, expected = [onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in given]
            (actual,) = Backend.prepare(case.model).run(arrays)
            np.testing.assert_array_equal(actual, expected, err_msg=case.name, strict=True)
