"""The axes of a window op, by name: "n" is the batch, and each spatial axis has a pixel, a window and a tap."""

from collections.abc import Hashable, Sequence
from typing import Any

from opframe.runtime.call import Call

from .indexing import Access, Limit, divisor, packed
from .launch import Buffer


class Geometry:
    """Channels may be several axes, such as a group and a channel in it; their sizes are the keywords."""

    def __init__(self, call: Call, batch: int, **channels: int) -> None:
        self.window = window = call.window
        self.channels_first = call.attrs["order"] == "NCHW"
        self.sizes: dict[Any, int] = {"n": batch, **channels}
        self.pixels, self.windows, self.taps = (
            self._named("pixel", window.size),
            self._named("window", window.output),
            self._named("tap", window.kernel),
        )

    def _named(self, kind: str, sizes: Sequence[int]) -> list[Hashable]:
        named: dict[Hashable, int] = {(kind, axis): size for axis, size in enumerate(sizes)}
        self.sizes.update(named)
        return list(named)

    def inner(self, channels: Sequence[Hashable], space: Sequence[Hashable]) -> list[Hashable]:
        """In the call's storage order."""
        return [*channels, *space] if self.channels_first else [*space, *channels]

    def image(self, channels: Sequence[Hashable], space: Sequence[Hashable]) -> list[Hashable]:
        return ["n", *self.inner(channels, space)]

    def plain(self, buffer: Buffer, axes: Sequence[Hashable]) -> Access:
        return Access(buffer, packed(self.sizes, axes))

    def spatial_axes(self) -> Any:
        window = self.window
        return zip(self.pixels, self.windows, self.taps, window.stride, window.dilation, window.pad_begin)

    def under_taps(self, buffer: Buffer, axes: Sequence[Hashable]) -> Access:
        """An array over the pixels, reached from a window and a tap."""
        steps = packed(self.sizes, axes)
        if self._is_pointwise():
            return Access(buffer, steps | {window: steps[pixel] for pixel, window in zip(self.pixels, self.windows)})
        limits = [
            ({window: stride, tap: dilation}, Limit(-pad, self.sizes[pixel], steps.pop(pixel)))
            for pixel, window, tap, stride, dilation, pad in self.spatial_axes()
        ]
        return Access(buffer, steps, limits)

    def over_pixels(self, buffer: Buffer, axes: Sequence[Hashable]) -> Access:
        """An array over the windows, reached from a pixel and the tap that is to lie on it."""
        steps = packed(self.sizes, axes)
        if self._is_pointwise():
            return Access(buffer, steps | {pixel: steps[window] for pixel, window in zip(self.pixels, self.windows)})
        limits = [
            ({pixel: 1, tap: -dilation}, Limit(pad, self.sizes[window], steps.pop(window), divisor(stride)))
            for pixel, window, tap, stride, dilation, pad in self.spatial_axes()
        ]
        return Access(buffer, steps, limits)

    def _is_pointwise(self) -> bool:
        window = self.window
        return set(window.kernel + window.stride) <= {1} and not any(window.pad_begin + window.pad_end)
