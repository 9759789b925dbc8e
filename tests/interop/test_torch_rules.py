"""The bridge follows an op's definition: its newest rules, and the plugin that has its name."""

import pickle

import pytest
from declaring import declared

import opframe as of
from opframe_kernels.cpu.native import cache

torch = pytest.importorskip("torch")
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402

from opframe.interop.torch import torch_module, torch_op  # noqa: E402

UNARY = """
{}:
  types: {{T: float}}
  inputs: {{X: "T[*S]"}}
  outputs: {{Y: "T[*S]"}}
"""


def value_and_slope(function):
    y = function(x := torch.full((1,), 5.0, requires_grad=True))
    return y.item(), torch.autograd.grad(y, x)[0].item()


def as_module(name):
    net = of.Net()
    net.output("y", net.add(name, [net.input("x", (1,))]))
    return torch_module(net)


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("wrap", [torch_op, as_module])
def test_a_redefined_rule_gives_its_own_gradient(wrap, compiled):
    with declared(UNARY.format("Scaled")):
        of.elementwise("Scaled")(lambda x: 2 * x)
        function = bridged = wrap("Scaled")
        if compiled:
            torch.compiler.reset()
            function = torch.compile(lambda x: bridged(x), backend="aot_eager", fullgraph=True)
        assert value_and_slope(function) == (10, 2)
        of.elementwise("Scaled")(lambda x: x * x)
        assert value_and_slope(function) == (25, 10)
        for slope in (7, 8):
            of.gradient("Scaled")(lambda op, dY, wanted, slope=slope: {"X": slope * dY})
            assert value_and_slope(function) == (25, slope)
        with declared(UNARY.format("Unrelated")), torch.compiler.set_stance("fail_on_recompile"):
            assert value_and_slope(function) == (25, 8)


def test_a_rule_redefined_between_forward_and_backward():
    with declared(UNARY.format("Scaled")):
        of.elementwise("Scaled")(lambda x: 2 * x)
        of.gradient("Scaled")(lambda op, dY, wanted: {"X": 2 * dY})
        y = torch_op("Scaled")(torch.ones(1, requires_grad=True))
        of.gradient("Scaled")(lambda op, dY, wanted: {"X": op.inputs[0] * dY})
        with pytest.raises(of.GradientError, match="redefined after its forward pass"):
            y.backward()


def test_a_plugin_with_a_built_ins_name():
    built_in = torch_op("Relu")
    assert value_and_slope(built_in) == (5, 1)
    with declared(UNARY.format("Relu")):
        of.elementwise("Relu")(lambda x: 3 * x)
        assert value_and_slope(torch_op("Relu")) == (15, 3)
        assert value_and_slope(built_in) == value_and_slope(pickle.loads(pickle.dumps(built_in))) == (5, 1)
        pickled = pickle.dumps(torch_op("Relu"))
        assert value_and_slope(pickle.loads(pickled)) == (15, 3)
    with pytest.raises(of.SchemaError, match="a plugin's Relu"):
        pickle.loads(pickled)


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("wrap", [torch_op, as_module])
def test_make_fx_before_dispatch_records_the_op(wrap, requires_grad):
    function = wrap("Neg")
    traced = make_fx(lambda x: function(x) * 2, pre_dispatch=True)(torch.ones(1, requires_grad=requires_grad))
    assert value_and_slope(traced) == (-10, -2)


def test_new_sizes_and_ratios_compile_nothing():
    def step(width, ratio):
        x, ones = torch.randn(2, 3, 5, width, requires_grad=True), torch.ones(3)
        y = torch_op("SpatialBNTrain")(x, ones, ones, ones, ones)[0]
        dropped = torch_op("Dropout", ratio=ratio)(y)
        kept, seed = dropped != 0, torch.randn_like(y)
        expected = torch.batch_norm(x, ones, ones, None, None, True, 0, 1e-5, False) * kept / (1 - ratio)
        torch.testing.assert_close(*(torch.autograd.grad(z, x, seed) for z in (dropped, expected)))

    torch.manual_seed(0)
    step(19, 0.1), step(20, 0.1)  # the second makes the width symbolic
    loaded = len(cache._addresses)
    step(21, 0.2), step(23, 0.35)
    assert len(cache._addresses) == loaded
