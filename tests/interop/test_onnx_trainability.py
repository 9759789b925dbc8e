"""Which of a file's initializers are trained, and which of them are one tensor."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import opframe as of

RNG = np.random.default_rng(0)
FREQUENCIES = 1e4 ** -(np.arange(4) / 4)
ANGLES = np.arange(8)[:, None] * 1e4 ** -(np.arange(8) // 2 / 4)
SINUSOIDS = np.where(np.arange(8) % 2, np.cos(ANGLES), np.sin(ANGLES))
POSITIONS = "p = Cast<to=1>(ids)\n"
ROTATION = "\ns = Sin(a)\nc = Cos(a)\ny = Mul(s, c)"


def trainable(net):
    return {name for name, cell in net.params._cells.items() if cell.trainable}


def loaded(folder, nodes, producer="", **weights):
    header = f'<ir_version: 9, opset_import: ["": 18], producer_name: "{producer}">'
    model = onnx.parser.parse_model(f"{header} g (float[8, 8] x, float[8, 1] t, int64[8, 1] ids) => (y) {{ {nodes} }}")
    model.graph.initializer.extend(numpy_helper.from_array(np.float32(w), name) for name, w in weights.items())
    onnx.save(model, folder / "model.onnx")
    return of.load(folder / "model.onnx")


BUFFERS = {
    "frequencies": (POSITIONS + "a = Mul(p, w)" + ROTATION, RNG.random(4)),
    "frequencies of a time": ("a = Mul(t, w)" + ROTATION, FREQUENCIES),
    "mean": ("y = Sub(x, w)", RNG.random(8)),
    "deviation": ("k = Constant<value_float=255.0>()\nu = Mul(x, k)\ny = Div(u, w)", RNG.random((1, 8))),
    "additive mask": ("y = Add(x, w)", np.triu(np.full((8, 8), -np.inf), 1)),
    "causal mask": ("y = MatMul(x, w)", np.tri(8)),
    "pruning mask": ("y = Mul(x, w)", RNG.random((8, 8)) < 0.5),
    "sinusoids": ("y = Add(x, w)", SINUSOIDS),
    "cached cosines": ("y = Gather(w, ids)", np.cos(ANGLES)),
}
WEIGHTS = {
    "learned frequencies": ("a = Mul(t, w)" + ROTATION, RNG.random(4)),
    "learned phases": ("a = Gather(w, ids)" + ROTATION, RNG.random(4)),
    "a slope by position": (POSITIONS + "y = Mul(p, w)", FREQUENCIES),
    "a fresh scale": ("y = Mul(x, w)", np.ones((8, 8))),
    "a fresh bias": ("y = Add(x, w)", np.zeros((8, 8))),
    "an identity": ("y = MatMul(x, w)", np.eye(8)),
    "centres": ("y = Sub(t, w)", RNG.random(8)),
    "a shift inside": ("h = Relu(x)\ny = Sub(h, w)", RNG.random(8)),
    "a learned table": ("y = Add(x, w)", RNG.uniform(-1, 1, (8, 8))),
}


@pytest.mark.parametrize("kind", [*BUFFERS, *WEIGHTS])
def test_the_graph_and_the_values_tell_a_buffer(tmp_path, kind):
    nodes, value = (BUFFERS | WEIGHTS)[kind]
    assert trainable(loaded(tmp_path, nodes, w=value)) == ({"w"} if kind in WEIGHTS else set())


@pytest.mark.parametrize("variance", ["ones", "v"])
def test_a_scale_that_is_also_the_variance_trains_alone(tmp_path, variance):
    nodes = "v = Identity(ones)\n" * (variance == "v") + f"y = BatchNormalization(x, ones, zeros, zeros, {variance})"
    net = loaded(tmp_path, nodes, ones=np.ones(8), zeros=np.zeros(8))
    (op,) = [op for op in net.ops if op.type == "SpatialBN"]
    assert trainable(net) == {"ones", "zeros"} and len(set(op.inputs)) == 5


def test_folded_copies_of_a_shared_layer_stay_one(tmp_path):
    nodes = [
        helper.make_node("Identity", ["w"], ["onnx::MatMul_2"]),
        helper.make_node("MatMul", ["w", "onnx::MatMul_2"], ["y"]),
    ]
    weight = numpy_helper.from_array(RNG.random((2, 2)), "w")
    graph = helper.make_graph(nodes, "g", [], [onnx.ValueInfoProto(name="y")], [weight])
    onnx.save(
        helper.make_model(graph, producer_name="pytorch", opset_imports=[helper.make_opsetid("", 18)]),
        tmp_path / "m.onnx",
    )
    assert list(of.load(tmp_path / "m.onnx").params) == ["w"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
@pytest.mark.parametrize("dynamo", [False, True])
def test_a_fresh_model_trains_as_it_does_in_pytorch(tmp_path, dynamo):
    torch = pytest.importorskip("torch")
    pytest.importorskip("onnxscript")
    nn = torch.nn

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.BatchNorm1d(6), nn.Tanh(), nn.LayerNorm(6), nn.Tanh(), nn.LayerNorm(6))
            self.gain = nn.Parameter(torch.ones(6))
            self.register_buffer("mean", torch.rand(6))
            self.register_buffer("mixing", torch.rand(6, 6))

        def forward(self, x):
            y = self.layers(self.layers(x - self.mean) * self.gain)
            return y @ self.mixing.t() if dynamo else y  # only that exporter says that this is a buffer

    torch.manual_seed(0)
    model, x = Model().eval(), torch.randn(3, 6)
    torch.onnx.export(model, (x,), tmp_path / "m.onnx", dynamo=dynamo, input_names=["x"], output_names=["y"])
    net = of.load(tmp_path / "m.onnx")
    assert trainable(net) == {name for name, _ in model.named_parameters()}
    of.optim.sgd(of.ops.ReduceSum(of.ops.Sin(net.outputs["y"])), 0.1)
    of.compile(net)({"x": x.numpy()})
    model(x).sin().sum().backward()
    for name, tensor in model.named_parameters():
        np.testing.assert_allclose(net.params[name], (tensor - 0.1 * tensor.grad).detach(), atol=1e-4, err_msg=name)


def test_an_exported_net_keeps_what_is_frozen(tmp_path):
    net = of.Net()
    shift, scale = net.param("shift", np.ones(3, "float32")), net.param("scale", np.ones(3, "float32"))
    net.output("y", (net.input("x", (3,)) - shift) * scale)
    net.freeze("scale")
    net.save(tmp_path / "net.onnx")
    assert trainable(of.load(tmp_path / "net.onnx")) == {"shift"}
