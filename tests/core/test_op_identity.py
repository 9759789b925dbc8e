"""A plugin may take any name. Users then get it, and opframe itself keeps the built-in op."""

import copy
import os
import pickle
import subprocess
import sys
import textwrap

import numpy as np
import pytest
from declaring import declared

import opframe as of
from opframe import ops
from opframe.ops import built_in
from opframe.runtime.registry import kernels_for
from opframe.schema import catalog

X = np.array([-1.0, 2.0])


def unary(*names):
    fields = "types: {T: float}, inputs: {X: 'T[*S]'}, outputs: {Y: 'T[*S]'}, gradient: {X: 3 * dY}"
    return "".join(f"{name}: {{{fields}}}\n" for name in names)


def triple(X):
    return 3 * X


@pytest.mark.parametrize("name", ["Relu", "Identity", "Mul", "Any", "catalog", "functions", "windows", "UnknownOp"])
def test_a_plugin_answers_to_its_name(name):
    with declared(unary(name)):
        of.reference(name)(triple)
        assert getattr(ops, name)(X).tolist() == [-3, 6]
        net = of.Net()
        x = net.input("x", (2,), "float64")
        y = net.output("y", getattr(ops, name)(net.add(name, [x])))
        net.output("dx", of.grad(y, [x], seed=[1, 1])[0])
        for optimize in (True, False):
            results = of.compile(net, optimize=optimize)({"x": X})
            assert results["y"].tolist() == [-9, 18] and results["dx"].tolist() == [9, 9]
        assert not hasattr(ops, "Absent")
    assert ops.Relu(X).tolist() == [0, 2]


def test_torch_op_gives_the_plugin():
    torch = pytest.importorskip("torch")
    from opframe.interop.torch import torch_op

    before, x = torch_op("Relu"), torch.tensor(X, requires_grad=True)
    with declared(unary("Relu")):
        of.reference("Relu")(triple)
        (y := torch_op("Relu")(x)).sum().backward()
        assert y.tolist() == [-3, 6] and x.grad.tolist() == [3, 3]
        assert before(x).tolist() == [0, 2]


def test_the_battery_checks_the_plugin():
    with declared(unary("Relu")):
        of.reference("Relu")(triple)
        assert not of.check("Relu", device="cpu", cases=5).failures


def trained():
    rng, net, f = np.random.default_rng(0), of.Net(), built_in
    w, fc, scale, bias = (
        net.param(name, rng.standard_normal(shape).astype(np.float32))
        for name, shape in {"w": (4, 2, 3, 3), "fc": (4, 3), "scale": 4, "bias": 4}.items()
    )
    mean, var = (net.param(name, np.ones(4, np.float32), trainable=False) for name in ("mean", "var"))
    h = f.SpatialBNTrain(f.Conv(net.input("x", ("N", 2, 5, 5)), w), scale, bias, mean, var)[0]
    h = f.ReduceMean(f.Dropout(f.Gelu(f.ChannelShuffle(h, group=2))), axes=(2, 3), keepdims=False)
    logits = net.output("logits", f.Where(h != 0, abs(-h) ** 2 / 2 - 1, h) @ fc)
    of.optim.adam(net.output("loss", f.SoftmaxWithLoss(logits, np.array([0, 2]))[1]), lr=0.05)
    feeds, step = {"x": rng.standard_normal((2, 2, 5, 5)).astype(np.float32)}, of.compile(net)
    predict = of.compile(pickle.loads(pickle.dumps(net.for_inference(["logits"]))))
    return [step(feeds)["loss"].item() for _ in range(2)], predict(feeds)["logits"].tolist(), str(step)


def test_opframe_keeps_its_own_ops_when_every_name_is_taken():
    expected = trained()
    with declared(unary(*catalog.built_in)):  # with no rules, so that any use of one fails
        assert trained() == expected


def test_rules_and_kernels_stay_with_their_own_op():
    rules, kernels = copy.copy(catalog.get("Softmax").rules), kernels_for("Softmax", "cpu")
    with declared(unary("Softmax")):
        assert not kernels_for(catalog.get("Softmax").key, "cpu")
        with pytest.raises(of.Error, match="Softmax has no"):
            ops.Softmax(X)
        of.reference("Softmax")(triple)
        of.gradient("Softmax")(lambda op, dY, wanted: {"X": dY})
        of.kernel("Softmax")(lambda X, Y: np.copyto(Y, 5 * X))
        assert ops.Softmax(X).tolist() == [-5, 10]
        assert built_in.Softmax(np.zeros(2)).tolist() == [0.5, 0.5]
        assert (catalog.by_key("Softmax").rules, kernels_for("Softmax", "cpu")) == (rules, kernels)


