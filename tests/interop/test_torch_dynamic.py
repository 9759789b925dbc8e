"""The bridge at changing shapes, with sizes that data decide, and with control flow."""

import numpy as np
import pytest
from declaring import declared

import opframe as of
from opframe import ops
from opframe.compiler import function

torch = pytest.importorskip("torch")

from opframe.interop.torch import torch_module, torch_op  # noqa: E402

POSITIVE = """
Positive:
  types: {T: float}
  inputs: {X: "T[R]"}
  outputs: {Y: "T[K]", keep: "int64[K]"}
  require: K <= R
"""
VALUES = [[3.0, -1, 4, -1, 5], [2.0, 7, 1, 8, -2], [-1.0, -2], [-1.0, 6, -3]]


@pytest.fixture
def positive():
    with declared(POSITIVE):
        of.reference("Positive")(lambda X: (X[X > 0], np.flatnonzero(X > 0)))
        of.gradient("Positive")(
            lambda op, dY, dkeep, wanted: {"X": ops.GatherGradient(dY, op.outputs[1], op.inputs[0])}
        )
        yield torch_op("Positive")


def assert_same(ours, theirs, *inputs, orders=1):
    def results(compute):
        leaves = [x.detach().requires_grad_() for x in inputs]
        found = [compute(*leaves)]
        for order in range(orders):
            loss = sum(y.sin().sum() for y in found)
            found += torch.autograd.grad(loss, leaves, create_graph=order + 1 < orders, materialize_grads=True)
        return found

    torch.testing.assert_close(results(ours), results(theirs))


def module_of(compute, *shapes):
    net = of.Net()
    net.output("y", compute(*(net.input(f"x{k}", shape, "float64") for k, shape in enumerate(shapes))))
    return torch_module(net)


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64)


@pytest.mark.parametrize("wrap", [lambda: torch_op("FC"), lambda: module_of(ops.FC, ("N", 3), (4, 3))])
def test_a_new_shape_does_not_run_the_passes_again(wrap, monkeypatch):
    ours, calls, optimize = wrap(), [], function.optimize
    monkeypatch.setattr(function, "optimize", lambda *given: calls.append(given) or optimize(*given))
    for rows in (5, 6):
        assert_same(ours, torch.nn.functional.linear, normal(rows, 3), normal(4, 3))
    count = len(calls)
    for rows in (7, 8, 9):
        assert_same(ours, torch.nn.functional.linear, normal(rows, 3), normal(4, 3))
    assert len(calls) == count > 0
    for rows in (1, 0):
        assert_same(ours, torch.nn.functional.linear, normal(rows, 3), normal(4, 3))
    with pytest.raises(of.ShapeError, match=r"7, 2"):
        ours(normal(7, 2), normal(4, 3))


def test_every_axis_of_an_op_may_change():
    for images, filters in [((2, 3, 8, 8), (4, 3, 3, 3)), ((3, 2, 9, 7), (5, 2, 2, 1)), ((2, 4, 6, 9), (3, 4, 3, 2))]:
        theirs = lambda x, w: torch.nn.functional.conv2d(x, w, stride=2)  # noqa: E731
        assert_same(torch_op("Conv", stride=2), theirs, normal(*images), normal(*filters))
    for left, right in [((2, 3), (2, 3)), ((4, 5), (1, 5)), ((6, 1), (6, 6)), ((2, 7), (2, 7))]:
        assert_same(torch_op("Mul"), torch.mul, normal(*left[::-1]).T, normal(*right), orders=2)


def test_an_op_decides_a_size(positive):
    for x in map(torch.DoubleTensor, VALUES):
        assert_same(lambda x: positive(x)[0], lambda x: x[x > 0], x, orders=2)
        assert positive(x[::2])[1].tolist() == (x[::2] > 0).nonzero().flatten().tolist()
    with pytest.raises(of.ShapeError, match="meta device"):
        positive(torch.empty(3, device="meta"))
    with pytest.raises(of.ShapeError, match="decides K itself"):
        torch_op("Positive", K=2)


def doubled(x):
    y = ops.Positive(x * 2)[0]
    return ops.Concat(ops.Sqrt(y), y, axis=0)


NETS = [
    (doubled, lambda x: torch.cat([(2 * x[x > 0]).sqrt(), 2 * x[x > 0]])),
    (lambda x: ops.ReduceSum(ops.Positive(x)[0] ** 2, keepdims=False), lambda x: (x[x > 0] ** 2).sum()),
]


@pytest.mark.parametrize("ours, theirs", NETS)
def test_a_module_decides_a_size(positive, ours, theirs):
    module = module_of(ours, ("N",))
    for x in map(torch.DoubleTensor, VALUES):
        assert_same(module, theirs, x, orders=2)


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_decided_size_under_torch_compile(positive, fullgraph):
    exp, pairs = torch_op("Exp"), [(module_of(ours, ("N",)), theirs) for ours, theirs in NETS]
    for ours, theirs in [(lambda x: exp(positive(x)[0] / 4), lambda x: (x[x > 0] / 4).exp()), *pairs]:
        torch.compiler.reset()
        compiled = torch.compile(ours, backend="aot_eager", fullgraph=fullgraph)
        with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=fullgraph):
            for x in map(torch.DoubleTensor, VALUES):
                assert_same(compiled, theirs, x)


def scanned(xs, h):
    return ops.Scan(lambda state, x: (y := ops.Tanh(state * h + x), y), h, xs)[1]


def torch_scanned(xs, h):
    state = h
    return torch.stack([state := (state * h + x).tanh() for x in xs])


def chosen(xs, h):
    return ops.If(ops.ReduceSum(xs) > 0, lambda: xs * h, lambda: ops.Concat(xs, ops.Exp(xs), axis=0))


def torch_chosen(xs, h):
    return xs * h if xs.sum() > 0 else torch.cat([xs, xs.exp()])


def looped(xs, h):
    return ops.Loop(lambda _, y: (y * h, None), xs, count=3)[0]


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize(
    "ours, theirs", [(scanned, torch_scanned), (chosen, torch_chosen), (looped, lambda xs, h: xs * h**3)]
)
def test_a_module_with_control_flow(ours, theirs, compiled):
    module = module_of(ours, ("L", 3), (3,))
    if compiled:
        torch.compiler.reset()
        module = torch.compile(module, backend="aot_eager")
    for xs in (normal(4, 3).abs(), -normal(2, 3).abs(), normal(1, 3)):
        assert_same(module, theirs, xs, normal(3), orders=1 if compiled else 2)


def test_the_built_in_ops_that_decide_a_size():
    for x in (normal(5), normal(7), normal(3), normal(0)):
        assert torch_op("NonZero")(x > 0).tolist() == (x > 0).nonzero().T.tolist()
        assert_same(lambda x: torch_op("Compress")(x, x > 0), lambda x: x[x > 0], x, orders=2)
        assert_same(lambda x: torch_op("Unique")(x)[0], lambda x: x.sort().values, x)
