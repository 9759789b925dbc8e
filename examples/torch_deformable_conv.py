"""A deformable convolution from one indexed rule, trained inside a PyTorch net on slanted digits."""

from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

import opframe as of
from opframe.interop.torch import torch_op

BATCH, STEPS = 64, 300

of.load_ops(Path(__file__).with_suffix(".yaml"))


def neighbours(position):
    """The two whole places around a position, each with its weight."""
    low = np.floor(position)
    return (low.astype("int64"), 1 - (position - low)), (low.astype("int64") + 1, position - low)


@of.indexed("DeformedWindows")
def deformed_windows(X, offsets):
    n, c, y, x, tap = of.indices(*X.shape, 9)
    rows = neighbours(y + tap // 3 - 1 + offsets[n, 2 * tap, y, x])
    columns = neighbours(x + tap % 3 - 1 + offsets[n, 2 * tap + 1, y, x])
    sample = sum(wy * wx * X.padded()[n, c, row, column] for row, wy in rows for column, wx in columns)
    return sample.tensor(n, (c, tap), y, x)


class DeformableConv(nn.Module):
    """A 3 x 3 convolution that predicts where each of its taps should look. It starts as a plain one."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.offsets = nn.Conv2d(inputs, 18, 3, padding=1)
        nn.init.zeros_(self.offsets.weight)
        nn.init.zeros_(self.offsets.bias)
        self.windows = torch_op("DeformedWindows")
        self.mix = nn.Conv2d(9 * inputs, outputs, 1)

    def forward(self, x):
        return self.mix(self.windows(x, self.offsets(x)))


def slanted(images):
    """Each image under its own small random affine map."""
    theta = torch.eye(2, 3) + 0.1 * torch.randn(len(images), 2, 3)
    return F.grid_sample(images, F.affine_grid(theta, images.shape, align_corners=False), align_corners=False)


def main():
    """Gives the accuracy on held-out digits, and that with the learned offsets taken away."""
    torch.manual_seed(0)
    digits = load_digits()
    images, labels = torch.tensor(digits.images[:, None] / 16, dtype=torch.float32), torch.tensor(digits.target)
    train, test = torch.randperm(len(images)).split(1400)
    model = nn.Sequential(
        *(nn.Conv2d(1, 8, 3, padding=1), nn.ReLU()),
        deformable := DeformableConv(8, 16),
        *(nn.ReLU(), nn.MaxPool2d(4), nn.Flatten(), nn.Linear(16 * 2 * 2, 10)),
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    for step in range(1, STEPS + 1):
        rows = train[torch.randint(len(train), (BATCH,))]
        optimizer.zero_grad()
        (loss := F.cross_entropy(model(slanted(images[rows])), labels[rows])).backward()
        optimizer.step()
        if step % 100 == 0:
            print(f"step {step}: loss {loss.item():.3f}")

    with torch.no_grad():
        held_out = slanted(images[test])

        def accuracy():
            return (model(held_out).argmax(1) == labels[test]).float().mean().item()

        learned = accuracy()
        for parameter in deformable.offsets.parameters():
            parameter.zero_()
        rigid = accuracy()
    print(f"Accuracy on held-out digits: {learned:.1%}; with the offsets at 0, {rigid:.1%}")
    return learned, rigid


if __name__ == "__main__":
    raise SystemExit(main()[0] < 0.85)
