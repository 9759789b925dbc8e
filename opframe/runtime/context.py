"""What a kernel or a planner gets by naming the keyword `ctx`."""

from collections.abc import Callable, Sequence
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

    def parallel(self, task: Callable[..., object], count: int, *arguments: object) -> None:
        """Run `task(begin, end, *arguments)` on chunks that cover `range(count)`, on the threads of the CPU kernels.

        The task is a `numba.njit(nogil=True)` function. Its arguments are arrays, numbers, `None` and tuples of them.
        The chunks may have any length and run in any order, so no two items may write the same element.
        If the task raises, the chunks that have not started are dropped, and the exception is raised here.
        """
        self._device.parallel(task, count, arguments)
