"""The distinct convolutions of well-known nets on 224 x 224 images, derived from their architectures."""

from collections.abc import Iterator
from typing import NamedTuple

import opframe as of


class _Layer(NamedTuple):
    in_channels: int
    out_channels: int
    side: int
    kernel: int = 1
    stride: int = 1
    group: int = 1


def _resnet50() -> Iterator[_Layer]:
    yield _Layer(3, 64, 224, kernel=7, stride=2)
    channels, side = 64, 56
    for width, first_stride in ((64, 1), (128, 2), (256, 2), (512, 2)):
        yield _Layer(channels, 4 * width, side, stride=first_stride)  # the shortcut
        for stride in (first_stride, 1):  # later blocks repeat the second
            yield _Layer(channels, width, side)
            yield _Layer(width, width, side, kernel=3, stride=stride)
            channels, side = 4 * width, side // stride
            yield _Layer(width, channels, side)


def _mobilenet_v2() -> Iterator[_Layer]:
    yield _Layer(3, 32, 224, kernel=3, stride=2)
    channels, side = 32, 112
    # Expansion, output channels, blocks, and the stride of the first block.
    stages = ((1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1))
    for expansion, out_channels, blocks, first_stride in stages:
        for stride in [first_stride] + [1] * (blocks - 1):
            hidden = expansion * channels
            if expansion > 1:
                yield _Layer(channels, hidden, side)
            yield _Layer(hidden, hidden, side, kernel=3, stride=stride, group=hidden)
            channels, side = out_channels, side // stride
            yield _Layer(hidden, channels, side)
    yield _Layer(channels, 1280, side)


def _shufflenet() -> Iterator[_Layer]:
    """Version 1 with four groups, as in Caffe2's zoo: a unit is as wide inside as its branch's output."""
    yield _Layer(3, 24, 224, kernel=3, stride=2)
    channels, side = 24, 56
    for out_channels in (136, 272, 544):
        # The first unit's branch is concatenated with its pooled input; the others' are added to it.
        for stride, width in ((2, out_channels - channels), (1, out_channels)):
            yield _Layer(channels, width, side, group=4)
            yield _Layer(width, width, side, kernel=3, stride=stride, group=width)
            channels, side = out_channels, side // stride
            yield _Layer(width, width, side, group=4)


def _resnext50() -> Iterator[_Layer]:
    """The grouped layers of the 32 x 4d net. The others are like ResNet-50's."""
    side = 56
    for width, first_stride in ((128, 1), (256, 2), (512, 2), (1024, 2)):
        for stride in (first_stride, 1):
            yield _Layer(width, width, side, kernel=3, stride=stride, group=32)
            side //= stride


def _regnet() -> Iterator[_Layer]:
    """The grouped layers of RegNetY-400MF, whose groups have 8 channels."""
    side = 112
    for width, blocks in ((48, 1), (104, 3), (208, 6), (440, 6)):
        for stride in [2] + [1] * (blocks - 1):
            yield _Layer(width, width, side, kernel=3, stride=stride, group=width // 8)
            side //= stride


_ARCHITECTURES = {
    "resnet50": _resnet50,
    "mobilenet_v2": _mobilenet_v2,
    "shufflenet": _shufflenet,
    "resnext50": _resnext50,
    "regnet": _regnet,
}
NETS = tuple(_ARCHITECTURES)


def layers(net: str, batch: int) -> list[of.ConvGeometry]:
    """The distinct layers of one of `NETS`, in order. Each is padded by half its kernel."""
    return [
        of.ConvGeometry(
            batch,
            layer.in_channels,
            layer.out_channels,
            (layer.side, layer.side),
            (layer.kernel, layer.kernel),
            stride=layer.stride,
            pad=layer.kernel // 2,
            group=layer.group,
        )
        for layer in dict.fromkeys(_ARCHITECTURES[net]())
    ]
