"""The named axes of an op that slides a window.

"n" is the batch. Each spatial axis gives three: the *pixel* of the input, the *window* (the position of the output),
and the *tap* within the window. They are related by `pixel = window * stride + tap * dilation - pad`.
"""

from collections.abc import Hashable, Iterator, Sequence

from opframe.runtime.call import Call

from .indexing import Addressing, Limit, contiguous_strides, divisor
from .launch import ArraySlot


class WindowAxes:
    """The channels may be several axes, such as a group and a channel in it. The keywords give their sizes."""

    def __init__(self, call: Call, batch: int, **channels: int) -> None:
        self.window = window = call.window
        self.channels_first = call.attrs["order"] == "NCHW"
        self.sizes: dict[Hashable, int] = dict([("n", batch), *channels.items()])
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
        """Return the axes of one image, in the call's storage order."""
        return [*channels, *space] if self.channels_first else [*space, *channels]

    def image(self, channels: Sequence[Hashable], space: Sequence[Hashable]) -> list[Hashable]:
        return ["n", *self.inner(channels, space)]

    def plain(self, buffer: ArraySlot, axes: Sequence[Hashable]) -> Addressing:
        return Addressing(buffer, contiguous_strides(self.sizes, axes))

    def spatial_axes(self) -> Iterator[tuple[Hashable, Hashable, Hashable, int, int, int]]:
        """Yield the pixel, window and tap of each spatial axis, and its stride, dilation and padding before."""
        window = self.window
        return zip(self.pixels, self.windows, self.taps, window.stride, window.dilation, window.pad_begin)

    def under_taps(self, buffer: ArraySlot, axes: Sequence[Hashable]) -> Addressing:
        """Describe an array of pixels, to be read at the pixel that a window and a tap give."""
        strides = contiguous_strides(self.sizes, axes)
        if self._is_pointwise():
            return Addressing(
                buffer, strides | {window: strides[pixel] for pixel, window in zip(self.pixels, self.windows)}
            )
        limits = [
            ({window: stride, tap: dilation}, Limit(-pad, self.sizes[pixel], strides.pop(pixel)))
            for pixel, window, tap, stride, dilation, pad in self.spatial_axes()
        ]
        return Addressing(buffer, strides, limits)

    def over_pixels(self, buffer: ArraySlot, axes: Sequence[Hashable]) -> Addressing:
        """Describe an array of windows, to be read at the window, if any, that puts a tap on a pixel."""
        strides = contiguous_strides(self.sizes, axes)
        if self._is_pointwise():
            return Addressing(
                buffer, strides | {pixel: strides[window] for pixel, window in zip(self.pixels, self.windows)}
            )
        limits = [
            ({pixel: 1, tap: -dilation}, Limit(pad, self.sizes[window], strides.pop(window), divisor(stride)))
            for pixel, window, tap, stride, dilation, pad in self.spatial_axes()
        ]
        return Addressing(buffer, strides, limits)

    def _is_pointwise(self) -> bool:
        window = self.window
        return set(window.kernel + window.stride) <= {1} and not any(window.pad_begin + window.pad_end)
