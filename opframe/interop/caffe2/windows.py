"""Converters for the ops that slide a window. Each family has its own rules for which arguments count."""

from collections.abc import Sequence
from typing import TypeAlias

from opframe.errors import FormatError
from opframe.graph.nodes import Blob
from opframe.interop.caffe2.conversion import Operator, converts
from opframe.ops.shorthands import per_channel
from opframe.schema.size import Dim, Size, maximum, minimum
from opframe.schema.window import ATTRIBUTES, per_axis

_Window: TypeAlias = dict[str, tuple[Dim, ...] | str]

_AUTO_PADS = {0: "NOTSET", 1: "VALID", 2: "SAME_UPPER"}  # by legacy_pad
_CAFFE_ROUNDING = 3


def _setting(op: Operator, name: str) -> tuple[int, ...]:
    """Convolutions and pooling read `kernels`, else `kernel`, else `kernel_h` and `kernel_w` if both are there."""
    for spelling in (f"{name}s", name):
        if (value := op.args.get(spelling, ())) != ():
            return value if isinstance(value, tuple) else (value,)
    parts = [f"{name}_{end}" for end in ("tlbr" if name == "pad" else "hw")]
    return tuple(op.args[part] for part in parts) if all(part in op.args for part in parts) else ()


def _per_axis(op: Operator, name: str, rank: int) -> tuple[int, ...]:
    return per_axis(name, ATTRIBUTES[name].convert(_setting(op, name) or ATTRIBUTES[name].default), rank)


def _spatial(op: Operator, blob: Blob) -> Sequence[Dim]:
    return blob.shape[2:] if op.order == "NCHW" else blob.shape[1:-1]


def _window(op: Operator, X: Blob, W: Blob | None = None) -> _Window:
    """Gives the attributes of a convolution by `W`, or of a pooling."""
    attrs: _Window = {name: value for name in ATTRIBUTES if (value := _setting(op, name))}
    attrs["order"] = op.order
    if (legacy := op.args.get("legacy_pad", 0)) in _AUTO_PADS:
        return attrs | {"auto_pad": _AUTO_PADS[legacy]}
    if legacy != _CAFFE_ROUNDING:
        raise FormatError(f"{op.type} does not have legacy_pad = {legacy!r}")
    size = _spatial(op, X)
    stride, dilation, pad = (_per_axis(op, name, len(size)) for name in ("stride", "dilation", "pad"))
    if W is not None and set(dilation) - {1}:
        raise FormatError(f"{op.type} with legacy_pad = 3 cannot be dilated, but dilation = {dilation}")
    kernel = _per_axis(op, "kernel", len(size)) if W is None else _spatial(op, W)
    return attrs | {"pad": (*pad[: len(size)], *map(_caffe_end_pad, size, kernel, stride, pad))}


def _caffe_end_pad(size: Dim, kernel: Dim, stride: int, begin: int) -> Dim:
    """Caffe rounds up and, if it pads, drops a last window that starts in the padding. More padding does the same."""
    end = maximum(minimum(begin + stride, kernel) - 1, begin) if begin else stride - 1
    return end if isinstance(size, Size) else maximum(end - (size + begin + end - kernel) % stride, 0)


@converts("Conv", inputs=range(2, 4))
def _conv(op: Operator, X: Blob, W: Blob, b: Blob | None = None) -> Blob:
    return op.add("Conv", X, W, b, **_window(op, X, W), **op.pick("group"))


@converts("MaxPool", "AveragePool")
def _pool(op: Operator, X: Blob) -> Blob:
    if op.args.get("global_pooling"):
        return op.add(f"Global{op.type}", X, order=op.order)
    return op.add(op.type, X, **_window(op, X), **(op.pick("count_include_pad") if op.type == "AveragePool" else {}))


@converts("ConvTranspose", inputs=range(2, 4))
def _conv_transpose(op: Operator, X: Blob, W: Blob, b: Blob | None = None) -> Blob:
    """Caffe2's op has no dilation, and a `legacy_pad` of 1 or 2 means no padding."""
    rank = len(_spatial(op, X))
    stride, pad = _per_axis(op, "stride", rank), _per_axis(op, "pad", rank)
    if (legacy := op.args.get("legacy_pad", 0)) not in _AUTO_PADS or (legacy and any(pad)):
        raise FormatError(f"ConvTranspose does not have legacy_pad = {legacy!r} with pad = {pad}")
    # `adj` may equal the stride, which `output_padding` may not. That last position comes out of the end
    # padding, or if there is none, it is one that no window reaches.
    adj = per_axis("adj", _setting(op, "adj") or (0,), rank)
    spare = [int(extra == step) for extra, step in zip(adj, stride)]
    ends = [end - one for end, one in zip(pad[rank:], spare)]
    attrs = {"kernel": _setting(op, "kernel") or None, "stride": stride, "order": op.order, **op.pick("group")}
    attrs["pad"] = (*pad[:rank], *(max(end, 0) for end in ends))
    attrs["output_padding"] = [extra - one for extra, one in zip(adj, spare)]
    if -1 not in ends:
        return op.add("ConvTranspose", X, W, b, **attrs)
    unreached = [int(end < 0) for end in ends]
    growth = (0, 0, *unreached) if op.order == "NCHW" else (0, *unreached, 0)
    Y = op.add("Pad", op.add("ConvTranspose", X, W, **attrs), pads=(*[0] * X.ndim, *growth))
    return Y if b is None else op.add("Add", Y, per_channel(b, Y, op.order))


@converts("Im2Col")
@converts("Col2Im", inputs=range(2, 3))
def _columns(op: Operator, *inputs: Blob) -> Blob:
    """These ops take no lists and only one `pad`, and `stride_h` overrides `stride` on its own axis."""
    attrs = op.pick("kernel", "stride", "dilation", "pad")
    for name, default in (("kernel", 0), ("stride", 1), ("dilation", 1)):
        if op.pick(f"{name}_h", f"{name}_w"):
            attrs[name] = [op.args.get(f"{name}_{axis}", op.args.get(name, default)) for axis in "hw"]
    return op.add(op.type, *inputs, order=op.order, **attrs)
