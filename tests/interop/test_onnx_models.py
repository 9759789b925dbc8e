"""Whole models against ONNX Runtime and PyTorch."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import opframe as of
from benchmarks import models

EXAMPLES = Path(__file__).parents[2] / "examples"
EXPORTERS = pytest.mark.parametrize("dynamo", [False, True], ids=["torchscript", "dynamo"])
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def from_hub(repository, file):
    from huggingface_hub import errors, hf_hub_download

    try:
        return hf_hub_download(repository, file)
    except (OSError, errors.HfHubHTTPError) as error:
        pytest.skip(f"{repository} cannot be had from the Hugging Face Hub: {type(error).__name__}")


def assert_close(result, expected):
    np.testing.assert_allclose(result, expected, 0, 1e-4 * abs(expected).max(), strict=True)


def python(*arguments, cwd=None):
    return subprocess.run([sys.executable, *arguments], cwd=cwd, capture_output=True, text=True, check=True).stdout


def test_a_light_model_has_weights_that_can_be_replaced():
    ones = np.ones((64, 3, 3, 3), "float32")
    net = of.load(models.light_file("squeezenet"), params={"conv1_w_0": ones})
    assert list(net.inputs) == ["data_0"] and net.outputs["softmaxout_1"].shape == (1, 1000, 1, 1)
    assert len(net.params) == 52 and np.array_equal(net.params["conv1_w_0"], ones)
    assert np.all(net.params["conv10_b_0"] == np.float32(0.02))
    net.params["conv10_b_0"] = np.arange(1000)
    assert net.params["conv10_b_0"][-1] == 999


def test_loading_imports_no_numba():
    script = "import sys, opframe as of; of.load(sys.argv[1]).infer_shapes(); print('numba' in sys.modules)"
    assert python("-c", script, models.light_file("shufflenet")).strip() == "False"


@pytest.mark.slow
@pytest.mark.parametrize("name", [*models.ZOO, "mobilenet_v2"])
def test_models_match_onnx_runtime(name):
    batch = 2 if name in ("shufflenet", "squeezenet", "inception_v1") else 1
    path = models.model_file(name, batch)
    feeds = models.random_feeds(path, batch)
    (expected,) = onnxruntime.InferenceSession(path).run(None, feeds)
    (result,) = of.compile(of.load(path))(feeds).values()
    assert_close(result, expected)
    assert 1e-4 < expected.std() < 100 and np.sort(expected.ravel())[-5] > 1e-4  # neither flat nor saturated


@pytest.mark.slow
@pytest.mark.skipif(not os.path.exists("/proc/self/status"), reason="it reads Linux's record of peak memory")
def test_loading_takes_about_twice_the_weights():
    path = models.model_file("resnet50")
    script = """
