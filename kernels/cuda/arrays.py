"""The arrays that the device returns: Numba's device arrays, extended to tell other libraries what to wait for."""

import ctypes
import functools
from types import SimpleNamespace
from typing import Any

import numpy as np

from opframe.schema.tensor import BFLOAT16, DType

from . import compat
from .compat import CudaArray, Stream

_LEGACY_STREAM = 1  # the default stream's number in DLPack and in the CUDA array interface
_NO_STREAM = -1  # in DLPack, the consumer will synchronize by itself
_DL_CUDA, _DL_BFLOAT = 2, 4


class _DLTensor(ctypes.Structure):
    """The first fields of DLPack's struct of that name."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
    )


_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _capsule(array: CudaArray, card: int) -> object:
    """Return a DLPack capsule that keeps the array alive.

    NumPy makes it, for a host array at the card's addresses that is never read. Its device is then corrected.
    """
    dtype = np.dtype(np.uint16) if array.dtype == BFLOAT16 else array.dtype
    interface = {"shape": array.shape, "strides": array.strides, "typestr": dtype.str, "version": 3}
    view = SimpleNamespace(__array_interface__=interface | {"data": (compat.address_of(array), False)}, owner=array)
    capsule = (np.asarray(view) if array.size else np.empty(array.shape, dtype)).__dlpack__()
    tensor = _DLTensor.from_address(_pointer_in(capsule, b"dltensor"))
    tensor.data, tensor.device_type, tensor.device_id = compat.address_of(array), _DL_CUDA, card
    if array.dtype == BFLOAT16:
        tensor.type_code = _DL_BFLOAT
    return capsule


class Exported:
    """A mixin for Numba's array class. Slices and reshapes of such an array have it too."""

    stream: Stream

    @property
    def __cuda_array_interface__(self) -> dict[str, object]:
        """Name the default stream too. Numba gives `None` for it, which says that there is nothing to wait for."""
        interface: dict[str, object] = super().__cuda_array_interface__  # type: ignore[misc]
        return interface | {"stream": interface["stream"] or _LEGACY_STREAM}

    def reshape(self, *shape: int | tuple[int, ...], **options: str) -> CudaArray:
        """Keep the stream, which Numba's `reshape` forgets."""
        reshaped = super().reshape(*shape, **options)  # type: ignore[misc]
        reshaped.stream = self.stream
        return reshaped

    def __dlpack_device__(self: Any) -> tuple[int, int]:
        return _DL_CUDA, compat.card_of(compat.address_of(self))

    def __dlpack__(
        self: Any,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        """Make the consumer's `stream` wait for this array's. The host waits for neither."""
        device = self.__dlpack_device__()
        if copy or (dl_device is not None and tuple(dl_device) != device):
            raise BufferError(f"an array on GPU {device[1]} is shared only where it lies; copy_to_host() copies it")
        if stream != _NO_STREAM:
            if (handle := compat.handle_of(stream or 0)) is None:
                raise BufferError(f"DLPack takes a stream's handle, None or -1, but is given stream={stream!r}")
            if handle != compat.handle_of(self.stream):
                with compat.load().gpus[device[1]]:  # events need a context, which the consumer's thread may lack
                    compat.order(self.stream, compat.stream_at(handle))
        return _capsule(self, device[1])


@functools.cache
def _array_class() -> type:
    return type(
        "DeviceArray", (Exported, compat.submodule("cudadrv.devicearray").DeviceNDArray), {"__module__": __name__}
    )


def array_at(
    address: int,
    size: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    dtype: DType,
    owner: object,
    stream: Stream,
) -> CudaArray:
    """Return a device array over `size` bytes, which keeps `owner` alive."""
    if compat.SIMULATED:
        memory = np.ndarray(shape, dtype, compat.host_bytes(address, size, owner))
        return compat.submodule("cudadrv.devicearray").FakeCUDAArray(memory, stream)
    driver = compat.submodule("cudadrv.driver")
    pointer = driver.MemoryPointer(None, driver.binding.CUdeviceptr(address), size, owner=owner)
    return _array_class()(shape, strides, dtype, stream=stream, gpu_data=pointer)
