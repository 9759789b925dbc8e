"""Give the trained ResNet-18 a new head, and fine-tune all of it on scikit-learn's handwritten digits.

python examples/fine_tune.py
"""

import numpy as np
import resnet18
from sklearn.datasets import load_digits

import opframe as of
from opframe import ops

SIZE, BATCH, EPOCHS = 32, 32, 3

digits, rng = load_digits(), np.random.default_rng(0)
grey = ops.Resize((digits.images[:, None] / 8 - 1).astype("float32"), sizes=(SIZE, SIZE), mode="linear")
images, labels = np.repeat(grey, 3, axis=1), digits.target
held_out, training = np.split(rng.permutation(len(images)), [len(images) - 45 * BATCH])

imagenet = of.load(resnet18.onnx_file(), inputs={"image": ("N", 3, SIZE, SIZE)})
features = imagenet.ops[-1].inputs[0].name  # what the old head reads
net = imagenet.extract([features])

weight, bias = net.param("head.weight", np.zeros((10, 512), "float32")), net.param("head.bias", np.zeros(10, "float32"))
logits = ops.FC(net.outputs[features], weight, bias, name="digit_logits")
_, loss = ops.SoftmaxWithLoss(logits, net.input("label", ("N",), "int64"))
net.output("loss", loss)
of.optim.adam(loss, lr=1e-3, params=[weight, bias])
of.optim.adam(loss, lr=2e-5)  # the trained layers, which have no update yet, move slowly

step, predict = of.compile(net), of.compile(net.for_inference([logits]))
for epoch in range(1, EPOCHS + 1):
    batches = rng.permutation(training).reshape(-1, BATCH)
    losses = [step({"image": images[batch], "label": labels[batch]})["loss"] for batch in batches]
    guesses = predict({"image": images[held_out]})["digit_logits"].argmax(1)
    print(f"epoch {epoch}: loss {np.mean(losses):.3f}, held-out accuracy {np.mean(guesses == labels[held_out]):.1%}")
