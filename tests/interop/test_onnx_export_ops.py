"""Every built-in op and its gradient, exported and run in ONNX Runtime on the battery's cases, against NumPy."""

import itertools

import numpy as np
import pytest
from declaring import declared
from loops.comparing import backward, interpreted
from loops.random_rules import SCHEMA, random_inputs, random_rule

import opframe as of
from opframe.battery.generation import generate
from opframe.battery.oracle import Oracle
from opframe.battery.trial import NotApplicable, Trial, Undefined
from opframe.graph.state import Stored
from opframe.runtime.reference import run_reference
from opframe.schema import catalog
from opframe.schema.declaration import as_tuple
from opframe.schema.inference import infer
from opframe.schema.tensor import BFLOAT16, TensorType, is_float

onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")

from opframe.interop.onnx.exporting.writing import Export  # noqa: E402

BUILT_IN = [name for name in catalog.schemas if name in catalog.built_in]
MOST_WORK = 3000


def in_onnx_runtime(net, feeds):
    model = Export(net).model()
    onnx.checker.check_model(model, full_check=True)
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def by_references(net, feeds):
    """The outputs of a net of fixed sizes, with no kernel."""
    values = {net.inputs[name]: value for name, value in feeds.items()}
    values |= {blob: blob._held.on_host() for blob in net.blobs.values() if isinstance(blob._held, Stored)}
    for op in net.ops:
        arrays = [None if blob is None else values[blob] for blob in op.inputs]
        typed = infer(op._schema, [None if x is None else TensorType(x.shape, x.dtype) for x in arrays], op.attrs)
        values.update(zip(op.outputs, run_reference(op._schema, typed, arrays)))
    return [values[blob] for blob in net.outputs.values()]


def passable(x):
    """ONNX Runtime's Python interface lacks bfloat16."""
    if x.dtype != BFLOAT16:
        return x
    return x.astype(np.float32) if isinstance(x, np.ndarray) else of.ops.Cast(x, to="float32")


def net_of(schema, attrs, arrays, is_symbolic):
    """With symbolic sizes, axes of one length share a name."""
    net, blobs, feeds = of.Net(), [], {}
    for position, x in enumerate(arrays):
        if x is not None:
            feeds[name := f"x{position}"] = passable(x)
            blob = net.input(name, [f"n{n}" if is_symbolic and n > 1 else n for n in x.shape], feeds[name].dtype)
        blobs.append(None if x is None else blob if blob.dtype == x.dtype else of.ops.Cast(blob, to=x.dtype))
    return net, feeds, as_tuple(net._add(schema.key, blobs, **attrs))


def assert_agree(oracle, results, what):
    for position, (result, expected) in enumerate(zip(results, oracle.expected, strict=True)):
        assert result.dtype == passable(expected).dtype, what
        assert (difference := oracle.difference(position, result.astype(expected.dtype))) is None, (
            f"{what}: {difference}"
        )


def check_forward(schema, case, oracle, is_symbolic):
    try:
        net, feeds, outputs = net_of(schema, case.attrs, oracle.inputs, is_symbolic)
    except of.ShapeError:
        assert is_symbolic  # some sizes must be numbers
        return
    for position, blob in enumerate(outputs):
        net.output(f"y{position}", passable(blob))
    try:
        results = in_onnx_runtime(net, feeds)
    except of.FormatError as error:
        assert is_symbolic and schema.name.startswith("Resize") and "fixed shapes" in str(error)
        return
    assert_agree(oracle, results, f"{case.describe(schema)}, symbolic: {is_symbolic}")


def check_gradient(schema, case, oracle):
    net, feeds, outputs = net_of(schema, case.attrs, oracle.inputs, is_symbolic=False)
    sources = [blob for blob in net.inputs.values() if is_float(blob.dtype)]
    if not sources or not is_float(outputs[0].dtype) or schema.decides:
        return
    feeds["seed"] = np.asarray(np.random.default_rng(0).standard_normal(outputs[0].shape), outputs[0].dtype)
    try:
        gradients = of.grad(outputs[0], sources, net.input("seed", outputs[0].shape, outputs[0].dtype))
    except of.GradientError:
        return
    for position, gradient in enumerate(gradients):
        net.output(f"d{position}", gradient)
    expected = Oracle(lambda arrays: by_references(net, dict(zip(feeds, arrays))), list(feeds.values()))
    assert_agree(expected, in_onnx_runtime(net, feeds), f"the gradient of {case.describe(schema)}")


def check_cases(name, numbers, seed=0):
    schema, checked = catalog.get(name), 0
    for number, case in itertools.islice(enumerate(generate(schema, seed, MOST_WORK)), numbers.start, numbers.stop):
        if any(item and item[0].startswith("complex") for item in case.inputs):  # ONNX Runtime has none
            continue
        try:
            oracle = Trial(schema, case._replace(data="normal") if case.data == "special" else case, "cpu").oracle
        except (Undefined, NotApplicable):
            continue
        check_forward(schema, case, oracle, is_symbolic=False)
        check_forward(schema, case, oracle, is_symbolic=True)
        if number % 3 != 2 and all(x is None or x.dtype.itemsize > 2 for x in (*oracle.inputs, *oracle.expected)):
            check_gradient(schema, case, oracle)
        checked += 1
    assert checked


@pytest.mark.parametrize("name", BUILT_IN)
def test_sample(name):
    check_cases(name, range(3))


@pytest.mark.slow
@pytest.mark.parametrize("name", BUILT_IN)
def test_more_cases(name):
    check_cases(name, range(3, 15))


@pytest.mark.parametrize("seed", [*range(6), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(6, 30))])
def test_a_random_rule_and_its_gradient(seed):
    rng = np.random.default_rng(seed)
    attrs = {"seed": seed, "order": ("NCHW", "NHWC")[seed % 2]}
    sizes = tuple(rng.permutation([(2, 1, 0)[seed % 3], 3, 4, 5]).tolist())
    inputs = random_inputs(rng, sizes, np.float64, attrs["order"])
    with declared(SCHEMA):
        of.indexed("RandomRule")(random_rule)
        forward = catalog.get("RandomRule")
        for schema, arrays in ((forward, inputs), backward(forward, inputs, attrs, rng)):
            net, feeds, outputs = net_of(schema, attrs, arrays, is_symbolic=seed % 4 < 2)
            for position, blob in enumerate(outputs):
                net.output(f"y{position}", blob)
            for result, expected in zip(in_onnx_runtime(net, feeds), interpreted(schema, arrays, attrs), strict=True):
                np.testing.assert_allclose(result, expected, 1e-8, 1e-8, strict=True)
