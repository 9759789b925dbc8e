import copy
import pickle
import weakref

import numpy as np
import pytest
from declaring import declared

import opframe as of
from opframe import ops

torch = pytest.importorskip("torch")

import torch.nn.functional as F  # noqa: E402
from torch.autograd import forward_ad, gradcheck, gradgradcheck  # noqa: E402
from torch.testing import assert_close  # noqa: E402

from opframe.interop.torch import torch_op  # noqa: E402


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def leaf(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def channels_last(x):
    return x.detach().contiguous(memory_format=torch.channels_last).requires_grad_(x.requires_grad)


def assert_same_function(ours, theirs, *inputs):
    found, expected = ours(*inputs), theirs(*inputs)
    assert_close(found, expected)
    varying = [x for x in inputs if torch.is_tensor(x) and x.requires_grad]
    outputs = expected if isinstance(expected, tuple) else (expected,)
    seeds = [torch.randn_like(y) for y in outputs]
    assert_close(torch.autograd.grad(found, varying, seeds), torch.autograd.grad(expected, varying, seeds))


PEERS = {
    "GridSample": (
        {"align_corners": True},
        lambda x, grid: F.grid_sample(x, grid, align_corners=True),
        [(2, 3, 4, 5), (2, 3, 2, 2)],
    ),
    "MaxPool": ({"kernel": 3, "stride": 2, "pad": 1}, lambda x: F.max_pool2d(x, 3, 2, 1), [(1, 2, 4, 5)]),
    "Im2Col": ({"kernel": 2, "pad": 1}, lambda x: F.unfold(x, 2, padding=1).view(1, 8, 4, 5), [(1, 2, 3, 4)]),
    "Col2Im": ({"kernel": 2, "size": (3, 4)}, lambda col: F.fold(col.flatten(2), (3, 4), 2), [(1, 8, 2, 3)]),
    "Concat": ({"axis": 1}, lambda *xs: torch.cat(xs, 1), [(2, 1), (2, 3), (2, 2)]),
    "Split": ({"split": [1, 2]}, lambda x: x.split([1, 2]), [(3, 2)]),
    "Mul": ({}, torch.mul, [(2, 3), ()]),
    "Softmax": ({}, lambda x: x.softmax(-1), [(2, 3)]),
    "FC": ({}, F.linear, [(2, 3), (4, 3)]),
}


@pytest.mark.parametrize("name", PEERS)
def test_values_and_gradients_are_pytorchs(name):
    attrs, peer, shapes = PEERS[name]
    assert_same_function(torch_op(name, **attrs), peer, *(leaf(*shape) for shape in shapes))


@pytest.mark.parametrize("name", PEERS)
def test_first_and_second_gradients_match_differences(name):
    attrs, _, shapes = PEERS[name]
    inputs = [leaf(*shape) for shape in shapes]
    assert gradcheck(torch_op(name, **attrs), inputs)
    assert gradgradcheck(torch_op(name, **attrs), inputs)


@pytest.mark.parametrize(
    "name", [n if n in ("GridSample", "Split") else pytest.param(n, marks=pytest.mark.slow) for n in PEERS]
)
def test_opcheck(name):
    attrs, _, shapes = PEERS[name]
    inputs = tuple(leaf(*shape) for shape in shapes)
    report = torch.library.opcheck(torch_op(name, **attrs), (list(inputs),) if name == "Concat" else inputs)
    assert set(report.values()) == {"SUCCESS"}


def test_the_operator_that_tracing_records_passes_opcheck():
    from torch.fx.experimental.proxy_tensor import make_fx

    x = leaf(2, 4, 3)
    traced = make_fx(lambda x: torch_op("ChannelShuffle", group=2)(x))(x)
    (node,) = [node for node in traced.graph.nodes if node.target is torch.ops.opframe.run.default]
    assert set(torch.library.opcheck(node.target, (*node.args[:3], [x])).values()) == {"SUCCESS"}


def test_a_missing_second_gradient_is_an_error_only_when_asked_for():
    text = """
    Square: {types: {T: float}, inputs: {X: "T[N]"}, outputs: {Y: "T[N]"}, gradient: {X: "SquareGradient(dY, X)"}}
    SquareGradient: {types: {T: float}, inputs: {dY: "T[N]", X: "T[N]"}, outputs: {dX: "T[N]"}}
    """
    with declared(text):
        of.reference("Square")(lambda X: X * X)
        of.reference("SquareGradient")(lambda dY, X: 2 * dY * X)
        (dx,) = torch.autograd.grad(torch_op("Square")(x := leaf(3)).sum(), x, create_graph=True)
        with pytest.raises(of.GradientError, match="SquareGradient has no gradient"):
            dx.sum().backward()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rank", "mode", "padding", "order"),
    [
        (2, "linear", "reflection", "NHWC"),
        (2, "cubic", "border", "NCHW"),
        (2, "nearest", "zeros", "NCHW"),
        (3, "linear", "border", "NCHW"),
    ],
)
def test_grid_sample_has_second_gradients_in_every_mode(rank, mode, padding, order):
    sample = torch_op("GridSample", mode=mode, padding_mode=padding, order=order)
    assert gradgradcheck(sample, [leaf(1, *[3] * rank, 2), leaf(1, *[2] * rank, rank)])


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compiles_whole_with_dynamic_shapes(backend):
    from torch._dynamo.testing import CompileCounterWithBackend

    unfold, fold = torch_op("Im2Col", kernel=3, stride=2), torch_op("Col2Im", kernel=3, stride=2)
    join, scale, shuffle = torch_op("Concat", axis=1), torch_op("Mul"), torch_op("ChannelShuffle", group=2)

    def model(x):
        return shuffle(join(scale(fold(unfold(x).sin(), x), 2), x)) + 1

    counter = CompileCounterWithBackend(backend)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=counter)
    for shape in [(2, 3, 7, 8), (4, 5, 10, 9)]:
        assert_same_function(compiled, model, channels_last(leaf(*shape)))
    assert counter.frame_count == 1


