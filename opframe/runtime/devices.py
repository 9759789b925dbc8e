"""The interface between the runtime and a device, and the loading of a device's kernels."""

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
Run = Callable[[list[Any]], None]  # runs all the steps of a plan, given its arrays by slot


class Move(NamedTuple):
    """How the address of the array at `slot` changes between the steps of a Scan, in bytes.

    A sequence advances by `stride` at each step. A state alternates between two buffers that are `swing` apart.
    """

    slot: int
    stride: int
    swing: int


# This runs a plan a given number of times. The arrays that move get new addresses, and cannot be used again.
Repeat = Callable[[list[Any], int, Sequence[Move]], None]


class Device:
    """The base of each device. Its methods work on NumPy arrays in host memory, until a device overrides them."""

    name: str

    def require(self) -> None:
        """Raise `DeviceError` unless the device can run here."""

    def finish_compiling(self, spares: bool) -> None:
        """Compile what the launches so far need and, with `spares`, what their planners want for other sizes."""

    def using(self, stream: object) -> AbstractContextManager[object]:
        """A context manager within which all work is queued on `stream`."""
        if stream is not None:
            raise DeviceError(f"the device {self.name!r} has no streams, but is given stream={stream!r}")
        return contextlib.nullcontext()

    @property
    def stream(self) -> Any:
        return None

    def queue(self) -> Hashable:
        """A key for the current stream. Memory is reused only within one stream, since only there is work in order."""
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
        """An array of the type `tensor` on the memory of a contiguous array, from the byte `offset` on."""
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
        """A contiguous copy of `array[: shape[0], : shape[1], ...]`."""
        return array[(*map(slice, shape), ...)].copy()

    def range_check(self, values: ValueRange, tensor: ArrayType) -> Launch:
        """A launch that takes one array, and raises if its values are out of range."""
        return lambda array: values.check(self.to_host(array))

    def parallel(self, task: Callable[..., object], count: int, arguments: tuple[object, ...]) -> None:
        """What `ctx.parallel` does."""
        raise DeviceError(f"ctx.parallel runs on the CPU's threads, but this kernel is for the device {self.name!r}")

    def is_native(self, launch: Launch) -> bool:
        """Whether the launch is machine code that needs only its arrays' addresses, and not their shapes."""
        return False

    def sequence(self, order: Order, natives: Sequence[bool]) -> Callable[[Sequence[Launch]], Run]:
        """Prepares to run steps in this order. `natives` tells which launches are native.

        The result joins a plan's distinct launches into one function of the plan's arrays. Plans for many shapes share
        it.
        """
        return lambda launches: functools.partial(in_turn, order, launches)

    def repetition(self, order: Order, launches: Sequence[Launch]) -> Repeat | None:
        """A function that runs these launches many times without the interpreter, or `None` if the device has none."""
        return None


def in_turn(order: Order, launches: Sequence[Launch], arrays: list[Any]) -> None:
    for number, slots in order:
        launches[number](*[arrays[slot] for slot in slots])


@functools.cache
def _most_bytes(device: str) -> int:
    return 4 * system.memory_bytes() if device == "cpu" else 1 << 42


def refuse_impossible(device: str, tensors: Iterable[ArrayType]) -> None:
    """Raises for a tensor that is far larger than memory, before a planner spends time on tables for it."""
    for tensor in tensors:
        if tensor.nbytes > _most_bytes(device):
            raise out_of_memory(device, tensor)


def out_of_memory(device: str, tensor: ArrayType) -> DeviceError:
    wanted = f"{tensor.dtype.name}{list(tensor.shape)}, {tensor.nbytes / 2**30:,.1f} GiB"
    return DeviceError(f"the device {device!r} has no memory for {wanted}")


@contextlib.contextmanager
def needing_memory(purpose: Callable[[], str]) -> Iterator[None]:
    """Turns a `MemoryError` into a `DeviceError` that says what the memory was for."""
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


def is_cuda_array(value: object) -> bool:
    # Numba's mark is the cheapest to ask for, and the only one that the simulator's arrays have.
    return not isinstance(value, np.ndarray) and (
        hasattr(value, "__cuda_ndarray__")
        or getattr(value, "is_cuda", False) is True
        or hasattr(value, "__cuda_array_interface__")
    )
