"""torch.func's transforms of an op, and attributes at the call."""

import numpy as np
import pytest

import opframe as of
from opframe import ops

torch = pytest.importorskip("torch")

from torch.func import functional_call, grad, jacrev, vjp, vmap  # noqa: E402
from torch.testing import assert_close  # noqa: E402

from opframe.interop.torch import torch_module, torch_op  # noqa: E402


def through_autograd(f, x, w):
    w = w.clone().requires_grad_()
    return torch.autograd.grad(vmap(f, (0, None))(x, w).sum(), w)


TRANSFORMS = {
    "grad": lambda f, x, w: grad(lambda x, w: f(x, w).sum(), (0, 1))(x[0], w),
    "vmap": lambda f, x, w: vmap(f, (1, None), 1)(x.transpose(0, 1), w),
    "nested vmap": lambda f, x, w: vmap(vmap(f, (0, None)), (None, 0))(x, x),
    "per sample": lambda f, x, w: vmap(grad(lambda w, x: f(x, w).sum()), (None, 0))(w, x),
    "grad of vmap": lambda f, x, w: grad(lambda w: vmap(f, (0, None))(x, w).sum())(w),
    "jacrev": lambda f, x, w: jacrev(f, (0, 1))(x[0], w),
    "second": lambda f, x, w: jacrev(lambda x: grad(lambda w: f(x, w).sum())(w))(x[0]),
    "vjp": lambda f, x, w: vjp(f, x[0], w)[1](w),
    "autograd": through_autograd,
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_give_what_they_give_for_pytorchs_ops(name):
    torch.manual_seed(0)
    x, w = torch.randn(4, 3), torch.randn(3)
    tanh, mul = torch_op("Tanh"), torch_op("Mul")
    assert_close(
        TRANSFORMS[name](lambda x, w: tanh(mul(x, w)), x, w), TRANSFORMS[name](lambda x, w: (x * w).tanh(), x, w)
    )


def test_several_outputs_decided_sizes_and_no_samples():
    x = torch.tensor([[1.0, 0, 3], [0, 5, 4]])
    top = torch_op("TopK", k=2)
    assert_close(vmap(top)(x), tuple(x.topk(2)))
    assert vmap(grad(lambda x: top(x)[0].sum()))(x).tolist() == [[1, 0, 1], [0, 1, 1]]
    assert vmap(torch_op("NonZero"))(x).tolist() == [[[0, 2]], [[1, 2]]]
    assert vmap(torch_op("Tanh"))(x[:0]).shape == (0, 3)


def test_a_random_op_follows_vmaps_randomness():
    drop, x = torch_op("Dropout"), torch.ones(2, 64)
    assert torch.equal(*vmap(drop, randomness="same")(x))
    assert not torch.equal(*vmap(drop, randomness="different")(x))


def test_per_sample_gradients_of_a_module():
    net = of.Net()
    net.output("y", ops.ReduceSum(net.input("x", (3,)) * net.param("w", np.ones(3, "float32")), keepdims=False))
    module, x = torch_module(net), torch.randn(4, 3)
    found = vmap(grad(lambda params, x: functional_call(module, params, (x,))), (None, 0))(
        dict(module.named_parameters()), x
    )
    assert_close(found["w"], x)


def test_attributes_at_the_call_win_for_that_call():
    x, leaky = torch.tensor([-2.0, 2.0], requires_grad=True), torch_op("LeakyRelu", alpha=0.5)
    assert leaky(x, alpha=0.25).tolist() == [-0.5, 2] and leaky(x).tolist() == [-1, 2]
    assert torch.autograd.grad(leaky(x, alpha=0.25).sum(), x)[0].tolist() == [0.25, 1]


@pytest.mark.slow
def test_attributes_at_the_call_under_torch_compile():
    leaky = torch_op("LeakyRelu")
    compiled = torch.compile(lambda x: leaky(leaky(x, alpha=0.5), alpha=0.25), backend="aot_eager", fullgraph=True)
    assert compiled(torch.tensor([-8.0, 2.0])).tolist() == [-1, 2]