@pytest.mark.slow
def test_export_records_the_op_and_not_its_result():
    class Model(torch.nn.Module):
        def forward(self, x):
            return torch_op("Transpose")(x)

    x = torch.randn(2, 3)
    assert_close(torch.export.export(Model(), (2 * x,)).module()(x), x.T)


PLUGIN = """
    Scaled:
      types: {T: float}
      inputs: {X: "T[*S]", scale: "T[]", shift: {type: "T[]", optional: true}}
      outputs: {Y: T, count: int64}
      gradient:
        X, scale: ScaledGradient(dY, X, scale)
    ScaledGradient:
      types: {T: float}
      inputs: {dY: "T[*S]", X: "T[*S]", scale: "T[]"}
      outputs: {dX: {type: "T[*S]", optional: true}, dscale: {type: "T[]", optional: true}}
"""


@pytest.fixture
def plugin():
    calls = []
    with declared(PLUGIN):

        @of.shape_rule("Scaled")
        def shapes(X, scale, shift):
            return X, of.TensorType((int(X.shape[0]),), "int64")  # int() refuses a symbolic size

        @of.kernel("Scaled")
        def forward(X, scale, shift, Y, count):
            calls.append((X.ctypes.data, Y.ctypes.data))
            Y[...], count[...] = X * scale + (0 if shift is None else shift), X.size

        @of.kernel("ScaledGradient")
        def backward(dY, X, scale, dX, dscale):
            calls.append((dX is not None, dscale is not None))
            for output, value in ((dX, dY * scale), (dscale, (dY * X).sum())):
                if output is not None:
                    output[...] = value

        yield torch_op("Scaled"), calls


def test_a_plugin_works_in_the_tensors_own_memory_and_computes_only_wanted_gradients(plugin):
    scaled, calls = plugin
    x, scale = torch.randn(3, 2, dtype=torch.float64), leaf()
    y, count = scaled(x, scale)
    y.sum().backward()
    assert calls == [(x.data_ptr(), y.data_ptr()), (False, True)]
    assert_close(scale.grad, x.sum())
    assert count.tolist() == [6] * 3 and not count.requires_grad


def test_an_unwritten_gradient_is_an_error_in_backward(plugin):
    y, _ = plugin[0](leaf(2), leaf(), leaf())
    with pytest.raises(of.GradientError, match="Scaled has no gradient written"):
        y.sum().backward()


def test_a_shape_rule_that_needs_numbers_still_compiles(plugin):
    scaled = plugin[0]
    compiled = torch.compile(lambda x: scaled(x, 3.0)[0], fullgraph=True, dynamic=True, backend="aot_eager")
    for rows in (2, 5):
        assert_same_function(compiled, lambda x: x * 3, leaf(rows, 4))


@pytest.mark.parametrize(
    "name, attrs, shapes, varying, expected",
    [
        ("Im2Col", {"kernel": 2}, [(1, 1, 3)], [0], []),
        ("Col2Im", {"kernel": 2}, [(1, 2, 2), (1, 1, 3)], [0, 1], []),
        ("Exp", {}, [(3,)], [0], ["output"]),
        ("Mul", {}, [(3,), (3,)], [0], [1]),
    ],
)
def test_only_what_backward_reads_is_saved(name, attrs, shapes, varying, expected):
    inputs = [leaf(*shape).requires_grad_(i in varying) for i, shape in enumerate(shapes)]
    y = torch_op(name, **attrs)(*inputs)
    tensors = {**dict(enumerate(inputs)), "output": y}
    assert [t.data_ptr() for t in y.grad_fn.saved_tensors] == [tensors[key].data_ptr() for key in expected]


