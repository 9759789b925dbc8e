import copy
import pickle

import numpy as np
import pytest

import opframe as of
from opframe import ops

torch = pytest.importorskip("torch")

import torch.nn.functional as F  # noqa: E402
from torch import nn  # noqa: E402
from torch.testing import assert_close  # noqa: E402

from opframe.interop.torch import torch_module  # noqa: E402


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def perceptron(rng, dtype="float64"):
    net = of.Net("perceptron")
    shapes = {"hidden.weight": (4, 3), "hidden.bias": (4,), "head.weight": (2, 4)}
    w1, b1, w2 = (net.param(name, rng.normal(size=shape).astype(dtype)) for name, shape in shapes.items())
    net.output("y", ops.FC(ops.Tanh(ops.FC(net.input("x", ("N", 3), dtype), w1, b1)), w2))
    return net


def peer_of(module):
    layers = {"hidden": nn.Linear(3, 4), "tanh": nn.Tanh(), "head": nn.Linear(4, 2, bias=False)}
    peer = nn.Sequential()
    for name, layer in layers.items():
        peer.add_module(name, layer.double())
    peer.load_state_dict(module.state_dict())
    return peer


def normalising(rng):
    net = of.Net("normalising")
    ones = np.ones(3, "float32")
    mean, var = net.param("mean", 0 * ones, trainable=False), net.param("var", ones, trainable=False)
    y, new_mean, new_var = ops.SpatialBNTrain(
        net.input("x", ("N", 3, 4)), net.param("scale", ones), net.param("bias", 0 * ones), mean, var
    )
    net.update(mean, new_mean)
    net.update(var, new_var)
    net.output("y", y)
    net.output("dropped", dropped := ops.Dropout(y))
    of.optim.adam(ops.ReduceMean(dropped), lr=net.input("lr", ()))
    return net


@pytest.mark.parametrize("compiled", [False, True])
def test_trains_as_the_same_pytorch_model_does(rng, compiled):
    module = torch_module(net := perceptron(rng))
    before, peer = net.params["head.weight"].copy(), peer_of(module)
    run = torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager") if compiled else module
    batches = [torch.randn(rows, 3, dtype=torch.float64) for rows in (5, 6, 5)]
    for model in (run, peer):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        for x in batches:
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
    assert_close(module.state_dict(), peer.state_dict())
    np.testing.assert_array_equal(net.params["head.weight"], before)


def test_second_gradients_flow_through_saved_activations(rng):
    module = torch_module(perceptron(rng))
    names, params = zip(*module.named_parameters())
    x = torch.randn(2, 3, dtype=torch.float64, requires_grad=True)

    def function(x, *values):
        return torch.func.functional_call(module, dict(zip(names, values)), x)

    assert torch.autograd.gradgradcheck(function, (x, *params))


def test_backward_runs_no_forward_op_again(rng):
    y = torch_module(perceptron(rng))(torch.randn(2, 3, dtype=torch.float64))
    recording = y.grad_fn.setting[0]
    assert [tuple(t.shape) for t in y.grad_fn.saved_tensors] == [(2, 3), (2, 4), (2, 4)]  # x, head.weight, tanh
    assert not {"FC", "Tanh"} & {op.type for op in recording.backward((True, False)).graph.ops}


def test_copies_and_loaded_weights_are_used_at_once(rng):
    module, other = torch_module(perceptron(rng)), torch_module(perceptron(rng))
    x = torch.randn(2, 3, dtype=torch.float64)
    before, copies = module(x), [copy.deepcopy(module), pickle.loads(pickle.dumps(module))]
    module.load_state_dict(other.state_dict())
    assert_close(module(x=x), peer_of(other)(x))
    for kept in copies:
        assert_close(kept(x), before)


@pytest.mark.parametrize("compiled", [False, True])
def test_training_mode_advances_statistics_and_eval_uses_them(rng, compiled):
    module = torch_module(normalising(rng))
    assert [name for name, _ in module.named_parameters()] == ["scale", "bias"]
    assert [name for name, _ in module.named_buffers()] == ["mean", "var"]
    run = torch.compile(module, fullgraph=True, backend="aot_eager") if compiled else module
    x = torch.randn(8, 3, 4) + 2
    y, dropped = run(x)
    assert_close(y, F.batch_norm(x, None, None, training=True))
    assert_close(module.mean, 0.1 * x.mean((0, 2)))
    assert not torch.equal(run(x)[1] == 0, dropped == 0) and not module.mean.requires_grad
    dropped.sum().backward()
    assert_close(module.bias.grad, 2.0 * (dropped != 0).sum((0, 2)))
    state = copy.deepcopy(module.eval().state_dict())
    y, dropped = run(x)
    assert_close(y, F.batch_norm(x, module.mean, module.var))
    assert_close((dropped, module.state_dict()), (y, state))


def test_any_param_name_works():
    net, names = of.Net(), ["w", "w.scale", "training", "gpu_0/a b", "a..b", "0.1", "forward.x", "_model"]
    net.output("sum", ops.Sum(*(net.param(name, np.float32(2**i)) for i, name in enumerate(names))))
    module = torch_module(net)
    module.load_state_dict(module.state_dict())
    assert module().item() == 255 and module.training is True
    assert set(module.state_dict()) == {
        "w",
        "w_.scale",
        "training_",
        "gpu_0/a b",
        "a._.b",
        "0.1",
        "forward_.x",
        "_model_",
    }


def test_a_net_in_bfloat16(rng):
    net = of.Net()
    net.output("y", net.input("x", ("N", 3), "bfloat16") * net.param("w", rng.standard_normal(3).astype("bfloat16")))
    module, x = torch_module(net), torch.randn(1, 3).bfloat16()
    (w,) = module.parameters()
    (y := module(x)).sum().backward()
    assert y.dtype == torch.bfloat16 and torch.equal(y, x * w) and torch.equal(w.grad, x[0])


def test_autocast_feeds_it_float32(rng):
    module, x = torch_module(perceptron(rng, "float32")), torch.randn(2, 3).bfloat16()
    with torch.autocast("cpu"):
        y = module(x)
    assert_close(y, module(x.float()))


@pytest.mark.parametrize(
    "attempt, message",
    [
        (lambda m, x: m.double()(x), "the param 'hidden.weight' is float32.* but its tensor is float64"),
        (lambda m, x: m.double()(x.double()), "types are fixed"),
        (lambda m, x: m(x[:, :2]), r"the input 'x' is float32\[N, 3\]"),
        (lambda m, x: m(x, x), "takes the inputs"),
        (lambda m, x: m(x, x=x), "takes the inputs"),
        (lambda m, x: m(X=x), "did you mean 'x'"),
        (lambda m, x: m(x.numpy()), "must be a torch tensor"),
        (lambda m, x: m(x.to("meta")), "on one device"),
        (lambda m, x: torch_module(of.Net()), "no outputs"),
        (lambda m, x: torch_module(m), "needs a Net"),
    ],
)
def test_refusals_name_the_cause(rng, attempt, message):
    with pytest.raises(of.Error, match=message):
        attempt(torch_module(perceptron(rng, "float32")), torch.randn(2, 3))
