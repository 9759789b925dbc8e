"""The calls into numba-cuda for memory and streams, which hide the differences between a card and the simulator."""

import contextlib
import functools
import importlib
import importlib.util
import threading
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any, Literal, Protocol, TypeAlias

import numpy as np
from numba.core import config

from opframe.errors import DeviceError, missing_extra
from opframe.schema.tensor import Array, DType

SIMULATED = bool(config.ENABLE_CUDASIM)
BYTE = np.dtype(np.uint8)
_OUT_OF_MEMORY = 2  # the driver's code

cuda: Any = None  # numba.cuda, once loaded. The simulator swaps this name while a kernel of this module runs.
_simulator_turn = threading.Lock()


class NumbaStream(Protocol):
    handle: int

    def synchronize(self) -> None: ...


Stream: TypeAlias = NumbaStream | Literal[0]  # Numba writes the default stream as 0


class CudaArray(Protocol):
    """One of Numba's device arrays, on a card or simulated."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    dtype: DType
    size: int
    stream: Stream

    def copy_to_host(self) -> Array: ...
    def __setitem__(self, key: object, value: Array) -> None: ...


@functools.cache
def load() -> ModuleType:
    """Import and return numba.cuda, which can compile with or without a driver."""
    global cuda
    missing = str(missing_extra("the device 'cuda'", "cuda"))
    if importlib.util.find_spec("numba_cuda") is None:
        raise DeviceError(missing)
    vars(np).setdefault("row_stack", np.vstack)  # NumPy 2.5 dropped it, and numba-cuda's compiler names it
    try:
        cuda = importlib.import_module("numba.cuda")
    except ImportError as error:
        raise DeviceError(f"{missing}\n  {error}") from None
    return cuda


@functools.cache
def submodule(name: str) -> ModuleType:
    """Import and return a module of numba.cuda, such as "cudadrv.driver"."""
    load()
    return importlib.import_module(f"numba.cuda.{name}")


def current_card() -> int:
    """Return the number of this thread's GPU, and make its context current."""
    if load() and SIMULATED:
        return 0
    errors = submodule("cudadrv.error")
    try:
        return int(cuda.current_context().device.id)
    except (errors.CudaSupportError, errors.CudaDriverError, RuntimeError, IndexError) as error:
        raise DeviceError(
            "the device 'cuda' needs an NVIDIA GPU and its driver; without them, NUMBA_ENABLE_CUDASIM=1 simulates one"
            f"\n  {' '.join(str(error).split())[:300]}"
        ) from None


def card_of(address: int) -> int:
    """Return the number of the GPU that holds this address."""
    if SIMULATED or len(cuda.gpus) == 1:
        return 0
    if not address:  # of an empty array
        return current_card()
    module = submodule("cudadrv.driver")
    attribute = module.binding.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    return int(module.driver.cuPointerGetAttribute(attribute, address))


# ---- Memory ----


def allocate(size: int) -> tuple[object, int]:
    """Return the owner of new device memory and its address, a multiple of 256, or raise `MemoryError`."""
    if size >= 2**62:
        raise MemoryError
    if SIMULATED:
        block = np.empty(size + 256, BYTE)
        return block, block.ctypes.data + -block.ctypes.data % 256
    try:
        memory = cuda.current_context().memalloc(size)
    except submodule("cudadrv.driver").CudaAPIError as error:
        if error.code == _OUT_OF_MEMORY:
            raise MemoryError from None
        raise
    return memory, int(memory.device_ctypes_pointer.value)


def total_memory() -> int:
    return 1 << 28 if SIMULATED else int(cuda.current_context().get_memory_info().total)


def host_bytes(address: int, size: int, owner: object = None) -> Array:
    """View memory that the host can address as a NumPy array: pinned memory, or the simulator's device memory."""
    interface = {"data": (address, False), "shape": (size,), "typestr": BYTE.str, "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner)) if size else np.empty(0, BYTE)


def address_of(array: Any) -> int:
    """Return the address of the element whose indices are all 0. The simulator keeps it in another attribute."""
    return int(array.ctypes.data if SIMULATED else array.device_ctypes_pointer.value or 0)


def byte_bounds(array: CudaArray) -> tuple[int, int]:
    """Return the address of the array's lowest byte, and the address just past its highest."""
    address = address_of(array)
    if not array.size:
        return address, address
    spans = [(size - 1) * stride for size, stride in zip(array.shape, array.strides)]
    return address + sum(s for s in spans if s < 0), address + sum(s for s in spans if s > 0) + array.dtype.itemsize


def download(array: CudaArray) -> Array:
    host = array.copy_to_host()
    if array.stream:
        array.stream.synchronize()
    return host


# ---- Streams ----


def handle_of(stream: Any) -> int | None:
    """Return the driver's handle of a Numba, CuPy or PyTorch stream or of a raw handle, and `None` for all else."""
    if SIMULATED and isinstance(stream, load().stream):
        return getattr(stream, "handle", id(stream))
    if hasattr(stream, "cuda_stream") or hasattr(stream, "ptr"):
        stream = stream.cuda_stream if hasattr(stream, "cuda_stream") else stream.ptr
    elif hasattr(stream, "__cuda_stream__"):
        stream = int(stream.__cuda_stream__()[1])
    if isinstance(stream, bool) or not isinstance(stream, int | np.integer) or not 0 <= stream < 2**64:
        return None
    return 0 if stream == 1 else int(stream)  # 1 is the default stream's other name


def stream_at(handle: int, owner: object = None) -> Stream:
    """Wrap a handle as a Numba stream, which keeps `owner` alive."""
    if handle == 0:
        return 0
    if SIMULATED:
        stream = load().stream()
        stream.handle = handle
    else:
        stream = cuda.external_stream(handle)
    stream.owner = owner
    return stream


def new_event() -> object:
    """Create a raw driver event. Numba would free one of its own along with pending memory, which stalls the host."""
    module = submodule("cudadrv.driver")
    return module.driver.cuEventCreate(int(module.binding.CUevent_flags.CU_EVENT_DISABLE_TIMING))


def order(earlier: Stream, later: Stream) -> None:
    """Make `later` wait for what `earlier` has been given so far. The host does not wait."""
    if SIMULATED:
        return
    module, event = submodule("cudadrv.driver"), new_event()
    try:
        module.Event(event).record(earlier)
        module.Event(event).wait(later)
    finally:
        module.driver.cuEventDestroy(event)


# ---- The simulator ----


def simulate(run: Callable[[ModuleType, Callable[[], object]], None], blocks: int, threads: int) -> None:
    """Call `run(cuda, barrier)` in every thread of a simulated grid.

    The simulator serves its own barrier by polling `is_alive`, which starves the very threads that it waits for.
    So the threads meet at a `threading.Barrier`, and `is_alive` is replaced by a call that sleeps until they end.
    """
    barrier = threading.Barrier(threads)

    def function() -> None:
        thread = threading.current_thread()
        vars(thread)["is_alive"] = thread.join
        try:
            with np.errstate(all="ignore"), contextlib.suppress(threading.BrokenBarrierError):
                run(cuda, barrier.wait)
        except BaseException:
            barrier.abort()
            raise

    with _simulator_turn:  # the simulator can run only one kernel at a time
        load().jit(function)[blocks, threads]()
