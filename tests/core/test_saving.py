import contextlib
import copy
import dataclasses
import json
import math
import os
import random
import signal
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.numpy
from declaring import declared

import opframe as of
from opframe import ops
from opframe.battery.generation import generate
from opframe.graph.control import DEEPEST_NESTING
from opframe.schema import catalog
from opframe.schema.tensor import DTYPES

VERSION_1 = Path(__file__).parents[1] / "data" / "version_1.safetensors"
VERSION_2 = VERSION_1.with_name("version_2.safetensors")
RELU = "Relu: {types: {T: float}, inputs: {X: 'T[*S]'}, outputs: {Y: 'T[*S]'}}"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "my nét.safetensors"


def everything(net):
    def held(blob):
        value = net.params.get(blob.name, blob._held.on_host() if hasattr(blob._held, "on_host") else blob._held)
        return (value.dtype, value.shape, value.tobytes()) if isinstance(value, np.ndarray) else value

    return {
        "name": net.name,
        "blobs": [
            (name, blob.type, held(blob), getattr(blob._held, "trainable", 0)) for name, blob in net.blobs.items()
        ],
        "ops": [(repr(op), op._key, repr(op.attrs), op.origin) for op in net.ops],
        "names": [list(net.inputs), list(net.params), [(name, blob.name) for name, blob in net.outputs.items()]],
        "pairs": [[(a.name, b.name) for a, b in table.items()] for table in (net._updates, net._gradients)],
        "metadata": repr(net.metadata),
    }


def round_trip(net, path):
    net.save(path)
    loaded = of.load(path)
    assert everything(loaded) == everything(net)
    return loaded


def training_net():
    rng, net = np.random.default_rng(0), of.Net("trainee")
    w, fc, scale, bias = (
        net.param(name, rng.standard_normal(shape).astype(np.float32))
        for name, shape in {"w": (4, 2, 3, 3), "fc": (3, 4), "scale": 4, "bias": 4}.items()
    )
    mean, var = (net.param(name, np.ones(4, np.float32), trainable=False) for name in ("mean", "var"))
    h, new_mean, new_var = ops.SpatialBNTrain(ops.Conv(net.input("x", ("N", 2, "H", "W")), w), scale, bias, mean, var)
    net.update(mean, new_mean)
    net.update(var, new_var)
    logits = ops.FC(ops.ReduceMean(ops.Dropout(ops.Relu(h)), axes=(2, 3), keepdims=False), fc)
    of.optim.adam(net.output("loss", ops.SoftmaxWithLoss(logits, net.input("labels", ("N",), "int64"))[1]), lr=0.05)
    net.metadata.update(epoch=3, best=math.inf, classes=["cat", "chïen"], nested={"none": None})
    return net


def test_training_resumes_bit_for_bit(path, rng):
    feeds = {"x": rng.standard_normal((6, 2, 5, 5)).astype(np.float32), "labels": rng.integers(0, 3, 6)}
    step = of.compile(net := training_net())
    for _ in range(3):
        step(feeds)
    resumed = of.compile(loaded := round_trip(net, path))
    assert [resumed(feeds)["loss"] for _ in range(3)] == [step(feeds)["loss"] for _ in range(3)]
    assert everything(loaded) == everything(net)


def test_every_dtype_and_rank_is_kept(path, rng):
    net = of.Net()
    for name, dtype in DTYPES.items():
        for shape in [(), (0,), (2, 0, 3), (3, 2), (1,) * 32]:
            bits = rng.integers(0, 2 if name == "bool" else 256, math.prod(shape) * dtype.itemsize, np.uint8)
            value = bits.view(dtype).reshape(shape)
            net.param(f"{name} {shape}", value)
            net.add("Identity", [value])
    round_trip(net, path)


def test_any_name_is_kept(path):
    net = of.Net('"\x00\ud800')
    for index, name in enumerate(
        ["'__metadata__'", "__metadata__", "\ud800", "'\\ud800'", 'a"\\/\n\x00', "日本", "nan"]
    ):
        net.output(name, ops.Neg(net.param(name, np.float32(index)), name=f"{name}!"))
    round_trip(net, path)
    assert safetensors.numpy.load_file(path)["日本"] == 5


