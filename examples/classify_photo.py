"""Classify scikit-learn's sample photographs with the trained ResNet-18.

python examples/classify_photo.py
"""

import json
from pathlib import Path

import numpy as np
import resnet18
from huggingface_hub import hf_hub_download
from sklearn.datasets import load_sample_image

import opframe as of
from opframe import ops

net = of.load(resnet18.onnx_file())
net.output("probabilities", ops.Softmax(net.outputs["logits"]))
classify = of.compile(net)

# Any ImageNet model's configuration has the names of the 1000 classes.
classes = json.loads(Path(hf_hub_download("microsoft/resnet-50", "config.json")).read_bytes())["id2label"]

names = ["china.jpg", "flower.jpg"]
images = np.stack([resnet18.prepared(load_sample_image(name)) for name in names])
for name, probabilities in zip(names, classify({"image": images})["probabilities"]):
    print(name)
    for index in np.argsort(-probabilities)[:3]:
        print(f"  {probabilities[index]:4.0%}  {classes[str(index)]}")
