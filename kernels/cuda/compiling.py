"""From a kernel's LLVM IR to its launch on a card, by way of NVVM, the linker and the cache on disk."""

import functools
import hashlib
import importlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from llvmlite import ir

from opframe.runtime import code_cache
from opframe.schema.tensor import DType

from ..rules.values import register_type
from . import compat


@functools.cache
def _core() -> Any:
    """NVIDIA's cuda.core, which numba-cuda brings and launches its own kernels with."""
    return importlib.import_module("cuda.core")


def module_of(
    name: str, kinds: Sequence[DType | None], emit: Callable[[Any, list[Any]], None], bounds: tuple[int, ...]
) -> str:
    """A kernel's IR. A kind of `None` is a pointer, and `emit(builder, arguments)` gives the body."""
    nvvm, module = compat.part("cudadrv.nvvm"), ir.Module(name)
    module.triple, module.data_layout = "nvptx64-nvidia-cuda", nvvm.NVVM().data_layout
    nvvm.add_ir_version(module)
    types = [ir.IntType(8).as_pointer() if kind is None else register_type(kind) for kind in kinds]
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), types), name)
    builder = ir.IRBuilder(function.append_basic_block())
    emit(builder, list(function.args))
    builder.ret_void()
    nvvm.set_cuda_kernel(function)
    nvvm.set_launch_bounds(function, bounds)
    return str(module)


def _capability() -> tuple[int, int]:
    major, minor = compat.load().current_context().device.compute_capability
    return major, minor


def ptx_of(module: str) -> bytes:
    """Without `fma` every product and sum names its rounding, so that neither NVVM nor ptxas may fuse them."""
    architecture = compat.part("cudadrv.nvrtc").get_arch_option(*_capability())
    return bytes(compat.part("cudadrv.nvvm").compile_ir(module, arch=architecture, opt=3, fma=False).rstrip(b"\0"))


@functools.cache
def _toolchain() -> bytes:
    nvvm, linker = (importlib.import_module(f"cuda.bindings.{name}") for name in ("nvvm", "nvjitlink"))
    libdevice = hashlib.sha256(compat.part("cudadrv.nvvm").LibDevice().get()).digest()
    versions = repr((nvvm.version(), nvvm.ir_version(), linker.version(), _capability()))
    return versions.encode() + libdevice + Path(__file__).read_bytes()


def cubin_of(name: str, module: str) -> bytes:
    """The cache goes by the IR itself, so no edit to a kernel or a rule can leave it stale."""
    identity = hashlib.sha256(_toolchain() + module.encode()).digest()
    if (code := code_cache.read(name, identity)) is None:
        linker = compat.part("cudadrv.driver")._Linker(cc=_capability())
        linker.add_ptx(ptx_of(module))
        code_cache.write(name, identity, code := bytes(linker.complete().code))
    return code


def loaded(name: str, module: str) -> Any:
    image = _core().ObjectCode.from_cubin(cubin_of(name, module))
    return compat.load().current_context().create_module_image(image).get_function(name).kernel


def argument(number: Any, dtype: DType) -> Any:
    """A number as a launch takes it. A pointer is a plain integer."""
    return np.ctypeslib.as_ctypes_type(dtype)(number)


def launcher(kernel: Any, blocks: int, threads: int) -> Callable[[Any, Sequence[Any]], None]:
    """A function of a Numba stream and the arguments. Numba's dispatcher would work out their types every time."""
    core = _core()
    launch, config = core.launch, core.LaunchConfig(grid=(blocks, 1, 1), block=(threads, 1, 1))
    return lambda stream, arguments: launch(_core_stream(stream), config, kernel, *arguments)


@functools.cache
def _default_stream() -> Any:
    return _core().Stream.from_handle(0)


def _core_stream(stream: Any) -> Any:
    if not stream:
        return _default_stream()
    if not hasattr(stream, "for_core"):
        stream.for_core = _core().Stream.from_handle(int(stream.handle))
    return stream.for_core