def test_attributes_and_constants_keep_symbolic_sizes_and_odd_floats(path):
    net = of.Net()
    x = net.input("x", ("N", "H"))
    for value in (math.nan, math.inf, -math.inf, -0.0, 0.1):
        ops.Pad(x, pads=(0, "min(N, 3)", "(H - 1)//2 + 1", 0), value=value)
    net.output("y", ops.Reshape(x, shape=("H", "N")) / x.shape[0])
    assert of.compile(round_trip(net, path))({"x": np.ones((4, 2), np.float32)})["y"].tolist() == [[0.25] * 4] * 2


@pytest.mark.parametrize("op", sorted(catalog.built_in))
def test_every_op_is_read_back_as_it_was_added(op, path):
    net = of.Net()
    for index, case in zip(range(5), generate(catalog.get(op), seed=0)):
        inputs = [item and net.input(f"x{index}.{i}", item[1], item[0]) for i, item in enumerate(case.inputs)]
        net.add(op, inputs, **case.attrs)
    assert net.ops
    round_trip(net, path)


def test_a_file_of_version_1_opens_for_ever():
    """Never write this file again. It fits y = relu(x @ w.T) by gradient descent with momentum, one step in."""
    net = of.load(VERSION_1)
    assert (net.name, net.metadata) == ("version 1", {"epoch": 1, "best": math.inf})
    assert str(net.inputs["x"].type) == "float64[N, 2]"
    assert net.params["phase"].tolist() == [1 + 2j] and net.params["mask"].tolist() == [True, False]
    assert net.params["w"].tolist() == [[0.875, 1.75], [-1, -1]]
    results = of.compile(net)({"x": np.array([[1.0, 2.0], [3.0, 0.0]])})
    assert results["loss"] == 3.5
    assert results["padded"].tolist() == [[4.375, 0, -math.inf], [2.625, 0, -math.inf]]
    assert net.params["w"].tolist() == [[0.5625, 1.5], [-1, -1]]


def test_a_file_of_version_2_opens_for_ever():
    """Never write this file again once it is released. It has the built-in Relu of x, and a plugin's."""
    with pytest.raises(of.FormatError, match="plugin ops that are not declared: Relu"):
        of.load(VERSION_2)
    with declared(RELU):
        of.reference("Relu")(lambda X: X + 100)
        net = of.load(VERSION_2)
        results = of.compile(net)({"x": np.array([-1.0, 2.0])})
    assert (net.name, net.metadata) == ("version 2", {"epoch": 2})
    assert results["built_in"].tolist() == [0, 4] and results["plugin"].tolist() == [98, 104]


def test_a_file_of_version_1_keeps_its_built_in_ops_beside_a_plugin():
    with declared(RELU):
        assert all(op._schema.is_built_in for op in of.load(VERSION_1).ops)


def test_a_plugin_op_of_version_1_never_runs_on_a_later_built_in(path, monkeypatch):
    edited(path, '"type":"Relu"', '"type":"Later"')
    monkeypatch.setitem(catalog.built_in, "Later", later := dataclasses.replace(catalog.get("Relu"), name="Later"))
    monkeypatch.setitem(catalog.schemas, "Later", later)
    with pytest.raises(of.FormatError, match=r"not declared: Later\. Import the plugin"):
        of.load(path)
    with declared(RELU.replace("Relu", "Later")):
        assert [op._key for op in of.load(path).ops if op.type == "Later"] == ["plugin.Later"]


def test_a_built_in_op_of_a_later_release_never_runs_on_a_plugin(path):
    header, tensors = parts_of(VERSION_2)
    safetensors.numpy.save_file(tensors, path, {key: text.replace("Relu", "Later") for key, text in header.items()})
    with declared(RELU.replace("Relu", "Later")), pytest.raises(of.FormatError, match="lacks: Later; upgrade"):
        of.load(path)


