"""Models as people export and publish them, with dynamic axes, against ONNX Runtime and PyTorch's gradients."""

import subprocess
import sys

import numpy as np
import pytest

import opframe as of
from benchmarks.exported import BUILT, EXPORTERS, PUBLISHED, Absent, Scale, exported, module_of, reference

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::FutureWarning")]

SMALL = Scale(layers=1)
FROM_EVERY_EXPORTER = ("distilbert", "t5", "gpt2", "llama")
EXPORTS = [(name, way) for name in BUILT for way in EXPORTERS if way == "torchscript" or name in FROM_EVERY_EXPORTER]


def assert_matches_onnx_runtime(path, feeds, tolerance):
    run = of.compile(of.load(path))
    for feed in feeds:
        results, expected = run(feed), reference(path, feed)
        assert list(results) == list(expected)
        for name, value in expected.items():
            assert value.size and np.isfinite(value).all()
            np.testing.assert_allclose(results[name], value, 0, tolerance * abs(value).max(), strict=True, err_msg=name)
        assert "NumPy reference" not in str(run)


def has_param(net, value):
    return any(np.array_equal(net.params[name], value) for name in net.params)


@pytest.mark.parametrize(("name", "exporter"), EXPORTS)
def test_an_exported_model_matches_at_two_shapes(name, exporter):
    assert_matches_onnx_runtime(*exported(name, exporter, SMALL), 1e-5)


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_model_matches_at_two_shapes(name):
    try:
        path, feeds = exported(name)
    except Absent as error:
        pytest.skip(f"{name}: {error}")
    assert_matches_onnx_runtime(path, feeds, 1e-3)


# PyTorch cannot run the detector's NonMaxSuppression.
@pytest.mark.parametrize(("name", "exporter"), [case for case in EXPORTS if case[0] != "detector"])
def test_gradients_match_pytorch(name, exporter, rng):
    import torch

    (path, (_, feed)), module = exported(name, exporter, SMALL), module_of(name, SMALL)
    net, tensors = of.load(path), {key: torch.from_numpy(feed[key]) for key in module.axes}
    # Exporters rename the weights that they transpose or merge, and so make two of a tied one.
    sources = {
        key: x
        for key, x in module.named_parameters()
        if key in net.params and x.requires_grad and not (x.ndim == 2 and has_param(net, x.detach().numpy().T))
    }
    sources |= {key: x.requires_grad_() for key, x in tensors.items() if x.is_floating_point()}
    result = module(*tensors.values())[0]
    seed = rng.standard_normal(result.shape, np.float32)
    expected = torch.autograd.grad(result, list(sources.values()), torch.from_numpy(seed), materialize_grads=True)

    y = net.outputs[module.outputs[0]]
    for k, gradient in enumerate(of.grad(y, [net.blobs[key] for key in sources], net.input("seed", y.shape))):
        net.output(f"d{k}", gradient)
    results = of.compile(net)(feed | {"seed": seed})
    largest = max(x.abs().max().item() for x in expected)
    assert len(sources) > 1 and largest > 0
    for k, (key, value) in enumerate(zip(sources, expected)):
        tolerance = 1e-4 * value.abs().max().item() + 1e-6 * largest  # a key's bias has no gradient, but for rounding
        np.testing.assert_allclose(results[f"d{k}"], value.numpy(), 0, tolerance, strict=True, err_msg=key)


def test_the_detector_has_gradients_through_its_selections(rng):
    path, (_, feed) = exported("detector", scale=SMALL)
    net = of.load(path)
    net.output("slope", of.grad(of.ops.ReduceSum(net.outputs["boxes"], keepdims=False), net.inputs["image"]))
    slope = of.compile(net)(feed)["slope"]
    step = 1e-2 * slope / np.linalg.norm(slope)
    up, down = (reference(path, {"image": feed["image"] + x})["boxes"].sum(dtype=float) for x in (step, -step))
    assert (up - down) / 2e-2 == pytest.approx(np.linalg.norm(slope), 1e-2)


@pytest.mark.parametrize("name", ["distilbert", "lstm_tagger"])
def test_gradcheck_passes(name, tmp_path):
    path, (_, feed) = exported(name, scale=SMALL)
    np.savez(tmp_path / "feed.npz", **feed)
    command = [sys.executable, "-m", "opframe", "gradcheck", path, "--input", tmp_path / "feed.npz"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and "match finite differences" in done.stdout, done.stderr
