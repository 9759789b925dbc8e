"""A rule as an op: what it compiles and allocates, what overrides it, and its gradients in nets and files."""

import copy
import pickle

import numpy as np
import pytest
from loops.defining import defined, gradients, in_a_net

import opframe as of
from opframe import ops
from opframe.graph.records import from_records, to_records
from opframe.loops.gradients import Derivative, gradient_schema
from opframe.runtime.selection import Request, select
from opframe.schema import catalog
from opframe.schema.inference import infer
from opframe_kernels.cpu.native import cache

X = np.float32([1, 2, 3])


def power(exponent):
    def rule(X):
        (i,) = of.indices(*X.shape)
        return (X[X.shape[0] - 1 - i] ** exponent).tensor(i)

    return rule


def gaussian_sum(P, Q, weights):
    p, d, q = of.indices(*P.shape, Q.shape[0])
    return (np.exp(-((P[p, d] - Q[q, d]) ** 2).sum(d)) * weights[q]).sum(q).tensor(p)


def attention(Q, K, V):
    i, d, j, e = of.indices(*Q.shape, *V.shape)
    scores = (Q[i, d] * K[j, d]).sum(d) / np.sqrt(Q.shape[1])
    weights = np.exp(scores - scores.max(j))
    return ((weights / weights.sum(j)) * V[j, e]).sum(j).tensor(i, e)


def staged_attention(Q, K, V):
    i, d, j, e = of.indices(*Q.shape, *V.shape)
    scores = (Q[i, d] * K[j, d]).sum(d).tensor(i, j)
    weights = np.exp(scores[i, j] - scores[i, j].max(j)).tensor(i, j)
    return ((weights[i, j] * V[j, e]).sum(j) / weights[i, j].sum(j)).tensor(i, e)


POINTS = "{P: 'T[N, D]', Q: 'T[M, D]', weights: 'T[M]'}"
ROWS = "{Q: 'T[N, D]', K: 'T[M, D]', V: 'T[M, E]'}"


def test_a_rule_compiles_once_for_all_light_calls(rng):
    with defined(gaussian_sum, POINTS) as op:
        op(*(rng.random(shape, np.float32) for shape in ((5, 3), (4, 3), 4)))
        known = set(cache._addresses)
        for n, m, d in ((1, 1, 1), (9, 0, 2), (17, 33, 0), (40, 70, 5), (300, 2, 19)):
            P, Q, weights = (rng.random(shape, np.float32) for shape in ((n, d), (m, d), m))
            np.testing.assert_allclose(op(P, Q, weights), np.exp(-((P[:, None] - Q) ** 2).sum(2)) @ weights, 1e-5)
        assert set(cache._addresses) == known


@pytest.mark.parametrize(
    ("rule", "inputs", "shapes"),
    [
        (gaussian_sum, POINTS, [(100_000, 3), (100_000, 3), (100_000,)]),
        (gaussian_sum, POINTS.replace("D", "3"), [(100_000, 3), (100_000, 3), (100_000,)]),
        (attention, ROWS, [(30_000, 16)] * 3),
        pytest.param(staged_attention, ROWS, [(30_000, 16)] * 3, marks=pytest.mark.slow),
    ],
)
def test_no_memory_is_planned_for_all_pairs(rule, inputs, shapes):
    with defined(rule, inputs):
        forward, types = catalog.get("Rule"), [of.TensorType(shape) for shape in shapes]
        backward = gradient_schema(forward, Derivative(3, (0,), (0, 1, 2)))
        for schema, given in ((forward, types), (backward, [*types, *infer(forward, types, {}).outputs])):
            planned = select(Request(schema, infer(schema, given, {}), "cpu", threads=2))
            assert sum(extra.type.nbytes for extra in planned.extras) < 100 << 20  # the pairs would take gigabytes


def test_a_gradient_that_the_author_gives_wins():
    def rule(A, B):
        (i,) = of.indices(*A.shape)
        return (A[i] * B[i]).tensor(i)

    with defined(rule, more="gradient: {A: Neg(dY)}") as op:
        assert [g.tolist() for g in gradients(op, X, X)] == [[-1] * 3, [1, 2, 3]]
        of.gradient("Rule")(lambda op, dY, wanted: {"A": dY, "B": dY + dY})
        assert [g.tolist() for g in gradients(op, X, X)] == [[1] * 3, [2] * 3]


def test_a_kernel_that_the_author_gives_wins():
    with defined(power(2)) as op:
        assert op(X).tolist() == [9, 4, 1]

        @of.kernel("Rule", device="cpu")
        def kernel(X, Y):
            Y[...] = 7

        assert op(X).tolist() == in_a_net(op, X).tolist() == [7] * 3
        assert in_a_net(lambda x: ops.Neg(op(ops.Neg(x))), X).tolist() == [-7] * 3
        assert gradients(op, X)[0].tolist() == [2, 4, 6]


