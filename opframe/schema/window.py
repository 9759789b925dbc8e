"""The geometry of a sliding window, shared by convolution, pooling, Im2Col and Col2Im.

A *tap* is one position inside the window, so a 3 x 3 kernel has 9 taps.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from opframe.errors import ShapeError
from opframe.schema.attributes import Attribute, Attrs
from opframe.schema.size import D, Dim, at_least, maximum, minimum
from opframe.schema.tensor import Array, as_dim

LARGEST_WINDOW = 2**31 - 1

ATTRIBUTES = {
    name: Attribute(name, kind, default, minimum=least, maximum=LARGEST_WINDOW, doc=doc)
    for name, kind, default, least, doc in [
        ("kernel", "sizes", None, 1, "The window's size: one value for all axes, or one for each."),
        ("stride", "ints", (1,), 1, "The step between windows: one value for all axes, or one for each."),
        ("dilation", "ints", (1,), 1, "The step inside a window: one value for all axes, or one for each."),
        ("pad", "ints", (0,), 0, "The padding: one value, one for each axis, or all begins and then all ends."),
    ]
}
# ONNX and Caffe2 have other names for these: `strides` for the whole, and `stride_h` or `pad_t` for one value.
PLURALS = {"kernels": "kernel", "kernel_shape": "kernel"} | {f"{n}s": n for n in ("stride", "dilation", "pad")}
BY_AXIS = {name: [f"{name}_{end}" for end in ("tlbr" if name == "pad" else "hw")] for name in ATTRIBUTES}
ALIASES = frozenset(PLURALS).union(*BY_AXIS.values())


def merge_aliases(attrs: Attrs) -> dict[str, object]:
    """Give the attributes under their own names: `kernel_h=3, kernel_w=5` becomes `kernel=(3, 5)`."""
    result = {name: value for name, value in attrs.items() if name not in ALIASES}
    for name, parts in BY_AXIS.items():
        whole = [key for key, value in attrs.items() if PLURALS.get(key, key) == name and value is not None]
        by_axis = [part for part in parts if part in attrs]
        if len(whole) + bool(by_axis) > 1:
            raise ShapeError(f"is given {name} twice: as {' and as '.join(whole + by_axis[:1])}")
        if by_axis and name == "kernel" and len(by_axis) < len(parts):
            raise ShapeError(f"needs both kernel_h and kernel_w, but is given only {by_axis[0]}")
        if by_axis:
            result[name] = tuple(attrs.get(part, 0 if name == "pad" else 1) for part in parts)
        elif whole:
            result[name] = attrs[whole[0]]
    return result


def per_axis(name: str, values: tuple[D, ...], rank: int) -> tuple[D, ...]:
    """Repeat an attribute's values to give one for each spatial axis or, for `pad`, two."""
    wanted = 2 * rank if name == "pad" else rank
    if len(values) not in (1, rank, wanted):
        counts = " or ".join(map(str, sorted({1, rank, wanted})))
        raise ShapeError(f"needs {counts} values in {name} for {rank} spatial axes, but {name} = {values}")
    return values * (wanted // max(len(values), 1))


@dataclass(frozen=True)
class Window:
    """A window's resolved geometry. Each field has one value for each spatial axis.

    `size` is the input's, and `output` is the number of windows. Tap `k` of window `o` reads the input at
    `o * stride + k * dilation - pad_begin`. Sizes may be symbolic in a rule, but are ints in a kernel. With
    `ceil_mode`, the last window may reach past `size + pad_end`.
    """

    size: tuple[Any, ...]
    kernel: tuple[Any, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    pad_begin: tuple[Any, ...]
    pad_end: tuple[Any, ...]
    output: tuple[Any, ...]


def reached_pad_end(w: Window) -> tuple[int, ...]:
    """Give how far past the input the last window reaches, which may be more or less than `pad_end`."""
    axes = zip(w.size, w.kernel, w.stride, w.dilation, w.pad_begin, w.output)
    return tuple(max((count - 1) * step + (k - 1) * gap + 1 - begin - n, 0) for n, k, step, gap, begin, count in axes)


def _auto_pad(attrs: Attrs) -> str:
    auto_pad: str = attrs.get("auto_pad", "NOTSET")
    if auto_pad != "NOTSET" and any(pad := attrs["pad"]):
        raise ShapeError(f"takes pad or auto_pad, but is given both: pad = {pad} and auto_pad = {auto_pad}")
    return auto_pad


def _split_padding(total: Dim, auto_pad: str) -> tuple[Dim, Dim]:
    """Split padding between the two ends. SAME_UPPER puts an odd element at the end, and SAME_LOWER at the begin."""
    begin = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
    return begin, total - begin


def slide(size: Sequence[Dim], attrs: Attrs) -> Window:
    """Work out the windows over an input of this spatial size.

    `attrs` has the four window attributes for each axis, and may have `auto_pad` and `ceil_mode`.
    """
    kernel, stride, dilation, pad = (attrs[name] for name in ATTRIBUTES)
    begins, ends, output = list(pad[: len(size)]), list(pad[len(size) :]), []
    auto_pad = _auto_pad(attrs)
    for axis, (length, step) in enumerate(zip(size, stride)):
        span = (kernel[axis] - 1) * dilation[axis] + 1
        if auto_pad.startswith("SAME"):
            count = (length + step - 1) // step
            begins[axis], ends[axis] = _split_padding(maximum((count - 1) * step + span - length, 0), auto_pad)
        padded = length + begins[axis] + ends[axis]
        rounds_up = attrs.get("ceil_mode") and auto_pad == "NOTSET"
        slack = padded - span + (step - 1 if rounds_up else 0)
        if at_least(slack, 0) is False:
            raise ShapeError(
                f"needs its window to fit, but on spatial axis {axis} a kernel of {kernel[axis]} with dilation "
                f"{dilation[axis]} spans {span}, and the size {length} is {padded} with its padding"
            )
        if rounds_up:  # a window that would start in the end padding is dropped
            output.append(minimum(slack // step, (length + begins[axis] - 1) // step) + 1)
        else:
            output.append(count if auto_pad.startswith("SAME") else slack // step + 1)
    return Window(tuple(size), kernel, stride, dilation, tuple(begins), tuple(ends), tuple(output))


def slide_back(output: Sequence[Dim], attrs: Attrs) -> Window:
    """Work out the geometry of a transposed window op, which is that of the forward op that gives `output`."""
    kernel, stride, dilation, pad = (attrs[name] for name in ATTRIBUTES)
    rank = len(output)
    extra = per_axis("output_padding", attrs.get("output_padding", (0,)), rank)
    if any(e >= max(s, d) for e, s, d in zip(extra, stride, dilation)):
        raise ShapeError(
            f"needs output_padding below stride or dilation, but they are {extra}, {stride} and {dilation}"
        )
    full = [(output[i] - 1) * stride[i] + (kernel[i] - 1) * dilation[i] + 1 + extra[i] for i in range(rank)]
    if (auto_pad := _auto_pad(attrs)).startswith("SAME"):
        size = tuple(count * step for count, step in zip(output, stride))
        begins, ends = zip(*(_split_padding(maximum(whole - kept, 0), auto_pad) for whole, kept in zip(full, size)))
        pad = begins + ends
    else:
        size = tuple(whole - begin - end for whole, begin, end in zip(full, pad, pad[rank:]))
    if any(at_least(length, 1) is False for length in (*size, *output)):
        raise ShapeError(f"needs spatial sizes of 1 or more, but {tuple(output)} with pad = {pad} gives {size}")
    return Window(size, kernel, stride, dilation, pad[:rank], pad[rank:], tuple(output))


@dataclass(frozen=True)
class ConvGeometry:
    """Everything about a convolution but its data, for any number of spatial axes.

    `kernel`, `stride` and `dilation` are an int or one per axis; `pad` may also be all begins, then all ends.
    """

    batch: Any
    in_channels: Any
    out_channels: Any
    size: Any
    kernel: Any
    stride: Any = 1
    dilation: Any = 1
    pad: Any = 0
    group: int = 1
    output_size: tuple[Any, ...] = field(init=False)

    def __post_init__(self) -> None:
        try:
            for name, value in self._checked().items():
                object.__setattr__(self, name, value)
        except ShapeError as error:
            raise ShapeError(f"ConvGeometry {error}") from None

    def _checked(self) -> dict[str, object]:
        counts = ("batch", "in_channels", "out_channels")
        values = {name: Attribute(name, "size", minimum=0).convert(getattr(self, name)) for name in counts}
        values["size"] = Attribute("size", "sizes", minimum=0).convert(self.size)
        values["group"] = group = Attribute("group", "int", minimum=1).convert(self.group)
        for name, attribute in ATTRIBUTES.items():
            values[name] = per_axis(name, attribute.convert(getattr(self, name)), len(values["size"]))
        for name in counts[1:]:
            if isinstance(channels := as_dim(values[name]), int) and channels % group:
                raise ShapeError(f"needs {name} % group == 0, but {name} = {channels} and group = {group}")
        return values | {"output_size": slide(values["size"], values).output}

    @property
    def padded_size(self) -> tuple[Any, ...]:
        return tuple(sum(parts) for parts in zip(self.size, self.pad, self.pad[len(self.size) :]))

    @property
    def flops(self) -> Any:
        """The number of floating-point operations: two for each multiply-add, including those on padding."""
        outputs = self.batch * self.out_channels * math.prod(self.output_size)
        return 2 * outputs * (self.in_channels // self.group) * math.prod(self.kernel)

    def __str__(self) -> str:
        rank = len(self.size)
        axes = "THW"[3 - rank :] if rank <= 3 else list(map(str, range(rank)))

        def labelled(prefix: str, values: Sequence[object]) -> list[str]:
            return [f"{prefix}{axis}:{value}" for axis, value in zip(axes, values)]

        parts = [f"MB:{self.batch}", f"IC:{self.in_channels}", f"OC:{self.out_channels}"]
        parts += [*labelled("I", self.size), f"G:{self.group}", *labelled("K", self.kernel)]
        parts += labelled("S", self.stride) + labelled("D", self.dilation)
        parts += labelled("P", [f"{begin}+{end}" for begin, end in zip(self.pad, self.pad[rank:])])
        return ", ".join(parts)


def average_divisors(window: Window, count_include_pad: bool) -> Array:
    """Give the divisor of each window's mean: the number of its taps that are counted, and at least 1."""
    counts = []
    for axis, size in enumerate(window.size):
        starts = np.arange(window.output[axis]) * window.stride[axis] - window.pad_begin[axis]
        at = starts[:, None] + np.arange(window.kernel[axis]) * window.dilation[axis]
        counted = at < size + window.pad_end[axis] if count_include_pad else (at >= 0) & (at < size)
        counts.append(np.maximum(counted.sum(1), 1))
    return np.asarray(math.prod(np.ix_(*counts)))
