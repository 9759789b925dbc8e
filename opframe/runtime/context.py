"""What a kernel gets by naming the keyword `ctx`."""

from collections.abc import Sequence
from typing import Any

import numpy.typing as npt

from opframe.runtime.devices import get_device
from opframe.schema.tensor import ArrayType, as_dtype


class Context:
    def __init__(self, device: str) -> None:
        self._device = get_device(device)

    @property
    def stream(self) -> Any:
        """The CUDA stream to launch on; `None` on the CPU."""
        return self._device.stream

    def scratch(self, shape: int | Sequence[int], dtype: npt.DTypeLike) -> Any:
        """Uninitialised memory on the kernel's device, for this launch alone."""
        sizes = tuple(map(int, shape)) if isinstance(shape, Sequence) else (int(shape),)
        return self._device.empty(ArrayType(sizes, as_dtype(dtype)), aligned=True)