def test_a_net_keeps_the_op_that_it_was_given(tmp_path):
    net = of.Net()
    x = net.input("x", (2,), "float64")
    net.output("built in", ops.Relu(x))
    with declared(unary("Relu")):
        of.reference("Relu")(triple)
        net.output("plugin", ops.Relu(x))
        net.save(file := tmp_path / "net.safetensors")
        for same in (net, of.load(file), pickle.loads(pickled := pickle.dumps(net)), copy.deepcopy(net)):
            results = of.compile(same)({"x": X})
            assert results["built in"].tolist() == [0, 2] and results["plugin"].tolist() == [-3, 6]
    for use in (lambda: of.load(file), lambda: pickle.loads(pickled), lambda: of.compile(net)({"x": X})):
        with pytest.raises(of.Error, match="not declared"):
            use()


@pytest.fixture
def python(tmp_path):
    """Runs code in a new process, with the given modules installed as plugins in that order."""

    def run(code, *options, **plugins):
        (info := tmp_path / "plugins-1.0.dist-info").mkdir(exist_ok=True)
        (info / "METADATA").write_text("Metadata-Version: 2.1\nName: plugins\nVersion: 1.0\n")
        entries = [f"{name} = {name}\n" for name in plugins]
        (info / "entry_points.txt").write_text("".join(["[opframe.plugins]\n", *entries]) if plugins else "")
        for name, source in plugins.items():
            (tmp_path / f"{name}.py").write_text(f"import opframe as of\n{textwrap.dedent(source)}")
        command = [sys.executable, *options, "-c", f"import sys, numpy as np, opframe as of\n{textwrap.dedent(code)}"]
        environment = os.environ | {"PYTHONPATH": str(tmp_path)}
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stderr
        return done

    (tmp_path / "relu.yaml").write_text(unary("Relu"))
    return run


SHADOW = "of.load_ops('relu.yaml'); of.reference('Relu')(lambda X: 3 * X); FACTOR = 5"


def test_built_in_kernels_that_load_late_land_on_the_built_in_ops(python, tmp_path):
    (tmp_path / "all.yaml").write_text(unary(*catalog.built_in))
    code = """
    from opframe.runtime import registry
    of.load_ops("all.yaml")
    assert not registry._kernels
    for device in ("cpu", "cuda"):
        assert registry.kernels_for("Conv", device)
    print([key for key in registry._kernels if "plugin" in key[0]])
    """
    assert python(code).stdout == "[]\n"


def test_an_installed_plugin_that_only_shadows_is_found_by_every_thread(python):
    code = """
    from concurrent.futures import ThreadPoolExecutor
    with ThreadPoolExecutor(4) as pool:
        print(set(pool.map(lambda _: of.ops.Relu(-1.0).item(), range(4))))
    """
    assert python(code, shadow=f"import time; time.sleep(0.2); {SHADOW}").stdout == "{-3.0}\n"


def test_an_installed_kernel_is_found_though_no_op_is_named(python):
    code = "net = of.Net(); net.output('y', -net.input('x', ())); print(of.compile(net)({'x': 1})['y'])"
    assert python(code, sevens="of.kernel('Neg')(lambda X, Y: Y.fill(7))").stdout == "7.0\n"


def test_installed_plugins_may_build_on_each_other(python):
    extra = "from shadow import FACTOR; of.kernel('Relu')(lambda X, Y: Y.fill(FACTOR))"
    done = python("import shadow; print(of.ops.Relu(1.0))", "-Werror::RuntimeWarning", extra=extra, shadow=SHADOW)
    assert done.stdout == "5.0\n"


def test_an_installed_plugin_that_fails_is_reported_and_stops_no_other(python):
    code = """
    print(of.ops.Relu(-1.0))
    try:
        of.ops.Missing
    except of.SchemaError as error:
        print(error)
    """
    done = python(code, broken="import absent", leaving="raise SystemExit(3)", shadow=SHADOW)
    assert done.stdout.startswith("-3.0\nthere is no op 'Missing'")
    for text in (done.stdout, done.stderr):
        assert "plugin broken (broken) failed to load: ModuleNotFoundError" in text and "plugin leaving" in text


def test_the_slow_search_for_plugins_is_skipped_when_there_are_none(python):
    code = "of.ops.Relu(of.Net().input('x', ())); print('importlib.metadata' in sys.modules)"
    assert python(code).stdout == "False\n"
