"""Whole models as ONNX files, for tests and benchmarks. Each is made once, in the system's temporary folder.

path = model_file("resnet50", batch=8)
feeds = random_feeds(path, batch=8)
"""

import getpass
import hashlib
import math
import os
import runpy
import tempfile
import warnings
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

ZOO = (
    "bvlc_alexnet",
    "densenet121",
    "inception_v1",
    "inception_v2",
    "resnet50",
    "shufflenet",
    "squeezenet",
    "vgg19",
    "zfnet512",
)
MODELS = (*ZOO, "mobilenet_v2", "resnet18", "minilm")
_RESNET18 = Path(__file__).parents[1] / "examples" / "resnet18.py"


def model_file(name, batch=1):
    """The path of one of `MODELS`. `batch` may be a name such as "N"; MiniLM's batch and length always are.

    `minilm` and `resnet18` have trained weights, from the Hugging Face Hub. The others have seeded random ones.
    """
    if name == "minilm":
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    if name not in MODELS:
        raise ValueError(f"there is no model {name!r}; there are {', '.join(MODELS)}")
    recipe = hashlib.sha256(Path(__file__).read_bytes() + _RESNET18.read_bytes()).hexdigest()[:8]
    path = Path(tempfile.gettempdir(), f"opframe-models-{getpass.getuser()}", f"{name}-{batch}-{recipe}.onnx")
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        for stale in path.parent.glob(f"{name}-{batch}-*.onnx"):
            stale.unlink(missing_ok=True)
        partial = path.with_suffix(f".{os.getpid()}.part")
        if name in ZOO:
            partial.write_bytes(zoo_model(name, batch).SerializeToString())
        else:
            example = runpy.run_path(str(_RESNET18))
            with warnings.catch_warnings(action="ignore"):
                example["export"](example["trained"]() if name == "resnet18" else mobilenet_v2(), str(partial), batch)
        partial.replace(path)
    return path


def random_feeds(path, batch=1, length=128, seed=0):
    """Seeded inputs for a file of `model_file`. `batch` and `length` fill its dynamic sizes."""
    graph, rng, feeds = onnx.load(path).graph, np.random.default_rng(seed), {}
    for value in _data_inputs(graph):
        shape = [size.dim_value or (length if axis else batch) for axis, size in enumerate(_sizes(value))]
        if value.name == "input_ids":
            feeds[value.name] = rng.integers(1000, 30000, shape)
        elif value.type.tensor_type.elem_type == onnx.TensorProto.INT64:
            feeds[value.name] = np.full(shape, value.name == "attention_mask", np.int64)
        else:
            feeds[value.name] = rng.standard_normal(shape, np.float32)
    return feeds


def light_file(name):
    """A zoo model as the `onnx` package ships it: at batch 1, with each weight filled with one value."""
    return Path(onnx.__file__).parent / "backend" / "test" / "data" / "light" / f"light_{name}.onnx"


def _sizes(value):
    return value.type.tensor_type.shape.dim


def _data_inputs(graph):
    weights = {tensor.name for tensor in graph.initializer}
    return [value for value in graph.input if value.name not in weights]


def zoo_model(name, batch=1):
    """A `ModelProto` with random weights that keep the activations near 1 from the first layer to the last."""
    light = onnx.load(light_file(name)).graph
    arrays = {tensor.name: numpy_helper.to_array(tensor) for tensor in light.initializer}
    shapes = {key: array.shape for key, array in arrays.items() if array.dtype.kind == "f"}
    shapes |= {n.output[0]: tuple(arrays[n.input[0]]) for n in light.node if n.op_type == "ConstantOfShape"}
    nodes = [node for node in light.node if node.op_type != "ConstantOfShape"]
    readers = {key: (node, position) for node in nodes for position, key in enumerate(node.input)}
    rng, weights = np.random.default_rng(0), {}
    for key, shape in shapes.items():
        if key in readers:
            low, high = _range_of(key, shape, readers)
            weights[key] = rng.random(shape, np.float32) * np.float32(high - low) + np.float32(low)
    for node in nodes:
        if node.op_type == "Reshape":
            sizes = weights[node.input[1]] = arrays[node.input[1]].copy()
            if node.input[0] not in shapes:
                sizes[0] = batch if isinstance(batch, int) else -1
    inputs = _data_inputs(light)
    for value in (*inputs, *light.output):
        setattr(_sizes(value)[0], "dim_value" if isinstance(batch, int) else "dim_param", batch)
    graph = onnx.helper.make_graph(nodes, name, inputs, light.output)
    model = onnx.helper.make_model(graph, ir_version=7, opset_imports=[onnx.helper.make_opsetid("", 9)])
    for key in list(weights):
        model.graph.initializer.append(numpy_helper.from_array(weights.pop(key), key))
    return model


def _range_of(key, shape, readers):
    """For uniform values, by what reads the weight."""
    node, position = readers[key]
    while node.op_type in ("Unsqueeze", "Reshape"):
        node, position = readers[node.output[0]]
    if node.op_type in ("Conv", "Gemm") and position == 1:
        fan_in = math.prod(shape[1:]) if node.op_type == "Conv" else shape[-1]
        while node.op_type in ("Conv", "Gemm", "BatchNormalization", "Mul", "Add") and node.output[0] in readers:
            node, _ = readers[node.output[0]]
        bound = math.sqrt((6 if node.op_type == "Relu" else 3) / fan_in)  # Relu halves the energy
        return -bound, bound
    if node.op_type == "BatchNormalization" and position == 1 and readers[node.output[0]][0].op_type == "Sum":
        return 0.2, 0.5  # the end of a residual branch
    is_gain = node.op_type == "Mul" or (node.op_type == "BatchNormalization" and position in (1, 4))
    return (0.8, 1.2) if is_gain else (-0.1, 0.1)


def mobilenet_v2():
    """MobileNetV2 at width 1, as a PyTorch module with seeded weights."""
    import torch
    from torch import nn

    def convolution(inputs, outputs, kernel, stride=1, groups=1, clipped=True):
        conv, norm = (
            nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False),
            nn.BatchNorm2d(outputs),
        )
        nn.init.kaiming_uniform_(conv.weight, nonlinearity="relu" if clipped else "linear")
        nn.init.uniform_(norm.bias, -0.1, 0.1)
        return [conv, norm, nn.ReLU6()] if clipped else [conv, norm]

    class Residual(nn.Sequential):
        def forward(self, x):
            return x + super().forward(x)

    stages = [(1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1)]
    with torch.random.fork_rng():
        torch.manual_seed(0)
        layers, width = convolution(3, 32, 3, 2), 32
        for expansion, outputs, repeats, stride in stages:
            for repeat in range(repeats):
                hidden = width * expansion
                block = convolution(width, hidden, 1) if expansion > 1 else []
                block += convolution(hidden, hidden, 3, 1 if repeat else stride, hidden)
                block += convolution(hidden, outputs, 1, clipped=False)
                layers.append(Residual(*block) if repeat else nn.Sequential(*block))
                width = outputs
        head = [*convolution(width, 1280, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(1280, 1000)]
    return nn.Sequential(*layers, *head).eval()
