"""NumPy's spelling in whole nets: compiled, differentiated, as a composition, beside the operators, and refused."""

import inspect
import operator

import numpy as np
import pytest
from declaring import declared
from references import by_references

import opframe as of
from opframe import ops
from opframe.graph.protocols import FUNCTIONS


def model(x, labels):
    centred = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-3)
    mixed = np.concatenate([np.roll(centred, 1, 0)[:, ::-2], np.cumsum(x, 0)[:, None, 0]], 1)
    picked = mixed[np.arange(x.shape[0], like=x), labels]
    return picked * (picked > 0) + x[x > 0].sum() + np.sort(x)[-1, 0]


def test_a_net_with_symbolic_sizes_runs_as_numpy_does(rng):
    net = of.Net()
    net.output("y", model(net.input("x", ("N", "C")), net.input("labels", ("N",), "int64")))
    run = of.compile(net)
    for rows, columns in ((5, 6), (3, 9)):
        x, labels = rng.normal(size=(rows, columns)).astype("float32"), rng.integers(-4, 4, rows)
        y = run({"x": x, "labels": labels})["y"]
        assert y.dtype == "float32"
        np.testing.assert_allclose(y, model(x, labels), 1e-4, 1e-5)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: model(x, [0, -1, 1]),
        lambda x: x[[0, 0, 2], None, 1:] * x[-1, -2::-1] + x[np.array([True, False, True])].std(ddof=1),
        lambda x: np.hypot(x, x[::-1]) + np.arctan2(x, x[0]) + np.logaddexp(x, 1) + x % 0.7 + x // 0.7 + np.cbrt(x),
        lambda x: np.copysign(x, x[1]) + np.fmax(x, 0.1) + np.log2(abs(x)) + np.clip(x, -0.5, 0.5) + np.nan_to_num(x),
        lambda x: np.pad(x, 2, "reflect").sum(0)[2:-2] * np.pad(x, 1, constant_values=x[0, 0]).prod(1).max(),
        lambda x: np.tile(x, 2) * x.repeat(2, 1) + np.linalg.norm(np.diff(x), 3, 1, True) + np.trace(np.tril(x)),
        lambda x: np.tensordot(x, x, (0, 0)) + np.einsum("ij,ik", x, np.stack(np.split(x, 2, 1), -1).reshape(-1, 4)),
        lambda x: np.take_along_axis(x, x.argsort(0), 0) * np.where(x > 0, x.cumprod(1), np.flip(x)),
    ],
)
def test_gradients_on_symbolic_sizes_agree_with_differences_in_numpy(function, rng):
    x, direction = rng.normal(size=(2, 3, 4))
    seed = rng.normal(size=function(x).shape)
    (dx,) = by_references(lambda x: of.grad((function(x) * seed).sum(), x), x, symbolic=True)
    slope = ((function(x + 1e-6 * direction) - function(x - 1e-6 * direction)) * seed).sum() / 2e-6
    assert (dx * direction).sum() == pytest.approx(slope, rel=1e-5)


def test_a_plain_numpy_function_is_a_composition(rng):
    def whiten(X, *, epsilon):
        steps = np.diff(X, axis=0, prepend=0)
        return steps / np.sqrt(np.mean(steps**2, -1, keepdims=True) + epsilon)

    schema = """
    Whiten:
      types: {T: float}
      inputs: {X: "T[N, C]"}
      outputs: {Y: T}
      attrs: {epsilon: {type: float, default: 0.01}}
    """
    with declared(schema):
        of.composition("Whiten")(whiten)
        x = rng.normal(size=(4, 5))
        np.testing.assert_allclose(ops.Whiten(x), whiten(x, epsilon=0.01))
        assert ops.Whiten(of.Net().input("x", ("N", 5))).shape == ("N", 5)
        of.gradcheck(ops.Whiten, x)


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda x: x[2], (2, 3)),
        (lambda x: x[[0, 1], [0, 3]], (2, 3)),
        (lambda x: x[np.ones((3, 2), bool)], (2, 3)),
        (lambda x: x.squeeze(0), (2, 3)),
        (lambda x: np.split(x, 2, 1)[0], (2, 3)),
        (lambda x: np.broadcast_to(x, (1, 3)), (2, 3)),
    ],
)
def test_what_a_symbolic_size_leaves_open_is_checked_by_the_run(function, shape):
    net = of.Net()
    net.output("y", function(net.input("x", ("N", "C"))))
    with pytest.raises(of.ShapeError):
        of.compile(net)({"x": np.ones(shape, "float32")})


def test_shapes_stay_simple():
    x = of.Net().input("x", ("N", "L", 6))
    for y in (x[::-1], x[:, :], np.roll(x, 1, 1), np.flip(x), x.reshape(-1, 6).reshape(x.shape), x[..., None][..., 0]):
        assert y.shape == x.shape
    assert x[:, -1].shape == ("N", 6) and x.reshape(x.shape[0], -1).shape == ("N", "6*L") and x.size == "6*L*N"
    assert (np.shape(x), np.ndim(x), np.size(x, 1), np.result_type(x, 1.0)) == (x.shape, 3, "L", "float32")
    assert len(x.T) == 6 and [row.shape for row in x.T] == [("L", "N")] * 6


