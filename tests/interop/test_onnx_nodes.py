"""ONNX's own node tests, through `Backend`: all those of the default domain on numbers and sequences."""

import functools
import importlib
import random
import re
import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.case import node as node_cases

import opframe as of
from opframe.interop.onnx import Backend

DTYPES = {onnx.helper.np_dtype_to_tensor_dtype(np.dtype(code)) for code in (*"fdebhiqBHIQ?", "bfloat16")}

CANNOT_APPLY = {
    r"training_dropout(_default)?(_mask)?|bernoulli.*": "the expected values come from NumPy's own random numbers",
    r"averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": "it counts a window's overhang",
    r"logsoftmax_small_log_probability_.*_expanded(_ver18)?": "the log of a rounded sum cannot be so exact",
    r"attention_4d_causal_fp16_expanded": "it expects a Softmax that rounds each of its steps to float16",
    r"dft_inverse(_opset19)?": "where the result is 0, it expects one particular rounding error",
    r"dequantizepacked_empty": "GGUF's formats with blocks of 256 are not read",
    r"scan_sum": "it is at opset 8, whose Scan has another meaning",
    r"loop13_seq": "an input cannot be an empty sequence",
}


def applicable(cases):
    def applies(case):
        graph = case.model.graph
        kinds = [value.type for value in (*graph.input, *graph.output)]
        tensors = [kind.sequence_type.elem_type if kind.HasField("sequence_type") else kind for kind in kinds]
        is_numeric = {kind.tensor_type.elem_type for kind in tensors} <= DTYPES
        return is_numeric and not any(node.domain or node.op_type == "ImageDecoder" for node in graph.node)

    return [case for case in cases if applies(case)]


def is_excused(case):
    return any(re.fullmatch(pattern, case.name.removeprefix("test_")) for pattern in CANNOT_APPLY)


def failure_of(case):
    def as_array(value):
        if isinstance(value, list):
            return [*map(as_array, value)]
        return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)

    try:
        prepared = Backend.prepare(case.model)
        for inputs, outputs in case.data_sets:
            for result, expected in zip(prepared.run(list(map(as_array, inputs))), outputs, strict=True):
                pairs = zip(result, expected, strict=True) if isinstance(expected, list) else [(result, expected)]
                for found, wanted in pairs:
                    wanted, rtol = as_array(wanted), case.rtol
                    if wanted.dtype == found.dtype == "bfloat16":  # with the tolerance of ONNX's own runner
                        found, wanted, rtol = found.astype("float32"), wanted.astype("float32"), max(rtol, 2**-6)
                    np.testing.assert_allclose(found, wanted, rtol, case.atol, strict=True)
    except (AssertionError, of.Error) as error:
        return f"{case.name}: {' '.join(str(error).split())[:200]}"
    return None


@functools.cache
def cases_of(*modules):
    """Importing one of ONNX's modules generates its cases, and all of them together take many seconds."""
    with warnings.catch_warnings(action="ignore"):
        if not modules:
            return applicable(node_cases.collect_testcases(None))
        for module in modules:
            importlib.import_module(f"{node_cases.__name__}.{module}")
        return applicable(node_cases._NodeTestCases)


def test_a_sample_of_the_node_tests():
    modules = "gemm pad resize slice split squeeze reshape col2im convtranspose flatten spacetodepth reducesum"
    modules += " lstm gru einsum scatternd cumsum roialign mish"
    cases = [case for case in cases_of(*modules.split()) if not is_excused(case)]
    assert not list(filter(None, map(failure_of, random.Random(0).sample(cases, 30))))


@pytest.mark.slow
def test_every_node_test():
    cases = [case for case in cases_of() if not is_excused(case)]
    assert not (failures := "\n".join(filter(None, map(failure_of, cases)))), failures
    assert len(cases) > max(1800, 0.98 * len(cases_of()))


@pytest.mark.slow
def test_no_case_that_passes_is_excused():
    assert not [case.name for case in cases_of() if is_excused(case) and not failure_of(case)]
