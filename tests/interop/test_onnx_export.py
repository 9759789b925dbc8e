"""Nets saved as ONNX: control flow, sizes, names, training, plugins, the files, and whole models."""

import os
import sys

import numpy as np
import pytest
from declaring import declared

import opframe as of
from opframe import ops

onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")

from benchmarks.exported import BUILT, PUBLISHED, Absent, Scale, exported, reference  # noqa: E402
from benchmarks.models import model_file, random_feeds  # noqa: E402
from opframe.interop.onnx.exporting import writing  # noqa: E402

X = np.arange(12, dtype=np.float32).reshape(4, 3) / 4 - 1


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def saved(net, path):
    net.save(path)
    onnx.checker.check_model(path, full_check=True)
    return path


def net_of(function, shape=("N", 3), dtype="float32"):
    net = of.Net()
    results = function(net.input("x", shape, dtype))
    for position, blob in enumerate(results if isinstance(results, tuple | list) else [results]):
        net.output(f"y{position}", blob)
    return net


def assert_gives(path, x, *expected):
    for result, value in zip(reference(path, {"x": x}).values(), expected, strict=True):
        assert result.shape == np.shape(value)
        np.testing.assert_allclose(result, value, 1e-5, 1e-6)


def total(x):
    return ops.ReduceSum(x, keepdims=False)


def test_branches_of_different_sizes(path):
    def function(x):
        y = ops.If(total(x) > 0, lambda: ops.Concat(x, x, axis=0), lambda: x)
        return y, total(y) / y.shape[0]

    saved(net_of(function), path)
    assert_gives(path, X, np.tile(X, (2, 1)), X.sum() / 4)
    assert_gives(path, -X, -X, -X.sum() / 4)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("length", [4, 0])
def test_a_scan_and_its_gradient(path, reverse, length):
    def function(x):
        last, sums = ops.Scan(
            lambda s, row: (s + row, (s + row) * x.shape[0]), np.zeros(3, np.float32), x, reverse=reverse
        )
        return last, sums, of.grad(total(last * last), x)

    x, way = X[:length], -1 if reverse else 1
    expected = x.sum(0), x[::way].cumsum(0)[::way] * length, np.broadcast_to(2 * x.sum(0), x.shape)
    assert_gives(saved(net_of(function), path), x, *expected)


def test_a_loop_whose_state_grows(path):
    def function(x):
        def step(_, rows):
            return ops.Concat(rows, x, axis=0), ops.ReduceSum(rows, axes=0, keepdims=False)

        return ops.Loop(step, x, condition=lambda rows: total(rows) < 10)

    saved(net_of(function), path)
    assert_gives(path, X, np.tile(X, (3, 1)), [X.sum(0), 2 * X.sum(0)])
    assert_gives(path, X + 9, X + 9, np.zeros((0, 3)))


