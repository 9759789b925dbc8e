"""The CUDA device, as the runtime sees it. Its arrays are Numba's, and importing it needs no driver."""

import functools
import sys
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from opframe.errors import DeviceError, ShapeError
from opframe.runtime.call import Launch
from opframe.runtime.devices import Device, Order, Run, in_turn, out_of_memory
from opframe.runtime.memory import release_idle_arenas
from opframe.schema.tensor import BFLOAT16, Array, ArrayType, DType, c_strides
from opframe.schema.values import ValueRange

from . import compat, staging, streams
from .arrays import Exported, array_at
from .compat import CudaArray, Stream
from .copying import assignment
from .pool import Lease, Pool

# Attributes that this module sets on the arrays that it makes.
_UPLOADED_FROM, _READ_ONLY = "_opframe_uploaded_from", "_opframe_read_only"


@functools.lru_cache(maxsize=4096)
def _byte_strides(shape: tuple[int, ...], dtype: DType) -> tuple[int, ...]:
    return tuple(stride * dtype.itemsize for stride in c_strides([size or 1 for size in shape]))


class Cuda(Device):
    name = "cuda"

    def __init__(self) -> None:
        self._pool = Pool()
        self._card: int | None = None

    def require(self) -> None:
        card = compat.current_card()
        if self._card is None:
            self._card = card
        if card != self._card:
            raise DeviceError(f"a process uses one GPU, and this one began on GPU {self._card}, but {card} is current")

    def using(self, stream: object) -> AbstractContextManager[None]:
        self.require()
        return streams.using(stream)

    @property
    def stream(self) -> Stream:
        return streams.current.stream

    def queue(self) -> Hashable:
        return streams.queue()

    def adopt(self, array: Any, what: str) -> Any:
        if isinstance(array, np.ndarray):
            return self._uploaded(array)
        if isinstance(array, Exported):  # this device made it, so it needs no checks
            streams.join(array.stream)
            return array
        if getattr(array, "__cuda_ndarray__", False) and hasattr(array, "strides"):
            streams.join(array.stream)
        else:
            array = self._foreign(array, what)
        width, address = array.dtype.itemsize, compat.address_of(array)
        if not array.dtype.isnative:
            raise ShapeError(f"{what} is a CUDA array of the dtype {array.dtype.str}, in the other byte order")
        if array.size and (address % width or any(s % width for s, n in zip(array.strides, array.shape) if n > 1)):
            raise DeviceError(
                f"{what} is not aligned to its elements of {width} bytes: "
                f"its address is {address:#x} and its strides are {array.strides}"
            )
        if array.size and (card := compat.card_of(address)) != self._card:
            raise DeviceError(f"{what} is on GPU {card}, but this runs on GPU {self._card}")
        return array

    def _uploaded(self, host: Array) -> CudaArray:
        array = self.empty(ArrayType(host.shape, host.dtype))
        staging.upload(array, np.asarray(host, order="C"))
        setattr(array, _UPLOADED_FROM, host)
        return array

    def _foreign(self, owner: Any, what: str) -> CudaArray:
        """Wrap another library's array without a copy, and order the current work against its stream."""
        if compat.SIMULATED:
            raise DeviceError(f"{what} is on a real GPU, but NUMBA_ENABLE_CUDASIM is set")
        torch, producer = sys.modules.get("torch"), None
        if torch and isinstance(owner, torch.Tensor):  # its interface names no stream and ignores these flags
            if owner.is_conj() or owner.is_neg():
                raise DeviceError(f"{what} is a lazily conjugated or negated tensor; call its clone() first")
            owner, producer = owner.detach(), torch.cuda.current_stream(owner.device)
        try:
            interface = owner.__cuda_array_interface__
            shape, dtype = tuple(map(int, interface["shape"])), np.dtype(interface["typestr"])
            dtype = BFLOAT16 if dtype.str[1:] == "V2" else dtype  # as PyTorch and ml_dtypes spell it
            address, read_only = interface["data"]
            strides = tuple(map(int, interface.get("strides") or _byte_strides(shape, dtype)))
            if len(strides) != len(shape) or not dtype.itemsize:
                raise ValueError(f"it has the shape {shape}, the strides {strides} and the dtype {dtype.str}")
            address = int(address or 0)
        except (AttributeError, KeyError, TypeError, ValueError, RuntimeError) as error:
            raise DeviceError(f"{what} cannot be read as a CUDA array ({type(owner).__name__}): {error}") from None
        if interface.get("mask") is not None:
            raise DeviceError(f"{what} is a masked CUDA array, and would lose its mask; fill it first")
        if (producer := interface.get("stream") or producer) is not None:
            streams.join(producer)
        size = dtype.itemsize + sum(max(n - 1, 0) * abs(stride) for n, stride in zip(shape, strides))
        array = array_at(address, size, shape, strides, dtype, owner, self.stream)
        setattr(array, _READ_ONLY, read_only)
        return array

    def to_host(self, array: CudaArray) -> Array:
        return compat.download(array)

    def empty(self, tensor: ArrayType, aligned: bool = False) -> CudaArray:
        try:
            lease = self._lease(size) if (size := tensor.nbytes) else None
        except MemoryError:
            raise out_of_memory(self.name, tensor) from None
        return self._array_at(lease.address if lease else 0, tensor, lease)

    def _lease(self, size: int) -> Lease:
        try:
            return self._pool.take(size, streams.queue())
        except MemoryError:
            release_idle_arenas(self)
            return self._pool.take(size, streams.queue())

    def _array_at(self, address: int, tensor: ArrayType, owner: object) -> CudaArray:
        shape, dtype = tuple(tensor.shape), tensor.dtype
        return array_at(address, tensor.nbytes, shape, _byte_strides(shape, dtype), dtype, owner, self.stream)

    def view(self, array: CudaArray, tensor: ArrayType, offset: int = 0) -> CudaArray:
        streams.join(array.stream)
        view = self._array_at(compat.address_of(array) + offset, tensor, array)
        host = vars(array).get(_UPLOADED_FROM)
        if host is not None and (host.size, host.dtype) == (tensor.size, tensor.dtype):
            setattr(view, _UPLOADED_FROM, host)
        return view

    def is_writable(self, array: CudaArray) -> bool:
        return not vars(array).get(_READ_ONLY)

    def can_fill(self, out: CudaArray, others: Sequence[CudaArray | None]) -> bool:
        plain = _byte_strides(tuple(out.shape), out.dtype)
        if any(size > 1 and stride != expected for size, stride, expected in zip(out.shape, out.strides, plain)):
            return False
        low, high = compat.byte_bounds(out)
        bounds = [compat.byte_bounds(other) for other in others if other is not None]
        return not any(start < high and low < end for start, end in bounds)

    def assign(self, target: CudaArray, source: CudaArray) -> None:
        strides = tuple(stride // target.dtype.itemsize for stride in target.strides)
        assignment(tuple(target.shape), target.dtype, c_strides(target.shape), strides)(source, target)

    def corner(self, array: CudaArray, shape: tuple[int, ...]) -> CudaArray:
        target = self.empty(ArrayType(shape, array.dtype))
        if target.size:
            assignment(shape, array.dtype, c_strides(array.shape), c_strides(shape))(array, target)
        return target

    def range_check(self, values: ValueRange, tensor: ArrayType) -> Launch:
        """Values that came from the host are checked there. Others are downloaded, so the host has to wait."""

        def check(array: CudaArray) -> None:
            host = vars(array).get(_UPLOADED_FROM)
            values.check(self.to_host(array) if host is None else host.reshape(tensor.shape))

        return check

    def sequence(self, order: Order, natives: Sequence[bool]) -> Callable[[Sequence[Launch]], Run]:
        def run(launches: Sequence[Launch], arrays: list[CudaArray | None]) -> None:
            # A param may have been written by a run on another stream.
            for stream in {array.stream for array in arrays if array is not None}:
                streams.join(stream)
            in_turn(order, launches, arrays)

        return lambda launches: functools.partial(run, launches)


DEVICE = Cuda()
