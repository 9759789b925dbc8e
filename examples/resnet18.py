"""ResNet-18 in plain `torch.nn`, with trained weights from the Hugging Face Hub, as an ONNX file.

python examples/resnet18.py resnet18.onnx
"""

import sys
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors.torch import load_file
from torch import nn

WEIGHTS = "timm/resnet18.a1_in1k"


class Block(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs)
        self.downsample = nn.Identity()
        if stride > 1:
            self.downsample = nn.Sequential(nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs))

    def forward(self, x):
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)).relu()


class ResNet18(nn.Module):
    """Its attributes are named as the weights' file names them."""

    def __init__(self):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(Block(inputs, outputs, outputs // inputs), Block(outputs, outputs, 1))
            for inputs, outputs in [(64, 64), (64, 128), (128, 256), (256, 512)]
        )
        self.fc = nn.Linear(512, 1000)

    def forward(self, image):
        x = nn.functional.max_pool2d(self.bn1(self.conv1(image)).relu(), 3, 2, 1)
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(nn.functional.adaptive_avg_pool2d(x, 1).flatten(1))


def trained():
    model = ResNet18()
    model.load_state_dict(load_file(hf_hub_download(WEIGHTS, "model.safetensors")))
    return model.eval()


def export(model, path, batch="N", dynamo=False):
    """Write a model from `image` to `logits`, with either of PyTorch's exporters. A string is a dynamic batch size."""
    dynamic, options = isinstance(batch, str), {"external_data": False, "verbose": False} if dynamo else {}
    if dynamic:
        options |= {"dynamic_shapes": [{0: batch}]} if dynamo else {"dynamic_axes": {"image": {0: batch}}}
    example = torch.zeros(2 if dynamic else batch, 3, 224, 224)
    torch.onnx.export(model, (example,), path, input_names=["image"], output_names=["logits"], dynamo=dynamo, **options)
    return path


def prepared(photo, size=224):
    """The middle square of an RGB photograph, as the weights were trained to see it: float32 `[3, size, size]`."""
    height, width, _ = photo.shape
    side = min(height, width)
    square = photo[(height - side) // 2 :, (width - side) // 2 :][:side, :side]
    pixels = np.asarray(Image.fromarray(square).resize((size, size), Image.Resampling.BICUBIC)) / 255
    return ((pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).transpose(2, 0, 1).astype("float32")


def onnx_file(path="resnet18.onnx"):
    """Export the trained model, unless that has been done."""
    return path if Path(path).exists() else export(trained(), path)


if __name__ == "__main__":
    print(onnx_file(*sys.argv[1:]))