def test_operators_keep_the_meaning_of_their_ops():
    numbers = np.array([7, -7])
    results = by_references(lambda i: (i / 2, numbers[::-1] * 2 / (i + 1), i * 2.0, np.divide(i, 2), i // 2), numbers)
    assert [y.tolist() for y in results] == [[3, -3], [-1, -2], [14, -14], [3.5, -3.5], [3, -4]]
    x, wide = of.Net().input("x", (2,)), np.float64(2)
    assert {y.dtype.name for y in (wide * x, x * wide, wide**x, x + [1.0, 2.0], np.ones((3, 2), "f4") @ x)} == {  # noqa: RUF005
        "float32"
    }
    assert by_references(lambda x: np.float64(0.1) == x, np.array(0.1, "float32"))[0]


def test_bfloat16_promotes_as_float16_does():
    net = of.Net()
    x, half = net.input("x", (3,), "bfloat16"), net.input("half", (3,), "float16")
    same = [np.exp(x), x // 0.5, np.maximum(x, 0), x * (x > 0), np.where(x, x, 0.5), x.var(), x.sum(), np.nan_to_num(x)]
    assert {y.dtype.name for y in same} == {"bfloat16"} and np.add(x, half).dtype == "float32"


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda x: np.linalg.svd(x), "np.linalg.svd"),
        (lambda x: np.fft.fft(x), "np.fft.fft"),
        (lambda x: np.gcd(x, x), "np.gcd"),
        (lambda x: np.add.at(x, [0], 1), "np.add.at"),
        (lambda x: np.subtract.reduce(x), "np.subtract.reduce"),
        (lambda x: np.exp(x, out=np.ones(3)), "np.exp does not take out="),
        (lambda x: operator.iadd(np.ones(3), x), "out="),
        (lambda x: np.sum(x, 0, None, np.ones(3)), "np.sum does not take out="),
        (lambda x: x.mean(where=x == 0), "where="),
        (lambda x: x.reshape(-1, order="F"), "order='F'"),
        (lambda x: np.pad(x, 1, "median"), "median"),
        (lambda x: operator.setitem(x, 0, 1), "item assignment"),
        (lambda x: np.asarray(x), "np.asarray"),
        (lambda x: x.tolist(), "tolist"),
        (lambda x: (x == 0).item(), "item"),
        (lambda x: float(x), "float"),
        (lambda x: 0 in x, "`in`"),
        (lambda x: len(x), "len"),
        (lambda x: list(x), "iteration"),
        (lambda x: x.squeeze(), "axis="),
        (lambda x: x[1:, 3], "index 3 is outside an axis of size 3"),
        (lambda x: x[0, 0, 0], "indices for 3"),
        (lambda x: x[0.5], "0.5"),
        (lambda x: x["a"], "dtype <U1"),
        (lambda x: x[x], "float32"),
        (lambda x: x[:x], "of.as_size"),
        (lambda x: x[0, ::0], "step"),
        (lambda x: x[x == 0, [0]], "indices for 3"),
        (lambda x: x.sum(2), "np.sum: axis 2"),
        (lambda x: x & x, "np.bitwise_and"),
        (lambda x: np.split(x, x), "size"),
        (lambda x: np.tile(np.ones(3), x), "size"),
        (lambda x: np.stack([x, [1, 2]]), "Concat"),
        (lambda x: np.where((x == 0) == (x == 1), x, [1, 2]), "broadcast"),
        (lambda x: np.add(x, of.Net("other").input("y", ())), "other"),
        (lambda x: x + np.ones(2), "Add"),
    ],
)
def test_a_refusal_names_its_cause_and_leaves_the_net_as_it_was(call, named):
    net = of.Net()
    x = net.input("x", ("N", 3))
    with pytest.raises(of.Error, match=named):
        call(x)
    assert not net.ops and list(net.blobs) == ["x"]


def test_a_comparison_outlives_a_refused_call():
    net = of.Net()
    x = net.input("x", (3,))
    is_zero = x == 0
    with pytest.raises(of.ShapeError):
        np.where(is_zero, x, [1, 2])
    assert x[is_zero].ndim == 1 and net.blobs[is_zero.name] is is_zero


def test_one_blob_is_not_taken_for_a_list_of_its_rows():
    net = of.Net()
    y = -net.input("x", (2,), "int64")
    assert list(net.extract(y).outputs) == [y.name]
    with pytest.raises(of.ShapeError, match="a shape is a sequence"):
        net.input("z", y)
    assert len(net.ops) == 1


@pytest.mark.parametrize("name", [name for name, member in vars(of.Blob).items() if hasattr(member, "__wrapped__")])
def test_a_method_has_the_signature_of_the_function_that_it_calls(name):
    def parameters(function):
        return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()][1:]

    own = parameters(FUNCTIONS[np.ravel if name == "flatten" else getattr(np, name)])
    if name == "clip":  # an array's method calls the bounds min and max, and the function takes both names
        own = [(key.removeprefix("a_"), *rest) for key, *rest in own[:3]]
    assert parameters(getattr(of.Blob, name)) == own
