"""The integer kernels on every instruction set, bit for bit against the references, on fenced memory."""

import os
import subprocess
import sys

import numpy as np
import pytest
from launching import launch_planned

import opframe as of
from opframe.runtime.call import Epilogue
from opframe.runtime.fused import hosting_schema
from opframe.runtime.reference import run_reference
from opframe.runtime.selection import Request, select
from opframe.schema import catalog
from opframe.schema.inference import infer
from opframe_kernels.cpu.native import host
from opframe_kernels.cpu.product.microkernel import Registers
from opframe_kernels.cpu.quantized import microkernel
from opframe_kernels.cpu.quantized.microkernel import IntegerMethod
from opframe_kernels.cpu.quantized.winograd import MOST_CHANNELS

# With no instruction, a method does its sums in portable IR, so any host runs the code around any other's.
METHODS = [
    pytest.param(microkernel.METHOD, id="host"),
    pytest.param(IntegerMethod(Registers(32, 16), 4, ""), id="avx-vnni emulated"),
    pytest.param(IntegerMethod(Registers(64, 32), 4, ""), id="avx512-vnni emulated", marks=pytest.mark.slow),
    pytest.param(IntegerMethod(Registers(64, 32), 2, ""), id="avx512 emulated", marks=pytest.mark.slow),
    pytest.param(IntegerMethod(Registers(16, 32), 2, ""), id="neon emulated", marks=pytest.mark.slow),
    pytest.param(
        IntegerMethod(Registers(16, 32), 4, "", is_left_signed=True), id="sdot emulated", marks=pytest.mark.slow
    ),
]


@pytest.fixture(params=METHODS)
def method(request, monkeypatch):
    monkeypatch.setattr(microkernel, "METHOD", request.param)
    return request.param


def run(op, inputs, epilogue=None, constant=False, **attrs):
    """The kernel's result and the reference's."""
    schema = catalog.get(op)
    inputs = [*inputs, *[None] * (len(schema.inputs) - len(inputs))]
    typed = infer(schema, [None if x is None else of.TensorType(x.shape, x.dtype) for x in inputs], attrs)
    fused = hosting_schema(schema, "Clip", epilogue) if epilogue else schema
    planned = select(Request(fused, typed, "cpu", constant=(False, *[constant] * (len(inputs) - 1))))
    result = launch_planned(planned.launch, inputs, typed.outputs, planned.extras)
    return result, run_reference(schema, typed, inputs)[0]


def integers(rng, shape, dtype):
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def layer(rng, x_shape, w_shape, filters, dtypes):
    """The inputs of QLinearConv, with a scale and a zero point for each filter."""
    x, w, y = dtypes
    depth = np.prod(w_shape) // max(filters, 1)
    return [
        *(integers(rng, x_shape, x), np.float32(0.5), integers(rng, (), x)),
        *(integers(rng, w_shape, w), rng.uniform(1, 2, filters).astype("float32"), integers(rng, filters, w)),
        *(np.float32(150 * np.sqrt(depth + 1)), integers(rng, (), y), rng.integers(-9999, 9999, filters, "int32")),
    ]


