"""What the runtime needs of a device. The defaults are those of host memory."""

import contextlib
import functools
import importlib
import pkgutil
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np

from opframe import system
from opframe.errors import DeviceError, suggestion
from opframe.runtime.call import Launch
from opframe.schema.tensor import Array, ArrayType
from opframe.schema.values import ValueRange

DEVICES = ("cpu", "cuda")
KERNEL_PACKAGE = "opframe_kernels"
ALIGNMENT = 64
WORTH_ALIGNING = 1 << 23  # aligning takes microseconds, more than it saves a kernel on data that fits the caches

Order = Sequence[tuple[int, Sequence[int]]]  # for each step, the number of its launch and the slots of its arrays
Run = Callable[[list[Any]], None]


class Move(NamedTuple):
    """How an array moves from one run to the next, in bytes. It goes on by `stride`, and to and fro by `swing`."""

    slot: int
    stride: int
    swing: int


Repeat = Callable[[list[Any], int, Sequence[Move]], None]  # runs so many times; the moving arrays are spoilt after it


class Device:
    """Its arrays have `shape`, `dtype` and `strides` (in bytes), as NumPy's do."""

    name: str

    def require(self) -> None:
        """Raise `DeviceError` unless the device can run here."""

    def finish_compiling(self, spares: bool) -> None:
        """Compile what the launches so far need and, with `spares`, what their planners want for other sizes."""

    def using(self, stream: Any) -> AbstractContextManager[Any]:
        """Within this, work goes on `stream`."""
        if stream is not None:
            raise DeviceError(f"the device {self.name!r} has no streams, but is given stream={stream!r}")
        return contextlib.nullcontext()

    @property
    def stream(self) -> Any:
        return None

    def queue(self) -> Hashable:
        """Identifies the current stream. Memory is reused only within one queue, which keeps work in order."""
        return None

    def adopt(self, array: Any, what: str) -> Any:
        """An array of this device for a NumPy array or another library's device array, without a needless copy."""
        if not isinstance(array, np.ndarray):
            raise DeviceError(f"{what} is a CUDA array, but this runs on the CPU; call its copy_to_host() first")
        # A complex array can be aligned and still have strides that are not whole elements.
        whole = array.dtype.kind != "c" or not any(stride % array.itemsize for stride in array.strides)
        return array if array.flags.aligned and whole else array.copy()

    def to_host(self, array: Any) -> Array:
        host: Array = array
        return host

    def empty(self, tensor: ArrayType, aligned: bool = False) -> Any:
        size = tensor.nbytes
        try:
            if size < WORTH_ALIGNING and not aligned:
                return np.empty(tensor.shape, tensor.dtype)
            memory = np.empty(size + ALIGNMENT, np.uint8)
        except (MemoryError, ValueError):
            raise out_of_memory(self.name, tensor) from None
        return np.ndarray(tensor.shape, tensor.dtype, memory, -memory.ctypes.data % ALIGNMENT)

    def allocator(self, tensor: ArrayType) -> Callable[[], Any]:
        """A function that does `empty(tensor)`, for results that are allocated again and again."""
        return functools.partial(self.empty, tensor)

    def view(self, array: Any, tensor: ArrayType, offset: int = 0) -> Any:
        """The bytes of a contiguous array from `offset` on, as another type."""
        return np.ndarray(tensor.shape, tensor.dtype, array, offset)

    def is_writable(self, array: Any) -> bool:
        return bool(array.flags.writeable)

    def can_fill(self, out: Any, others: Sequence[Any]) -> bool:
        """Whether a kernel can write `out` directly: it is contiguous, aligned, and apart from the others."""
        flags = out.flags
        if not (flags.c_contiguous and flags.aligned and out.dtype.isnative):
            return False
        return not any(other is not None and np.may_share_memory(out, other) for other in others)

    def assign(self, target: Any, source: Any) -> None:
        """Copy a contiguous array into one of the same type and any strides."""
        np.copyto(target, source)

    def corner(self, array: Any, shape: tuple[int, ...]) -> Any:
        """A contiguous copy of the first elements along each axis."""
        return array[(*map(slice, shape), ...)].copy()

    def range_check(self, values: ValueRange, tensor: ArrayType) -> Launch:
        """`launch(array)`, which refuses an array whose values are out of range."""
        return lambda array: values.check(self.to_host(array))

    def parallel(self, task: Callable[..., object], count: int, arguments: tuple[object, ...]) -> None:
        """What `ctx.parallel` does."""
        raise DeviceError(f"ctx.parallel runs on the CPU's threads, but this kernel is for the device {self.name!r}")

    def is_native(self, launch: Launch) -> bool:
        """Whether the launch reads nothing of its arrays but their addresses."""
        return False

    def sequence(self, order: Order, natives: Sequence[bool]) -> Callable[[Sequence[Launch]], Run]:
        """What makes one function of a plan's arrays from its distinct launches, for each plan with this order."""
        return lambda launches: functools.partial(in_turn, order, launches)

    def repetition(self, order: Order, launches: Sequence[Launch]) -> Repeat | None:
        """What runs these launches again and again without the interpreter, if the device can."""
        return None


def in_turn(order: Order, launches: Sequence[Launch], arrays: list[Any]) -> None:
    for number, slots in order:
        launches[number](*[arrays[slot] for slot in slots])


@functools.cache
def _most_bytes(device: str) -> int:
    return 4 * system.memory_bytes() if device == "cpu" else 1 << 42


def refuse_impossible(device: str, tensors: Iterable[Any]) -> None:
    """Before a planner or a composition makes tables for a tensor that is far beyond any memory here."""
    for tensor in tensors:
        if (array := ArrayType(tensor.shape, tensor.dtype)).nbytes > _most_bytes(device):
            raise out_of_memory(device, array)


def out_of_memory(device: str, tensor: ArrayType) -> DeviceError:
    wanted = f"{tensor.dtype.name}{list(tensor.shape)}, {tensor.nbytes / 2**30:,.1f} GiB"
    return DeviceError(f"the device {device!r} has no memory for {wanted}")


@contextlib.contextmanager
def needing_memory(purpose: Callable[[], str]) -> Iterator[None]:
    """For host arrays that no `Device.empty` allocates, such as a planner's tables."""
    try:
        yield
    except MemoryError as error:
        raise DeviceError(f"there is no memory {purpose()}" + (f" ({error})" if str(error) else "")) from None


def check_device(name: str) -> str:
    if name not in DEVICES:
        raise DeviceError(f"there is no device {name!r}{suggestion(name, DEVICES)}")
    return name


@functools.cache
def _load(name: str) -> Device:
    package = importlib.import_module(f"{KERNEL_PACKAGE}.{name}")
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        importlib.import_module(module.name)  # which registers its kernels
    device: Device = package.device.DEVICE
    return device


def load_kernels(name: str) -> None:
    """Import Numba and register the device's built-in kernels, even where the device is absent."""
    _load(check_device(name))


def get_device(name: str) -> Device:
    """A device that can run here, with its kernels loaded."""
    device = _load(check_device(name))
    device.require()
    return device


def is_cuda_array(value: Any) -> bool:
    # Numba's mark is the cheapest to ask for, and the only one that the simulator's arrays have.
    return not isinstance(value, np.ndarray) and (
        hasattr(value, "__cuda_ndarray__")
        or getattr(value, "is_cuda", False) is True
        or hasattr(value, "__cuda_array_interface__")
    )