def test_no_tensor_outlives_its_call():
    x = leaf(5)
    y = torch_op("Exp")(x)
    alive = [weakref.ref(x), weakref.ref(y)]
    del x, y
    assert [ref() for ref in alive] == [None, None]


def test_changing_a_saved_tensor_is_caught():
    y = torch_op("Exp")(leaf(3))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.relu_().sum().backward()


VIEWS = {
    "permuted": lambda x: x.permute(3, 1, 0, 2),
    "sliced": lambda x: x[1:, :, ::2, 1:3],
    "expanded": lambda x: x[:1, :, :1].expand(3, 4, 2, 5),
    "negated": lambda x: torch.complex(x, x).conj().imag,
    "empty": lambda x: x[:0],
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_views_are_read_as_pytorch_reads_them(view):
    shuffle, x = torch_op("ChannelShuffle", group=2), leaf(2, 4, 3, 5)
    assert_same_function(lambda x: shuffle(view(x)), lambda x: view(x)[:, [0, 2, 1, 3]], x)
    assert_close(torch.from_numpy(ops.ChannelShuffle(view(x).resolve_neg(), group=2)), view(x)[:, [0, 2, 1, 3]])


def test_lazy_conjugates_and_unaligned_memory():
    z = torch.randn(2, 3, dtype=torch.complex64).conj()
    assert_close(torch_op("Transpose")(z), z.T)
    odd = torch.frombuffer(bytearray(b"\0" + np.float32([-1, 2]).tobytes()), dtype=torch.float32, offset=1)
    assert torch_op("Relu")(odd).tolist() == [0, 2]
    with pytest.raises(of.GradientError, match="only float tensors"):
        torch_op("Transpose")(z.requires_grad_()).abs().sum().backward()


@pytest.mark.parametrize("flagged", [lambda z: z.conj(), lambda z: z.conj().imag], ids=["conjugate", "negative"])
def test_plain_ops_never_misread_a_lazy_flag(flagged):
    x = flagged(torch.randn(2, 3, dtype=torch.complex64))
    try:
        found = ops.Transpose(x)
    except of.Error as error:
        assert "conj" in str(error) or "neg" in str(error)
    else:
        assert_close(torch.from_numpy(found), x.T)


def test_plain_ops_take_anything_that_speaks_dlpack():
    class Foreign:
        def __init__(self, tensor):
            self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__

    x = torch.randn(2, 3)
    np.testing.assert_array_equal(ops.Transpose(Foreign(x)), x.T)
    np.testing.assert_array_equal(ops.Transpose(x.bfloat16()).astype("float32"), x.bfloat16().float().T)
    with pytest.raises(of.Error, match="cannot be read as an array"):
        ops.Transpose(x.to(torch.float8_e5m2))


@pytest.mark.parametrize(
    "name, attrs, peer, others",
    [
        ("Conv", {"pad": 1}, lambda *a: F.conv2d(*a, padding=1), [(4, 3, 3, 3), (4,)]),
        ("GridSample", {}, lambda *a: F.grid_sample(*a, align_corners=False), [(2, 3, 2, 2)]),
        ("Mul", {}, torch.mul, [(1, 3, 1, 1)]),
    ],
)
def test_channels_last_comes_back_channels_last(name, attrs, peer, others):
    op, inputs = torch_op(name, **attrs), [channels_last(leaf(2, 3, 4, 5)), *(leaf(*shape) for shape in others)]
    assert_same_function(op, peer, *inputs)
    y = op(*inputs)
    (dx,) = torch.autograd.grad(y, inputs[0], torch.ones_like(y))
    assert all(t.is_contiguous(memory_format=torch.channels_last) and not t.is_contiguous() for t in (y, dx))


def test_channels_last_reaches_the_nhwc_kernel_without_a_copy():
    seen = []
    with declared(
        "Probe: {types: {T: float}, inputs: {X: 'T[N, C, *S]'}, outputs: {Y: 'T[N, C, *S]'}, ordered: [X, Y]}"
    ):

        @of.kernel("Probe")
        def probe(X, Y, *, order):
            seen.append((order, X.ctypes.data))
            Y[...] = X

        plain = torch.randn(2, 3, 4, 5)
        last = channels_last(plain)
        assert_close(torch_op("Probe")(last), torch_op("Probe")(plain))
    assert seen == [("NHWC", last.data_ptr()), ("NCHW", plain.data_ptr())]


def test_memory_format_never_changes_the_function():
    x = channels_last(leaf(1, 2, 3, 4))
    assert_same_function(torch_op("Im2Col", kernel=2, pad=1), PEERS["Im2Col"][1], x)
    assert_same_function(torch_op("ChannelShuffle", group=2, order="NHWC"), lambda x: x[..., [0, 2, 1, 3]], x)


@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
def test_autocast_runs_halves_in_float32(half):
    x = leaf(3, dtype=half)
    with torch.autocast("cpu", dtype=half):
        y = torch_op("Mul")(x, 0.1)
    assert_close(y, x.float() * 0.1)
    y.sum().backward()
    assert x.grad.dtype == half


@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
def test_outside_autocast_halves_stay_halves(half):
    x, w = leaf(4, 3, dtype=half), leaf(4, 5, dtype=half)
    y, expected = torch_op("MatMul")(x.T, w), (x.T.float() @ w.float()).to(half)
    torch.testing.assert_close(y, expected)
    torch.testing.assert_close(*(torch.autograd.grad(result, (x, w), y.detach()) for result in (y, expected)))


def test_a_random_op_follows_pytorchs_generator():
    dropout, x = torch_op("Dropout", ratio=0.5), torch.ones(500, dtype=torch.float64, requires_grad=True)
    torch.manual_seed(1)
    first, second = dropout(x), dropout(x)
    first.sum().backward()
    assert torch.equal(x.grad, first) and not torch.equal(first, second)
    torch.manual_seed(1)
    assert torch.equal(dropout(x), first) and torch.equal(dropout(x, 7), dropout(x, 7))
    compiled = torch.compile(lambda x: dropout(x), fullgraph=True, backend="aot_eager")
    y = compiled(x)
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y) and not torch.equal(compiled(x), y)