CONVOLUTIONS = {
    "pointwise": ((1, 13, 9, 40), (48, 1, 1, 40), {}),
    "every remainder": ((2, 7, 5, 37), (67, 2, 3, 37), {"pad": (1, 0, 2, 1)}),
    "three channels": ((1, 20, 21, 3), (19, 3, 3, 3), {"stride": 2}),
    "one channel": ((1, 9, 9, 1), (5, 2, 2, 1), {"dilation": 3, "pad": 2}),
    "one dilated line": ((1, 30, 1), (3, 4, 1), {"dilation": 3}),
    "grouped": ((2, 6, 6, 15), (6, 3, 3, 5), {"group": 3, "dilation": (1, 2), "pad": 1}),
    "channel multiplier": ((1, 6, 6, 4), (8, 3, 3, 1), {"group": 4, "pad": 1}),
    "several blocks": ((1, 16, 15, 300), (35, 3, 3, 300), {"stride": (1, 2), "pad": 1}),
    "winograd": ((2, 9, 12, 16), (32, 3, 3, 16), {"pad": 1}),
    "winograd with remainders": ((3, 8, 10, 37), (21, 3, 3, 37), {"pad": (0, 1, 3, 0)}),
    "depthwise": ((2, 9, 8, 43), (43, 3, 3, 1), {"group": 43, "stride": 2, "pad": 1}),
    "narrow depthwise": ((1, 11, 3), (3, 4, 1), {"group": 3, "dilation": 2, "pad": 9}),
    "depthwise volume": ((1, 3, 4, 5, 70), (70, 2, 3, 2, 1), {"group": 70, "dilation": (1, 1, 2), "pad": 1}),
    "depthwise of a few channels": ((2, 6, 7, 5), (5, 5, 5, 1), {"group": 5, "stride": (1, 2), "pad": 2}),
    "volume": ((1, 4, 5, 6, 9), (17, 2, 3, 2, 9), {"auto_pad": "SAME_UPPER"}),
    "no channels": ((1, 4, 4, 0), (18, 3, 3, 0), {"pad": 1}),
}
DTYPES = [("uint8", "int8", "uint8"), ("int8", "uint8", "int8"), ("uint8", "uint8", "int8"), ("int8", "int8", "uint8")]


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolutions(method, rng, name):
    x_shape, w_shape, attrs = CONVOLUTIONS[name]
    for dtypes in DTYPES:
        x, _, x_zero, w, _, w_zero, *_ = inputs = layer(rng, x_shape, w_shape, w_shape[0], dtypes)
        actual, expected = run("QLinearConv", inputs, order="NHWC", **attrs)
        assert len(np.unique(expected)) > 8
        np.testing.assert_array_equal(actual, expected)
        np.testing.assert_array_equal(*run("ConvInteger", [x, w, x_zero, w_zero], order="NHWC", **attrs))
        np.testing.assert_array_equal(*run("ConvInteger", [x, w], order="NHWC", **attrs))


@pytest.mark.parametrize(
    ("a", "b"), [((7, 70), (70, 33)), ((2, 1, 5, 9), (3, 9, 20)), ((3, 4, 1), (1, 2)), ((5,), (5,))]
)
def test_matrix_products(method, rng, a, b):
    for dtypes in DTYPES:
        *inputs, _ = layer(rng, a, b, b[-1] if len(b) > 1 else 1, dtypes)
        np.testing.assert_array_equal(*run("QLinearMatMul", inputs))
        np.testing.assert_array_equal(*run("MatMulInteger", [inputs[i] for i in (0, 3, 2, 5)]))


@pytest.mark.parametrize(("rows", "depth", "columns"), [(1, 24, 5), (7, 61, 67), (100, 2100, 40)])
def test_small_weights_are_exact_on_the_host(rng, rows, depth, columns):
    """The sums of the planted weights lie on both sides of what int16 holds, where the activations are largest."""
    planted = [(64, 64, 0, 0), (32, 32, 32, 32), (32, 32, 32, 33), (64, 64, 64, 64), (64, 65, 0, 0), (128, 0, 0, 0)]
    for (x_dtype, w_dtype, _), sign in zip(DTYPES, (1, -1, 1, -1)):
        a, zero = integers(rng, (rows, depth), x_dtype), np.array(100 if w_dtype == "uint8" else -1, w_dtype)
        a[0] = np.iinfo(x_dtype).max
        for weights in planted:
            centred = np.clip(rng.normal(0, 15, (depth, columns)), -64, 64).astype(int)
            centred[[16, 17, 20, 21], 3] = np.multiply(weights, sign)
            inputs = [a, (centred + zero).astype(w_dtype), integers(rng, (), x_dtype), zero]
            np.testing.assert_array_equal(*run("MatMulInteger", inputs, constant=True))


