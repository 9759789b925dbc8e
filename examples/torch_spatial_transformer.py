"""A spatial transformer of opframe's ops between two convolutions of a PyTorch net, trained on displaced digits."""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

from opframe.interop.torch import torch_op

SIDE, BATCH, STEPS = 16, 64, 600


class SpatialTransformer(nn.Module):
    """Predicts where to look from the features, and resamples them there."""

    def __init__(self, channels, size):
        super().__init__()
        self.locate = nn.Sequential(
            nn.AvgPool2d(2), nn.Flatten(), nn.Linear(channels * (SIDE // 2) ** 2, 32), nn.ReLU()
        )
        self.theta = nn.Linear(32, 6)
        nn.init.zeros_(self.theta.weight)
        self.theta.bias.data = 0.8 * torch.eye(2, 3).flatten()
        self.grid = torch_op("AffineGrid", size=(BATCH, channels, size, size))
        self.sample = torch_op("GridSample")

    def forward(self, x):
        return self.sample(x, self.grid(self.theta(self.locate(x)).view(-1, 2, 3)))


def displaced_batch(images, labels):
    """Each 8 x 8 digit at a random place on a larger canvas."""
    rows = torch.randint(len(images), (BATCH,))
    canvas = F.pad(images[rows], (0, SIDE - 8, 0, SIDE - 8))
    shifts = torch.randint(SIDE - 7, (BATCH, 2)).tolist()
    return torch.stack([image.roll(shift, (1, 2)) for image, shift in zip(canvas, shifts)]), labels[rows]


def main():
    torch.manual_seed(0)
    digits = load_digits()
    images, labels = torch.tensor(digits.images[:, None] / 16, dtype=torch.float32), torch.tensor(digits.target)
    train, test = torch.randperm(len(images)).split(1400)
    model = nn.Sequential(
        *(nn.Conv2d(1, 4, 3, padding=1), nn.ReLU()),
        transformer := SpatialTransformer(channels=4, size=10),
        *(nn.Conv2d(4, 16, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(16 * 4 * 4, 10)),
    )
    slowly = {"params": transformer.parameters(), "lr": 1e-3}
    optimizer = torch.optim.Adam([slowly, {"params": [*model[0].parameters(), *model[3:].parameters()]}], lr=1e-2)
    for step in range(1, STEPS + 1):
        x, y = displaced_batch(images[train], labels[train])
        optimizer.zero_grad()
        (loss := F.cross_entropy(model(x), y)).backward()
        optimizer.step()
        if step % 100 == 0:
            print(f"step {step}: loss {loss.item():.3f}")

    with torch.no_grad():
        held_out = [displaced_batch(images[test], labels[test]) for _ in range(10)]

        def accuracy():
            return torch.cat([model(x).argmax(1) == y for x, y in held_out]).float().mean().item()

        learned = accuracy()
        transformer.theta.weight.zero_()
        print(f"Accuracy on held-out digits: {learned:.1%}; with the transformer held still, {accuracy():.1%}")
    return learned


if __name__ == "__main__":
    raise SystemExit(main() < 0.8)
