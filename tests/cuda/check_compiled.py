"""Kernels compile for sm_90 with no spills, no local memory, no integer division and no stray float64."""

import importlib.metadata
import itertools
import re
import shutil
import subprocess

import numpy as np
import pytest
from calls import FAMILIES, data
from rules import VISION, RuleCall, vision_call

from opframe import ops
from opframe.battery.generation import generate
from opframe.loops.loop import Check
from opframe.runtime.devices import get_device
from opframe.runtime.registry import kernels_for
from opframe.schema import catalog
from opframe.schema.tensor import ArrayType
from opframe_kernels.cuda import launch


def _ptxas():
    for package in importlib.metadata.distributions(name="nvidia-cuda-nvcc"):
        return str(next(file.locate() for file in package.files if file.name == "ptxas"))
    return shutil.which("ptxas")


@pytest.fixture
def variants_of(monkeypatch):
    """The kernels that calls would launch. The arrays have no memory, so they can be of any size."""
    device, found = get_device("cuda"), []
    monkeypatch.setattr(launch.GridStep, "run", lambda step, *_: found.append(step.variant))
    monkeypatch.setattr(device, "empty", lambda tensor, aligned=False: device._array_at(256, tensor, None))
    monkeypatch.setattr(device, "to_host", lambda array: np.zeros(array.shape, array.dtype))
    monkeypatch.setattr(device, "range_check", lambda values, tensor: lambda array: None)

    def plan(calls):
        for op, inputs, attrs in calls:
            arrays = [None if x is None else device.empty(ArrayType(x.shape, x.dtype)) for x in inputs]
            getattr(ops, op)(*arrays, **attrs)
        return list({repr(variant): variant for variant in found}.values())

    return plan


def generated(count):
    """Calls of every built-in op that has a kernel and is not pointwise, from its schema."""
    for name, schema in catalog.schemas.items():
        if schema.is_built_in and not schema.collective and not schema.rules.pointwise and kernels_for(name, "cuda"):
            for case in itertools.islice(generate(schema, 0, 300), count):
                yield name, [x and ArrayType(x[1], np.dtype(x[0])) for x in case.inputs], case.attrs


def large():
    """The widest tiles, and indices of 64 bits."""
    for dtype, batch, order in [("float32", 64, "NCHW"), ("float32", 40000, "NHWC"), ("float64", 40000, "NCHW")]:
        shapes = [(n, 256, k, k) if order == "NCHW" else (n, k, k, 256) for n, k in ((batch, 28), (256, 3))]
        x, w = (ArrayType(shape, np.dtype(dtype)) for shape in shapes)
        window = {"kernel": 3, "pad": 1, "order": order}
        yield "Conv", [x, w, ArrayType((256,), x.dtype)], window
        yield "ConvInputGradient", [x, w], {**window, "size": (28, 28)}
        yield "ConvWeightGradient", [x, x], window
        yield "MatMul", [ArrayType((batch * 64, 2048), x.dtype), ArrayType((2048, 2048), x.dtype)], {}
        yield "Transpose", [x], {"axes": (3, 1, 0, 2)}
        yield "Im2Col", [x], window


def assert_lean(variant, folder):
    (kernel,) = launch._kernel(variant).overloads.values()
    ptx, label = kernel.inspect_asm((9, 0)), repr(variant)
    (folder / "kernel.ptx").write_text(ptx)
    command = [_ptxas(), "-v", "-arch=sm_90", "kernel.ptx"]
    report = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr
    assert re.findall(r"(\d+) bytes (?:stack frame|spill stores|spill loads)", report) == ["0"] * 3, label
    assert ".f64" not in ptx or "float64" in label, label
    kernel = dict(variant.options).get("kernel")
    on_data = {step.op for step in kernel.steps if step not in kernel.index_values} if kernel else set()
    if on_data.isdisjoint(["Div", "FloorDiv", "Mod"]) or not re.search(r"(Div|Mod):u?int", label):
        assert not re.search(r"\b(div|rem)\.[su]", ptx), label
    return ptx


def test_each_kernel(variants_of, tmp_path):
    calls = [*generated(1), *(call for family in FAMILIES.values() for call in family(8))]
    for variant in {variant.function: variant for variant in reversed(variants_of(calls))}.values():
        assert_lean(variant, tmp_path)


@pytest.mark.parametrize("op", ["Identity", "Relu"])
def test_aligned_arrays_are_moved_16_bytes_at_a_time(variants_of, tmp_path, op):
    (variant,) = variants_of([(op, [ArrayType((1024, 1024), np.dtype("float32"))], {})])
    assert set(re.findall(r"(?:ld|st)\.global\.(\w+)", assert_lean(variant, tmp_path))) == {"v4"}


@pytest.fixture
def launched(monkeypatch):
    """The kernels that a call of a rule launches."""

    def variants(call):
        found = []
        monkeypatch.setattr(launch.GridStep, "run", lambda step, *_: found.append(step.variant))
        monkeypatch.setattr(Check, "require", lambda *_: None)
        call.results()
        return list({repr(variant): variant for variant in found}.values())

    return variants


@pytest.mark.parametrize("name", VISION)
def test_vision_rules_and_their_gradients(launched, tmp_path, name):
    call = vision_call(name, 8)
    for variant in (*launched(call), *launched(call.backward())):
        assert_lean(variant, tmp_path)


@pytest.mark.parametrize("name", ["Correlation", "BoxPool", "SelectiveScan", "NearestDistance"])
def test_a_rule_has_the_same_kernels_at_other_sizes(launched, name):
    first, *others = (vision_call(name, scale) for scale in (1, 2, 5))
    for call in others:
        assert repr(launched(call) + launched(call.backward())) == repr(launched(first) + launched(first.backward()))


def test_a_compared_sum_is_not_fused(launched, tmp_path):
    """The gradient of a minimum finds the winners by computing their distances again."""
    variants = [v for v in launched(vision_call("NearestDistance", 1).backward()) if "in_order=True" in repr(v)]
    found = {op for v in variants for op in re.findall(r"\b(?:fma|add|sub|mul)\S*\.f32", assert_lean(v, tmp_path))}
    assert found == {"add.rn.f32", "mul.rn.f32"}


def test_the_terms_of_a_loss_get_rows_of_their_own(launched):
    call = RuleCall(catalog.get("SoftmaxWithLoss"), [data(512, 1000), np.zeros(512, int)], {})
    assert len(dict(launched(call)[-1].options)["kernel"].reductions) == 1


@pytest.mark.parametrize(("size", "bits"), [(2**30, 32), (2**31, 64)])
def test_indices_are_as_narrow_as_they_can_be(variants_of, size, bits):
    (variant,) = variants_of([("Transpose", [ArrayType((size // 1024, 1024), np.dtype("uint8"))], {})])
    assert 8 * variant.index_dtype.itemsize == bits


@pytest.mark.slow
@pytest.mark.parametrize("group", ["generated", "large", *FAMILIES])
def test_each_variant(variants_of, tmp_path, group):
    calls = generated(2) if group == "generated" else large() if group == "large" else FAMILIES[group](8)
    for variant in variants_of(calls):
        assert_lean(variant, tmp_path)