@pytest.mark.parametrize("name", ["x.pb", "x.PB", "x.pbtxt", "x.prototxt"])
def test_a_net_is_not_saved_under_another_formats_name(tmp_path, name):
    with pytest.raises(of.FormatError, match=r"call the file x\.safetensors"):
        of.Net().save(tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_whatever_is_saved_can_be_loaded(tmp_path):
    for name in ("checkpoint", "step.100", "net.ckpt"):
        round_trip(training_net(), tmp_path / name)
    (misnamed := tmp_path / "old.onnx").write_bytes(VERSION_1.read_bytes())
    assert of.load(misnamed).name == "version 1"


def parts_of(path):
    with safetensors.safe_open(path, "numpy") as opened:
        return opened.metadata(), safetensors.numpy.load_file(path)


def edited(path, old, new, key="opframe.graph"):
    header, tensors = parts_of(VERSION_1)
    assert old in header[key]
    safetensors.numpy.save_file(tensors, path, header | {key: header[key].replace(old, new)})
    return path


@pytest.mark.parametrize(
    ("old", "new", "key", "cause"),
    [
        ("1", "3", "version", "format version 3, .* reads 1 to 2; upgrade"),
        ("1", "2", "version", "'plugin' must be a bool"),
        ('"type":"', '"type":"My', "graph", "not declared: .*MyFC, .*MyRelu.* plugin"),
        ('["N",2]', '["N",5]', "graph", "FC needs"),
        ('"inputs":["x"', '"inputs":["later"', "graph", "'later' is used before"),
        ('"tensor":"mask"', '"tensor":"w"', "graph", "'w' is missing, or is used twice"),
        ('"complex128"', '"float32"', "graph", "'phase' is float32, but its tensor is float64"),
        ('"attrs":{"', '"attrs":{"name":1,"', "graph", "no attribute 'name'"),
        ('"nodes":', '"nodes":' + "[" * 100_000, "graph", "not valid JSON"),
    ],
    ids=lambda value: value[:20],
)
def test_a_faulty_file_is_refused_with_its_cause(path, old, new, key, cause):
    with pytest.raises(of.FormatError, match=cause):
        of.load(edited(path, old, new, f"opframe.{key}"))


def test_plain_weights_are_not_a_net(path):
    safetensors.numpy.save_file({"w": np.ones(2)}, path)
    with pytest.raises(of.FormatError, match="tensors but no net"):
        of.load(path)


def test_a_truncated_file_is_refused(path):
    whole = VERSION_1.read_bytes()
    for length in [*range(12), *range(12, len(whole), 97), len(whole) - 1]:
        path.write_bytes(whole[:length])
        with pytest.raises(of.FormatError, match="nét"):
            of.load(path)


def loads(path):
    try:
        net = of.load(path)
        str(net), net.to_dot()
    except of.Error:
        return False
    return True


def test_damaged_bytes_give_only_our_errors(path):
    rng, whole, loaded = random.Random(0), VERSION_1.read_bytes(), 0
    for _ in range(500):
        damaged = bytearray(whole)
        damaged[rng.randrange(len(whole))] = rng.choice([rng.randrange(256), *b'019"[,-'])
        path.write_bytes(damaged)
        loaded += loads(path)
    assert 0 < loaded < 500


JUNK = [
    None,
    True,
    -1,
    0,
    2**31,
    2**70,
    1.5,
    math.nan,
    "",
    "x",
    "N*",
    "N//0",
    "nan",
    "op",
    [],
    [[]],
    {},
    [1] * 40,
    ["N"],
]


def slots(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from slots(value[key])


@pytest.mark.parametrize("count", [300, pytest.param(10_000, marks=pytest.mark.slow)])
def test_a_fuzzed_graph_gives_only_our_errors(path, count):
    training_net().save(path)
    rng, files, loaded = random.Random(0), [parts_of(path), parts_of(VERSION_1)], 0
    for _ in range(count):
        header, tensors = rng.choice(files)
        places = list(slots(graph := json.loads(header["opframe.graph"])))
        (container, key), (other, other_key) = rng.sample(places, 2)
        if rng.random() < 0.15:
            del container[key]
        else:
            container[key] = copy.deepcopy(rng.choice([rng.choice(JUNK), other[other_key]]))
        safetensors.numpy.save_file(tensors, path, header | {"opframe.graph": json.dumps(graph)})
        loaded += loads(path)
    assert 0 < loaded < count


FEEDS = {"xs": np.ones((3, 2), "float32"), "count": 2}


@pytest.fixture
def damaged(tmp_path):
    """Loads the net after `edit(graph)`."""
    net, path = of.Net(), tmp_path / "net.safetensors"
    xs, count = net.input("xs", ("L", "N")), net.input("count", (), "int64")
    start = ops.ReduceSum(xs, axes=(0,), keepdims=False)
    last, _ = ops.Scan(lambda h, x: (h * 2 + x, h), start, xs)
    grown, _ = ops.Loop(
        lambda _, y: (ops.Concat(y, last, axis=0), None), last, count=count, condition=lambda _: count > 0
    )
    net.output("y", ops.If(count > 1, lambda: -grown, lambda: last))
    net.output("z", ops.Expand(count, shape=(of.as_size(count),)))
    net.save(path)
    header, tensors = parts_of(path)

    def load(edit):
        edit(graph := json.loads(header["opframe.graph"]))
        safetensors.numpy.save_file(tensors, path, header | {"opframe.graph": json.dumps(graph)})
        return of.load(path)

    assert of.compile(load(len))(FEEDS)["y"].tolist() == [-31] * 6
    return load


def attrs_of(graph, op):
    return next(node["attrs"] for node in graph["nodes"] if node.get("type") == op)


def add_a_param(graph):
    *_, unread = (node for node in graph["nodes"] if node["kind"] == "constant")
    attrs_of(graph, "Scan")["body"]["nodes"].append(unread | {"kind": "param", "name": "p", "trainable": False})


def nest(graph):
    branch = attrs_of(graph, "If")["then"]
    for _ in range(DEEPEST_NESTING):
        inner = {"kind": "op", "type": "If", "plugin": False, "attrs": {"then": copy.deepcopy(branch)}}
        branch["nodes"] = [inner]


def repeat_a_name(graph):
    attrs_of(graph, "Scan")["body"]["names"] *= 2
    attrs_of(graph, "Scan")["sizes"] *= 2


@pytest.mark.parametrize(
    "edit, cause",
    [
        (lambda g: attrs_of(g, "Scan").update(body=3), "'names' must be a list"),
        (lambda g: attrs_of(g, "Scan").pop("body"), "body"),
        (lambda g: attrs_of(g, "Scan").update(states=9), "its body takes 3 tensors"),
        (lambda g: attrs_of(g, "Scan").update(sizes=[]), "a value for each of the sizes"),
        (lambda g: attrs_of(g, "Scan")["body"].update(names=[1]), "not text"),
        (lambda g: attrs_of(g, "Scan")["body"].update(outputs={}), "each state"),
        (add_a_param, "params of its"),
        (lambda g: attrs_of(g, "Loop").update(decided=[]), "more names"),
        (lambda g: attrs_of(g, "If").update(decided=["L"]), "a new name"),
        (lambda g: attrs_of(g, "If").update(decided=[4]), "a name for each size that it decides"),
        (lambda g: attrs_of(g, "If")["otherwise"]["nodes"][0].update(shape=["Q"]), "value to the size Q"),
        (lambda g: attrs_of(g, "Scan")["body"]["nodes"][-1].update(type=""), "lacks: ''"),
        (lambda g: attrs_of(g, "If")["decided"].append("spare"), "spare to spare"),
        (lambda g: attrs_of(g, "Loop").update(decided=["Q", "Q"]), "a new name"),
        (lambda g: g.update(gradients={"xs": "count"}), "cannot be the gradient of a param"),
        (repeat_a_name, "two values"),
        (nest, "nested past"),
    ],
)
def test_a_damaged_body_is_refused_with_its_cause(damaged, edit, cause):
    with pytest.raises(of.FormatError, match=cause):
        damaged(edit)


def test_a_body_that_is_given_a_wrong_size_does_not_run(damaged):
    net = damaged(lambda graph: attrs_of(graph, "Scan").update(sizes=["L"]))
    with pytest.raises(of.ShapeError, match=r"Scan's body takes the shapes \(\(3,\)"):
        of.compile(net)(FEEDS)


@pytest.mark.parametrize("count", [300, pytest.param(3000, marks=pytest.mark.slow)])
def test_fuzzed_control_flow_gives_only_our_errors(damaged, count):
    rng, ran = random.Random(0), 0

    def edit(graph):
        places = [slot for op in ("Scan", "Loop", "If") for slot in slots(attrs_of(graph, op))]
        (container, key), (other, other_key) = rng.sample(places, 2)
        if rng.random() < 0.15:
            del container[key]
        else:
            container[key] = copy.deepcopy(rng.choice([rng.choice(JUNK), other[other_key]]))

    for _ in range(count):
        try:
            net = damaged(edit)
        except of.FormatError:
            continue
        assert "Scan" in str(net) and "Scan" in net.to_dot()
        with contextlib.suppress(of.Error):
            ran += bool(of.compile(net)(FEEDS))
    assert 0 < ran < count


def test_metadata_is_json(path):
    net = of.Net()
    net.metadata.update(loss=np.float32(0.5), shape=(1, 2), mean=np.zeros(2))
    net.save(path)
    for wrong, cause in [({0: "cat"}, "must be strings"), ({1}, "is a set"), (net.metadata, "holds itself")]:
        net.metadata["labels"] = wrong
        with pytest.raises(of.FormatError, match=cause):
            net.save(path)
    assert of.load(path).metadata == {"loss": 0.5, "shape": [1, 2], "mean": [0, 0]}


@pytest.mark.parametrize("on_overflow", ["SIG_IGN", "SIG_DFL"], ids=["full disk", "killed"])
def test_a_save_that_stops_midway_leaves_the_old_file(path, on_overflow):
    path.write_bytes(VERSION_1.read_bytes())
    code = f"""
import resource, signal, sys, numpy as np, opframe as of, opframe.graph.saving
net = of.Net()
net.param("w", np.ones(1 << 20))
signal.signal(signal.SIGXFSZ, signal.{on_overflow})
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
net.save(sys.argv[1])
"""
    done = subprocess.run([sys.executable, "-c", code, path], capture_output=True, text=True)
    assert path.read_bytes() == VERSION_1.read_bytes()
    if on_overflow == "SIG_DFL":
        assert done.returncode == -signal.SIGXFSZ
    else:
        assert "FormatError: cannot save" in done.stderr and list(path.parent.iterdir()) == [path]


def test_permissions_and_links(path):
    (plain := path.with_name("plain")).touch()
    of.Net().save(path)
    assert path.stat().st_mode == plain.stat().st_mode
    path.chmod(0o640)
    (link := path.with_name("latest.safetensors")).symlink_to(path)
    of.Net("second").save(link)
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o640 and of.load(path).name == "second"


def test_a_place_that_cannot_be_written_is_named(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    for target, cause in [(tmp_path, "not a file"), (pipe, "not a file"), (tmp_path / "no/net", "No such file")]:
        with pytest.raises(of.FormatError, match=cause):
            of.Net().save(target)


def test_loading_does_not_copy_the_weights_again(path):
    net = of.Net()
    net.param("w", np.ones(1 << 20))
    round_trip(net, path)
    tracemalloc.start()
    of.load(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.2 * net.params["w"].nbytes


@pytest.mark.slow
def test_a_hundred_thousand_ops(path):
    net = of.Net()
    x = net.input("x", ("N", 4))
    for _ in range(100_000):
        x = x + 1
    assert len(str(round_trip(net, path)).splitlines()) > 100_000