def test_sizes_that_ops_decide(path):
    def function(x):
        kept = ops.Compress(x, ops.ReduceSum(x, axes=1, keepdims=False) > 0, axis=0)
        count = of.as_size(ops.Cast(ops.ReduceMax(x, keepdims=False) * 2, to="int64"))
        return total(kept) / kept.shape[0], ops.Expand(total(x), shape=(count, (kept.shape[0] - 7) // 2 + 5))

    assert_gives(saved(net_of(function), path), X, X[2:].sum() / 2, np.full((3, 2), X.sum()))


def test_a_size_is_solved_from_an_input(path):
    net = net_of(lambda x: ops.Slice(x, starts=0, ends=of.Size("H")), ("2*H + 1", 3))
    assert_gives(saved(net, path), X[:3], X[:1])


def test_the_gradient_of_a_broadcast_that_only_a_run_shows(path):
    net = of.Net()
    a, b = net.input("a", ("A", 3)), net.input("b", ("B", 3))
    net.output("db", of.grad(total(a * b), b))
    saved(net, path)
    np.testing.assert_allclose(reference(path, {"a": X, "b": X[:1]})["db"], X.sum(0, keepdims=True))
    np.testing.assert_allclose(reference(path, {"a": X, "b": X})["db"], X)


@pytest.mark.parametrize("length", [1, 2, 4])
def test_sizes_whose_sign_is_open(path, length):
    def function(x):
        shift = 2 - x.shape[0]
        tail = ops.Slice(x, starts=shift, ends=99)
        return of.grad(total(tail * tail), x), ops.Pad(x, pads=(shift, 0, 3, 0), mode="wrap")

    x, slope = X[:length], np.zeros((length, 3))
    slope[2 - length :] = 2 * x[2 - length :]
    assert_gives(saved(net_of(function), path), x, slope, np.pad(x[-2:], [(int(length == 1), 3), (0, 0)], "wrap"))


def test_an_assertion_still_refuses(path):
    saved(net_of(lambda x: ops.Assert(x, x < 5)), path)
    assert_gives(path, X, X)
    with pytest.raises(Exception, match="out of"):
        reference(path, {"x": X + 5})


def test_names_are_kept_and_never_collide(path):
    net = of.Net()
    net.metadata = {"author": "me", "labels": ["a", "b"]}
    x, names = net.input("x", (3,)), ["a\\x00", "a\0", "\ud800", "Mul", "constant", "gewicht/ü.0", "y"]
    params = [net.param(name, np.full(3, 2.0**k, np.float32)) for k, name in enumerate(names)]
    y = ops.Sum(*params) * x * 2
    for name, blob in {"y": y, "again": y, "x": -x, "fed": x, "Mul": params[3]}.items():
        net.output(name, blob)
    results = reference(saved(net, path), {"x": X[0]})
    assert list(results) == ["y", "again", "x_1", "fed", "Mul"]
    np.testing.assert_array_equal([*results.values()], [254 * X[0], 254 * X[0], -X[0], X[0], [8] * 3])
    back = of.load(path).params
    assert len(back) == len(names) and all(np.array_equal(back[names[k]], net.params[names[k]]) for k in (0, 3, 4, 5))
    assert {p.key: p.value for p in onnx.load(path).metadata_props} == {"author": "me", "labels": '["a", "b"]'}


def test_a_net_that_trains_is_written_as_it_serves(path):
    net = of.Net()
    x, ones = net.input("x", ("N", 3)), np.ones(3, np.float32)
    scale, bias = net.param("scale", ones), net.param("bias", 0 * ones)
    mean, var = net.param("mean", 0 * ones, trainable=False), net.param("var", ones, trainable=False)
    y, new_mean, new_var = ops.SpatialBNTrain(x, scale, bias, mean, var)
    net.update(mean, new_mean)
    net.update(var, new_var)
    y = net.output("y", ops.Allreduce(ops.Dropout(y)))
    of.optim.sgd(total((y - net.input("target", ("N", 3))) ** 2), lr=0.01)
    of.compile(net)({"x": X, "target": X + 1})
    p = {name: net.params[name] for name in ("scale", "bias", "mean", "var")}
    assert p["bias"].any() and p["mean"].any()
    assert_gives(saved(net, path), X, (X - p["mean"]) / np.sqrt(p["var"] + 1e-5) * p["scale"] + p["bias"])
    assert set(of.load(path).params) == set(p)


def test_noise_is_fresh_at_each_run(path):
    net = of.Net()
    for name in "ab":
        net.output(name, net.add("RandomUniform", shape=(50,)))
    session = onnxruntime.InferenceSession(saved(net, path))
    assert len({draw.tobytes() for _ in range(2) for draw in session.run(None, {})}) == 4


@pytest.mark.parametrize(
    "function", [np.log2, np.expm1, np.cbrt, np.sinc, np.hypot, np.arctan2, np.copysign, np.floor_divide, np.logaddexp]
)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_pointwise_rule_at_extreme_values(path, function, dtype):
    x = np.array([0, 1e-20, -0.3, 0.7, -2.5, 30, np.inf, -np.inf, np.nan], dtype)
    with declared("Rule: {doc: A rule., types: {T: float}, inputs: {A: T, B: T}, outputs: {Y: T}}"):
        count = getattr(function, "nin", 1)
        of.elementwise("Rule")(lambda A, B: function(*(A, B)[:count]))
        saved(net_of(lambda x: ops.Rule(ops.Reshape(x, shape=(-1, 1)), x), ("N",), dtype), path)
    with np.errstate(all="ignore"):
        assert_gives(path, x, function(*np.broadcast_arrays(x[:, None], x)[:count]))


@pytest.mark.parametrize("name", ["ReduceMax", "ReduceMin", "ArgMax"])
def test_nan_wins(path, name):
    x = np.where(np.eye(4, 3), np.nan, X).astype(np.float32)
    attrs, function = ({"axis": 1}, np.argmax) if name == "ArgMax" else ({"axes": 1}, getattr(np, name[-3:].lower()))
    assert_gives(saved(net_of(lambda x: getattr(ops, name)(x, **attrs)), path), x, function(x, 1, keepdims=True))


def test_an_indexed_rule_with_a_scan_and_its_gradient(path):
    def function(x):
        return (y := ops.Decay(x)), of.grad(total(y), x)

    with declared("Decay: {doc: A rule., inputs: {X: 'float32[T, C]'}, outputs: {Y: 'float32[T, C]'}}"):

        @of.indexed("Decay")
        def decay(X):
            t, c = of.indices(*X.shape)
            return of.scan(lambda state: 0.5 * state + X[t, c], t, 0.0).tensor(t, c)

        saved(net_of(function), path)
    for x in (X, X[:0]):
        weights = np.tril(0.5 ** np.subtract.outer(*[np.arange(len(x))] * 2))
        assert_gives(path, x, weights @ x, weights.T @ np.ones_like(x))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_halves_keep_their_weights_narrow(path, dtype):
    def function(x):
        return ops.Cast(ops.Relu(ops.FC(ops.Cast(x, to=dtype), x.net.param("w", X.astype(dtype)))), to="float32")

    assert_gives(saved(net_of(function), path), X, np.maximum(X @ X.T, 0))
    assert of.load(path).params["w"].dtype == dtype


def test_all_the_ops_that_cannot_be_written_are_listed(path):
    line = "{doc: Opaque., inputs: {X: 'float32[*S]'}, outputs: {Y: 'float32[*S]'}}"
    with declared(f"First: {line}\nSecond: {line}\nOuter: {line}"):
        for name in ("First", "Second"):
            of.reference(name)(lambda X: X)
        of.composition("Outer")(lambda X: ops.Second(X))
        net = net_of(lambda x: ops.If(total(ops.First(x)) > 0, lambda: ops.Outer(x), lambda: x))
        with pytest.raises(of.FormatError, match=r"only a kernel or a reference.*: First, Second$"):
            net.save(path)
    assert not list(path.parent.iterdir())


def test_a_net_without_outputs_is_refused(path):
    with pytest.raises(of.FormatError, match="needs an output"):
        of.Net().save(path)


def test_a_missing_package_is_named(path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(of.Error, match="writing ONNX models needs the 'onnx' extra"):
        net_of(ops.Relu).save(path)


def wide_net(factor):
    weights = np.ones((200, 3), np.float32)
    return net_of(lambda x: ops.FC(x, x.net.param("w", factor * weights)) + ops.FC(x, weights))


def test_large_weights_lie_beside_the_model(path, monkeypatch):
    monkeypatch.setattr(writing, "MOST_INLINE_BYTES", 1000)
    for factor in (1, 2):
        assert_gives(saved(wide_net(factor), path), X, (factor + 1) * X.sum(1, keepdims=True).repeat(200, 1))
        assert len(list(path.parent.iterdir())) == 2 and path.stat().st_size < 1000
        assert (of.load(path).params["w"] == factor).all()
    saved(net_of(ops.Relu), path)
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("good_syncs", [0, 2])
def test_a_failure_leaves_the_old_files(path, monkeypatch, good_syncs):
    monkeypatch.setattr(writing, "MOST_INLINE_BYTES", 1000)
    saved(wide_net(1), path)
    before, syncs = {file: file.read_bytes() for file in path.parent.iterdir()}, iter(range(good_syncs))

    def failing(descriptor):
        if next(syncs, None) is None:
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", failing)
    with pytest.raises(of.FormatError, match="No space left"):
        wide_net(2).save(path)
    assert {file: file.read_bytes() for file in path.parent.iterdir()} == before


def assert_close(results, expected, tolerance):
    assert list(results) == list(expected)
    for name, value in expected.items():
        np.testing.assert_allclose(results[name], value, 0, tolerance * abs(value).max(), strict=True, err_msg=name)


def assert_round_trip(source, feeds, path):
    net = of.load(source)
    back = of.load(saved(net, path))
    for feed in feeds:
        assert_close(reference(path, feed), reference(source, feed), 1e-3)
    assert {name for name in net.params if not name.endswith(".key")} <= set(back.params)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", [*BUILT, *PUBLISHED])
def test_a_model_makes_the_round_trip(name, path):
    try:
        source, feeds = exported(name, scale=Scale(layers=1))
    except Absent as error:
        pytest.skip(f"{name}: {error}")
    assert_round_trip(source, feeds, path)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["shufflenet", "squeezenet"])
def test_an_image_model_makes_the_round_trip(name, path):
    assert_round_trip(source := model_file(name), [random_feeds(source)], path)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_fine_tuned_model_makes_the_round_trip(path):
    source, (feed, _) = exported("lstm_tagger", scale=Scale(layers=1))
    net = of.load(source)
    name, y = next(iter(net.outputs.items()))
    of.optim.adam(ops.ReduceMean(y * y, keepdims=False), lr=0.05)
    step = of.compile(net)
    step(feed)
    saved(net, path)
    expected = step(feed)  # its outputs are those of the params before its update
    assert abs(expected[name] - reference(source, feed)[name]).max() > 0.01
    assert_close(reference(path, feed), expected, 1e-5)
    assert_close(of.compile(of.load(path))(feed), expected, 1e-5)
