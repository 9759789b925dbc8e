"""The device's own arrays: Numba's, which also tell other libraries what to wait for."""

import ctypes
import functools
from types import SimpleNamespace
from typing import Any

import numpy as np

from opframe.schema.tensor import BFLOAT16, DType

from . import compat

_LEGACY_STREAM = 1  # the default stream, in both protocols
_NO_STREAM = -1  # the consumer sees to the order itself
_DL_CUDA, _DL_BFLOAT = 2, 4


class _DLTensor(ctypes.Structure):
    """Its first fields."""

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


def _capsule(array: Any, card: int) -> Any:
    """NumPy makes it, for an array over the card's addresses that is never read, and keeps the memory alive."""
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
    """What this adds to Numba's class. Slices and reshapes of such an array have it too."""

    stream: Any

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        """Numba gives `None` for the default stream, which says that there is nothing to wait for."""
        interface: dict[str, Any] = super().__cuda_array_interface__  # type: ignore[misc]
        return interface | {"stream": interface["stream"] or _LEGACY_STREAM}

    def reshape(self, *shape: Any, **options: Any) -> Any:
        """Numba's own forgets the stream."""
        reshaped = super().reshape(*shape, **options)  # type: ignore[misc]
        reshaped.stream = self.stream
        return reshaped

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DL_CUDA, compat.card_of(compat.address_of(self))

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """The consumer's `stream` waits for this array's, and the host for neither."""
        device = self.__dlpack_device__()
        if copy or (dl_device is not None and tuple(dl_device) != device):
            raise BufferError(f"an array on GPU {device[1]} is shared only where it lies; copy_to_host() copies it")
        if stream != _NO_STREAM:
            if (handle := compat.handle_of(stream or 0)) is None:
                raise BufferError(f"DLPack takes a stream's handle, None or -1, but is given stream={stream!r}")
            if handle != compat.handle_of(self.stream):
                compat.order(self.stream, compat.stream_at(handle))
        return _capsule(self, device[1])


@functools.cache
def _array_class() -> Any:
    return type("DeviceArray", (Exported, compat.part("cudadrv.devicearray").DeviceNDArray), {"__module__": __name__})


def array_at(
    address: int, size: int, shape: tuple[int, ...], strides: tuple[int, ...], dtype: DType, owner: Any, stream: Any
) -> Any:
    """A device array over `size` bytes, which keeps `owner` alive."""
    if compat.SIMULATED:
        memory = np.ndarray(shape, dtype, compat.host_bytes(address, size, owner))
        return compat.part("cudadrv.devicearray").FakeCUDAArray(memory, stream)
    driver = compat.part("cudadrv.driver")
    pointer = driver.MemoryPointer(None, driver.binding.CUdeviceptr(address), size, owner=owner)
    return _array_class()(shape, strides, dtype, stream=stream, gpu_data=pointer)