def test_meta_tensors_get_shapes():
    y = torch_op("Im2Col", kernel=3, stride=2)(x := torch.empty(2, 3, 9, 7, device="meta", requires_grad=True))
    y.sum().backward()
    assert (y.shape, y.device.type, x.grad.shape) == ((2, 27, 4, 3), "meta", x.shape)


def test_an_op_with_no_effect_on_the_gradient_gives_zeros():
    assert_same_function(torch_op("Floor"), torch.floor, leaf(3))


def test_it_can_be_copied_and_pickled():
    op = torch_op("Cast", to=torch.int32)
    assert copy.deepcopy(op) is pickle.loads(pickle.dumps(op)) is op
    assert op(torch.tensor([2.5])).tolist() == [2]


def _dual(x):
    with forward_ad.dual_level():
        return torch_op("Relu")(forward_ad.make_dual(x, x))


@pytest.mark.parametrize(
    "attempt, message",
    [
        (lambda x: torch_op("GridSampel"), "did you mean 'GridSample'"),
        (lambda x: torch_op("ChannelShuffle", groups=2), "did you mean 'group'"),
        (lambda x: torch_op("Reshape", shape=("N", -1)), "needs numbers"),
        (lambda x: torch_op("ChannelShuffle", group=2)(x), "C = 3 and group = 2"),
        (lambda x: torch_op("Relu")(x, x), "takes the inputs"),
        (lambda x: torch_op("Add")(x), "needs the input B"),
        (lambda x: torch_op("Relu")(x.numpy()), "X is a ndarray"),
        (lambda x: torch_op("Concat", axis=0)([x, x]), "one by one"),
        (lambda x: torch_op("Relu")(x.to_sparse()), "only dense"),
        (lambda x: torch_op("Relu")(torch.nested.nested_tensor([x, x], layout=torch.jagged)), "nested"),
        (lambda x: torch_op("Transpose")(x.to(torch.float8_e5m2)), "float8_e5m2"),
        (lambda x: torch_op("Add")(x, x.double()), "one dtype"),
        (lambda x: torch_op("Add")(x, x.to("meta")), "A is on cpu and B is on meta"),
        (lambda x: torch_op("Add")(x.int(), 0.5), "does not fit"),
        (lambda x: torch_op("Gather")(x, torch.tensor([2])), "indices"),
        (lambda x: torch.func.jvp(torch_op("Relu"), (x,), (x,)), "forward-mode"),
        (lambda x: torch.vmap(torch_op("NonZero"))(x.tril()), "the same sizes in every sample"),
        (lambda x: torch_op("Softmax")(x, axes=0), "axes"),
        (_dual, "forward-mode"),
        (lambda x: torch.jit.trace(lambda x: torch_op("Relu")(x), x), "torch.jit.trace"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::torch.jit.TracerWarning")
def test_refusals_name_the_cause(attempt, message):
    with pytest.raises(of.Error, match=message):
        attempt(torch.randn(2, 3))
