"""Everything that differs between Linux, macOS and Windows, and the limits that a container sets."""

import contextlib
import ctypes
import functools
import mmap
import os
import signal
import struct
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from subprocess import Popen

# macOS has fork, but its system libraries may crash in the child.
CAN_FORK = hasattr(os, "fork") and sys.platform != "darwin"


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def on_fork(**hooks: Callable[[], object]) -> None:
    """Call `os.register_at_fork`, on systems that can fork."""
    if sys.platform != "win32":
        os.register_at_fork(**hooks)


def yield_function() -> object:
    """The C function without arguments that offers the core to another thread."""
    if sys.platform == "win32":
        return ctypes.windll.kernel32.SwitchToThread
    return _libc().sched_yield


def memory_bytes() -> int:
    """The size of the machine's physical memory."""
    if sys.platform == "win32":
        status = (ctypes.c_uint64 * 8)(64)  # MEMORYSTATUSEX, which starts with its size and then has the total
        ctypes.windll.kernel32.GlobalMemoryStatusEx(status)
        return status[1]
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _sysctl(name: str) -> int:
    """Read an integer from macOS's `sysctl`. It is 0 if this machine has none of that name."""
    value, size = ctypes.c_uint64(), ctypes.c_size_t(8)
    _libc().sysctlbyname(name.encode(), ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0))
    return value.value


def cache_bytes(level: int) -> int:
    """The size of a core's data cache, or 0 if the system does not say."""
    if sys.platform == "win32":
        records, size = ctypes.create_string_buffer(1 << 16), ctypes.c_uint32(1 << 16)
        ctypes.windll.kernel32.GetLogicalProcessorInformation(records, ctypes.byref(size))
        # Of each record: what it describes (2 is a cache), its level, its size, and its type (1 is for instructions).
        found = struct.iter_unpack("<8xI4xB3xII4x", records.raw)
        return next((count for what, at, count, kind in found if (what, at) == (2, level) and kind != 1), 0)
    if sys.platform == "darwin":
        name = "l1dcachesize" if level == 1 else f"l{level}cachesize"
        # Apple calls its performance cores `perflevel0`. Several of them share one L2 cache.
        sharing = _sysctl("hw.perflevel0.cpusperl2") if level == 2 and _sysctl("hw.optional.arm64") else 1
        return (_sysctl(f"hw.perflevel0.{name}") or _sysctl(f"hw.{name}")) // max(sharing, 1)
    # Linux lists the L1 data cache, then the L1 instruction cache, and then one cache for each further level.
    path = Path(f"/sys/devices/system/cpu/cpu0/cache/index{level if level > 1 else 0}/size")
    try:
        return int(path.read_bytes().strip().removesuffix(b"K")) << 10
    except (OSError, ValueError):
        return 0


def cache_home() -> str:
    """The folder for the caches of this user's programs."""
    local = os.environ.get("LOCALAPPDATA") if sys.platform == "win32" else None
    usual = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    return os.environ.get("XDG_CACHE_HOME") or local or os.path.expanduser(usual)


def sync(path: Path) -> None:
    """Wait until a file or a folder is on the disk. Windows does that only for a file, which must be writable."""
    descriptor = os.open(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
        if sys.platform == "darwin":  # there `fsync` leaves the data in the drive's own cache
            import fcntl

            with contextlib.suppress(OSError):
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    finally:
        os.close(descriptor)


def private_pages(size: int) -> mmap.mmap:
    """Map fresh pages of memory that a forked child does not share."""
    if sys.platform == "win32":
        return mmap.mmap(-1, size)
    return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)


def forbid_page(address: int) -> None:
    """Make a guard page: any access to the page at this address ends the process."""
    start, size = ctypes.c_void_p(address), ctypes.c_size_t(mmap.PAGESIZE)
    if sys.platform == "win32":
        failed = not ctypes.windll.kernel32.VirtualProtect(start, size, 1, ctypes.byref(ctypes.c_uint32()))  # no access
    else:
        failed = _libc().mprotect(start, size, 0)
    if failed:
        raise MemoryError("a guard page could not be protected")


def has_gpu() -> bool:
    """Whether the machine seems to have an NVIDIA GPU. This does not load the driver."""
    if sys.platform == "win32":
        return Path(os.environ.get("SYSTEMROOT", ""), "System32", "nvcuda.dll").exists()
    return any(map(os.path.exists, ("/dev/nvidiactl", "/dev/dxg")))


