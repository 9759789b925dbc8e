"""A stand-in for the driver, so that the code meant for a card runs without one.

numba-cuda's own arrays, streams and compiler stay real. Device memory is the host's, and a launch
runs the kernel's LLVM IR on the CPU, with a card's blocks and tiles. It says nothing of speed or of races.
No address is used twice, so a launch or a copy on freed memory fails. Within `busy()`, work is only queued.
"""

import bisect
import contextlib
import ctypes
import functools
import itertools
import math
import mmap
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import llvmlite.binding as llvm
import numpy as np

from opframe_kernels.cuda import compat, compiling
from opframe_kernels.cuda.language import THREADS

CAPACITY = 1 << 30
calls = []  # the driver's calls, as (name, *arguments)
libraries = []  # the IR of every kernel that has been loaded
cubin_of = compiling.cubin_of  # the real one, which `install` replaces

_libc = ctypes.CDLL(None)
_mappings = {}  # by address
_pinned = []  # blocks of host memory
_queued = None  # while the card is busy, the work that it has yet to do
_freed = []  # the starts and ends of freed blocks, in order
_barrier = (ctypes.c_int64 * 32)()
_per_thread = threading.local()  # whether the card's context is current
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
def _on_host(text):
    text = re.sub(r'(?m)^(target |!|@"llvm.used"|declare .*@"(llvm.nvvm|__nv_(umul|sinpi|cospi))).*$', "", text)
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


@contextlib.contextmanager
def busy():
    """The card falls behind, until the host waits for it or this ends. A wait is recorded as the call "stall"."""
    global _queued
    _queued = []
    try:
        yield
        _catch_up()
    finally:
        _queued = None


def _enqueue(work):
    if _queued is None:
        work()
    else:
        _queued.append(work)


def _catch_up():
    while _queued:
        _queued.pop(0)()


def _stall(*_):
    if _queued:
        calls.append(("stall",))
        _catch_up()


def pinned(size):
    _pinned.append(memory := np.frombuffer(mmap.mmap(-1, size), np.uint8))
    return memory


def _launch(stream, config, kernel, *arguments):
    (blocks, _, _), (threads, _, _) = config.grid, config.block
    calls.append(("launch", int(stream.handle)))
    assert threads == THREADS and 0 < blocks < 2**31
    _enqueue(lambda: _execute(kernel, blocks, threads, arguments))


def _execute(module, blocks, threads, arguments):
    _refuse_freed(*(word for word in arguments if isinstance(word, int)))
    _, kernel, has_barriers = _on_host(module)
    arguments = [ctypes.c_int64(word) if isinstance(word, int) else word for word in arguments]

    def run(thread):
        for block in range(blocks):
            kernel(thread, block, blocks, *arguments)
            if has_barriers:  # blocks take turns at the shared memory
                _libc.pthread_barrier_wait(_barrier)

    list((_threads.map if has_barriers else map)(run, range(threads)))


class _Card:
    """What `cuda.gpus` holds. Within it, the card's context is current in this thread."""

    def __enter__(self):
        self.before, _per_thread.has_context = getattr(_per_thread, "has_context", False), True

    def __exit__(self, *_):
        _per_thread.has_context = self.before


def install(runs=True):
    """Replace the driver, and return numba.cuda. Unless it `runs`, kernels are compiled and launches do nothing."""
    cuda = compat.load()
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

    def copy(target, source, size):
        _refuse_freed(int(target), int(source))
        ctypes.memmove(int(target), int(source), size)

    def copy_and_wait(target, source, size, stream=0):
        _stall()
        copy(target, source, size)

    def upload(target, source, size, stream):
        """Pinned memory is read when the stream gets there. For any other the driver may wait, so this does."""
        if any(0 <= int(source) - memory.ctypes.data < memory.size for memory in _pinned):
            _enqueue(lambda: copy(target, source, size))
        else:
            copy_and_wait(target, source, size)

    pending = set()  # events

    def create_event(flags):
        assert getattr(_per_thread, "has_context", False), "this thread has no context"
        return binding.CUevent(next(handles))

    def record_event(event, stream):
        pending.add(int(event))
        _enqueue(lambda: pending.discard(int(event)))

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
    record("cuEventCreate", create_event)
    record("cuMemHostAlloc", lambda size, flags: pinned(size).ctypes.data)
    for name in ("HtoD", "DtoH", "DtoD", "DtoHAsync", "DtoDAsync"):
        record(f"cuMemcpy{name}", copy_and_wait)
    record("cuMemcpyHtoDAsync", upload)
    record("cuEventRecord", record_event)
    record("cuEventSynchronize", lambda event: _stall() if int(event) in pending else None)
    record("cuStreamSynchronize", _stall)
    for name in ("EventDestroy", "StreamWaitEvent", "StreamDestroy"):
        record(f"cu{name}", lambda *arguments: None)

    context = driver.Context(SimpleNamespace(id=0, compute_capability=(9, 0)), binding.CUcontext(1))
    context.prepare_for_use()

    def make_current(number):
        _per_thread.has_context = True
        return context

    devices._runtime.get_or_create_context = make_current
    devices._runtime.ensure_context = contextlib.nullcontext
    cuda.gpus = [_Card()]

    def compiled(name, module):
        """NVVM must take the IR, but it is the IR that runs, and nothing goes to the disk."""
        assert f".entry {name}(".encode() in compiling.ptx_of(module)
        return module.encode()

    def loaded(image):
        libraries.append(module := image.code.decode())
        return SimpleNamespace(get_function=lambda name: SimpleNamespace(kernel=module))

    compiling.cubin_of, context.create_module_image = compiled, loaded
    compiling._core().launch = _launch if runs else lambda *arguments: None
    return cuda