def test_a_new_rule_takes_effect_everywhere():
    with defined(power(2)) as op:
        for exponent in (2, 3):
            of.indexed("Rule")(power(exponent))
            assert op(X).tolist() == in_a_net(op, X).tolist() == (X[::-1] ** exponent).tolist()
            assert gradients(op, X)[0].tolist() == (exponent * X ** (exponent - 1)).tolist()
        of.elementwise("Rule")(lambda X: 5 * X)
        assert (op(X).tolist(), gradients(op, X)[0].tolist()) == ([5, 10, 15], [5] * 3)


def net_of_derivatives(op, orders):
    net = of.Net()
    y = op(x := net.input("x", ("N",)))
    for order in range(1, orders + 1):
        (y,) = of.grad(ops.ReduceSum(y, keepdims=False), [x])
        net.output(f"d{order}", y)
    return net


DERIVATIVES = {"d1": [4, 32, 108], "d2": [12, 48, 108], "d3": [24, 48, 72], "d4": [24] * 3, "d5": [0] * 3}


def results_of(net):
    return {name: y.tolist() for name, y in of.compile(net)({"x": X}).items()}


def test_gradients_of_any_order_survive_files_and_copies(tmp_path):
    with defined(power(4)) as op:
        net = net_of_derivatives(op, 5)
        assert results_of(net) == DERIVATIVES
        net.save(tmp_path / "net.safetensors")
        for other in (of.load(tmp_path / "net.safetensors"), pickle.loads(pickle.dumps(net)), copy.deepcopy(net)):
            assert results_of(other) == DERIVATIVES
            assert "RuleGradientGradient" in str(other) and "RuleGradientGradient" in other.to_dot()


def test_seeds_of_two_orders_may_differ_in_dtype():
    with defined(power(4), outputs="{Y: float64}") as op:
        assert results_of(net_of_derivatives(op, 2))["d2"] == DERIVATIVES["d2"]


DAMAGE = [
    {"inputs": 0}, {"inputs": -1}, {"inputs": 2}, {"inputs": 10**9}, {"inputs": "1"}, {"inputs": True}, {"seeded": []},
    {"seeded": [1]}, {"seeded": [-1]}, {"seeded": [0, 0]}, {"seeded": [[0]]}, {"wanted": [1]}, {"wanted": [0.0]},
    {"wanted": [0, 0]}, {"wanted": None},
]  # fmt: skip
STEP = {"inputs": 1, "seeded": [0], "wanted": [0]}


@pytest.mark.parametrize("steps", [*([STEP | change] for change in DAMAGE), 3, [3], [{}], [STEP] * 2], ids=str)
def test_a_damaged_record_of_a_gradient_is_refused(steps):
    with defined(power(4)) as op:
        graph, tensors = to_records(net_of_derivatives(op, 1))
        (node,) = (node for node in graph["nodes"] if "derivatives" in node)
        assert node["derivatives"] == [STEP]
        node["derivatives"] = steps
        with pytest.raises(of.FormatError):
            from_records(of.Net(), graph, tensors.__getitem__)


def test_pytorch_gets_gradients_of_any_order_and_each_new_rule():
    torch = pytest.importorskip("torch")
    from opframe.interop.torch import torch_op

    with defined(power(2)):
        function, x = torch_op("Rule"), torch.tensor(X, requires_grad=True)
        assert torch.autograd.grad(function(x).sum(), x)[0].tolist() == [2, 4, 6]
        of.indexed("Rule")(power(4))
        y = function(x)
        for order in ("d1", "d2", "d3"):
            (y,) = torch.autograd.grad(y.sum(), x, create_graph=True)
            assert y.tolist() == DERIVATIVES[order]


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_torch_compile_takes_a_rule_and_its_gradients(dynamic):
    torch = pytest.importorskip("torch")
    from opframe.interop.torch import torch_op

    with defined(gaussian_sum, POINTS):
        function = torch_op("Rule")
        compiled = torch.compile(lambda *xs: function(*xs).sum(), backend="aot_eager", fullgraph=True, dynamic=dynamic)
        for n, m in ((5, 4), (7, 9)):
            P, Q, weights = xs = [torch.rand(shape, requires_grad=True) for shape in ((n, 3), (m, 3), (m,))]
            expected = torch.autograd.grad((torch.exp(-((P[:, None] - Q) ** 2).sum(2)) @ weights).sum(), xs)
            torch.testing.assert_close(torch.autograd.grad(compiled(*xs), xs), expected)
