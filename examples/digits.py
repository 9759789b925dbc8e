"""Build a small net, look at it, check its gradients, and train it on handwritten digits."""

import numpy as np
from rich.progress import track
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import opframe as of
from opframe import ops

EPOCHS, BATCH = 25, 32
WEIGHTS = {"w1": (16, 9), "w2": (32, 16 * 9), "w3": (10, 32 * 4 * 4)}


def classify(images, w1, w2, w3):
    """With channels last, Im2Col and FC make a convolution."""
    x = ops.Relu(ops.FC(ops.Im2Col(images, kernel=3, pad=1, order="NHWC"), w1))
    x = ops.ChannelShuffle(x, group=4, order="NHWC")
    x = ops.Relu(ops.FC(ops.Im2Col(x, kernel=3, stride=2, pad=1, order="NHWC"), w2))
    return ops.FC(ops.Reshape(x, shape=(0, -1)), w3, name="logits")


def main():
    rng = np.random.default_rng(0)
    digits = load_digits()
    images = (digits.images[..., None] / 16).astype("float32")
    train_x, test_x, train_y, test_y = train_test_split(images, digits.target, test_size=0.2, random_state=0)
    weights = {name: rng.normal(0, (2 / shape[1]) ** 0.5, shape).astype("float32") for name, shape in WEIGHTS.items()}

    net = of.Net("digits")
    logits = classify(net.input("images", ("N", 8, 8, 1)), *(net.param(*item) for item in weights.items()))
    _, loss = ops.SoftmaxWithLoss(logits, net.input("labels", ("N",), "int64"))
    net.output("loss", loss)
    print(net)

    forward = len(net.ops)
    of.optim.sgd(loss, lr=0.03, momentum=0.9)
    print("\nDerived backward and update ops:", ", ".join(op.type for op in net.ops[forward:]))

    def loss_of(x, labels, *params):
        return ops.SoftmaxWithLoss(classify(x, *params), labels)[1]

    print("\nGradient check:", of.gradcheck(loss_of, train_x[:2], train_y[:2], *weights.values()), "\n")

    step = of.compile(net)
    for _ in track(range(EPOCHS), description="Training"):
        for rows in np.array_split(rng.permutation(len(train_x)), len(train_x) // BATCH):
            step({"images": train_x[rows], "labels": train_y[rows]})

    predict = of.compile(net.for_inference(["logits"]))
    accuracy = np.mean(predict({"images": test_x})["logits"].argmax(1) == test_y)
    print(f"Accuracy on {len(test_y)} held-out digits: {accuracy:.1%}")
    return accuracy


if __name__ == "__main__":
    raise SystemExit(0 if main() >= 0.95 else "That is below the 95% which this net should reach.")
