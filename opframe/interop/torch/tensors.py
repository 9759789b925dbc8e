"""Torch tensors as opframe types, and symbolic sizes in both directions."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from opframe.errors import DeviceError, ShapeError
from opframe.schema.size import Dim, Size, symbol
from opframe.schema.tensor import BFLOAT16, DTYPES, Array, TensorType

CPU = torch.device("cpu")
TORCH_DTYPES = {dtype: getattr(torch, name) for name, dtype in DTYPES.items()}
_NUMPY_DTYPES = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}
PLAIN = frozenset((Tensor, torch.nn.Parameter))
HALVES = (torch.float16, torch.bfloat16)
_COMBINE: dict[str, Callable[..., Any]] = {
    "//": operator.floordiv,
    "min": torch.sym_min,
    "max": torch.sym_max,
    # The largest of them, or 0 if one is 0.
    "broadcast": lambda *sizes: functools.reduce(torch.sym_max, sizes) * functools.reduce(torch.sym_min, sizes, 1),
}


def check_tensor(tensor: object, what: str) -> None:
    if not isinstance(tensor, Tensor):
        raise ShapeError(f"{what} must be a torch tensor, but is a {type(tensor).__name__}")
    if tensor.is_nested or tensor.layout != torch.strided:
        kind = "nested" if tensor.is_nested else tensor.layout
        raise ShapeError(f"{what} is a {kind} tensor, but opframe takes only dense ones")
    if tensor.device.type not in ("cpu", "cuda", "meta"):
        raise DeviceError(f"{what} is on the device {tensor.device}, but opframe runs on cpu and cuda")
    if tensor.dtype not in _NUMPY_DTYPES:
        raise ShapeError(f"{what} is {tensor.dtype}, which opframe does not have; call its float()")


def to_array(tensor: Tensor) -> Array:
    """The same memory. PyTorch and NumPy can share a bfloat16 only as its bits."""
    if tensor.dtype is torch.bfloat16:
        return tensor.detach().resolve_neg().view(torch.int16).numpy().view(BFLOAT16)
    return tensor.numpy(force=True)


def to_tensor(array: Array) -> Tensor:
    if array.dtype.kind == "V":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def is_autocast(tensor: Tensor) -> bool:
    kind = tensor.device.type
    return tensor.dtype in HALVES and kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind)


def signature(tensors: Sequence[Tensor | None]) -> tuple[object, ...] | None:
    """A key for all that decides how the tensors are handled. Tensors that are being traced may have none."""
    key: list[object] = []
    if torch._C._is_any_autocast_enabled():
        key += torch.is_autocast_enabled("cpu"), torch.is_autocast_enabled("cuda")
    for t in tensors:
        if t is None:
            key.append(None)
        elif type(t) in PLAIN and t.layout is torch.strided and not t.is_nested:
            key += t.shape, t.stride(), t.dtype, t.device
        else:
            return None
    return None if torch._C._len_torch_dispatch_stack() else tuple(key)


def are_real(tensors: Sequence[Tensor | None], place: torch.device) -> bool:
    """Whether a plan will run on them. A plan checks its sizes, which tracing and the meta device do not."""
    return place.type != "meta" and signature(tensors) is not None


def common_device(tensors: Mapping[str, Tensor], owner: str) -> torch.device:
    """As in PyTorch, a scalar on the CPU goes with tensors on any device."""
    placed = {tensor.device: name for name, tensor in tensors.items() if tensor.ndim or tensor.device != CPU}
    if len(placed) > 1:
        listed = " and ".join(f"{name} is on {device}" for device, name in placed.items())
        raise DeviceError(f"{owner} needs its tensors on one device, but {listed}")
    return next(iter(placed), CPU)


def types_of(tensors: Sequence[Tensor | None]) -> tuple[tuple[TensorType | None, ...], dict[str, Any]]:
    """Each size that PyTorch traces symbolically becomes a name. Also gives what the names stand for."""
    names: dict[object, str] = {}
    sizes: dict[str, Any] = {}

    def dim(size: int | torch.SymInt) -> Dim:
        if not isinstance(size, torch.SymInt) or size.node.expr.is_number:
            return int(size)
        name = names.setdefault(size.node.expr, f"s{len(names)}")
        sizes[name] = size
        return symbol(name)

    return tuple(None if t is None else TensorType(map(dim, t.shape), _NUMPY_DTYPES[t.dtype]) for t in tensors), sizes


def evaluate(size: Dim, known: Mapping[str, Any]) -> Any:
    """An int, or a `torch.SymInt` where the names stand for those."""
    if not isinstance(size, Size):
        return size

    def value(atom: Any) -> Any:
        if atom.kind == "name":
            return known[atom.text]
        return _COMBINE[atom.kind](*(evaluate(operand, known) for operand in atom.operands))

    return sum(functools.reduce(operator.mul, map(value, atoms), factor) for atoms, factor in size._terms.items())
