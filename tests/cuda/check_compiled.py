"""Kernels compile for sm_90 with no spills, no local memory, no integer division and no stray float64.

Every float product and sum names its rounding, since ptxas is free to fuse those that do not.
"""

import importlib.metadata
import itertools
import re
import shutil
import subprocess

import numpy as np
import pytest
import stand_in
from calls import FAMILIES, data
from rules import VISION, RuleCall, vision_call

import opframe as of
from opframe import ops
from opframe.battery.generation import generate
from opframe.loops.loop import Check
from opframe.runtime.devices import get_device
from opframe.runtime.registry import kernels_for
from opframe.schema import catalog
from opframe.schema.tensor import ArrayType
from opframe_kernels.cuda import compiling, launch


def _ptxas():
    for package in importlib.metadata.distributions(name="nvidia-cuda-nvcc"):
        return str(next(file.locate() for file in package.files if file.name == "ptxas"))
    return shutil.which("ptxas")


def typed(*shape):
    return ArrayType(shape, np.dtype("float32"))


@pytest.fixture
def steps_of(monkeypatch):
    """What calls would launch. The arrays have no memory, so they can be of any size."""
    device, found = get_device("cuda"), []
    monkeypatch.setattr(launch.GridStep, "run", lambda step, *_: found.append(step))
    monkeypatch.setattr(device, "empty", lambda tensor, aligned=False: device._array_at(256, tensor, None))
    monkeypatch.setattr(device, "to_host", lambda array: np.zeros(array.shape, array.dtype))
    monkeypatch.setattr(device, "range_check", lambda values, tensor: lambda array: None)

    def plan(calls):
        for op, inputs, attrs in calls:
            arrays = [None if x is None else device.empty(ArrayType(x.shape, x.dtype)) for x in inputs]
            getattr(ops, op)(*arrays, **attrs)
        return found

    return plan


@pytest.fixture
def variants_of(steps_of):
    return lambda calls: list({repr(step.variant): step.variant for step in steps_of(calls)}.values())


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
        for kernel, stride in ((3, 1), (5, 2)):
            w = ArrayType((256, 1, kernel, kernel) if order == "NCHW" else (256, kernel, kernel, 1), x.dtype)
            depthwise = {"kernel": kernel, "stride": stride, "pad": kernel // 2, "order": order, "group": 256}
            yield "Conv", [x, w], depthwise
            yield "ConvInputGradient", [x, w], {**depthwise, "size": (28 * stride,) * 2}


def assert_lean(variant, folder):
    ptx, label = compiling.ptx_of(variant.module()).decode(), repr(variant)
    (folder / "kernel.ptx").write_text(ptx)
    command = [_ptxas(), "-v", "-arch=sm_90", "kernel.ptx"]
    report = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr
    assert re.findall(r"(\d+) bytes (?:stack frame|spill stores|spill loads)", report) == ["0"] * 3, label
    assert ".f64" not in ptx or "float64" in label, label
    assert not re.search(r"\s(add|sub|mul|mad)(\.ftz)?\.f(32|64)", ptx), label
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


def test_a_difference_of_squares_is_not_fused(steps_of, tmp_path):
    net = of.Net()
    x, y = net.input("x", (64,)), net.input("y", (64,))
    net.output("z", ops.Sqrt(x * x - y**2))
    of.compile(net, device="cuda")({name: get_device("cuda").empty(typed(64)) for name in "xy"})
    (step,) = steps_of([])
    assert set(re.findall(r"\b(?:fma|add|sub|mul)\S*\.f32", assert_lean(step.variant, tmp_path))) == {
        "sub.rn.f32",
        "mul.rn.f32",
    }


@pytest.mark.parametrize(
    ("op", "inputs", "attrs", "loads", "results"),
    [
        ("Col2Im", [typed(8, 576, 28, 28)], {"stride": 2, "size": (56, 56)}, 9, 4),
        ("Conv", [typed(8, 64, 56, 56), typed(64, 1, 3, 3)], {"group": 64}, 18 + 9, 4),
        ("Conv", [typed(8, 56, 56, 64), typed(64, 3, 3, 1)], {"group": 64, "order": "NHWC"}, 24 + 9, 8),
    ],
)
def test_a_small_window_loads_only_what_it_needs(variants_of, tmp_path, op, inputs, attrs, loads, results):
    (variant,) = variants_of([(op, inputs, {"kernel": 3, "pad": 1, **attrs})])
    ptx = assert_lean(variant, tmp_path)
    assert (ptx.count("ld.global"), ptx.count("st.global")) == (loads, results)


def test_a_bias_leaves_a_deep_product_in_parts(steps_of):
    product, _ = steps_of([("FC", [typed(1, 4096), typed(4096, 4096), typed(4096)], {})])
    assert product.blocks >= 256


def test_a_softmax_of_one_long_row_is_shared_among_blocks(steps_of):
    maxima, _, sums, _, quotients = steps_of([("Softmax", [typed(1, 32000)], {})])
    assert min(maxima.blocks, sums.blocks, quotients.blocks) >= 7


def test_machine_code_is_kept_on_disk(variants_of, tmp_path, monkeypatch):
    monkeypatch.setenv("OPFRAME_CACHE_DIR", str(tmp_path))
    first, second = variants_of([("Neg", [typed(64)], {}), ("Abs", [typed(64)], {})])
    codes = [stand_in.cubin_of(variant.name, variant.module()) for variant in (first, second)]
    assert codes[0] != codes[1] and all(code.startswith(b"\x7fELF") and first.name.encode() in code for code in codes)
    with monkeypatch.context() as patch:
        patch.delattr(compiling, "ptx_of")
        assert stand_in.cubin_of(first.name, first.module()) == codes[0]
    for path in tmp_path.iterdir():
        path.write_bytes(path.read_bytes()[:-1])
    assert stand_in.cubin_of(first.name, first.module()) == codes[0]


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
    assert found == {"add.rn.f32", "sub.rn.f32", "mul.rn.f32"}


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
