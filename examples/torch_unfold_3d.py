"""Unfold and fold for volumes, which PyTorch has only for images."""

import torch
import torch.nn.functional as F

from opframe.interop.torch import torch_op

WINDOW = {"kernel": 3, "stride": 2, "pad": 1}
unfold, fold = torch_op("Im2Col", **WINDOW), torch_op("Col2Im", **WINDOW)


def main():
    torch.manual_seed(0)
    volume = torch.randn(2, 4, 9, 12, 12, requires_grad=True)
    patches = unfold(volume)
    print(f"{tuple(volume.shape)} unfolds into {tuple(patches.shape)}")

    # A convolution is a matrix product with the patches, forward and backward.
    weights = torch.randn(5, 4, 3, 3, 3) / 10
    ours = torch.einsum("mk,nkdhw->nmdhw", weights.flatten(1), patches)
    theirs = F.conv3d(volume, weights, stride=2, padding=1)
    torch.testing.assert_close(ours, theirs)
    seed = torch.randn_like(ours)
    torch.testing.assert_close(torch.autograd.grad(ours, volume, seed), torch.autograd.grad(theirs, volume, seed))
    print("Unfold and a matrix product match conv3d, and so do their gradients")

    # Fold adds up overlaps, so dividing by their number undoes unfold. Its second input gives only a shape.
    overlaps = fold(torch.ones_like(patches), volume)
    torch.testing.assert_close(fold(patches, volume) / overlaps, volume)
    print(f"Fold restores the volume, from up to {overlaps.max():.0f} patches a voxel")


if __name__ == "__main__":
    main()
