"""A stand-in for the driver, so that the code meant for a card runs without one.

numba-cuda's own arrays, streams, compiler and argument passing stay real. Device memory is the host's, and a launch
runs the kernel's LLVM IR on the CPU, with a card's blocks and tiles. It says nothing of speed or of races.
No address is used twice, so a launch or a copy on freed memory fails.
"""

import bisect
import contextlib
import ctypes
import functools
import itertools
import math
import mmap
import re
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import llvmlite.binding as llvm

from opframe_kernels.cuda import compat
from opframe_kernels.cuda.language import THREADS

CAPACITY = 1 << 30
calls = []  # the driver's calls, as (name, *arguments)
libraries = []  # every kernel that has been compiled

_libc = ctypes.CDLL(None)
_mappings = {}  # by address
_freed = []  # the starts and ends of freed blocks, in order
_barrier = (ctypes.c_int64 * 32)()
_threads = ThreadPoolExecutor(THREADS)

_DEFINITIONS = """
declare i32 @pthread_barrier_wait(ptr)
define void @host.barrier0() {
  call i32 @pthread_barrier_wait(ptr inttoptr (i64 BARRIER to ptr))
  ret void
}
""".replace("BARRIER", str(ctypes.addressof(_barrier)))
for _name, _bits, _kind in (("umulhi", 32, "float"), ("umul64hi", 64, "double")):
    _DEFINITIONS += f"""
define i{_bits} @{_name}(i{_bits} %a, i{_bits} %b) {{
  %x = zext i{_bits} %a to i128
  %y = zext i{_bits} %b to i128
  %product = mul i128 %x, %y
  %high = lshr i128 %product, {_bits}
  %result = trunc i128 %high to i{_bits}
  ret i{_bits} %result
}}
define {_kind} @host.atomic.load.add.f{_bits}.p0f{_bits}(ptr %at, {_kind} %value) {{
  %old = atomicrmw fadd ptr %at, {_kind} %value monotonic
  ret {_kind} %old
}}
"""
    for _operation in ("add", "mul"):
        _DEFINITIONS += f"""
define {_kind} @{_kind[0]}{_operation}_rn({_kind} %a, {_kind} %b) {{
  %result = f{_operation} {_kind} %a, %b
  ret {_kind} %result
}}
"""
for _name in ("sin", "cos"):
    _DEFINITIONS += f"""
define float @{_name}pif(float %x) {{
  %wide = fpext float %x to double
  %angle = fmul double %wide, {math.pi:.20e}
  %value = call double @llvm.{_name}.f64(double %angle)
  %result = fptrunc double %value to float
  ret float %result
}}
"""


@functools.cache
def _on_host(library):
    text = library.llvm_strs[0]
    text = re.sub(r'(?m)^(target |!|@"llvm.used"|declare .*@"(llvm.nvvm|__nv_(umul|sinpi|cospi|\w+_rn))).*$', "", text)
    text = re.sub(r'call i32 @"llvm.nvvm.read.ptx.sreg.(\w+).x"\(\)', r"add i32 %\1, 0", text)
    text = re.sub(r'(?m)^define void @"[^"]+"\(', "define void @kernel(i32 %tid, i32 %ctaid, i32 %nctaid, ", text)
    text = text.replace("llvm.nvvm.", "host.").replace("__nv_", "").replace("addrspacecast", "bitcast")
    module = llvm.parse_assembly(text.replace("addrspace(3)", "") + _DEFINITIONS)
    module.verify()
    engine = llvm.create_mcjit_compiler(module, llvm.Target.from_default_triple().create_target_machine(opt=0))
    engine.finalize_object()
    return engine, ctypes.CFUNCTYPE(None)(engine.get_function_address("kernel")), "barrier0" in text


def _refuse_freed(*addresses):
    for address in addresses:
        assert bisect.bisect(_freed, address) % 2 == 0, f"{address:#x} is in freed memory"


def _launch(stream, config, library, *arguments):
    (blocks, _, _), (threads, _, _) = config.grid, config.block
    calls.append(("launch", int(stream.handle)))
    assert threads == THREADS and 0 < blocks < 2**31
    _refuse_freed(*(word for word in arguments if isinstance(word, int)))
    _, kernel, has_barriers = _on_host(library)
    arguments = [ctypes.c_int64(word) if isinstance(word, int) else word for word in arguments]

    def run(thread):
        for block in range(blocks):
            kernel(thread, block, blocks, *arguments)
            if has_barriers:  # blocks take turns at the shared memory
                _libc.pthread_barrier_wait(_barrier)

    list((_threads.map if has_barriers else map)(run, range(threads)))


def install(runs=True):
    """Gives numba.cuda. Unless it `runs`, kernels are compiled and launches do nothing."""
    cuda = compat.load()
    from numba.cuda import codegen, dispatcher
    from numba.cuda.cudadrv import devices, driver

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.load_library_permanently("libm.so.6")
    _libc.pthread_barrier_init(_barrier, None, THREADS)
    driver._logger = driver.make_logger()
    binding, handles, sizes = driver.binding, itertools.count(100), {}

    def allocate(size):
        if size + sum(sizes.values()) > CAPACITY:
            raise driver.CudaAPIError(binding.CUresult.CUDA_ERROR_OUT_OF_MEMORY, "out of memory")
        memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        sizes[address], _mappings[address] = size, memory
        ctypes.memset(address, 0xFF, min(size, 1 << 20))
        return binding.CUdeviceptr(address)

    def free(pointer):
        size = sizes.pop(address := int(pointer))
        _mappings[address].madvise(mmap.MADV_DONTNEED)
        position = bisect.bisect(_freed, address)
        _freed[position:position] = address, address + size

    def copy(target, source, size, stream=0):
        _refuse_freed(int(target), int(source))
        ctypes.memmove(int(target), int(source), size)

    def record(name, function):
        def recorded(*arguments):
            calls.append((name, *map(int, arguments)))
            return function(*arguments)

        recorded.__name__ = name
        vars(driver.driver)[name] = recorded

    record("cuMemAlloc", allocate)
    record("cuMemFree", free)
    record("cuMemGetInfo", lambda: (CAPACITY - sum(sizes.values()), CAPACITY))
    record("cuStreamCreate", lambda flags: binding.CUstream(next(handles)))
    record("cuEventCreate", lambda flags: binding.CUevent(next(handles)))
    for name in ("HtoD", "DtoH", "DtoD", "HtoDAsync", "DtoHAsync", "DtoDAsync"):
        record(f"cuMemcpy{name}", copy)
    for name in ("EventRecord", "EventDestroy", "StreamWaitEvent", "StreamSynchronize", "StreamDestroy"):
        record(f"cu{name}", lambda *arguments: None)

    context = driver.Context(SimpleNamespace(id=0, compute_capability=(9, 0)), binding.CUcontext(1))
    context.prepare_for_use()
    devices._runtime.get_or_create_context = lambda number: context
    devices._runtime.ensure_context = contextlib.nullcontext
    cuda.gpus = [context.device]

    def loaded(library):
        if library not in libraries:
            libraries.append(library)
        return SimpleNamespace(kernel=library, module=SimpleNamespace(initialized=True))

    codegen.CUDACodeLibrary.get_cufunc = loaded
    dispatcher.launch = _launch if runs else lambda *arguments: None
    return cuda
