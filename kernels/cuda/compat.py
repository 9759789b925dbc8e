"""Loading numba-cuda, and its memory and streams, for a card and for its simulator."""

import contextlib
import functools
import importlib
import importlib.util
import threading
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
from numba.core import config

from opframe.errors import DeviceError, missing_extra
from opframe.schema.tensor import Array

SIMULATED = bool(config.ENABLE_CUDASIM)
BYTE = np.dtype(np.uint8)
_OUT_OF_MEMORY = 2  # the driver's code

cuda: Any = None  # numba.cuda, once loaded. The simulator swaps this name while a kernel of this module runs.
_simulator_turn = threading.Lock()


@functools.cache
def load() -> Any:
    """numba.cuda, which can then compile, with or without a driver."""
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
def part(name: str) -> Any:
    """A module of numba.cuda."""
    load()
    return importlib.import_module(f"numba.cuda.{name}")


def current_card() -> int:
    """The number of this thread's GPU, whose context this makes current."""
    if load() and SIMULATED:
        return 0
    errors = part("cudadrv.error")
    try:
        return int(cuda.current_context().device.id)
    except (errors.CudaSupportError, errors.CudaDriverError, RuntimeError, IndexError) as error:
        raise DeviceError(
            "the device 'cuda' needs an NVIDIA GPU and its driver; without them, NUMBA_ENABLE_CUDASIM=1 simulates one"
            f"\n  {' '.join(str(error).split())[:300]}"
        ) from None


def card_of(address: int) -> int:
    if SIMULATED or len(cuda.gpus) == 1:
        return 0
    if not address:  # of an empty array
        return current_card()
    module = part("cudadrv.driver")
    attribute = module.binding.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    return int(module.driver.cuPointerGetAttribute(attribute, address))


# ---- Memory ----


def allocate(size: int) -> tuple[Any, int]:
    """What owns the memory, and its address, a multiple of 256. Raises `MemoryError`."""
    if size >= 2**62:
        raise MemoryError
    if SIMULATED:
        block = np.empty(size + 256, BYTE)
        return block, block.ctypes.data + -block.ctypes.data % 256
    try:
        memory = cuda.current_context().memalloc(size)
    except part("cudadrv.driver").CudaAPIError as error:
        if error.code == _OUT_OF_MEMORY:
            raise MemoryError from None
        raise
    return memory, int(memory.device_ctypes_pointer.value)


def total_memory() -> int:
    return 1 << 28 if SIMULATED else int(cuda.current_context().get_memory_info().total)


def host_bytes(address: int, size: int, owner: Any = None) -> Array:
    """Pinned memory, or simulated device memory, which is the host's."""
    interface = {"data": (address, False), "shape": (size,), "typestr": BYTE.str, "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner)) if size else np.empty(0, BYTE)


def address_of(array: Any) -> int:
    """Of the element whose indices are all 0."""
    return int(array.ctypes.data if SIMULATED else array.device_ctypes_pointer.value or 0)


def extent_of(array: Any) -> tuple[int, int]:
    """The address of the array's lowest byte, and that past its highest."""
    address = address_of(array)
    if not array.size:
        return address, address
    spans = [(size - 1) * stride for size, stride in zip(array.shape, array.strides)]
    return address + sum(s for s in spans if s < 0), address + sum(s for s in spans if s > 0) + array.dtype.itemsize


def download(array: Any) -> Array:
    host: Array = array.copy_to_host()
    if array.stream:
        array.stream.synchronize()
    return host


# ---- Streams. Numba's spelling of the default one is 0. ----


def handle_of(stream: Any) -> int | None:
    """The driver's handle of a Numba, CuPy or PyTorch stream, or `None` for anything else."""
    if SIMULATED and isinstance(stream, load().stream):
        return getattr(stream, "handle", id(stream))
    if hasattr(stream, "cuda_stream") or hasattr(stream, "ptr"):
        stream = stream.cuda_stream if hasattr(stream, "cuda_stream") else stream.ptr
    elif hasattr(stream, "__cuda_stream__"):
        stream = int(stream.__cuda_stream__()[1])
    if isinstance(stream, bool) or not isinstance(stream, int | np.integer) or not 0 <= stream < 2**64:
        return None
    return 0 if stream == 1 else int(stream)  # 1 is the default stream's other name


def stream_at(handle: int, owner: Any = None) -> Any:
    """A Numba stream that keeps `owner` alive."""
    if handle == 0:
        return 0
    if SIMULATED:
        stream = load().stream()
        stream.handle = handle
    else:
        stream = cuda.external_stream(handle)
    stream.owner = owner
    return stream


def new_event() -> Any:
    """The driver's own. Numba frees its events along with pending memory, and freeing that stalls the host."""
    module = part("cudadrv.driver")
    return module.driver.cuEventCreate(int(module.binding.CUevent_flags.CU_EVENT_DISABLE_TIMING))


def order(earlier: Any, later: Any) -> None:
    """Make `later` wait for what `earlier` has been given so far. The host does not wait."""
    if SIMULATED:
        return
    module, event = part("cudadrv.driver"), new_event()
    try:
        module.Event(event).record(earlier)
        module.Event(event).wait(later)
    finally:
        module.driver.cuEventDestroy(event)


# ---- The simulator ----


def simulate(run: Callable[[Any, Callable[[], object]], None], blocks: int, threads: int) -> None:
    """Call `run(cuda, barrier)` in every thread of a simulated grid.

    The simulator serves its own barrier by polling `is_alive`, which starves the very threads that it waits for.
    So these meet at one of Python's, and the poll sleeps until they end.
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

    with _simulator_turn:  # it runs one kernel at a time
        load().jit(function)[blocks, threads]()