import re, sys, opframe as of, opframe.interop.onnx
peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
before = peak()
net = of.load(sys.argv[1])
print(peak() - before)"""
    assert int(python("-c", script, path)) < 2.3 * path.stat().st_size


@pytest.mark.slow
def test_minilm_at_any_batch_and_length():
    path = from_hub("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    net, oracle = of.load(path), onnxruntime.InferenceSession(path)
    assert net.inputs["input_ids"].shape == (of.Size("batch_size"), of.Size("sequence_length"))
    assert net.infer_shapes({"input_ids": (5, 9)})["last_hidden_state"].shape == (5, 9, 384)
    run = of.compile(net)
    for batch, length in [(1, 1), (3, 17), (1, 128)]:
        feeds = models.random_feeds(path, batch, length)
        feeds["attention_mask"][-1, length // 2 + 1 :] = 0
        assert_close(run(feeds)["last_hidden_state"], oracle.run(None, feeds)[0])


@pytest.mark.slow
def test_minilm_in_float16(tmp_path):
    from onnxruntime.transformers.float16 import convert_float_to_float16

    path = from_hub("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    onnx.save(convert_float_to_float16(onnx.load(path)), tmp_path / "half.onnx")
    net, feeds = of.load(tmp_path / "half.onnx"), models.random_feeds(path, 2, 17)
    feeds["attention_mask"][-1, 9:] = 0
    result = of.compile(net)(feeds)["last_hidden_state"]
    assert {value.dtype.name for value in net.params.values()} == {"float16"} == {result.dtype.name}
    np.testing.assert_allclose(result, onnxruntime.InferenceSession(path).run(None, feeds)[0], atol=0.02)


@pytest.mark.slow
def test_minilm_fine_tunes():
    path = from_hub("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    net = of.load(path)
    hidden = net.outputs["last_hidden_state"]
    of.optim.sgd(net.output("loss", of.ops.ReduceMean(hidden * hidden, keepdims=False)), lr=0.01)
    before, step, feeds = dict(net.params), of.compile(net), models.random_feeds(path, 2, 5)
    losses = [step(feeds)["loss"] for _ in range(3)]
    assert losses[0] > losses[1] > losses[2]
    unchanged = [name for name, value in before.items() if np.array_equal(value, net.params[name])]
    assert all(name.endswith("key.bias") for name in unchanged)  # Softmax cancels that one


@pytest.mark.slow
@EXPORTERS
def test_the_trained_resnet18(tmp_path, dynamo):
    from sklearn.datasets import load_sample_image

    from examples import resnet18

    from_hub(resnet18.WEIGHTS, "model.safetensors")
    path = resnet18.export(resnet18.trained(), tmp_path / "resnet18.onnx", dynamo=dynamo)
    feeds = {"image": np.stack([resnet18.prepared(load_sample_image(name)) for name in ("china.jpg", "flower.jpg")])}
    net = of.load(path)
    assert net.outputs["logits"].shape == (of.Size("N"), 1000)
    assert_close(of.compile(net)(feeds)["logits"], onnxruntime.InferenceSession(path).run(None, feeds)[0])


@pytest.mark.slow
@EXPORTERS
def test_pytorchs_layers_and_their_gradients_at_dynamic_sizes(tmp_path, dynamo):
    import torch
    from torch import nn
    from torch.nn import functional

    class Layers(nn.Module):
        def __init__(self):
            super().__init__()
            self.first = nn.Sequential(
                nn.Conv2d(3, 8, 3, padding=1, padding_mode="reflect"), nn.BatchNorm2d(8), nn.SiLU()
            )
            self.up = nn.Sequential(
                nn.ConvTranspose2d(8, 8, 2, 2), nn.InstanceNorm2d(8, affine=True), nn.PixelShuffle(2)
            )
            self.group, self.layer, self.linear = nn.GroupNorm(2, 8), nn.LayerNorm(10), nn.Linear(10, 6)

        def forward(self, x):
            x = self.group(self.first(x))
            x = torch.cat([x, functional.interpolate(self.up(x), size=x.shape[2:], mode="bilinear")], 1)
            x = functional.interpolate(x, scale_factor=2)[:, :, 1:, ::2]
            x = functional.interpolate(x, size=(x.shape[2] // 2, x.shape[3] * 2), mode="bicubic", align_corners=True)
            q, k, v = functional.gelu(self.linear(self.layer(x.flatten(2).transpose(1, 2)))).chunk(3, -1)
            mixed = functional.scaled_dot_product_attention(q[:, None], k[:, None], v[:, None])[:, 0]
            return mixed + v[:1].expand(x.shape[0], -1, -1).clamp(-0.25, 0.5)

    torch.manual_seed(0)
    model, sizes, path = Layers().eval(), {0: "N", 2: "H", 3: "W"}, tmp_path / "layers.onnx"
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.5)
    dynamic = {"dynamic_shapes": [sizes], "verbose": False} if dynamo else {"dynamic_axes": {"x": sizes}}
    torch.onnx.export(
        model, (torch.zeros(2, 3, 6, 8),), path, input_names=["x"], output_names=["y"], dynamo=dynamo, **dynamic
    )
    net = of.load(path)
    y, wanted = net.outputs["y"], ["x", "up.0.weight", "layer.weight"]
    for name, gradient in zip(wanted, of.grad(y, [net.blobs[name] for name in wanted], seed=y)):
        net.output(f"d{name}", gradient)
    x = torch.randn(3, 3, 5, 7, requires_grad=True)
    results, expected = of.compile(net)({"x": x.detach().numpy()}), model(x)
    assert_close(results["y"], expected.detach().numpy())
    tensors = dict(model.named_parameters(), x=x)
    for name, gradient in zip(wanted, torch.autograd.grad(expected, [tensors[name] for name in wanted], expected)):
        assert_close(results[f"d{name}"], gradient.numpy())


@pytest.mark.slow
def test_minilm_in_dynamic_int8():
    path = from_hub("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")
    run, session, errors = of.compile(of.load(path)), onnxruntime.InferenceSession(path), []
    for ids in np.random.default_rng(0).integers(1000, 30000, (15, 1, 6)):
        feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        (expected,) = session.run(None, feeds)
        errors.append(np.linalg.norm(run(feeds)["last_hidden_state"] - expected) / np.linalg.norm(expected))
    # An activation sometimes rounds the other way, which changes the rounding of all that follows it.
    assert np.median(errors) < 1e-5
    assert len(re.findall("^Attention", str(run), re.MULTILINE)) == 6


@pytest.mark.slow
def test_the_examples(tmp_path):
    from_hub("timm/resnet18.a1_in1k", "model.safetensors")
    from_hub("microsoft/resnet-50", "config.json")
    assert re.search(r"china.jpg\n.*bell cote.*\n.*palace", python(EXAMPLES / "classify_photo.py", cwd=tmp_path))
    assert float(re.findall(r"accuracy ([\d.]+)%", python(EXAMPLES / "fine_tune.py", cwd=tmp_path))[-1]) > 90
