"""What the tests of the convolution planners share. PyTorch is their oracle."""

import numpy as np
import pytest
from launching import channels_last, launch
from products import assert_close, randoms

torch = pytest.importorskip("torch")


def operands(window, batch, channels, filters, group=1, dtype="float32"):
    """X, W, b and dY. The counts are those of one group."""
    shapes = (batch, *window.size, group * channels), (group * filters, *window.kernel, channels)
    return randoms(*shapes, (group * filters,), (batch, *window.output, group * filters), dtype=dtype)


def from_torch(window, x, w, b, dy, group=1):
    x, w, dy = (torch.tensor(np.moveaxis(a, -1, 1), dtype=torch.float64, requires_grad=True) for a in (x, w, dy))
    padded = torch.nn.functional.pad(x, [p for pair in zip(window.pad_begin[::-1], window.pad_end[::-1]) for p in pair])
    convolve = getattr(torch, f"conv{len(window.size)}d")
    y = convolve(padded, w, torch.tensor(b).double(), window.stride, 0, window.dilation, group)
    return [channels_last(result.detach()) for result in (y, *torch.autograd.grad(y, (x, w), dy))]


def all_three(planners, window, x, w, b, dy, group=1, constant=False, threads=2):
    options = {"window": window, "group": group, "threads": threads}
    return (
        launch(planners[0], [x, w, b], [dy.shape], constant=constant, **options),
        launch(planners[1], [dy, w], [x.shape], constant=constant, **options),
        launch(planners[2], [dy, x], [w.shape], **options),
    )


def compare(planners, window, batch, channels, filters, group=1, dtype="float32", constant=False):
    arrays = operands(window, batch, channels, filters, group, dtype)
    results = all_three(planners, window, *arrays, group, constant)
    for planner, actual, expected in zip(planners, results, from_torch(window, *arrays, group)):
        assert_close(actual, expected, (planner.__name__, window, batch, channels, filters, group, constant))
