"""What differs between Linux, macOS and Windows, and what a container allows."""

import contextlib
import ctypes
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

# macOS has fork, but its system libraries may crash in the child.
CAN_FORK = hasattr(os, "fork") and sys.platform != "darwin"


def on_fork(**hooks: Callable[[], object]) -> None:
    """As `os.register_at_fork`, where there is a fork."""
    if sys.platform != "win32":
        os.register_at_fork(**hooks)


def yield_function() -> object:
    """The C function without arguments that offers the core to another thread."""
    if sys.platform == "win32":
        return ctypes.windll.kernel32.SwitchToThread
    return ctypes.CDLL(None).sched_yield


def memory_bytes() -> int:
    if sys.platform == "win32":
        status = (ctypes.c_uint64 * 8)(64)  # MEMORYSTATUSEX, which starts with its size and then has the total
        ctypes.windll.kernel32.GlobalMemoryStatusEx(status)
        return status[1]
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def allowed_cores() -> set[int]:
    return os.sched_getaffinity(0) if sys.platform == "linux" else set(range(os.cpu_count() or 1))


def _quotas(root: Path) -> Iterator[int]:
    """In whole cores: those of this process's control groups and of all above them, in either version."""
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
    """A quota is rounded down, since threads that spin would use it up, and all of them would then be paused."""
    return min([len(allowed_cores()), *_quotas(root)])
