"""Compiling a kernel's LLVM IR for a card with NVVM and the linker, caching the machine code, and launching it."""

import functools
import hashlib
import importlib
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from llvmlite import ir

from opframe.runtime import code_cache
from opframe.schema.tensor import DType

from ..rules.values import register_type
from . import compat
from .compat import Stream


@functools.cache
def _core() -> ModuleType:
    """Return NVIDIA's cuda.core, which numba-cuda brings and launches its own kernels with."""
    return importlib.import_module("cuda.core")


def module_of(
    name: str,
    kinds: Sequence[DType | None],
    emit: Callable[[ir.IRBuilder, list[ir.Value]], None],
    bounds: tuple[int, ...],
) -> str:
    """Return a kernel's IR, whose body `emit(builder, arguments)` writes.

    `kinds` has the dtype of each argument, or `None` for a pointer. `bounds` is CUDA's `__launch_bounds__`.
    """
    nvvm, module = compat.submodule("cudadrv.nvvm"), ir.Module(name)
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
    """Compile IR to PTX. With `fma` off, every product and sum names its rounding, so nothing may fuse them."""
    architecture = compat.submodule("cudadrv.nvrtc").get_arch_option(*_capability())
    return bytes(compat.submodule("cudadrv.nvvm").compile_ir(module, arch=architecture, opt=3, fma=False).rstrip(b"\0"))


@functools.cache
def _toolchain() -> bytes:
    nvvm, linker = (importlib.import_module(f"cuda.bindings.{name}") for name in ("nvvm", "nvjitlink"))
    libdevice = hashlib.sha256(compat.submodule("cudadrv.nvvm").LibDevice().get()).digest()
    versions = repr((nvvm.version(), nvvm.ir_version(), linker.version(), _capability()))
    return versions.encode() + libdevice + Path(__file__).read_bytes()


def cubin_of(name: str, module: str) -> bytes:
    """Return the machine code. The cache is keyed by the IR, so no edit to a kernel or a rule can leave it stale."""
    identity = hashlib.sha256(_toolchain() + module.encode()).digest()
    if (code := code_cache.read(name, identity)) is None:
        linker = compat.submodule("cudadrv.driver")._Linker(cc=_capability())
        linker.add_ptx(ptx_of(module))
        code_cache.write(name, identity, code := bytes(linker.complete().code))
    return code


def load_kernel(name: str, module: str) -> object:
    image = _core().ObjectCode.from_cubin(cubin_of(name, module))
    return compat.load().current_context().create_module_image(image).get_function(name).kernel


def argument(number: int | np.number[Any], dtype: DType) -> object:
    """Wrap a number in its C type, since a launch takes a plain `int` for a pointer."""
    return np.ctypeslib.as_ctypes_type(dtype)(number)


def launcher(kernel: object, blocks: int, threads: int) -> Callable[[Stream, Sequence[object]], None]:
    """Return `launch(stream, arguments)`. It avoids Numba's dispatcher, which works out the types at every call."""
    core = _core()
    launch, config = core.launch, core.LaunchConfig(grid=(blocks, 1, 1), block=(threads, 1, 1))
    return lambda stream, arguments: launch(_core_stream(stream), config, kernel, *arguments)


@functools.cache
def _default_stream() -> object:
    return _core().Stream.from_handle(0)


def _core_stream(stream: Any) -> object:
    if not stream:
        return _default_stream()
    if not hasattr(stream, "for_core"):
        stream.for_core = _core().Stream.from_handle(int(stream.handle))
    return stream.for_core
