"""`precision="bfloat16"`, against float32 on operands that are rounded beforehand."""

import numpy as np
import pytest
from products import REGISTER_FILES, assert_close, randoms

import opframe as of
from opframe import ops
from opframe.schema.tensor import BFLOAT16
from opframe_kernels.cpu.native import cache, host
from opframe_kernels.cpu.product import bfloat16, microkernel
from opframe_kernels.cpu.product.bfloat16 import Bfloat16Method

LAYERS = [  # the op, the shapes of its input and its weights, its attributes, and whether the weights stay narrow
    ("FC", (1, 70), (37, 70), {}, True),
    ("FC", (3, 41, 2100), (53, 2100), {}, True),
    ("FC", (5, 2), (3, 2), {}, True),
    ("FC", (5, 33), (20, 33), {}, False),
    ("Conv", (2, 9, 8, 18), (21, 3, 3, 18), {"pad": 1, "order": "NHWC"}, True),
    ("Conv", (2, 9, 8, 6), (12, 2, 3, 2), {"stride": 2, "dilation": 2, "group": 3, "order": "NHWC"}, True),
    ("Conv", (1, 9, 2), (8, 3, 2), {"dilation": 2, "order": "NHWC"}, True),
    ("Conv", (2, 7, 3), (8, 3, 3), {"order": "NHWC"}, False),
]


def rounded(x):
    return x.astype(BFLOAT16).astype("float32")


@pytest.fixture(params=["host", "pairs, emulated"])
def method(request, monkeypatch):
    monkeypatch.setattr(bfloat16, "METHOD", bfloat16.METHOD if request.param == "host" else Bfloat16Method(True))


def test_layers_round_their_operands_and_keep_their_weights_narrow(method):
    for name, shape, weights_shape, attrs, stays_narrow in LAYERS:
        (x, w, b), net = randoms(shape, weights_shape, weights_shape[:1]), of.Net()
        layer = net.add(name, [net.input("x", ("N", *shape[1:])), net.param("w", w), net.param("b", b)], **attrs)
        net.output("y", ops.Relu(layer))
        expected = getattr(ops, name)(rounded(x).astype(float), rounded(w).astype(float), b.astype(float), **attrs)
        run = of.compile(net, precision="bfloat16")
        assert_close(run({"x": x})["y"], np.maximum(expected, 0), (name, shape))
        assert (f"Cast + {name} + Relu" in str(run)) == stays_narrow
        if w.size > 100_000:
            assert run._latest.template.constants.folded_bytes < 0.6 * w.nbytes


@pytest.mark.parametrize("optimize", [True, False])
def test_products_of_inputs_and_their_gradients_are_rounded_and_float64_is_not(optimize):
    (a, b), net = randoms((4, 6), (6, 5)), of.Net()
    left, right = net.input("a", a.shape), net.input("b", b.shape)
    net.output("da", of.grad(left @ right, left, seed=a @ b))
    net.output("wide", ops.Cast(left, to="float64") @ ops.Cast(right, to="float64"))
    results = of.compile(net, optimize=optimize, precision="bfloat16")({"a": a, "b": b})
    assert_close(results["da"], rounded(a @ b) @ rounded(b).T)
    assert_close(results["wide"], a.astype(float) @ b)


def test_an_unknown_precision_is_refused():
    with pytest.raises(of.GraphError, match=r"'float32' or 'bfloat16'.*'bf16'"):
        of.compile(of.Net(), precision="bf16")


@pytest.mark.slow
@pytest.mark.skipif(not host.IS_X86, reason="it needs LLVM's target for x86")
def test_the_tile_for_avx512_bf16_is_all_dot_products_and_spills_nothing(monkeypatch):
    steps = []
    monkeypatch.setattr(cache, "entry_point", lambda *_: 0)  # so that no later run compiles it for this CPU
    monkeypatch.setattr(
        microkernel, "Step", lambda *given, make=microkernel.Step: steps.append(make(*given)) or steps[0]
    )
    registers, update = REGISTER_FILES["avx512"], bfloat16.paired_update(bfloat16.DOT_INSTRUCTION)
    microkernel.strip_routine.__wrapped__(registers, np.dtype("float32"), 4, update)
    monkeypatch.setattr(host, "CPU_NAME", "znver4")
    monkeypatch.setattr(host, "FEATURES", "")
    loops = [block for block in steps[0].assembly().split(".LBB") if "vdpbf16ps" in block]
    assert max(block.count("vdpbf16ps") for block in loops) == microkernel.UNROLL * registers.mr(4) * 4
    assert not [line for block in loops for line in block.splitlines() if "zmm" in line and "(%rsp)" in line]