def is_loaded(library: str) -> bool:
    """Whether this process has loaded a shared library, which a fork of it would inherit."""
    if sys.platform != "win32":
        with contextlib.suppress(OSError):
            return bool(ctypes.CDLL(library, os.RTLD_NOLOAD))
    return False


# The exit codes, as `subprocess` reports them, of a process that used up its CPU time or touched forbidden memory.
if sys.platform == "win32":
    OUT_OF_CPU = 0xC0000044  # a quota is exceeded
    BAD_ACCESSES = (0xC0000005, 0xC0000006)
else:
    OUT_OF_CPU = -signal.SIGPROF
    BAD_ACCESSES = (-signal.SIGSEGV, -signal.SIGBUS)


def start_with(handle: int, command: list[str]) -> "Popen[bytes]":
    """Start a process that inherits this file descriptor, or on Windows this handle, under the same number."""
    import subprocess

    if sys.platform == "win32":
        os.set_handle_inheritable(handle, True)
        startup = subprocess.STARTUPINFO(lpAttributeList={"handle_list": [handle]})
        return subprocess.Popen(command, stdin=subprocess.DEVNULL, startupinfo=startup)
    return subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[handle])


def die_quietly() -> None:
    """Let a crash or a signal end this process at once, with no core file and no dialog."""
    if sys.platform == "win32":
        ctypes.windll.kernel32.SetErrorMode(3)
    else:
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.signal(signal.SIGPROF, signal.SIG_DFL)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_DFL)


def cpu_alarm() -> Callable[[float], object]:
    """Make `alarm(seconds)`, which ends this process with `OUT_OF_CPU` after that much more CPU time. 0 cancels it."""
    if sys.platform != "win32":
        return functools.partial(signal.setitimer, signal.ITIMER_PROF)
    else:
        import numba
        import numpy as np

        word, kernel32 = ctypes.c_int64, ctypes.windll.kernel32
        sleep, read_times, terminate = (
            ctypes.CFUNCTYPE(ctypes.c_int, *[word] * count)((name, kernel32))
            for name, count in (("Sleep", 1), ("GetProcessTimes", 5), ("TerminateProcess", 2))
        )

        # Windows has no such timer. The thread that stands in for it is compiled, as a hung kernel may hold the GIL.
        @numba.njit("void(int64[::1], int64)", nogil=True)
        def watch(ticks: list[int], at: int) -> None:
            while True:
                sleep(50)
                read_times(-1, at + 8, at + 16, at + 24, at + 32)  # -1 is this process
                if 0 < ticks[0] < ticks[3] + ticks[4]:
                    terminate(-1, OUT_OF_CPU)

        # In units of 100 ns: the deadline, and then the process's start, end, system time and user time.
        ticks = np.zeros(5, np.int64)
        threading.Thread(target=watch, args=(ticks, ticks.ctypes.data), daemon=True).start()
        return lambda seconds: ticks.put(0, int(seconds and 1e7 * (time.process_time() + seconds)))


def allowed_cores() -> set[int]:
    if sys.platform == "linux":
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def _quotas(root: Path) -> Iterator[int]:
    """The CPU quotas, in whole cores, of this process's cgroups (version 1 or 2) and of all their ancestors."""
    try:
        groups = [line.split(":", 2) for line in (root / "proc/self/cgroup").read_text("utf-8", "replace").splitlines()]
    except OSError:
        return
    for _, controllers, group in groups:
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        # A container may see its own group at the top, under the name that it has on the host.
        for path in (own := Path(group.lstrip("/")), *own.parents):
            folder = root / "sys/fs/cgroup" / controllers / path
            with contextlib.suppress(OSError, ValueError):  # without a limit, the quota is "max" or -1
                quota, period = (int(word) for file in files for word in (folder / file).read_bytes().split())
                if quota > 0:
                    yield max(quota // period, 1)


def usable_cores(root: Path = Path("/")) -> int:
    """How many threads this process can keep running, given its CPU affinity and its container's quota.

    A quota is rounded down, since threads that spin would use it up, and all of them would then be paused.
    """
    return min([len(allowed_cores()), *_quotas(root)])
