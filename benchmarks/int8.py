"""Int8 convolutions at batch 1 beside FBGEMM, ONNX Runtime and opframe's own float32, and whole quantized models.

Layers take and give uint8 channels last, with int8 weights that have a scale for each filter and are packed ahead.
Without VNNI both peers saturate on some inputs. So that results can be compared, activations of layers and weights
of models (`reduce_range`) have 7 bits, which leaves the peers on their fastest path. Such weights put opframe on its
own fastest path too, so the layers, whose weights have 8 bits, show the other.
"""

import argparse
import re
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import numpy as np
import onnx
import torch
from harness import machine, print_table
from layers import NETS, layers
from models import model_file
from quantizing import photographs, quantize, session

import opframe as of
from opframe import ops
from opframe.compiler.profiling import best_seconds

THREADS = of.get_num_threads()
MODELS = ("squeezenet", "resnet18", "minilm")
MINILM = "Xenova/all-MiniLM-L6-v2"
PEERS = ("FBGEMM", "ONNX Runtime", "float32")
Run = Callable[[], Any]


def operands(layer: of.ConvGeometry) -> dict[str, Any]:
    """QLinearConv's inputs, in order."""
    rng, filters = np.random.default_rng(0), layer.out_channels
    w = rng.integers(-127, 128, (filters, *layer.kernel, layer.in_channels // layer.group), np.int8)
    return {
        "x": rng.integers(0, 128, (layer.batch, *layer.size, layer.in_channels), np.uint8),
        "x_scale": np.array(0.05, np.float32),
        "x_zero_point": np.array(60, np.uint8),
        "w": w,
        "w_scale": rng.uniform(0.005, 0.01, filters).astype(np.float32),
        "w_zero_point": np.zeros(filters, np.int8),
        "y_scale": np.array(0.025 * w[0].size ** 0.5, np.float32),
        "y_zero_point": np.array(120, np.uint8),
        "b": rng.integers(-5000, 5000, filters, np.int32),
    }


def with_opframe(op: str, layer: of.ConvGeometry, x: Any, params: dict[str, Any]) -> Run:
    net = of.Net(op)
    inputs = [net.input("x", x.shape, x.dtype), *(net.param(name, array) for name, array in params.items())]
    net.output("y", getattr(ops, op)(*inputs, stride=layer.stride, pad=layer.pad, group=layer.group, order="NHWC"))
    run, feeds = of.compile(net), {"x": x}
    return lambda: run(feeds)["y"]


def with_fbgemm(layer: of.ConvGeometry, arrays: dict[str, Any]) -> Run:
    x, w = (torch.from_numpy(arrays[name]).movedim(-1, 1) for name in "xw")
    scales, bias = torch.from_numpy(arrays["w_scale"]), torch.from_numpy(arrays["b"])
    with warnings.catch_warnings(action="ignore"):
        x = torch._make_per_tensor_quantized_tensor(x, float(arrays["x_scale"]), int(arrays["x_zero_point"]))
        w = torch._make_per_channel_quantized_tensor(w, scales.double(), torch.zeros(len(w), dtype=torch.int64), 0)
    assert x.is_contiguous(memory_format=torch.channels_last)
    window = layer.stride, layer.pad[:2], layer.dilation, layer.group
    packed = torch.ops.quantized.conv2d_prepack(w, bias * scales * x.q_scale(), *window)
    convolve, scale, zero_point = torch.ops.quantized.conv2d.new, float(arrays["y_scale"]), int(arrays["y_zero_point"])
    return lambda: convolve(x, packed, scale, zero_point)


def with_onnx_runtime(layer: of.ConvGeometry, arrays: dict[str, Any]) -> Run:
    """Its own channels-last op, so that it pays for no transposes."""
    helper, held = onnx.helper, {**arrays, "w": np.moveaxis(arrays["w"], -1, 1)}
    attrs = {"strides": layer.stride, "pads": layer.pad, "group": layer.group, "channels_last": 1}
    node = helper.make_node("QLinearConv", list(arrays), ["y"], domain="com.microsoft", **attrs)
    feeds = {"x": held.pop("x")}
    x, y = (
        helper.make_tensor_value_info(n, onnx.TensorProto.UINT8, s) for n, s in (("x", feeds["x"].shape), ("y", None))
    )
    graph = helper.make_graph([node], "layer", [x], [y], [onnx.numpy_helper.from_array(a, n) for n, a in held.items()])
    opsets = [helper.make_opsetid("", 13), helper.make_opsetid("com.microsoft", 1)]
    runner = session(helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString(), THREADS)
    return lambda: runner.run(None, feeds)[0]


def measure_layer(layer: of.ConvGeometry, rounds: int) -> dict[str, float]:
    arrays = operands(layer)
    (_, x), *params = arrays.items()
    floats = {name: arrays[name].astype(np.float32) for name in "wb"}
    contenders = {
        "opframe": with_opframe("QLinearConv", layer, x, dict(params)),
        "FBGEMM": with_fbgemm(layer, arrays),
        "float32": with_opframe("Conv", layer, x.astype(np.float32), floats),
        "ONNX Runtime": with_onnx_runtime(layer, arrays),
    }
    ours = contenders["opframe"]().astype(int)
    assert ours.std() > 10, f"the results of {layer} are saturated or too small to tell anything"
    for theirs in (contenders["FBGEMM"]().int_repr().movedim(1, -1).numpy(), contenders["ONNX Runtime"]()):
        assert np.abs(ours - theirs).max() <= 1, f"the results differ on {layer}"
    return best_seconds(contenders, rounds)


def report_layers(net: str, match: str, rounds: int) -> None:
    rows = []
    for layer in layers(net, 1):
        if re.search(match, str(layer)):
            seconds = measure_layer(layer, rounds)
            ours = seconds["opframe"]
            rows.append(
                (str(layer), round(ours * 1e6), round(layer.flops / ours / 1e9), *(seconds[p] / ours for p in PEERS))
            )
    means = [geometric_mean(column) for column in list(zip(*rows))[3:]]
    print(f"\n## Layers of {net}\n")
    print_table(
        ["layer", "opframe µs", "GOP/s", *(f"x {peer}" for peer in PEERS)], [*rows, ("geometric mean", "", "", *means)]
    )


def minilm_files() -> tuple[Any, of.Net, dict[str, Any]]:
    """As it is published, with DynamicQuantizeLinear before each product, at 128 tokens."""
    from huggingface_hub import hf_hub_download

    path, floats = (hf_hub_download(MINILM, f"onnx/{file}.onnx") for file in ("model_quantized", "model"))
    ids = np.random.default_rng(0).integers(1000, 30000, (1, 128))
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    return path, of.load(floats), feeds


def calibrated_files(name: str, folder: str) -> tuple[Any, of.Net, dict[str, Any]]:
    """The quantized file, the net in float32, and feeds for both."""
    floats = of.load(model_file(name))
    feeds = [dict.fromkeys(floats.inputs, photo) for photo in photographs()]
    model = onnx.load(model_file(name))
    if model.graph.node[-1].op_type == "Softmax":  # which would hide errors in all but the top logits
        model.graph.output[0].name = model.graph.node.pop().input[0]
    return quantize(model, Path(folder, f"{name}.onnx"), feeds, reduce_range=True), floats, feeds[0]


def measure_model(name: str, folder: str, rounds: int) -> tuple[Any, ...]:
    path, floats, feeds = minilm_files() if name == "minilm" else calibrated_files(name, folder)
    ours, theirs, unquantized = of.compile(of.load(path)), session(path, THREADS), of.compile(floats)
    contenders: dict[str, Run] = {
        "opframe": lambda: next(iter(ours(feeds).values())),
        "float32": lambda: unquantized(feeds),
        "ONNX Runtime": lambda: theirs.run(None, feeds)[0],
    }
    expected = contenders["ONNX Runtime"]()
    error = np.linalg.norm(contenders["opframe"]() - expected) / np.linalg.norm(expected)
    seconds = best_seconds(contenders, rounds, burst_seconds=0.2)
    ratios = (seconds[peer] / seconds["opframe"] for peer in PEERS[1:])
    return name, seconds["opframe"] * 1e3, *ratios, f"{error:.2%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--net", nargs="*", choices=NETS, default=["resnet50"], help="whose layers are timed")
    parser.add_argument("--model", nargs="*", choices=(*MODELS, "mobilenet_v2"), default=MODELS)
    parser.add_argument("--match", default="", help="only the layers whose label has this regular expression")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    torch.set_num_threads(THREADS)
    torch.backends.quantized.engine = "fbgemm"
    print(machine(THREADS))
    for net in options.net:
        report_layers(net, options.match, options.rounds)
    if options.model:
        with tempfile.TemporaryDirectory() as folder:
            rows = [measure_model(name, folder, options.rounds) for name in options.model]
        print("\n## Models\n")
        print_table(["model", "opframe ms", "x ONNX Runtime int8", "x float32", "logits off by"], rows)


if __name__ == "__main__":
    main()