@pytest.mark.parametrize(("channels", "kernel"), [(4096, 1), (MOST_CHANNELS, 3), (MOST_CHANNELS + 1, 3)])
@pytest.mark.parametrize(("weight", "zero_point"), [(-128, 0), (127, 0), (-128, 127), (127, -128)])
def test_the_largest_sums_are_exact(method, channels, kernel, weight, zero_point):
    x, w = np.full((1, 7, 7, channels), 255, "uint8"), np.full((16, kernel, kernel, channels), weight, "int8")
    actual, _ = run("ConvInteger", [x, w, None, np.int8(zero_point)], order="NHWC")
    assert np.unique(actual).tolist() == [255 * (weight - zero_point) * channels * kernel**2]


@pytest.mark.parametrize("name", ["pointwise", "winograd", "depthwise"])
def test_a_fused_clamp(rng, name):
    x_shape, w_shape, attrs = CONVOLUTIONS[name]
    for dtypes, low, high in ((DTYPES[0], 100, 200), (DTYPES[1], -30, np.inf)):
        inputs = layer(rng, x_shape, w_shape, w_shape[0], dtypes)
        actual, expected = run("QLinearConv", inputs, Epilogue(low=low, high=high), order="NHWC", **attrs)
        np.testing.assert_array_equal(actual, np.clip(expected, low, high))


def python(*arguments, cpu, features):
    environment = os.environ | {
        "NUMBA_CPU_NAME": cpu,
        "NUMBA_CPU_FEATURES": ",".join(f"+{f}" for f in features.split()),
    }
    done = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


_AVX2 = "sse2 avx avx2 fma"
_AVX512 = f"{_AVX2} avx512f avx512bw avx512dq avx512vl"
INSTRUCTION_SETS = {  # the features, a CPU that has them, and what the microkernel must multiply with
    "sse2": ("sse2", "nehalem", "pmaddwd", "xmm"),
    "avx2": (_AVX2, "haswell", "vpmaddwd", "ymm"),
    "avx-vnni": (f"{_AVX2} avxvnni", "alderlake", "vpdpbusd", "ymm"),
    "avx512": (_AVX512, "skylake-avx512", "vpmaddwd", "zmm"),
    "avx512-vnni": (f"{_AVX512} avx512vnni", "cascadelake", "vpdpbusd", "zmm"),
}
on_x86 = pytest.mark.skipif(not host.IS_X86, reason="needs LLVM's x86 target")


@on_x86
@pytest.mark.parametrize(
    "name", [name if "vnni" in name else pytest.param(name, marks=pytest.mark.slow) for name in INSTRUCTION_SETS]
)
def test_the_microkernel_compiles_to_its_instruction_and_does_not_spill(name):
    features, cpu, instruction, register = INSTRUCTION_SETS[name]
    script = """
from opframe_kernels.cpu.quantized.microkernel import METHOD, strip_step
vectors = METHOD.vectors_for(256)
print(METHOD.mr(vectors) * vectors, strip_step(METHOD, vectors).assembly())
"""
    sums, assembly = python("-c", script, cpu=cpu, features=features).split(maxsplit=1)
    # Between a label and a jump, nothing multiplies more than the unrolled loop of the tallest tile.
    blocks = [block.partition("\tj")[0] for block in assembly.split("\n.LBB")]
    loop = max(blocks, key=lambda block: block.count(instruction))
    vector_lines = [line for line in loop.splitlines() if register in line]
    assert sum(instruction in line.split() for line in vector_lines) >= int(sums)
    assert "pmaddubsw" not in assembly
    assert not [line for line in vector_lines if "(%rsp)" in line]


@on_x86
@pytest.mark.slow
@pytest.mark.parametrize("name", INSTRUCTION_SETS)
def test_with_the_cpu_narrowed(name):
    features = INSTRUCTION_SETS[name][0]
    *narrower, widest = (other for other, (needs, *_) in INSTRUCTION_SETS.items() if all(map(host.has, needs.split())))
    if name not in narrower:
        pytest.skip(f"the other tests run {name}" if name == widest else f"this CPU has no {name}")
    python("-m", "pytest", "-q", "-p", "no:cacheprovider", __file__, "-k", "host", cpu="x86-64", features=features)
